"""A call's arguments with defaults filled in and shorthands spelt out, as adapters want them.

A family needs a class here only if several adapters would otherwise repeat that work.
Nothing is validated: what a library makes of a bad call is part of what `check` reports.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np

from lanewise.formats import Format, format_of
from lanewise.peers.base import Array, Call, NotCovered
from lanewise.peers.library import Arguments, Peer, Ways, lacks, then, transposed
from lanewise.reference import IS_VALID, float_type
from lanewise.schemes import E8M0, GgufScheme, Quantized, Scheme, scheme_of


class CastArguments(Arguments):
    operators = ("cast",)

    def __init__(self, call: Call) -> None:
        option = call.options.get
        self.x, self.to = call.arrays[0], format_of(option("dtype"))
        self.saturate, self.truncate = option("saturate", False), option("truncate", False)
        usual = "toward_zero" if self.to.is_integer else "nearest_even"
        lacks(rounding=option("rounding") not in (None, usual))


class ReductionArguments(Arguments):
    operators = ("reduce_max", "reduce_min")

    def __init__(self, call: Call) -> None:
        self.x, option = call.arrays[0], call.options.get
        self.kind = call.operator.removeprefix("reduce_")
        axes = range(self.x.ndim) if option("axis") is None else np.ravel(call.options["axis"])
        self.axes = tuple(int(axis) + self.x.ndim * int(axis < 0) for axis in axes)
        self.keepdims, self.initial = option("keepdims", False), option("initial")
        self.to = _sum_type(call)


def _sum_type(call: Call) -> Format:
    source = format_of(call.arrays[0].dtype)
    usual = {"float": source, "uint": "uint64"}.get(source.kind, "int64")
    return format_of(call.options.get("dtype") or usual)


class PreluArguments(Arguments):
    operators = ("prelu",)

    def __init__(self, call: Call) -> None:
        x, slope = call.arrays
        shape = [1] * x.ndim
        if slope.size != 1 and slope.ndim == 1:
            axis = call.options.get("axis")
            shape[-1 if axis is None else axis] = slope.size
        elif slope.size != 1:
            shape[-slope.ndim :] = slope.shape
        # The slope has the type and rank of `x`, ready to broadcast.
        self.x, self.slope = x, slope.astype(x.dtype).reshape(shape)
        self.low, self.high = (
            None if bound is None else np.asarray(bound).astype(x.dtype)
            for bound in map(call.options.get, ("min", "max"))
        )

    def variants(self, peer: Peer, method: Callable[[Self], Ways]) -> Iterator[Ways]:
        yield method(self)
        if self.x.ndim == 2:
            # Some libraries are far faster with the channels first.
            flipped = self.changed(x=self.x.T.copy(), slope=self.slope.T.copy())
            yield (transposed(way, (1, 0)) for way in method(flipped))


@dataclass(frozen=True)
class PoolAxis:
    """How windows walk one spatial axis."""

    extent: int
    size: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0
    ceil_mode: bool = False

    @property
    def span(self) -> int:
        return self.dilation * (self.size - 1) + 1

    @property
    def outputs(self) -> int:
        room = self.extent + self.before + self.after - self.span
        count = (-(-room // self.stride) if self.ceil_mode else room // self.stride) + 1
        return count - ((count - 1) * self.stride >= self.extent + self.before)

    @property
    def margins(self) -> tuple[int, int]:
        """How far windows reach before and after the real cells, any overhang included."""
        last_end = (self.outputs - 1) * self.stride + self.span
        return self.before, max(0, last_end - self.before - self.extent)

    def padded_same(self, odd_cell_first: bool = False) -> PoolAxis:
        last_start = (-(-self.extent // self.stride) - 1) * self.stride
        total = max(0, last_start + self.span - self.extent)
        before = (total + odd_cell_first) // 2
        return replace(self, before=before, after=total - before, ceil_mode=False)

    def counts(self, with_padding: bool) -> Array:
        """How many cells each window's divisor counts along this axis."""
        starts = self.stride * np.arange(self.outputs) - self.before
        cells = starts[:, None] + self.dilation * np.arange(self.size)
        first, end = (-self.before, self.extent + self.after) if with_padding else (0, self.extent)
        counts: Array = ((cells >= first) & (cells < end)).sum(axis=1)
        return counts


class PoolArguments(Arguments):
    operators = ("max_pool", "avg_pool", "l2_pool")

    def __init__(self, call: Call) -> None:
        x, option = call.arrays[0], call.options.get
        lacks(arithmetic=option("arithmetic") is not None)
        self.x, self.kind = x, call.operator.removesuffix("_pool")
        self.channels_last, named = option("channels_last", False), option("axes")
        self.return_indices, self.mean = option("return_indices", False), option("mean", True)
        self.count_padding, self.zero_point = option("count_padding", True), option("zero_point", 0)
        self.rounding = option("rounding") or "nearest_away"
        self.dtype, self.to = option("dtype"), _sum_type(call)
        if named is None:
            pooled = list(range(1, x.ndim - 1) if self.channels_last else range(2, x.ndim))
        else:
            pooled = [axis % x.ndim for axis in np.ravel(named).tolist()]
            lacks(axes_that_are_apart=pooled != list(range(pooled[0], pooled[-1] + 1)))
        space = tuple(x.shape[axis] for axis in pooled)
        # Uneven adaptive windows have an `output_size`, and their `axes` give only the extents.
        self.axes, self.output_size = _windows(space, call)
        self._result_shape = None
        if named is not None:
            # Libraries cannot name their axes, so they get a channels-last view.
            before, after = x.shape[: pooled[0]], x.shape[pooled[-1] + 1 :]
            self._result_shape = (*before, *(self.output_size or self.each("outputs")), *after)
            self.x = x.reshape(math.prod(before), *space, math.prod(after))
            self.channels_last = True

    def each(self, field: str) -> list[Any]:
        """One field of `PoolAxis`, for every spatial axis."""
        return [getattr(axis, field) for axis in self.axes]

    def around(self, spatial: list[Any], other: Any) -> list[Any]:
        """One value for each axis of `x`: `other` for batch and channels."""
        return [other, *spatial, other] if self.channels_last else [other, other, *spatial]

    @property
    def space(self) -> tuple[int, ...]:
        """Where the spatial axes are in `x`."""
        first = 1 if self.channels_last else 2
        return tuple(range(first, first + len(self.axes)))

    @property
    def is_dilated(self) -> bool:
        return any(axis.span != axis.size for axis in self.axes)

    @property
    def is_inside(self) -> bool:
        """Whether every window lies wholly on real cells."""
        return all(axis.margins == (0, 0) for axis in self.axes)

    @property
    def is_global(self) -> bool:
        return self.is_inside and self.each("size") == self.each("extent")

    @property
    def is_integer_mean(self) -> bool:
        return self.kind != "max" and format_of(self.x.dtype).is_integer

    @property
    def may_round_to_even(self) -> bool:
        """Whether a library that rounds ties to even gives what was asked for."""
        if self.rounding == "nearest_away":
            return bool((self.divisors() % 2).all())  # an odd divisor makes no ties
        return self.rounding == "nearest_even"

    def divisors(self) -> Array:
        """Each window's divisor, to broadcast against the result; 0-d if they are all equal."""
        counts = np.ix_(*(axis.counts(self.count_padding) for axis in self.axes))
        divisors = np.asarray(math.prod(counts))
        if np.unique(divisors).size == 1:
            return np.asarray(divisors.flat[0])
        return divisors.reshape(self.around(self.each("outputs"), 1))

    def named_padding(self) -> str:
        """Either "VALID" or "SAME", for libraries that know only those and never count padding."""
        if self.is_inside:
            return "VALID"
        same = [axis.padded_same() for axis in self.axes]
        lacks(
            padding=[(axis.before, axis.outputs) for axis in same]
            != [(axis.before, axis.outputs) for axis in self.axes],
            count_padding=self.kind != "max"
            and self.count_padding
            and any(self.each("before") + self.each("after")),
        )
        return "SAME"

    def as_row_of_image(self, planar: Callable[[Self], Ways]) -> Ways:
        """Pools along one axis with an operator that needs two."""
        row = PoolAxis(1, 1, ceil_mode=self.axes[0].ceil_mode)
        image = self.changed(x=np.expand_dims(self.x, self.space[0]), axes=(row, *self.axes))
        return (then(way, lambda y: y.squeeze(self.space[0])) for way in planar(image))

    def variants(self, peer: Peer, method: Callable[[Self], Ways]) -> Iterator[Ways]:
        lacks(output_size=self.output_size is not None and not peer.pools_adaptively)
        shape = self._result_shape
        for ways in self._layouts(peer, method):
            yield ways if shape is None else (then(way, lambda y: y.reshape(shape)) for way in ways)

    def _layouts(self, peer: Peer, method: Callable[[Self], Ways]) -> Iterator[Ways]:
        """The call's own layout comes first, and then the other one."""
        if self.channels_last or peer.takes_channels_first:
            yield method(self)
        rank = self.x.ndim
        if not self.channels_last:
            yield self._in_other_layout(method, (0, *range(2, rank), 1))
        elif peer.takes_channels_first:
            yield self._in_other_layout(method, (0, rank - 1, *range(1, rank - 1)))

    def _in_other_layout(self, method: Callable[[Self], Ways], order: tuple[int, ...]) -> Ways:
        x = np.ascontiguousarray(self.x.transpose(order))
        for way in method(self.changed(x=x, channels_last=not self.channels_last)):
            other = transposed(way, order)
            # With one channel the two layouts are the same memory.
            is_same = self.channels_last and self.x.shape[-1] == 1
            yield replace(other, order=way.order) if is_same else other


def _windows(
    space: tuple[int, ...], call: Call
) -> tuple[tuple[PoolAxis, ...], tuple[int, ...] | None]:
    """The axes, and the number of adaptive windows along each unless they are all even."""
    wanted = call.options.get("output_size")
    if wanted is None:
        return walks(space, call), None
    entries = wanted if isinstance(wanted, tuple | list) else [wanted] * len(space)
    pairs = [(cells, count or cells) for cells, count in zip(space, entries, strict=True)]
    if any(cells % count for cells, count in pairs):
        return tuple(PoolAxis(cells, 1) for cells in space), tuple(count for _, count in pairs)
    return tuple(PoolAxis(cells, cells // count, cells // count) for cells, count in pairs), None


def walks(space: tuple[int, ...], call: Call) -> tuple[PoolAxis, ...]:
    def per_axis(value: Any) -> list[Any]:
        return list(value) if isinstance(value, tuple | list) else [value] * len(space)

    option = call.options.get
    size = space if option("size") == "global" else option("size")
    stride = size if option("stride") is None else option("stride")
    axes = []
    for *walk, padding in zip(
        space, *map(per_axis, (size, stride, option("dilation", 1), option("padding", 0))),
        strict=True,
    ):  # fmt: skip
        axis = PoolAxis(*walk)
        if padding in ("same", "same_lower"):
            axes.append(axis.padded_same(odd_cell_first=padding == "same_lower"))
        else:
            before, after = np.broadcast_to(0 if padding == "valid" else padding, 2).tolist()
            ceil_mode = option("ceil_mode", False)
            axes.append(replace(axis, before=before, after=after, ceil_mode=ceil_mode))
    return tuple(axes)


class DrawArguments(Arguments):
    operators = tuple(IS_VALID)

    def __init__(self, call: Call) -> None:
        option, arrays = call.options.get, call.arrays
        lacks(stream=option("stream"), offset=option("offset"), tile=option("tile"))
        lacks(invalid=option("invalid", "raise") != "raise")
        self.operator, gives_counts = call.operator, call.operator in ("poisson", "binomial")
        self.to = format_of(option("dtype") or ("int64" if gives_counts else float_type(*arrays)))
        self.parameters = arrays if gives_counts else tuple(x.astype(self.to.dtype) for x in arrays)
        self.samples = tuple(np.atleast_1d(option("samples", ())).tolist())
        self.shape = self.samples + np.broadcast_shapes(*(x.shape for x in arrays))
        # Any kind of seed becomes one that every library takes.
        self.seed = int(np.random.default_rng(option("seed")).integers(1, 2**63))
        with np.errstate(invalid="ignore"):
            wide = (x.astype(np.float64) for x in self.parameters)
            self.is_invalid = not IS_VALID[call.operator](*wide).all()

    @property
    def is_standard(self) -> bool:
        """Whether the two parameters are 0 and 1 throughout."""
        return all((x == number).all() for number, x in enumerate(self.parameters))

    def variants(self, peer: Peer, method: Callable[[Self], Ways]) -> Iterator[Ways]:
        yield (then(way, self._stored) for way in method(self))

    def _stored(self, draws: Array) -> Array:
        """A sampler is timed to its own type of result, such as PyTorch's float counts."""
        if self.to.kind == "int" and draws.dtype.kind == "f":
            draws = np.where(np.isnan(draws), -1, draws)  # Each marks an invalid parameter.
        with np.errstate(invalid="ignore"):
            return draws.astype(self.to.dtype, copy=False)


SCHEME_FIELDS = tuple(field.name for field in fields(Scheme))
"""Options that replace one field of the scheme, as in `--fix scheme=mxfp4 --fix rule=floor`."""


def scheme_in(options: Mapping[str, Any]) -> Scheme:
    """The scheme that the options describe."""
    scheme = scheme_of(options["scheme"])
    changes = {name: options[name] for name in SCHEME_FIELDS if name in options}
    if changes and isinstance(scheme, GgufScheme):
        raise ValueError(f"{scheme} has a fixed layout, so {', '.join(changes)} cannot be set")
    if isinstance(changes.get("block"), int):
        changes["block"] = (changes["block"],)
    if changes.get("scale_dtype", E8M0) not in (E8M0, "e8m0"):
        changes.setdefault("rule", None)
    return Scheme(**(vars(scheme) | changes)) if changes else scheme


def part_names(scheme: Scheme) -> tuple[str, ...]:
    return "codes", "scales", "global_scale" if scheme.has_global_scale else "zero_points"


def parts_of(q: Quantized) -> tuple[Any, ...]:
    """A `Call` holds the codes, the scales, and then any zero points or global scale."""
    parts = (getattr(q, name) for name in part_names(q.scheme))
    return tuple(part for part in parts if part is not None)


def from_parts(parts: Sequence[Any], scheme: Scheme, shape: tuple[int, ...]) -> Quantized:
    named = {"scales": None} | dict(zip(part_names(scheme), parts, strict=False))
    return Quantized(scheme=scheme, shape=shape, **named)


def has_partial_block(scheme: Scheme, shape: tuple[int, ...]) -> bool:
    """Whether an axis ends inside a block, or a row of 4-bit codes ends inside a byte."""
    extents = zip(shape, scheme.block_shape(shape), strict=True)
    is_odd = scheme.bits == 4 and bool(shape) and shape[-1] % 2 == 1
    return is_odd or any(whole % extent for whole, extent in extents)


def matrix_block(scheme: Scheme, shape: tuple[int, ...]) -> tuple[int, int]:
    """The rows and columns of a block, for a library that takes matrices of whole blocks."""
    if len(shape) != 2:
        raise NotCovered("an array that is not a matrix")
    if has_partial_block(scheme, shape):
        raise NotCovered("a partial block or an odd row")
    rows, columns = scheme.block_shape(shape)
    return rows, columns


class QuantizeArguments(Arguments):
    operators = ("quantize",)

    def __init__(self, call: Call) -> None:
        """After `x` come any given scales and zero points, or in a search the importance."""
        self.scheme, self.x = scheme_in(call.options), call.arrays[0]
        self.search = bool(call.options.get("search"))
        names = ["importance"] if self.search else ["scales", "zero_points"]
        self.given: dict[str, Any] = dict(zip(names, call.arrays[1:], strict=False))
        self.scales, self.zero_points = self.given.get("scales"), self.given.get("zero_points")
        self.importance = self.given.get("importance")

    def variants(self, peer: Peer, method: Callable[[Self], Ways]) -> Iterator[Ways]:
        lacks(scheme=isinstance(self.scheme, GgufScheme) != peer.takes_gguf)
        lacks(search=self.search and not peer.takes_gguf)
        yield method(self)


class DequantizeArguments(Arguments):
    operators = ("dequantize",)

    def __init__(self, call: Call) -> None:
        """The option `odd_rows` says that the last 4-bit code of each row is padding."""
        scheme, shape = scheme_in(call.options), call.arrays[0].shape
        if isinstance(scheme, GgufScheme):
            shape = scheme.values_shape(shape)
        elif scheme.bits == 4:
            shape = (*shape[:-1], 2 * shape[-1] - call.options.get("odd_rows", False))
        self.q = from_parts(call.arrays, scheme, shape)
        self.to = format_of(call.options.get("dtype", "float32"))

    def variants(self, peer: Peer, method: Callable[[Self], Ways]) -> Iterator[Ways]:
        lacks(scheme=isinstance(self.q.scheme, GgufScheme) != peer.takes_gguf)
        yield method(self)


EPSILON = 1e-5
"""What `layer_norm` adds to the variance."""

_ARRAYS = {"softmax": 1, "layer_norm": 3, "matmul": 2, "gelu": 1, "exp": 1}


class ReadyMadeArguments(Arguments):
    operators = tuple(_ARRAYS)

    def __init__(self, call: Call) -> None:
        if call.signature is None or len(call.arguments) != _ARRAYS[call.operator]:
            raise NotCovered(f"a user's own {call.operator}")  # It shares only the name.
        # The others are the second factor, or the weight and the bias, which may be None.
        self.operator, self.x, self.others = call.operator, call.arrays[0], call.arguments[1:]

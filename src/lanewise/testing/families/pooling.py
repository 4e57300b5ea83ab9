"""The cases, known mistakes, conventions and benchmark of the four pools."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, product
from typing import Any

import numpy as np

from lanewise import reference
from lanewise.formats import FORMATS, ROUNDINGS, format_of
from lanewise.ops.pooling import ArmQ
from lanewise.peers.arguments import walks
from lanewise.peers.base import Array, Call
from lanewise.reference.windows import GatheredCells, WindowGrid
from lanewise.testing.definition import models, values
from lanewise.testing.definition.benchmark import (
    FLOAT32_ROWS,
    MAIN_ROWS,
    Answer,
    Benchmark,
    Row,
    Shape,
)
from lanewise.testing.definition.cases import (
    COMPARISON_CONVENTIONS,
    DENSE,
    FLUSHED_SUBNORMALS,
    Audience,
    Case,
    CaseLayout,
    Convention,
    DeclaredDefinition,
    Model,
    Sweep,
    with_first,
    with_options,
)
from lanewise.testing.definition.expected import (
    Expected,
    Index,
    Mask,
    Near,
    Outputs,
    any_of,
    is_float,
    replaced,
    widen,
)
from lanewise.testing.definition.models import Expect

Options = dict[str, Any]

_PLAIN: Options = {"size": (2, 2)}
_USUAL: Options = {"size": (3, 3), "stride": (2, 2)}
_WINDOWS: tuple[Options, ...] = (
    {**_USUAL, "padding": 1},
    {**_USUAL, "padding": 1, "ceil_mode": True},
    {**_USUAL, "padding": "same"},
    {**_USUAL, "padding": ((0, 2), (1, 0))},
    {**_PLAIN, "ceil_mode": True},
    {**_PLAIN, "padding": "same_lower"},
    {"size": (3, 3), "stride": (1, 1), "padding": 1},
    {"size": (2, 3), "stride": (3, 1)},
    {"size": (3, 2), "stride": (1, 2), "dilation": (2, 3)},
    {"size": (8, 9), "stride": (3, 2), "padding": (1, 2)},
    {"size": "global"},
    {"size": (2,), "ceil_mode": True},
    {"size": (2, 2, 2), "padding": 1},
)
_LAYOUTS: tuple[Options, ...] = ({}, {"channels_last": True})
# Other ways to say where the windows lie. Each is tried unless the user has fixed a window.
_PLACEMENTS: tuple[Options, ...] = (
    {**_PLAIN, "axes": (0, 1)},
    {**_USUAL, "padding": 1, "axes": (-2, -1)},
    {"size": (2, 3), "axes": (2, 0)},
    {"output_size": (3, 5)},
    {"output_size": (4, 2), "channels_last": True},
)
_WINDOW_OPTIONS = {"size", "stride", "padding", "dilation", "ceil_mode", "channels_last"}
_INTEGERS = [format for format in FORMATS.values() if format.is_integer]
_MOST_CELLS = 1 << 14
_QUANTIZED_TIES = Convention(
    ("torch",),
    "rounds to nearest, ties to even",
    "rounds quantized means to even",
    lambda call: call.arrays[0].dtype.kind in "iu" and "rounding" not in call.options,
)
_CONVENTIONS = {
    "max_pool": COMPARISON_CONVENTIONS,
    "avg_pool": (FLUSHED_SUBNORMALS, _QUANTIZED_TIES),
    "l2_pool": (FLUSHED_SUBNORMALS,),
    "sum_pool": (FLUSHED_SUBNORMALS,),
}
_LIBRARY_DEFAULTS = {
    "torch": {"mean": False},
    "tensorflow": {"count_padding": False},
    "onnxruntime": {"count_padding": False, "mean": False},
    "litert": {"count_padding": False},
}


@dataclass(frozen=True)
class NearEstimate(Expected):
    """A float sum, which may be off by `slack` before it is rounded."""

    estimate: reference.Estimate
    slack: Array
    either_zero: bool

    def missed(self, actual: Outputs) -> Mask:
        got = actual[0]
        got = np.where(got == 0, np.zeros_like(got), got) if self.either_zero else got
        return ~self.estimate.accepts(got, self.slack)

    def contrast(self, actual: Outputs, index: Index) -> tuple[str, str]:
        want, got = super().contrast(actual, index)
        allowed = float(self.estimate.allowed(self.slack)[index])
        return (f"{want} ± {allowed:.2g}" if np.isfinite(allowed) else want), got


def _estimate(call: Call) -> reference.Estimate | None:
    """That of a pool that adds floats. Any other has one right answer."""
    if call.operator == "max_pool" or not is_float(call.arrays[0]):
        return None
    exact: Callable[..., reference.Estimate] = getattr(reference, f"{call.operator}_exact")
    return exact(*call.arrays, **call.options)


def _in_any_order(estimate: reference.Estimate, unit: float) -> Array:
    """What a sum in any order may lose, if each addition may lose `unit`."""
    return np.asarray(np.maximum(estimate.slack, (estimate.cells + 2) * unit * estimate.scale))


# The benchmark

# The window of the pool that follows the first convolution in many image networks.
_STEM = {"size": 3, "stride": 2}
# Each entry is the number of channels, the side of the image, and the window.
_IMAGES: tuple[tuple[int, int, dict[str, Any]], ...] = (
    (64, 112, _STEM),
    (64, 224, {"size": 2}),
    (192, 35, {"size": 3, "stride": 1}),
    (2048, 7, {"size": "global"}),
)
_SENSOR, _VIDEO = (2048, 2048), (1080, 1920, 3)
_BINNING = {"size": 2, "axes": (0, 1)}
# Images as people hold them, and adaptive pooling. The summary counts these rows by themselves.
_PHOTO_ROWS = (
    Row("sum_pool", "uint16", _SENSOR, {**_BINNING, "dtype": "uint16"}, quick=True),
    Row("sum_pool", "uint16", _SENSOR, {**_BINNING, "dtype": "uint32"}),
    Row("sum_pool", "float32", _SENSOR, _BINNING),
    Row("avg_pool", "uint16", _SENSOR, _BINNING),
    Row("avg_pool", "uint8", _VIDEO, _BINNING),
    Row("avg_pool", "float32", _VIDEO, _BINNING),
    Row("max_pool", "uint8", _VIDEO, _BINNING),
    Row("avg_pool", "float32", (1, 512, 20, 20), {"output_size": 7}),
    Row("avg_pool", "float32", (1, 20, 20, 512), {"output_size": 7, "channels_last": True}),
)
# Layers of image networks with small planes and odd numbers of channels, and a picture's three.
# Each is timed in both layouts, and the summary counts these rows by themselves too.
_NETWORK_LAYERS: tuple[tuple[str, str, Shape, dict[str, Any]], ...] = (
    ("max_pool", "float32", (1, 480, 14, 14), {"size": 3, "stride": 1, "padding": 1}),
    ("max_pool", "float32", (1, 255, 13, 13), {"size": 5, "stride": 1, "padding": 2}),
    ("max_pool", "float32", (1, 3, 299, 299), _STEM),
    ("max_pool", "int8", (1, 512, 14, 14), {"size": 2}),
    ("avg_pool", "float32", (1, 2048, 8, 8), {"size": 3, "stride": 1, "padding": 1}),
    ("avg_pool", "float32", (1, 2048, 8, 8), {"size": "global"}),
    ("avg_pool", "float32", (1, 672, 14, 14), {"size": "global"}),
    ("avg_pool", "float32", (1, 117, 28, 28), {"size": 2}),
)


class PoolBenchmark(Benchmark):
    def rows(self, device: str) -> Iterator[Row]:
        layouts = (False, True)
        if device == "cuda":
            for is_last in layouts:
                yield self._row("float32", (64, 64, 112, 112), _STEM, is_last, quick=True)
            return
        yield from (row for row in _PHOTO_ROWS if row.operator == self.operator)
        yield self._row("float32", (1, 64, 32, 32), _STEM, channels_last=False, quick=False)
        if self.operator == "sum_pool":
            yield self._row("float32", (1, 64, 112, 112), _STEM, channels_last=False, quick=True)
            return
        for image, dtype, is_last in product(_IMAGES, ("float32", "float16", "int8"), layouts):
            channels, side, window = image
            is_quick = window is _STEM and dtype == "float32"
            yield self._row(dtype, (1, channels, side, side), window, is_last, is_quick)
        yield from self._network_rows()

    def _network_rows(self) -> Iterator[Row]:
        for (operator, dtype, shape, window), is_last in product(_NETWORK_LAYERS, (False, True)):
            if operator == self.operator:
                yield self._row(dtype, shape, window, is_last, quick=False)

    def _row(
        self, dtype: str, shape: Shape, window: dict[str, Any], channels_last: bool, quick: bool
    ) -> Row:
        if channels_last:
            batch, channels, *space = shape
            shape, window = (batch, *space, channels), {**window, "channels_last": True}
        return Row(self.operator, dtype, shape, window, quick=quick)

    def groups(self, row: Row) -> tuple[str, ...]:
        if self.operator == "sum_pool" or row in _PHOTO_ROWS:
            return ("rows of binning and adaptive pooling",)
        if row in self._network_rows():
            return ("rows of small planes and odd channel counts",)
        # Few peers have a kernel for L2, so its rows would flatter the mean of the float32 rows.
        if row.dtype == "float32" and self.operator != "l2_pool":
            return MAIN_ROWS, FLOAT32_ROWS
        return (MAIN_ROWS,)

    def adapted(self, row: Row, shape: Shape | None, fixed: Mapping[str, Any]) -> Row | None:
        options = dict(row.options)
        is_one_of_a_kind = row in _PHOTO_ROWS or row in self._network_rows()
        if is_one_of_a_kind and (shape is not None or fixed):
            return None
        # A shape from the user has its channels first, unless the user says otherwise.
        channels_last = fixed.get("channels_last", False if shape or "axes" in fixed else None)
        if channels_last not in (None, options.get("channels_last", False)):
            return None
        if "size" in fixed:
            options.pop("stride", None)
        if "output_size" in fixed:
            options = {key: options[key] for key in options if key not in ("size", "stride")}
        has_one_axis = shape is not None and len(shape) == 3 and "axes" not in fixed
        if has_one_axis and isinstance(options.get("size"), int):
            options["size"] = (options["size"],)
        return super().adapted(replace(row, options=options), shape, fixed)

    def is_periodic(self, row: Row) -> bool:
        return "axes" not in row.options

    def answer(self, call: Call) -> Answer:
        if (estimate := _estimate(call)) is None:
            return super().answer(call)
        # Others may add in any order, in the precision of the result.
        slack = _in_any_order(estimate, 2.0 ** -(estimate.format.fraction_bits + 1))
        near = partial(Near, (estimate.value.astype(estimate.format.dtype),), estimate.value, 0)
        return Answer(near(estimate.allowed()), near(estimate.allowed(slack)))


# The cases


class PoolDefinition(DeclaredDefinition):
    required = ("size", "axes", "output_size")
    results = ("out", "the indices")
    takes_any_values = True
    library_defaults = _LIBRARY_DEFAULTS
    timed = PoolBenchmark

    def __init__(self, name: str) -> None:
        super().__init__(name)
        takes_bool = name in ("max_pool", "sum_pool")
        self.types = (*values.FLOATS, *_INTEGERS, *[format_of("bool")] * takes_bool)
        self.conventions = _CONVENTIONS[name]

    def cases(self, sweep: Sweep) -> Iterator[Case]:
        _refuse_bad_window(sweep.fixed)
        is_costly = sweep.is_quick or sweep.is_peer
        layouts = _LAYOUTS[:1] if {"channels_last", "axes"} & set(sweep.fixed) else _LAYOUTS
        if "output_size" in sweep.fixed:
            for layout in layouts:
                images = ImageCases(sweep, layout)
                yield from chain(images.sizes(), images.specials())
            return
        # Each type's first window needs no option but `size`, which is all that some kernels take.
        plain = [_USUAL] if is_costly else _distinct([_PLAIN, _USUAL], sweep)
        bases = [ImageCases(sweep, window | layout) for window in plain for layout in layouts]
        bases = list(sweep.share(bases, 1))
        for images in bases:
            yield from images.sizes()
        for images in bases:
            yield from images.specials()
        variants = _distinct([*_WINDOWS, *self._variants(sweep)], sweep)
        if sweep.is_shared:
            variants = list(sweep.sample(variants, 1))
        elif sweep.is_quick:
            variants = [*sweep.sample(_WINDOWS, 2), *sweep.sample(self._variants(sweep), 2)]
        for number, options in enumerate(variants):
            turn = [layouts[(number + sweep.seed) % len(layouts)]]
            for layout in turn if is_costly else layouts:
                yield from ImageCases(sweep, options | layout).variant(options in _WINDOWS)
        if not sweep.is_shared and not {*_WINDOW_OPTIONS, "axes"} & set(sweep.fixed):
            for options in sweep.sample(_PLACEMENTS, 1) if sweep.is_quick else _PLACEMENTS:
                yield from ImageCases(sweep, options).variant(is_window=True)
        if not sweep.is_shared:
            yield from ImageCases(sweep, {"size": "global"}).long_sums()
        memory = [*values.strided(sweep.format), CaseLayout("channels last", "not given")]
        for placed in [] if sweep.is_shared else [memory[0], *sweep.sample(memory[1:], 1)]:
            yield bases[-len(layouts)].case("strides", 19, 67, layout=placed)
        yield bases[0].case("reuse", *bases[0].wide)
        if not sweep.is_user:
            x = values.ordinary(sweep.rng, (1, 1, 2, 2), sweep.format)
            yield sweep.case("invalid", x, size=2, stride=1, padding=1, dilation=3)

    def _variants(self, sweep: Sweep) -> list[Options]:
        padded = {**_USUAL, "padding": 1, "ceil_mode": True}
        if self.name == "max_pool":
            return [window | {"return_indices": True} for window in (_PLAIN, padded)]
        if self.name == "sum_pool":
            is_float = sweep.format.kind == "float"
            dtypes = ("float32", "float64") if is_float else ("uint8", "int32", "float32")
            return [_PLAIN | {"dtype": dtype} for dtype in dtypes]
        variants = [padded | {"count_padding": False}]
        variants += [{**_USUAL, "padding": "same", "count_padding": False}]
        if self.name == "l2_pool":
            variants += [{**_PLAIN, "mean": False, "ceil_mode": True}]
        if sweep.format.is_integer:
            variants += [_PLAIN | {"rounding": mode} for mode in ROUNDINGS]
            variants += [padded | {"zero_point": 37}]
        if sweep.format.name in ("int8", "int16"):
            bits = sweep.rng.integers(1, 8 * sweep.format.size - 1, 3).tolist()
            variants += [padded | {"arithmetic": ArmQ(each)} for each in bits]
        return variants

    def expect(self, call: Call, audience: Audience) -> Expected:
        if (estimate := _estimate(call)) is None:
            return super().expect(call, audience)
        # Others must keep their sums in float32 or wider.
        unit = 2.0 ** (-53 if call.arrays[0].itemsize == 8 else -24)
        slack = estimate.slack if audience.exact else _in_any_order(estimate, unit)
        return NearEstimate((estimate.rounded(),), estimate, slack, not audience.exact)

    def models(self, expect: Expect) -> Iterator[Model]:
        for option in ("stride", "size", "dilation"):
            yield Model(f"swaps the axes of `{option}`", partial(_swapped, expect, option))
        if self.name == "max_pool":
            yield from models.extremum_models(expect, greatest=True)
            yield Model("pads with zeros", partial(_padded_with_zeros, expect))
            yield Model("gives the index of the last maximum", partial(_last_index, expect))
            return
        if self.name != "sum_pool":
            yield models.setting("counts the padding", expect, count_padding=True)
            yield models.setting("does not count the padding", expect, count_padding=False)
            yield Model("counts the ceil_mode overhang", partial(_counting_overhang, expect))
            if self.name == "l2_pool":
                yield models.setting("does not divide by the number of cells", expect, mean=False)
                name = "scales a window with an overhang up to a whole one"
                yield Model(name, partial(_scaled_up, expect))
            yield from models.roundings(expect)
        name = "overflows or underflows on the way to a result that fits"
        yield Model(name, partial(_overflowing, expect), partial=True)
        yield Model("drops NaN", partial(_without_nan, expect), partial=True)
        if self.name == "avg_pool":
            yield Model("adds in the input's own narrow type", _narrow_sum)

    def exempt(self, point: str, call: Call) -> Mask | bool:
        return point == "overflow" and np.logical_or(*_out_of_range(call))


def _refuse_bad_window(fixed: Mapping[str, Any]) -> None:
    """The inputs are sized from these options, before the reference can object to them."""
    for name in ("size", "stride", "dilation"):
        value = fixed.get(name)
        if value is None or (name, value) == ("size", "global"):
            continue
        counts = value if isinstance(value, tuple | list) else (value, value)
        are_counts = all(isinstance(n, int | np.integer) and n > 0 for n in counts)
        if not (are_counts and 0 < len(counts) <= 3):
            raise ValueError(f"{name}={value!r} must be a positive int, or one for each axis")
        if math.prod(counts) > _MOST_CELLS:
            raise ValueError(f"{name}={value!r} is over {_MOST_CELLS:,} cells, too many to sweep")


def _distinct(variants: list[Options], sweep: Sweep) -> list[Options]:
    """The variants that still differ once the built-in options have replaced theirs."""
    return list({repr(sorted({**each, **sweep.fixed}.items())): each for each in variants}.values())


_CHANNELS = (2, 3, 7, 8, 9, 16, 17, 31, 32, 33, 64, 65, 129)


class ImageCases:
    """Inputs for one window, sized by how many outputs a row should have."""

    def __init__(self, sweep: Sweep, options: dict[str, Any]) -> None:
        self._sweep, self._rng, self._format = sweep, sweep.rng, sweep.format
        self._options = options
        self._merged = {**options, **sweep.fixed}
        size = self._merged.get("size", self._merged.get("output_size"))
        self._rank = len(size) if isinstance(size, tuple | list) else 2
        self._axes = None if self._merged.get("axes") is None else np.ravel(self._merged["axes"])
        if self._axes is not None:
            self._rank = min(len(self._axes), 3)
        self.wide = (67, 3) if self._merged.get("channels_last") else (3, 67)
        """Channels and outputs a row that fill the widest tile, with a tail."""

    def case(
        self,
        check: str,
        channels: int,
        width: int,
        height: int = 2,
        batch: int = 1,
        draw: Callable[[tuple[int, ...]], Array] | None = None,
        layout: CaseLayout = DENSE,
    ) -> Case:
        shape = self._shape(batch, channels, (2, height, width)[-self._rank :])
        x = draw(shape) if draw else values.ordinary(self._rng, shape, self._format)
        return self._sweep.case(check, x, layout=layout, **self._options)

    def sizes(self) -> Iterator[Case]:
        sweep, is_last = self._sweep, self._merged.get("channels_last")
        # Vectors run along whichever axis is last.
        for length in (each for each in values.lengths(sweep) if each < 300):
            yield self.case("sizes", length, 2) if is_last else self.case("sizes", 2, length)
        for count in sweep.some(sweep.share(_CHANNELS, 0), 2):
            yield self.case("sizes", 67, count) if is_last else self.case("sizes", count, 67)
        for height in sweep.some((1, 3, 4, 5, 8, 9), 1):
            yield self.case("shapes", *self.wide, height, batch=3)
        for channels, side in sweep.some(sweep.share(((3, 67), (67, 17)), 0), 1):
            yield self.case("large", channels, side, side, batch=2)

    def specials(self) -> Iterator[Case]:
        rng, format = self._rng, self._format
        channels, width = self.wide
        case = partial(self.case, channels=channels, width=width)
        shape = self._shape(1, channels, (2, 2, width)[-self._rank :])
        for check, x in values.specials(rng, shape, format):
            yield self._sweep.case(check, x, **self._options)
        if format.kind != "bool":
            yield case("rounding", draw=partial(values.close, rng, format=format))
        if format.kind != "float":
            for end in (format.lowest, format.highest):
                yield case("range", draw=partial(np.full, fill_value=end, dtype=format.dtype))
            return
        for check, value in (("infinity", -np.inf), ("nan", np.nan), ("zeros", -0.0)):
            yield case(check, draw=partial(np.full, fill_value=value, dtype=format.dtype))
        for scale in (format.max_value / 2, values.smallest_normal(format)):
            yield case("range", draw=partial(self._near, scale))

    def variant(self, is_window: bool) -> Iterator[Case]:
        check = "shapes" if is_window else "options"
        narrow = [] if self._sweep.is_quick else [(1, 1), (3, 4), (5, 19), (35, 5)]
        for channels, width in [*self._sweep.some(narrow, 1), self.wide]:
            yield self.case(check, channels, width, height=3, batch=2)
        yield self.case(
            "negative", *self.wide, draw=partial(values.negative, self._rng, format=self._format)
        )
        if not self._sweep.is_peer and (not is_window or self._sweep.is_quick):
            yield from self.specials()

    def long_sums(self) -> Iterator[Case]:
        """Large windows of one sign, where a narrow accumulator stalls or wraps."""

        def draw(shape: tuple[int, ...]) -> Array:
            if self._format.kind == "bool":
                return np.ones(shape, bool)
            if self._format.is_integer:
                return values.close(self._rng, shape, self._format)
            return self._near(1.5, shape)

        if self._merged.get("size") != "global":
            return
        for side in self._sweep.sample((7, 64, 260), 1):
            yield self.case("range", 2, side, side, draw=draw)

    def _near(self, scale: float, shape: tuple[int, ...]) -> Array:
        return values.make(scale * self._rng.uniform(1, 1.9, shape), self._format)

    def _shape(self, batch: int, channels: int, outputs: Sequence[int]) -> tuple[int, ...]:
        option, space = self._merged.get, np.array(outputs)
        if option("size") not in ("global", None):
            size, stride = np.array(option("size")), np.array(option("stride") or option("size"))
            span = np.array(option("dilation", 1)) * (size - 1) + 1
            if stride.size in (1, len(outputs)) and span.size in (1, len(outputs)):
                # The spare cells are what floor, ceil and "same" treat differently.
                spare = self._rng.integers(0, np.broadcast_to(stride, space.shape))
                spare[-1] = np.ravel(stride)[-1] - 1 if space[-1] in self.wide else spare[-1]
                space = (space - 1) * stride + span + spare
        extents = space.tolist()
        if self._axes is not None:
            # The array has the named axes and at least one more, the last of which is the channels.
            rank = max(self._axes.max() + 1, 0) + max(-self._axes.min(), 0) + 1
            pooled = dict(zip((self._axes % rank).tolist(), extents, strict=False))
            *others, last = (axis for axis in range(rank) if axis not in pooled)
            named = dict.fromkeys(others[:1], batch) | {last: channels} | pooled
            return tuple(named.get(axis, 1) for axis in range(rank))
        return (
            (batch, *extents, channels) if option("channels_last") else (batch, channels, *extents)
        )


# Known mistakes


def _out_of_range(call: Call) -> tuple[Mask, Mask]:
    """Where a sum in the input's type might overflow, and where its terms might underflow."""
    x, format = call.arrays[0], format_of(call.arrays[0].dtype)
    if call.operator == "max_pool" or format.kind != "float":
        return np.zeros((), bool), np.zeros((), bool)
    terms = np.abs(widen(x).astype(np.longdouble)) ** (2 if call.operator == "l2_pool" else 1)
    total, cells = _windows(call).map(terms, 0, lambda c: [c.values.sum(axis=0), c.real])
    is_tiny = (total > 0) & (total < cells * values.smallest_normal(format))
    return np.isfinite(total) & (total * (1 + 2.0**-7) > format.max_value), is_tiny


def _windows(call: Call) -> WindowGrid:
    names = (*_WINDOW_OPTIONS, "axes", "output_size")
    window = {name: call.options[name] for name in names if name in call.options}
    return WindowGrid(call.arrays[0].shape, **window)


def _margins(call: Call) -> dict[int, tuple[int, int]]:
    """For each pooled axis, in the call's order, how far the windows reach past its ends."""
    if call.options.get("output_size") is not None:
        raise ValueError("adaptive windows have no padding")
    x, named = call.arrays[0], call.options.get("axes")
    pooled = _windows(call).pooled if named is None else (np.ravel(named) % x.ndim).tolist()
    along = walks(tuple(x.shape[axis] for axis in pooled), call)
    return {axis: each.margins for axis, each in zip(pooled, along, strict=True)}


def _swapped(expect: Expect, option: str, call: Call) -> Expected | None:
    value = call.options.get(option)
    if not isinstance(value, tuple | list) or value[::-1] == value:
        return None
    return expect(with_options(call, **{option: value[::-1]}))


def _padded_with_zeros(expect: Expect, call: Call) -> Expected:
    margins = _margins(call)
    widths = [margins.get(axis, (0, 0)) for axis in range(call.arrays[0].ndim)]
    padded = with_first(call, np.pad(call.arrays[0], widths))
    return expect(with_options(padded, padding=0, ceil_mode=False))


def _counting_overhang(expect: Expect, call: Call) -> Expected:
    margins = list(_margins(call).values())
    return expect(with_options(call, padding=margins, ceil_mode=False, count_padding=True))


def _scaled_up(expect: Expect, call: Call) -> Expected | None:
    """A sum of squares taken as their mean times the size of a whole window."""
    x = call.arrays[0]
    if call.options.get("mean", True) or x.dtype.kind in "iu":
        return None
    scaled = (widen(x) * np.sqrt(np.prod(_windows(call).size))).astype(x.dtype)
    return expect(with_options(with_first(call, scaled), mean=True))


def _last_index(expect: Expect, call: Call) -> Expected:
    def last(cells: GatheredCells) -> list[Array]:
        best = cells.values.max(axis=0)
        holds = (cells.values == best) | np.isnan(cells.values)
        return [np.where(holds, cells.positions, -1).max(axis=0)]

    lowest = np.iinfo(np.int64).min
    return Expected(
        (expect(call).arrays[0], *_windows(call).map(widen(call.arrays[0]), lowest, last))
    )


def _overflowing(expect: Expect, call: Call) -> Expected | None:
    expected, (overflows, underflows) = expect(call), _out_of_range(call)
    if not overflows.ndim:
        return None
    choices = [replaced(expected, overflows, value) for value in (np.inf, -np.inf, np.nan)]
    if call.operator == "l2_pool":
        choices.append(replaced(expected, underflows, 0.0))
    return any_of(*choices)


def _without_nan(expect: Expect, call: Call) -> Expected | None:
    format = format_of(call.arrays[0].dtype)
    if format.kind != "float":
        return None
    limits = (np.inf, format.max_value)
    return models.nan_becomes(expect(call), 0.0, *limits, *(-limit for limit in limits))


def _narrow_sum(call: Call) -> Expected | None:
    """Cell by cell, in row-major order, rounding or wrapping at each step."""
    x = call.arrays[0]
    if x.itemsize > 2:
        return None

    def total(cells: GatheredCells) -> list[Array]:
        divisor = cells.padded if call.options.get("count_padding", True) else cells.real
        return [widen(np.add.accumulate(cells.values, dtype=x.dtype)[-1]) / divisor]

    (mean,) = _windows(call).map(x, 0, total)
    rounding = call.options.get("rounding") or "nearest_away" if x.dtype.kind in "iu" else None
    return Expected((reference.cast(mean, x.dtype, rounding=rounding),))

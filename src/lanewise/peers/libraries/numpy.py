"""NumPy with ml_dtypes. It has no PReLU or pooling, so those are written as its users would."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from lanewise.formats import format_of
from lanewise.peers import Choice, pipelines
from lanewise.peers.arguments import (
    EPSILON,
    CastArguments,
    DequantizeArguments,
    DrawArguments,
    PoolArguments,
    PreluArguments,
    QuantizeArguments,
    ReadyMadeArguments,
    ReductionArguments,
)
from lanewise.peers.arrays import KINDS
from lanewise.peers.base import Array, Call, Prepared
from lanewise.peers.everyday import EVERYDAY
from lanewise.peers.library import Peer, Ways, lacks, offers
from lanewise.peers.loading import fused_function
from lanewise.peers.quantizers import LEAST_SCALE, TiledMatrix, as_stored
from lanewise.reference.quantization import code_limits


class NumPyPeer(Peer):
    """Written against `xp`, so that it serves CuPy too."""

    name = "numpy"
    refusals: tuple[type[Exception], ...] = (TypeError, ValueError, OverflowError)
    takes_strides = True
    xp: Any = np

    def __init__(self, choice: Choice) -> None:
        self.version = self.xp.__version__
        self._wrap, self._collect = KINDS[self.name].wrap, KINDS[self.name].collect
        self.beyond_avx2 = _beyond_avx2()

    def copier(self, source: Array) -> Callable[[], Any] | None:
        if self.device != "cpu":
            return None
        return partial(np.copyto, np.empty(source.shape, source.dtype), source)

    @contextmanager
    def selected(self) -> Iterator[None]:
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.simplefilter("ignore", np.exceptions.ComplexWarning)
            yield

    @offers(*EVERYDAY, *pipelines.ROW_FUNCTIONS)
    def undecorated(self, call: Call) -> Ways:
        lacks(device=self.device != "cpu")
        function = fused_function(call.operator).undecorated
        yield Prepared(partial(function, *call.arrays, **call.options), self._collect)

    @offers(pipelines.CAMERA)
    def camera(self, call: Call) -> Ways:
        xp, (photons, dark) = self.xp, map(self._wrap, call.arrays)
        gain, random = call.options["gain"], xp.random.default_rng(call.options["seed"])

        def frame() -> Any:
            electrons = random.poisson(photons * 0.8 + dark).astype("float32")
            noise = random.standard_normal(photons.shape, dtype="float32")
            volts = electrons * gain + 100 + 2.5 * noise
            counts = xp.rint(xp.clip(volts, 0, 4095)).astype("uint16")
            pairs = counts[0:-1:2] + counts[1::2]
            return pairs[:, 0:-1:2] + pairs[:, 1::2]

        yield Prepared(frame, self._collect)

    @offers(pipelines.UNARY, pipelines.BINARY)
    def elementary(self, call: Call) -> Ways:
        *arrays, out = map(self._wrap, (*call.arrays, np.empty_like(call.arrays[0])))
        ufunc = pipelines.ufunc_of(call.options["function"])
        yield Prepared(partial(ufunc, *arrays, out=out), self._collect)

    @offers(CastArguments)
    def cast(self, cast: CastArguments) -> Ways:
        lacks(saturate=cast.saturate, truncate=cast.truncate)
        x, out = self._wrap(cast.x), self._wrap(np.empty(cast.x.shape, cast.to.dtype))
        yield Prepared(partial(x.astype, out.dtype), self._collect)
        yield Prepared(partial(self.xp.copyto, out, x, "unsafe"), lambda _: self._collect(out))

    @offers(ReductionArguments, *ReductionArguments.operators, "reduce_sum")
    def reduce(self, reduce: ReductionArguments) -> Ways:
        x = self._wrap(reduce.x)
        # Only arguments that matter are passed: on a small array each one shows in the time.
        options: dict[str, Any] = {} if len(reduce.axes) == x.ndim else {"axis": reduce.axes}
        if reduce.keepdims:
            options["keepdims"] = True
        if reduce.initial is not None:
            options["initial"] = reduce.initial
        if reduce.kind == "sum":
            options["dtype"] = reduce.to.dtype
        yield Prepared(partial(getattr(x, reduce.kind), **options), self._collect)

    @offers(QuantizeArguments)
    def quantize(self, call: QuantizeArguments) -> Ways:
        lacks(given_scales=call.scales is not None)
        xp, x, matrix = self.xp, self._wrap(call.x), TiledMatrix.of(call.scheme, call.x.shape)
        code_type = format_of(matrix.code_type).dtype

        def quantize() -> Any:
            tiled = x.reshape(matrix.tiled).astype(np.float32, copy=False)
            scales = xp.abs(tiled).max((1, 3), keepdims=True) / matrix.half_range
            scales = xp.maximum(scales, np.float32(LEAST_SCALE))
            codes = tiled / scales
            xp.clip(codes, *code_limits(call.scheme), out=codes)
            if call.scheme.is_integer:
                xp.rint(codes, out=codes)
            return matrix.packed(codes.astype(code_type)), scales

        yield Prepared(quantize, partial(as_stored, call=call, unwrap=KINDS[self.name].unwrap))

    @offers(DequantizeArguments)
    def dequantize(self, call: DequantizeArguments) -> Ways:
        q, matrix = call.q, TiledMatrix.of(call.q.scheme, call.q.shape)
        stored, scales = self._wrap(q.codes), matrix.per_block(self._wrap(q.scales))

        def dequantize() -> Any:
            codes = stored
            if q.scheme.bits == 4:
                pairs = stored.view(np.int8)
                codes = self.xp.stack([(pairs << 4) >> 4, pairs >> 4], -1)
            tiled = codes.reshape(matrix.tiled).astype(np.float32)
            tiled *= scales
            return tiled.astype(call.to.dtype, copy=False).reshape(q.shape)

        yield Prepared(dequantize, self._collect)

    @offers(ReadyMadeArguments)
    def ready_made(self, call: ReadyMadeArguments) -> Ways:
        lacks(gelu=call.operator == "gelu", bfloat16=call.x.dtype.name == "bfloat16")
        xp, x = self.xp, self._wrap(call.x)
        others = [None if array is None else self._wrap(array) for array in call.others]

        def softmax(x: Any) -> Any:
            y = x - x.max(-1, keepdims=True)
            return xp.divide(xp.exp(y, out=y), y.sum(-1, keepdims=True), out=y)

        def layer_norm(x: Any, weight: Any, bias: Any) -> Any:
            y = x - x.mean(-1, keepdims=True)
            y /= xp.sqrt(xp.square(y).mean(-1, keepdims=True) + EPSILON)
            y = y if weight is None else xp.multiply(y, weight, out=y)
            return y if bias is None else xp.add(y, bias, out=y)

        composed: dict[str, Any] = {"softmax": softmax, "layer_norm": layer_norm}
        run = partial(composed.get(call.operator) or getattr(xp, call.operator), x, *others)
        yield Prepared(run, self._collect)
        if call.operator not in composed:
            yield Prepared(partial(run, out=run()), self._collect)

    @offers(PreluArguments)
    def prelu(self, prelu: PreluArguments) -> Ways:
        xp, x, slope = self.xp, self._wrap(prelu.x), self._wrap(prelu.slope)
        bounds = [None if bound is None else self._wrap(bound) for bound in (prelu.low, prelu.high)]

        def clamped(y: Any) -> Any:
            return xp.clip(y, *bounds, out=y) if any(b is not None for b in bounds) else y

        yield Prepared(lambda: clamped(xp.where(x < 0, x * slope, x)), self._collect)
        out, negative, zero = xp.empty_like(x), xp.empty_like(x), xp.zeros_like(x)

        def without_branches() -> Any:
            xp.multiply(xp.minimum(x, zero, out=negative), slope, out=negative)
            return clamped(xp.add(xp.maximum(x, zero, out=out), negative, out=out))

        yield Prepared(without_branches, self._collect)

    @offers(PoolArguments, *PoolArguments.operators, "sum_pool")
    def pool(self, pool: PoolArguments) -> Ways:
        # NumPy has no pooling of its own, so it is not to blame for what these slices accept.
        is_hollow = not all(axis.counts(with_padding=False).all() for axis in pool.axes)
        lacks(return_indices=pool.return_indices, empty_windows=is_hollow)
        x = self._wrap(pool.x)
        if pool.kind == "max":
            format = format_of(x.dtype)
            least = -np.inf if format.kind == "float" else format.lowest
            yield Prepared(partial(self._fold, pool, x, "max", least), self._collect)
        elif pool.kind == "sum":
            yield Prepared(self._summing(pool, x), self._collect)
        else:
            # The slices are summed in float64, which is not exact for wider integers.
            lacks(wide_integers=pool.is_integer_mean and pool.x.itemsize > 2)
            divisors = self._wrap(pool.divisors().astype(_sum_type(pool)))
            yield Prepared(partial(self._average, pool, x, divisors), self._collect)

    def _summing(self, pool: PoolArguments, x: Any) -> Callable[[], Any]:
        result, cells = pool.to.dtype, math.prod(pool.each("size"))
        is_float = format_of(x.dtype).kind == "float"
        lacks(wide_integers=not is_float and (x.itemsize == 8 or result.kind not in "iu"))
        total: Any = np.float64 if 8 in (x.itemsize, result.itemsize) else np.float32
        if not is_float:
            total = np.int32 if x.itemsize <= 2 and cells < 2**15 else np.int64

        def run() -> Any:
            y = self._fold(pool, x.astype(total, copy=False), "sum", 0)
            if not is_float:
                inner, outer = np.iinfo(result), np.iinfo(y.dtype)
                y = self.xp.clip(y, max(inner.min, outer.min), min(inner.max, outer.max))
            return y.astype(result, copy=False)

        return run

    def _fold(self, pool: PoolArguments, x: Any, reduction: str, padding: float) -> Any:
        """Combines shifted slices one axis at a time, which beats `sliding_window_view`."""
        if pool.is_global:
            return getattr(x, reduction)(axis=pool.space, keepdims=True)
        if not pool.is_inside:
            x = self.xp.pad(x, pool.around(pool.each("margins"), (0, 0)), constant_values=padding)
        combine = self.xp.maximum if reduction == "max" else self.xp.add
        for position, axis in zip(pool.space, pool.axes, strict=True):
            length = (axis.outputs - 1) * axis.stride + 1
            first, *rest = (
                x[(slice(None),) * position + (slice(start, start + length, axis.stride),)]
                for start in range(0, axis.span, axis.dilation)
            )
            x = combine(first, rest[0]) if rest else first.copy()
            for shifted in rest[1:]:
                combine(x, shifted, out=x)
        return x

    def _average(self, pool: PoolArguments, x: Any, divisors: Any) -> Any:
        xp = self.xp
        wide = x.astype(divisors.dtype, copy=False)
        if pool.zero_point:
            wide = wide - pool.zero_point
        y = self._fold(pool, wide * wide if pool.kind == "l2" else wide, "sum", 0)
        if pool.mean:
            y /= divisors
        if pool.kind == "l2":
            xp.sqrt(y, out=y)
        if pool.is_integer_mean:
            format = format_of(x.dtype)
            y = xp.clip(self._round(y + pool.zero_point, pool), format.lowest, format.highest)
        return y.astype(x.dtype, copy=False)

    def _round(self, y: Any, pool: PoolArguments) -> Any:
        if pool.rounding == "nearest_away":
            return self.xp.trunc(y + self.xp.copysign(0.5, y))
        names = {"nearest_even": "rint", "toward_zero": "trunc", "up": "ceil", "down": "floor"}
        return getattr(self.xp, names[pool.rounding])(y)

    @offers(DrawArguments, "normal", "uniform")
    def shifted_and_scaled(self, draw: DrawArguments) -> Ways:
        xp, generator = self.xp, self.xp.random.default_rng(draw.seed)
        first, second = map(self._wrap, draw.parameters)
        is_normal, out = draw.operator == "normal", xp.empty(draw.shape, first.dtype)
        unit = generator.standard_normal if is_normal else generator.random
        standard = partial(unit, dtype=out.dtype, out=out)

        def scaled() -> Any:
            xp.multiply(standard(), second if is_normal else second - first, out=out)
            return xp.add(out, first, out=out)

        if not is_normal or (out.itemsize == 8 and hasattr(generator, "normal")):
            direct = getattr(generator, draw.operator)
            yield Prepared(partial(direct, first, second, draw.shape), self._collect)
        yield Prepared(standard if draw.is_standard else scaled, self._collect)

    @offers(DrawArguments, "poisson", "binomial")
    def counts(self, draw: DrawArguments) -> Ways:
        *trials, last = draw.parameters
        lacks(dtype=draw.to.name != "int64", nan=any(np.isnan(n).any() for n in trials))
        given = map(self._wrap, (*(n.astype(np.int64) for n in trials), last.astype(np.float64)))
        sampler = getattr(self.xp.random.default_rng(draw.seed), draw.operator)
        yield Prepared(partial(sampler, *given, draw.shape), self._collect)

    @offers(DrawArguments, "gamma")
    def gamma(self, gamma: DrawArguments) -> Ways:
        generator = self.xp.random.default_rng(gamma.seed)
        shape, scale = map(self._wrap, gamma.parameters)
        yield Prepared(partial(generator.gamma, shape, scale, gamma.shape), self._collect)
        if (gamma.parameters[1] == 1).all():
            out = self.xp.empty(gamma.shape, shape.dtype)
            standard = partial(generator.standard_gamma, shape, dtype=out.dtype, out=out)
            yield Prepared(standard, self._collect)


def _beyond_avx2() -> str | None:
    """NumPy picks its kernels when it is imported, which is before any option is read."""
    found = np.show_config(mode="dicts")["SIMD Extensions"].get("found", [])
    wider = " ".join(name for name in found if name.startswith(("AVX512", "X86_V4")))
    return f"start the command with NPY_DISABLE_CPU_FEATURES='{wider}'" if wider else None


def _sum_type(pool: PoolArguments) -> type[np.floating[Any]]:
    is_narrow = pool.x.itemsize == 1 and pool.kind == "avg" and np.prod(pool.each("size")) < 2**15
    needs_float64 = pool.x.itemsize == 8 or (pool.is_integer_mean and not is_narrow)
    return np.float64 if needs_float64 else np.float32

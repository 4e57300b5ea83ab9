"""PyTorch, on the CPU or a CUDA device."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional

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
from lanewise.peers.arrays import KINDS, from_torch, library_type, to_torch
from lanewise.peers.base import Array, Call, Prepared
from lanewise.peers.everyday import EVERYDAY
from lanewise.peers.library import Peer, Ways, hold_onednn, lacks, offers, then
from lanewise.peers.loading import fused_function
from lanewise.peers.quantizers import LEAST_SCALE, TiledMatrix, as_stored
from lanewise.reference.quantization import code_limits

_collect = KINDS["torch"].collect


class OnPyTorch(Peer):
    """What PyTorch shares with the libraries that are built on it."""

    refusals: tuple[type[Exception], ...] = (RuntimeError, TypeError, ValueError, IndexError)

    def __init__(self, choice: Choice) -> None:
        self.version = str(torch.__version__)
        self.device = "cuda" if choice.device == "cuda" else "cpu"
        if self.device == "cuda" and not torch.cuda.is_available():
            raise ValueError(f"PyTorch {self.version} finds no CUDA device")
        if choice.threads is not None:
            torch.set_num_threads(choice.threads)
        if choice.target == "avx2":
            self._hold_to_avx2()

    def _hold_to_avx2(self) -> None:
        hold_onednn()
        os.environ["ATEN_CPU_CAPABILITY"] = "avx2"
        os.environ["MKL_ENABLE_INSTRUCTIONS"] = "AVX2"
        is_held = torch.backends.cpu.get_cpu_capability() == "AVX2"
        self.beyond_avx2 = None if is_held else "it had chosen its kernels already"

    def _wrap(self, array: Array) -> Any:
        return to_torch(array, self.device).clone()  # Its own memory is better aligned.

    @contextmanager
    def selected(self) -> Iterator[None]:
        with torch.inference_mode(), warnings.catch_warnings(action="ignore"):
            yield


class PyTorchPeer(OnPyTorch):
    name = "torch"
    pools_adaptively = True

    def copier(self, source: Array) -> Callable[[], Any] | None:
        view = to_torch(source, self.device)
        return partial(torch.empty(view.shape, dtype=view.dtype, device=self.device).copy_, view)

    @offers(*EVERYDAY)
    def everyday(self, call: Call) -> Ways:
        """`torch.compile` traces NumPy code itself, and leaves to NumPy what it cannot."""
        lacks(device=self.device != "cpu")
        function = torch.compile(fused_function(call.operator).undecorated, dynamic=False)
        # In inference mode, its own guards reject NumPy's arrays.
        run = partial(torch.inference_mode(False)(function), *call.arrays, **call.options)
        yield Prepared(run, KINDS["numpy"].collect)

    @offers(*pipelines.ROW_FUNCTIONS)
    def row_function(self, call: Call) -> Ways:
        name, (x, *weights) = pipelines.ROW_FUNCTIONS[call.operator], map(self._wrap, call.arrays)
        arguments = (-1,) if name == "softmax" else (x.shape[-1:], *weights, EPSILON)
        yield Prepared(partial(getattr(functional, name), x, *arguments), _collect)

    @offers(pipelines.CAMERA)
    def camera(self, call: Call) -> Ways:
        def frame(photons: Any, dark: Any) -> Any:
            electrons = torch.poisson(photons * 0.8 + dark)
            volts = electrons * call.options["gain"] + 100 + 2.5 * torch.randn_like(electrons)
            counts = volts.clamp(0, 4095).round()
            return functional.avg_pool2d(counts[None], 2, divisor_override=1)[0].to(torch.uint16)

        yield from self._compiled_and_eager(frame, call)

    @offers(pipelines.GATED)
    def gated(self, call: Call) -> Ways:
        yield from self._compiled_and_eager(lambda gate, x: functional.silu(gate) * x, call)

    @offers(pipelines.AFFINE)
    def affine(self, call: Call) -> Ways:
        scale, shift = call.options["scale"], call.options["shift"]
        yield from self._compiled_and_eager(
            lambda x: (x * scale + shift).clamp(0, 255).byte(), call
        )

    @offers(pipelines.PRELU_POOL)
    def prelu_pool(self, call: Call) -> Ways:
        window = call.options["size"], 2, call.options["padding"]
        yield from self._compiled_and_eager(
            lambda x, slope: functional.max_pool2d(torch.prelu(x, slope), *window).half(), call
        )

    @offers(pipelines.UNARY, pipelines.BINARY)
    def elementary(self, call: Call) -> Ways:
        name = call.options["function"].replace("power", "pow")
        lacks(function=not hasattr(torch, name) and not hasattr(torch.special, name))
        function = getattr(torch if hasattr(torch, name) else torch.special, name)
        arrays = [self._wrap(array) for array in call.arrays]
        yield Prepared(partial(function, *arrays, out=torch.empty_like(arrays[0])), _collect)

    def _compiled_and_eager(self, function: Callable[..., Any], call: Call) -> Ways:
        """`torch.compile` comes first, so that where it cannot run, PyTorch has no time at all."""
        arrays = [self._wrap(array) for array in call.arrays]
        yield Prepared(partial(torch.compile(function, dynamic=False), *arrays), _collect)
        yield Prepared(partial(function, *arrays), _collect)

    @offers(CastArguments)
    def cast(self, cast: CastArguments) -> Ways:
        lacks(saturate=cast.saturate, truncate=cast.truncate)
        x, dtype = self._wrap(cast.x), library_type("torch", cast.to)
        yield Prepared(partial(x.to, dtype, copy=True), _collect)
        yield Prepared(partial(torch.empty_like(x, dtype=dtype).copy_, x), _collect)

    @offers(ReductionArguments)
    def reduce(self, reduce: ReductionArguments) -> Ways:
        x = self._wrap(reduce.x)
        lacks(initial=reduce.initial is not None, axis=x.ndim and not reduce.axes)
        run = partial(getattr(torch, f"a{reduce.kind}"), x, reduce.axes, reduce.keepdims)
        yield Prepared(run, _collect)
        if len(reduce.axes) == x.ndim and not reduce.keepdims:
            yield Prepared(getattr(x, reduce.kind), _collect)

    @offers(ReductionArguments, "reduce_sum")
    def reduce_sum(self, sum: ReductionArguments) -> Ways:
        x = self._wrap(sum.x)
        lacks(axis=x.ndim and not sum.axes)
        # It has no sum into uint64, but one into int64 has the same bits.
        dtype = torch.int64 if sum.to.name == "uint64" else library_type("torch", sum.to)
        run = partial(torch.sum, x, sum.axes, sum.keepdims, dtype=dtype)
        yield then(Prepared(run, _collect), lambda y: y.view(sum.to.dtype))

    @offers(ReadyMadeArguments)
    def ready_made(self, call: ReadyMadeArguments) -> Ways:
        x = self._wrap(call.x)
        others = [None if array is None else self._wrap(array) for array in call.others]
        runs: dict[str, Callable[..., Any]] = {
            "softmax": partial(torch.softmax, x, -1),
            "layer_norm": partial(functional.layer_norm, x, x.shape[-1:], *others, eps=EPSILON),
            "matmul": partial(torch.matmul, x, *others),
            "gelu": partial(functional.gelu, x),
            "exp": partial(torch.exp, x),
        }
        run = runs[call.operator]
        yield Prepared(run, _collect)
        if call.operator in ("matmul", "exp"):
            yield Prepared(partial(run, out=run()), _collect)

    @offers(PreluArguments)
    def prelu(self, prelu: PreluArguments) -> Ways:
        x, slope = self._wrap(prelu.x), self._wrap(prelu.slope)
        varying = [axis for axis, extent in enumerate(slope.shape) if extent != 1]
        lacks(broadcast_slope=len(varying) > 1)
        # PyTorch takes the channels from axis 1, so it is given a view that has them there.
        channels = 1 + (varying[0] if varying else 0)
        run = partial(torch.prelu, torch.atleast_1d(x)[None].movedim(channels, 1), slope.flatten())
        bounds = [None if bound is None else float(bound) for bound in (prelu.low, prelu.high)]
        way = Prepared(run if bounds == [None, None] else lambda: run().clamp_(*bounds), _collect)
        yield then(way, lambda y: np.moveaxis(y, 1, channels).reshape(prelu.x.shape))

    @offers(PoolArguments, *PoolArguments.operators, "sum_pool")
    def pool(self, pool: PoolArguments) -> Ways:
        lacks(
            uneven_padding=pool.each("before") != pool.each("after"),
            dilation=pool.kind != "max" and pool.is_dilated,
        )
        channels = -1 if pool.channels_last else 1
        x = self._wrap(np.ascontiguousarray(pool.x)).movedim(channels, 1)
        for run in _poolings(pool, x):
            yield then(Prepared(run, _collect_stored), lambda y: np.moveaxis(y, 1, channels))

    @offers(DrawArguments, "normal", "uniform")
    def shifted_and_scaled(self, draw: DrawArguments) -> Ways:
        generator = torch.Generator(self.device).manual_seed(draw.seed)
        first, second = map(self._wrap, draw.parameters)
        out = torch.empty(draw.shape, dtype=first.dtype, device=self.device)
        fill = partial(getattr(out, f"{draw.operator}_"), generator=generator)
        if first.numel() == second.numel() == 1:
            yield Prepared(partial(fill, first.item(), second.item()), _collect)
        elif draw.operator == "normal":
            means, stds = first.expand(draw.shape), second.expand(draw.shape)
            yield Prepared(partial(torch.normal, means, stds, generator=generator), _collect)
            yield Prepared(lambda: fill().mul_(second).add_(first), _collect)
        else:
            torch.manual_seed(draw.seed)
            law = torch.distributions.Uniform(first, second, validate_args=draw.is_invalid)
            yield Prepared(partial(law.sample, draw.samples), _collect)
            yield Prepared(lambda: fill().mul_(second - first).add_(first), _collect)

    @offers(DrawArguments, "poisson", "binomial")
    def counts(self, draw: DrawArguments) -> Ways:
        generator = torch.Generator(self.device).manual_seed(draw.seed)
        given = [self._wrap(x).expand(draw.shape) for x in draw.parameters]
        if draw.operator == "poisson":
            lacks(dtype=draw.to.name not in ("int64", draw.parameters[0].dtype.name))
        else:  # It takes n as a float of p's type.
            lacks(dtype=not given[0].is_floating_point() and given[1].dtype != torch.float64)
            given[0] = given[0].to(given[1].dtype)
        yield Prepared(partial(getattr(torch, draw.operator), *given, generator), _collect)

    @offers(DrawArguments, "gamma")
    def gamma(self, gamma: DrawArguments) -> Ways:
        torch.manual_seed(gamma.seed)
        shape, scale = map(self._wrap, gamma.parameters)
        law = torch.distributions.Gamma(shape, 1 / scale, validate_args=gamma.is_invalid)
        yield Prepared(partial(law.sample, gamma.samples), _collect)

    @offers(QuantizeArguments)
    def quantize(self, call: QuantizeArguments) -> Ways:
        lacks(given_scales=call.scales is not None)
        matrix, x = TiledMatrix.of(call.scheme, call.x.shape), self._wrap(call.x)
        code_type = library_type("torch", matrix.code_type)
        limits, half_range = code_limits(call.scheme), matrix.half_range
        is_integer = call.scheme.is_integer

        def quantize(x: Any) -> Any:
            tiled = x.reshape(matrix.tiled).float()
            scales = tiled.abs().amax((1, 3), keepdim=True) / half_range
            scales = scales.clamp_(min=LEAST_SCALE)
            codes = (tiled / scales).clamp_(*limits)
            return matrix.packed((codes.round_() if is_integer else codes).to(code_type)), scales

        collect = partial(as_stored, call=call, unwrap=from_torch)
        yield Prepared(partial(quantize, x), collect)
        yield Prepared(compiled(quantize, x), collect)

    @offers(DequantizeArguments)
    def dequantize(self, call: DequantizeArguments) -> Ways:
        q, dtype = call.q, library_type("torch", call.to)
        matrix, shape, is_packed = TiledMatrix.of(q.scheme, q.shape), q.shape, q.scheme.bits == 4

        def dequantize(codes: Any, scales: Any) -> Any:
            if is_packed:
                pairs = codes.view(torch.int8)
                codes = torch.stack([(pairs << 4) >> 4, pairs >> 4], -1)
            tiled = codes.reshape(matrix.tiled).float() * matrix.per_block(scales)
            return tiled.to(dtype).reshape(shape)

        operands = self._wrap(q.codes), self._wrap(q.scales)
        yield Prepared(partial(dequantize, *operands), _collect)
        yield Prepared(compiled(dequantize, *operands), _collect)


def compiled(function: Callable[..., Any], *operands: Any) -> Callable[[], Any]:
    """The call through `torch.compile`, which has compiled it for these very shapes."""
    # PyTorch stops compiling a function after a few variants, and silently runs it eagerly.
    torch.compiler.reset()
    run = partial(torch.compile(function, fullgraph=True, dynamic=False), *operands)
    run()
    return run


def _operator(name: str, pool: PoolArguments, **options: Any) -> Callable[[Any], Any]:
    return partial(
        getattr(functional, f"{name}_pool{len(pool.axes)}d"),
        kernel_size=pool.each("size"),
        stride=pool.each("stride"),
        ceil_mode=pool.axes[0].ceil_mode,
        **options,
    )


def _average(pool: PoolArguments) -> Callable[[Any], Any]:
    return _operator("avg", pool, padding=pool.each("before"), count_include_pad=pool.count_padding)


def _poolings(pool: PoolArguments, x: Any) -> Iterator[Callable[[], Any]]:
    space = tuple(range(2, x.ndim))
    if pool.output_size is not None:
        lacks(output_size=pool.kind not in ("max", "avg"), integers=not x.is_floating_point())
        options = {"return_indices": pool.return_indices} if pool.kind == "max" else {}
        adaptive = getattr(functional, f"adaptive_{pool.kind}_pool{len(space)}d")
        yield partial(adaptive, x, pool.output_size, **options)
    elif pool.is_integer_mean:
        lacks(integers=pool.kind != "avg" or x.element_size() != 1)
        lacks(rounding=not pool.may_round_to_even)
        yield partial(_average(pool), _quantized(x, pool.zero_point))
    elif pool.kind == "max":
        options = {"dilation": pool.each("dilation"), "return_indices": pool.return_indices}
        greatest = _operator("max", pool, padding=pool.each("before"), **options)
        yield partial(greatest, x)
        if pool.is_global and not pool.return_indices:
            yield partial(x.amax, space, True)
        elif x.dtype in (torch.int8, torch.uint8) and not pool.return_indices:
            # Its quantized kernel keeps no indices, so it is the faster one.
            yield partial(greatest, _quantized(x))
    elif pool.kind == "sum":
        lacks(dtype=pool.dtype is not None, one_axis=len(space) == 1, bool=x.dtype == torch.bool)
        yield partial(_operator("avg", pool, padding=pool.each("before"), divisor_override=1), x)
    elif pool.mean:
        averages = [_average(pool)]
        if pool.is_global:
            averages.append(partial(torch.mean, dim=space, keepdim=True))
        for average in averages:
            yield partial(average if pool.kind == "avg" else partial(_root_mean_square, average), x)
    else:
        lacks(padding=any(pool.each("before")))
        size = pool.each("size")
        options = {"norm_type": 2, "kernel_size": size[0] if len(size) == 1 else tuple(size)}
        yield partial(_operator("lp", pool), x, **options)


def _root_mean_square(average: Callable[[Any], Any], x: Any) -> Any:
    return average(x * x).sqrt_()


def _quantized(x: Any, zero_point: int = 0) -> Any:
    return torch._make_per_tensor_quantized_tensor(x, 1.0, zero_point)


def _collect_stored(result: Any) -> Any:
    return _collect(result.int_repr() if getattr(result, "is_quantized", False) else result)

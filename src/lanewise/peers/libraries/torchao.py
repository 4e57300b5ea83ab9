"""torchao on the CPU: its MX and NVFP4 functions, and its primitives for float8 and integers."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import torch

from lanewise.peers import Choice
from lanewise.peers.arguments import DequantizeArguments, QuantizeArguments, matrix_block
from lanewise.peers.arrays import from_torch, library_type
from lanewise.peers.base import NotCovered, Prepared
from lanewise.peers.libraries.torch import OnPyTorch, compiled
from lanewise.peers.library import Ways, lacks, offers
from lanewise.peers.quantizers import as_stored, one_code_each
from lanewise.schemes import E8M0, Scheme

# On import it warns of CUDA libraries that it cannot load, which nothing here needs.
logging.disable(logging.WARNING)
try:
    import torchao
    from torchao.prototype.mx_formats import mx_tensor, nvfp4_tensor
    from torchao.quantization import quant_primitives as primitives
finally:
    logging.disable(logging.NOTSET)

_MX_ELEMENTS = {
    "float8_e4m3fn": torch.float8_e4m3fn,
    "float8_e5m2": torch.float8_e5m2,
    "float6_e2m3fn": "fp6_e2m3",
    "float6_e3m2fn": "fp6_e3m2",
    "float4_e2m1fn": torch.float4_e2m1fn_x2,
}


class TorchaoPeer(OnPyTorch):
    name = "torchao"
    refusals = (*OnPyTorch.refusals, AssertionError)

    def __init__(self, choice: Choice) -> None:
        super().__init__(choice)
        self.version = str(torchao.__version__)

    @offers(QuantizeArguments)
    def quantize(self, call: QuantizeArguments) -> Ways:
        scheme, x = call.scheme, self._wrap(call.x)
        lacks(float64=call.x.dtype == np.float64)
        block = matrix_block(scheme, call.x.shape)
        collect = partial(as_stored, call=call, unwrap=from_torch)
        if scheme.scale_dtype == "float32":
            given = (call.scales, call.zero_points)
            parts = [self._wrap(part) for part in given if part is not None]
            function = _to_integers if scheme.is_integer else _to_float8
            yield Prepared(partial(function, scheme, block, x, *parts), collect)
            return
        lacks(given_scales=call.scales is not None)
        if scheme.has_global_scale:
            quantizer: Callable[[Any], Any] = _to_nvfp4
            yield Prepared(partial(quantizer, x), collect)
        else:
            element = _mx_element(scheme, block)
            yield Prepared(partial(_to_mx(element, block[1], scheme.rule), x), collect)
            # Inductor cannot compile the rule "even". The library's default does no more work.
            quantizer = _to_mx(element, block[1], "floor" if scheme.rule == "even" else scheme.rule)
        # Inductor has no e8m0 type on the CPU, so that name is made to stand for plain bytes. The
        # compiled function checks the name on every call, and would compile anew if it changed.
        with_byte_scales = mock.patch.object(torch, E8M0, torch.uint8)
        run = with_byte_scales(compiled)(quantizer, x)
        yield Prepared(with_byte_scales(run), collect)

    @offers(DequantizeArguments)
    def dequantize(self, call: DequantizeArguments) -> Ways:
        q, dtype = call.q, library_type("torch", call.to)
        scheme, scales = q.scheme, self._wrap(q.scales)
        lacks(float64=call.to.name == "float64")
        block = matrix_block(scheme, q.shape)
        if scheme.scale_dtype == "float32":
            codes = self._wrap(one_code_each(q))
            if scheme.is_integer:
                zero_points = None if q.zero_points is None else self._wrap(q.zero_points)
                arguments = (codes, block, scales, zero_points, codes.dtype, *scheme.code_range)
                run = partial(primitives.dequantize_affine, *arguments, output_dtype=dtype)
            else:
                run = partial(primitives._dequantize_affine_float8, codes, scales, dtype)
            yield Prepared(run, from_torch)
            return
        codes = self._wrap(q.codes)
        if scheme.has_global_scale:
            lacks(block=block != (1, 16))
            multiplier = 1 / self._wrap(q.global_scale)
            tensor = nvfp4_tensor.NVFP4Tensor(codes, scales, 16, dtype, multiplier)
            decoder: Callable[..., Any] = lambda q: q.dequantize(dtype)  # noqa: E731
            operands = [tensor]
        else:
            element = _mx_element(scheme, block)
            decoder = lambda *q: mx_tensor.to_dtype(*q, element, block[1], dtype)  # noqa: E731
            operands = [codes, scales]
        yield Prepared(partial(decoder, *operands), from_torch)
        yield Prepared(compiled(decoder, *operands), from_torch)


def _mx_element(scheme: Scheme, block: tuple[int, int]) -> Any:
    lacks(scale_dtype=scheme.scale_dtype != E8M0, block=block[0] != 1)
    if scheme.element not in _MX_ELEMENTS:
        raise NotCovered(scheme.element)
    return _MX_ELEMENTS[scheme.element]


def _to_mx(element: Any, block_size: int, rule: str | None) -> Callable[[Any], Any]:
    mode = mx_tensor.ScaleCalculationMode(rule)
    return lambda x: mx_tensor.to_mx(x, element, block_size, mode)


def _to_nvfp4(x: Any) -> Any:
    multiplier = nvfp4_tensor.per_tensor_amax_to_scale(x.abs().max())
    scales, codes = nvfp4_tensor.nvfp4_quantize(x, 16, multiplier)
    return codes, scales, multiplier


def _to_float8(scheme: Scheme, block: tuple[int, int], x: Any, scales: Any = None) -> Any:
    dtype = library_type("torch", scheme.element)
    if scales is None:
        scales = primitives._choose_scale_float8(x, block, dtype)
    return primitives._quantize_affine_float8(x, scales, dtype), scales


def _to_integers(
    scheme: Scheme, block: tuple[int, int], x: Any, scales: Any = None, zero_points: Any = None
) -> Any:
    codes = (library_type("torch", scheme.zero_point_format), *scheme.code_range)
    if scales is None:
        mapping = primitives.MappingType["SYMMETRIC" if scheme.symmetric else "ASYMMETRIC"]
        scales, zero_points = primitives.choose_qparams_affine(
            x, mapping, block, *codes, scale_dtype=torch.float32
        )
    elif zero_points is None:
        zero_points = torch.zeros_like(scales)
    return primitives.quantize_affine(x, block, scales, zero_points, *codes), scales, zero_points

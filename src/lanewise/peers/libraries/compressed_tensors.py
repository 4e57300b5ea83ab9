"""compressed-tensors on the CPU, called as its compressors and a min-max observer call it."""

from __future__ import annotations

from functools import partial
from importlib import metadata
from typing import Any

import numpy as np
import torch
from compressed_tensors.compressors.nvfp4 import helpers as fp4
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.quantization.lifecycle import forward
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

from lanewise.peers import Choice
from lanewise.peers.arguments import DequantizeArguments, QuantizeArguments, matrix_block
from lanewise.peers.arrays import from_torch, library_type
from lanewise.peers.base import Prepared
from lanewise.peers.libraries.torch import OnPyTorch
from lanewise.peers.library import Ways, lacks, offers
from lanewise.peers.quantizers import as_stored, one_code_each
from lanewise.schemes import E8M0, Scheme

_FP4 = "float4_e2m1fn"
_ELEMENTS = ("float8_e4m3fn", _FP4, "int4", "int8")


class CompressedTensorsPeer(OnPyTorch):
    name = "compressed-tensors"

    def __init__(self, choice: Choice) -> None:
        super().__init__(choice)
        self.version = metadata.version(self.name)

    @offers(QuantizeArguments)
    def quantize(self, call: QuantizeArguments) -> Ways:
        scheme, x = call.scheme, self._wrap(call.x)
        lacks(float64=call.x.dtype == np.float64)
        settings = _settings(scheme, call.x.shape)
        rows, columns = scheme.block_shape(call.x.shape)
        code_type = None if scheme.element == _FP4 else settings.pytorch_dtype()

        def encode(scales: Any, zero_points: Any = None, global_scale: Any = None) -> Any:
            codes = forward.quantize(x, scales, zero_points, settings, code_type, global_scale)
            return fp4.pack_fp4_to_uint8(codes) if scheme.element == _FP4 else codes

        def measure_and_encode() -> Any:
            tiled = x.reshape(len(x) // rows, rows, -1, columns)
            least, greatest = tiled.amin((1, 3)), tiled.amax((1, 3))
            factor = None
            if scheme.has_global_scale:
                factor = generate_gparam(least.min(), greatest.max())
            scales, zero_points = calculate_qparams(least, greatest, settings, factor)
            codes = encode(scales, zero_points, factor)
            return codes, scales, factor if scheme.symmetric else zero_points

        collect = partial(as_stored, call=call, unwrap=from_torch)
        if call.scales is None:
            yield Prepared(measure_and_encode, collect)
        else:
            scales = _multipliers(self._wrap(call.scales), scheme)
            zero_points = None if call.zero_points is None else self._wrap(call.zero_points)
            yield Prepared(partial(encode, scales, zero_points), collect)

    @offers(DequantizeArguments)
    def dequantize(self, call: DequantizeArguments) -> Ways:
        q, dtype = call.q, library_type("torch", call.to)
        settings, is_fp4 = _settings(q.scheme, q.shape), q.scheme.element == _FP4
        codes = self._wrap(q.codes if is_fp4 else one_code_each(q))
        scales, zero_points, global_scale = (
            None if part is None else self._wrap(part)
            for part in (q.scales, q.zero_points, q.global_scale)
        )

        def decode() -> Any:
            numbers = fp4.unpack_fp4_from_uint8(codes, *q.shape) if is_fp4 else codes
            multipliers = _multipliers(scales, q.scheme)
            y = forward.dequantize(numbers, multipliers, zero_points, settings, dtype, global_scale)
            return y.to(dtype)  # With a scale for each row, the result has the scales' type.

        yield Prepared(decode, from_torch)


def _settings(scheme: Scheme, shape: tuple[int, ...]) -> Any:
    lacks(element=scheme.element not in _ELEMENTS)
    rows, columns = matrix_block(scheme, shape)
    settings: dict[str, Any] = {"strategy": "group", "group_size": columns}
    if scheme.scale_dtype == E8M0:
        lacks(block=(rows, columns) != (1, 32))
        settings |= {"scale_dtype": torch.uint8, "zp_dtype": torch.uint8}
    elif scheme.has_global_scale:
        lacks(block=rows != 1)
        float8 = torch.float8_e4m3fn
        settings |= {"strategy": "tensor_group", "scale_dtype": float8, "zp_dtype": float8}
    else:
        lacks(scale_dtype=scheme.scale_dtype != "float32")
        if rows > 1:
            settings = {"strategy": "block", "block_structure": [rows, columns]}
        elif columns == shape[1]:
            settings = {"strategy": "channel"}
    kind = "int" if scheme.is_integer else "float"
    return QuantizationArgs(num_bits=scheme.bits, type=kind, symmetric=scheme.symmetric, **settings)


def _multipliers(scales: Any, scheme: Scheme) -> Any:
    """Its functions take scales as numbers, so PyTorch reads the stored ones."""
    return (scales.view(torch.float8_e8m0fnu) if scheme.scale_dtype == E8M0 else scales).float()

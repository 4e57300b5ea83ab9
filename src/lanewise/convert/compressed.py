"""How compressed-tensors stores each scheme, and how its config describes it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lanewise.convert.weights import Tensor
from lanewise.formats import FORMATS
from lanewise.schemes import E8M0, Scheme

PACKED_INTEGERS, PLAIN_INTEGERS = "pack-quantized", "int-quantized"
FORMAT_NAMES = {
    "fp8": "float-quantized",
    "fp8_block": "float-quantized",
    # transformers reads experts of 8-bit integers only if they are packed.
    "int8": PACKED_INTEGERS,
    "int4": PACKED_INTEGERS,
    "mxfp8": "mxfp8-quantized",
    "mxfp4": "mxfp4-pack-quantized",
    "nvfp4": "nvfp4-pack-quantized",
}
"""The schemes that a model can be written in, and what compressed-tensors calls their formats."""

BAND_VALUES = 1 << 19
"""A matrix is handled in bands of whole rows, with about this many values."""
MAX_BAND_VALUES = 1 << 23
"""A band holds at least one row of blocks, so this limits the width of a matrix."""
WORD_BITS = 32


@dataclass(frozen=True, slots=True)
class LayerTensors:
    """The tensors that stand for one quantized weight."""

    codes: Tensor
    scales: Tensor
    extra: Tensor | None
    """The shape of packed integers, or the global scale of NVFP4."""

    @staticmethod
    def of(weight: Tensor, scheme: Scheme, format_name: str) -> LayerTensors:
        name, (rows, columns) = weight.name, weight.shape
        scales = Tensor.of(f"{name}_scale", scheme.scale_format, scheme.scales_shape(weight.shape))
        extra = None
        if format_name == PACKED_INTEGERS:
            words = packed_words(columns, scheme.bits)
            codes = Tensor.of(f"{name}_packed", FORMATS["int32"], (rows, words))
            extra = Tensor.of(f"{name}_shape", FORMATS["int64"], (2,))
        else:
            codes_name = f"{name}_packed" if scheme.bits == 4 else name
            codes = Tensor.of(codes_name, scheme.code_format, scheme.codes_shape(weight.shape))
        if scheme.has_global_scale:
            extra = Tensor.of(f"{name}_global_scale", FORMATS["float32"], (1,))
        return LayerTensors(codes, scales, extra)


def packed_words(count: int, bits: int) -> int:
    """How many int32 hold that many codes."""
    return -(-count * bits // WORD_BITS)


def flip_sign_bits(codes: NDArray[Any], bits: int) -> None:
    """Turns two's complement codes into the packed ones, which are offset by half their range.

    It also turns them back.
    """
    as_bytes = codes.view(np.uint8)
    np.bitwise_xor(as_bytes, 0x88 if bits == 4 else 0x80, out=as_bytes)


def band_rows(width: int, multiple: int, values: int = BAND_VALUES) -> int:
    return max(values // (width * multiple), 1) * multiple


def quantization_config(scheme: Scheme, format_name: str, ignore: list[str]) -> dict[str, Any]:
    """What config.json says of a model whose linear layers, but for `ignore`, are quantized."""
    weights: dict[str, Any] = {
        "num_bits": scheme.bits,
        "type": "int" if scheme.is_integer else "float",
        "symmetric": True,
        "dynamic": False,
    }
    match scheme.block:
        case (None,):
            weights["strategy"] = "channel"
        case (size,):
            strategy = "tensor_group" if scheme.has_global_scale else "group"
            weights |= {"strategy": strategy, "group_size": size}
        case tile:
            weights |= {"strategy": "block", "block_structure": tile}
    if scheme.scale_dtype == E8M0 or scheme.has_global_scale:
        weights["scale_dtype"] = f"torch.{scheme.scale_format}"
    # Without a format of its own, the group is taken for whatever its weights usually are.
    group = {"targets": ["Linear"], "format": format_name, "weights": weights}
    return {
        "quant_method": "compressed-tensors",
        "format": format_name,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ignore,
    }

"""How compressed-tensors stores each scheme, and how its config describes it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lanewise.convert.weights import Tensor
from lanewise.formats import FORMATS
from lanewise.schemes import E8M0, Scheme

PACKED_INTEGERS = "pack-quantized"
FORMAT_NAMES = {
    "fp8": "float-quantized",
    "fp8_block": "float-quantized",
    # Servers take integers without quantized activations only if they are packed.
    "int8": PACKED_INTEGERS,
    "int4": PACKED_INTEGERS,
    "int4_asym": PACKED_INTEGERS,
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


class LayerTensors(NamedTuple):
    """The tensors that stand for one quantized weight."""

    codes: Tensor
    scales: Tensor
    extra: Tensor | None
    """The shape of packed integers, or the global scale of NVFP4."""
    zero_points: Tensor | None

    @staticmethod
    def of(weight: Tensor, scheme: Scheme) -> LayerTensors:
        name, (rows, columns) = weight.name, weight.shape
        scales = Tensor.of(f"{name}_scale", scheme.scale_format, scheme.scales_shape(weight.shape))
        extra = zero_points = None
        if scheme.is_integer:
            words = packed_words(columns, scheme.bits)
            codes = Tensor.of(f"{name}_packed", FORMATS["int32"], (rows, words))
            extra = Tensor.of(f"{name}_shape", FORMATS["int64"], (2,))
        else:
            codes_name = f"{name}_packed" if scheme.bits == 4 else name
            codes = Tensor.of(codes_name, scheme.code_format, scheme.codes_shape(weight.shape))
        if scheme.has_global_scale:
            extra = Tensor.of(f"{name}_global_scale", FORMATS["float32"], (1,))
        if not scheme.symmetric:
            shape = packed_words(rows, scheme.bits), scales.shape[1]
            zero_points = Tensor.of(f"{name}_zero_point", FORMATS["int32"], shape)
        return LayerTensors(codes, scales, extra, zero_points)


@dataclass(frozen=True)
class Group:
    """The layers that have one scheme."""

    name: str
    scheme: Scheme
    targets: list[str]
    has_activations: bool
    """Whether a server is to quantize the layers' inputs, with scales that it finds as it runs."""


def packed_words(count: int, bits: int) -> int:
    """How many int32 hold that many codes."""
    return -(-count * bits // WORD_BITS)


def flip_sign_bits(codes: NDArray[Any], bits: int) -> None:
    """Turns two's complement codes into the packed ones, which are offset by half their range.

    It also turns them back.
    """
    as_bytes = codes.view(np.uint8)
    np.bitwise_xor(as_bytes, 0x88 if bits == 4 else 0x80, out=as_bytes)


def pack_zero_points(points: NDArray[np.int8], bits: int) -> NDArray[np.uint32]:
    """They are offset as the codes are, but packed down the columns."""
    shifts = np.arange(0, WORD_BITS, bits, dtype=np.uint32).reshape(-1, 1)
    unsigned = (points.astype(np.int32) + (1 << (bits - 1))).astype(np.uint32)
    whole = np.pad(unsigned, ((0, -len(points) % len(shifts)), (0, 0)))
    words: NDArray[np.uint32] = whole.reshape(-1, len(shifts), points.shape[1]) << shifts
    return words.sum(axis=1, dtype=np.uint32)  # type: ignore[no-any-return]


def row_multiple(scheme: Scheme, shape: tuple[int, ...]) -> int:
    """A band of a weight that is written starts at a row that is a multiple of this."""
    return scheme.block_shape(shape)[0] if scheme.symmetric else WORD_BITS // scheme.bits


def band_rows(width: int, multiple: int, values: int = BAND_VALUES) -> int:
    return max(values // (width * multiple), 1) * multiple


def quantization_config(
    groups: Sequence[Group], ignore: list[str], dequantize: bool
) -> dict[str, Any]:
    """What config.json says of the model. `dequantize` is an option of transformers alone."""
    return {
        "quant_method": "compressed-tensors",
        # SGLang looks here for the format of experts, so this never says "mixed-precision".
        "format": FORMAT_NAMES[groups[0].name],
        "quantization_status": "compressed",
        "config_groups": {f"group_{n}": _described(group) for n, group in enumerate(groups)},
        "ignore": ignore,
    } | ({"dequantize": True} if dequantize else {})


def _described(group: Group) -> dict[str, Any]:
    scheme = group.scheme
    common: dict[str, Any] = {
        "num_bits": scheme.bits,
        "type": "int" if scheme.is_integer else "float",
        "symmetric": scheme.symmetric,
    }
    if scheme.scale_dtype == E8M0 or scheme.has_global_scale:
        common["scale_dtype"] = f"torch.{scheme.scale_format}"
    *rows, size = scheme.block or (None,)
    weights: dict[str, Any] = {"strategy": "channel"}
    inputs: dict[str, Any] = {"strategy": "token"}
    if size:
        strategy = "tensor_group" if scheme.has_global_scale else "group"
        weights = inputs = {"strategy": strategy, "group_size": size}
    if rows:
        weights = {"strategy": "block", "block_structure": scheme.block}
    described = {
        "targets": group.targets,
        # Without a format of its own, the group is taken for whatever its weights usually are.
        "format": FORMAT_NAMES[group.name],
        "weights": common | {"dynamic": False} | weights,
    }
    if group.has_activations:
        described["input_activations"] = common | {"dynamic": True} | inputs
    return described

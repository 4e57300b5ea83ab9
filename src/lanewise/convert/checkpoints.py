"""Finding the quantized weights of compressed-tensors, DeepSeek-style and gpt-oss checkpoints."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lanewise.convert import compressed
from lanewise.convert.decoding import CodedWeight, DecodeExpertsStep, DecodeStep
from lanewise.convert.losses import BLOCK_VALUES
from lanewise.convert.refusals import already_quantized, cannot_decode, check_decodable
from lanewise.convert.settings import Settings
from lanewise.convert.steps import ConversionStep, DropStep
from lanewise.convert.weights import StoredTensor, brief, shared
from lanewise.schemes import E8M0, SCALE_TYPES, SCHEMES, Scheme

Block = tuple[int | None, ...] | None

_FORMATS = {*compressed.FORMAT_NAMES.values(), compressed.PLAIN_INTEGERS, "naive-quantized"}
_FORMATS |= {"mixed-precision", "dense"}
_SCALES = ("weight_scale", "weight_scale_inv")
_ACTIVATION_PARAMETERS = {
    *("input_scale", "input_zero_point", "input_global_scale", "activation_scale"),
    *("output_scale", "output_zero_point", "q_scale", "k_scale", "v_scale", "kv_scale"),
}
_WEIGHT_KEYS = {
    *("num_bits", "type", "symmetric", "strategy", "group_size", "block_structure", "dynamic"),
    *("actorder", "scale_dtype", "zp_dtype", "observer", "observer_kwargs"),
}
# Weights that were transformed before they were quantized do not decode to the model's.
_TRANSFORM = re.compile(r"transform_|rotat|convrot|hadamard|permut|shuffl|swizzl")
_MAX_EXPERT_BYTES = 64 << 20


@dataclass(frozen=True)
class WeightFormat:
    """One of the ways in which a config says that weights are quantized."""

    is_integer: bool
    bits: int
    block: Block
    symmetric: bool = True


def weight_formats(root: Path, where: str, described: Any) -> list[WeightFormat]:
    """Reads a quantization_config, or refuses it by name. `where` says where it stands."""
    method = described.get("quant_method") if isinstance(described, dict) else None
    try:
        if method in ("compressed-tensors", "fp8", "mxfp8", "mxfp4"):
            _refuse_keys(described, _TRANSFORM.search)
        if method == "compressed-tensors":
            return list(_compressed_tensors_formats(described))
        if method == "fp8":
            tile = described.get("weight_block_size")
            blocks: list[Block] = [_extents(tile, 2)] if tile else [None, (None,)]
            return [WeightFormat(False, 8, block) for block in blocks]
        if method == "mxfp8":
            return [
                WeightFormat(False, 8, _extents(described.get("weight_block_size") or [1, 32], 2))
            ]
        if method == "mxfp4":
            return []  # The names of gpt-oss's tensors say all that there is to know.
    except (AttributeError, KeyError, TypeError):
        raise already_quantized(root, f"{method}: {where}, which is malformed") from None
    except ValueError as error:
        raise already_quantized(root, f"{method} with {error}, which cannot be read") from None
    raise already_quantized(root, f"{brief(method)}: {where}" if method else where)


def _refuse_keys(described: dict[str, Any], is_unknown: Callable[[str], object]) -> None:
    for key, value in described.items():
        if value and is_unknown(key):
            raise ValueError(f"the setting {brief(key)}")


def _compressed_tensors_formats(described: dict[str, Any]) -> Iterator[WeightFormat]:
    if (sparse := (described.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise ValueError(f"the format {brief(sparse)}")
    for group in (described.get("config_groups") or {}).values():
        name = group.get("format") or described.get("format") or "dense"
        if name not in _FORMATS:
            raise ValueError(f"the format {brief(name)}")
        if weights := group.get("weights"):
            _refuse_keys(weights, lambda key: key not in _WEIGHT_KEYS)
            kind, bits = weights.get("type", "int"), weights.get("num_bits", 8)
            if kind not in ("int", "float") or bits not in (4, 8):
                raise ValueError(f"{brief(bits)}-bit weights of the type {brief(kind)}")
            symmetric = bool(weights.get("symmetric", True))
            yield WeightFormat(kind == "int", int(bits), _block_of(weights), symmetric)


def _block_of(weights: dict[str, Any]) -> Block:
    size = weights.get("group_size")
    implied = "tensor" if size is None else "channel" if size == -1 else "group"
    match weights.get("strategy") or implied:
        case "tensor":
            return None
        case "channel":
            return (None,)
        case "group" | "tensor_group":
            return _extents([size], 1)
        case "block":
            return _extents(weights["block_structure"], 2)
        case strategy:
            raise ValueError(f"the strategy {brief(strategy)}")


def _extents(block: Any, rank: int) -> Block:
    is_valid = isinstance(block, list) and len(block) == rank
    if not is_valid or not all(type(extent) is int and extent > 0 for extent in block):
        raise ValueError(f"blocks of {brief(block)}")
    return tuple(block)


def decoding_steps(
    tensors: Sequence[StoredTensor], formats: Sequence[WeightFormat], settings: Settings
) -> list[ConversionStep]:
    """Steps that decode a model's quantized weights and drop what only they had a use for."""
    steps = list(_expert_steps(tensors, settings))
    if formats:
        layers: dict[str, dict[str, StoredTensor]] = {}
        for tensor in tensors:
            layer, dot, leaf = tensor.name.rpartition(".")
            layers.setdefault(layer + dot, {})[leaf] = tensor
        for prefix, parts in layers.items():
            steps += _layer_steps(prefix, parts, formats, settings)
    if steps:
        counts = Counter(tensor.name for tensor in tensors)
        for step in steps:
            if step.results:
                check_decodable(step.sources, settings)
            if twice := [tensor for tensor in step.sources if counts[tensor.name] > 1]:
                raise cannot_decode(twice[0], "is stored twice")
    return steps


def _layer_steps(
    prefix: str, parts: dict[str, StoredTensor], formats: Sequence[WeightFormat], settings: Settings
) -> Iterator[ConversionStep]:
    for leaf in parts.keys() & _ACTIVATION_PARAMETERS:
        yield DropStep(parts[leaf], "it quantized activations")
    codes = parts.get("weight_packed") or parts.get("weight")
    scales = next((parts[leaf] for leaf in _SCALES if leaf in parts), None)
    if codes is None or scales is None:
        return
    if "weight_g_idx" in parts:
        raise cannot_decode(parts["weight_g_idx"], "reorders its groups, which cannot be read")
    readings = [_reading(f"{prefix}weight", codes, scales, parts, format) for format in formats]
    # Formats may differ in words alone, as a group of a row's width does from a channel.
    distinct = {
        (each.scheme.element, each.scheme.block_shape(each.shape)): each
        for each in readings
        if each
    }
    if len(distinct) != 1:
        raise cannot_decode(
            codes,
            f"({codes.type} {codes.shape}, with {scales.type} scales {scales.shape}) fits "
            f"{'several' if distinct else 'none'} of the formats in config.json",
        )
    (weight,) = distinct.values()
    yield DecodeStep(weight, settings.cast)
    if "weight_shape" in parts:
        yield DropStep(parts["weight_shape"], "it held the shape")
    if "weight_zero_point" in parts and not weight.zero_points:
        yield DropStep(parts["weight_zero_point"], "floats have no zero point")


def _reading(
    name: str,
    codes: StoredTensor,
    scales: StoredTensor,
    parts: dict[str, StoredTensor],
    format: WeightFormat,
) -> CodedWeight | None:
    """The weight that a layer's tensors hold if they have that format, or None if they cannot."""
    if len(codes.shape) != 2 or not codes.size:
        return None
    rows, columns = codes.shape
    if format.is_integer and codes.type == "int32":
        element, shape = f"int{format.bits}", _stored_shape(parts.get("weight_shape"))
        if not shape or codes.shape != (shape[0], compressed.packed_words(shape[1], format.bits)):
            return None
    elif format.is_integer and codes.type == "int8":
        element, shape = "int8", codes.shape  # Narrower codes take a byte each.
    elif not format.is_integer and format.bits == 4 and codes.type == "uint8":
        element, shape = "float4_e2m1fn", (rows, 2 * columns)
    elif not format.is_integer and format.bits == 8 and codes.is_float8:
        element, shape = codes.type, codes.shape
    else:
        return None

    is_power_of_two = scales.type in ("uint8", "F8_E8M0") and not format.is_integer
    scale_dtype = E8M0 if is_power_of_two else scales.type
    if scale_dtype not in SCALE_TYPES:
        return None
    scheme = shared(Scheme(element, format.block, scale_dtype=scale_dtype))
    grid = scheme.scales_shape(shape)
    global_scale = parts.get("weight_global_scale")
    if scheme.has_global_scale != bool(global_scale) or not _has_shape(scales, grid):
        return None
    if global_scale and (global_scale.type, math.prod(global_scale.shape)) != ("float32", 1):
        return None
    zero_points = parts.get("weight_zero_point") if format.is_integer else None
    if not (_are_zero_points(zero_points, scheme, shape) if zero_points else format.symmetric):
        return None
    return CodedWeight(name, shape, scheme, codes, scales, zero_points, global_scale)


def _are_zero_points(tensor: StoredTensor, scheme: Scheme, shape: tuple[int, ...]) -> bool:
    rows, columns = scheme.scales_shape(shape)
    if tensor.type == "int32" and rows == shape[0]:
        return tensor.shape == (compressed.packed_words(rows, scheme.bits), columns)
    return tensor.type == "int8" and _has_shape(tensor, (rows, columns))


def _has_shape(tensor: StoredTensor, shape: tuple[int, ...]) -> bool:
    """Writers differ in whether they keep axes of length 1."""
    return [n for n in tensor.shape if n != 1] == [n for n in shape if n != 1]


def _stored_shape(tensor: StoredTensor | None) -> tuple[int, ...]:
    if tensor is None or tensor.shape != (2,) or tensor.type not in ("int32", "int64"):
        return ()
    return tuple(np.fromfile(tensor.path, tensor.type, 2, offset=tensor.start).tolist())


def _expert_steps(tensors: Sequence[StoredTensor], settings: Settings) -> Iterator[ConversionStep]:
    by_name = {tensor.name: tensor for tensor in tensors if tensor.name.endswith("scales")}
    for blocks in tensors:
        if not blocks.name.endswith(("_blocks", ".blocks")):
            continue
        name, scales = blocks.name[:-7], by_name.get(f"{blocks.name[:-6]}scales")
        if scales is None:
            if blocks.type == "uint8" and blocks.shape[-1:] == (16,):
                raise cannot_decode(blocks, "has no scales; convert the model's whole folder")
            continue
        fits = len(blocks.shape) == 4 and blocks.shape == (*scales.shape, 16) and blocks.size
        if not fits or blocks.type != "uint8" or scales.type not in ("uint8", "F8_E8M0"):
            raise cannot_decode(blocks, "has not the type and shape of gpt-oss MXFP4")
        experts, rows, *_ = blocks.shape
        if rows > BLOCK_VALUES or blocks.size // experts > _MAX_EXPERT_BYTES:
            raise cannot_decode(blocks, f"has experts of over 64 MiB or {BLOCK_VALUES:,} rows")
        if blocks.name.endswith("_blocks"):
            yield DecodeExpertsStep(name, blocks, scales, settings.cast)
        else:
            # The publisher's own layout, with a dot, is not transposed.
            width = 32 * blocks.shape[2]
            weight = CodedWeight(name, (experts * rows, width), SCHEMES["mxfp4"], blocks, scales)
            yield DecodeStep(weight, settings.cast, (experts, rows, width))

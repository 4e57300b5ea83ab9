"""Recognising the layouts of quantized models, so that none is cast as plain numbers.

compressed-tensors, DeepSeek-style float8, gpt-oss and ComfyUI's scaled float8 are decoded. Any
other layout is refused, with the sign that gave it away.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from lanewise.convert import compressed
from lanewise.convert.decoding import CodedWeight, DecodeExpertsStep, DecodeStep, WidenStep
from lanewise.convert.losses import PART_VALUES
from lanewise.convert.recipe import ModelRecipe
from lanewise.convert.steps import ConversionStep, DropStep
from lanewise.convert.weights import StoredTensor, Weights, brief, json_object, shared
from lanewise.schemes import E8M0, SCALE_TYPES, SCHEMES, Scheme

Block = tuple[int | None, ...] | None

_FORMATS = {*compressed.FORMAT_NAMES.values(), "int-quantized", "naive-quantized"}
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
    files: Sequence[Weights], formats: Sequence[WeightFormat], recipe: ModelRecipe
) -> tuple[list[ConversionStep], list[StoredTensor]]:
    """The steps that decode a model's quantized weights, and the tensors that are left."""
    tensors = [tensor for file in files for tensor in file.tensors]
    decoding = _checkpoint_steps(tensors, formats, recipe)
    rest = _not_taken(tensors, decoding)
    widening = _widening_steps(files, rest, recipe)
    rest = _not_taken(rest, widening)
    steps = decoding + widening
    # A weight that is decoded is judged again, in case it has a second kind of scale.
    refuse_quantized(rest, decoded=[step.sources[0] for step in steps if step.results])
    for file in files:
        refuse_quantized_header(without_layer_formats(file))
    expects_scales = formats or widening or any(map(_has_layer_formats, files))
    # Under the model's mark, a float8 weight with no scale has the scale 1.
    if expects_scales and not any(tensor.leaf == _MODEL_MARK for tensor in tensors):
        refuse_unscaled(rest, "though the model is a scaled one")
    return steps, rest


def _not_taken(tensors: list[StoredTensor], steps: Sequence[ConversionStep]) -> list[StoredTensor]:
    taken = {tensor for step in steps for tensor in step.sources}
    return [tensor for tensor in tensors if tensor not in taken] if taken else tensors


def _checkpoint_steps(
    tensors: Sequence[StoredTensor], formats: Sequence[WeightFormat], recipe: ModelRecipe
) -> list[ConversionStep]:
    """Steps that decode a model's quantized weights and drop what only they had a use for."""
    steps = list(_expert_steps(tensors, recipe))
    if formats:
        layers: dict[str, dict[str, StoredTensor]] = {}
        for tensor in tensors:
            layers.setdefault(tensor.prefix, {})[tensor.leaf] = tensor
        for prefix, parts in layers.items():
            steps += _layer_steps(prefix, parts, formats, recipe)
    if steps:
        counts = Counter(tensor.name for tensor in tensors)
        for step in steps:
            if step.results:
                _check_decodable(step.sources, recipe)
            if twice := [tensor for tensor in step.sources if counts[tensor.name] > 1]:
                raise _cannot_decode(twice[0], "is stored twice")
    return steps


def _layer_steps(
    prefix: str,
    parts: dict[str, StoredTensor],
    formats: Sequence[WeightFormat],
    recipe: ModelRecipe,
) -> Iterator[ConversionStep]:
    for leaf in parts.keys() & _ACTIVATION_PARAMETERS:
        yield DropStep(parts[leaf], "it quantized activations")
    codes = parts.get("weight_packed") or parts.get("weight")
    scales = next((parts[leaf] for leaf in _SCALES if leaf in parts), None)
    if codes is None or scales is None:
        return
    if "weight_g_idx" in parts:
        raise _cannot_decode(parts["weight_g_idx"], "reorders its groups, which cannot be read")
    readings = [_reading(f"{prefix}weight", codes, scales, parts, format) for format in formats]
    # Formats may differ in words alone, as a group of a row's width does from a channel.
    distinct = {
        (each.scheme.element, each.scheme.block_shape(each.shape)): each
        for each in readings
        if each
    }
    if len(distinct) != 1:
        raise _cannot_decode(
            codes,
            f"({codes.type} {codes.shape}, with {scales.type} scales {scales.shape}) fits "
            f"{'several' if distinct else 'none'} of the formats in config.json",
        )
    (weight,) = distinct.values()
    yield DecodeStep(weight, recipe.cast_for(codes))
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


def _expert_steps(tensors: Sequence[StoredTensor], recipe: ModelRecipe) -> Iterator[ConversionStep]:
    by_name = {tensor.name: tensor for tensor in tensors if tensor.name.endswith("scales")}
    for blocks in tensors:
        if not blocks.name.endswith(("_blocks", ".blocks")):
            continue
        name, scales = blocks.name[:-7], by_name.get(f"{blocks.name[:-6]}scales")
        if scales is None:
            if blocks.type == "uint8" and blocks.shape[-1:] == (16,):
                raise _cannot_decode(blocks, "has no scales; convert the model's whole folder")
            continue
        fits = len(blocks.shape) == 4 and blocks.shape == (*scales.shape, 16) and blocks.size
        if not fits or blocks.type != "uint8" or scales.type not in ("uint8", "F8_E8M0"):
            raise _cannot_decode(blocks, "has not the type and shape of gpt-oss MXFP4")
        experts, rows, *_ = blocks.shape
        if rows > PART_VALUES or blocks.size // experts > _MAX_EXPERT_BYTES:
            raise _cannot_decode(blocks, f"has experts of over 64 MiB or {PART_VALUES:,} rows")
        if blocks.name.endswith("_blocks"):
            yield DecodeExpertsStep(name, blocks, scales, recipe.cast_for(blocks))
        else:
            # The publisher's own layout, with a dot, is not transposed.
            width = 32 * blocks.shape[2]
            weight = CodedWeight(name, (experts * rows, width), SCHEMES["mxfp4"], blocks, scales)
            yield DecodeStep(weight, recipe.cast_for(blocks), (experts, rows, width))


# Despite its name, weight_scale_inv is a multiplier too.
_MULTIPLIERS = ("scale_weight", "weight_scale", "weight_scale_inv")
_INPUT_SCALES = ("scale_input", "input_scale")
# ComfyUI marks a scaled model with a tensor, or describes its layers in the header or in tensors.
_MODEL_MARK = "scaled_fp8"
_LAYERS_KEY = "_quantization_metadata"
_LAYER_MARK = "comfy_quant"
_LAYER_MARK_BYTES = 1 << 16


def _widening_steps(
    files: Sequence[Weights], tensors: Sequence[StoredTensor], recipe: ModelRecipe
) -> list[ConversionStep]:
    """Steps that widen a model's scaled weights and drop what only they had a use for."""
    by_name = {tensor.name: tensor for tensor in tensors}
    counts = Counter(tensor.name for tensor in tensors)
    marks = [tensor for tensor in tensors if tensor.leaf in (_MODEL_MARK, _LAYER_MARK)]
    for file in files:
        _check_layers(file)
    for mark in marks:
        _check_mark(mark)

    steps: list[ConversionStep] = []
    for weight in tensors:
        if not weight.is_float8:
            continue
        layer = weight.prefix
        scales = [by_name[layer + name] for name in _MULTIPLIERS if layer + name in by_name]
        if weight.leaf != "weight" or not scales:
            continue
        if len(scales) > 1 or counts[weight.name] > 1 or counts[scales[0].name] > 1:
            raise _cannot_decode(weight, "has more than one scale, or is stored twice")
        _check_pair(weight, scales[0], recipe)
        steps.append(WidenStep(weight, scales[0], recipe.cast_for(weight)))
        unused = [by_name[layer + name] for name in _INPUT_SCALES if layer + name in by_name]
        steps += [DropStep(tensor, "it scaled float8 inputs") for tensor in unused]
    return steps + [DropStep(mark, "it marked scaled float8") for mark in marks]


def _has_layer_formats(file: Weights) -> bool:
    return _LAYERS_KEY in (file.metadata or {})


def without_layer_formats(file: Weights) -> Weights:
    """The file without the part of its header that widening makes untrue."""
    if not _has_layer_formats(file):
        return file
    kept = {key: text for key, text in (file.metadata or {}).items() if key != _LAYERS_KEY}
    return replace(file, metadata=kept or None)


def _check_pair(weight: StoredTensor, scale: StoredTensor, recipe: ModelRecipe) -> None:
    rank = len(weight.shape)
    by_row = rank > 1 and weight.size > 0 and scale.shape == (weight.shape[0], *[1] * (rank - 1))
    if not scale.float_format or not (math.prod(scale.shape) == 1 or by_row):
        raise _cannot_decode(
            scale,
            f"is {scale.type} of shape {scale.shape}; without a config.json that describes "
            "it, Lanewise reads only one float scale for a tensor or for each of its rows",
        )
    _check_decodable((weight, scale), recipe)


def _check_layers(file: Weights) -> None:
    text = (file.metadata or {}).get(_LAYERS_KEY)
    if text is not None:
        where = f"{file.path}: its {_LAYERS_KEY}"
        described = json_object(text.encode(), where)
        _refuse_unknown_keys(described, ("layers", "format_version"), where)
        layers = described.get("layers")
        if not isinstance(layers, dict):
            raise ValueError(f"{where} lists no layers")
        for description in layers.values():
            _check_layer_format(description, where)


def _check_mark(mark: StoredTensor) -> None:
    if mark.leaf == _LAYER_MARK:
        with mark.path.open("rb") as file:
            file.seek(mark.start)
            text = file.read(min(mark.size, _LAYER_MARK_BYTES))
        where = f"{mark.path}: tensor {brief(mark.name)}"
        _check_layer_format(json_object(text, where), where)


def _check_layer_format(description: Any, where: str) -> None:
    name = description.get("format") if isinstance(description, dict) else description
    if name not in ("float8_e4m3fn", "float8_e5m2"):
        raise ValueError(f"{where} says it is quantized as {brief(name)}, which cannot be read")
    if isinstance(description, dict):
        _refuse_unknown_keys(description, ("format", "full_precision_matrix_mult"), where)


def _refuse_unknown_keys(described: dict[str, Any], known: Sequence[str], where: str) -> None:
    """A key may say that the weights were rotated, say, so that the scale alone is not enough."""
    for key, value in described.items():
        if value and key not in known:
            raise ValueError(f"{where} has the setting {brief(key)}, which cannot be read")


# Each pattern is for the end of a tensor's name.
_LAYOUTS = {
    "GPTQ or AWQ": re.compile(r"qweight|qzeros"),
    "bitsandbytes": re.compile(r"weight\.(absmax|quant_map|quant_state\..*)|SCB"),
    "compressed-tensors": re.compile(r"weight_(packed|compressed|global_scale|zero_point)"),
    "EXL2 or EXL3": re.compile(r"q_weight|trellis"),
    "HQQ": re.compile(r"W_q"),
    "scaled weights": re.compile(r"weight_scale(_inv|_2)?|scale_weight"),
}
_ANY_LAYOUT = re.compile(rf"(.*\.)?(?P<end>{'|'.join(p.pattern for p in _LAYOUTS.values())})")
_SCALE = re.compile(r"scal(e|ing)|amax|absmax|zero_point", re.IGNORECASE)
# These are parameters of ordinary models.
_NOT_A_SCALE = re.compile(r"scale_shift|logit_scale|timestep_scale|layer_?scale")
_INTEGER_WEIGHT = re.compile(r"weight|^w$|kernel|codes|_blocks|_data|_proj")
_BUFFER = re.compile(r"bias|mask|ind(ex|ices)|idx|ids|zero")
# Some files keep all the scales under one prefix, as in scales.fc.weight.
_SCALES_PREFIX = re.compile(r"^(\w+_)?scales?(_inv)?\.")
# This bounds the search, which would otherwise be quadratic in the length of a name.
_MOST_ADDED_WORDS = 8
_PACKED_FLOATS = ("F4", "F6_E2M3", "F6_E3M2")


def already_quantized(path: Path, sign: str) -> ValueError:
    return ValueError(f"{path} is already quantized ({sign}); convert the original model instead")


def _cannot_decode(tensor: StoredTensor, fault: str) -> ValueError:
    return ValueError(f"{tensor.path} is already quantized, and {brief(tensor.name)} {fault}")


def _check_decodable(parts: Sequence[StoredTensor], recipe: ModelRecipe) -> None:
    """Refuses a recipe that would part a weight, which comes first, from its scales."""
    if recipe.cast_for(parts[0]).to.size == 1:
        fault = "has a scale, which a cast to 8 bits would lose; choose a wider type"
        raise _cannot_decode(parts[0], fault)
    if any(map(recipe.keeps, parts)):
        raise _cannot_decode(
            parts[0], "must be decoded with its scale, so --keep may match neither"
        )


def refuse_quantized(tensors: Sequence[StoredTensor], decoded: Sequence[StoredTensor] = ()) -> None:
    """Looks for codes and scales among the tensors that no decoding step has taken."""
    coded: dict[str, StoredTensor] = {}
    owners: dict[str, StoredTensor] = {}
    packed_layers = set()
    for tensor in (*tensors, *decoded):
        if tensor.type in _PACKED_FLOATS:
            packed_layers.add(_parent(tensor.name))
        elif _may_hold_codes(tensor):
            coded[tensor.name] = coded[_parent(tensor.name)] = tensor
            owners[tensor.name.removesuffix(".weight")] = tensor
    for tensor in tensors:
        if tensor.type == "F8_E8M0" and _parent(tensor.name) in packed_layers:
            continue  # Packed floats and these scales are both copied, so nothing is lost.
        if found := _ANY_LAYOUT.fullmatch(tensor.name):
            layout = next(name for name, end in _LAYOUTS.items() if end.fullmatch(found["end"]))
            raise already_quantized(tensor.path, f"{layout}: it has {brief(tensor.name)}")
        sibling = coded.get(_scaled_layer(tensor)) if _is_scale(tensor) else None
        if weight := sibling or _weight_named_by(tensor, owners):
            layout = "gpt-oss MXFP4" if weight.name.endswith("_blocks") else weight.type
            sign = f"{layout}: {brief(weight.name)} has the scale {brief(tensor.name)}"
            raise already_quantized(tensor.path, sign)


def refuse_unscaled(tensors: Sequence[StoredTensor], reason: str) -> None:
    """For a model in which a float8 weight can be expected to have a scale."""
    for tensor in tensors:
        if tensor.is_float8 and _may_hold_codes(tensor):
            raise ValueError(
                f"{tensor.path}: the float8 tensor {brief(tensor.name)} has no scale, {reason}"
            )


def refuse_quantized_header(file: Weights) -> None:
    """Some libraries keep their scales, or the name of their layout, in the metadata."""
    if any(map(_may_hold_codes, file.tensors)):
        for key in file.metadata or {}:
            if "quantiz" in key.lower():
                raise already_quantized(file.path, f"its metadata has {brief(key)}")


def _parent(name: str) -> str:
    return name.rpartition(".")[0]


def _is_scale(tensor: StoredTensor) -> bool:
    leaf = tensor.leaf
    return bool(_SCALE.search(leaf)) and not _NOT_A_SCALE.search(leaf)


def _scaled_layer(scale: StoredTensor) -> str:
    """The layer or tensor that a scale belongs to. Some keep theirs in a `weight_quantizer`."""
    parent = _parent(scale.name)
    return _parent(parent) if parent.endswith("quantizer") else parent


def _weight_named_by(scale: StoredTensor, owners: dict[str, StoredTensor]) -> StoredTensor | None:
    """The weight whose name, with words for a scale added, is that of `scale`, as in `fc_scale`."""
    if not _SCALE.search(scale.name) or _may_hold_codes(scale):
        return None
    name, has_prefix = _SCALES_PREFIX.subn("", scale.name)
    ends = [separator.start() for separator in re.finditer(r"[._]|$", name)]
    for end in reversed(ends[-_MOST_ADDED_WORDS:]):
        if weight := owners.get(name[:end]):
            added = name[end:]
            is_ordinary = "norm" in added or _NOT_A_SCALE.search(added)
            return weight if (has_prefix or _SCALE.search(added)) and not is_ordinary else None
    return None


def _may_hold_codes(tensor: StoredTensor) -> bool:
    if tensor.is_float8:
        is_weight = len(tensor.shape) > 1 or tensor.leaf == "weight"
    else:
        leaf = tensor.leaf
        is_table = len(tensor.shape) > 1 and tensor.type != "int64" and not _BUFFER.search(leaf)
        is_weight = "int" in tensor.type and (is_table or bool(_INTEGER_WEIGHT.search(leaf)))
    return is_weight and not _is_scale(tensor)

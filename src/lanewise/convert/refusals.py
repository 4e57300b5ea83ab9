"""Recognising quantized models that Lanewise cannot read, so that none is cast as plain numbers."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from lanewise.convert.settings import Settings
from lanewise.convert.weights import StoredTensor, Weights, brief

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


def cannot_decode(tensor: StoredTensor, fault: str) -> ValueError:
    return ValueError(f"{tensor.path} is already quantized, and {brief(tensor.name)} {fault}")


def check_decodable(parts: Sequence[StoredTensor], settings: Settings) -> None:
    """Refuses settings that would part a weight, which comes first, from its scales."""
    if settings.to.size == 1:
        fault = "has a scale, which a cast to 8 bits would lose; choose a wider type"
        raise cannot_decode(parts[0], fault)
    if any(map(settings.keeps, parts)):
        raise cannot_decode(parts[0], "must be decoded with its scale, so --keep may match neither")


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


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]


def _is_scale(tensor: StoredTensor) -> bool:
    leaf = _leaf(tensor.name)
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
        is_weight = len(tensor.shape) > 1 or _leaf(tensor.name) == "weight"
    else:
        leaf = _leaf(tensor.name)
        is_table = len(tensor.shape) > 1 and tensor.type != "int64" and not _BUFFER.search(leaf)
        is_weight = "int" in tensor.type and (is_table or bool(_INTEGER_WEIGHT.search(leaf)))
    return is_weight and not _is_scale(tensor)

"""Float8 weights that are stored with a multiplier, one for the tensor or one for each row.

ComfyUI's scaled float8 is the common case: `fc.weight` means itself times `fc.scale_weight`.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lanewise.convert.losses import BLOCK_VALUES, Losses
from lanewise.convert.reader import BlockReader
from lanewise.convert.refusals import cannot_decode, check_decodable
from lanewise.convert.settings import CastOptions, Settings
from lanewise.convert.steps import ConversionStep, DropStep, ResultBytes
from lanewise.convert.weights import StoredTensor, Weights, brief, json_object
from lanewise.formats import FORMATS

_FLOAT64 = FORMATS["float64"]

# Despite its name, weight_scale_inv is a multiplier too.
_SCALES = ("scale_weight", "weight_scale", "weight_scale_inv")
_INPUT_SCALES = ("scale_input", "input_scale")
# ComfyUI marks a scaled model with a tensor, or describes its layers in the header or in tensors.
_MODEL_MARK = "scaled_fp8"
_LAYERS_KEY = "_quantization_metadata"
_LAYER_MARK = "comfy_quant"
_LAYER_MARK_BYTES = 1 << 16


class WidenStep(ConversionStep):
    """Multiplies in float64, which is exact, so that each value is rounded only once."""

    memory = 4 * BLOCK_VALUES * _FLOAT64.size

    def __init__(self, weight: StoredTensor, scale: StoredTensor, options: CastOptions) -> None:
        self.sources, self.results = (weight, scale), (weight.as_format(options.to),)
        self.parts = range(0, weight.size, BLOCK_VALUES)
        self._options = options

    def run(self, start: int, reader: BlockReader, losses: Losses) -> Iterator[ResultBytes]:
        weight, scale = self.sources
        count = min(BLOCK_VALUES, weight.size - start)
        row_length = weight.size // math.prod(scale.shape)
        rows = range(start // row_length, (start + count - 1) // row_length + 1)
        scales = _as_float64(reader, scale, rows).copy()
        if not np.isfinite(scales).all():
            raise ValueError(f"{scale.path}: the scale {brief(scale.name)} is not finite")
        if len(rows) > 1:
            edges: Any = np.arange(rows.start, rows.stop + 1) * row_length
            scales = np.repeat(scales, np.diff(np.clip(edges, start, start + count)))
        values = _as_float64(reader, weight, range(start, start + count))
        caster = reader.caster(_FLOAT64, False, self._options)
        # An infinite float8 times a zero scale is NaN, which needs no warning.
        with np.errstate(invalid="ignore"):
            np.multiply(values, scales, out=np.frombuffer(caster.block, np.float64, count))
        offset = start * self._options.to.size
        yield ResultBytes(weight.name, offset, caster.cast(values.nbytes, losses))


def _as_float64(reader: BlockReader, tensor: StoredTensor, positions: range) -> Any:
    """Some of a tensor's exact values, as an array that lasts until the next."""
    format = FORMATS[tensor.type]
    caster = reader.caster(format, False, CastOptions(_FLOAT64))
    buffer = caster.block[: len(positions) * format.size]
    block = reader.block(tensor, positions.start * format.size, buffer)
    return np.frombuffer(caster.cast(len(block), Losses()), np.float64)


def widening_steps(
    files: Sequence[Weights], tensors: Sequence[StoredTensor], settings: Settings
) -> list[ConversionStep]:
    """Steps that widen a model's scaled weights and drop what only they had a use for."""
    by_name = {tensor.name: tensor for tensor in tensors}
    counts = Counter(tensor.name for tensor in tensors)
    marks = [tensor for tensor in tensors if _split(tensor)[1] in (_MODEL_MARK, _LAYER_MARK)]
    for file in files:
        _check_layers(file)
    for mark in marks:
        _check_mark(mark)

    steps: list[ConversionStep] = []
    for weight in tensors:
        if not weight.is_float8:
            continue
        layer, leaf = _split(weight)
        scales = [by_name[layer + name] for name in _SCALES if layer + name in by_name]
        if leaf != "weight" or not scales:
            continue
        if len(scales) > 1 or counts[weight.name] > 1 or counts[scales[0].name] > 1:
            raise cannot_decode(weight, "has more than one scale, or is stored twice")
        _check_pair(weight, scales[0], settings)
        steps.append(WidenStep(weight, scales[0], settings.cast))
        unused = [by_name[layer + name] for name in _INPUT_SCALES if layer + name in by_name]
        steps += [DropStep(tensor, "it scaled float8 inputs") for tensor in unused]
    return steps + [DropStep(mark, "it marked scaled float8") for mark in marks]


def has_model_mark(files: Sequence[Weights]) -> bool:
    """Under this mark, a float8 weight with no scale has the scale 1."""
    return any(_split(tensor)[1] == _MODEL_MARK for file in files for tensor in file.tensors)


def has_layer_formats(file: Weights) -> bool:
    return _LAYERS_KEY in (file.metadata or {})


def without_layer_formats(file: Weights) -> Weights:
    """The file without the part of its header that widening makes untrue."""
    if not has_layer_formats(file):
        return file
    kept = {key: text for key, text in (file.metadata or {}).items() if key != _LAYERS_KEY}
    return replace(file, metadata=kept or None)


def _split(tensor: StoredTensor) -> tuple[str, str]:
    """`a.b.weight` gives `a.b.` and `weight`."""
    layer, dot, leaf = tensor.name.rpartition(".")
    return layer + dot, leaf


def _check_pair(weight: StoredTensor, scale: StoredTensor, settings: Settings) -> None:
    rank = len(weight.shape)
    by_row = rank > 1 and weight.size > 0 and scale.shape == (weight.shape[0], *[1] * (rank - 1))
    if not scale.float_format or not (math.prod(scale.shape) == 1 or by_row):
        raise cannot_decode(
            scale,
            f"is {scale.type} of shape {scale.shape}; without a config.json that describes "
            "it, Lanewise reads only one float scale for a tensor or for each of its rows",
        )
    check_decodable((weight, scale), settings)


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
    if _split(mark)[1] == _LAYER_MARK:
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

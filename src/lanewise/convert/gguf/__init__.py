"""The plan for a GGUF model: its metadata as it is, and each tensor in the type of its mix."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from lanewise.convert.files import Contents, NewFile
from lanewise.convert.gguf import importance
from lanewise.convert.gguf.container import TYPES, Field, Gguf, read_model, size_of
from lanewise.convert.gguf.mixes import Mix, fitting, reason_to_keep
from lanewise.convert.losses import PART_VALUES, Losses
from lanewise.convert.quantizing import quantize_band
from lanewise.convert.recipe import GGUF_NAMES, ModelRecipe, is_type
from lanewise.convert.steps import CastStep, ConversionStep, CopyStep, Reader, ResultBytes, bytes_of
from lanewise.convert.weights import StoredTensor, Tensor, brief
from lanewise.formats import FORMATS
from lanewise.ops.quantize import dequantize
from lanewise.schemes import GGUF_SCHEMES, Quantized

_FLOAT32 = FORMATS["float32"]
_BAND_VALUES = 1 << 17
_LONGEST_ROW = 1 << 22
_FILE_TYPES = {"float32": "ALL_F32", "float16": "MOSTLY_F16", "bfloat16": "MOSTLY_BF16"}
_FILE_TYPES |= {"q4_k": "MOSTLY_Q4_K_M", "q5_k": "MOSTLY_Q5_K_M"}


def gguf_contents(path: Path, recipe: ModelRecipe) -> Contents:
    _check_options(recipe)
    model, paths = read_model(path)
    entries = importance.read_entries(recipe.imatrix) if recipe.imatrix else {}
    mix = Mix(model)
    steps = [_step(tensor, recipe, mix, entries) for tensor in model.tensors]
    quantizing = [step for step in steps if isinstance(step, GgufQuantizeStep)]
    guided = sum(step.importance is not None for step in quantizing)
    if not is_type(recipe.to) and not quantizing:
        raise ValueError(f"{path}: it has no weight that --to {recipe.to} would quantize anew")
    _check_rules(steps, recipe)
    if recipe.imatrix and not guided:
        raise ValueError(f"--imatrix {recipe.imatrix} has no entry for any weight of {path}")

    file_type = gguf.LlamaFileType[_FILE_TYPES.get(recipe.to, f"MOSTLY_{recipe.to.upper()}")]
    changes: dict[str, int | str] = {gguf.Keys.General.FILE_TYPE: file_type.value}
    if quantizing:
        changes[gguf.Keys.General.QUANTIZATION_VERSION] = gguf.GGML_QUANT_VERSION
    fields = dict(model.fields)
    if recipe.imatrix:
        paths.append(recipe.imatrix)
        fields = {key: fields[key] for key in fields if not key.startswith("quantize.imatrix.")}
        changes["quantize.imatrix.file"] = recipe.imatrix.name
        changes["quantize.imatrix.entries_count"] = len(entries)
    fields |= {key: Field.of(value) for key, value in changes.items()}

    contents = Contents(paths, {Path(): NewFile(replace(model, fields=fields), steps)})
    for name, _ in Counter(step.to for step in quantizing).most_common():
        scheme = GGUF_SCHEMES[name]
        contents.schemes[name] = f"with {8 * scheme.size / scheme.length:g} bits for each weight"
    contents.cautions += _cautions(quantizing, recipe, guided)
    return contents


def _check_options(recipe: ModelRecipe) -> None:
    for name in recipe.to, *(rule.to for rule in recipe.rules):
        if name not in (*GGUF_NAMES, *Gguf.floats):
            choices = ", ".join([*GGUF_NAMES, *Gguf.floats])
            raise ValueError(f"a GGUF file cannot hold {name}; choose from {choices}")
    if recipe.group is not None:
        raise ValueError("--group is not for a GGUF file, whose types have blocks of fixed sizes")
    if recipe.imatrix and not recipe.search:
        raise ValueError("--imatrix guides the search, so it cannot go with --no-search")


def _check_rules(steps: list[ConversionStep], recipe: ModelRecipe) -> None:
    """Refuses a rule that no tensor could follow. One that matches none is refused later."""
    for rule in recipe.rules:
        asked = [
            step
            for step in steps
            if recipe.rule_for(step.sources[0]) is rule and not recipe.keeps(step.sources[0])
        ]
        if asked and all(_is_impossible(step, rule.to) for step in asked):
            raise ValueError(
                f"--scheme {brief(rule.pattern)} matches only tensors that cannot become "
                f"{rule.to}, such as {brief(asked[0].sources[0].name)} ({asked[0].note})"
            )


def _is_impossible(step: ConversionStep, to: str) -> bool:
    (tensor,) = step.sources
    is_kept = reason_to_keep(tensor) or not (is_type(to) or fitting("q8_0", tensor))
    return bool(is_kept) and tensor.type != to


def _step(
    tensor: StoredTensor, recipe: ModelRecipe, mix: Mix, entries: dict[str, StoredTensor]
) -> ConversionStep:
    if reason := "--keep" if recipe.keeps(tensor) else reason_to_keep(tensor):
        return CopyStep(tensor, reason)
    to = _type_for(tensor, recipe, mix)
    if to is None or to == tensor.type:
        return CopyStep(tensor, "no change" if to else "rows that are no multiple of 32")
    if not tensor.float_format:
        _check_decodable(tensor)
    if is_type(to):
        return (CastStep if tensor.float_format else GgufDecodeStep)(
            tensor, recipe.cast_for(tensor)
        )
    return GgufQuantizeStep(tensor, to, recipe.search, importance.entry_for(tensor, entries))


def _type_for(tensor: Tensor, recipe: ModelRecipe, mix: Mix) -> str | None:
    name = recipe.name_for(tensor)
    if is_type(name):
        return name
    is_one_type = recipe.rule_for(tensor) and name in GGUF_SCHEMES
    return fitting(name if is_one_type else mix.type_of(tensor, name), tensor)


def _cautions(steps: list[GgufQuantizeStep], recipe: ModelRecipe, guided: int) -> Iterator[str]:
    if again := sum(not step.sources[0].float_format for step in steps):
        yield (
            f"{again:,} of the tensors were quantized before, and their errors add up. A 16-bit "
            "file gives a better model."
        )
    weights = (step.sources[0] for step in steps)
    if narrow := sum("_k" in recipe.name_for(x) and x.shape[-1] % 256 > 0 for x in weights):
        yield (
            f"{narrow:,} of the tensors have rows that are no multiple of 256, so they take a "
            "larger type than a k-quant."
        )
    # Embeddings are looked up, not multiplied, and `llama-imatrix` skips the output by default.
    layers = [step for step in steps if "blk." in step.sources[0].name]
    if guided and (unguided := [step for step in layers if step.importance is None]):
        yield (
            f"--imatrix has no entry for {len(unguided):,} of the layers' tensors, such as "
            f"{unguided[0].sources[0].name}."
        )


class GgufQuantizeStep(ConversionStep):
    """A part is a band of rows, within one matrix of a stack."""

    def __init__(
        self, weight: StoredTensor, to: str, search: bool, importance: StoredTensor | None
    ) -> None:
        *stack, rows, width = weight.shape
        if width > _LONGEST_ROW:
            raise ValueError(
                f"{weight.path}: {brief(weight.name)} has rows of over {_LONGEST_ROW:,} values; "
                "leave it as it is with --keep"
            )
        self.to, self.importance, self._search = to, importance, search
        self.sources = (weight,)
        self.results = (Tensor(weight.name, to, weight.shape, size_of(to, weight.shape)),)
        self._bands = range(0, rows, max(_BAND_VALUES // width, 1))
        self.parts = range(math.prod(stack) * len(self._bands))
        # Each value is held as it was read, as a float, as a code, and decoded again.
        self.memory = min(self._bands.step, rows) * width * 12

    def run(self, start: int, reader: Reader, losses: Losses) -> Iterator[ResultBytes]:
        (weight,), (matrix, number) = self.sources, divmod(start, len(self._bands))
        (height, width), first = weight.shape[-2:], self._bands[number]
        before = (matrix * height + first) * width
        shape = min(self._bands.step, height - first), width
        values = reader.array("input", shape, weight.float_format or _FLOAT32)
        if weight.float_format:
            reader.part(weight, before * values.itemsize, bytes_of(values))
        else:
            _decode(reader, weight, before, values.reshape(-1))
        guide = self.importance and importance.read_importance(
            reader, self.importance, matrix, width
        )
        band = quantize_band(
            weight, values, reader, losses, scheme=self.to, search=self._search, importance=guide
        )
        yield ResultBytes(weight.name, size_of(self.to, [before]), bytes_of(band.codes))


class GgufDecodeStep(CastStep):
    memory = 32 * PART_VALUES  # NumPy's decoders keep several arrays at once.

    def run(self, start: int, reader: Reader, losses: Losses) -> Iterator[ResultBytes]:
        (tensor,), caster = self.sources, reader.caster(_FLOAT32, False, self._options)
        values = np.frombuffer(caster.input, np.float32)[: self.parts.stop - start]
        _decode(reader, tensor, start, values)
        offset = start * self._options.to.size
        yield ResultBytes(tensor.name, offset, caster.cast(values.nbytes, losses))


def _decode(reader: Reader, tensor: StoredTensor, first: int, into: NDArray[Any]) -> None:
    """Some of a quantized tensor's values. The `gguf` package decodes the other types."""
    codes = reader.array("blocks", (size_of(tensor.type, into.shape),), FORMATS["uint8"])
    reader.part(tensor, size_of(tensor.type, [first]), bytes_of(codes))
    if tensor.type in GGUF_SCHEMES:
        dequantize(Quantized(codes, None, tensor.type, into.shape), out=into)
    else:
        with np.errstate(all="ignore"):
            into[:] = gguf.dequantize(codes, TYPES[tensor.type])


def _check_decodable(tensor: StoredTensor) -> None:
    type = TYPES[tensor.type]
    try:
        gguf.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[type][1], np.uint8), type)
    except NotImplementedError:
        raise ValueError(
            f"{tensor.path}: {brief(tensor.name)} has the type {tensor.type}, which cannot be "
            "decoded; leave it as it is with --keep"
        ) from None

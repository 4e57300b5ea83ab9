"""What a conversion did or would do, as text and as JSON."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from lanewise.convert.conversion import Conversion
from lanewise.convert.decoding import DecodeExpertsStep, DecodeStep, WidenStep
from lanewise.convert.losses import Losses
from lanewise.convert.recipe import is_type
from lanewise.convert.steps import ConversionStep
from lanewise.formats import FORMATS
from lanewise.outputs.folder import OutputFolder
from lanewise.outputs.text import printable

FORMAT_VERSION = 1

_WIDEST_COLUMN = 72
_CAST_HEADING = "overflowed  became zero  largest error"
_QUANTIZATION_HEADING = "relative error      saved"
_DRY_RUN_HEADING = "becomes              size"
_FILE_LABELS = {
    "updated": "Updated",
    "renamed": "Renamed",
    "uncast": "Copied but not cast, as there is no .safetensors file beside it",
    "unquantized": "Copied but not quantized",
    "copied": "Copied",
    "left_out": "Left out",
    "outside": "Left out, as links that lead out of the model",
    "deleted": "Deleted from the old output",
}


def table(conversion: Conversion) -> Iterator[str]:
    """A line for each step, under the name of its file if there are several."""
    contents, heading = conversion.contents, ("tensor", "type", "shape")
    widths = list(map(len, heading))
    for columns in map(_columns, contents.steps):
        widths = list(map(max, widths, map(len, columns)))
    widths = [min(width, _WIDEST_COLUMN) for width in widths]

    def line(columns: tuple[str, ...], rest: str) -> str:
        return "  ".join([*map(str.ljust, columns, widths), rest])

    results = _QUANTIZATION_HEADING if contents.schemes else _CAST_HEADING
    yield line(heading, results if conversion.has_run else _DRY_RUN_HEADING)
    for path, file in contents.converted.items():
        if len(contents.converted) > 1:
            yield f"{path}:"
        for step in sorted(file.steps, key=lambda step: step.sources[0].name):
            yield line(_columns(step), step.note or _cells(conversion, step))


def _columns(step: ConversionStep) -> tuple[str, str, str]:
    tensor = step.sources[0]
    return printable(tensor.name), tensor.type, "x".join(map(str, tensor.shape)) or "scalar"


def _cells(conversion: Conversion, step: ConversionStep) -> str:
    if not conversion.has_run:
        return f"{step.to:14}  {decimal(_new_size(step)):>9}"
    losses = conversion.losses[step]
    exception = f"  {step.to}" if step.to != conversion.recipe.to else ""
    if not is_type(step.to):
        saved = step.sources[0].size - _new_size(step)
        return f"{losses.relative_error:>14.3g}  {decimal(saved):>9}{exception}"
    if conversion.contents.schemes:
        return f"cast to {step.to}"
    return (
        f"{losses.overflowed:>10,}  {losses.zeroed:>11,}  {losses.largest_error:>13.3g}{exception}"
    )


def refusal(conversion: Conversion) -> Iterator[str]:
    overflowing = [step for step, losses in conversion.losses.items() if losses.overflowed]
    if overflowing and not conversion.recipe.saturate:
        to, count = FORMATS[overflowing[0].to], _total(conversion, overflowing).overflowed
        yield (
            f"Nothing was written: {_counted(count, 'value')} in "
            f"{_counted(len(overflowing), 'tensor')} would overflow {to}, which ends at "
            f"±{to.max_value:g}. Clamp with --saturate, or leave tensors as they are with --keep."
        )
    if small := list(filter(conversion.underflows, conversion.losses)):
        to = FORMATS[small[0].to]
        better = "Choose a type of greater range"
        if to.size == 1:
            better += ", scale a model's folder with --to fp8"
        yield (
            f"Nothing was written: {_counted(len(small), 'tensor')}, such as "
            f"{small[0].sources[0].name}, would be lost in {to}, which has nothing between 0 "
            f"and {to.min_subnormal:.3g}. {better}, leave them as they are with --keep, or accept "
            "the loss with --allow-underflow."
        )


def summary(conversion: Conversion) -> Iterator[str]:
    contents = conversion.contents
    yield from (_quantization_summary if contents.schemes else _cast_summary)(conversion)
    for key, paths in _files(conversion).items():
        if paths:
            yield f"{_FILE_LABELS[key]}: {', '.join(paths)}"
    before, after = _tensor_bytes(conversion)
    sizes = f"{decimal(after)} of tensors, from {decimal(before)}"
    if contents.schemes:
        sizes += f", which saves {1 - after / before:.0%}"
    if conversion.has_run:
        yield f"Wrote {conversion.out}: {sizes}."
    else:
        yield f"Would write {conversion.out}: {sizes}; {contents.size():,} bytes in all."
    for caution in contents.cautions:
        yield f"Caution: {caution}"


def _cast_summary(conversion: Conversion) -> Iterator[str]:
    steps, to = conversion.contents.steps, conversion.recipe.to
    kept = sum(len(step.results) for step in steps if step.note)
    counts = Counter(step.to for step in steps if step.to) or {to: 0}
    casts = ", ".join(f"{_counted(count, 'tensor')} to {name}" for name, count in counts.items())
    if not conversion.has_run:
        yield f"Would cast {casts} and keep {kept:,}."
        return
    total = _total(conversion, conversion.losses)
    yield (
        f"Cast {casts} and kept {kept:,}: "
        f"{total.overflowed:,} overflowed{' and were clamped' if total.overflowed else ''}, "
        f"{total.zeroed:,} became zero, and the largest error is {total.largest_error:.3g}."
    )
    decoders = (DecodeStep, DecodeExpertsStep, WidenStep)
    if decoded := sum(type(step) in decoders for step in steps):
        yield f"Applied the scales of {_counted(decoded, 'quantized tensor')}."
    if FORMATS[to].size == 1:
        yield "This is a plain cast with no scales. Tensors of fewer than 2 dimensions are kept."


def _quantization_summary(conversion: Conversion) -> Iterator[str]:
    steps = conversion.contents.steps
    counts = Counter(step.to for step in steps)
    verb = "Quantized" if conversion.has_run else "Would quantize"
    for name, phrase in conversion.contents.schemes.items():
        yield f"{verb} {_counted(counts[name], 'tensor')} to {name}, {phrase}."
    if quantized := [step for step in conversion.losses if not is_type(step.to)]:
        worst = max(quantized, key=lambda step: conversion.losses[step].relative_error)
        yield (
            f"The relative error is {_total(conversion, quantized).relative_error:.3g} in all, and "
            f"at worst {conversion.losses[worst].relative_error:.3g}, in {worst.sources[0].name}."
        )
    notes = Counter(step.note for step in steps if step.note)
    reasons = [f"{note.removeprefix('kept: ')} ({count:,})" for note, count in notes.most_common()]
    if reasons:
        yield f"Kept as they are: {', '.join(reasons)}."


def as_json(conversion: Conversion) -> Iterator[str]:
    """In pieces, with a line for each tensor."""
    contents, recipe = conversion.contents, conversion.recipe
    before, after = _tensor_bytes(conversion)
    status = "refused" if conversion.refused else "written" if conversion.has_run else "dry run"
    document = {
        "format": "lanewise-convert",
        "format_version": FORMAT_VERSION,
        "status": status,
        "input": conversion.source,
        "output": conversion.out,
        "recipe": asdict(recipe) | {"rules": [rule._asdict() for rule in recipe.rules]},
        "schemes": contents.schemes,
        "tensor_bytes": before,
        "new_tensor_bytes": after,
        "output_bytes": contents.size(),
        **_measures(conversion, list(conversion.losses)),
        "files": _files(conversion),
        "cautions": contents.cautions,
    }
    yield json.dumps(document, indent=1, default=str).removesuffix("\n}") + ',\n "tensors": ['
    separator = ""
    for path, file in contents.converted.items():
        for step in file.steps:
            yield f"{separator}\n  {json.dumps(_record(conversion, step, path))}"
            separator = ","
    yield "\n ]\n}\n"


def _record(conversion: Conversion, step: ConversionStep, path: Path) -> dict[str, Any]:
    tensor = step.sources[0]
    return {
        "name": tensor.name,
        "file": path.as_posix() if path.parts else conversion.out.name,
        "type": tensor.type,
        "shape": tensor.shape,
        "bytes": sum(source.size for source in step.sources),
        "to": step.to or None,
        "note": step.note,
        "new_bytes": _new_size(step),
        **_measures(conversion, [step] if step in conversion.losses else []),
    }


def _measures(conversion: Conversion, steps: Sequence[ConversionStep]) -> dict[str, float]:
    """What some steps that have run lost together. Casts and schemes are measured differently."""
    total, measures = _total(conversion, steps), {}
    if any(not is_type(step.to) for step in steps):
        measures["relative_error"] = total.relative_error
    if any(is_type(step.to) for step in steps):
        measures["overflowed"], measures["became_zero"] = total.overflowed, total.zeroed
        measures["largest_error"] = total.largest_error
    return measures


def _files(conversion: Conversion) -> dict[str, list[str]]:
    """The files that are not converted as they stand, under the keys of `_FILE_LABELS`."""
    contents, output = conversion.contents, conversion.output
    lists: dict[str, Iterable[object]] = {
        "updated": sorted(contents.rewritten),
        "renamed": [f"{old} to {new}" for old, new in contents.renamed.items()],
        "uncast": contents.uncast,
        "unquantized": contents.unquantized,
        "copied": sorted(contents.copied.keys() - {*contents.uncast, *contents.unquantized}),
        "left_out": contents.left_out,
        "outside": contents.outside,
        "deleted": output.deleted if isinstance(output, OutputFolder) else [],
    }
    return {key: list(map(str, paths)) for key, paths in lists.items()}


def _tensor_bytes(conversion: Conversion) -> tuple[int, int]:
    contents = conversion.contents
    before = sum(tensor.size for tensor in contents.input_tensors)
    return before, sum(file.data_size for file in contents.converted.values())


def _new_size(step: ConversionStep) -> int:
    return sum(tensor.size for tensor in step.results)


def _total(conversion: Conversion, steps: Iterable[ConversionStep]) -> Losses:
    total = Losses()
    for step in steps:
        total.add(conversion.losses[step])
    return total


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"

"""What a conversion did, as text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby

from rich.filesize import decimal

from lanewise.convert.conversion import Conversion, StepOutcome
from lanewise.convert.decoding import DecodeExpertsStep, DecodeStep, WidenStep
from lanewise.convert.losses import Losses
from lanewise.convert.settings import Settings
from lanewise.formats import Format
from lanewise.outputs.folder import OutputFolder
from lanewise.outputs.text import printable
from lanewise.schemes import Scheme

_WIDEST_COLUMN = 72
_CAST_HEADING = "overflowed  became zero  largest error"
_QUANTIZATION_HEADING = "relative error      saved"


def table(conversion: Conversion) -> Iterator[str]:
    """A line for each step, under the name of its file if there are several."""
    outcomes = conversion.outcomes
    heading = "tensor", "type", "shape"
    widths = list(map(len, heading))
    for columns in map(_columns, outcomes):
        widths = [
            min(max(pair), _WIDEST_COLUMN) for pair in zip(widths, map(len, columns), strict=True)
        ]

    def line(columns: tuple[str, ...], rest: str) -> str:
        return "  ".join([*map(str.ljust, columns, widths), rest])

    is_cast = conversion.contents.scheme is None
    cells = _cast_cells if is_cast else _quantization_cells
    yield line(heading, _CAST_HEADING if is_cast else _QUANTIZATION_HEADING)
    for file, within in groupby(outcomes, lambda outcome: outcome.file):
        if len(conversion.contents.converted) > 1:
            yield f"{file}:"
        for outcome in sorted(within, key=lambda outcome: outcome.step.sources[0].name):
            yield line(_columns(outcome), outcome.step.note or cells(outcome))


def refusal(conversion: Conversion) -> Iterator[str]:
    assert isinstance(conversion.settings, Settings)
    to = conversion.settings.to
    counts = [each.losses.overflowed for each in conversion.outcomes if each.losses.overflowed]
    if counts and not conversion.settings.saturate:
        yield (
            f"Nothing was written: {_counted(sum(counts), 'value')} in "
            f"{_counted(len(counts), 'tensor')} would overflow {to}, which ends at "
            f"±{to.max_value:g}. Clamp with --saturate, or leave tensors as they are with --keep."
        )
    if small := list(filter(conversion.underflows, conversion.outcomes)):
        better = "Scale them with --to fp8" if to.size == 1 else "Choose a type of greater range"
        yield (
            f"Nothing was written: {_counted(len(small), 'tensor')}, such as "
            f"{small[0].step.sources[0].name}, would be lost in {to}, which has nothing between 0 "
            f"and {to.min_subnormal:.3g}. {better}, leave them as they are with --keep, or accept "
            "the loss with --allow-underflow."
        )


def summary(conversion: Conversion) -> Iterator[str]:
    contents, settings, output = conversion.contents, conversion.settings, conversion.output
    if isinstance(settings, Settings):
        yield from _cast_summary(conversion.outcomes, settings.to)
    elif contents.scheme:
        yield from _quantization_summary(conversion.outcomes, settings.scheme, contents.scheme)
    lists: dict[str, Sequence[object]] = {
        "Updated": sorted(contents.rewritten),
        "Renamed": [f"{old} to {new}" for old, new in contents.renamed.items()],
        "Copied but not cast, as there is no .safetensors file beside it": contents.uncast,
        "Copied but not quantized": contents.unquantized,
        "Copied": sorted(contents.copied.keys() - {*contents.uncast, *contents.unquantized}),
        "Left out": contents.left_out,
        "Left out, as links that lead out of the model": contents.outside,
        "Deleted from the old output": output.deleted if isinstance(output, OutputFolder) else [],
    }
    for label, paths in lists.items():
        if paths:
            yield f"{label}: {', '.join(map(str, paths))}"
    before = sum(tensor.size for tensor in contents.input_tensors)
    after = sum(file.data_size for file in contents.converted.values())
    saving = f", which saves {1 - after / before:.0%}" if contents.scheme else ""
    yield f"Wrote {conversion.out}: {decimal(after)} of tensors, from {decimal(before)}{saving}."
    for caution in contents.cautions:
        yield f"Caution: {caution}"


def _cast_summary(outcomes: Sequence[StepOutcome], to: Format) -> Iterator[str]:
    steps = [outcome.step for outcome in outcomes]
    changed = [outcome for outcome in outcomes if not outcome.step.note]
    kept = sum(len(step.results) for step in steps if step.note)
    total = _total(changed)
    yield (
        f"Cast {_counted(len(changed), 'tensor')} to {to} and kept {kept:,}: "
        f"{total.overflowed:,} overflowed{' and were clamped' if total.overflowed else ''}, "
        f"{total.zeroed:,} became zero, and the largest error is {total.largest_error:.3g}."
    )
    decoders = (DecodeStep, DecodeExpertsStep, WidenStep)
    if decoded := sum(type(step) in decoders for step in steps):
        yield f"Applied the scales of {_counted(decoded, 'quantized tensor')}."
    if to.size == 1:
        yield "This is a plain cast with no scales. Tensors of fewer than 2 dimensions are kept."


def _quantization_summary(
    outcomes: Sequence[StepOutcome], name: str, scheme: Scheme
) -> Iterator[str]:
    changed = [outcome for outcome in outcomes if not outcome.step.note]
    worst = max(changed, key=lambda outcome: outcome.losses.relative_error)
    block = "row" if scheme.block == (None,) else "x".join(map(str, scheme.block or ())) + " values"
    yield (
        f"Quantized {_counted(len(changed), 'tensor')} to {name}, with one {scheme.scale_dtype} "
        f"scale for each {block}."
    )
    yield (
        f"The relative error is {_total(changed).relative_error:.3g} in all, and at worst "
        f"{worst.losses.relative_error:.3g}, in {worst.step.sources[0].name}."
    )
    notes = Counter(outcome.step.note for outcome in outcomes if outcome.step.note)
    reasons = [f"{note.removeprefix('kept: ')} ({count:,})" for note, count in notes.most_common()]
    if reasons:
        yield f"Kept as they are: {', '.join(reasons)}."


def _total(outcomes: Sequence[StepOutcome]) -> Losses:
    total = Losses()
    for outcome in outcomes:
        total.add(outcome.losses)
    return total


def _columns(outcome: StepOutcome) -> tuple[str, str, str]:
    tensor = outcome.step.sources[0]
    return printable(tensor.name), tensor.type, "x".join(map(str, tensor.shape)) or "scalar"


def _cast_cells(outcome: StepOutcome) -> str:
    losses = outcome.losses
    return f"{losses.overflowed:>10,}  {losses.zeroed:>11,}  {losses.largest_error:>13.3g}"


def _quantization_cells(outcome: StepOutcome) -> str:
    step = outcome.step
    saved = step.sources[0].size - sum(tensor.size for tensor in step.results)
    return f"{outcome.losses.relative_error:>14.3g}  {decimal(saved):>9}"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"

"""`lanewise compare`."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from lanewise.bench import records
from lanewise.bench.records import Change, changes, row_filter
from lanewise.bench.report import as_text, duration
from lanewise.cli.options import refusing_bad_calls

_CONDITIONS = ("subject", "cpu", "gpu", "target", "threads", "plans")


def compare(
    old: Annotated[Path, typer.Argument(help="What `lanewise bench --json` wrote before.")],
    new: Annotated[Path, typer.Argument(help="What it wrote after.")],
    threshold: Annotated[
        float, typer.Option(metavar="PERCENT", help="The least change of a median that counts.")
    ] = 5.0,
    pattern: Annotated[
        str, typer.Option("--filter", metavar="REGEX", help="Compare only the rows that match.")
    ] = "",
) -> None:
    """Compare two runs of `lanewise bench`, and exit 1 if a row is slower, wrong or missing.

    A row is slower if its median grew by more than the threshold and a Mann-Whitney U test
    tells the repetitions apart. Only the subject's times are judged, not its peers'.
    """
    with refusing_bad_calls():
        if not threshold >= 0:
            raise ValueError(f"--threshold {threshold} must be 0 or more")
        (old_context, before), (new_context, after) = records.read(old), records.read(new)
        wanted = row_filter(pattern)
        before, after = (
            {k: v for k, v in run.items() if wanted.search(k)} for run in (before, after)
        )
        found = changes(before, after, threshold / 100)

    width = max(len(change.new.name) for change in found)
    lines = [f"{'row':{width}}  {'old':>7}  {'new':>7}  {'change':>8}"]
    lines += [f"{change.new.name:{width}}  {_describe(change)}" for change in found]
    lines.append("")
    for key in _CONDITIONS:
        if old_context.get(key) != new_context.get(key):
            lines.append(
                f"The runs differ in {key}: {old_context.get(key)}, {new_context.get(key)}."
            )
    for path, own, other in ((old, before, after), (new, after, before)):
        lines += [f"Only in {path}: {name}" for name in own if name not in other]
    verdicts: Counter[str] = Counter(change.verdict for change in found)
    if missing := len(before.keys() - after.keys()):
        verdicts["missing"] = missing
    lines.append(", ".join(f"{count} {verdict}" for verdict, count in verdicts.items()) + ".")
    typer.echo("\n".join(map(as_text, lines)))
    raise typer.Exit(
        int(bool(verdicts["slower"] or missing or any(x.fault for x in after.values())))
    )


def _describe(change: Change) -> str:
    if change.new.fault or change.old.fault:
        return f"{change.verdict}: {change.new.fault or change.old.fault}"
    times = "  ".join(f"{duration(timing.median):>7}" for timing in (change.old, change.new))
    return f"{times}  {change.growth:+z8.1%}  {change.verdict}"

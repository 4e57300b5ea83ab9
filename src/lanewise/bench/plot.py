"""A run as a chart: one bar for each row, from parity with its fastest peer."""

from __future__ import annotations

import io
import math
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from lanewise.bench.records import LOSS_BELOW, TimedRow
from lanewise.bench.report import figure
from lanewise.outputs.file import OutputFile
from lanewise.peers.base import NotInstalled

try:
    from matplotlib import rc_context
    from matplotlib.backend_bases import FigureCanvasBase
    from matplotlib.figure import Figure
except ModuleNotFoundError as error:
    raise NotInstalled("--plot needs matplotlib: pip install matplotlib") from error

_WON, _LEVEL, _LOST = "#2b6cb0", "#8a94a0", "#d9480f"
_FORMATS_WITH_METADATA = ("png", "svg", "pdf", "ps", "eps")
_LINES_IN_COLUMN = 68
_INCHES_A_LINE, _INCHES_A_COLUMN = 0.17, 8.0

# An operator's name, which heads its rows, or one of the rows.
Line = str | TimedRow


def require_format(path: Path) -> None:
    formats = FigureCanvasBase.get_supported_filetypes()
    if path.suffix[1:].lower() not in formats:
        raise ValueError(f"--plot {path} must end in one of {', '.join(formats)}")


def draw(output: OutputFile, outcomes: Sequence[TimedRow], title: Sequence[str]) -> None:
    lines: list[Line] = []
    for operator, group in groupby(outcomes, lambda outcome: outcome.operator):
        lines += [operator, *group]
    count = math.ceil(len(lines) / _LINES_IN_COLUMN)
    height = math.ceil(len(lines) / count)
    ratios = [1.0, *(outcome.against(outcome.rival) for outcome in outcomes if outcome.rival)]
    low, high = min(ratios) / 1.25, max(2, *ratios)
    high *= (high / low) ** 0.3  # This leaves room for the labels.

    with rc_context({"font.size": 8, "text.parse_math": False}):
        size = (_INCHES_A_COLUMN * count, 1.3 + _INCHES_A_LINE * height)
        chart = Figure(figsize=size, dpi=120, layout="constrained")
        chart.suptitle("\n".join(title), fontsize=9)
        for index, axes in enumerate(chart.subplots(1, count, squeeze=False)[0]):
            column = lines[index * height : (index + 1) * height]
            if isinstance(column[0], TimedRow):
                column.insert(0, f"{column[0].operator}, continued")
            _draw_scale(axes, low, high)
            _draw_column(axes, column)
            axes.set_ylim(height + (count > 1) - 0.4, -0.6)
        image, format = io.BytesIO(), output.path.suffix[1:].lower()
        # By this mark a later run knows that it may replace the file.
        mark = {"Creator": "lanewise bench"} if format in _FORMATS_WITH_METADATA else None
        chart.savefig(image, format=format, metadata=mark)
    output.write(image.getvalue())


def _draw_scale(axes: Any, low: float, high: float) -> None:
    steps = (1, 2, 5) if high / low < 2000 else (1,)
    ticks = [step * 10.0**power for power in range(-4, 5) for step in steps]
    axes.set_xscale("log")
    axes.set_xticks(ticks, [f"{tick:g}×" for tick in ticks])
    axes.minorticks_off()
    axes.set(xlim=(low, high), xlabel="speed-up over the fastest peer", axisbelow=True)
    axes.grid(axis="x", color="#e4e7eb")
    axes.axvline(1, color="#333333", linewidth=0.8)
    axes.spines[["left", "top", "right"]].set_visible(False)
    axes.tick_params(axis="y", length=0)


def _draw_column(axes: Any, column: Sequence[Line]) -> None:
    labels = [line if isinstance(line, str) else line.name.partition("/")[2] for line in column]
    axes.set_yticks(range(len(column)), labels)
    for position, (line, label) in enumerate(zip(column, axes.get_yticklabels(), strict=True)):
        if isinstance(line, str):
            label.set(fontweight="bold", fontsize=9)
            continue
        ratio, note = 1.0, "wrong" if line.subject.fault else "no peer"
        if line.rival:
            ratio = line.against(line.rival)
            note = f"{figure(ratio)}× {line.rival.name}"
            colour = _LOST if ratio < LOSS_BELOW else _WON if ratio * LOSS_BELOW > 1 else _LEVEL
            axes.barh(position, ratio - 1, left=1, height=0.72, color=colour)
        axes.annotate(
            note, (max(ratio, 1), position), (3, 0), textcoords="offset points", va="center", size=7
        )

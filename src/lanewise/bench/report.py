"""A run as text: a table that is printed row by row, plain or in Markdown, and its summary."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from statistics import geometric_mean, median
from typing import Any

from lanewise.bench.contenders import OURS
from lanewise.bench.records import LOSS_BELOW, TimedRow, Timing, Untimed, standings
from lanewise.outputs.text import printable


def figure(value: float) -> str:
    """Three significant digits, with no exponent."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:.{0 if rounded >= 100 else 1 if rounded >= 10 else 2}f}"


def _scaled(value: float, units: Sequence[str]) -> str:
    for unit in units[:-1]:
        if value < 999.5:
            return f"{figure(value)} {unit}"
        value /= 1000
    return f"{figure(value)} {units[-1]}"


def duration(seconds: float) -> str:
    return _scaled(seconds * 1e9, ("ns", "µs", "ms", "s"))


def as_text(text: str, markdown: bool = False) -> str:
    """Someone else's words as one line, with nothing that a terminal or a page would act on."""
    line = printable(re.sub(r"[\t\n]", " ", text))
    return re.sub(r"[\\`*|<>\[\]&~]|(?<!\w)_", r"\\\g<0>", line) if markdown else line


def describe(context: Mapping[str, Any]) -> list[str]:
    """The subject and its machine, then the peers."""
    subject, *peers = (
        f"{name} {version}".strip()
        + " through plans" * (context["plans"] and name.startswith(OURS))
        + " tuned" * (context.get("tuned", False) and name.startswith(OURS))
        for name, version in context["versions"].items()
    )
    threads = f"{context['threads']} thread{'s' * (context['threads'] != 1)}"
    return [
        f"{subject}, {threads}, on {context.get('gpu', context['cpu'])} ({context['target']}).",
        f"Peers: {', '.join(peers) or 'none'}.",
        *(
            f"Not held to AVX2: {name} ({why})."
            for name, why in context.get("beyond_avx2", {}).items()
        ),
        *context.get("caveats", ()),
    ]


class Table:
    """Each peer's column holds that peer's time divided by the subject's."""

    def __init__(self, rows: Sequence[str], peers: Sequence[str], markdown: bool) -> None:
        self._peers = peers
        self._markdown = markdown
        self._columns = {
            "row": max(map(len, rows)),
            "time": 7,
            "±": 4,
            "items/s": 7,
            "bytes/s": 7,
            "floor": 5,
            "vs fastest": 10,
            **{peer: max(len(peer), 5) for peer in peers},
        }

    def heading(self) -> Iterator[str]:
        yield self._line(list(self._columns))
        if self._markdown:
            yield "|:--" + "|--:" * (len(self._columns) - 1) + "|"

    def line(self, outcome: TimedRow) -> str:
        subject, rival, floor = outcome.subject, outcome.rival, outcome.floor
        peers = {peer.name: peer for peer in outcome.peers}
        return self._line(
            [
                outcome.name,
                duration(subject.median),
                f"{subject.spread:.0%}",
                *(
                    _scaled(amount / subject.median / 1000, "kMGT")
                    for amount in (outcome.items, outcome.bytes_moved)
                ),
                f"{outcome.against(floor):.0%}" if floor and not subject.fault else "-",
                "WRONG" if subject.fault else _ratio(outcome, rival),
                *(
                    "wrong" if name in outcome.rejected else _ratio(outcome, peers.get(name))
                    for name in self._peers
                ),
            ]
        )

    def _line(self, cells: list[str]) -> str:
        name, *figures = (as_text(cell, self._markdown) for cell in cells)
        if self._markdown:
            return f"| {' | '.join([name, *figures])} |"
        first, *widths = self._columns.values()
        return "  ".join([name.ljust(first), *map(str.rjust, figures, widths)])


def _ratio(outcome: TimedRow, peer: Timing | None) -> str:
    if peer is None or outcome.subject.fault:
        return "-"
    return "wrong" if peer.fault else f"{figure(outcome.against(peer))}×"


def summary(
    outcomes: Sequence[TimedRow],
    untimed: Sequence[Untimed],
    absent: Mapping[str, str],
    markdown: bool,
) -> Iterator[str]:
    """What was wrong, left out or lost, and last of all the means."""
    gaps = Counter(row.reason for row in untimed if not row.failed)
    sections = {
        "Peers that did not run": [f"{name}: {reason}" for name, reason in absent.items()],
        "Rows that were not timed": [f"{count} × {reason}" for reason, count in gaps.items()],
        "Wrong, so not ranked": [
            f"{outcome.name}: {timing.name} ({duration(timing.median)}): {timing.fault}"
            for outcome in outcomes
            for timing in (outcome.subject, *outcome.peers)
            if timing.fault
        ],
        "Wrong, so not timed": [
            f"{outcome.name}: {name}: {fault}"
            for outcome in outcomes
            for name, fault in outcome.rejected.items()
        ],
        "Failed": [f"{row.name}: {row.reason}" for row in untimed if row.failed],
        "First calls, which compile unless a cache has their code": list(_first_calls(outcomes)),
        "More than 5% slower than the fastest peer": list(_losses(outcomes)),
    }
    for title, lines in sections.items():
        if lines:
            yield f"\n{title}:" + "\n" * markdown
            yield from (f"- {as_text(line, markdown)}" for line in lines)
    yield ""
    for title, rows in standings(outcomes):
        lines = [as_text(line, markdown) for line in _standing(title, rows)]
        yield "\n".join(lines) + "\n" * markdown


def _standing(title: str, rows: Sequence[TimedRow]) -> Iterator[str]:
    """How a group stands against each row's fastest peer. Fused rows are also set against each."""
    by_name = {row.name: row.against(row.rival) for row in rows if row.rival}
    ratios, worst = by_name.values(), min(by_name, key=lambda name: by_name[name])
    yield f"Geometric mean over {title}: {figure(geometric_mean(ratios))}× the fastest peer."
    yield (
        f"  Median {figure(median(ratios))}×; worst {figure(min(ratios))}× ({worst}); "
        f"{sum(ratio < LOSS_BELOW for ratio in ratios)} of {len(ratios)} lost."
    )
    by_peer: dict[str, list[float]] = {}
    for row in (each for each in rows if each.operator == "fuse"):
        for peer in (peer for peer in row.peers if not peer.fault):
            by_peer.setdefault(peer.name, []).append(row.against(peer))
    for name, each in by_peer.items():
        mean = figure(geometric_mean(each))
        yield f"  Against {name} on {len(each)}: {mean}×; worst {figure(min(each))}×."


def _first_calls(outcomes: Sequence[TimedRow]) -> Iterator[str]:
    for outcome in outcomes:
        times = [
            f"{timing.name} {duration(timing.first_call)}"
            for timing in (outcome.subject, *outcome.peers)
            if timing.first_call is not None
        ]
        if times:
            yield f"{outcome.name}: {', '.join(times)}"


def _losses(outcomes: Sequence[TimedRow]) -> Iterator[str]:
    ranked = [(each.against(each.rival), each, each.rival) for each in outcomes if each.rival]
    for ratio, outcome, rival in sorted(ranked, key=lambda entry: entry[0]):
        if ratio < LOSS_BELOW:
            times = f"{duration(outcome.subject.median)} against {duration(rival.median)}"
            line = f"{outcome.name}: {figure(ratio)}× {rival.name}, {times}"
            if outcome.with_layout_change is not None:
                line += f"; {figure(outcome.with_layout_change)}× with the change of layout timed"
            yield line

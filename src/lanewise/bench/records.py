"""What was measured, how it is saved, and what changed between two runs."""

from __future__ import annotations

import json
import math
import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

import numpy as np
from scipy.stats import mannwhitneyu

from lanewise.outputs.file import OutputFile

LOSS_BELOW = 1 / 1.05
"""A row is lost where it takes over 5% longer than its fastest peer."""


@dataclass
class Timing:
    """One contender on one row."""

    name: str
    calls: int
    """How many calls each repetition made."""
    fault: str | None = None
    """What is wrong with its output. If anything is, it is not ranked."""
    seconds: list[float] = field(default_factory=list)
    """The time of one call, in each repetition."""
    cpu_seconds: list[float] = field(default_factory=list)
    first_call: float | None = None
    """The seconds to its first result, compiling included, in the rows that report it."""

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    @property
    def spread(self) -> float:
        """Half the interquartile range, as a share of the median."""
        low, high = np.percentile(self.seconds, [25, 75])
        return float(high - low) / 2 / self.median


@dataclass(frozen=True)
class TimedRow:
    """One row that was timed."""

    name: str
    items: int
    bytes_moved: int
    subject: Timing
    peers: list[Timing]
    floor: Timing | None
    groups: tuple[str, ...]
    """The titles of the lines of the summary that count it."""
    with_layout_change: float | None = None
    """If it lost only to peers that were handed another layout, the ratio with the change timed."""
    rejected: Mapping[str, str] = field(default_factory=dict)
    """The peers that were not timed because they were wrong or raised an error, with the fault."""

    def is_wrong(self, name: str) -> bool:
        timings = (self.subject, *self.peers)
        return name in self.rejected or any(each.fault for each in timings if each.name == name)

    @property
    def operator(self) -> str:
        return self.name.partition("/")[0]

    @property
    def rival(self) -> Timing | None:
        """The fastest peer, among those that are right, if the subject is right too."""
        ranked = [peer for peer in self.peers if not (peer.fault or self.subject.fault)]
        return min(ranked, key=lambda peer: peer.median, default=None)

    def against(self, other: Timing) -> float:
        """The other's time divided by the subject's, so above 1 the subject is faster."""
        return other.median / self.subject.median


@dataclass(frozen=True)
class Untimed:
    """One row that the subject did not run."""

    name: str
    reason: str
    failed: bool = False
    """Whether it raised an error, as opposed to not offering the call."""


def standings(outcomes: Sequence[TimedRow]) -> list[tuple[str, list[TimedRow]]]:
    """The title and the ranked rows of each group that has any, unless another has the same."""
    found: list[tuple[str, list[TimedRow]]] = []
    for group in dict.fromkeys(group for outcome in outcomes for group in outcome.groups):
        rows = [outcome for outcome in outcomes if group in outcome.groups and outcome.rival]
        if rows and all(rows != earlier for _, earlier in found):
            operators = ", ".join(dict.fromkeys(each.operator for each in rows))
            found.append((group.replace("{operators}", operators), rows))
    return found


SIGNIFICANCE = 0.01
# With fewer repetitions on a side, no result of the U test is significant.
_LEAST_TO_TEST = 5

Verdict = Literal["slower", "faster", "same", "wrong", "fixed"]


@dataclass(frozen=True)
class Change:
    old: Timing
    new: Timing
    threshold: float
    """The least change of the median that counts, as a share."""

    @property
    def growth(self) -> float:
        return self.new.median / self.old.median - 1

    @property
    def is_significant(self) -> bool:
        old, new = self.old.seconds, self.new.seconds
        if min(len(old), len(new)) < _LEAST_TO_TEST:
            return min(new) > max(old) or max(new) < min(old)
        return bool(mannwhitneyu(old, new).pvalue < SIGNIFICANCE)

    @property
    def verdict(self) -> Verdict:
        if self.new.fault or self.old.fault:
            return "wrong" if self.new.fault else "fixed"
        if abs(self.growth) <= self.threshold or not self.is_significant:
            return "same"
        return "slower" if self.growth > 0 else "faster"


def changes(old: Mapping[str, Timing], new: Mapping[str, Timing], threshold: float) -> list[Change]:
    if not old.keys() & new.keys():
        raise ValueError("the two files have no row in common")
    return [Change(old[name], new[name], threshold) for name in new if name in old]


def row_filter(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise ValueError(f"--filter {pattern!r} is not a regular expression: {error}") from error


# Runs as JSON in Google Benchmark's schema


FORMAT_VERSION = 1
MOST_BYTES = 2**28
_SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0}


def write(
    output: OutputFile,
    context: Mapping[str, Any],
    outcomes: Sequence[TimedRow],
    untimed: Sequence[Untimed],
) -> None:
    document = {
        "context": {
            "date": datetime.now().astimezone().isoformat(timespec="seconds"),
            "json_schema_version": 1,
            "format_version": FORMAT_VERSION,
            **context,
            "failed": {row.name: row.reason for row in untimed if row.failed},
            "untimed": {row.name: row.reason for row in untimed if not row.failed},
            "rejected": {each.name: each.rejected for each in outcomes if each.rejected},
        },
        "benchmarks": [
            {"family_index": family, "threads": context["threads"], **record}
            for family, outcome in enumerate(outcomes)
            for record in _records(outcome)
        ],
    }
    output.write(f"{json.dumps(document, indent=1)}\n".encode())


def _records(outcome: TimedRow) -> Iterator[dict[str, Any]]:
    roles = [("subject", outcome.subject), *(("peer", peer) for peer in outcome.peers)]
    if outcome.floor:
        roles.append(("floor", outcome.floor))
    for instance, (role, timing) in enumerate(roles):
        name = f"{outcome.name}/{timing.name}"
        shared = {
            "name": name,
            "run_name": name,
            "per_family_instance_index": instance,
            "row": outcome.name,
            "role": role,
            "repetitions": len(timing.seconds),
            "iterations": timing.calls,
        }
        if timing.fault:
            shared |= {"error_occurred": True, "error_message": timing.fault}
        for index, times in enumerate(zip(timing.seconds, timing.cpu_seconds, strict=True)):
            repetition = {"run_type": "iteration", "repetition_index": index}
            yield shared | repetition | _figures(outcome, *times)
        median = {"name": f"{name}_median", "run_type": "aggregate", "aggregate_name": "median"}
        yield (
            shared
            | median
            | _figures(outcome, timing.median, statistics.median(timing.cpu_seconds))
        )


def _figures(outcome: TimedRow, seconds: float, cpu_seconds: float) -> dict[str, Any]:
    return {
        "real_time": seconds * 1e9,
        "cpu_time": cpu_seconds * 1e9,
        "time_unit": "ns",
        "items_per_second": outcome.items / seconds,
        "bytes_per_second": outcome.bytes_moved / seconds,
    }


def read(path: Path) -> tuple[dict[str, Any], dict[str, Timing]]:
    """The context, and the subject's timing of each row. Google Benchmark's own files do too."""
    if path.stat().st_size > MOST_BYTES:
        raise ValueError(f"{path} is larger than {MOST_BYTES >> 20} MiB")
    try:
        document = json.loads(path.read_bytes())
        context = dict(document.get("context", {}))
        if context.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
            raise ValueError(f"its format_version is not {FORMAT_VERSION}")
        timings = {row: Timing(row, 0, str(why)) for row, why in context.get("failed", {}).items()}
        for record in document["benchmarks"]:
            if record.get("run_type") != "aggregate" and record.get("role", "subject") == "subject":
                name = str(record.get("row") or record["name"])
                _add(record, timings.setdefault(name, Timing(name, record.get("iterations", 1))))
    except (
        ValueError,
        KeyError,
        TypeError,
        AttributeError,
        OverflowError,
        RecursionError,
    ) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} is not a benchmark's JSON: {problem}") from error
    return context, timings


def _add(record: Mapping[str, Any], timing: Timing) -> None:
    if record.get("error_occurred"):
        timing.fault = str(record.get("error_message") or "an error occurred")
        return
    seconds = record["real_time"] * _SECONDS[record["time_unit"]]
    if not 0 < seconds < math.inf:
        raise ValueError(f"{timing.name} has a real_time of {record['real_time']}")
    timing.seconds.append(seconds)

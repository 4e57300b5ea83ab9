"""What was measured, the figures that follow from it, and what changed between two runs."""

from __future__ import annotations

import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from scipy.stats import mannwhitneyu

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


@dataclass(frozen=True)
class Standing:
    """How a group of rows stands against each row's fastest peer."""

    title: str
    ratios: dict[str, float]
    """The fastest peer's time divided by the subject's, by the name of the row."""
    by_peer: dict[str, list[float]]
    """The same for each peer, on the rows that it got right. It is kept for fused rows only."""

    @property
    def mean(self) -> float:
        return statistics.geometric_mean(self.ratios.values())

    @property
    def median(self) -> float:
        return statistics.median(self.ratios.values())

    @property
    def worst_row(self) -> str:
        return min(self.ratios, key=lambda name: self.ratios[name])

    @property
    def losses(self) -> int:
        return sum(ratio < LOSS_BELOW for ratio in self.ratios.values())


def standings(outcomes: Sequence[TimedRow]) -> list[Standing]:
    """One standing for each group that has a ranked row, unless another has the same rows."""
    found: list[Standing] = []
    for group in dict.fromkeys(group for outcome in outcomes for group in outcome.groups):
        members = [outcome for outcome in outcomes if group in outcome.groups]
        ratios = {each.name: each.against(each.rival) for each in members if each.rival}
        operators = ", ".join(dict.fromkeys(each.operator for each in members if each.rival))
        if ratios and all(ratios != earlier.ratios for earlier in found):
            by_peer: dict[str, list[float]] = {}
            for row in (each for each in members if each.rival and each.operator == "fuse"):
                for peer in (peer for peer in row.peers if not peer.fault):
                    by_peer.setdefault(peer.name, []).append(row.against(peer))
            found.append(Standing(group.replace("{operators}", operators), ratios, by_peer))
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

"""The outcome of a run, as data."""

from __future__ import annotations

import json
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import numpy as np

from lanewise.outputs.text import printable as spelled_out
from lanewise.peers.base import Array, Call
from lanewise.testing.definition.expected import Deviation, hex_of, text_of, widen

FORMAT_VERSION = 1

Verdict = Literal["wrong", "convention", "pass", "not covered"]
VERDICTS: tuple[Verdict, ...] = ("wrong", "convention", "pass", "not covered")
"""A mixture of outcomes gets the first of these that it holds."""

_MOST_RUNS = 1024
_MOST_CHARACTERS = 400


def verdict_of(counts: Counter[Verdict]) -> Verdict:
    return next((verdict for verdict in VERDICTS if counts[verdict]), "not covered")


def printable(text: str, limit: int | None = _MOST_CHARACTERS) -> str:
    """An implementation's words, cut short and with no control character left to act."""
    text = text if limit is None or len(text) <= limit else f"{text[:limit]}..."
    return spelled_out(text)


@dataclass(frozen=True)
class RepeatedValue:
    """One value, repeated."""

    value: str
    bits: str
    count: int


@dataclass(frozen=True)
class Input:
    name: str
    dtype: str
    shape: tuple[int, ...]
    runs: list[RepeatedValue]
    """The elements in row-major order; only the first, if there are very many runs."""

    @classmethod
    def of(cls, name: str, array: Array) -> Input:
        flat = np.ascontiguousarray(array).reshape(-1)
        raw = flat.view(f"V{flat.itemsize}")
        starts = np.flatnonzero(np.r_[True, raw[1:] != raw[:-1]][: flat.size])
        counts = np.diff(starts, append=flat.size)
        runs = [
            RepeatedValue(text_of(flat[start, ...]), hex_of(flat[start, ...]), int(count))
            for start, count in zip(starts[:_MOST_RUNS], counts, strict=False)
        ]
        return cls(name, array.dtype.name, array.shape, runs)


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    kind: str
    message: str
    cause: str | None
    checks: list[str]
    inputs: list[Input]
    options: dict[str, str]
    layout: str | None
    position: tuple[int, ...] | None
    expected: str | None
    actual: str | None
    waiver: str | None
    """The point that would excuse it, if one would."""
    replay: str


@dataclass
class Tried:
    """What the cases of one row amounted to, so that a pass says what it is worth."""

    tolerance: str | None
    greatest_extents: dict[str, list[int]] = field(default_factory=dict)
    """For each argument, the greatest length of each axis, at the rank that came first."""
    largest_shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """The shapes in the case whose shortest axis was longest."""
    lowest: float | None = None
    highest: float | None = None
    """The range of the finite values of the first argument."""
    worst: Deviation | None = None
    plain_cases: int = 0
    passable_by_blanks: int = 0
    """How many cases of ordinary values passed, and in how many zeros or NaN would have too."""

    def add(self, call: Call, names: Sequence[str]) -> None:
        shapes = {name: array.shape for name, array in zip(names, call.arrays, strict=False)}
        for name, shape in shapes.items():
            extents = self.greatest_extents.setdefault(name, list(shape))
            if len(extents) == len(shape):
                extents[:] = map(max, extents, shape)
        self.largest_shapes = max(self.largest_shapes, shapes, key=_bulk)
        x = widen(call.arrays[0]) if call.arrays else np.zeros(0)
        if (finite := x[np.isfinite(x)]).size:
            seen = [float(finite.min()), float(finite.max()), self.lowest, self.highest]
            ends = [each for each in seen if each is not None]
            self.lowest, self.highest = min(ends), max(ends)

    def note(self, deviation: Deviation | None) -> None:
        self.worst = max(filter(None, (self.worst, deviation)), default=None)

    def to_json(self) -> dict[str, Any]:
        worst = None if self.worst is None else self.worst._asdict()
        if worst and math.isinf(worst["share"]):
            worst["share"] = None  # Nothing was allowed, and JSON has no infinity.
        return {**vars(self), "worst": worst}


def _bulk(shapes: dict[str, tuple[int, ...]]) -> tuple[int, int]:
    """Orders cases by their shortest axis, and then by their number of elements."""
    shortest = min((extent for shape in shapes.values() for extent in shape), default=0)
    return shortest, sum(map(math.prod, shapes.values()))


@dataclass
class ReportRow:
    """One implementation, operator and type."""

    implementation: str
    operator: str
    dtype: str
    checks: dict[str, Counter[Verdict]] = field(default_factory=lambda: defaultdict(Counter))
    not_covered: Counter[str] = field(default_factory=Counter)
    """The number of cases that were not covered, by reason."""
    findings: list[Finding] = field(default_factory=list)
    tried: Tried | None = None
    """Kept for a user's kernel, and for any implementation of a described operator."""
    unjudged: str | None = None
    """Why it is no pass, though nothing was found wrong."""

    def count(self, check: str, verdict: Verdict, reason: str = "") -> None:
        self.checks[check][verdict] += 1
        if verdict == "not covered":
            self.not_covered[reason] += 1

    @property
    def cases(self) -> Counter[Verdict]:
        return sum(self.checks.values(), Counter())

    @property
    def checked(self) -> int:
        return self.cases.total() - self.cases["not covered"]

    @property
    def verdict(self) -> Verdict:
        verdict = verdict_of(self.cases)
        return "not covered" if self.unjudged and verdict != "wrong" else verdict


@dataclass
class Report:
    seed: int
    waived: tuple[str, ...] = ()
    like: str | None = None
    require_all: bool = False
    may_skip: bool = False
    """Whether the implementations were all that there are, so that some need not run here."""
    sampled: bool = False
    """Whether the seed picked among the types, windows and options."""
    versions: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    """The targets and peers that cannot run here, with the reason."""
    rows: list[ReportRow] = field(default_factory=list)

    @property
    def cases(self) -> Counter[Verdict]:
        return sum((row.cases for row in self.rows), Counter())

    @property
    def status(self) -> int:
        """The exit status."""
        cases = self.cases
        if cases.total() == cases["not covered"]:
            return 2
        if cases["wrong"] or (self.require_all and cases["not covered"]):
            return 1
        is_partial = any(row.unjudged for row in self.rows) or (self.skipped and not self.may_skip)
        return 2 if is_partial else 0

    def conclusion(self) -> str | None:
        """Its last lines, if the counts of cases do not say how it came out."""
        return None

    def to_json(self) -> str:
        def plain(row: ReportRow) -> dict[str, Any]:
            findings = [asdict(finding) for finding in row.findings]
            tried = None if row.tried is None else row.tried.to_json()
            return {**vars(row), "verdict": row.verdict, "findings": findings, "tried": tried}

        cases = self.cases
        document = {
            "format": "lanewise-check",
            "format_version": FORMAT_VERSION,
            "status": self.status,
            "cases": {verdict: cases[verdict] for verdict in VERDICTS},
            **vars(self),
            "rows": [plain(row) for row in self.rows],
        }
        return json.dumps(document, indent=1) + "\n"

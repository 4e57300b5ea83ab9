"""Grading answers to one problem, and the two verdicts that come of it."""

from __future__ import annotations

import importlib.util
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from lanewise.peers.base import NotInstalled
from lanewise.system.processes import command_line
from lanewise.testing.families import NAMED
from lanewise.testing.problems import Precision
from lanewise.testing.reports import terminal
from lanewise.testing.reports.report import Report, ReportRow, printable
from lanewise.testing.session import CheckRequest, Progress, Session

if TYPE_CHECKING:
    from lanewise.testing.problems.cases import ProblemDefinition

STATED, OTHER = "at the stated shape", "at other shapes"
Mark = Literal["right", "wrong", "could not be judged"]

# An answer may compile itself anew for each shape.
_SECONDS_FOR_A_CALL = 120.0
_SECONDS_AT_REAL_SIZE = 1800.0
_USUAL_CASES = 24


class Grade(TypedDict):
    """What one answer comes to."""

    answer: str
    status: int
    stated_shape: Mark
    other_shapes: Mark
    reason: str | None
    """The cause of its first fault, or why it could not be judged."""


@dataclass(frozen=True)
class Grading:
    """How answers are graded."""

    precision: Precision = field(default_factory=Precision)
    arrays: str = "torch"
    any_shape: bool = False
    seed: int = 0
    timeout: float | None = None

    def __post_init__(self) -> None:
        if self.arrays not in ("torch", "torch:cuda"):
            raise ValueError(f"arrays={self.arrays!r} must be torch or torch:cuda for a problem")
        CheckRequest(seed=self.seed, timeout=self.timeout)
        if importlib.util.find_spec("torch") is None:
            raise NotInstalled("a problem needs PyTorch: pip install torch")

    def load(self) -> Grading:
        """A sandbox needs nothing else to grade with."""
        return self

    @property
    def arguments(self) -> list[str]:
        """The same, as options of `lanewise check`."""
        precision, usual = self.precision, Precision()
        words = ["--dtype", precision.dtype] * (precision.dtype != usual.dtype)
        words += ["--accumulator", precision.accumulator] * (precision.accumulator != "float32")
        words += ["--tf32"] * precision.tf32 + ["--any-shape"] * self.any_shape
        words += ["--arrays", self.arrays] * (self.arrays != "torch")
        words += ["--timeout", f"{self.timeout:g}"] if self.timeout else []
        return [*words, "--seed", str(self.seed)]


@dataclass
class ProblemReport(Report):
    """A report of `check` with a row for each answer and kind of shape, and a grade for each."""

    problem: str = ""
    grades: list[Grade] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def status(self) -> int:
        return worst_status([grade["status"] for grade in self.grades])

    def conclusion(self) -> str:
        lines = [*self.notes]
        for grade in self.grades:
            marks = (grade["stated_shape"], grade["other_shapes"])
            stated, other = (mark.upper() if mark == "wrong" else mark for mark in marks)
            lines.append(printable(f"{grade['answer']}: {stated} {STATED}; {other} {OTHER}."))
        return "\n".join(lines)

    def __str__(self) -> str:
        return terminal.render(self)


def is_problem(name: str) -> bool:
    """Whether a name on the command line is a problem's file, or a folder of them."""
    return name.endswith(".py") or (name not in NAMED and Path(name).is_dir())


def worst_status(statuses: Sequence[int]) -> int:
    return 1 if 1 in statuses else max(statuses, default=2)


def check_problem(
    problem: str | os.PathLike[str],
    answer: str | os.PathLike[str],
    *,
    dtype: Any = "float32",
    accumulator: Any = "float32",
    tf32: bool = False,
    arrays: str = "torch",
    any_shape: bool = False,
    seed: int = 0,
    timeout: float | None = None,
) -> ProblemReport:
    """Grades the `ModelNew` of one file against the `Model` of another, as `lanewise check` does.

    The report's `status` is 0 for a right answer, 1 for a wrong one, and 2 if it could not be
    judged. Its `grades[0]` has both verdicts, and `str` gives all that the command prints. A file
    that cannot be loaded is a `ValueError`.
    """
    grading = Grading(Precision.of(dtype, accumulator, tf32), arrays, any_shape, seed, timeout)
    return grade(Path(problem), [os.fspath(answer)], grading)


def grade(
    path: Path, answers: Sequence[str], grading: Grading, progress: Progress = lambda *_: None
) -> ProblemReport:
    import torch

    from lanewise.testing.problems.answer import AnswerChoice
    from lanewise.testing.problems.cases import OtherShapes, StatedShape
    from lanewise.testing.problems.problem import Problem
    from lanewise.testing.problems.reference import Reference

    for answer in answers:
        if not answer.endswith(".py") and ":" not in answer:
            raise ValueError(f"--impl {answer!r} must be answer.py, or file.py:Class")
    precision, steps = grading.precision, iter(range(1, 1 << 30))

    def advance(what: str) -> None:
        done = next(steps)  # How many cases there will be is not known until they are drawn.
        progress(f"{path.stem} {what}", done / (done + _USUAL_CASES))

    with warnings.catch_warnings(action="ignore"):
        problem = Problem(path, precision.dtype)
        seconds = _SECONDS_FOR_A_CALL if Reference.is_small_at(problem) else _SECONDS_AT_REAL_SIZE
        definitions = {
            STATED: StatedShape(STATED, problem, precision, advance),
            OTHER: OtherShapes(OTHER, problem, precision, advance),
        }
        request = CheckRequest(
            definitions, precision.dtype, seed=grading.seed, timeout=grading.timeout or seconds
        )
        common = AnswerChoice(
            arrays=grading.arrays,
            threads=torch.get_num_threads(),
            problem=str(path),
            precision=precision,
        )
        found = Session(request).run([replace(common, impl=each) for each in answers])
    report = ProblemReport(grading.seed, versions=found.versions, problem=str(path))
    report.notes = list({note: None for each in definitions.values() for note in each.notes})
    for answer in answers:
        replay = command_line(
            ["lanewise", "check", str(path), "--impl", answer, *grading.arguments]
        )
        rows = [_row(found, answer, each, replay) for each in definitions.values()]
        report.rows += rows
        report.grades.append(_grade(answer, rows, grading.any_shape))
    return report


def _row(found: Report, answer: str, definition: ProblemDefinition, replay: str) -> ReportRow:
    row = next(r for r in found.rows if (r.implementation, r.operator) == (answer, definition.name))
    row.findings = [replace(each, replay=replay) for each in row.findings]
    if not row.checked and row.not_covered:
        row.unjudged = f"it declined every case: {next(iter(row.not_covered))}"
    for check, reason in definition.left_out.elements():
        row.count(check, "not covered", reason)
    return row


def _mark(row: ReportRow) -> Mark:
    marks: dict[str, Mark] = {"pass": "right", "wrong": "wrong"}
    return marks.get(row.verdict, "could not be judged")


def _grade(answer: str, rows: list[ReportRow], any_shape: bool) -> Grade:
    stated, other = marks = list(map(_mark, rows))
    statuses = [("right", "wrong", "could not be judged").index(mark) for mark in marks]
    findings = [finding for row in rows for finding in row.findings]
    reasons = [
        *(finding.cause or finding.message for finding in findings if finding.kind != "value"),
        *(finding.cause for finding in findings),
        *(finding.message for finding in findings),
        *(row.unjudged for row in rows),
    ]
    return Grade(
        answer=answer,
        status=worst_status(statuses if any_shape else statuses[:1]),
        stated_shape=stated,
        other_shapes=other,
        reason=next(filter(None, reasons), None),
    )

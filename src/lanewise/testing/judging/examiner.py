"""One implementation's run through the cases of one operator and type."""

from __future__ import annotations

import time
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial

from lanewise.peers.base import NoParameter, NotCovered
from lanewise.testing.definition.cases import Case
from lanewise.testing.definition.expected import Expected, Refusal
from lanewise.testing.judging.evidence import Diagnosis, Evidence, settings_of
from lanewise.testing.judging.faults import Fault, array_names, find_fault, reproduces
from lanewise.testing.judging.shrink import Shrinker
from lanewise.testing.judging.standard import Standard
from lanewise.testing.reports.report import ReportRow
from lanewise.testing.running.memory import Edge
from lanewise.testing.running.sandbox import Died, Hung, Sandbox
from lanewise.testing.running.trial import Identity, Placement, observe

# How long a call may take, in seconds. Ten times its slowest call so far is added.
_FIRST_CALL = 20.0
_LATER_CALL = {"user": 4.0, "peer": 10.0, "own": 60.0}
_AFTER_A_HANG = 1.0
_PER_ELEMENT = 5e-5

_MOST_HANGS = 3
_MOST_RESTARTS = 4
_MOST_FINDINGS = 8
_SHRINKING_SECONDS = 4.0
_RUN_TWICE_UP_TO = 1 << 14

_BEYOND: dict[Edge, str] = {"end": "past the end", "start": "before the start"}


@dataclass(frozen=True)
class Subject:
    """An implementation under test."""

    identity: Identity
    sandbox: Sandbox
    peer: str | None
    arguments: tuple[str, ...]
    """The command-line arguments that choose it."""


class Examiner:
    def __init__(
        self, subject: Subject, standard: Standard, row: ReportRow, timeout: float | None
    ) -> None:
        self.subject = subject
        self.standard = standard
        self.row = row
        self._timeout = timeout
        self._hangs = 0
        self._restarts = 0
        self._lacking: dict[str, str] = {}
        self._declined: dict[str, str] = {}
        self._plainest: tuple[Case, Expected] | None = None
        self._abandoned: set[str] = set()
        self._evidence = Evidence(standard, subject.peer)

    def objection(self, case: Case) -> str | None:
        """Why the case will not be run, if that is known already."""
        if case.check in self._abandoned or self._hangs >= _MOST_HANGS:
            return "not run after a crash or a hang"
        for feature in case.may_decline:
            if feature in self._declined:
                return self._declined[feature]
        return self._lacking.get(settings_of(case))

    def begin(self, case: Case, expected: Expected | None) -> bool:
        """Starts the case, so that several subjects can work at once. False if it is not run."""
        if reason := self.objection(case):
            self.row.count(case.check, "not covered", reason)
            return False
        assert expected is not None
        self._submit(case, expected, self._placements(case))
        return True

    def finish(self, case: Case, expected: Expected) -> None:
        try:
            fault = self._collect(case, expected, is_counted=True)
        except NotCovered as error:
            self.row.count(case.check, "not covered", str(error))
            if isinstance(error, NoParameter):
                self._lacking[settings_of(case)] = str(error)
        else:
            self.record(case.check, fault)
            if fault is None and self._plainest is None and not isinstance(expected, Refusal):
                self._plainest = case, expected

    def attempt(self, case: Case) -> Fault | None:
        expected = self.standard.expect(case)
        self._submit(case, expected, self._placements(case))
        return self._collect(case, expected)

    def record(self, check: str, fault: Fault | None) -> None:
        if fault is None:
            self.row.count(check, "pass")
            return
        self.row.count(check, "convention" if fault.convention else "wrong")
        if fault.kind in ("crash", "hang") or self._restarts >= _MOST_RESTARTS:
            self._restarts = 0
            self._abandoned.add(check)
        self._evidence.add_fault(check, fault)

    def diagnose(self, fixed: Collection[str]) -> list[Diagnosis]:
        """A diagnosis of each distinct fault, on the smallest input found."""
        diagnoses = sorted(
            self._evidence.distinct(), key=lambda each: each.fault.convention is not None
        )
        diagnoses = diagnoses[:_MOST_FINDINGS]
        definition = self.standard.definition
        deadline = time.monotonic() + _SHRINKING_SECONDS
        shrunk: dict[object, Diagnosis] = {}
        for left, diagnosis in zip(range(len(diagnoses), 0, -1), diagnoses, strict=True):
            fault, now = diagnosis.fault, time.monotonic()
            if definition.is_shrunk and fault.case.check not in ("invalid", "distribution"):
                turn = now + (deadline - now) / min(left, 2)
                shrinker = Shrinker(fault, partial(self._recurs, diagnosis), definition, turn)
                fault = shrinker.smallest({*fixed, *definition.required})
            fault = self._locate(fault) if fault.kind == "crash" else fault
            diagnosis = replace(diagnosis, fault=fault)
            first = shrunk.setdefault(_essence(fault), diagnosis)
            first.checks += [check for check in diagnosis.checks if check not in first.checks]
        return list(shrunk.values())

    def _recurs(self, diagnosis: Diagnosis, case: Case) -> Fault | None:
        try:
            fault = self.attempt(case) if self.standard.definition.admits(case.call) else None
        except (ValueError, NotCovered):
            return None
        original, cause = diagnosis.fault, diagnosis.cause
        if fault is None or (fault.kind, fault.convention) != (original.kind, original.convention):
            return None
        if fault.kind == "exception" and fault.message[:20] != original.message[:20]:
            return None
        if cause is not None and not reproduces(cause, self.standard, fault, self.subject.peer):
            return None
        return fault

    def _locate(self, crash: Fault) -> Fault:
        """Tells a touch of a guard page from any other crash, by guarding one edge at a time."""
        case, expected = crash.case, self.standard.expect(crash.case)

        def crashes(placement: Placement) -> bool:
            self._submit(case, expected, [placement])
            try:
                self.subject.sandbox.result()
            except Died:
                return True
            return False

        if self.subject.peer or crashes(Placement("neither")):
            return crash
        names = array_names(self.standard, case)[: len(case.call.arrays) + len(expected.arrays)]
        for number, name in enumerate(names):
            for edge, where in _BEYOND.items():
                if crashes(Placement(edge, only=number)):
                    message = f"touched memory {where} of {name}, and {crash.message}"
                    return replace(crash, kind="out of bounds", message=message)
        return crash

    def _placements(self, case: Case) -> list[Placement]:
        if case.check == "reuse":
            return [Placement("neither"), Placement("neither", reused=True)]
        if self.subject.peer:
            return [Placement("neither")]
        if case.size > _RUN_TWICE_UP_TO and self.standard.audience.strides == "dense":
            return [Placement("end")]
        return [Placement("end"), Placement("start")]

    def _submit(self, case: Case, expected: Expected, placements: list[Placement]) -> None:
        sandbox = self.subject.sandbox
        seconds = _LATER_CALL[self.standard.audience.origin]
        if self._hangs:
            seconds = _AFTER_A_HANG if self.standard.audience.origin == "user" else seconds
        elif not sandbox.slowest:
            seconds = max(seconds, _FIRST_CALL)
        seconds += 10 * sandbox.slowest + _PER_ELEMENT * case.size
        blanks = [(array.shape, array.dtype) for array in expected.arrays]
        sandbox.submit(self._timeout or seconds, observe, case, blanks, placements)

    def _collect(self, case: Case, expected: Expected, is_counted: bool = False) -> Fault | None:
        """The fault in the case that was submitted. Shrinking's attempts are not counted."""
        try:
            runs = self.subject.sandbox.result()
        except Died as error:
            self._hangs += isinstance(error, Hung)
            return Fault(case, "hang" if isinstance(error, Hung) else "crash", str(error))
        for run in runs:
            if run.not_covered is not None:
                raise run.not_covered
        fault = find_fault(self.standard, case, expected, runs, self.subject.peer)
        if fault is not None and fault.kind == "exception":
            self._restart_if_broken()
            if case.may_decline:
                feature = case.may_decline[-1]
                self._declined[feature] = f"{feature}, for which it {fault.message}"
                raise NotCovered(self._declined[feature])
        if is_counted and fault is None:
            self._evidence.add_pass(case, expected, runs[0].outputs)
        if is_counted and self.row.tried is not None and not isinstance(expected, Refusal):
            self.row.tried.add(case.call, self.standard.definition.argument_names(case.call))
            if expected.fits(runs[0].outputs):
                self.row.tried.note(expected.deviation(runs[0].outputs))
        return fault

    def _restart_if_broken(self) -> None:
        """An error may leave a process unusable, as CUDA's do, and later cases are not to blame.

        It is broken if it now fails the first case that it passed.
        """
        if self._plainest is None:
            return
        self._submit(*self._plainest, [Placement("neither")])
        try:
            (run,) = self.subject.sandbox.result()
        except Died:
            return
        if find_fault(self.standard, *self._plainest, [run], self.subject.peer) is not None:
            self.subject.sandbox.close()
            self._restarts += 1


def _essence(fault: Fault) -> object:
    """Faults from several checks may shrink to the same one."""
    arrays = tuple((array.shape, array.tobytes()) for array in fault.case.call.arrays)
    return fault.kind, fault.convention, settings_of(fault.case), fault.case.layout, arrays

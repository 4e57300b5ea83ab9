"""One implementation's run through the cases of one operator and type."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from lanewise.peers.base import Array, NoParameter, NotCovered
from lanewise.testing.definition.cases import Case
from lanewise.testing.definition.expected import Expected, Outputs, Refusal, widen
from lanewise.testing.judging.causes import cause_of
from lanewise.testing.judging.evidence import Diagnosis, Evidence, settings_of
from lanewise.testing.judging.faults import (
    POINTS_OF_CHECKS,
    Fault,
    Standard,
    array_names,
    find_fault,
    reproduces,
)
from lanewise.testing.judging.shrink import Shrinker
from lanewise.testing.reports.report import ReportRow
from lanewise.testing.running.memory import Edge
from lanewise.testing.running.sandbox import Died, Hung, Sandbox
from lanewise.testing.running.trial import Identity, Observation, Placement, observe

# How long a call may take, in seconds. Ten times its slowest call so far is added.
_FIRST_CALL = 20.0
_LATER_CALL = {"user": 4.0, "peer": 10.0, "own": 60.0}
_AFTER_A_HANG = 1.0
_PER_ELEMENT = 5e-5

_MOST_HANGS = 3
_MOST_RESTARTS = 4
_MOST_FINDINGS = 8
_SHRINKING_SECONDS = 4.0
_REPEATS = {"user": 1100, "peer": 0, "own": 16}
# A kernel that runs fewer cases than this, and under a tenth of them all, has shown too little.
_FEW_CASES = 50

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
        self.standard = standard = replace(standard, peer=subject.peer)
        self.row = row
        self._timeout = timeout
        self._hangs = 0
        self._restarts = 0
        self._lacking: dict[str, str] = {}
        self._declined: dict[str, str] = {}
        self._plainest: tuple[Case, Expected] | None = None
        self._abandoned: set[str] = set()
        self._evidence = Evidence(standard)
        self._is_users = standard.audience.origin == "user"
        self._to_repeat: dict[str, Case] = {}
        # These count cases by their settings.
        self._ran: Counter[str] = Counter()
        self._declined_sizes: Counter[str] = Counter()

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
            elif not case.may_decline:
                self._declined_sizes[settings_of(case)] += 1
        else:
            self._ran[settings_of(case)] += 1
            if fault is None and not isinstance(expected, Refusal):
                self._plainest = self._plainest or (case, expected)
                if self._is_users and case.check in ("reuse", "large"):
                    self._to_repeat.setdefault(case.check, case)
            self.record(case.check, fault)

    def conclude(self) -> None:
        """The last tests of a kernel that has passed so far. Says why if that shows too little."""
        row, tried = self.row, self.row.tried
        for case in self._to_repeat.values():
            if not row.cases["wrong"] and (fault := self._fault_of_state(case)):
                self.record(case.check, fault)
        if row.unjudged or row.cases["wrong"] or not row.checked:
            return
        # Options that it never takes are not sizes that it declines.
        declined = sum(self._declined_sizes[settings] for settings in self._ran)
        is_thin = row.checked < max(declined, min(_FEW_CASES, row.cases.total() / 10))
        if tried and 2 * tried.passable_by_blanks > tried.plain_cases:
            row.unjudged = (
                f"its tolerance would pass zeros or NaN in {tried.passable_by_blanks:,} "
                f"of {tried.plain_cases:,} cases of ordinary values"
            )
        elif self._is_users and is_thin and "sizes" not in self.standard.waived:
            row.unjudged = (
                f"it ran only {row.checked:,} of {row.cases.total():,} cases; say what it is for "
                "with --fix or --limit, or add --waive sizes"
            )

    def outputs(self, case: Case, expected: Expected, edge: Edge) -> Outputs | None:
        run = self._observe(case, expected, Placement(edge))
        return run.outputs if run and expected.fits(run.outputs) else None

    def restart(self) -> None:
        self.subject.sandbox.close()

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
        for diagnosis in diagnoses:
            if not (diagnosis.cause or self.subject.peer or self._hangs):
                diagnosis.pattern = cause_of(diagnosis, self, self._evidence.lengths)
        deadline = time.monotonic() + _SHRINKING_SECONDS
        shrunk: dict[object, Diagnosis] = {}
        for left, diagnosis in zip(range(len(diagnoses), 0, -1), diagnoses, strict=True):
            fault, now = diagnosis.fault, time.monotonic()
            if definition.is_shrunk and fault.case.check not in ("invalid", "distribution"):
                turn = now + (deadline - now) / min(left, 2)
                shrinker = Shrinker(fault, partial(self._recurs, diagnosis), definition, turn)
                fault = shrinker.smallest({*fixed, *definition.required})
                fault = fault if diagnosis.cause else shrinker.mildest()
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
        if cause is None and _gives_no_number(fault) != _gives_no_number(original):
            return None
        if cause is not None and not reproduces(cause, self.standard, fault):
            return None
        return fault

    def _locate(self, crash: Fault) -> Fault:
        """Tells a touch of a guard page from any other crash, by guarding one edge at a time."""
        case, expected = crash.case, self.standard.expect(crash.case)

        def crashes(placement: Placement) -> bool:
            return self._observe(case, expected, placement) is None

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
        if case.check == "reuse" or case.is_repeated:
            repeats = _REPEATS[self.standard.audience.origin]
            return [Placement("neither", repeats=repeats), Placement("neither", reused=True)]
        if self.subject.peer:
            return [Placement("neither")]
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
        for refusal in filter(None, (run.not_covered for run in runs)):
            if isinstance(refusal, NoParameter) or not self._takes_other_values(case, expected):
                raise refusal
            return Fault(case, "declined", f"declined these values, but not their shape: {refusal}")
        fault = find_fault(self.standard, case, expected, runs)
        if fault is not None and fault.kind == "exception":
            self._restart_if_broken()
            if case.may_decline and not self._takes_other_values(case, expected):
                feature = case.may_decline[-1]
                self._declined[feature] = f"{feature}, for which it {fault.message}"
                raise NotCovered(self._declined[feature])
        if is_counted and fault is None:
            self._evidence.add_pass(case, expected, runs[0].outputs)
        if is_counted and self.row.tried is not None and not isinstance(expected, Refusal):
            self.row.tried.add(case.call, self.standard.definition.argument_names(case.call))
            if expected.fits(runs[0].outputs):
                self.row.tried.note(expected.deviation(runs[0].outputs))
            if case.is_plain and fault is None and not self.standard.definition.is_random:
                self._note_blanks(case, expected, runs[0].outputs)
        return fault

    def _note_blanks(self, case: Case, expected: Expected, outputs: Outputs) -> None:
        assert self.row.tried is not None
        self.row.tried.plain_cases += 1
        if self.standard.passes_blanks(case.call, expected):
            self.row.tried.passable_by_blanks += 1
            # A long sum in 16 bits may really overflow, and so give zeros.
            is_telling = outputs[0].itemsize > 2 and np.count_nonzero(expected.arrays[0]) >= 16
            if is_telling and not np.nan_to_num(widen(outputs[0])).any():
                shape = case.call.arrays[0].shape
                self.row.unjudged = f"its tolerance passes the zeros or NaN that it gave at {shape}"

    def _takes_other_values(self, case: Case, expected: Expected) -> bool:
        """Whether a call that it declined is taken with other values in the same arrays."""
        excuses = POINTS_OF_CHECKS.get(case.check, ())
        is_excused = isinstance(expected, Refusal) or set(excuses) & set(self.standard.waived)
        if is_excused or not self._is_users:
            return False
        arrays = case.call.arrays
        choices = [tuple(map(np.ones_like, arrays))]
        taken = self._plainest[0].call.arrays if self._plainest else ()
        if [x.dtype for x in taken] == [x.dtype for x in arrays] and all(x.size for x in taken):
            choices.append(tuple(map(np.resize, taken, [x.shape for x in arrays])))
        twins = (case.with_arrays(*each) for each in choices)
        runs = (self._observe(twin, expected, Placement("neither")) for twin in twins)
        return any(run and not (run.not_covered or run.raised) for run in runs)

    def _fault_of_state(self, passed: Case) -> Fault | None:
        """Tries to mislead a kernel that remembers its calls."""
        cases = [replace(passed, is_repeated=True)] if passed.check == "large" else []
        cases += [passed.with_array(0, x) for x in _nearly_the_same(passed.call.arrays[0])]
        for case in cases:
            with suppress(ValueError, NotCovered):
                if fault := self.attempt(case):
                    return fault
        return None

    def _observe(self, case: Case, expected: Expected, placement: Placement) -> Observation | None:
        """One run, or None if the process did not live through it."""
        self._submit(case, expected, [placement])
        try:
            run: Observation = self.subject.sandbox.result()[0]
        except Died:
            return None
        return run

    def _restart_if_broken(self) -> None:
        """An error may leave a process unusable, as CUDA's do, and later cases are not to blame.

        It is broken if it now fails the first case that it passed.
        """
        if self._plainest is None:
            return
        run = self._observe(*self._plainest, Placement("neither"))
        if run and find_fault(self.standard, *self._plainest, [run]):
            self.restart()
            self._restarts += 1


def _nearly_the_same(x: Array) -> Iterator[Array]:
    """Copies that a fingerprint, such as a sum or a few samples, would take for the array."""
    if x.size > 1:
        places = [int(np.argmin(widen(x))), int(np.argmax(widen(x)))]
        for sources in (places[::-1], places[:1] * 2):
            twin = x.copy()
            twin.flat[places] = x.flat[sources]
            yield twin


def _gives_no_number(fault: Fault) -> bool:
    """NaN in place of a number is another fault than a wrong number is."""
    if fault.wrong is None or not fault.outputs:
        return False
    return not np.isfinite(widen(fault.outputs[0])[fault.wrong]).all()


def _essence(fault: Fault) -> object:
    """Faults from several checks may shrink to the same one."""
    arrays = tuple((array.shape, array.tobytes()) for array in fault.case.call.arrays)
    return fault.kind, fault.convention, settings_of(fault.case), fault.case.layout, arrays

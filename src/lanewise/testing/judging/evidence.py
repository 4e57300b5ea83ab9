"""From all that one implementation got right and wrong, to its distinct faults and causes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from lanewise.testing.definition.cases import Case, Model
from lanewise.testing.definition.expected import Expected, Mask, Outputs
from lanewise.testing.definition.models import FLUSHES, predict, spares_subnormals
from lanewise.testing.judging.faults import Fault, Standard, reproduces, waiver_for

_MOST_EVIDENCE = 24
_MOST_LATE_ELEMENTS = 1 << 16

_MEMORY_CHECKS = ("strides", "in-place", "reuse")

Lengths = dict[tuple[str, int], tuple[list[int], list[int]]]
"""For an argument and an axis, the lengths in the plain cases that passed, and in the others."""


@dataclass
class Diagnosis:
    fault: Fault
    cause: Model | None
    checks: list[str]
    waiver: str | None = None
    witnesses: list[Fault] = field(default_factory=list)
    """The faults of which a cause must be true."""
    pattern: str | None = None
    """The cause, if it was found without a model."""


class Evidence:
    def __init__(self, standard: Standard) -> None:
        self._standard = standard
        self._passed: dict[str, tuple[Case, Expected]] = {}
        self._right_outputs: dict[tuple[str, str], tuple[Case, Outputs]] = {}
        self._groups: dict[tuple[object, ...], list[Fault]] = defaultdict(list)
        self.lengths: Lengths = defaultdict(lambda: ([], []))

    def add_pass(self, case: Case, expected: Expected, outputs: Outputs) -> None:
        """Keeps a small case as a witness that may refute a model."""
        self._add_lengths(case, has_failed=False)
        if case.size > self._standard.definition.most_witness_elements:
            return
        self._right_outputs[settings_of(case), case.check] = case, outputs
        # This witness stands for the outputs by its expected arrays, which a sampler's are not.
        if case.is_plain and not self._standard.definition.is_random:
            self._passed[settings_of(case)] = case, expected

    def add_fault(self, check: str, fault: Fault) -> None:
        group = self._groups[check, self._variant(fault), fault.kind, fault.convention]
        if len(group) < _MOST_EVIDENCE:
            group.append(fault)
        elif group[-1].case.size < fault.case.size <= _MOST_LATE_ELEMENTS:
            group[-1] = fault  # The first cases are too small to show a pattern.
        self._add_lengths(fault.case, has_failed=True)

    def _add_lengths(self, case: Case, has_failed: bool) -> None:
        names = self._standard.definition.argument_names(case.call) if case.is_plain else ()
        for name, array in zip(names, case.call.arrays, strict=False):
            for axis in range(-1, -array.ndim - 1, -1):
                self.lengths[name, axis][has_failed].append(array.shape[axis])

    def distinct(self) -> list[Diagnosis]:
        """One diagnosis for each fault, however many checks showed it."""
        found: dict[tuple[object, ...], Diagnosis] = {}
        spoiled: dict[object, Diagnosis] = {}
        # A fault on ordinary values spoils every other check too, and is not due to their values.
        groups = sorted(self._groups.values(), key=lambda group: not group[0].case.is_plain)
        for faults, cause in zip(groups, self._fewest_causes(groups), strict=True):
            fault = _smallest(faults)
            variant, check = self._variant(fault), fault.case.check
            stands_alone = fault.convention or check == "distribution"
            diagnosis = None if stands_alone else spoiled.get((variant, fault.kind))
            if diagnosis is None:
                is_mystery = fault.kind == "value" and not (cause or fault.convention)
                waiver = waiver_for(self._standard, fault)
                if waiver == "subnormals" and self._spares_subnormals(faults):
                    waiver = None
                # One mistake may show as wrong values here and as a wrong shape there. Faults with
                # no known cause are taken for one, unless different waivers would excuse them.
                key: tuple[object, ...] = (fault.kind, fault.convention)
                if cause is not None:
                    key = (cause.name,)
                elif is_mystery:
                    key = (fault.kind, variant, waiver)
                diagnosis = found.setdefault(key, Diagnosis(fault, cause, [], waiver))
                if is_mystery and check == "distribution":
                    # These samples are made for the statistical tests, so they say the most.
                    diagnosis.fault = fault
                if is_mystery and fault.case.is_plain:
                    spoiled[variant, fault.kind] = diagnosis
            if fault.case.is_plain == diagnosis.fault.case.is_plain:
                diagnosis.witnesses += faults
            if check not in diagnosis.checks:
                diagnosis.checks.append(check)
        return list(found.values())

    def _variant(self, fault: Fault) -> object:
        return self._standard.definition.variant(fault.case.call)

    def _fewest_causes(self, groups: list[list[Fault]]) -> list[Model | None]:
        """Each group's cause. One is dropped if another explains all of its groups as well."""
        models = self._standard.models
        causes = [self._cause(faults, models) for faults in groups]
        for cause in [model for model in models if model in causes]:
            own = [faults for faults, each in zip(groups, causes, strict=True) if each is cause]
            # Only a model of the whole kernel rules out a second mistake beside its own.
            for other in (each for each in causes if each and each.everywhere and each != cause):
                if all(self._cause(faults, [other]) for faults in own):
                    causes = [other if each is cause else each for each in causes]
                    break
        return causes

    def _cause(self, faults: list[Fault], models: Sequence[Model]) -> Model | None:
        """A model that gives all these outputs, or else all with the options of the smallest."""
        shown = _smallest(faults)
        if shown.convention:
            return None
        alike = [each for each in faults if settings_of(each.case) == settings_of(shown.case)]
        for evidence in (faults, alike) if len(alike) < len(faults) else (faults,):
            for model in models:
                fits = partial(reproduces, model, self._standard)
                if not all(map(fits, evidence)) or self._is_refuted(model, shown.case):
                    continue
                if model.name != FLUSHES or not self._spares_subnormals(faults):
                    return model
        return None

    def _spares_subnormals(self, faults: list[Fault]) -> bool:
        return any(
            spares_subnormals(self._standard.expect(each.case), each.wrong)
            for each in faults
            if each.wrong is not None
        )

    def _is_refuted(self, model: Model, failed: Case) -> bool:
        """Whether a model for a fault on special values would have failed on ordinary ones."""
        if model.everywhere:
            return any(self._contradictions(model, failed))
        witness = self._passed.get(settings_of(failed))
        if model.partial or witness is None or failed.is_plain or failed.check in _MEMORY_CHECKS:
            return False
        case, expected = witness
        prediction = predict(model, case.call, expected.arrays)
        return prediction is not None and bool(prediction.missed(expected.arrays).any())

    def _contradictions(self, model: Model, failed: Case) -> Iterator[bool]:
        """For each case that was kept, whether the model misses an output that was right."""
        nowhere: Mask = np.zeros((), bool)
        seen = [(case, outputs, nowhere) for case, outputs in self._right_outputs.values()]
        for faults in self._groups.values():
            seen += [(f.case, f.outputs, f.wrong) for f in faults[:2] if f.wrong is not None]
        for case, outputs, wrong in seen:
            is_alike = not model.is_fitted or settings_of(case) == settings_of(failed)
            if outputs and is_alike and case.call.signature == failed.call.signature:
                prediction = predict(model, case.call, outputs)
                yield prediction is not None and bool((prediction.missed(outputs) & ~wrong).any())


def settings_of(case: Case) -> str:
    """Everything about a call but its data."""
    return repr((case.call.options, case.call.signature and case.call.signature.absent))


def _smallest(faults: list[Fault]) -> Fault:
    return min(faults, key=lambda each: each.case.size)

"""What an implementation is held to, and the fault in a case where it falls short.

The standard is the reference, eased by waivers and conventions.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from lanewise.formats import format_of
from lanewise.peers.base import Array, Call
from lanewise.testing.definition.cases import Audience, Case, Convention, Definition, Model
from lanewise.testing.definition.expected import (
    Expected,
    Index,
    Mask,
    Outputs,
    Refusal,
    bytes_of,
    is_float,
    parts,
    show,
    steps_apart,
    widen,
)
from lanewise.testing.definition.models import FLUSHES, models_of, predict
from lanewise.testing.definition.values import flushed
from lanewise.testing.running.trial import Observation

POINTS = ("nan", "signed-zero", "subnormals", "out-of-range", "overflow", "invalid", "strides")
POINTS_OF_CHECKS = {
    "nan": ("nan", "out-of-range"),
    "subnormals": ("subnormals",),
    "range": ("overflow", "out-of-range"),
    "infinity": ("overflow", "out-of-range"),
}
"""The waivers that let a kernel decline the values of a check."""
WAIVERS = (*POINTS, "sizes", "ulp=N", "rates-above=R")
_WITH_NUMBER = re.compile(r"ulps?=\d{1,18}|rates-above=[1-9][\d]*(\.\d*)?(e\+?\d{1,2})?")


def parse_waivers(texts: Iterable[str]) -> tuple[str, ...]:
    points = [re.sub(r"[_ ]", "-", p.strip().lower()) for text in texts for p in text.split(",")]
    for point in points:
        if point not in (*POINTS, "sizes") and not _WITH_NUMBER.fullmatch(point):
            raise ValueError(f"cannot waive {point!r}; choose from {', '.join(WAIVERS)}")
    return tuple(dict.fromkeys(points))


def highest_rate(waived: Iterable[str]) -> float:
    limits = (point.partition("=")[2] for point in waived if point.startswith("rates-above"))
    return min(map(float, limits), default=np.inf)


@dataclass(frozen=True)
class Difference:
    """Elements that miss the expected answer and are not waived."""

    where: Mask
    convention: str | None = None
    """The library's own conventions that account for all of them."""


@dataclass(frozen=True)
class Standard:
    definition: Definition
    audience: Audience
    waived: tuple[str, ...] = ()
    like: str | None = None
    """The library whose conventions it must follow."""
    peer: str | None = None
    """The library that it is, whose own conventions are noted and not held against it."""

    @property
    def models(self) -> list[Model]:
        return models_of(self.definition, self.audience)

    def expect(self, case: Case) -> Expected:
        """Raises `ValueError` for a case that `--fix`, or shrinking, has made meaningless."""
        try:
            expected = self.definition.expect(case.call, self.audience)
        except ValueError as error:
            if case.check != "invalid":
                raise
            return Refusal((), str(error))
        for convention in self._conventions(self.like, case.call):
            if not _is_open(convention):
                model = self._model(convention.trait)
                expected = predict(model, case.call, expected.arrays) or expected
        return expected

    def skips(self, case: Case) -> bool:
        if case.check == "strides":
            return "strides" in self.waived
        return case.check == "invalid" and any(
            point == "invalid" or np.any(self.definition.exempt(point, case.call))
            for point in self.waived
        )

    def compare(self, call: Call, expected: Expected, actual: Outputs) -> Difference | None:
        missed = expected.missed(actual)
        open_points = [c.trait for c in self._conventions(self.like, call) if _is_open(c)]
        for point in (*self.waived, *open_points):
            if missed.any():
                missed = missed & ~self._excused(point, call, expected, actual)
        if not missed.any():
            return None
        unexplained, explanations = missed, []
        for convention in self._conventions(self.peer, call):
            excused = unexplained & self._excused(convention.trait, call, expected, actual)
            if excused.any():
                unexplained = unexplained & ~excused
                explanations.append(convention.description)
        if unexplained.any():
            return Difference(np.asarray(unexplained))
        return Difference(np.asarray(missed), explanations[0])

    def passes_blanks(self, call: Call, expected: Expected) -> bool:
        """Whether a result of nothing but zeros, or of NaN, would pass for one that is neither."""
        first = expected.arrays[0]
        if not np.any(np.isfinite(widen(first)) & (first != 0)):
            return False
        fillers = (0, np.nan) if is_float(first) else (0,)
        blanks = ((np.full_like(first, filler), *expected.arrays[1:]) for filler in fillers)
        return any(self.compare(call, expected, blank) is None for blank in blanks)

    def _excused(self, trait: str, call: Call, expected: Expected, actual: Outputs) -> Mask:
        if (by_family := self.definition.excused(trait, expected, actual)) is not None:
            return by_family
        want, got = expected.arrays[0], actual[0]
        excused = np.zeros(got.shape, bool) | self.definition.exempt(trait, call)
        pairs = list(zip(parts(want), parts(got), strict=True))
        if trait == "nan":
            excused |= np.any([np.isnan(widen(part)) for part in parts(want)], axis=0)
        elif trait == "signed-zero":
            is_zero = np.any([widen(part) == 0 for part in parts(want)], axis=0)
            excused |= is_zero & (want == got) & (format_of(got.dtype).part.kind == "float")
        elif trait == "subnormals":
            are_tiny = (want != 0) & (flushed(want) == 0) & (flushed(got) == 0)
            excused |= self._follows(FLUSHES, call, actual) | are_tiny
        elif trait.startswith("ulp"):
            limit = np.uint64(trait.partition("=")[2])
            near = np.all([steps_apart(*pair) <= limit for pair in pairs], axis=0)
            excused |= near & ~Expected((got, *expected.arrays[1:])).missed(actual)
        elif trait not in WAIVERS and "=" not in trait:
            excused |= self._follows(trait, call, actual)
        return np.asarray(excused)

    def _follows(self, name: str, call: Call, actual: Outputs) -> Mask:
        prediction = predict(self._model(name), call, actual)
        return np.zeros((), bool) if prediction is None else ~prediction.missed(actual)

    def _conventions(self, library: str | None, call: Call) -> Iterator[Convention]:
        for convention in self.definition.conventions:
            if library in convention.libraries and convention.applies(call):
                yield convention

    def _model(self, name: str) -> Model:
        return next(model for model in self.models if model.name == name)


def _is_open(convention: Convention) -> bool:
    return convention.is_optional or convention.trait in POINTS


# From what was seen in one case to what went wrong in it


@dataclass(frozen=True)
class Fault:
    case: Case
    kind: str
    message: str
    convention: str | None = None
    position: Index | None = None
    expected: str | None = None
    actual: str | None = None
    outputs: Outputs = ()
    """Kept where a model might reproduce them."""
    wrong: Mask | None = None


def array_names(standard: Standard, case: Case) -> tuple[str, ...]:
    return (*standard.definition.argument_names(case.call), *standard.definition.results)


def find_fault(
    standard: Standard, case: Case, expected: Expected, runs: list[Observation]
) -> Fault | None:
    for run in [each for first in runs for each in (first, *first.repeats)]:
        if fault := _misconduct(standard, case, expected, run):
            return fault
        if isinstance(expected, Refusal):
            continue
        if not expected.fits(run.outputs):
            return _misshapen(standard, case, expected, run.outputs)
        if run is not runs[0] and bytes_of(run.outputs) == bytes_of(runs[0].outputs):
            continue
        if (difference := standard.compare(case.call, expected, run.outputs)) is None:
            continue
        wrong = difference.where
        position = tuple(map(int, np.unravel_index(np.argmax(wrong), wrong.shape)))
        count = f"{np.count_nonzero(wrong):,} of {wrong.size:,}"
        kind, message = "value", expected.summary(wrong)
        if run.placement.reused:
            kind, message = "stale", f"{count} outputs are wrong for new data at an old address"
        elif run.is_repeat:
            kind = "state"
            message = f"{count} outputs are wrong when the same call is made again and again"
        elif not difference.convention and all(
            _is_poison(each, case, expected, wrong) for each in runs
        ):
            kind, message = "unwritten", f"{count} outputs were never written"
        want, got = expected.contrast(run.outputs, position)
        outputs = run.outputs if kind in ("value", "unwritten") else ()
        return Fault(
            case, kind, message, difference.convention, position, want, got, outputs, wrong
        )
    return None


def reproduces(model: Model, standard: Standard, fault: Fault) -> bool:
    """Whether a kernel with the model's mistake would have given these outputs."""
    call, outputs = fault.case.call, fault.outputs
    prediction = predict(model, call, outputs) if outputs and fault.kind != "unwritten" else None
    if prediction is None:
        return False
    if fault.wrong is not None and (prediction.missed(outputs) & fault.wrong).any():
        return False
    if model.partial:
        return fault.wrong is not None
    rest = standard.compare(call, prediction, outputs)
    return rest is None or rest.convention is not None


def waiver_for(standard: Standard, fault: Fault) -> str | None:
    """The point that would excuse the fault."""
    if standard.audience.origin == "own" or standard.peer:
        return None
    if fault.case.check == "invalid":
        return "invalid"
    if fault.kind == "declined":
        return next(iter(POINTS_OF_CHECKS.get(fault.case.check, ())), None)
    if "strides" in fault.case.may_decline:
        return "strides"
    expected = standard.expect(fault.case)
    for point in POINTS if fault.kind == "value" else ():
        lenient = replace(standard, waived=(*standard.waived, point))
        if lenient.compare(fault.case.call, expected, fault.outputs) is None:
            return point
    return None


def _misconduct(
    standard: Standard, case: Case, expected: Expected, run: Observation
) -> Fault | None:
    names = array_names(standard, case)
    for number, offset in run.strays.items():
        message = f"wrote outside {names[number]}, {offset} bytes from its first element"
        return Fault(case, "stray write", message)
    for number in run.changed:
        return Fault(case, "changed input", f"changed its input {names[number]}")
    if run.misreturned:
        return Fault(case, "type", run.misreturned)
    if not isinstance(expected, Refusal):
        return None if run.raised is None else Fault(case, "exception", f"raised {run.raised}")
    if run.raised is None and not _is_marked(expected, run.outputs):
        at = 0 if expected.may_mark is None else int(np.argmax(expected.may_mark))
        first = [show(each.reshape(-1)[at, ...]) for each in run.outputs if each.size > at]
        got = " and ".join(first) or "an empty result"
        message = f"accepted an invalid call: {expected.rule}"
        return Fault(case, "accepted", message, expected="an error", actual=got)
    if standard.audience.origin == "own" and not str(run.raised).startswith("ValueError"):
        return Fault(case, "exception", f"raised {run.raised}, not a ValueError")
    return None


def _is_marked(refusal: Refusal, outputs: Outputs) -> bool:
    if refusal.may_mark is None or [array.shape for array in outputs] != [refusal.may_mark.shape]:
        return False
    marks = widen(outputs[0])[refusal.may_mark]
    return bool(np.all(np.isnan(marks) | (marks == -1)))


def _misshapen(standard: Standard, case: Case, expected: Expected, outputs: Outputs) -> Fault:
    def described(arrays: Outputs) -> str:
        return (
            " and ".join(f"{array.dtype} of shape {array.shape}" for array in arrays) or "nothing"
        )

    shapes_agree = [array.shape for array in outputs] == [array.shape for array in expected.arrays]
    kind = "type" if shapes_agree else "shape"
    want, got = described(expected.arrays), described(outputs)
    message = f"the result has the wrong {kind}"
    could_fix_type = "dtype" in standard.definition.options and "dtype" not in case.call.options
    if kind == "type" and could_fix_type:
        message += f"; if that is built in, --fix dtype={outputs[0].dtype}"
    return Fault(case, kind, message, expected=want, actual=got, outputs=outputs)


def _is_poison(run: Observation, case: Case, expected: Expected, wrong: Mask) -> bool:
    def holds_poison(array: Array) -> bool:
        suspect = array[wrong] if array.shape == wrong.shape else array
        return set(suspect.tobytes()) == {run.placement.output_poison(case)}

    return expected.fits(run.outputs) and any(map(holds_poison, run.outputs))

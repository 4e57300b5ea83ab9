"""From what was seen in one case to what went wrong in it."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from lanewise.peers.base import Array
from lanewise.testing.definition.cases import Case, Model
from lanewise.testing.definition.expected import (
    Expected,
    Index,
    Mask,
    Outputs,
    Refusal,
    bytes_of,
    show,
    widen,
)
from lanewise.testing.definition.models import predict
from lanewise.testing.judging.standard import POINTS, POINTS_OF_CHECKS, Standard
from lanewise.testing.running.trial import Observation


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
    standard: Standard, case: Case, expected: Expected, runs: list[Observation], peer: str | None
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
        if (difference := standard.compare(case.call, expected, run.outputs, peer)) is None:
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


def reproduces(model: Model, standard: Standard, fault: Fault, peer: str | None) -> bool:
    """Whether a kernel with the model's mistake would have given these outputs."""
    call, outputs = fault.case.call, fault.outputs
    prediction = predict(model, call, outputs) if outputs and fault.kind != "unwritten" else None
    if prediction is None:
        return False
    if fault.wrong is not None and (prediction.missed(outputs) & fault.wrong).any():
        return False
    if model.partial:
        return fault.wrong is not None
    rest = standard.compare(call, prediction, outputs, peer)
    return rest is None or rest.convention is not None


def waiver_for(standard: Standard, fault: Fault) -> str | None:
    """The point that would excuse the fault."""
    if standard.audience.origin == "own":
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
        if lenient.compare(fault.case.call, expected, fault.outputs, None) is None:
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

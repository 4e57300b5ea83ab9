"""The cause of wrong values that no model of a known mistake gives, for any operator.

A cause is a guess until it is tested. So each one here is either a pattern that every failure
shows, or the outcome of an experiment: the kernel is run again, with one thing changed.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import numpy as np

from lanewise.formats import format_of
from lanewise.peers.base import Array
from lanewise.testing.definition import values
from lanewise.testing.definition.cases import DENSE, Case
from lanewise.testing.definition.expected import (
    Expected,
    Mask,
    Outputs,
    bytes_of,
    is_float,
    unequal,
    widen,
)
from lanewise.testing.judging import patterns
from lanewise.testing.judging.evidence import Diagnosis, Lengths
from lanewise.testing.judging.faults import Fault, Standard
from lanewise.testing.judging.patterns import Failure, rms
from lanewise.testing.running.memory import Edge

_SECONDS = 6.0
_MOST_WITNESSES = 4
_MOST_ELEMENTS = 1 << 18
_FEW_OUTPUTS = 8
_MOST_OUTPUTS = 1 << 23
# Ordinary values lie between these magnitudes.
_SMALL, _LARGE = 0.25, 8.0
# An error above this share of the outputs is more than a loss of precision.
_MOST_ROUNDING = 0.1

_OF_KINDS = {
    "stale": "remembers an earlier call, so new data at an old address gets a stale result",
    "state": "keeps state between calls",
}


class Laboratory(Protocol):
    standard: Standard

    def outputs(self, case: Case, expected: Expected, edge: Edge) -> Outputs | None:
        """Those of one call. None if it gave none of the right shapes."""

    def restart(self) -> None:
        """The next call is the first of a new process."""


class _Inconclusive(Exception):
    """An experiment could not be run."""


def cause_of(diagnosis: Diagnosis, laboratory: Laboratory, lengths: Lengths) -> str | None:
    if diagnosis.fault.kind in _OF_KINDS:
        return _OF_KINDS[diagnosis.fault.kind]
    faults = [each for each in diagnosis.witnesses if each.wrong is not None and each.outputs]
    if not faults or laboratory.standard.definition.is_random:
        return None
    return _Inquiry(faults, laboratory, lengths).cause()


class _Inquiry:
    def __init__(self, faults: Sequence[Fault], laboratory: Laboratory, lengths: Lengths) -> None:
        self._laboratory, self._standard, self._lengths = laboratory, laboratory.standard, lengths
        self._random = np.random.default_rng(0)
        self._is_unwritten = faults[0].kind == "unwritten"
        self._is_plain = faults[0].case.is_plain
        by_size = sorted(faults, key=lambda each: each.case.size)
        usable = [each for each in by_size if each.case.size <= _MOST_ELEMENTS] or by_size[:1]
        # Large cases show a pattern best, and each check may show another side of the fault.
        largest = {id(each) for each in {each.case.check: each for each in usable}.values()}
        others = [each for each in usable if id(each) not in largest]
        chosen = others[len(others) // 2 :][:1] + others[1:][-1:]
        chosen += [each for each in usable if id(each) in largest][-_MOST_WITNESSES:]
        self._failures = [
            _failure(each.case, self._standard.expect(each.case), each.outputs, each.wrong)
            for each in sorted(chosen, key=lambda each: each.case.size)
        ]
        self._main = self._failures[-1]
        self._masks = [np.asarray(each.wrong) for each in usable]
        # A definition admits no changed copy of a case that is too costly to run again.
        is_cheap = self._standard.definition.admits(self._main.case.call)
        self._deadline = time.monotonic() + _SECONDS if is_cheap else -np.inf
        self._names = self._standard.definition.argument_names(self._main.case.call)

    def cause(self) -> str | None:
        # A kernel whose outputs vary by themselves would mislead the later experiments.
        steps: Sequence[Callable[[], str | None]] = (
            self._not_repeatable,
            self._strides,
            self._value,
            self._ignored_argument,
            self._place,
            self._ignored_end,
            self._narrow_storage,
            self._far_from_zero,
            self._rounding_noise,
            self._length,
            self._kind_of_value,
            lambda: patterns.by_row(self._failures),
        )
        if self._is_unwritten:
            steps = (self._place,)
        elif not all(np.any(unequal(x.want, x.got) & x.wrong) for x in self._failures):
            steps = (self._not_repeatable, self._length)  # The fault is in a later output.
        elif self._main.want.size > _MOST_OUTPUTS:
            return None
        for step in steps:
            with suppress(_Inconclusive):
                if words := step():
                    return words
        return None

    def _run(self, case: Case, edge: Edge = "end") -> Failure:
        """The outcome of one call, which may have no wrong output."""
        if time.monotonic() > self._deadline:
            raise _Inconclusive
        try:
            expected = self._standard.expect(case)
        except ValueError:
            raise _Inconclusive from None
        if (outputs := self._laboratory.outputs(case, expected, edge)) is None:
            raise _Inconclusive
        difference = self._standard.compare(case.call, expected, outputs)
        return _failure(case, expected, outputs, difference.where if difference else None)

    def _changed(self, failure: Failure, number: int, array: Array) -> Failure:
        dtype = failure.case.call.arrays[number].dtype
        return self._run(failure.case.with_array(number, np.asarray(array).astype(dtype)))

    def _is_cured_by(self, change: Callable[[Array], Array]) -> bool:
        """Whether every failing case passes once its float arrays are changed so."""
        for failure in self._failures:
            before = failure.case.call.arrays
            after = [change(widen(x)).astype(x.dtype) if is_float(x) else x for x in before]
            is_same = bytes_of(before) == bytes_of(after)
            if is_same or self._run(failure.case.with_arrays(*after)).wrong.any():
                return False
        return True

    def _not_repeatable(self) -> str | None:
        def afresh(edge: Edge) -> Failure:
            started = time.monotonic()
            self._laboratory.restart()
            outcome = self._run(self._main.case, edge)
            self._deadline += time.monotonic() - started  # Loading a kernel may take long.
            return outcome

        first = afresh("end")
        if not first.wrong.any() and not afresh("start").wrong.any():
            return "keeps state between calls: the same call is right in a new process"
        first, again = (self._run(self._main.case) for _ in range(2))
        if _vary(first, again):
            return "gives other results each time, as with a race or state between calls"
        # The two placements differ in the poison around the inputs and in the output.
        if _vary(first, self._run(self._main.case, "start")):
            return "reads memory that it has not written, such as its output's old contents"
        return None

    def _strides(self) -> str | None:
        cases = [each.case for each in self._failures]
        if any(case.layout == DENSE for case in cases):
            return None
        if any(self._run(replace(case, layout=DENSE)).wrong.any() for case in cases):
            return None
        if all(case.layout.out == "in place" for case in cases):
            return "overwrites its input before it has read it"
        return "ignores or misreads the strides: the same values are right in a dense array"

    def _value(self) -> str | None:
        if self._main.want.size >= _FEW_OUTPUTS or not self._is_plain:
            return patterns.by_value(self._failures)
        # A sum that leaves out a part is off by a factor too, which would say less.
        ends = [*self._failures[:-1][:1], self._main]
        return self._ignored_end() or patterns.by_value(list(map(self._at_many_scales, ends)))

    def _at_many_scales(self, failure: Failure) -> Failure:
        """The outputs of several calls as one, since a few outputs can show no pattern."""
        runs = [self._changed(failure, 0, failure.x * 1.3**power) for power in range(_FEW_OUTPUTS)]
        want, got, wrong = (
            np.stack([getattr(each, part) for each in runs]) for part in ("want", "got", "wrong")
        )
        return Failure(failure.case, want, got, wrong)

    def _share_ignored(self, main: Failure, number: int, part: Any) -> float:
        """Of the outputs that depend on a part of an argument, the share that stays as it is."""
        before = main.case.call.arrays[number]
        should, did_not = 0, 0
        for extreme in (np.max, np.min):
            after = before.copy()
            if is_float(before):
                peak = extreme(np.nan_to_num(widen(before), posinf=0, neginf=0))
                after[part] = peak + extreme([-1, 1]) * self._random.uniform(
                    1, 2, after[part].shape
                )
            else:
                after[part] = extreme(before)
            other = self._changed(main, number, after)
            moved = np.abs(other.want - main.want) > 1e-4 * np.abs(main.want)
            should += int(moved.sum())
            did_not += int((moved & ~unequal(other.got, main.got)).sum())
            if moved.any() and did_not < should / 2:
                break
        if not should:
            raise _Inconclusive
        return did_not / should

    def _ignored_argument(self) -> str | None:
        if (
            not np.isfinite(self._main.got).all()
            or np.unique(self._main.got).size == 1 < self._main.got.size
        ):
            return None
        ignored = []
        for number, name in enumerate(self._names):
            with suppress(_Inconclusive):
                ignored += [f"`{name}`"] * (self._share_ignored(self._main, number, ...) == 1)
        return f"ignores {' and '.join(ignored)}" if 0 < len(ignored) < len(self._names) else None

    def _ignored_end(self) -> str | None:
        """A loop that stops early, or starts late, along an axis that is summed or searched."""
        arrays = self._main.case.call.arrays if self._is_plain else ()
        for number, array in enumerate(arrays):
            for axis in (axis for axis in range(-1, -array.ndim - 1, -1) if array.shape[axis] > 1):
                where = f"along axis {axis} of `{self._names[number]}`"
                with suppress(_Inconclusive):
                    if self._ignores_only(number, axis, -1, other=0):
                        return f"skips the tail: the last places {where} are left out"
                    if self._ignores_only(number, axis, 0, other=-1):
                        return f"leaves out the first place {where}"
        return None

    def _ignores_only(self, number: int, axis: int, place: int, other: int) -> bool:
        def holds(failure: Failure) -> bool:
            def share(index: int) -> float:
                return self._share_ignored(failure, number, (..., index, *[slice(None)] * ~axis))

            return share(place) >= 0.5 and share(other) < 0.1

        return holds(self._main) and holds(self._shuffled(self._main))

    def _place(self) -> str | None:
        # With its values shuffled, a fault that follows the values moves, and one of place stays.
        shuffled = []
        with suppress(_Inconclusive):
            shuffled = [self._shuffled(self._main) for _ in range(3)]
        failing = [each for each in shuffled if each.wrong.any()]
        if not (failing or self._is_plain):
            return None
        failures = [*self._failures, *failing]
        if (where := patterns.by_place([*self._masks, *(each.wrong for each in failing)])) is None:
            return None
        if self._is_unwritten:
            return f"outputs are never written {where}"
        is_zero = not any(each.got[each.wrong].any() for each in failures)
        return f"leaves zeros {where}" if is_zero else f"is wrong only {where}"

    def _shuffled(self, failure: Failure) -> Failure:
        arrays = [
            self._random.permutation(x.ravel()).reshape(x.shape) for x in failure.case.call.arrays
        ]
        return self._run(failure.case.with_arrays(*arrays))

    def _relative_error(self, failure: Failure) -> float:
        want, got = failure.finite()
        return rms(got - want) / rms(want) if rms(want) else np.inf

    def _narrow_storage(self) -> str | None:
        main = self._main
        if not self._relative_error(main) < _MOST_ROUNDING:
            return None
        for type_name, narrow in _NARROWINGS.items():
            is_telling = np.count_nonzero(unequal(narrow(main.want), main.want)) >= 8
            if is_telling and not any(unequal(narrow(x.got), x.got).any() for x in self._failures):
                return f"rounds its result to a narrower type, {type_name}"
        for type_name, narrow in _NARROWINGS.items():
            for number, array in enumerate(main.case.call.arrays):
                if is_float(array) and unequal(narrow(widen(array)), widen(array)).any():
                    other = self._changed(main, number, narrow(widen(array)))
                    moved = unequal(other.want, main.want)
                    if (
                        moved.sum() >= max(4, moved.size / 4)
                        and not unequal(other.got, main.got).any()
                    ):
                        return f"rounds `{self._names[number]}` to a narrower type, {type_name}"
        return None

    def _far_from_zero(self) -> str | None:
        """Only for an operator, such as a variance, whose answer a shift leaves as it is."""

        def is_cured(failure: Failure, axis: int | None) -> bool:
            centred = self._changed(
                failure, 0, failure.x - np.median(failure.x, axis, keepdims=True)
            )
            is_same = rms(centred.want - failure.want) <= 1e-3 * rms(failure.want)
            return is_same and not centred.wrong.any()

        for failure in self._failures:
            x = failure.x
            if not (x.ndim and is_float(failure.case.call.arrays[0]) and np.isfinite(x).all()):
                return None
            is_far = np.any(np.abs(x.mean(-1)) > 4 * x.std(-1))
            if not (is_far and (is_cured(failure, None) or is_cured(failure, -1))):
                return None
        return (
            "loses values that lie far from zero to cancellation or overflow, as E[x²] − E[x]² "
            "does: moved to zero, they are right"
        )

    def _rounding_noise(self) -> str | None:
        """A slight change of the inputs redraws rounding errors, but not a wrong formula's."""
        # Hard values may leave only a few outputs that count.
        main = max(self._failures, key=lambda x: np.sum(np.abs(x.want) > 0.1 * rms(x.finite()[0])))
        error = self._relative_error(main)
        first = main.case.call.arrays[0]
        if not is_float(first) or main.want.size < 16:
            return None
        roundoff = 2.0 ** -format_of(first.dtype).fraction_bits
        if not (roundoff if first.itemsize < 4 else roundoff ** (2 / 3)) < error < _MOST_ROUNDING:
            return None
        step = min(8 * error, 2**-5)
        other = self._changed(
            main, 0, main.x * self._random.uniform(1 - step, 1 + step, first.shape)
        )
        before, after = (np.nan_to_num(each.got - each.want) for each in (main, other))
        is_spread = np.count_nonzero(np.abs(before) > 0.01 * rms(before)) > before.size / 4
        if is_spread and rms(before) / 2 < rms(after - before) < 4 * rms(before):
            bits = round(-np.log2(error))
            return f"loses precision inside, as a narrower type does: about {bits} bits are right"
        return None

    def _length(self) -> str | None:
        for (name, axis), (passed, failed) in self._lengths.items() if self._is_plain else ():
            if words := patterns.by_length(passed, failed):
                return f"is wrong only when the length of axis {axis} of `{name}` {words}"
        return None

    def _is_elementwise(self) -> bool:
        main = self._main
        if main.x.shape != main.want.shape:
            return False
        is_kept = self._random.random(main.x.shape) < 0.5
        other = self._changed(main, 0, np.where(is_kept, main.case.call.arrays[0], 1))
        return not unequal(other.want, main.want)[is_kept].any()

    def _kind_of_value(self) -> str | None:
        def without(is_suspect: Callable[[Array], Mask], x: Array) -> Array:
            magnitudes = self._random.uniform(_SMALL, 1, x.shape)
            return np.where(is_suspect(x), np.copysign(magnitudes, x), x)

        def is_due_to(is_suspect: Callable[[Array], Mask]) -> bool:
            return not self._is_plain and self._is_cured_by(partial(without, is_suspect))

        failures = self._failures
        where = patterns.by_input(failures, self._names[0]) if self._is_elementwise() else None
        if is_due_to(np.isinf):
            return "mishandles infinite inputs"
        if is_due_to(lambda x: np.isfinite(x) & (np.abs(x) > _LARGE)):
            if any((np.isfinite(each.want) & ~np.isfinite(each.got)).any() for each in failures):
                return f"overflows or underflows at large values{f', {where}' if where else ''}"
            return f"is wrong only {where or 'at large values'}"
        if where:
            return f"is wrong only {where}"
        if is_due_to(lambda x: x == 0):
            return "mishandles inputs that are zero"
        if is_due_to(lambda x: np.abs(x) < _SMALL):
            return "is wrong only at small values, as with an underflow or a wrong epsilon"
        if self._main.case.size >= 16 and self._is_cured_by(np.abs):
            return "is wrong only when some input is negative"
        return None


def _failure(case: Case, expected: Expected, outputs: Outputs, wrong: Mask | None) -> Failure:
    # The first output's rounding errors say nothing of a fault in a later one.
    is_later = wrong is not None and expected.excuses_first(outputs)
    got = (expected.arrays if is_later else outputs)[0]
    wrong = np.zeros(outputs[0].shape, bool) if wrong is None else wrong
    return Failure(case, widen(expected.arrays[0]), widen(got), np.asarray(wrong))


def _vary(one: Failure, other: Failure) -> bool:
    """Whether two runs differ by as much as they are wrong. A sum's order may vary harmlessly."""
    error = np.maximum(np.abs(one.got - one.want), np.abs(other.got - other.want))
    is_near = np.abs(one.got - other.got) < error / 4
    return bool(np.any((one.wrong | other.wrong) & unequal(one.got, other.got) & ~is_near))


def _through(name: str, x: Array) -> Array:
    if name == "TF32":
        bits = x.astype(np.float32).view(np.uint32) & np.uint32(0xFFFF_E000)
        return widen(bits.view(np.float32))
    return widen(values.make(x, format_of(name)))


# The narrowest comes first, since its values are also values of the wider ones.
_NARROWINGS = {name: partial(_through, name) for name in ("bfloat16", "float16", "TF32", "float32")}

"""The search for a smaller, plainer case that still shows a fault."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import replace

import numpy as np

from lanewise.peers.base import Array, Call
from lanewise.testing.definition.cases import DENSE, Case, Definition
from lanewise.testing.definition.expected import is_float, widen
from lanewise.testing.judging.faults import Fault

_PLAINER_VALUE_ATTEMPTS = 48
# This many halvings of the range of exponents leave four significant digits.
_HALVINGS = 24


class Shrinker:
    """`recurs` runs a case, and gives its fault if that is the same one."""

    def __init__(
        self,
        fault: Fault,
        recurs: Callable[[Case], Fault | None],
        definition: Definition,
        deadline: float,
    ) -> None:
        self._fault = fault
        self._recurs = recurs
        self._definition = definition
        self._deadline = deadline

    def smallest(self, kept_options: Collection[str]) -> Fault:
        if self._fault.case.layout != DENSE:
            self._accepts(replace(self._fault.case, layout=DENSE))
        for name in [name for name in self._call.options if name not in kept_options]:
            others = {key: value for key, value in self._call.options.items() if key != name}
            self._accepts_call(replace(self._call, options=others))
        size = None
        while size != (size := self._fault.case.size):
            for axis in range(len(self._definition.extents(self._call))):
                self._trim(axis)
        for number in range(len(self._call.arrays)):
            self._fill_with_ones(number)
        return self._fault

    def mildest(self) -> Fault:
        """Moves the largest and the smallest magnitudes as near to 1 as the fault allows."""
        for number, array in enumerate(self._call.arrays):
            sizes = np.abs(widen(array))
            sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
            if is_float(array) and sizes.size:
                for extreme in sizes.max(initial=1), sizes.min(initial=1):
                    if abs(np.log2(extreme)) > 3:
                        self._soften(number, float(np.log2(extreme)))
        return self._fault

    def _soften(self, number: int, failing: float) -> None:
        """Bisects between an exponent at which it fails and 0."""
        original, passing = self._call.arrays[number], 0.0
        x, limit = widen(original), np.minimum if failing > 0 else np.maximum
        for _ in range(_HALVINGS):
            middle = (failing + passing) / 2
            limited = np.copysign(limit(np.abs(x), 2**middle), x).astype(original.dtype)
            if self._accepts_array(number, np.where(np.isfinite(x) & (x != 0), limited, original)):
                failing = middle
            else:
                passing = middle

    @property
    def _call(self) -> Call:
        return self._fault.case.call

    def _trim(self, axis: int) -> None:
        def keeps(start: int, stop: int) -> bool:
            cropped = self._definition.crop(self._call, axis, slice(start, stop))
            return cropped is not self._call and self._accepts_call(cropped)

        def extent() -> int:
            return self._definition.extents(self._call)[axis]

        # Most faults need only the element that was wrong.
        position, wrong = self._fault.position, self._fault.wrong
        is_elementwise = wrong is not None and wrong.shape == self._call.arrays[0].shape
        if is_elementwise and position and axis < len(position) and extent() > 1:
            keeps(position[axis], position[axis] + 1)
        for from_end in (True, False):
            step = 1 << extent().bit_length()
            while step:
                start, stop = (0, extent() - step) if from_end else (step, extent())
                if step >= extent() or not keeps(start, stop):
                    step //= 2

    def _fill_with_ones(self, number: int) -> None:
        spans = deque([(0, self._call.arrays[number].size)])
        for _ in range(_PLAINER_VALUE_ATTEMPTS):
            if not spans:
                return
            start, stop = spans.popleft()
            array = self._call.arrays[number].copy()
            array.reshape(-1)[start:stop] = 1
            if array.tobytes() == self._call.arrays[number].tobytes():
                continue
            if not self._accepts_array(number, array):
                middle = (start + stop) // 2
                spans.extend([(start, middle), (middle, stop)] if middle > start else [])

    def _accepts_array(self, number: int, array: Array) -> bool:
        return self._accepts(self._fault.case.with_array(number, array))

    def _accepts_call(self, call: Call) -> bool:
        return self._accepts(replace(self._fault.case, call=call))

    def _accepts(self, case: Case) -> bool:
        fault = self._recurs(case) if time.monotonic() < self._deadline else None
        self._fault = fault or self._fault
        return fault is not None

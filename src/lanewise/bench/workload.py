"""A row's input, and the test that an implementation's output for it must pass."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.random import Generator

from lanewise.peers.base import Array, Call, Result, as_tuple
from lanewise.testing.definition.benchmark import Answer, Benchmark, Row, Shape
from lanewise.testing.definition.cases import with_first
from lanewise.testing.definition.expected import Outputs, bytes_of

# The periods are prime, so that no tile, thread or stride of a kernel lines up with them.
_PERIODS = (3, 61, 1021, 65521)
# The unused elements after each row of a strided array.
_ROW_GAP = 16


class Workload:
    def __init__(self, benchmark: Benchmark, row: Row) -> None:
        """Raises `ValueError` or `TypeError` for a call that is not valid."""
        self.benchmark, self.row = benchmark, row
        self._shape = shape = benchmark.input_shape(row)
        self._period = _period(shape) if benchmark.is_periodic(row) else None
        self._call = self.drawn(np.random.default_rng(0))
        self._answer = self._answer_to(self._call)
        self._results = [(array.shape, array.dtype) for array in self._answer.own.arrays]
        if self._answer.repeats:
            self._results = [((shape[0], *size[1:]), dtype) for size, dtype in self._results]
        self.items = max(math.prod(shape), *(math.prod(size) for size, _ in self._results))
        self.bytes_read, self.bytes_written = benchmark.traffic(self._call, self._results)

    def period(self, random: Generator) -> Call:
        """A call on new data. If its first argument repeats, that is only one period of it."""
        shape = self._shape if self._period is None else (self._period, *self._shape[1:])
        return self.benchmark.call(self.row, shape, random)

    def drawn(self, random: Generator) -> Call:
        """The whole call, on new data."""
        call = self.period(random)
        return with_first(call, np.resize(call.arrays[0], self._shape)) if self._period else call

    def _answer_to(self, call: Call) -> Answer:
        if self._period is None:
            return self.benchmark.answer(call)
        period = with_first(call, call.arrays[0][: self._period])
        return replace(self.benchmark.answer(period), repeats=True)

    def blank(self) -> Result:
        """Outputs whose bytes are poison."""
        outs = tuple(
            np.full(math.prod(shape) * dtype.itemsize, 0x7A, np.uint8).view(dtype).reshape(shape)
            for shape, dtype in self._results
        )
        return outs if len(outs) > 1 else outs[0]

    def call(self, with_out: bool) -> Call:
        """The row's call, on arrays of its own."""
        x, *others = (array.copy() for array in self._call.arrays)
        out: Result | None = x if self.row.memory == "in_place" else None
        if self.row.memory == "strided":
            wide = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, _ROW_GAP)])
            x, out = wide[..., :-_ROW_GAP], np.empty_like(wide)[..., :-_ROW_GAP]
        if self._call.signature is not None and with_out:
            out = self.blank()  # Only the reference knows the result of a described operator.
        return replace(self._call, arrays=(x, *others), out=out if with_out else None)

    def views_to_copy(self, order: tuple[int, ...] | None) -> list[Array]:
        """What a peer that works with its axes in `order` must copy, on the way in and out."""
        if order is None:
            return []
        views = [self.call(with_out=False).arrays[0].transpose(order)]
        for shape, dtype in self._results:
            if len(shape) == len(order):
                theirs = np.ones([shape[axis] for axis in order], dtype)
                views.append(theirs.transpose(np.argsort(order)))
        return [view for view in views if not view.flags.c_contiguous]

    def restore(self, call: Call) -> None:
        """Undoes the runs of a call that works in place."""
        if call.out is call.arrays[0]:
            call.arrays[0][...] = self._call.arrays[0]

    def fault(self, result: Result, is_lanewise: bool, call: Call | None = None) -> str | None:
        """What is wrong with the result of the row's call, or of another `call` like it.

        Lanewise is held to its own tighter bound.
        """
        outputs = as_tuple(result)
        answer = self._answer if call is None else self._answer_to(call)
        if answer.in_any_type and not is_lanewise and len(outputs) == len(self._results):
            outputs = tuple(
                x.astype(y.dtype) for x, y in zip(outputs, answer.own.arrays, strict=True)
            )
        found = [(output.shape, output.dtype) for output in outputs]
        if found != self._results:
            return f"gives {_describe(found)}, not {_describe(self._results)}"
        if misfit := answer.misfit(outputs):
            return misfit
        wrong, count, last = 0, 0, None
        for period in _periods(outputs, answer):
            if last != (last := bytes_of(period)):  # Most periods are like the one before.
                count = answer.count_wrong(period, is_lanewise)
            wrong += count
        total = sum(output.size for output in outputs)
        return f"{wrong:,} of {total:,} values differ" if wrong else None


def _describe(results: list[tuple[Shape, np.dtype[Any]]]) -> str:
    return " and ".join(f"{dtype} {shape}" for shape, dtype in results)


def _periods(outputs: Outputs, answer: Answer) -> Iterator[Outputs]:
    """The parts that must each fit the answer. A short last one is filled up from the answer."""
    if not answer.repeats:
        yield outputs
        return
    period, length = len(answer.own.arrays[0]), len(outputs[0])
    for start in range(0, length, period):
        pairs = zip(outputs, answer.own.arrays, strict=True)
        yield tuple(np.concatenate([x[start:][:period], y[length - start :]]) for x, y in pairs)


def _period(shape: Shape) -> int | None:
    """After how many steps along its first axis an input repeats, or None if it is too short."""
    inner = math.prod(shape[1:])
    period = next(each for each in _PERIODS if each * inner >= _PERIODS[-1])
    return period if period < shape[0] else None

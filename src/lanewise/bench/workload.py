"""A row's inputs, new ones for each timed call of a user's kernel, and the test of the outputs."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.random import Generator

from lanewise.bench.clocks import Clock, as_written, on_host, wait_for_other_threads
from lanewise.peers.arguments import parts_of
from lanewise.peers.base import Array, Call, Implementation, Prepared, Result, as_tuple
from lanewise.schemes import Quantized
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


# A kernel that is called again and again on one input can remember its result, or stop working once
# it has been verified. So no timed call of a user's kernel sees data that an earlier one saw, and
# the right answer is worked out only afterwards, for a call that the kernel cannot foresee.


_MOST_CALLS = 256
# Each call's window starts one cache line after the last, so its data is as warm as a peer's.
_STEP_BYTES = 64
_MOST_DRAWS = 64
# Inputs that cannot overlap should fit in a processor's cache together, or in a device's memory.
_MOST_BYTES = {"cpu": 2**18, "cuda": 2**30}
_MOST_CALLS_ON_A_DEVICE = 32
# A larger output is shared by all the calls, as a peer's is.
_SMALL_OUTPUT_BYTES = 1024


class Feed:
    """`calls` is how many would fill a repetition. `evict` empties a device's cache."""

    def __init__(
        self,
        owner: Implementation,
        work: Workload,
        calls: int,
        clock: Clock,
        evict: Callable[[], Any],
    ) -> None:
        self._owner, self._work, self._clock, self._evict = owner, work, clock, evict
        self._random = np.random.default_rng()
        first = work.call(owner.takes_out)
        self._slides = work.benchmark.slides and work.row.memory is None and owner.device == "cpu"
        most = _MOST_CALLS if owner.device == "cpu" else _MOST_CALLS_ON_A_DEVICE
        if not self._slides:
            most = min(most, _MOST_BYTES[owner.device] // max(work.bytes_read, 1))
        self.calls = max(1, min(calls, most))
        self._warm_up = 1 + self.calls // 8 if calls > 1 else 0
        # With at least two places, even a lone call has another address than the one before.
        count = max(2, self.calls + self._warm_up)
        if self._slides:
            self._pools = [np.empty(x.size + count * _step(x), x.dtype) for x in first.arrays]
            self._places = [
                replace(first, arrays=_windows(self._pools, first.arrays, number))
                for number in range(count)
            ]
        else:
            self._places = [work.call(owner.takes_out) for _ in range(count)]
        self._shared_out = work.blank() if owner.takes_out else None
        self._order = list(range(count))
        self._is_lazy: bool | None = None
        self._draws: list[bytes] = []

    def batch(self) -> tuple[float, float, str | None]:
        """The wall and CPU seconds of one batch of calls, and the fault in it if there is one."""
        self._order.append(self._order.pop(0))
        used = self._order[: self._warm_up + self.calls]
        originals = self._refill(used)
        given = [self._given(number, call) for number, call in zip(used, originals, strict=True)]
        ways = list(map(self._bound, given))
        runs = [as_written(way.run) for way in ways]
        chosen = int(self._random.integers(self._warm_up, len(runs)))
        wait_for_other_threads()
        with self._owner.selected():
            self._timed(runs[: self._warm_up])
            self._evict()
            wall, cpu, kept = self._timed(runs[self._warm_up : chosen + 1])
            # The copy is taken at once, so that work that goes on after the call does not count.
            is_plain = _is_plain(kept[0])
            result = ways[chosen].collect(kept[0])
            result = tuple(map(np.array, as_tuple(result)))
            wall += on_host(kept.clear, 1)
            self._evict()
            rest = self._timed(runs[chosen + 1 :])
            wall, cpu = wall + rest[0] + on_host(rest[2].clear, 1), cpu + rest[1]
        if not is_plain:
            return wall, cpu, "a timed call returned an object that may not hold its values yet"
        return wall, cpu, self._fault(given[chosen], originals[chosen], result)

    def _refill(self, used: Sequence[int]) -> list[Call]:
        """Writes new data into these places, and gives each one's call on arrays of its own."""
        work, like = self._work, self._places[0].arrays
        if not self._slides:
            calls = [work.drawn(self._random) for _ in used]
            for number, call in zip(used, calls, strict=True):
                for place, array in zip(self._places[number].arrays, call.arrays, strict=True):
                    place[...] = array
            return calls
        count = min(_MOST_DRAWS, math.ceil(self._pools[0].size / max(like[0].size, 1) - 0.5))
        draws = [work.period(self._random) for _ in range(max(count, 1))]
        pools = [
            np.resize(np.concatenate([each.arrays[n].ravel() for each in draws]), pool.size)
            for n, pool in enumerate(self._pools)
        ]
        for ours, theirs in zip(pools, self._pools, strict=True):
            theirs[...] = ours
        return [replace(draws[0], arrays=_windows(pools, like, number)) for number in used]

    def _given(self, number: int, original: Call) -> Call:
        place, options = self._places[number], dict(original.options)
        if self._is_random:
            options["seed"] = int(self._random.integers(2**31))
        out = place.out
        if self._work.row.memory is None and self._owner.takes_out:
            is_small = self._work.bytes_written <= _SMALL_OUTPUT_BYTES
            out = self._work.blank() if is_small else self._shared_out
        return replace(place, options=options, out=out)

    @property
    def _is_random(self) -> bool:
        return "seed" in self._places[0].options and "seed" not in self._work.row.options

    def _bound(self, call: Call) -> Prepared:
        """An object that may put off its work until it is read is read within the timing."""
        way = self._owner.bind(call)
        if self._is_lazy is None:
            trial = self._owner.bind(self._work.call(self._owner.takes_out))
            self._is_lazy = not _is_plain(trial.run())
        return _read_at_once(way) if self._is_lazy else way

    def _timed(self, runs: Sequence[Callable[[], Any]]) -> tuple[float, float, list[Any]]:
        """The wall and CPU seconds, and a list that holds the last call's result."""
        kept: list[Any] = []
        if not runs:
            return 0, 0, kept
        started = time.process_time()
        seconds = self._clock(partial(_in_turn, runs[:-1], runs[-1], kept), 1)
        return seconds, time.process_time() - started, kept

    def _fault(self, given: Call, original: Call, result: tuple[Array, ...]) -> str | None:
        for array, before in zip(given.arrays, original.arrays, strict=True):
            if array is not given.out and array.tobytes() != before.tobytes():
                return "it changed its input"
        if fault := self._work.fault(result, False, replace(original, options=given.options)):
            return f"{fault} in a timed call, on new data"
        if self._is_random and np.unique(result[0].flat[:4096]).size > 8:
            self._draws.append(result[0].flat[:4096].tobytes())
            if self._draws[-1] in self._draws[:-1]:
                return "it gave the same draws in two timed calls"
        return None


def _in_turn(runs: Sequence[Callable[[], Any]], last: Callable[[], Any], kept: list[Any]) -> None:
    for run in runs:
        run()
    kept.append(last())


def _step(array: Array) -> int:
    return min(_STEP_BYTES // array.itemsize, array.size)


def _windows(pools: Sequence[Array], like: Sequence[Array], number: int) -> tuple[Array, ...]:
    return tuple(
        pool[number * _step(x) :][: x.size].reshape(x.shape)
        for pool, x in zip(pools, like, strict=True)
    )


def _read_at_once(way: Prepared) -> Prepared:
    return Prepared(lambda: way.collect(way.run()), lambda result: result)


def _is_plain(result: Any) -> bool:
    torch = sys.modules.get("torch")
    plain = (np.ndarray, bool, int, float, type(None), *([torch.Tensor] if torch else []))
    return all(type(each) in plain or isinstance(each, np.generic) for each in _leaves(result))


def _leaves(result: Any) -> Iterator[Any]:
    if isinstance(result, tuple | list | Quantized):
        for each in parts_of(result) if isinstance(result, Quantized) else result:
            yield from _leaves(each)
    else:
        yield result

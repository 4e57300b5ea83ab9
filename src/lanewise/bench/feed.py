"""New data at a new address for every timed call of a user's kernel, and a test of its outputs.

A kernel that is called again and again on one input can remember its result, or stop working once
it has been verified. Here no call sees data that an earlier one saw, and the right answer is
worked out only afterwards, for a call that the kernel cannot foresee.
"""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from lanewise.bench.clocks import Clock, as_written, on_host, wait_for_other_threads
from lanewise.bench.workload import Workload
from lanewise.peers.arguments import parts_of
from lanewise.peers.base import Array, Call, Implementation, Prepared, as_tuple
from lanewise.schemes import Quantized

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

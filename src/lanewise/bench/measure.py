"""Times one row: finds each contender's best way, verifies it, then lets them take turns."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lanewise.bench.clocks import as_written, clock_for, evictor_for, wait_for_other_threads
from lanewise.bench.contenders import Contenders
from lanewise.bench.records import LOSS_BELOW, TimedRow, Timing, Untimed
from lanewise.bench.workload import Feed, Workload
from lanewise.peers.base import Array, Call, Implementation, NotCovered, Prepared
from lanewise.peers.c_abi import Symbol
from lanewise.peers.function import UserFunction
from lanewise.peers.library import Peer
from lanewise.peers.own import Lanewise
from lanewise.testing.definition.benchmark import Benchmark, Row

_TRIAL_SECONDS = 0.001
# A call that takes longer gains little from a warm cache or an awake pool, so it gets no warm-up.
_LONG_CALL_SECONDS = 0.03
# A peer this many times behind the fastest gets few repetitions, if one call fills each.
_FAR_BEHIND, _FEW = 3, 3
# If its call also takes this long, it gets only one.
_VERY_LONG_SECONDS = 0.25
# Under this many bytes a copy's time is that of the call, which is no floor.
_LEAST_FLOOR_BYTES = 2**15
# A turn on new data ends after this many times `min_time`, most of which goes on the reference.
_LONGEST_TURN = 10


@dataclass(frozen=True)
class _Way:
    owner: Implementation
    prepared: Prepared
    seconds: float
    """A rough time for one call."""


@dataclass(frozen=True)
class _Entrant:
    way: _Way
    timing: Timing
    rejected: list[_Way]
    """The contender's slower ways, one of which may need a cheaper change of layout."""
    feed: Feed | None = None
    """Where a user's kernel gets its data from."""


class _SubjectRaised(Exception):
    """A user's kernel raised an error, or asked to exit, in one of its timed turns."""


class Meter:
    def __init__(
        self,
        contenders: Contenders,
        min_time: float,
        repetitions: int,
        barred: Mapping[str, str] | None = None,
    ) -> None:
        """`barred` names the contenders that are known to be wrong, each with its fault."""
        self._barred = barred or {}
        self._evict = evictor_for(contenders.arrays)
        self._contenders = contenders
        self._min_time = min_time
        self._repetitions = repetitions
        self._clock = clock_for(contenders.arrays)
        # Once glibc has freed a large block it keeps blocks of that size mapped. So those who
        # must allocate are timed as in a long-running program, whichever rows came before.
        np.empty(31 * 2**20, np.uint8)

    def measure(self, benchmark: Benchmark, row: Row) -> TimedRow | Untimed:
        subject = self._contenders.subject
        if fault := self._barred.get(subject.name):
            return Untimed(row.name, f"{subject.name} is wrong: {fault}", failed=True)
        if row.memory == "in_place" and not subject.takes_out:
            return Untimed(row.name, "it takes no `out`")
        try:
            work = Workload(benchmark, row)
        except (ValueError, TypeError) as error:
            return Untimed(row.name, f"not a valid call: {error}")
        call = work.call(subject.takes_out)
        try:
            entry = self._enter(subject, work, call)
        except NotCovered as error:
            return Untimed(row.name, f"not covered: {error}")
        except (Exception, SystemExit) as error:  # Anything can come out of a user's kernel.
            return Untimed(row.name, _raised(error), failed=True)
        if entry.timing.fault and not benchmark.times_wrong_outputs:
            return Untimed(row.name, f"{subject.name} is wrong: {entry.timing.fault}", failed=True)

        peers, rejected = self._enter_peers(work)
        floor = self._floor(work, benchmark.floor(row))
        try:
            self._take_turns([entry, *floor], peers)
        except _SubjectRaised as error:
            return Untimed(row.name, str(error), failed=True)
        if not (entry.feed or entry.timing.fault):
            entry.timing.fault = _fault_of(entry.way, work, call)
        if entry.timing.fault and not benchmark.times_wrong_outputs:
            return Untimed(row.name, f"{subject.name} is wrong: {entry.timing.fault}", failed=True)
        for timing in (peer.timing for peer in peers):
            if timing.fault and not (benchmark.times_wrong_outputs and timing.seconds):
                rejected[timing.name] = timing.fault
        peers = [peer for peer in peers if peer.timing.name not in rejected]
        outcome = TimedRow(
            row.name,
            work.items,
            work.bytes_read + work.bytes_written,
            entry.timing,
            [peer.timing for peer in peers],
            floor[0].timing if floor else None,
            benchmark.groups(row),
            rejected=rejected,
        )
        right_peers = [peer for peer in peers if not peer.timing.fault]
        winners = [peer for peer in right_peers if outcome.against(peer.timing) < LOSS_BELOW]
        if outcome.rival and winners and all(each.way.prepared.order for each in winners):
            seconds = self._fastest_with_layout_change(right_peers, work)
            return replace(outcome, with_layout_change=seconds / entry.timing.median)
        return outcome

    def _enter_peers(self, work: Workload) -> tuple[list[_Entrant], dict[str, str]]:
        """The peers to be timed, and what is wrong with those that will not be."""
        entries, rejected, shared = [], {}, work.call(with_out=False)
        for peer in self._contenders.peers:
            if fault := self._barred.get(peer.name):
                rejected[peer.name] = fault
                continue
            is_users = peer in self._contenders.challengers or _is_fed(peer)
            try:
                # A user's kernel might change its input, so it gets arrays of its own.
                entry = self._enter(peer, work, work.call(peer.takes_out) if is_users else shared)
            except NotCovered:
                continue
            except (Exception, SystemExit) as error:
                rejected[peer.name] = _raised(error)
                continue
            if entry.timing.fault and not work.benchmark.times_wrong_outputs:
                rejected[peer.name] = entry.timing.fault
            else:
                entries.append(entry)
        return entries, rejected

    def _fastest_with_layout_change(self, peers: list[_Entrant], work: Workload) -> float:
        """The least time of any peer that has to start from the row's layout and end in it."""
        ways = [replace(peer.way, seconds=peer.timing.median) for peer in peers]
        ways += [way for peer in peers for way in peer.rejected]
        orders = {way.prepared.order for way in ways}
        copying = {
            order: sum(map(self._copy_seconds, work.views_to_copy(order))) for order in orders
        }
        return min(way.seconds + copying[way.prepared.order] for way in ways)

    def _copy_seconds(self, view: Array) -> float:
        """The least time in which any of the plain libraries makes a dense copy of a view."""
        times = []
        for owner in self._contenders.copiers:
            if copy := owner.copier(view):
                times.append(self._trial(owner, as_written(copy)))
        return min(times, default=math.inf)

    def _enter(self, owner: Implementation, work: Workload, call: Call) -> _Entrant:
        """The contender's fastest way that is right. If none is, its fastest, with the fault."""
        entries = []
        timed = work.benchmark.times_first_calls
        offered, first_call = _first_call(owner, call) if timed else (owner.ways(call), None)
        ways = self._ranked((owner, prepared) for prepared in offered)
        for number, way in enumerate(ways):
            if _is_fed(owner):
                # Its trials may have changed its input.
                call = work.call(owner.takes_out)
                way = replace(way, prepared=owner.bind(call))
            fault = _fault_of(way, work, call)
            entry = self._entry(owner.name, way, fault, ways[number + 1 :])
            entry.timing.first_call = first_call
            if fault is None and _is_fed(owner):
                feed = Feed(owner, work, entry.timing.calls, self._clock, self._evict)
                entry.timing.calls = feed.calls
                return replace(entry, feed=feed)
            if fault is None:
                return entry
            entries.append(entry)
        return entries[0]

    def _floor(self, work: Workload, chosen: Call | None) -> list[_Entrant]:
        """The fastest plain pass over as many bytes as the row moves.

        It is a read if the row writes little, a copy if it writes much, and in between the faster.
        A family may have `chosen` another.
        """
        moved = work.bytes_read + work.bytes_written
        if moved < _LEAST_FLOOR_BYTES or not self._contenders.copiers:
            return []
        calls, written = [], work.bytes_written / work.bytes_read
        if chosen is not None:
            calls.append(chosen)
        if chosen is None and written < 1 / 3:
            calls.append(Call("reduce_max", (np.ones(moved, np.uint8),)))
        if chosen is None and written > 1 / 16:
            calls.append(Call("cast", (np.ones(moved // 8, np.int32),), {"dtype": "int32"}))
        ways = self._ranked(
            (copier, prepared)
            for copier in self._contenders.copiers
            for call in calls
            for prepared in copier.ways(call)
        )
        return [self._entry("floor", ways[0], None, [])]

    def _entry(self, name: str, way: _Way, fault: str | None, rejected: list[_Way]) -> _Entrant:
        calls = max(1, math.ceil(self._min_time / way.seconds))
        return _Entrant(way, Timing(name, calls, fault), rejected)

    def _ranked(self, ways: Iterable[tuple[Implementation, Prepared]]) -> list[_Way]:
        tried = []
        for owner, prepared in ways:
            run = as_written(prepared.run)
            tried.append(_Way(owner, replace(prepared, run=run), self._trial(owner, run)))
        return sorted(tried, key=lambda way: way.seconds)

    def _trial(self, owner: Implementation, run: Callable[[], Any]) -> float:
        wait_for_other_threads()
        with owner.selected():
            first = self._clock(run, 1)  # It may compile, or touch new pages.
            if first > _LONG_CALL_SECONDS and owner in self._contenders.peers:
                return first
            second = max(self._clock(run, 1), 1e-7)
            if second > 10 * _TRIAL_SECONDS:
                return min(first, second)
            calls = math.ceil(_TRIAL_SECONDS / second)
            return min(self._clock(run, calls) for _ in range(3)) / calls

    def _take_turns(self, always: list[_Entrant], peers: list[_Entrant]) -> None:
        fastest = min((peer.way.seconds for peer in peers if not peer.timing.fault), default=0)
        cutoff = max(self._min_time, _FAR_BEHIND * fastest)

        def turns(peer: _Entrant) -> int:
            if peer.way.seconds < cutoff:
                return self._repetitions
            return _FEW if peer.way.seconds < _VERY_LONG_SECONDS else 1

        for repetition in range(self._repetitions):
            entries = always + [peer for peer in peers if repetition < turns(peer)]
            first = repetition % len(entries)
            for entry in entries[first:] + entries[:first]:
                try:
                    if entry.feed is None:
                        self._repeat(entry.way, entry.timing)
                    elif not entry.timing.fault:
                        self._repeat_on_new_data(entry.feed, entry.timing)
                except (Exception, SystemExit) as error:
                    if entry.way.owner is self._contenders.subject:
                        raise _SubjectRaised(_raised(error)) from error
                    if entry.feed is None:
                        raise
                    entry.timing.fault = _raised(error)

    def _repeat(self, way: _Way, timing: Timing) -> None:
        wait_for_other_threads()
        with way.owner.selected():
            if way.seconds < _LONG_CALL_SECONDS:
                self._clock(way.prepared.run, 1 + timing.calls // 8)
            started = time.process_time()
            seconds = self._clock(way.prepared.run, timing.calls)
            timing.cpu_seconds.append((time.process_time() - started) / timing.calls)
            timing.seconds.append(seconds / timing.calls)

    def _repeat_on_new_data(self, feed: Feed, timing: Timing) -> None:
        wall, cpu, calls = 0.0, 0.0, 0
        deadline = time.monotonic() + _LONGEST_TURN * self._min_time
        while not calls or (wall < self._min_time and time.monotonic() < deadline):
            seconds, cpu_seconds, timing.fault = feed.batch()
            wall, cpu, calls = wall + seconds, cpu + cpu_seconds, calls + feed.calls
            if timing.fault:
                break
        timing.seconds.append(wall / calls)
        timing.cpu_seconds.append(cpu / calls)


def _is_fed(owner: Implementation) -> bool:
    """Whether it is a user's kernel, which is never timed twice on the same data."""
    return isinstance(owner, UserFunction | Symbol)


def _fault_of(way: _Way, work: Workload, call: Call) -> str | None:
    work.restore(call)
    with way.owner.selected():
        result = way.prepared.collect(way.prepared.run())
    return work.fault(result, isinstance(way.owner, Lanewise))


def _first_call(owner: Implementation, call: Call) -> tuple[Iterator[Prepared], float]:
    """The contender's ways, and the seconds that it took to prepare one and run it once."""
    ways = owner.ways(call)
    wait_for_other_threads()
    started = time.perf_counter()
    if isinstance(owner, Peer):
        # A library's adapter runs each way before it offers it.
        ways = itertools.chain([next(ways)], ways)
    else:
        with owner.selected():
            owner.prepare(call).run()
    return ways, time.perf_counter() - started


def _raised(error: BaseException) -> str:
    return f"raised {type(error).__name__}: {error}"

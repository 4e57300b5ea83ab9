"""The method of timing, held against a clock that the contenders move themselves."""

import sys
import threading
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from lanewise.bench import clocks, measure, report
from lanewise.bench.catalogue import benchmark_of
from lanewise.bench.clocks import as_written
from lanewise.bench.contenders import Contenders
from lanewise.bench.records import standings
from lanewise.peers import Choice
from lanewise.peers.base import Implementation, NotCovered, Prepared
from lanewise.testing.definition.benchmark import Row

ROW = Row("reduce_max", "float32", (64,))


class Scripted(Implementation):
    """Each way is (microseconds, error). Its `run` returns its own cost, for the clock."""

    def __init__(self, name, *script, log=None):
        self.name, self.script, self.log = name, script, [] if log is None else log

    def prepare(self, call):
        raise NotCovered("no way at all")

    def ways(self, call):
        for cost, error in self.script or self.prepare(call):

            def run(cost=cost):
                self.log.append(self.name)
                return cost * 1e-6

            yield Prepared(run, lambda _, error=error: np.asarray(call.arrays[0].max() + error))


@pytest.fixture
def timed(monkeypatch):
    monkeypatch.setattr(measure, "clock_for", lambda _: lambda run, calls: run() * calls)

    def run(subject, *peers, repetitions=5, row=ROW):
        contenders = Contenders(Choice(), subject, list(peers), list(peers), {})
        return measure.Meter(contenders, 0.001, repetitions).measure(
            benchmark_of(row.operator), row
        )

    return run


def test_each_contender_runs_its_fastest_way_that_is_right(timed):
    outcome = timed(Scripted("ours", (2, 0)), Scripted("peer", (9, 0), (1, 1), (6, 0)))
    assert outcome.rival.median == pytest.approx(6e-6)
    assert outcome.against(outcome.rival) == pytest.approx(3)
    assert outcome.subject.calls * outcome.subject.median >= 0.001


def test_a_wrong_peer_is_marked_and_an_absent_one_left_out(timed):
    outcome = timed(
        Scripted("ours", (4, 0)),
        Scripted("cheat", (1, 1)),
        Scripted("none"),
        Scripted("ok", (8, 0)),
    )
    assert outcome.rival.name == "ok"
    line = report.Table([ROW.name], ["cheat", "none", "ok"], markdown=False).line(outcome)
    assert line.split()[-4:] == ["2.00×", "wrong", "-", "2.00×"]


def test_a_wrong_subject_gets_no_rank(timed):
    outcome = timed(Scripted("ours", (1, 1)), Scripted("peer", (8, 0)))
    assert standings([outcome]) == []
    assert "×" not in report.Table([ROW.name], ["peer"], markdown=False).line(outcome)


def test_contenders_take_turns_in_a_changing_order(timed):
    log = []
    timed(*(Scripted(name, (5, 0), log=log) for name in "abc"), repetitions=3)
    assert "".join(log[-18::2]) == "abcbcacab"  # each turn is a warm-up, then a timed batch


def test_the_summary_has_each_groups_mean_median_and_worst_row(timed):
    costs = {("uint8", 64): 1, ("float32", 64): 16, ("float32", 65): 8}
    outcomes = [
        timed(Scripted("ours", (cost, 0)), Scripted("peer", (8, 0)), row=Row("reduce_max", t, (n,)))
        for (t, n), cost in costs.items()
    ]
    assert "\n".join(report.summary(outcomes, [], {}, markdown=False)).splitlines()[-6:] == [
        f"- {ROW.name}: 0.50× peer, 16.0 µs against 8.00 µs",
        "",
        "Geometric mean over rows of reduce_max: 1.59× the fastest peer.",
        f"  Median 1.00×; worst 0.50× ({ROW.name}); 1 of 3 lost.",
        "Geometric mean over float32 rows of reduce_max: 0.71× the fastest peer.",
        f"  Median 0.75×; worst 0.50× ({ROW.name}); 1 of 2 lost.",
    ]


class Transposing(Scripted):
    """It works on a transposed copy, which takes it 5 µs to make."""

    def ways(self, call):
        return (replace(way, order=(1, 0)) for way in super().ways(call))

    def copier(self, source):
        return lambda: 5e-6


def test_a_loss_to_another_layout_alone_is_also_given_with_the_change_timed(timed):
    row, ours = replace(ROW, shape=(8, 8)), Scripted("ours", (4, 0))
    outcome = timed(ours, Transposing("turned", (1, 0)), Scripted("plain", (8, 0)), row=row)
    text = "\n".join(report.summary([outcome], [], {}, markdown=False))
    assert "0.25× turned, 4.00 µs against 1.00 µs; 1.50× with the change of layout timed" in text
    outcome = timed(ours, Transposing("turned", (1, 0)), Scripted("plain", (2, 0)), row=row)
    assert outcome.with_layout_change is None


def test_a_subject_that_exits_in_a_late_turn_has_failed(timed):
    class Impatient(list):
        def append(self, name):
            super().append(name)
            if len(self) > 8:
                sys.exit(0)

    outcome = timed(Scripted("ours", (1, 0), log=Impatient()))
    assert (outcome.failed, outcome.reason) == (True, "raised SystemExit: 0")


def test_a_call_is_timed_as_source_text_would_make_it():
    run = as_written(partial(dict, [("a", 1)], function=2))
    assert (run.__name__, run()) == ("<lambda>", {"a": 1, "function": 2})
    assert as_written(run) is run


def test_a_device_is_timed_until_all_its_streams_are_idle(monkeypatch):
    """On this device, work on a side stream takes its time only when the device is waited for."""
    now, pending = [0], []

    class Event:
        def record(self):
            self.at = now[0]

    def synchronize():
        now[0] += sum(pending)
        pending.clear()

    runtime = SimpleNamespace(deviceSynchronize=synchronize)
    cuda = SimpleNamespace(Event=Event, runtime=runtime, get_elapsed_time=lambda a, b: b.at - a.at)
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=cuda))
    clock = clocks.clock_for.__wrapped__("cupy")
    cuda.get_elapsed_time = lambda a, b: 0
    pending.append(500)
    assert clock(lambda: pending.append(4), 3) == pytest.approx(0.012)


def test_a_spinning_thread_is_seen():
    stop, block = threading.Event(), np.ones(2**20)

    def spin():
        while not stop.is_set():
            np.sin(block)  # releases the interpreter's lock, as a library's pool does

    thread = threading.Thread(target=spin)
    thread.start()
    try:
        assert any(clocks.another_thread_runs() for _ in range(10_000))
    finally:
        stop.set()
        thread.join()
    assert not all(clocks.another_thread_runs() for _ in range(10_000))


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(4.2e-8, "42.0 ns"), (9.997e-7, "1.00 µs"), (0.1234, "123 ms"), (75, "75.0 s")],
)
def test_durations(seconds, text):
    assert report.duration(seconds) == text

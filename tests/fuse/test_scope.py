"""What a fused function reaches besides its arrays, and when it need not be run again."""

import builtins
import dataclasses
import enum
import functools
import gc
import math
import sys
import time
import types
import weakref
from collections import namedtuple

import numpy as np
import pytest
from fuse.programs import assert_fuses
from ops.judge import assert_same

import lanewise as lw
from lanewise.ops.fusion.tracer import Tracer

X = np.linspace(1, 3, 2000, dtype="float32")
TABLE, SMALL = X[::-1].copy(), np.float32([2, 3, 5])
SETTINGS = {"gain": 2.0, "frames": [TABLE, X + 1]}
Pair = namedtuple("Pair", "dark flat")


class Mode(enum.Enum):
    LOW, HIGH = 1, 2


@dataclasses.dataclass
class Sensor:
    dark: np.ndarray
    flat: np.ndarray
    gain: float = 2.0
    frames: int = 0
    BLACK = 100

    @property
    def level(self):
        return self.dark * self.gain

    def corrected(self, raw):
        return (raw - self.level) / self.flat + type(self).BLACK

    read = lw.fuse(corrected)


class Doubling(Sensor):
    def corrected(self, raw):
        from math import tau

        return super().corrected(raw) * tau if self else raw


def helper(x, power=2, *, shift=1.0):
    return x**power + shift


def runs_again(call):
    """Whether the third such call makes any tracer."""
    call(), call()
    codes = []
    sys.setprofile(lambda frame, event, _: codes.append(frame.f_code))
    try:
        call()
    finally:
        sys.setprofile(None)
    return Tracer.__init__.__code__ in codes


ORDINARY = {
    "NumPy and math": lambda x, n: np.sqrt(x) * np.log(n) + math.sqrt(2 * np.pi),
    "arrays that it makes": lambda x, n: x * np.linspace(0, n, len(x)) + np.r_[1.0],
    "helpers": lambda x, n: helper(x, shift=n) + functools.partial(helper, power=1)(x),
    "a table": lambda x, n: x - TABLE * n,
    "a table's values": lambda x, n: x * float(SMALL[1]) + TABLE,
    "containers": lambda x, n: sum(SETTINGS["frames"]) * SETTINGS["gain"] + x,
    "an enum": lambda x, n: x * Mode.HIGH.value if Mode.LOW is not Mode.HIGH else x,
    "a named tuple": lambda x, n: Pair(x + n, x),
    "a subclass": lambda x, n, s=Doubling(X, TABLE): s.corrected(x),  # noqa: B008
    "an object": lambda x, n, s=Sensor(X, TABLE): s.read(x) + s.corrected(x),  # noqa: B008
}


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_function_is_not_run_again(name):
    fused = assert_fuses(ORDINARY[name], X, 1.5)
    assert not runs_again(lambda: fused(X.copy(), float("1.5")))


def test_calls_that_take_turns_are_not_run_again():
    fused = lw.fuse(helper)
    assert not runs_again(lambda: (fused(X), fused(X[1:], 3), fused(X[::2], shift=-0.0)))


def test_unseeded_draws_are_new_though_the_function_is_not_run_again():
    def function(x, seed):
        return lw.normal(x, seed=seed) - lw.normal(x, seed=seed), lw.poisson(X * 9, seed=seed)

    fused, ours, theirs = lw.fuse(function), np.random.default_rng(1), np.random.default_rng(1)
    for x in X, X, X[1:], X:
        assert_same(function(x, theirs), fused(x, ours))
    assert not runs_again(lambda: (fused(X, None), fused(X, ours)))
    first, second = fused(X, None), fused(X, None)
    assert 1.3 < first[0].std() < 1.5
    assert all((a != b).mean() > 0.8 for a, b in zip(first, second, strict=True))


def test_new_numbers_need_no_run_unless_python_uses_their_values():
    sensor = Sensor(X, TABLE)

    def function(x, time, seed, width):
        y = lw.normal(sensor.corrected(x) * np.exp(-time / 2), math.sqrt(time), seed=seed ^ 1)
        return lw.normal(y, seed=seed) * max(width, 2) ** 0.5

    def call():
        sensor.gain += 1
        arguments = X, sensor.gain * 0.1, int(sensor.gain) << 50, 4
        results.append((fused(*arguments), arguments, sensor.gain))

    fused, results = lw.fuse(function), []
    assert not runs_again(call)
    for result, arguments, sensor.gain in results:
        assert_same(function(*arguments), result)
    for width in range(5):
        assert_same(function(X, 1.0, 1, width), fused(X, 1.0, 1, width))


@pytest.mark.parametrize(
    ("function", "usual", "odd"),
    [
        (lambda x, n: x + n, 1, 300),
        (lambda x, n: x < n, 1, 300),
        (lambda x, n: x**n, 1, -1),
        (lambda x, n: (x > 1) ** n, 3, 2),
        (lambda x, n: x * (1 / n), 1, 0),
        (lambda x, n: x + n, 1, 0.5),
        (lambda x, n: x * 2**n, 1, -1),
        (lambda x, n: x * math.log(n), 1, 0),
        (lambda x, n: x * math.isfinite(n), 1.0, math.inf),
        (lambda x, n: x + n, 1, np.int64(1)),
        (lambda x, n: x * n, np.float32(1), np.float64(1)),
        (lambda x, n: x + 1 if n % 9 else x, 1, 9),
        (lambda x, n: np.clip(n, x, None), 1, 1000),
        (lambda x, n: lw.normal(x, n, seed=1), 1, 2**70),
        (lambda x, n: lw.poisson(x, seed=n), 1, -1),
        (lambda x, n: lw.poisson(x, seed=1, stream=n), 1, 2**32),
        (lambda x, n: lw.poisson(x, seed=np.random.SeedSequence(1), offset=n), 1, 2**64 - 1),
    ],
)
def test_a_number_that_has_kept_changing_is_still_checked(function, usual, odd):
    fused, x = lw.fuse(function), np.int8([1, 2, 3])
    for n in usual, usual + 1, usual + 2, odd:
        try:
            expected = function(x, n)
        except (ArithmeticError, ValueError) as error:
            with pytest.raises(type(error)):
                fused(x, n)
        else:
            assert_same(expected, fused(x, n))


def test_seeds_that_have_kept_changing_must_still_differ():
    fused = lw.fuse(lambda x, a, b: lw.normal(x, seed=a) + lw.normal(x, seed=b))
    for seed in range(4):
        fused(X, seed, seed + 10)
    with pytest.raises(TypeError, match="would repeat the noise"):
        fused(X, 7, 7)


def test_numbers_that_python_calls_equal_are_told_apart():
    def function(x, n):
        return x * n[0]

    fused = lw.fuse(function)
    for n in 0.0, -0.0, 0, False, np.float32(0), np.float32(-0.0), np.float64(0), 0.0:
        for holder in (n,), [n], {0: n}:
            for _ in range(2):
                assert_same(function(np.int8([1]), holder), fused(np.int8([1]), holder))


@pytest.mark.parametrize("hold", [tuple, list, Pair._make, lambda pair: dict(enumerate(pair))])
def test_arrays_in_a_container_are_arguments(hold):
    def function(frames, raw):
        return (raw - frames[0] * 2) / frames[1]

    fused = lw.fuse(function)
    for dark in X, X + 1, X.astype("float64"), X[:1], 3.0:
        assert_same(function(hold([dark, TABLE]), X), fused(hold([dark, TABLE]), X))
    assert not runs_again(lambda: fused(hold([X + 1, X + 2]), TABLE))
    assert lw.plan(fused, hold([X + 1, TABLE]), X).passes == ("multiply, subtract, divide",)


@pytest.mark.parametrize("through_plan", [False, True])
def test_a_method_sees_its_object_as_it_is_now(through_plan, monkeypatch):
    sensor = Sensor(X.copy(), TABLE)
    read = lw.plan(sensor.read, X) if through_plan else sensor.read
    assert not runs_again(lambda: read(X))
    for change in (
        lambda: sensor.dark.fill(7),
        lambda: setattr(sensor, "flat", X + 5),
        lambda: setattr(sensor, "gain", 3.0),
        lambda: monkeypatch.setattr(Sensor, "BLACK", 50),
        lambda: monkeypatch.setattr(Sensor, "level", property(lambda self: self.dark * 9.0)),
    ):
        before = read(X)
        change()
        assert_same(sensor.corrected(X), read(X))
        assert (before != read(X)).any()


def test_a_changed_module_or_builtin_is_seen(monkeypatch):
    config, table = types.ModuleType("config"), SMALL.copy()
    config.gain = 2

    def function(x):
        return x * math.tau * max(1, 2) * config.gain * getattr(config, "more", 1) * int(table[0])

    fused = lw.fuse(function)
    for change in (
        lambda patch: patch.setattr(math, "tau", 6.0),
        lambda patch: patch.setattr(config, "gain", 3),
        lambda patch: patch.setattr(config, "more", 3, raising=False),
        lambda patch: patch.setitem(globals(), "max", min),
        lambda patch: patch.setattr(builtins, "max", functools.partial(max)),
        lambda patch: table.fill(7),
    ):
        assert not runs_again(lambda: fused(X))
        with monkeypatch.context() as patch:
            change(patch)
            assert_same(function(X), fused(X))


def test_what_a_function_changes_is_changed_once_in_each_call(capsys):
    def make():
        sensor, log, weights, count = Sensor(X, X), [], np.ones((10, 2000)), 0

        def counts(x):
            sensor.frames += 1
            print("frame", sensor.frames)
            return x * sensor.frames

        def appends(x):
            log.append(1)
            return x * len(log)

        def assigns(x):
            nonlocal count
            count += 1
            return x * count

        def decays(x):
            weights[:] *= 0.5
            return x * weights

        def draws(x, rng=np.random.default_rng(0)):  # noqa: B008
            return counts(x) + rng.random()

        return counts, appends, assigns, decays, draws

    for plain, fused in zip(make(), map(lw.fuse, make()), strict=True):
        for _ in range(3):
            expected, printed = plain(X), capsys.readouterr().out
            assert_same(expected, fused(X))
            assert capsys.readouterr().out == printed


def test_an_argument_that_changes_under_another_name_gives_the_values_that_it_had():
    buffer = X.copy()

    def function(x):
        y = x * 2
        buffer[:] = 0
        return y

    assert_same(X[1:] * 2, lw.fuse(function)(buffer[1:]))


@pytest.mark.parametrize("has_state", [False, True])
def test_a_traced_array_cannot_be_stored(has_state):
    @lw.fuse
    def update(sensor, x):
        sensor.dark = x * (np.random.default_rng().random() if has_state else 2)
        return x

    sensor = Sensor(TABLE, TABLE)
    with pytest.raises(TypeError, match=r"store.*dark.*after the call"):
        update(sensor, X)
    assert sensor.dark is TABLE
    history = [1]
    with pytest.raises(TypeError, match="after the call"):
        lw.fuse(lambda x: history.append(x + 1) or x)(X)
    assert history == [1]


def test_one_array_that_is_given_twice_is_one_object():
    def function(a, b):
        return a * 0 if a is b or b is TABLE else a + b

    fused, other = lw.fuse(function), X + 1
    for a, b in [(X, other), (X, X), (X, other), (X, TABLE)] * 2:
        assert_same(function(a, b), fused(a, b))
    with pytest.raises(ValueError, match="make a new plan"):
        lw.plan(fused, X, X)(X, X)
    assert_same(X + other, lw.plan(lw.fuse(lambda a, b: a + b), X, X)(X, other))


def test_asarray_is_taken_in_a_function_that_has_state():
    assert_fuses(lambda x: np.asarray(x) + np.random.default_rng(0).random(np.array([2000])), X)


def test_type_sees_an_array():
    assert_fuses(lambda x: x + 1 if type(x) is np.ndarray else x, X)
    clock = time.time  # It has state, so the function runs on its real variables.
    assert_fuses(lambda x: x + 1 if clock() and type(x) is np.ndarray else x, X)
    with pytest.raises(TypeError, match="`is` would not see"):
        lw.fuse(lambda x: x + 1 if clock() and x is TABLE else x)(TABLE)


def test_a_table_that_only_gives_its_shape_is_no_input():
    holder = types.SimpleNamespace(table=np.ones(3000), names=np.array(["a"]))
    fused = lw.fuse(lambda x: x * len(holder.table) * holder.names.size)
    assert not runs_again(lambda: fused(X))
    holder.table = np.ones(2)
    assert_same(X * 2, fused(X))


def test_no_argument_is_kept_alive():
    sensor, x = Sensor(X + 1, X + 2), X + 3
    sensor.read(x)
    alive = [weakref.ref(each) for each in (sensor, sensor.dark, x)]
    del sensor, x
    gc.collect()
    assert [each() for each in alive] == [None] * 3


def test_an_interrupt_at_any_moment_leaves_no_trace_open():
    fused = lw.fuse(lambda x, n: x + n)
    fused(X, 0)

    def interrupt(frame, event, _):
        nonlocal countdown
        if (countdown := countdown - 1) == 0:
            raise KeyboardInterrupt

    moment = countdown = 0
    while countdown <= 0:
        countdown = moment = moment + 1
        try:
            sys.setprofile(interrupt)
            fused(X, moment)
            sys.setprofile(None)
        except KeyboardInterrupt:
            pass  # An error in the profiler has turned it off.
        assert_same(X + moment, fused(X, moment))
        assert type(lw.prelu(X, 0.5)) is np.ndarray

"""The answer of a fused function follows Lanewise's rules, and no fault of the tracer's."""

import math
from functools import partial
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import lanewise as lw
from lanewise import reference
from lanewise.ops.fusion.tracer import Tracer
from lanewise.peers.everyday import INPUTS
from lanewise.reference import fusion as rules
from lanewise.testing.oracle import expected_of

X = np.random.default_rng(0).uniform(-4, 4, (5, 131)).astype("float32")
TABLE = np.float32([1e8, 1, -1e8])


def answer(function, *arrays):
    return expected_of(partial(function, *arrays)).arrays[0]


def test_a_broken_tracer_is_caught_even_inside_another_fused_function(monkeypatch):
    inner = lw.fuse(lambda x: 1 - x)
    monkeypatch.setattr(Tracer, "__rsub__", Tracer.__sub__)
    for function in (lambda x: 1 - np.exp(x), lambda x: inner(x) * 2):
        assert expected_of(partial(function, X)).missed((lw.fuse(function)(X),)).all()


@pytest.mark.parametrize(
    "dtype",
    [
        "float32",
        *(pytest.param(t, marks=pytest.mark.slow) for t in ("f2", ml_dtypes.bfloat16, "f8")),
    ],
)
def test_a_last_place_that_grows_is_no_fault(dtype):
    def function(x):
        y = np.tanh(lw.prelu(x, x))
        y += np.exp(x) - np.log(abs(x)) + abs(x) ** 2.4
        return (y * 30_000 % 1 * 6e4 * 6e4).astype("int32"), np.maximum(y * 0, -y * 0).clip(0, 1)

    x = X.astype(dtype)
    results = lw.fuse(function)(x)
    assert [y.tobytes() for y in expected_of(partial(function, x)).arrays] == [
        y.tobytes() for y in results
    ]


def test_a_proposal_two_places_off_is_not_taken():
    nearest = np.exp(X.astype(float)).astype("float32")
    for steps in (2, -2, 1000):
        proposed = (nearest.view("int32") + steps).view("float32")
        assert (rules.elementary(np.exp, [X], proposed) == nearest).all()
    toward_exact = np.where(np.exp(X.astype(float)) > nearest, 1, -1).astype("int32")
    proposed = (nearest.view("int32") + toward_exact).view("float32")
    assert (rules.elementary(np.exp, [X], proposed) == proposed).all()


@pytest.mark.parametrize(
    ("function", "right"),
    [
        (lambda x: x.sum(), 1),
        (lambda x: np.asarray(x)[::-1].sum(keepdims=True), 1),
        (lambda x: np.nansum(np.concatenate([x, x * np.nan])), 1),
        (lambda x: np.mean(x.reshape(3, 1), axis=0), np.float32(1 / 3)),
        (lambda x: TABLE[np.sign(-x + 2 * (x == 1) - 1).astype(int) + 1].sum(), 1),
        (lambda x: lw.cast(x, "float32").sum(), 1),
        (lambda x: np.linalg.norm(np.where(x == 1e8, 2**24, 1).astype(x.dtype), 1), 2**24 + 2),
    ],
)
def test_sums_are_exact(function, right):
    assert answer(function, TABLE) == right


def test_var_is_numpys_formula_on_exact_sums():
    def exact_mean(rows):
        return np.float32([math.fsum(row) for row in rows.tolist()]) / np.float32(131)

    right = exact_mean((X - exact_mean(X)[:, None]) ** 2)
    assert (answer(lambda x: x.var(-1), X) == right).all()
    assert (answer(lambda x: np.std(x, axis=1), X) == np.sqrt(right)).all()


def test_writes_and_views_are_numpys():
    def function(x):
        y = x * 2
        rows = y[1:]
        y[y < 0] += 1
        np.maximum(y[:, 1:], y[:, :-1], out=y[:, 1:])
        first, *_ = rows
        return np.roll(rows, 1, -1) - first

    assert (answer(function, X) == function(X)).all()


CALIBRATION = SimpleNamespace(gain=X[0].copy(), curves={"dark": np.linspace(0, 9, 50, dtype="f4")})


def with_made_arrays(x):
    total = np.zeros(x.shape, np.float32)
    total += x
    table = np.log1p(np.arange(9, dtype=np.float32))
    return np.exp(total) + np.tanh(table[abs(x).astype(int)])


def with_captured_arrays(x):
    return np.exp(CALIBRATION.gain) * x + np.sin(CALIBRATION.curves["dark"][abs(x).astype(int)])


def with_lists(x):
    parts = [x, x * 1e4, x / 3]
    return np.sum(parts, 0) + np.add.reduce(parts) + np.exp(np.float32(x.mean()) + x)


def with_a_table_that_python_reads(x):
    return np.exp(x * float(np.exp(CALIBRATION.gain)[3]) / 50)


@pytest.mark.parametrize(
    "function", [with_made_arrays, with_captured_arrays, with_lists, with_a_table_that_python_reads]
)
def test_a_right_function_is_not_accused(function):
    assert not expected_of(partial(function, X)).missed((lw.fuse(function)(X),)).any()


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_the_quick_sum_is_the_exact_one(dtype):
    ties = [[1, 2.0**-24, 2.0**-100], [1, 2.0**-24, -(2.0**-100)], [-0.0, -0.0, -0.0]]
    for x in (X.astype(dtype), np.array(ties, dtype)):
        for axis in (None, 0, -1):
            assert rules.total(x, axis).tobytes() == reference.reduce_sum(x, axis).tobytes()


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(function, id=function.__name__, marks=[pytest.mark.slow] * bool(number % 20))
        for number, function in enumerate(INPUTS)
    ],
)
def test_an_everyday_function_gives_the_oracles_answer(function):
    arguments = INPUTS[function](np.random.default_rng(0), 6000)
    results = function(*arguments)
    results = results if isinstance(results, tuple) else (results,)
    expected = expected_of(partial(function, *arguments))
    assert expected.fits(results) and not expected.missed(results).any()

"""A fused function as an operator: its numbers, what it captures, `out`, plans and errors."""

import functools
import math
import pickle
import subprocess
import sys
import types
from collections import namedtuple

import numpy as np
import pytest
from fuse.programs import assert_fuses
from ops.judge import assert_same

import lanewise as lw
from lanewise.runtime.cpu import CpuBackend

X = np.linspace(-3, 3, 40, dtype="float32")
SCALE = 2.0


@lw.fuse
def scaled(x, shift=0.0):
    return x * SCALE + shift


def thrice(function, *arguments, **keywords):
    """By the third call, everything that can be cached is."""
    return [function(*arguments, **keywords) for _ in range(3)][-1]


def test_new_numbers_compile_nothing(monkeypatch):
    def function(x, gain, seed, top):
        y = lw.normal(x * (gain * 2) + math.sqrt(gain), gain, seed=seed + 1)
        return lw.prelu(y, gain / 10, max=top)

    fused = assert_fuses(function, X, 1.5, 1, 4.0)
    monkeypatch.setattr(CpuBackend, "load", None)
    for numbers in (2.0, 2, 5.0), (0.1, 2**60, 0.5), (0.1, 2**60, 0.5), (3.0, 2**60, 0.5):
        assert_same(function(X, *numbers), thrice(fused, X, *numbers))


def test_python_branches_on_numbers_and_shapes():
    def function(x, n):
        return x + n if n > 0 else x / len(x)

    fused = lw.fuse(function)
    for x, n in (X, 1), (X, -1), (X[:39], -1), (X, 1.0), (X.astype("int8"), 1):
        assert_same(function(x, n), thrice(fused, x, n))
        assert_same(function(x, n), thrice(fused, n=n, x=x))


def test_python_branches_on_types():
    def function(x, dark):
        peak = lw.reduce_max(x) + 1
        y = x - dark if isinstance(dark, np.ndarray) else x * dark
        return y + peak if np.isscalar(peak) else y, peak * 2

    for dark in X[::-1], 3.0:
        for expected, actual in zip(function(X, dark), lw.fuse(function)(X, dark), strict=True):
            assert_same(np.asarray(expected), actual)


def test_a_number_that_is_clipped_keeps_its_own_type():
    assert_fuses(lambda top: np.clip(100, None, top) * 3, np.uint8([200, 7]))
    assert_fuses(lambda x: np.clip(0.1, x, None), X)


def test_a_keyword_default_does_not_go_stale():
    def function(x, *, gain=2.0):
        return x * gain

    fused = lw.fuse(function)
    assert_same(X * 2, thrice(fused, X))
    function.__kwdefaults__["gain"] = 3.0
    assert_same(X * 3, thrice(fused, X))


def test_a_fused_method_has_plans():
    class Sensor:
        @lw.fuse
        def read(self, x):
            return x + 1

    assert_same(X + 1, lw.plan(Sensor().read, X)(X))


def test_a_global_scale_may_be_computed():
    def function(x):
        return lw.dequantize(lw.quantize(x, "nvfp4", global_scale=100 / lw.reduce_max(x)))

    assert_fuses(function, X)


def test_a_call_that_can_only_repeat_itself_is_not_traced():
    thrice(scaled, X, 1.0)
    called = []
    sys.setprofile(lambda frame, event, _: called.append(frame.f_code.co_name))
    try:
        y = scaled(X, 1.0)
    finally:
        sys.setprofile(None)
    assert "scaled" not in called
    assert_same(X * 2 + 1, y)


@pytest.mark.parametrize("through_plan", [False, True])
def test_nothing_that_it_captures_goes_stale(monkeypatch, through_plan):
    table, settings, entries, number = np.ones(40, "float32"), types.SimpleNamespace(k=1), [1], 1

    def helper(x):
        return x * number

    @functools.wraps(scaled)
    def wrapper(x):
        return scaled(x, entries[0])

    def holder():
        pass

    holder.k = 1

    functions = [
        lambda x: x * SCALE,
        lambda x: x * number,
        lambda x: helper(x),
        lambda x: x * table,
        lambda x: table.sum() * x,
        lambda x: x * settings.k,
        lambda x: x * entries[0],
        lambda x, given=entries: x * given[0],
        lambda x: scaled(x),
        lambda x: wrapper(x),
        lambda x: x * [holder][0].k,
    ]
    fused = [lw.plan(lw.fuse(f), X) if through_plan else lw.fuse(f) for f in functions]
    before = [thrice(each, X) for each in fused]
    table[:] = settings.k = entries[0] = number = holder.k = 3
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    for function, each, old in zip(functions, fused, before, strict=True):
        assert_same(function(X), each(X))
        assert (old != each(X)).all()


def test_a_variable_may_be_assigned_after_the_first_call():
    function = lw.fuse(lambda x, uses_it: x * later if uses_it else x + 1)
    assert_same(X + 1, function(X, False))
    later = 2
    assert_same(X * 2, function(X, True))


def test_a_missing_seed_or_a_generator_gives_new_noise_each_call():
    noisy = lw.fuse(lambda x, seed: x + lw.normal(samples=x.shape, seed=seed))
    assert (thrice(noisy, X, None) != noisy(X, None)).all()
    ours, theirs = np.random.default_rng(1), np.random.default_rng(1)
    plan = lw.plan(noisy, X, ours)
    assert plan.passes == ("normal", "add")
    for y in noisy(X, ours), plan(X), plan(X):
        assert_same(noisy.__wrapped__(X, theirs), y)


def test_results_are_new_arrays_in_the_functions_own_container():
    pair = namedtuple("pair", "first second")
    y = lw.fuse(lambda x: pair(x, x))(X)
    assert isinstance(y, pair)
    assert_same((X, X), tuple(y))
    assert not np.shares_memory(X, y.first) and not np.shares_memory(*y)
    out = np.empty_like(X)
    (same,) = lw.fuse(lambda x: (x * 2.0 + 1.0,))(X, out=(out,))
    assert same is out


def test_results_may_be_nested_among_constants():
    fused = lw.fuse(lambda x, n: {"sum": x + n, "rest": [(x * 2, n * 2), None]})
    for n in 1, 1, 2, 3, 4:
        y = fused(X, n)
        assert_same((X + n, X * 2), (y["sum"], y["rest"][0][0]))
        assert (y["rest"][0][1], y["rest"][1]) == (n * 2, None)
    assert fused(X + 1, 4, out=y) is y
    assert_same((X + 1) * 2, y["rest"][0][0])
    with pytest.raises(ValueError, match="out must have the form"):
        fused(X, 4, out={"sum": X.copy()})


def test_a_result_may_be_quantized():
    def function(x, scheme):
        return lw.quantize(x * 3, scheme)

    fused, x = lw.fuse(function), X.reshape(2, 20)
    expected, plan = function(x, "int8"), lw.plan(fused, x, "int8")
    out = plan.allocate()
    assert plan(x, out=out) is out
    for q in thrice(fused, x, "int8"), out:
        assert (type(q), q.scheme, q.shape) == (lw.Quantized, expected.scheme, expected.shape)
        assert_same((expected.codes, expected.scales), (q.codes, q.scales))
    with pytest.raises(ValueError, match="out must have the form"):
        fused(x, lw.Scheme("int8", (1, 32)), out=out)


def test_augmented_assignment_keeps_the_type_and_reaches_every_name():
    def function(x):
        y = x * 2
        alias = y
        y += np.float64(0.1)
        return alias

    assert assert_fuses(function, X)(X).dtype == "float32"


def test_augmented_assignment_tells_a_scalar_from_an_array_with_no_axes():
    def function(x):
        array = lw.reduce_max(x)
        scalar = array + 1
        array *= np.float64(0.1)
        scalar *= np.float64(0.1)
        return x * array, x * scalar

    assert_fuses(function, X)


def test_a_bound_of_clip_may_lie_beyond_the_type():
    """NumPy allows this since 2.1, so the expected values are written out."""
    clipped = lw.fuse(lambda x: (x.clip(max=300), x.clip(min=-5), np.clip(x, -5, 300)))
    results = clipped(np.uint8([0, 7, 255]))
    assert [(y.dtype, y.tolist()) for y in results] == [(np.uint8, [0, 7, 255])] * 3


@pytest.mark.parametrize("is_restored", [False, True])
@pytest.mark.parametrize(
    "view",
    [
        np.asarray,
        np.flip,
        memoryview,
        lambda x: np.broadcast_to(x, (3, len(x))),
        lambda x: np.lib.stride_tricks.sliding_window_view(x, 3).T,
        lambda x: np.lib.stride_tricks.sliding_window_view(x, 3)[::-1].T,
    ],
)
def test_an_array_that_changes_after_its_use_gives_the_values_that_it_had(is_restored, view):
    def function(x):
        weights = np.arange(8, dtype="float32")
        used = view(weights)
        y = x * used
        weights[5] = 20
        if is_restored:
            y = y * used
            weights[5] = 5
        return y

    assert_fuses(function, np.ones((3, 1), "float32"))


def test_out_may_overlap_an_input():
    x = X.copy()
    assert scaled(x, 1.0, out=x) is x
    assert_same(X * 2 + 1, x)
    scaled(x[:-1], 1.0, out=x[1:])
    assert_same((X[:-1] * 2 + 1) * 2 + 1, x[1:])
    with pytest.raises(TypeError, match="out has type float64"):
        scaled(X, out=np.empty(40))


def test_empty_arrays():
    assert_fuses(lambda x: (lw.poisson(x + 1, seed=1) * 2, x > 0), np.empty((0, 3)))


def test_a_plan_takes_new_numbers_and_pickles():
    plan = pickle.loads(pickle.dumps(lw.plan(scaled, lw.Spec(40, "float32"), 1.0)))
    assert isinstance(plan, lw.Plan)
    assert plan.output == lw.Spec(40, "float32")
    assert "multiply, add" in repr(plan)
    assert_same(X * 2 + 1, plan(X))
    assert_same(X * 2 + 5, plan(X, shift=5, out=plan.allocate()))
    with pytest.raises(ValueError, match="the plan was made for"):
        plan(X[1:])
    with pytest.raises(ValueError, match="make a new plan"):
        plan(X, shift=np.float64(5))


def in_place(x):
    x += 1
    return x


REFUSED = {
    "np.where": lambda x: x if x > 0 else -x,
    "np.maximum": lambda x: max(x, 0),
    "the ufunc spacing": lambda x: np.spacing(x),
    "call np.sort": lambda x: np.sort(x),
    "NumPy's function": lambda x: math.exp(x),
    "reads its values": lambda x: np.asarray_chkfinite(x),
    "give np.add signature=": lambda x: np.add(x, 1, signature="dd->d"),
    "plain number": lambda x: lw.prelu(x, 0.1, max=x),
    "pass out=": lambda x: lw.cast(x, "float32", out=X.copy()),
    "in place": in_place,
}


@pytest.mark.parametrize("advice", REFUSED)
def test_anything_else_is_refused_at_the_users_line(advice):
    function = REFUSED[advice]
    line = function.__code__.co_firstlineno + (function is in_place)
    with pytest.raises(TypeError, match=rf"test_calls.py:{line}: .*{advice}"):
        lw.fuse(function)(X)


def raising_on_division(x):
    with np.errstate(divide="raise"):
        return 1 / x


@pytest.mark.parametrize(
    "attempt",
    [
        float,
        bool,
        np.sort,
        pickle.dumps,
        raising_on_division,
        lambda g: f"{g:.1f}",
        lambda g: {2.0: 1}[g + 1],
        lambda g: g * 1j,
        lambda g: g.astype("U8"),
        lambda g: g * np.ma.masked_less(X, 0),
        lambda g: getattr(g, "__dlpack__", None),
    ],
)
def test_a_refusal_that_is_caught_still_fails_the_call(attempt):
    @lw.fuse
    def function(x, g):
        try:
            attempt(g)
        except BaseException:
            return x + 1
        return x

    with pytest.raises((TypeError, ValueError)):
        function(X, np.array(1.0))


def test_an_array_is_iterable_unless_it_has_no_axes():
    for g in X, np.array(2.0):
        assert_fuses(lambda x, g: x * g if np.iterable(g) else x - g, X, g)


def test_a_plan_tells_a_literal_exponent_from_an_equal_argument():
    plan = lw.plan(lw.fuse(lambda x, gain: (x * gain) ** 2 + np.power(abs(x), 0.5)), X, 3)
    assert_same((X * 2) ** 2 + np.sqrt(abs(X)), plan(X, gain=2))
    plan = lw.plan(lw.fuse(lambda x, p: (x * 2) ** (p + 1)), X, 2)
    assert_same((X * 2) ** 2, plan(X, p=1))


def test_other_mistakes():
    leaked = []
    with pytest.raises(TypeError, match="must return an array"):
        lw.fuse(leaked.append)(X)
    with pytest.raises(TypeError, match="cannot return a set"):
        lw.fuse(lambda x: (x + 1, {3}))(X)
    with pytest.raises(TypeError, match=r"np\.matrix"):
        scaled(X.reshape(1, -1).view(np.matrix))
    with pytest.raises(TypeError, match="outside the call"):
        leaked[0] + 1
    with pytest.raises(TypeError, match="complex"):
        scaled(X.astype("complex64"))
    with pytest.raises(TypeError, match=r"x .* masked"):
        scaled(np.ma.masked_less(X, 0))
    with pytest.raises(ValueError, match="do not broadcast"):
        scaled(X, X[1:])
    with pytest.raises(TypeError, match="parameter out"):
        lw.fuse(lambda x, out: x)
    with pytest.raises(ValueError, match=r"at most .* numbers"):
        lw.fuse(lambda x: functools.reduce(lambda y, n: y + n, range(50_000), x))(X)


def test_a_function_may_have_many_numbers_and_arrays():
    def function(frames):
        return functools.reduce(lambda y, n: y + n, range(600), sum(frames))

    assert_fuses(function, [X + n for n in range(100)])


def test_importing_lanewise_does_not_load_the_tracer():
    script = "import lanewise, sys; assert 'lanewise.ops.fusion' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)

"""`Generator` against NumPy's: signatures, results, errors, state, and use in fused functions."""

import copy
import inspect
import pickle
from fractions import Fraction

import numpy as np
import pytest
from ops.judge import assert_same, mostly_slow
from scipy import stats

import lanewise as lw
from lanewise.export import export

ROW = np.array([1.0, 2.0, 3.0])
CALLS = {
    "poisson": [(), (3,), (ROW,), (ROW, (2, 3)), (2.5, 4)],
    "binomial": [(9, 0.5), (9.7, 0.5), ([1, 2, 3], 0.5), ([1.0, 2.0], 0.5), (9, ROW / 4, (2, 3))],
    "normal": [(), (1, 2), (np.float32(1),), (np.array(1.0),), (0, 1, ()), (0, 1, (0, 2))],
    "uniform": [(), (ROW[:, None], 5, (3, 4)), (ROW.astype("float32"), 5)],
    "gamma": [(2,), (Fraction(1, 2),), (np.ones((3, 4)).T,), (ROW, ROW[:, None]), (0.5, 2, [2, 2])],
    "exponential": [(), (ROW,), (2, 5)],
    "random": [(), (3,), ((2, 2), np.float32), (None, "float32")],
    "standard_normal": [(), (3, "f4")],
    "standard_gamma": [(2,), (ROW, None, np.float32)],
    "standard_exponential": [(), (3, np.float32, "inv")],
}
ERRORS = [
    ("poisson", -1.0),
    ("poisson", [1, np.nan]),
    ("poisson", 1e19),
    ("binomial", -1, 0.5),
    ("binomial", 3, [0.5, 1.5]),
    ("normal", 0, -1.0),
    ("normal", 0, -0.0),
    ("uniform", 2.0, 1.0),
    ("uniform", 0.0, np.inf),
    ("gamma", -1.0),
    ("gamma", 1.0, -ROW),
    ("exponential", -1.0),
]
MISUSES = [
    ("binomial", ROW, 0.5),
    ("normal", ROW, 1, 2),
    ("normal", ROW[:, None], 1, 3),
    ("normal", 0, 1, -1),
    ("normal", 0, 1, 2.0),
    ("normal", 1j),
    ("random", 2, "int32"),
    ("random", 2, "float64", np.zeros(3)),
    ("random", None, "float32", np.zeros(3)),
]


def both():
    return lw.Generator(1), np.random.default_rng(1)


def kind(result):
    return (
        type(result),
        np.asarray(result).dtype,
        np.shape(result),
        np.isfortran(np.asarray(result)),
    )


@pytest.mark.parametrize("method", mostly_slow(CALLS, "normal", "random"))
def test_results_have_numpys_types_and_shapes(method):
    ours, theirs = (getattr(each, method) for each in both())
    for arguments in CALLS[method] * 2:
        assert kind(ours(*arguments)) == kind(theirs(*arguments)), arguments


@pytest.mark.parametrize("method", CALLS)
def test_signatures_are_numpys(method):
    ours, theirs = (getattr(each, method) for each in both())
    if theirs.__doc__.lstrip().startswith(method):
        stated = theirs.__doc__.strip().partition("\n")[0].replace("np.float64", "0")
        names = [x.partition("=")[0].strip() for x in stated[len(method) + 1 : -1].split(",")]
    else:
        names = list(inspect.signature(theirs).parameters)
    assert list(inspect.signature(ours).parameters) == names


@pytest.mark.slow
@pytest.mark.parametrize("call", ERRORS + MISUSES, ids=str)
def test_errors_are_numpys(call):
    errors = []
    for generator in both():
        with pytest.raises((TypeError, ValueError, OverflowError)) as caught:
            getattr(generator, call[0])(*call[1:])
        errors.append(caught.value)
    assert type(errors[0]) is type(errors[1])
    if any(call is each for each in ERRORS):
        assert str(errors[0]).split()[:2] == str(errors[1]).split()[:2]


def test_parameters_are_checked_even_for_no_draw():
    for generator in both():
        assert generator.poisson(1, size=0).shape == (0,)
        with pytest.raises(ValueError, match="lam < 0"):
            generator.poisson(-1, size=0)


@pytest.mark.slow
def test_nan_and_infinity_pass_where_numpy_lets_them():
    odd = np.resize([np.nan, np.inf, 0], 300)
    for method in "gamma", "exponential":
        np.testing.assert_array_equal(*(getattr(each, method)(odd) for each in both()))
    assert np.isnan(lw.Generator().normal(0, np.nan))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "arguments", "law"),
    [
        ("exponential", (3,), stats.expon(scale=3)),
        ("gamma", (0.5, 3), stats.gamma(0.5, scale=3)),
        ("normal", (1, 3), stats.norm(1, 3)),
        ("uniform", (1, 3), stats.uniform(1, 2)),
    ],
)
def test_arrays_and_single_numbers_follow_their_distribution(method, arguments, law):
    draw = getattr(lw.Generator(3), method)
    assert stats.kstest(draw(*arguments, 10**6), law.cdf).pvalue > 1e-3
    assert stats.kstest([draw(*arguments) for _ in range(20_000)], law.cdf).pvalue > 1e-3


def test_each_call_takes_the_next_seed():
    rng, plain = both()
    for size in (None, None, None, 5, 5, None):
        expected = lw.normal(samples=size or (), seed=plain, dtype="float64")
        assert np.array_equal(rng.normal(size=size), expected)
    out = np.empty(7, "float32")
    assert rng.random(dtype="float32", out=out) is out
    assert_same(lw.uniform(samples=7, seed=plain), out)
    assert rng.integers(2**62) == plain.integers(2**62)


def test_size_broadcasts_the_parameters():
    column = ROW[:, None] * 100
    expected = lw.Generator(1).normal(np.tile(column, (2, 1, 50)))
    assert_same(expected, lw.Generator(1).normal(column, size=(2, 3, 50)))


def test_pickling_copying_and_spawning():
    rng = lw.Generator(np.random.MT19937(1))
    rng.normal()
    twins = pickle.loads(pickle.dumps(rng)), copy.deepcopy(rng)
    assert {(type(x), x.normal()) for x in twins} == {(lw.Generator, rng.normal())}
    assert copy.copy(rng).bit_generator is rng.bit_generator
    state, first = rng.bit_generator.state, rng.normal()
    rng.bit_generator.state = state
    assert rng.normal() == first
    children = rng.spawn(2)
    assert {type(x) for x in children} == {lw.Generator}
    assert children[0].normal() != children[1].normal()


class Named(lw.Generator):
    pass


def test_a_subclass_keeps_its_attributes():
    rng = Named(1)
    rng.name = "dark"
    assert copy.deepcopy(rng).name == "dark"


def test_scipy_and_numpys_own_methods_take_it():
    rng, twin = lw.Generator(1), lw.Generator(1)
    assert np.random.default_rng(rng) is rng
    assert_same(twin.standard_normal(9), stats.norm.rvs(size=9, random_state=rng))
    assert rng.choice(3, size=4, p=[0, 1, 0]).tolist() == [1] * 4
    assert rng.multivariate_normal([0, 0], np.eye(2), 5).shape == (5, 2)


def exposure(light, rng):
    electrons = rng.poisson(light) + rng.poisson(2.0, light.shape)
    rows = rng.normal(np.zeros((1, 1)), 2, (len(light), 1))
    return electrons + rows + rng.normal(0, 3, light.shape)


def test_a_fused_function_draws_what_the_plain_one_does():
    light, fused = np.full((300, 400), 20.0), lw.fuse(exposure)
    plain, traced = lw.Generator(1), lw.Generator(1)
    for _ in range(3):
        assert_same(exposure(light, plain), fused(light, traced))
    with pytest.raises(ValueError, match="lam"):
        fused(-light, traced)


def test_a_fused_function_may_draw_with_no_array_or_one_number():
    def noise(rng):
        return rng.normal(size=(4, 5)) * 2

    def jittered(x, rng):
        gain = 1 + rng.normal(0, 0.01) / 2
        return x * gain + rng.normal(size=x.shape).astype(x.dtype) * (
            2 if rng.random() < 0.5 else 3
        )

    for function, given in (noise, ()), (jittered, (ROW.astype("float32"),)):
        plain, traced, fused = lw.Generator(1), lw.Generator(1), lw.fuse(function)
        for _ in range(4):
            assert_same(function(*given, plain), fused(*given, traced))
    with pytest.raises(TypeError, match=r"give size=\(\)"):
        lw.fuse(lambda x, rng: rng.normal(x.sum()))(ROW, traced)


@pytest.mark.parametrize("size", [None, 3])
def test_no_plan_or_export_keeps_a_draw(size):
    rng = lw.Generator(1)

    @lw.fuse
    def fused(x):
        return x + rng.normal(size=size)

    plan = lw.plan(fused, ROW)
    assert (plan(ROW) != plan(ROW)).all()
    with pytest.raises(ValueError, match="same noise for ever"):
        export([fused], "avx2", "float64", shape=(3,))


@pytest.mark.slow
def test_arrays_of_other_libraries():
    da, torch, xr = map(pytest.importorskip, ("dask.array", "torch", "xarray"))
    p = np.linspace(0, 1, 60).reshape(6, 10)
    expected = lw.Generator(1).binomial(9, p)
    assert_same(expected, lw.Generator(1).binomial(9, torch.from_numpy(p)).numpy())
    assert_same(expected, lw.Generator(1).binomial(9, da.from_array(p, 4)).compute())
    assert lw.Generator(1).binomial(9, xr.DataArray(p, dims=("y", "x"))).dims == ("y", "x")
    spread = lw.Generator(1).binomial(9, da.from_array(p[:, :1], 4), (2, 6, 7)).compute()
    assert_same(lw.Generator(1).binomial(9, p[:, :1], (2, 6, 7)), spread)
    rng = lw.Generator(1)
    compiled = torch.compile(lambda x: rng.binomial(9, x) * 1, backend="eager")
    first, second = (compiled(torch.from_numpy(p)).numpy() for _ in range(2))
    assert_same(expected, first)
    assert (first != second).any()

"""`uniform` and `gamma`: their definitions, their distributions and their extremes."""

import numpy as np
import pytest
from ops.judge import DEFAULT_TARGET, assert_same, mostly_slow
from poisson.probe import TARGETS, on

import lanewise as lw
from lanewise import reference
from lanewise.peers.base import Call
from lanewise.testing.families.sampling import any_draws

SHAPES = 10 ** np.random.default_rng(0).uniform([[-3], [-1]], [[15], [1]], (2, 20_001))


def rejections(operator, sample, *parameters):
    call = Call(operator, tuple(np.full(sample.shape, float(x)) for x in parameters), {})
    call.options["dtype"] = sample.dtype
    return list(any_draws(call).rejections(sample))


@pytest.mark.parametrize("dtype", mostly_slow(["float64", "float32"], "float64"))
@pytest.mark.parametrize("target", TARGETS)
def test_every_target_gives_the_defined_draws(target, dtype):
    options = {"seed": 2**63 + 1, "stream": 7, "offset": 2**40 + 1, "dtype": dtype}
    with on(target):
        gamma, uniform = lw.gamma(SHAPES, 2.5, **options), lw.uniform(-SHAPES, 2.5, **options)
    assert reference.gamma_accepts(gamma, SHAPES, 2.5, **options).all()
    assert_same(reference.uniform(-SHAPES, 2.5, **options), uniform)
    with on(*DEFAULT_TARGET):
        assert_same(gamma, lw.gamma(SHAPES, 2.5, **options))


def test_the_tolerance_of_gamma_is_tight():
    shapes = SHAPES[SHAPES > 2]
    draws = lw.gamma(shapes, seed=1)
    assert reference.gamma_accepts(draws * (1 + 1e-13), shapes, seed=1).mean() < 0.01


@pytest.mark.parametrize("shape", mostly_slow([1e-3, 0.3, 1 - 2**-53, 1, 2.5, 40, 1e15], 1e-3, 1))
def test_gamma_follows_its_distribution(shape):
    assert not rejections("gamma", lw.gamma(np.full(2**17, float(shape)), 3, seed=4), shape, 3)


@pytest.mark.slow
def test_gamma_rejects_just_the_right_attempts():
    """Rejection moves under 5% of the draws, so its faults need far more of them to show."""
    edges, count = np.geomspace(1e-6, 14, 40), 2**25
    seen, _ = np.histogram(lw.gamma(1, samples=count, seed=1, dtype="float64"), edges)
    expected = -np.diff(np.exp(-edges)) * count
    assert (abs(seen - expected) < 4.5 * np.sqrt(expected) + 1).all()


def test_a_huge_shape_reaches_every_float_near_its_mean():
    eighths = (lw.gamma(np.full(10_000, 1e15), seed=1) * 8).astype("int64")
    assert np.bincount(eighths % 16).min() > 500


def test_a_gamma_draw_depends_on_its_own_index_and_shape_alone():
    whole = lw.gamma(SHAPES, seed=3)
    tile = lw.Tile((1, 77), SHAPES.shape)
    assert_same(whole[1:, 77:900], lw.gamma(SHAPES[1:, 77:900], seed=3, tile=tile))
    raised = lw.gamma(np.where(SHAPES < 1, 5, SHAPES), seed=3)
    assert_same(whole[SHAPES >= 1], raised[SHAPES >= 1])
    in_place = SHAPES.copy()
    assert_same(whole, lw.gamma(in_place, seed=3, out=in_place))


def test_gamma_at_the_ends_of_its_range():
    shapes = np.repeat([[0.0], [-0.0], [5e-324], [1e-300], [1e300], [1.7e308]], 500, axis=1)
    assert (lw.gamma(shapes, seed=1) == np.where(shapes < 1, 0, shapes)).all()
    assert not lw.gamma(SHAPES, 0, seed=1).any()


@pytest.mark.parametrize("dtype", mostly_slow(["float32", "float64"], "float32"))
def test_uniform_never_reaches_high_and_gives_each_value_its_share(dtype):
    step = np.finfo(dtype).eps
    draws = lw.uniform(1, float(1 + 4 * step), samples=40_000, seed=1, dtype=dtype)
    assert np.bincount(((draws - 1) / step).astype(int)) == pytest.approx([10_000] * 4, abs=400)
    assert (lw.uniform(3, 3, samples=99, dtype=dtype) == 3).all()
    assert not rejections("uniform", lw.uniform(samples=2**17, seed=1, dtype=dtype), 0, 1)


@pytest.mark.parametrize(
    ("operator", "first", "second", "message"),
    [
        (lw.gamma, [1, -1.0], 1, r"shape\[1\] is -1.0, but a shape must be finite"),
        (lw.gamma, [1, np.nan], 1, r"shape\[1\] is nan"),
        (lw.gamma, [1, np.inf], 1, r"shape\[1\] is inf"),
        (lw.gamma, [1, 1.0], -2, "scale is -2"),
        (lw.uniform, [0, 3.0], 2, r"low\[1\] is 3.0 and high is 2, but high - low must be"),
        (lw.uniform, [0, -1e308], 1e308, "greatest float64"),
        (lw.uniform, [0, np.nan], 2, r"low\[1\] is nan"),
    ],
)
def test_invalid_parameters_are_refused_before_anything_is_written(
    operator, first, second, message
):
    out = np.full(2, 77.0)
    with pytest.raises(ValueError, match=message):
        operator(first, second, out=out)
    assert (out == 77).all()


def test_distributions_are_independent_under_one_seed():
    given = {"samples": 2**16, "seed": 1}
    draws = [lw.poisson(99, **given), lw.binomial(999, 0.5, **given), lw.normal(**given)]
    draws += [lw.uniform(**given), lw.gamma(99, **given), np.log(lw.gamma(0.2, **given) + 1e-30)]
    correlations = np.corrcoef(draws) - np.eye(6)
    assert abs(correlations[:4]).max() < 5 / 2**8


@pytest.mark.slow
def test_gamma_decides_attempts_near_the_bound_as_defined():
    """Among this many, thousands of attempts are too near it for the float32 screen."""
    shapes = np.random.default_rng(0).uniform(0, 1.5, 1_000_000)
    assert reference.gamma_accepts(lw.gamma(shapes, seed=2), shapes, seed=2).all()


@pytest.mark.parametrize(
    ("draw", "first", "second"),
    [
        (lw.normal, 10**9, 1),
        (lw.normal, -(2.0**26), -1.0),
        (lw.normal, 0, 1e-60),
        (lw.normal, 1e300, 1e299),
        (lw.uniform, 1.7e9, 1.7e9 + 60),
    ],
)
def test_numbers_whose_noise_float32_would_lose_need_a_type(draw, first, second):
    for call in draw, lambda *numbers: lw.plan(draw, *numbers):
        with pytest.raises(ValueError, match="pass dtype='float64'"):
            call(first, second)
    assert len(np.unique(draw(first, second, samples=50, seed=1, dtype="float64"))) == 50


def test_numbers_with_no_spread_or_enough_of_it_stay_float32():
    assert lw.normal(2**40, 0) == lw.uniform(2**40, 2**40) == np.float32(2**40)
    assert lw.normal(1e6, 1).dtype == lw.uniform(-1e9, 1e9).dtype == "float32"

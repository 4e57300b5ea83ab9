"""The false-alarm rate of the tests on outside samplers."""

import numpy as np
import pytest
from testing.judging import assert_caught, judge

from lanewise.formats import format_of
from lanewise.testing.definition.cases import Audience, Sweep
from lanewise.testing.families import DEFINITIONS, statistics
from lanewise.testing.session import MOST_IMPLEMENTATIONS


@pytest.mark.slow
def test_a_whole_run_stays_under_one_false_alarm_in_ten_thousand():
    samplers = [each for each in DEFINITIONS.values() if each.is_random]
    sweeps = [
        (x, Sweep(x.name, type, Audience("user"), {}, 0, True))
        for x in samplers
        for type in x.types
    ]
    samples = 2 * sum(1 for sampler, sweep in sweeps for _ in sampler.cases(sweep))
    assert MOST_IMPLEMENTATIONS * samples * statistics.FALSE_ALARM <= 1e-4


def draws_of(name, sample, *parameters, seed=0):
    given = tuple(np.full(sample.shape, float(x)) for x in parameters)
    return statistics.Draws((sample,), statistics.LAWS[name], given, format_of(sample.dtype), seed)


@pytest.mark.parametrize(
    ("name", "parameters", "dtype"),
    [
        ("poisson", [0.01], "int64"),
        ("poisson", [7], "int64"),
        ("poisson", [1e9], "int64"),
        ("poisson", [4096], "float16"),
        ("binomial", [30, 0.9], "int64"),
        ("gamma", [1e-3, 1], "float32"),
        ("gamma", [1e9, 2], "float64"),
        ("uniform", [-1, 3], "float32"),
    ],
)
def test_right_samples_are_rejected_no_more_often_than_stated(name, parameters, dtype, monkeypatch):
    """At a level high enough to see: eight tests of 1% each."""
    monkeypatch.setattr(statistics, "LEVEL", 0.01)
    rng, rejected = np.random.default_rng(0), 0
    for seed in range(200):
        sample = getattr(rng, name)(*parameters, 500).astype(dtype)
        rejected += draws_of(name, sample, *parameters, seed=seed).missed((sample,)).any()
    assert 0 < rejected <= 16


def normal_stand_in(rng, size):
    return np.rint(rng.normal(65, 60.775**0.5, size)).astype("int64")


def cube_of_normal(rng, size):
    """Wilson and Hilferty's approximation, which is Marsaglia and Tsang's without rejection."""
    return abs(2 / 3 * (1 + rng.normal(size=size) / 6**0.5) ** 3)


FAULTS = [
    ("normal", (0, 1), lambda rng, size: rng.normal(0.02, 1, size), "mean"),
    ("normal", (0, 1), lambda rng, size: rng.normal(0, 1.02, size), "variance"),
    ("normal", (0, 1), lambda rng, size: np.tile(rng.normal(size=size // 2), 2), "independent"),
    ("normal", (0, 1), lambda rng, size: rng.uniform(-(3**0.5), 3**0.5, size), "distribution"),
    ("normal", (0, 1), lambda rng, size: rng.normal(size=size).clip(-3.4, 3.4), "far tails"),
    ("binomial", (1000, 0.065), normal_stand_in, "distribution"),
    ("binomial", (1000, 0.065), lambda rng, size: rng.poisson(65, size), "variance"),
    ("binomial", (100, 0.3), lambda rng, size: rng.binomial(101, 0.3, size), "mean"),
    ("binomial", (10**7, 0.3), lambda rng, size: rng.binomial(10**7, 0.3, size) & -2, "residues"),
    ("gamma", (1, 1), cube_of_normal, "distribution"),
    ("gamma", (12, 3), lambda rng, size: rng.gamma(12, 3.03, size), "mean"),
    ("gamma", (0.01, 1), lambda rng, size: rng.gamma(0.01, 1, size).clip(1e-38), "distribution"),
    ("uniform", (0, 1), lambda rng, size: rng.integers(256, size=size) / 256, "far tails"),
    ("uniform", (0, 1), lambda rng, size: rng.random(size) * 1.001, "likely"),
]


@pytest.mark.parametrize(("name", "parameters", "sampler", "named"), FAULTS)
def test_a_fault_is_named(name, parameters, sampler, named):
    sample = sampler(np.random.default_rng(5), 2**17)
    rejections = draws_of(name, sample, *parameters).rejections(sample)
    assert any(named in each.expected for each in rejections)


@pytest.mark.slow
def test_check_judges_a_users_samplers():
    def binomial(n, p, seed):
        if np.isnan(n).any():
            raise ValueError("n is NaN")
        return np.random.default_rng(seed).binomial(n.astype("int64"), p.astype("float64"))

    def gamma_that_forgets_small_shapes(shape, scale, seed):
        return np.random.default_rng(seed).gamma(np.maximum(shape, 0.5), scale).astype(shape.dtype)

    assert judge("binomial", binomial, dtype="float32").status == 0
    report = judge("gamma", gamma_that_forgets_small_shapes, dtype="float32", only="distribution")
    assert_caught(report, "value", "gamma distribution")

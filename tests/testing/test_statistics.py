"""The false-alarm rate of the tests on outside samplers."""

import numpy as np
import pytest

from lanewise.formats import format_of
from lanewise.testing.definition import randomness
from lanewise.testing.definition.cases import Audience, Sweep
from lanewise.testing.families import DEFINITIONS
from lanewise.testing.families.poisson import statistics
from lanewise.testing.session import MOST_IMPLEMENTATIONS


def test_a_whole_run_stays_under_one_false_alarm_in_ten_thousand():
    poisson = DEFINITIONS["poisson"]
    sweeps = (Sweep("poisson", each, Audience("user"), {}, 0, True) for each in poisson.types)
    samples = 2 * sum(1 for sweep in sweeps for _ in poisson.cases(sweep))
    assert MOST_IMPLEMENTATIONS * samples * randomness.FALSE_ALARM <= 1e-4


@pytest.mark.parametrize(
    ("rate", "dtype"), [(0.01, "int64"), (7, "int64"), (1e9, "int64"), (4096, "float16")]
)
def test_right_samples_are_rejected_no_more_often_than_stated(rate, dtype, monkeypatch):
    """At a level high enough to see: seven tests of 1% each."""
    for module in (statistics, randomness):
        monkeypatch.setattr(module, "LEVEL", 0.01)
    rng, rates, rejected = np.random.default_rng(0), np.full(500, float(rate)), 0
    for seed in range(200):
        counts = rng.poisson(rates).astype(dtype)
        sample = statistics.PoissonDraws((counts,), rates, format_of(dtype), seed)
        rejected += sample.missed((counts,)).any()
    assert 0 < rejected <= 14

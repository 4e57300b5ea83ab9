"""The streams of the newer samplers must never change, as those in tests/release must not."""

import hashlib

import numpy as np
import pytest

import lanewise as lw

STEPS = np.arange(1, 20_001)
SIZES = np.ldexp(STEPS % 97 / 97 + 1, STEPS % 50 - 8)
CALLS = {
    "binomial": lambda: lw.binomial(np.floor(SIZES), STEPS % 101 / 100, seed=1),
    "gamma": lambda: lw.gamma(SIZES, 3, seed=2),
    "uniform": lambda: lw.uniform(-SIZES, 3, seed=3),
    "cast": lambda: lw.cast(SIZES, "bfloat16", rounding="stochastic", seed=4),
    "exponential": lambda: lw.Generator(5).exponential(SIZES),
}
DIGESTS = {
    "binomial": "2388896cfb17a407",
    "gamma": "4bdbd5be650aaa28",
    "uniform": "bd7d93382583d5b1",
    "cast": "369f7735a0d54221",
    "exponential": "f031c3641b1efe31",
}


@pytest.mark.parametrize("name", CALLS)
def test_the_stream_is_as_it_was(name):
    assert hashlib.sha256(CALLS[name]().tobytes()).hexdigest()[:16] == DIGESTS[name]

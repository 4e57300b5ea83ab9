"""No two draws of a fused function share their noise by accident."""

import numpy as np
import pytest
from fuse.programs import assert_fuses

import lanewise as lw

X = np.full((4, 10), 30, "float32")


def test_two_draws_of_one_stream_are_refused_with_both_lines():
    @lw.fuse
    def function(x, seed):
        read = lw.normal(x, 3, seed=seed)
        return read + lw.normal(x, 4, seed=seed)

    line = function.__wrapped__.__code__.co_firstlineno
    lines = rf"test_noise.py:{line + 3}: .*test_noise.py:{line + 2}, .*SharedSeed"
    for seed in 1, np.uint8(1), np.random.SeedSequence(1):
        with pytest.raises(TypeError, match=lines):
            function(X, seed)


def tile(*origin):
    return {"tile": lw.Tile(origin, (8, 20))}


@pytest.mark.parametrize(
    ("first", "second", "overlap"),
    [
        ({}, {"dtype": "float32"}, True),
        ({}, {"offset": 39}, True),
        ({}, {"offset": 40}, False),
        ({}, {"stream": 1}, False),
        ({"samples": 2}, {"offset": 79}, True),
        (tile(0, 0), tile(0, 10), False),
        (tile(0, 0), tile(3, 9), True),
        (tile(4, 0), {}, False),
        (tile(1, 0), {}, True),
    ],
)
def test_draws_must_have_no_index_in_common(first, second, overlap):
    def function(x):
        return lw.poisson(x, seed=1, **first) + lw.poisson(x, seed=1, **second)

    if overlap:
        with pytest.raises(TypeError, match="would repeat the noise"):
            lw.fuse(function)(X)
    else:
        assert_fuses(function, X)


def test_noise_may_be_shared_on_purpose():
    def function(x, seed):
        return lw.poisson(x + 1, seed=lw.SharedSeed(seed)) - lw.poisson(x, seed=seed)

    assert (assert_fuses(function, X, 5)(X, 5) >= 0).all()


def test_a_repeated_draw_is_found_in_a_loop_and_in_another_fused_function():
    noisy = lw.fuse(lambda x: lw.normal(x, seed=1))
    with pytest.raises(TypeError, match="would repeat the noise"):
        lw.fuse(lambda x: sum(noisy(x) for _ in range(2)))(X)


def test_a_draw_on_an_array_that_is_no_argument_is_seen():
    def function(x, rng):
        rng.random()
        return lw.poisson(x, seed=1) + lw.poisson(X, seed=1)

    for _ in range(2):
        lw.poisson(X, seed=1)
        with pytest.raises(TypeError, match="would repeat the noise"):
            lw.fuse(function)(X, np.random.default_rng())

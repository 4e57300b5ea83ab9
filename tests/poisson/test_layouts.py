"""A count depends on its index alone: not on lengths, strides, tiles or threads."""

import subprocess
import sys

import numpy as np
import pytest
from ops.conftest import set_threads  # noqa: F401
from ops.judge import mostly_slow
from poisson.probe import TARGETS, on

import lanewise as lw
from lanewise import reference


def mixed(shape, dtype="float32"):
    """Rates for each method of both passes, shuffled."""
    return (10 ** np.random.default_rng(0).uniform(-2, 10, shape)).astype(dtype)


def assert_right(rate, out=None, **options):
    options = {"seed": 5, **options}
    expected = reference.poisson(rate, **options)
    np.testing.assert_array_equal(lw.poisson(rate, out=out, **options), expected, strict=True)


@pytest.mark.parametrize("target", TARGETS)
def test_every_length_and_phase(target):
    rates = mixed(2200)
    lengths = [*range(70), *(n + d for n in (128, 1024, 1088, 2048) for d in (-1, 0, 1))]
    for offset in 0, 1, 2, 3, 2**34 - 30, 2**64 - rates.size:
        expected = reference.poisson(rates, seed=5, offset=offset)
        for n in lengths:
            out = np.full(n + 2, -7)
            with on(target):
                lw.poisson(rates[:n], seed=5, offset=offset, out=out[1:-1])
            assert out.tolist() == [-7, *expected[:n].tolist(), -7], (offset, n)


@pytest.mark.parametrize("target", TARGETS)
def test_blocks_of_one_kind_of_rate(target):
    """A block skips the stages that it does not need, and may fill the queue to its brim."""
    kinds = [0, 2, 50, 1e12, np.nan, -1, 8, 2**29]
    rates = np.repeat(np.float32([*kinds, *kinds[::-1]]), 2048)
    for odd, at in zip(kinds * 2, range(1023, rates.size, 2049), strict=True):
        rates[at] = odd if rates[at] != odd else 3
    rates[4096 : 4096 + 63] = 1e12
    rates[5120:6144] = 1e12
    with on(target):
        assert_right(rates, invalid="mark")


@pytest.mark.parametrize("target", TARGETS)
def test_one_rate(target):
    with on(target):
        for rate in 0, 0.3, 7.9, 8, 1000.5, 1e6, 2.0**29, 1e12, -1, np.nan:
            assert_right(float(rate), samples=3001, invalid="mark")


@pytest.mark.parametrize(
    "shape", mostly_slow([(64, 50), (3, 2, 2), (700, 3), (5, 300), (2, 0, 4)], (64, 50), (2, 0, 4))
)
def test_samples_lead_the_shape(shape):
    assert_right(mixed(shape[-1]), samples=shape[:-1])


VIEWS = {
    "transposed": lambda x: x.T,
    "reversed": lambda x: x[::-1, ::-1],
    "every third": lambda x: x[:, ::3],
    "rows with gaps": lambda x: x[:, 3:-2],
    "one column for all": lambda x: np.broadcast_to(x[:, :1], x.shape),
    "swapped bytes": lambda x: x.astype(x.dtype.newbyteorder()),
    "unaligned": lambda x: np.frombuffer(b"." + x.tobytes(), x.dtype, offset=1),
}


@pytest.mark.parametrize("view", mostly_slow(VIEWS, "transposed", "swapped bytes", "unaligned"))
def test_strides_of_the_rates(view):
    assert_right(VIEWS[view](mixed((37, 131))))


@pytest.mark.parametrize("view", mostly_slow(list(VIEWS)[:4], "reversed"))
def test_strides_of_the_output(view):
    whole = np.full((37, 131), -7)
    out = VIEWS[view](whole)
    assert_right(mixed(out.shape), out)
    assert (whole == -7).sum() == whole.size - out.size


@pytest.mark.parametrize("target", TARGETS)
def test_in_place_and_overlapping(target):
    with on(target):
        rates = mixed(5000)
        assert_right(rates, rates, dtype="float32")
        rates = mixed(5000)
        assert_right(rates[:-3], rates[3:], dtype="float32")


CROPS = {
    "wide": np.s_[1:, 5:30, 7:90],
    "narrow": np.s_[:, 3:, 50:53],
    "just a run": np.s_[:, :, 1:10],
    "a column": np.s_[1:2, :, 9:10],
    "whole rows": np.s_[2:, 11:20, :],
    "one element": np.s_[2:, 39:, 100:],
}


@pytest.mark.parametrize("crop", mostly_slow(CROPS, "wide", "narrow", "one element"))
@pytest.mark.parametrize("target", TARGETS)
def test_a_tile_is_its_part_of_the_frame(target, crop):
    rates, place = mixed((3, 40, 101)), CROPS[crop]
    frame = reference.poisson(rates, seed=5, offset=3)
    tile = lw.Tile([part.start or 0 for part in place], rates.shape)
    with on(target):
        counts = lw.poisson(rates[place], seed=5, offset=3, tile=tile)
    np.testing.assert_array_equal(counts, frame[place])


def test_a_tile_with_samples_at_the_end_of_the_largest_frame():
    tile = lw.Tile((2**32 - 64, 2**32 - 50), (2**32, 2**32))
    assert_right(mixed(50), samples=64, tile=tile)


@pytest.mark.parametrize("crop", mostly_slow(["whole", "crop"], "whole"))
def test_threads_change_nothing(set_threads, crop):  # noqa: F811
    rates = mixed((601, 503))[:, : None if crop == "whole" else 250]
    options = {"seed": 5, "offset": 1, "tile": lw.Tile((0, 0), (601, 503))}
    results = []
    for threads in 1, 2, 3, 7:
        set_threads(threads)
        results.append(lw.poisson(rates, **options))
    assert reference.poisson_accepts(results[0], rates, **options).all()
    assert (np.array(results) == results[0]).all()


@pytest.mark.slow
def test_many_fused_samplers_fit_a_small_stack():
    """Each kernel's buffers reuse the memory of the one before. An overflow ends the process."""
    program = """
import threading, numpy as np, lanewise as lw
@lw.fuse
def cascade(x):
    for stream in range(4):
        counts = lw.poisson(x, seed=1, stream=stream, invalid="mark")
        x = abs(lw.normal(counts, seed=1, stream=stream))
    return x
x = np.full(100_000, 50.0)
expected, results = cascade(x), []
threading.stack_size(256 * 1024)
thread = threading.Thread(target=lambda: results.append(cascade(x)))
thread.start()
thread.join()
assert np.array_equal(results[0], expected)
"""
    subprocess.run([sys.executable, "-c", program], check=True)

"""The two detectors in examples/: fused, they give the plain function's bits, and match theory."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from ops.judge import assert_same

import lanewise as lw

pytestmark = pytest.mark.slow
SHAPE = 600, 700


def example(name):
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / name))


def assert_matches(counts, mean, variance, kurtosis=3):
    """To four standard errors, a little widened for the coupling between pixels."""
    assert counts.mean() == pytest.approx(mean, abs=4.5 * np.sqrt(variance / counts.size))
    assert counts.var() == pytest.approx(variance, rel=4.5 * np.sqrt((kurtosis - 1) / counts.size))


def test_infrared_ramp():
    names = example("infrared_ramp.py")
    exposure, fused = names["exposure"], lw.fuse(names["exposure"])
    stars = np.resize(names["star_field"](256), SHAPE)
    ramp = fused(stars, lw.Generator(1))
    assert_same(exposure(stars, lw.Generator(1)), ramp)
    assert stars.max() > 2 * names["FULL_WELL"] > 2 * names["GAIN"] * int(ramp.max() - 2000)
    for function, rng in (fused, lw.Generator(2)), (exposure, np.random.default_rng(2)):
        reads = function(np.full(SHAPE, 30_000.0), rng)[:, 1:-1, 1:-1]
        for read, mean, variance in zip(reads, *names["theory"](30_000), strict=True):
            assert_matches(read, mean, variance)


def test_electron_multiplying_camera():
    names = example("emccd.py")
    frame, fused = names["frame"], lw.fuse(names["frame"])
    spots = np.resize(names["molecules"](256), SHAPE)
    assert_same(frame(spots, lw.Generator(1)), fused(spots, lw.Generator(1)))
    for function, rng in (fused, lw.Generator(2)), (frame, np.random.default_rng(2)):
        for photons in 0.1, 5, 200:
            counts = function(np.full(SHAPE, float(photons)), rng)
            assert_matches(counts, *names["theory"](photons), kurtosis=3 + 7 / photons)

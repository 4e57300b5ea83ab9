"""Runs a piece of the sampler's arithmetic on chosen words, which no seed could be found for."""

import numpy as np
import pytest
from ops.judge import CPU_TARGETS, DEFAULT_TARGET, mostly_slow

import lanewise as lw
from lanewise import reference
from lanewise.formats import format_of
from lanewise.kernels.descriptions import Map
from lanewise.runtime.arrays import evaluate

TARGETS = mostly_slow([*CPU_TARGETS, "sycl", "cuda"], *DEFAULT_TARGET)


def on(target):
    if target not in CPU_TARGETS and target not in lw.targets():
        pytest.skip(f"{target} is not usable here")
    return lw.use_target(target)


def probe(body, dtype, *arrays):
    """`body` applied to the arrays' elements, on the target in use."""
    arrays = np.broadcast_arrays(*arrays)
    flat = tuple(np.array(array).ravel() for array in arrays)
    return evaluate(Map(body, (format_of(dtype),)), flat).reshape(arrays[0].shape)


def steps(rates, reach, count):
    """For each rate, `count` steps F(k - 1) within `reach` standard deviations.

    Gives flat arrays: the rate, k, whether the step is above 1/2, and its nearer tail.
    """
    rate, z = rates[:, None], np.linspace(-reach, reach, count)
    mean = rate.astype(np.longdouble)
    k = np.maximum(mean + np.sqrt(mean) * z + (z * z + 2) / 6, 1).astype(np.int64)
    fresh = np.diff(k, prepend=0) != 0
    rate, k = np.broadcast_to(rate, k.shape)[fresh], k[fresh]
    below, above = reference.POISSON.cdf(k - 1, rate), reference.POISSON.sf(k - 1, rate)
    return rate, k, above < below, np.minimum(below, above)


def bits_at(upper, tail):
    """The 64 bits of the uniform with this nearer tail."""
    bits = (tail * 2.0**64).astype(np.uint64)
    return np.where(upper, ~bits, bits)

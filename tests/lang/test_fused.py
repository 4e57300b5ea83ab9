"""The fused multiply-add, emulated or not, and tables in registers."""

from fractions import Fraction

import numpy as np
import pytest
from ops.judge import CPU_TARGETS, assert_same

import lanewise as lw
from lanewise.formats import format_of
from lanewise.kernels.descriptions import Map
from lanewise.lang import fma, lookup
from lanewise.runtime.arrays import evaluate


def on(target, body, *arrays):
    with lw.use_target(target):
        return evaluate(Map(body, (format_of(arrays[0].dtype),)), list(arrays))


@np.errstate(all="ignore")
def hard_operands(dtype, count):
    """Sums that cancel, tie or nearly tie, at every magnitude, and all pairings of the limits."""
    random, info = np.random.default_rng(5), np.finfo(dtype)
    digits, least = info.nmant + 1, info.minexp - info.nmant

    def floats(exponents):
        """Long runs of zeros and ones make ties common."""
        places = random.integers(1, digits, (3, count))
        sparse = 1 + (random.integers(-1, 2, (3, count)) * 2.0**-places).sum(0)
        significands = np.where(random.random(count) < 0.8, sparse, 1 + random.random(count))
        return np.ldexp(significands * random.choice([-1, 1], count), exponents).astype(dtype)

    ends = random.choice([least, info.minexp, 0, info.maxexp], count)
    near_an_end = ends + random.integers(-digits, digits, count)
    anywhere = random.integers(2 * least, 2 * info.maxexp, count)
    power = np.where(random.random(count) < 0.8, near_an_end, anywhere)
    first = np.clip(power // 2 + random.integers(least, -least, count) // 2, least, info.maxexp - 1)
    a, b = floats(first), floats(power - first)
    gap = random.integers(-3 * digits, 2 * digits, count) * random.choice([1, 1, 1, 9], count)
    c = np.choose(random.integers(0, 5, count), [-a * b, a * 0, floats(power + gap)], mode="clip")
    sizes = np.array([0, 1, np.inf, np.nan, info.max, info.tiny, info.smallest_subnormal], dtype)
    limits = np.meshgrid(*[np.r_[sizes, -sizes]] * 3)
    # These products fall just short of half the least subnormal.
    root, odd = 2.0 ** (least // 2), np.arange(-63, 64, 2)
    short = root * (1 + float(info.eps)), 2.0 ** (least - 1 - least // 2) * (1 - float(info.eps))
    ties = np.broadcast_arrays(*short, float(info.tiny) + odd * 2.0**least)
    columns = zip((a, b, c), limits, ties, strict=True)
    return [np.concatenate([each.ravel() for each in column]).astype(dtype) for column in columns]


@np.errstate(all="ignore")
def rounded_once(a, b, c):
    info = np.finfo(a.dtype)
    if not (np.isfinite(a) and np.isfinite(b) and a and b):
        return a * b + c
    if not np.isfinite(c):
        return c
    exact = Fraction(float(a)) * Fraction(float(b)) + Fraction(float(c))
    power = abs(exact.numerator).bit_length() - exact.denominator.bit_length()
    unit = Fraction(2) ** (max(power, info.minexp) - info.nmant)
    nearest = abs(round(exact / unit) * unit)
    size = np.inf if nearest >= 2**info.maxexp else float(nearest)
    return a.dtype.type(-size if exact < 0 else size)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_fma_rounds_once_on_every_processor(dtype):
    """The instruction is held to exact fractions, and the emulation to the instruction."""
    operands = hard_operands(dtype, 200_000)
    best = on(CPU_TARGETS[-1], fma, *operands)
    last = [x[-5000:] for x in operands]
    assert_same(np.array(list(map(rounded_once, *last))), best[-5000:], dtype)
    for target in CPU_TARGETS[:-1]:
        assert_same(best, on(target, fma, *operands), target, operands[0])


@pytest.mark.parametrize(
    ("dtype", "count"), [("uint32", 8), ("uint32", 32), ("uint64", 8), ("uint64", 16)]
)
def test_a_lookup_goes_by_the_low_bits(dtype, count):
    random = np.random.default_rng(count)
    values, index = (random.integers(0, np.iinfo(dtype).max, n, dtype) for n in (count, 200))

    def body(x):
        return lookup(values.tolist(), x)

    for target in CPU_TARGETS:
        assert_same(values[index % count], on(target, body, index), target)

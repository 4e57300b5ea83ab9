"""The counting kernel against the reference cast, on every target."""

import itertools

import numpy as np
import pytest
from ops.inputs import any_bits, noise
from ops.judge import CPU_TARGETS, assert_same

from lanewise import reference
from lanewise.convert.losses import Caster, Losses
from lanewise.convert.recipe import CastOptions
from lanewise.convert.weights import Safetensors
from lanewise.formats import FORMATS, ROUNDINGS
from lanewise.targets import TARGETS

PAIRS = list(itertools.permutations(Safetensors.floats, 2))


def overflows(x, to, rounding):
    """Rounds each finite value to the format's precision, with no limit on the exponent."""
    significand, exponent = np.frexp(x)
    scaled = np.ldexp(significand, to.fraction_bits + 1)
    rounded = reference.cast(scaled, "int64", rounding=rounding).astype("float64")
    return np.abs(np.ldexp(rounded, exponent - to.fraction_bits - 1)) > to.max_value


@pytest.mark.slow
@pytest.mark.parametrize("number", range(len(PAIRS)), ids=["-".join(pair) for pair in PAIRS])
def test_every_pair(number):
    """Targets, roundings and saturation take turns."""
    (source, to), target = PAIRS[number], TARGETS[CPU_TARGETS[number % len(CPU_TARGETS)]]
    options = {"rounding": ROUNDINGS[number % 5], "saturate": number % 2 == 1}
    with np.errstate(all="ignore"):
        edge = reference.cast(FORMATS[to].max_value * np.linspace(-1.3, 1.3, 999), source)
        special = reference.cast([np.inf, -np.inf, np.nan, 0, -0.0], source)
        x = np.concatenate([any_bits(3001, source), noise(100, source), edge, special])
        expected = reference.cast(x, to, **options)
        before, after = (reference.cast(values, "float64") for values in (x, expected))
        finite = np.isfinite(before)
        overflowed = overflows(before[finite], FORMATS[to], options["rounding"]).sum()
        error = np.abs(after - before)[finite & np.isfinite(after)].max()

    caster = Caster(FORMATS[source], False, CastOptions(FORMATS[to], **options), target)
    # What an earlier block left behind must not be counted.
    caster.input[: 2 * x.nbytes] = x.tobytes() * 2
    y = np.frombuffer(caster.cast(x.nbytes, losses := Losses()), expected.dtype)
    assert_same(expected, y)
    assert losses.overflowed == overflowed + (np.isinf(before) & ~np.isinf(after)).sum()
    assert losses.zeroed == ((after == 0) & (before != 0)).sum()
    assert (losses.nonzero, losses.greatest) == ((before != 0).sum(), abs(before[finite]).max())
    assert losses.largest_error == pytest.approx(error, rel=2**-23, abs=0)

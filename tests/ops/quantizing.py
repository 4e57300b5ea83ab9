"""Inputs for the tests of quantization, and the comparison of its results."""

import numpy as np
from ops.inputs import any_bits, specials
from ops.judge import DEFAULT_TARGET, assert_same

import lanewise as lw
from lanewise import reference

PARTS = ("codes", "scales", "zero_points", "global_scale")


def weights(shape, dtype="float32", seed=0):
    """Runs of 64 values of one kind: ordinary, full of ties, zero, tiny, huge, or any bits."""
    rng, size = np.random.default_rng(seed), int(np.prod(shape))
    runs = -(-size // 64)
    kind = rng.integers(0, 12, (runs, 1))
    values = rng.normal(size=(runs, 64))
    values = np.where(kind % 2 == 0, np.round(values * 16) / 16, values)
    exponent = np.select([kind == 1, kind == 2], [-130, 100], rng.integers(-9, 9, (runs, 1)))
    x = reference.cast(values * (kind != 3) * 2.0**exponent, dtype)
    x = np.where(kind == 5, any_bits(x.shape, dtype, seed), x)
    chosen = (kind == 7) & (rng.random(x.shape) < 0.03)
    x[chosen] = rng.choice(specials(dtype), chosen.sum())
    return x.ravel()[:size].reshape(shape)


def tame(shape, dtype="float32", seed=0):
    """Finite values, for blocks so large that `weights` would put a NaN in every one."""
    values = np.random.default_rng(seed).normal(size=shape)
    return reference.cast(np.where(values > 0.3, values, np.round(values * 8) / 8), dtype)


def arrays_of(q):
    return tuple(np.asarray(getattr(q, name)) for name in PARTS if getattr(q, name) is not None)


def mapped(function, q):
    parts = {name: function(getattr(q, name)) for name in PARTS if getattr(q, name) is not None}
    return lw.Quantized(scheme=q.scheme, shape=q.shape, **{"scales": None, **parts})


def assert_same_quantized(expected, actual, context=""):
    assert (actual.scheme, actual.shape) == (expected.scheme, expected.shape), context
    for name in PARTS:
        want, got = getattr(expected, name), getattr(actual, name)
        assert (want is None) == (got is None), f"{name} of {context}"
        if want is not None:
            assert_same(np.asarray(want), np.asarray(got), f"{name} of {context}")


def assert_round_trip(x, scheme, targets=DEFAULT_TARGET, dtype=None, **given):
    """Both ways give the reference's bits on each target."""
    expected, dtype = reference.quantize(x, scheme, **given), dtype or x.dtype.name
    decoded = reference.dequantize(expected, dtype)
    for target in targets:
        context = f"{scheme} of {x.dtype}{list(x.shape)} {x.strides} on {target}"
        with lw.use_target(target):
            q = lw.quantize(x, scheme, **given)
            assert_same_quantized(expected, q, context)
            assert_same(decoded, lw.dequantize(q, dtype), f"decoding {context}")
    return expected

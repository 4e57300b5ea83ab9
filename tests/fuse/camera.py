"""Fused functions for the tests, in a file of their own so that the commands can name them."""

import numpy as np

import lanewise as lw


@lw.fuse
def frame(photons, dark, gain, seed):
    electrons = lw.poisson(photons * 0.8 + dark, seed=seed, dtype="float32")
    volts = lw.normal(electrons * gain + 100, 2.5, seed=seed)
    counts = lw.cast(np.clip(volts, 0, 4095), "uint16", rounding="nearest_even")
    return lw.sum_pool(counts, 2, axes=(-2, -1), dtype="uint16")


@lw.fuse
def softplus(x, sharpness: float, floor=-1.0):
    y = np.log(1 + np.exp(x * (sharpness * 2)))
    return y - np.tanh(x), y > floor


@lw.fuse
def centred(x):
    return x - lw.reduce_sum(x, -1, keepdims=True) / x.shape[-1]


def exposure(shape):
    rng = np.random.default_rng(0)
    return rng.uniform(0, 300, shape).astype("float32"), rng.uniform(0, 5, shape).astype("float32")


CURVE = np.linspace(0, 1, 8, dtype="float32") ** 2


@lw.fuse
def enhanced(image):
    """One of each construct: a stencil, writes, a table, a search, a scan and reductions."""
    padded = np.pad(image, 1, "edge")
    sharp = 5 * image - padded[:-2, 1:-1] - padded[2:, 1:-1] - np.roll(image, 1, -1)
    sharp[sharp < 0] = 0
    sharp[::2, 1:] += CURVE[(image[::2, :-1] > 1) * 7]
    levels = np.interp(sharp, [0, 2, 9], [0, 1, 1.5]).astype("float32")
    pairs = np.stack([levels, levels.cumsum(0)], -1)
    return (pairs / (1 + levels.std(1))[:, None, None]).reshape(len(image), -1)

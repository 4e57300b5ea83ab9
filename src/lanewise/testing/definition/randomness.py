"""Statistical tests that suit any sampler, once its draws are mapped to uniforms or normals."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import special

from lanewise.peers.base import Array
from lanewise.testing.definition.expected import Mask

FALSE_ALARM = 1e-9
"""The most that the chance can be of rejecting one right sample."""

LEVEL = FALSE_ALARM / 8
"""That chance for one test. At most eight share it."""

_BINS = 64


class Rejection(NamedTuple):
    expected: str
    actual: str
    where: Mask | None = None
    """The draws at fault, if some are."""


def fit(uniforms: Array, name: str) -> Iterator[Rejection]:
    shares = np.arange(uniforms.size + 1) / uniforms.size
    ordered = np.sort(uniforms)
    gap = max((shares[1:] - ordered).max(), (ordered - shares[:-1]).max())
    # The limit is the inequality of Dvoretzky, Kiefer and Wolfowitz, with Massart's constant.
    allowed = math.sqrt(math.log(4 / LEVEL) / (2 * uniforms.size))
    bins = np.minimum(uniforms * _BINS, _BINS - 1).astype(np.intp)
    if gap > allowed or is_uneven(bins, _BINS, LEVEL / 2):
        yield Rejection(f"the {name} distribution", f"another, whose quantiles are {gap:.2%} off")


def is_uneven(classes: Array, count: int, level: float = LEVEL) -> bool:
    seen, n = np.bincount(classes, minlength=count), classes.size
    tails = special.bdtr(seen.min(), n, 1 / count), special.bdtrc(seen.max() - 1, n, 1 / count)
    return n > 0 and bool(2 * count * min(tails) < level)


def independence(z: Array) -> Iterator[Rejection]:
    """Correlation at every lag, against Laurent and Massart's bound on a quadratic form."""
    # Standardising keeps a wrong mean or variance from being taken for a correlation.
    # It moves the mean of the quadratic form by 1.
    z = (z - z.mean()) / max(1, z.std())
    products = np.fft.irfft(np.abs(np.fft.rfft(z)) ** 2, z.size)[1 : z.size // 2 + 1]
    surprise = math.log(2 * z.size / LEVEL)
    is_high = np.abs(products) > 2 * math.sqrt(z.size * surprise) + 2 * surprise + 1
    for lag in np.flatnonzero(is_high)[:1]:
        found = f"a correlation of {products[lag] / z.size:.2f} between draws {lag + 1:,} apart"
        yield Rejection("independent draws", found)

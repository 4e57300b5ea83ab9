"""The distributions that samplers are judged by."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from lanewise import reference
from lanewise.formats import Format
from lanewise.peers.base import Array
from lanewise.testing.definition.expected import widen

Pair = tuple[Array, Array]


class Law(NamedTuple):
    """Its functions take the parameters last."""

    name: str
    parameters: tuple[str, ...]
    is_valid: Callable[..., Any]
    moments: Callable[..., Pair]
    """The mean and the variance."""
    tail: Callable[..., Array]
    """Takes x and `upper`, and gives P(X > x) where that is true, and P(X ≤ x) elsewhere."""
    unrounded: Callable[..., Pair]
    """Takes draws and their format. Gives the range that each stands for, open below."""
    variance: str
    """What a report calls the right variance."""
    total: Callable[..., tuple[Any, ...] | None] | None = None
    """For counts alone: the parameters of their sum, if that has the same law."""

    @property
    def is_discrete(self) -> bool:
        return self.total is not None


def exact(array: Array) -> Array:
    return (array if array.dtype.kind in "iu" else widen(array)).astype(np.longdouble)


def _counts_rounded_to(stored: Array, held: Format, *parameters: Array) -> Pair:
    low = high = exact(stored)
    if held.kind == "float":
        code = reference.codes(stored).astype(np.int64) & (held.sign_bit - 1)
        under, over = (exact(reference.from_codes(code + step, held)) for step in (-1, 1))
        under, over = (np.where(code > 0, under, -1) + low) / 2, (over + high) / 2
        wins_ties = code % 2 == 0
        low = np.where(wins_ties, np.ceil(under), np.floor(under) + 1)
        high = np.where(wins_ties, np.floor(over), np.ceil(over) - 1)
    return low - 1, np.where(high < 2.0**63, high, 2.0**63)


def _within_rounding(stored: Array, held: Format, *sizes: Array) -> Pair:
    """Sums of the parameters are rounded on the way, so it is their last place that counts."""
    limits = np.finfo(held.dtype)
    slack = np.maximum(limits.eps * np.abs(sizes).max(axis=0), limits.smallest_normal)
    return widen(stored) - slack, widen(stored) + slack


def _gamma_rounded_to(stored: Array, held: Format, shape: Array, scale: Array) -> Pair:
    """Half the draws of a tiny shape underflow, and libraries flush or clamp them, then scale."""
    x, least = widen(stored), np.finfo(held.dtype).smallest_normal * np.maximum(1, 2 * scale)
    is_tiny = (x >= 0) & (x <= least)
    return np.where(is_tiny, -1, x), np.where(is_tiny, least, x)


def _standard(x: Array, start: Array, width: Array) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray((x - start) / np.abs(width), np.float64)


def _uniform_tail(x: Array, upper: Array, low: Array, high: Array) -> Array:
    return np.where(upper, -_standard(x, high, high - low), _standard(x, low, high - low)).clip(
        0, 1
    )


def _is_size(x: Array) -> Any:
    return np.isfinite(x) & (x >= 0)


POISSON = Law(
    "Poisson",
    ("rate",),
    reference.POISSON.is_valid,
    lambda rate: (rate, rate),
    reference.POISSON.tail,
    _counts_rounded_to,
    variance="rate",
    total=lambda rate: (rate.sum(),),
)
BINOMIAL = Law(
    "binomial",
    ("n", "p"),
    reference.BINOMIAL.is_valid,
    lambda n, p: (n * p, n * p * (1 - p)),
    reference.BINOMIAL.tail,
    _counts_rounded_to,
    variance="npq",
    total=lambda n, p: None if np.ptp(p) else (n.sum(), p.flat[0]),
)
NORMAL = Law(
    "normal",
    ("mean", "std"),
    lambda mean, std: np.ones(np.broadcast_shapes(mean.shape, std.shape), bool),
    lambda mean, std: (mean, std * std),
    lambda x, upper, mean, std: special.ndtr(np.where(upper, -1, 1) * _standard(x, mean, std)),
    _within_rounding,
    variance="std²",
)
UNIFORM = Law(
    "uniform",
    ("low", "high"),
    lambda low, high: _is_size(high - low),
    lambda low, high: ((low + high) / 2, (high - low) ** 2 / 12),
    _uniform_tail,
    _within_rounding,
    variance="(width²/12)",
)
GAMMA = Law(
    "gamma",
    ("shape", "scale"),
    lambda shape, scale: _is_size(shape) & _is_size(scale),
    lambda shape, scale: (shape * scale, shape * scale * scale),
    lambda x, upper, shape, scale: reference.gamma_tail(_standard(x, 0 * x, scale), upper, shape),
    _gamma_rounded_to,
    variance="(shape·scale²)",
)

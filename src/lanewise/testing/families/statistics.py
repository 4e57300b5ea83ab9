"""Whether values from an unknown generator are independent draws from a distribution.

A draw, spread evenly over its step of the distribution function, is exactly uniform whatever its
parameters. So every test here has an exact tail or a proven bound: none rests on a large sample.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from lanewise import reference
from lanewise.formats import Format
from lanewise.peers.base import Array
from lanewise.testing.definition.expected import (
    Expected,
    Index,
    Mask,
    Outputs,
    element,
    show,
    widen,
)

Pair = tuple[Array, Array]


class Law(NamedTuple):
    """Its functions take the parameters last."""

    name: str
    parameters: tuple[str, ...]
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


LAWS = {
    "poisson": Law(
        "Poisson",
        ("rate",),
        lambda rate: (rate, rate),
        reference.POISSON.tail,
        _counts_rounded_to,
        variance="rate",
        total=lambda rate: (rate.sum(),),
    ),
    "binomial": Law(
        "binomial",
        ("n", "p"),
        lambda n, p: (n * p, n * p * (1 - p)),
        reference.BINOMIAL.tail,
        _counts_rounded_to,
        variance="npq",
        total=lambda n, p: None if np.ptp(p) else (n.sum(), p.flat[0]),
    ),
    "normal": Law(
        "normal",
        ("mean", "std"),
        lambda mean, std: (mean, std * std),
        lambda x, upper, mean, std: special.ndtr(np.where(upper, -1, 1) * _standard(x, mean, std)),
        _within_rounding,
        variance="std²",
    ),
    "uniform": Law(
        "uniform",
        ("low", "high"),
        lambda low, high: ((low + high) / 2, (high - low) ** 2 / 12),
        _uniform_tail,
        _within_rounding,
        variance="(width²/12)",
    ),
    "gamma": Law(
        "gamma",
        ("shape", "scale"),
        lambda shape, scale: (shape * scale, shape * scale * scale),
        lambda x, upper, shape, scale: reference.gamma_tail(
            _standard(x, 0 * x, scale), upper, shape
        ),
        _gamma_rounded_to,
        variance="(shape·scale²)",
    ),
}

FALSE_ALARM = 1e-9
"""The most that the chance can be of rejecting one right sample."""

LEVEL = FALSE_ALARM / 8
"""That chance for one test. At most eight share it."""

MOST_EXAMINED = 1 << 18
_ABSURD = 1e-60  # a draw this unlikely says more than the variance that it spoils
_PLAIN_SHIFT = 6  # standard errors
_RESIDUES, _BINS = 16, 64


class Rejection(NamedTuple):
    expected: str
    actual: str
    where: Mask | None = None
    """The draws at fault, if some are."""


@dataclass(frozen=True)
class Draws(Expected):
    law: Law
    parameters: tuple[Array, ...]
    """Each has the result's shape."""
    held: Format
    """The format that each draw was rounded to."""
    seed: int

    def missed(self, actual: Outputs) -> Mask:
        rejection = next(self.rejections(actual[0]), None)
        missed = np.full(actual[0].size, rejection is not None)
        if rejection is not None and rejection.where is not None:
            missed[:] = False
            missed[: rejection.where.size] = rejection.where
        return missed.reshape(actual[0].shape)

    def summary(self, wrong: Mask) -> str:
        if wrong.all() and wrong.size > 1:
            return f"{wrong.size:,} draws do not follow the {self.law.name} distribution"
        names = " and ".join(self.law.parameters)
        return f"{np.count_nonzero(wrong):,} of {wrong.size:,} draws cannot come from their {names}"

    def contrast(self, actual: Outputs, index: Index) -> tuple[str, str]:
        rejection = next(self.rejections(actual[0]))
        if rejection.where is None:
            return rejection.expected, rejection.actual
        pairs = zip(self.law.parameters, self.parameters, strict=True)
        given = " and ".join(f"{name} {float(x[index]):.9g}" for name, x in pairs)
        return f"{rejection.expected} for {given}", show(element(actual[0], index))

    def rejections(self, result: Array) -> Iterator[Rejection]:
        if not result.size:
            return
        law, stored = self.law, result.flat[:MOST_EXAMINED]
        draws, given = exact(stored), [exact(x.flat[:MOST_EXAMINED]) for x in self.parameters]
        if law.is_discrete:
            stored = reference.cast(stored, self.held, saturate=True)
            is_count = (draws >= 0) & (draws == np.floor(draws)) & (exact(stored) == draws)
            if not is_count.all():
                yield Rejection("a count", "", ~is_count)
                return
        are_alike = not any(map(np.ptp, given))
        below, above = self._tails(stored, given, are_alike)
        nearer = np.minimum(below, above)
        outliers = Rejection("a likely draw", "", is_outlier := ~(nearer >= LEVEL / 2 / draws.size))
        is_stray = np.mean(is_outlier) < 1e-3 and not np.all(nearer > _ABSURD)
        if is_outlier.any() and (is_stray or not are_alike or np.isnan(nearer).any()):
            yield outliers
        z = np.where(below < above, special.ndtri(below), -special.ndtri(above)).clip(-40, 40)
        means, variances = law.moments(*given)
        yield from _independence(z)
        yield from _moments(z, draws, means, variances, law.variance)
        exact_up_to = self.held.highest if self.held.is_integer else 2 << self.held.fraction_bits
        if law.is_discrete and (means + 12 * np.sqrt(variances) + 50).max() < exact_up_to:
            yield from self._total(result)
            # Where a long double is a float64, `draws` has lost the low bits of large integers.
            yield from _low_bits((stored if self.held.is_integer else draws)[variances >= 1000])
        yield from _fit(below, law.name)
        yield from _far_draws(nearer)
        if is_outlier.any():
            yield outliers

    def _tails(self, stored: Array, given: Sequence[Array], are_alike: bool) -> tuple[Array, Array]:
        """u and 1 - u, for a uniform u within the steps of the draws that round to each value."""
        inverse: Array | slice = slice(None)
        if are_alike:
            _, first, inverse = np.unique(reference.codes(stored), True, True)
            stored, given = stored[first], [x[first] for x in given]
        mean, _ = self.law.moments(*given)

        def both_tails(x: Array) -> tuple[Array, Array]:
            """Only the nearer one needs all its digits."""
            is_upper = np.asarray(x >= mean)
            tail = self.law.tail(x, is_upper, *given)
            lower, upper = np.where(is_upper, [1 - tail, tail], [tail, 1 - tail])
            return lower[inverse], upper[inverse]

        before, through = map(both_tails, self.law.unrounded(stored, self.held, *given))
        # This generator must differ from that of a sampler which hands the same seed to NumPy.
        share = np.random.default_rng([self.seed, 0x7A115]).random(before[0].shape)
        below, above = (a + share * (b - a) for a, b in zip(before, through, strict=True))
        return below, above

    def _total(self, counts: Array) -> Iterator[Rejection]:
        """The sum has the same law. This is the one test that reads a long sample whole."""
        assert self.law.total
        if (summed := self.law.total(*map(widen, self.parameters))) is None:
            return
        total, (mean, variance) = widen(counts).sum(), self.law.moments(*summed)
        if variance > 0 and summed[0] < 2.0**48:
            ends = np.array([total, total - 1]), np.array([False, True])
            if 2 * self.law.tail(*np.broadcast_arrays(*ends, *summed)).min() < LEVEL:
                errors = (total - mean) / math.sqrt(variance)
                yield _shifted(float(mean) / counts.size, total / counts.size, errors)


def _moments(
    z: Array, draws: Array, means: Array, variances: Array, due: str
) -> Iterator[Rejection]:
    errors = z.sum() / math.sqrt(z.size)
    squares = np.square(z).sum()
    is_spread = 2 * min(special.chdtr(z.size, squares), special.chdtrc(z.size, squares)) < LEVEL
    if not (is_spread or 2 * special.ndtr(-abs(errors)) < LEVEL):
        return
    # A wrong mean fails both tests, and so may a wrong variance. The sample says which it has.
    residuals = (draws - means).astype(np.float64)
    with np.errstate(all="ignore"):
        shift = residuals.sum() / np.sqrt(max(variances.sum(), residuals.var() * z.size))
        ratio = float(residuals.var() / variances.mean())
    if abs(shift) > _PLAIN_SHIFT or not is_spread:
        yield _shifted(float(means.mean()), float(draws.mean()), float(shift))
    else:
        yield Rejection(f"variance / {due} = 1", f"variance / {due} = {ratio:.4g}")


def _shifted(due: float, mean: float, errors: float) -> Rejection:
    return Rejection(f"mean {due:.9g}", f"mean {mean:.9g}, {errors:+.1f} standard errors away")


def _low_bits(counts: Array) -> Iterator[Rejection]:
    """From a variance of 1000, the residues are equally likely to within 1e-30."""
    residues = (counts % _RESIDUES).astype(np.intp)
    if _is_uneven(residues, _RESIDUES, LEVEL):
        step = int(np.gcd.reduce(residues, initial=_RESIDUES))
        found = f"every draw is a multiple of {step}" if step > 1 else "some are favoured"
        yield Rejection(f"all residues modulo {_RESIDUES} equally often", found)


def _far_draws(nearer: Array) -> Iterator[Rejection]:
    """A clipped sampler, or a sum of uniforms, fits the middle well but has too few far draws."""
    share, n = 2 * special.ndtr(-3.5), nearer.size
    seen = int(np.count_nonzero(nearer < share / 2))
    if 2 * min(special.bdtr(seen, n, share), special.bdtrc(seen - 1, n, share)) < LEVEL:
        yield Rejection(f"about {share * n:.0f} draws in the far tails", f"{seen}")


def _fit(uniforms: Array, name: str) -> Iterator[Rejection]:
    shares = np.arange(uniforms.size + 1) / uniforms.size
    ordered = np.sort(uniforms)
    gap = max((shares[1:] - ordered).max(), (ordered - shares[:-1]).max())
    # The limit is the inequality of Dvoretzky, Kiefer and Wolfowitz, with Massart's constant.
    allowed = math.sqrt(math.log(4 / LEVEL) / (2 * uniforms.size))
    bins = np.minimum(uniforms * _BINS, _BINS - 1).astype(np.intp)
    if gap > allowed or _is_uneven(bins, _BINS, LEVEL / 2):
        yield Rejection(f"the {name} distribution", f"another, whose quantiles are {gap:.2%} off")


def _is_uneven(classes: Array, count: int, level: float) -> bool:
    seen, n = np.bincount(classes, minlength=count), classes.size
    tails = special.bdtr(seen.min(), n, 1 / count), special.bdtrc(seen.max() - 1, n, 1 / count)
    return n > 0 and bool(2 * count * min(tails) < level)


def _independence(z: Array) -> Iterator[Rejection]:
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

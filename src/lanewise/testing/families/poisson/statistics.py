"""Whether counts from an unknown generator are independent Poisson draws.

A count, spread evenly over its step of the distribution function, is exactly uniform whatever
its rate. So every test here has an exact tail or a proven bound: none rests on a large sample.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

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
from lanewise.testing.definition.randomness import LEVEL, Rejection, fit, independence, is_uneven

_ABSURD = 1e-60  # a count this unlikely says more than the variance that it spoils
_MOST_EXAMINED = 1 << 18
_PLAIN_SHIFT = 6  # standard errors
_RESIDUES = 16


@dataclass(frozen=True)
class PoissonDraws(Expected):
    rates: Array
    held: Format
    """The format that each count was rounded to."""
    seed: int

    def missed(self, actual: Outputs) -> Mask:
        rejection = next(self._rejections(actual[0]), None)
        missed = np.full(actual[0].size, rejection is not None)
        if rejection is not None and rejection.where is not None:
            missed[:] = False
            missed[: rejection.where.size] = rejection.where
        return missed.reshape(actual[0].shape)

    def summary(self, wrong: Mask) -> str:
        if wrong.all() and wrong.size > 1:
            return f"{wrong.size:,} draws do not follow the Poisson distribution"
        return f"{np.count_nonzero(wrong):,} of {wrong.size:,} draws cannot come from their rate"

    def contrast(self, actual: Outputs, index: Index) -> tuple[str, str]:
        rejection = next(self._rejections(actual[0]))
        if rejection.where is None:
            return rejection.expected, rejection.actual
        rate = float(self.rates[index])
        return f"{rejection.expected} {rate:.9g}", show(element(actual[0], index))

    def _rejections(self, result: Array) -> Iterator[Rejection]:
        counts, rates = (array.flat[:_MOST_EXAMINED] for array in (result, self.rates))
        counts = _exact(counts)
        stored = reference.cast(result.flat[:_MOST_EXAMINED], self.held, saturate=True)
        is_count = (counts >= 0) & (counts == np.floor(counts)) & (_exact(stored) == counts)
        if not is_count.all():
            yield Rejection("a count for the rate", "", ~is_count)
            return
        below, above = _tails(stored, _exact(rates), self.held, self.seed)
        is_outlier = ~(np.minimum(below, above) >= LEVEL / (2 * max(counts.size, 1)))
        is_stray = np.mean(is_outlier) < 1e-3 and not np.all(np.minimum(below, above) > _ABSURD)
        if is_outlier.any() and (is_stray or np.ptp(widen(rates)) > 0):
            yield Rejection("a count near the rate", "", is_outlier)
        z = np.where(below < above, special.ndtri(below), -special.ndtri(above)).clip(-40, 40)
        exact_up_to = self.held.highest if self.held.is_integer else 2 << self.held.fraction_bits
        top = float(widen(rates).max())
        is_unrounded = top + 12 * math.sqrt(top) + 50 < exact_up_to
        yield from independence(z)
        yield from _moments(z, counts, _exact(rates))
        if is_unrounded:
            yield from _total(result, self.rates)
            # Where a long double is a float64, `counts` has lost the low bits of large integers.
            whole = stored if self.held.is_integer else counts
            yield from _low_bits(whole[widen(rates) >= 1000])
        yield from fit(below, "Poisson")
        if is_outlier.any():
            yield Rejection("a count near the rate", "", is_outlier)


def _exact(array: Array) -> Array:
    return (array if array.dtype.kind in "iu" else widen(array)).astype(np.longdouble)


def _tails(stored: Array, rates: Array, held: Format, seed: int) -> tuple[Array, Array]:
    """u and 1 - u, for a uniform u within the steps of the counts that round to each value."""
    inverse: Array | slice = slice(None)
    if np.ptp(rates) == 0:
        _, first, inverse = np.unique(reference.codes(stored), True, True)
        stored, rates = stored[first], rates[first]
    low = high = _exact(stored)
    if held.kind == "float":
        code = reference.codes(stored).astype(np.int64) & (held.sign_bit - 1)
        under, over = (_exact(reference.from_codes(code + step, held)) for step in (-1, 1))
        under, over = (np.where(code > 0, under, -1) + low) / 2, (over + high) / 2
        wins_ties = code % 2 == 0
        low = np.where(wins_ties, np.ceil(under), np.floor(under) + 1)
        high = np.where(wins_ties, np.floor(over), np.ceil(over) - 1)
    high = np.where(high < 2.0**63, high, 2.0**63)
    before, through = (reference.poisson_cdf(k, rates)[inverse] for k in (low - 1, high))
    onward, after = (reference.poisson_sf(k, rates)[inverse] for k in (low - 1, high))
    # This generator must differ from that of a sampler which hands the same seed to NumPy.
    share = np.random.default_rng([seed, 0x7A115]).random(before.shape)
    return before + share * (through - before), after + (1 - share) * (onward - after)


def _moments(z: Array, counts: Array, rates: Array) -> Iterator[Rejection]:
    errors = z.sum() / math.sqrt(z.size)
    squares = np.square(z).sum()
    is_spread = 2 * min(special.chdtr(z.size, squares), special.chdtrc(z.size, squares)) < LEVEL
    if not (is_spread or 2 * special.ndtr(-abs(errors)) < LEVEL):
        return
    # A wrong mean fails both tests, and so may a wrong variance. The sample says which it has.
    residuals = (counts - rates).astype(np.float64)
    shift = residuals.sum() / math.sqrt(max(rates.sum(), residuals.var() * z.size))
    if abs(shift) > _PLAIN_SHIFT or not is_spread:
        yield _shifted(float(rates.mean()), float(counts.mean()), float(shift))
    else:
        ratio = float(residuals.var() / rates.mean())
        yield Rejection("variance / rate = 1", f"variance / rate = {ratio:.4g}")


def _total(counts: Array, rates: Array) -> Iterator[Rejection]:
    """A sum of Poisson counts is Poisson. This is the one test that reads a long sample whole."""
    total, rate = (widen(array).sum() for array in (counts, rates))
    if 0 < rate < 2.0**48:
        tail = min(reference.poisson_cdf(total, rate), reference.poisson_sf(total - 1, rate))
        if 2 * tail < LEVEL:
            yield _shifted(rate / rates.size, total / rates.size, (total - rate) / math.sqrt(rate))


def _shifted(rate: float, mean: float, errors: float) -> Rejection:
    return Rejection(f"mean {rate:.9g}", f"mean {mean:.9g}, {errors:+.1f} standard errors away")


def _low_bits(counts: Array) -> Iterator[Rejection]:
    """From a rate of 1000, the residues are equally likely to within 1e-30."""
    residues = (counts % _RESIDUES).astype(np.intp)
    if is_uneven(residues, _RESIDUES):
        step = int(np.gcd.reduce(residues, initial=_RESIDUES))
        found = f"every draw is a multiple of {step}" if step > 1 else "some are favoured"
        yield Rejection(f"all residues modulo {_RESIDUES} equally often", found)

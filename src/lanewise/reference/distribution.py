"""The Poisson and binomial distribution functions, to a relative 1e-11 in both tails.

A uniform u is given by its 64 bits: u = (bits + 1/2) / 2^64. Integers stay integers, since a
float64 cannot hold all 64 bits, and a count's distance from its rate must be exact.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.polynomial.legendre import leggauss
from numpy.polynomial.polynomial import polyval
from scipy import special

from lanewise.reference.bits import Array, operand
from lanewise.reference.casting import cast

BAND = 1e-10
"""The tolerance band: within this relative distance of a step of F, either count is right."""

# SciPy's tails lose accuracy as the rate grows; the expansion gains it.
_EXPANSION_FROM = 2000
# The same holds for a binomial's variance, and for integrating.
_INTEGRATED_FROM = 1000

# Taylor coefficients in η of c0 to c3 in Temme's uniform expansion of the incomplete gamma ratio.
_TEMME = (
    (
        -1 / 3,
        1 / 12,
        -2 / 135,
        1 / 864,
        1 / 2835,
        -139 / 777600,
        1 / 25515,
        -571 / 261273600,
        -281 / 151559100,
        163879 / 197522841600,
    ),
    (-1 / 540, -1 / 288, 1 / 378, -77 / 77760, 1 / 4860, -1 / 2488320),
    (25 / 6048, -139 / 51840, 1 / 1296),
    (101 / 155520,),
)
# (μ - log(1 + μ)) / μ², which cancels when it is computed as written.
_LOG_SERIES = [(-1) ** n / (n + 2) for n in range(13)]


def exact(x: object) -> Array:
    """Integers as int64, saturating, and other real numbers as float64. Long doubles stay."""
    if getattr(x, "dtype", None) == np.longdouble:
        return np.asarray(x)
    array, format = operand(x)
    if format.kind == "complex":
        raise TypeError(f"a parameter has type {format}; it must be real")
    return cast(array, "int64", saturate=True) if format.is_integer else cast(array, "float64")


class Discrete(NamedTuple):
    """A distribution of counts. Its functions take the parameters last, as `exact` gives them."""

    tail: Callable[..., Array]
    """Takes k and `upper`, and gives P(X > k) where that is true, and P(X ≤ k) elsewhere."""
    guess: Callable[..., Array]
    """Takes a normal quantile, and gives a count near the same quantile."""
    is_valid: Callable[..., Array]
    halves: tuple[int, int]
    """The third word of Philox's counter, for the high and the low half of its uniform."""

    def cdf(self, k: object, *parameters: object) -> Array:
        """P(X ≤ k)."""
        return self.tail(*np.broadcast_arrays(exact(k), False, *map(exact, parameters)))

    def sf(self, k: object, *parameters: object) -> Array:
        """P(X > k)."""
        return self.tail(*np.broadcast_arrays(exact(k), True, *map(exact, parameters)))

    def allows(self, k: object, bits: object, *parameters: object, band: float = BAND) -> Array:
        """Where F(k - 1) < u ≤ F(k), allowing a relative error of `band` in the nearer tail."""
        counts, words, given = exact(k), np.asarray(bits, np.uint64), list(map(exact, parameters))
        is_enough = self._reaches(counts, words, given, band)
        return np.asarray(is_enough & ~self._reaches(counts - 1, words, given, -band))

    def quantile(self, bits: Array, *parameters: Array) -> Array:
        """The least k with F(k) ≥ u, for flat arrays: a guess, then steps of one."""
        upper, tail = _nearer_tail(bits)
        k = np.maximum(self.guess(np.where(upper, -1, 1) * special.ndtri(tail), *parameters), 0)

        def reaches(at: Array, step: int = 0) -> Array:
            return self._reaches(k[at] + step, bits[at], [x[at] for x in parameters])

        enough = reaches(np.arange(k.size))
        rising, falling = np.flatnonzero(~enough), np.flatnonzero(enough)
        while rising.size:
            k[rising] += 1
            rising = rising[~reaches(rising)]
        while falling.size:
            falling = falling[reaches(falling, -1)]
            k[falling] -= 1
        return np.asarray(k, np.int64)

    def _reaches(self, k: Array, bits: Array, given: list[Array], tolerance: float = 0) -> Array:
        """Whether F(k) ≥ u. A positive tolerance makes that easier, a negative one harder."""
        upper, u = _nearer_tail(bits)
        tail = self.tail(*np.broadcast_arrays(k, upper, *given))
        return np.where(upper, tail * (1 - tolerance) <= u, tail * (1 + tolerance) >= u)


def _nearer_tail(bits: Array) -> tuple[Array, Array]:
    """Whether u > 1/2, and the lesser of u and 1 - u."""
    upper = np.asarray(bits >= (1 << 63))
    return upper, np.asarray((np.where(upper, ~bits, bits) + 0.5) * 2.0**-64)


def _poisson_guess(z: Array, rate: Array) -> Array:
    whole = rate.astype(np.int64)
    beyond = np.rint((rate - whole) + np.sqrt(rate) * z + (z * z - 1) / 6)
    return np.asarray(whole + beyond.astype(np.int64))


def _poisson_tail(k: Array, upper: Array, rate: Array) -> Array:
    result = np.array(upper, np.float64)  # Right for k < 0.
    large, small = (k >= 0) & (rate >= _EXPANSION_FROM), (k >= 0) & ~(rate >= _EXPANSION_FROM)
    for where, function in ((small & upper, special.pdtrc), (small & ~upper, special.pdtr)):
        result[where] = function(k[where].astype(np.float64), rate[where].astype(np.float64))
    result[large] = _expansion(k[large], rate[large], upper[large])
    return result


def _difference(a: Array, b: Array) -> Array:
    """a - b as a float64, with no loss of the low bits of numbers that are close."""
    (a_high, a_low), (b_high, b_low) = _high_and_low(a), _high_and_low(b)
    return np.asarray((a_high - b_high) + (a_low - b_low))


def _high_and_low(x: Array) -> tuple[Array, Array]:
    """Two float64 arrays whose sum is `x`, for any number of up to 64 bits."""
    low = x % 2048
    return (x - low).astype(np.float64), low.astype(np.float64)


def _expansion(k: Array, rate: Array, upper: Array) -> Array:
    """The regularised incomplete gamma ratio P(k + 1, rate) where `upper`, else Q(k + 1, rate)."""
    a = k.astype(np.float64) + 1
    mu = (_difference(rate, k) - 1) / a
    with np.errstate(divide="ignore", under="ignore"):
        half_square = less_its_log(mu)
        eta = np.copysign(np.sqrt(2 * half_square), mu)
        # Beyond |η| = 2 the exponential below is 0.
        terms = sum(polyval(eta.clip(-2, 2), c) / a**n for n, c in enumerate(_TEMME))
        remainder = np.exp(-a * half_square) / np.sqrt(2 * np.pi * a) * terms
        sign = np.where(upper, -1, 1)
        return np.asarray(special.erfc(sign * eta * np.sqrt(a / 2)) / 2 + sign * remainder).clip(0)


def gamma_tail(x: Array, upper: Array, shape: Array) -> Array:
    """P(X > x) where `upper` is true, and P(X ≤ x) elsewhere, at a scale of 1."""
    x, shape = x.astype(np.float64), shape.astype(np.float64)
    result = np.where(upper, special.gammaincc(shape, x), special.gammainc(shape, x))
    large = (shape >= _EXPANSION_FROM) & (x > 0) & (x < np.inf)
    result[large] = _expansion(shape[large] - 1, x[large], ~upper[large])
    return np.where(x <= 0, upper, result)


def less_its_log(mu: Array) -> Array:
    """μ - log(1 + μ)."""
    series = mu * mu * polyval(mu.clip(-1, 1), _LOG_SERIES)
    return np.where(np.abs(mu) < 0.05, series, mu - np.log1p(mu))


def _binomial_guess(z: Array, n: Array, p: Array) -> Array:
    beyond = np.sqrt(n * p * (1 - p)) * z + (1 - 2 * p) * (z * z - 1) / 6
    return np.asarray(np.rint(n * p + beyond).clip(0, n).astype(np.int64))


def _binomial_tail(k: Array, upper: Array, n: Array, p: Array) -> Array:
    """P(X > k) is the incomplete beta ratio I(p; k + 1, n - k). The rarer outcome is counted."""
    n, p, k = n.astype(np.int64), p.astype(np.float64), k.clip(-1, 2**54).astype(np.int64)
    is_flipped = p > 0.5
    k, p, upper = np.where(is_flipped, n - k - 1, k), np.minimum(p, 1 - p), upper ^ is_flipped
    result = np.array(upper ^ (k >= n * p), np.float64)  # Right far out, and outside 0 to n.
    variance = n * p * (1 - p)
    wide = (variance >= _INTEGRATED_FROM) & (np.abs(k - n * p) < 20 * np.sqrt(variance))
    narrow = (variance < _INTEGRATED_FROM) & (k >= 0) & (k < n)
    for where, function in ((narrow & upper, special.betainc), (narrow & ~upper, special.betaincc)):
        result[where] = function(k[where] + 1, n[where] - k[where], p[where])
    if wide.any():
        result[wide] = _integral(k[wide], upper[wide], n[wide], p[wide])
    return result


def _integral(k: Array, upper: Array, n: Array, p: Array) -> Array:
    """Integrates the beta density from p away from its mode, which gives the nearer tail.

    At t, the density is n times the chance of k successes in m = n - 1 trials of chance t.
    Stirling's series gives that from the excess mt - k, which at p is found exactly, in integers.
    """
    m, (significand, exponent) = n - 1, np.frexp(p)
    scale = 1 << (53 - exponent).astype(object)
    scaled = (significand * 2**53).astype(np.int64).astype(object) * m.astype(object)
    excess = ((scaled - k.astype(object) * scale) / scale).astype(np.float64)
    successes, failures = k.astype(np.float64), (m - k).astype(np.float64)
    variance = successes * failures / m
    # By the end of this span, the density has fallen by about e^-45.
    span = np.copysign(np.sqrt(excess**2 + 90 * variance), excess) - excess
    total = np.zeros(k.shape)
    for node, weight in zip(*leggauss(32), strict=True):
        moved = np.maximum(excess + span * (node + 1) / 2, 1 - successes)
        deviance = sum(
            x * less_its_log(way * moved / x) for x, way in ((successes, 1), (failures, -1))
        )
        total += weight * np.exp(-deviance)
    first, second, third = (
        (1 / 12 - 1 / (360 * x * x)) / x for x in (1.0 * m, successes, failures)
    )
    peak = np.exp(first - second - third) / np.sqrt(2 * np.pi * variance)
    nearer = total * np.abs(span) / 2 * peak * (n / m)
    return np.asarray(np.where(upper == np.signbit(excess), nearer, 1 - nearer))


def _is_binomial(n: Array, p: Array) -> Array:
    return np.asarray((n >= 0) & (n <= 2**53) & (n == np.floor(n)) & (p >= 0) & (p <= 1))


POISSON = Discrete(
    _poisson_tail, _poisson_guess, lambda rate: (rate >= 0) & (rate <= 2**62), (0, 1)
)
BINOMIAL = Discrete(_binomial_tail, _binomial_guess, _is_binomial, (6, 7))

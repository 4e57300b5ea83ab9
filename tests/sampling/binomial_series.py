"""Derives the binomial's Cornish-Fisher series. Running this file prints its coefficients.

A count is the floor of a continuous variable, whose cumulants are the count's less those of a
uniform (Sheppard's correction). They give the Edgeworth series, which Lagrange's theorem inverts.
A polynomial is a dict from the powers of 1/sigma, of w and of s = q - p, to a coefficient.
"""

import math
from collections import defaultdict
from decimal import Decimal, getcontext

import mpmath as mp

LENGTHS = (18, 16, 13, 9, 4)
"""How many powers of y = w/sigma are kept beside w², and beside each power of 1/sigma²."""
ORDER = LENGTHS[0]


def total(terms):
    sums = defaultdict(Decimal)
    for powers, coefficient in terms:
        sums[powers] += coefficient
    return {powers: c for powers, c in sums.items() if abs(c) > 1e-60}


def product(first, second):
    return total(
        ((e + f, w + x, s + t), a * b)
        for (e, w, s), a in first.items()
        for (f, x, t), b in second.items()
        if e + f <= ORDER
    )


def powers_over_factorials(polynomial):
    power = {(0, 0, 0): Decimal(1)}
    for n in range(1, ORDER + 1):
        power = {powers: c / n for powers, c in product(power, polynomial).items()}
        yield power


def cumulant_series():
    """Less the normal's. The second variable is that of the generating function."""
    cumulant = {2: Decimal(-1) / 4, 0: Decimal(1) / 4}  # pq, in powers of s
    for m in range(2, ORDER + 3):
        if m % 2 == 0:
            above, below = mp.bernfrac(m)
            yield (m, m, 0), -Decimal(int(above)) / int(below) / m / math.factorial(m)
        # The next cumulant is pq times this one's derivative by p, and sigma² stands for n·pq.
        slope = {s - 1: -2 * s * c for s, c in cumulant.items() if s}
        yield from (((m - 1, m + 1, s), c / math.factorial(m + 1)) for s, c in slope.items())
        cumulant = total((s + k, c / 4 * (1 - k)) for s, c in slope.items() for k in (0, 2))


def hermite(n):
    for k in range(n // 2 + 1):
        ways = math.factorial(n) // (math.factorial(k) * math.factorial(n - 2 * k) * 2**k)
        yield n - 2 * k, (-1) ** k * ways


def quantile_series():
    powers = powers_over_factorials(total(cumulant_series()))
    moments = total(term for power in powers for term in power.items())
    edgeworth = total(
        ((e, w, s), c * h) for (e, m, s), c in moments.items() for w, h in hermite(m - 1)
    )
    for r, power in enumerate(powers_over_factorials(edgeworth)):
        for k in range(r, 0, -1):
            power = total(
                ((e, w + step, s), c * factor)
                for (e, w, s), c in power.items()
                for step, factor in ((-1, w), (1, -k))
            )
        yield from power.items()


def coefficients():
    """For each group and power k of y, a polynomial in s², which an even k multiplies by s.

    Terms of a higher order are smaller, and keep fewer digits.
    """
    getcontext().prec = 100
    series = total(quantile_series())
    return tuple(
        tuple(
            tuple(
                float(f"{series[e, w, s]:.{max(17 - e, 4)}e}") for s in range((k + 1) % 2, e + 1, 2)
            )
            for k in range(length)
            for e, w in [(k + 1, k + 2) if group == 0 else (k + 2 * group - 1, k)]
        )
        for group, length in enumerate(LENGTHS)
    )


if __name__ == "__main__":
    print(f"BINOMIAL_SKEW = {coefficients()}")

"""Derives every table in kernels/coefficients.py. Run it to print them."""

from functools import partial

import mpmath as mp

NODES = 96
PRECISION = {32: 24, 64: 53}


def normal_equations(columns, wanted):
    gram = mp.matrix([[mp.fdot(a, b) for a in columns] for b in columns])
    return gram, mp.matrix([mp.fdot(column, wanted) for column in columns])


def fit(function, low, high, terms, bits, weight=lambda x: 1):
    """The polynomial of least weighted squared error at Chebyshev's nodes, which is near minimax.

    Each coefficient is rounded in turn, and the later ones are fitted again to make up for that.
    """
    nodes = [(low + high + (high - low) * mp.cospi((n + 0.5) / NODES)) / 2 for n in range(NODES)]
    columns = [[weight(x) * x**power for x in nodes] for power in range(terms)]
    wanted = [weight(x) * function(x) for x in nodes]
    gram, moments = normal_equations(columns, wanted)
    coefficients = []
    for power in range(terms):
        best = mp.lu_solve(gram[power:, power:], moments[power:, 0])[0]
        with mp.workprec(PRECISION[bits]):
            rounded = +best
        coefficients.append(float(rounded))
        moments -= gram[:, power] * rounded
    return tuple(coefficients)


def split_ln2(bits):
    """The first part is short enough that its product with any exponent is exact."""
    with mp.workprec({32: 15, 64: 41}[bits]):
        high = +mp.ln2
    return float(high), nearest(mp.ln2 - high, bits)


def nearest(value, bits):
    with mp.workprec(PRECISION[bits]):
        return float(+value)


def roots_of_two(count, bits):
    return tuple(nearest(mp.root(2**n, count), bits) for n in range(count))


def root_errors(count, bits):
    rounded = enumerate(roots_of_two(count, bits))
    return tuple(nearest(mp.log(mp.root(2**n, count) / x), bits) for n, x in rounded)


def short_logs(bits):
    unit = 2.0 ** -{32: 24, 64: 41}[bits]
    return tuple(float(mp.nint(mp.log(1 + n / 16) / unit)) * unit for n in range(16))


def short_log_errors(bits):
    return tuple(nearest(mp.log(1 + n / 16) - x, bits) for n, x in enumerate(short_logs(bits)))


def exp_table(terms, bits):
    reach = mp.ln2 / 2 * 1.0001
    return fit(
        lambda r: (mp.expm1(r) - r) / r**2, -reach, reach, terms, bits, lambda r: r**2 / mp.exp(r)
    )


def log_table(terms, bits):
    def function(square):
        return (2 * mp.atanh(mp.sqrt(square)) / mp.sqrt(square) - 2) / square

    return fit(function, 0, (3 - 2 * mp.sqrt(2)) ** 2, terms, bits, lambda square: square)


def tanh_table(terms, bits):
    def function(square):
        x = mp.sqrt(square)
        return x**3 / (x - mp.tanh(x))

    return fit(function, 0, mp.mpf(0.75) ** 2, terms, bits, lambda square: square)


def in_square(function, reach, weight=lambda x: 1):
    """The table of an even function, as a polynomial in x²."""
    return lambda terms, bits: fit(
        lambda z: function(mp.sqrt(z)), 0, reach**2, terms, bits, lambda z: weight(mp.sqrt(z))
    )


def on_range(function, low, high, weight=lambda x: 1):
    return lambda terms, bits: fit(function, mp.mpf(low), mp.mpf(high), terms, bits, weight)


def erfc_table(terms, bits, is_for_erf=False):
    def x_of(u):
        return 2 * (1 + u) / (1 - u)

    def scaled(u):
        return mp.erfc(x_of(u)) * mp.exp(x_of(u) ** 2)

    def function(u):
        return 1 / scaled(u) - mp.sqrt(mp.pi) * x_of(u)

    if is_for_erf:
        return fit(function, mp.mpf(-0.6), mp.mpf(0.5), terms, bits, lambda u: mp.erfc(x_of(u)))
    return fit(function, mp.mpf(-0.6), mp.mpf({32: 0.671, 64: 0.864}[bits]), terms, bits, scaled)


def stirling_remainder(x):
    return mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2


def quantile_ratio(w):
    """|z| / |2u - 1| for the normal quantile z of u, where w = -log(4u(1 - u))."""
    x = mp.sqrt(-mp.expm1(-w))
    return mp.sqrt(2) * mp.erfinv(x) / x


def central_tables(terms, bits):
    """A numerator and a denominator of least relative error, by Sanathanan and Koerner's method.

    Each round is a linear fit of P - f·Q, weighted by the denominator of the round before.
    """
    nodes = [mp.mpf(64) ** -((1 + mp.cospi((n + 0.5) / NODES)) / 2) for n in range(NODES)]
    wanted = [quantile_ratio(-2 * mp.log(r)) for r in nodes]
    denominator = [1]
    for _ in range(4):
        weights = [
            1 / (f * mp.polyval(denominator[::-1], r)) for r, f in zip(nodes, wanted, strict=True)
        ]
        rows = list(zip(nodes, wanted, weights, strict=True))
        columns = [[w * r**power for r, _, w in rows] for power in range(terms)]
        columns += [[-w * f * r**power for r, f, w in rows] for power in range(1, terms)]
        solution = list(mp.lu_solve(*normal_equations(columns, [w * f for _, f, w in rows])))
        numerator, denominator = solution[:terms], [mp.mpf(1), *solution[terms:]]
    with mp.workprec(PRECISION[bits]):
        return [tuple(float(+each) for each in side) for side in (numerator, denominator)]


def tail_table(terms, bits):
    return fit(lambda t: quantile_ratio((t + 4.5) ** 2), mp.mpf(-1.62), mp.mpf(2.11), terms, bits)


@mp.workdps(100)
def tables():
    def both(table, float32_terms, float64_terms):
        return {32: table(float32_terms, 32), 64: table(float64_terms, 64)}

    eighth, half, half_ln2 = mp.pi / 4 * 1.0001, mp.mpf(0.5), mp.ln2 / 2 * 1.0001
    expm1 = on_range(lambda r: (mp.expm1(r) - r) / r**2, -half_ln2 / 8, half_ln2 / 8, lambda r: r)
    sinh = in_square(lambda x: (mp.sinh(x) - x) / x**3, mp.mpf(1), lambda x: x**2)
    arctanh = in_square(lambda s: (mp.atanh(s) - s) / s**3, mp.mpf(0.278), lambda s: s**2)
    sin = in_square(lambda r: (mp.sin(r) - r) / r**3, eighth, lambda r: r**2)
    cos = in_square(lambda r: (mp.cos(r) - 1 + r**2 / 2) / r**4, eighth, lambda r: r**4)
    cot = in_square(lambda r: (r * mp.cot(r) - 1) / r**2, eighth, lambda r: r**2)
    arcsin = in_square(lambda x: (mp.asin(x) - x) / x**3, half, lambda x: x**2)
    arctan = in_square(lambda t: (mp.atan(t) - t) / t**3, mp.mpf(0.6), lambda t: t**2)
    cbrt = on_range(lambda e: (1 / mp.cbrt(1 - e) - 1) / e, -0.115, 0.115, lambda e: e)
    erf = in_square(lambda x: mp.erf(x) / x - 1, half)
    log_gamma = on_range(lambda t: mp.loggamma(2 + t) / t, -0.5, 0.5)
    stirling = in_square(lambda w: stirling_remainder(1 / w) / w, half / 4, lambda w: w)
    with mp.workprec(1300):
        two_over_pi = int(mp.ldexp(2 / mp.pi, 1216))
    central = both(central_tables, 7, 13)
    return {
        "LN2": {bits: split_ln2(bits) for bits in PRECISION},
        "EXP": both(exp_table, 5, 11),
        "LOG": both(log_table, 3, 7),
        "TANH": both(tanh_table, 4, 8),
        "EIGHTHS": {bits: roots_of_two(8, bits) for bits in PRECISION},
        "EIGHTHS_ERRORS": {bits: root_errors(8, bits) for bits in PRECISION},
        "EXPM1": both(expm1, 3, 7),
        "SINH": both(sinh, 4, 7),
        "ARCTANH": both(arctanh, 4, 9),
        "LOGS": {bits: short_logs(bits) for bits in PRECISION},
        "LOGS_LOW": {bits: short_log_errors(bits) for bits in PRECISION},
        "STEPS": roots_of_two(32, 32),
        "STEPS_ERRORS": root_errors(32, 32),
        "SIN": {64: sin(7, 64)},
        "COS": {64: cos(6, 64)},
        "COT": both(cot, 4, 9),
        "ARCSIN": both(arcsin, 6, 13),
        "ARCTAN": both(arctan, 7, 15),
        "CBRT": both(cbrt, 5, 12),
        "ERF": both(erf, 5, 9),
        "ERFC": both(erfc_table, 11, 26),
        "ERF_TAIL": both(partial(erfc_table, is_for_erf=True), 7, 15),
        "LOG_GAMMA": {64: log_gamma(20, 64)},
        "STIRLING": {64: stirling(6, 64)},
        "ROUGH_SIN": {64: in_square(mp.sinc, 2 * eighth)(5, 64)},
        "TWO_OVER_PI": two_over_pi,
        "NORMAL_NUMERATOR": {bits: sides[0] for bits, sides in central.items()},
        "NORMAL_DENOMINATOR": {bits: sides[1] for bits, sides in central.items()},
        "NORMAL_TAIL": both(tail_table, 11, 26),
    }


if __name__ == "__main__":
    for name, table in tables().items():
        print(f"{name} = {table}")

"""Normal, uniform, exponential and gamma draws."""

from __future__ import annotations

import math
from collections.abc import Sequence

from lanewise.formats import FORMATS
from lanewise.kernels.access import storage_type
from lanewise.kernels.cast import Cast
from lanewise.kernels.coefficients import NORMAL_DENOMINATOR, NORMAL_NUMERATOR, NORMAL_TAIL
from lanewise.kernels.elementary import log_of_normal, polynomial
from lanewise.kernels.sampling.elementary import exp_minus, log, polynomials
from lanewise.kernels.sampling.philox import (
    EXPONENTIAL,
    GAMMA_ATTEMPTS,
    GAMMA_BOOST,
    NORMAL,
    UNIFORM,
    Key,
    block_words,
    word_at,
)
from lanewise.kernels.sampling.sampler import Batch, Constraint, FloatSampler
from lanewise.lang import (
    F32,
    F64,
    I32,
    I64,
    MASK,
    U32,
    Lanes,
    Type,
    Variable,
    any_lane,
    constant,
    maximum,
    minimum,
    otherwise,
    sqrt,
    when,
    where,
    while_,
)

# Within this many high words of either end, u is less than 2^-14 from 0 or 1. Anywhere else, the
# low word moves z by under an eighth of the error that float32 is allowed, so that type ignores it.
_TAIL_WORDS = 1 << 18


class Normal(FloatSampler):
    """mean + std·z, where all three and each step are rounded to the result's type.

    The quantile z of u is 2u - 1 times a smooth function of v = 4u(1 - u), which is the same for
    both tails. A rational function of √v covers all but the far tails, and needs no logarithm. A
    polynomial in √(-log v) covers the rest.
    """

    names = ("mean", "std")

    def draw(self, batch: Batch) -> None:
        (mean, std), type = batch.parameters, storage_type(self.result)
        words = [batch.words(kind) for kind in NORMAL[: type.size // 4]]
        for _ in batch.tiles(prefetch=True):
            z = central_quantile(type, *(each.value for each in words))
            batch.finish(mean.value + std.value * z, is_in_tail(words[0].value))

    def settle(self, key: Key[Lanes], index: Lanes, *parameters: Lanes) -> Lanes:
        mean, std = parameters
        return mean + std * tail_quantile(mean.type, *(word_at(key, index, n) for n in NORMAL))


def is_in_tail(high: Lanes) -> Lanes:
    return (high + _TAIL_WORDS) < 2 * _TAIL_WORDS


def central_quantile(type: Type, high: Lanes, low: Lanes | None = None) -> Lanes:
    centred, v = _arguments(type, high, low)
    above, below = polynomials(sqrt(v), NORMAL_NUMERATOR[type.bits], NORMAL_DENOMINATOR[type.bits])
    return centred * above / below


def tail_quantile(type: Type, high: Lanes, low: Lanes) -> Lanes:
    centred, v = _arguments(type, high, low)
    return centred * polynomial(sqrt(-log_of_normal(v)) - 4.5, NORMAL_TAIL[type.bits])


def _arguments(type: Type, high: Lanes, low: Lanes | None) -> tuple[Lanes, Lanes]:
    """2u - 1 and v. Without its low word, u is the middle of the range that is left open."""
    # Flipping every bit turns u into 1 - u, which keeps the upper tail as precise as the lower.
    flip = high.view(I32) >> 31
    whole = (high.view(I32) ^ flip).to(type)
    fraction = 0.5 if low is None else ((low ^ flip.view(U32)).to(type) + 0.5) * 2.0**-32
    both_tails = (whole + fraction) * 2.0**-31
    centred = where(flip < 0, 1 - both_tails, both_tails - 1)
    return centred, both_tails * (2 - both_tails)


_MARGIN = 1e-4


def _is_finite_size(x: Lanes) -> Lanes:
    return (x >= 0) & (x < math.inf)


class Uniform(FloatSampler):
    """low + (high - low)·u, where u has as many bits as the result's significand."""

    names = ("low", "high")

    @property
    def rules(self) -> Sequence[Constraint]:
        demand = f"high - low must be from 0 to the greatest {self.result}"
        return [Constraint((0, 1), lambda low, high: _is_finite_size(high - low), demand)]

    def draw(self, batch: Batch) -> None:
        words = [batch.words(kind) for kind in UNIFORM[: self.result.size // 4]]
        for _ in batch.tiles(prefetch=True):
            low, high = (column.value for column in batch.parameters)
            if low.type == F32:
                u = (words[0].value >> 8).view(I32).to(F32) * 2.0**-24
            else:
                u = words[0].value.to(F64) * 2.0**-32
                u += (words[1].value >> 11).view(I32).to(F64) * 2.0**-53
            x = low + (high - low) * u
            # Rounding gives `high` half a share and `low` half a share, so this evens them out.
            batch.finish(where(x < high, x, low))


class _InFloat64(FloatSampler):
    """A float32 result is the float64 one, rounded."""

    lane_bytes = 8

    @property
    def widenings(self) -> list[Cast]:
        return [Cast(format, FORMATS["float64"]) for format in self.formats]

    def _stored(self, x: Lanes) -> Lanes:
        return x.to(storage_type(self.result))


class ScaledExponential(_InFloat64):
    names = ("scale",)

    def draw(self, batch: Batch) -> None:
        (scale,), (high, low) = batch.parameters, map(batch.words, EXPONENTIAL)
        for _ in batch.tiles(prefetch=True):
            batch.finish(self._stored(scale.value * -_log_uniform(high.value, low.value)))


class Gamma(_InFloat64):
    """Marsaglia and Tsang's method. Each attempt has a Philox block of its own.

    An attempt has a normal z and a uniform u. With d = shape - 1/3 and t = z / √(9d), it gives
    d·(1 + t)³ if log u < -H, where H is 3d times the integral of s³ / (1 + s) from 0 to t. A shape
    below 1 is raised by 1, and its draw is multiplied by a boost: another uniform to the 1 / shape.
    """

    names = ("shape", "scale")

    @property
    def rules(self) -> Sequence[Constraint]:
        return [
            Constraint((number,), _is_finite_size, f"a {name} must be finite and at least 0")
            for number, name in enumerate(self.names)
        ]

    def draw(self, batch: Batch) -> None:
        """Makes the first attempt, and defers unless a bound on H shows that it is accepted."""
        (shape, scale), indices = batch.parameters, batch.indices()
        high, low, chance, spare = (batch.column(U32) for _ in range(4))
        normal, slope, boost = (batch.column(F64) for _ in range(3))
        # Each loop's roots and divisions run beside its other work, so they are spread among them.
        for _ in batch.tiles(narrow=True):
            slope.value = _slope(_reduced_shape(shape.value))
            words = block_words(batch.key, indices.value, GAMMA_ATTEMPTS[0])
            high.value, low.value, chance.value, spare.value = (word.to(U32) for word in words)
        for _ in batch.tiles(prefetch=True):
            normal.value = central_quantile(F64, high.value, low.value)
        with when(any_lane(batch.extremes(shape)[0] < 1)):
            leading = batch.words(GAMMA_BOOST)
            for _ in batch.tiles():
                boost.value = _log_uniform(leading.value, spare.value)
            for _ in batch.tiles():
                boost.value = _boost(shape.value, boost.value)
        with otherwise():
            for _ in batch.tiles():
                boost.value = constant(1, F64)
        for _ in batch.tiles():
            d, z = _reduced_shape(shape.value), normal.value
            t = z * slope.value
            # This is the upper bound on H of `_screened`, with e^-H ≥ 1 - H.
            left_over, product = (~chance.value).to(F64), z * t
            is_accepted = left_over * (1 + t) > product * product * ((t + 5) * (2.0**32 / 60))
            x = _cubed(d, t) * boost.value * scale.value
            in_tail = is_in_tail(high.value)
            low.value = where(in_tail, 0, t.to(F32)).view(U32)  # The column is free by now.
            batch.finish(self._stored(x), ~is_accepted | in_tail, boost, low, chance)

    def settle(self, key: Key[Lanes], index: Lanes, *parameters: Lanes) -> Lanes:
        """An attempt fails once in 20 at most, so the last of the 64 is never reached."""
        shape, scale, boost, first_t, first_chance = parameters
        d, width = _reduced_shape(shape), index.width
        _, has_failed = _screened(d, first_t.view(F32), first_chance)
        attempt, slope = Variable(has_failed.to(I64) + GAMMA_ATTEMPTS.start), _slope(d)
        kept, is_open = Variable(constant(0, F64, width)), Variable(constant(1, MASK, width))
        with while_(lambda: any_lane(is_open.value)):
            high, low, *chance = (x.to(U32) for x in block_words(key, index, attempt.value))
            z = Variable(central_quantile(F64, high, low))
            with when(any_lane(is_in_tail(high)), rare=True):
                z.value = where(is_in_tail(high), tail_quantile(F64, high, low), z.value)
            t = z.value * slope
            kept.value = where(is_open.value, t, kept.value)
            passes, fails = map(Variable, _screened(d, t.to(F32), chance[0]))
            with when(any_lane(is_open.value & ~passes.value & ~fails.value), rare=True):
                fails.value = (t <= -1) | (_log_uniform(*chance) >= -_hurdle(d, z.value, t))
            attempt.value += 1
            is_open.value &= fails.value & (attempt.value < GAMMA_ATTEMPTS.stop)
        return self._stored(_cubed(d, kept.value) * boost * scale)


def _screened(d: Lanes, t: Lanes, high: Lanes) -> tuple[Lanes, Lanes]:
    """Whether an attempt surely passes, and whether it surely fails, in float32.

    With g = 3dt⁴/4, H lies between g / (1 + 4t/5) and g·(1 + t/5) / (1 + t), since 1 / (1 + s) is
    convex. The margin is several times what rounding, and the uniform's low word, can change.
    """
    is_precise = high >= 2**16
    drawn = -log_of_normal(maximum(high, 1).to(F32) * 2.0**-32)
    g = (0.75 * d.to(F32) * t * t) * (t * t)
    least, most = drawn - _MARGIN, drawn + _MARGIN
    passes = (least > 0) & (least * (1 - _MARGIN + t) > g * (1 + t * 0.2) * (1 + _MARGIN))
    fails = most * (1 + t * 0.8) < g * (1 - _MARGIN)
    return is_precise & passes, is_precise & fails & (g < math.inf)


def _log_uniform(high: Lanes, low: Lanes) -> Lanes:
    """It is always below 0."""
    u = (high.to(F64) * 2.0**32 + (low.to(F64) + 0.5)) * 2.0**-64
    return log(minimum(u, 1 - 2.0**-53))


def _boost(shape: Lanes, log_u: Lanes) -> Lanes:
    """Its square root is a normal number, so only the product can underflow."""
    root = exp_minus(minimum(abs(log_u * (0.5 / shape)), 700), 12)
    return where(shape < 1, root * root, 1)


def _reduced_shape(shape: Lanes) -> Lanes:
    return shape + where(shape < 1, constant(2 / 3, F64), -1 / 3)


def _slope(d: Lanes) -> Lanes:
    return 1 / sqrt(9 * d)


def _cubed(d: Lanes, t: Lanes) -> Lanes:
    """d·(1 + t)³. Under a huge shape t is tiny, and rounding 1 + t would skip most results."""
    base, is_near = 1 + t, (t > -0.5) & (t != 0)
    return where(is_near, d + d * (t * (3 + t * (3 + t))), d * (base * base * base))


def _hurdle(d: Lanes, z: Lanes, t: Lanes) -> Lanes:
    """H, for t above -1. Its closed form cancels where t is small, so there it is a series."""
    series = polynomial(t, [(-1) ** k / (3 * (k + 4)) for k in range(12)])
    closed = 3 * d * (polynomial(t, [0, 1, -1 / 2, 1 / 3]) - log(1 + t))
    return where(abs(t) < 1 / 16, (z * t) * (z * t) * series, closed)

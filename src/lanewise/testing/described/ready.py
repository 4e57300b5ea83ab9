"""Definitions of common operators that Lanewise has no kernels for.

They use only the public `Operator`, so they are also its examples. docs/bounds.md derives their
bounds.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from scipy import special

from lanewise.testing.described.operator import Operator

Floats = NDArray[np.float64]

FLOAT_TYPES = ("float32", "float16", "bfloat16", "float64")

Padding = Callable[[int], int]


def _to_multiple(tile: int, length: int) -> int:
    return -length % tile


# How many lanes a kernel adds to a row of some length, by the size that it pads the row to.
_PADDINGS: dict[str, Padding] = {
    "a power of two": lambda length: (1 << (length - 1).bit_length()) - length,
    **{f"a multiple of {1 << bits}": partial(_to_multiple, 1 << bits) for bits in range(2, 13)},
}


@dataclass(frozen=True)
class Roundoff:
    digits: int
    """The bits of the significand."""
    greatest: float
    least_normal: float

    @classmethod
    def of(cls, dtype: Any) -> Roundoff:
        import ml_dtypes  # It is slow to import, and most commands do not need it.

        info = ml_dtypes.finfo(dtype)
        return cls(info.nmant + 1, float(info.max), float(info.smallest_normal))

    @property
    def unit(self) -> float:
        """The relative error of one rounding in the kernel, plus one in the float64 reference."""
        return 2.0**-self.digits + 2.0**-53

    @property
    def least(self) -> float:
        """The least positive value."""
        return self.least_normal * 2.0 ** (1 - self.digits)

    @property
    def underflow(self) -> float:
        """What an intermediate value may lose near zero. Hardware does not flush float16."""
        return self.least if self.digits == 11 else self.least_normal


# This is the error of formula 7.1.26 of Abramowitz and Stegun when it is evaluated in float32.
_USUAL_ERF_ERROR = 2.0**-20


def exp_bound(x: Floats, *, exact: Floats, dtype: Any) -> Floats:
    """Four units in the last place."""
    roundoff = Roundoff.of(dtype)
    _, exponent = np.frexp(np.maximum(exact, roundoff.least_normal))
    return np.where(np.isfinite(exact), np.ldexp(4.0, exponent - roundoff.digits), 0)


def gelu(x: Floats) -> Floats:
    return np.where(x == -np.inf, 0, x * special.ndtr(x))


def gelu_bound(x: Floats, *, exact: Floats, dtype: Any) -> Floats:
    """The error of 0.5·x·(1 + erf(x/√2)) with an erf that is good to a few ulp of 1."""
    roundoff = Roundoff.of(dtype)
    usual_error = _USUAL_ERF_ERROR if roundoff.digits <= 24 else 0
    erf_error = np.where(np.abs(x) < 4, max(6 * roundoff.unit, usual_error), 4 * roundoff.unit)
    bound = np.abs(x) / 2 * erf_error + 4 * roundoff.unit * np.abs(exact) + roundoff.underflow
    # x·(1 + erf) may overflow before it is halved, and at an infinity it may be NaN.
    bound = np.where(x > roundoff.greatest / 2, np.inf, bound)
    return np.where(np.isfinite(x), bound, np.nan)


def _gelu_by_tanh(x: Floats) -> Floats:
    return np.asarray(x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2)


EXP = Operator(
    "exp", np.exp, shapes={"x": (...,)}, strided=True, dtypes=FLOAT_TYPES, bound=exp_bound
)

GELU = Operator(
    "gelu",
    gelu,
    shapes={"x": (...,)},
    strided=True,
    dtypes=FLOAT_TYPES,
    bound=gelu_bound,
    mistakes={
        "uses the tanh approximation": _gelu_by_tanh,
        "uses the sigmoid approximation": lambda x: x * special.expit(1.702 * x),
    },
)


# exp of this is zero in every type.
_FAR_BELOW = -2000.0


def softmax(x: Floats) -> Floats:
    terms = np.exp(x - x.max(-1, keepdims=True))
    return np.asarray(terms / terms.sum(-1, keepdims=True))


def softmax_bound(x: Floats, *, exact: Floats, dtype: Any) -> Floats:
    """The error of a sum in any order, online or not, with an exp that is good to 2 ulp."""
    roundoff, top = Roundoff.of(dtype), x.max(-1, keepdims=True)
    # The errors below are relative, in units of one rounding.
    of_term = np.where(exact > 0, 9 * (x != top) - 4 * np.log(exact), 0)
    # A term that is less than one rounding of the sum can lose no more than itself.
    additions = np.minimum(exact / roundoff.unit, 1).sum(-1, keepdims=True) - 1
    # A sum that may lose half of itself can stall, and then every term counts.
    every_term = np.count_nonzero(exact, -1, keepdims=True)
    additions = np.where(additions * roundoff.unit > 0.5, every_term, additions)
    # If every term is 1 or 0, the sum is a count, which any order gets right.
    is_count = np.all((x == 0) | (x <= _FAR_BELOW), -1, keepdims=True) & (top == 0)
    is_count &= additions < 2.0**roundoff.digits
    additions = np.where(is_count, np.minimum(additions, math.log2(x.shape[-1])), additions)
    of_sum = 4 * additions + (exact * of_term).sum(-1, keepdims=True)
    allowed = exact * (of_term + of_sum + 6) * roundoff.unit + 2 * roundoff.underflow
    # A sum of many ones overflows float16.
    may_overflow = exact.max(-1, keepdims=True) * roundoff.greatest < 2
    # A row that holds +inf, or nothing but -inf, has no agreed result.
    return np.where(np.isinf(top) | may_overflow, np.inf, allowed)


def long_rows_with_tight_bounds(random: Generator, dtype: Any) -> Iterator[Floats]:
    """The bound on a long sum is loose unless few terms count, or all of them are 1."""
    for length in (300, 1025, 2500, 4099, 8200, 16_390, 33_001, 70_001):
        rows = np.full((3, length), _FAR_BELOW)
        rows[0, random.integers(0, length, 12)] = random.uniform(-2, 2, 12)
        rows[0, -1] = 1.3
        count = min(length, 2 ** Roundoff.of(dtype).digits) - 1
        rows[1, random.permutation(length)[: count - 1 + count % 2]] = 0
        rows[2, -1] = 0
        yield rows


def _with_maximum(x: Floats, top: Floats) -> Floats:
    """Exponentials that underflow and overflow as they do in float32."""
    terms = np.exp(x - top).astype(np.float32).astype(np.float64)
    return np.asarray(terms / terms.sum(-1, keepdims=True))


def _padded_softmax(padding: Padding, x: Floats) -> Floats:
    zeros = np.zeros((*x.shape[:-1], padding(x.shape[-1])))
    return softmax(np.concatenate([x, zeros], -1))[..., : x.shape[-1]]


SOFTMAX = Operator(
    "softmax",
    softmax,
    shapes={"x": (..., "n")},
    strided=True,
    dtypes=FLOAT_TYPES,
    bound=softmax_bound,
    cases={"precision": long_rows_with_tight_bounds},
    mistakes={
        "starts its maximum from 0": lambda x: _with_maximum(x, x.max(-1, None, True, initial=0)),
        "does not subtract the maximum": lambda x: _with_maximum(x, np.zeros(())),
        "subtracts the maximum of the whole array": lambda x: _with_maximum(x, x.max()),
        "works along the first axis": lambda x: softmax(x.T).T,
        **{
            f"counts zeros in the lanes that pad a row to {size}": partial(_padded_softmax, padding)
            for size, padding in _PADDINGS.items()
        },
    },
)


EPSILON = 1e-5


def layer_norm(x: Floats, weight: Floats | None, bias: Floats | None) -> Floats:
    return _divided(x, weight, bias, np.sqrt(_variance(x) + EPSILON))


def layer_norm_bound(
    x: Floats, weight: Floats | None, bias: Floats | None, *, exact: Floats, dtype: Any
) -> Floats:
    """The error of two passes or of Welford's method, with sums in any order."""
    roundoff, length = Roundoff.of(dtype), x.shape[-1]
    unit = roundoff.unit
    scale = np.ones(()) if weight is None else np.abs(weight)
    offset = np.zeros(()) if bias is None else np.abs(bias)
    mean, variance = x.mean(-1, keepdims=True), _variance(x)
    magnitude = np.abs(x).mean(-1, keepdims=True)

    mean_error = (length + 4) * unit * magnitude + roundoff.underflow
    variance_error = (length + 4) * unit * variance + 2 * roundoff.underflow
    variance_error += mean_error * (2 * np.sqrt(variance) + mean_error)
    reciprocal = 1 / np.sqrt(variance + EPSILON)
    greatest_reciprocal = 1 / np.sqrt(np.maximum(variance - variance_error, 0) + EPSILON)
    least_reciprocal = 1 / np.sqrt(variance + variance_error + EPSILON)
    reciprocal_error = np.maximum(greatest_reciprocal - reciprocal, reciprocal - least_reciprocal)

    # Some kernels scale x and the mean before they subtract them.
    centred_error = mean_error + 3 * unit * (np.abs(x) + np.abs(mean))
    centred = np.abs(x - mean)
    error = centred_error * greatest_reciprocal
    error += centred * (reciprocal_error + 8 * unit * greatest_reciprocal)
    allowed = scale * error + 2 * unit * offset + roundoff.underflow * (2 + centred + scale)

    # The sums, a square, or a product on the way to the result may overflow.
    peak = np.abs(x).max(-1, keepdims=True)
    sums = np.maximum(length * np.maximum(variance + mean_error**2, magnitude), peak**2)
    products = scale * (1 + 2 * peak) * np.maximum(greatest_reciprocal, 1) + offset
    may_overflow = (2 * sums > roundoff.greatest) | (products > roundoff.greatest)
    return np.where(may_overflow | np.isinf(peak), np.inf, allowed)


def sparse_long_rows(random: Generator, dtype: Any) -> Iterator[tuple[Floats, ...]]:
    """In a row that is mostly zeros, the mean has a small error however long the row is.

    If its variance is also far below epsilon, the error of the variance does not matter either.
    """
    for length in (300, 1025, 2500, 4099, 8200, 16_390, 70_001):
        rows = np.zeros((3, length))
        rows[:, random.integers(0, length, 7)] = random.uniform(-8, 8, (3, 7))
        rows[:, -1] = random.uniform(4, 8, 3)
        rows[2] *= 2.0**-10
        yield rows, random.uniform(0.5, 2, length), random.uniform(-1, 1, length) * 2.0**-10


def rows_far_from_zero(random: Generator, dtype: Any) -> Iterator[tuple[Floats, ...]]:
    """E[x²] − E[x]² loses the square of mean / deviation, where a sound method loses it once."""
    digits = Roundoff.of(dtype).digits
    means = 2.0 ** np.linspace(digits / 4, digits * 0.6, 12)[:, None]
    for length in (4, 16, 64, 256, 1024):
        rows = (means + random.standard_normal((12, length))) * min(1, 2.0 ** (digits - 15))
        yield rows, random.uniform(0.5, 2, length), random.uniform(-1, 1, length)


def _variance(x: Floats) -> Floats:
    return np.asarray(x.var(-1, keepdims=True))


def _divided(x: Floats, weight: Floats | None, bias: Floats | None, divisor: Floats) -> Floats:
    y = (x - x.mean(-1, keepdims=True)) / divisor
    y = y if weight is None else y * weight
    return np.asarray(y if bias is None else y + bias)


def _unbiased(x: Floats, weight: Floats | None, bias: Floats | None) -> Floats:
    variance = _variance(x) * x.shape[-1] / max(x.shape[-1] - 1, 1)
    return _divided(x, weight, bias, np.sqrt(variance + EPSILON))


def _padded_variance(
    padding: Padding, x: Floats, weight: Floats | None, bias: Floats | None
) -> Floats:
    """Each lane that is loaded as zero adds (0 - mean)² to the sum."""
    extra = padding(x.shape[-1]) / x.shape[-1] * x.mean(-1, keepdims=True) ** 2
    return _divided(x, weight, bias, np.sqrt(_variance(x) + extra + EPSILON))


def _padded_row(padding: Padding, x: Floats, weight: Floats | None, bias: Floats | None) -> Floats:
    padded = np.concatenate([x, np.zeros((*x.shape[:-1], padding(x.shape[-1])))], -1)
    y = layer_norm(padded, None, None)[..., : x.shape[-1]] * (1 if weight is None else weight)
    return np.asarray(y if bias is None else y + bias)


LAYER_NORM = Operator(
    "layer_norm",
    layer_norm,
    shapes={"x": (..., "n"), "weight": ("n",), "bias": ("n",)},
    optional=("weight", "bias"),
    strided=True,
    dtypes=FLOAT_TYPES,
    bound=layer_norm_bound,
    cases={"precision": sparse_long_rows, "shifts": rows_far_from_zero},
    mistakes={
        "divides the variance by n - 1": _unbiased,
        "adds epsilon after the square root": lambda x, weight, bias: _divided(
            x, weight, bias, np.sqrt(_variance(x)) + EPSILON
        ),
        "uses an epsilon of 1e-6": lambda x, weight, bias: _divided(
            x, weight, bias, np.sqrt(_variance(x) + 1e-6)
        ),
        "ignores `weight`": lambda x, weight, bias: layer_norm(x, None, bias),
        "ignores `bias`": lambda x, weight, bias: layer_norm(x, weight, None),
        **{
            f"its {sums} the lanes that pad a row to {size}": partial(mistake, padding)
            for sums, mistake in (
                ("variance counts", _padded_variance),
                ("mean and variance count", _padded_row),
            )
            for size, padding in _PADDINGS.items()
        },
    },
)


Pair = tuple[Floats, Floats]


def matmul_bound(a: Floats, b: Floats, *, dtype: Any) -> Floats:
    """(nonzero products + 2) roundings of |a|·|b|; none where every order is exact."""
    roundoff = Roundoff.of(dtype)
    magnitudes = np.abs(a) @ np.abs(b)
    products = (a != 0).astype(np.float64) @ (b != 0).astype(np.float64)
    allowed = (products + 2) * (roundoff.unit * magnitudes + roundoff.underflow)
    if np.array_equal(a, np.rint(a)) and np.array_equal(b, np.rint(b)):
        # Every partial sum is then an integer that the type holds. A zero may have either sign.
        allowed = np.where(magnitudes < 2.0**roundoff.digits, roundoff.least, allowed)
    allowed = np.where(magnitudes + allowed > roundoff.greatest, np.inf, allowed)
    # A compensated sum turns an infinite term into NaN.
    is_finite = np.isfinite(a).all(1, keepdims=True) & np.isfinite(b).all(0, keepdims=True)
    return np.where(is_finite, allowed, np.nan)


def draw_matrices(random: Generator, shapes: Mapping[str, tuple[int, ...]], dtype: Any) -> Pair:
    """Real numbers for a short sum. For a long one, integers on which every order is exact.

    The integers of one factor take all the bits that are left, so a narrower type loses some.
    """
    length, digits = shapes["a"][1], Roundoff.of(dtype).digits
    if length <= min(digits * 2, 2 ** (digits - 5)) and random.random() < 0.7:
        return random.standard_normal(shapes["a"]), random.standard_normal(shapes["b"])
    terms = min(length, 2 ** (digits - 2))
    room = (2**digits - 1) // terms
    narrow = min(3, math.isqrt(room))
    limits = random.permutation([narrow, room // narrow])
    a, b = (
        random.integers(1, limit, shape, endpoint=True) * random.choice((-1.0, 1.0), shape)
        for limit, shape in zip(limits, shapes.values(), strict=True)
    )
    if terms < length:
        a *= random.permuted(np.broadcast_to(np.arange(length) < terms, a.shape), axis=1)
    return a, b


def long_sums_with_tight_bounds(random: Generator, dtype: Any) -> Iterator[Pair]:
    for m, k, n in ((5, 300, 7), (65, 129, 67), (130, 515, 131), (17, 4099, 18), (3, 20_001, 3)):
        # A few products of full precision show inputs that are rounded to a narrower type.
        a, b = random.standard_normal((m, k)), random.standard_normal((k, n))
        yield a * (random.random((m, k)) < 4 / k), b
        yield a, b * (random.random((k, n)) < 4 / k)
        # Sums that only grow show a narrow accumulator.
        a, b = draw_matrices(random, {"a": (m, k), "b": (k, n)}, dtype)
        yield np.abs(a), np.abs(b)


def zeros_that_meet_nan(random: Generator, dtype: Any) -> Iterator[Pair]:
    """A kernel that skips zeros loses the NaN of 0·NaN and of 0·inf."""
    for poison in (np.nan, np.inf):
        a, b = random.standard_normal((2, 19, 19))
        a[:, 7], b[7, 3] = 0, poison
        yield a, b
        yield b.T, a.T


MATMUL = Operator(
    "matmul",
    np.matmul,
    shapes={"a": ("m", "k"), "b": ("k", "n")},
    strided=True,
    dtypes=FLOAT_TYPES,
    bound=matmul_bound,
    draw=draw_matrices,
    cases={"precision": long_sums_with_tight_bounds, "nan": zeros_that_meet_nan},
)


READY_MADE = {operator.name: operator for operator in (SOFTMAX, LAYER_NORM, MATMUL, GELU, EXP)}

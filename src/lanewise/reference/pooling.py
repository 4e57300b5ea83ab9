"""Max, sum, average and L2 pooling. `args` and `geometry` are the arguments of `WindowGrid`."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol

import numpy as np

from lanewise.formats import FORMATS, Format, format_of
from lanewise.reference.bits import FLOATS, Array, from_ranks, operand, ranks
from lanewise.reference.casting import cast, named_rounding, round_halves
from lanewise.reference.windows import GatheredCells, WindowGrid

_NUMBERS = (*FLOATS, *(name for name, format in FORMATS.items() if format.is_integer))
_TYPES = (*_NUMBERS, "bool")

_Statistic = Literal["sum", "mean", "root_mean_square", "root_sum_square"]

_L2: dict[bool, _Statistic] = {True: "root_mean_square", False: "root_sum_square"}


class Arithmetic(Protocol):
    @property
    def fractional_bits(self) -> int: ...


def max_pool(
    x: object,
    *args: Any,
    return_indices: bool = False,
    **geometry: Any,
) -> Any:
    """Each window's greatest real cell, and if asked the position of the first that holds it."""
    array, format = operand(x, _TYPES)
    windows = WindowGrid(array.shape, *args, **geometry)

    def reduce(cells: GatheredCells) -> list[Array]:
        best = cells.values.max(axis=0)
        if not return_indices:
            return [best]
        holds = (cells.values == best) & (cells.positions >= 0)
        return [best, np.where(holds, cells.positions, array.size).min(axis=0)]

    ordered = ranks(array, nan_is_greatest=True)
    least = 0 if format.kind == "bool" else np.iinfo(ordered.dtype).min
    best, *indices = windows.map(ordered, least, reduce)
    values = from_ranks(best, format)
    return (values, *indices) if return_indices else values


def avg_pool(x: object, *args: Any, **options: Any) -> Array:
    """Σx / D. Of the float results that are right (see `avg_pool_exact`), this is the nearest."""
    return _nearest(_pool(x, "mean", *args, **options))


def l2_pool(x: object, *args: Any, mean: bool = True, **options: Any) -> Array:
    """sqrt(Σx² / D), or sqrt(Σx²). For floats, see also `l2_pool_exact`."""
    return _nearest(_pool(x, _L2[mean], *args, **options))


def avg_pool_exact(x: object, *args: Any, **options: Any) -> Any:
    """The `Estimate` of what `avg_pool` of floats, with the same arguments, may give."""
    return _pool(operand(x, FLOATS)[0], "mean", *args, **options)


def l2_pool_exact(x: object, *args: Any, mean: bool = True, **options: Any) -> Any:
    return _pool(operand(x, FLOATS)[0], _L2[mean], *args, **options)


def _nearest(result: Array | Estimate) -> Array:
    return result.rounded() if isinstance(result, Estimate) else result


def sum_pool(x: object, *args: Any, dtype: object = None, **geometry: Any) -> Array:
    """Σx. Integers are exact, then saturate. For floats, see also `sum_pool_exact`."""
    array, format = operand(x, _TYPES)
    if format.kind == "float":
        return sum_pool_exact(array, *args, dtype=dtype, **geometry).rounded()
    default = "uint64" if format.kind == "uint" else "int64"
    result = _sum_format(default if dtype is None else dtype, _NUMBERS)
    terms = _without_overflow(ranks(array, nan_is_greatest=True), format)
    windows = WindowGrid(array.shape, *args, **geometry)
    (totals,) = windows.map(terms, 0, lambda cells: [cells.values.sum(axis=0)])
    totals = totals.astype(object)
    if result.is_integer:
        return np.asarray(totals.clip(result.lowest, result.highest), result.dtype)
    # Python rounds an int to the nearest float64. A narrower type must not be rounded twice.
    to_float = np.vectorize(float if result.size == 8 else _rounded_to_odd, [np.float64])
    return cast(to_float(totals), result, saturate=True)


def sum_pool_exact(x: object, *args: Any, dtype: object = None, **geometry: Any) -> Estimate:
    """What `sum_pool` of floats, with the same arguments, may give."""
    array, format = operand(x, FLOATS)
    result = _sum_format(format if dtype is None else dtype, FLOATS)
    wider = cast(array, "float64") if result.size == 8 else array
    windows = WindowGrid(array.shape, *args, **geometry)
    return replace(_estimate(wider, format_of(wider.dtype), windows, "sum", False), format=result)


def _sum_format(dtype: object, allowed: tuple[str, ...]) -> Format:
    if (format := format_of(dtype)).name not in allowed:
        raise TypeError(f"dtype={dtype!r} is not one of {', '.join(allowed)}")
    return format


def _rounded_to_odd(n: int) -> float:
    dropped = max(abs(n).bit_length() - 53, 0)
    kept, lost = divmod(abs(n), 1 << dropped)
    return math.copysign(math.ldexp(kept | (lost != 0), dropped), n)


def _without_overflow(x: Array, format: Format) -> Array:
    """Integers in which no sum of squares overflows: Python's own, for the wide types."""
    return x.astype(object if format.size >= 4 else np.int64)


def _divisor(cells: GatheredCells, statistic: _Statistic, count_padding: bool) -> Array:
    if statistic in ("sum", "root_sum_square"):
        return np.ones_like(cells.real)
    return cells.padded if count_padding else cells.real


def _pool(
    given: object,
    statistic: _Statistic,
    *args: Any,
    count_padding: bool = True,
    rounding: str | None = None,
    zero_point: int = 0,
    arithmetic: Arithmetic | None = None,
    **geometry: Any,
) -> Array | Estimate:
    x, format = operand(given, _NUMBERS)
    windows = WindowGrid(x.shape, *args, **geometry)
    if format.kind == "float":
        if rounding is not None or zero_point or arithmetic is not None:
            raise ValueError(f"rounding, zero_point and arithmetic are for integers, not {format}")
        return _estimate(x, format, windows, statistic, count_padding)
    mode = named_rounding(rounding, "nearest_away")
    if not format.lowest <= zero_point <= format.highest:
        raise ValueError(f"zero_point={zero_point!r} does not fit in {format}")
    fixed = None if arithmetic is None else FixedPoint(format, arithmetic.fractional_bits)
    if fixed and (len(windows.space) != 2 or windows.dilated or statistic == "root_sum_square"):
        raise ValueError("arithmetic takes 2-D windows, with no dilation and with mean=True")
    if fixed and (rounding is not None or zero_point):
        raise ValueError("arithmetic takes no rounding or zero_point")

    def reduce(cells: GatheredCells) -> list[Array]:
        terms, divisor = cells.values, _divisor(cells, statistic, count_padding)
        if fixed:
            return [(fixed.mean if statistic == "mean" else fixed.root_mean_square)(terms, divisor)]
        if statistic == "mean":
            double = 2 * terms.sum(axis=0)
            halves, remainder = double // divisor, double % divisor
        else:
            quadruple = 4 * (terms * terms).sum(axis=0)
            halves = _integer_root(quadruple // divisor)
            remainder = quadruple - halves * halves * divisor
        return [round_halves(halves + 2 * int(zero_point), remainder != 0, mode)]

    # Measured from the zero point, padding is 0 whether or not it is counted.
    (result,) = windows.map(_without_overflow(x, format) - int(zero_point), 0, reduce)
    return np.asarray(result.clip(format.lowest, format.highest), format.dtype)


def _integer_root(n: Array) -> Array:
    if n.dtype == object:
        return np.asarray(np.frompyfunc(math.isqrt, 1, 1)(n))
    root = np.sqrt(n).astype(np.int64)
    return np.asarray(root - (root * root > n) + ((root + 1) ** 2 <= n))


def _estimate(
    x: Array, format: Format, windows: WindowGrid, statistic: _Statistic, count_padding: bool
) -> Estimate:
    def reduce(cells: GatheredCells) -> list[Array]:
        divisor = _divisor(cells, statistic, count_padding)
        # Each window is scaled to about 1, so that no sum or square leaves the type's range.
        values, exponent = cells.values, np.int32(0)
        if format.size == 8:
            _, exponent = np.frexp(np.where(np.isfinite(values), np.abs(values), 0).max(axis=0))
            values = np.ldexp(values, -exponent)
        if statistic in ("sum", "mean"):
            value, scale = _tree_sum(values) / divisor, _tree_sum(np.abs(values)) / divisor
        else:
            value = scale = np.sqrt(_tree_sum(values * values) / divisor)
        return [np.ldexp(value, exponent), np.ldexp(scale, exponent), cells.real]

    # This type has 11 or more bits to spare, where the system has one.
    wide = cast(x, "float64").astype(np.longdouble if format.size == 8 else np.float64)
    with np.errstate(all="ignore"):
        return Estimate(format, *windows.map(wide, 0, reduce))


# The exact value of a float pool, and how far a result may be from it


LONG_DOUBLE_IS_WIDER = np.finfo(np.longdouble).nmant > 52
"""On Windows and Apple silicon a long double is only a float64."""


@dataclass(frozen=True)
class Estimate:
    """Arrays shaped like the result, in float64, or in long double for a float64 pool."""

    format: Format
    value: Array
    """The exact value, to within 1/1000 of `slack`, or 1/4 if it is no wider than the result."""
    scale: Array
    """What error bounds are relative to: Σ|x| / D for an average, and the value for L2."""
    cells: Array
    """The number of real cells in the window."""

    @property
    def slack(self) -> Array:
        """The error that Lanewise allows before the last rounding."""
        return np.asarray(self.scale * 2.0 ** (-46 if self.format.size == 8 else -19))

    def rounded(self) -> Array:
        """The value in the result's type."""
        return self._narrow(self.value)

    def allowed(self, slack: Array | None = None) -> Array:
        """The greatest error, which is `slack` (by default Lanewise's) plus half a last place."""
        slack = self.slack if slack is None else slack
        if self.format.size == 8 and not LONG_DOUBLE_IS_WIDER:
            slack = slack + np.where(self.scale > 0, 2.0**-1074, 0)  # The value itself was rounded.
        least_normal = np.ldexp(self.value.dtype.type(1), 1 - self.format.bias)
        binade = np.frexp(np.maximum(np.abs(self.value) + slack, least_normal))[1] - 1
        half_place = np.ldexp(self.value.dtype.type(0.5), binade - self.format.fraction_bits)
        return np.asarray(slack + half_place)

    def accepts(self, result: Array, slack: Array | None = None) -> Array:
        """Where `result` is close enough, with the right infinity, NaN or zero."""
        slack = self.slack if slack is None else slack
        actual = cast(result, "float64")
        with np.errstate(invalid="ignore"):
            good = np.abs(actual - self.value) <= self.allowed(slack)
            outermost = self._narrow(self.value + np.copysign(slack, self.value))
            good |= np.isinf(actual) & (actual == cast(outermost, "float64"))
            cannot_be_negative = (self.value >= slack) & ~np.signbit(self.value)
            good &= ~((actual == 0) & np.signbit(actual) & cannot_be_negative)
        special = (actual == self.value) | (np.isnan(actual) & np.isnan(self.value))
        return np.asarray(np.where(np.isfinite(self.value), good, special))

    def _narrow(self, value: Array) -> Array:
        with np.errstate(over="ignore", under="ignore"):
            return cast(value.astype(np.float64), self.format)


def _tree_sum(terms: Array) -> Array:
    """The sum along the first axis, in pairs, so that the error grows with the logarithm."""
    while len(terms) > 1:
        half = len(terms) // 2
        terms = np.concatenate([terms[:half] + terms[half : 2 * half], terms[2 * half :]])
    return np.asarray(terms[0] + 0.0)  # A zero sum is +0.


# Arm Compute Library 17.09's QS8 and QS16 arithmetic, on raw values held in int64


@dataclass(frozen=True)
class FixedPoint:
    """Values raw / 2^p, which saturate at every step."""

    format: Format
    p: int

    def __post_init__(self) -> None:
        if self.format.name not in ("int8", "int16"):
            raise ValueError(f"arithmetic takes int8 or int16, not {self.format}")
        if not 1 <= self.p <= 8 * self.format.size - 2:
            raise ValueError(f"fractional_bits={self.p} is out of range for {self.format}")

    def mean(self, terms: Array, divisor: Array) -> Array:
        """The saturating sum along the first axis, times the rounded reciprocal of `divisor`."""
        total = np.zeros_like(terms[0])
        for term in terms:
            total = self._saturate(total + term)
        inverse = (1 / divisor.astype(np.float32)).astype(np.float64)
        return self._multiply(total, np.floor(inverse * 2**self.p + 0.5).astype(np.int64))

    def root_mean_square(self, terms: Array, divisor: Array) -> Array:
        mean = self.mean(self._multiply(terms, terms), divisor)
        inverse = self._inverse_root(mean)
        quotient = np.sign(inverse) * ((1 << (2 * self.p)) // np.maximum(np.abs(inverse), 1))
        return np.where(inverse == 0, self.format.highest, self._saturate(quotient))

    def _inverse_root(self, m: Array) -> Array:
        excess = np.frexp(m)[1] - self.p

        def shift(value: Array, by: Array) -> Array:
            return self._saturate(np.where(excess < 0, value << by, value >> by))

        # The constant is cast to the storage type, which cannot hold it at the greatest p.
        three = int(np.int64(3 << self.p).astype(self.format.dtype))
        a = z = shift(m, np.abs(excess))
        for _ in range(3 if self.format.size == 1 else 5):
            correction = self._saturate(three - self._multiply(a, self._multiply(z, z)))
            z = self._multiply(z, correction) >> 1
        return shift(z, np.abs(excess) // 2)

    def _multiply(self, x: Array, y: Array) -> Array:
        return self._saturate((x * y + (1 << (self.p - 1))) >> self.p)

    def _saturate(self, x: Array) -> Array:
        return np.asarray(np.minimum(np.maximum(x, self.format.lowest), self.format.highest))

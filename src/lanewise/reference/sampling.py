"""Each sampler's draws, from the words that Philox gives to each index.

Poisson and binomial counts are the quantiles of one uniform.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from lanewise.formats import Format, format_of
from lanewise.reference.bits import Array, same_bits
from lanewise.reference.casting import cast
from lanewise.reference.distribution import BINOMIAL, POISSON, Discrete, exact, less_its_log
from lanewise.reference.stream import Places, philox


class _CountDraw:
    """Everything that decides each element of a result. Invalid parameters are replaced by 0."""

    def __init__(
        self,
        distribution: Discrete,
        parameters: Sequence[object],
        dtype: object = "int64",
        invalid: str = "raise",
        **addressing: Any,
    ) -> None:
        given, format = [exact(x) for x in parameters], format_of(dtype)
        if invalid not in ("raise", "mark"):
            raise ValueError(f"invalid={invalid!r} is not 'raise' or 'mark'")
        if invalid == "mark" and format.kind != "int" and not format.part.has_nan:
            raise ValueError(f"invalid='mark' needs a type with NaN or -1, not {format}")
        bits = Places.of(given, **addressing).bits(distribution.halves)
        valid = distribution.is_valid(*given)
        if invalid == "raise" and bits.size and not valid.all():
            at = tuple(np.argwhere(~valid)[0].tolist())
            values = " and ".join(str(x[at]) for x in np.broadcast_arrays(*given))
            raise ValueError(f"what is given at {at} is {values}, which has no distribution")
        self._distribution, self._format, self._bits = distribution, format, bits
        self._valid = np.broadcast_to(valid, bits.shape)
        self._given = [np.where(self._valid, x, 0) for x in given]
        flat = (x.reshape(-1) for x in (bits, *self._given))
        self.counts = distribution.quantile(*flat).reshape(bits.shape)

    def stored(self, step: int = 0) -> Array:
        result = cast(self.counts + step, self._format, saturate=True)
        result[~self._valid] = cast(-1 if self._format.kind == "int" else np.nan, self._format)
        return result

    def accepts(self, result: Array) -> Array:
        good = same_bits(self.stored(), result)
        for step in (-1, 1) if not good.all() else ():
            near = same_bits(self.stored(step), result) & ~good
            given = (x[near] for x in (self.counts + step, self._bits, *self._given))
            good[near] = self._distribution.allows(*given)
        return good


def poisson(rate: object, **options: Any) -> Array:
    """The least k with P(X ≤ k) ≥ u. Judge another's result with `poisson_accepts`."""
    return _CountDraw(POISSON, [rate], **options).stored()


def poisson_accepts(result: Array, rate: object, **options: Any) -> Array:
    """Where `result` is right for `poisson(rate, **options)`, either side of a near step."""
    return _CountDraw(POISSON, [rate], **options).accepts(result)


def binomial(n: object, p: object, **options: Any) -> Array:
    return _CountDraw(BINOMIAL, [n, p], **options).stored()


def binomial_accepts(result: Array, n: object, p: object, **options: Any) -> Array:
    return _CountDraw(BINOMIAL, [n, p], **options).accepts(result)


def _is_size(x: Array) -> Array:
    return np.asarray(np.isfinite(x) & (x >= 0))


IS_VALID: dict[str, Callable[..., Array]] = {
    "poisson": POISSON.is_valid,
    "binomial": BINOMIAL.is_valid,
    "normal": lambda mean, std: np.ones(np.broadcast_shapes(mean.shape, std.shape), bool),
    "uniform": lambda low, high: _is_size(high - low),
    "gamma": lambda shape, scale: _is_size(shape) & _is_size(scale),
}
"""For each sampler, where its parameters have a distribution."""


TOLERANCE = {"float32": 2.0**-20, "float64": 2.0**-48}
"""How far z may be from the exact quantile, as a share of max(1, |z|)."""


def normal_quantile(bits: Array) -> Array:
    """The float64 quantile of u = (bits + 1/2) / 2^64, taken on the nearer tail."""
    is_upper = bits >= 2**63
    tail = (np.where(is_upper, ~bits, bits).astype(np.float64) + 0.5) / 2.0**64
    return np.asarray(np.where(is_upper, -1, 1) * special.ndtri(tail))


def normal(mean: object = 0, std: object = 1, **options: Any) -> Array:
    """mean + std·z with the nearest z. Judge another's result with `normal_accepts`."""
    draw = _draw(mean, std, **options)
    return draw.scaled(draw.z)


def normal_accepts(result: Array, mean: object = 0, std: object = 1, **options: Any) -> Array:
    """Where `result` lies between those of the least and the greatest z that are allowed."""
    draw = _draw(mean, std, **options)
    slack = TOLERANCE[draw.mean.dtype.name] * np.maximum(1, np.abs(draw.z))
    first, last = draw.scaled(draw.z - slack), draw.scaled(draw.z + slack)
    is_between = (np.minimum(first, last) <= result) & (result <= np.maximum(first, last))
    return np.asarray(is_between | same_bits(first, result) | same_bits(last, result))


def float_type(*parameters: object) -> Format:
    """The type of a result for which none is asked. Python's numbers have no say."""
    names = {np.asarray(x).dtype.name for x in parameters if type(x) not in (int, float)}
    is_wide = names & {"float64", "int32", "uint32", "int64", "uint64"}
    return format_of("float64" if is_wide else "float32")


class _NormalDraw(NamedTuple):
    mean: Array
    std: Array
    z: Array

    def scaled(self, z: Array) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(self.mean + self.std * z.astype(self.mean.dtype))


def _draw(mean: object, std: object, dtype: object = None, **addressing: Any) -> _NormalDraw:
    means, stds = (cast(x, _result_type(dtype, mean, std)) for x in (mean, std))
    return _NormalDraw(
        means, stds, normal_quantile(Places.of([means, stds], **addressing).bits((2, 3)))
    )


def _result_type(dtype: object, *parameters: object) -> Format:
    format = float_type(*parameters) if dtype is None else format_of(dtype)
    if format.name not in TOLERANCE:
        raise TypeError(f"dtype={dtype!r} must be float32 or float64")
    return format


def uniform(low: object = 0, high: object = 1, dtype: object = None, **addressing: Any) -> Array:
    """low + (high - low)·u, or `low` where that is rounded to `high`."""
    format = _result_type(dtype, low, high)
    lows, highs, digits = cast(low, format), cast(high, format), format.fraction_bits + 1
    bits = Places.of([lows, highs], **addressing).bits((4, 5))
    with np.errstate(all="ignore"):
        _check_sizes(bits, "high - low", highs - lows)
        drawn = lows + (highs - lows) * np.asarray(
            (bits >> (64 - digits)) / 2**digits, format.dtype
        )
    return np.where(drawn < highs, drawn, lows)


def uniform_accepts(result: Array, low: object = 0, high: object = 1, **options: Any) -> Array:
    return same_bits(uniform(low, high, **options), result)


def gamma(shape: object, scale: object = 1, **options: Any) -> Array:
    """Marsaglia and Tsang's method. Judge another's result with `gamma_accepts`."""
    return _gamma_with(0, shape, scale, **options)


def gamma_accepts(result: Array, shape: object, scale: object = 1, **options: Any) -> Array:
    """Where `result` lies between the least and the greatest draw that rounding may give."""
    least, greatest = (_gamma_with(way, shape, scale, **options) for way in (-1, 1))
    return np.asarray((least <= result) & (result <= greatest))


def _gamma_with(
    way: int, shape: object, scale: object, dtype: object = None, **addressing: Any
) -> Array:
    """The draws, with the greatest error that is allowed in one direction, or with none."""
    format, shapes, scales = (
        _result_type(dtype, shape, scale),
        *(cast(x, "float64") for x in (shape, scale)),
    )
    places = Places.of([shapes, scales], **addressing)
    _check_sizes(places.indices, "shape", shapes)
    _check_sizes(places.indices, "scale", scales)
    d = np.broadcast_to(np.where(shapes < 1, shapes + 1, shapes) - 1 / 3, places.indices.shape)
    with np.errstate(all="ignore"):
        z = _accepted_normals(d.reshape(-1), places).reshape(d.shape)
        z = z + way * TOLERANCE["float64"] * np.maximum(1, np.abs(z))
        cubed = np.exp(3 * np.log1p((z / (3 * np.sqrt(d))).clip(-1))) * (1 + way * 2.0**-49)
        log_u = _log_uniform((places.bits([10]) << 32) | _attempt(places, places.indices, 0)[3])
        exponent = (log_u + way * 2.0**-50 * (1 - log_u)).clip(None, -(2.0**-54)) / shapes
        boost = np.where(shapes < 1, np.exp(exponent) * (1 + way * 2.0**-49) + way * 5e-324, 1)
        return cast(d * cubed * boost.clip(0) * scales, format)


def _accepted_normals(d: Array, places: Places) -> Array:
    """The z of each index's first attempt to be accepted."""
    accepted, waiting = np.zeros(d.shape), np.arange(d.size)
    for attempt in range(64):
        words = _attempt(places, places.indices.reshape(-1)[waiting], attempt)
        high, low = words[0::2].astype(np.uint64), words[1::2]
        first, second = (high << 32) | low
        accepted[waiting] = z = normal_quantile(first)
        t = z / (3 * np.sqrt(d[waiting]))
        # The paper's z²/2 + d(1 - v + log v) with v = (1 + t)³, less the terms that cancel.
        bound = z * z / 6 - z * z * t / 9 - 3 * (d[waiting] * less_its_log(t))
        waiting = waiting[~(_log_uniform(second) < bound)]
        if not waiting.size:
            break
    return accepted


def _attempt(places: Places, index: Array, number: int) -> Array:
    key = places.seed % 2**32, places.seed >> 32
    return philox((index % 2**32, index >> 32, 256 + number, places.stream), key)


def _log_uniform(bits: Array) -> Array:
    return np.asarray(np.log((bits.astype(np.float64) + 0.5) / 2.0**64))


def _check_sizes(result: Array, name: str, values: Array) -> None:
    if result.size and not _is_size(values).all():
        raise ValueError(f"{name} must be finite and at least 0")

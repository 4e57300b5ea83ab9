"""Normal samples: the quantile of a uniform that Philox gives to each index."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from lanewise.formats import Format, format_of
from lanewise.reference.bits import Array, same_bits
from lanewise.reference.casting import cast
from lanewise.reference.sampling import TileLike, checked_key, positions, uniform_bits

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


def _draw(
    mean: object,
    std: object,
    samples: int | Sequence[int] = (),
    seed: int | np.random.Generator | None = None,
    stream: int = 0,
    offset: int = 0,
    tile: TileLike | None = None,
    dtype: object = None,
) -> _NormalDraw:
    format = float_type(mean, std) if dtype is None else format_of(dtype)
    if format.name not in TOLERANCE:
        raise TypeError(f"dtype={dtype!r} must be float32 or float64")
    means, stds = cast(mean, format), cast(std, format)
    shape = (*np.broadcast_shapes(samples), *np.broadcast_shapes(means.shape, stds.shape))
    indices = positions(shape, offset, tile)
    bits = uniform_bits(*checked_key(seed, stream), indices, halves=(2, 3))
    return _NormalDraw(means, stds, normal_quantile(bits))

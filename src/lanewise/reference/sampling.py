"""Poisson and binomial counts: the quantiles of the uniform that each index has."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from lanewise.formats import format_of
from lanewise.reference.bits import Array, same_bits
from lanewise.reference.casting import cast
from lanewise.reference.distribution import BINOMIAL, POISSON, Discrete, exact
from lanewise.reference.stream import Places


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

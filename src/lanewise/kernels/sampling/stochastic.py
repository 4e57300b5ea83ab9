"""Stochastic rounding: a value goes to each of its two neighbours in proportion to nearness.

A magnitude that lies a fraction f of the way from one neighbour to the next is rounded outward if
f + word / 2^32 reaches 1. That leaves a value which the target holds, so an ordinary cast follows.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from lanewise.formats import FORMATS, Format
from lanewise.kernels.access import storage_type
from lanewise.kernels.cast import Cast, to_integer
from lanewise.kernels.floats import FLOAT32, decode, encode
from lanewise.kernels.rounding import float_format, round_for_truncation
from lanewise.kernels.sampling.philox import ROUNDING
from lanewise.kernels.sampling.sampler import Batch, Column, Sampler
from lanewise.lang import (
    F64,
    I32,
    I64,
    U16,
    U32,
    U64,
    Lanes,
    all_ones,
    clamp,
    constant,
    copysign,
    isfinite,
    isnan,
    leading_zeros,
    maximum,
    where,
)


@dataclass(frozen=True)
class StochasticCast:
    """A body, whose second operand is a random word."""

    source: Format
    target: Format
    saturate: bool

    weight: ClassVar[int] = 24

    @property
    def word(self) -> Format:
        """Philox is most of the cost, so the cast that drops just 16 bits draws just as many."""
        is_narrow = self.source.kind == "float" and self.source.size <= FLOAT32.size
        return FORMATS["uint16" if is_narrow and self.target.name == "bfloat16" else "uint32"]

    def __call__(self, stored: Lanes, word: Lanes) -> Lanes:
        source, target = self.source, self.target
        if source.is_integer and target.kind == "float":
            return encode(_integer_on_grid(stored, word, target), target, saturate=self.saturate)
        if source.kind != "float" or source is target:
            return Cast(source, target, saturate=self.saturate)(stored)
        x = decode(stored, source)
        if target.is_integer:
            whole = round_for_truncation(abs(x), "down")
            rounded = copysign(_rounded(abs(x), whole, word), x)
            return to_integer(rounded, target, "toward_zero")
        if target.fraction_bits >= float_format(x).fraction_bits:
            return encode(x, target, saturate=self.saturate)
        if word.type == U16:
            x = clamp(x, -target.max_value, target.max_value) if self.saturate else x
            # The word is added to the bits that are dropped, and may carry out of them.
            bits = (x.view(U32) + word.to(U32)) | all_ones(isnan(x), U32)
            return (bits >> U16.bits).to(U16)
        return encode(_float_on_grid(x, word, target), target, saturate=self.saturate)


@dataclass(frozen=True)
class StochasticRounding(Sampler):
    body: StochasticCast

    names = ("x",)

    @property
    def result(self) -> Format:  # type: ignore[override]
        return self.body.target

    @property
    def lane_bytes(self) -> int:
        return max(self.body.source.size, 4)

    @property
    def widenings(self) -> list[Cast]:
        return [Cast(self.body.source, self.body.source)]

    def draw(self, batch: Batch) -> None:
        (x,), words = batch.parameters, _words(batch, self.body.word)
        for _ in batch.tiles(prefetch=True):
            batch.finish(self.body(x.value.spread(words.value.width), words.value))


@dataclass(frozen=True)
class RandomWords(Sampler):
    """The words alone, for a body that a fused function joins with the work around it.

    Every kernel has an input, so it takes one that it does not read.
    """

    result: Format

    names, lane_bytes = ("unused",), 4

    @property
    def widenings(self) -> list[Cast]:
        return [Cast(FORMATS["uint32"], FORMATS["uint32"])]

    def draw(self, batch: Batch) -> None:
        words = _words(batch, self.result)
        for _ in batch.tiles():
            batch.finish(words.value)


def _words(batch: Batch, format: Format) -> Column:
    type = storage_type(format)
    return batch.words(ROUNDING[type], type)


def _rounded(magnitude: Lanes, whole: Lanes, word: Lanes) -> Lanes:
    """`whole` or the next integer. Infinity and NaN stay as they are."""
    fraction = where(isfinite(magnitude), magnitude - whole, 0)
    return where((fraction * 2.0**32).to(U32) > ~word, whole + 1, whole)


def _float_on_grid(x: Lanes, word: Lanes, target: Format) -> Lanes:
    """Counts the magnitude in units of the target's last place, which are a power of two."""
    carrier, integer = float_format(x), x.type.signed
    least_normal = (carrier.bias - target.bias + 1) << carrier.fraction_bits
    exponent = maximum(x.view(integer) & (carrier.max_code + 1), least_normal)
    unit = exponent - (target.fraction_bits << carrier.fraction_bits)
    inverse = ((2 * carrier.bias) << carrier.fraction_bits) - unit
    units = where(isfinite(x), abs(x), 0) * inverse.view(x.type)
    rounded = _rounded(units, units.to(I32).to(x.type), word) * unit.view(x.type)
    return where(isfinite(x), copysign(rounded, x), x)


def _integer_on_grid(x: Lanes, word: Lanes, target: Format) -> Lanes:
    """As a float64. All 64 bits count, so the rounding is done in integers."""
    magnitude = (abs(x.to(I64)) if x.type.kind == "int" else x.to(I64)).view(U64)
    dropped = maximum(63 - target.fraction_bits - leading_zeros(magnitude).view(I64), 0).view(U64)
    kept = magnitude >> dropped
    noise = (word.to(U64) << 31) >> (63 - dropped)
    carry = (magnitude - (kept << dropped) + noise) >> dropped
    rounded = (kept + carry).view(I64).to(F64) * (constant(1, U64) << dropped).to(F64)
    return where(x < 0, -rounded, rounded)

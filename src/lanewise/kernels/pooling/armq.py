"""Arm Compute Library 17.09's QS8 and QS16 pooling: every step saturates, so order matters."""

from __future__ import annotations

from dataclasses import dataclass

from lanewise.formats import Format
from lanewise.kernels.access import storage_type
from lanewise.kernels.reducer import Counts, Elements, Order, Reducer, Total
from lanewise.lang import F32, I32, Lanes, Type, clamp, constant, maximum, where


@dataclass(frozen=True)
class ArmQPool(Reducer[Total]):
    format: Format
    fractional_bits: int
    l2: bool

    @property
    def results(self) -> tuple[Format, ...]:
        return (self.format,)

    @property
    def order(self) -> Order:
        return "row_major"

    @property
    def lane_size(self) -> int:
        return 2 * self.format.size

    def identity(self) -> Total:
        return Total(constant(0, Type("int", 8 * self.lane_size)))

    def lift(self, elements: Elements) -> Total:
        x = elements.stored.to(Type("int", 8 * self.lane_size))
        return Total(self._multiply(x, x) if self.l2 else x)

    def merge(self, earlier: Total, later: Total) -> Total:
        return Total(self._saturate(earlier.value + later.value))

    def finish(self, state: Total, counts: Counts) -> tuple[Lanes, ...]:
        total, divisor = state.value, counts.divisor
        reciprocal = ((2 << self.fractional_bits) + divisor) // (2 * divisor)
        result = self._multiply(total, reciprocal.to(total.type))
        if self.l2:
            result = self._invert(self._inverse_root(result.to(I32)))
        return (result.to(storage_type(self.format)),)

    def _inverse_root(self, m: Lanes) -> Lanes:
        """Newton's iteration on `m` scaled into [1/2, 1). It gives 0 for 0."""
        bit_length = (maximum(m, 1).to(F32).view(I32) >> 23) - 126
        excess = bit_length - self.fractional_bits
        left, right = maximum(-excess, 0), maximum(excess, 0)
        z = scaled = (m << left) >> right
        # The library keeps 3.0 in the storage type, where it wraps to -1.0 at the most bits.
        three = constant(3 << self.fractional_bits, I32).to(storage_type(self.format)).to(I32)
        for _ in range(3 if self.format.size == 1 else 5):
            error = three - self._multiply(scaled, self._multiply(z, z))
            z = self._multiply(z, self._saturate(error)) >> 1
        return self._saturate((z << (left >> 1)) >> (right >> 1))

    def _invert(self, q: Lanes) -> Lanes:
        """1 / q toward zero. The float quotient is at most one too high, unless it saturates."""
        one, divisor = 1 << (2 * self.fractional_bits), maximum(abs(q), 1)
        quotient = (one / divisor.to(F32)).to(I32)
        quotient -= (quotient * divisor > one).to(I32)
        signed = where(q < 0, -quotient, quotient)
        return where(q == 0, self.format.highest, self._saturate(signed))

    def _multiply(self, a: Lanes, b: Lanes) -> Lanes:
        half = 1 << (self.fractional_bits - 1)
        return self._saturate((a * b + half) >> self.fractional_bits)

    def _saturate(self, x: Lanes) -> Lanes:
        return clamp(x, self.format.lowest, self.format.highest)

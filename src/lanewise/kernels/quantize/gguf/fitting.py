"""Choosing the scales of GGUF blocks, with one sub-block in each lane.

A sub-block's values are `step * code + origin`. The search tries a few steps. Each gives codes,
for which least squares then gives a better step and origin, and the error that would remain. The
best of those is finally rounded to what the type can store.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from lanewise.kernels.floats import FLOAT16, FLOAT32, decode, encode
from lanewise.kernels.quantize.gguf.packing import code_bias
from lanewise.kernels.quantize.search import MARGIN
from lanewise.kernels.reducer import Accumulator, State, map_state
from lanewise.kernels.rounding import nearest_in_low_bits, nearest_whole, round_for_truncation
from lanewise.kernels.schedules.block.panel import Panel
from lanewise.lang import (
    F32,
    I32,
    I64,
    Lanes,
    Variable,
    constant,
    isfinite,
    loop,
    maximum,
    minimum,
    table,
    where,
)
from lanewise.schemes import GgufScheme

# How many steps beyond the last code a trial puts a sub-block's extreme value.
_ASYMMETRIC_TRIALS = (0, -1.2, -0.8, -0.4, 0.4, 0.8, 1.2, 1.6)
_COARSE_TRIALS = (0, -1.2, -0.8, -0.4, 0.4, 0.8)
# With 6 or 8 bits, unused codes cost little, and some of these grids fit well by luck.
_FINE_TRIALS = (0, 0.6, -0.6, -1.2, -1.8, -2.4, -3, -3.6)

_LEAST_FLOAT16 = 2.0**-24


class Line(NamedTuple):
    """A sub-block's value is `step * code + origin`. A symmetric type's origin is 0."""

    step: Lanes
    origin: Lanes


class Fit(NamedTuple):
    line: Line
    """What turns the values into codes."""
    scales: tuple[Lanes, Lanes]
    """The bits of the float16 of the block's steps, and of its origins."""
    multiples: tuple[Lanes, Lanes]
    """In a k-quant, how many of each of those the sub-block takes, as float32."""


class _TrialFit(NamedTuple):
    error: Lanes
    step: Lanes
    origin: Lanes


@dataclass(frozen=True)
class Fitter:
    scheme: GgufScheme
    search: bool
    values: Panel
    importance: Panel | None

    def fit(self) -> tuple[Fit, Lanes]:
        """The fit, and which lanes belong to a block that is finite and within float16's scales."""
        origin, reach, magnitude = self._measure()
        plain = Line(reach / self._last_code, origin)
        if self.scheme.sub_blocks > 1:
            fit = self._in_multiples(self._searched(origin, reach))
        elif self.search:
            fit = self._better_of(_halved(plain), _halved(self._searched(origin, reach)))
        else:
            fit = _halved(plain)._replace(line=plain)
        is_valid = isfinite(self._greatest_in_block(magnitude).view(F32))
        for scale in fit.scales:
            is_valid &= isfinite(decode(scale, FLOAT16))
        return fit, is_valid

    def codes(self, x: Lanes, reciprocal: Lanes, origin: Lanes) -> Lanes:
        """The low byte of each lane is the stored code."""
        scheme, bias = self.scheme, code_bias(self.scheme)
        quotient = self._quotient(x, reciprocal, origin)
        if self.search:
            return nearest_in_low_bits(self._within(quotient)) + bias
        # These are llama.cpp's roundings, so that the plain rule gives its bytes.
        if scheme.bits == 8:
            return round_for_truncation(self._within(quotient), "nearest_away").to(I32)
        return minimum(maximum(quotient + (bias + 0.5), 0), (1 << scheme.bits) - 1).to(I32)

    @property
    def _last_code(self) -> int:
        """The code of a sub-block's extreme value. With a negative step, any can take the least."""
        least, greatest = self.scheme.code_range
        return least if -least > greatest else greatest

    def _measure(self) -> tuple[Lanes, Lanes, Lanes]:
        """The origin, how far from it the extreme value is, and the greatest magnitude's bits."""
        scheme, first = self.scheme, self.values.column(constant(0, I64))
        magnitude = Variable(constant(0, I32, first.width))
        least, greatest, peak = Variable(first), Variable(first), Variable(first)
        for x, _ in self._columns():
            bits = abs(x).view(I32)
            if not scheme.symmetric:
                least.value, greatest.value = minimum(x, least.value), maximum(x, greatest.value)
            elif self._last_code < 0:
                peak.value = where(bits > magnitude.value, x, peak.value)
            magnitude.value = maximum(bits, magnitude.value)
        if scheme.symmetric:
            reach = peak.value if self._last_code < 0 else magnitude.value.view(F32)
            return constant(0, F32, first.width), reach, magnitude.value
        # A k-quant's origins cannot be positive. Adding 0 gives both zeros one sign.
        origin = (minimum(least.value, 0) if scheme.sub_blocks > 1 else least.value) + 0.0
        return origin, greatest.value + 0.0 - origin, magnitude.value

    def _searched(self, origin: Lanes, reach: Lanes) -> Line:
        overhangs: tuple[float, ...] = _FINE_TRIALS if self.scheme.bits > 5 else _COARSE_TRIALS
        overhangs = overhangs if self.scheme.symmetric else _ASYMMETRIC_TRIALS
        last = self._last_code
        divisors = table([last + (x if last > 0 else -x) for x in overhangs], F32)
        best = Accumulator(_TrialFit(constant(math.inf, F32), reach / last, origin), origin.width)
        for number in loop(0, len(overhangs)):
            trial = self._refitted(Line(reach / (divisors + number * F32.size).load(F32), origin))
            best.state = _chosen(trial.error < best.state.error, trial, best.state)
        return Line(best.state.step, best.state.origin)

    def _refitted(self, line: Line) -> _TrialFit:
        """Least squares on the misses, not the values, so that no large sums have to cancel."""
        reciprocal = reciprocal_of(line.step)
        # Weighted sums of products of 1, the code q and its miss e.
        sums = {name: self._zeros() for name in ("w", "q", "e", "qq", "qe", "ee")}
        for x, weight in self._columns():
            q, e = self._code_and_miss(x, reciprocal, line.origin)
            wq, we = (q, e) if weight is None else (weight * q, weight * e)
            terms = {"qq": wq * q, "qe": wq * e, "ee": we * e}
            if not self.scheme.symmetric:
                terms |= {"q": wq, "e": we} | ({} if weight is None else {"w": weight})
            for name, term in terms.items():
                sums[name].value += term
        w, q, e, qq, qe, ee = (each.value for each in sums.values())
        origin = line.origin
        if not self.scheme.symmetric:
            w = constant(self.values.length, F32) if self.importance is None else w
            shift = _unless_beyond((e * qq - qe * q) / (w * qq - q * q), 2)
            if self.scheme.sub_blocks > 1:
                shift = minimum(shift, -origin * reciprocal)
            ee, qe = ee - shift * (e + e - shift * w), qe - shift * q
            origin += shift * line.step
        stretch = _unless_beyond(qe / qq, 0.25)
        error = (ee - stretch * qe) * (line.step * line.step)
        return _TrialFit(error, line.step + stretch * line.step, origin)

    def _better_of(self, plain: Fit, searched: Fit) -> Fit:
        before, after = self._errors([plain.line, searched.line])
        return _chosen(after < before * MARGIN, searched, plain)

    def _in_multiples(self, line: Line) -> Fit:
        """Tries the multiples of a block's two scales that lie around each sub-block's line."""
        scheme = self.scheme
        most = 127 if scheme.symmetric else 63
        depth = maximum(-line.origin, 0)
        scales = self._block_scale(line.step, most), self._block_scale(depth, most)
        unit, origin_unit = (decode(scale, FLOAT16) for scale in scales)
        fits = []
        for steps in _around(
            line.step * reciprocal_of(unit), -most if scheme.symmetric else 0, most
        ):
            step = unit * steps
            if scheme.symmetric:
                fits.append(Fit(Line(step, line.origin), scales, (steps, steps)))
                continue
            # The origin moves so that the middle of the grid stays where it was.
            moved = depth + (step - line.step) * (scheme.code_range[1] / 2)
            for origins in _around(moved * reciprocal_of(origin_unit), 0, most):
                fits.append(Fit(Line(step, -(origin_unit * origins)), scales, (steps, origins)))
        least, *errors = self._errors([fit.line for fit in fits])
        best = fits[0]
        for fit, error in zip(fits[1:], errors, strict=True):
            best, least = _chosen(error < least, fit, best), minimum(error, least)
        return best

    def _block_scale(self, numbers: Lanes, most: int) -> Lanes:
        """The float16 of which the greatest of a block's numbers is `most` times."""
        greatest = self._greatest_in_block(abs(numbers).view(I32)).view(F32)
        return encode(where(greatest == 0, 0, maximum(_LEAST_FLOAT16, greatest / most)), FLOAT16)

    def _greatest_in_block(self, bits: Lanes) -> Lanes:
        distance = 1
        while distance < self.scheme.sub_blocks:
            bits = maximum(bits, bits.shuffle([lane ^ distance for lane in range(bits.width)]))
            distance *= 2
        return bits

    def _errors(self, lines: list[Line]) -> list[Lanes]:
        sums, reciprocals = [self._zeros() for _ in lines], [reciprocal_of(x.step) for x in lines]
        for x, weight in self._columns():
            for total, line, reciprocal in zip(sums, lines, reciprocals, strict=True):
                decoded = line.step * self._code_and_miss(x, reciprocal, line.origin)[0]
                miss = (x if self.scheme.symmetric else x - line.origin) - decoded
                total.value += miss * miss if weight is None else weight * miss * miss
        return [total.value for total in sums]

    def _code_and_miss(self, x: Lanes, reciprocal: Lanes, origin: Lanes) -> tuple[Lanes, Lanes]:
        quotient = self._quotient(x, reciprocal, origin)
        code = nearest_whole(self._within(quotient))
        return code, quotient - code

    def _quotient(self, x: Lanes, reciprocal: Lanes, origin: Lanes) -> Lanes:
        return (x if self.scheme.symmetric else x - origin) * reciprocal

    def _within(self, quotient: Lanes) -> Lanes:
        least, greatest = self.scheme.code_range
        return minimum(maximum(quotient, least), greatest)

    def _columns(self) -> Iterator[tuple[Lanes, Lanes | None]]:
        for position in loop(0, self.values.length):
            weight = None if self.importance is None else self.importance.column(position)
            yield self.values.column(position), weight

    def _zeros(self) -> Variable:
        return Variable(constant(0, F32, self.values.width))


def reciprocal_of(step: Lanes) -> Lanes:
    """A step so small that its reciprocal might overflow gives every value the quotient 0."""
    return where(abs(step) < 2.0 ** (1 - FLOAT32.bias), 0, 1 / step)


def _halved(line: Line) -> Fit:
    """The fit of a type that stores its step and its origin as float16."""
    step, origin = (encode(each, FLOAT16) for each in line)
    rounded = Line(decode(step, FLOAT16), decode(origin, FLOAT16))
    return Fit(rounded, (step, origin), rounded)


def _around(x: Lanes, least: int, greatest: int) -> tuple[Lanes, Lanes]:
    """The whole numbers on either side of `x`, within bounds."""
    lower = nearest_whole(minimum(maximum(x - 0.5, least), greatest - 1))
    return lower, lower + 1


def _unless_beyond(x: Lanes, bound: float) -> Lanes:
    """When nearly all the weight is on one code, least squares gives noise or NaN."""
    return where(abs(x) < bound, x, 0)


def _chosen(is_first: Lanes, first: State, second: State) -> State:
    return map_state(lambda a, b: where(is_first, a, b), first, second)

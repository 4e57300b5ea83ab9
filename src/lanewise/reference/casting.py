"""A cast takes a value apart exactly, rounds it once and puts it together, all in integers."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from lanewise.formats import ROUNDINGS, Format, format_of
from lanewise.reference.bits import Array, codes, from_codes, is_nan, operand
from lanewise.reference.stream import Places

# Elements at a time, so that the 64-bit temporaries stay in the cache.
_BLOCK = 1 << 13
# The float32 patterns that start a binade, or the NaNs after an infinity.
_CUTS = sorted([*range(0, 1 << 32, 1 << 23), 0x7F800001, 0xFF800001])


class _Number(NamedTuple):
    """±significand · 2^exponent, unless it is infinite or NaN."""

    negative: Array
    significand: Array
    exponent: Array
    infinite: Array
    nan: Array

    def top(self) -> Array:
        """The exponent of the leading bit."""
        high = self.significand >> 32
        length = np.where(high > 0, np.frexp(high)[1] + 32, np.frexp(self.significand)[1])
        return np.asarray(self.exponent + length - 1)


def cast(
    x: object,
    dtype: object,
    *,
    rounding: str | None = None,
    saturate: bool = False,
    truncate: bool = False,
    **addressing: Any,
) -> Array:
    """`x` in another type. A NaN result is the target's positive quiet NaN."""
    (array, source), target = operand(x), format_of(dtype)
    mode: str | Array
    if rounding == "stochastic":
        if truncate or target.kind in ("bool", "complex") or source.kind == "complex":
            raise ValueError("stochastic rounding is between real numbers, with no truncation")
        mode = _random_words(Places.of([array], **addressing), source, target).reshape(-1)
    elif addressing:
        raise ValueError(f"{', '.join(addressing)} is only for stochastic rounding")
    else:
        mode = named_rounding(rounding, "toward_zero" if target.is_integer else "nearest_even")

    def convert(part: Array) -> Array:
        flat = part.reshape(-1)
        result = np.empty(flat.size, f"u{target.part.size}")
        for start in range(0, flat.size, _BLOCK):
            block = slice(start, start + _BLOCK)
            how = mode if isinstance(mode, str) else mode[block]
            result[block] = _convert(flat[block], source.part, target.part, how, saturate, truncate)
        return result.view(target.part.dtype).reshape(part.shape)

    parts = [array.real, array.imag] if source.kind == "complex" else [array]
    if target.kind == "bool":
        return np.asarray(np.any([convert(part) for part in parts], axis=0))
    if target.kind == "complex":
        return _complex(target, *map(convert, parts))
    return convert(parts[0])


def _random_words(places: Places, source: Format, target: Format) -> Array:
    if target.name != "bfloat16" or source.kind != "float" or source.name == "float64":
        return places.bits([12])
    shared = places._replace(indices=places.indices >> 1).bits([13])
    return np.where(places.indices & 1, shared >> 16, shared & 0xFFFF) << 16


def _complex(format: Format, real: Array, imaginary: Array | int = 0) -> Array:
    result = np.empty(real.shape, format.dtype)
    result.real[...], result.imag[...] = real, imaginary
    return result


def _convert(
    x: Array, source: Format, target: Format, rounding: str | Array, saturate: bool, truncate: bool
) -> Array:
    """The target's codes, in the low bits of integers."""
    if source.is_integer and target.is_integer and not saturate:
        return x.astype(np.uint64)
    number = _decode(x, source)
    if target.kind == "bool":
        return np.asarray((number.significand != 0) | number.nan)
    if target.is_integer:
        return _encode_integer(number, target, rounding)
    if truncate:
        extra = max(source.fraction_bits - target.fraction_bits, 0)
        kept = (number.significand >> extra) << extra
        # A source with one zero cannot be cleared to -0.
        negative = number.negative & ((kept != 0) | (source.specials != "fnuz"))
        number = number._replace(negative=negative, significand=kept)
    return _encode_float(number, target, rounding, saturate)


def _decode(x: Array, format: Format) -> _Number:
    if format.kind != "float":
        whole = codes(x) != 0 if format.kind == "bool" else x
        negative, wide, never = whole < 0, whole.astype(np.uint64), np.zeros(x.shape, bool)
        magnitude = np.where(negative, -wide, wide)
        return _Number(negative, magnitude, np.zeros(x.shape, np.int64), never, never)
    bits = codes(x).astype(np.uint64)
    magnitude = bits & (format.sign_bit - 1)
    field = (magnitude >> format.fraction_bits).astype(np.int64)
    hidden_bit = (field > 0).astype(np.uint64) << format.fraction_bits
    return _Number(
        negative=(bits & format.sign_bit) != 0,
        significand=hidden_bit | (magnitude & ((1 << format.fraction_bits) - 1)),
        exponent=np.maximum(field, 1) - format.bias - format.fraction_bits,
        infinite=(magnitude == format.max_code + 1) & format.has_infinity,
        nan=is_nan(x),
    )


def _encode_integer(number: _Number, format: Format, rounding: str | Array) -> Array:
    magnitude = round_scaled(number.significand, number.exponent, number.negative, rounding)
    limit = np.where(number.negative, np.uint64(-format.lowest), np.uint64(format.highest))
    magnitude = np.where(number.infinite | (number.top() >= 64), limit, magnitude)
    magnitude = np.where(number.nan, 0, np.minimum(magnitude, limit))
    return np.where(number.negative, -magnitude, magnitude)


def _encode_float(number: _Number, format: Format, rounding: str | Array, saturate: bool) -> Array:
    negative, least_normal = number.negative, 1 - format.bias
    binade = np.where(number.significand > 0, np.maximum(number.top(), least_normal), least_normal)
    unit = binade - format.fraction_bits
    units = round_scaled(number.significand, number.exponent - unit, negative, rounding)
    # Magnitudes count up through the values, so a carry out of the fraction finds the next binade.
    code = ((binade - least_normal).astype(np.uint64) << format.fraction_bits) + units

    name = rounding if isinstance(rounding, str) else "stochastic"
    inward = np.where(negative, name == "up", name == "down") | (name == "toward_zero")
    beyond = number.infinite | ((code > format.max_code) & ~inward)
    code = np.minimum(code, format.max_code)
    nan = number.nan
    if saturate or not format.has_nan:
        code = np.where(beyond, format.max_code, code)
    elif format.has_infinity:
        code = np.where(beyond, format.max_code + 1, code)
    else:
        nan = nan | beyond
    if format.specials == "fnuz":
        negative = negative & (code != 0)
    return np.where(nan, _nan_code(format), np.where(negative, code | format.sign_bit, code))


def _nan_code(format: Format) -> int:
    if not format.has_nan:
        return format.max_code
    quiet = 1 << (format.fraction_bits - 1) if format.has_infinity else 0
    return format.max_code + 1 + quiet


def cast_float32_range(start: int, stop: int, dtype: object, **options: Any) -> Array:
    """`cast` of the float32 values whose bits are `range(start, stop)`, at the speed of a fill."""
    target = format_of(dtype)
    if not 0 <= start < stop <= (1 << 32):
        raise ValueError(f"range({start}, {stop}) is empty or not within range(2**32)")

    def convert(patterns: Array) -> Array:
        return codes(cast(from_codes(patterns, "float32"), target.part, **options))

    cuts = [start, *(cut for cut in _CUTS if start < cut < stop), stop]
    pieces = [_fill_binade(convert, first, end - 1) for first, end in itertools.pairwise(cuts)]
    real = (np.concatenate(pieces) if pieces[1:] else pieces[0]).view(target.part.dtype)
    return _complex(target, real) if target.kind == "complex" else real


def _fill_binade(convert: Callable[[Array], Array], first: int, last: int) -> Array:
    """The codes of patterns `first` to `last`, which share a sign and an exponent field."""
    points = np.unique([first, min(first + 1, last), last])
    found = convert(points)
    # A target that holds every value of the binade has evenly spaced codes for them.
    step = np.diff(found[:2])
    if found.itemsize >= 4 and step.any() and found[0] + step * (last - first) == found[-1]:
        return np.asarray(found[0] + step * np.arange(last - first + 1, dtype=found.dtype))
    # A cast is monotone, so it is constant between two patterns with the same code.
    while (split := np.flatnonzero((found[:-1] != found[1:]) & (np.diff(points) > 1))).size:
        middles = (points[split] + points[split + 1]) // 2
        points = np.insert(points, split + 1, middles)
        found = np.insert(found, split + 1, convert(middles))
    return np.repeat(found, np.diff(points, append=last + 1))


# The five roundings, as one question: does this magnitude go up to the next integer?


def named_rounding(rounding: str | None, default: str) -> str:
    if rounding is not None and rounding not in ROUNDINGS:
        raise ValueError(f"rounding={rounding!r} is not one of {', '.join(ROUNDINGS)}")
    return rounding or default


def grows(rounding: str, negative: Array, whole: Array, half: Array, sticky: Array) -> Array:
    """Whether a magnitude of `whole` and a fraction rounds to `whole + 1`.

    `half` says that the fraction is at least 1/2; `sticky` that it is neither 0 nor 1/2.
    """
    match rounding:
        case "nearest_even":
            return np.asarray(half & (sticky | ((whole & 1) == 1)))
        case "nearest_away":
            return half
        case "up":
            return np.asarray((half | sticky) & ~negative)
        case "down":
            return np.asarray((half | sticky) & negative)
    return np.zeros_like(half)


def round_scaled(
    significand: Array, exponent: Array, negative: Array, rounding: str | Array
) -> Array:
    """The magnitude significand · 2^exponent as a uint64. NumPy shifts of 64 or more give 0.

    Stochastic rounding is given as a random uint32 for each, which is added below the point.
    """
    dropped = np.maximum(-exponent, 0).astype(np.uint64)
    whole = (significand >> dropped) << np.maximum(exponent, 0).astype(np.uint64)
    if not isinstance(rounding, str):
        fraction = significand - ((significand >> dropped) << dropped)
        first_bits = np.where(dropped > 32, fraction >> (dropped - 32), fraction << (32 - dropped))
        return np.asarray(whole + ((first_bits + rounding) >> 32))
    halves = significand >> (dropped - 1)
    half = (halves & 1) == 1
    sticky = (dropped > 0) & ((halves << (dropped - 1)) != significand)
    return np.asarray(whole + grows(rounding, negative, whole, half, sticky))


def round_halves(halves: Array, inexact: Array, rounding: str) -> Array:
    """Round a signed value v, given floor(2v) and whether 2v has a fraction."""
    negative = halves < 0
    magnitude = np.where(negative, -halves - inexact, halves)
    whole = magnitude >> 1
    rounded = whole + grows(rounding, negative, whole, (magnitude & 1) == 1, inexact)
    return np.asarray(np.where(negative, -rounded, rounded))

"""GGUF's block types, in NumPy's float32. The last axis of every array here is one sub-block."""

from __future__ import annotations

from typing import Any

import numpy as np

from lanewise.reference.bits import Array
from lanewise.schemes import GgufScheme

F = np.float32

# How many steps beyond the last code each trial puts a sub-block's extreme value.
_FOUR_OR_FIVE_BITS = (0, -1.2, -0.8, -0.4, 0.4, 0.8)
_MORE_BITS = (0, 0.6, -0.6, -1.2, -1.8, -2.4, -3, -3.6)
OVERHANGS = {
    **dict.fromkeys(("q4_0", "q5_0"), _FOUR_OR_FIVE_BITS),
    **dict.fromkeys(("q5_1", "q4_k", "q5_k"), (*_FOUR_OR_FIVE_BITS, 1.2, 1.6)),
    **dict.fromkeys(("q6_k", "q8_0"), _MORE_BITS),
}
LAST_CODE = {"q8_0": 127, "q4_0": -8, "q5_0": -16, "q5_1": 31, "q4_k": 15, "q5_k": 31, "q6_k": -32}

_HALF = "<f2", (1, 1)
_RECORDS: dict[str, list[Any]] = {
    "q8_0": [("d", *_HALF), ("low", "u1", 32)],
    "q4_0": [("d", *_HALF), ("low", "u1", 16)],
    "q5_0": [("d", *_HALF), ("high", "u1", 4), ("low", "u1", 16)],
    "q5_1": [("d", *_HALF), ("m", *_HALF), ("high", "u1", 4), ("low", "u1", 16)],
    "q4_k": [("d", *_HALF), ("m", *_HALF), ("multiples", "u1", 12), ("low", "u1", 128)],
    "q5_k": [
        *[("d", *_HALF), ("m", *_HALF), ("multiples", "u1", 12)],
        *[("high", "u1", 32), ("low", "u1", 128)],
    ],
    "q6_k": [("low", "u1", 128), ("high", "u1", 64), ("multiples", "i1", 16), ("d", *_HALF)],
}
# How many neighbouring bytes hold the same bits of neighbouring codes, in `low` and in `high`.
_RUNS = {
    "q8_0": (32, 0),
    **dict.fromkeys(("q4_0", "q5_0", "q5_1"), (16, 1)),
    **dict.fromkeys(("q4_k", "q5_k"), (32, 32)),
    "q6_k": (64, 32),
}


@np.errstate(all="ignore")
def encode(values: Array, scheme: GgufScheme, search: bool, importance: Array | None) -> Array:
    """The bytes of float32 values."""
    stored_shape = scheme.codes_shape(values.shape)
    shape = (-1, scheme.sub_blocks, scheme.length // scheme.sub_blocks)
    x = values.reshape(shape)
    w = np.broadcast_to(F(1) if importance is None else importance, values.shape).reshape(shape)
    origin, reach = _range(x, scheme)
    step = reach / F(LAST_CODE[scheme.name])
    blocks = np.zeros(len(x), _RECORDS[scheme.name])

    if scheme.sub_blocks > 1:
        d, m, steps, origins = _two_levels(x, w, *_search(x, w, origin, reach, scheme), scheme)
        codes = _nearest((x + m * origins) * _inverse(d * steps), scheme)
        blocks["multiples"] = _pack_multiples(steps[..., 0], origins[..., 0], scheme)
    elif search:
        plain = _half(step), _half(origin)
        step, origin = _search(x, w, origin, reach, scheme)
        found = _half(step), _half(origin)
        is_better = _error(x, w, *found, scheme) < _error(x, w, *plain, scheme) * F(1 - 2**-10)
        d, m = (np.where(is_better, *pair) for pair in zip(found, plain, strict=True))
        codes = _nearest((x - m) * _inverse(d), scheme)
    else:
        d, m = _half(step), _half(origin)
        codes = _rounded_as_llama_cpp((x - origin) * _inverse(step), scheme)

    blocks["d"] = d
    if not scheme.symmetric:
        blocks["m"] = m
    _pack_codes(blocks, codes.reshape(len(x), scheme.length).astype(np.int64), scheme)
    is_valid = (np.isfinite(x) & np.isfinite(d) & np.isfinite(m)).all(axis=(1, 2))
    blocks[~is_valid] = 0
    blocks["d"][~is_valid] = np.nan
    return blocks.view(np.uint8).reshape(stored_shape)


@np.errstate(all="ignore")
def decode(stored: Array, scheme: GgufScheme) -> Array:
    """The float32 values of bytes."""
    blocks = np.ascontiguousarray(stored).reshape(-1).view(_RECORDS[scheme.name])
    d, shape = blocks["d"].astype(F), (-1, scheme.sub_blocks, scheme.length // scheme.sub_blocks)
    codes = _unpack_codes(blocks, scheme).astype(F).reshape(shape)
    if scheme.name == "q6_k":
        values = d * blocks["multiples"].astype(F)[..., None] * codes
    elif scheme.sub_blocks > 1:
        steps, origins = _unpack_multiples(blocks["multiples"])
        values = d * steps * codes - blocks["m"].astype(F) * origins
    else:
        values = d * codes if scheme.symmetric else d * codes + blocks["m"].astype(F)
    return np.asarray(values).reshape(scheme.values_shape(stored.shape))


def _range(x: Array, scheme: GgufScheme) -> tuple[Array, Array]:
    """The value of code 0, and how far from it the value of the last code is."""
    if scheme.symmetric:
        peak = np.take_along_axis(x, np.abs(x).argmax(axis=-1, keepdims=True), -1)
        return np.zeros_like(peak), np.abs(peak) if scheme.name == "q8_0" else peak
    least = x.min(axis=-1, keepdims=True, initial=0 if scheme.sub_blocks > 1 else np.inf) + F(0)
    return least, (x.max(axis=-1, keepdims=True) + F(0)) - least


def _search(
    x: Array, w: Array, origin: Array, reach: Array, scheme: GgufScheme
) -> tuple[Array, Array]:
    """The step and the origin of the first trial whose least-squares fit leaves the least error."""
    last = LAST_CODE[scheme.name]
    least, best_step, best_origin = np.full_like(reach, np.inf), reach / F(last), origin
    for overhang in OVERHANGS[scheme.name]:
        step = reach / F(last + overhang * np.sign(last))
        quotients = (x - origin) * _inverse(step)
        q = _nearest(quotients, scheme)
        e = quotients - q
        # The misses e are fitted by `stretch * q + shift`.
        qq, qe, ee, moved = _sum(w * q * q), _sum(w * q * e), _sum(w * e * e), origin
        if not scheme.symmetric:
            sum_w, sum_q, sum_e = _sum(w), _sum(w * q), _sum(w * e)
            shift = (sum_e * qq - qe * sum_q) / (sum_w * qq - sum_q * sum_q)
            shift = np.where(np.abs(shift) < 2, shift, F(0))
            if scheme.sub_blocks > 1:
                to_zero = -origin * _inverse(step)
                shift = np.where(shift < to_zero, shift, to_zero)
            ee, qe = ee - shift * (2 * sum_e - shift * sum_w), qe - shift * sum_q
            moved = origin + shift * step
        stretch = np.where(np.abs(qe / qq) < 0.25, qe / qq, F(0))
        error = (ee - stretch * qe) * (step * step)
        is_better = error < least
        least = np.where(is_better, error, least)
        best_step = np.where(is_better, step + stretch * step, best_step)
        best_origin = np.where(is_better, moved, best_origin)
    return best_step, best_origin


def _two_levels(
    x: Array, w: Array, step: Array, origin: Array, scheme: GgufScheme
) -> tuple[Array, ...]:
    """A k-quant's two float16 scales, and the whole multiples of them that each sub-block takes."""
    fewest, most = (-127, 127) if scheme.symmetric else (0, 63)
    depth = np.where(origin < 0, -origin, F(0))

    def unit_of(numbers: Array) -> Array:
        greatest = np.abs(numbers).max(axis=1, keepdims=True)
        return _half(np.where(greatest == 0, F(0), np.maximum(greatest / F(most), F(2**-24))))

    def neighbours(ratios: Array) -> tuple[Array, Array]:
        lower = np.rint(np.fmin(np.fmax(ratios - F(0.5), fewest), most - 1)) + F(0)
        return lower, lower + 1

    d, m = unit_of(step), unit_of(depth)
    pairs = []
    for steps in neighbours(step * _inverse(d)):
        recentred = depth + (d * steps - step) * F(scheme.code_range[1] / 2)
        choices = (
            [np.zeros_like(steps)] if scheme.symmetric else neighbours(recentred * _inverse(m))
        )
        pairs += [(steps, origins) for origins in choices]
    errors = [_error(x, w, d * steps, -(m * origins), scheme) for steps, origins in pairs]
    least, best = errors[0], np.array(pairs[0])
    for error, pair in zip(errors, pairs, strict=True):
        least, best = np.where(error < least, error, least), np.where(error < least, pair, best)
    return d, m, *best


def _error(x: Array, w: Array, step: Array, origin: Array, scheme: GgufScheme) -> Array:
    misses = (x - origin) - step * _nearest((x - origin) * _inverse(step), scheme)
    return _sum(w * misses * misses)


def _sum(terms: Array) -> Array:
    """From left to right, after a first term of +0."""
    return np.asarray(np.add.accumulate(terms, axis=-1)[..., -1:] + F(0))


def _nearest(quotients: Array, scheme: GgufScheme) -> Array:
    least, greatest = scheme.code_range
    return np.asarray(np.rint(np.fmin(np.fmax(quotients, least), greatest)) + F(0))


def _rounded_as_llama_cpp(quotients: Array, scheme: GgufScheme) -> Array:
    least, greatest = scheme.code_range
    if scheme.name == "q8_0":
        codes = np.copysign(np.floor(np.abs(quotients, dtype=np.float64) + 0.5), quotients)
    else:
        codes = np.floor(quotients + F(0.5 - least)) + least
    return np.asarray(np.fmin(np.fmax(codes, least), greatest))


def _inverse(steps: Array) -> Array:
    return np.where(np.abs(steps) < np.finfo(F).tiny, F(0), 1 / steps)


def _half(numbers: Array) -> Array:
    return numbers.astype(np.float16).astype(F)


def _planes(scheme: GgufScheme) -> list[tuple[str, int, int, int]]:
    """Each field of codes, with its lowest bit, its number of bits and its run."""
    low_run, high_run = _RUNS[scheme.name]
    if scheme.bits in (4, 8):
        return [("low", 0, scheme.bits, low_run)]
    return [("low", 0, 4, low_run), ("high", 4, scheme.bits - 4, high_run)]


def _pack_codes(blocks: Array, codes: Array, scheme: GgufScheme) -> None:
    unsigned = codes % 256 if scheme.name == "q8_0" else codes - scheme.code_range[0]
    for field, lowest, bits, run in _planes(scheme):
        digits = (unsigned // 2**lowest % 2**bits).reshape(-1, 8 // bits, run)
        worth = 2 ** np.arange(0, 8, bits)[:, None]
        blocks[field] = (digits * worth).sum(axis=1).reshape(blocks[field].shape)


def _unpack_codes(blocks: Array, scheme: GgufScheme) -> Array:
    unsigned = np.zeros((len(blocks), scheme.length), np.int64)
    for field, lowest, bits, run in _planes(scheme):
        digits = blocks[field].reshape(-1, 1, run) // 2 ** np.arange(0, 8, bits)[:, None] % 2**bits
        unsigned += digits.reshape(unsigned.shape) * 2**lowest
    return unsigned.astype(np.int8) if scheme.name == "q8_0" else unsigned + scheme.code_range[0]


def _pack_multiples(steps: Array, origins: Array, scheme: GgufScheme) -> Array:
    s, o = steps.astype(np.int64), origins.astype(np.int64)
    if scheme.symmetric:
        return s
    firsts = [each[:, :4] + each[:, 4:] // 16 * 64 for each in (s, o)]
    return np.hstack([*firsts, s[:, 4:] % 16 + o[:, 4:] % 16 * 16])


def _unpack_multiples(stored: Array) -> list[Array]:
    steps, origins, shared = np.hsplit(stored, 3)
    pairs = (steps, shared % 16), (origins, shared // 16)
    return [np.hstack([own % 64, own // 64 * 16 + low]).astype(F)[..., None] for own, low in pairs]

"""Instructions that take two narrow floats at once, as a GPU's do.

A dialect's `pair_instructions` has the LLVM text of each, by its operation and its format. Lanes go
in and come out as the format stores them. Between two such instructions they stay in one register,
because LLVM cancels the unpacking of one against the packing of the next.
"""

from __future__ import annotations

from collections.abc import Iterator

from lanewise.formats import FORMATS, Format, Rounding
from lanewise.lang.functions import concatenate
from lanewise.lang.lanes import F16, F32, U8, U16, Lanes
from lanewise.lang.trace import assign, dialect

_PAIR_TYPES = {"float16": "<2 x half>", "bfloat16": "<2 x bfloat>"}


def has_pair_instruction(operation: str, format: Format) -> bool:
    return (operation, format.name) in dialect().pair_instructions


def in_pairs(operation: str, format: Format, a: Lanes, b: Lanes) -> Lanes:
    """Arithmetic on the bits of 16-bit floats, rounded once."""
    width, results = max(a.width, b.width), []
    for pairs in zip(_pairs_of(a.spread(width)), _pairs_of(b.spread(width)), strict=True):
        operands = (_packed(pair, format) for pair in pairs)
        results.append(_unpacked(_apply(operation, format, *operands), format))
    return concatenate(results)[:width]


def encode_pairs(x: Lanes, format: Format, rounding: Rounding) -> Lanes:
    """Float32 values rounded to `format`. A format of up to 8 bits saturates."""
    codes = []
    for pair in _pairs_of(x):
        packed = _apply(rounding, format, *pair.parts)
        if format.size == 2:
            codes.append(_unpacked(packed, format))
        else:
            both, bits = Lanes(U16, 1, (packed,)), _field_bits(format)
            codes.append(concatenate([both, both >> bits]).to(U8) & ((1 << bits) - 1))
    return concatenate(codes)[: x.width]


def decode_pairs(codes: Lanes, format: Format) -> Lanes:
    """The float32 values of a format of up to 8 bits."""
    values = []
    for pair in _pairs_of(codes & (2 * format.sign_bit - 1)):
        both = pair[0].to(U16) | (pair[1].to(U16) << _field_bits(format))
        values.append(_unpacked(_apply("decode", format, *both.parts), FORMATS["float16"]))
    return concatenate(values)[: codes.width].view(F16).to(F32)


def _apply(operation: str, format: Format, *operands: str) -> str:
    return assign(dialect().pair_instructions[operation, format.name].format(*operands))


def _field_bits(format: Format) -> int:
    """Two 4-bit codes share a byte, and a 6-bit code has a byte of its own."""
    return 4 if format.sign_bit < 16 else 8


def _pairs_of(x: Lanes) -> Iterator[Lanes]:
    """An odd lane is paired with itself."""
    for lane in range(0, x.width, 2):
        yield x.shuffle([lane, min(lane + 1, x.width - 1)])


def _packed(pair: Lanes, format: Format) -> str:
    vector = "poison"
    for lane, part in enumerate(pair.parts):
        vector = assign(f"insertelement <2 x i16> {vector}, i16 {part}, i32 {lane}")
    return assign(f"bitcast <2 x i16> {vector} to {_PAIR_TYPES[format.name]}")


def _unpacked(pair: str, format: Format) -> Lanes:
    bits = assign(f"bitcast {_PAIR_TYPES[format.name]} {pair} to <2 x i16>")
    parts = (assign(f"extractelement <2 x i16> {bits}, i32 {lane}") for lane in range(2))
    return Lanes(U16, 2, tuple(parts))

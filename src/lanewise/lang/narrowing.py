"""From floats to 8- and 16-bit integers with x86's own conversions and saturating packs.

In LLVM's portable IR a float that does not fit gives an unusable lane, so both ends must be
clamped first. x86 gives the least int32 for it, which a pack then takes to the lower bound.
"""

from __future__ import annotations

from lanewise.lang.functions import concatenate
from lanewise.lang.lanes import F32, F64, I16, I32, Lanes, Type
from lanewise.lang.trace import assign, dialect

# By the bytes of a vector. AVX-512's last arguments mean all lanes, and the current rounding mode.
_CONVERSIONS = {
    (32, F32): "avx.{name}.ps2dq.256({x})",
    (32, F64): "avx.{name}.pd2dq.256({x})",
    (64, F32): "avx512.mask.{name}ps2dq.512({x}, <16 x i32> poison, i16 -1, i32 4)",
    (64, F64): "avx512.mask.{name}pd2dq.512({x}, <8 x i32> poison, i8 -1, i32 4)",
}
_PACKS = {32: "avx2.{name}({a}, {b})", 64: "avx512.{name}.512({a}, {b})"}
# A pack works on each part of this many bytes by itself.
_PART_BYTES = 16


def can_narrow(x: Lanes, type: Type) -> bool:
    """Whether `narrowed` takes these lanes. The result must fill 1, 2, 4 or more whole vectors."""
    if not (dialect().has_x86_packs and x.type in (F32, F64) and type.bits <= 16):
        return False
    is_power_of_two = x.width.bit_count() == 1
    return is_power_of_two and x.width * type.size >= dialect().vector_bytes


def narrowed(x: Lanes, type: Type, to_nearest: bool) -> Lanes:
    """`x` truncated or rounded, and clamped. NaN and values from 2^31 on give the lower bound."""
    vector_bytes = dialect().vector_bytes
    lanes, count = vector_bytes // F32.size, F32.size // type.size
    vectors = [_converted(x[at : at + lanes], to_nearest) for at in range(0, x.width, lanes)]
    if type.bits == 8:
        vectors = _packed_in_pairs(vectors, I16)
    vectors = _packed_in_pairs(vectors, type)
    # Each part now has a run of lanes from each of the `count` vectors that went into it.
    run, parts = _PART_BYTES // F32.size, vector_bytes // _PART_BYTES
    starts = [(part * count + source) * run for source in range(count) for part in range(parts)]
    order = [start + lane for start in starts for lane in range(run)]
    return concatenate([vector.shuffle(order) for vector in vectors])


def _converted(x: Lanes, to_nearest: bool) -> Lanes:
    template, name = _CONVERSIONS[dialect().vector_bytes, x.type], "cvt" if to_nearest else "cvtt"
    width = dialect().vector_bytes // x.type.size
    vectors = (x[at : at + width] for at in range(0, x.width, width))
    return concatenate(
        [_called(template.format(name=name, x=v.typed), I32, width) for v in vectors]
    )


def _packed_in_pairs(vectors: list[Lanes], type: Type) -> list[Lanes]:
    name = f"pack{'ss' if type.kind == 'int' else 'us'}{'wb' if type.bits == 8 else 'dw'}"
    template, pairs = _PACKS[dialect().vector_bytes], zip(vectors[::2], vectors[1::2], strict=True)
    calls = (template.format(name=name, a=a.typed, b=b.typed) for a, b in pairs)
    return [_called(call, type, dialect().vector_bytes // type.size) for call in calls]


def _called(intrinsic: str, result: Type, width: int) -> Lanes:
    return Lanes(result, width, (assign(f"call {result.ir(width)} @llvm.x86.{intrinsic}"),))

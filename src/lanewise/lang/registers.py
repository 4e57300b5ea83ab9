"""What x86 does with whole registers: small tables, scaling by powers of two, and keeping step."""

from __future__ import annotations

from collections.abc import Sequence

from lanewise.lang.functions import concatenate, regroup, where
from lanewise.lang.lanes import I64, U32, U64, Lanes, Type, constant
from lanewise.lang.memory import gather, table
from lanewise.lang.trace import assign, dialect


def lookup(values: Sequence[int], index: Lanes) -> Lanes:
    """The value that each index's low bits choose, as unsigned lanes of the index's size.

    There are 8 or 16 values, or 32 if they have 32 bits.
    """
    type, count = index.type, dialect().vector_bytes // index.type.size
    if not dialect().permutes or index.width % count:
        return gather(table(values, type), (index & (len(values) - 1)).to(I64) * type.size, type)
    starts = range(0, index.width, count)
    return concatenate([_permuted(values, index[at : at + count]) for at in starts])


def can_scale(x: Lanes) -> bool:
    """Whether `scaled` takes these lanes."""
    return dialect().permutes and dialect().vector_bytes == 64 and x.width * x.type.size % 64 == 0


def scaled(x: Lanes, power: Lanes) -> Lanes:
    """x times two to the floor of `power`, rounded once."""
    count = 64 // x.type.size
    name, pieces = f"avx512.mask.scalef.{'ps' if count == 16 else 'pd'}.512", []
    for at in range(0, x.width, count):
        a, b = x[at : at + count], power[at : at + count]
        # The last arguments mean all lanes, and the current rounding mode.
        pieces.append(_x86(name, a, b, a, constant(-1, Type("int", count)), constant(4, U32)))
    return concatenate(pieces)


def abreast(x: Lanes) -> Lanes:
    """The same lanes, with all their vectors computed before any of them is used.

    To save registers, LLVM may finish one vector of a tile before it starts the next. The processor
    then waits on each step of a long chain. An empty instruction that takes them all prevents that.
    """
    count = dialect().vector_bytes // x.type.size
    if not dialect().permutes or not 1 < x.width / count <= 8 or not x.parts[0].startswith("%"):
        return x
    vectors = [x[at : at + count] for at in range(0, x.width, count)]
    numbers, kind = range(len(vectors)), f"{{{', '.join(each.ir for each in vectors)}}}"
    places = ",".join([*["=v"] * len(vectors), *map(str, numbers)])
    passed = ", ".join(each.typed for each in vectors)
    tied = assign(f'call {kind} asm "", "{places}"({passed}) nounwind willreturn memory(none)')
    parts = (assign(f"extractvalue {kind} {tied}, {number}") for number in numbers)
    return concatenate([Lanes(x.type, count, (part,)) for part in parts])


def _permuted(values: Sequence[int], index: Lanes) -> Lanes:
    """`lookup` for one vector."""
    type, width = index.type, index.width
    if width * type.size == 64:
        kind = "si" if type == U32 else "di"
        if len(values) <= width:
            repeated = [*values] * (width // len(values))
            return _x86(f"avx512.permvar.{kind}.512", _vector(repeated, type), index)
        low, high = _vector(values[:width], type), _vector(values[width:], type)
        return _x86(f"avx512.vpermi2var.{'d' if type == U32 else 'q'}.512", low, index, high)
    if len(values) > 8:
        half = len(values) // 2
        low, high = _permuted(values[:half], index), _permuted(values[half:], index)
        return where((index & half) == 0, low, high)
    if type == U32:
        return _x86("avx2.permd", _vector(values, type), index)
    # AVX2 permutes only 32-bit words by a vector, so each half of the values is a table.
    doubled = regroup(index, U32).shuffle([lane & ~1 for lane in range(8)])
    halves = [_permuted([(x >> shift) % 2**32 for x in values], doubled) for shift in (0, 32)]
    return regroup(concatenate(halves).shuffle([lane + lane % 2 * 8 for lane in range(8)]), U64)


def _vector(values: Sequence[int], type: Type) -> Lanes:
    items = ", ".join(f"{type.ir()} {value}" for value in values)
    return Lanes(type, len(values), (f"<{items}>",))


def _x86(name: str, *operands: Lanes) -> Lanes:
    """An intrinsic whose result is like its first operand."""
    first, passed = operands[0], ", ".join(x.typed for x in operands)
    return Lanes(first.type, first.width, (assign(f"call {first.ir} @llvm.x86.{name}({passed})"),))

"""`Lanes`: a traced vector of any width, the types that it can hold, and its operators."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from lanewise.lang.trace import assign, dialect

_FLOAT_NAMES = {16: "half", 32: "float", 64: "double"}


@dataclass(frozen=True)
class Type:
    kind: Literal["mask", "int", "uint", "float"]
    bits: int

    def __repr__(self) -> str:
        return self.kind if self.kind == "mask" else f"{self.kind}{self.bits}"

    @property
    def size(self) -> int:
        return self.bits // 8

    @property
    def signed(self) -> Type:
        """The signed integer type of the same size."""
        return Type("int", self.bits)

    @property
    def unsigned(self) -> Type:
        """The unsigned integer type of the same size."""
        return Type("uint", self.bits)

    def ir(self, width: int = 1) -> str:
        name = _FLOAT_NAMES[self.bits] if self.kind == "float" else f"i{self.bits}"
        return name if width == 1 else f"<{width} x {name}>"

    def literal(self, value: float) -> str:
        if self.kind != "float":
            # A constant may be written as signed or as unsigned, since LLVM sees only its bits.
            least, limit = -(1 << (self.bits - 1)), 1 << self.bits
            if not isinstance(value, int) or not least <= value < limit:
                raise TypeError(f"{value!r} is not a constant of type {self}")
            return str(int(value))
        value = float(value)
        if self.bits == 32 and math.isfinite(value) and value:
            # Rounded by hand: a C conversion would obey the process's flush-to-zero mode.
            last_place = max(math.frexp(value)[1] - 24, -149)
            value = math.ldexp(round(math.ldexp(value, -last_place)), last_place)
        return "0x" + struct.pack(">d", value).hex()


MASK = Type("mask", 1)
I8, I16, I32, I64 = (Type("int", bits) for bits in (8, 16, 32, 64))
U8, U16, U32, U64 = (Type("uint", bits) for bits in (8, 16, 32, 64))
F16, F32, F64 = (Type("float", bits) for bits in (16, 32, 64))


Operand: TypeAlias = "Lanes | float"


@dataclass(frozen=True, eq=False)
class Lanes:
    """Some values of one type. One lane, or a Python number, stretches to match any width.

    Types never mix: `to` converts values and `view` reinterprets bits. Integers wrap, and each
    float operation is rounded on its own.
    """

    type: Type
    width: int
    parts: tuple[str, ...]
    """The LLVM values: one vector, or one scalar a lane where the dialect says so."""

    @property
    def part_width(self) -> int:
        return self.width // len(self.parts)

    @property
    def ir(self) -> str:
        """The LLVM type of each part."""
        return self.type.ir(self.part_width)

    @property
    def typed(self) -> str:
        """The only part, as an instruction's operand."""
        (part,) = self.parts
        return f"{self.ir} {part}"

    def to(self, type: Type) -> Lanes:
        """Converts as C does. A float that the integer type cannot hold gives an unusable lane."""
        source = self.type
        if source.kind == "float" and type.kind != "float":
            opcode = "fptosi" if type.kind == "int" else "fptoui"
        elif type.kind == "float" and source.kind != "float":
            opcode = "sitofp" if source.kind == "int" else "uitofp"
        elif source.bits == type.bits:
            return Lanes(type, self.width, self.parts)
        elif type.kind == "float":
            opcode = "fpext" if type.bits > source.bits else "fptrunc"
        elif type.bits < source.bits:
            opcode = "trunc"
        else:
            opcode = "sext" if source.kind == "int" else "zext"
        converted = each(opcode + " {t0} {0} to {result}", type, self)
        if opcode == "trunc" and dialect().freezes_truncations:
            return each("freeze {t0} {0}", type, converted)
        return converted

    def view(self, type: Type) -> Lanes:
        """The same bits as another type of the same size."""
        if type.bits != self.type.bits:
            raise TypeError(f"cannot view {self.type} as {type}")
        if type.ir() == self.type.ir():
            return Lanes(type, self.width, self.parts)
        return each("bitcast {t0} {0} to {result}", type, self)

    def spread(self, width: int) -> Lanes:
        """One lane repeated `width` times; lanes of that width already are left alone."""
        if width == self.width:
            return self
        if self.width != 1:
            raise TypeError(f"cannot combine {self.width} lanes with {width}")
        if not self.parts[0].startswith("%") and not dialect().scalar_lanes:
            return Lanes(self.type, width, (f"splat ({self.typed})",))
        return self.shuffle([0] * width)

    def shuffle(self, order: Sequence[int]) -> Lanes:
        """The lanes at the given positions."""
        if list(order) == list(range(self.width)):
            return self
        if dialect().scalar_lanes:
            return Lanes(self.type, len(order), tuple(self.parts[lane] for lane in order))
        if len(order) == 1:
            return Lanes(self.type, 1, (assign(f"extractelement {self.typed}, i32 {order[0]}"),))
        source, kind = self.parts[0], self.ir
        if self.width == 1:
            kind = f"<1 x {kind}>"
            source = assign(f"insertelement {kind} poison, {self.typed}, i32 0")
        picks = lane_numbers(order)
        shuffled = assign(f"shufflevector {kind} {source}, {kind} poison, {picks}")
        return Lanes(self.type, len(order), (shuffled,))

    def __getitem__(self, lanes: int | slice) -> Lanes:
        picked = range(self.width)[lanes]
        return self.shuffle([picked] if isinstance(picked, int) else picked)

    def __bool__(self) -> bool:
        raise TypeError("lanes have no value while tracing; use `where` or `when`")

    def __add__(self, other: Operand) -> Lanes:
        return _binary(self, other, "add", "add", "fadd")

    def __sub__(self, other: Operand) -> Lanes:
        return _binary(self, other, "sub", "sub", "fsub")

    def __rsub__(self, other: float) -> Lanes:
        return constant(other, self.type) - self

    def __mul__(self, other: Operand) -> Lanes:
        return _binary(self, other, "mul", "mul", "fmul")

    def __truediv__(self, other: Operand) -> Lanes:
        return _binary(self, other, None, None, "fdiv")

    def __rtruediv__(self, other: float) -> Lanes:
        return constant(other, self.type) / self

    def __floordiv__(self, other: Operand) -> Lanes:
        """For operands that are not negative: unsigned division is the cheaper instruction."""
        return _binary(self, other, "udiv", "udiv")

    def __mod__(self, other: Operand) -> Lanes:
        """For operands that are not negative."""
        return _binary(self, other, "urem", "urem")

    def __and__(self, other: Operand) -> Lanes:
        return _binary(self, other, "and", "and")

    def __or__(self, other: Operand) -> Lanes:
        return _binary(self, other, "or", "or")

    def __xor__(self, other: Operand) -> Lanes:
        return _binary(self, other, "xor", "xor")

    def __lshift__(self, other: Operand) -> Lanes:
        return _binary(self, other, "shl", "shl")

    def __rshift__(self, other: Operand) -> Lanes:
        return _binary(self, other, "ashr", "lshr")

    __radd__, __rmul__, __rand__, __ror__ = __add__, __mul__, __and__, __or__

    def __invert__(self) -> Lanes:
        return self ^ -1

    def __neg__(self) -> Lanes:
        return each("fneg {t0} {0}", self.type, self) if self.type.kind == "float" else 0 - self

    def __abs__(self) -> Lanes:
        if self.type.kind == "float":
            return intrinsic("fabs", self)
        return each("call {result} @llvm.abs({t0} {0}, i1 false)", self.type, self)

    def __lt__(self, other: Operand) -> Lanes:
        return _binary(self, other, "icmp slt", "icmp ult", "fcmp olt", MASK)

    def __le__(self, other: Operand) -> Lanes:
        return _binary(self, other, "icmp sle", "icmp ule", "fcmp ole", MASK)

    def __gt__(self, other: Operand) -> Lanes:
        return _binary(self, other, "icmp sgt", "icmp ugt", "fcmp ogt", MASK)

    def __ge__(self, other: Operand) -> Lanes:
        return _binary(self, other, "icmp sge", "icmp uge", "fcmp oge", MASK)

    def __eq__(self, other: Operand) -> Lanes:  # type: ignore[override]
        return _binary(self, other, "icmp eq", "icmp eq", "fcmp oeq", MASK)

    def __ne__(self, other: Operand) -> Lanes:  # type: ignore[override]
        return _binary(self, other, "icmp ne", "icmp ne", "fcmp une", MASK)


def constant(value: Operand, type: Type, width: int = 1) -> Lanes:
    """A Python number as lanes of `type`. Lanes that have that type pass through."""
    if not isinstance(value, Lanes):
        return Lanes(type, 1, (type.literal(value),)).spread(width)
    if value.type is not type and value.type != type:
        raise TypeError(f"expected {type}, got {value.type}; convert with `to` or `view`")
    return value if width <= value.width else value.spread(width)


def alike(*operands: Operand) -> list[Lanes]:
    """The operands as lanes of their one common type."""
    type = next(operand.type for operand in operands if isinstance(operand, Lanes))
    return [constant(operand, type) for operand in operands]


def each(template: str, result: Type, *operands: Lanes) -> Lanes:
    """Applies one instruction to every lane. `{0}` is the first operand and `{t0}` its type."""
    # Tracing spends most of its time here, so the usual case of a single part is kept short.
    width = max([operand.width for operand in operands])
    spread = [operand if operand.width == width else operand.spread(width) for operand in operands]
    part_width = spread[0].part_width
    types = {"result": result.ir(part_width)}
    for number, operand in enumerate(spread):
        types[f"t{number}"] = operand.type.ir(part_width)
    if part_width == width:
        instruction = template.format(*[operand.parts[0] for operand in spread], **types)
        return Lanes(result, width, (assign(instruction),))
    rows = zip(*(operand.parts for operand in spread), strict=True)
    return Lanes(result, width, tuple([assign(template.format(*row, **types)) for row in rows]))


def intrinsic(name: str, *operands: Operand) -> Lanes:
    """Calls an LLVM intrinsic whose operands and result have one type."""
    lanes = alike(*operands)
    arguments = ", ".join(f"{{t{number}}} {{{number}}}" for number in range(len(lanes)))
    return each(f"call {{result}} @llvm.{name}({arguments})", lanes[0].type, *lanes)


def lane_numbers(order: Sequence[int]) -> str:
    return f"<{len(order)} x i32> <{', '.join(f'i32 {lane}' for lane in order)}>"


def _binary(
    left: Lanes,
    right: Operand,
    signed: str | None,
    unsigned: str | None,
    floating: str | None = None,
    result: Type | None = None,
) -> Lanes:
    opcode = {"int": signed, "float": floating}.get(left.type.kind, unsigned)
    if opcode is None:
        raise TypeError(f"{left.type} has no `{signed or floating}`")
    return each(opcode + " {t0} {0}, {1}", result or left.type, left, constant(right, left.type))

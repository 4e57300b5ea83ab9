"""Functions, calls and atomics: the code around a kernel rather than its arithmetic."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from lanewise.lang.lanes import I64, MASK, Lanes, Operand, Type, constant
from lanewise.lang.memory import Pointer
from lanewise.lang.trace import Module, assign, current, emit

Value = Lanes | Pointer


@contextmanager
def define(
    module: Module,
    name: str,
    parameters: Sequence[Type | type[Pointer]],
    result: Type | None = None,
    *,
    prefix: str = "",
    suffix: str = "",
) -> Iterator[list[Any]]:
    """Traces the block as a function, and gives it a `Lanes` or `Pointer` for each parameter.

    `prefix` is LLVM's linkage and calling convention, and `suffix` its function attributes.
    """
    values: list[Value] = [
        Lanes(kind, 1, (f"%a{number}",))
        if isinstance(kind, Type)
        else Pointer(f"%a{number}", module.dialect.array_space)
        for number, kind in enumerate(parameters)
    ]
    signature = f"{_ir(result)} @{name}({', '.join(value.typed for value in values)})"
    # Windows' calling convention asks for unwind tables even where nothing throws.
    unwinding = "nounwind uwtable" if "-windows" in module.dialect.triple else "nounwind"
    with module.function(f"define {prefix} {signature} {unwinding} {suffix}"):
        yield values
        emit("unreachable" if result else "ret void")


def leave(result: Lanes | None = None) -> None:
    """Returns from the function."""
    emit(f"ret {result.typed}" if result is not None else "ret void", current().fresh("left") + ":")


def call(callee: str | Pointer, *arguments: Value, result: Type | None = None) -> Lanes:
    """Calls an intrinsic or C function by name, or any function by address."""
    passed = ", ".join(argument.typed for argument in arguments)
    if isinstance(callee, str):
        if not callee.startswith("llvm."):
            types = ", ".join(argument.typed.rpartition(" ")[0] for argument in arguments)
            current().module.definitions[callee] = f"declare {_ir(result)} @{callee}({types})"
        callee = Pointer(f"@{callee}")
    instruction = f"call {_ir(result)} {callee.name}({passed})"
    if result is None:
        emit(instruction)
        return Lanes(MASK, 0, ())
    return Lanes(result, 1, (assign(instruction),))


def function_address(name: str) -> Pointer:
    """The address of a function defined in this module."""
    return Pointer(f"@{name}")


def atomic_load(place: Pointer) -> Lanes:
    return Lanes(I64, 1, (assign(f"load atomic i64, {place.typed} acquire, align 8"),))


def atomic_store(place: Pointer, value: Operand) -> None:
    emit(f"store atomic {constant(value, I64).typed}, {place.typed} release, align 8")


def atomic_update(operation: str, place: Pointer, value: Operand) -> Lanes:
    """Applies "add" or "xchg" to an int64 in memory, and gives what it held before."""
    operand = constant(value, I64).typed
    return Lanes(I64, 1, (assign(f"atomicrmw {operation} {place.typed}, {operand} acq_rel"),))


def atomic_replace(place: Pointer, expected: int, new: int) -> Lanes:
    """Stores `new` if the int64 in memory is `expected`, and says whether it did."""
    pair = assign(f"cmpxchg {place.typed}, i64 {expected}, i64 {new} acq_rel acquire")
    return Lanes(MASK, 1, (assign(f"extractvalue {{i64, i1}} {pair}, 1"),))


def _ir(result: Type | None) -> str:
    return result.ir() if result else "void"

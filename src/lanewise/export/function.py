"""An exported C function: its parameters, its refusals, and the kernels that it runs."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from lanewise.formats import FORMATS, Format
from lanewise.kernels.access import storage_type
from lanewise.kernels.geometry import Geometry
from lanewise.kernels.launch import Kernel, PerCall, map_leaves
from lanewise.kernels.layout import SCRATCH, STATUS, Address
from lanewise.kernels.loops import Loop
from lanewise.lang import (
    F64,
    I32,
    I64,
    U32,
    U64,
    Lanes,
    Module,
    Pointer,
    Type,
    constant,
    dialect,
    maximum,
    stack_buffer,
    when,
)
from lanewise.lang.calls import call, define, function_address, leave
from lanewise.targets import CpuTarget
from lanewise.targets.embedded import EmbeddedTarget
from lanewise.targets.grid import Grid, RangeGrid, WholeGrid

DONE, REFUSED = 0, 1
# Far more than any memory holds, and few enough that no count of bytes overflows.
MAX_ELEMENTS = 2**56
# With 32-bit pointers, every extent must fit the counter of a loop.
MAX_ELEMENTS_32_BIT = 2**31 - 1


class CParameter(NamedTuple):
    name: str
    format: Format = FORMATS["int64"]
    role: str = "value"
    """"value", or "input" or "output" for a pointer to the elements of an array."""

    @property
    def kind(self) -> Type | type[Pointer]:
        if self.role != "value":
            return Pointer
        return storage_type(self.format)


@dataclass(frozen=True)
class CFunction:
    name: str
    description: str
    parameters: Sequence[CParameter]
    body: Callable[..., None]
    """Traces the work, given a `Lanes` or `Pointer` for each parameter."""

    def has_floats(self, target: CpuTarget) -> bool:
        module = Module(target)
        self._define_body(module, "probe")
        return re.search(r"\b(half|float|double)\b", str(module)) is not None

    def define(self, module: Module, target: CpuTarget, prefix: str, sets_mode: bool) -> None:
        """With a section of its own, a linker can drop the function if nothing calls it."""
        name = f"{prefix}_{self.name}"
        is_elf = not re.search("apple|windows|wasm", target.triple)
        section = f'section ".text.{name}"' if is_elf else ""
        # 64-bit RISC-V returns an int extended to the whole register.
        extension = "signext" if target.triple.startswith("riscv64") else ""
        if not sets_mode:
            self._define_body(module, name, extension, f"{target.attributes} {section}")
            return
        inner = f"{name}.body"
        self._define_body(module, inner, "internal", f"noinline {target.attributes} {section}")
        with define(module, name, self._kinds, I32, prefix=extension, suffix=section) as values:
            with target.standard_float_mode():
                status = call(function_address(inner), *values, result=I32)
            leave(status)

    @property
    def _kinds(self) -> list[Type | type[Pointer]]:
        return [parameter.kind for parameter in self.parameters]

    def _define_body(self, module: Module, name: str, prefix: str = "", suffix: str = "") -> None:
        with define(module, name, self._kinds, I32, prefix=prefix, suffix=suffix) as values:
            self.body(*values)
            leave(constant(DONE, I32))


class CArray(NamedTuple):
    start: Pointer
    format: Format
    extents: Sequence[Lanes]

    @property
    def size(self) -> Lanes:
        return math.prod(self.extents, start=constant(1, I64))

    @property
    def strides(self) -> list[Lanes]:
        element = constant(self.format.size, I64)
        return [
            math.prod(self.extents[axis + 1 :], start=element) for axis in range(len(self.extents))
        ]


def end_if(condition: Lanes, status: int = REFUSED) -> None:
    with when(condition, rare=True):
        leave(constant(status, I32))


def check_extents(extents: Sequence[Lanes], element_size: int = 1) -> None:
    if dialect().pointer_bits == 32:
        # The high halves are tested once at the end, so each product is a single instruction.
        size, high_halves = constant(element_size, U32), constant(0, U32)
        for extent in extents:
            product = size.to(U64) * maximum(extent.to(U32), 1).to(U64)
            high_halves |= ((extent.view(U64) | product) >> 32).to(U32)
            size = product.to(U32)
        end_if((high_halves != 0) | (size > MAX_ELEMENTS_32_BIT))
        return
    elements = constant(1, F64)
    for extent in extents:
        end_if(extent < 0)
        elements *= maximum(extent, 1).to(F64)
    end_if(elements > MAX_ELEMENTS)


def check_arrays(inputs: Sequence[CArray], outputs: Sequence[CArray], in_place: bool) -> None:
    """Refuses what cannot be an array, and overlap. With no result to write, the call is done.

    `in_place` lets the output be the first input itself.
    """
    arrays = [*inputs, *outputs]
    for array in arrays:
        check_extents(array.extents, array.format.size)
    word = Type("uint", dialect().pointer_bits)
    sizes = [array.size.to(word) * array.format.size for array in arrays]
    end_if(sizes[-1] == 0, DONE)
    starts = [array.start.address.to(word) for array in arrays]
    stops = [start + size for start, size in zip(starts, sizes, strict=True)]
    for number in range(len(arrays)):
        end_if((starts[number] == 0) & (sizes[number] > 0))
        for other in range(number if number >= len(inputs) else 0):
            overlaps = (starts[number] < stops[other]) & (starts[other] < stops[number])
            if in_place and other == 0:
                overlaps &= starts[number] != starts[other]
            end_if(overlaps)


class CCall(NamedTuple):
    """One call of a function that is being traced, once its arguments have been checked."""

    pointers: Sequence[Pointer]
    """Those of the description's inputs and outputs, and then that of any workspace."""
    loops: Sequence[Loop[Any]]
    """One for each axis of the work, with its stride in each of those inputs and outputs."""
    words: Sequence[Lanes] = ()
    """The `PerCall` words."""
    geometry: Sequence[Geometry[Any]] = ()
    """The windows along each pooled axis."""

    @property
    def addresses(self) -> list[Address]:
        return [Address(number) for number in range(len(self.pointers))]

    def run(self, kernel: Kernel, arguments: Any) -> None:
        """Traces a whole launch in line. If it sets the status, the call is refused."""
        status = stack_buffer(I64.size)
        status.store(constant(0, I64))
        bases = dict(enumerate(self.pointers))
        bases |= {STATUS.array: status, SCRATCH.array: self.pointers[-1]}

        def traced(word: Lanes | int | Address | PerCall) -> Lanes | Pointer:
            if isinstance(word, Address):
                return bases[word.array] + word.offset
            if isinstance(word, PerCall):
                return self.words[word.number].to(I64)
            return constant(word, I64)

        kernel.trace(_grid(), map_leaves(traced, arguments))
        end_if(status.load(I64) != 0)


def _grid() -> Grid:
    target = dialect()
    if isinstance(target, EmbeddedTarget) or target.optimises_size:
        return WholeGrid(Type("uint", target.pointer_bits))
    return RangeGrid(constant(0, I64), None)

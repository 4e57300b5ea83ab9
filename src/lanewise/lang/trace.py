"""Where traced instructions go: the module and function being written."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True, eq=False, kw_only=True)
class Dialect:
    """What a target tells the language, and through it the kernels, about its processor."""

    triple: str
    vector_bytes: int
    """The widest access to memory; 0 where there are no vectors."""
    scalar_lanes: bool = False
    """Each lane is a scalar of its own, and only aligned loads and stores are vectors."""
    converts_half: bool = False
    """It has instructions between float16 and float32."""
    converts_int64: bool = True
    """Floats become 64-bit integers as cheaply as 32-bit ones."""
    fused_bits: tuple[int, ...] = ()
    """The sizes of float for which it has a fused multiply-add."""
    separate_adders: bool = False
    """On many of its cores, additions and multiply-adds run in different units."""
    ieee_extrema: bool = False
    """Its float maximum and minimum keep any NaN, and put -0 below +0."""
    rounds: bool = False
    """It rounds a float to a whole number in one instruction: up, down or to the nearest even."""
    saturates: bool = False
    """Its conversions from float to integer clamp, and give 0 for NaN."""
    has_x86_packs: bool = False
    """It has the conversions and saturating packs of AVX2 or AVX-512."""
    permutes: bool = False
    """It has the instructions of AVX2 or AVX-512 that pick lanes by a vector of indices."""
    pair_instructions: Mapping[tuple[str, str], str] = field(default_factory=dict)
    """Its instructions on two narrow floats at once, as `lang.pairs` uses them."""
    freezes_truncations: bool = False
    """Its back end miscompiles a truncation and then an extension, without a `freeze` between."""
    quiets_before_extremum: bool = False
    """Against a constant, LLVM uses a float maximum that is right for quiet NaNs only."""
    shuffles_halves: bool = False
    """A shuffle is cheap only if no lane leaves its half of the vector."""
    store_fence: str = ""
    """The intrinsic that orders non-temporal stores; empty where they are not used."""
    pointer_bits: int = 64
    """Addresses and offsets are int64 in the language whatever this is. LLVM narrows them."""
    buffer_alignment: int = 64
    """The alignment of stack buffers and tables."""
    optimises_size: bool = False
    """Small code matters more than fast code."""
    array_space: int = 0
    """The address space of arrays."""
    table_space: int = 0
    """The address space of constant tables."""


Passes = Literal["module", "function", "cleanup"]
"""Which of LLVM's passes a module needs. Each choice is quicker than the one before.

module    all of -O2, with inlining
function  the part of -O2 that works inside a function, which is enough for a lone kernel
cleanup   only those that turn variables into registers and tidy up, for code with no hot loop
"""


class Module:
    """The text of one LLVM module."""

    def __init__(self, dialect: Dialect, passes: Passes = "module") -> None:
        self.dialect = dialect
        self.passes = passes
        self.definitions: dict[str, str] = {}
        self.group_buffers: dict[str, int] = {}
        """The size of each piece of memory that a device's group of threads shares."""

    def __str__(self) -> str:
        return "\n".join([f'target triple = "{self.dialect.triple}"', *self.definitions.values()])

    @contextmanager
    def function(self, header: str) -> Iterator[None]:
        """Collects what is traced inside the block as the body of one function."""
        function = Function(self)
        token = _FUNCTION.set(function)
        try:
            yield
        finally:
            # After Ctrl-C this may run only at garbage collection, in the middle of another trace.
            if _FUNCTION.get(None) is function:
                _FUNCTION.reset(token)
        self.definitions[header] = "\n".join([f"{header} {{", *function.slots, *function.body, "}"])


class Function:
    def __init__(self, module: Module) -> None:
        self.module = module
        self.slots: list[str] = []
        self.body: list[str] = []
        self._numbers = itertools.count()

    def fresh(self, stem: str) -> str:
        return f"{stem}{next(self._numbers)}"


_FUNCTION: ContextVar[Function] = ContextVar("function")


def current() -> Function:
    return _FUNCTION.get()


def dialect() -> Dialect:
    return current().module.dialect


def emit(*lines: str) -> None:
    current().body.extend(lines)


def assign(instruction: str) -> str:
    """Emits an instruction and gives the name of its result."""
    function = current()
    name = function.fresh("%v")
    function.body.append(f"{name} = {instruction}")
    return name


def reserve(allocation: str) -> str:
    """Sets aside stack memory on entry to the function, where LLVM can make registers of it."""
    name = current().fresh("%slot")
    current().slots.append(f"{name} = alloca {allocation}")
    return name

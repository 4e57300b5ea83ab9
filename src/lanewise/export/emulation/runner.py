"""A tiny program that calls one exported function for each request on its standard input.

A request has two int64 for each parameter, and then the bytes of each array. For a number the first
int64 is its value. For a pointer they are the array's size and its `Placing`. The answer is the
status as an int64, and then the bytes of each array again.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from lanewise.export.function import CParameter
from lanewise.lang import (
    I32,
    I64,
    MASK,
    U8,
    U32,
    Lanes,
    Module,
    Pointer,
    Type,
    Variable,
    constant,
    dialect,
    minimum,
    stack_buffer,
    table,
    when,
    where,
    while_,
)
from lanewise.lang.calls import Value, call, define, function_address
from lanewise.lang.trace import emit
from lanewise.targets.embedded import EmbeddedTarget

MODE_NOT_RESTORED = -1
"""The status of a function that returned with another float mode than it was called in."""

GUARD_BYTES = 1 << 16
STANDARD_INPUT, STANDARD_OUTPUT = 0, 1


class Placing(IntEnum):
    NULL = 0
    AFTER_GUARD = 1
    BEFORE_GUARD = 2
    ON_FIRST_ARRAY = 3


class GuestSystem(ABC):
    """What lies under the runner: Linux, or a bare board. Most methods trace code."""

    trap: tuple[int, ...]
    """The function `trap`, which calls the emulator, as 16-bit pieces of machine code. It cannot
    be written as assembly, because llvmlite has an assembler for the host only."""
    linker_flags: tuple[str, ...] = ()

    @abstractmethod
    def room_bytes(self, arrays: int) -> int:
        """The greatest size of each of this many arrays."""

    @abstractmethod
    def define_start(self, module: Module) -> None:
        """Defines `_start`, which calls `serve`."""

    @abstractmethod
    def guarded_rooms(self, arrays: int) -> list[Pointer]:
        """Memory for each array, between `GUARD_BYTES` that cannot be touched."""

    @abstractmethod
    def transfer(self, stream: int, start: Pointer, size: Lanes) -> Lanes:
        """Reads or writes some of the bytes, and gives how many."""

    @abstractmethod
    def exit(self) -> None: ...


def runner(
    target: EmbeddedTarget, system: GuestSystem, name: str, parameters: Sequence[CParameter]
) -> bytes:
    """The object file of the program. It writes one int64 when it is ready."""
    module = Module(target)
    pieces = ", ".join(f"i16 {piece}" for piece in system.trap)
    module.definitions["trap"] = (
        f'@trap = constant [{len(system.trap)} x i16] [{pieces}], section ".text.trap", align 4'
    )
    _define_transfer(module, system, "receive", STANDARD_INPUT)
    _define_transfer(module, system, "send", STANDARD_OUTPUT)
    system.define_start(module)
    count = sum(parameter.kind is Pointer for parameter in parameters)
    with define(module, "serve", [], suffix="noinline"):
        rooms = system.guarded_rooms(count)
        request, status = stack_buffer(16 * len(parameters)), stack_buffer(8)
        status.store(constant(0, I64))
        _transfer("send", status, 8)
        with while_(lambda: constant(1, MASK)):
            _transfer("receive", request, 16 * len(parameters))
            arguments: list[Value] = []
            arrays: list[tuple[Pointer, Lanes]] = []
            for number, parameter in enumerate(parameters):
                word, placing = ((request + 16 * number + at).load(I64) for at in (0, 8))
                if isinstance(parameter.kind, Type):
                    arguments.append(word.to(parameter.kind))
                    continue
                room, spare = rooms[len(arrays)], system.room_bytes(count) - word
                start = _place(room, spare, arrays[0][0] if arrays else room, placing)
                _transfer("receive", start, word)
                arguments.append(start)
                arrays.append((start, word))
            status.store(_call_in_another_mode(target, name, arguments))
            _transfer("send", status, 8)
            for start, size in arrays:
                _transfer("send", start, size)
    return target.binary(module)


def _call_in_another_mode(target: EmbeddedTarget, name: str, arguments: list[Value]) -> Lanes:
    """The function meets a mode that rounds toward zero and, if the core can, flushes."""
    if not target.mode_bits:
        return call(name, *arguments, result=I32).to(I64)
    mode = 1 if target.triple.startswith("riscv") else target.mode_bits
    target.write_float_control(target.read_float_control() | mode)
    status = call(name, *arguments, result=I32).to(I64)
    is_restored = (target.read_float_control() & target.mode_bits) == mode
    return where(is_restored, status, MODE_NOT_RESTORED)


def _place(room: Pointer, spare: Lanes, first: Pointer, placing: Lanes) -> Pointer:
    address = room.address + where(placing == int(Placing.BEFORE_GUARD), spare, 0)
    address = where(placing == int(Placing.ON_FIRST_ARRAY), first.address, address)
    return Pointer.at(where(placing == int(Placing.NULL), 0, address))


def _define_transfer(module: Module, system: GuestSystem, name: str, stream: int) -> None:
    """Reads or writes all of some bytes. The program ends when its pipes are closed."""
    with define(module, name, [Pointer, I64], prefix="internal") as (start, size):
        done = Variable(constant(0, I64))
        with while_(lambda: done.value < size):
            count = system.transfer(stream, start + done.value, size - done.value)
            with when(count <= 0):
                system.exit()
            done.value += count


def _transfer(name: str, start: Pointer, size: Lanes | int) -> None:
    call(function_address(name), start, constant(size, I64))


_ROOM_BYTES = 1 << 26
# Linux's numbers, which are the same on Arm and RISC-V.
_NO_ACCESS, _READ_AND_WRITE, _PRIVATE_AND_ANONYMOUS = 0, 3, 0x22
_SET_PARENT_DEATH_SIGNAL, _SIGKILL = 1, 9


class CallNumbers(NamedTuple):
    read: int
    write: int
    exit: int
    mmap: int
    mprotect: int
    prctl: int


@dataclass
class LinuxGuest(GuestSystem):
    """A process of QEMU's user mode. `trap` takes eight words, the call's number last."""

    numbers: CallNumbers
    trap: tuple[int, ...]
    is_thumb: bool = False

    def room_bytes(self, arrays: int) -> int:
        return _ROOM_BYTES

    def define_start(self, module: Module) -> None:
        with define(module, "_start", []):
            # If the function hangs and the checker is killed, the emulator must not stay behind.
            self._call(self.numbers.prctl, _SET_PARENT_DEATH_SIGNAL, _SIGKILL)
            call(function_address("serve"))

    def guarded_rooms(self, arrays: int) -> list[Pointer]:
        step = _ROOM_BYTES + GUARD_BYTES
        size = arrays * step + GUARD_BYTES
        mapping = self._call(self.numbers.mmap, 0, size, _NO_ACCESS, _PRIVATE_AND_ANONYMOUS, -1)
        rooms = [Pointer.at(mapping) + (GUARD_BYTES + number * step) for number in range(arrays)]
        for room in rooms:
            self._call(self.numbers.mprotect, room.address, _ROOM_BYTES, _READ_AND_WRITE)
        return rooms

    def transfer(self, stream: int, start: Pointer, size: Lanes) -> Lanes:
        number = self.numbers.read if stream == STANDARD_INPUT else self.numbers.write
        return self._call(number, stream, start.address, size)

    def exit(self) -> None:
        self._call(self.numbers.exit)

    def _call(self, number: int, *arguments: Lanes | int) -> Lanes:
        word = Type("int", dialect().pointer_bits)
        padded = [*arguments, *[0] * (7 - len(arguments)), number]
        entry = function_address("trap") + int(self.is_thumb)
        return call(entry, *(constant(each, I64).to(word) for each in padded), result=word).to(I64)


ARM_LINUX = LinuxGuest(
    CallNumbers(read=3, write=4, exit=1, mmap=192, mprotect=125, prctl=172),
    # push {r4-r7, lr}; add r4, sp, #20; ldm r4, {r4-r7}; svc 0; pop {r4-r7, pc}
    trap=(0xB5F0, 0xAC05, 0xCCF0, 0xDF00, 0xBDF0),
    is_thumb=True,
)
RISCV_LINUX = LinuxGuest(
    CallNumbers(read=63, write=64, exit=93, mmap=222, mprotect=226, prctl=167),
    trap=(0x0073, 0x0000, 0x8067, 0x0000),  # ecall; ret
)


# Every board has 512 KiB of RAM here: three words of the runner's, and the stack above them.
_HANDLES, _TICKS, _STACK_TOP = 0x20000000, 0x20000008, 0x20080000

# The core's registers for the float unit, the timer and the memory protection unit.
_CPACR, _FLOAT_UNIT_ON = 0xE000ED88, 0xF << 20
_SYST_CSR, _SYST_RVR, _TIMER_INTERRUPTS = 0xE000E010, 0xE000E014, 0b111
_MPU_CTRL, _MPU_RNR, _MPU_RBAR, _MPU_RASR = range(0xE000ED94, 0xE000EDA4, 4)
_MPU_ON_OVER_DEFAULT_MAP = 0b101
# The timer ticks about twice a second. A call that outlasts this many has lost its checker.
_MOST_TICKS = 1200

_SYS_OPEN, _SYS_WRITE, _SYS_READ, _SYS_EXIT = 0x01, 0x05, 0x06, 0x18
_RUN_TIME_ERROR = 0x20023
_PIPE_BYTES = 1 << 16


@dataclass
class BareMetalGuest(GuestSystem):
    """The firmware of a Cortex-M board, which reaches the host by semihosting.

    QEMU 7.2 aborts when its user mode is given a Cortex-M, so these cores get a whole board.
    """

    memory: int
    """The address of the board's largest RAM."""
    memory_bytes: int
    is_armv8: bool = False

    trap = (0xBEAB, 0x4770)  # bkpt 0xab; bx lr
    linker_flags = ("--nmagic", "--section-start=.vectors=0", "-Ttext=0x20000")

    def room_bytes(self, arrays: int) -> int:
        return ((self.memory_bytes // GUARD_BYTES - 1) // arrays - 1) * GUARD_BYTES

    def define_start(self, module: Module) -> None:
        stack = f"ptr inttoptr (i32 {_STACK_TOP} to ptr)"
        vectors = ", ".join([stack, "ptr @_start", *["ptr @fault"] * 13, "ptr @tick"])
        module.definitions["vectors"] = (
            f'@vectors = constant [16 x ptr] [{vectors}], section ".vectors", align 4'
        )
        with define(module, "fault", []):
            self.exit()
        with define(module, "tick", []):
            ticks = _at(_TICKS).load(U32) + 1
            _set(_TICKS, ticks)
            with when(ticks > _MOST_TICKS):
                self.exit()
        with define(module, "_start", []):
            _set(_CPACR, _FLOAT_UNIT_ON)
            _set(_SYST_RVR, 2**24 - 1)
            _set(_SYST_CSR, _TIMER_INTERRUPTS)
            console = table(list(b":tt\0"), U8).address
            for stream, mode in enumerate((0, 4)):  # These stand for "r" and "w".
                _set(_HANDLES + 4 * stream, _semihost(_SYS_OPEN, console, mode, 3))
            call(function_address("serve"))

    def guarded_rooms(self, arrays: int) -> list[Pointer]:
        step = self.room_bytes(arrays) + GUARD_BYTES
        guards = [self.memory + number * step for number in range(arrays + 1)]
        # ARMv8-M has no region without access, but it faults where two regions overlap.
        for region, guard in enumerate(guards * (2 if self.is_armv8 else 1)):
            _set(_MPU_RNR, region)
            _set(_MPU_RBAR, guard)
            limit = guard + GUARD_BYTES - 32
            size_field = (GUARD_BYTES.bit_length() - 2) << 1
            _set(_MPU_RASR, (limit if self.is_armv8 else size_field) | 1)
        _set(_MPU_CTRL, _MPU_ON_OVER_DEFAULT_MAP)
        return [_at(guard + GUARD_BYTES) for guard in guards[:-1]]

    def transfer(self, stream: int, start: Pointer, size: Lanes) -> Lanes:
        _set(_TICKS, 0)
        handle, wanted = _at(_HANDLES + 4 * stream).load(U32), minimum(size, _PIPE_BYTES)
        operation = _SYS_READ if stream == STANDARD_INPUT else _SYS_WRITE
        return wanted - _semihost(operation, handle, start.address, wanted).to(I64)

    def exit(self) -> None:
        _trap(_SYS_EXIT, constant(_RUN_TIME_ERROR, U32))


def _at(address: int) -> Pointer:
    return Pointer.at(constant(address, U32))


def _set(address: int, value: Lanes | int) -> None:
    emit(f"store volatile {constant(value, U32).typed}, {_at(address).typed}, align 4")


def _semihost(operation: int, *words: Lanes | int) -> Lanes:
    block = stack_buffer(4 * len(words))
    for number, word in enumerate(words):
        (block + 4 * number).store(word.to(U32) if isinstance(word, Lanes) else constant(word, U32))
    return _trap(operation, block)


def _trap(operation: int, argument: Lanes | Pointer) -> Lanes:
    return call(function_address("trap") + 1, constant(operation, U32), argument, result=U32)

"""Exported functions, linked and run under an emulator. No C toolchain is needed.

QEMU runs those for Arm and RISC-V, inside a `runner`. Wasmtime runs WebAssembly in this process.
"""

from __future__ import annotations

import importlib
import mmap
import shutil
import struct
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lanewise.export.emulation.routines import float_routines, routines_object
from lanewise.export.emulation.runner import (
    ARM_LINUX,
    MODE_NOT_RESTORED,
    RISCV_LINUX,
    BareMetalGuest,
    GuestSystem,
    Placing,
    runner,
)
from lanewise.export.function import CParameter
from lanewise.system.processes import describe_exit
from lanewise.targets.embedded import EMBEDDED_TARGETS, EmbeddedTarget
from lanewise.targets.tuning import MIB

Argument = NDArray[Any] | int | None
"""A dense array, a number, or a null pointer. One array given twice has one address."""


class MissingTool(Exception):
    """The message says what to install."""


class GuestFault(RuntimeError):
    """The emulated function crashed, or broke one of its promises."""


class EmulatorFault(RuntimeError):
    """The emulator ended through a known fault of its own, which says nothing of the function."""


class GuestFunction(ABC):
    most_bytes: int = 1 << 26
    """The size of the largest array that it can be given."""

    @abstractmethod
    def __call__(self, *arguments: Argument) -> int:
        """Gives the status. Each array gets back whatever the function left in it."""

    @abstractmethod
    def close(self) -> None: ...


class Emulator(ABC):
    @abstractmethod
    def load(self, code: bytes, name: str, parameters: Sequence[CParameter]) -> GuestFunction:
        """One function of an exported object."""


def emulator_for(target: str) -> Emulator:
    """Raises `MissingTool`, which says what to install."""
    return _Wasmtime() if target == "wasm32" else _Qemu(EMBEDDED_TARGETS[target])


def _find_tool(program: str, package: str) -> str:
    path = shutil.which(program)
    if path is None:
        raise MissingTool(f"{program} is not installed: apt install {package}")
    return path


@contextmanager
def _linked(command: Sequence[str], objects: Sequence[bytes]) -> Iterator[Path]:
    """Gives the linked program, in a file that lasts until the end of the block."""
    with TemporaryDirectory(prefix="lanewise-") as folder:
        program = Path(folder, "program")
        paths = [Path(folder, f"{number}.o") for number in range(len(objects))]
        for path, code in zip(paths, objects, strict=True):
            path.write_bytes(code)
        done = subprocess.run(
            [*command, "--threads=1", *paths, "-o", program], capture_output=True, encoding="utf-8"
        )
        if done.returncode:
            raise GuestFault(f"the object cannot be linked: {done.stderr.strip()}")
        yield program


def _bytes_of(array: NDArray[Any]) -> NDArray[Any]:
    """A view of a dense array's memory."""
    return array.reshape(-1).view("uint8")


class Board(NamedTuple):
    command: str
    system: GuestSystem


class Emulation(NamedTuple):
    board: Board
    """It has the target's own core, so an instruction that the core lacks is a fault."""
    routine_features: tuple[str, ...] = ()
    """What the run-time routines use that the target lacks."""
    routine_board: Board | None = None
    """A board that has those too, for an object that calls a routine for floats."""


def _cortex_m(machine: str, system: BareMetalGuest) -> Board:
    options = "-nodefaults -display none -semihosting-config enable=on,target=native"
    return Board(f"qemu-system-arm -machine {machine} {options} -kernel", system)


_EMULATIONS = {
    "cortex-m4": Emulation(
        _cortex_m("mps2-an386", BareMetalGuest(0x21000000, 16 * MIB)),
        ("fp64",),
        _cortex_m("mps2-an500", BareMetalGuest(0x60000000, 16 * MIB)),
    ),
    "cortex-m55": Emulation(
        _cortex_m("mps3-an547", BareMetalGuest(0x60000000, 256 * MIB, is_armv8=True))
    ),
    "armv7": Emulation(Board("qemu-arm -cpu cortex-a7", ARM_LINUX), ("hwdiv-arm",)),
    "rv32": Emulation(
        Board("qemu-riscv32 -cpu sifive-e31", RISCV_LINUX),
        ("f", "d"),
        Board("qemu-riscv32 -cpu rv32", RISCV_LINUX),
    ),
    # Its vectors are longer than the code's, which shows that the code does not depend on that.
    "rv64v": Emulation(Board("qemu-riscv64 -cpu rv64,v=true,vlen=256,vext_spec=v1.0", RISCV_LINUX)),
}


class _Qemu(Emulator):
    def __init__(self, target: EmbeddedTarget) -> None:
        self._target, self._emulation = target, _EMULATIONS[target.name]
        program = self._emulation.board.command.split()[0]
        packages = f"{program if 'system' in program else 'qemu-user'} lld"
        _find_tool(program, packages)
        self._linker = _find_tool("ld.lld", packages)
        features = target.features + self._emulation.routine_features
        self._routines = routines_object(replace(target, features=features))

    def load(self, code: bytes, name: str, parameters: Sequence[CParameter]) -> GuestFunction:
        board = self._emulation.board
        if any(f"{routine.name}\0".encode() in code for routine in float_routines()):
            board = self._emulation.routine_board or board
        system, arrays = board.system, sum(each.role != "value" for each in parameters)
        objects = [runner(self._target, system, name, parameters), code, self._routines]
        with _linked([self._linker, "-static", *system.linker_flags], objects) as program:
            return _QemuFunction([*board.command.split(), str(program)], system.room_bytes(arrays))


class _QemuFunction(GuestFunction):
    def __init__(self, command: Sequence[str], most_bytes: int) -> None:
        self.most_bytes, pipe = most_bytes, subprocess.PIPE
        self._process = process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe)
        assert process.stdin is not None and process.stdout is not None
        self._requests, self._answers = process.stdin, process.stdout
        self._read(8)  # It is ready, so its file may go.

    def __call__(self, *arguments: Argument) -> int:
        words: list[int] = []
        arrays: list[NDArray[np.uint8]] = []
        for argument in arguments:
            if argument is None:
                words += [0, Placing.NULL]
            elif not isinstance(argument, np.ndarray):
                words += [argument % 2**64, 0]
            elif arrays and argument is arguments[0]:
                words += [0, Placing.ON_FIRST_ARRAY]
            else:
                # It gets its guard page on the side where `check` gave it one in this process.
                starts_page = argument.ctypes.data % mmap.PAGESIZE == 0
                placing = Placing.AFTER_GUARD if starts_page else Placing.BEFORE_GUARD
                words += [argument.nbytes, placing]
                arrays.append(_bytes_of(argument))
        self._requests.write(struct.pack(f"<{len(words)}Q", *words))
        self._requests.writelines(array.data for array in arrays)
        self._requests.flush()
        status = int.from_bytes(self._read(8), "little", signed=True)
        for array in arrays:
            array[:] = np.frombuffer(self._read(array.size), np.uint8)
        if status == MODE_NOT_RESTORED:
            raise GuestFault("the function did not put the caller's float mode back")
        return status

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()

    def _read(self, size: int) -> bytes:
        answer = self._answers.read(size)
        if len(answer) < size:
            _, printed = self._process.communicate()
            if b"decode_save_opc: Assertion" in printed:
                raise EmulatorFault("this QEMU aborts on some vector conversions to integers")
            last_words = printed.decode(errors="replace").strip().splitlines()[-1:]
            how = describe_exit(self._process.returncode)
            raise GuestFault(": ".join([f"the emulated program {how}", *last_words]))
        return answer


_PAGE_BYTES, _STACK_BYTES = 1 << 16, 1 << 20
# WebAssembly has no guard pages, so each array lies between two margins that must not change.
_MARGIN = b"\xa5" * 256


class _Wasmtime(Emulator):
    def __init__(self) -> None:
        try:
            self._wasmtime = importlib.import_module("wasmtime")
        except ModuleNotFoundError as error:
            advice = "pip install wasmtime, and apt install lld"
            raise MissingTool(f"wasmtime is not installed: {advice}") from error
        self._linker = _find_tool("wasm-ld", "lld")

    def load(self, code: bytes, name: str, parameters: Sequence[CParameter]) -> GuestFunction:
        command = [self._linker, "--no-entry", f"--export={name}", "--stack-first"]
        with _linked([*command, "-z", f"stack-size={_STACK_BYTES}"], [code]) as program:
            return _WasmFunction(self._wasmtime, program.read_bytes(), name)


class _WasmFunction(GuestFunction):
    def __init__(self, wasmtime: Any, program: bytes, name: str) -> None:
        self._trap, self._store = wasmtime.Trap, wasmtime.Store()
        module = wasmtime.Module(self._store.engine, program)
        exports = wasmtime.Instance(self._store, module, []).exports(self._store)
        self._function, self._memory = exports[name], exports["memory"]
        self._first_free = self._memory.data_len(self._store)

    def __call__(self, *arguments: Argument) -> int:
        arrays = {id(each): _bytes_of(each) for each in arguments if isinstance(each, np.ndarray)}
        addresses, free = {}, self._first_free
        for key, array in arrays.items():
            addresses[key] = free + len(_MARGIN)
            free = self._write(free, _MARGIN + array.tobytes() + _MARGIN)
        values = [
            addresses[id(each)] if isinstance(each, np.ndarray) else each or 0 for each in arguments
        ]
        try:
            status: int = self._function(self._store, *values)
        except self._trap as error:
            raise GuestFault(f"the function trapped: {error}") from None
        for key, array in arrays.items():
            start, margin = addresses[key], len(_MARGIN)
            left = self._memory.read(self._store, start - margin, start + array.size + margin)
            if left[:margin] != _MARGIN or left[-margin:] != _MARGIN:
                raise GuestFault("the function wrote outside an array")
            array[:] = np.frombuffer(left, np.uint8, array.size, margin)
        return status

    def close(self) -> None:
        self._store.close()

    def _write(self, start: int, data: bytes) -> int:
        """Gives the address after the data."""
        lacking = start + len(data) - self._memory.data_len(self._store)
        if lacking > 0:
            self._memory.grow(self._store, -(-lacking // _PAGE_BYTES))
        self._memory.write(self._store, data, start)
        return start + len(data)

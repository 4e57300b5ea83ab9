"""Runs launches on this process's CPU."""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Sequence
from functools import cache
from typing import Any

from lanewise.kernels.launch import ENTRY, Launch, TileLoop, leaves
from lanewise.lang import Module
from lanewise.runtime.backend import Backend, loaded_kernel, one_at_a_time
from lanewise.runtime.cpu import entry, readers
from lanewise.runtime.cpu.entry import define_entries
from lanewise.runtime.cpu.objects import check_offsets
from lanewise.runtime.cpu.records import (
    MAX_ARGUMENTS,
    MAX_ARRAYS,
    OWN_BASE,
    ZERO_BASE,
    Guard,
    Header,
    LaunchRecord,
    base_and_offset,
)
from lanewise.runtime.cpu.threads import define_pool, get_num_threads, pool_address
from lanewise.runtime.cpu.tiles import define_tile_loop, tile_table
from lanewise.runtime.guards import ArrayGuard, Fact, NativeCall
from lanewise.runtime.libraries.numpy import dtype_of
from lanewise.runtime.view import View
from lanewise.targets import SCALAR, CpuTarget
from lanewise.targets.cpu import host_processor

# These are in the units of a launch's cost. This much work is worth releasing Python's lock for.
RELEASE_COST = 64 << 10
# A call takes one more thread for each this much work.
THREAD_COST = 128 << 10
# Ctrl-C is looked for after each this much work.
SIGNAL_COST = 128 << 20


class CpuExecutable:
    def __init__(
        self, target: CpuTarget, launches: Sequence[Launch], arrays: int, outputs: int
    ) -> None:
        if arrays > MAX_ARRAYS:
            raise ValueError(f"a call takes at most {MAX_ARRAYS} arrays, not {arrays}")
        self._code: list[Any] = []
        """The kernels and the tables of tiles, whose addresses are in the records."""
        self._records = [x for each in launches for x in self._record(target, each, arrays)]
        tiled = [(x.kernel, x.items) for x in launches if isinstance(x.kernel, TileLoop)]
        self._header = Header(
            arrays,
            outputs,
            len(launches),
            steps_offset=0,
            scratch=max((launch.scratch for launch in launches), default=0),
            releases_lock=sum(launch.cost for launch in launches) >= RELEASE_COST,
            runner=0,
            tile_scratch=max((loop.scratch for loop, _ in tiled), default=0),
            tile_threads=max((tiles for _, tiles in tiled), default=1),
        )
        self._with_addresses = _bind(
            "call_with_addresses", self._header, [], self._records, self._code
        )

    def __call__(self, views: Sequence[View], words: Sequence[int]) -> int:
        return self._with_addresses(*[view.address for view in views], *words) or 0

    def guarded(self, guards: Sequence[ArrayGuard], in_place: Sequence[bool]) -> NativeCall:
        return guarded_entry(self._header, guards, in_place, self._records, self._code)

    def _record(self, target: CpuTarget, launch: Launch, arrays: int) -> list[int]:
        if any(len(list(leaves(signature))) > MAX_ARGUMENTS for _, signature in launch.kernels):
            raise ValueError("the arrays have too many axes that cannot be merged")
        code = [loaded_kernel(target, "cpu", *each) for each in launch.kernels]
        self._code += code
        if isinstance(launch.kernel, TileLoop):
            kernels = (each[ENTRY] for each in code)
            table = _words(tile_table(launch.arguments, launch.kernel.scratch, kernels, arrays))
            self._code.append(table)
            kernel, pairs = (
                _tile_loop()["run_tiles"],
                [OWN_BASE, 0, ZERO_BASE, table.buffer_info()[0]],
            )
        else:
            kernel = code[0][ENTRY]
            pairs = [field for word in launch.words for field in base_and_offset(word, arrays)]
        between_signals = max(launch.items * SIGNAL_COST // max(launch.cost, 1), 1)
        threads = launch.cost // THREAD_COST
        return [
            *LaunchRecord(kernel, launch.items, between_signals, threads, len(pairs) // 2),
            *pairs,
        ]


def guarded_entry(
    header: Header[int],
    guards: Sequence[ArrayGuard],
    in_place: Sequence[bool],
    launches: Sequence[int],
    held: object = None,
) -> NativeCall:
    """A call that checks its arrays itself: see `entry._with_arrays`.

    `in_place` says which of the arrays an output may be. What is `held` lives as long as the call.
    """
    records: list[int] = []
    dtypes = []
    known_modes: set[Fact] = set()
    for guard, may_be_output in zip(guards, in_place, strict=True):
        layout, reader, dtype = guard.layout, 0, None
        if guard.reader is None:
            dtypes.append(dtype := dtype_of(layout))
            axes = zip(layout.shape, layout.strides, strict=True)
            details = [field for axis in axes for field in axis]
        else:
            reader = readers.loaded_reader()["read_array"]
            details = readers.reader_record(guard, [x for x in guard.modes if x not in known_modes])
            known_modes.update(guard.modes)
        rank = len(layout.shape)
        records += Guard(reader, 8 * len(details), id(dtype), rank, *layout.span, may_be_output)
        records += details
    allocators = [guard.allocate for guard in guards[-header.outputs :]]

    def allocate_all() -> tuple[Any, ...]:
        return tuple([allocate() for allocate in allocators])

    allocate = allocators[0] if header.outputs == 1 else allocate_all
    return _bind("call_with_arrays", header, records, launches, allocate, dtypes, guards, held)


def _words(values: Sequence[int]) -> array[int]:
    return array("Q", [value % 2**64 for value in values])


def _bind(
    name: str, header: Header[int], guards: Sequence[int], launches: Sequence[int], *held: Any
) -> NativeCall:
    header = header._replace(steps_offset=8 * (len(header) + len(guards)))
    program = _words([*header, *guards, *launches]).tobytes()
    function: NativeCall = _new_function(ctypes.addressof(_methods()[name]), (program, *held), None)
    return function


class CpuBackend(Backend):
    def unavailable(self, target: CpuTarget) -> str | None:
        return target.unavailable()

    def hardware(self, target: CpuTarget, device: str) -> str:
        return f"{host_processor()}, {get_num_threads()} threads"

    def load(self, target: CpuTarget, device: str, module: Module) -> Any:
        return target.load(module, ENTRY)

    def build(
        self, target: CpuTarget, device: str, launches: Sequence[Launch], inputs: int, outputs: int
    ) -> CpuExecutable:
        return CpuExecutable(target, launches, inputs + outputs, outputs)


BACKEND = CpuBackend()


class _PyMethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_METH_FASTCALL = 0x80
_new_function = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


@one_at_a_time
@cache
def _methods() -> dict[str, _PyMethodDef]:
    """The entries, which every CPU call of the process goes through."""
    check_offsets()
    module = Module(SCALAR, passes="cleanup")
    names = "call_with_arrays", "call_with_addresses"
    define_pool(module)
    define_entries(module)
    code = SCALAR.load(module, *names, **entry.imports(pool_address()))
    methods = {name: _PyMethodDef(name.encode(), code[name], _METH_FASTCALL) for name in names}
    # Workers run this code and functions point at these records until the process ends.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((code, methods)))
    return methods


@one_at_a_time
@cache
def _tile_loop() -> Any:
    module = Module(SCALAR, passes="cleanup")
    define_tile_loop(module)
    return SCALAR.load(module, "run_tiles")

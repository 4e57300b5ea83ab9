"""SYCL devices, through LLVM's SPIR-V back end."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import llvmlite.binding as llvm

from lanewise.lang import I32, I64, Module, Pointer, Type, constant
from lanewise.lang.calls import Value, call, define
from lanewise.lang.trace import Passes
from lanewise.targets.base import Form, Parameters, Target, run_passes
from lanewise.targets.grid import Grid, ThreadGrid
from lanewise.targets.tuning import KIB, device_tuning

# A tile's kernels may hand one another results in either kind of memory.
_LOCAL_AND_GLOBAL_FENCE = 3
# The first word of a SPIR-V instruction holds its length in words, then its opcode.
_OP_CAPABILITY = (2 << 16) | 17
_FLOAT64_CAPABILITY = 10


class SyclTarget(Target):
    @contextmanager
    def entry(
        self, module: Module, name: str, parameters: Parameters
    ) -> Iterator[tuple[Grid, list[Value]]]:
        """A kernel takes the number of the launch's first thread, then its own parameters.

        dpctl passes no bare address, so each pointer comes as some memory and an offset in it.
        """
        kinds: list[Type | type[Pointer]] = [I64]
        for kind in parameters:
            kinds += (kind, I64) if kind is Pointer else (kind,)
        with define(module, name, kinds, prefix="spir_kernel") as values:
            given = iter(values)
            thread = next(given) + call("_Z13get_global_idj", constant(0, I32), result=I64)
            arguments = [v + next(given) if isinstance(v, Pointer) else v for v in given]
            yield ThreadGrid(thread, _barrier), arguments

    def emit(self, ir: str, form: Form, passes: Passes) -> bytes:
        """In a new process, because this back end is sound only for the first module that it sees.

        It keeps a table of labels by the address of each function, for good. A later function
        that happens to be allocated there gets the old labels, and the module is invalid.
        """
        optimised = super().emit(ir, "ir", passes)
        # Above level 0, loop passes invent integers such as i4, which this back end widens wrongly.
        return optimised if form == "ir" else self.emit_in_child(optimised, form, opt=0)[0]

    def optimise(self, parsed: Any, passes: Passes) -> None:
        """Only passes that make no new kind of instruction. The device's driver does the rest.

        The back end ends the process on types and intrinsics that LLVM's simplifier may invent.
        Without it, what reaches the back end is the lane language's own small vocabulary.
        """
        manager = llvm.create_new_module_pass_manager()
        manager.add_sroa_pass()
        manager.add_sccp_pass()
        manager.add_aggressive_dce_pass()
        with (
            llvm.create_pipeline_tuning_options() as options,
            llvm.create_pass_builder(self.machine, options) as builder,
        ):
            run_passes(manager, parsed, builder)


def needs_float64(spirv: bytes) -> bool:
    """Whether Float64 is among the capabilities, which come first after five words of header."""
    words = memoryview(spirv).cast("I")[5:]
    while words[0] == _OP_CAPABILITY and words[1] != _FLOAT64_CAPABILITY:
        words = words[2:]
    return words[0] == _OP_CAPABILITY


def _barrier() -> None:
    call("_Z7barrierj", constant(_LOCAL_AND_GLOBAL_FENCE, I32))


SYCL = SyclTarget(
    name="sycl",
    triple="spirv64-unknown-unknown",
    vector_bytes=16,
    tuning=device_tuning(group_bytes=32 * KIB),
    is_device=True,
    scalar_lanes=True,
    fused_bits=(32, 64),
    freezes_truncations=True,
    array_space=1,
    table_space=2,
)

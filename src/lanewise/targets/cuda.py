"""NVIDIA GPUs, through LLVM's NVPTX back end."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from lanewise.lang import I64, U32, Lanes, Module, constant
from lanewise.lang.calls import Value, call, define
from lanewise.targets.base import Parameters, Target
from lanewise.targets.grid import GROUP, Grid, ThreadGrid


class CudaTarget(Target):
    @contextmanager
    def entry(
        self, module: Module, name: str, parameters: Parameters
    ) -> Iterator[tuple[Grid, list[Value]]]:
        """Ahead of its own parameters, a kernel takes the number of the launch's first thread."""
        kinds, size = [I64, *parameters], f'"nvvm.reqntid"="{GROUP}"'
        with define(module, name, kinds, prefix="ptx_kernel", suffix=size) as (first, *arguments):
            thread = first + _register("ctaid") * GROUP + _register("tid")
            yield ThreadGrid(thread, _barrier), arguments

    def binary(self, module: Module) -> bytes:
        """PTX, which the driver assembles for the GPU at hand."""
        return self.compiled(module, "assembly")


def _barrier() -> None:
    call("llvm.nvvm.barrier.cta.sync.aligned.all", constant(0, U32))


def _register(name: str) -> Lanes:
    return call(f"llvm.nvvm.read.ptx.sreg.{name}.x", result=U32).to(I64)


CUDA = CudaTarget(
    name="cuda",
    triple="nvptx64-nvidia-cuda",
    cpu="sm_75",
    vector_bytes=16,
    is_device=True,
    scalar_lanes=True,
    converts_half=True,
    fuses=True,
    array_space=1,
    table_space=1,
)

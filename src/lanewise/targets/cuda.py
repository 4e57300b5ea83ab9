"""NVIDIA GPUs, through LLVM's NVPTX back end: a target for each compute capability.

A target has the instructions of its generation, but only those that give the bits of every other
target. All are named "cuda", and the runtime gives each GPU its own.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from lanewise.lang import I64, U32, Lanes, Module, constant
from lanewise.lang.calls import Value, call, define
from lanewise.targets.base import Parameters, Target
from lanewise.targets.grid import GROUP, WARP, Grid, ThreadGrid
from lanewise.targets.tuning import KIB, device_tuning

# For each compute capability, the version of PTX that has its instructions, and the first release
# of CUDA whose driver reads that version.
_GENERATIONS = {
    75: (63, 10_000),
    80: (70, 11_000),
    86: (71, 11_010),
    87: (74, 11_040),
    89: (81, 12_010),
    90: (81, 12_010),
    100: (86, 12_070),
    103: (88, 12_090),
    110: (90, 13_000),
    120: (87, 12_080),
    121: (88, 12_090),
}
# From here on, the conversions of 4- and 6-bit floats tie code to one compute capability.
_FIRST_SPECIFIC = 100

# PTX puts its first operand in the upper half of the result.
_TO_HALF = "call <2 x half> @llvm.nvvm.ff2f16x2.%s(float {1}, float {0})"
_TO_BFLOAT = "call <2 x bfloat> @llvm.nvvm.ff2bf16x2.%s(float {1}, float {0})"
_ENCODE = "call i16 @llvm.nvvm.ff.to.%s(float {1}, float {0})"
_DECODE = "call <2 x half> @llvm.nvvm.%s.to.f16x2.rn(i16 {0})"
_HALF_EXTREMUM = "call <2 x half> @llvm.%s(<2 x half> {0}, <2 x half> {1})"
_BFLOAT_EXTREMUM = "call <2 x bfloat> @llvm.%s(<2 x bfloat> {0}, <2 x bfloat> {1})"

# The least compute capability, the operation, the format, and the instruction. A rounding stands
# for the conversion from float32.
_PAIR_INSTRUCTIONS = [
    (75, "multiply", "float16", "fmul <2 x half> {0}, {1}"),
    (80, "multiply", "bfloat16", "fmul <2 x bfloat> {0}, {1}"),
    (80, "maximum", "float16", _HALF_EXTREMUM % "maximum"),
    (80, "minimum", "float16", _HALF_EXTREMUM % "minimum"),
    (80, "maximum", "bfloat16", _BFLOAT_EXTREMUM % "maximum"),
    (80, "minimum", "bfloat16", _BFLOAT_EXTREMUM % "minimum"),
    (80, "nearest_even", "float16", _TO_HALF % "rn"),
    (80, "toward_zero", "float16", _TO_HALF % "rz"),
    (80, "nearest_even", "bfloat16", _TO_BFLOAT % "rn"),
    (80, "toward_zero", "bfloat16", _TO_BFLOAT % "rz"),
    (89, "nearest_even", "float8_e4m3fn", _ENCODE % "e4m3x2.rn"),
    (89, "nearest_even", "float8_e5m2", _ENCODE % "e5m2x2.rn"),
    (89, "decode", "float8_e4m3fn", _DECODE % "e4m3x2"),
    (100, "nearest_even", "float6_e2m3fn", _ENCODE % "e2m3x2.rn.satfinite"),
    (100, "nearest_even", "float6_e3m2fn", _ENCODE % "e3m2x2.rn.satfinite"),
    (100, "nearest_even", "float4_e2m1fn", _ENCODE % "e2m1x2.rn.satfinite"),
    (100, "decode", "float6_e2m3fn", _DECODE % "e2m3x2"),
    (100, "decode", "float6_e3m2fn", _DECODE % "e3m2x2"),
    (100, "decode", "float4_e2m1fn", _DECODE % "e2m1x2"),
]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CudaTarget(Target):
    capability: int
    least_driver: int
    """As `cuDriverGetVersion` gives it."""

    def runs_on(self, capability: int, driver: int) -> bool:
        is_portable = self.capability < _FIRST_SPECIFIC
        fits = self.capability == capability or (is_portable and self.capability < capability)
        return fits and self.least_driver <= driver

    @contextmanager
    def entry(
        self, module: Module, name: str, parameters: Parameters
    ) -> Iterator[tuple[Grid, list[Value]]]:
        """Ahead of its own parameters, a kernel takes the number of the launch's first thread."""
        kinds, size = [I64, *parameters], f'"nvvm.reqntid"="{GROUP}"'
        with define(module, name, kinds, prefix="ptx_kernel", suffix=size) as (first, *arguments):
            thread = first + _register("ctaid") * GROUP + _register("tid")
            yield ThreadGrid(thread, _barrier, WARP, _shuffle), arguments

    def binary(self, module: Module) -> bytes:
        """PTX, which the driver assembles for the GPU at hand."""
        return self.compiled(module, "assembly")


def _barrier() -> None:
    call("llvm.nvvm.barrier.cta.sync.aligned.all", constant(0, U32))


def _shuffle(word: Lanes, distance: Lanes) -> Lanes:
    whole_warp, last_lane = constant(-1, U32), constant(WARP - 1, U32)
    operands = whole_warp, word, distance.to(U32), last_lane
    return call("llvm.nvvm.shfl.sync.bfly.i32", *operands, result=U32)


def _register(name: str) -> Lanes:
    return call(f"llvm.nvvm.read.ptx.sreg.{name}.x", result=U32).to(I64)


def _target(capability: int, ptx: int, least_driver: int) -> CudaTarget:
    return CudaTarget(
        name="cuda",
        triple="nvptx64-nvidia-cuda",
        cpu=f"sm_{capability}{'a' if capability >= _FIRST_SPECIFIC else ''}",
        features=(f"ptx{ptx}",),
        capability=capability,
        least_driver=least_driver,
        tuning=device_tuning(group_bytes=48 * KIB),
        is_device=True,
        vector_bytes=16,
        scalar_lanes=True,
        converts_half=True,
        fused_bits=(32, 64),
        ieee_extrema=capability >= 80,
        pair_instructions={
            (operation, format): instruction
            for least, operation, format, instruction in _PAIR_INSTRUCTIONS
            if least <= capability
        },
        array_space=1,
        table_space=1,
    )


GPU_TARGETS = {f"sm_{number}": _target(number, *row) for number, row in _GENERATIONS.items()}
CUDA = GPU_TARGETS["sm_75"]
"""The oldest, which runs on every GPU that is supported."""


def gpu_target(capability: int, driver: int) -> CudaTarget:
    """The newest target that a GPU and its driver can run."""
    return next(each for each in reversed(GPU_TARGETS.values()) if each.runs_on(capability, driver))

"""The targets that code is only exported for: 32-bit Arm, RISC-V and WebAssembly.

Only `export` and `check` know them, so `import lanewise` does not load this module.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Self

from lanewise.lang import U32, Lanes, constant, when
from lanewise.lang.calls import call
from lanewise.targets.cpu import CpuTarget
from lanewise.targets.tuning import BlockTuning, MapTuning, ReduceTuning, Tuning, WindowTuning

_NEVER = 2**62

# These cores have few registers and little room for code, and most have no cache to prefetch into.
_TUNING = Tuning(
    aligned_bytes=_NEVER,
    map=MapTuning(vectors=2, long_row=_NEVER, streamed_bytes=_NEVER, prefetched_bytes=_NEVER),
    reduce=ReduceTuning(
        vectors=2,
        prefetched_bytes=_NEVER,
        prefetched_sum_bytes=_NEVER,
        prefetched_column_bytes=_NEVER,
    ),
    window=WindowTuning(
        unrolled_cells=16,
        grouped_cells=16,
        state_vectors=4,
        prefetched_bytes=_NEVER,
        small_side=0,
        packed_loads=32,
    ),
    block=BlockTuning(vectors=2),
)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class EmbeddedTarget(CpuTarget):
    tuning: Tuning = field(default_factory=lambda: _TUNING)
    pointer_bits: int = 32
    buffer_alignment: int = 8
    converts_int64: bool = False
    abi: str
    """The calling convention, as a C compiler's flags choose it."""
    llvm_abi: str = ""
    relocation: str = "static"
    flushing_unit: str = ""
    """LLVM's feature for a vector unit that flushes subnormals whatever the float mode is."""
    mode_bits: int = 0
    """The bits of the float control register that change results. The standard mode has none."""

    def unavailable(self) -> str:
        return "code is only exported for it"

    def machine_options(self) -> dict[str, Any]:
        own = {"reloc": self.relocation, "codemodel": "default", "abiname": self.llvm_abi}
        return super().machine_options() | own

    def for_floats(self) -> Self:
        """The target of a function that has floats, which must keep off a unit that flushes."""
        if not self.flushing_unit:
            return self
        kept = [f"+{feature}" for feature in self.features if feature != self.flushing_unit]
        features = ",".join([*kept, f"-{self.flushing_unit}"])
        attributes = f'{self.attributes} "target-features"="{features}"'
        return replace(self, vector_bytes=0, attributes=attributes)

    def read_float_control(self) -> Lanes:
        """Traces a read of the register that has `mode_bits`, as one uint32."""
        raise NotImplementedError

    def write_float_control(self, value: Lanes) -> None:
        raise NotImplementedError

    @contextmanager
    def standard_float_mode(self) -> Iterator[None]:
        if not self.mode_bits:
            yield
            return
        saved = self.read_float_control()
        differs = (saved & self.mode_bits) != 0
        with when(differs, rare=True):
            self.write_float_control(saved & ~constant(self.mode_bits, U32))
        yield
        with when(differs, rare=True):
            self.write_float_control(saved)


# FPSCR's bits for the other half precision, default NaNs, flush-to-zero and the rounding.
_FPSCR_MODE_BITS = 0x07C00000


class Arm32Target(EmbeddedTarget):
    def read_float_control(self) -> Lanes:
        return call("llvm.arm.get.fpscr", result=U32)

    def write_float_control(self, value: Lanes) -> None:
        call("llvm.arm.set.fpscr", value)


# LLVM reads a triple by position. With no vendor it would miss "hf", and use the soft-float ABI.
CORTEX_M4 = Arm32Target(
    name="cortex-m4",
    triple="thumbv7em-unknown-none-eabihf",
    cpu="cortex-m4",
    abi="-mfloat-abi=hard -mfpu=fpv4-sp-d16",
    vector_bytes=0,
    mode_bits=_FPSCR_MODE_BITS,
    fused_bits=(32,),
)
CORTEX_M55 = replace(
    CORTEX_M4,
    name="cortex-m55",
    triple="thumbv8.1m.main-unknown-none-eabihf",
    cpu="cortex-m55",
    abi="-mfloat-abi=hard",
    vector_bytes=16,
    # Without this feature LLVM still uses Helium for integers, and to move floats.
    flushing_unit="mve.fp",
    fused_bits=(32, 64),
    quiets_before_extremum=True,
)
ARMV7 = replace(
    CORTEX_M4,
    name="armv7",
    triple="armv7a-unknown-linux-gnueabihf",
    cpu="generic",
    features=("vfp3", "neon"),
    abi="-mfloat-abi=hard -mfpu=neon",
    relocation="pic",
    vector_bytes=16,
    flushing_unit="neon",
    fused_bits=(),
)


# LLVM numbers the roundings as C's FLT_ROUNDS does.
_TO_NEAREST = 1


class RiscvTarget(EmbeddedTarget):
    """RISC-V never flushes subnormals, so the rounding is the whole mode."""

    def read_float_control(self) -> Lanes:
        return call("llvm.get.rounding", result=U32) ^ _TO_NEAREST

    def write_float_control(self, value: Lanes) -> None:
        call("llvm.set.rounding", value ^ _TO_NEAREST)


RV32 = RiscvTarget(
    name="rv32",
    triple="riscv32-unknown-elf",
    cpu="generic-rv32",
    features=("m", "c"),
    abi="-march=rv32imc -mabi=ilp32",
    llvm_abi="ilp32",
    vector_bytes=0,
)
# The code sets the vector length to 128 bits itself. Every core with V has at least that many.
RV64V = RiscvTarget(
    name="rv64v",
    triple="riscv64-unknown-linux-gnu",
    cpu="generic-rv64",
    features=("m", "a", "f", "d", "c", "v"),
    abi="-march=rv64gcv -mabi=lp64d",
    llvm_abi="lp64d",
    relocation="pic",
    pointer_bits=64,
    buffer_alignment=16,
    vector_bytes=16,
    converts_int64=True,
    fused_bits=(32, 64),
    mode_bits=0b111,
)


WASM32 = EmbeddedTarget(
    name="wasm32",
    triple="wasm32-unknown-unknown",
    cpu="mvp",
    features=("simd128", "sign-ext", "nontrapping-fptoint", "bulk-memory"),
    abi="--target=wasm32 -msimd128",
    buffer_alignment=16,
    vector_bytes=16,
)


EMBEDDED_TARGETS: dict[str, EmbeddedTarget] = {
    target.name: target for target in (CORTEX_M4, CORTEX_M55, ARMV7, RV32, RV64V, WASM32)
}

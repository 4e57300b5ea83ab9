"""64-bit Arm, with and without NEON."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from lanewise.lang import I32, U64, constant, when
from lanewise.lang.calls import call
from lanewise.targets.cpu import CpuTarget, triple_for


class ArmTarget(CpuTarget):
    @contextmanager
    def standard_float_mode(self) -> Iterator[None]:
        saved = call("llvm.aarch64.get.fpcr", result=U64)
        with when(saved != 0, rare=True):
            call("llvm.aarch64.set.fpcr", constant(0, U64))
        yield
        with when(saved != 0, rare=True):
            call("llvm.aarch64.set.fpcr", saved)

    def pause(self) -> None:
        # YIELD does nothing on most cores; a barrier waits about as long as x86's PAUSE.
        call("llvm.aarch64.isb", constant(15, I32))


# NEON is part of every 64-bit Arm processor, so neither target asks for a feature.
SCALAR = ArmTarget(
    name="scalar",
    triple=triple_for("aarch64"),
    cpu="generic",
    vector_bytes=0,
    quiets_before_extremum=True,
    ieee_extrema=True,
    rounds=True,
    saturates=True,
    fused_bits=(32, 64),
)
NEON = replace(SCALAR, name="neon", vector_bytes=16, converts_half=True)

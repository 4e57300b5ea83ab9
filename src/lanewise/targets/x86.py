"""x86-64, from plain scalar code to AVX-512."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from lanewise.lang import U32, constant, stack_buffer, when
from lanewise.lang.calls import call
from lanewise.targets.cpu import CpuTarget, triple_for

_STANDARD_MXCSR = 0x1F80
_MXCSR_MODE_BITS = 0xFFC0
# LLVM can align the stack for spilled vectors only if a frame pointer is reserved. Without one, a
# spill may straddle two cache lines, or two pages, which has made a loop many times slower.
_ALIGNED_SPILLS = '"frame-pointer"="all"'


class X86Target(CpuTarget):
    @contextmanager
    def standard_float_mode(self) -> Iterator[None]:
        saved, standard = stack_buffer(4), stack_buffer(4)
        call("llvm.x86.sse.stmxcsr", saved)
        differs = (saved.load(U32) & _MXCSR_MODE_BITS) != _STANDARD_MXCSR
        with when(differs, rare=True):
            standard.store(constant(_STANDARD_MXCSR, U32))
            call("llvm.x86.sse.ldmxcsr", standard)
        yield
        with when(differs, rare=True):
            call("llvm.x86.sse.ldmxcsr", saved)

    def pause(self) -> None:
        call("llvm.x86.sse2.pause")


SCALAR = X86Target(name="scalar", triple=triple_for("x86_64"), cpu="x86-64", vector_bytes=0)
SSE4 = replace(
    SCALAR,
    name="sse4",
    cpu="x86-64-v2",
    features=("sse4.2", "popcnt"),
    vector_bytes=16,
    converts_int64=False,
    rounds=True,
    store_fence="llvm.x86.sse.sfence",
)
AVX2 = replace(
    SSE4,
    name="avx2",
    cpu="x86-64-v3",
    features=("avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe"),
    vector_bytes=32,
    converts_half=True,
    has_x86_packs=True,
    permutes=True,
    fused_bits=(32, 64),
    separate_adders=True,
    shuffles_halves=True,
    attributes=_ALIGNED_SPILLS,
)
AVX512 = replace(
    AVX2,
    name="avx512",
    cpu="x86-64-v4",
    features=("avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"),
    vector_bytes=64,
    converts_int64=True,
    shuffles_halves=False,
    attributes=f'{_ALIGNED_SPILLS} "prefer-vector-width"="512" "min-legal-vector-width"="512"',
)

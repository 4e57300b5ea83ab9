"""How much stack each exported function needs, from its own frame and those of its callees."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import cache

from lanewise.lang import Module
from lanewise.targets import CpuTarget

# An x86 call pushes its return address, and a function that calls nothing may use the bytes just
# below its frame. LLVM counts neither.
_X86_RETURN_ADDRESS, _X86_RED_ZONE = 8, 128


def stack_needs(target: CpuTarget, module: Module, frames: Mapping[str, int]) -> dict[str, int]:
    """For each function, the bytes of its deepest chain of calls inside the module."""
    callees = {}
    for text in module.definitions.values():
        if text.startswith("define"):
            name, *mentioned = re.findall(r"@([\w.]+)", text)
            callees[name] = set(mentioned) - {name}
    is_x86 = target.triple.startswith("x86_64")
    # A function may first move the stack pointer down, to align its buffers and vectors.
    per_call = max(target.buffer_alignment, target.vector_bytes) + _X86_RETURN_ADDRESS * is_x86

    @cache
    def need(name: str) -> int:
        deepest = max(map(need, callees[name] & callees.keys()), default=_X86_RED_ZONE * is_x86)
        return frames.get(name, 0) + per_call + deepest

    return {name: need(name) for name in callees}

"""The C header that declares some exported functions, and says how much stack each needs."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Mapping, Sequence
from functools import cache

from lanewise.export.function import CFunction, CParameter
from lanewise.formats import Format
from lanewise.lang import Module
from lanewise.targets import CpuTarget
from lanewise.targets.embedded import EmbeddedTarget

_ABOUT = (
    "Made by `lanewise export` for the {name} target ({triple}{features}). Link with {prefix}.o.",
    "Each function returns 0 when its work is done, or 1, having written nothing, if it refuses "
    "its arguments: a negative extent, a null pointer, or an output that overlaps another array. "
    "Arrays are dense and row-major, at any alignment. A float type that C lacks is held as its "
    "bits, and a complex number as two floats. The functions keep no state, and work in the "
    "standard floating-point mode whatever the caller's is.",
    "Each function's _STACK_BYTES is the most stack that it takes, apart from what the C library's "
    "and the compiler's own routines take.",
)

_TEMPLATE = """\
{about}
#ifndef {guard}
#define {guard}

#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

{declarations}

#ifdef __cplusplus
}}
#endif

#endif
"""


def header(
    target: CpuTarget, prefix: str, functions: Sequence[CFunction], stack: Mapping[str, int]
) -> str:
    """`stack` has the bytes that each function needs, by its name in C."""
    features = "".join(f", {feature}" for feature in target.features)
    if isinstance(target, EmbeddedTarget):
        features += f"; for C that is compiled with {target.abi}"
    facts = {"name": target.name, "triple": target.triple, "features": features, "prefix": prefix}
    return _TEMPLATE.format(
        about=_comment(*(paragraph.format(**facts) for paragraph in _ABOUT)),
        guard=f"{prefix}_EXPORTED_H",
        declarations="\n\n".join(_declaration(prefix, function, stack) for function in functions),
    )


def _declaration(prefix: str, function: CFunction, stack: Mapping[str, int]) -> str:
    parameters = ", ".join(map(_parameter, function.parameters))
    name = f"{prefix}_{function.name}"
    lines = _comment(function.description), f"int {name}({parameters});"
    return "\n".join([*lines, f"#define {name}_STACK_BYTES {stack[name]}"])


def _parameter(parameter: CParameter) -> str:
    form = {"value": "{} {}", "input": "const {} *{}", "output": "{} *{}"}[parameter.role]
    return form.format(_c_type(parameter.format.part), parameter.name)


def _c_type(format: Format) -> str:
    if format.kind == "float" and format.size >= 4:
        return "float" if format.size == 4 else "double"
    return f"{'int' if format.kind == 'int' else 'uint'}{8 * format.size}_t"


def _comment(*paragraphs: str) -> str:
    """Each line opens and closes its own comment, and no text can do either."""
    lines = (line for text in paragraphs for line in textwrap.wrap(text.replace("*", " * "), 93))
    return "\n".join(f"/* {line} */" for line in lines)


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

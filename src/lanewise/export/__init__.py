"""Kernels as an object file and a C header, for programs that have no Python."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple

from lanewise.export.function import MAX_ELEMENTS, MAX_ELEMENTS_32_BIT, CFunction, CParameter
from lanewise.export.fused import fused_exporters
from lanewise.export.header import header, stack_needs
from lanewise.export.operators import fixable_options, operator_exporters
from lanewise.export.recipe import Exporter
from lanewise.formats import format_of
from lanewise.lang import Module
from lanewise.ops.declaration import Declaration
from lanewise.ops.fusion.parameters import parameters_of
from lanewise.ops.registry import OPERATORS
from lanewise.targets import TARGETS, CpuTarget
from lanewise.targets.embedded import EMBEDDED_TARGETS, EmbeddedTarget

CPU_TARGETS = {name: target for name, target in TARGETS.items() if isinstance(target, CpuTarget)}
CPU_TARGETS |= EMBEDDED_TARGETS


class Exported(NamedTuple):
    object: bytes
    header: str
    parameters: Mapping[str, Sequence[CParameter]]
    """Those of each function, by its name in C."""


def export(
    operators: Sequence[str | Declaration | Callable[..., Any]],
    target: str,
    dtype: object = "float32",
    fixed: Mapping[str, Any] | None = None,
    prefix: str = "lanewise",
    shape: Sequence[int] | None = None,
    optimize: Literal["speed", "size"] = "speed",
) -> Exported:
    """Compiles for any CPU target, usable here or not. Each operator gets the options it has."""
    if target not in CPU_TARGETS:
        raise ValueError(f"--target {target!r} must be a CPU target: {', '.join(CPU_TARGETS)}")
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,63}", prefix):
        raise ValueError(
            f"--prefix {prefix!r} must be a letter, then up to 63 letters, digits and underscores"
        )
    cpu, format, fixed = CPU_TARGETS[target], format_of(dtype, "--dtype"), fixed or {}
    chosen = dict.fromkeys(OPERATORS[x] if isinstance(x, str) else x for x in operators)
    declarations = [each.chosen_by(fixed) for each in chosen if isinstance(each, Declaration)]
    fused = [each for each in chosen if not isinstance(each, Declaration)]
    known = dict.fromkeys(name for each in declarations for name in fixable_options(each))
    known |= dict.fromkeys(name for each in fused for name in ("shape", *parameters_of(each)))
    for key in fixed:
        if key not in known:
            names = ", ".join([*(x.name for x in declarations), *(x.__name__ for x in fused)])
            advice = f"choose from {', '.join(known)}" if known else "it has no such options"
            raise ValueError(f"--fix {key} cannot be built into {names}; {advice}")
    if optimize == "size":
        cpu = _for_size(cpu)
    if shape is not None and not (shape and min(shape) > 0):
        raise ValueError(f"--shape {shape} must have extents above 0")
    most = MAX_ELEMENTS if cpu.pointer_bits == 64 else MAX_ELEMENTS_32_BIT // format.size
    if shape is not None and math.prod(shape) > most:
        raise ValueError(f"--shape {shape} has more than the {most} elements that {cpu} takes")

    settings: dict[str, Any] = {"format": format, "fixed": fixed, "shape": shape}
    makers = [partial(fused_exporters, each, **settings) for each in fused]
    makers += [partial(operator_exporters, each, **settings) for each in declarations]
    module = Module(cpu)
    functions = [function for make in makers for function in _define(make, module, cpu, prefix)]
    parameters: dict[str, Sequence[CParameter]] = {}
    for function in functions:
        if (name := f"{prefix}_{function.name}") in parameters:
            raise ValueError(
                f"two functions would be named {name}; "
                "rename one, or export it with another --prefix"
            )
        parameters[name] = function.parameters
    code, frames = cpu.binary_and_frames(module)
    stack = stack_needs(cpu, module, frames)
    return Exported(code, header(cpu, prefix, functions, stack), parameters)


def _define(
    make: Callable[[CpuTarget], list[Exporter]], module: Module, target: CpuTarget, prefix: str
) -> list[CFunction]:
    """Adds one operator's functions. In firmware, only those with floats pay for their care."""

    def functions_for(target: CpuTarget) -> list[CFunction]:
        return [function for exporter in make(target) for function in exporter.functions()]

    functions, sets_mode = functions_for(target), True
    if isinstance(target, EmbeddedTarget):
        has_floats = any(function.has_floats(target) for function in functions)
        sets_mode = has_floats and target.mode_bits != 0
        if has_floats and target.flushing_unit:
            target = target.for_floats()
            functions = functions_for(target)
    module.dialect = target
    for function in functions:
        function.define(module, target, prefix, sets_mode)
    return functions


def _for_size(target: CpuTarget) -> CpuTarget:
    """With no vectors, each schedule takes one element at a time."""
    attributes = f"{target.attributes} minsize optsize"
    return replace(target, optimises_size=True, vector_bytes=0, attributes=attributes)

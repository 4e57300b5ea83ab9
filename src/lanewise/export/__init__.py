"""Kernels as an object file and a C header, for programs that have no Python."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple

from lanewise.export.blocks import block_functions, has_blocks
from lanewise.export.flat import map_functions, reduce_functions, sample_functions
from lanewise.export.function import MAX_ELEMENTS, MAX_ELEMENTS_32_BIT, CFunction, CParameter
from lanewise.export.fused import fused_functions
from lanewise.export.header import header
from lanewise.export.recipe import Recipe, fixable_options, summary
from lanewise.export.stack import stack_needs
from lanewise.export.windows import (
    TYPICAL_EXTENT,
    global_window_functions,
    shaped_window_function,
    window_functions,
)
from lanewise.formats import Format, format_of
from lanewise.kernels.descriptions import Map, Reduce, Sample, Window
from lanewise.kernels.layout import Layout
from lanewise.lang import Module
from lanewise.ops.declaration import Declaration
from lanewise.ops.fusion.parameters import parameters_of
from lanewise.ops.registry import OPERATORS
from lanewise.targets import TARGETS, CpuTarget
from lanewise.targets.embedded import EMBEDDED_TARGETS, EmbeddedTarget

_FUNCTIONS: dict[type, Callable[[Recipe, Any], list[CFunction]]] = {
    Map: map_functions,
    Reduce: reduce_functions,
    Window: window_functions,
    Sample: sample_functions,
}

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
    if any(map(has_blocks, declarations)):
        known["scheme"] = None  # Python's `dequantize` finds it in its record.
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

    fused_fixed = fixed if shape is None else {**fixed, "shape": tuple(shape)}
    makers = [partial(fused_functions, each, format=format, fixed=fused_fixed) for each in fused]
    for each in declarations:
        makers.append(partial(_functions, each, format=format, fixed=fixed, shape=shape))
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
    make: Callable[[CpuTarget], list[CFunction]], module: Module, target: CpuTarget, prefix: str
) -> list[CFunction]:
    """Adds one operator's functions. In firmware, only those with floats pay for their care."""
    functions, sets_mode = make(target), True
    if isinstance(target, EmbeddedTarget):
        has_floats = any(function.has_floats(target) for function in functions)
        sets_mode = has_floats and target.mode_bits != 0
        if has_floats and target.flushing_unit:
            target = target.for_floats()
            functions = make(target)
    module.dialect = target
    for function in functions:
        function.define(module, target, prefix, sets_mode)
    return functions


def _for_size(target: CpuTarget) -> CpuTarget:
    """With no vectors, each schedule takes one element at a time."""
    attributes = f"{target.attributes} minsize optsize"
    return replace(target, optimises_size=True, vector_bytes=0, attributes=attributes)


def _functions(
    operator: Declaration,
    target: CpuTarget,
    format: Format,
    fixed: Mapping[str, Any],
    shape: Sequence[int] | None,
) -> list[CFunction]:
    axes: Sequence[str]
    is_pooling = len(operator.inputs) == 1 and "size" in operator.options
    if has_blocks(operator):
        functions, axes = block_functions(operator, target, format, fixed), ("rows", "columns")
    else:
        if is_pooling and shape is not None:
            options = {key: fixed[key] for key in fixable_options(operator) if key in fixed}
            x = Layout.dense(shape, format)
            if isinstance(description := operator.describe((x,), **options), Window):
                about = summary(operator, format, options)
                return [shaped_window_function(operator.name, about, target, description, x)]
        if is_pooling and fixed.get("size") == "global":
            recipe = Recipe(operator, target, format, fixed, TYPICAL_EXTENT)
            if isinstance(recipe.description, Window):
                return global_window_functions(recipe, recipe.description)
        recipe = Recipe(operator, target, format, fixed)
        functions = _FUNCTIONS[type(recipe.description)](recipe, recipe.description)
        axes = recipe.axes[0]
    if shape is None:
        return functions
    # The first extent of the function stands for all the leading axes of the shape.
    padded = [1] * len(axes) + list(shape)
    leading = len(padded) - len(axes) + 1
    extents = dict(zip(axes, [math.prod(padded[:leading]), *padded[leading:]], strict=True))
    return [function.with_extents(extents) for function in functions]

"""Lanewise's exported kernels for another processor, run under an emulator."""

from __future__ import annotations

import importlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lanewise.export import export
from lanewise.export.emulation import (
    Argument,
    EmulatorFault,
    GuestFault,
    GuestFunction,
    MissingTool,
    emulator_for,
)
from lanewise.ops.registry import OPERATORS
from lanewise.peers.arguments import scheme_in
from lanewise.peers.base import (
    Array,
    Call,
    Implementation,
    NotCovered,
    NotInstalled,
    Prepared,
    as_tuple,
)
from lanewise.peers.c_abi import exported_arguments
from lanewise.peers.library import lacks
from lanewise.peers.loading import fused_function
from lanewise.peers.quantizers import QuantizerCall
from lanewise.schemes import GgufScheme

# Each function that is kept loaded is a process of its own.
_MOST_LOADED = 4


class Emulated(Implementation):
    """Each call's type and options are built into an export, as a user would build them in."""

    takes_out = True

    def __init__(self, target: str) -> None:
        self.name, self._target = f"lanewise:{target}", target
        self.version = importlib.import_module("lanewise").__version__
        self._loaded: dict[str, tuple[GuestFunction, int]] = {}
        try:
            self._emulator = emulator_for(target)
        except MissingTool as error:
            raise NotInstalled(str(error)) from error

    def prepare(self, call: Call) -> Prepared:
        if fused_function(call.operator):
            raise NotCovered("a fused function is not checked under an emulator")
        if call.signature is not None or call.operator not in OPERATORS:
            raise NotCovered(f"Lanewise has no {call.operator}")
        if call.out is None:
            raise NotCovered("a C function is always given its output")
        out = call.out
        outputs = as_tuple(out)
        for array in (*call.arrays, *outputs):
            lacks(strides=not array.flags.c_contiguous, byte_order=not array.dtype.isnative)
        is_quantizer = call.operator in QuantizerCall.operators
        if is_quantizer:
            is_gguf = isinstance(scheme_in(call.options), GgufScheme)
            lacks(search=call.options.get("search"), scheme=is_gguf)
        else:
            lacks(mixed_types=len({array.dtype for array in call.arrays}) > 1)
        name = f"lanewise_{call.operator}"
        if call.operator == "quantize" and len(call.arrays) > 1:
            name, arguments = f"{name}_given", _with_given_scales(call, outputs)
        else:
            arrays, numbers = exported_arguments(call, outputs)
            arguments = [*arrays, *(number.value for number in numbers)]
        dtype = outputs[0].dtype if call.operator == "dequantize" else call.arrays[0].dtype
        key = repr((name, dtype.name, fixed := _built_in(call)))
        if key not in self._loaded:
            self._load(key, call.operator, name, dtype, fixed)
        function, count = self._loaded[key]
        lacks(rank=count != len(arguments))
        if any(array.nbytes > function.most_bytes for array in (*call.arrays, *outputs)):
            raise NotCovered("arrays that outgrow the emulated memory")

        def run() -> None:
            try:
                status = function(*arguments)
            except EmulatorFault as fault:
                del self._loaded[key]
                raise NotCovered(str(fault)) from fault
            except GuestFault:
                del self._loaded[key]
                raise
            if status:
                raise ValueError(f"the function returned {status}")

        return Prepared(run, lambda _: out)

    def _load(
        self, key: str, operator: str, name: str, dtype: Any, fixed: Mapping[str, Any]
    ) -> None:
        try:
            exported = export([operator], self._target, dtype, fixed)
        except ValueError as error:
            raise NotCovered(str(error)) from error
        if len(self._loaded) == _MOST_LOADED:
            oldest, _ = self._loaded.pop(next(iter(self._loaded)))
            oldest.close()
        parameters = exported.parameters[name]
        self._loaded[key] = self._emulator.load(exported.object, name, parameters), len(parameters)


def _with_given_scales(call: Call, outputs: Sequence[Array]) -> list[Argument]:
    """The arguments of `quantize_given`. It writes only codes, so the scales are copied here."""
    (x, *given), (codes, *copies), scheme = call.arrays, outputs, scheme_in(call.options)
    lacks(rank=x.ndim != 2, scale_type=given[0].dtype != scheme.scale_format.dtype)
    for copy, part in zip(copies, given, strict=True):
        copy[...] = part
    arguments: list[Argument] = [x, *given]
    if scheme.is_integer and len(given) == 1:
        arguments.append(None)  # There are no zero points.
    if scheme.has_global_scale:
        arguments.append(np.ones(1, np.float32))
    return [*arguments, codes, *x.shape]


def _built_in(call: Call) -> dict[str, Any]:
    """The options of the export. Those that the C function's arguments stand for are left out."""
    operator, x = OPERATORS[call.operator], call.arrays[0]
    passed = {*operator.per_call, *operator.shape_options, "odd_rows"}
    fixed = {name: value for name, value in call.options.items() if name not in passed}
    if call.operator == "dequantize":
        lacks(scale_type=call.arrays[1].dtype != scheme_in(call.options).scale_format.dtype)
    if isinstance(fixed.get("size"), int) and fixed.get("axes") is None:
        fixed["size"] = (fixed["size"],) * (x.ndim - 2)
    return fixed

"""C functions: a symbol in a shared library, or Lanewise's own export under an emulator."""

from __future__ import annotations

import ctypes
import importlib
import platform
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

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
from lanewise.formats import format_of
from lanewise.ops.registry import OPERATORS
from lanewise.peers.arguments import PreluArguments, scheme_in
from lanewise.peers.base import (
    Array,
    Call,
    Implementation,
    NoParameter,
    NotCovered,
    NotInstalled,
    Prepared,
    as_tuple,
)
from lanewise.peers.function import allocate_output, defaults_of, is_default
from lanewise.peers.library import lacks
from lanewise.peers.loading import fused_function
from lanewise.peers.quantizers import QuantizerCall
from lanewise.schemes import GgufScheme

Outputs = tuple[Array, ...]
Bind = Callable[[Any, Call, Outputs], Callable[[], Any]]

_XNN_EXTRA_BYTES = 16


@dataclass(frozen=True)
class Abi:
    bind: Bind
    """Gives a call of the C function with every argument ready."""
    operators: tuple[str, ...]
    """It is empty if the signature is for operators that are described by their shapes."""
    types: tuple[str, ...] = ()
    """The one type that the signature is for, if it says."""
    passed: tuple[str, ...] = ()
    """The options that it has parameters for."""
    strides: Literal["dense", "rows"] = "dense"
    overread: int = 0
    """The bytes past an input that the function may read."""
    weight_alignment: int = 1


def _at(array: Array) -> ctypes.c_void_p:
    """The pointer keeps its array alive."""
    return array.ctypes.data_as(ctypes.c_void_p)


def _sizes(*numbers: int) -> list[ctypes.c_size_t]:
    return [ctypes.c_size_t(number) for number in numbers]


def _rmax_2019(function: Any, call: Call, out: Outputs) -> Callable[[], Any]:
    x = call.arrays[0]
    lacks(empty_arrays=not x.size, axis=out[0].size != 1)
    return partial(function, *_sizes(x.nbytes), _at(x), _at(out[0]))


def _rmax(function: Any, call: Call, out: Outputs) -> Callable[[], Any]:
    """The old contents of the output are folded in, which is `initial`."""
    x, format = call.arrays[0], format_of(call.arrays[0].dtype)
    lacks(empty_arrays=not x.size, axis=out[0].size != 1)
    ends = (format.lowest, format.highest) if format.kind != "float" else (-np.inf, np.inf)
    initial = call.options.get("initial")
    out[0][...] = ends[call.operator == "reduce_min"] if initial is None else initial
    return partial(function, *_sizes(x.nbytes), _at(x), _at(out[0]), None)


def _prelu_2019(lanes: int, function: Any, call: Call, out: Outputs) -> Callable[[], Any]:
    (x, slope), y, prelu = call.arrays, out[0], PreluArguments(call)
    lacks(empty_arrays=not x.size)
    rows, channels = _rows_of_channels(call)
    low = -np.inf if prelu.low is None else prelu.low
    params = _aligned(np.repeat([np.inf if prelu.high is None else prelu.high, low], lanes))
    slope = slope if lanes == 1 or slope.ctypes.data % 16 == 0 else _aligned(slope)
    x_stride, y_stride = (each.strides[0] if x.ndim == 2 else 4 * channels for each in (x, y))
    arguments = (_at(x), *_sizes(x_stride), _at(slope), _at(y), *_sizes(y_stride), _at(params))
    return partial(function, *_sizes(rows, 4 * channels), *arguments)


def _aligned(values: Array) -> Array:
    memory = np.zeros(4 * values.size + 16 + _XNN_EXTRA_BYTES, np.uint8)
    copy: Array = np.ndarray(values.size, np.float32, memory, -memory.ctypes.data % 16)
    copy[:] = values
    return copy


def _rows_of_channels(call: Call) -> tuple[int, int]:
    x, slope = call.arrays
    is_last = call.options.get("axis") in (None, -1, x.ndim - 1)
    lacks(axis=not is_last, broadcast_slope=slope.shape != x.shape[-1:])
    return x.size // max(slope.size, 1), slope.size


def exported_arguments(call: Call, out: Outputs) -> tuple[list[Array | None], list[Any]]:
    """The arrays that an exported function takes, and then its numbers as C values."""
    x, option = call.arrays[0], call.options.get
    rest: list[Any] = _sizes(x.size)
    arrays: list[Array | None] = [*call.arrays, *out]
    if call.operator == "quantize":
        lacks(given_scales=len(call.arrays) > 1, rank=x.ndim != 2)
        rest = _sizes(*x.shape)
    elif call.operator == "dequantize":
        lacks(rank=x.ndim != 2)
        rest = _sizes(*out[0].shape)
        if scheme_in(call.options).is_integer and len(call.arrays) == 2:
            arrays.insert(2, None)  # There are no zero points.
    elif call.operator == "prelu":
        rest = _sizes(*_rows_of_channels(call))
    elif call.operator.endswith("_pool"):
        lacks(output_size=option("output_size") is not None)
        if option("axes") is not None:
            pooled = sorted(axis % x.ndim for axis in np.ravel(call.options["axes"]).tolist())
            x = np.moveaxis(x, pooled, range(-len(pooled), 0))
        rest = _sizes(*(np.moveaxis(x, -1, 1) if option("channels_last") else x).shape)
    elif "seed" in OPERATORS[call.operator].chosen_by(call.options).per_call:
        lacks(samples=any(array.shape != out[0].shape for array in call.arrays))
        lacks(tile=option("tile") is not None)
        rest += [ctypes.c_uint64(option("seed") or 0), ctypes.c_uint32(option("stream", 0))]
        rest += [ctypes.c_uint64(option("offset", 0))]
    elif "axis" in OPERATORS[call.operator].options:  # An exported reduction takes every axis.
        lacks(axis=out[0].size != 1)
    return arrays, rest


def _exported(function: Any, call: Call, out: Outputs) -> Callable[[], Any]:
    arrays, numbers = exported_arguments(call, out)
    bound = partial(function, *(None if x is None else _at(x) for x in arrays), *numbers)

    def run() -> None:
        if status := bound():
            raise ValueError(f"the function returned {status}")

    return run


def _plain(function: Any, call: Call, out: Outputs) -> Callable[[], Any]:
    """The inputs, the output, and then the length of each named extent."""
    assert call.signature is not None
    lengths = call.signature.lengths([array.shape for array in call.arrays])
    lacks(optional_arguments=call.signature.absent)
    return partial(function, *map(_at, (*call.arrays, *out)), *_sizes(*lengths.values()))


_PRELU_2019 = Abi(
    partial(_prelu_2019, 1),
    ("prelu",),
    ("float32",),
    ("axis", "min", "max"),
    "rows",
    _XNN_EXTRA_BYTES,
)
_IS_X86 = platform.machine() in ("x86_64", "AMD64")

ABIS = {
    "lanewise": Abi(_exported, tuple(OPERATORS), passed=("seed", "stream", "offset", "odd_rows")),
    "plain": Abi(_plain, ()),
    "xnnpack-2019-rmax-f32": Abi(_rmax_2019, ("reduce_max",), ("float32",)),
    "xnnpack-2019-rmax-u8": Abi(_rmax_2019, ("reduce_max",), ("uint8",)),
    "xnnpack-2019-prelu-scalar": _PRELU_2019,
    "xnnpack-2019-prelu-native": replace(
        _PRELU_2019, bind=partial(_prelu_2019, 4 if _IS_X86 else 1), weight_alignment=16
    ),
    "xnnpack-rmax": Abi(_rmax, ("reduce_max",), (), ("initial",), overread=_XNN_EXTRA_BYTES),
    "xnnpack-rmin": Abi(_rmax, ("reduce_min",), (), ("initial",), overread=_XNN_EXTRA_BYTES),
}


class Symbol(Implementation):
    takes_out = True
    least_arrays = sys.maxsize  # It is never handed a null pointer.

    def __init__(self, reference: str, abi: str | None, fixed: Mapping[str, Any]) -> None:
        if abi not in ABIS:
            raise ValueError(f"{reference} needs --abi, one of {', '.join(ABIS)}")
        path, _, symbol = reference.rpartition(":")
        try:
            self._function = ctypes.CDLL(str(Path(path).resolve()))[symbol]
        except (OSError, AttributeError) as error:
            raise ValueError(f"{reference} cannot be loaded: {error}") from error
        self.name, self.abi, self._fixed = reference, ABIS[abi], fixed
        named = tuple(each for each in self.abi.operators if symbol.endswith(each))
        # A symbol that ends in "dequantize" ends in "quantize" too.
        self.operators = (max(named, key=len),) if named else self.abi.operators
        self.is_exported = abi == "lanewise" and symbol.startswith("lanewise_")

    def prepare(self, call: Call) -> Prepared:
        x = call.arrays[0]
        if call.signature is not None and self.operators:
            raise NotCovered(f"a C symbol of {call.operator} needs --abi plain")
        if call.signature is None and call.operator not in self.operators:
            raise NotCovered(f"it is not {call.operator}")
        if self.abi.types and x.dtype.name not in self.abi.types:
            raise NotCovered(f"it takes no {x.dtype.name}")
        defaults = defaults_of(call)
        for name, value in call.options.items():
            is_usual = name in defaults and is_default(value, defaults[name])
            if not (is_usual or name in self._fixed or name in self.abi.passed):
                raise NoParameter(name)
        lacks(allocated_outputs=call.out is None and call.operator in QuantizerCall.operators)
        out = allocate_output(call) if call.out is None else call.out
        outputs = as_tuple(out)
        for array in (*call.arrays, *outputs):
            has_gaps = array.ndim == 2 and array.strides[1] == array.itemsize
            lacks(
                strides=not (array.flags.c_contiguous or (has_gaps and self.abi.strides == "rows"))
            )
        return Prepared(self.abi.bind(self._function, call, outputs), lambda _: out)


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

"""The C function of a fused function.

One that is elementwise takes any number of elements. Any other is planned for one shape, because
its blocks and temporaries depend on that.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lanewise.export.function import CArray, CFunction, CParameter, check_arrays, run
from lanewise.formats import FORMATS, Format
from lanewise.kernels.access import storage_type
from lanewise.kernels.cast import Cast
from lanewise.kernels.footprint import Reach
from lanewise.kernels.launch import Launch, map_leaves
from lanewise.kernels.layout import SCRATCH, Address, Layout
from lanewise.kernels.schedules.map import MapSchedule, bind_map
from lanewise.lang import F64, I64, U8, Lanes, Pointer, constant, stack_buffer, table
from lanewise.ops.fusion.parameters import array_names, bound_call, required_numbers
from lanewise.ops.fusion.recording import Recording, record
from lanewise.ops.open_numbers import OpenNumber
from lanewise.ops.seeding import SEEDING, shape_of
from lanewise.runtime.program import schedule_of
from lanewise.runtime.spec import Spec
from lanewise.targets import CpuTarget

# Long enough for the widest tile, and too short to bypass the caches.
_TYPICAL_LENGTH = 4100
_MOST_CAPTURED_BYTES = 1 << 20
_FLOAT64, _INT64, _BYTE = FORMATS["float64"], FORMATS["int64"], FORMATS["uint8"]


def fused_functions(
    function: Any, target: CpuTarget, format: Format, fixed: Mapping[str, Any]
) -> list[CFunction]:
    exported = _FusedExport(function, target, format, fixed)
    return [CFunction(function.__name__, exported.about, exported.parameters, exported.body)]


class _FusedExport:
    def __init__(
        self, function: Any, target: CpuTarget, format: Format, fixed: Mapping[str, Any]
    ) -> None:
        self._function, self._format = function, format
        self._names, self._numbers = array_names(function, fixed), required_numbers(function, fixed)
        for name in function.__name__, *self._names, *self._numbers:
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
                raise ValueError(f"{name!r} cannot be a name in C; rename it")
        self._open = {
            name: SEEDING.formats.get(name, _FLOAT64) if type(value) is int else _FLOAT64
            for name, value in self._numbers.items()
            if name not in fixed
        }
        for name in self._open:
            if type(self._numbers[name]) is not float and name not in SEEDING.formats:
                raise ValueError(f"{function.__name__} needs --fix {name}=VALUE")
        self._is_flat = "shape" not in fixed
        recording = (
            self._flat() if self._is_flat else self._record(shape_of(fixed["shape"], "shape"))
        )
        self._trace, self._description = recording.trace, recording.description(True)
        for draw in self._trace.noise.fresh:
            raise ValueError(
                f"{draw.place}: {draw.name} has no integer seed, so the C function would give the "
                "same noise for ever; give the function a parameter named seed, and pass it on"
            )
        self._inputs = tuple(value.layout for value in self._trace.inputs)
        self._outputs = self._description.outputs(*self._inputs)
        self._schedule = schedule_of(self._description, self._inputs, self._outputs, target)
        self._launches = self._schedule.launches(self._schedule.choose())
        self._workspace = max(launch.scratch for launch in self._launches)

    @property
    def parameters(self) -> list[CParameter]:
        """The arrays, the results, any workspace, any `n`, and the open numbers.

        The user's names get an underscore, so that none is a keyword of C or one of these.
        """
        count = len(self._outputs)
        results = ["result"] if count == 1 else [f"result{number}" for number in range(count)]
        pairs = zip(results, self._outputs, strict=True)
        return [
            *(CParameter(f"{name}_", self._format, "input") for name in self._names),
            *(CParameter(name, layout.format, "output") for name, layout in pairs),
            *[CParameter("workspace", _BYTE, "output")] * bool(self._workspace),
            *[CParameter("n")] * self._is_flat,
            *(CParameter(f"{name}_", format) for name, format in self._open.items()),
        ]

    @property
    def about(self) -> str:
        built_in = [f"{key}={x!r}" for key, x in self._numbers.items() if key not in self._open]
        about = ", with ".join([f"{self._function.__name__} of {self._format}", *built_in])
        if self._is_flat:
            return f"{about}. Every array has n elements."
        results = " and ".join(str(layout.shape) for layout in self._outputs)
        about += f". The inputs have the shape {self._inputs[0].shape}, and the results {results}."
        return about + f" The workspace has {self._workspace} bytes." * bool(self._workspace)

    def body(self, *values: Any) -> None:
        pointers = [value for value in values if isinstance(value, Pointer)]
        scalars, count = values[len(pointers) :], len(self._names)
        given = zip(self._open, scalars[self._is_flat :], strict=True)
        numbers = {name: x if x.type == F64 else x.to(I64) for name, x in given}
        workspace = [Layout.dense([self._workspace], _BYTE)] * bool(self._workspace)
        arrays = []
        for at, layout in zip(
            pointers, [*self._inputs[:count], *self._outputs, *workspace], strict=True
        ):
            extents = scalars[:1] if self._is_flat else [constant(n, I64) for n in layout.shape]
            arrays.append(CArray(at, layout.format, extents))
        check_arrays(arrays[:count], arrays[count:])

        held = [self._held(number, numbers) for number in range(count, len(self._inputs))]
        pointers[count:count] = held
        words = [constant(word % 2**64, I64) for word in self._trace.words]
        for place, (number, format) in self._trace.open_words.items():
            words[place] = _word(number.lanes(numbers), format)
        for launch in self._launches:
            run(launch.kernel, self._arguments(launch, scalars, len(pointers) - 1), pointers, words)

    def _arguments(self, launch: Launch, scalars: Sequence[Lanes], workspace: int) -> Any:
        if self._is_flat:
            if not isinstance(schedule := self._schedule, MapSchedule):
                raise ValueError(f"{self._function.__name__} needs --shape H,W")
            kernel, nest = schedule.kernel(schedule.choose()), schedule.nest.flat(scalars[0])
            return bind_map(kernel, nest, schedule.parameters)

        def placed(word: Any) -> Any:
            is_scratch = isinstance(word, Address) and word.array == SCRATCH.array
            return Address(workspace, word.offset) if is_scratch else word

        return map_leaves(placed, launch.arguments)

    def _held(self, place: int, numbers: Mapping[str, Lanes]) -> Pointer:
        """An input that is not an argument: a number given to an operator, or a captured array."""
        if place in self._trace.open_inputs:
            slot = stack_buffer(8)
            slot.store(self._trace.open_inputs[place].lanes(numbers))
            return slot
        data = np.asarray(self._trace.arrays[place]).tobytes()
        if len(data) > _MOST_CAPTURED_BYTES:
            raise ValueError(
                "a captured array of over 1 MiB cannot be built in; make it an argument"
            )
        return table(list(data), U8)

    def _flat(self) -> Recording:
        """The trace of a function that is elementwise and takes no notice of the length."""
        advice = f"{self._function.__name__} reads a shape or is not elementwise: give --shape H,W"
        try:
            recording = self._record((_TYPICAL_LENGTH,))
        except (ValueError, IndexError) as error:
            raise ValueError(f"{advice} (for a vector, {error})") from error
        trace, count = recording.trace, len(self._names)
        footprint = recording.description(True).footprint(*(x.layout for x in trace.inputs))
        # The arguments must run along the one axis of the work, and what is captured must not.
        moving = [reaches == (Reach(0),) for reaches in footprint.inputs]
        is_flat = footprint.is_elementwise and footprint.shape == (_TYPICAL_LENGTH,)
        if not (is_flat and all(moving[:count])) or any(moving[count:]) or trace.depends_on_shapes:
            raise ValueError(advice)
        return recording

    def _record(self, shape: tuple[int, ...]) -> Recording:
        if 0 in shape:
            raise ValueError(f"shape={shape} has no elements")
        numbers = self._numbers | {name: _opened(name, self._numbers[name]) for name in self._open}
        arrays = [Spec(shape, self._format)] * len(self._names)
        bound = bound_call(self._function.undecorated, arrays, numbers)
        try:
            return record(bound.func, (), bound.args, bound.keywords)
        except TypeError as error:
            if not self._open:
                raise
            names = " or ".join(self._open)
            raise TypeError(f"{error}; if that comes of {names}, build it in with --fix") from error


def _opened(name: str, stand_in: float) -> OpenNumber:
    return OpenNumber(stand_in, lambda arguments: arguments[name])


def _word(number: Lanes, format: Format) -> Lanes:
    """The number as NumPy would convert it, in the low bits of a word."""
    if format.kind == "float":
        number = number.to(F64)
    stored = Cast(_FLOAT64 if number.type == F64 else _INT64, format)(number)
    return stored.view(storage_type(format).unsigned).to(I64)

"""The calls that a fused function makes, and the arrays and words of one run of it.

Calls and values are cached, so a run that repeats an earlier one builds the very same objects.
"""

from __future__ import annotations

import mmap
import sys
import weakref
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from types import FrameType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lanewise.formats import FORMATS, Format, format_of
from lanewise.kernels.cast import Cast
from lanewise.kernels.descriptions import Map, Sample
from lanewise.kernels.launch import PerCall
from lanewise.kernels.layout import Layout
from lanewise.kernels.planner.graph import TracedCall, TracedValue
from lanewise.kernels.sampling.stochastic import RandomWords
from lanewise.ops.cast import stochastic_cast
from lanewise.ops.declaration import CheckedCall, Declaration
from lanewise.ops.noise import Noise, SharedSeed, TracedDraw
from lanewise.ops.open_numbers import OpenNumber
from lanewise.runtime.arrays import evaluate
from lanewise.runtime.cpu.records import MAX_WORDS
from lanewise.runtime.libraries import library_of, package_of
from lanewise.runtime.libraries.numpy import is_swapped
from lanewise.runtime.spec import Spec, layout_of
from lanewise.runtime.view import View

CACHED_STEPS = 1 << 15
MOST_TABLE_BYTES = 4096
_UNUSED = np.zeros((), np.uint32)
_LIBRARIES = "lanewise", "numpy"


traced_call = lru_cache(maxsize=CACHED_STEPS)(TracedCall)


def module_name(variables: dict[str, Any]) -> str:
    """That of the module with these globals. The benchmark's functions count as a user's."""
    return str(variables.get("__name__")).removeprefix("lanewise.peers.")


def user_frame() -> FrameType:
    """The innermost frame outside Lanewise and NumPy."""
    frame = sys._getframe(1)
    while frame.f_back and module_name(frame.f_globals).partition(".")[0] in _LIBRARIES:
        frame = frame.f_back
    return frame


def user_line() -> str:
    frame = user_frame()
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


class Trace:
    def __init__(
        self,
        defers_draws: bool = False,
        reads_tables: bool = False,
        traced_tables: Collection[int] = (),
    ) -> None:
        self.reads_tables = reads_tables
        """Whether a small array that is no argument stays real, so that Python can read it."""
        self.has_made_an_array = False
        self.tables_made, self.traced_tables = 0, traced_tables
        """Arrays that it makes of known values are counted, and are real unless listed here."""
        self.written_table: int | None = None
        """The number of one that it tried to put traced values in. The next run will trace it."""
        self.arrays: list[Any] = []
        self.names: list[str] = []
        self.inputs: list[TracedValue] = []
        self.words: list[int] = []
        self.noise = Noise(defers_draws)
        self.refusal: Exception | None = None
        """The first error that NumPy would not have raised. It fails the call even if caught."""
        self.depends_on_shapes = False
        """Whether the function has read a shape, or done what would not suit another one."""
        self.float_errors = np.geterr()
        self.open_words: dict[int, tuple[OpenNumber, Format]] = {}
        self.open_inputs: dict[int, OpenNumber] = {}
        """The words and the inputs that hold only the stand-in of an open number."""
        self.originals: dict[int, tuple[Any, TracedValue]] = {}
        """Each captured array, by its `id`, and the input that holds its latest snapshot."""

    def refused(self, error: Exception) -> Exception:
        self.refusal = self.refusal or error
        return error

    def add_words(self, words: Sequence[int]) -> None:
        self.words += words
        if len(self.words) > MAX_WORDS:
            problem = f"a fused function may use at most {MAX_WORDS} numbers; split it in two"
            raise self.refused(ValueError(f"{user_line()}: {problem}"))

    def input(self, array: Any, name: str) -> TracedValue:
        shape, dtype = (array.shape, array.dtype) if type(array) is np.ndarray else (None, None)
        if shape is None:
            shape, dtype = _shape_and_type(array, name)
        self.inputs.append(_input_value(len(self.arrays), shape, dtype, name))
        self.arrays.append(array)
        self.names.append(name)
        return self.inputs[-1]

    def captured(self, array: Any) -> TracedValue:
        """An array that the function has made, or holds itself, with the values that it has now."""
        if type(array) is OpenNumber:
            self.open_inputs[len(self.arrays)] = array
            return self.input(np.array(array.stand_in), f"number {len(self.arrays)}")
        name = f"captured array {len(self.arrays)}"
        _, value = self.originals.get(id(array), (None, None))
        earlier = None if value is None else self.arrays[value.number]
        try:
            _shape_and_type(array, name)
            copy = snapshot(array, name, earlier)
        except (TypeError, ValueError) as error:
            raise self.refused(error) from None
        if value is None or copy is not earlier:
            value = self.input(copy, name)
            self.originals[id(array)] = array, value
        return value

    def call_operator(
        self,
        operator: Declaration,
        operands: tuple[TracedValue, ...],
        options: Mapping[str, Any],
        per_call: Mapping[str, Any],
    ) -> tuple[TracedValue, ...]:
        layouts = tuple([operand.layout for operand in operands])
        checked = operator.dispatcher.checked(layouts, tuple(options.values()))
        description, first = checked.description, len(self.words)
        # Bounds and the like become words too, so that a new value leaves the trace as it is.
        own = description.parameters
        parameters = own or tuple(map(PerCall, range(len(per_call))))
        slots = [(at, x.number) for at, x in enumerate(parameters, first) if isinstance(x, PerCall)]
        words = self._per_call_words(operator, checked, dict(per_call), slots) if per_call else ()
        if own:
            self.add_words([words[x.number] if isinstance(x, PerCall) else x for x in own])
            numbered = tuple(map(PerCall, range(first, len(self.words))))
            description = replace(description, parameters=numbered)
            return traced_call(operator.name, description, operands).results
        self.add_words(words)
        if operator.function is stochastic_cast:
            return self._round_stochastically(description, operands, first)
        return traced_call(operator.name, description, operands, first if words else 0).results

    def drew_a_number(self, name: str, generator: Any) -> None:
        """Notes a draw that is in no kernel, so that nothing keeps it for a later run."""
        no_call: Any = None
        self.noise.fresh.append(TracedDraw(name, user_line(), no_call, {"seed": generator}, ()))

    def _round_stochastically(
        self, sample: Any, operands: tuple[TracedValue, ...], first: int
    ) -> tuple[TracedValue, ...]:
        """With its random words as an operand, the cast is a map, and joins its neighbours."""
        cast, shape, unused = sample.sampler, operands[0].layout.shape, self.captured(_UNUSED)
        drawing = Sample(RandomWords(cast.body.word), shape, sample.origin, sample.frame)
        words = traced_call("random words", drawing, (unused,), first).results
        rounding = Map(cast.body, (cast.result,), swapped=sample.swapped)
        return traced_call("cast", rounding, operands + words).results

    def _per_call_words(
        self,
        operator: Declaration,
        checked: CheckedCall,
        given: dict[str, Any],
        slots: Sequence[tuple[int, int]],
    ) -> tuple[int, ...]:
        """`slots` are as in a `TracedDraw`."""
        if "seed" not in given:
            return checked.words(*given.values())
        if is_shared := type(given["seed"]) is SharedSeed:
            given["seed"] = given["seed"].seed
        for number, (name, value) in enumerate(given.items()):
            if type(value) is OpenNumber:
                given[name], opened = value.stand_in, (value, format_of("uint64"))
                self.open_words |= {at: opened for at, each in slots if each == number}
        draw = TracedDraw(operator.name, user_line(), checked, given, slots)
        try:
            return self.noise.words_of(draw, is_shared)
        except TypeError as error:
            raise self.refused(error) from None


@lru_cache(maxsize=CACHED_STEPS)
def _input_value(number: int, shape: tuple[int, ...], dtype: Any, name: str) -> TracedValue:
    layout = Layout.dense(shape, format_of(dtype, f"{name}.dtype"), swapped=is_swapped(dtype))
    return TracedValue(layout, None, number)


def _shape_and_type(array: Any, name: str) -> tuple[tuple[int, ...], Any]:
    if isinstance(array, np.matrix):
        raise TypeError(f"{name} is an np.matrix, whose * is not elementwise; use np.asarray")
    if package_of(array.__class__) == "dask":
        if not all(isinstance(extent, int) for extent in array.shape):
            raise ValueError(f"{name} has chunks of unknown size; call compute_chunk_sizes()")
        return array.shape, array.dtype
    is_spec = isinstance(array, Spec)
    layout = layout_of(array) if is_spec else library_of(array).view(array, name).layout
    return layout.shape, layout.format


# To compare a large array with its copy from the last call takes far less than to fill new pages.
_LEAST_KEPT_BYTES = 128 << 10
_KEPT: dict[int, Any] = {}
"""The latest copy of each large NumPy array that is alive, by its `id`. No copy ever changes."""


def snapshot(array: Any, name: str, earlier: Any = None) -> Any:
    """A copy in the array's own library. An `earlier` one is given back if it is still true.

    Kernels run only after a fused function has returned. By then it may have changed an array that
    it used, so they read a copy that was taken at the use.
    """
    is_large = type(array) is np.ndarray and array.nbytes >= _LEAST_KEPT_BYTES
    if not is_large or _is_read_only_file(array):
        return _copy_of(array, name, earlier)
    if id(array) not in _KEPT:
        weakref.finalize(array, _KEPT.pop, id(array), None)
    copy = _KEPT[id(array)] = _copy_of(array, name, _KEPT.get(id(array)))
    return copy


def _copy_of(array: Any, name: str, earlier: Any) -> Any:
    package = package_of(array.__class__)
    if package == "dask":
        return earlier if earlier is not None and earlier.name == array.name else array.copy()
    if package in ("jax", "jaxlib") or _is_read_only_file(array):
        return array
    view = library_of(array).view(array, name)
    if earlier is not None and _are_equal(view, library_of(earlier).view(earlier, name)):
        return earlier
    layout, values = view.layout, view.array
    if package != "numpy":
        return evaluate(Map(Cast(layout.format, layout.format), (layout.format,)), [values])
    if (memory := _overlapping_memory(view)) is None:
        return values.copy("K")
    return np.ndarray(layout.shape, values.dtype, memory.copy(), -layout.span[0], layout.strides)


def _is_read_only_file(array: Any) -> bool:
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, mmap.mmap) and memoryview(array).readonly


def _overlapping_memory(view: View) -> NDArray[Any] | None:
    """The bytes under a broadcast or sliding view, which are fewer than those of its elements."""
    (low, high), layout = view.layout.span, view.layout
    if high - low >= layout.size * layout.format.size:
        return None
    whole = layout.dense([high - low], FORMATS["uint8"])
    return view._replace(layout=whole, address=view.address + low).as_numpy()


def _are_equal(a: View, b: View) -> bool:
    """Whether they have the same bits. To compare two on a device would make the host wait."""
    if a.device != "cpu" or a.layout._replace(strides=()) != b.layout._replace(strides=()):
        return False
    first, second = _overlapping_memory(a), _overlapping_memory(b)
    if first is None or second is None or a.layout != b.layout:
        first, second = a.as_numpy(), b.as_numpy()
    bits = f"u{first.itemsize}" if first.itemsize <= 8 else first.dtype
    return np.array_equal(first.view(bits), second.view(bits))

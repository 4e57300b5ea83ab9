"""The path of a call, from arrays of any library to a compiled program."""

from __future__ import annotations

import sys
from collections import OrderedDict
from collections.abc import Hashable
from contextvars import ContextVar
from functools import cache, lru_cache, partial
from operator import attrgetter, is_
from typing import Any, Generic, TypeVar

from numpy import ndarray

from lanewise.kernels.layout import Layout
from lanewise.ops.arguments import key_of
from lanewise.ops.declaration import CheckedCall, Declaration, FlatCall, Words
from lanewise.ops.noise import fresh_seed, is_fresh
from lanewise.runtime.arrays import input_views, output_views, results
from lanewise.runtime.guards import NativeCall
from lanewise.runtime.libraries import Library, key_function_of, library_of, package_of
from lanewise.runtime.libraries.containers import refuse_unaligned
from lanewise.runtime.program import Program, program_for
from lanewise.runtime.selection import CHOSEN, target_for
from lanewise.runtime.view import View
from lanewise.system.shield import import_module

# Arrays of these packages wrap another array, or have no memory yet. The first package that has an
# input takes the call over, in `call(declaration, flat_call)` of its module.
DELEGATES = {
    "fusion": "lanewise.ops.fusion.tracer",
    "xarray": "lanewise.ops.labelled",
    "dask": "lanewise.ops.lazy",
}

TRACE: ContextVar[Any] = ContextVar("trace", default=None)
"""What the fused function that is running has recorded so far, if one is."""

CACHED_CALLS = 256

Value = TypeVar("Value")

_NUMBERS = frozenset({int, float})
_chosen_target, _layout_of = CHOSEN.get, attrgetter("layout")


class CallCache(Generic[Value]):
    """What was worked out for recent calls. None is the key of a call that cannot be cached."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, Value] = OrderedDict()
        self.get = self._entries.get

    def put(self, key: Hashable | None, value: Value) -> None:
        if key is not None:
            self._entries[key] = value
            if len(self._entries) > CACHED_CALLS:
                self._entries.popitem(last=False)


def no_entry(*arguments: Any) -> None:
    """Stands for a compiled entry where there is none. It leaves every call to Python."""


class Dispatcher:
    """Runs the calls of one flat operator, and keeps what a repeated call needs."""

    latest: list[tuple[NativeCall, tuple[Any, ...]]]
    """Of the latest call with an `out`, and of that with none: its compiled entry, which checks
    arrays far faster than Python, and the target and options that a call must share with it.

    Most calls are like the one before, so callers try this before they look anything up. An entry
    that was made for an `out` would give a new result that array's strides and byte order.
    """

    def __init__(self, declaration: Declaration) -> None:
        self._declaration = declaration
        self._is_seeded = declaration.per_call[:1] == ("seed",)
        self._keyed_options: tuple[Any, Hashable] = None, None
        self.latest = []
        self.forget()

    def forget(self) -> None:
        """Empties the caches, so that later calls find the programs that tuning has chosen."""
        self._checked: CallCache[CheckedCall] = CallCache()
        self._programs: CallCache[Program] = CallCache()
        self._shortcuts: CallCache[tuple[NativeCall, Words]] = CallCache()
        self.latest[:] = [(no_entry, ())] * 2

    def number_as_input(self, number: Any) -> Any:
        """Inside a fused function it is traced, so that a call on numbers alone is recorded too."""
        array, trace = self._declaration.from_number(number), TRACE.get()
        return array if trace is None else trace.constant(array)

    def call_flat(self, call: FlatCall) -> Any:
        """Its options and per-call arguments must be in the declared order."""
        inputs, options = tuple(call.inputs.values()), tuple(call.options.values())
        if not call.per_call:
            run, expected = self.latest[call.out is None]
            result = run(inputs, call.out, (), (_chosen_target(), *options), expected)
            if result is not None:
                return result
        return self.call(inputs, call.out, options, tuple(call.per_call.values()))

    def call(
        self, inputs: tuple[Any, ...], out: Any, options: tuple[Any, ...], per_call: Any
    ) -> Any:
        if self._is_seeded:
            if TRACE.get() is not None:
                # A fused function must see every draw, even one whose arrays it made itself.
                return self._delegated(DELEGATES["fusion"], inputs, out, options, per_call)
            if type(per_call[0]) is not int and is_fresh(per_call[0]):
                if is_dynamo_tracing():  # It would put PyTorch's generator in the place of NumPy's.
                    eagerly = sys.modules["torch"].compiler.disable(self.call)
                    return eagerly(inputs, out, options, per_call)
                per_call = fresh_seed(per_call[0], inputs), *per_call[1:]

        key, words = _key_of_call(inputs, out, self._key_of(options)), None
        if shortcut := self._shortcuts.get(key):
            run, words_of = shortcut
            self.latest[out is None] = run, (_chosen_target(), *options)
            words = per_call and words_of(*per_call)
            if (result := run(inputs, out, words, (), ())) is not None:
                return result

        if not _NUMBERS.isdisjoint(map(type, inputs)):
            return self.call(self._as_arrays(inputs), out, options, per_call)
        if delegate := self._delegate_for(inputs):
            return self._delegated(delegate, inputs, out, options, per_call)

        lead = self._declaration.lead(inputs)
        views = input_views(inputs, self._declaration.inputs, lead)
        library = library_of(inputs[lead])
        checked = self._check(views, options)
        if key is None:
            footprint = partial(checked.description.footprint, *checked.inputs)
            refuse_unaligned(inputs, self._declaration.inputs, footprint)
        program, outputs = self._program(checked, out, library, views[lead].device)
        if words is None:
            words = per_call and checked.words(*per_call)
        program.run(views, outputs, words, out is None)
        if key is not None and shortcut is None and self._has_room(checked):
            run = program.shortcut(views, outputs) or no_entry
            self._shortcuts.put(key, (run, checked.words))
            self.latest[out is None] = run, (_chosen_target(), *options)
        return results(out, outputs, library, inputs[lead])

    def checked(self, layouts: tuple[Layout, ...], options: tuple[Any, ...]) -> CheckedCall:
        options_key = self._key_of(options)
        key = None if options_key is None else (layouts, options_key)
        if (checked := self._checked.get(key)) is None:
            named = dict(zip(self._declaration.options, options, strict=True))
            self._checked.put(key, checked := self._declaration.check(layouts, **named))
        return checked

    def _has_room(self, checked: CheckedCall) -> bool:
        """Callers of `latest` give it any offset below 2^63, which only a huge frame refuses."""
        try:
            return "offset" not in self._declaration.per_call or bool(checked.words(0, 0, 2**63))
        except ValueError:
            return False

    def _as_arrays(self, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(self.number_as_input(x) if type(x) in _NUMBERS else x for x in inputs)

    def _delegate_for(self, inputs: tuple[Any, ...]) -> str | None:
        return _delegate_of(*map(type, inputs))

    def _delegated(self, module: str, inputs: Any, out: Any, options: Any, per_call: Any) -> Any:
        call = self._declaration.flat_call(self._as_arrays(inputs), out, options, per_call)
        return _module_named(module).call(self._declaration, call)

    def _key_of(self, options: tuple[Any, ...]) -> Hashable:
        """Calls on new shapes often repeat their options, so the latest key is kept."""
        latest, key = self._keyed_options
        if latest is None or not all(map(is_, options, latest)):
            try:
                key = key_of(options)
            except TypeError:
                key = None
            self._keyed_options = options, key
        return key

    def _check(self, views: list[View], options: Any) -> CheckedCall:
        return self.checked(tuple(map(_layout_of, views)), options)

    def _program(
        self, checked: CheckedCall, out: Any, library: Library, device: str
    ) -> tuple[Program, list[View]]:
        """The program, and the arrays that it is to write."""
        outputs = output_views(out, checked.outputs, library, device)
        # `program_for` has a cache too, but hashing a description takes microseconds.
        key = checked, tuple(map(_layout_of, outputs)), target_for(device), device
        if (program := self._programs.get(key)) is None:
            program = program_for(checked.description, checked.inputs, *key[1:])
            self._programs.put(key, program)
        return program, outputs


_module_named = cache(import_module)


@lru_cache(maxsize=256)
def _delegate_of(*kinds: type) -> str | None:
    packages = [package_of(kind) for kind in kinds]
    return next((module for package, module in DELEGATES.items() if package in packages), None)


def is_dynamo_tracing() -> bool:
    """Whether `torch.compile` is reading this code, which must then call no compiled entry."""
    # While another thread is importing PyTorch, its module is not yet complete.
    compiler = getattr(sys.modules.get("torch"), "compiler", None)
    return compiler is not None and compiler.is_dynamo_compiling()


def is_in_torch_graph(inputs: tuple[Any, ...]) -> bool:
    """Whether PyTorch is recording calls, as its compiler and exporter do, or watching them."""
    torch = sys.modules.get("torch")
    # While another thread is importing PyTorch, its module is not yet complete.
    if torch is None or not hasattr(torch, "compiler"):
        return False
    is_watched = torch.compiler.is_dynamo_compiling() or torch._C._len_torch_dispatch_stack()
    return bool(is_watched) and any(isinstance(x, torch.Tensor) for x in inputs)


def _key_of_call(inputs: tuple[Any, ...], out: Any, options_key: Hashable) -> Hashable:
    """All that decides the compiled entry of a call, or None if its arrays can have none."""
    if options_key is None:
        return None
    key: tuple[Any, ...] = _chosen_target(), options_key
    outs = () if out is None else out if type(out) is tuple else (out,)
    for array in inputs + outs:
        if type(array) is ndarray:
            key += array.shape, array.strides, array.dtype
        elif key_function := key_function_of(type(array)):  # type: ignore[arg-type]
            key += key_function(array)
        else:
            return None
    return key

"""One run of a fused function on tracers, and the operator that its trace stands for."""

from __future__ import annotations

import copy
import enum
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import copy_context
from dataclasses import replace
from functools import lru_cache, partial
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from lanewise.formats import FORMATS
from lanewise.kernels.descriptions import Description
from lanewise.kernels.planner.graph import TracedValue, calls_in_order
from lanewise.kernels.planner.joining import pipeline_of
from lanewise.kernels.planner.pipeline import Pipeline
from lanewise.ops.declaration import Declaration, FlatCall, PerCallArguments, argument_names
from lanewise.ops.dispatch import CACHED_CALLS, TRACE
from lanewise.ops.fusion import functions  # noqa: F401  It fills the tracer's tables.
from lanewise.ops.fusion.promotion import word_of
from lanewise.ops.fusion.scope import (
    Guards,
    Match,
    OutOfScope,
    Scope,
    StandIn,
    compares_identities,
    is_constant,
    is_plain_array,
    listed,
    nested_code,
    real_of,
    with_replacements,
)
from lanewise.ops.fusion.trace import Trace, snapshot
from lanewise.ops.fusion.tracer import Tracer, value_of
from lanewise.ops.open_numbers import OpenNumber, needs_value
from lanewise.ops.registry import with_dispatcher
from lanewise.runtime.libraries import is_array
from lanewise.runtime.libraries.containers import is_labelled, refuse_unaligned
from lanewise.runtime.spec import Spec
from lanewise.schemes import Quantized


class ResultForm(NamedTuple):
    """The form in which a function returns its arrays, which its operator gives as a tuple."""

    kind: Any
    """A class of container, or else `ARRAY` or `CONSTANT`."""
    parts: Any = None
    """The form of each item by its key, or the constant."""

    def built(self, results: Any) -> Any:
        return self._filled(iter(results if isinstance(results, tuple) else [results]))

    def arrays_in(self, out: Any) -> list[Any]:
        """The arrays of an `out` that has this form."""
        if self.kind is ARRAY or self.kind is CONSTANT:
            return [out] * (self.kind is ARRAY)
        items = _items(out)
        is_like = items is not None and items.keys() == self.parts.keys()
        if is_like and self.kind is Quantized:
            is_like = form_of(out, []) == self
        if not is_like:
            raise ValueError(f"out must have the form of the result, a {self.kind.__name__}")
        return [array for key, part in self.parts.items() for array in part.arrays_in(items[key])]

    def _filled(self, arrays: Iterator[Any]) -> Any:
        if self.kind is ARRAY or self.kind is CONSTANT:
            return next(arrays) if self.kind is ARRAY else self.parts
        items = {key: part._filled(arrays) for key, part in self.parts.items()}
        if self.kind is Quantized:  # It holds bare arrays, which fit by construction.
            record = object.__new__(Quantized)
            vars(record).update({key: x.data if is_labelled(x) else x for key, x in items.items()})
            return record
        if self.kind is dict or self.kind is list:
            return items if self.kind is dict else list(items.values())
        return tuple.__new__(self.kind, items.values())


ARRAY, CONSTANT = object(), object()


def form_of(returned: Any, arrays: list[Any]) -> ResultForm:
    """It adds the arrays that it finds to `arrays`."""
    if is_array(returned):
        arrays.append(returned)
        return ResultForm(ARRAY)
    if (items := _items(returned)) is not None:
        return ResultForm(type(returned), {key: form_of(x, arrays) for key, x in items.items()})
    if type(returned) is OpenNumber:
        needs_value()
    if not is_constant(returned):
        raise TypeError(f"a fused function cannot return a {returned.__class__.__name__}")
    return ResultForm(CONSTANT, returned)


def _items(container: Any) -> Any:
    """Its items by their keys, or None if it is not a container."""
    kind = type(container)
    if kind is list or issubclass(kind, tuple):
        return dict(enumerate(container))
    return container if kind is dict else vars(container) if kind is Quantized else None


# A recording keeps the arrays that its function made, unless they are larger than this.
_MOST_KEPT_BYTES = 32 << 20
_MOST_SEARCHED_ITEMS = 1024
# Each costs one more run of the function.
_MOST_TRACED_TABLES = 64

# A trace has one option, and its `words` are a function of its seed.
_OPTIONS = inspect.Signature([inspect.Parameter("checks_first", inspect.Parameter.KEYWORD_ONLY)])
_PER_CALL = PerCallArguments(
    dict.fromkeys(("seed", "words"), FORMATS["uint64"]),
    lambda description, outputs: lambda seed, words: words(seed),
)


class RunMode(enum.IntEnum):
    """The ways to run a function. Each is tried if the one before has failed."""

    TRACING_TABLES = 0
    """In a `Scope`, where every array is a tracer."""
    REPLACING_TYPES = 1
    """The same, with stand-ins for scalar types and ufuncs too, as `np.float32(x)` needs."""
    READING_TABLES = 2
    """The same, but Python can read the small arrays that are not arguments."""
    REAL = 3
    """On its real variables and objects. Only the arguments that are arrays are tracers."""


class RunningTrace(Trace):
    def constant(self, array: Any) -> Tracer:
        """A tracer for an array that an operator has made of a number."""
        return Tracer(self, self.input(array, f"number {len(self.arrays)}"))


class Recording:
    match: Match | None = None
    """With None, the next call must run the function again."""
    variables: frozenset[str] | None = None
    """The names that it reads, if it reads no array, container or Generator but its arguments."""
    compares_identities = False
    numbers: Mapping[str, Any] = {}
    opened: frozenset[str] = frozenset()
    """The numbers that the run has read, by name, and those whose values the guards leave open."""

    def __init__(self, trace: Trace, returned: Any, name: str, mode: RunMode) -> None:
        self.trace, self.name, self.mode = trace, name, mode
        arrays: list[Any] = []
        self.form = form_of(returned, arrays)
        if not arrays:
            problem = f"{name} must return an array, or a tuple, list or dict that holds some, not "
            problem += returned.__class__.__name__
            raise TypeError(problem + "; none of its arguments is an array" * (not trace.inputs))
        self.results = tuple([value_of(trace, array) for array in arrays])
        self.words = tuple(trace.words)
        self.is_tuple = type(returned) is tuple and all(map(is_array, returned))
        is_plain = is_array(returned) or (self.is_tuple and len(arrays) > 1)
        self.wrap = None if is_plain else self.form.built
        """What makes the function's own result of the operator's."""
        self._kinds: list[tuple[int, Any]] = []

    def finish(self, sources: Mapping[int, str]) -> Recording:
        """`sources` has the places of the inputs that a later call supplies anew."""
        trace = self.trace
        self.operator, self.pipeline = _operator_for(
            self.name, tuple(trace.names), tuple(trace.inputs), self.results
        )
        self._kinds = [(place, _kind_of(trace.arrays[place])) for place in sources]
        return self

    def description(self, checks_first: bool) -> Description:
        layouts = [value.layout for value in self.trace.inputs]
        return self.operator.describe(layouts, checks_first=checks_first)

    def repeated(self, given: tuple[Any, ...]) -> tuple[Any, Any] | None:
        """The inputs and words of a call with these arguments, if its run would be the same."""
        if self.match is None or (found := self.match(given)) is None:
            return None
        for place, kind in self._kinds:
            if _kind_of(found[0][place]) != kind:
                return None
        return found

    def release_arrays(self) -> None:
        """A recording that is kept must not keep the caller's arrays alive."""
        self.trace.originals.clear()
        for place, _ in self._kinds:
            self.trace.arrays[place] = None

    def flat_call(self, inputs: Sequence[Any], words: Sequence[int], out: Any) -> FlatCall:
        wrap = self.wrap
        if wrap and type(out) is self.form.kind:
            wrap, outs = partial(lambda whole, _: whole, out), self.form.arrays_in(out)
            out = tuple(outs) if len(outs) > 1 else outs[0]
        elif wrap and len(self.results) == 1 and isinstance(out, tuple | list) and len(out) == 1:
            (out,) = out
        noise = self.trace.noise
        per_call = {"seed": noise.seed, "words": partial(noise.filled, words)}
        named = dict(zip(self.operator.inputs, inputs, strict=True))
        return FlatCall(named, {"checks_first": out is not None}, out, wrap, per_call, self)


def _kind_of(array: Any) -> tuple[Any, ...]:
    try:
        return type(array), array.shape, array.dtype
    except (AttributeError, RuntimeError):  # It is no array, or is a nested tensor.
        return ()


@lru_cache(maxsize=CACHED_CALLS)
def _operator_for(
    name: str,
    names: tuple[str, ...],
    inputs: tuple[TracedValue, ...],
    results: tuple[TracedValue, ...],
) -> tuple[Declaration, Pipeline]:
    pipeline = pipeline_of(inputs, results)

    def describe(*, checks_first: bool, **layouts: Any) -> Description:
        return replace(pipeline, checks_first=checks_first).simplest(len(inputs))

    return with_dispatcher(Declaration(name, _OPTIONS, names, describe, _PER_CALL)), pipeline


def record(
    function: Callable[..., Any],
    names: Sequence[str],
    arguments: Sequence[Any],
    keywords: Mapping[str, Any],
    is_trial: bool = True,
    first_mode: RunMode = RunMode.TRACING_TABLES,
    opened: frozenset[str] = frozenset(),
    labelled: Sequence[tuple[int, type]] = (),
) -> Recording:
    """`names` are those of the function's positional parameters. A trial changes no argument.

    With `opened`, which is as in a `Scope`, only the first mode is tried. `labelled` has the
    place and the class of each argument that was xarray's before it was unwrapped.
    """
    given, count = [*arguments, *keywords.values()], len(arguments)
    labels = [*argument_names(names, count), *keywords]
    name = getattr(function, "__name__", "function")

    def run(trace: Trace, mode: RunMode, callee: Any, values: Sequence[Any]) -> Recording:
        TRACE.set(trace)
        for place, kind in labelled:
            values[place].dialect_class = kind
        try:
            returned = callee(*values[:count], **dict(zip(keywords, values[count:], strict=True)))
        except Exception as error:
            raise trace.refusal or error from error.__cause__
        if trace.refusal is not None:
            raise trace.refusal
        return Recording(trace, returned, name, mode)

    # A run has a context of its own, so that no Ctrl-C can leave `TRACE` set.
    refusal, modes, traced_tables = None, list(RunMode)[first_mode : RunMode.REAL], list[int]()
    while modes:
        mode = modes.pop(0)
        trace = RunningTrace(True, mode is RunMode.READING_TABLES, traced_tables)
        scope = Scope(trace, len(given), mode is not RunMode.TRACING_TABLES, opened)
        arrays = _traced_arguments(scope, labels, given)
        try:
            values = [
                arrays[n] if n in arrays else scope.stand_in(x, f"a{n}", labels[n])
                for n, x in enumerate(given)
            ]
            callee = scope.stand_in(function, scope.guards.constant(function), name)
            recording = copy_context().run(run, scope.trace, mode, callee, values)
            scope.finish()
        except (OutOfScope, Exception):
            written = trace.written_table
            if (
                written
                and written not in traced_tables
                and len(traced_tables) < _MOST_TRACED_TABLES
            ):
                # Tracing it may change the numbers of the tables that are made after it.
                traced_tables = [*(number for number in traced_tables if number < written), written]
                modes.insert(0, mode)
                continue
            if opened:
                raise OutOfScope from None
            refusal = None if scope.has_left else scope.trace.refusal
            if refusal and scope.has_stored_a_tracer:
                raise refusal from None
            if refusal and mode is RunMode.TRACING_TABLES:
                continue
            # The later modes differ only in how they treat arrays that are not arguments.
            has_tables = len(scope.sources) > len(arrays) or trace.has_made_an_array
            has_tables |= trace.reads_tables
            if refusal and not has_tables:
                raise refusal from None
            if scope.has_left or not has_tables:
                break  # On the real objects, the function raises its own error if it has one.
        else:
            for effect in [] if is_trial else scope.effects:
                effect()
            recording.numbers, recording.opened = scope.numbers, opened
            return _with_guards(recording, scope, given, len(arrays))

    trace = RunningTrace(defers_draws=is_trial)
    given = [
        x if not is_trial or is_array(x) or is_constant(x) else copy.deepcopy(x) for x in given
    ]
    try:
        recording = _on_real_objects(
            partial(run, trace, RunMode.REAL), trace, function, labels, given
        )
    except Exception as error:
        # The run in a scope takes more, so it got at least as far.
        raise refusal if refusal and error is trace.refusal else error from error.__cause__
    captured = [array for array, _ in trace.originals.values()]
    refuse_unaligned([*trace.arrays, *captured], trace.names + ["a captured array"] * len(captured))
    recording.compares_identities = compares_identities(function)
    return recording.finish({})


def _traced_arguments(scope: Scope, labels: Sequence[str], given: Sequence[Any]) -> dict[int, Any]:
    """They are the first inputs. One `Spec` may stand for several arrays."""
    return {
        number: scope.traced(x, f"a{number}", labels[number], may_repeat=type(x) is not Spec)
        for number, x in enumerate(given)
        if is_array(x)
    }


def _with_guards(recording: Recording, scope: Scope, given: Sequence[Any], count: int) -> Recording:
    """Finishes a run in a scope. The first `count` inputs are arguments."""
    trace, guards = recording.trace, scope.guards
    for draw in trace.noise.fresh:
        if type(seed := draw.arguments["seed"]) is StandIn:
            draw.arguments["seed"] = real_of(seed).value
    has_tables = len(scope.sources) > count
    if has_tables:
        _drop_unused_tables(recording, scope, count)
    refuse_unaligned(trace.arrays, trace.names)
    recording.compares_identities = scope.compares_identities
    for place, number in trace.open_inputs.items():
        if number.guards:
            scope.sources[place] = guards.call(np.array, number.source)
    inputs = [scope.sources.get(n) or guards.constant(x) for n, x in enumerate(trace.arrays)]
    made = [x for n, x in enumerate(trace.arrays) if n not in scope.sources]
    are_plain = all(is_plain_array(x) or type(x) is Spec for x in given if is_array(x))
    if are_plain and not scope.effects and sum(x.nbytes for x in made) <= _MOST_KEPT_BYTES:
        recording.match = guards.compile(inputs, _words_in(guards, recording))
        is_flat = recording.is_tuple or recording.wrap is None
        if is_flat and not (has_tables or scope.reads_state):
            recording.variables = frozenset(scope.names_read)
    return recording.finish(scope.sources)


def _words_in(guards: Guards, recording: Recording) -> str:
    """How the guards compute the words, with all the checks that an open number has escaped."""
    trace = recording.trace
    if not (recording.opened and trace.open_words):
        return guards.constant(recording.words)
    words = list(map(str, recording.words))
    drawn = {place for draw in trace.noise.draws for place, _ in draw.slots}
    for place, (number, format) in trace.open_words.items():
        words[place] = number.source
        if place not in drawn:
            words[place] = guards.call(word_of, guards.constant(format.dtype.type), number.source)
    for draw in trace.noise.draws:
        if any(place in trace.open_words for place, _ in draw.slots):
            # A deferred draw would be given the stream that it had in this run.
            guards.require(str(not any(draw is each for each in trace.noise.deferred)))
            given = sorted((n, words[place]) for place, n in draw.slots)
            checked = guards.call(draw.checked.words, *(word for _, word in given))
            for place, n in draw.slots:
                words[place] = f"{checked}[{n}]"
    seeded = [draw for draws in trace.noise.seeded.values() for draw in draws]
    if len(seeded) > 1 and not drawn.isdisjoint(trace.open_words):
        keys = [
            listed([repr(draw.name), *(words[place] for place, n in draw.slots if n < 2)])
            for draw in seeded
        ]
        guards.require(f"len({{{', '.join(keys)}}}) == {len(keys)}")
    return listed(words)


def _drop_unused_tables(recording: Recording, scope: Scope, arguments: int) -> None:
    """An array that no kernel reads must not make the call lazy, or tie it to a device."""
    trace, used = recording.trace, _used_values(recording.results)
    kept = []
    for place, value in enumerate(trace.inputs):
        if place < arguments or place not in scope.sources or value in used:
            kept.append(place)
        else:
            scope.require_kind(trace.arrays[place], scope.sources[place])
    lists: list[list[Any]] = [trace.inputs, trace.arrays, trace.names]
    for items in lists:
        items[:] = [items[place] for place in kept]
    scope.sources = {
        new: scope.sources[old] for new, old in enumerate(kept) if old in scope.sources
    }
    trace.open_inputs = {kept.index(old): number for old, number in trace.open_inputs.items()}


@lru_cache(maxsize=CACHED_CALLS)
def _used_values(results: tuple[TracedValue, ...]) -> set[TracedValue]:
    return {*results, *(x for call in calls_in_order(results) for x in call.operands)}


def _on_real_objects(
    run: Callable[..., Recording],
    trace: Trace,
    function: Any,
    labels: Sequence[str],
    given: Sequence[Any],
) -> Recording:
    holders = [(holder, holder.copy()) for holder in _holders(function, given)]
    held = [x for _, items in holders for _, x in _entries(items) if is_array(x)]
    tracers: dict[int, Tracer] = {}

    def traced(label: str, array: Any) -> Any:
        if not is_array(array):
            return array
        is_held = any(array is x for x in held)
        if is_held and compares_identities(function):
            raise TypeError(
                f"{label} is also an array that the function holds, which `is` would not see; "
                "pass a copy of it"
            )
        # The function may change an argument through another name, after it has used it.
        is_held = is_held or any(_may_share_memory(array, x) for x in held)
        tracer = Tracer(trace, trace.input(snapshot(array, label) if is_held else array, label))
        tracer = tracer.in_dialect_of(type(array))
        return tracer if type(array) is Spec else tracers.setdefault(id(array), tracer)

    recording = copy_context().run(
        run, with_replacements(function), list(map(traced, labels, given))
    )
    for holder, before in holders:
        for key, item in _entries(holder):
            if type(item) is Tracer and item.run is trace:
                _restore(holder, before, key)
                raise TypeError(
                    f"{recording.name} stores an array that has no values yet, as {key!r}; return "
                    "it, and store it after the call"
                )
    return recording


def _may_share_memory(a: Any, b: Any) -> bool:
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return np.may_share_memory(a, b)
    if all(str(getattr(x, "layout", None)) == "torch.strided" for x in (a, b)):
        return a.untyped_storage() is b.untyped_storage()
    return False


def _holders(function: Any, given: Sequence[Any]) -> Iterator[Any]:
    """The lists and dicts, those of objects too, that lie within two steps of the function."""
    found = [*given, getattr(function, "__self__", None)]
    if type(function := getattr(function, "__func__", function)) is FunctionType:
        names = _names_in(function.__code__)
        variables = {name: function.__globals__.get(name) for name in names}
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        variables |= {name: _contents(cell) for name, cell in cells}
        yield variables
        found += variables.values()
    for _ in range(2):
        objects = (x for x in found if not isinstance(x, ModuleType | FunctionType | type))
        holders = [x if type(x) in (list, dict) else getattr(x, "__dict__", None) for x in objects]
        holders = [x for x in holders if type(x) in (list, dict) and len(x) <= _MOST_SEARCHED_ITEMS]  # type: ignore[arg-type]
        yield from holders
        found = [item for holder in holders for _, item in _entries(holder)]


@lru_cache(maxsize=256)
def _names_in(code: CodeType) -> set[str]:
    return {name for each in nested_code(code) for name in each.co_names}


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # It is not assigned yet.
        return None


def _entries(holder: Any) -> list[tuple[Any, Any]]:
    return list(holder.items() if type(holder) is dict else enumerate(holder))


def _restore(holder: Any, before: Any, key: Any) -> None:
    if type(holder) is list:
        holder[:] = before
    elif key in before:
        holder[key] = before[key]
    else:
        del holder[key]

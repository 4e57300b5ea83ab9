"""One run of a fused function on tracers, and the operator that its trace stands for."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextvars import copy_context
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from lanewise.kernels.descriptions import Description
from lanewise.kernels.layout import Layout
from lanewise.kernels.planner.graph import TracedValue
from lanewise.kernels.planner.joining import pipeline_of
from lanewise.kernels.planner.pipeline import Pipeline, StepRefused
from lanewise.ops.declaration import CheckedCall, Declaration
from lanewise.ops.dispatch import CACHED_CALLS, TRACE, Dispatcher
from lanewise.ops.fusion.trace import Trace
from lanewise.ops.fusion.tracer import Tracer, value_of
from lanewise.runtime.arrays import cause_of_refusal
from lanewise.runtime.libraries import package_of
from lanewise.runtime.libraries.containers import refuse_unaligned
from lanewise.runtime.spec import Spec

_NEVER_ARRAYS = frozenset({int, float, bool, str, tuple, list, type(None)})


class FusedOperator(Declaration):
    """A trace as an operator. It has no options, and its one per-call argument is all its words."""

    is_graph_node = False

    def __init__(self, name: str, inputs: tuple[str, ...], pipeline: Pipeline) -> None:
        self.name, self.inputs, self.options, self.per_call = name, inputs, {}, ("words",)
        self.pipeline, self.description = pipeline, pipeline.simplest(len(inputs))
        self.dispatcher = Dispatcher(self)
        # A plan reaches the declaration and the caches through the function that users call.
        self.function: Any = self
        self.declaration, self.forget = self, self.dispatcher.forget

    def lead(self, inputs: Sequence[Any]) -> int:
        return 0

    def describe(self, layouts: Sequence[Layout], **options: Any) -> Description:
        return self.description

    def check(self, layouts: Sequence[Layout], **options: Any) -> CheckedCall:
        outputs = self.description.outputs(*layouts)
        return CheckedCall(self.description, tuple(layouts), outputs, tuple)


@lru_cache(maxsize=CACHED_CALLS)
def _operator_for(
    name: str,
    names: tuple[str, ...],
    inputs: tuple[TracedValue, ...],
    results: tuple[TracedValue, ...],
    checks_first: bool,
) -> FusedOperator:
    pipeline = replace(pipeline_of(inputs, results), checks_first=checks_first)
    return FusedOperator(name, names, pipeline)


class RunningTrace(Trace):
    def constant(self, array: Any) -> Tracer:
        """A tracer for an array that an operator has made of a number."""
        return Tracer(self, self.input(array, f"number {len(self.arrays)}"))


class Recording(NamedTuple):
    trace: Trace
    results: tuple[TracedValue, ...]
    name: str
    container: type | None
    """The class of the tuple that the function returned, or None if it returned one array."""

    @property
    def has_plain_results(self) -> bool:
        """Whether the function returns them as an operator does: one array, or a tuple of more."""
        return self.container is (tuple if len(self.results) > 1 else None)

    @property
    def is_repeatable(self) -> bool:
        return not (self.trace.originals or self.trace.noise.fresh)

    def operator(self, checks_first: bool) -> FusedOperator:
        names, inputs = tuple(self.trace.names), tuple(self.trace.inputs)
        return _operator_for(self.name, names, inputs, self.results, checks_first)

    def run(self, operator: Callable[[Any], Any], arrays: Sequence[Any], out: Any) -> Any:
        """Calls `operator(out)`, and gives its results in the form that the function gave them."""
        is_single = len(self.results) == 1
        if self.container and is_single and isinstance(out, tuple | list) and len(out) == 1:
            (out,) = out
        try:
            results = operator(out)
        except StepRefused:
            pipeline = self.operator(checks_first=False).pipeline
            raise cause_of_refusal(pipeline, arrays, self.trace.words) from None
        if self.container is None:
            return results
        return tuple.__new__(self.container, [results] if is_single else results)


def is_array(argument: Any) -> bool:
    kind = type(argument)
    if kind is np.ndarray or kind in _NEVER_ARRAYS:
        return kind is np.ndarray
    if issubclass(kind, np.generic):
        return False
    return kind is Spec or hasattr(kind, "__array__") or package_of(argument.__class__) != "numpy"


def record(
    function: Callable[..., Any],
    names: Sequence[str],
    arguments: Sequence[Any],
    keywords: Mapping[str, Any],
) -> Recording:
    """`names` are those of the function's positional parameters."""
    trace, numbers = RunningTrace(), []

    def traced(name: str, argument: Any) -> Any:
        if is_array(argument):
            return Tracer(trace, trace.input(argument, name))
        numbers.append(argument)
        return argument

    if len(arguments) > len(names):
        names = [*names, *(f"argument {n}" for n in range(len(names), len(arguments)))]
    positional = list(map(traced, names, arguments))
    named = {name: traced(name, argument) for name, argument in keywords.items()}
    name = getattr(function, "__name__", "function")

    def run() -> Recording:
        TRACE.set(trace)
        try:
            returned = function(*positional, **named)
        finally:
            if trace.refusal is not None:
                raise trace.refusal
        container = type(returned) if isinstance(returned, tuple) else None
        arrays = returned if container else (returned,)
        if not arrays or not all(map(is_array, arrays)):
            problem = f"{name} must return an array or a tuple of arrays"
            problem += f", not {type(returned).__name__}"
            if container is tuple:
                kinds = ("array" if is_array(each) else type(each).__name__ for each in arrays)
                problem += f"[{', '.join(kinds)}]"
            if len(numbers) == len(arguments) + len(keywords):
                problem += "; none of its arguments is an array"
            raise TypeError(problem)
        return Recording(trace, tuple([value_of(trace, x) for x in arrays]), name, container)

    # In a context of its own, no Ctrl-C can leave `TRACE` set.
    recording = copy_context().run(run)
    captured = [array for array, _ in trace.originals.values()]
    refuse_unaligned([*trace.arrays, *captured], trace.names + ["a captured array"] * len(captured))
    return recording

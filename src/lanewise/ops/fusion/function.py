"""The function that `fuse` returns."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from numpy import ndarray

from lanewise.ops.dispatch import TRACE, is_dynamo_tracing, is_in_torch_graph
from lanewise.ops.fusion.captured import Getter, getters_of, is_constant
from lanewise.ops.fusion.dimensions import Dimensions, refuse_other_dimensions
from lanewise.ops.fusion.names import give_name
from lanewise.ops.fusion.plans import FusedPlan
from lanewise.ops.fusion.recording import Recording, is_array, record
from lanewise.ops.fusion.tracer import Tracer, refuse, value_of
from lanewise.runtime.guards import NativeCall
from lanewise.runtime.libraries.containers import is_labelled
from lanewise.runtime.selection import CHOSEN

_chosen_target = CHOSEN.get

_Picker = Callable[[tuple[Any, ...]], tuple[Any, ...]]


class _Repeat(NamedTuple):
    """The latest call, which can be made again without running the function."""

    form: tuple[Any, ...]
    """The target, whether `out` was left out, how many arguments there were, and the keywords."""
    run: NativeCall
    """It checks the arrays, and that the other arguments and the variables are the same objects."""
    arrays: _Picker
    others: _Picker
    getters: Sequence[Getter]
    expected: tuple[Any, ...]
    constants: tuple[Any, ...]
    words: tuple[int, ...]


def fused(function: Callable[..., Any]) -> Callable[..., Any]:
    if not callable(function) or isinstance(function, type):
        raise TypeError(f"fuse takes a function, not {function!r}")
    signature = inspect.signature(function)
    if "out" in signature.parameters:
        raise TypeError("a fused function must not have the parameter out, which fuse adds")
    parameters = list(signature.parameters.values())
    names = [x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
    caller = _Caller(function, names)

    @functools.wraps(function)
    def call(*arguments: Any, out: Any = None, **keywords: Any) -> Any:
        # Dynamo must not read the compiled entry. Asking it would slow calls on NumPy's arrays.
        is_eager = (arguments and type(arguments[0]) is ndarray) or not is_dynamo_tracing()
        if is_eager and caller.repeat is not None:
            form, run, arrays, others, getters, expected, constants, words = caller.repeat
            if form == (_chosen_target(), out is None, len(arguments), *keywords):
                given = (*arguments, *keywords.values()) if keywords else arguments
                seen = *map(operator.call, getters), *others(given)
                result = run(arrays(given) + constants, out, words, seen, expected)
                if result is not None:
                    return result
        if is_dynamo_tracing() or is_in_torch_graph((*arguments, *keywords.values())):
            from lanewise.ops.fusion import torch_node

            return torch_node.call(name, names, arguments, keywords, out, caller.call)
        return caller.call(arguments, keywords, out)

    name = give_name(call)
    place = sum(each.kind is not each.VAR_KEYWORD for each in parameters)
    parameters.insert(place, inspect.Parameter("out", inspect.Parameter.KEYWORD_ONLY, default=None))
    vars(call).update(
        __signature__=signature.replace(parameters=parameters),
        undecorated=function,
        plan_fused=functools.partial(FusedPlan.of, call, names),
    )
    return call


class _Caller:
    def __init__(self, function: Callable[..., Any], names: Sequence[str]) -> None:
        self._function, self._names = function, names
        self.repeat: _Repeat | None = None
        self._may_repeat = True

    def call(
        self,
        arguments: Sequence[Any],
        keywords: Mapping[str, Any],
        out: Any,
        dimensions: Mapping[int, Dimensions] | None = None,
    ) -> Any:
        """`dimensions` are given if the arrays were taken out of xarray's."""
        if TRACE.get() is not None:
            return self._within_trace(arguments, keywords, out)
        given = (*arguments, *keywords.values())
        if any(map(is_labelled, given)):
            from lanewise.ops.fusion.labelled import call_fused

            return call_fused(self.call, self._names, arguments, keywords, out)
        # The variables are read first, so that one that changes during the run is noticed later.
        getters = self._getters(given)
        variables = tuple(map(operator.call, getters or ()))
        recording = record(self._function, self._names, arguments, keywords)
        if dimensions:
            refuse_other_dimensions(recording, dimensions)
        dispatcher, trace = recording.operator(out is not None).dispatcher, recording.trace
        arrays, words = tuple(trace.arrays), trace.noise.filled(trace.words)
        result = recording.run(lambda out: dispatcher.call(arrays, out, (), (words,)), arrays, out)

        run = dispatcher.entry_for(arrays, out)
        if run and getters is not None and recording.is_repeatable and recording.has_plain_results:
            form = _chosen_target(), out is None, len(arguments), *keywords
            self.repeat = _repeat_of(recording, form, run, given, getters, variables)
        return result

    def _getters(self, given: Sequence[Any]) -> list[Getter] | None:
        if not self._may_repeat or not all(is_array(x) or is_constant(x) for x in given):
            return None
        latest = self.repeat
        if latest and all(map(operator.is_, map(operator.call, latest.getters), latest.expected)):
            return list(latest.getters)
        getters = getters_of(self._function)
        self._may_repeat = getters is not None
        return getters

    def _within_trace(self, arguments: Sequence[Any], keywords: Mapping[str, Any], out: Any) -> Any:
        """A fused function that another one calls becomes part of it."""
        if out is not None:
            refuse("give another fused function an out", "return the result instead")
        trace = TRACE.get()

        def traced(argument: Any) -> Any:
            is_untraced = type(argument) is not Tracer and is_array(argument)
            return Tracer(trace, value_of(trace, argument)) if is_untraced else argument

        named = {name: traced(argument) for name, argument in keywords.items()}
        return self._function(*map(traced, arguments), **named)


def _repeat_of(
    recording: Recording,
    form: tuple[Any, ...],
    run: NativeCall,
    given: tuple[Any, ...],
    getters: Sequence[Getter],
    variables: tuple[Any, ...],
) -> _Repeat:
    are_arrays, trace = tuple(map(is_array, given)), recording.trace
    arrays, others = _picker(are_arrays, True), _picker(are_arrays, False)
    constants, words = tuple(trace.arrays[sum(are_arrays) :]), tuple(trace.words)
    return _Repeat(form, run, arrays, others, getters, variables + others(given), constants, words)


@functools.lru_cache(maxsize=256)
def _picker(flags: tuple[bool, ...], wanted: bool) -> _Picker:
    """Picks the items whose flag is `wanted`. Only a slice makes a tuple of fewer than two."""
    places = [place for place, flag in enumerate(flags) if flag is wanted]
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))

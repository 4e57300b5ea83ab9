"""The function that `fuse` returns, and the recordings that spare it a run."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from numpy import ndarray

from lanewise.kernels.planner.pipeline import StepRefused
from lanewise.ops.declaration import FUSED_FUNCTIONS, Declaration, FlatCall
from lanewise.ops.dispatch import TRACE, CallCache, is_dynamo_tracing, is_in_torch_graph
from lanewise.ops.fusion.recording import Recording, RunMode, record
from lanewise.ops.fusion.scope import call_within_trace
from lanewise.runtime.libraries.containers import is_labelled
from lanewise.runtime.selection import CHOSEN

_KEPT_RECORDINGS = 8

_chosen_target, _running_trace = CHOSEN.get, TRACE.get


def fused(function: Callable[..., Any]) -> Callable[..., Any]:
    if not callable(function) or isinstance(function, type):
        raise TypeError(f"fuse takes a function, not {function!r}")
    signature = inspect.signature(function)
    if "out" in signature.parameters:
        raise TypeError("a fused function must not have the parameter out, which fuse adds")
    parameters = list(signature.parameters.values())
    place = sum(each.kind is not each.VAR_KEYWORD for each in parameters)
    parameters.insert(place, inspect.Parameter("out", inspect.Parameter.KEYWORD_ONLY, default=None))
    caller = _Caller(function, signature.replace(parameters=parameters))
    names = caller.declaration.positional

    @functools.wraps(function)
    def call(*arguments: Any, out: Any = None, **keywords: Any) -> Any:
        # Dynamo must not read the compiled entry. Asking it would slow calls on NumPy's arrays.
        if (arguments and type(arguments[0]) is ndarray) or not is_dynamo_tracing():
            count, keys, match, latest, words, wrap = caller.repeat
            if count == len(arguments) and keys == (*keywords,) and _running_trace() is None:
                inputs = match((*arguments, *keywords.values()) if keywords else arguments)
                if inputs is not None:
                    _, run, expected = latest[out is None]
                    result = run(inputs, out, words, (_chosen_target(), out is not None), expected)
                    if result is not None:
                        return result if wrap is None else wrap(result)
        if is_dynamo_tracing() or is_in_torch_graph((*arguments, *keywords.values())):
            from lanewise.ops import torch_graphs

            return torch_graphs.call_fused(name, names, arguments, keywords, out, caller.call)
        return caller.call(arguments, keywords, out)

    # Only the first top-level function of a name has the same one in every process.
    name = f"{call.__module__}.{call.__qualname__}"
    if "<" in name or name in FUSED_FUNCTIONS:
        name = f"{name} {os.urandom(8).hex()}"
    FUSED_FUNCTIONS[name] = caller.declaration.function = call
    declaration = caller.declaration
    vars(call).update(
        __signature__=declaration.signature, undecorated=function, declaration=declaration
    )
    return call


class _Caller:
    def __init__(self, function: Callable[..., Any], signature: inspect.Signature) -> None:
        name = getattr(function, "__name__", "function")
        self.declaration = Declaration(name, signature, (), flattener=self._flatten)
        self._function = function
        self.repeat: tuple[Any, ...] = (None,) * 6
        """What the next call needs if it is like the latest one, and draws no fresh noise."""
        self._recordings: tuple[tuple[Hashable, Recording], ...] = ()
        """The latest that can be repeated, each with its count of arguments and its keywords."""
        self._modes: CallCache[RunMode] = CallCache()
        """The mode that each kind of call has needed, so that no run is wasted on the others."""

    def call(self, arguments: Sequence[Any], keywords: Mapping[str, Any], out: Any) -> Any:
        if TRACE.get() is not None:
            return call_within_trace(self._function, *arguments, out=out, **keywords)
        if any(map(is_labelled, (*arguments, *keywords.values()))):
            from lanewise.ops.labelled import call_fused

            return call_fused(self.declaration, arguments, keywords, out, self._run)
        return self._run(self._flatten(arguments, {**keywords, "out": out}, is_trial=False))

    def _run(self, call: FlatCall) -> Any:
        try:
            return call.result(call.recording.operator.dispatcher.call_flat(call))
        except StepRefused:
            raise call.recording.cause_of_refusal(list(call.inputs.values())) from None

    def _flatten(
        self, arguments: Sequence[Any], keywords: Mapping[str, Any], is_trial: bool
    ) -> FlatCall:
        keywords = dict(keywords)
        out = keywords.pop("out", None)
        form, given = (len(arguments), (*keywords,)), (*arguments, *keywords.values())
        for its_form, recording in self._recordings:
            if its_form == form and (inputs := recording.inputs_for(given)) is not None:
                break
        else:
            kinds: Any = form, *(x if type(x) in (bool, str) else type(x) for x in given)
            names, mode = (
                self.declaration.positional,
                self._modes.get(kinds, RunMode.TRACING_TABLES),
            )
            recording = record(self._function, names, arguments, keywords, is_trial, mode)
            inputs = tuple(recording.trace.arrays)
            if not is_trial:
                self._modes.put(kinds, recording.mode)
            if recording.match is None:
                return recording.flat_call(inputs, out)
            recording.release_arrays()
            self._recordings = (form, recording), *self._recordings[: _KEPT_RECORDINGS - 1]
        if not recording.trace.noise.fresh:
            latest = recording.operator.dispatcher.latest
            self.repeat = *form, recording.match, latest, recording.words, recording.wrap
        return recording.flat_call(inputs, out)

"""`fuse`, the function that it returns, and the recordings that spare it a run."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from numpy import ndarray

from lanewise.kernels.planner.pipeline import StepRefused
from lanewise.ops.declaration import FUSED_FUNCTIONS, Declaration, FlatCall
from lanewise.ops.dispatch import TRACE, CallCache, is_dynamo_tracing, is_in_torch_graph
from lanewise.ops.fusion.recording import Recording, RunMode, record
from lanewise.ops.fusion.scope import OutOfScope, call_within_trace, is_same
from lanewise.runtime.arrays import cause_of_refusal
from lanewise.runtime.libraries.containers import is_labelled
from lanewise.runtime.selection import CHOSEN

_KEPT_RECORDINGS = 8

_chosen_target, _running_trace = CHOSEN.get, TRACE.get


class _Form(NamedTuple):
    """How a call's arguments are given."""

    positional: int
    keywords: tuple[str, ...]
    labelled: tuple[tuple[int, type], ...]
    """As in `record`."""


def fuse(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes an operator of a function that is written with NumPy and Lanewise's operators.

    The operator gives the function's bits in as few passes over memory as it can, and takes `out`.
    Arguments that are arrays may come from any library. A new value of a number compiles nothing.

    Inside, arrays take Python's operators, `astype`, Lanewise's operators and NumPy's elementwise
    functions, such as `where`, `clip`, `maximum`, `sqrt` and `exp`. Anything else is a TypeError.
    """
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
            count, keys, match, latest, wrap = caller.repeat
            if count == len(arguments) and keys == (*keywords,) and _running_trace() is None:
                found = match((*arguments, *keywords.values()) if keywords else arguments)
                if found is not None:
                    inputs, words = found
                    run, expected = latest[out is None]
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
        self.repeat: tuple[Any, ...] = (None,) * 5
        """What the next call needs if it is like the latest one, and draws no fresh noise."""
        self._recordings: tuple[tuple[_Form, Recording], ...] = ()
        """The latest that can be repeated, each with the form of its call."""
        self._modes: CallCache[RunMode] = CallCache()
        """The mode that each kind of call has needed, so that no run is wasted on the others."""
        self._unopened: CallCache[bool] = CallCache()
        """The sets of numbers that could not be left open."""

    def call(self, arguments: Sequence[Any], keywords: Mapping[str, Any], out: Any) -> Any:
        if TRACE.get() is not None:
            return call_within_trace(self._function, *arguments, out=out, **keywords)
        if any(map(is_labelled, (*arguments, *keywords.values()))):
            from lanewise.ops.labelled import call_fused

            given = enumerate((*arguments, *keywords.values()))
            labelled = tuple((place, type(x)) for place, x in given if is_labelled(x))
            flatten = functools.partial(self._flatten, is_trial=False, labelled=labelled)
            return call_fused(self.declaration, arguments, keywords, out, flatten, self._run)
        return self._run(self._flatten(arguments, {**keywords, "out": out}, is_trial=False))

    def _run(self, call: FlatCall) -> Any:
        try:
            return call.result(call.recording.operator.dispatcher.call_flat(call))
        except StepRefused:
            (words,), inputs = call.per_call["words"].args, list(call.inputs.values())
            raise cause_of_refusal(call.recording.pipeline, inputs, words) from None

    def _flatten(
        self,
        arguments: Sequence[Any],
        keywords: Mapping[str, Any],
        is_trial: bool,
        labelled: tuple[tuple[int, type], ...] = (),
    ) -> FlatCall:
        keywords = dict(keywords)
        out = keywords.pop("out", None)
        form = _Form(len(arguments), (*keywords,), labelled)
        given = *arguments, *keywords.values()
        for its_form, recording in self._recordings:
            if its_form == form and (found := recording.repeated(given)) is not None:
                break
        else:
            recording = self._record(arguments, keywords, form, is_trial)
            found = tuple(recording.trace.arrays), recording.words
            if recording.match is None:
                return recording.flat_call(found[0], found[1], out)
            if not is_trial:
                recording = self._with_open_numbers(recording, arguments, keywords, form)
            recording.release_arrays()
            self._recordings = (form, recording), *self._recordings[: _KEPT_RECORDINGS - 1]
        if not (recording.trace.noise.fresh or labelled):
            latest = recording.operator.dispatcher.latest
            self.repeat = form.positional, form.keywords, recording.match, latest, recording.wrap
        return recording.flat_call(found[0], found[1], out)

    def _record(
        self, arguments: Sequence[Any], keywords: Mapping[str, Any], form: _Form, is_trial: bool
    ) -> Recording:
        given = *arguments, *keywords.values()
        kinds: Any = form, *[x if type(x) in (bool, str) else type(x) for x in given]
        names, mode = self.declaration.positional, self._modes.get(kinds, RunMode.TRACING_TABLES)
        recording = record(
            self._function, names, arguments, keywords, is_trial, mode, labelled=form.labelled
        )
        if recording.mode is not mode and not is_trial:
            self._modes.put(kinds, recording.mode)
        return recording

    def _with_open_numbers(
        self, closed: Recording, arguments: Sequence[Any], keywords: Mapping[str, Any], form: _Form
    ) -> Recording:
        """A recording that serves any values of the numbers that have changed, if one can."""
        earlier = next((each for its_form, each in self._recordings if its_form == form), None)
        if earlier is None:
            return closed
        opened = earlier.opened.union(
            name
            for name, number in closed.numbers.items()
            if not is_same(number, earlier.numbers.get(name, number))
        )
        if not opened or self._unopened.get(key := (closed.operator, opened)):
            return closed
        names = self.declaration.positional
        with contextlib.suppress(OutOfScope):
            general = record(
                self._function, names, arguments, keywords, True, closed.mode, opened, form.labelled
            )
            # An open number is not quite a number, so the two runs must be seen to agree.
            found = general.repeated((*arguments, *keywords.values()))
            if found and found[1] == closed.words and general.operator is closed.operator:
                return general
        self._unopened.put(key, True)
        return closed

"""Declaring an operator, and finding the operators that have been declared."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections import UserDict
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, cast

import numpy as np

from lanewise.kernels.descriptions import Description
from lanewise.ops import BUILT_IN
from lanewise.ops.declaration import (
    NO_PER_CALL,
    AxisNames,
    Declaration,
    FlatCall,
    PerCallArguments,
    SpecialCase,
)
from lanewise.ops.dispatch import TRACE, Dispatcher, is_dynamo_tracing, is_in_torch_graph
from lanewise.ops.noise import fresh_seed
from lanewise.runtime.selection import CHOSEN
from lanewise.system.shield import import_module

Arguments = ParamSpec("Arguments")


class _Registry(UserDict[str, Declaration]):
    """The operators by name. The built-in ones are imported when it is first read."""

    def __init__(self) -> None:
        self._declared: dict[str, Declaration] = {}
        self._is_complete = False

    @property
    def data(self) -> dict[str, Declaration]:  # type: ignore[override]
        if not self._is_complete:
            modules = [vars(import_module(name)).values() for name in BUILT_IN]
            found = (operator_of(value) for values in modules for value in values)
            built_in = {
                each.name: each for each in found if each and self._declared.get(each.name) is each
            }
            self._declared, self._is_complete = built_in | self._declared, True
        return self._declared

    def add(self, declaration: Declaration) -> None:
        """A built-in operator keeps its name. Another keeps it until its file is run again."""
        module, known = declaration.function.__module__, self._declared.get(declaration.name)
        if known is None or module in (*BUILT_IN, known.function.__module__):
            self._declared[declaration.name] = declaration


OPERATORS = _Registry()

# The helpers are in a closure, because torch.compile takes globals to be those of a real module.
_SOURCE = """
def make({helpers}):
    def operator{signature}:
        if _no_more is not ...:
            _signature.bind({positional} _no_more)
        {special_case}
        {typing}
        if _type({first}) is _ndarray or not _is_dynamo_tracing():
            {conversions}
            {seeding}
            if {are_words_valid}:
                _entry, _expected = _latest[1] if out is None else _latest[0]
                _given = _chosen_target(), {options}
                _result = _entry(({inputs}), out, ({per_call}), _given, _expected)
                if _result is not None:
                    return _result
        if _type({first}) is _ndarray:
            return _dispatcher.call(({inputs}), out, ({options}), ({per_call}))
        return _call_or_add_node(({inputs}), out, ({options}), ({per_call}))
    return operator
"""
_CONVERSION = "if _type({0}) in _numbers: {0} = _array({0})"
_SPECIAL_CASE = "if {0} is not None and isinstance({0}, str) and {0} == {1!r}: return _special({2})"
_TYPING = "if dtype is None and not {0} is _ndarray: dtype = _usual_dtype({1})"
# A fused function must see every draw, even one whose arrays it made itself.
_SEEDING = """\
if seed is None and _type({0}) is _ndarray and _trace() is None and not _is_dynamo_tracing():
                seed = _fresh_seed(None, ({1}))"""
_ARE_WORDS_VALID = (
    "_type(seed) is _type(stream) is _type(offset) is int and _trace() is None "
    "and 0 <= seed < 2**64 and 0 <= stream < 2**32 and 0 <= offset < 2**63"
)


def declare(
    *inputs: str,
    per_call: PerCallArguments = NO_PER_CALL,
    axis_names: AxisNames | None = None,
    shape_options: tuple[str, ...] = (),
    from_number: Callable[[Any], Any] = np.array,
    usual_dtype: Callable[..., str | None] | None = None,
    special_case: SpecialCase | None = None,
    is_listed: bool = True,
) -> Callable[[Callable[Arguments, Description]], Callable[Arguments, Any]]:
    """Turns a function that describes a call into the operator that users call.

    The function's signature is the operator's. It is run with a `Layout` for each of `inputs`
    and with the options, which it checks. It never sees `out` or the `per_call` arguments.

    An exported C function takes one extent for each of the `axis_names`. They replace the
    `shape_options`, such as `axis`, which therefore cannot be built in. `from_number` makes an
    array of a Python number that is given as an input. That array's layout no longer shows that it
    was a number, so `usual_dtype` sees the inputs first, and gives what `dtype=None` stands for.
    The operator of a `special_case` is not itself listed among the `OPERATORS`.
    """

    def decorate(describe: Callable[Arguments, Description]) -> Callable[Arguments, Any]:
        name, signature = describe.__name__, inspect.signature(describe)
        wanted = *inputs, *per_call.formats, "out"
        if missing := [each for each in wanted if each not in signature.parameters]:
            raise TypeError(f"{name} must have the parameters {', '.join(missing)}")
        details = per_call, axis_names, shape_options, from_number, usual_dtype
        declaration = with_dispatcher(Declaration(name, signature, inputs, describe, *details))
        declaration.special_case = special_case
        return _publish(declaration, _public_function(declaration), describe, is_listed)

    return decorate


def declare_structured(
    *inputs: str, optional: tuple[str, ...] = (), describe: Callable[..., Description]
) -> Callable[[Callable[Arguments, FlatCall]], Callable[Arguments, Any]]:
    """Turns a function that flattens a call into the operator that users call.

    The function's signature is the operator's. `inputs` and `optional` name its parameters that
    hold arrays. `describe` is as the function given to `declare`, but for the flat call: it takes
    the inputs, of which the optional ones default to None, and then the options as keywords.
    """

    def decorate(flatten: Callable[Arguments, FlatCall]) -> Callable[Arguments, Any]:
        def flattener(arguments: Any, keywords: Any, is_trial: bool) -> FlatCall:
            return flatten(*arguments, **keywords)

        name, signature = flatten.__name__, inspect.signature(flatten)
        declaration = Declaration(name, signature, inputs, optional=optional, flattener=flattener)
        parameters = inspect.signature(describe).parameters.values()
        options = inspect.Signature([x for x in parameters if x.kind is x.KEYWORD_ONLY])
        arrays = [x for x in parameters if x.kind is not x.KEYWORD_ONLY]
        choices = [[(x.name,)] if x.default is x.empty else [(), (x.name,)] for x in arrays]
        for chosen in itertools.product(*choices):
            flat = Declaration(name, options, sum(chosen, ()), describe)
            declaration.variants[flat.inputs] = with_dispatcher(flat)

        def operator(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Any:
            call = flatten(*arguments, **keywords)
            if is_in_torch_graph(tuple(call.inputs.values())):
                from lanewise.ops import torch_graphs

                results = torch_graphs.call(declaration, call)
            else:
                results = declaration.variants[tuple(call.inputs)].dispatcher.call_flat(call)
            return call.result(results, keywords.get("out"))

        return _publish(declaration, operator, flatten)

    return decorate


def with_dispatcher(flat: Declaration) -> Declaration:
    flat.dispatcher = Dispatcher(flat)
    return flat


def _publish(
    declaration: Declaration, function: Any, declared: Any, is_listed: bool = True
) -> Callable[..., Any]:
    functools.update_wrapper(function, declared)
    # The operator returns arrays, whatever the declared function does.
    function.__annotations__ = declared.__annotations__ | {"return": Any}
    function.__signature__ = declaration.signature.replace(return_annotation="Any")
    function.declaration, declaration.function = declaration, function
    if is_listed:
        OPERATORS.add(declaration)
    return cast(Callable[..., Any], function)


def operator_of(function: object) -> Declaration | None:
    """The declaration of an operator that is not a fused function."""
    declaration = getattr(function, "declaration", None)
    is_operator = isinstance(declaration, Declaration) and declaration.function is function
    return declaration if is_operator and not is_fused(function) else None


def is_fused(function: Any) -> bool:
    """Whether `fuse` made it. A wrapper around such a function has copies of its attributes."""
    return getattr(function, "undecorated", None) is getattr(function, "__wrapped__", False)


def _call_or_add_node(
    declaration: Declaration, inputs: Any, out: Any, options: Any, per_call: Any
) -> Any:
    if not is_in_torch_graph(inputs):
        return declaration.dispatcher.call(inputs, out, options, per_call)
    # Dynamo can follow an import statement, but not `importlib`.
    from lanewise.ops import torch_graphs

    return torch_graphs.call(declaration, declaration.flat_call(inputs, out, options, per_call))


def _public_function(declaration: Declaration) -> Any:
    """A function with the declared signature, which sorts its arguments for the dispatcher.

    It is written as source text, as `dataclasses` writes `__init__`, because `Signature.bind`,
    or even one more Python frame, takes longer than a small kernel. So does finding the defaults
    of keyword-only parameters. Here they follow `_no_more`, which catches one that is positional.
    """
    parameters = list(declaration.signature.parameters.values())
    no_more = inspect.Parameter("_no_more", inspect.Parameter.POSITIONAL_OR_KEYWORD, default=...)
    positional = parameters[: len(declaration.positional)]
    keywords = parameters[len(positional) :]
    optional = [x.replace(kind=no_more.kind) for x in keywords if x.default is not x.empty]
    required = [x for x in keywords if x.default is x.empty]
    own = [*positional, no_more, *optional, *required]
    first, *others = inputs = declaration.inputs
    is_seeded = "seed" in declaration.per_call
    dispatcher, case = declaration.dispatcher, declaration.special_case
    forwarded = _listed(f"{each.name}={each.name}" for each in parameters)
    helpers = {
        "_dispatcher": dispatcher,
        "_latest": dispatcher.latest,
        "_array": dispatcher.number_as_input,
        "_signature": declaration.signature,
        "_usual_dtype": declaration.usual_dtype,
        "_special": case and case.function,
        "_chosen_target": CHOSEN.get,
        "_trace": TRACE.get,
        "_fresh_seed": fresh_seed,
        "_type": type,
        "_ndarray": np.ndarray,
        "_numbers": {int, float},
        "_is_dynamo_tracing": is_dynamo_tracing,
        "_call_or_add_node": functools.partial(_call_or_add_node, declaration),
    }
    types = " is ".join(f"_type({name})" for name in inputs)
    source = _SOURCE.format(
        helpers=_listed(helpers),
        signature=inspect.Signature([inspect.Parameter(x.name, x.kind) for x in own]),
        positional=_listed(declaration.positional),
        first=first,
        special_case=_SPECIAL_CASE.format(case.option, case.value, forwarded) if case else "",
        typing=_TYPING.format(types, _listed(inputs)) if declaration.usual_dtype else "",
        conversions="\n            ".join(map(_CONVERSION.format, inputs if is_seeded else others)),
        seeding=_SEEDING.format(first, _listed(inputs)) if is_seeded else "",
        are_words_valid=_ARE_WORDS_VALID if is_seeded else not declaration.per_call,
        inputs=_listed(inputs),
        options=_listed(declaration.options),
        per_call=_listed(declaration.per_call),
    )
    names: dict[str, Any] = {"__name__": __name__}
    exec(source, names)
    function = names["make"](**helpers)
    function.__defaults__ = tuple(x.default for x in own if x.default is not x.empty)
    return function


def _listed(names: Iterable[str]) -> str:
    return "".join(f"{name}, " for name in names)

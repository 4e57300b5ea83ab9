"""Declaring an operator, and finding the operators that have been declared."""

from __future__ import annotations

import functools
import inspect
from collections import UserDict
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec

import numpy as np

from lanewise.kernels.descriptions import Description
from lanewise.ops import BUILT_IN
from lanewise.ops.declaration import NO_PER_CALL, AxisNames, Declaration, PerCallArguments
from lanewise.ops.dispatch import Dispatcher, is_dynamo_tracing
from lanewise.runtime.selection import CHOSEN
from lanewise.targets.shield import import_module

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
def make(
    _dispatcher, _array, _chosen_target, _type, _ndarray, _numbers, _is_dynamo_tracing, _usual_dtype
):
    def operator{signature}:
        {typing}
        if _type({first}) is _ndarray or not _is_dynamo_tracing():
            {conversions}
            _run, _expected = _dispatcher.latest
            _given = _chosen_target(), out is None, {options}
            _result = _run(({inputs}), out, ({per_call}), _given, _expected)
            if _result is not None:
                return _result
        return _dispatcher.call(({inputs}), out, ({options}), ({per_call}))
    return operator
"""
_CONVERSION = "if _type({0}) in _numbers: {0} = _array({0})"
_TYPING = "if dtype is None: dtype = _usual_dtype({0})"


def declare(
    *inputs: str,
    per_call: PerCallArguments = NO_PER_CALL,
    axis_names: AxisNames | None = None,
    shape_options: tuple[str, ...] = (),
    from_number: Callable[[Any], Any] = np.array,
    usual_dtype: Callable[..., str | None] | None = None,
) -> Callable[[Callable[Arguments, Description]], Callable[Arguments, Any]]:
    """Turns a function that describes a call into the operator that users call.

    The function's signature is the operator's. It is run with a `Layout` for each of `inputs`
    and with the options, which it checks. It never sees `out` or the `per_call` arguments.

    An exported C function takes one extent for each of the `axis_names`. They replace the
    `shape_options`, such as `axis`, which therefore cannot be built in. `from_number` makes an
    array of a Python number that is given as an input. That array's layout no longer shows that it
    was a number, so `usual_dtype` sees the inputs first, and gives what `dtype=None` stands for.
    """

    def decorate(describe: Callable[Arguments, Description]) -> Callable[Arguments, Any]:
        declaration = Declaration(describe, inputs, per_call, axis_names, shape_options)
        declaration.usual_dtype = usual_dtype
        function = functools.update_wrapper(make_operator(declaration, from_number), describe)
        # The operator returns arrays, and not the description.
        function.__annotations__ = describe.__annotations__ | {"return": Any}
        OPERATORS.add(declaration)
        return function

    return decorate


def make_operator(declaration: Declaration, from_number: Callable[[Any], Any] = np.array) -> Any:
    """The function that runs a declaration. It is not listed among the `OPERATORS`."""
    dispatcher = Dispatcher(declaration, from_number)
    function = _public_function(declaration, dispatcher)
    function.__name__, function.forget = declaration.name, dispatcher.forget
    function.__signature__ = declaration.signature.replace(return_annotation="Any")
    function.declaration, declaration.function = declaration, function
    return function


def operator_of(function: object) -> Declaration | None:
    declaration = getattr(function, "declaration", None)
    is_operator = isinstance(declaration, Declaration) and declaration.function is function
    return declaration if is_operator else None


def is_fused(function: Any) -> bool:
    """Whether `fuse` made it. A wrapper around such a function has copies of its attributes."""
    return getattr(function, "undecorated", None) is getattr(function, "__wrapped__", False)


def _public_function(declaration: Declaration, dispatcher: Dispatcher) -> Any:
    """A function with the declared signature, which sorts its arguments for the dispatcher.

    It is written as source text, as `dataclasses` writes `__init__`, because `Signature.bind`,
    or even one more Python frame, takes longer than a small kernel.
    """
    parameters = declaration.signature.parameters.values()
    bare = inspect.Signature(
        [each.replace(annotation=each.empty, default=each.empty) for each in parameters]
    )
    first, *others = declaration.inputs
    source = _SOURCE.format(
        signature=bare,
        first=first,
        typing=_TYPING.format(_listed(declaration.inputs)) if declaration.usual_dtype else "",
        conversions="\n            ".join(map(_CONVERSION.format, others)),
        inputs=_listed(declaration.inputs),
        options=_listed(declaration.options),
        per_call=_listed(declaration.per_call),
    )
    names: dict[str, Any] = {"__name__": __name__}
    exec(source, names)
    helpers = dispatcher.number_as_input, CHOSEN.get, type, np.ndarray, {int, float}
    function = names["make"](dispatcher, *helpers, is_dynamo_tracing, declaration.usual_dtype)
    defaulted = [each for each in parameters if each.default is not each.empty]
    function.__defaults__ = tuple(x.default for x in defaulted if x.kind is not x.KEYWORD_ONLY)
    function.__kwdefaults__ = {x.name: x.default for x in defaulted if x.kind is x.KEYWORD_ONLY}
    return function


def _listed(names: Iterable[str]) -> str:
    return "".join(f"{name}, " for name in names)

"""A user's Python function on NumPy arrays or PyTorch tensors."""

from __future__ import annotations

import importlib
import importlib.util
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from lanewise.formats import format_of
from lanewise.ops.registry import OPERATORS
from lanewise.peers.arrays import KINDS, DeviceCopy
from lanewise.peers.base import (
    Array,
    Call,
    Implementation,
    NoParameter,
    NotAnArray,
    NotCovered,
    Prepared,
    Result,
    WroteOutside,
    as_tuple,
)
from lanewise.peers.loading import resolve
from lanewise.peers.own import lanewise
from lanewise.peers.quantizers import QuantizerCall, is_ragged

_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
# A parameter with one of these names is never meant for an optional array.
_NOT_ARRAYS = ("out", "axis", "dim", "eps", "epsilon")


class UserFunction(Implementation):
    """It is passed the options that it accepts. Those in `fixed` are built into it."""

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        fixed: Mapping[str, Any],
        arrays: str,
        assumed: Collection[str] = (),
    ) -> None:
        if not callable(function):
            raise TypeError(f"{name} must be a function, not a {type(function).__name__}")
        if isinstance(function, type) and not issubclass(function, np.generic):
            raise ValueError(f"{name} is a class; name a function, or an instance of the class")
        if arrays not in KINDS:
            raise ValueError(f"arrays={arrays!r} must be one of {', '.join(KINDS)}")
        self.name = name
        self.device = "cuda" if arrays == "torch:cuda" else "cpu"
        self.function = function
        self._fixed = fixed
        self._unneeded = {"seed", *assumed}
        self._kind = KINDS[arrays]
        self._library = importlib.import_module(self._kind.library)
        self._signature = _signature_of(function)
        parameters = self._signature.parameters.values()
        self._accepts_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
        self._named = {each.name: each for each in parameters if each.kind in _NAMED}
        self.takes_out = "out" in self._named
        self._array_parameters = [each for each in parameters if _may_be_array(each)]
        self.least_arrays = sum(each.default is each.empty for each in self._array_parameters)
        if not any(each.kind is each.VAR_POSITIONAL for each in parameters):
            self.most_arrays = len(self._array_parameters)

    def prepare(self, call: Call) -> Prepared:
        bare = self.bind(call)

        def run() -> Any:
            try:
                return bare.run()
            except NotImplementedError as error:
                raise NotCovered(str(error) or "it raises NotImplementedError") from error
            except Exception as error:
                if _is_quantizer(call) and is_ragged(call):
                    # Most quantizers take only whole blocks, and say so with any error at hand.
                    reason = f"it raises {type(error).__name__} for a partial block or an odd row"
                    raise NotCovered(reason) from error
                raise

        return replace(bare, run=run)

    def ways(self, call: Call) -> Iterator[Prepared]:
        """One guarded run shows that it covers the call, so that the timed runs need no guard."""
        self.prepare(call).run()
        yield self.bind(call)

    def bind(self, call: Call) -> Prepared:
        takes_views = call.signature is not None and self._kind.shares_memory
        if not (takes_views or all(array.flags.c_contiguous for array in call.arrays)):
            raise NotCovered("a function takes contiguous arrays")
        if _is_quantizer(call):
            quantizer = QuantizerCall(call, self._kind, self._signature, self._fixed)
            return Prepared(quantizer.bind(self.function), quantizer.collect)
        options = self._options_for(call)
        out = allocate_output(call) if call.out is None and self._requires("out") else call.out
        outs = () if out is None else as_tuple(out)
        hosts = {id(array): array for array in (*call.arrays, *outs)}
        copies: dict[int, DeviceCopy] = {}
        if self._kind.shares_memory:
            wrapped = {key: self._kind.wrap(array) for key, array in hosts.items()}
        else:
            copies = {key: DeviceCopy(self._kind, array) for key, array in hosts.items()}
            wrapped = {key: copy.array for key, copy in copies.items()}
        arrays, keywords = self._arrange(call, [wrapped[id(array)] for array in call.arrays])
        options |= keywords
        if outs:
            given = tuple(wrapped[id(array)] for array in outs)
            options["out"] = given if isinstance(out, tuple) else given[0]
        try:
            self._signature.bind(*arrays, **options)
        except TypeError as error:
            raise NotCovered(f"its parameters do not fit {call.operator}: {error}") from error

        def collect(result: Any) -> Result:
            # What it did to its arguments on a device must show in the caller's arrays.
            for number, offset in enumerate([copy.copy_back() for copy in copies.values()]):
                if offset is not None:
                    raise WroteOutside(number, offset)
            if out is not None:
                return out
            if type(result) in (bool, int, float):
                return _as_element(result, call.arrays[0])
            for part in as_tuple(result):
                if not (hasattr(part, "dtype") or (self._library is np and type(part) is list)):
                    raise NotAnArray("None" if part is None else f"a {type(part).__name__}")
            return self._kind.collect(result)

        return Prepared(partial(self.function, *arrays, **options), collect)

    def _arrange(self, call: Call, arrays: list[Any]) -> tuple[list[Any], dict[str, Any]]:
        """The positional and keyword arguments that hand over these arrays.

        An optional array goes to the parameter of its name, or else to the one in its place.
        """
        if call.signature is None or not call.signature.optional:
            return arrays, {}
        given = dict(zip(call.signature.given, arrays, strict=True))
        names = list(call.signature.shapes)
        count = len(names) - len(call.signature.optional)
        places = (each.name for each in self._array_parameters[count:])
        parameters = dict(zip(call.signature.optional, places, strict=False))
        parameters |= {name: name for name in call.signature.optional if name in self._named}
        keywords = {parameters.get(name): given[name] for name in names[count:] if name in given}
        if keywords.keys() <= self._named.keys():
            return arrays[:count], {str(name): array for name, array in keywords.items()}
        if len(arrays) > self.most_arrays:
            raise NotCovered(f"it takes no {' and '.join(call.signature.given[count:])}")
        last = names.index(call.signature.given[-1])
        return [given.get(name) for name in names[: last + 1]], {}

    def _requires(self, name: str) -> bool:
        return name in self._named and self._named[name].default is inspect.Parameter.empty

    def _options_for(self, call: Call) -> dict[str, Any]:
        defaults = defaults_of(call)
        options = {}
        for name, value in {**defaults, **call.options}.items():
            if name in self._fixed and not self._requires(name):
                continue
            if name in self._named:
                # An absent clamp or axis is left to the function's own way of saying so.
                if value is not None or name in call.options or self._requires(name):
                    options[name] = value
            elif self._accepts_any:
                if name in call.options:
                    options[name] = value
            elif name not in self._unneeded and not (
                name in defaults and is_default(value, defaults[name])
            ):
                raise NoParameter(name)
        if "dtype" in options:
            format = format_of(options["dtype"])
            if self._library is not np and not hasattr(self._library, format.name):
                raise NotCovered(f"{self._kind.library} has no {format}")
            is_numpy = self._library is np
            options["dtype"] = format.dtype if is_numpy else getattr(self._library, format.name)
        return options


def _is_quantizer(call: Call) -> bool:
    """A user's own operator may share the name, and nothing else."""
    return call.signature is None and call.operator in QuantizerCall.operators


def _may_be_array(parameter: inspect.Parameter) -> bool:
    is_single = parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    has_no_value = parameter.default is parameter.empty or parameter.default is None
    return is_single and has_no_value and parameter.name not in _NOT_ARRAYS


def _signature_of(function: Callable[..., Any]) -> inspect.Signature:
    # A ufunc lists `dtype` and `out` with meanings of its own, and some builtins list nothing.
    try:
        if not isinstance(function, np.ufunc):
            return inspect.signature(function)
    except ValueError:
        pass
    return inspect.signature(lambda *arrays: None)


def _as_element(number: float, x: Array) -> Array:
    """A Python number has no width, so it takes the input's type if that holds it."""
    plain = np.asarray(number)
    narrowed = plain.astype(x.dtype)
    return narrowed if narrowed.item() == number or number != number else plain


def defaults_of(call: Call) -> dict[str, Any]:
    """What each option means for this call when it is left out."""
    if call.signature is not None or call.operator not in OPERATORS:
        return {}
    declaration = OPERATORS[call.operator]
    parameters = inspect.signature(declaration.function).parameters
    defaults = {
        name: parameter.default
        for name, parameter in parameters.items()
        if parameter.default is not parameter.empty and name not in ("out", *declaration.inputs)
    }
    if "stride" in defaults and call.options.get("size") != "global":
        defaults["stride"] = call.options.get("size")
    if "rounding" in defaults:
        result = format_of(call.options.get("dtype", call.arrays[0].dtype))
        if "dtype" in call.options:  # It converts to another type.
            defaults["rounding"] = "toward_zero" if result.is_integer else "nearest_even"
        elif result.is_integer and call.options.get("arithmetic") is None:
            defaults["rounding"] = "nearest_away"
    return defaults


def is_default(value: Any, default: Any) -> bool:
    """An int stands for itself on every axis, so (1, 1) is the default dilation."""
    if isinstance(value, tuple | list) and isinstance(default, int):
        return all(is_default(item, default) for item in value)
    return bool(value == default)


def allocate_output(call: Call) -> Result:
    function = OPERATORS[call.operator].function
    out: Result = lanewise.plan(function, *call.arrays, **call.options).allocate()
    return out


def load(
    reference: str, fixed: Mapping[str, Any], arrays: str, assumed: Collection[str]
) -> UserFunction:
    return UserFunction(resolve(reference), reference, fixed, arrays, assumed)

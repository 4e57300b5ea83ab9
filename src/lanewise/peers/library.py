"""What the adapters of outside libraries share."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import copy
from dataclasses import replace
from importlib import import_module
from typing import Any, Self, TypeVar

import numpy as np

from lanewise.ops.registry import OPERATORS
from lanewise.peers import Choice
from lanewise.peers.base import Array, Call, Implementation, NotCovered, Prepared, Result

Ways = Iterator[Prepared]
Method = TypeVar("Method", bound=Callable[..., Ways])


class Arguments:
    """The calls of one family, spelt out once for all the adapters.

    It is made from a `Call`, and raises `NotCovered` for an option that no library has.
    """

    operators: tuple[str, ...]
    is_invalid = False
    """Whether the data is such that a library is right to raise an error."""

    def variants(self, peer: Peer, method: Callable[[Self], Ways]) -> Iterator[Ways]:
        """The ways that `method` gives for each form of the call, such as each layout."""
        yield method(self)

    def changed(self, **attributes: Any) -> Self:
        twin = copy(self)
        vars(twin).update(attributes)
        return twin


def offers(*what: Any) -> Callable[[Method], Method]:
    """Marks the method of a `Peer` that runs some operators.

    With `@offers("name")` the method is handed the `Call`. With `@offers(CastArguments)` it is
    handed an instance of that class, and runs the class's `operators` unless names follow it.
    """
    family: Any = None if isinstance(what[0], str) else what[0]
    names = (what[1:] or family.operators) if family else what

    def mark(method: Method) -> Method:
        vars(method)["offered"] = dict.fromkeys(names, family)
        return method

    return mark


class Peer(Implementation):
    """An adapter has one generator, marked with `offers`, for each family that its library has.

    The generator yields the library's own operator first, which is what `check` judges. Then it
    yields any other way that a user in a hurry might try. No way repairs a result.
    """

    refusals: tuple[type[Exception], ...] = ()
    """What the library raises for a type or an argument that it does not offer."""
    takes_channels_first = True
    """Whether it takes images with their channels first. Every library takes them last."""
    pools_adaptively = False
    """Whether it has pooling with uneven windows, as `output_size` asks for."""
    takes_gguf = False
    """Whether it quantizes to GGUF's block types, and not to the schemes with separate scales."""
    takes_strides = False
    """Whether it works on a strided input as it is, and not on a dense copy."""

    def prepare(self, call: Call) -> Prepared:
        return next(self.ways(call))

    def ways(self, call: Call) -> Ways:
        """Each way has run once, since most libraries compile, or refuse, only then."""
        if call.signature is not None and call.operator in OPERATORS:
            raise NotCovered(f"a user's own {call.operator}")  # It shares only the name.
        method, family = self._method_for(call.operator)
        arguments = None if family is None else family(call)
        variants = [method(call)] if arguments is None else arguments.variants(self, method)
        found, refusal = False, None
        refusals: tuple[type[Exception], ...] = (NotCovered, *self.refusals)
        for ways in variants:
            try:
                while way := self._try_next(ways):
                    found = True
                    yield self._noting_dense_copy(way, call)
            except refusals as error:
                refusal = refusal or error
        if not found:
            reason = str(refusal).strip().partition("\n")[0]
            if arguments and arguments.is_invalid and not isinstance(refusal, NotCovered):
                raise ValueError(reason) from refusal
            raise NotCovered(reason) from refusal

    def _method_for(self, operator: str) -> tuple[Callable[[Any], Ways], Any]:
        for name in dir(type(self)):
            offered = getattr(getattr(type(self), name), "__dict__", {}).get("offered", {})
            if operator in offered:
                return getattr(self, name), offered[operator]
        raise NotCovered(operator)

    def _try_next(self, ways: Ways) -> Prepared | None:
        with self.selected(), suppress(StopIteration):
            way = next(ways)
            way.run()
            return way
        return None

    def _noting_dense_copy(self, way: Prepared, call: Call) -> Prepared:
        if way.order is not None or self.takes_strides or not call.arrays:
            return way
        x = call.arrays[0]
        return way if x.flags.c_contiguous else replace(way, order=tuple(range(x.ndim)))


def adapter(choice: Choice) -> Peer:
    """An instance of the class that has the peer's name, in the module of that name."""
    module = import_module(f"lanewise.peers.libraries.{str(choice.impl).replace('-', '_')}")
    classes: list[Any] = [each for each in vars(module).values() if isinstance(each, type)]
    peer: Peer = next(x for x in classes if vars(x).get("name") == choice.impl)(choice)
    return peer


def lacks(**wanted: object) -> None:
    """Raises `NotCovered` naming the first of these features that the call asks for."""
    for feature, is_wanted in wanted.items():
        if is_wanted:
            raise NotCovered(feature)


def then(way: Prepared, step: Callable[[Array], Array]) -> Prepared:
    """The same work, with one more untimed step on each array that it returns."""

    def collect(returned: Any) -> Result:
        result = way.collect(returned)
        return tuple(map(step, result)) if isinstance(result, tuple) else step(result)

    return replace(way, collect=collect)


def transposed(way: Prepared, order: tuple[int, ...]) -> Prepared:
    """A way that was handed a copy of `x.transpose(order)`, with its result transposed back."""
    inverse = np.argsort(order).tolist()
    return replace(then(way, lambda y: y.transpose(inverse)), order=order)


# A library reads these variables when it starts, and then uses nothing wider than AVX2.
_XLA_FLAG = "--xla_cpu_max_isa=AVX2"


def hold_onednn() -> None:
    os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"


def hold_xla() -> None:
    flags = os.environ.get("XLA_FLAGS", "").split()
    if _XLA_FLAG not in flags:
        os.environ["XLA_FLAGS"] = " ".join([*flags, _XLA_FLAG])

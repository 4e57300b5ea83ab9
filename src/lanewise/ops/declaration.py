"""Everything that the rest of Lanewise knows about one operator."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from lanewise.formats import Format
from lanewise.kernels.descriptions import Description
from lanewise.kernels.layout import Layout
from lanewise.ops.keys import frozen_options
from lanewise.runtime.arrays import leading

Words = Callable[..., tuple[int, ...]]
"""Checks a call's per-call arguments, and gives them as the `PerCall` words of its kernels."""

AxisNames = Callable[[Mapping[str, Any]], Sequence[Sequence[str]]]
"""Takes the options, and names the axes of each input in the simplest call that has them."""


class Option(NamedTuple):
    """An argument that is fixed when a call is planned."""

    name: str
    annotation: str
    default: Any

    @property
    def required(self) -> bool:
        return self.default is inspect.Parameter.empty

    @property
    def is_flag(self) -> bool:
        return self.annotation == "bool"


class PerCallArguments(NamedTuple):
    """Arguments, such as a seed, that change from call to call and so are never compiled in."""

    formats: Mapping[str, Format]
    """Their names, and their types in an exported function."""
    words: Callable[[Any, tuple[Layout, ...]], Words]
    """Takes a description and its outputs."""


NO_PER_CALL = PerCallArguments({}, lambda description, outputs: lambda: ())


@dataclass(frozen=True, eq=False)
class CheckedCall:
    """A call that has been found valid for inputs of these layouts."""

    description: Description
    inputs: tuple[Layout, ...]
    outputs: tuple[Layout, ...]
    words: Words


class Declaration:
    """Made by `declare`, which explains the arguments."""

    function: Callable[..., Any]
    """What users call."""
    is_graph_node = True
    """Whether PyTorch's compiler and exporter can record a call of it."""
    optional: tuple[str, ...] = ()
    """The arrays that a call may leave out."""
    usual_dtype: Callable[..., str | None] | None = None

    def __init__(
        self,
        describe: Callable[..., Description],
        inputs: tuple[str, ...],
        per_call: PerCallArguments,
        axis_names: AxisNames | None,
        shape_options: tuple[str, ...],
    ) -> None:
        self.name, self.signature = describe.__name__, inspect.signature(describe)
        self.inputs, self.per_call = inputs, tuple(per_call.formats)
        self.per_call_formats, self.shape_options = per_call.formats, shape_options
        self._describe, self._words, self._axis_names = describe, per_call.words, axis_names
        others = (*inputs, *self.per_call, "out")
        if missing := [name for name in others if name not in self.signature.parameters]:
            raise TypeError(f"{self.name} must have the parameters {', '.join(missing)}")
        first = self.signature.parameters[inputs[0]]
        self._first_is_optional = first.default is not first.empty
        self.options = {
            name: Option(name, getattr(each.annotation, "__name__", each.annotation), each.default)
            for name, each in self.signature.parameters.items()
            if name not in others
        }

    def __repr__(self) -> str:
        return f"<operator {self.name}>"

    def taking(self, inputs: tuple[str, ...]) -> Declaration:
        """The operator that takes just these plain arrays."""
        return self

    def input_sets(self) -> list[tuple[str, ...]]:
        """Each set of plain arrays that a call can have."""
        return [self.inputs]

    def lead(self, inputs: Sequence[Any]) -> int:
        """Which input decides the result's library and device.

        It is the first, unless that one has a default, as a mean has, and is only a number.
        """
        return leading(inputs) if self._first_is_optional else 0

    def describe(self, layouts: Sequence[Layout], **options: Any) -> Description:
        """Checks the layouts and options. Options that are left out take their defaults."""
        inputs = dict(zip(self.inputs, layouts, strict=True))
        return self._describe(**inputs, **frozen_options(options))

    def check(self, layouts: Sequence[Layout], **options: Any) -> CheckedCall:
        description = self.describe(layouts, **options)
        outputs = description.outputs(*layouts)
        return CheckedCall(description, tuple(layouts), outputs, self._words(description, outputs))

    def axis_names(self, options: Mapping[str, Any]) -> Sequence[Sequence[str]]:
        """By default every input is a vector of `n` elements."""
        if self._axis_names is None:
            return [("n",)] * len(self.inputs)
        defaults = {name: option.default for name, option in self.options.items()}
        return self._axis_names(defaults | frozen_options(options))

"""Everything that the rest of Lanewise knows about one operator."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from lanewise.formats import Format
from lanewise.kernels.descriptions import Description
from lanewise.kernels.layout import Layout
from lanewise.ops.arguments import frozen_options
from lanewise.runtime.arrays import leading

Words = Callable[..., tuple[int, ...]]
"""Checks a call's per-call arguments, and gives them as the `PerCall` words of its kernels."""

AxisNames = Callable[[Mapping[str, Any]], Sequence[Sequence[str]]]
"""Takes the options, and names the axes of each input in the simplest call that has them."""


FUSED_FUNCTIONS: WeakValueDictionary[str, Any] = WeakValueDictionary()
"""By the names that a PyTorch graph, which holds only text and numbers, calls them."""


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


class FlatCall(NamedTuple):
    """A call of any operator, as plain arrays and options."""

    inputs: dict[str, Any]
    """The arrays that were given, by name, in the order of the declared inputs."""
    options: dict[str, Any]
    out: Any
    """None, an array, or a tuple with an array for each result."""
    wrap: Callable[[Any], Any] | None = None
    """Makes what the caller gets out of new results. A plan pickles it."""
    per_call: Mapping[str, Any] = {}
    recording: Any = None
    """The run of a fused function that gave it. That has the operator which takes these arrays."""

    def result(self, results: Any, out: Any = None) -> Any:
        """What the caller gets. A record that was given as `out` is itself the result."""
        if out is not None and self.recording is None:
            return out
        return results if self.wrap is None else self.wrap(results)


class SpecialCase(NamedTuple):
    """The operator, of the same signature, that takes the calls in which an option has a value."""

    option: str
    value: str
    function: Any


@dataclass(eq=False, repr=False)
class Declaration:
    """An operator. `declare` explains most of the fields.

    A call of it is first made flat, and a flat call has one description. Most operators take flat
    calls as they are. One that has optional arrays or a record of them, as `quantize` has, or that
    is a fused function, has a `flattener`, which passes the call on to a flat operator.
    """

    name: str
    signature: inspect.Signature
    inputs: tuple[str, ...]
    """The arrays that every call has. Those of a fused function are known only from a call."""
    describer: Any = None
    per_call_arguments: PerCallArguments = NO_PER_CALL
    axis_namer: AxisNames | None = None
    shape_options: tuple[str, ...] = ()
    from_number: Callable[[Any], Any] = np.array
    usual_dtype: Callable[..., str | None] | None = None
    optional: tuple[str, ...] = ()
    """The arrays that a call may leave out."""
    flattener: Callable[..., FlatCall] | None = None
    """It takes the arguments of `flatten`."""
    variants: dict[tuple[str, ...], Declaration] = field(default_factory=dict)
    """The flat operator for each set of plain arrays that a call can have."""
    special_case: SpecialCase | None = None
    function: Any = None
    """What users call."""
    dispatcher: Any = None
    """What runs its flat calls."""

    def __post_init__(self) -> None:
        self.per_call_formats = self.per_call_arguments.formats
        self.per_call = tuple(self.per_call_formats)
        others = (*self.inputs, *self.optional, *self.per_call, "out")
        self.options = {
            name: Option(name, getattr(each.annotation, "__name__", each.annotation), each.default)
            for name, each in self.signature.parameters.items()
            if name not in others
        }
        if self.flattener is None:
            self.variants[self.inputs] = self

    def __repr__(self) -> str:
        return f"<operator {self.name}>"

    @cached_property
    def positional(self) -> list[str]:
        """The names of the parameters that can be given by position."""
        parameters = self.signature.parameters.values()
        return [
            x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)
        ]

    def named(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
        return dict(
            zip(argument_names(self.positional, len(arguments)), arguments, strict=True), **keywords
        )

    def flatten(
        self, arguments: Sequence[Any], keywords: Mapping[str, Any], is_trial: bool = False
    ) -> FlatCall:
        """A trial only asks what the call would do, so it must change nothing."""
        if self.flattener is not None:
            return self.flattener(arguments, keywords, is_trial)
        bound = self.signature.bind(*arguments, **keywords)
        bound.apply_defaults()
        inputs, options, per_call = (
            {name: bound.arguments[name] for name in names}
            for names in (self.inputs, self.options, self.per_call)
        )
        if self.usual_dtype and options["dtype"] is None:
            options["dtype"] = self.usual_dtype(*inputs.values())
        return FlatCall(inputs, options, bound.arguments["out"], per_call=per_call)

    def flat_call(self, inputs: Any, out: Any, options: Any, per_call: Any) -> FlatCall:
        """Names the arguments of a flat operator, which are given in their declared order."""
        arrays = dict(zip(self.inputs, inputs, strict=True))
        named = dict(zip(self.options, options, strict=True))
        return FlatCall(
            arrays, named, out, per_call=dict(zip(self.per_call, per_call, strict=True))
        )

    def chosen_by(self, options: Mapping[str, Any]) -> Declaration:
        """Itself, unless the options call for its special case."""
        case = self.special_case
        if case and isinstance(given := options.get(case.option), str) and given == case.value:
            special: Declaration = case.function.declaration
            return special
        return self

    def operator_for(self, call: FlatCall) -> Declaration:
        return call.recording.operator if call.recording else self.variants[tuple(call.inputs)]

    def lead(self, inputs: Sequence[Any]) -> int:
        """Which input decides the result's library and device.

        It is the first, unless that is only a number, and has a default or is a sampler's.
        """
        return leading(inputs) if self._first_gives_way else 0

    def describe(self, layouts: Sequence[Layout], **options: Any) -> Description:
        """Checks the layouts and options. Options that are left out take their defaults."""
        inputs = dict(zip(self.inputs, layouts, strict=True))
        description: Description = self.describer(**inputs, **frozen_options(options))
        return description

    def check(self, layouts: Sequence[Layout], **options: Any) -> CheckedCall:
        description = self.describe(layouts, **options)
        outputs = description.outputs(*layouts)
        words = self.per_call_arguments.words(description, outputs)
        return CheckedCall(description, tuple(layouts), outputs, words)

    def axis_names(self, options: Mapping[str, Any]) -> Sequence[Sequence[str]]:
        """By default every input is a vector of `n` elements."""
        if self.axis_namer is None:
            return [("n",)] * len(self.inputs)
        defaults = {name: option.default for name, option in self.options.items()}
        return self.axis_namer(defaults | frozen_options(options))

    @cached_property
    def _first_gives_way(self) -> bool:
        first = self.signature.parameters.get(self.inputs[0])
        return "seed" in self.per_call or (first is not None and first.default is not first.empty)


def argument_names(parameters: Sequence[str], count: int) -> list[str]:
    """Names for this many positional arguments, of which `*args` may take some."""
    return [*parameters[:count], *(f"argument {n}" for n in range(len(parameters), count))]

"""What a case is, and what an operator must say about itself to be checked."""

from __future__ import annotations

import sys
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

import numpy as np

from lanewise.formats import Format
from lanewise.ops.registry import OPERATORS
from lanewise.peers.base import Array, Call
from lanewise.testing.definition.benchmark import Benchmark
from lanewise.testing.definition.expected import Expected, Mask, Outputs, by_reference


@dataclass(frozen=True)
class Convention:
    """Where a library departs from the reference on purpose, or promises nothing.

    Each family lists the conventions of its own operators. Those below are shared by several.
    """

    libraries: tuple[str, ...]
    trait: str
    """A point that they leave open, as for `--waive`, or the name of the model that they follow."""
    description: str
    applies: Callable[[Call], bool] = lambda call: True
    is_optional: bool = False
    """Whether a kernel that is `--like` these libraries may follow the reference instead."""


EITHER_ZERO = Convention(
    ("numpy", "cupy", "torch", "tensorflow", "jax", "onnxruntime", "litert", "xnnpack"),
    "signed-zero",
    "takes -0 and +0 as equal",
)
FLUSHED_SUBNORMALS = Convention(("tensorflow", "jax", "litert"), "subnormals", "flushes subnormals")
NAN_IS_OPEN = Convention(("xnnpack",), "nan", "promises nothing for NaN")

COMPARISON_CONVENTIONS = (EITHER_ZERO, FLUSHED_SUBNORMALS, NAN_IS_OPEN)
"""The conventions of any operator that picks its result by comparing floats."""


T = TypeVar("T")
Arrangement = Literal[
    "dense", "rows", "stepped", "reversed", "transposed", "channels last", "misaligned", "swapped"
]

CHECKS = {
    "sizes": "lengths below, at and above each tile and its multiples",
    "large": "sizes past the points where kernels switch form or start threads",
    "shapes": "row counts, axes, windows and broadcasting",
    "options": "the operator's other arguments",
    "shifts": "rows that lie far above or below zero",
    "dominant": "one value that dwarfs the others, in each position",
    "masks": "rows that are partly minus infinity, or the lowest finite value",
    "cancellation": "constant rows, and large terms that cancel",
    "steps": "both sides of the steps that a search finds in the reference",
    "precision": "long sums on which every sound order is exact, or nearly so",
    "given": "the cases that an Operator lists itself",
    "weights": "other values in the weights of a problem's model",
    "negative": "inputs that are all below zero",
    "rounding": "ties, their neighbours, and values that differ in the last bit",
    "range": "the largest and smallest magnitudes, and overflow",
    "nan": "NaNs of both signs, in every position",
    "infinity": "both infinities",
    "zeros": "the sign of zero",
    "all-zero": "an array of nothing but zeros",
    "subnormals": "subnormal inputs and results",
    "strides": "gaps between rows, steps, transposes, misalignment, byte order",
    "in-place": "the output is the input",
    "reuse": "new data at an old address, and the same call many times",
    "invalid": "calls that must be refused",
    "distribution": "the fit and the independence of random draws",
    "exhaustive": "every float32",
}


@dataclass(frozen=True)
class Audience:
    """Whom the cases are for. Nobody is asked for what their interface never promised."""

    origin: Literal["own", "peer", "user"]
    exact: bool = False
    """Whether it is made from Lanewise's kernels, and so must keep their bound and stream."""
    takes_out: bool = False
    strides: Literal["dense", "rows", "any"] = "dense"
    device: str = "cpu"
    takes_views: bool = False
    """Whether it is a function that can be handed strided arrays, where the operator has them."""
    least_arrays: int = 0
    most_arrays: int = sys.maxsize
    """How many array arguments the implementation must be given, and how many it can take."""


@dataclass(frozen=True)
class CaseLayout:
    """How the first argument and the output lie in memory."""

    source: Arrangement = "dense"
    out: Arrangement | Literal["in place", "not given"] = "dense"

    def suits(self, audience: Audience) -> bool:
        if self.out in ("in place", "not given") and not audience.takes_out:
            return False
        allowed = {"dense", "in place", "not given", audience.strides}
        return audience.strides == "any" or {self.source, self.out} <= allowed


DENSE = CaseLayout()


@dataclass(frozen=True)
class Case:
    check: str
    call: Call
    layout: CaseLayout = DENSE
    may_decline: tuple[str, ...] = ()
    """Its features that a kernel need not offer. Any error is taken to decline the last of them."""
    is_repeated: bool = False
    """Whether it is run as the cases of `reuse` are, whatever its own check."""
    weights: int = 0
    """How many of its last arrays are a model's weights, which `reuse` leaves as they are."""

    @property
    def is_plain(self) -> bool:
        """Whether its values are ordinary ones."""
        return self.check in ("sizes", "large", "shapes")

    @property
    def size(self) -> int:
        return sum(array.size for array in self.call.arrays)

    def with_arrays(self, *arrays: Array) -> Case:
        return replace(self, call=replace(self.call, arrays=tuple(map(np.asarray, arrays))))

    def with_array(self, number: int, array: Array) -> Case:
        return self.with_arrays(*self.call.arrays[:number], array, *self.call.arrays[number + 1 :])


@dataclass(frozen=True)
class Model:
    """A known way to differ from the reference. It is named only if it reproduces the outputs."""

    name: str
    predict: Callable[[Call], Expected | None]
    """The outputs of a kernel that has this trait, or None where it does not apply."""
    partial: bool = False
    """It may show in some lanes only, so it need reproduce only the wrong outputs."""
    everywhere: bool = False
    """It claims to be the whole kernel, so any right output that it gets wrong refutes it."""
    is_fitted: bool = False
    """It takes a number from the outputs, which a call with other options may be too small for."""


@dataclass
class Sweep:
    """The request for the cases of one operator and type."""

    operator: str
    format: Format
    audience: Audience
    fixed: Mapping[str, Any]
    seed: int
    named: bool
    """Whether the user asked for this type by name."""
    highest_rate: float = np.inf

    def __post_init__(self) -> None:
        self.rng = self.generator()
        self.is_peer = self.audience.origin == "peer"
        self.is_user = self.audience.origin == "user"
        self.is_own = self.audience.origin == "own"
        # Most of the time of Lanewise's own check goes on compiling, since each window, option and
        # class of shape is a new kernel. So a quick run lets the seed pick among them. It picks
        # many for the main type, which is float32 on a CPU, and the other types share the rest.
        self.is_quick = self.is_own and not self.named
        is_main = self.format.name == "float32" and self.audience.device == "cpu"
        self.is_shared = self.is_quick and not is_main

    def some(self, items: Sequence[T], count: int) -> Sequence[T]:
        """All of them, or only `count` for a library, which builds a graph for every call."""
        return self._pick(items, count) if self.is_peer else items

    def sample(self, items: Sequence[T], count: int) -> Sequence[T]:
        """All of them, or in a quick run `count` for the main type and one for the others."""
        return self._pick(items, 1 if self.is_shared else count) if self.is_quick else items

    def share(self, items: Sequence[T], count: int) -> Sequence[T]:
        """All of them, or in a quick run only `count` for any but the main type."""
        return self._pick(items, count) if self.is_shared else items

    def _pick(self, items: Sequence[T], count: int) -> list[T]:
        chosen = self.generator("pick", len(items)).permutation(len(items))[:count]
        return [items[index] for index in sorted(chosen)]

    def generator(self, *topic: object) -> np.random.Generator:
        label = " ".join(map(str, (self.operator, self.format, *topic)))
        return np.random.default_rng([self.seed, zlib.crc32(label.encode())])

    def case(self, check: str, *arrays: Array, layout: CaseLayout = DENSE, **options: Any) -> Case:
        return Case(check, Call(self.operator, arrays, {**options, **self.fixed}), layout)


class Definition(ABC):
    """An operator as the checker sees it."""

    name: str
    types: tuple[Format, ...]
    """The types of its first argument."""
    arguments: tuple[str, ...] = ("x",)
    results: tuple[str, ...] = ("out",)
    """What a report calls each array of the result."""
    options: tuple[str, ...] = ()
    required: tuple[str, ...] = ()
    """The options that every case must give."""
    flags: tuple[str, ...] = ()
    """The options that are either True or False."""
    is_random: bool = False
    """Whether a right implementation may give other values than the expected arrays."""
    takes_any_values: bool = False
    """Whether any values may replace those of the first argument, in any case."""
    conventions: tuple[Convention, ...] = ()
    tolerance: str | None = None
    """What counts as right, in a few words, where the documentation's rules do not say."""
    is_shrunk: bool = True
    """Whether a failing case is cut down and made plainer before it is reported."""
    most_witness_elements: int = 1 << 12
    """The largest passing case that is kept, to refute a model of a mistake."""
    unjudged: str | None = None
    """Why no implementation can pass, if drawing the cases has shown that."""
    library_defaults: Mapping[str, Mapping[str, Any]] = {}
    """The options that give each library's behaviour, where they differ from the defaults."""
    timed: Callable[[str, Iterable[str]], Benchmark]
    """The class of its rows in `lanewise bench`."""

    @abstractmethod
    def cases(self, sweep: Sweep) -> Iterable[Case]:
        """The cases for one type, starting with the plainest."""

    @abstractmethod
    def expect(self, call: Call, audience: Audience) -> Expected:
        """The right answer. Raises `ValueError` for a call that must be refused."""

    def models(self, expect: Callable[[Call], Expected]) -> Iterable[Model]:
        """The known mistakes that are particular to this operator."""
        return ()

    def flushed_answers(self, call: Call, plain: Expected, flushed: Expected) -> Iterable[Expected]:
        """What else a kernel that flushes subnormals may give, besides `plain` and `flushed`."""
        return ()

    def exhaustive_options(self, fixed: Mapping[str, Any]) -> list[dict[str, Any]]:
        """The options of each sweep over every float32. It is empty if there is no such sweep."""
        return []

    def block_call(self, x: Array, options: Mapping[str, Any]) -> Call:
        """The call on some of the values of an exhaustive sweep."""
        return Call(self.name, (x,), options)

    def expect_block(self, call: Call, audience: Audience) -> Expected:
        """`expect` for an input of consecutive float32 bit patterns, which may allow a shortcut."""
        return self.expect(call, audience)

    def benchmark(self) -> Benchmark:
        return self.timed(self.name, self.options)

    def exempt(self, point: str, call: Call) -> Mask | bool:
        """The outputs that may hold anything once `point` is waived."""
        return False

    def excused(self, trait: str, expected: Expected, actual: Outputs) -> Mask | None:
        """The outputs that a waiver or a convention excuses. None leaves it to the usual rules."""
        return None

    def argument_names(self, call: Call) -> tuple[str, ...]:
        """What a report calls each array of this call."""
        return self.arguments[: len(call.arrays)]

    def variant(self, call: Call) -> object:
        """Calls that differ in this are diagnosed apart, as if they ran different kernels."""
        return call.options.get("dtype")

    def admits(self, call: Call) -> bool:
        """Whether a call that shrinking made is one that the operator is defined for."""
        return True

    def extents(self, call: Call) -> tuple[int, ...]:
        """The lengths that shrinking may reduce, starting with the first argument's."""
        return call.arrays[0].shape

    def crop(self, call: Call, axis: int, kept: slice) -> Call:
        """The call on a part of one of its `extents`."""
        return with_first(call, take(call.arrays[0], axis, kept))


class DeclaredDefinition(Definition):
    """One of Lanewise's operators, whose arguments are read from its declaration."""

    def __init__(self, name: str) -> None:
        self.name = name
        declaration = OPERATORS[name]
        options = declaration.options.values()
        self.arguments = tuple(declaration.inputs)
        self.options = tuple(dict.fromkeys([*declaration.options, *declaration.per_call]))
        self.required += tuple(option.name for option in options if option.required)
        self.flags = tuple(option.name for option in options if option.is_flag)

    def expect(self, call: Call, audience: Audience) -> Expected:
        return Expected(by_reference(call))


def take(array: Array, axis: int, kept: slice) -> Array:
    return array[(slice(None),) * (axis % array.ndim) + (kept,)]


def with_first(call: Call, array: Array) -> Call:
    return replace(call, arrays=(array, *call.arrays[1:]))


def with_options(call: Call, **options: Any) -> Call:
    return replace(call, options={**call.options, **options})

"""The child process's side: run one case in guarded memory and say what was seen."""

from __future__ import annotations

import time
import traceback
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from lanewise.peers.base import Call, Implementation, NotAnArray, NotCovered, WroteOutside, as_tuple
from lanewise.peers.c_abi import Emulated, Symbol
from lanewise.peers.function import UserFunction
from lanewise.peers.own import Lanewise
from lanewise.system.processes import exit_if_fault
from lanewise.testing.definition.cases import Audience, Case
from lanewise.testing.definition.expected import Outputs
from lanewise.testing.running.memory import Edge, Guarded, poison_heap

Blank = tuple[tuple[int, ...], np.dtype[Any]]

# The gaps between rows differ, so that a kernel that mixes up the two row strides is caught.
_SOURCE_GAP, _OUT_GAP = 3, 8
# A call is repeated the least number of times whatever it takes, and then while there is time.
_LEAST_REPEATS, _REPEATING_SECONDS = 5, 0.1
_MOST_DISTINCT_RESULTS = 8


@dataclass(frozen=True)
class Identity:
    name: str
    version: str
    audience: Audience
    operators: tuple[str, ...] = ()
    """Those that its signature is for, if that says."""
    types: tuple[str, ...] = ()


@dataclass(frozen=True)
class Placement:
    """Where one run's arrays lie."""

    edge: Edge
    only: int | None = None
    """The one array, counting inputs then outputs, that touches a guard page."""
    reused: bool = False
    """The same arrays first go through a call holding other data."""
    repeats: int = 0
    """How many more times, at most, the very same call is made."""

    @property
    def poison(self) -> int:
        # Read as floats, one of these bytes is hugely positive and the other hugely negative.
        return 0xF5 if self.edge == "start" else 0x7A

    def output_poison(self, case: Case) -> int:
        """A product that adds 0 times its old output cancels any finite poison, so one is NaN."""
        is_described = case.call.signature is not None
        return 0xFF if is_described and self.edge == "start" else self.poison


@dataclass
class Observation:
    placement: Placement
    outputs: Outputs = ()
    raised: str | None = None
    misreturned: str | None = None
    not_covered: NotCovered | None = None
    changed: list[int] = field(default_factory=list)
    """The inputs that it modified."""
    strays: dict[int, int] = field(default_factory=dict)
    """For each array that it wrote beside, the offset in bytes."""
    repeats: list[Observation] = field(default_factory=list)
    """The repeats of the call that gave other outputs than any before."""
    is_repeat: bool = False


def identify(implementation: Implementation) -> Identity:
    traits = ("takes_out", "device", "least_arrays", "most_arrays")
    audience = partial(Audience, **{name: getattr(implementation, name) for name in traits})
    identity = partial(Identity, implementation.name, implementation.version)
    if isinstance(implementation, Lanewise | Emulated):
        return identity(audience(origin="own", exact=True, strides="any"))
    if isinstance(implementation, Symbol):
        abi, exact = implementation.abi, implementation.is_exported
        symbol = audience(origin="user", exact=exact, strides=abi.strides)
        return identity(symbol, implementation.operators, abi.types)
    if isinstance(implementation, UserFunction):
        return identity(audience(origin="user", takes_views=implementation.device == "cpu"))
    return identity(audience(origin="peer"))


def observe(
    implementation: Implementation, case: Case, blanks: list[Blank], placements: list[Placement]
) -> list[Observation]:
    return [_run(implementation, case, blanks, placement) for placement in placements]


def _run(
    implementation: Implementation, case: Case, blanks: list[Blank], placement: Placement
) -> Observation:
    sources, outs = _place(implementation, case, blanks, placement)
    buffers = list(dict.fromkeys(sources + outs))
    out = tuple(buffer.array for buffer in outs)
    call = replace(
        case.call,
        arrays=tuple(buffer.array for buffer in sources),
        out=out if len(out) > 1 else next(iter(out), None),
    )
    seen = Observation(placement)
    earlier: Any = None
    try:
        if placement.reused:
            # The first call gets other data, which is still in the operator's domain.
            for number, (buffer, array) in enumerate(zip(sources, case.call.arrays, strict=True)):
                buffer.array[...] = array.flat[0] if number < len(sources) - case.weights else array
            with suppress(Exception):  # it is the second call that is judged
                earlier = implementation(call)
            for buffer in outs:
                buffer.poison()
        for buffer, array in zip(sources, case.call.arrays, strict=True):
            buffer.array[...] = array
        if isinstance(implementation, UserFunction) and blanks:
            shape, dtype = blanks[0]
            poison_heap(int(np.prod(shape)) * dtype.itemsize, placement.output_poison(case))
        owns_result = isinstance(implementation, UserFunction) and not outs
        before = earlier.tobytes() if owns_result and isinstance(earlier, np.ndarray) else None
        result = implementation(call)
        if before is not None and earlier.tobytes() != before:
            seen.misreturned = "overwrote the result that it had returned from the call before"
        seen.outputs = _outputs(result, outs)
        _repeat(implementation, call, outs, seen)
    except NotCovered as error:
        # The copy drops the cause. If tblib is installed it would pickle the cause too, and the
        # parent would have to import the peer to read it.
        seen.not_covered = type(error)(*error.args)
    except NotAnArray as error:
        seen.misreturned = str(error)
    except WroteOutside as error:
        seen.strays[error.number] = error.offset
    except BaseException as error:
        exit_if_fault(error)
        seen.raised = describe(error)
    for number, (buffer, array) in enumerate(zip(sources, case.call.arrays, strict=True)):
        if buffer not in outs and buffer.read().tobytes() != array.tobytes():
            seen.changed.append(number)
    for number, buffer in enumerate(buffers):
        if (offset := buffer.retire()) is not None:
            seen.strays[number] = offset
    return seen


def _outputs(result: Any, outs: list[Guarded]) -> Outputs:
    returned = as_tuple(result)
    return tuple(map(Guarded.read, outs) if outs else map(_detach, returned))


def _repeat(
    implementation: Implementation, call: Call, outs: list[Guarded], seen: Observation
) -> None:
    known = [[array.tobytes() for array in seen.outputs]]
    deadline = time.process_time() + _REPEATING_SECONDS
    for count in range(seen.placement.repeats):
        if count >= _LEAST_REPEATS and time.process_time() > deadline:
            return
        for buffer in outs:
            buffer.poison()
        outputs = _outputs(implementation(call), outs)
        if (data := [array.tobytes() for array in outputs]) not in known:
            # A sampler's results are all distinct, so the latest takes the last place.
            del seen.repeats[_MOST_DISTINCT_RESULTS - 1 :], known[_MOST_DISTINCT_RESULTS:]
            seen.repeats.append(Observation(seen.placement, outputs, is_repeat=True))
            known.append(data)


def _place(
    implementation: Implementation, case: Case, blanks: list[Blank], placement: Placement
) -> tuple[list[Guarded], list[Guarded]]:
    def edge(number: int) -> Edge:
        return placement.edge if placement.only in (None, number) else "neither"

    abi = implementation.abi if isinstance(implementation, Symbol) else None
    sources = [
        Guarded(
            array.shape,
            array.dtype,
            "dense" if number and case.call.signature is None else case.layout.source,
            edge(number),
            placement.poison,
            gap=_SOURCE_GAP,
            overread=abi.overread if abi else 0,
            alignment=abi.weight_alignment if abi and number else 1,
        )
        for number, array in enumerate(case.call.arrays)
    ]
    if case.layout.out == "in place":
        return sources, sources[:1]
    if case.layout.out == "not given" or not implementation.takes_out:
        return sources, []
    poison = placement.output_poison(case)
    return sources, [
        Guarded(shape, dtype, case.layout.out, edge(number), poison, gap=_OUT_GAP)
        for number, (shape, dtype) in enumerate(blanks, len(sources))
    ]


def _detach(result: Any) -> Any:
    array = np.array(result, order="C")
    if array.dtype.hasobject:
        raise NotAnArray("Python objects")
    return array


def describe(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error)).strip()

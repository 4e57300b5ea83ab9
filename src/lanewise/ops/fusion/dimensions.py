"""Finds where a fused function would pair by position what xarray pairs by name.

The names of the arguments' dimensions are followed through every call of the trace.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from lanewise.kernels.descriptions import Map, Reduce
from lanewise.kernels.planner.graph import TracedCall, TracedValue, calls_in_order
from lanewise.ops.fusion.recording import Recording


class Dimensions(NamedTuple):
    names: tuple[Hashable | None, ...]
    """One for each axis. None stands for an axis that has no name, or that was inserted."""
    order: tuple[Hashable, ...] = ()
    """The names as xarray would hold them. In `a * b`, those of `a` come first."""


def refuse_other_dimensions(recording: Recording, given: Mapping[int, Dimensions]) -> None:
    """`given` has the dimensions of each labelled argument, by the `id` of its bare array."""
    known: dict[TracedValue, Dimensions] = {}
    for value, array in zip(recording.trace.inputs, recording.trace.arrays, strict=True):
        known[value] = given.get(id(array), Dimensions((None,) * len(value.layout.shape)))
    for call in calls_in_order(recording.results):
        operands = [known[operand] for operand in call.operands]
        names = _paired_names(call, operands)
        if names is None:
            raise TypeError(
                f"in {recording.name}, {call.name} would pair dimensions of different names; "
                "check its axis, or reduce with keepdims=True"
            )
        order = tuple(dict.fromkeys(name for each in operands for name in each.order))
        if order and order != names and _depends_on_order(call, len(names)):
            raise TypeError(
                f"{recording.name} calls {call.name} on dimensions {order}, which are not the "
                "last ones of its first argument; transpose that argument, or write a * b for b * a"
            )
        for result in call.results:
            known[result] = _of_result(call, result, Dimensions(names, order))


def _paired_names(
    call: TracedCall, operands: Sequence[Dimensions]
) -> tuple[Hashable | None, ...] | None:
    """The names along the axes of the broadcast operands, or None if they disagree."""
    rank = max((len(each.names) for each in operands), default=0)
    stated = call.description.input_axes if isinstance(call.description, Map) else None
    input_axes = stated or [range(-len(each.names), 0) for each in operands]
    by_axis: dict[int, Hashable] = {}
    for operand, axes in zip(operands, input_axes, strict=True):
        # An operand with more axes than are stated has one element, and pairs with nothing.
        for axis, name in zip(axes, operand.names, strict=False):
            if name is not None and by_axis.setdefault(axis, name) != name:
                return None
    has_a_name_twice = len(set(by_axis.values())) < len(by_axis)
    return None if has_a_name_twice else tuple(map(by_axis.get, range(-rank, 0)))


def _depends_on_order(call: TracedCall, rank: int) -> bool:
    if isinstance(call.description, Map):
        return call.description.input_axes is not None
    return not (isinstance(call.description, Reduce) and len(call.description.axes) == rank)


def _of_result(call: TracedCall, result: TracedValue, paired: Dimensions) -> Dimensions:
    (names, order), rank = paired, len(result.layout.shape)
    if isinstance(call.description, Reduce) and rank < len(names):
        reduced = call.description.axes
        names = tuple(name for axis, name in enumerate(names) if axis not in reduced)
    # A sampler may put new axes in front, and a global scale has none.
    new = tuple(("sample", axis) if order else None for axis in range(rank - len(names)))
    names = (new + names)[:rank]
    remaining = tuple(name for name in new + order if name is not None and name in names)
    return Dimensions(names, remaining)

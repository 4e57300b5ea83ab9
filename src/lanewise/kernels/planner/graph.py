"""The graph of calls that a fused function makes. It holds shapes and types, but no values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from lanewise.formats import FORMATS
from lanewise.kernels.descriptions import Operation
from lanewise.kernels.footprint import Footprint, Reach, Reaches
from lanewise.kernels.indexing import IndexMap
from lanewise.kernels.layout import Layout


@dataclass(frozen=True, eq=False)
class TracedValue:
    """An input of the graph, or a result of one of its calls."""

    layout: Layout
    """Its shape and type. A graph serves arrays of any strides."""
    call: TracedCall | None
    number: int
    """Its place among the inputs, or among the call's results."""


class TracedCall:
    def __init__(
        self,
        name: str,
        description: Operation,
        operands: tuple[TracedValue, ...],
        first_word: int = 0,
    ) -> None:
        """A `Map` with no operands is a number. `first_word` is as in a `Step`."""
        self.name, self.description, self.operands = name, description, operands
        self.first_word = first_word
        self._layouts = [x.layout for x in operands] or [Layout.dense((), FORMATS["bool"])]
        outputs = enumerate(description.outputs(*self._layouts))
        self.results = tuple(TracedValue(layout, self, number) for number, layout in outputs)

    @property
    def footprint(self) -> Footprint:
        footprint = self.description.footprint(*self._layouts)
        return footprint._replace(inputs=footprint.inputs[: len(self.operands)])


@dataclass(frozen=True)
class Viewed(Operation):
    """A view of its operand. It runs no kernel: its readers read the operand through it."""

    view: IndexMap

    def outputs(self, *inputs: Layout) -> tuple[Layout, ...]:
        return (Layout.dense(self.view.shape, inputs[0].format, swapped=inputs[0].swapped),)

    def footprint(self, *inputs: Layout) -> Footprint:
        result = Footprint.elementwise(self.view.shape, (), outputs=1)
        places = map(self.view.outermost, range(len(self.view.base)))
        reaches = tuple(_reach(self.view, place, place) for place in places)
        return result._replace(inputs=(reaches,))


@dataclass(frozen=True)
class Assembled(Operation):
    """An array of which each operand fills a view. Whatever computes an operand writes it there."""

    views: tuple[IndexMap, ...]
    has_background: bool = False
    """Whether the first operand fills all of it, and the others overwrite that. They never meet."""

    def outputs(self, *inputs: Layout) -> tuple[Layout, ...]:
        return (Layout.dense(self.views[0].base, inputs[0].format),)

    def footprint(self, *inputs: Layout) -> Footprint:
        def reaches(view: IndexMap) -> Reaches:
            return tuple(_reach(view, number, x.base) for number, x in enumerate(view.axes))

        result = Footprint.elementwise(self.views[0].base, (), outputs=1)
        return result._replace(inputs=tuple(map(reaches, self.views)))


def _reach(view: IndexMap, axis: int | None, work_axis: int | None) -> Reach:
    """An axis of a view follows the work only if it is a whole axis of the base, unchanged."""
    if axis is None:
        return Reach()
    extent, base, step = view.axes[axis]
    is_same = base is not None and step == 1 and extent == view.base[base]
    # A slice is still that axis, as xarray sees it, though no part can tell what it takes of it.
    is_slice = base is not None and sum(each.base == base for each in view.axes) == 1
    return Reach(work_axis) if is_same else Reach(work_axis, None) if is_slice else Reach()


def calls_in_order(wanted: Sequence[TracedValue]) -> list[TracedCall]:
    """The calls that lead to the wanted values, each after its operands'."""
    ordered: dict[TracedCall, None] = {}
    # A loop in a user's function can make a chain too long for recursion.
    stack = [(value, False) for value in reversed(wanted)]
    while stack:
        value, has_operands = stack.pop()
        if value.call is None or value.call in ordered:
            continue
        if has_operands:
            ordered[value.call] = None
        else:
            stack += [(value, True), *((x, False) for x in reversed(value.call.operands))]
    return list(ordered)

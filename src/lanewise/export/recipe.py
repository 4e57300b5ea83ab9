"""What is to be exported, and the C function that its footprint gives.

The function takes one extent for each axis of the work, and the footprint says what shape each
array then has. That gives its checks, its strides and its comment, whatever the description is.
Only a kernel that takes its extents at run time needs code of its own, in a subclass of `Exporter`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from lanewise.export.function import (
    CArray,
    CCall,
    CFunction,
    CParameter,
    check_arrays,
)
from lanewise.formats import FORMATS
from lanewise.kernels.descriptions import Description
from lanewise.kernels.footprint import Footprint, Reach
from lanewise.kernels.geometry import Geometry, ceil_divide
from lanewise.kernels.launch import Launch
from lanewise.kernels.layout import Layout
from lanewise.kernels.loops import Loop
from lanewise.lang import I64, Lanes, Pointer, constant, minimum
from lanewise.runtime.program import schedule_of
from lanewise.targets import CpuTarget

ANY_EXTENT = 2**48
"""Longer than any window or block, so that no option is refused for the sake of the extents."""
LONG_ROW = 4100
"""Long enough for the widest tile, and too short to bypass the caches."""

_BYTE = FORMATS["uint8"]


@dataclass(frozen=True)
class Recipe:
    """A description, and what C calls its arrays, extents and numbers."""

    name: str
    summary: str
    description: Description
    inputs: tuple[Layout, ...]
    input_names: Sequence[str]
    """Those of the first inputs. Any others are built in."""
    output_names: Sequence[str]
    axes: Sequence[str] = ()
    """A name for each axis of the work. With none, it has just the shape that the inputs give."""
    extents: Sequence[int] | None = None
    """Those of the named axes, if they are built in."""
    numbers: Sequence[CParameter] = ()
    prepare: Callable[[Sequence[Lanes]], tuple[Sequence[Pointer], Sequence[Lanes]]] | None = None
    """Takes the numbers, and gives the built-in inputs and the words. By default they are words."""
    describe: Callable[[Sequence[Layout]], Description] | None = None
    """Gives the description for other inputs, or raises what the operator would."""


class Exporter:
    """Makes the function of a recipe that has one shape, from the launches of its schedule."""

    remarks = ""
    """What the header says of it, after the shapes."""

    def __init__(self, recipe: Recipe, target: CpuTarget) -> None:
        self.recipe, self.target = recipe, target
        self.description: Any = recipe.description
        # In C every array is row-major, in whatever order Python would lay a result out.
        results = recipe.description.outputs(*recipe.inputs)
        self.layouts = (*recipe.inputs, *(Layout.dense(y.shape, y.format) for y in results))
        self.reaches = self.footprint.inputs + self.footprint.outputs
        self.windows: dict[Any, Any] = {x.axis: x.windows for x in self.reaches[0] if x.windows}
        """By axis. The extent that is given for such an axis counts cells, and not windows."""
        self.order = sorted(range(len(recipe.axes)), key=self.windows.__contains__)
        """The axes in the order of the function's extents, where the pooled ones come last."""
        self.passed = [
            *range(len(recipe.input_names)),
            *range(len(recipe.inputs), len(self.layouts)),
        ]
        """The places among the `layouts` of the arrays that the caller passes."""

    @cached_property
    def footprint(self) -> Footprint:
        return self.recipe.description.footprint(*self.recipe.inputs)

    @cached_property
    def launches(self) -> list[Launch]:
        schedule = self.schedule(self.layouts)
        return list(schedule.launches(schedule.choose()))

    def launch(self, call: CCall) -> None:
        for each in self.launches:
            call.run(each.kernel, each.arguments)

    def geometry(self, cells: Sequence[Lanes]) -> list[Geometry[Any]]:
        """The windows along the pooled axes. It refuses the extents that Python would."""
        raise NotImplementedError

    def schedule(self, layouts: Sequence[Layout]) -> Any:
        count = len(self.recipe.inputs)
        return schedule_of(self.description, (*layouts[:count],), (*layouts[count:],), self.target)

    def typical(self, *extents: int) -> list[Layout]:
        """The layouts in a call of these extents, for which a config can be chosen."""
        work = [
            self.windows[axis].geometry(n).outputs if axis in self.windows else n
            for axis, n in enumerate(extents)
        ]
        pairs = zip(self._shapes(extents, work), self.layouts, strict=True)
        return [Layout.dense(shape, layout.format) for shape, layout in pairs]

    def functions(self) -> list[CFunction]:
        recipe = self.recipe
        names = [*recipe.input_names, *recipe.output_names]
        roles = ["input"] * len(recipe.input_names) + ["output"] * len(recipe.output_names)
        formats = (self.layouts[number].format for number in self.passed)
        parameters = list(map(CParameter, names, formats, roles))
        shapes = (f"{x} is {self._spelled(n)}" for x, n in zip(names, self.passed, strict=True))
        about = f"{recipe.summary}. {', '.join(shapes)}."
        if self._is_in_place:
            about += f" {names[-1]} may be {names[0]}."
        if self._workspace:
            parameters.append(CParameter("workspace", _BYTE, "output"))
            about += f" The workspace has {self._workspace} bytes."
        if recipe.extents is None:
            parameters += [CParameter(recipe.axes[axis]) for axis in self.order]
        else:
            listed = map("{} = {}".format, recipe.axes, recipe.extents)
            about += f" Built in: {', '.join(listed)}."
        parameters += recipe.numbers
        return [CFunction(recipe.name, f"{about} {self.remarks}".strip(), parameters, self.body)]

    def body(self, *values: Any) -> None:
        recipe, count = self.recipe, len(self.recipe.input_names)
        pointers = [value for value in values if isinstance(value, Pointer)]
        scalars = iter(values[len(pointers) :])
        given = {
            axis: next(scalars) if recipe.extents is None else constant(recipe.extents[axis], I64)
            for axis in self.order
        }
        numbers, work, geometry = list(scalars), dict(given), []
        if self.windows and given:
            geometry = self.geometry([given[axis] for axis in self.windows])
            work |= zip(self.windows, (along.outputs for along in geometry), strict=True)
        shapes = self._shapes(given, work) if given else [x.shape for x in self.layouts]
        held, words = recipe.prepare(numbers) if recipe.prepare else ([], numbers)
        pointers[count:count] = held
        arrays = [
            CArray(start, layout.format, [constant(n, I64) for n in shape])
            for start, layout, shape in zip(pointers, self.layouts, shapes, strict=False)
        ]
        written = arrays[len(recipe.inputs) :]
        if self._workspace:
            written.append(CArray(pointers[-1], _BYTE, [constant(self._workspace, I64)]))
        check_arrays(arrays[:count], written, self._is_in_place)
        strides = [
            {x.axis: stride for x, stride in zip(reaches, array.strides, strict=True) if x.moves}
            for reaches, array in zip(self.reaches, arrays, strict=True)
        ]
        loops = [Loop(work[n], tuple(each.get(n, 0) for each in strides)) for n in sorted(work)]
        self.launch(CCall(pointers, loops, words, geometry))

    @cached_property
    def _workspace(self) -> int:
        return 0 if self.recipe.axes else max((each.scratch for each in self.launches), default=0)

    @property
    def _is_in_place(self) -> bool:
        """Whether the one result may be the first input."""
        x, y = self.layouts[0], self.layouts[-1]
        are_alike = x.shape == y.shape and x.format.size == y.format.size
        return are_alike and self.description.in_place and len(self.recipe.output_names) == 1

    def _shapes(self, given: Any, work: Any) -> list[list[Any]]:
        """That of each array. The extents, by axis, are ints or lanes."""

        def extent(reach: Reach, own: int) -> Any:
            if reach.axis is None or reach.windows:
                return own if reach.axis is None else given[reach.axis]
            n = work[reach.axis]
            if reach.shared_by is None:
                # An empty axis has no blocks, but a reduction along it still has a result.
                least = minimum if isinstance(n, Lanes) else min
                return 1 if self.footprint.merges else least(n, 1)
            return n if reach.is_same else ceil_divide(n, reach.shared_by) * reach.width

        pairs = zip(self.reaches, self.layouts, strict=True)
        return [list(map(extent, reaches, layout.shape)) for reaches, layout in pairs]

    def _spelled(self, number: int) -> str:
        """An array's shape, as C would declare it."""

        def extent(reach: Reach, own: int) -> object:
            if reach.axis is None or reach.shared_by is None or not self.recipe.axes:
                return own
            name, shared = self.recipe.axes[reach.axis], reach.shared_by
            if reach.axis in self.windows and not reach.windows:
                return f"windows along {name}"
            return name if shared == 1 else f"({name} + {shared - 1}) / {shared}"

        extents = map(extent, self.reaches[number], self.layouts[number].shape)
        return "".join(f"[{each}]" for each in extents) or "one number"

"""A pipeline: steps that run in turn and hand temporaries to one another."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from typing import Any

from numpy.typing import NDArray

from lanewise.kernels.body import IDENTITY
from lanewise.kernels.cast import Cast
from lanewise.kernels.descriptions import Description, Map, Operands, Stages, Step, Use
from lanewise.kernels.footprint import Footprint, elements_of
from lanewise.kernels.indexing import Box, IndexMap
from lanewise.kernels.launch import (
    InnerLaunch,
    Launch,
    PerCall,
    TileLoop,
    TileRun,
    in_cache_lines,
    map_leaves,
)
from lanewise.kernels.layout import SCRATCH, STATUS, Address, Layout, Operand
from lanewise.kernels.planner.groups import in_groups
from lanewise.kernels.planner.tiling import BoundStep, Pass, Port, passes_of, place_temporaries
from lanewise.kernels.schedules import Schedule
from lanewise.targets import Target

_TILE_SCRATCH = Address(-3)
"""The memory of one tile. It becomes a place in `SCRATCH` that moves with the thread."""
# This much of a group's memory is left for the kernels of a tile to merge their states in.
_GROUP_RESERVE = 8 << 10


class StepRefused(ValueError):
    """A step refused its input. Running the steps one at a time tells which, and why."""


@dataclass(frozen=True)
class Pipeline(Description):
    steps: tuple[Step, ...]
    results: tuple[int, ...]
    """As in `Stages`."""
    checks_first: bool = False
    """Whether nothing may be written until every step has accepted its input."""

    def stages(self, *inputs: Layout) -> Stages:
        return Stages(self.steps, self.results)

    def simplest(self, inputs: int) -> Description:
        """A lone step that takes the call's own arrays needs no pipeline, and may work in place."""
        first, uses = self.steps[0], (*map(Use, range(inputs)), *map(Use, self.results))
        is_all = len(self.steps) == 1 and first.inputs + first.outputs == uses
        # An index is checked only as it is used, and by then other results have been written.
        needs_trial = self.checks_first and any(getattr(first.description, "tables", ()))
        return first.description if is_all and not (first.first_word or needs_trial) else self

    def outputs(self, *inputs: Layout) -> tuple[Layout, ...]:
        layouts = self.stages().layouts(*inputs)
        return tuple(layouts[number] for number in self.results)

    def footprint(self, *inputs: Layout) -> Footprint:
        return Footprint.indivisible(inputs, self.outputs(*inputs))

    def schedule(self, target: Target, inputs: Operands, outputs: Operands) -> PipelineSchedule:
        return PipelineSchedule(target, self, inputs, outputs)

    def refusal(self, *inputs: NDArray[Any]) -> Exception:
        return StepRefused("an operator was given a value that it does not take")


@dataclass(frozen=True)
class PipelineConfig:
    tile_bytes: int
    """The budget for the working set of one tile. With 0, each step runs over whole arrays."""


class PipelineSchedule(Schedule[PipelineConfig]):
    def __init__(
        self, target: Target, pipeline: Pipeline, inputs: Operands, outputs: Operands
    ) -> None:
        self._target, self._pipeline, self._inputs = target, pipeline, inputs
        self._given = dict(enumerate(inputs)) | dict(zip(pipeline.results, outputs, strict=True))
        self._layouts = pipeline.stages().layouts(*(x.layout for x in inputs))
        self._layouts |= {number: operand.layout for number, operand in self._given.items()}
        self._writers = Counter(use.array for step in pipeline.steps for use in step.outputs)
        steps = [step for step in pipeline.steps if not self._becomes_a_view(step)]
        nodes = (BoundStep.of(step, self._layouts) for step in steps)
        self._nodes = [node for node in nodes if any(port.layout.size for port in node.outputs)]
        self._may_refuse = cache(self._reports)

    def configs(self) -> list[PipelineConfig]:
        usual = self.choose().tile_bytes
        return [PipelineConfig(size) for size in dict.fromkeys((usual, usual // 4, usual * 2, 0))]

    def choose(self) -> PipelineConfig:
        return PipelineConfig(self._target.tuning.planner.tile_bytes)

    def passes(self, config: PipelineConfig) -> list[Pass]:
        limits = self._target.tuning.planner._replace(tile_bytes=config.tile_bytes)
        size = sum(layout.size * layout.format.size for layout in self._layouts.values())
        is_small = size <= limits.tile_bytes * limits.most_budgets
        if self._target.is_device and is_small and len(self._nodes) > 1:
            # Launches are all that a small call costs, so one group takes it as a single tile.
            written = {port.array for node in self._nodes for port in node.outputs}
            whole = Pass(self._nodes, self._layouts, sorted(written - set(self._given)))
            if self._fits_a_group(whole):
                return [whole]
        passes = passes_of(self._nodes, self._layouts, self._given, self._may_refuse, limits)
        return [part for each in passes for part in self._as_it_can_run(each)]

    def launches(self, config: PipelineConfig) -> list[Launch]:
        launches = self._launches(config)
        if not self._pipeline.checks_first:
            return launches
        outputs = {self._given[number].address.array for number in self._pipeline.results}
        last = max((n for n, launch in enumerate(launches) if STATUS in launch.words), default=-1)
        words = (word for launch in launches[: last + 1] for word in launch.words)
        writes_early = any(isinstance(word, Address) and word.array in outputs for word in words)
        return self._trial(config) + launches if writes_early else launches

    def _as_it_can_run(self, each: Pass) -> list[Pass]:
        """A device takes the steps one by one, unless a group of its threads can hold a tile."""
        if not (self._target.is_device and each.cuts) or self._fits_a_group(each):
            return [each]
        return [Pass([node], self._layouts) for node in each.nodes]

    def _fits_a_group(self, each: Pass) -> bool:
        # A group could not stop the others once it had found input to refuse.
        if any(map(self._may_refuse, each.nodes)):
            return False
        anywhere = {n: Operand(Address(n), layout) for n, layout in self._layouts.items()}
        return in_groups(self._target, self._tiled(each, anywhere, 0)) is not None

    def _becomes_a_view(self, step: Step) -> bool:
        """A copy that only reshapes an input is dropped if the input's strides allow that."""
        if not _is_copy(step):
            return False
        (read,), (array, view) = step.inputs, step.outputs[0]
        if view is None or array in self._given or read.array >= len(self._inputs):
            return False
        source = self._inputs[read.array]
        source = source if read.view is None else read.view.operand(source)
        if (layout := view.base_layout(source.layout)) is None or self._writers[array] > 1:
            return False
        self._given[array], self._layouts[array] = Operand(source.address, layout), layout
        return True

    def _trial(self, config: PipelineConfig) -> list[Launch]:
        """A run that stops at the last check and writes only to temporaries."""
        last = max(number for number, node in enumerate(self._nodes) if self._may_refuse(node))
        steps = self._pipeline.steps
        steps = steps[: next(n for n, x in enumerate(steps) if x is self._nodes[last].step) + 1]
        trial = PipelineSchedule(self._target, Pipeline(steps, ()), self._inputs, ())
        trial._nodes[-1].only_checks = True
        return trial.launches(config)

    def _reports(self, node: BoundStep) -> bool:
        operands = [Operand(Address(0), port.layout) for port in node.ports]
        launches = self._step_launches(node, node.step.description, operands, SCRATCH)
        return any(STATUS in launch.words for launch in launches)

    def _launches(self, config: PipelineConfig) -> list[Launch]:
        passes = self.passes(config)
        in_tiles = {array for each in passes for array in each.temporaries}
        sizes = {
            number: layout.size * layout.format.size
            for number, layout in self._layouts.items()
            if number not in self._given and number not in in_tiles
        }
        offsets, end = place_temporaries([each.nodes for each in passes], sizes)
        arrays = {n: Operand(SCRATCH + offsets.get(n, 0), self._layouts[n]) for n in sizes}
        arrays |= self._given
        launches: list[Launch] = []
        for each in passes:
            if each.cuts or len(each.nodes) > 1:
                tiled = self._tiled(each, arrays, end)
                launch = in_groups(self._target, tiled) if self._target.is_device else tiled
                assert launch is not None
                launches.append(launch)
                continue
            (node,) = each.nodes
            operands = [port.view.operand(arrays[port.array]) for port in node.ports]
            launches += self._step_launches(node, node.step.description, operands, SCRATCH + end)
        return launches

    def _tiled(self, each: Pass, arrays: Mapping[int, Operand], end: int) -> Launch:
        """One launch for all the tiles. A thread's scratch lies after the whole temporaries."""
        kernels, runs, cost, scratch = [], [], 0, 0
        for along in product(*each.runs):
            first, counts = [run.first for run in along], tuple(run.tiles for run in along)
            launches = list(self._tile_launches(each, first, arrays))
            # Each argument moves steadily from tile to tile, so the next tile shows by how much.
            neighbours = [
                list(self._tile_launches(each, _next(first, axis), arrays)) if n > 1 else launches
                for axis, n in enumerate(counts)
            ]
            inner = [_inner(*same, end=end) for same in zip(launches, *neighbours, strict=True)]
            kernels.append(tuple(launch.kernel for launch in launches))
            runs.append(TileRun(counts, tuple(inner)))
            cost += math.prod(counts) * sum(launch.cost for launch in launches)
            scratch = max([scratch, *(launch.scratch for launch in launches)])
        tiles, scratch = sum(math.prod(run.counts) for run in runs), in_cache_lines(scratch)
        return Launch(TileLoop(tuple(kernels), scratch), tuple(runs), tiles, cost, end + scratch)

    def _tile_launches(
        self, each: Pass, index: Sequence[int], arrays: Mapping[int, Operand]
    ) -> Iterator[Launch]:
        tile = each.tile(index)
        offsets, end = place_temporaries([[node] for node in each.nodes], each.tile_bytes(tile))

        places = dict(arrays)
        for array, box in tile.temporaries.items():
            whole = self._layouts[array]
            dense = Layout.dense(tuple(map(len, box)), whole.format, whole.order, whole.swapped)
            places[array] = Operand(_TILE_SCRATCH + offsets[array], dense)

        def view_of(port: Port, work: Box) -> IndexMap:
            view = port.view.sliced(elements_of(port.reaches, work, port.view.shape))
            box = tile.temporaries.get(port.array)
            return view if box is None else view.within(box)

        # Away from its edges, a padded or joined array is only a view of what was copied into it.
        writers, operands = Counter(x.array for node in tile.work for x in node.outputs), {}
        for node, work in tile.work.items():
            views = [view_of(port, work) for port in node.ports]
            own = [view.operand(places[x.array]) for view, x in zip(views, node.ports, strict=True)]
            array = node.outputs[0].array
            is_alone = array in tile.temporaries and writers[array] == 1
            copies_input = _is_copy(node.step) and node.inputs[0].array < len(self._inputs)
            if is_alone and copies_input and (layout := views[-1].base_layout(own[0].layout)):
                places[array] = Operand(own[0].address, layout)
            else:
                operands[node] = own
        copies, end = self._shared_copies(operands, end)
        for source, copy in copies.items():
            format = source.layout.format
            schedule = Map(Cast(format, format), (format,)).schedule(self._target, [source], [copy])
            yield from (replace(x, scratch=end) for x in schedule.launches(schedule.choose()))
        for node, own in operands.items():
            part = node.step.description.part(tile.work[node], *(x.layout for x in node.inputs))
            own = [copies.get(x, x) for x in own]
            yield from self._step_launches(node, part, own, _TILE_SCRATCH + end)

    def _shared_copies(
        self, operands: Mapping[BoundStep, Operands], end: int
    ) -> tuple[dict[Operand, Operand], int]:
        """Room in a group's memory for the inputs that several steps read, and where that ends."""
        written = {port.array for node in operands for port in node.outputs}
        reads = Counter(
            operand
            for node, own in operands.items()
            for port, operand in zip(node.inputs, own, strict=False)
            if port.array not in written and port.follows
        )
        copies, room = {}, self._target.tuning.planner.group_bytes - _GROUP_RESERVE
        for source, count in reads.items():
            layout = Layout.dense(source.layout.shape, source.layout.format, source.layout.order)
            size = in_cache_lines(layout.span[1])
            if count > 1 and end + size <= room:
                copies[source], end = Operand(_TILE_SCRATCH + end, layout), end + size
        return copies, end

    def _step_launches(
        self, node: BoundStep, description: Description, operands: Operands, scratch: Address
    ) -> list[Launch]:
        """The launches of a step or of a part of it, whose own scratch memory is at `scratch`."""
        # The arrays are numbered anew, so that a temporary is not taken for the step's own scratch.
        numbers = {x: n for n, x in enumerate(dict.fromkeys(at.array for at, _ in operands))}
        own = [Operand(Address(numbers[at.array], at.offset), layout) for at, layout in operands]
        count = len(node.inputs)
        schedule = description.schedule(self._target, own[:count], own[count:])
        launches = schedule.launches(schedule.choose())
        while node.only_checks and STATUS not in launches[-1].words:
            launches.pop()
        places = {number: Address(array) for array, number in numbers.items()}
        places |= {SCRATCH.array: scratch, STATUS.array: STATUS}

        def placed(word: Any) -> Any:
            if isinstance(word, PerCall):
                return PerCall(node.step.first_word + word.number)
            return places[word.array] + word.offset if isinstance(word, Address) else word

        return [
            replace(
                x, arguments=map_leaves(placed, x.arguments), scratch=scratch.offset + x.scratch
            )
            for x in launches
        ]


def _is_copy(step: Step) -> bool:
    work = step.description
    return isinstance(work, Map) and work.body == IDENTITY and not work.swapped


def _next(index: Sequence[int], axis: int) -> list[int]:
    return [position + (number == axis) for number, position in enumerate(index)]


def _inner(launch: Launch, *neighbours: Launch, end: int) -> InnerLaunch[Any]:
    assert all((x.kernel, x.items) == (launch.kernel, launch.items) for x in neighbours)

    def is_tile_scratch(word: Any) -> bool:
        return isinstance(word, Address) and word.array == _TILE_SCRATCH.array

    def move(word: Any, moved: Any) -> int:
        if word == moved:
            return 0
        distance: int = moved.offset - word.offset if isinstance(word, Address) else moved - word
        return (distance + 2**63) % 2**64 - 2**63  # A sampler's index wraps around.

    def placed(word: Any) -> Any:
        return SCRATCH + (end + word.offset) if is_tile_scratch(word) else word

    rows = zip(launch.words, *(x.words for x in neighbours), strict=True)
    moves = [(*(move(word, x) for x in moved), int(is_tile_scratch(word))) for word, *moved in rows]
    return InnerLaunch(launch.items, map_leaves(placed, launch.arguments), tuple(moves))

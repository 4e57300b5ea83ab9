"""From the calls of a graph to the steps of a pipeline: which elementwise work shares a kernel.

The calls are visited once, from the last to the first, so the readers of a value are settled
before the value is. An elementwise value is then computed inside the kernel that reads it. If
several read it, each computes it again if it is cheap, and otherwise it is stored.

Each step has a level, which is higher than that of any step that reads its results. The steps run
from the highest level down, and elementwise work of one level and shape is one kernel.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import count
from typing import NamedTuple

import numpy as np

from lanewise.kernels.body import IDENTITY, BodyChain, Link, weight_of
from lanewise.kernels.descriptions import Description, Map, Step, Use
from lanewise.kernels.indexing import IndexMap, MappedAxis
from lanewise.kernels.layout import Layout
from lanewise.kernels.planner.graph import (
    Assembled,
    TracedCall,
    TracedValue,
    Viewed,
    calls_in_order,
)
from lanewise.kernels.planner.pipeline import Pipeline

# A temporary costs a store, a load for each reader, and another loop. This many instructions that
# are computed again cost about as much. The bound also keeps the work linear in the graph's size.
_MOST_RECOMPUTED = 24
# A kernel of more calls than this spills its registers, and takes long to compile.
_MOST_CALLS = 128
# Each slice of a value needs its own copy of the code. Past this many instructions, it is stored.
_MOST_COPIED = 400
# Each copy of a heavy call counts as one more call for every so many of its instructions.
_WEIGHT_OF_A_CALL = 6
_LEAST_REPEATS = 16
# A kernel computes up to this many channels of a pixel side by side, if there are enough pixels.
_MOST_CHANNELS, _LEAST_PIXELS = 4, 64


class _Read(NamedTuple):
    """A value as a kernel sees it. The view has the shape of the kernel's work."""

    value: TracedValue
    view: IndexMap


@dataclass(eq=False)
class _MapDraft:
    """An elementwise kernel that is still being filled."""

    shape: tuple[int, ...]
    level: int
    swapped: bool = False
    stores: list[tuple[_Read, Use]] = field(default_factory=list)
    calls: int = 0


def pipeline_of(inputs: Sequence[TracedValue], results: Sequence[TracedValue]) -> Pipeline:
    return _Joiner(inputs, results).pipeline()


class _Joiner:
    def __init__(self, inputs: Sequence[TracedValue], results: Sequence[TracedValue]) -> None:
        self._calls = calls_in_order(results)
        self._order = {call: number for number, call in enumerate(self._calls)}
        self._readers = Counter([*results, *(x for call in self._calls for x in call.operands)])
        self._costs = self._costs_of_recomputing()
        self._by_channel = _values_by_channel(self._calls)
        self._numbers = count(len(inputs))
        self._arrays = {value: number for number, value in enumerate(inputs)}
        """The array of each value that is in memory."""
        self._layouts = {number: value.layout for value, number in self._arrays.items()}
        self._storers: dict[TracedValue, _MapDraft] = {}
        self._sites: defaultdict[TracedValue, dict[tuple[_MapDraft, IndexMap], None]]
        self._sites = defaultdict(dict)
        """The kernels that read each value, and through which views."""
        self._levels: dict[TracedValue, int] = {}
        """The least level at which each value that must be in memory can be written."""
        self._open: dict[tuple[tuple[int, ...], int, bool], _MapDraft] = {}
        self._drafts: list[_MapDraft] = []
        self._others: list[tuple[TracedCall, int, list[_MapDraft | None]]] = []
        self._results = tuple(map(self._result, results))
        for call in reversed(self._calls):
            self._visit(call)

    def pipeline(self) -> Pipeline:
        levelled = [(draft.level, self._map_step(draft)) for draft in self._drafts]
        for call, level, loaders in self._others:
            levelled += [(level, step) for step in self._other_steps(call, loaders)]
        steps = [step for _, step in sorted(levelled, key=lambda pair: -pair[0])]
        return Pipeline(tuple(_with_stores_joined(steps, self._results)), self._results)

    def _costs_of_recomputing(self) -> dict[TracedValue, float]:
        """The instructions that each elementwise value takes, from values that are in memory."""
        costs: dict[TracedValue, float] = {}

        def cost_of(operand: TracedValue, reader: TracedCall) -> float:
            if operand.layout.size < reader.results[0].layout.size:
                return 0  # It is broadcast, and so computed only once.
            cost = costs.get(operand, 0)
            is_stored = self._readers[operand] > 1 and cost > _MOST_RECOMPUTED
            return 0 if is_stored else cost

        for call in self._calls:
            if isinstance(work := call.description, Map | Viewed):
                own = weight_of(work.body) if isinstance(work, Map) else 0
                cost = own + sum(cost_of(x, call) for x in dict.fromkeys(call.operands))
                costs |= dict.fromkeys(call.results, cost)
        return costs

    # The pass from the results back to the inputs.

    def _result(self, value: TracedValue) -> int:
        """The array of a result. One that is a view, an input or given twice is copied."""
        if (
            value.call is None
            or isinstance(value.call.description, Viewed)
            or value in self._arrays
        ):
            number = self._new_array(value.layout)
            self._store(value, Use(number), self._draft(value.layout, level=0))
            return number
        self._levels[value] = 0
        return self._array_of(value)

    def _visit(self, call: TracedCall) -> None:
        work, value = call.description, call.results[0]
        if isinstance(work, Viewed):
            (base,) = call.operands
            if _is_worth_packing(work.view, [view for _, view in self._sites[value]]):
                draft = self._storers[value] = self._draft(value.layout, self._level_of(value))
                draft.stores.append((_whole(value), Use(self._array_of(value))))
                self._sites[value] = {(draft, IndexMap.whole(draft.shape)): None}
                self._levels.pop(value, None)
            self._sites[base] |= {(at, work.view.then(x)): None for at, x in self._sites[value]}
            if value in self._levels:
                self._need(base, self._levels[value])
        elif isinstance(work, Assembled):
            self._visit_pieces(call, work)
        elif isinstance(work, Map):
            self._visit_map(call, work)
        else:
            level, loaders = max(map(self._level_of, call.results)), []
            for operand in call.operands:
                loaders.append(self._loader(operand, level) if len(call.operands) == 1 else None)
                if loaders[-1] is None:
                    self._need(operand, level + 1)
            self._others.append((call, level, loaders))

    def _visit_map(self, call: TracedCall, work: Map) -> None:
        sites: dict[tuple[_MapDraft, IndexMap], None] = {}
        for value in call.results:
            if self._must_store(value):
                whole = IndexMap.whole(value.layout.shape)
                views = _channels_of(whole) if value in self._by_channel else [whole]
                draft = self._storers[value] = self._storer_of(value, views)
                draft.stores += [(_Read(value, x), _use(self._array_of(value), x)) for x in views]
                sites |= {(draft, view): None for view in views}
            else:
                sites |= self._sites[value]
        extra = weight_of(work.body) // _WEIGHT_OF_A_CALL if len(sites) > 1 else 0
        for draft, view in sites:
            draft.calls += bool(call.operands) + extra
            for operand, own in _reads_of(call):
                self._sites[operand][draft, own.then(view)] = None
            for table in _tables_of(call):
                self._need(table, draft.level + 1)

    def _must_store(self, value: TracedValue) -> bool:
        sites, cost = self._sites[value], self._costs[value]
        if value in self._levels:
            return True
        if not cost:
            return False
        # An index must be checked even where a view leaves its element out.
        if value.call and _tables_of(value.call) and not _are_all_of([view for _, view in sites]):
            return True
        # Work on a smaller array would be repeated wherever that array is broadcast.
        if any(view.repeats for _, view in sites):
            return True
        if cost > _MOST_RECOMPUTED and any(draft.calls >= _MOST_CALLS for draft, _ in sites):
            return True
        # Different slices of an axis share no element, so only their code is repeated.
        times = len({(draft, _unplaced(view)) for draft, view in sites})
        # Storing is cheaper if several kernels read the value, since the first of them can do it.
        most = _MOST_RECOMPUTED // (3 if len({draft for draft, _ in sites}) > 1 else 1)
        return cost * (times - 1) > most or cost * (len(sites) - 1) > _MOST_COPIED

    def _storer_of(self, value: TracedValue, views: Sequence[IndexMap]) -> _MapDraft:
        """The first kernel that reads the value, if it can store it too, or else an earlier one."""
        level, layout = self._level_of(value), value.layout._replace(shape=views[0].shape)
        first = [site for site in self._sites[value] if site[0].level == level - 1]
        draft = self._open.get((layout.shape, level - 1, layout.swapped))
        is_open = draft is not None and draft.calls < _MOST_CALLS
        reads_as_stored = all(at is draft and view in views for at, view in first)
        if is_open and first and reads_as_stored and self._levels.get(value, 0) < level:
            return first[0][0]
        return self._draft(layout, level)

    def _visit_pieces(self, call: TracedCall, work: Assembled) -> None:
        (value,) = call.results
        array, level = self._array_of(value), self._level_of(value)
        for number, (piece, view) in enumerate(zip(call.operands, work.views, strict=True)):
            is_alone = piece.call is not None and self._readers[piece] == 1 and view.is_whole
            is_background = work.has_background and number == 0
            if is_alone and isinstance(piece.call and piece.call.description, Assembled):
                # Nothing else sees the array as it was, so it is updated in place.
                self._arrays[piece], self._levels[piece] = array, level + is_background
                continue
            # Pieces share a kernel only for the work that they may share. One that fills an edge,
            # or is only copied, would just tie distant parts of the array to one tile.
            is_large = 1 < len(work.views) > value.layout.size / max(4 * piece.layout.size, 1)
            if is_large and isinstance(piece.call and piece.call.description, Map):
                draft = self._draft(piece.layout._replace(swapped=False), level + is_background)
            else:
                self._drafts.append(draft := _MapDraft(view.shape, level + is_background))
            self._store(piece, Use(array, view), draft)

    def _loader(self, operand: TracedValue, level: int) -> _MapDraft | None:
        """A kernel for one reader alone, which may then do that work as it loads."""
        if operand.call is None:
            return None
        draft = _MapDraft(operand.layout.shape, level)
        self._store(operand, Use(self._new_array(operand.layout._replace(swapped=False))), draft)
        return draft

    def _level_of(self, value: TracedValue) -> int:
        return max([self._levels.get(value, 0), *(at.level + 1 for at, _ in self._sites[value])])

    def _need(self, value: TracedValue, level: int) -> None:
        self._levels[value] = max(level, self._levels.get(value, 0))

    def _store(self, value: TracedValue, use: Use, draft: _MapDraft) -> None:
        draft.stores.append((_whole(value), use))
        draft.calls += 1
        self._sites[value][draft, IndexMap.whole(draft.shape)] = None

    def _draft(self, layout: Layout, level: int) -> _MapDraft:
        key = layout.shape, level, layout.swapped
        if key not in self._open or self._open[key].calls >= _MOST_CALLS:
            self._open[key] = _MapDraft(*key)
            self._drafts.append(self._open[key])
        return self._open[key]

    def _array_of(self, value: TracedValue) -> int:
        if value not in self._arrays:
            self._arrays[value] = self._new_array(value.layout)
        return self._arrays[value]

    def _new_array(self, layout: Layout) -> int:
        self._layouts[number := next(self._numbers)] = layout
        return number

    # The steps.

    def _other_steps(self, call: TracedCall, loaders: Sequence[_MapDraft | None]) -> Iterator[Step]:
        """The step of a call that is not elementwise, after any that it cannot take in."""
        description = call.description
        assert isinstance(description, Description)
        inputs, names = [], [call.name]
        for operand, loader in zip(call.operands, loaders, strict=True):
            if loader is None or not self._is_computed_in(
                loader, self._through_views(_whole(operand), None)
            ):
                inputs.append(self._use_of(operand))
                continue
            step = self._map_step(loader)
            assert isinstance(step.description, Map)
            layouts = [use.layout(self._layouts[use.array]) for use in step.inputs]
            if (both := description.after(step.description, *layouts)) is None:
                yield step
                inputs += step.outputs
            else:
                description, inputs, names = both, list(step.inputs), [*step.names, call.name]
        outputs = tuple(Use(self._array_of(value)) for value in call.results)
        yield Step(description, tuple(inputs), outputs, tuple(names), call.first_word)

    def _through_views(self, read: _Read, draft: _MapDraft | None) -> _Read:
        """The read as one of a value that is no view, or that another kernel has stored."""
        value, view = read
        while value.call is not None and isinstance(work := value.call.description, Viewed):
            if self._storers.get(value, draft) is not draft:
                break
            value, view = value.call.operands[0], work.view.then(view)
        return _Read(value, view)

    def _is_computed_in(self, draft: _MapDraft, read: _Read) -> bool:
        if read.value in self._storers:
            return self._storers[read.value] is draft
        return isinstance(read.value.call and read.value.call.description, Map)

    def _map_step(self, draft: _MapDraft) -> Step:
        """One `Map` that computes what the draft stores from the values that are in memory."""
        # The stores were found last to first, but a lone kernel should write the results in turn.
        stored, outputs = zip(*sorted(draft.stores, key=lambda x: x[1].array), strict=True)
        wanted = [self._through_views(read, draft) for read in stored]
        operands: dict[tuple[TracedCall, IndexMap], list[_Read]] = {}
        leaves: dict[_Read, None] = {}
        pending = list(wanted)
        while pending:
            value, view = read = pending.pop()
            if value.call is None or not self._is_computed_in(draft, read):
                leaves[read] = None
            elif (value.call, view) not in operands:
                found = (_Read(x, own.then(view)) for x, own in _reads_of(value.call))
                operands[value.call, view] = [self._through_views(each, draft) for each in found]
                pending += operands[value.call, view]
        # The first input decides the order of the result's axes in memory.
        reads = sorted(leaves, key=lambda x: (x.view.repeats, self._array_of(x.value)))
        links = sorted(operands, key=lambda link: self._order[link[0]])
        maps = [call.description for call, _ in links if isinstance(call.description, Map)]
        parameters = list(dict.fromkeys(x for each in maps for x in each.parameters))

        pairs = (
            zip(_tables_of(call), each.tables, strict=True)
            for (call, _), each in zip(links, maps, strict=True)
        )
        tables = list(dict.fromkeys(table for each in pairs for table in each))

        numbers: dict[object, int] = {x: n for n, x in enumerate([*reads, *parameters, *tables])}
        chain, total = [], len(numbers)
        for (call, view), each in zip(links, maps, strict=True):
            own_tables = zip(_tables_of(call), each.tables, strict=True)
            arguments = (*operands[call, view], *each.parameters, *own_tables)
            chain.append(Link(each.body, tuple(numbers[x] for x in arguments)))
            computed = (_Read(value, view) for value in call.results)
            numbers |= {x: n for n, x in enumerate(computed, total) if x not in leaves}
            total += len(call.results)
        body = BodyChain(tuple(chain), tuple(numbers[read] for read in wanted))
        formats = tuple(read.value.layout.format for read in stored)
        return Step(
            Map(body, formats, tuple(parameters), None, draft.swapped, tuple(x for _, x in tables)),
            self._uses(reads) + tuple(self._use_of(table) for table, _ in tables),
            outputs,
            tuple(call.name for call in dict(links) if call.name) or ("copy",),
        )

    def _use_of(self, value: TracedValue) -> Use:
        base, view = self._through_views(_whole(value), None)
        return _use(self._array_of(base), view)

    def _uses(self, reads: Sequence[_Read]) -> tuple[Use, ...]:
        """A `Map` broadcasts by itself, so only its first input may need a view for that."""
        views = [_unbroadcast(read.view) for read in reads]
        if np.broadcast_shapes(*(view.shape for view in views)) != reads[0].view.shape:
            views[0] = reads[0].view
        return tuple(_use(self._array_of(x.value), y) for x, y in zip(reads, views, strict=True))


def _unbroadcast(view: IndexMap) -> IndexMap:
    """The smallest view, of no lower rank than its base, that NumPy's rule broadcasts to this."""
    axes = [axis if axis.step else MappedAxis(min(axis.extent, 1)) for axis in view.axes]
    while len(axes) > len(view.base) and axes[0] == MappedAxis(1):
        del axes[0]
    return replace(view, axes=tuple(axes))


def _use(array: int, view: IndexMap) -> Use:
    return Use(array, None if view.is_whole else view)


@lru_cache(maxsize=4096)
def _reads_of(call: TracedCall) -> list[_Read]:
    """The operands of an elementwise call but its tables, broadcast to the shape of its work."""
    footprint, tables = call.footprint, getattr(call.description, "tables", ())
    operands = call.operands[: len(call.operands) - len(tables)]
    return [
        _Read(x, IndexMap.placing(x.layout.shape, (r.axis for r in reaches), footprint.shape))
        for x, reaches in zip(operands, footprint.inputs, strict=False)
    ]


def _tables_of(call: TracedCall) -> Sequence[TracedValue]:
    return call.operands[len(_reads_of(call)) :]


def _whole(value: TracedValue) -> _Read:
    return _Read(value, IndexMap.whole(value.layout.shape))


def _values_by_channel(calls: Sequence[TracedCall]) -> set[TracedValue]:
    """Those of a few channels that depend on something computed for each pixel, such as its norm.

    A kernel over the pixels stores them a channel at a time, and so computes that only once.
    """
    found: set[TracedValue] = set()
    for call in calls:
        layout = call.results[0].layout
        if not isinstance(call.description, Map) or len(layout.shape) < 2 or layout.swapped:
            continue
        *pixels, channels = layout.shape
        if not (1 < channels <= _MOST_CHANNELS and math.prod(pixels) >= _LEAST_PIXELS):
            continue
        for value, view in _reads_of(call):
            is_per_pixel = view.axes[-1].base is None and value.layout.size == math.prod(pixels)
            if value in found or (is_per_pixel and _is_elementwise(value)):
                found.update(call.results)
    return found


def _is_elementwise(value: TracedValue) -> bool:
    while value.call is not None and isinstance(value.call.description, Viewed):
        (value,) = value.call.operands
    return isinstance(value.call and value.call.description, Map)


def _channels_of(whole: IndexMap) -> list[IndexMap]:
    starts = ((*whole.starts[:-1], channel) for channel in range(whole.base[-1]))
    return [IndexMap(whole.base, start, whole.axes[:-1]) for start in starts]


def _are_all_of(views: Sequence[IndexMap]) -> bool:
    """Whether each view is the whole of its base, or they are all of its channels."""
    if all(view.is_whole for view in views):
        return True
    whole = IndexMap.whole(views[0].base)
    is_few = bool(whole.base) and whole.base[-1] <= _MOST_CHANNELS
    return is_few and set(views) == set(_channels_of(whole))


def _unplaced(view: IndexMap) -> IndexMap:
    """The view, moved to the start of each axis of the base of which it takes one position."""
    moving = {axis.base for axis in view.axes}
    return replace(view, starts=tuple(x * (n in moving) for n, x in enumerate(view.starts)))


def _is_worth_packing(view: IndexMap, readers: Sequence[IndexMap]) -> bool:
    """Whether a column, say, is read over and over as a row, which is faster from a dense copy."""
    moving = [number for number, axis in enumerate(view.axes) if axis.step]
    if not moving or view.repeats or view.axes[moving[-1]][1:] == (len(view.base) - 1, 1):
        return False
    repeated = (x for x in readers if math.prod(x.shape) >= _LEAST_REPEATS * math.prod(view.shape))
    return any(x.axes[-1].base == moving[-1] for x in repeated if x.axes)


def _with_stores_joined(steps: Sequence[Step], results: Sequence[int]) -> list[Step]:
    """A `Map` that alone reads a step's results, and nothing else, joins that step's stores."""
    readers = Counter([*results, *(use.array for step in steps for use in step.inputs)])
    joined: dict[int, Step] = {}
    writers: dict[tuple[Use, ...], int] = {}
    for number, step in enumerate(steps):
        earlier = writers.get(tuple(Use(use.array) for use in step.inputs))
        is_alone = all(readers[use.array] == 1 for use in step.inputs)
        if earlier is not None and is_alone and (both := _stored_by(joined[earlier], step)):
            del joined[earlier]
            step = both
        joined[number], writers[step.outputs] = step, number
    return list(joined.values())


def _stored_by(first: Step, second: Step) -> Step | None:
    """The second step may see the results with axes of one position added or left out."""
    work, (view, *other_views) = second.description, {use.view for use in second.inputs}
    if not isinstance(work, Map) or other_views:
        return None
    outputs = second.outputs
    if view is not None:
        back = IndexMap.splitting(view.shape, view.base)
        if back is None or view != IndexMap.splitting(view.base, view.shape):
            return None
        outputs = tuple(Use(n, back if own is None else own.then(back)) for n, own in outputs)
    if work.body == IDENTITY and not work.swapped:
        return replace(first, outputs=outputs)
    if (both := first.description.before(work)) is None:
        return None
    return replace(first, description=both, outputs=outputs, names=first.names + second.names)

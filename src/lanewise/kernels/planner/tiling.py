"""From steps to passes. A pass runs several steps on one tile after another.

A tile is a box of the pass's last array. Going back through the steps, their footprints say what
each must compute for it, halos included. What only the pass itself reads then needs no more room
than one tile takes, and never leaves the cache.

Footprints treat each axis apart from the others, so most of the work here is on one `Cut`.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property, lru_cache
from itertools import count, product
from typing import NamedTuple

from lanewise.kernels.descriptions import Step, Use
from lanewise.kernels.footprint import Footprint, Reach, Reaches, elements_of
from lanewise.kernels.geometry import ceil_divide
from lanewise.kernels.indexing import Box, IndexMap, box_of
from lanewise.kernels.launch import in_cache_lines
from lanewise.kernels.layout import Layout
from lanewise.targets.tuning import PlannerTuning

_FIRST_STEPS, _MOST_STEPS = 24, 768
_MOST_SKIPPED = 32
# Tiles that differ in more than their place are planned apart. This many kinds along one axis, as
# when every tile reads one fixed row, mean that the axis is no good to cut.
_MOST_RUNS = 6
# A step whose work along a cut is this many times shorter than the cut only fills in an edge.
_EDGE_SHARE = 8


class Along(NamedTuple):
    """An axis, and how many of its positions pass for each position along another."""

    axis: int
    rate: Fraction | int

    @staticmethod
    def of(axis: int, rate: Fraction | int, divisor: Fraction | int = 1) -> Along:
        """A whole rate is kept as an int, with which planning is several times faster."""
        exact = rate if divisor == 1 else Fraction(rate) / divisor
        return Along(axis, exact.numerator if exact.denominator == 1 else exact)


class Port:
    """An array as one step reads or writes it."""

    def __init__(self, use: Use, reaches: Reaches, whole: Layout) -> None:
        self.array, self.reaches, self.layout = use.array, reaches, use.layout(whole)
        self.view = view = use.view or IndexMap.whole(whole.shape)
        self.follows: dict[int, Along] = {}
        """For an axis of the work, the axis of the array that moves with it. The rate is 0 if
        that does not advance steadily."""
        for number, (reach, axis) in enumerate(zip(reaches, view.axes, strict=True)):
            if reach.axis is not None and reach.moves and axis.base is not None:
                is_steady = axis.step > 0 and view.outermost(axis.base) == number
                rate = (reach.rate or 0) * axis.step * is_steady
                self.follows[reach.axis] = Along.of(axis.base, rate)

    def span(self, axis: int, work: Box) -> range:
        """What a box of the work takes, along one axis of the array."""
        return self.view.span(axis, elements_of(self.reaches, work, self.layout.shape))

    def work_writing(self, axis: int, span: range) -> range:
        """The work that writes into a span of the array. A step that does not move has one unit."""
        start, number = self.view.starts[axis], self.view.outermost(axis)
        if number is None:
            return range(int(span.start > start), int(span.stop > start))
        extent, _, step = self.view.axes[number]
        thickness = len(self.view.span(axis)) - (extent - 1) * step
        ends = span.start - start - thickness + 1, span.stop - start
        first, stop = (min(max(ceil_divide(end, step), 0), extent) for end in ends)
        reach = self.reaches[number]
        start = reach.work_before(first - first % reach.width, extent)
        return range(start, reach.work_before(stop, extent) if first < stop else start)


@dataclass(eq=False)
class BoundStep:
    """A step on arrays of known layouts."""

    step: Step
    footprint: Footprint
    inputs: list[Port]
    outputs: list[Port]
    only_checks: bool = False
    """Whether it stops once it has looked for input to refuse."""

    @staticmethod
    def of(step: Step, layouts: Mapping[int, Layout]) -> BoundStep:
        footprint = step.description.footprint(*(x.layout(layouts[x.array]) for x in step.inputs))
        inputs, outputs = (
            [Port(use, each, layouts[use.array]) for use, each in zip(uses, reaches, strict=True)]
            for uses, reaches in (
                (step.inputs, footprint.inputs),
                (step.outputs, footprint.outputs),
            )
        )
        return BoundStep(step, footprint, inputs, outputs)

    @cached_property
    def ports(self) -> list[Port]:
        return self.inputs + self.outputs

    def windows_along(self, axis: int) -> list[tuple[Reach, int]]:
        """The windows that slide along an axis of the work, each with the cells that it has."""
        first = self.inputs[0]
        pairs = zip(first.reaches, first.layout.shape, strict=True)
        return [(reach, cells) for reach, cells in pairs if reach.windows and reach.axis == axis]


class Spans(NamedTuple):
    """What one tile covers along a cut."""

    work: dict[BoundStep, range]
    """A step with nothing to do is left out."""
    arrays: dict[int, range]
    """What is written or read of each array that the pass writes."""
    form: Hashable
    """It is equal for two tiles that differ only in their place."""


@dataclass
class Cut:
    """One axis of a pass's last array, and the axis that moves with it in each step and array."""

    axis: int
    extent: int
    arrays: dict[int, Along]
    work: dict[BoundStep, Along | None] = field(default_factory=dict)
    """The steps that can be cut, last first. None is for one that writes at a single position."""

    @staticmethod
    def of(nodes: Sequence[BoundStep], array: int, axis: int, extent: int) -> Cut:
        """Takes in as many of the nodes as it can. The others must be able to run before them."""
        cut = Cut(axis, extent, {array: Along(axis, 1)})
        if cut._scan(nodes, is_final=False):
            # A step that gives another result may read arrays that were not yet known to follow.
            cut = Cut(axis, extent, cut.arrays)
            cut._scan(nodes, is_final=True)
            used = {port.array for node in cut.work for port in node.ports}
            cut.arrays = {array: along for array, along in cut.arrays.items() if array in used}
        return cut

    def _scan(self, nodes: Sequence[BoundStep], is_final: bool) -> bool:
        """Unless it is final, it ignores steps that the pass has no link to, and says if it did."""
        read, needed_whole, skipped, has_ignored = set[int](), set[int](), 0, False
        for node in reversed(nodes):
            is_free = needed_whole.isdisjoint(port.array for port in node.outputs)
            if is_free and self._take(node, read):
                needed_whole.update(x.array for x in node.inputs if not self._can_read(node, x))
                read.update(port.array for port in node.inputs)
                skipped = 0
            elif (skipped := skipped + 1) > _MOST_SKIPPED or not self.work:
                break
            elif is_final or any(x.array in read or x.array in self.arrays for x in node.ports):
                needed_whole.update(port.array for port in node.ports)
            else:
                has_ignored = True
        return has_ignored

    def _take(self, node: BoundStep, read: Collection[int]) -> bool:
        """A step whose results the pass does not read is taken for an input that it shares."""
        is_read = any(port.array in read or port.array in self.arrays for port in node.outputs)
        known = [x for x in (node.outputs if is_read else node.inputs) if x.array in self.arrays]
        if not known:
            return False
        axis, rate = self.arrays[known[0].array]
        moving = [(n, x.rate) for n, x in known[0].follows.items() if x.axis == axis and x.rate]
        if not moving:
            if is_read and all(map(self._is_fixed, node.outputs)):
                self.work[node] = None
            return node in self.work
        work = Along.of(moving[0][0], rate, moving[0][1])
        implied = [(port.array, _implied(port, work)) for port in node.ports]
        written = dict(implied[len(node.inputs) :])
        agrees = all(
            along is not None and along == self.arrays.get(array, written[array])
            for array, along in implied[len(node.inputs) :]
        )
        is_steady = all(reach.rate for reach, _ in node.windows_along(work.axis))
        if not (agrees and is_steady and node.footprint.units[work.axis]):
            return False
        self.work[node] = work
        self.arrays |= {n: x for n, x in reversed(implied) if x and n not in self.arrays}
        return True

    def _is_fixed(self, port: Port) -> bool:
        along = self.arrays.get(port.array)
        return along is not None and port.view.outermost(along.axis) is None

    def _can_read(self, node: BoundStep, port: Port) -> bool:
        """Whether the step could read the array tile by tile, as it is written."""
        work, along = self.work[node], self.arrays.get(port.array)
        if work is None:
            return True
        if node.footprint.shape[work.axis] * _EDGE_SHARE <= self.extent * work.rate:
            return (
                work.axis not in port.follows
                or along is None
                or (port.follows[work.axis].axis == along.axis)
            )
        return along is not None and _implied(port, work) == along

    @property
    def unit(self) -> int:
        """Tiles start at multiples of this, so that every array and step is cut at whole units."""
        rates = [along.rate for along in self.arrays.values()]
        rates += [Fraction(x.rate, n.footprint.units[x.axis]) for n, x in self.work.items() if x]
        return math.lcm(*(rate.denominator for rate in rates))

    def box(self, node: BoundStep, positions: range, whole: Box | None = None) -> Box:
        """A box of a step's work, narrowed to some positions along this cut."""
        box, work = whole or box_of(node.footprint.shape), self.work[node]
        return box if work is None else (*box[: work.axis], positions, *box[work.axis + 1 :])

    def share(self, array: int, start: int, stop: int, shape: Sequence[int]) -> range:
        """The part of an array that belongs to a tile. The last tile takes whatever is left."""
        axis, rate = self.arrays[array]
        end = shape[axis] if stop >= self.extent else min(int(stop * rate), shape[axis])
        return range(int(start * rate), end)

    def spans(self, start: int, shares: Mapping[int, range]) -> Spans:
        """Goes back through the steps, from what the tile at `start` must write to all it needs."""
        written = {port.array for node in self.work for port in node.outputs}
        needed, spans, form = dict(shares), Spans({}, {}, None), list[Hashable]()
        for node, along in self.work.items():
            wanted = [
                port.work_writing(self.arrays[port.array].axis, needed[port.array])
                for port in node.outputs
                if needed.get(port.array)
            ]
            if not (work := _hull(wanted)):
                form.append(tuple(each.start == 0 for each in wanted))
                continue
            if along is not None:
                unit = node.footprint.units[along.axis] or 1
                stop = min(ceil_divide(work.stop, unit) * unit, node.footprint.shape[along.axis])
                work = range(work.start // unit * unit, stop)
                form.append((work.start - start * along.rate, len(work)))
                for reach, extent in node.windows_along(along.axis):
                    cells = reach.elements(work, extent)
                    form.append((cells.start - work.start * (reach.rate or 0), len(cells)))
            spans.work[node], box = work, self.box(node, work)
            for port in (port for port in node.ports if port.array in written):
                axis, rate = self.arrays[port.array]
                span = port.span(axis, box)
                form.append((span.start - start * rate, len(span)))
                spans.arrays[port.array] = _hull([span, spans.arrays.get(port.array, span)])
                if port in node.inputs:
                    needed[port.array] = _hull([span, needed.get(port.array, span)])
        return spans._replace(form=tuple(form))


def _implied(port: Port, work: Along) -> Along | None:
    along = port.follows.get(work.axis)
    return Along.of(along.axis, along.rate * work.rate) if along and along.rate else None


class RunAlong(NamedTuple):
    """Neighbouring tiles along a cut that differ only in their place."""

    first: int
    tiles: int


class TileBoxes(NamedTuple):
    work: dict[BoundStep, Box]
    temporaries: dict[int, Box]


@dataclass
class Pass:
    """Steps that cross memory together: several tile by tile, or one alone."""

    nodes: Sequence[BoundStep]
    layouts: Mapping[int, Layout]
    temporaries: Collection[int] = ()
    """The arrays that only this pass uses, of which a tile at a time is enough."""
    complete: Collection[int] = ()
    """The arrays that the tiles must compute all of between them, whatever is read."""
    cuts: list[tuple[Cut, int]] = field(default_factory=list)
    """Each with the length of a tile along it."""
    runs: list[list[RunAlong]] = field(default_factory=list)
    """Those along each cut."""
    _known: dict[tuple[int, int, int], Spans | None] = field(default_factory=dict)

    def __str__(self) -> str:
        work = " | ".join(", ".join(node.step.names) for node in self.nodes)
        if not self.cuts:
            return work
        last = _last_array(self.nodes)
        shape = self._shape(last, {last: [length for _, length in self.cuts]})
        return f"{work} (in tiles of {shape})"

    def tile(self, index: Sequence[int]) -> TileBoxes:
        work = {node: box_of(node.footprint.shape) for node in self.nodes}
        boxes = {array: list(box_of(self.layouts[array].shape)) for array in self.temporaries}
        for (cut, length), number in zip(self.cuts, index, strict=True):
            spans = self._spans(cut, length, number)
            assert spans is not None
            work = {x: cut.box(x, spans.work[x], work[x]) for x in work if x in spans.work}
            for array, box in boxes.items():
                box[cut.arrays[array].axis] = spans.arrays.get(array, range(0))
        return TileBoxes(work, {array: tuple(box) for array, box in boxes.items()})

    def tile_bytes(self, tile: TileBoxes) -> dict[int, int]:
        boxes = tile.temporaries.items()
        return {n: math.prod(map(len, box)) * self.layouts[n].format.size for n, box in boxes}

    def fit(self, tuning: PlannerTuning) -> bool:
        """Chooses tiles whose working set is within the budget, or near it. False if none are."""
        last = _last_array(self.nodes)
        layout, lengths = self.layouts[last], dict[int, list[int]]()
        budget, limit = tuning.tile_bytes, tuning.tile_bytes * tuning.most_budgets
        for axis in layout.order:
            if self._working_set(lengths) <= budget:
                break
            cut = Cut.of(self.nodes, last, axis, layout.shape[axis])
            if chosen := self._choose(cut, lengths, tuning):
                length, lengths, has_halo = chosen
                self.cuts.append((cut, length))
                # Fewer steps would have a smaller halo, which is better than leaving the cache.
                limit = min(limit, 2 * budget) if has_halo else limit
        size = self._working_set(lengths)
        counts = [ceil_divide(cut.extent, length) for cut, length in self.cuts]
        if size > limit or (size > budget and math.prod(counts) < tuning.least_large_tiles):
            return False

        def is_small(index: Sequence[int]) -> bool:
            """A tile at an edge may need far more than one in the middle, as when it wraps."""
            pairs = zip(self.cuts, index, strict=True)
            can_run = all(self._spans(cut, length, number) for (cut, length), number in pairs)
            return can_run and self._scratch(self.tile_bytes(self.tile(index))) <= 2 * max(
                size, budget
            )

        if not is_small([0] * len(counts)):
            return False
        self.runs = [self._runs(cut, length) for cut, length in self.cuts]
        firsts = product(*([run.first for run in runs] for runs in self.runs))
        return all(self.runs) and all(map(is_small, firsts))

    def _choose(
        self, cut: Cut, lengths: Mapping[int, list[int]], tuning: PlannerTuning
    ) -> tuple[int, dict[int, list[int]], bool] | None:
        """A tile's length along one more cut, the arrays' lengths then, and if there is a halo."""
        budget, unit, units = tuning.tile_bytes, cut.unit, ceil_divide(cut.extent, cut.unit)
        if len(cut.work) < len(self.nodes) or units < 2 or not self._is_new(cut):
            return None
        if (middle := self._spans(cut, unit, units // 2)) is None:
            return None
        halos = {
            n: max(len(x) - int(unit * cut.arrays[n].rate), 0) for n, x in middle.arrays.items()
        }
        before = [-1] * len(self.cuts)

        def with_length(length: int) -> dict[int, list[int]]:
            """An array that does not follow the cut has the length -1 along it."""
            along = {n: math.ceil(length * x.rate + halos.get(n, 0)) for n, x in cut.arrays.items()}
            return {n: [*lengths.get(n, before), along.get(n, -1)] for n in {*lengths, *along}}

        # The halo is computed twice, and short runs of memory are spent mostly on their ends.
        for_halos = max((halo / cut.arrays[n].rate for n, halo in halos.items()), default=0)
        largest = max(cut.arrays, key=lambda array: _bytes_of(self.layouts[array]))
        axis, rate = cut.arrays[largest]
        run = _dense(self.layouts[largest]).strides[axis] * rate
        least = max(for_halos * tuning.tile_to_halo, budget // tuning.most_runs / run)
        self.cuts.append((cut, 0))
        most = _longest(units, lambda n: self._working_set(with_length(n * unit)) <= budget)
        self.cuts.pop()
        tiles = ceil_divide(units, max(most, math.ceil(least / unit), 1))
        length = ceil_divide(units, tiles) * unit
        return (length, with_length(length), for_halos > 0) if tiles > 1 else None

    def _is_new(self, cut: Cut) -> bool:
        """Whether it moves along other axes than the earlier cuts, in each array and step."""
        for other, _ in self.cuts:
            pairs = [(x, other.arrays.get(array)) for array, x in cut.arrays.items()]
            works = [(x, other.work[node]) for node, x in cut.work.items()]
            if any(a and b and a.axis == b.axis for a, b in (*pairs, *works)):
                return False
        return True

    def _shape(self, array: int, lengths: Mapping[int, list[int]]) -> tuple[int, ...]:
        shape = list(self.layouts[array].shape)
        for (cut, _), length in zip(self.cuts, lengths.get(array, ()), strict=False):
            if length >= 0:
                axis = cut.arrays[array].axis
                shape[axis] = min(length, shape[axis])
        return tuple(shape)

    def _working_set(self, lengths: Mapping[int, list[int]]) -> int:
        """The bytes that a tile touches, but for arrays that no cut would make smaller."""
        arrays = lengths or {port.array: [] for node in self.nodes for port in node.ports}
        sizes = {
            n: math.prod(self._shape(n, lengths)) * self.layouts[n].format.size for n in arrays
        }
        own = {array: sizes.pop(array) for array in self.temporaries}
        return self._scratch(own) + sum(sizes.values())

    def _scratch(self, sizes: Mapping[int, int]) -> int:
        return place_temporaries([[node] for node in self.nodes], sizes)[1]

    def _runs(self, cut: Cut, length: int) -> list[RunAlong]:
        """All the tiles along a cut, or none if some cannot be run.

        A span that is clamped at an edge falls behind one that is not, and never catches up. So
        where two tiles have the same form, all those between them have it too.
        """
        runs, first, total = list[RunAlong](), 0, ceil_divide(cut.extent, length)

        def form(number: int) -> Hashable:
            return (spans := self._spans(cut, length, number)) and spans.form

        while first < total:
            if (own := form(first)) is None or len(runs) == _MOST_RUNS:
                return []
            # The last tile always stands alone, because it takes whatever is left of each array.
            others = max(total - first - 2, 0)
            if others and form(total - 2) != own:
                others = _longest(others, lambda n: form(first + n) == own)  # noqa: B023
            runs.append(RunAlong(first, 1 + others))
            first += 1 + others
        return runs

    def _spans(self, cut: Cut, length: int, number: int) -> Spans | None:
        """None if the tile would touch more than its own share of an array that is kept."""
        if (key := (cut.axis, length, number)) not in self._known:
            start, stop = number * length, (number + 1) * length
            shares = {n: cut.share(n, start, stop, self.layouts[n].shape) for n in self.complete}
            spans = cut.spans(start, shares)
            kept = (array for array in spans.arrays if array not in self.temporaries)
            is_within = all(_hull([spans.arrays[n], shares[n]]) == shares[n] for n in kept)
            self._known[key] = spans if is_within else None
        return self._known[key]


def passes_of(
    nodes: Sequence[BoundStep],
    layouts: Mapping[int, Layout],
    results: Collection[int],
    refusing: Callable[[BoundStep], bool],
    tuning: PlannerTuning,
) -> list[Pass]:
    """From the last step back, each pass takes as many steps as fit its budget, if it has one."""
    users: dict[int, set[BoundStep]] = {}
    for node in nodes:
        for port in node.ports:
            users.setdefault(port.array, set()).add(node)

    @lru_cache(maxsize=64)
    def tiled(members: tuple[BoundStep, ...]) -> Pass | None:
        written, inside = {x.array for node in members for x in node.outputs}, set(members)
        temporaries = {n for n in written if n not in results and users[n] <= inside}
        # A step that may refuse its input must see all of it, though no result depends on that.
        checked = {port.array for node in members if refusing(node) for port in node.outputs}
        made = Pass(members, layouts, sorted(temporaries), written - temporaries | checked)
        return made if made.fit(tuning) else None

    remaining, passes = list(nodes), list[Pass]()
    while remaining:
        # A pass is looked for among ever more of the last steps, for as long as it takes in most of
        # them. So the search costs about as much as the pass is long.
        found, count = None, 0
        while tuning.tile_bytes and count < min(len(remaining), _MOST_STEPS):
            if count > 2 * (len(found.nodes) if found else 0):
                break
            count = max(2 * count, _FIRST_STEPS)
            found = _best_pass(remaining[-count:], layouts, tiled, found)
        members = found.nodes if found else remaining[-1:]
        if found and found.cuts:
            passes.append(found)
        else:
            passes += [Pass([node], layouts) for node in reversed(members)]
        taken = set(members)
        remaining[-count - 1 :] = [node for node in remaining[-count - 1 :] if node not in taken]
    return passes[::-1]


def _best_pass(
    nodes: Sequence[BoundStep],
    layouts: Mapping[int, Layout],
    tiled: Callable[[tuple[BoundStep, ...]], Pass | None],
    best: Pass | None,
) -> Pass | None:
    """The longest pass that ends with the last node, if that is longer than the `best` so far."""
    last = _last_array(nodes)
    layout = layouts[last]
    for axis in layout.order:
        known = len(best.nodes) if best else 0
        if layout.shape[axis] < 2 or known == len(nodes):
            continue
        members = tuple(Cut.of(nodes, last, axis, layout.shape[axis]).work)[::-1]
        starts = [n for n in _starts(members, nodes[-1]) if len(members) - n > known]
        best = _longest_to_fit([members[start:] for start in starts], tiled) or best
    return best


def _longest_to_fit(
    choices: Sequence[tuple[BoundStep, ...]], tiled: Callable[[tuple[BoundStep, ...]], Pass | None]
) -> Pass | None:
    """The longest of some ever longer passes that has tiles. Mostly that is the last of all."""

    def attempt(number: int) -> Pass | None:
        return tiled(choices[number - 1]) if number else None

    return attempt(len(choices)) or attempt(_longest(len(choices), lambda n: bool(attempt(n))))


def _starts(members: Sequence[BoundStep], last: BoundStep) -> Iterator[int]:
    """Where a shorter pass may start, latest first: never among the writers of one array."""
    first_writer: dict[int, int] = {}
    for number, node in enumerate(members):
        for port in node.outputs:
            first_writer.setdefault(port.array, number)
    earliest = len(members)
    for number in reversed(range(len(members))):
        earliest = min(earliest, *(first_writer[x.array] for x in members[number].outputs))
        # A step alone gains from tiles only if nothing keeps its results, as in a trial run.
        if earliest == number and (members[number] is not last or last.only_checks):
            yield number


def _last_array(nodes: Sequence[BoundStep]) -> int:
    return max(nodes[-1].outputs, key=lambda port: port.layout.size).array


def _longest(limit: int, holds: Callable[[int], bool]) -> int:
    """The greatest number below `limit` up to which something holds, or 0. Small ones cost less."""
    failing: int = next(n for n in (2**power for power in count()) if n >= limit or not holds(n))
    untried = range(failing // 2 + 1, min(failing, limit))
    return failing // 2 + bisect_right(untried, False, key=lambda n: not holds(n))


def _hull(spans: Iterable[range]) -> range:
    full = [span for span in spans if span]
    return range(min(x.start for x in full), max(x.stop for x in full)) if full else range(0)


def _dense(layout: Layout) -> Layout:
    return Layout.dense(layout.shape, layout.format, layout.order)


def _bytes_of(layout: Layout) -> int:
    return layout.size * layout.format.size


def place_temporaries(
    turns: Sequence[Iterable[BoundStep]], sizes: Mapping[int, int]
) -> tuple[dict[int, int], int]:
    """The offset of each array of `sizes`, and the bytes that they take together.

    The steps of one turn run together. An array's room is used again after its last turn.
    """
    last_turn = {x.array: n for n, turn in enumerate(turns) for node in turn for x in node.ports}
    offsets: dict[int, int] = {}
    live: dict[int, range] = {}
    end = 0
    for number, turn in enumerate(turns):
        live = {array: room for array, room in live.items() if last_turn[array] >= number}
        for array in (port.array for node in turn for port in node.outputs):
            if array in sizes and array not in offsets:
                size, offset = in_cache_lines(sizes[array]), 0
                for room in sorted(live.values(), key=lambda room: room.start):
                    if offset + size > room.start:
                        offset = max(offset, room.stop)
                offsets[array], live[array] = offset, range(offset, offset + size)
                end = max(end, offset + size)
    return offsets, end

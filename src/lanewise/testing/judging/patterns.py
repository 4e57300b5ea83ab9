"""Causes that the wrong outputs show by themselves: where they lie, and what they hold.

Each function takes several failures of one kernel, and gives words only if they are true of all.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations, product

import numpy as np

from lanewise.peers.base import Array
from lanewise.testing.definition.cases import Case
from lanewise.testing.definition.expected import Mask, widen

TILES = tuple(2**power for power in range(1, 13))

# A pattern must be less likely than this to come about by chance.
_CHANCE = 1e-4
# A fit must leave less than this share of the error.
_LEFT_OVER = 0.02
_ENOUGH = 8


@dataclass(frozen=True)
class Failure:
    """The first output of a case that was wrong."""

    case: Case
    want: Array
    got: Array
    wrong: Mask

    @property
    def x(self) -> Array:
        return widen(self.case.call.arrays[0])

    def finite(self) -> tuple[Array, Array]:
        """The right and the actual outputs, wherever the right one is a number."""
        is_number = np.isfinite(self.want)
        return self.want[is_number], self.got[is_number]


Failures = Sequence[Failure]
Part = Callable[[int], Mask]
"""Gives some of the places along an axis of any length."""


def rms(x: Array) -> float:
    peak = float(np.abs(x).max(initial=0))
    return peak * math.sqrt(np.square(x / peak).mean()) if 0 < peak < np.inf else peak


def by_value(failures: Failures) -> str | None:
    """A simple relation between the actual outputs and the right ones."""
    if sum(each.want.size for each in failures) < _ENOUGH:
        return None
    for relation in (_unchanged, _constant, _dropped_nan, _scaled, _offset, _moved):
        if words := relation(failures):
            return words
    return None


def _unchanged(failures: Failures) -> str | None:
    is_input = all(np.array_equal(each.x, each.got, equal_nan=True) for each in failures)
    # A function such as ReLU leaves many inputs as they are, so few wrong ones show nothing.
    is_telling = all(each.wrong.mean() > 0.25 for each in failures)
    return "returns its input unchanged" if is_input and is_telling else None


def _constant(failures: Failures) -> str | None:
    got = np.unique(np.concatenate([each.got.ravel() for each in failures]))
    is_telling = max(np.unique(each.want).size for each in failures) >= _ENOUGH
    return f"gives {got[0]:z.6g} for every output" if got.size == 1 and is_telling else None


def _dropped_nan(failures: Failures) -> str | None:
    def drops(each: Failure) -> bool:
        has_nan = any(np.isnan(widen(array)).any() for array in each.case.call.arrays)
        return has_nan and bool(np.isnan(each.want[each.wrong]).all())

    return (
        "drops NaN: it gives a number where the answer is NaN"
        if all(map(drops, failures))
        else None
    )


def _fitted(failures: Failures, basis: Callable[[Array], Array]) -> list[float] | None:
    """For each failure, the multiple of `basis(want)` that is all of its error."""
    multiples = []
    for each in failures:
        want, got = each.finite()
        error, direction = got - want, basis(want)
        if not (np.isfinite(error).all() and (size := rms(direction))):
            return None
        multiple = float((error * (direction / size)).mean()) / size
        rest = np.abs(error - multiple * direction)
        # A few huge outputs must not decide for all the others.
        is_near = rest <= 0.1 * np.minimum(np.abs(multiple * direction), np.abs(got))
        if not (rms(rest) < _LEFT_OVER * rms(error) and is_near.mean() > 0.7):
            return None
        multiples.append(multiple)
    # One number fits any lone output.
    return multiples if any(np.unique(each.want).size >= _ENOUGH for each in failures) else None


def _agree(numbers: Sequence[float]) -> bool:
    return bool(np.ptp(numbers) <= _LEFT_OVER * abs(numbers[0]))


def _scaled(failures: Failures) -> str | None:
    if (excesses := _fitted(failures, lambda want: want)) is None:
        return None
    digits = 3 + max(0, -math.floor(math.log10(abs(excesses[-1]))))
    factor = f"{1 + excesses[-1]:.{digits}g}"
    if not _agree(excesses):
        shape = failures[-1].case.call.arrays[0].shape
        return f"is off by a factor that varies between calls, such as {factor} at shape {shape}"
    return "gives the wrong sign" if factor == "-1" else f"is off by a constant factor of {factor}"


def _offset(failures: Failures) -> str | None:
    offsets = _fitted(failures, np.ones_like)
    return (
        f"is off by a constant offset of {offsets[-1]:.3g}" if offsets and _agree(offsets) else None
    )


def by_row(failures: Failures) -> str | None:
    """An error that is one number for each row, as when a statistic of the row is wrong."""
    rank = min(each.want.ndim for each in failures)
    ends = [tuple(range(-count, 0)) for count in range(rank - 1, 1, -1)]
    for axes in (*ends, *((axis,) for axis in range(-1, -rank - 1, -1))):
        where = f"along {'axes' if axes[1:] else 'axis'} {' and '.join(map(str, axes))}"
        for what, scales, shifts in (
            ("a factor that is constant {}, as with a wrong sum or norm", True, False),
            ("an offset that is constant {}, as with a wrong mean or bias", False, True),
            ("a factor and an offset that are constant {}, as with wrong statistics", True, True),
        ):
            long = [x for x in failures if math.prod(x.want.shape[a] for a in axes) >= 2 * _ENOUGH]
            if long and all(_fits_rows(each, axes, scales, shifts) for each in long):
                return f"is off by {what.format(where)}"
    return None


def _fits_rows(failure: Failure, axes: tuple[int, ...], scales: bool, shifts: bool) -> bool:
    want, error = failure.want, failure.got - failure.want
    rest = error
    if shifts:
        want, rest = (x - x.mean(axes, keepdims=True) for x in (want, rest))
    if scales:
        power = np.square(want).sum(axes, keepdims=True)
        rest = rest - want * (rest * want).sum(axes, keepdims=True) / np.where(power, power, 1)
    is_near = (np.abs(rest) <= 0.1 * np.abs(error))[failure.wrong]
    return bool(rms(rest) < _LEFT_OVER * rms(error) and is_near.mean() > 0.7 and failure.got.any())


def _moved(failures: Failures) -> str | None:
    telling = [each for each in failures if np.unique(each.want).size >= _ENOUGH]
    found = [
        [words for words, want, got in _moves(each.want, each.got) if _is_match(each, want, got)]
        for each in telling
    ]
    return next((words for words in (found or [[]])[-1] if all(words in f for f in found)), None)


def _is_match(failure: Failure, want: Array, got: Array) -> bool:
    if 2 * want.size < failure.want.size:
        return False
    # The move may have left out a few huge errors, so it must also fit by itself.
    limit = min(_LEFT_OVER * rms(failure.got - failure.want), 0.1 * rms(want - want.mean()))
    return rms(got - want) < limit


def _moves(want: Array, got: Array) -> Iterator[tuple[str, Array, Array]]:
    """Ways to misplace right values, each with the two arrays that would then be equal."""
    for axis in range(-1, -want.ndim - 1, -1):
        left, right = np.moveaxis(want, axis, 0), np.moveaxis(got, axis, 0)
        yield f"gives its output reversed along axis {axis}", left[::-1], right
        for step in (1, 2, 3, 4):
            words = f"gives its output shifted by {{}} along axis {axis}"
            yield words.format(step), left[:-step], right[step:]
            yield words.format(-step), left[step:], right[:-step]
    for one, other in combinations(range(-want.ndim, 0), 2):
        words = f"gives its output transposed in axes {one} and {other}"
        yield words, want.swapaxes(one, other).ravel(), got.ravel()
    # Sorted draws of one distribution are alike anyway, so these must match far more closely.
    ordered = np.sort(want, None), np.sort(got, None)
    if rms(ordered[0] - ordered[1]) < 1e-5 * rms(want - got):
        yield "gives the right values in the wrong places", *ordered


def by_place(masks: Sequence[Mask]) -> str | None:
    """The least part of the output to which the wrong values are confined."""
    rank = min(mask.ndim for mask in masks)
    found: list[tuple[float, str]] = []
    tails = []
    for axis in (*range(-1, -rank - 1, -1), *([None] if rank > 1 else [])):
        lines = [mask.ravel() if axis is None else _projected(mask, axis) for mask in masks]
        where = "of the flat output" if axis is None else f"along axis {axis}"
        for words, part in _parts_of_a_line(lines):
            regions = [part(line.size) for line in lines]
            if _is_confined(lines, regions):
                shares = np.array([region.mean() for region in regions])
                found.append((shares.sum(), words.format(where)))
                tails += [(shares, where)] if axis and "tail" in words else []
                break
    for (shares, one), (others, other) in combinations(tails, 2):
        found.append(((shares * others).sum(), f"in the corner tile, the tail {one} and {other}"))
    for words, regions in _frames(masks, rank):
        found.append((sum(region.mean() for region in regions), words))
    return min(found, key=lambda each: each[0])[1] if found else None


def _projected(mask: Mask, axis: int) -> Mask:
    return np.asarray(np.moveaxis(mask, axis, 0).reshape(mask.shape[axis], -1).any(1))


def _is_confined(masks: Sequence[Mask], regions: Sequence[Mask]) -> bool:
    """Whether the wrong places all lie in the regions, and would hardly do so by chance."""
    pairs = list(zip(masks, regions, strict=True))
    if any((mask & ~region).any() for mask, region in pairs):
        return False
    surprise = sum(np.count_nonzero(mask) * math.log(region.mean()) for mask, region in pairs)
    return bool(surprise < math.log(_CHANCE))


def _between(start: int, stop: int | None, step: int, length: int) -> Mask:
    region = np.zeros(length, bool)
    region[start:stop:step] = True
    return region


def _tail(tile: int, length: int) -> Mask:
    return _between(length // tile * tile, None, 1, length)


def _border(width: int, length: int) -> Mask:
    return ~_between(width, -width, 1, length)


def _parts_of_a_line(lines: Sequence[Mask]) -> list[tuple[str, Part]]:
    """The parts of one axis that a fault may keep to, the smallest first."""

    def places(count: int) -> str:
        return f"{count:,} places" if count > 1 else "place"

    parts: list[tuple[str, Part]] = [
        (f"in the tail {{}}, after the last whole tile of {tile}", partial(_tail, tile))
        for tile in TILES
    ]
    for count in (1, 2, 3, 4, 8, 16, 32, 64, 128):
        if 4 * count <= max(line.size for line in lines):
            parts += [
                (f"in the last {places(count)} {{}}", partial(_between, -count, None, 1)),
                (f"in the first {places(count)} {{}}", partial(_between, 0, count, 1)),
                (f"in the first and last {places(count)} {{}}", partial(_border, count)),
            ]
    start = min(int(np.argmax(line)) for line in lines)
    if start and np.concatenate([line[start:] for line in lines]).mean() > 0.5:
        parts.append((f"after the first {places(start)} {{}}", partial(_between, start, None, 1)))
    for tile in TILES if any(np.count_nonzero(line) > 1 for line in lines) else ():
        words = f"in place {start % tile} of each tile of {tile} {{}}"
        parts.append((words, partial(_between, start % tile, None, tile)))
    return sorted(parts, key=lambda each: sum(each[1](line.size).mean() for line in lines))


def _frames(masks: Sequence[Mask], rank: int) -> Iterator[tuple[str, list[Mask]]]:
    """The partial tiles of several axes together, or the border that padding touches."""
    edges = [
        *((f"on the border of axes {{}}, {n} deep", partial(_border, n)) for n in (1, 2, 3)),
        *(
            (f"in the edge tiles of axes {{}}, after whole tiles of {tile}", partial(_tail, tile))
            for tile in TILES[:8]
        ),
    ]
    wrong = sum(map(np.count_nonzero, masks))
    for axes in (each for count in (2, 3) for each in combinations(range(-rank, 0), count)):
        for words, edge in edges:
            regions = [np.zeros(mask.shape, bool) for mask in masks]
            for region, axis in product(regions, axes):
                np.moveaxis(region, axis, 0)[edge(region.shape[axis])] = True
            # One wrong row or column is a single accident, so the region must be mostly wrong.
            if 4 * wrong > sum(map(np.count_nonzero, regions)) and _is_confined(masks, regions):
                yield words.format(" and ".join(map(str, axes))), regions


def by_input(failures: Failures, name: str) -> str | None:
    """For an elementwise operator, the interval of inputs in which the wrong outputs lie."""
    if any(each.x.shape != each.wrong.shape for each in failures):
        return None
    x = np.concatenate([each.x.ravel() for each in failures])
    wrong = np.concatenate([each.wrong.ravel() for each in failures])
    for label, values in ((name, x), (f"|{name}|", np.abs(x))):
        low, high = values[wrong].min(), values[wrong].max()
        inside = (values >= low) & (values <= high)
        if wrong[inside].mean() > 0.9 and min(wrong.sum(), (~inside).sum()) >= 2 * _ENOUGH:
            others = values[~inside & np.isfinite(values)]
            below, above = others[others < low], others[others > high]
            limits = [f"above {below.max():.6g}"] if below.size else []
            limits += [f"below {above.min():.6g}"] if above.size else []
            return f"where {label} is {' and '.join(limits)}" if limits else None
    return None


def by_length(passed: Sequence[int], failed: Sequence[int]) -> str | None:
    """What sets the lengths of one axis in the failing cases apart from those in the others."""
    right, wrong = np.unique(passed), np.unique(failed)
    if min(right.size, wrong.size) < 2:
        return None
    if wrong.min() > right.max() and right.size + wrong.size >= _ENOUGH:
        return f"is over {right.max():,}"
    for tile in TILES:
        # A kernel may treat a row shorter than one tile apart.
        ragged = [int(np.sum((each % tile > 0) & (each > tile))) for each in (right, wrong)]
        is_mostly_wrong = ragged[1] >= max(3, 4 * ragged[0])
        if (wrong % tile).all() and np.count_nonzero(right % tile == 0) > 1 and is_mostly_wrong:
            return f"is not a multiple of {tile}, so it mishandles the tail"
    return None

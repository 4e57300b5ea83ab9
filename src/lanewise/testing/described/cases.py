"""The cases of an operator of which only the shapes and the reference are known."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import combinations, cycle, islice, permutations
from typing import Any

import numpy as np
from numpy.random import Generator

from lanewise.formats import Format, format_of
from lanewise.peers.base import LEADING, Array, Call
from lanewise.reference import codes, from_codes, same_bits
from lanewise.testing.definition import values
from lanewise.testing.definition.cases import Arrangement, Case, CaseLayout, Sweep
from lanewise.testing.definition.expected import Mask, ranks, widen
from lanewise.testing.described.inputs import MOST_ELEMENTS, Arrays, InputSpace, Lengths

_ARRANGEMENTS: tuple[Arrangement, ...] = ("transposed", "channels last", "rows", "stepped")
_LONG = (2049, 4095, 4096, 4097, 8193, 16_385, 65_537)
# Networks have these widths, which are multiples of 256 but not of every larger tile.
_WIDTHS = (768, 1280, 1536, 2560, 3072, 5120)
_PAST_2_17 = 2**17 + 5
_LONGEST_VECTOR = 2**20 + 3
_EDGES = (1, 2, 5, 6, 7, 8, 9, 15, 16, 17, 24, 31, 32, 33, 48, 63, 64, 65, 96, 100, 127, 128, 129)
_MIXTURES = 40
_PAST_A_TILE = 35
# The product of all the extents stands for the work of a case.
_MOST_WORK = 1 << 25
_ROW_LENGTHS = (2, 9, 32, 67, 259, 1031, 8209)
_LENGTHS_ACROSS = (9, 67)
# Special values must meet the code for a tail, for whole tiles and for long rows. These are the
# length of a row and the number of rows.
_SPECIAL_SHAPES = ((1, 5), (3, 5), (7, 5), (31, 5), (131, _PAST_A_TILE), (8209, 2))
_MOST_CASES_OF_A_KIND = 12
_MOST_CROSSED = 1 << 14


class GeneralCases:
    """`evaluate` gives the rounded result of a call."""

    def __init__(self, sweep: Sweep, space: InputSpace, evaluate: Callable[[Call], Array]) -> None:
        self._sweep, self._space, self._evaluate = sweep, space, evaluate
        self._random, self._format = sweep.rng, sweep.format
        self._names = space.signature.extent_names
        self._pattern = space.signature.shapes[space.first]
        self._omissions = self._sets_to_leave_out()
        self._turns = cycle(self._omissions)
        self._to_cross: dict[str, Case] = {}

    def __iter__(self) -> Iterator[Case]:
        yield from self._each_length()
        yield from self._lengths_together()
        for case in self._hard_values():
            # One case of each check is tried at another rank too.
            if case.size <= _MOST_CROSSED and case.call.arrays[0].size > 1:
                self._to_cross[case.check] = case
            yield case
        yield from self._long_axes()
        yield from self._other_ranks()
        if self._space.signature.optional:
            for absent in dict.fromkeys([(), *self._omissions]):
                yield self.case("options", self._draw(self._along(131)), absent)
        yield self.case("reuse", self._draw(self._along(131)))

    def case(self, check: str, arrays: Arrays, absent: tuple[str, ...] | None = None) -> Case:
        """Unless `absent` says, the cases take turns at leaving out optional arguments."""
        absent = next(self._turns) if absent is None else absent
        arrays = {name: array for name, array in arrays.items() if name not in absent}
        first = self._space.first
        arrays[first] = self._space.confined(self._random, arrays[first], self._format)
        return Case(check, self._space.call(arrays))

    def given(self, check: str, arrays: Arrays) -> Case:
        """A user's own case, less the optional arguments that the kernel does not take."""
        kept = {name: array for name, array in arrays.items() if name not in self._omissions[0]}
        return Case(check, self._space.call(kept))

    def is_elementwise(self) -> bool:
        """Whether each output depends on the same place of the first argument, and no other."""
        call, other = (self.case("sizes", self._draw(self._along(131)), ()).call for _ in range(2))
        x = call.arrays[0]
        is_kept = self._random.random(x.shape) < 0.5
        changed = replace(call, arrays=(np.where(is_kept, x, other.arrays[0]), *call.arrays[1:]))
        with suppress(ValueError):
            before, after = self._evaluate(call), self._evaluate(changed)
            return before.shape == x.shape and bool(same_bits(before, after)[is_kept].all())
        return False

    def _hard_values(self) -> Iterator[Case]:
        yield from self._special_values()
        if self._format.kind == "float":
            is_elementwise = self.is_elementwise()
            yield from self._single_values() if is_elementwise else self._rows()
            yield from self._whole_arrays(is_elementwise)

    def _sets_to_leave_out(self) -> list[tuple[str, ...]]:
        """The sets of optional arguments that the kernel can do without, the smallest first."""
        signature, audience = self._space.signature, self._sweep.audience
        needed = set(list(signature.shapes)[: audience.least_arrays])
        unknown = set(list(signature.shapes)[audience.most_arrays :]) & set(signature.optional)
        counts = range(len(signature.optional) + 1)
        sets = [each for count in counts for each in combinations(signature.optional, count)]
        fitting = [each for each in sets if needed.isdisjoint(each) and unknown <= set(each)]
        return fitting or sets

    def _draw(self, lengths: Lengths) -> Arrays:
        return self._space.draw(self._random, self._space.fitted(lengths), self._format)

    def _along(self, length: int, rows: int = 5) -> dict[str, int]:
        """Lengths that give the first argument about this many rows, and this row length."""
        # The other extents fill a tile whenever the rows do.
        others = min(max(rows, 5), _PAST_A_TILE) if len(self._names) < 4 else 2
        lengths: dict[Any, int] = dict.fromkeys(self._names, others)
        lengths.update(dict.fromkeys(self._pattern[-2:-1], rows))
        lengths.update(dict.fromkeys(self._pattern[-1:], length))
        return self._space.fitted(lengths)

    def _plain(self, check: str, wanted: list[dict[str, int]]) -> Iterator[Case]:
        """Ordinary values at each of these lengths that is not too large, the least work first."""
        distinct = {tuple(each.values()): each for each in map(self._space.fitted, wanted)}
        for extents in sorted(distinct, key=math.prod):
            lengths = distinct[extents]
            if self._space.elements(lengths) <= MOST_ELEMENTS and math.prod(extents) <= _MOST_WORK:
                yield self.case(check, self._draw(lengths))

    def _each_length(self) -> Iterator[Case]:
        lengths = values.FEW_LENGTHS if self._sweep.is_peer else values.LENGTHS
        wanted = [{name: length} for name in self._names for length in lengths]
        ends = [{name: allowed[-1]} for name, allowed in self._space.limits.items()]
        return self._plain("sizes", wanted + ends)

    def _lengths_together(self) -> Iterator[Case]:
        """A kernel's main loop may run only once several extents each fill a tile."""
        names = self._names
        wanted = [self._along(131)]
        if len(names) > 1:
            wanted += [dict.fromkeys(names, edge) for edge in (*_EDGES, 256, 257)]
            # With many extents, only small ones fit together.
            edges = [edge for edge in _EDGES if edge ** len(names) <= _MOST_WORK * 8]
            for _ in range(_MIXTURES):
                wanted.append({name: int(self._random.choice(edges)) for name in names})
            for name in names:
                wanted.append(dict.fromkeys(names, 67) | {name: 1})
                wanted.append(dict.fromkeys(names, 1) | {name: 67})
                wanted.append(dict.fromkeys(names, 67) | {name: 1025})
            wanted += self._whole_tiles()
            for pair in combinations(names, 2):
                wanted.append(dict.fromkeys(names, 19) | dict.fromkeys(pair, 1031))
        return self._plain("shapes", list(self._sweep.some(wanted, 12)))

    def _whole_tiles(self) -> Iterator[dict[str, int]]:
        """A fast path may need every extent to be whole tiles. Equal ones would hide a mix-up."""
        names = self._names
        for tile in (16, 32, 64, 128):
            for counts in islice(permutations(range(1, max(len(names), 3) + 1), len(names)), 6):
                yield {name: count * tile for name, count in zip(names, counts, strict=True)}
            for name in names:
                yield dict.fromkeys(names, 256) | {name: 3 * tile // 2}

    def _long_axes(self) -> Iterator[Case]:
        lengths = (4097, 65_537) if self._sweep.is_peer else _LONG + _WIDTHS
        wanted = [{name: length} for name in self._names for length in lengths]
        if len(self._names) == 1:
            wanted.append({self._names[0]: _LONGEST_VECTOR})
        else:
            wanted += [dict.fromkeys(self._names, 17) | {name: 8209} for name in self._names]
            wanted += [dict.fromkeys(self._names, 67) | {name: 4099} for name in self._names]
            wanted += [dict.fromkeys(self._names, 2) | {name: _PAST_2_17} for name in self._names]
        return self._plain("large", wanted)

    def _other_ranks(self) -> Iterator[Case]:
        """A kernel that raises an error for one of these is not given the rest."""
        if self._pattern[:1] != (LEADING,):
            return
        first = self._space.first
        for leading in ((), (2, 3), (2, 1, 5)) if self._pattern[1:] else ((5, 7), (2, 3, 5)):
            arrays = self._draw(self._along(37) | {LEADING: math.prod(leading)})
            if len(arrays[first]) == math.prod(leading):
                arrays[first] = arrays[first].reshape(*leading, *arrays[first].shape[1:])
                yield replace(self.case("shapes", arrays), may_decline=("other ranks",))
        for case in self._to_cross.values():
            x = case.call.arrays[0]
            outer = next((size for size in (2, 3, 5, 7) if len(x) % size == 0), 1)
            deeper = case.with_array(0, x.reshape(outer, -1, *x.shape[1:]))
            yield replace(deeper, may_decline=("other ranks",))

    def strided(self) -> Iterator[Case]:
        """Every argument as a view, at the usual rank and then at a higher one."""
        first = self._space.first
        for arrangement in _ARRANGEMENTS:
            case = self.case("strides", self._draw(self._along(37, rows=19)))
            yield replace(case, layout=CaseLayout(arrangement), may_decline=("strides",))
        for arrangement in _ARRANGEMENTS if self._pattern[:1] == (LEADING,) else ():
            arrays = self._draw(self._along(37) | {LEADING: 24})
            if len(arrays[first]) == 24:
                arrays[first] = arrays[first].reshape(2, 3, 4, *arrays[first].shape[1:])
                case, features = self.case("strides", arrays), ("other ranks", "strides")
                yield replace(case, layout=CaseLayout(arrangement), may_decline=features)

    def _special_values(self) -> Iterator[Case]:
        random, space = self._random, self._space
        # A domain says that the operator is not meant for every value.
        varied = [space.first] if space.domain else list(space.signature.shapes)
        for name in varied:
            format = space.formats.get(name, self._format)
            absent = None if name == space.first else self._omissions[0]
            for length, rows in ((131, 5),) if self._sweep.is_peer else _SPECIAL_SHAPES:
                if space.elements(self._along(length, rows)) > MOST_ELEMENTS:
                    continue
                arrays = self._draw(self._along(length, rows))
                shape = arrays[name].shape
                if name != space.first and format.kind != "float":
                    continue
                kinds = list(values.specials(random, shape, format))
                if format.kind == "float":
                    kinds.append(("range", values.wide(random, shape, format)))
                    for check, special in (("nan", np.nan), ("infinity", np.inf), ("zeros", 0)):
                        # A lone one must reach the outputs that depend on it, and no others.
                        lone = arrays[name].copy()
                        lone.reshape(-1)[-1] = special
                        kinds.append((check, lone))
                else:
                    ends = (format.lowest, format.highest)
                    kinds += [("range", np.full(shape, end, format.dtype)) for end in ends]
                for check, array in kinds:
                    yield self.case(check, arrays | {name: array}, absent)

    def _with_first(self, check: str, arrays: Arrays, x: Array) -> Case:
        return self.case(check, arrays | {self._space.first: values.make(x, self._format)})

    def _scales(self, length: int) -> Iterator[Case]:
        """A kernel may choose its method by the greatest magnitude in the whole input."""
        for power in range(-8, 8):
            arrays = self._draw(self._along(length))
            limit = min(2.0**power, self._format.max_value)
            x = self._random.uniform(-limit, limit, arrays[self._space.first].shape)
            yield self._with_first("rounding", arrays, x)

    def _single_values(self) -> Iterator[Case]:
        """The values at which an elementwise operator may go wrong."""
        random, format, first = self._random, self._format, self._space.first
        for length in (131,) if self._sweep.is_peer else (7, 131):
            yield from self._scales(length)
        if self._space.elements(self._along(_PAST_2_17, rows=1)) <= MOST_ELEMENTS:
            arrays, limit = self._draw(self._along(_PAST_2_17, rows=1)), min(128, format.max_value)
            x = random.uniform(-limit, limit, arrays[first].shape)
            yield self._with_first("range", arrays, x)
        if format.size <= 2:
            every = from_codes(np.arange(2 * format.sign_bit), format)
            yield from self._packed("rounding", every[np.isfinite(widen(every))])
        else:
            sixteenths = values.make(np.arange(-2048, 2049) / 16, format)
            near = [shifted(sixteenths, step) for step in (-1, 0, 1)]
            dense = [random.uniform(-limit, limit, 1 << 14) for limit in (1, 10, 128)]
            yield from self._packed("rounding", np.concatenate([*near, *dense]))
        ends = np.array([format.max_value, -format.max_value])
        yield from self._packed("range", np.r_[ends, widen(values.wide(random, 1 << 14, format))])

        others = math.prod(self._space.shapes(self._along(1))[first])
        arrays = self._draw(self._along(max(1, 4099 // others)))

        def function(x: Array) -> Array:
            # The same generator each time keeps the function the same outside the domain.
            x = self._space.confined(np.random.default_rng(0), x, format)
            return self._evaluate(self._space.call(arrays | {first: x}))

        with suppress(ValueError):  # The reference refuses some value.
            for x in around_steps(random, function, arrays[first].shape, format):
                yield self.case("steps", arrays | {first: x}, self._omissions[0])

    def _packed(self, check: str, pool: Array) -> Iterator[Case]:
        """Cases whose first arguments hold these values between them."""
        arrays = self._draw(self._along(max(pool.size // 4 + 1, 131), rows=4))
        x = arrays[self._space.first]
        pool = self._random.permutation(pool)
        for start in range(0, pool.size, x.size)[:_MOST_CASES_OF_A_KIND]:
            yield self._with_first(check, arrays, np.resize(pool[start:], x.shape))

    def _rows(self) -> Iterator[Case]:
        if not self._pattern:
            return
        yield from self._scales(131)
        wanted = (67,) if self._sweep.is_peer else _ROW_LENGTHS
        fitting = (self._along(length) for length in wanted)
        shapes = (self._space.shapes(lengths)[self._space.first] for lengths in fitting)
        for length in sorted({shape[-1] for shape in shapes}):
            for check, rows in hard_rows(self._random, length, self._format):
                yield from self._holding(check, rows)
        yield from self._all_scaled()

    def _holding(self, check: str, rows: Array) -> Iterator[Case]:
        """Cases whose first arguments hold these rows: all in one, if the shapes allow it."""
        count, length = rows.shape
        lengths = self._along(length, count)
        if self._space.elements(lengths) > MOST_ELEMENTS:
            return
        arrays = self._draw(lengths)
        shape = arrays[self._space.first].shape
        starts = range(0, count, math.prod(shape[:-1]))
        chosen = np.unique(np.linspace(0, len(starts) - 1, 2 * _MOST_CASES_OF_A_KIND).round())
        for number in chosen.astype(int):
            yield self._with_first(check, arrays, np.resize(rows[starts[number] :], shape))
        if length not in _LENGTHS_ACROSS or check == "masks":
            return
        # The operator may work along any other axis.
        for axis, name in enumerate(self._pattern[:-1]):
            lengths = dict.fromkeys(self._names, 2) | {
                str(self._pattern[-1]): count,
                str(name): length,
            }
            arrays = self._draw(lengths)
            x = np.moveaxis(arrays[self._space.first], axis, -1)
            if x.shape[-1] == length:
                yield self._with_first(
                    check, arrays, np.moveaxis(np.resize(rows, x.shape), -1, axis)
                )

    def _whole_arrays(self, is_elementwise: bool) -> Iterator[Case]:
        """Arrays that are all of one kind, so that it shows whichever axes the operator works on.

        Each kind meets small extents, whole tiles, tails, and a great length of each axis.
        """
        names, first = self._names, self._space.first
        wanted = [] if is_elementwise else [dict.fromkeys(names, each) for each in (3, 8, 19)]
        for name in [name for name in names if name in self._pattern]:
            longs = (_PAST_2_17,) if is_elementwise else (67, 4099)
            wanted += [dict.fromkeys(names, 2) | {name: length} for length in longs]
        for lengths in map(self._space.fitted, self._sweep.some(wanted, 1)):
            if self._space.elements(lengths) <= MOST_ELEMENTS // 8:
                arrays = self._draw(lengths)
                for check, x in _uniform_kinds(self._random, widen(arrays[first]), self._format):
                    yield self._with_first(check, arrays, x)

    def _all_scaled(self) -> Iterator[Case]:
        """Every float argument is small or large at once, which a narrower type cannot hold."""
        for scale in (2.0**-52, 2.0**-30, 2.0**-12, 2.0**9, 2.0**20, 2.0**48):
            arrays = self._draw(self._along(67, rows=33))
            for name, array in arrays.items():
                format = format_of(array.dtype)
                if format.kind == "float" and (name == self._space.first or not self._space.domain):
                    scaled = (widen(array) * scale).clip(-format.max_value, format.max_value)
                    arrays[name] = values.make(scaled, format)
            yield self.case("range", arrays)


# These pass the points where exp overflows, and the constants that kernels use for infinity.
_SHIFTS = (30, 110, 200, 1e3, 1.2e4, 1e5, 1e6, 1e10, 1e21, 1e35, 1e305)
_SCALES = 2.0 ** np.array([-105, -60, -30, -20, -14, -11, -9, -7, -4, 3, 5, 8, 13, 17, 30, 50])
_EVERY_PLACE_UP_TO = 300


def _uniform_kinds(random: Generator, x: Array, format: Format) -> Iterator[tuple[str, Array]]:
    """Changes of ordinary values that every element shares."""
    digits = format.fraction_bits + 1
    # E[x²] − E[x]² loses twice as many digits as the mean has over the spread.
    for shift in (2.0 ** (digits * 0.4), -(2.0 ** (digits * 0.55)), 2.0 ** (digits * 0.7)):
        yield "shifts", (x + shift).clip(-format.max_value, format.max_value)
    for scale in (2.0**-10, min(40, format.max_value / 8)):
        yield "range", x * scale
    yield "negative", -np.abs(x)
    yield "cancellation", np.full(x.shape, 1000.1)
    peaked = x.copy()
    peaked.flat[-1] = min(1000, format.max_value / 2)
    yield "dominant", peaked
    yield "nan", values.sprinkled(random, x, [np.nan], share=0)


def hard_rows(random: Generator, length: int, format: Format) -> Iterator[tuple[str, Array]]:
    """For each check, a float64 matrix whose rows have `length` elements."""

    def ordinary(count: int) -> Array:
        return widen(values.ordinary(random, (count, length), format))

    def fitting(numbers: Array) -> Array:
        """Those that the format holds with room to spare, as a column."""
        return numbers[np.abs(numbers) < format.max_value / 16, None]

    shifts = fitting(np.outer(_SHIFTS, (-1, 1)).ravel())
    yield "shifts", ordinary(len(shifts)) + shifts
    scales = fitting(_SCALES)
    yield "range", ordinary(len(scales)) * scales

    places = _places(random, length)
    peak = min(1000, format.max_value / 2)
    for height in (peak, -peak) if length <= _EVERY_PLACE_UP_TO else (peak,):
        rows = ordinary(len(places))
        rows[np.arange(len(places)), places] = height
        yield "dominant", rows
    # In a rising row, every element is a new maximum.
    rising = np.sort(ordinary(2)) * [[1], [min(40, format.max_value / 8)]]
    yield "dominant", np.concatenate([rising, rising[:, ::-1]])

    fillers = [-np.inf] if format.has_infinity else []
    for filler in (*fillers, -format.max_value):
        kept = _masks(random, length)
        yield "masks", np.where(kept, ordinary(len(kept)), filler)
    # A finite stand-in for the mask shows only if the values that are kept lie below it.
    kept = np.resize(_masks(random, length), (len(shifts), length))
    for filler in fillers:
        yield "masks", np.where(kept, ordinary(len(shifts)) - np.abs(shifts), filler)

    constants = fitting(np.array([0, 1, -0.1, 3.3, 1000.1, -12345.678]))
    yield "cancellation", np.broadcast_to(constants, (len(constants), length))
    large = ordinary(3) * min(2.0 ** (format.fraction_bits // 2), format.max_value / 16)
    large[:, 1::2] = ordinary(3)[:, 1::2] - large[:, : length - 1 : 2]
    yield "cancellation", np.concatenate([large, random.permuted(large, axis=1)])

    # A scale that is measured from these is 1, so half of them stay ties.
    halves = random.integers(-254, 255, (2, length)) / 2
    halves[:, 0] = 127
    yield "rounding", halves.clip(-format.max_value, format.max_value)


def _places(random: Generator, length: int) -> Array:
    """Every place in a short row. In a long one, the ends and the edges of likely blocks."""
    if length <= _EVERY_PLACE_UP_TO:
        return np.arange(length)
    edges = [(1 << power) + step for power in range(8, length.bit_length()) for step in (-1, 0)]
    places = np.array([0, *edges, *random.integers(0, length, 2), length - 2, length - 1])
    return np.unique(places[places < length])


def _masks(random: Generator, length: int) -> Array:
    """Which elements of each row are kept. Every row keeps at least one."""
    place = np.arange(length)
    cuts = sorted({min(1, length - 1), length // 2, length - 1})
    masks = [place >= cut for cut in cuts] + [place < length - cut for cut in cuts]
    is_anchor = place == random.integers(length)
    masks += [is_anchor, is_anchor | (random.random(length) < 0.5)]
    masks.append(abs(place - length / 2) >= length / 4)
    return np.array(masks)


# Ties, thresholds and the edges of overflow are a few values among billions, so random inputs miss
# them. Bisection finds these steps of an elementwise reference without knowing what it is.


Function = Callable[[Array], Array]

_NEIGHBOURS = (-2, -1, 0, 1, 2, 3)


def around_steps(
    random: Generator, function: Function, shape: tuple[int, ...], format: Format
) -> list[Array]:
    """Inputs of `shape`, whose elements lie on both sides of the steps that were found.

    `function` gives the rounded result. Each element is searched on its own, so a step may depend
    on the other arguments.
    """
    label = _labeller(random, function, shape, format)
    # The first search starts from every magnitude, to learn where the steps lie.
    usual = values.make(2 ** random.uniform(-12, 12, shape) * random.choice((-1, 1), shape), format)
    start = np.where(random.random(shape) < 0.75, usual, values.wide(random, shape, format))
    first, is_found = _bisect(random, label, start, values.wide(random, shape, format))
    if not is_found.any():
        return []
    # The second is spread evenly over that stretch, where the first favours small magnitudes.
    low, high = widen(first)[is_found].min(), widen(first)[is_found].max()
    shares = random.uniform(-0.05, 1.05, shape)
    ends = (_between(low, high, shares + step, format) for step in (-0.02, 0.02))
    second, _ = _bisect(random, label, *ends)
    return [shifted(found, step) for found in (first, second) for step in _NEIGHBOURS]


def shifted(x: Array, steps: int) -> Array:
    """The finite floats that lie `steps` places above those of `x`."""
    format = format_of(x.dtype)
    return _from_ranks((ranks(x) + steps).clip(-format.max_code, format.max_code), format)


def _between(low: float, high: float, shares: Array, format: Format) -> Array:
    points = np.nan_to_num(low * (1 - shares) + high * shares)
    return values.make(points.clip(-format.max_value, format.max_value), format)


def _labeller(
    random: Generator, function: Function, shape: tuple[int, ...], format: Format
) -> Function:
    """A function whose value changes at the steps that are worth finding.

    A smooth result changes at every input, so only a change of its sign or exponent counts.
    """
    x = values.ordinary(random, shape, format)
    result = function(x)
    is_flat = codes(result) == codes(function(shifted(x, 4)))
    produced = format_of(result.dtype)
    ignored_bits = 0 if is_flat.mean() > 0.75 else produced.fraction_bits
    return lambda x: codes(function(x)) >> ignored_bits


def _bisect(random: Generator, label: Function, one: Array, other: Array) -> tuple[Array, Mask]:
    """Where the labels of two inputs differ, the last value before a step between them."""
    format = format_of(one.dtype)
    low, high = np.minimum(ranks(one), ranks(other)), np.maximum(ranks(one), ranks(other))
    at_low, at_high = label(_from_ranks(low, format)), label(_from_ranks(high, format))
    for _ in range(8 * format.size):
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        at_middle = label(_from_ranks(middle, format))
        # Where both halves hold a step, a coin decides.
        prefers_upper = random.random(low.shape) < 0.5
        goes_up = (at_middle == at_low) | ((at_middle != at_high) & prefers_upper)
        low, at_low = np.where(goes_up, middle, low), np.where(goes_up, at_middle, at_low)
        high, at_high = np.where(goes_up, high, middle), np.where(goes_up, at_high, at_middle)
    return _from_ranks(low, format), np.asarray(at_low != at_high)


def _from_ranks(ranks: Array, format: Format) -> Array:
    signs = np.where(ranks < 0, np.uint64(format.sign_bit), np.uint64(0))
    return from_codes(np.abs(ranks).astype(np.uint64) | signs, format)

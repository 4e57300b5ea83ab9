"""What both operators are tried on: schemes, shapes, layouts and values.

Each kind of value tests one stage of a quantizer, and leaves little choice to the others.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.random import Generator

from lanewise import reference
from lanewise.formats import FORMATS, Format
from lanewise.peers.arguments import scheme_in
from lanewise.peers.base import Array
from lanewise.reference import quantization
from lanewise.schemes import E8M0, SCHEMES, GgufScheme, Scheme
from lanewise.testing.definition import values
from lanewise.testing.definition.benchmark import Shape
from lanewise.testing.definition.cases import DENSE, CaseLayout, Sweep

MOST_BLOCK_ELEMENTS = 2**16
# The extent of an axis that a block takes whole.
_WHOLE_AXIS = 48


@dataclass(frozen=True)
class Inputs:
    rng: Generator
    scheme: Scheme
    format: Format

    def __post_init__(self) -> None:
        if math.prod(self.extents) > MOST_BLOCK_ELEMENTS:
            raise ValueError(f"check takes blocks of at most {MOST_BLOCK_ELEMENTS:,} elements")

    @property
    def block(self) -> tuple[int | None, ...]:
        """The scheme's block, with at least two axes."""
        block = (None, None) if self.scheme.block is None else self.scheme.block
        return (1,) * (2 - len(block)) + block

    @property
    def extents(self) -> Shape:
        return tuple(extent or _WHOLE_AXIS for extent in self.block)

    def shape(self, elements: int) -> Shape:
        """A shape of whole blocks with about so many elements, and at least six blocks."""
        shape = list(self.extents)
        divided = [axis for axis, extent in enumerate(self.block) if extent is not None]
        blocks = max(6, elements // math.prod(shape))
        if len(divided) > 1:
            shape[divided[-1]] *= 2
            blocks //= 2
        for axis in divided[:1]:
            shape[axis] *= blocks
        return tuple(shape)

    def exact(self, shape: Shape, exponents: tuple[int, int] = (-3, 3)) -> Array:
        """Codes times powers of two, on which all scale rules and roundings agree."""
        steps = self._spread(self._powers(shape, exponents), shape) / self._binade
        grid = self._grid()
        x = self._signed(self.rng.choice(grid[grid <= self._top], shape) * steps)
        # The least integer code comes of a tie, but the greatest is reached by any rounding.
        leaders = self._top * (steps if self.scheme.is_integer else self._signed(steps))
        return self._make(np.where(self._leaders(shape), leaders, x + 0.0))

    def ties(self, shape: Shape) -> Array:
        """Ties and their neighbours, under scales that are powers of two and scales that aren't."""
        greatest = self._powers(shape, (-3, 3)) * self._top / self._binade
        if self.scheme.scale_dtype != E8M0:
            is_lowered = np.arange(greatest.size).reshape(greatest.shape) % 3 != 0
            greatest = greatest * np.where(is_lowered, self.rng.uniform(0.5, 1, greatest.shape), 1)
        return self._ties_under(self._make(greatest), shape)

    def negative(self, shape: Shape) -> Array:
        """Blocks whose greatest magnitude is that of a negative value."""
        x = self.ties(shape).astype(np.float64)
        greatest = quantization.reduce_blocks(np.maximum, np.abs(x), self.scheme)
        return self._make(np.where(x == self._spread(greatest, shape), -x, x))

    def boundaries(self, shape: Shape) -> Array:
        """Blocks whose greatest magnitudes lie at and beside each point where a rule steps up."""
        blocks = self.scheme.scales_shape(shape)
        steps_up = [1, 1.5, 1.75, 1.875, 1.9375, 1.96875, 1.984375]
        significands = np.where(
            self.rng.random(blocks) < (0.8 if self.scheme.scale_dtype == E8M0 else 0.1),
            self.rng.choice(steps_up, blocks),
            self.rng.uniform(1, 2, blocks),
        )
        # These exponents keep every scale normal, since tiny scales have a check of their own.
        is_narrow = self.format.name == "float16" or self.scheme.scale_dtype == "float16"
        exponents = (4, 12) if is_narrow else (-12, 40)
        if self.scheme.scale_dtype == "float8_e4m3fn":
            exponents = (0, 8)
        greatest = self._nudged(self._make(significands * self._powers(shape, exponents)))
        x = self._ties_under(greatest, shape)
        spread = self._spread(greatest.astype(np.float64), shape)
        bell = np.clip(self.rng.normal(0, 0.3, shape), -1, 1) * spread
        is_kept = (np.abs(x.astype(np.float64)) == spread) | (self.rng.random(shape) < 0.5)
        return np.where(is_kept, x, self._make(bell))

    def tiny(self, shape: Shape) -> Array:
        """Blocks whose scales are subnormal or underflow, beside one that is ordinary."""
        least_normal = 1 - self.format.bias
        exponents = (least_normal - self.format.fraction_bits, least_normal + 12)
        if self.scheme.scale_dtype in ("float8_e4m3fn", "float16"):
            exponents = (-24, -8)
        is_first = np.arange(self._count(shape)).reshape(self.scheme.scales_shape(shape)) == 0
        is_ordinary = self._spread(is_first, shape) & (is_first.size > 1)
        return np.where(is_ordinary, self.exact(shape), self.exact(shape, exponents))

    def zeros(self, shape: Shape) -> Array:
        """Blocks of nothing but zeros, and zeros of both signs in other blocks."""
        x = self.exact(shape)
        magnitudes = np.abs(x.astype(np.float64))
        greatest = quantization.reduce_blocks(np.maximum, magnitudes, self.scheme)
        is_zero = (magnitudes < self._spread(greatest, shape)) & (self.rng.random(shape) < 0.3)
        zeros = self._make(self._signed(np.zeros(shape)))
        return np.where(is_zero | self._every_third_block(shape), zeros, x)

    def holding(self, shape: Shape, specials: Array) -> Array:
        """Every third block holds one of the special values."""
        is_special = self._leaders(shape) & self._every_third_block(shape)
        return np.where(is_special, self.rng.choice(specials, shape), self.exact(shape))

    def extremes(self, shape: Shape) -> Array:
        """Blocks of every kind together, with magnitudes from the whole range of the type."""
        kinds = [
            values.wide(self.rng, shape, self.format),
            values.subnormal(self.rng, shape, self.format),
            self._make(self.format.max_value * self.rng.uniform(-1, 1, shape)),
            values.sprinkled(self.rng, self.ties(shape), [np.nan, np.inf, -np.inf], 0.01),
            self.zeros(shape),
            self.boundaries(shape),
            np.abs(self.ties(shape)),
        ]
        chosen = self.rng.integers(0, len(kinds), self.scheme.scales_shape(shape))
        picked = np.take_along_axis(np.stack(kinds), self._spread(chosen, shape)[None], 0)
        return picked.reshape(shape)

    def measured(self, x: Array) -> list[Array]:
        """Scales and zero points to give along with `x`."""
        finite = np.where(np.isfinite(x.astype(np.float32)), x, self._make(0))
        global_scale = 1 if self.scheme.has_global_scale else None
        q = reference.quantize(finite, self.scheme, global_scale=global_scale)
        return [part for part in (q.scales, q.zero_points) if part is not None]

    def _ties_under(self, greatest: Array, shape: Shape) -> Array:
        bound = self._spread(greatest.astype(np.float64), shape)
        leaders = np.where(self._leaders(shape), self._signed(bound), 0)
        q = reference.quantize(self._make(leaders), self.scheme)
        steps = self._spread(quantization.steps(q.scales, self.scheme, q.global_scale), shape)
        grid = self._grid()
        midpoints = self.rng.choice((grid[:-1] + grid[1:]) / 2, shape)
        ties = self._nudged(self._make(np.minimum(midpoints * steps, bound))).astype(np.float64)
        ties = np.minimum(ties, bound)
        signed = (
            self._signed(ties) if self.scheme.symmetric else np.copysign(ties, self._sides(leaders))
        )
        return self._make(np.where(leaders != 0, leaders, signed))

    def _sides(self, leaders: Array) -> Array:
        """The sign of each block's leader. Elements of that sign leave its range as it is."""
        return self._spread(quantization.reduce_blocks(np.add, leaders, self.scheme), leaders.shape)

    def _grid(self) -> Array:
        """The magnitudes of the codes, in order."""
        if self.scheme.is_integer:
            return np.arange(2.0 ** (self.scheme.bits - self.scheme.symmetric))
        element = FORMATS[self.scheme.element]
        return reference.from_codes(np.arange(element.max_code + 1), element).astype(np.float64)

    @property
    def _top(self) -> float:
        """The greatest magnitude of a block whose scale is 1 by every rule."""
        lowest, highest = quantization.code_limits(self.scheme)
        if self.scheme.scale_dtype == E8M0:
            return 2.0 ** math.floor(math.log2(highest))
        return (highest - lowest) / 2

    @property
    def _binade(self) -> float:
        return 2.0 ** math.floor(math.log2(self._top))

    def _powers(self, shape: Shape, exponents: tuple[int, int]) -> Array:
        blocks = self.scheme.scales_shape(shape)
        return np.exp2(self.rng.integers(*exponents, blocks, endpoint=True), dtype=np.float64)

    def _leaders(self, shape: Shape) -> Array:
        """One element of each block, at a random place."""
        lots = self.rng.random(shape)
        winners = quantization.reduce_blocks(np.maximum, lots, self.scheme)
        return np.asarray(lots == self._spread(winners, shape))

    def _every_third_block(self, shape: Shape) -> Array:
        numbers = np.arange(self._count(shape)).reshape(self.scheme.scales_shape(shape))
        return self._spread(numbers % 3 == 0, shape)

    def _count(self, shape: Shape) -> int:
        return math.prod(self.scheme.scales_shape(shape))

    def _nudged(self, magnitudes: Array) -> Array:
        """Each positive value, or the one just below or above it."""
        bits = reference.codes(magnitudes).astype(np.int64)
        nudged = bits + self.rng.integers(-1, 1, bits.shape, endpoint=True)
        return reference.from_codes(np.maximum(nudged, 0), self.format)

    def _signed(self, magnitudes: Array) -> Array:
        return np.asarray(magnitudes * self.rng.choice((-1, 1), magnitudes.shape))

    def _spread(self, per_block: Array, shape: Shape) -> Array:
        return quantization.spread(per_block, self.scheme, shape)

    def _make(self, numbers: object) -> Array:
        return values.make(numbers, self.format)


_ASYMMETRIC = Scheme("int8", (None,), symmetric=False)
_OTHER_SCHEMES = (
    _ASYMMETRIC,
    Scheme("e2m1", (32,), scale_dtype="e8m0", rule="floor"),
    Scheme("e4m3fn", (16,), scale_dtype="e8m0", rule="ceil"),
    Scheme("e5m2", (4, 8), scale_dtype="e8m0", rule="even"),
    Scheme("e4m3fnuz", None),
    Scheme("e4m3fn", (None, 1), scale_dtype="bfloat16"),
    Scheme("e2m1", (16, 16), scale_dtype="e4m3fn"),
    Scheme("e3m2", (24,), scale_dtype="float16"),
    Scheme("int4", (7,), scale_dtype="bfloat16"),
    Scheme("uint4", (64,), scale_dtype="float16", symmetric=False),
    Scheme("uint8", (2, 3, 5)),
    Scheme("int16", (None,)),
    Scheme("uint16", None, symmetric=False),
)


def schemes(sweep: Sweep) -> Iterator[tuple[Any, Inputs]]:
    """Each value of `scheme` that is no GGUF type, with the maker of its inputs."""
    if "scheme" in sweep.fixed:
        chosen = [sweep.fixed["scheme"]]
    elif sweep.is_own:
        chosen = [*sweep.sample(list(SCHEMES), 3), *sweep.sample(_OTHER_SCHEMES, 1)]
    else:
        chosen = [*SCHEMES, _ASYMMETRIC]
    for scheme in chosen:
        resolved = scheme_in({"scheme": scheme, **sweep.fixed})
        if not isinstance(resolved, GgufScheme):
            yield scheme, Inputs(sweep.generator(scheme), resolved, sweep.format)


def shapes(sweep: Sweep, inputs: Inputs) -> Iterator[tuple[str, Shape, CaseLayout]]:
    """The checks that vary the shape and the layout, starting with whole blocks."""
    *leading, rows, columns = inputs.extents
    is_tile = rows > 1 and columns > 1
    height = rows if is_tile else 3 * rows
    is_brief = sweep.is_quick or sweep.is_peer or is_tile
    for blocks in (2, 9) if is_brief else (2, 1, 3, 4, 5, 7, 8, 9, 15, 16, 17, 33):
        yield "sizes", (*leading, height, blocks * columns), DENSE
    widths = (columns + 2, 3 * columns - 1) if is_brief else values.FEW_LENGTHS
    for width in dict.fromkeys((*widths, 2 * columns + 1)):
        # With fewer, the codes of a row could not be told from its scale by their size.
        if width >= 3 or sweep.is_own:
            yield "shapes", (*leading, height + 1, width), DENSE
    yield "reuse", (*leading, height, 2 * columns), DENSE
    if not (sweep.is_shared or sweep.is_peer):
        yield "large", inputs.shape(2**18 if sweep.is_own else 2**16), DENSE
    if not sweep.is_own:
        return
    ragged = (*leading, rows + 2, 2 * columns + 3)
    ranks = [(2, *ragged), (*leading, 0, columns), (*leading, rows, 0)]
    if len(inputs.scheme.block or ()) <= 1:
        ranks.append((5 * columns + 1,))
    for shape in sweep.sample(ranks, 1):
        yield "shapes", shape, DENSE
    layouts = [each for each in values.STRIDED if each.out != "misaligned"]
    for layout in sweep.sample([*layouts, CaseLayout("misaligned", "dense")], 1):
        yield "strides", ragged, layout

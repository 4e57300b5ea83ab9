"""What `quantize` and `dequantize` compute: a `Block`, and a `MeasuredBlock` around one."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lanewise.formats import Format
from lanewise.kernels.cast import Cast
from lanewise.kernels.descriptions import Description, Map, Operands, Reduce, Stages, Step, Use
from lanewise.kernels.floats import FLOAT32
from lanewise.kernels.footprint import Footprint, Reach, Reaches
from lanewise.kernels.indexing import Box
from lanewise.kernels.launch import Launch
from lanewise.kernels.layout import Layout, Operand
from lanewise.kernels.quantize.codes import Encoder, SchemeCoder
from lanewise.kernels.quantize.scales import BlockMeasure, GlobalScale, measure_of
from lanewise.kernels.quantize.search import ScaleSearch
from lanewise.kernels.schedules.block import BlockSchedule
from lanewise.kernels.schedules.block.panel import search_launch
from lanewise.kernels.schedules.validation import range_check
from lanewise.schemes import Scheme
from lanewise.targets import Target

_LEAST_FLOAT32 = 2.0**-149


@dataclass(frozen=True)
class Block(Description):
    """A coder applied to each element of the first input, with the numbers of its block.

    The other inputs are the scales, any zero points and any global scale. One that has a single
    entry serves every block.
    """

    coder: SchemeCoder
    padded: bool = False
    """Whether each row of packed codes that are read ends in half a byte of padding."""
    swapped: bool = False

    def values_shape(self, source: tuple[int, ...]) -> tuple[int, ...]:
        if not self.coder.unpacks or not source:
            return source
        return (*source[:-1], 2 * source[-1] - self.padded)

    def outputs(self, *inputs: Layout) -> tuple[Layout, ...]:
        coder, source = self.coder, inputs[0]
        shape = self.values_shape(source.shape)
        shape = coder.scheme.codes_shape(shape) if coder.packs else shape
        return (Layout.dense(shape, coder.result, self.order(source), self.swapped),)

    def footprint(self, *inputs: Layout) -> Footprint:
        """A block that spans a whole axis may be cut, since its parts can share its scale."""
        coder, shape = self.coder, self.values_shape(inputs[0].shape)
        pairs = zip(coder.scheme.block_shape(shape), shape, strict=True)
        blocks = tuple(
            Reach(axis, n if n < whole else None) for axis, (n, whole) in enumerate(pairs)
        )
        values = codes = tuple(map(Reach, range(len(shape))))
        if coder.scheme.bits == 4 and shape:
            codes = (*values[:-1], Reach(len(shape) - 1, shared_by=2))
        both = zip(blocks, codes, strict=True)
        units = tuple(math.lcm(a.shared_by or 1, b.shared_by or 1) for a, b in both)
        source, result = (codes, values) if coder.unpacks else (values, codes)
        per_block = (_or_single(blocks, layout) for layout in inputs[1:])
        return Footprint(shape, units, (source, *per_block), (result,))

    def part(self, box: Box, *inputs: Layout) -> Block:
        """Only the part at the end of a row holds its padding."""
        return replace(self, padded=self.padded and len(box[-1]) % 2 == 1)

    def order(self, source: Layout) -> list[int] | None:
        """Results lie as the source does, unless 4-bit codes tie them to the last axis."""
        return None if self.coder.scheme.bits == 4 else source.order

    def schedule(self, target: Target, inputs: Operands, outputs: Operands) -> BlockSchedule:
        checks = checks_of(target, self.coder.scheme, self._checked(inputs))
        return self.conversion(target, inputs, outputs, before=checks)

    def refusal(self, *inputs: NDArray[Any]) -> Exception:
        return refusal_of(self.coder.scheme, self._checked(inputs))

    def _checked(self, inputs: Sequence[Any]) -> dict[str, Any]:
        return {"zero_points": inputs[2]} if self.coder.has_zero_points else {}

    def conversion(
        self,
        target: Target,
        inputs: Operands,
        outputs: Operands,
        measurer: BlockMeasure[Any] | None = None,
        before: Sequence[Launch] = (),
    ) -> BlockSchedule:
        scheme, (source, *per_block) = self.coder.scheme, inputs
        shape = self.values_shape(source.layout.shape)
        shared = [] if self.coder.global_scale is None else [per_block.pop()]
        spread = [_spread(operand, scheme.scales_shape(shape)) for operand in per_block]
        block, operands = scheme.block_shape(shape), [source, *outputs, *spread]
        if measurer is None and all(operand.layout.size == 1 for operand in per_block):
            block = tuple(max(extent, 1) for extent in shape)
        return BlockSchedule(target, self.coder, block, operands, shared, measurer, before)


@dataclass(frozen=True)
class MeasuredBlock(Description):
    """Codes, followed by the arrays that their `Block` read to make them.

    Those arrays are measured from the first input. Where they are `given` as further inputs, they
    are cast to the scheme's types instead.
    """

    encoder: Encoder
    given: tuple[str, ...] = ()
    """The names of the inputs after the first. The last may be the importance of each column."""
    search: bool = False

    @property
    def parts(self) -> dict[str, Format]:
        """The names and formats of the results after the codes."""
        encoder = self.encoder
        parts = {"scales": encoder.scale}
        if encoder.has_zero_points:
            parts["zero_points"] = encoder.scheme.zero_point_format
        if encoder.global_scale is not None:
            parts["global_scale"] = FLOAT32
        return parts

    @property
    def measurer(self) -> BlockMeasure[Any] | None:
        encoder, is_plain = self.encoder, self.encoder.measured and not self.search
        return measure_of(encoder.wide, encoder.scheme) if is_plain else None

    def global_pass(self, rank: int) -> Reduce:
        """The pass over the whole array that finds the global scale, before any block's."""
        return Reduce(GlobalScale(self.encoder.wide), tuple(range(rank)))

    def adoption(self, name: str, given: Format) -> Map:
        """What makes a result of the input of that name."""
        return Map(Cast(given, self.parts[name]), (self.parts[name],))

    def outputs(self, *inputs: Layout) -> tuple[Layout, ...]:
        x, block = inputs[0], Block(self.encoder)
        blocks = self.encoder.scheme.scales_shape(x.shape)
        parts = [
            Layout.dense((), format)
            if name == "global_scale"
            else Layout.dense(blocks, format, block.order(x))
            for name, format in self.parts.items()
        ]
        return (*block.outputs(x), *parts)

    def footprint(self, *inputs: Layout) -> Footprint:
        x, (_, *parts) = inputs[0], self.outputs(*inputs)
        if self._measures_global_scale:
            return Footprint.indivisible(inputs, self.outputs(*inputs))
        coding = Block(self.encoder).footprint(x, *parts)
        source, *written = coding.inputs
        reaches = dict(zip(self.parts, written, strict=True))
        reaches["importance"] = source[-1:]
        given = (_or_single(reaches[n], y) for n, y in zip(self.given, inputs[1:], strict=True))
        spanned = self._spanned_axes(x) if self.encoder.measured else ()
        units = tuple(None if axis in spanned else n for axis, n in enumerate(coding.units))
        return Footprint(coding.shape, units, (source, *given), (*coding.outputs, *written))

    def stages(self, *inputs: Layout) -> Stages | None:
        """A reduction measures first, since what shares a scale may be too large for memory."""
        x, first = inputs[0], len(inputs)
        uses = tuple(map(Use, range(first + 1 + len(self.parts))))
        given, codes, parts = uses[:first], uses[first], uses[first + 1 :]
        results = tuple(use.array for use in (codes, *parts))
        if self._measures_global_scale:
            rest, copy = replace(self, given=(*self.given, "global_scale")), Use(len(uses))
            measuring = Step(self.global_pass(len(x.shape)), given[:1], parts[-1:])
            coding = Step(rest, (*given, parts[-1]), (codes, *parts[:-1], copy))
            return Stages((measuring, coding), results)
        spanned, block = self._spanned_axes(x), self.encoder.scheme.block_shape(x.shape)
        is_reduction = all(axis in spanned for axis, extent in enumerate(block) if extent > 1)
        if self.measurer is None or self.given or not is_reduction:
            return None
        measuring = Step(Reduce(self.measurer, spanned, keepdims=True), given, parts)
        return Stages((measuring, Step(Block(self.encoder), given + parts, (codes,))), results)

    @property
    def _measures_global_scale(self) -> bool:
        return "global_scale" in self.parts and "global_scale" not in self.given

    def _spanned_axes(self, x: Layout) -> tuple[int, ...]:
        """Those of which one block takes all."""
        pairs = zip(self.encoder.scheme.block_shape(x.shape), x.shape, strict=True)
        return tuple(axis for axis, (extent, whole) in enumerate(pairs) if extent >= whole)

    def schedule(self, target: Target, inputs: Operands, outputs: Operands) -> BlockSchedule:
        x, given = inputs[0], dict(zip(self.given, inputs[1:], strict=True))
        scheme = self.encoder.scheme
        before = checks_of(target, scheme, given)
        for name, part in zip(self.parts, outputs[1:], strict=True):
            first: Any = None
            if name in given and part.layout.size:
                source = _spread(given[name], part.layout.shape)
                first = self.adoption(name, source.layout.format).schedule(target, [source], [part])
            elif name == "global_scale":
                first = self.global_pass(len(x.layout.shape)).schedule(target, [x], [part])
            if first is not None:
                before += first.launches(first.choose())
        if self.search and x.layout.size:
            per_block = len(outputs) - scheme.has_global_scale
            read = [x, given["importance"]] if "importance" in given else [x]
            searcher, shape = ScaleSearch(self.encoder), scheme.block_shape(x.layout.shape)
            results, shared = outputs[1:per_block], outputs[per_block:]
            before.append(search_launch(target, searcher, shape, read, results, shared))
        block = Block(self.encoder)
        return block.conversion(target, [x, *outputs[1:]], outputs[:1], self.measurer, before)

    def refusal(self, *inputs: NDArray[Any]) -> Exception:
        return refusal_of(self.encoder.scheme, dict(zip(self.given, inputs[1:], strict=True)))


def _bounds(scheme: Scheme) -> dict[str, tuple[float, float, str]]:
    """For each input whose type holds more than is valid: its bounds, and those in words."""
    bounds = {
        "global_scale": (_LEAST_FLOAT32, FLOAT32.max_value, "be positive and finite"),
        "importance": (0, FLOAT32.max_value, "hold finite numbers that are not negative"),
    }
    if scheme.is_integer and scheme.bits == 4:
        bounds["zero_points"] = (*scheme.code_range, f"hold integers that fit {scheme.element}")
    return bounds


def checks_of(target: Target, scheme: Scheme, given: Mapping[str, Operand]) -> list[Launch]:
    """The launches that refuse a bad value in the named inputs.

    A check makes the host wait for a device, which no CUDA graph can. Servers quantize to NVFP4
    inside such graphs, so on a device a bad global scale gives NaN scales instead.
    """
    return [
        range_check(target, given[name], least, greatest)
        for name, (least, greatest, _) in _bounds(scheme).items()
        if name in given and given[name].layout.size
        if not (target.is_device and name == "global_scale")
    ]


def refusal_of(scheme: Scheme, given: Mapping[str, NDArray[Any]]) -> ValueError:
    for name, (least, greatest, rule) in _bounds(scheme).items():
        with np.errstate(all="ignore"):
            values = np.asarray(given.get(name, ())).astype(np.float32)
        if (bad := ~((values >= least) & (values <= greatest))).any():
            return ValueError(f"{name} must {rule}, but holds {given[name][bad][0]}")
    return ValueError("an input changed during the call")


def _or_single(blocks: Reaches, layout: Layout) -> Reaches:
    """An array with one entry serves every block, whatever its rank."""
    return (Reach(),) * len(layout.shape) if layout.size == 1 else blocks


def _spread(operand: Operand, shape: tuple[int, ...]) -> Operand:
    """The operand as it is if it has that shape, and else its one entry at every position."""
    address, layout = operand
    if layout.shape == shape:
        return operand
    return Operand(address, layout._replace(shape=shape, strides=(0,) * len(shape)))

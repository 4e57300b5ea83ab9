"""The C functions of `quantize` and `dequantize`, which take a matrix of [rows][columns]."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from lanewise.export.flat import run_reduction
from lanewise.export.function import CArray, CFunction, CParameter, check_arrays, check_extents, run
from lanewise.formats import Format, format_of
from lanewise.kernels.floats import FLOAT32
from lanewise.kernels.layout import Address, Layout
from lanewise.kernels.loops import Nest
from lanewise.kernels.quantize.codes import Decoder, Encoder, SchemeCoder
from lanewise.kernels.quantize.descriptions import Block, MeasuredBlock
from lanewise.kernels.schedules.block.axes import BlockAxis
from lanewise.kernels.schedules.validation import InRange, bind_check
from lanewise.lang import I64, Lanes, Pointer, constant, maximum, otherwise, when
from lanewise.ops.declaration import Declaration
from lanewise.runtime.program import schedule_of
from lanewise.schemes import GgufScheme, Scheme, scheme_of
from lanewise.targets import CpuTarget

# The config is chosen for this shape. Its rows are longer than any block, and odd in length.
_TYPICAL = (1 << 10, (1 << 40) + 1)


def has_blocks(operator: Declaration) -> bool:
    """Whether it takes or gives a record whose arrays a scheme lays out, which no recipe can."""
    return operator.flattener is not None and "scheme" in _simplest(operator).options


def block_functions(
    operator: Declaration, target: CpuTarget, format: Format, fixed: Mapping[str, Any]
) -> list[CFunction]:
    name, simplest = operator.name, _simplest(operator)
    if "scheme" not in fixed:
        raise ValueError(f"{name} needs --fix scheme=NAME")
    scheme = scheme_of(fixed["scheme"])
    if isinstance(scheme, GgufScheme) or fixed.get("search"):
        raise ValueError(f"{name} cannot be exported with a search or for a GGUF type")
    if "codes" in simplest.inputs:
        format = format_of(fixed.get("dtype", format))
        if format.kind == "complex":
            raise TypeError(f"{name} gives a real type, not {format}")
        decoding = _Matrix(target, Decoder(scheme, format, *_given_arrays(scheme)))
        return [decoding.function(name, f"{name} to {format}")]
    measuring = simplest.describe([Layout.dense(_TYPICAL, format)], scheme=scheme)
    assert isinstance(measuring, MeasuredBlock)
    measured = _Matrix(target, measuring.encoder, measuring)
    given = _Matrix(target, Encoder(scheme, format, *_given_arrays(scheme)))
    return [
        measured.function(name, f"{name} of {format}, which measures the scales"),
        given.function(f"{name}_given", f"{name} of {format}, with given scales"),
    ]


def _simplest(operator: Declaration) -> Declaration:
    """The operator on plain arrays, with none of the optional ones."""
    return next(iter(operator.variants.values()))


@dataclass(frozen=True)
class _Matrix:
    """One function. Its arrays are kept in the kernel's order: source, destination, the rest."""

    target: CpuTarget
    coder: SchemeCoder
    measuring: MeasuredBlock | None = None

    @property
    def formats(self) -> dict[str, Format]:
        coder, scheme = self.coder, self.coder.scheme
        if isinstance(coder, Encoder):
            formats = {"x": coder.wide, "codes": scheme.code_format, "scales": coder.scale}
        else:
            formats = {"codes": scheme.code_format, "y": coder.wide, "scales": coder.scale}
        if coder.has_zero_points:
            formats["zero_points"] = scheme.zero_point_format
        if coder.global_scale is not None:
            formats["global_scale"] = coder.global_scale
        return formats

    @property
    def inputs(self) -> list[str]:
        source, _, *parts = self.formats
        return [source] if self.measuring else [source, *parts]

    @property
    def outputs(self) -> list[str]:
        return [name for name in self.formats if name not in self.inputs]

    def function(self, name: str, summary: str) -> CFunction:
        scheme, formats = self.coder.scheme, self.formats
        parameters = [CParameter(each, formats[each], "input") for each in self.inputs]
        parameters += [CParameter(each, formats[each], "output") for each in self.outputs]
        parameters += CParameter("rows"), CParameter("columns")
        codes = "[rows][(columns + 1) / 2]" if scheme.bits == 4 else "[rows][columns]"
        about = (
            f"{summary}, for {scheme}. The values are [rows][columns] and the codes {codes}. "
            "scales has one entry for each block, in row-major order."
        )
        if "zero_points" in formats:
            about += " So has zero_points" + ("." if self.measuring else ", which may be NULL.")
        if "global_scale" in formats:
            about += " global_scale points to one number."
        return CFunction(name, about, parameters, self._body)

    def _body(self, *values: Any) -> None:
        *pointers, rows, columns = values
        named = dict(zip(self.inputs + self.outputs, pointers, strict=True))
        trace = partial(_Matrix._trace, pointers=named, shape=(rows, columns))
        if "zero_points" not in self.inputs:
            trace(self)
            return
        with when(named["zero_points"].address == 0):
            trace(replace(self, coder=replace(self.coder, has_zero_points=False)))
        with otherwise():
            trace(self)

    def _trace(self, pointers: Mapping[str, Pointer], shape: Sequence[Lanes]) -> None:
        check_extents(shape)
        scheme, (rows, columns) = self.coder.scheme, shape
        declared = (None, None) if scheme.block is None else (1, 1, *scheme.block)[-2:]
        axes = [BlockAxis(n, _block_extent(b, n), ()) for n, b in zip(shape, declared, strict=True)]
        extents = {
            "x": shape,
            "y": shape,
            "codes": (rows, (columns + 1) // 2) if scheme.bits == 4 else shape,
            "scales": [axis.blocks for axis in axes],
            "zero_points": [axis.blocks for axis in axes],
            "global_scale": (),
        }
        arrays = {
            name: CArray(pointers[name], format, extents[name])
            for name, format in self.formats.items()
        }
        check_arrays([arrays[x] for x in self.inputs], [arrays[x] for x in self.outputs])
        if "zero_points" in self.inputs and scheme.bits == 4:
            points = arrays["zero_points"]
            nest = Nest([], [Address(0)], [Layout.dense((), points.format)]).flat(points.size)
            is_code = InRange(points.format, *scheme.code_range)
            run(*bind_check(self.target, is_code, nest), [pointers["zero_points"]])
        if self.measuring and "global_scale" in arrays:
            x, description = arrays["x"], self.measuring.global_pass(rank=1)
            flat = (Layout.dense(_TYPICAL[:1], x.format),)
            reduction = schedule_of(description, flat, description.outputs(*flat), self.target)
            run_reduction(reduction, [x._replace(extents=[x.size]), arrays["global_scale"]])

        walked = [array.strides for name, array in arrays.items() if name != "global_scale"]
        pairs = zip(axes, zip(*walked, strict=True), strict=True)
        schedule = self._schedule()
        config = replace(schedule.choose(), variant="one_pass" if self.measuring else "given")
        bound = tuple(axis._replace(strides=strides) for axis, strides in pairs)
        arguments = schedule.arguments(config)._replace(axes=bound)
        run(schedule.kernel(config), arguments, [pointers[x] for x in self.inputs + self.outputs])

    def _schedule(self) -> Any:
        scheme = self.coder.scheme
        shapes = {"x": _TYPICAL, "codes": scheme.codes_shape(_TYPICAL), "global_scale": ()}
        inputs = tuple(
            Layout.dense(shapes.get(name, scheme.scales_shape(_TYPICAL)), self.formats[name])
            for name in self.inputs
        )
        description = self.measuring or Block(self.coder, padded=self.coder.unpacks)
        return schedule_of(description, inputs, description.outputs(*inputs), self.target)


def _given_arrays(scheme: Scheme) -> tuple[Format, bool, Format | None]:
    """The last fields of a coder that reads every array which the scheme can have."""
    return scheme.scale_format, scheme.is_integer, FLOAT32 if scheme.has_global_scale else None


def _block_extent(declared: int | None, whole: Lanes) -> Lanes:
    if declared is None or declared > _TYPICAL[-1]:
        return maximum(whole, 1)
    return constant(declared, I64)

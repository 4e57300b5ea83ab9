"""The cases, known mistakes and conventions of `dequantize`. A case's type is its result's."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from lanewise import reference
from lanewise.peers.arguments import (
    SCHEME_FIELDS,
    DequantizeArguments,
    part_names,
    parts_of,
    scheme_in,
)
from lanewise.peers.base import Array, Call
from lanewise.reference import quantization
from lanewise.schemes import E8M0, GgufScheme, Quantized
from lanewise.testing.definition import values
from lanewise.testing.definition.benchmark import Benchmark, Shape
from lanewise.testing.definition.cases import (
    DENSE,
    Audience,
    Case,
    CaseLayout,
    Convention,
    Definition,
    Model,
    Sweep,
    take,
    with_first,
)
from lanewise.testing.definition.expected import Expected
from lanewise.testing.definition.models import Expect
from lanewise.testing.families.quantization import gguf, mistakes
from lanewise.testing.families.quantization.benchmark import DequantizeBenchmark
from lanewise.testing.families.quantization.inputs import Inputs, schemes, shapes
from lanewise.testing.families.quantization.mistakes import Mistake, rounded_to
from lanewise.testing.families.quantization.numbers import Numbers, unequal

_RECIPROCAL = "multiplies by the reciprocal of the global scale where it should divide"

_ONE = np.ones((), np.float32)

Formula = Callable[[Numbers, np.dtype[np.generic]], Array]


def _in_result_type(q: Numbers, dtype: np.dtype[np.generic]) -> Array:
    codes = rounded_to(dtype, q.codes - q.spread(q.zero_points))
    return np.asarray(codes * q.spread(rounded_to(dtype, q.scales / q.global_scale)))


def _misreading_byte(byte: int, value: float, q: Numbers, dtype: np.dtype[np.generic]) -> Array:
    if q.scheme.scale_dtype != E8M0:
        return q.decoded()
    is_byte = ~unequal(q.scales, quantization.scale_values(np.array(byte, np.uint8), q.scheme))
    return replace(q, scales=np.where(is_byte, np.float32(value), q.scales)).decoded()


def _unsigned(q: Numbers, dtype: np.dtype[np.generic]) -> Array:
    return replace(
        q, codes=q.codes % 2**q.scheme.bits if q.scheme.is_integer else q.codes
    ).decoded()


_FORMULAS: dict[str, Formula] = {
    "multiplies by the global scale where it should divide": (
        lambda q, _: replace(q, scales=q.scales * q.global_scale, global_scale=_ONE).decoded()
    ),
    _RECIPROCAL: (
        lambda q, _: replace(q, scales=q.scales * (1 / q.global_scale), global_scale=_ONE).decoded()
    ),
    "applies the global scale after the block's scale, not to it": (
        lambda q, _: replace(q, global_scale=_ONE).decoded() / q.global_scale
    ),
    "ignores the global scale": lambda q, _: replace(q, global_scale=_ONE).decoded(),
    "divides by the scale where it should multiply": lambda q, _: q.codes / q.spread(q.scales),
    "ignores the zero point": lambda q, _: replace(q, zero_points=0 * q.zero_points).decoded(),
    "adds the zero point": lambda q, _: replace(q, zero_points=-q.zero_points).decoded(),
    "reads signed codes as unsigned": _unsigned,
    "takes the scale byte 255 as infinity, not NaN": partial(_misreading_byte, 255, np.inf),
    "takes the scale byte 0 as zero, not 2^-127": partial(_misreading_byte, 0, 0.0),
    "rounds the scale to the result's type before it multiplies": _in_result_type,
}


class DequantizeDefinition(Definition):
    name = "dequantize"
    types = values.FLOATS
    options = ("scheme", "dtype", "odd_rows", *SCHEME_FIELDS)
    required = ("scheme", "odd_rows")
    flags = ("symmetric", "odd_rows")
    conventions = (Convention(("torchao",), _RECIPROCAL, _RECIPROCAL, is_optional=True),)
    position = 61

    def cases(self, sweep: Sweep) -> Iterator[Case]:
        for scheme, inputs in schemes(sweep):
            case = partial(_case, sweep, scheme)
            for check, shape, layout in shapes(sweep, inputs):
                yield case(check, _random_codes(inputs, shape, inputs.exact), layout)
            few = inputs.shape(2**12)
            yield case("rounding", _random_codes(inputs, few, inputs.boundaries))
            yield case("subnormals", _random_codes(inputs, few, inputs.tiny))
            with_nan = partial(inputs.holding, specials=values.make([np.nan], sweep.format))
            yield case("nan", _random_codes(inputs, few, with_nan))
            yield case("range", _every_code(inputs, inputs.shape(2**14), sweep.is_own))
        yield from gguf.dequantize_cases(sweep)

    def expect(self, call: Call, audience: Audience) -> Expected:
        given = DequantizeArguments(call)
        return Expected((reference.dequantize(given.q, given.to),))

    def models(self, expect: Expect) -> Iterator[Model]:
        for mistake in (Mistake.NIBBLES, Mistake.OFFSET_BINARY):
            yield Model(mistake.value, partial(_misreading, expect, mistake))
        for name, formula in _FORMULAS.items():
            yield Model(name, partial(_computing, formula))

    def argument_names(self, call: Call) -> tuple[str, ...]:
        return part_names(scheme_in(call.options))[: len(call.arrays)]

    def variant(self, call: Call) -> object:
        return call.options["scheme"], call.options.get("dtype")

    def crop(self, call: Call, axis: int, kept: slice) -> Call:
        q = DequantizeArguments(call).q
        codes, *others = call.arrays
        if isinstance(q.scheme, GgufScheme):
            cuts_a_block = axis == codes.ndim - 1 and (
                kept.start % q.scheme.size or kept.stop % q.scheme.size
            )
            return call if cuts_a_block else with_first(call, take(codes, axis, kept))
        per_byte = 2 if q.scheme.bits == 4 and axis == codes.ndim - 1 else 1
        extent = q.scheme.block_shape(q.shape)[axis]
        start, stop = per_byte * kept.start, min(per_byte * kept.stop, q.shape[axis])
        blocks = slice(start // extent, -(-stop // extent))
        if start % extent and blocks.stop - blocks.start > 1:
            return call
        others = [take(part, axis, blocks) if part.ndim else part for part in others]
        return replace(call, arrays=(take(codes, axis, kept), *others))

    def benchmark(self) -> Benchmark:
        return DequantizeBenchmark(self.name, self.options)


def _case(
    sweep: Sweep, scheme: object, check: str, q: Quantized, layout: CaseLayout = DENSE
) -> Case:
    options = {"scheme": scheme, "dtype": sweep.format.name}
    if q.scheme.bits == 4 and q.shape[-1] % 2:
        options["odd_rows"] = True
    return sweep.case(check, *parts_of(q), layout=layout, **options)


def _random_codes(inputs: Inputs, shape: Shape, draw: Callable[[Shape], Array]) -> Quantized:
    """Finite codes, under the scales of some input."""
    scheme = inputs.scheme
    q = reference.quantize(draw(shape) if all(shape) else np.zeros(shape), scheme)
    bits = inputs.rng.integers(0, 2**scheme.bits, shape)
    bits = np.where(np.isfinite(quantization.decode(bits, scheme)), bits, 0)
    return _with(q, codes=quantization.pack(bits, scheme))


def _every_code(inputs: Inputs, shape: Shape, any_scale: bool) -> Quantized:
    """Every code, NaN and infinity too, under scales that are normal or else are any bits."""
    scheme, rng = inputs.scheme, inputs.rng
    q = reference.quantize(inputs.exact(shape), scheme)
    codes = quantization.pack(rng.integers(0, 2**scheme.bits, shape), scheme)
    format = scheme.scale_format
    if any_scale:
        scale_bits = rng.integers(0, 2 ** (8 * format.size), q.scales.shape)
    elif scheme.scale_dtype == E8M0:
        scale_bits = rng.integers(1, quantization.E8M0_NAN, q.scales.shape)
    else:
        scale_bits = reference.codes(values.wide(rng, q.scales.shape, format)) & ~np.array(
            format.sign_bit, f"u{format.size}"
        )
    return _with(q, codes=codes, scales=reference.from_codes(scale_bits, format))


def _with(q: Quantized, **parts: Any) -> Quantized:
    return Quantized(**(vars(q) | parts))


def _misreading(expect: Expect, mistake: Mistake, call: Call) -> Expected | None:
    scheme = scheme_in(call.options)
    if isinstance(scheme, GgufScheme):
        return None
    for names, codes in mistakes.layouts(call.arrays[0], scheme):
        if mistake in names:
            return expect(with_first(call, codes))
    return None


def _computing(formula: Formula, call: Call) -> Expected | None:
    given = DequantizeArguments(call)
    if isinstance(given.q.scheme, GgufScheme):
        return None
    numbers = Numbers.of(call.arrays, given.q.scheme, given.q.shape)
    return Expected((reference.cast(formula(numbers, given.to.dtype), given.to),))

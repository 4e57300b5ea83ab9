"""The cases, known mistakes and conventions of `quantize` and `dequantize`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from lanewise import reference
from lanewise.peers.arguments import (
    SCHEME_FIELDS,
    DequantizeArguments,
    QuantizeArguments,
    from_parts,
    part_names,
    parts_of,
    scheme_in,
)
from lanewise.peers.base import Array, Call
from lanewise.reference import quantization
from lanewise.schemes import E8M0, GGUF_SCHEMES, GgufScheme, Quantized, Scheme
from lanewise.testing.definition import values
from lanewise.testing.definition.benchmark import Shape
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
from lanewise.testing.definition.expected import Expected, Index, Mask, Outputs, unequal
from lanewise.testing.definition.models import Expect
from lanewise.testing.families.quantization.benchmark import DequantizeBenchmark, QuantizeBenchmark
from lanewise.testing.families.quantization.diagnosis import (
    ExpectedQuantized,
    Explained,
    Mistake,
    Numbers,
    by_byte,
    layouts,
    rounded_to,
)
from lanewise.testing.families.quantization.inputs import Inputs, schemes, shapes

# The numbers of elements in a case of special values, and in one that looks for rare roundings.
_FEW, _MANY = 2**11, 2**14

_CONVENTIONS = tuple(
    Convention(libraries, mistake, mistake, is_optional=True)
    for mistake, libraries in {
        Mistake.FROM_1_75: ("compressed-tensors",),
        Mistake.LEAST_SCALE: ("torchao", "compressed-tensors"),
        Mistake.RECIPROCAL: ("torchao", "compressed-tensors"),
        Mistake.INVERTED_GLOBAL: ("torchao",),
        Mistake.ZERO_POINT_FIRST: ("compressed-tensors",),
        Mistake.ZERO_SIGN: ("compressed-tensors", "onnxruntime"),
        Mistake.NAN_CODE: (
            "numpy",
            "cupy",
            "torch",
            "torchao",
            "compressed-tensors",
            "onnxruntime",
        ),
    }.items()
)
_TOLERATED = frozenset(convention.trait for convention in _CONVENTIONS)


class QuantizeDefinition(Definition):
    name = "quantize"
    types = values.FLOATS
    arguments = ("x", "scales", "zero_points")
    results = ("codes", "scales", "zero points or global scale")
    options = ("scheme", "search", *SCHEME_FIELDS)
    required = ("scheme",)
    flags = ("symmetric", "search")
    conventions = _CONVENTIONS
    timed = QuantizeBenchmark

    def cases(self, sweep: Sweep) -> Iterator[Case]:
        for scheme, inputs in schemes(sweep):
            case = partial(sweep.case, scheme=scheme)
            if sweep.is_own or sweep.fixed.get("search"):
                yield from _searches(sweep, scheme, inputs)
            if sweep.fixed.get("search"):
                continue
            # Others get exact values, so that a fault of rounding is not taken for one of size.
            draw = inputs.extremes if sweep.is_own else inputs.exact
            for check, shape, layout in shapes(sweep, inputs):
                x = draw(shape) if all(shape) else np.zeros(shape, sweep.format.dtype)
                yield case(check, x, layout=layout)
            few = inputs.shape(_FEW)
            yield case("rounding", inputs.ties(inputs.shape(_MANY)))
            yield case("range", inputs.boundaries(inputs.shape(_MANY)))
            yield case("negative", inputs.negative(inputs.shape(_MANY)))
            yield case("zeros", inputs.zeros(few))
            yield case("all-zero", np.zeros(few, sweep.format.dtype))
            yield case("subnormals", inputs.tiny(few))
            yield case("nan", inputs.holding(few, values.nans(sweep.format)))
            yield case(
                "infinity", inputs.holding(few, values.make([np.inf, -np.inf], sweep.format))
            )
            if sweep.is_own:
                yield case("subnormals", values.subnormal(inputs.rng, few, sweep.format))
            if not sweep.is_shared:
                for check, arrays in _with_given_scales(inputs):
                    yield case(check, *arrays)
        yield from _gguf_inputs(sweep)

    def expect(self, call: Call, audience: Audience) -> Expected:
        asked = QuantizeArguments(call)
        parts = parts_of(
            reference.quantize(asked.x, asked.scheme, search=asked.search, **asked.given)
        )
        if not asked.search and not isinstance(asked.scheme, GgufScheme):
            return ExpectedQuantized(parts, asked, audience.exact)
        return Expected(parts) if audience.exact else AsAccurate(parts, asked)

    def models(self, expect: Expect) -> Iterator[Model]:
        # Every model reads the same diagnosis, which the answer keeps. It keeps its call alive too.
        answers: dict[int, tuple[Call, Expected]] = {}

        def explained(mistake: Mistake, call: Call) -> Expected | None:
            if id(call) not in answers:
                answers[id(call)] = call, expect(call)
            _, right = answers[id(call)]
            if not isinstance(right, ExpectedQuantized):
                return None
            return Explained(right.arrays, right, mistake)

        for mistake in Mistake:
            yield Model(mistake.value, partial(explained, mistake), partial=True)

    def excused(self, trait: str, expected: Expected, actual: Outputs) -> Mask:
        if not isinstance(expected, ExpectedQuantized):
            return np.zeros(actual[0].shape, bool)
        scheme = expected.call.scheme
        if trait == "nan":
            excused = _meets_nan(expected)
        elif trait == "subnormals":
            excused = _is_tiny(expected)
        else:
            excused = _follows(
                Mistake.ZERO_SIGN if trait == "signed-zero" else trait, expected, actual
            )
        is_left = expected.wrong_elements(actual) & ~excused
        return by_byte(excused, scheme) & ~by_byte(is_left, scheme)

    def variant(self, call: Call) -> object:
        return call.options["scheme"], call.options.get("search"), len(call.arrays)

    def argument_names(self, call: Call) -> tuple[str, ...]:
        names = ("x", "importance") if call.options.get("search") else self.arguments
        return names[: len(call.arrays)]

    def admits(self, call: Call) -> bool:
        """With fewer elements, the codes could not be told from the scales by their size."""
        return bool(call.arrays[0].shape[-1] >= 3)

    def crop(self, call: Call, axis: int, kept: slice) -> Call:
        given = QuantizeArguments(call)
        x, *per_block = call.arrays
        if given.search or isinstance(given.scheme, GgufScheme):
            # A search is judged by whole rows.
            return call if axis == x.ndim - 1 else with_first(call, take(x, axis, kept))
        if per_block and per_block[0].shape[axis] > 1:
            extent = given.scheme.block_shape(x.shape)[axis]
            if kept.start % extent:
                return call
            blocks = slice(kept.start // extent, -(-kept.stop // extent))
            per_block = [take(part, axis, blocks) for part in per_block]
        return replace(call, arrays=(take(x, axis, kept), *per_block))


def _searches(sweep: Sweep, scheme: object, inputs: Inputs) -> Iterator[Case]:
    if sweep.fixed.get("search") is False:
        return
    case = partial(sweep.case, "options", scheme=scheme, search=True)
    if not sweep.is_own:
        # Rows are judged by their error, and in a short one luck would decide.
        yield case(weights(inputs.rng, (*inputs.shape(0)[:-1], 16 * inputs.extents[-1]), sweep))
        return
    *leading, rows, columns = inputs.extents
    x = inputs.extremes((*leading, 2 * rows + 1, 2 * columns + 3))
    yield case(x, importance(inputs.rng, x.shape[-1]))
    if not sweep.is_shared:
        yield case(weights(inputs.rng, inputs.shape(_MANY), sweep))


def _with_given_scales(inputs: Inputs) -> Iterator[tuple[str, list[Array]]]:
    rng, shape = inputs.rng, inputs.shape(_FEW)
    plain, ties = inputs.exact(shape), inputs.ties(inputs.shape(_MANY))
    scales = inputs.measured(plain)
    yield "sizes", [plain, *scales]
    yield "rounding", [ties, *inputs.measured(ties)]
    yield "range", [plain * values.make(rng.choice([1, 2, 4, 1024], shape), inputs.format), *scales]
    yield "infinity", [values.sprinkled(rng, plain, [np.inf, -np.inf], 0.05), *scales]
    yield "nan", [values.sprinkled(rng, plain, values.nans(inputs.format), 0.05), *scales]


def _follows(trait: str, expected: ExpectedQuantized, actual: Outputs) -> Mask:
    """The elements that differ by this convention, and otherwise by conventions only."""
    follows, is_wrong = (np.zeros(expected.call.x.shape, bool) for _ in range(2))
    for departure in expected.departures(actual):
        tolerated = [names for names in departure.explanations if names <= _TOLERATED]
        if not tolerated:
            is_wrong |= departure.elements
        elif any(trait in names for names in tolerated):
            follows |= departure.elements
    return follows & ~is_wrong


def _meets_nan(expected: ExpectedQuantized) -> Mask:
    """Where the input or the right scale is NaN. Such a block may spoil a global scale too."""
    ours, call = expected.numbers(expected.arrays), expected.call
    meets = np.isnan(call.x.astype(np.float32)) | ours.spread(np.isnan(ours.scales))
    spoils_all = call.scheme.has_global_scale and call.scales is None and meets.any()
    return np.asarray(meets | spoils_all)


def _is_tiny(expected: ExpectedQuantized) -> Mask:
    """The blocks that have a subnormal scale or hold a subnormal value."""
    ours, call = expected.numbers(expected.arrays), expected.call
    is_e8m0 = call.scheme.scale_dtype == E8M0
    least_scale = 2.0**-126 if is_e8m0 else values.smallest_normal(call.scheme.scale_format)
    is_subnormal = values.flushed(call.x) != call.x
    is_subnormal &= ~np.isnan(call.x.astype(np.float32))
    holds_one = reference.quantization.reduce_blocks(np.logical_or, is_subnormal, call.scheme)
    return ours.spread(holds_one | (ours.scales < least_scale))


# In a case of `dequantize`, the type is that of the result.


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
    timed = DequantizeBenchmark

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
        yield from _gguf_codes(sweep)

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
    for names, codes in layouts(call.arrays[0], scheme):
        if mistake in names:
            return expect(with_first(call, codes))
    return None


def _computing(formula: Formula, call: Call) -> Expected | None:
    given = DequantizeArguments(call)
    if isinstance(given.q.scheme, GgufScheme):
        return None
    numbers = Numbers.of(call.arrays, given.q.scheme, given.q.shape)
    return Expected((reference.cast(formula(numbers, given.to.dtype), given.to),))


# GGUF's block types, and the right answer of a search that need not be Lanewise's


# On a few hundred values, two sound searches differ by up to a tenth by luck.
_MOST_ERROR_RATIO = 1.25


@dataclass(frozen=True)
class AsAccurate(Expected):
    """Any result whose rows decode nearly as well as the reference's."""

    call: QuantizeArguments

    def errors(self, outputs: Outputs) -> Array:
        """The root of each row's weighted squared error."""
        x, importance = self.call.x.astype(np.float64), self.call.importance
        misses = reference.dequantize(from_parts(outputs, self.call.scheme, x.shape)) - x
        return np.asarray(np.sqrt((misses**2 * (1 if importance is None else importance)).sum(-1)))

    def missed(self, actual: Outputs) -> Mask:
        is_worse = ~(self.errors(actual) <= _MOST_ERROR_RATIO * self.errors(self.arrays))
        return np.broadcast_to(is_worse[..., None], actual[0].shape).copy()

    def summary(self, wrong: Mask) -> str:
        rows = wrong.any(axis=-1)
        return f"{np.count_nonzero(rows):,} of {rows.size:,} rows lose more than a search should"

    def contrast(self, actual: Outputs, index: Index) -> tuple[str, str]:
        ours, theirs = (self.errors(each)[index[:-1]] for each in (self.arrays, actual))
        return f"a row's error of about {ours:.3g}", f"{theirs:.3g}"


def weights(rng: np.random.Generator, shape: Shape, sweep: Sweep) -> Array:
    """Bell-shaped values, as a trained layer has, with another spread in each row."""
    spreads = np.exp2(rng.integers(-6, 3, (*shape[:-1], 1)))
    return values.make(rng.standard_normal(shape) * spreads, sweep.format)


def importance(rng: np.random.Generator, columns: int) -> Array:
    """It spans several decades, and some columns do not matter at all."""
    return np.asarray(rng.lognormal(0, 2, columns) * (rng.random(columns) > 0.05), np.float32)


def _gguf_inputs(sweep: Sweep) -> Iterator[Case]:
    for scheme in _gguf_schemes(sweep):
        rng, case = sweep.generator(scheme), partial(sweep.case, scheme=scheme.name)
        inputs = Inputs(rng, Scheme("int4", (32,), scale_dtype="float16"), sweep.format)
        for check, shape, layout in _gguf_shapes(sweep, scheme):
            is_hard = sweep.is_own and all(shape)
            x = inputs.extremes(shape) if is_hard else weights(rng, shape, sweep)
            yield case(check, x, layout=layout)
        x = weights(rng, (9, 1024), sweep)
        yield case("rounding", x)
        yield case("all-zero", np.zeros_like(x))
        if sweep.is_own:
            x[::2] = inputs.extremes(x.shape)[::2]
            yield case("options", x, importance(rng, 1024), search=True)


def _gguf_codes(sweep: Sweep) -> Iterator[Case]:
    for scheme in _gguf_schemes(sweep):
        rng = sweep.generator(scheme)
        case = partial(sweep.case, scheme=scheme.name, dtype=sweep.format.name)
        for check, shape, layout in _gguf_shapes(sweep, scheme):
            codes = reference.quantize(weights(rng, shape, sweep), scheme).codes
            yield case(check, codes, layout=layout)
        any_bytes = rng.integers(0, 256, scheme.codes_shape((16, 1024)), np.uint8)
        yield case("range", any_bytes)


def _gguf_schemes(sweep: Sweep) -> list[GgufScheme]:
    """A user's kernel gets these only by `--fix scheme=NAME`, since few take both kinds."""
    if "scheme" in sweep.fixed:
        scheme = scheme_in(sweep.fixed)
        return [scheme] if isinstance(scheme, GgufScheme) else []
    is_other_kind = sweep.fixed.keys() - {"search", "dtype"}
    return [] if sweep.is_user or is_other_kind else [*sweep.sample([*GGUF_SCHEMES.values()], 2)]


def _gguf_shapes(sweep: Sweep, scheme: GgufScheme) -> Iterator[tuple[str, Shape, CaseLayout]]:
    for blocks in (8, 9) if sweep.is_quick or sweep.is_peer else (8, 9, 15, 16, 17, 33):
        yield "sizes", (3, blocks * scheme.length), DENSE
    yield "reuse", (3, 512), DENSE
    if not sweep.is_own:
        return
    shapes: list[Shape] = [(scheme.length,), (2, 17, scheme.length), (0, 256), (3, 0)]
    for shape in sweep.sample(shapes, 1):
        yield "shapes", shape, DENSE
    if not sweep.is_shared:
        yield "large", (129, 1024), DENSE
        for layout in sweep.sample([x for x in values.STRIDED if x.out != "misaligned"], 1):
            yield "strides", (3, 3 * scheme.length), layout

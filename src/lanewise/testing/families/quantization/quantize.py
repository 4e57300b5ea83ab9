"""The cases, known mistakes and conventions of `quantize`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from lanewise import reference
from lanewise.peers.arguments import SCHEME_FIELDS, QuantizeArguments, parts_of
from lanewise.peers.base import Array, Call
from lanewise.schemes import E8M0, GgufScheme
from lanewise.testing.definition import values
from lanewise.testing.definition.benchmark import Benchmark
from lanewise.testing.definition.cases import (
    Audience,
    Case,
    Convention,
    Definition,
    Model,
    Sweep,
    take,
    with_first,
)
from lanewise.testing.definition.expected import Expected, Mask, Outputs
from lanewise.testing.definition.models import Expect
from lanewise.testing.families.quantization import gguf
from lanewise.testing.families.quantization.benchmark import QuantizeBenchmark
from lanewise.testing.families.quantization.diagnosis import ExpectedQuantized, Explained
from lanewise.testing.families.quantization.inputs import Inputs, schemes, shapes
from lanewise.testing.families.quantization.mistakes import Mistake
from lanewise.testing.families.quantization.numbers import by_byte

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
    position = 60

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
        yield from gguf.quantize_cases(sweep)

    def expect(self, call: Call, audience: Audience) -> Expected:
        arguments = QuantizeArguments(call)
        parts = parts_of(reference.quantize(arguments.x, arguments.scheme, **arguments.given))
        if not arguments.search and not isinstance(arguments.scheme, GgufScheme):
            return ExpectedQuantized(parts, arguments, audience.exact)
        return Expected(parts) if audience.exact else gguf.AsAccurate(parts, arguments)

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

    def benchmark(self) -> Benchmark:
        return QuantizeBenchmark(self.name, self.options)


def _searches(sweep: Sweep, scheme: object, inputs: Inputs) -> Iterator[Case]:
    if sweep.fixed.get("search") is False:
        return
    case = partial(sweep.case, "options", scheme=scheme, search=True)
    if not sweep.is_own:
        # Rows are judged by their error, and in a short one luck would decide.
        yield case(
            gguf.weights(inputs.rng, (*inputs.shape(0)[:-1], 16 * inputs.extents[-1]), sweep)
        )
        return
    *leading, rows, columns = inputs.extents
    x = inputs.extremes((*leading, 2 * rows + 1, 2 * columns + 3))
    yield case(x, gguf.importance(inputs.rng, x.shape[-1]))
    if not sweep.is_shared:
        yield case(gguf.weights(inputs.rng, inputs.shape(_MANY), sweep))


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

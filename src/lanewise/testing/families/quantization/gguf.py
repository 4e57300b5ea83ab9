"""The cases of GGUF's block types, and the right answer of a search that need not be Lanewise's."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from lanewise import reference
from lanewise.peers.arguments import QuantizeArguments, from_parts, scheme_in
from lanewise.peers.base import Array
from lanewise.schemes import GGUF_SCHEMES, GgufScheme, Scheme
from lanewise.testing.definition import values
from lanewise.testing.definition.benchmark import Shape
from lanewise.testing.definition.cases import DENSE, Case, CaseLayout, Sweep
from lanewise.testing.definition.expected import Expected, Index, Mask, Outputs
from lanewise.testing.families.quantization.inputs import Inputs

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


def quantize_cases(sweep: Sweep) -> Iterator[Case]:
    for scheme in _schemes(sweep):
        rng, case = sweep.generator(scheme), partial(sweep.case, scheme=scheme.name)
        inputs = Inputs(rng, Scheme("int4", (32,), scale_dtype="float16"), sweep.format)
        for check, shape, layout in _shapes(sweep, scheme):
            is_hard = sweep.is_own and all(shape)
            x = inputs.extremes(shape) if is_hard else weights(rng, shape, sweep)
            yield case(check, x, layout=layout)
        x = weights(rng, (9, 1024), sweep)
        yield case("rounding", x)
        yield case("all-zero", np.zeros_like(x))
        if sweep.is_own:
            x[::2] = inputs.extremes(x.shape)[::2]
            yield case("options", x, importance(rng, 1024), search=True)


def dequantize_cases(sweep: Sweep) -> Iterator[Case]:
    for scheme in _schemes(sweep):
        rng = sweep.generator(scheme)
        case = partial(sweep.case, scheme=scheme.name, dtype=sweep.format.name)
        for check, shape, layout in _shapes(sweep, scheme):
            codes = reference.quantize(weights(rng, shape, sweep), scheme).codes
            yield case(check, codes, layout=layout)
        any_bytes = rng.integers(0, 256, scheme.codes_shape((16, 1024)), np.uint8)
        yield case("range", any_bytes)


def _schemes(sweep: Sweep) -> list[GgufScheme]:
    """A user's kernel gets these only by `--fix scheme=NAME`, since few take both kinds."""
    if "scheme" in sweep.fixed:
        scheme = scheme_in(sweep.fixed)
        return [scheme] if isinstance(scheme, GgufScheme) else []
    is_other_kind = sweep.fixed.keys() - {"search", "dtype"}
    return [] if sweep.is_user or is_other_kind else [*sweep.sample([*GGUF_SCHEMES.values()], 2)]


def _shapes(sweep: Sweep, scheme: GgufScheme) -> Iterator[tuple[str, Shape, CaseLayout]]:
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

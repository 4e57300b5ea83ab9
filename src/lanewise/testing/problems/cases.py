"""A problem as `check` sees it: two definitions, at its stated shape and at other shapes."""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from numpy.random import Generator
from scipy.special import expit, softmax

from lanewise.formats import format_of
from lanewise.peers.base import Array, Call
from lanewise.testing.definition.cases import Audience, Case, Definition, Model, Sweep
from lanewise.testing.definition.expected import Expected, Mask, Near, Outputs, widen
from lanewise.testing.definition.models import narrowings
from lanewise.testing.problems import Precision, bound
from lanewise.testing.problems.mistakes import Rewriter, StepMistake, mistakes_in
from lanewise.testing.problems.problem import Problem, Sizes
from lanewise.testing.problems.reference import SMALL, Reference, shrunk, variations
from lanewise.testing.problems.steps import NoRule
from lanewise.testing.running.trial import describe

# What a reference raises for values that it does not take, or for a mistake that cannot be made.
_REFUSALS = (NoRule, RuntimeError, IndexError, ValueError, AssertionError, TypeError)
_FEWEST_FITTED, _FITTING_STEPS = 16, 8


class _Unsound(ValueError):
    """PyTorch's own result misses the bound, so no answer can be held to it."""


class ProblemDefinition(Definition):
    is_shrunk = False  # Its shapes are fixed, and plainer values would show another fault.
    most_witness_elements = 4 * SMALL

    def __init__(
        self, name: str, problem: Problem, precision: Precision, progress: Callable[[str], None]
    ) -> None:
        self.name, self.types = name, (format_of(precision.dtype),)
        self.tolerance = f"derived from the reference, for {precision}"
        self.problem, self.precision = problem, precision
        self.notes: dict[str, None] = {}
        self.left_out: Counter[tuple[str, str]] = Counter()
        """How many cases of each check could not be used, by reason."""
        self._progress = progress
        self._references: dict[str, Reference] = {}
        self._recent: deque[tuple[Sequence[Array], list[Near]]] = deque(maxlen=2)
        self._is_telling = False

    def reference(self, sizes: Sizes, seed: int) -> Reference:
        """Raises `NoRule` if it cannot be judged at these sizes."""
        reference = Reference(self.problem, sizes, self.precision, seed)
        settled = next(iter(self._references.values()), None)
        try:
            if settled:
                reference.run_as(settled.setup)
            else:
                self._recent.append((reference.arrays, reference.settle()))
        except (RuntimeError, IndexError, TypeError, ValueError) as error:
            raise NoRule(f"the reference fails on its own inputs: {describe(error)}") from error
        self._references[repr(reference.setup)] = reference
        if not reference.setup.is_training:
            self.notes["The reference is random in training mode, so both ran after eval()."] = None
        if folded := reference.setup.folding:
            note = (
                f"The batch of {folded.batch:,} rows was made of {folded.distinct:,} distinct ones."
            )
            self.notes[note] = None
        return reference

    def call(self, reference: Reference, arrays: Sequence[Array]) -> Call:
        return Call(self.name, tuple(arrays), {"sizes": reference.setup})

    def cases(self, sweep: Sweep) -> Iterator[Case]:
        try:
            yield from self._cases(sweep)
        except (NoRule, _Unsound) as error:
            self.unjudged = str(error)
        if not self._is_telling:
            self.unjudged = self.unjudged or "its bound would pass zeros in every case"

    def _cases(self, sweep: Sweep) -> Iterator[Case]:
        raise NotImplementedError

    def _all_values(self, reference: Reference, sweep: Sweep) -> Iterator[Case]:
        random, weights = sweep.generator("values"), list(reference.weights.values())
        own = self.call(reference, reference.arrays)
        self._sound(own)
        yield Case("sizes", own)
        is_single = self.precision.dtype == "float32"
        for kind in KINDS:
            if (kind.is_essential or reference.is_small) and (is_single or not kind.needs_float32):
                yield from self._drawn(reference, kind, random, weights)
        if reference.is_small:
            if close := close_inputs(random, reference.inputs):
                yield from self._first_valid("cancellation", reference, [close], weights)
            redrawn = reference.redrawn(int(random.integers(1 << 31)))
            yield from self._first_valid("reuse", reference, [redrawn], weights)
        if weights:
            trained = perturbed(random, reference.weights)
            trials = [trained, negated(reference.weights, trained)]
            if any(name.endswith("bias") for name in reference.weights):
                trials.append(perturbed(random, reference.weights, 1000 if is_single else 8))
            for trial in trials if reference.is_small else trials[:1]:
                yield from self._drawn(reference, WITH_OTHER_WEIGHTS, random, trial)

    def _drawn(
        self,
        reference: Reference,
        kind: ValueKind,
        random: np.random.Generator,
        weights: Sequence[Array],
    ) -> Iterator[Case]:
        choices = drawn_inputs(kind, random, reference.inputs)
        return self._first_valid(kind.check, reference, choices, weights)

    def _first_valid(
        self,
        check: str,
        reference: Reference,
        choices: Iterable[Sequence[Array]],
        weights: Sequence[Array],
    ) -> Iterator[Case]:
        """The case of the first of these inputs that lies in the reference's domain."""
        self._progress(f"{self.name}: {check}")
        for inputs in choices:
            options = {"sizes": reference.setup} | (
                {"weights": "changed"} if check == "weights" else {}
            )
            call = Call(self.name, (*inputs, *weights), options)
            try:
                self._sound(call)
            except _Unsound as error:
                self.left_out[check, str(error)] += 1
            except ValueError:
                continue
            else:
                yield Case(check, call, weights=len(weights))
            return

    def expect(self, call: Call, audience: Audience) -> Expected:
        return bound.together(self._bounds(call) * (2 if call.options["sizes"].folding else 1))

    def _reference_of(self, call: Call) -> Reference:
        return self._references[repr(call.options["sizes"])]

    def _bounds(self, call: Call) -> list[Near]:
        for earlier, bounds in self._recent:
            if list(map(id, earlier)) == list(map(id, call.arrays)):
                return bounds
        reference = self._reference_of(call)
        if not all(map(keeps_structure, reference.inputs, call.arrays)):
            raise ValueError("these inputs lack the structure of the problem's own")
        try:
            bounds = reference.bounds(call.arrays)
        except _REFUSALS as error:
            raise ValueError(f"the reference does not take these values: {error}") from error
        if reference.is_finite and not all(np.isfinite(each.exact).all() for each in bounds):
            raise ValueError("the reference is not finite for these values")
        self._recent.append((call.arrays, bounds))
        return bounds

    def _sound(self, call: Call) -> None:
        """Tests the bound on PyTorch itself, and notes whether it could tell an answer of zeros."""
        bounds = self._bounds(call)
        outputs = self._reference_of(call).eager(call.arrays)
        if outputs is not None and bound.together(bounds).missed(outputs).any():
            raise _Unsound(f"PyTorch's own result lies outside the bound for {self.precision}")
        self._is_telling = self._is_telling or any(map(_tells_zeros, bounds))

    def models(self, expect: Callable[[Call], Expected]) -> Iterator[Model]:
        if not self._references or not next(iter(self._references.values())).is_small:
            return
        for each in self._mistakes:
            predict = partial(self._mistaken, each)
            yield Model(each.name, predict, everywhere=True, is_fitted=each.number is not None)
        yield Model(
            "keeps using its first weights after others are loaded", self._with_first_weights
        )
        yield from narrowings(expect)

    @cached_property
    def _mistakes(self) -> list[StepMistake]:
        reference, recorder = next(iter(self._references.values())), Rewriter()
        reference.exact(reference.arrays, recorder)
        return mistakes_in(recorder.steps, self.types[0].max_value)

    def _with_first_weights(self, call: Call) -> Expected | None:
        reference = self._reference_of(call)
        if "weights" not in call.options:
            return None
        arrays = (*call.arrays[: len(reference.inputs)], *reference.weights.values())
        return bound.together(self._bounds(self.call(reference, arrays)))

    def _mistaken(self, mistake: StepMistake, call: Call) -> Expected | None:
        reference = self._reference_of(call)

        def bounded() -> Expected:
            return bound.together(reference.bounds(call.arrays, Rewriter(mistake)))

        try:
            if mistake.is_unstable:
                return bounded()
            outputs = reference.exact(call.arrays, Rewriter(mistake))
        except _REFUSALS:
            return None
        types = map(format_of, reference.outline.output_types)
        arrays = tuple(x.numpy().astype(each.dtype) for x, each in zip(outputs, types, strict=True))
        if mistake.number:
            return _Fitted(arrays, mistake, reference, call, self._mistaken)
        return _Screened(arrays, bounded)

    def argument_names(self, call: Call) -> tuple[str, ...]:
        return self._reference_of(call).names

    def admits(self, call: Call) -> bool:
        return self._reference_of(call).is_small


def _tells_zeros(near: Near) -> bool:
    """Whether zeros would miss most of the outputs that are not zero."""
    size = np.abs(near.exact)
    return bool(2 * np.count_nonzero(size > near.allowed) > np.count_nonzero(size))


@dataclass(frozen=True)
class _Screened(Expected):
    """A prediction whose bound is worked out only for outputs that are roughly like it."""

    bounded: Callable[[], Expected]

    def missed(self, actual: Outputs) -> Mask:
        want, got = widen(self.arrays[0]), widen(actual[0])
        is_far = np.abs(want - got) > 0.1 * np.abs(want).max(initial=0) + 1e-4
        # A bound passes anything in place of a NaN, but this mistake would give just that.
        if is_far.any() or np.any(np.isnan(want) & ~np.isnan(got)):
            return np.ones(want.shape, bool)
        try:
            return self._exact.missed(actual)
        except _REFUSALS:
            return np.ones(want.shape, bool)

    @cached_property
    def _exact(self) -> Expected:
        return self.bounded()


@dataclass(frozen=True)
class _Fitted(Expected):
    """A prediction for whichever value of one argument comes nearest to the outputs."""

    mistake: StepMistake
    reference: Reference
    call: Call
    predict: Callable[[StepMistake, Call], Expected | None]

    def missed(self, actual: Outputs) -> Mask:
        got, prediction = widen(actual[0]), None
        # One number could be fitted to any few outputs.
        if got.size >= _FEWEST_FITTED and math.isfinite(value := self._best(got)):
            prediction = self.predict(
                replace(self.mistake.with_number(value), number=None), self.call
            )
        return np.ones(got.shape, bool) if prediction is None else prediction.missed(actual)

    def _best(self, got: Array) -> float:
        """By Gauss and Newton's method. It stops when the error no longer falls."""

        def outputs(value: float) -> Array:
            rewriter = Rewriter(self.mistake.with_number(value))
            return np.asarray(self.reference.exact(self.call.arrays, rewriter)[0], np.float64)

        assert self.mistake.number is not None
        value, least = self.mistake.number[1], np.inf
        for _ in range(_FITTING_STEPS):
            step = 1e-4 * (abs(value) or 1)
            try:
                y = outputs(value)
                slope, error = (outputs(value + step) - y) / step, got - y
            except _REFUSALS:
                return math.nan
            if not (size := np.vdot(error, error)) < 0.9 * least or not slope.any():
                break
            value, least = value + float(np.vdot(slope, error) / np.vdot(slope, slope)), size
        return value


class StatedShape(ProblemDefinition):
    def _cases(self, sweep: Sweep) -> Iterator[Case]:
        self._progress(f"{self.name}: its own inputs")
        yield from self._all_values(self.reference({}, sweep.seed), sweep)


class OtherShapes(ProblemDefinition):
    def _cases(self, sweep: Sweep) -> Iterator[Case]:
        base: Sizes = {}
        if not Reference.is_small_at(self.problem):
            if not (smaller := shrunk(self.problem)):
                raise NoRule("no smaller sizes were found at which the reference runs")
            base = smaller
            yield from self._all_values(self.reference(base, sweep.seed), sweep)
        random = sweep.generator("shapes")
        for sizes in variations(self.problem, base):
            try:
                reference = self.reference(sizes, sweep.seed)
            except _REFUSALS:
                continue
            for kind in AT_OTHER_SHAPES:
                yield from self._drawn(reference, kind, random, list(reference.weights.values()))
        if not self._references:
            raise NoRule(
                "it has no module-level integer that changes a shape, or cannot be bounded"
            )


# Harder values for a problem's inputs and weights, with the structure that its own ones have


Shape = tuple[int, ...]


@dataclass(frozen=True)
class ValueKind:
    check: str
    draw: Callable[[Generator, Shape], Array]
    is_essential: bool = False
    """Whether a problem of real size gets it too."""
    needs_float32: bool = False


def _normal(scale: float = 1.0, mean: float = 0.0) -> Callable[[Generator, Shape], Array]:
    return lambda random, shape: random.normal(mean, scale, shape)


def _negative(random: Generator, shape: Shape) -> Array:
    return np.asarray(-0.5 - 2 * np.abs(random.normal(size=shape)))


def _tied(random: Generator, shape: Shape) -> Array:
    return np.asarray(random.integers(-6, 7, shape) / 2)


def _constant(random: Generator, shape: Shape) -> Array:
    return np.full(shape, random.uniform(0.3, 0.9))


def _sparse(random: Generator, shape: Shape) -> Array:
    """A sum of few terms has a tight bound, however long its axis."""
    share = min(0.25, 3 / max(shape, default=1) ** 0.5)
    return np.asarray(random.normal(size=shape) * (random.random(shape) < share))


def _peaked(random: Generator, shape: Shape) -> Array:
    """The ends of each axis stand out, so that a reduction cannot drop them unseen."""
    x = np.asarray(random.normal(size=shape))
    for axis, length in enumerate(shape):
        rows = np.moveaxis(x, axis, -1)
        for end in (0, -1):
            rows[..., end] += random.choice((-8, 0, 8), rows.shape[:-1]) * (1 + length / 4096)
    return x


def _uneven(random: Generator, shape: Shape) -> Array:
    """Each row of the batch has a scale and a level of its own."""
    each_row = shape[:1] + (1,) * (len(shape) - 1)
    x = random.normal(size=shape) + 4 * random.normal(size=each_row)
    return np.asarray(x * 10 ** random.uniform(-2, 2, each_row))


def _every_size(random: Generator, shape: Shape) -> Array:
    return np.asarray(random.choice((-1, 1), shape) * 10 ** random.uniform(-4, 2, shape))


WITH_OTHER_WEIGHTS = ValueKind("weights", _normal())
AT_OTHER_SHAPES = (ValueKind("shapes", _peaked), ValueKind("shapes", _negative))
KINDS = (
    ValueKind("sizes", _normal(), is_essential=True),
    ValueKind("sizes", _normal(5)),
    ValueKind("negative", _negative, is_essential=True),
    ValueKind("precision", _sparse, is_essential=True),
    ValueKind("precision", _normal(0.02, 1)),
    ValueKind("dominant", _peaked, is_essential=True),
    ValueKind("rounding", _tied),
    ValueKind("range", _normal(100), is_essential=True),
    ValueKind("range", _normal(3e4), needs_float32=True),
    ValueKind("range", _normal(0.03)),
    ValueKind("range", _normal(1e-3), is_essential=True),
    ValueKind("range", _normal(1e-6), needs_float32=True),
    ValueKind("range", _every_size),
    ValueKind("shifts", _uneven),
    ValueKind("shifts", _normal(1, 30)),
    ValueKind("shifts", _normal(1, -200)),
    ValueKind("shifts", _normal(1, 1000), is_essential=True),
    ValueKind("shifts", _normal(1, -2e4), needs_float32=True),
    ValueKind("cancellation", _constant),
    ValueKind("all-zero", lambda random, shape: np.zeros(shape)),
)


def drawn_inputs(kind: ValueKind, random: Generator, own: Sequence[Array]) -> Iterator[list[Array]]:
    """Inputs of this kind, and then tamer forms for a reference whose domain they leave."""
    drawn = [kind.draw(random, each.shape) if is_free(each) else None for each in own]
    # A loss takes the logarithm of its first input, but its targets may still be zero.
    for first, rest in (
        (np.asarray, np.asarray),
        (np.abs, np.abs),
        (expit, np.abs),
        (expit, expit),
    ):
        yield [
            model if x is None else _like(model, (rest if number else first)(x))
            for number, (model, x) in enumerate(zip(own, drawn, strict=True))
        ]


def close_inputs(random: Generator, own: Sequence[Array]) -> list[Array] | None:
    """Inputs of one shape that nearly agree, as a good prediction and its target do."""
    alike = [is_free(each) and each.shape == own[0].shape for each in own]
    if sum(alike) < 2:
        return None
    shared = random.normal(size=own[0].shape)
    return [
        _like(each, shared + random.normal(0, 1e-2, each.shape)) if is_alike else each
        for each, is_alike in zip(own, alike, strict=True)
    ]


def is_free(own: Array) -> bool:
    """Whether any numbers may stand here. Indices, labels and masks are left as they are."""
    if format_of(own.dtype).kind != "float" or not own.size:
        return False
    x = own.reshape(-1)[:: max(1, own.size // 4099)].astype(np.float64)
    is_whole = (x == x.round()) | (np.abs(x) > 1e4)
    return bool(np.isfinite(x).all() and not is_whole.all())


def _like(own: Array, x: Array) -> Array:
    """With whatever an answer may rely on in `own`: symmetry, a triangle, rows that sum to 1."""
    if _is_symmetric(own):
        x = np.triu(x) + np.triu(x, 1).mT
    for side in _empty_triangles(own):
        x = np.where(side, 0, x)
    if _is_distribution(own):
        is_possible = (x != 0) | (x == 0).all(-1, keepdims=True)
        x = softmax(np.where(is_possible, x.clip(x.max() - 60, None), -np.inf), -1)
    return np.asarray(x).astype(own.dtype)


def keeps_structure(own: Array, x: Array) -> bool:
    return (
        (not _is_symmetric(own) or _is_symmetric(x))
        and len(_empty_triangles(x)) >= len(_empty_triangles(own))
        and (not _is_distribution(own) or _is_distribution(x))
    )


def _is_symmetric(x: Array) -> bool:
    return x.ndim > 1 and x.shape[-1] == x.shape[-2] > 1 and bool((x == x.mT).all())


def _empty_triangles(x: Array) -> list[Array]:
    if x.ndim < 2 or min(x.shape[-2:]) < 2:
        return []
    everywhere = np.ones(x.shape[-2:], bool)
    sides = ((np.triu, 1, x[..., 0, 1:]), (np.tril, -1, x[..., 1:, 0]))
    masks = (side(everywhere, offset) for side, offset, edge in sides if not edge.any())
    return [mask for mask in masks if not x[..., mask].any()]


def _is_distribution(x: Array) -> bool:
    if format_of(x.dtype).kind != "float" or not x.ndim or x.shape[-1] < 2 or (x < 0).any():
        return False
    return np.allclose(x.sum(-1, dtype=np.float64), 1, atol=1e-4 if x.itemsize > 2 else 1e-2)


def perturbed(random: Generator, weights: Mapping[str, Array], shift: float = 0.0) -> list[Array]:
    """Weights as training leaves them: no ones or zeros, and both signs. Biases get `shift`."""
    arrays = []
    for name, own in weights.items():
        x = own.astype(np.float64)
        if name.endswith("running_var"):
            x = x * 2 ** random.normal(size=x.shape)
        else:
            x = x + random.normal(size=x.shape) * (x.std() or max(np.abs(x).max(), 0.5))
        arrays.append(np.asarray(x + shift * name.endswith("bias")).astype(own.dtype))
    return arrays


def negated(weights: Mapping[str, Array], arrays: Sequence[Array]) -> list[Array]:
    """So that each weight is tried with both signs, even one that is a single number."""
    pairs = zip(weights, arrays, strict=True)
    return [x if name.endswith("running_var") else np.asarray(-x) for name, x in pairs]

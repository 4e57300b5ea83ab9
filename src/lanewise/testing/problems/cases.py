"""A problem as `check` sees it: two definitions, at its stated shape and at other shapes."""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from lanewise.formats import format_of
from lanewise.peers.base import Array, Call
from lanewise.testing.definition.cases import Audience, Case, Definition, Model, Sweep
from lanewise.testing.definition.expected import Expected, Mask, Near, Outputs, widen
from lanewise.testing.definition.models import narrowings
from lanewise.testing.problems import Precision, bound, values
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
        for kind in values.KINDS:
            if (kind.is_essential or reference.is_small) and (is_single or not kind.needs_float32):
                yield from self._drawn(reference, kind, random, weights)
        if reference.is_small:
            if close := values.close_inputs(random, reference.inputs):
                yield from self._first_valid("cancellation", reference, [close], weights)
            redrawn = reference.redrawn(int(random.integers(1 << 31)))
            yield from self._first_valid("reuse", reference, [redrawn], weights)
        if weights:
            perturbed = values.perturbed(random, reference.weights)
            trials = [perturbed, values.negated(reference.weights, perturbed)]
            if any(name.endswith("bias") for name in reference.weights):
                trials.append(values.perturbed(random, reference.weights, 1000 if is_single else 8))
            for trial in trials if reference.is_small else trials[:1]:
                yield from self._drawn(reference, values.WITH_OTHER_WEIGHTS, random, trial)

    def _drawn(
        self,
        reference: Reference,
        kind: values.ValueKind,
        random: np.random.Generator,
        weights: Sequence[Array],
    ) -> Iterator[Case]:
        choices = values.inputs(kind, random, reference.inputs)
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
        return self._expected(call, self._bounds(call))

    def _expected(self, call: Call, bounds: list[Near]) -> Expected:
        return bound.together(bounds * 2 if call.options["sizes"].folding else bounds)

    def _reference_of(self, call: Call) -> Reference:
        return self._references[repr(call.options["sizes"])]

    def _bounds(self, call: Call) -> list[Near]:
        for earlier, bounds in self._recent:
            if list(map(id, earlier)) == list(map(id, call.arrays)):
                return bounds
        reference = self._reference_of(call)
        if not all(map(values.keeps_structure, reference.inputs, call.arrays)):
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
        found = [
            Model(each.name, partial(self._mistaken, each), everywhere=True)
            for each in self._mistakes
        ]
        yield from found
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

    def extents(self, call: Call) -> tuple[int, ...]:
        return ()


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
            for kind in values.AT_OTHER_SHAPES:
                yield from self._drawn(reference, kind, random, list(reference.weights.values()))
        if not self._references:
            raise NoRule(
                "it has no module-level integer that changes a shape, or cannot be bounded"
            )

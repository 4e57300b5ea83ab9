"""What an implementation is held to: the reference, eased by waivers and conventions."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from lanewise.formats import format_of
from lanewise.peers.base import Array, Call
from lanewise.testing.definition.cases import Audience, Case, Convention, Definition, Model
from lanewise.testing.definition.expected import (
    Expected,
    Mask,
    Outputs,
    Refusal,
    is_float,
    parts,
    steps_apart,
    widen,
)
from lanewise.testing.definition.models import FLUSHES, models_of, predict
from lanewise.testing.definition.values import flushed

POINTS = ("nan", "signed-zero", "subnormals", "out-of-range", "overflow", "invalid", "strides")
POINTS_OF_CHECKS = {
    "nan": ("nan", "out-of-range"),
    "subnormals": ("subnormals",),
    "range": ("overflow", "out-of-range"),
    "infinity": ("overflow", "out-of-range"),
}
"""The waivers that let a kernel decline the values of a check."""
WAIVERS = (*POINTS, "sizes", "ulp=N", "rates-above=R")
_WITH_NUMBER = re.compile(r"ulps?=\d{1,18}|rates-above=[1-9][\d]*(\.\d*)?(e\+?\d{1,2})?")


def parse_waivers(texts: Iterable[str]) -> tuple[str, ...]:
    points = [re.sub(r"[_ ]", "-", p.strip().lower()) for text in texts for p in text.split(",")]
    for point in points:
        if point not in (*POINTS, "sizes") and not _WITH_NUMBER.fullmatch(point):
            raise ValueError(f"cannot waive {point!r}; choose from {', '.join(WAIVERS)}")
    return tuple(dict.fromkeys(points))


def highest_rate(waived: Iterable[str]) -> float:
    limits = (point.partition("=")[2] for point in waived if point.startswith("rates-above"))
    return min(map(float, limits), default=np.inf)


@dataclass(frozen=True)
class Difference:
    """Elements that miss the expected answer and are not waived."""

    where: Mask
    convention: str | None = None
    """The library's own conventions that account for all of them."""


@dataclass(frozen=True)
class Standard:
    definition: Definition
    audience: Audience
    waived: tuple[str, ...] = ()
    like: str | None = None
    """The library whose conventions it must follow."""

    @property
    def models(self) -> list[Model]:
        return models_of(self.definition, self.audience)

    def expect(self, case: Case) -> Expected:
        """Raises `ValueError` for a case that `--fix`, or shrinking, has made meaningless."""
        try:
            expected = self.definition.expect(case.call, self.audience)
        except ValueError as error:
            if case.check != "invalid":
                raise
            return Refusal((), str(error))
        for convention in self._conventions(self.like, case.call):
            if not _is_open(convention):
                model = self._model(convention.trait)
                expected = predict(model, case.call, expected.arrays) or expected
        return expected

    def skips(self, case: Case) -> bool:
        if case.check == "strides":
            return "strides" in self.waived
        return case.check == "invalid" and any(
            point == "invalid" or np.any(self.definition.exempt(point, case.call))
            for point in self.waived
        )

    def compare(
        self, call: Call, expected: Expected, actual: Outputs, peer: str | None
    ) -> Difference | None:
        """`peer` names the library whose own conventions are noted and not held against it."""
        missed = expected.missed(actual)
        open_points = [c.trait for c in self._conventions(self.like, call) if _is_open(c)]
        for point in (*self.waived, *open_points):
            if missed.any():
                missed = missed & ~self._excused(point, call, expected, actual)
        if not missed.any():
            return None
        unexplained, explanations = missed, []
        for convention in self._conventions(peer, call):
            excused = unexplained & self._excused(convention.trait, call, expected, actual)
            if excused.any():
                unexplained = unexplained & ~excused
                explanations.append(convention.description)
        if unexplained.any():
            return Difference(np.asarray(unexplained))
        return Difference(np.asarray(missed), explanations[0])

    def passes_blanks(self, call: Call, expected: Expected) -> bool:
        """Whether a result of nothing but zeros, or of NaN, would pass for one that is neither."""
        first = expected.arrays[0]
        if not np.any(np.isfinite(widen(first)) & (first != 0)):
            return False
        fillers = (0, np.nan) if is_float(first) else (0,)
        blanks = ((np.full_like(first, filler), *expected.arrays[1:]) for filler in fillers)
        return any(self.compare(call, expected, blank, None) is None for blank in blanks)

    def _excused(self, trait: str, call: Call, expected: Expected, actual: Outputs) -> Mask:
        if (by_family := self.definition.excused(trait, expected, actual)) is not None:
            return by_family
        want, got = expected.arrays[0], actual[0]
        excused = np.zeros(got.shape, bool) | self.definition.exempt(trait, call)
        pairs = list(zip(parts(want), parts(got), strict=True))
        if trait == "nan":
            excused |= np.any([np.isnan(widen(part)) for part in parts(want)], axis=0)
        elif trait == "signed-zero":
            is_zero = np.any([widen(part) == 0 for part in parts(want)], axis=0)
            excused |= is_zero & (want == got) & (format_of(got.dtype).part.kind == "float")
        elif trait == "subnormals":
            excused |= self._follows(FLUSHES, call, actual) | (_is_subnormal(want) & _is_tiny(got))
        elif trait.startswith("ulp"):
            limit = np.uint64(trait.partition("=")[2])
            near = np.all([steps_apart(*pair) <= limit for pair in pairs], axis=0)
            excused |= near & ~Expected((got, *expected.arrays[1:])).missed(actual)
        elif trait not in WAIVERS and "=" not in trait:
            excused |= self._follows(trait, call, actual)
        return np.asarray(excused)

    def _follows(self, name: str, call: Call, actual: Outputs) -> Mask:
        prediction = predict(self._model(name), call, actual)
        return np.zeros((), bool) if prediction is None else ~prediction.missed(actual)

    def _conventions(self, library: str | None, call: Call) -> Iterator[Convention]:
        for convention in self.definition.conventions:
            if library in convention.libraries and convention.applies(call):
                yield convention

    def _model(self, name: str) -> Model:
        return next(model for model in self.models if model.name == name)


def _is_open(convention: Convention) -> bool:
    return convention.is_optional or convention.trait in POINTS


def _is_tiny(array: Array) -> Mask:
    return np.asarray(flushed(array) == 0)


def _is_subnormal(array: Array) -> Mask:
    return np.asarray(_is_tiny(array) & (array != 0))

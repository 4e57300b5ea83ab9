"""An operator that is described by its shapes, a reference and a tolerance, and its benchmark."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.random import Generator

from lanewise.formats import Format, format_of
from lanewise.peers.base import LEADING, Array, ArraySignature, Call
from lanewise.testing.definition.benchmark import Answer, Benchmark, Row, Shape
from lanewise.testing.definition.cases import (
    CHECKS,
    Audience,
    Case,
    Definition,
    Model,
    Sweep,
    take,
    with_first,
)
from lanewise.testing.definition.expected import Expected, Near, is_float, rounded, widen
from lanewise.testing.definition.models import Expect, narrowings
from lanewise.testing.described.cases import GeneralCases
from lanewise.testing.described.inputs import InputSpace, parse_limits, parse_signature

OwnCases = Iterable[Any] | Callable[..., Iterable[Any]]


@dataclass(frozen=True)
class Tolerance:
    ulps: int
    atol: float
    rtol: float
    bound: Callable[..., Any] | None

    def __post_init__(self) -> None:
        if not all(0 <= margin < np.inf for margin in (self.ulps, self.atol, self.rtol)):
            raise ValueError(
                f"ulps={self.ulps}, atol={self.atol} and rtol={self.rtol} must be finite, 0 or more"
            )
        if self.bound is not None and not callable(self.bound):
            raise TypeError(f"bound={self.bound!r} must be a function")

    def __str__(self) -> str:
        terms = [f"{self.atol:g}"] if self.atol else []
        terms += [f"{self.rtol:g}·|exact|"] if self.rtol else []
        margins = [f"{self.ulps} ulp"] if self.ulps else []
        margins += [" + ".join(terms)] if terms else []
        if self.bound is not None:
            summary = (inspect.getdoc(self.bound) or "").partition("\n")[0].rstrip(".")
            margins.append(summary[:1].lower() + summary[1:] or "the operator's own bound")
        return " or ".join(margins) or "the same bits"

    def around(self, exact: Array, arguments: Sequence[Array | None], result: Format) -> Near:
        """The outputs that pass, given the reference's arguments and its result."""
        wide = widen(exact)
        allowed = np.zeros(wide.shape)
        if self.atol or self.rtol:
            allowed = np.where(np.isfinite(wide), self.atol + self.rtol * np.abs(wide), 0)
        if self.bound is not None:
            wanted = inspect.signature(self.bound).parameters
            offered = {"exact": wide, "dtype": result.dtype}
            extras = {name: value for name, value in offered.items() if name in wanted}
            bound = np.asarray(self.bound(*arguments, **extras), np.float64)
            allowed = np.asarray(np.maximum(allowed, np.broadcast_to(bound, wide.shape)))
        return Near((rounded(exact, result),), wide, self.ulps, allowed)


class Operator(Definition):
    """Describes an operator of your own, for `assert_conforms`, `lanewise check` and `bench`.

    `reference` takes the arguments in order, floats widened to float64, and returns one array,
    which is then rounded once to `result_dtype` (by default the first argument's type).

    `shapes` gives each argument's extents. An int is fixed. A name is swept over lengths, within
    its `limits`, and is the same length wherever it appears. The first argument's may start with
    `...` for any leading axes. The last arguments may be `optional`, and are then None at times.
    Arguments take each of `dtypes` in turn, but for those that `argument_dtypes` names. With
    `strided`, a Python function is also handed transposed and sliced views.

    An output passes within `ulps` units in the last place, within `atol + rtol·|exact|`, or within
    `bound`. That is a function of the reference's arguments, and of `exact` and `dtype` if it has
    those parameters. With `domain=(low, high)`, the first argument stays in that interval.

    `cases` adds tuples of arguments: a list, a function `(random, dtype)` that yields them, or a
    dict of those by the name of a check. `draw(random, shapes, dtype)` replaces the ordinary random
    inputs. `mistakes` names wrong versions of the reference, so that a report can give the cause.
    """

    def __init__(
        self,
        name: str,
        reference: Callable[..., Any],
        *,
        shapes: Mapping[str, Sequence[Any]] | None = None,
        optional: Sequence[str] = (),
        limits: Mapping[Any, int | range] | None = None,
        strided: bool = False,
        dtypes: Sequence[Any] = ("float32",),
        argument_dtypes: Mapping[str, Any] | None = None,
        result_dtype: Any = None,
        ulps: int = 0,
        atol: float = 0.0,
        rtol: float = 0.0,
        bound: Callable[..., Any] | None = None,
        domain: tuple[float, float] | None = None,
        cases: OwnCases | Mapping[str, OwnCases] = (),
        draw: Callable[..., Any] | None = None,
        mistakes: Mapping[str, Callable[..., Any]] | None = None,
    ) -> None:
        signature = parse_signature(shapes or {"x": ("n",)}, optional)
        formats = {key: format_of(each) for key, each in (argument_dtypes or {}).items()}
        allowed = parse_limits(limits or {}, signature)
        self.name, self.arguments, self.options = name, tuple(signature.shapes), signature.optional
        self.types = tuple(map(format_of, [dtypes] if isinstance(dtypes, str) else dtypes))
        self._reference, self._mistakes = reference, dict(mistakes or {})
        self._space = InputSpace(name, signature, formats, allowed, domain, draw)
        self._result = None if result_dtype is None else format_of(result_dtype, "result_dtype")
        self._strided = strided
        self._tolerance = Tolerance(ulps, atol, rtol, bound)
        self.tolerance = str(self._tolerance)
        # A `limited` copy keeps these, so that its findings can be replayed.
        self.original = self
        self.added_limits: Mapping[str, int | range] = {}
        by_check = cases if isinstance(cases, Mapping) else {"given": cases}
        self._cases = {key: each if callable(each) else [*each] for key, each in by_check.items()}

        if not callable(reference):
            raise TypeError(f"reference={reference!r} must be a function")
        if not all(map(callable, [*self._mistakes.values(), *([] if draw is None else [draw])])):
            raise TypeError("draw and each of mistakes must be a function")
        if not self.types or any(each.kind not in ("float", "int", "uint") for each in self.types):
            raise ValueError(f"dtypes={dtypes!r} must name one or more float or integer types")
        if domain is not None and not domain[0] < domain[1]:
            raise ValueError(f"domain={domain!r} must be (low, high), with low below high")
        for key in formats.keys() - set(self.arguments[1:]):
            raise ValueError(f"argument_dtypes names {key!r}, which is not a later argument")
        for key in self._cases.keys() - CHECKS.keys():
            raise ValueError(f"cases names the check {key!r}; choose from {', '.join(CHECKS)}")

    def limited(self, limits: Mapping[str, int | range]) -> Operator:
        """A copy with further limits on its extents, for a kernel that has them."""
        limited = copy(self)
        allowed = {**self._space.limits, **parse_limits(limits, self._space.signature)}
        limited._space, limited.added_limits = replace(self._space, limits=allowed), limits
        return limited

    def cases(self, sweep: Sweep) -> Iterator[Case]:
        space = self._space.without(sweep.fixed)
        general = GeneralCases(sweep, space, self._evaluate)
        yield from general
        if self._strided and sweep.audience.takes_views:
            yield from general.strided()
        for check, source in self._cases.items():
            random = sweep.generator(check)
            for arguments in source(random, sweep.format.dtype) if callable(source) else source:
                arrays = self._space.typed(arguments, sweep.format)
                case = general.given(check, arrays)
                if space.fits(case.call):
                    yield case

    def expect(self, call: Call, audience: Audience) -> Expected:
        return self._near(self._reference, call)

    def models(self, expect: Expect) -> Iterator[Model]:
        for name, function in self._mistakes.items():
            yield Model(name, partial(self._near, function), everywhere=True)
        yield from narrowings(expect)

    def argument_names(self, call: Call) -> tuple[str, ...]:
        return self.arguments if call.signature is None else tuple(call.signature.given)

    def extents(self, call: Call) -> tuple[int, ...]:
        return tuple(length for _, length in self._axes(call))

    def crop(self, call: Call, axis: int, kept: slice) -> Call:
        name, _ = self._axes(call)[axis]
        if name == LEADING:
            return with_first(call, take(call.arrays[0], axis, kept))
        if not isinstance(name, str):
            return call
        arrays = []
        for argument, array in zip(self.argument_names(call), call.arrays, strict=True):
            pattern = self._space.signature.shapes[argument]
            for position, extent in enumerate(pattern, -len(pattern)):
                array = take(array, position, kept) if extent == name else array
            arrays.append(array)
        return replace(call, arrays=tuple(arrays))

    def admits(self, call: Call) -> bool:
        return self._space.fits(call) and not self._space.is_outside(call.arrays[0]).any()

    def exhaustive_options(self, fixed: Mapping[str, Any]) -> list[dict[str, Any]]:
        single, (pattern, *others) = format_of("float32"), self._space.signature.shapes.values()
        is_vector = len(pattern) == 1 and isinstance(pattern[0], str)
        if others or not is_vector or single not in self.types or self._space.limits:
            return []
        sweep = Sweep(self.name, single, Audience("user"), {}, seed=0, named=True)
        with np.errstate(all="ignore"):
            return [{}] if GeneralCases(sweep, self._space, self._evaluate).is_elementwise() else []

    def block_call(self, x: Array, options: Mapping[str, Any]) -> Call:
        inside = x if self._space.domain is None else x[~self._space.is_outside(x)]
        return self._space.call({self._space.first: inside})

    def benchmark(self) -> Benchmark:
        return DescribedBenchmark(self._space, self.types[0], partial(self._near, self._reference))

    def _axes(self, call: Call) -> list[tuple[str | int, int]]:
        """The first argument's axes and then the other named extents, each with its length."""
        assert call.signature is not None
        shape, pattern = call.arrays[0].shape, call.signature.shapes[self._space.first]
        if pattern[:1] == (LEADING,):
            pattern = (LEADING,) * (len(shape) - len(pattern) + 1) + pattern[1:]
        lengths = call.signature.lengths([array.shape for array in call.arrays])
        others = [each for each in lengths.items() if each[0] not in (*pattern, LEADING)]
        return [*zip(pattern, shape, strict=True), *others]

    def _widened(self, call: Call) -> list[Array | None]:
        """The reference's arguments. They are copies, which it is free to change."""
        arrays = {
            name: np.array(array, np.float64 if is_float(array) else None)
            for name, array in zip(self.argument_names(call), call.arrays, strict=True)
        }
        return [arrays.get(name) for name in self.arguments]

    def _result_of(self, call: Call) -> Format:
        return self._result or format_of(call.arrays[0].dtype)

    def _evaluate(self, call: Call) -> Array:
        return rounded(np.asarray(self._reference(*self._widened(call))), self._result_of(call))

    def _near(self, function: Callable[..., Any], call: Call) -> Near:
        exact = np.asarray(function(*self._widened(call)))
        arguments = self._widened(call) if self._tolerance.bound else []
        return self._tolerance.around(exact, arguments, self._result_of(call))


# The length of every named extent in each row, by the number of them. The last row needs `--full`.
_LENGTHS = {1: (64, 2**16, 2**22), 2: (32, 512, 2048), 3: (32, 256, 1024), 4: (8, 32, 64)}
_MOST_ERROR = 1 / 8


class DescribedBenchmark(Benchmark):
    """A row's shape is the first argument's. Its options are the lengths of the other extents."""

    times_wrong_outputs = False

    def __init__(self, space: InputSpace, format: Format, expect: Callable[[Call], Near]) -> None:
        self._space, self._format, self._expect = space, format, expect
        self.slides = space.drawer is None
        self._pattern = space.signature.shapes[space.first]
        self._others = [name for name in space.signature.extent_names if name not in self._pattern]
        super().__init__(space.operator, [*self._others, *space.signature.optional])

    def rows(self, device: str) -> Iterator[Row]:
        names = self._space.signature.extent_names
        sizes = _LENGTHS.get(len(names), (2, 4, 8))
        for size in sizes:
            lengths = self._space.fitted(dict.fromkeys(names, size))
            shape = self._space.shapes(lengths)[self._space.first]
            options = {name: lengths[name] for name in self._others}
            is_quick = size != sizes[-1] or device == "cuda"
            yield Row(self.operator, self._format.name, shape, options, quick=is_quick)

    def elements(self, row: Row) -> int:
        lengths = self._lengths(row)
        # The shape of the result is not known yet, so any two extents may meet in it.
        return max(self._space.elements(lengths), math.prod(sorted(lengths.values())[-2:]))

    def call(self, row: Row, shape: Shape, random: Generator) -> Call:
        space, format = self._space.without(row.options), format_of(row.dtype)
        arrays = space.draw(random, self._lengths(row), format)
        arrays[space.first] = space.confined(random, arrays[space.first], format).reshape(shape)
        call = space.call(arrays)
        if not space.fits(call):
            raise ValueError(f"its extents are outside the limits of {self.operator}")
        return call

    def answer(self, call: Call) -> Answer:
        with np.errstate(all="ignore"):
            near = self._expect(call)
            # A long sum in 16 bits has a bound so loose that zeros would pass.
            magnitudes = np.nan_to_num(np.abs(near.exact), posinf=0)
            ceiling = _MOST_ERROR * np.maximum(magnitudes, magnitudes.mean())
            most_ulps = int(_MOST_ERROR * 2 ** format_of(near.arrays[0].dtype).fraction_bits)
            ulps = min(near.ulps, max(most_ulps, 1))
            near = replace(near, allowed=np.fmin(near.allowed, ceiling), ulps=ulps)
        return Answer(near, near)

    def _lengths(self, row: Row) -> dict[str, int]:
        first = ArraySignature({self._space.first: self._pattern})
        others: Mapping[str, Any] = {name: row.options[name] for name in self._others}
        for name, length in others.items():
            if type(length) is not int or length < 1:
                raise ValueError(f"--fix {name}={length!r} must be a positive length")
        return {**first.lengths([row.shape]), **others}

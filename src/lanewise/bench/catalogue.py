"""The benchmark of each operator, and how a user picks and reshapes its rows."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.random import Generator

from lanewise.bench.fused import FusedBenchmark, PipelinesBenchmark
from lanewise.bench.records import row_filter
from lanewise.formats import FORMATS
from lanewise.kernels.descriptions import Reduce, Sample, Window
from lanewise.kernels.layout import Layout
from lanewise.ops.declaration import Declaration
from lanewise.ops.registry import OPERATORS
from lanewise.peers import Choice
from lanewise.peers.base import Call
from lanewise.peers.loading import fused_function, registered_name, resolve
from lanewise.testing.definition.benchmark import (
    CACHED,
    LARGE,
    TINY,
    Answer,
    Benchmark,
    Row,
    Shape,
    draw,
)
from lanewise.testing.definition.cases import Definition
from lanewise.testing.described.ready import READY_MADE
from lanewise.testing.families import DEFINITIONS, NAMED

_IMAGE, _BATCH_OF_IMAGES = (1, 64, 112, 112), (64, 64, 112, 112)
_MATRIX = (4096, 4096)
# The operator is timed on the first of these types that it takes.
_TYPES = tuple(dict.fromkeys(["float32", "float16", "int32", *FORMATS]))
# These values stand in for options that have no default, until `--fix` replaces them.
_USUAL_OPTIONS = {"size": 2, "dtype": "float16"}


class DeclaredBenchmark(Benchmark):
    """Every input has the row's type and shape."""

    def __init__(self, declaration: Declaration, fixed: Mapping[str, Any]) -> None:
        super().__init__(declaration.name, [*declaration.options, *declaration.per_call])
        self.caveat = (
            f"{declaration.name} has no reference. Its outputs were only compared with those of "
            "the scalar target, so a mistake that both make is not found."
        )
        self._declaration = declaration
        self._options = {}
        for name, option in declaration.options.items():
            # A pooling needs its `size`, although `output_size` may take its place.
            if option.required or (name == "size" and option.default is None):
                if name not in fixed and name not in _USUAL_OPTIONS:
                    raise ValueError(
                        f"{self.operator} needs `{name}`; give it as --fix {name}=VALUE"
                    )
                self._options[name] = fixed.get(name, _USUAL_OPTIONS.get(name))

    def rows(self, device: str) -> Iterator[Row]:
        dtype, description = self._first_description()
        shapes: list[tuple[Shape, dict[str, Any]]]
        if isinstance(description, Window):
            shapes = [(_BATCH_OF_IMAGES if device == "cuda" else _IMAGE, {})]
        elif device == "cuda":
            shapes = [((LARGE,), {})]
        else:
            shapes = [((size,), {}) for size in (TINY, CACHED, LARGE)]
        if isinstance(description, Reduce) and "axis" in self.options:
            shapes += [(_MATRIX, {"axis": axis}) for axis in (0, 1)]
        values = "positive" if isinstance(description, Sample) else None
        for shape, options in shapes:
            is_quick = device == "cuda" or shape in ((TINY,), (CACHED,), _IMAGE)
            yield Row(self.operator, dtype, shape, self._options | options, values, quick=is_quick)

    def _first_description(self) -> tuple[str, object]:
        """A type that the operator takes, and its description of a call on that type."""
        refusals = []
        for dtype in _TYPES:
            for shape in (_IMAGE, _MATRIX, (CACHED,)):
                layouts = [Layout.dense(shape, FORMATS[dtype])] * len(self._declaration.inputs)
                try:
                    return dtype, self._declaration.describe(layouts, **self._options)
                except (TypeError, ValueError) as refusal:
                    refusals.append(refusal)
        raise ValueError(f"{self.operator} takes none of the usual inputs: {refusals[0]}")

    def call(self, row: Row, shape: Shape, random: Generator) -> Call:
        arrays = [draw(row, shape, random) for _ in self._declaration.inputs]
        if row.values == "positive":  # Most distributions refuse negative parameters.
            arrays = [np.abs(array) for array in arrays]
        seed = {"seed": 1} if "seed" in self._declaration.per_call else {}
        return Call(self.operator, tuple(arrays), {**seed, **row.options})

    def answer(self, call: Call) -> Answer:
        return Answer.exactly(Choice(target="scalar").load()(call))


FAMILY_BENCHMARKS = {name: each.benchmark() for name, each in DEFINITIONS.items()}


def is_fused_row(operator: str) -> bool:
    return operator == "fuse" or fused_function(operator) is not None


CHOICES = ", ".join([*FAMILY_BENCHMARKS, "fuse", *READY_MADE])


def benchmarks_named(
    operators: Sequence[str], fixed: Mapping[str, Any], full: bool
) -> dict[str, Benchmark]:
    if not operators:
        # The peers take a minute to compile the fused rows, so a short run leaves them out.
        return FAMILY_BENCHMARKS | ({"fuse": benchmark_of("fuse")} if full else {})
    benchmarks = (benchmark_of(text, fixed) for text in operators)
    return {benchmark.operator: benchmark for benchmark in benchmarks}


def benchmark_of(text: str, fixed: Mapping[str, Any] | None = None) -> Benchmark:
    """`fixed` supplies the options that an operator with no family cannot do without."""
    if is_fused_row(text):
        return PipelinesBenchmark() if text == "fuse" else FusedBenchmark(text, fixed or {})
    found = resolve(text) if ":" in text else NAMED.get(text)
    if isinstance(found, Definition):
        return found.benchmark()
    if found is None and text not in OPERATORS:
        raise ValueError(
            f"{text!r} is not an operator; choose from {CHOICES}, or give file.py:name"
        )
    name = registered_name(text, found) if found else text
    return FAMILY_BENCHMARKS.get(name) or DeclaredBenchmark(OPERATORS[name], fixed or {})


MOST_ELEMENTS = 2**28
"""Every contender holds its own input and output, so a row takes many times this in memory."""


def select(
    benchmarks: Sequence[Benchmark],
    *,
    device: str = "cpu",
    full: bool = False,
    pattern: str | None = None,
    dtype: str | None = None,
    shape: Shape | None = None,
    fixed: Mapping[str, Any] | None = None,
) -> list[Row]:
    """The rows to run. `dtype`, `shape` and `fixed` replace what each row has."""
    fixed = fixed or {}
    wanted = row_filter(pattern or "")
    fitting = [benchmark for benchmark in benchmarks if fixed.keys() <= benchmark.options]
    if not fitting:
        operators = " or ".join(benchmark.operator for benchmark in benchmarks)
        raise ValueError(f"--fix {', '.join(fixed)}: not arguments of {operators}")

    # Rows that differed only in what the user replaced become one row.
    by_name = {}
    for benchmark in fitting:
        for original in benchmark.rows(device):
            if not (original.quick or full or pattern is not None):
                continue
            row = benchmark.adapted(replace(original, dtype=dtype or original.dtype), shape, fixed)
            if row is None or not wanted.search(row.name):
                continue
            if benchmark.elements(row) > MOST_ELEMENTS:
                raise ValueError(f"{row.name} has more than {MOST_ELEMENTS:,} elements")
            by_name[row.name] = row
    if not by_name:
        raise ValueError(f"no row's name matches --filter {pattern!r}; --list --full shows them")
    return list(by_name.values())

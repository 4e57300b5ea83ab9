"""The benchmark of a PyTorch problem: answers beside the reference, eager and compiled."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch._inductor.config
from numpy.random import Generator

from lanewise.bench.clocks import clock_for
from lanewise.bench.contenders import Contenders
from lanewise.peers import Choice
from lanewise.peers.base import Call, Implementation
from lanewise.testing.definition.benchmark import Answer, Benchmark, Row, Shape
from lanewise.testing.definition.cases import Audience
from lanewise.testing.problems import Precision, answer
from lanewise.testing.problems.cases import StatedShape
from lanewise.testing.problems.problem import Problem
from lanewise.testing.problems.reference import Outline, Reference

EAGER, COMPILED = "torch", "torch.compile"


class ProblemBenchmark(Benchmark):
    """One row, at the stated shape. Every call has new inputs from the problem's `get_inputs`."""

    times_wrong_outputs = False
    times_first_calls = True
    slides = False  # An input may have a structure, as a triangular matrix has.

    def __init__(self, path: str, precision: Precision) -> None:
        super().__init__(Path(path).stem, ())
        problem = Problem(path, precision.dtype)
        self._definition = StatedShape(self.operator, problem, precision, lambda what: None)

    @cached_property
    def _reference(self) -> Reference:
        with warnings.catch_warnings(action="ignore"):
            return self._definition.reference({}, seed=0)

    def rows(self, device: str) -> Iterator[Row]:
        shapes = Outline.of(self._definition.problem).inputs
        dtype = self._definition.precision.dtype
        yield Row(self.operator, dtype, shapes[0] if shapes else (), quick=True)

    def elements(self, row: Row) -> int:
        return 0  # The reference has limits of its own.

    def call(self, row: Row, shape: Shape, random: Generator) -> Call:
        inputs = self._reference.redrawn(int(random.integers(2**31)))
        return self._definition.call(self._reference, [*inputs, *self._reference.weights.values()])

    def answer(self, call: Call) -> Answer:
        expected = self._definition.expect(call, Audience("user"))
        return Answer(expected, expected)

    def traffic(self, call: Call, results: Sequence[tuple[Shape, Any]]) -> tuple[int, int]:
        """At real size the call holds a few rows of the batch, and the results two copies."""
        outline, folding = self._reference.outline, self._reference.setup.folding
        read = sum(map(math.prod, outline.inputs + outline.weights)) * call.arrays[0].itemsize
        _, written = super().traffic(call, results)
        return read, written * folding.batch // (2 * folding.distinct) if folding else written


class _CompiledReference(answer.AnswerModel):
    def forward_of(self, model: torch.nn.Module) -> Any:
        # A pool of compilers would outlive the process, and take cores from the contenders.
        torch._inductor.config.compile_threads = 1
        return torch.compile(model, dynamic=False)


def contenders_of(
    path: str, precision: Precision, choices: Sequence[Choice], versus: Sequence[str] | None
) -> Contenders:
    first = choices[0]
    common = answer.AnswerChoice(
        arrays=first.arrays, threads=first.threads, problem=path, precision=precision
    )
    kinds = {EAGER: answer.AnswerModel, COMPILED: _CompiledReference}
    peers: list[Implementation] = []
    for name in dict.fromkeys(kinds if versus is None else versus):
        if name not in kinds:
            raise ValueError(f"--vs {name!r}: for a problem, choose from {', '.join(kinds)}")
        peers.append(kinds[name](replace(common, impl=f"{path}:Model")))
        peers[-1].name, peers[-1].version = name, str(torch.__version__)
    clock_for(first.arrays)  # It takes hold of its timers before an answer can replace them.
    subject, *challengers = (replace(common, impl=each.impl).load() for each in choices)
    return Contenders(first, subject, [*challengers, *peers], [], {}, challengers)

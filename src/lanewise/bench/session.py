"""A run of the benchmark. With a user's kernel in it, the timing is done by a child process.

That kernel can then neither end the command with a status of its choice nor lose the rows before.
"""

from __future__ import annotations

import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lanewise.bench.catalogue import benchmarks_named
from lanewise.bench.contenders import Contenders
from lanewise.bench.measure import Meter
from lanewise.bench.records import TimedRow, Untimed
from lanewise.peers import Choice
from lanewise.testing.definition.benchmark import Benchmark, Row
from lanewise.testing.described.operator import DescribedBenchmark
from lanewise.testing.problems import Precision
from lanewise.testing.running.sandbox import Died, Sandbox

_SECONDS_FOR_A_ROW = 4 * 3600.0


@dataclass(frozen=True)
class BenchRequest:
    """What a user asked to have timed. It pickles, so a child process can load it."""

    operators: Sequence[str]
    choices: Sequence[Choice]
    """The subject, and then the user's other implementations."""
    versus: Sequence[str] | None
    min_time: float
    repetitions: int
    full: bool = False
    fuses: bool = False
    """Whether any row is a fused function."""
    precision: Precision | None = None
    """It is given if the operator is a PyTorch problem."""
    barred: Mapping[str, str] = field(default_factory=dict)
    """The implementations that are already known to be wrong, each with its fault."""

    def benchmarks(self) -> dict[str, Benchmark]:
        if self.precision is None:
            return benchmarks_named(self.operators, self.choices[0].fixed, self.full)
        from lanewise.bench.problem import ProblemBenchmark  # It needs PyTorch.

        benchmark = ProblemBenchmark(self.operators[0], self.precision)
        return {benchmark.operator: benchmark}

    def load(self) -> _Bench:
        benchmarks = self.benchmarks()
        if self.precision is None:
            choice, *others = self.choices
            has_own_kernel = not all(isinstance(b, DescribedBenchmark) for b in benchmarks.values())
            contenders = Contenders.load(choice, self.versus, others, has_own_kernel, self.fuses)
        else:
            from lanewise.bench.problem import contenders_of

            contenders = contenders_of(self.operators[0], self.precision, self.choices, self.versus)
        meter = Meter(contenders, self.min_time, self.repetitions, self.barred)
        return _Bench(benchmarks, contenders, meter)


class Lineup(NamedTuple):
    """Who takes part, as a report needs to know it."""

    context: dict[str, Any]
    peers: list[str]
    judged: list[str]
    """The subject and the user's other implementations, which decide the exit status."""
    absent: dict[str, str]


@dataclass(frozen=True)
class _Bench:
    benchmarks: dict[str, Benchmark]
    contenders: Contenders
    meter: Meter

    def lineup(self) -> Lineup:
        contenders, context = self.contenders, self.contenders.context()
        if caveats := [each.caveat for each in self.benchmarks.values() if each.caveat]:
            context["caveats"] = caveats
        judged = [each.name for each in (contenders.subject, *contenders.challengers)]
        return Lineup(context, [each.name for each in contenders.peers], judged, contenders.absent)

    def measure(self, row: Row) -> TimedRow | Untimed:
        return self.meter.measure(self.benchmarks[row.operator], row)


class BenchSession:
    def __init__(self, request: BenchRequest) -> None:
        names = [each.impl or "" for each in request.choices]
        has_users_kernel = request.precision is not None or any(":" in name for name in names)
        self._runner = Sandbox(request) if has_users_kernel else request.load()

    def lineup(self) -> Lineup:
        runner = self._runner
        lineup: Lineup = (
            runner.load(_Bench.lineup) if isinstance(runner, Sandbox) else runner.lineup()
        )
        return lineup

    def measure(self, row: Row) -> TimedRow | Untimed:
        if not isinstance(self._runner, Sandbox):
            return self._runner.measure(row)
        try:
            outcome: TimedRow | Untimed = self._runner.run(_SECONDS_FOR_A_ROW, _Bench.measure, row)
        except Died as error:
            if error.status == -signal.SIGTERM:
                raise KeyboardInterrupt from None
            return Untimed(row.name, f"the process that timed it {error}", failed=True)
        return outcome

    def close(self) -> None:
        if isinstance(self._runner, Sandbox):
            self._runner.close()

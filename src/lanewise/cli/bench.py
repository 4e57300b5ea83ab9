"""`lanewise bench`."""

from __future__ import annotations

import re
import secrets
import signal
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from lanewise.bench import catalogue, records, report
from lanewise.bench.catalogue import is_fused_row
from lanewise.bench.records import TimedRow, Untimed
from lanewise.bench.session import BenchRequest, BenchSession
from lanewise.cli import options
from lanewise.cli.options import OUTPUT, WHAT, option
from lanewise.cli.saving import Force, output_files
from lanewise.formats import format_of
from lanewise.peers import PEERS, Choice
from lanewise.system.machine import usable_cpus
from lanewise.testing.definition.benchmark import Row
from lanewise.testing.described.operator import DescribedBenchmark
from lanewise.testing.problems import Precision
from lanewise.testing.problems.grading import Grading, grade, is_problem

_ROWS, _TIMING = "Rows", "Timing"
_INTERRUPTED = "the run was interrupted"
_INTERRUPTED_STATUS = 130


Operators = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[OP]...",
        help=f"Any of {catalogue.CHOICES}, file.py:name of your own, or a PyTorch problem.py.",
    ),
]
Impls = Annotated[
    list[str] | None,
    option(
        WHAT,
        "--impl",
        f"A peer ({', '.join(PEERS)}), a Python function (file.py:name, module:name) or a C symbol "
        "(lib.so:name, with --abi). Repeat it to time others beside the first. Default: Lanewise.",
        "IMPL",
    ),
]
Versus = Annotated[
    str | None,
    option(_TIMING, "--vs", "The peers to time beside it. Default: all installed.", "PEER,..."),
]
Plans = Annotated[bool, option(_TIMING, "--plans", "Call Lanewise through prebuilt plans.")]
Tune = Annotated[bool, option(_TIMING, "--tune", "Let Lanewise tune itself on each row first.")]
Threads = Annotated[int, option(_TIMING, "--threads", "Threads for every contender.", "N")]
MinTime = Annotated[
    float, option(_TIMING, "--min-time", "The least time of one repetition.", "SECONDS")
]
Repetitions = Annotated[int, option(_TIMING, "--repetitions", "Turns for each contender.", "N")]
Full = Annotated[bool, option(_ROWS, "--full", "Run every row, which takes some minutes.")]
Filter = Annotated[
    str | None, option(_ROWS, "--filter", "Run the rows of --full whose name matches.", "REGEX")
]
Shape = Annotated[
    str | None, option(_ROWS, "--shape", "The first argument's shape, as 1x64x56x56.", "SHAPE")
]
List = Annotated[bool, option(_ROWS, "--list", "Print the rows' names and stop.")]
Json = Annotated[
    Path | None, option(OUTPUT, "--json", "Save every time in Google Benchmark's schema.", "FILE")
]
Plot = Annotated[Path | None, option(OUTPUT, "--plot", "Save a chart: .png, .svg, .pdf.", "FILE")]
Markdown = Annotated[bool, option(OUTPUT, "--markdown", "Print the table as Markdown.")]


def bench(
    operators: Operators = None,
    impls: Impls = None,
    abi: options.Abi = None,
    arrays: options.Arrays = "numpy",
    dtype: options.Dtype = None,
    fix: options.Fix = None,
    target: options.Target = None,
    full: Full = False,
    pattern: Filter = None,
    shape: Shape = None,
    only_list: List = False,
    versus: Versus = None,
    plans: Plans = False,
    tune: Tune = False,
    threads: Threads = 1,
    min_time: MinTime = 0.005,
    repetitions: Repetitions = 9,
    accumulator: options.Accumulator = None,
    tf32: options.Tf32 = False,
    json: Json = None,
    plot: Plot = None,
    markdown: Markdown = False,
    force: Force = False,
) -> None:
    """Time Lanewise, or your kernel, beside other libraries, with every output verified.

    Each peer's column is that peer's time divided by the subject's. "floor" is the subject's share
    of the speed of a plain copy or read of as many bytes. Exit status 1 means that it was wrong.
    """
    with options.refusing_bad_calls():
        impls = list(dict.fromkeys(impls or []))
        common = Choice(None, None, arrays, options.parse_fixed(fix), target, threads, plans, tune)
        subjects: list[str | None] = [*impls] or [None]
        choices = [
            replace(common, impl=impl, abi=options.abi_for(impl, impls, abi)) for impl in subjects
        ]
        choice = choices[0]
        if ":" in (choice.impl or "") and not operators and abi in (None, "plain"):
            raise ValueError(f"name the operator: lanewise bench OP --impl {choice.impl}")
        names = None if versus is None else versus.replace(",", " ").split()
        request = BenchRequest(
            operators or [], choices, names, min_time, repetitions, full or pattern is not None
        )
        if any(map(is_problem, request.operators)):
            unsuited = partial(options.refuse, "is not for a PyTorch problem")
            unsuited(abi=abi, fix=fix, target=target, shape=shape, plans=plans, tune=tune)
            request = _for_problem(request, Precision.of(dtype, accumulator, tf32))
        else:
            options.refuse("is only for a PyTorch problem", accumulator=accumulator, tf32=tf32)
        benchmarks = request.benchmarks()
        chosen = catalogue.select(
            list(benchmarks.values()),
            device=choice.device,
            full=full,
            pattern=pattern,
            dtype=None if dtype is None else format_of(dtype, "--dtype").name,
            shape=None if shape is None else _parse_shape(shape),
            fixed=choice.fixed,
        )
        if only_list:
            typer.echo("\n".join(report.as_text(row.name) for row in chosen))
            return
        if not impls and all(isinstance(b, DescribedBenchmark) for b in benchmarks.values()):
            raise ValueError(
                f"Lanewise has no {' or '.join(benchmarks)}; name a kernel with --impl"
            )
        _require_within("--threads", threads, 1, usable_cpus())
        _require_within("--min-time", min_time, 0, 60)
        _require_within("--repetitions", repetitions, 1, 10_000)
        saved, image = output_files(
            [json, plot], [*impls, *request.operators, *(names or ())], force
        )
        if plot:
            from lanewise.bench import plot as chart

            chart.require_format(plot)
        request = replace(request, fuses=any(is_fused_row(row.operator) for row in chosen))
        request = replace(request, barred=_wrong_answers(request))
        with closing(BenchSession(request)) as session:
            context, peers, judged, absent = session.lineup()
            table = report.Table([row.name for row in chosen], peers, markdown)
            for line in (*report.describe(context), ""):
                typer.echo(report.as_text(line, markdown))
            outcomes, untimed = _run(session, chosen, table)
        typer.echo("\n".join(report.summary(outcomes, untimed, absent, markdown)))

        was_interrupted = any(row.reason == _INTERRUPTED for row in untimed)
        failed = any(row.failed for row in untimed)
        failed |= any(row.is_wrong(name) for row in outcomes for name in judged)
        if saved and (outcomes or failed):
            records.write(saved, context, outcomes, untimed)
        if image and outcomes:
            chart.draw(image, outcomes, report.describe(context))
        if not (failed or was_interrupted):
            _require_work(outcomes, untimed, judged)
    raise typer.Exit(_INTERRUPTED_STATUS if was_interrupted else int(failed))


def _for_problem(request: BenchRequest, precision: Precision) -> BenchRequest:
    (path, *others), first = request.operators, request.choices[0]
    if others or not path.endswith(".py"):
        raise ValueError("bench takes one problem, as problem.py")
    if first.impl is None:
        raise ValueError(f"name the answer to {path} with --impl")
    grading = Grading(precision, "torch" if first.arrays == "numpy" else first.arrays)
    choices = [replace(each, arrays=grading.arrays) for each in request.choices]
    return replace(request, choices=choices, precision=precision)


def _wrong_answers(request: BenchRequest) -> dict[str, str]:
    """A problem's own inputs may be too mild to show a fault, so its answers are graded first."""
    if request.precision is None:
        return {}
    grading = Grading(request.precision, request.choices[0].arrays, seed=secrets.randbelow(10**6))
    answers = [str(each.impl) for each in request.choices]
    grades = grade(Path(request.operators[0]), answers, grading).grades
    for each in grades:
        if each["status"] == 2:
            raise ValueError(f"{each['answer']} could not be judged: {each['reason']}")
    return {each["answer"]: each["reason"] or "see check" for each in grades if each["status"]}


def _require_work(outcomes: list[TimedRow], untimed: list[Untimed], judged: list[str]) -> None:
    if not outcomes:
        raise ValueError(f"nothing was timed; {report.as_text(untimed[0].reason)}")
    timed = {timing.name for row in outcomes for timing in (row.subject, *row.peers)}
    for name in judged:
        if name not in timed:
            raise ValueError(f"{name} covers none of these rows, so it was not timed")


def _run(
    session: BenchSession, chosen: list[Row], table: report.Table
) -> tuple[list[TimedRow], list[Untimed]]:
    outcomes: list[TimedRow] = []
    untimed = []
    # A job that is told to stop, as by `timeout`, keeps its rows just as it does after Ctrl-C.
    usual_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        for row in chosen:
            result = session.measure(row)
            if isinstance(result, Untimed):
                untimed.append(result)
                continue
            heading = [] if outcomes else list(table.heading())
            outcomes.append(result)
            typer.echo("\n".join([*heading, table.line(result)]))
    except KeyboardInterrupt:
        finished = len(outcomes) + len(untimed)
        untimed += [Untimed(row.name, _INTERRUPTED) for row in chosen[finished:]]
    finally:
        signal.signal(signal.SIGTERM, usual_handler)
    return outcomes, untimed


def _parse_shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9][0-9]*([x×,][1-9][0-9]*)*", text):
        raise ValueError(f"--shape {text!r} must be positive extents, such as 1x64x56x56")
    return tuple(map(int, re.split("[x×,]", text)))


def _require_within(option: str, value: float, least: float, most: float) -> None:
    if not least <= value <= most:
        raise ValueError(f"{option} {value} must be from {least} to {most}")

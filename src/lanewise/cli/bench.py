"""`lanewise bench`."""

from __future__ import annotations

import re
import signal
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from lanewise.bench import catalogue, records, report
from lanewise.bench.catalogue import FAMILY_BENCHMARKS, benchmark_of, is_fused_row
from lanewise.bench.contenders import Contenders
from lanewise.bench.measure import Meter
from lanewise.bench.results import TimedRow, Untimed
from lanewise.cli import options
from lanewise.cli.saving import Force, output_files
from lanewise.formats import format_of
from lanewise.ops.registry import OPERATORS
from lanewise.peers import PEERS, Choice
from lanewise.peers.loading import resolve
from lanewise.system.machine import usable_cpus
from lanewise.testing.definition.benchmark import Benchmark, Row
from lanewise.testing.described.operator import DescribedBenchmark, Operator
from lanewise.testing.described.ready import READY_MADE

_ROWS, _TIMING, _OUTPUT = "Rows", "Timing", "Output"
_INTERRUPTED = "the run was interrupted"
_INTERRUPTED_STATUS = 130


def _option(panel: str, name: str, description: str, metavar: str | None = None) -> Any:
    return typer.Option(name, help=description, metavar=metavar, rich_help_panel=panel)


_CHOICES = ", ".join([*FAMILY_BENCHMARKS, "fuse", *READY_MADE])

Operators = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[OP]...",
        help=f"Any of {_CHOICES}, or file.py:name of your own.",
    ),
]
Impls = Annotated[
    list[str] | None,
    _option(
        "What to run",
        "--impl",
        f"A peer ({', '.join(PEERS)}), a Python function (file.py:name, module:name) or a C symbol "
        "(lib.so:name, with --abi). Repeat it to time others beside the first. Default: Lanewise.",
        "IMPL",
    ),
]
Versus = Annotated[
    str | None,
    _option(_TIMING, "--vs", "The peers to time beside it. Default: all installed.", "PEER,..."),
]
Plans = Annotated[bool, _option(_TIMING, "--plans", "Call Lanewise through prebuilt plans.")]
Tune = Annotated[bool, _option(_TIMING, "--tune", "Let Lanewise tune itself on each row first.")]
Threads = Annotated[int, _option(_TIMING, "--threads", "Threads for every contender.", "N")]
MinTime = Annotated[
    float, _option(_TIMING, "--min-time", "The least time of one repetition.", "SECONDS")
]
Repetitions = Annotated[int, _option(_TIMING, "--repetitions", "Turns for each contender.", "N")]
Full = Annotated[bool, _option(_ROWS, "--full", "Run every row, which takes some minutes.")]
Filter = Annotated[
    str | None, _option(_ROWS, "--filter", "Run the rows of --full whose name matches.", "REGEX")
]
Shape = Annotated[
    str | None, _option(_ROWS, "--shape", "The first argument's shape, as 1x64x56x56.", "SHAPE")
]
List = Annotated[bool, _option(_ROWS, "--list", "Print the rows' names and stop.")]
Json = Annotated[
    Path | None, _option(_OUTPUT, "--json", "Save every time in Google Benchmark's schema.", "FILE")
]
Plot = Annotated[Path | None, _option(_OUTPUT, "--plot", "Save a chart: .png, .svg, .pdf.", "FILE")]
Markdown = Annotated[bool, _option(_OUTPUT, "--markdown", "Print the table as Markdown.")]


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
        choice, *others = (
            replace(common, impl=impl, abi=options.abi_for(impl, impls, abi)) for impl in subjects
        )
        if ":" in (choice.impl or "") and not operators and abi in (None, "plain"):
            raise ValueError(f"name the operator: lanewise bench OP --impl {choice.impl}")
        benchmarks = _benchmarks(operators, choice.fixed, full or pattern is not None)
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
        has_own_kernel = not all(isinstance(b, DescribedBenchmark) for b in benchmarks.values())
        if not (has_own_kernel or impls):
            raise ValueError(
                f"Lanewise has no {' or '.join(benchmarks)}; name a kernel with --impl"
            )
        _require_within("--threads", threads, 1, usable_cpus())
        _require_within("--min-time", min_time, 0, 60)
        _require_within("--repetitions", repetitions, 1, 10_000)
        outputs = output_files(
            [json, plot],
            [*impls, *(operators or ()), *(versus or "").replace(",", " ").split()],
            force,
        )
        if plot:
            from lanewise.bench import plot as chart

            chart.require_format(plot)
        names = None if versus is None else versus.replace(",", " ").split()
        fuses = any(is_fused_row(row.operator) for row in chosen)
        contenders = Contenders.load(choice, names, others, has_own_kernel, fuses)

    context = contenders.context()
    if caveats := [each.caveat for each in benchmarks.values() if each.caveat]:
        context["caveats"] = caveats
    table = report.Table([row.name for row in chosen], [p.name for p in contenders.peers], markdown)
    for line in (*report.describe(context), ""):
        typer.echo(report.as_text(line, markdown))
    meter = Meter(contenders, min_time, repetitions)
    outcomes, untimed = _run(meter, benchmarks, chosen, table)
    was_interrupted = any(row.reason == _INTERRUPTED for row in untimed)
    typer.echo("\n".join(report.summary(outcomes, untimed, contenders.absent, markdown)))

    with options.refusing_bad_calls():
        judged = [each.name for each in (contenders.subject, *contenders.challengers)]
        failed = any(row.failed for row in untimed)
        failed |= any(row.is_wrong(name) for row in outcomes for name in judged)
        if not (outcomes or failed):
            if was_interrupted:
                raise typer.Exit(_INTERRUPTED_STATUS)
            raise ValueError(f"nothing was timed; {report.as_text(untimed[0].reason)}")
        if json:
            records.write(outputs[json], context, outcomes, untimed)
        if plot and outcomes:
            chart.draw(outputs[plot], outcomes, report.describe(context))
    raise typer.Exit(_INTERRUPTED_STATUS if was_interrupted else int(failed))


def _benchmarks(
    operators: list[str] | None, fixed: Mapping[str, Any], full: bool
) -> dict[str, Benchmark]:
    if not operators:
        # The peers take a minute to compile the fused rows, so a short run leaves them out.
        return FAMILY_BENCHMARKS | ({"fuse": benchmark_of("fuse")} if full else {})
    benchmarks = (_benchmark(text, fixed) for text in operators)
    return {benchmark.operator: benchmark for benchmark in benchmarks}


def _benchmark(text: str, fixed: Mapping[str, Any]) -> Benchmark:
    if text in FAMILY_BENCHMARKS:
        return FAMILY_BENCHMARKS[text]
    if is_fused_row(text):
        return benchmark_of(text, fixed)
    found = resolve(text) if ":" in text else READY_MADE.get(text)
    if isinstance(found, Operator):
        return found.benchmark()
    if found is None and text not in OPERATORS:
        raise ValueError(
            f"{text!r} is not an operator; choose from {_CHOICES}, or give file.py:name"
        )
    return benchmark_of(options.registered_name(text, found) if found else text, fixed)


def _run(
    meter: Meter, benchmarks: dict[str, Benchmark], chosen: list[Row], table: report.Table
) -> tuple[list[TimedRow], list[Untimed]]:
    outcomes: list[TimedRow] = []
    untimed = []
    # A job that is told to stop, as by `timeout`, keeps its rows just as it does after Ctrl-C.
    usual_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        for row in chosen:
            result = meter.measure(benchmarks[row.operator], row)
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

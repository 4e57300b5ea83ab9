"""`lanewise check`."""

from __future__ import annotations

import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from rich import progress as bars
from rich.console import Console

from lanewise.cli import options
from lanewise.cli.options import OUTPUT, PROBLEMS, WHAT, option
from lanewise.cli.saving import Force, output_files
from lanewise.outputs.file import OutputFile
from lanewise.peers import PEERS, Choice
from lanewise.runtime.selection import target_named
from lanewise.targets import TARGETS
from lanewise.targets.embedded import EMBEDDED_TARGETS
from lanewise.testing.definition.cases import CHECKS
from lanewise.testing.families import LIBRARIES, NAMED, definitions_named
from lanewise.testing.judging.faults import WAIVERS, parse_waivers
from lanewise.testing.problems import Precision, folder
from lanewise.testing.problems.grading import Grading, grade, is_problem
from lanewise.testing.reports import terminal
from lanewise.testing.reports.report import Report, printable
from lanewise.testing.session import CheckRequest, Progress, Session

_STANDARD, _CASES = "What counts as right", "Cases"


Operators = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[OP]...",
        help=f"Any of {', '.join(NAMED)}, or file.py:name of an Operator of your own. "
        "Or a PyTorch problem in KernelBench's form: problem.py, or a folder of them.",
    ),
]
Impls = Annotated[
    list[str] | None,
    option(
        WHAT,
        "--impl",
        f"A peer ({', '.join(PEERS)}), `peers` for all, a Python function (file.py:name, "
        "module:name) or a C symbol (lib.so:name, with --abi). For a problem: answer.py, or a "
        "folder of answers. Repeatable. Default: Lanewise.",
        "IMPL",
    ),
]
Like = Annotated[
    str | None,
    option(_STANDARD, "--like", f"Judge by the conventions of {', '.join(LIBRARIES)}.", "PEER"),
]
Waive = Annotated[
    list[str] | None,
    option(_STANDARD, "--waive", f"Allow any of {', '.join(WAIVERS)}. Repeatable.", "POINT"),
]
RequireAll = Annotated[bool, option(_STANDARD, "--require-all", "Fail if a case is not covered.")]
Seed = Annotated[int | None, option(_CASES, "--seed", "Default: a new one, printed.", "N")]
Only = Annotated[str | None, option(_CASES, "--only", f"One of {', '.join(CHECKS)}.", "CHECK")]
Limit = Annotated[
    list[str] | None,
    option(
        _CASES,
        "--limit",
        "The greatest length of a named extent, as n=1024, or FIRST:LAST:STEP. Repeatable.",
        "NAME=N",
    ),
]
Exhaustive = Annotated[bool, option(_CASES, "--exhaustive", "Try all 2^32 float32 values.")]
Timeout = Annotated[
    float | None, option(_CASES, "--timeout", "How long a call may take before it is a hang.", "S")
]
AnyShape = Annotated[
    bool, option(PROBLEMS, "--any-shape", "Fail an answer that is wrong at other shapes too.")
]
Json = Annotated[Path | None, option(OUTPUT, "--json", "Save the report as JSON.", "FILE")]
Html = Annotated[Path | None, option(OUTPUT, "--html", "Save the report as one page.", "FILE")]


def check(
    operators: Operators = None,
    impls: Impls = None,
    abi: options.Abi = None,
    arrays: options.Arrays = "numpy",
    dtype: options.Dtype = None,
    fix: options.Fix = None,
    target: options.Target = None,
    like: Like = None,
    waive: Waive = None,
    require_all: RequireAll = False,
    seed: Seed = None,
    only: Only = None,
    limit: Limit = None,
    exhaustive: Exhaustive = False,
    timeout: Timeout = None,
    any_shape: AnyShape = False,
    accumulator: options.Accumulator = None,
    tf32: options.Tf32 = False,
    json: Json = None,
    html: Html = None,
    force: Force = False,
) -> None:
    """Prove Lanewise's kernels on every target here, or judge anyone's, and name each fault.

    Exit status 1 means that a result was wrong, and 2 that it could not be judged.
    """
    with options.refusing_bad_calls():
        operators, impls, is_seed_free = operators or [], impls or [], seed is None
        seed = secrets.randbelow(10**6) if seed is None else seed
        if any(map(is_problem, operators)):
            unsuited = partial(options.refuse, "is not for a PyTorch problem")
            unsuited(abi=abi, fix=fix, target=target, like=like, waive=waive)
            unsuited(require_all=require_all, only=only, limit=limit, exhaustive=exhaustive)
            precision = Precision.of(dtype, accumulator, tf32)
            kind = "torch" if arrays == "numpy" else arrays
            grading = Grading(precision, kind, any_shape, seed, timeout)
            files = output_files([json, html], force=force)
            raise typer.Exit(_grade(operators, impls, grading, is_seed_free, *files))
        why = "is only for a PyTorch problem, such as problem.py"
        options.refuse(why, any_shape=any_shape, accumulator=accumulator, tf32=tf32)
        fixed = options.parse_fixed(fix)
        request = CheckRequest(
            operators=definitions_named(operators, dict(map(_parse_limit, limit or [])), fixed),
            dtype=dtype,
            fixed=fixed,
            waived=parse_waivers(waive or []),
            like=like,
            only=only,
            exhaustive=exhaustive,
            require_all=require_all,
            seed=seed,
            timeout=timeout,
            may_skip="peers" in impls if impls else not target,
        )
        files = output_files([json, html], [*impls, *operators], force)
        common = Choice(arrays=arrays, fixed=fixed, assumed=request.assumed)
        choices = [
            replace(common, impl=impl, abi=options.abi_for(impl, impls, abi), target=on)
            for impl, on in _subjects(impls, target, arrays)
        ]
        with _progress_bar() as progress:
            report = Session(request, progress).run(choices)
        _publish(report, *files)
    raise typer.Exit(report.status)


def _grade(
    problems: list[str],
    answers: list[str],
    grading: Grading,
    is_seed_free: bool,
    json: OutputFile | None = None,
    html: OutputFile | None = None,
) -> int:
    if len(problems) > 1:
        raise ValueError("give one problem, or one folder of problems")
    if not answers:
        raise ValueError(f"name the answer to {problems[0]} with --impl")
    path = Path(problems[0])
    if not path.is_dir():
        with _progress_bar() as progress:
            report = grade(path, list(dict.fromkeys(answers)), grading, progress)
        _publish(report, json, html)
        return report.status
    if html or len(answers) > 1:
        raise ValueError("a folder of problems takes one --impl, and no --html")
    saves_each = json is not None and not json.is_stream
    earlier = folder.saved_run(json.path) if json and saves_each else {}
    if earlier and is_seed_free:
        grading = replace(grading, seed=earlier["grading"]["seed"])

    def save(book: folder.Gradebook) -> None:
        if json and (saves_each or book.is_complete):
            json.write(book.to_json().encode())

    with _progress_bar() as progress:
        book = folder.grade_folder(path, Path(answers[0]), grading, earlier, save, progress)
    _echo(str(book))
    return book.status


def _publish(report: Report, json: OutputFile | None, html: OutputFile | None) -> None:
    _echo(terminal.render(report))
    if json:
        json.write(report.to_json().encode())
    if html:
        from lanewise.testing.reports import page

        html.write(page.render(report).encode())


def _echo(text: str) -> None:
    typer.echo(re.sub(r"\b(pass|WRONG|OK|FAILED)\b", _coloured, text))


def _parse_limit(text: str) -> tuple[str, int | range]:
    match = re.fullmatch(r"([^=]+)=(?:(\d+):(\d+):([1-9]\d*)|(\d+))", text)
    if match is None:
        raise ValueError(f"--limit {text!r} must be NAME=N or NAME=FIRST:LAST:STEP, such as n=1024")
    name, first, last, step, greatest = match.groups()
    return name, int(greatest) if greatest else range(int(first), int(last) + 1, int(step))


def _subjects(
    impls: list[str], target: str | None, arrays: str
) -> list[tuple[str | None, str | None]]:
    """Each implementation, with its target."""
    if impls and target:
        raise ValueError("--target chooses among Lanewise's own kernels, so it takes no --impl")
    if impls:
        lists = ([each] if ":" in each else each.split(",") for each in impls)
        names = (name for each in lists for name in (PEERS if each == ["peers"] else each))
        return [(name, None) for name in dict.fromkeys(names)]
    targets = target.split(",") if target else ["cuda"] if arrays == "torch:cuda" else TARGETS
    return [(None, _target_name(name)) for name in dict.fromkeys(targets)]


def _target_name(name: str) -> str:
    try:
        return name if name in EMBEDDED_TARGETS else target_named(name, "--target").name
    except ValueError as error:
        raise ValueError(f"{error}; or, under an emulator, {', '.join(EMBEDDED_TARGETS)}") from None


def _coloured(word: re.Match[str]) -> str:
    return typer.style(word[0], fg="green" if word[0] in ("pass", "OK") else "red")


@contextmanager
def _progress_bar() -> Iterator[Progress]:
    console = Console(stderr=True)
    columns = (
        bars.BarColumn(),
        bars.TimeElapsedColumn(),
        bars.TextColumn("{task.description}", markup=False),
    )
    with bars.Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("", total=1)
        yield lambda what, share: bar.update(task, description=printable(what), completed=share)

"""The `lanewise` command: parse, call, print. Each subcommand is the module of its name."""

from __future__ import annotations

import importlib
import signal
import subprocess
import sys
import traceback
from collections import Counter
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

import lanewise
from lanewise.outputs.text import printable, tolerant_streams
from lanewise.system.processes import describe_exit

# Each is listed with these words, so that the list imports none of them.
COMMANDS = {
    "info": "Show the targets, threads, versions and peers that this machine has.",
    "check": "Prove Lanewise's kernels, or judge anyone's, and name each fault.",
    "bench": "Time Lanewise, or your kernel, beside other libraries.",
    "compare": "Compare two runs of `lanewise bench`.",
    "convert": "Cast, quantize or decode the tensors of a model.",
    "export": "Write kernels as an object file and a C header.",
}
# The status of these says whether their files were written, whatever became of the report.
_WRITERS = ("convert", "export")

# A supervised command adds this to its status, to show that it came to its end.
_FINISHED = 100


class _StrictCommand(TyperCommand):
    """Refuses an option that takes one value and is given two. Typer would drop the first."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        *_, given = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(given).items():
            if count > 1 and not (option.multiple or getattr(option, "is_flag", False)):
                raise SystemExit(f"{option.opts[0]} is given {count} times, but takes one value")
        return super().parse_args(ctx, args)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(f"lanewise {lanewise.__version__}")
        raise typer.Exit


def _overview(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Exact, fast tensor kernels, and the harness that proves them or anyone else's.

    Exit status: 0 all is well; 1 a wrong result, a regression or a refused loss of values;
    2 the call or a file is at fault, or nothing was checked.
    """


def main(arguments: list[str] | None = None) -> None:
    if arguments is not None:
        raise SystemExit(_status(arguments))
    arguments = sys.argv[1:]
    names_code = any(":" in word or word.endswith(".py") for word in arguments)
    raise SystemExit(
        (_supervised if arguments[:1] == ["check"] and names_code else _status)(arguments)
    )


def _supervised(arguments: list[str]) -> int:
    """Runs a command in a new process, so that a user's reference cannot end it with status 0."""
    program = (
        f"import sys; sys.path[:] = {sys.path!a}; from lanewise.cli import _status; "
        f"sys.exit({_FINISHED} + _status(sys.argv[1:]))"
    )
    # An exception makes `call` kill the child, which the signal's usual action would leave running.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        status = subprocess.call([sys.executable, "-c", program, *arguments], close_fds=False)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    if _FINISHED <= status < 256:
        return status - _FINISHED
    typer.echo(
        f"lanewise: the process that ran your code {describe_exit(status)} before the end", err=True
    )
    return 2


def _status(arguments: list[str]) -> int:
    with tolerant_streams() as failures:
        status = _run(arguments)
        if sys.stdout:
            sys.stdout.flush()
        if failures:
            typer.echo(f"lanewise: the report could not be printed: {failures[0]}", err=True)
            if status == 0 and not any(name in _WRITERS for name in arguments[:1]):
                status = 2
    return status


def _command(name: str) -> Any:
    return getattr(importlib.import_module(f"lanewise.cli.{name}"), name)


def _run(arguments: list[str]) -> int:
    """Runs a command, and gives its exit status."""
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
    app.callback(context_settings={"help_option_names": ["-h", "--help"]})(_overview)
    asked = next((word for word in arguments if not word.startswith("-")), None)
    for name, summary in COMMANDS.items():
        command = _command(name) if name == asked else lambda: None
        kind = _StrictCommand if name in _WRITERS else None
        app.command(name, cls=kind, short_help=summary)(command)
    # Python would print an exception as it is, and a user's kernel may have chosen its words.
    try:
        app(arguments, prog_name="lanewise")
    except SystemExit as ending:
        if ending.code is None or isinstance(ending.code, int):
            return ending.code or 0
        message = f"lanewise: {ending.code}"
    except KeyboardInterrupt:
        raise
    except BaseException:
        message = traceback.format_exc().rstrip()
    else:
        return 0
    typer.echo("\n".join(map(printable, message.split("\n"))), err=True)
    return 2

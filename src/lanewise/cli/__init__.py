"""The `lanewise` command: parse, call, print. Each subcommand is the module of its name."""

from __future__ import annotations

import importlib
import sys
import traceback
from collections import Counter
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

import lanewise
from lanewise.outputs.text import printable, tolerant_streams

COMMANDS = ("info", "check", "bench", "compare", "convert", "export")
# The status of these says whether their files were written, whatever became of the report.
_WRITERS = ("convert", "export")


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
    arguments = sys.argv[1:] if arguments is None else arguments
    with tolerant_streams() as failures:
        status = _run(arguments)
        if sys.stdout:
            sys.stdout.flush()
        if failures:
            typer.echo(f"lanewise: the report could not be printed: {failures[0]}", err=True)
            if status == 0 and not any(name in _WRITERS for name in arguments[:1]):
                status = 2
    raise SystemExit(status)


def _run(arguments: list[str]) -> int:
    """Runs a command, and gives its exit status."""
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
    app.callback(context_settings={"help_option_names": ["-h", "--help"]})(_overview)
    # Only the subcommand that was asked for is imported: some load SciPy, which is slow.
    for name in [name for name in COMMANDS if [name] == arguments[:1]] or COMMANDS:
        command = getattr(importlib.import_module(f"lanewise.cli.{name}"), name)
        app.command(name, cls=_StrictCommand if name in _WRITERS else None)(command)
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

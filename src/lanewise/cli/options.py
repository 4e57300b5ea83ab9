"""The options that say what to run, and the way a command refuses a bad call."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Annotated, Any, Literal

import typer

import lanewise
from lanewise.formats import format_of
from lanewise.ops.registry import OPERATORS
from lanewise.outputs.signals import Signalled
from lanewise.outputs.text import printable
from lanewise.peers import Choice
from lanewise.peers.base import NotInstalled
from lanewise.peers.loading import registered_name, resolve

WHAT, PROBLEMS, OUTPUT = "What to run", "PyTorch problems", "Output"


def option(panel: str, name: str, description: str, metavar: str | None = None) -> Any:
    return typer.Option(name, help=description, metavar=metavar, rich_help_panel=panel)


def _what(description: str, metavar: str) -> Any:
    return typer.Option(help=description, metavar=metavar, rich_help_panel=WHAT)


Abi = Annotated[str | None, _what("The signature of a C symbol.", "ABI")]
Arrays = Annotated[
    Literal["numpy", "torch", "torch:cuda"],
    _what("The arrays that it takes: numpy, torch or torch:cuda.", "KIND"),
]
Dtype = Annotated[str | None, _what("The type of the first argument, such as float32.", "TYPE")]
Fix = Annotated[
    list[str] | None,
    _what("An argument that the kernel has built in, such as size=3,3. Repeatable.", "KEY=VALUE"),
]
Target = Annotated[str | None, _what("One of the targets that `lanewise info` lists.", "TARGET")]

Accumulator = Annotated[
    str | None, option(PROBLEMS, "--accumulator", "The type of sums. Default: float32.", "TYPE")
]
Tf32 = Annotated[bool, option(PROBLEMS, "--tf32", "Allow products in TF32.")]


def refuse(why: str, **given: object) -> None:
    """Refuses the first of these options that has a value."""
    for name in filter(given.get, given):
        raise ValueError(f"--{name.replace('_', '-')} {why}")


@contextmanager
def refusing_bad_calls() -> Iterator[None]:
    """Ends the command with one line and status 2 where the call or a file is at fault."""
    try:
        yield
    except (ValueError, TypeError, OSError, NotInstalled) as error:
        typer.echo(f"lanewise: {printable(' '.join(str(error).split()))}", err=True)
        raise typer.Exit(2) from error
    except Signalled:
        raise
    except SystemExit as ending:
        typer.echo(f"lanewise: your code asked to exit, with {printable(str(ending))}", err=True)
        raise typer.Exit(2) from ending


def parse_operator(text: str) -> str:
    """Takes NAME, `file.py:name` or `module:name`. Loading a file registers what it declares."""
    if ":" in text:
        return registered_name(text, resolve(text))
    if text not in OPERATORS:
        raise ValueError(
            f"{text!r} is not an operator; choose from {', '.join(OPERATORS)}, or give file.py:name"
        )
    return text


def abi_for(impl: str | None, impls: Sequence[str], abi: str | None) -> str | None:
    """`--abi` is for the C symbols among several implementations. With none, it is refused."""
    has_symbol = any(Choice(each).is_symbol for each in impls)
    return None if has_symbol and not Choice(impl).is_symbol else abi


def parse_fixed(settings: list[str] | None) -> dict[str, Any]:
    """`["size=3,3", "dtype=half"]` gives `{"size": (3, 3), "dtype": "float16"}`."""
    fixed: dict[str, Any] = {}
    for setting in settings or ():
        key, _, text = (part.strip() for part in setting.partition("="))
        if not key.isidentifier() or not text:
            raise ValueError(f"--fix {setting!r} must be KEY=VALUE, such as size=3,3")
        if key in fixed:
            raise ValueError(f"--fix gives {key} twice")
        fixed[key] = format_of(text, "--fix dtype").name if key == "dtype" else _parse_value(text)
    return fixed


def _parse_value(text: str) -> Any:
    if arm := re.fullmatch(r"(?:\w+\.)?ArmQ\((?:fractional_bits=)?(-?\d+)\)", text):
        return lanewise.ArmQ(int(arm[1]))
    with suppress(ValueError, SyntaxError):
        return ast.literal_eval(text.capitalize() if text.isalpha() else text)
    with suppress(ValueError):
        return float(text)  # Python has no literal for inf or nan.
    return text

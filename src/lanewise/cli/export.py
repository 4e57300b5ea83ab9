"""`lanewise export`."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Annotated, Literal

import typer

from lanewise import export as exporting
from lanewise.cli.options import parse_fixed, parse_operator, refusing_bad_calls
from lanewise.cli.saving import Force, output_files
from lanewise.ops.registry import OPERATORS
from lanewise.outputs.file import write_together
from lanewise.outputs.text import printable
from lanewise.peers.loading import fused_function


def export(
    operators: Annotated[
        list[str],
        typer.Argument(metavar="OP...", help=f"Any of {', '.join(OPERATORS)}, or file.py:name."),
    ],
    target: Annotated[
        str,
        typer.Option(
            "--target",
            metavar="TARGET",
            help=f"One of {', '.join(exporting.CPU_TARGETS)}, whether or not it runs here.",
        ),
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="Where the two files go.")
    ],
    dtype: Annotated[str, typer.Option(metavar="TYPE", help="The type of the input.")] = "float32",
    fix: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=VALUE", help="An option to build in, as in size=3,3. Repeatable."
        ),
    ] = None,
    prefix: Annotated[
        str, typer.Option(metavar="NAME", help="Names the files, and starts each function's name.")
    ] = "lanewise",
    shape: Annotated[
        str | None,
        typer.Option(metavar="N,N,...", help="The shape of the first input, to build it in."),
    ] = None,
    optimize: Annotated[
        Literal["speed", "size"], typer.Option(help="Whether the code is to be fast or small.")
    ] = "speed",
    force: Force = False,
) -> None:
    """Write kernels as an object file and a C header, to call with no Python.

    Types and options are built in, and extents are arguments unless --shape gives them.
    """
    with refusing_bad_calls():
        names = [fused_function(text) or parse_operator(text) for text in operators]
        paths = [output / f"{prefix}.o", output / f"{prefix}.h"]
        if output.exists():
            # A bad destination is refused before the kernels are compiled.
            output_files(paths, force=force)
        fixed, extents = parse_fixed(fix), None if shape is None else _parse_shape(shape)
        exported = exporting.export(names, target, dtype, fixed, prefix, extents, optimize)
        output.mkdir(parents=True, exist_ok=True)
        code, header = filter(None, output_files(paths, force=force))
        # The header shows whose the object is, so the object must never be there without it.
        write_together({header: exported.header.encode(), code: exported.object})
    typer.echo("\n".join(printable(str(file.path)) for file in (code, header)))


def _parse_shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"\d{1,18}([,x]\d{1,18})*", text):
        raise ValueError(f"--shape {text!r} must be some extents, such as 1,32,32,8")
    return tuple(map(int, re.split("[,x]", text)))

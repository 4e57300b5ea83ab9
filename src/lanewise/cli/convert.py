"""`lanewise convert`."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import DownloadColumn, Progress

from lanewise.cli.options import refusing_bad_calls
from lanewise.convert import report
from lanewise.convert.compressed import FORMAT_NAMES
from lanewise.convert.conversion import Conversion
from lanewise.convert.settings import SHORT_NAMES, QuantizeSettings, Settings
from lanewise.convert.weights import Safetensors
from lanewise.formats import ROUNDINGS, Format, Rounding, format_of
from lanewise.ops.arguments import choice
from lanewise.outputs.file import OutputFile
from lanewise.outputs.text import printable

_IN = "A .safetensors file, a model folder (sharded or not) or a .npy file."
_TO = (
    f"A type: {', '.join(Safetensors.floats)}, or a short name such as bf16. "
    "A .npy file holds only the first three. "
    f"Or a scheme to quantize a model's folder to: {', '.join(FORMAT_NAMES)}."
)
_KEEP = "Leave tensors whose whole name matches as they are, such as '*norm*'. Repeatable."


def convert(
    source: Annotated[Path, typer.Argument(metavar="IN", help=_IN)],
    out: Annotated[Path, typer.Argument(metavar="OUT", help="The new file or folder, like IN.")],
    to: Annotated[str, typer.Option(metavar="NAME", help=_TO)],
    rounding: Annotated[
        str, typer.Option(metavar="R", help=f"One of {', '.join(ROUNDINGS)}.")
    ] = "nearest_even",
    saturate: Annotated[
        bool, typer.Option("--saturate", help="Clamp values that overflow, and infinities.")
    ] = False,
    allow_underflow: Annotated[
        bool,
        typer.Option("--allow-underflow", help="Cast tensors that are too small for the type."),
    ] = False,
    keep: Annotated[list[str] | None, typer.Option(metavar="PATTERN", help=_KEEP)] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace OUT if it exists.")] = False,
) -> None:
    """Cast, quantize or decode the tensors of a model, and report what each one loses.

    To a type, it casts the floats and decodes quantized weights. Other tensors are kept.
    If a value would overflow or a tensor vanish, nothing is written and the exit status is 1.
    To a float8 type it is a plain cast with no scales, and keeps 0-D and 1-D tensors.

    To a scheme, it quantizes the linear layers and writes a compressed-tensors model.

    Example: lanewise convert my-model my-model-bf16 --to bfloat16
    """
    with refusing_bad_calls(), _rare_garbage_collection():
        mode = choice(rounding, "--rounding", ROUNDINGS)
        settings = _settings(to, mode, saturate, keep or [], allow_underflow)
        conversion = Conversion(source, out, settings, force)
        with _progress_bar(conversion.contents.bytes_to_read) as advance:
            conversion.run(advance)
    # The output is settled, and Ctrl-C during a long report must not say otherwise.
    with suppress(KeyboardInterrupt), _rare_garbage_collection():
        _print_report(conversion)
    raise typer.Exit(int(conversion.refused))


def _settings(
    to: str, rounding: Rounding, saturate: bool, keep: list[str], allow_underflow: bool
) -> Settings | QuantizeSettings:
    scheme = to.lower().replace("-", "_")
    if scheme not in FORMAT_NAMES:
        return Settings(_float_format(to), rounding, saturate, keep, allow_underflow)
    if saturate or rounding != "nearest_even":
        option = "--saturate" if saturate else "--rounding"
        raise ValueError(f"{option} is for casts; --to {scheme} rounds to nearest and saturates")
    return QuantizeSettings(scheme, keep)


def _float_format(name: str) -> Format:
    with suppress(ValueError):
        format = format_of(SHORT_NAMES.get(name.lower(), name).removeprefix("torch."))
        if format.kind == "float":
            return format
    raise ValueError(
        f"--to {name!r} must be a float type: {', '.join(Safetensors.floats)}; "
        f"or a scheme: {', '.join(FORMAT_NAMES)}"
    )


@contextmanager
def _rare_garbage_collection() -> Iterator[None]:
    """The plan of a large model has millions of objects, and each collection may visit them all."""
    usual = gc.get_threshold()
    gc.set_threshold(100_000)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


@contextmanager
def _progress_bar(total: int) -> Iterator[Callable[[int], None]]:
    console = Console(stderr=True)
    if not console.is_terminal:
        yield lambda size: None
        return
    columns = (*Progress.get_default_columns(), DownloadColumn())
    with Progress(*columns, console=console, transient=True) as progress:
        yield partial(progress.advance, progress.add_task("Converting", total=total))


def _print_report(conversion: Conversion) -> None:
    output = conversion.output
    to_stderr = isinstance(output, OutputFile) and output.is_standard_output

    def echo(lines: Iterable[str], err: bool) -> None:
        pending = map(printable, lines)
        while some := list(islice(pending, 1000)):
            typer.echo("\n".join(some), err=err)

    echo(chain(report.table(conversion), [""]), err=to_stderr)
    if conversion.refused:
        echo(report.refusal(conversion), err=True)
    else:
        echo(report.summary(conversion), err=to_stderr)

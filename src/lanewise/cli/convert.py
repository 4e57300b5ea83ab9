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
from lanewise.cli.saving import output_files
from lanewise.convert import hub, report
from lanewise.convert.compressed import FORMAT_NAMES
from lanewise.convert.conversion import Conversion
from lanewise.convert.recipe import GGUF_NAMES, SHORT_NAMES, ModelRecipe, Rule, is_type
from lanewise.convert.weights import Safetensors
from lanewise.formats import ROUNDINGS, format_of
from lanewise.ops.arguments import choice
from lanewise.outputs.file import OutputFile
from lanewise.outputs.paths import real_path
from lanewise.outputs.text import printable

_IN = "A .safetensors, .npy or GGUF file, a model's folder, or a model on the hub, as owner/name."
_TO = (
    f"A type: {', '.join(Safetensors.floats)}, or a short name such as bf16. "
    "A .npy file holds only the first three. "
    f"Or a scheme to quantize a model's folder to: {', '.join(FORMAT_NAMES)}. "
    f"Or for a GGUF file: {', '.join(GGUF_NAMES)}."
)
_SCHEME = (
    "Another scheme or type for the tensors that match, as in '*down_proj*=int8'. "
    "Repeatable; the first match wins."
)
_KEEP = "Leave tensors whose whole name matches as they are, such as '*norm*'. Repeatable."
_GROUP = "How many integers share a scale: 32, 64 or 128. By default, the most that fit."
_SEARCH = "Give each block the scale of least error, or the one that its greatest value needs."
_IMATRIX = "For a GGUF file: an importance matrix from llama-imatrix, to guide the search."
_DRY_RUN = "Show what would become of each tensor, and the final size. Write no model."


def convert(
    source: Annotated[Path, typer.Argument(metavar="IN", help=_IN)],
    out: Annotated[Path, typer.Argument(metavar="OUT", help="The new file or folder, like IN.")],
    to: Annotated[str, typer.Option(metavar="NAME", help=_TO)],
    scheme: Annotated[list[str] | None, typer.Option(metavar="PATTERN=NAME", help=_SCHEME)] = None,
    keep: Annotated[list[str] | None, typer.Option(metavar="PATTERN", help=_KEEP)] = None,
    group: Annotated[int | None, typer.Option(metavar="N", help=_GROUP)] = None,
    search: Annotated[bool, typer.Option(help=_SEARCH)] = True,
    imatrix: Annotated[Path | None, typer.Option(metavar="FILE", help=_IMATRIX)] = None,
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
    dry_run: Annotated[bool, typer.Option("--dry-run", help=_DRY_RUN)] = False,
    json: Annotated[
        Path | None, typer.Option("--json", metavar="FILE", help="Save the report as JSON.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace OUT if it exists.")] = False,
) -> None:
    """Cast, quantize or decode the tensors of a model, and report what each one loses.

    To a type, it casts the floats and decodes quantized weights. Other tensors are kept.
    If a value would overflow or a tensor vanish, nothing is written and the exit status is 1.
    To a float8 type it is a plain cast with no scales, and keeps 0-D and 1-D tensors.

    To a scheme, it quantizes the linear layers and writes a compressed-tensors model.
    A GGUF file stays one, in the types that llama.cpp gives its tensors.

    Example: lanewise convert my-model my-model-bf16 --to bfloat16
    """
    with refusing_bad_calls(), _rare_garbage_collection():
        recipe = ModelRecipe(
            _name(to, "--to"),
            rules=[_rule(text) for text in scheme or []],
            keep=keep or [],
            group=group,
            search=search,
            rounding=choice(rounding, "--rounding", ROUNDINGS),
            saturate=saturate,
            allow_underflow=allow_underflow,
            imatrix=imatrix,
        )
        _refuse_idle_options(recipe)
        conversion = Conversion(hub.located(source, recipe), out, recipe, force)
        saved = _json_output(json, conversion, force) if json else None
        if not dry_run:
            with _progress_bar(conversion.contents.bytes_to_read) as advance:
                conversion.run(advance)
    # The output is settled, and Ctrl-C during a long report must not say otherwise.
    with suppress(KeyboardInterrupt), _rare_garbage_collection():
        _print_report(conversion, saved)
    if saved:
        with refusing_bad_calls(), saved.opened() as file:
            file.writelines(map(str.encode, report.as_json(conversion)))
    raise typer.Exit(int(conversion.refused))


def _name(text: str, option: str) -> str:
    """The usual name of a scheme or a float type."""
    if (scheme := text.lower().replace("-", "_")) in (*FORMAT_NAMES, *GGUF_NAMES):
        return scheme
    with suppress(ValueError):
        format = format_of(SHORT_NAMES.get(text.lower(), text).removeprefix("torch."))
        if format.kind == "float":
            return format.name
    raise ValueError(
        f"{option} {text!r} must be a float type: {', '.join(Safetensors.floats)}; "
        f"or a scheme: {', '.join([*FORMAT_NAMES, *GGUF_NAMES])}"
    )


def _rule(text: str) -> Rule:
    pattern, _, name = text.rpartition("=")
    if not pattern:
        raise ValueError(f"--scheme {text!r} must be PATTERN=NAME, such as '*down_proj*=int8'")
    return Rule(pattern, _name(name, "the NAME of --scheme"))


def _refuse_idle_options(recipe: ModelRecipe) -> None:
    casts = [is_type(name) for name in (recipe.to, *(rule.to for rule in recipe.rules))]
    for_casts = {
        "--saturate": recipe.saturate,
        "--rounding": recipe.rounding != "nearest_even",
        "--allow-underflow": recipe.allow_underflow,
    }
    for option in filter(for_casts.get, () if any(casts) else for_casts):
        raise ValueError(f"{option} is for casts; --to {recipe.to} rounds to nearest and saturates")
    if all(casts) and (recipe.group is not None or not recipe.search):
        option = "--group" if recipe.search else "--no-search"
        raise ValueError(f"{option} is for quantizing, but --to {recipe.to} casts")


def _json_output(path: Path, conversion: Conversion, force: bool) -> OutputFile | None:
    if real_path(path).is_relative_to(real_path(conversion.out)):
        raise ValueError(f"--json {path} must lie outside the output {conversion.out}")
    return output_files([path], force=force, inputs=conversion.contents.inputs)[0]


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


def _print_report(conversion: Conversion, saved: OutputFile | None) -> None:
    outputs = conversion.output, saved
    to_stderr = any(isinstance(each, OutputFile) and each.is_standard_output for each in outputs)

    def echo(lines: Iterable[str], err: bool) -> None:
        pending = map(printable, lines)
        while some := list(islice(pending, 1000)):
            typer.echo("\n".join(some), err=err)

    echo(chain(report.table(conversion), [""]), err=to_stderr)
    if conversion.refused:
        echo(report.refusal(conversion), err=True)
    else:
        echo(report.summary(conversion), err=to_stderr)

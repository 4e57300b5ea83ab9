"""The files that `check`, `bench` and `export` save, checked before the work starts."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated

import typer

from lanewise.outputs.file import OutputFile

Force = Annotated[
    bool, typer.Option("--force", help="Replace an output file that Lanewise did not write.")
]

# A kernel may import or load other files than the one that is named, so none of these is replaced.
_CODE_SUFFIXES = (".py", ".so", ".dylib", ".dll", ".pyd", ".c", ".cc", ".cpp", ".cu")
_TENSOR_SUFFIXES = (".safetensors", ".npy", ".npz", ".pt", ".pth", ".gguf")

# How Lanewise knows its own files. Each is matched against a file's two ends, joined.
_SIGNATURES = (
    rb'\{\s*"format": "lanewise-',
    rb'\{\s*"context": \{[^{}]*"json_schema_version": 1,\s*"format_version"',
    rb"<!doctype html>\s*<html [^\n]*<title>lanewise \w+</title>",
    rb"/\* Made by `lanewise export`",
    rb"(\x89PNG|%PDF|%!PS|<\?xml).*(Creator(\0|: | \()|<dc:title>)lanewise bench",
)
_END_BYTES = 1 << 16


def output_files(
    paths: Sequence[Path | None],
    references: Iterable[str | None] = (),
    force: bool = False,
    inputs: Iterable[Path] = (),
) -> list[OutputFile | None]:
    """An output for each path, and None for None. `references` are such as `kernel.py:name`."""
    inputs = [*inputs, *(file for each in references if each for file in _files_named(each))]
    outputs: dict[Path, OutputFile] = {}
    for path in filter(None, paths):
        output = OutputFile(path, inputs, replace=force or os.path.exists(path))
        if not output.is_stream:
            if any(output.real == other.real for other in outputs.values()):
                raise ValueError(f"{path} is named for two outputs")
            if output.real.exists():
                _check_replaceable(output, force)
        outputs[path] = output
    return [outputs[path] if path else None for path in paths]


def _check_replaceable(output: OutputFile, force: bool) -> None:
    path, real = output.path, output.real
    if real.suffix in _CODE_SUFFIXES:
        raise ValueError(f"{path} holds code, which a report never replaces")
    if real.suffix in _TENSOR_SUFFIXES:
        raise ValueError(f"{path} holds tensors, which a report never replaces")
    if not os.access(real, os.W_OK):
        raise ValueError(f"{path} is not a file that can be written: it is read-only")
    is_own = _is_exported_object(path) if path.suffix == ".o" else _is_signed(path)
    if not (force or is_own or real.stat().st_size == 0):
        raise ValueError(
            f"{path} exists, and nothing shows that Lanewise wrote it; pass --force to replace it"
        )


def _is_signed(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(_END_BYTES)
        file.seek(max(len(head), path.stat().st_size - _END_BYTES))
        ends = head + file.read()
    return any(re.match(signature, ends, re.DOTALL) for signature in _SIGNATURES)


def _is_exported_object(path: Path) -> bool:
    """Whether it names every function of an exported header that lies beside it."""
    header = path.with_suffix(".h")
    if not (header.is_file() and _is_signed(header)):
        return False
    code, functions = path.read_bytes(), re.findall(rb"(?m)^int (\w+)\(", header.read_bytes())
    return bool(functions) and all(function in code for function in functions)


def _files_named(reference: str) -> list[Path]:
    """The file of `file.py:name` or `lib.so:name`, or that of a module in the current folder."""
    source = reference.rpartition(":")[0]
    candidates = [source, source.replace(".", "/") + ".py"]
    return [Path(name) for name in candidates if os.path.isfile(name)]

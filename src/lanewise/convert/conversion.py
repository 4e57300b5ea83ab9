"""One run of `lanewise convert`: everything is checked, then written, then put in place."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from lanewise.convert.files import Contents, NewFile, file_contents
from lanewise.convert.folder import folder_contents, in_order_of_arrival, is_old_weights
from lanewise.convert.losses import Losses
from lanewise.convert.recipe import ModelRecipe, is_type, refuse_gguf_options
from lanewise.convert.steps import (
    COPY_BYTES,
    ConversionStep,
    Reader,
    ResultBytes,
    is_worth_sharing,
    readers_for,
    run_jobs,
)
from lanewise.convert.weights import is_gguf, read_weights
from lanewise.formats import FORMATS
from lanewise.outputs.file import OutputFile
from lanewise.outputs.folder import OutputFolder
from lanewise.outputs.paths import real_path
from lanewise.outputs.signals import stop_if_signalled

_SUFFIXES = {".safetensors", ".npy", ".npz", ".bin", ".pt", ".pth", ".pkl", ".ckpt", ".gguf"}
_SUFFIXES |= {".ggml", ".onnx", ".h5", ".keras", ".msgpack", ".tflite", ".zip", ".tar", ".gz"}


class _Refused(Exception):
    """Leaves the output's `with` block, so that nothing is put in place."""


def plan(source: Path, recipe: ModelRecipe) -> Contents:
    """What the output will hold, from the input's headers alone."""
    if is_gguf(source):
        try:
            from lanewise.convert.gguf import gguf_contents
        except ModuleNotFoundError:
            raise ValueError(f"{source} is a GGUF file: pip install 'lanewise[gguf]'") from None
        return gguf_contents(source, recipe)
    if source.is_file() and source.suffix == ".gguf":
        read_weights(source)  # This names what it is instead, such as a Git LFS pointer.
    refuse_gguf_options(source, recipe)
    return (folder_contents if source.is_dir() else file_contents)(source, recipe)


class Conversion:
    def __init__(self, source: Path, out: Path, recipe: ModelRecipe, force: bool = False) -> None:
        """Reads every header and refuses what is wrong, before anything is written."""
        self.source, self.out, self.recipe = source, out, recipe
        self.contents = plan(source, recipe)
        recipe.check_patterns(self.contents.input_tensors)
        is_folder = source.is_dir()
        self.output = self._output_folder(source, force) if is_folder else self._output_file(force)
        self.losses: dict[ConversionStep, Losses] = {}
        """Of each step that changes values, once it has run."""
        self.has_run = False
        self.refused = False
        """Whether values were lost that may not be. The rest is then only read, for the report."""

    def _output_file(self, force: bool) -> OutputFile:
        suffix = self.contents.converted[Path()].source.suffix
        if self.out.suffix.lower() in _SUFFIXES - {suffix}:
            raise ValueError(f"{self.out} must end in {suffix}, the input's format")
        return OutputFile(self.out, self.contents.inputs, force, made_from=self.contents.inputs)

    def _output_folder(self, source: Path, force: bool) -> OutputFolder:
        if self.out.suffix.lower() in _SUFFIXES:
            raise ValueError(
                f"{self.out} is named as a file, but the folder {source} becomes a folder of "
                ".safetensors files; give it a name with no such ending"
            )
        real_source, real_out = real_path(source), real_path(self.out)
        if real_out.is_relative_to(real_source) or real_source.is_relative_to(real_out):
            raise ValueError(
                f"{self.out} and {source} must be apart, with neither inside the other"
            )
        files = in_order_of_arrival(source, self.contents)
        is_outdated = is_old_weights(self.out, self.contents)
        return OutputFolder(self.out, files, self.contents.inputs, force, is_outdated)

    def run(self, advance: Callable[[int], object]) -> None:
        """`advance` is told of each number of bytes that is read."""
        self.has_run = True
        with suppress(_Refused), readers_for(self.contents.steps, advance) as readers:
            if isinstance(self.output, OutputFolder):
                with self.output.opened() as folder:
                    self._write_folder(folder, readers)
            else:
                with self.output.opened() as file:
                    self._write_tensors(self.contents.converted[Path()], file, readers)
                    if self.refused:
                        raise _Refused

    def _write_folder(self, folder: Path, readers: list[Reader]) -> None:
        for path, new_file in self.contents.converted.items():
            with (folder / path).open("xb") as file:
                self._write_tensors(new_file, file, readers)
        if self.refused:
            raise _Refused
        buffer = readers[0].buffer("input", COPY_BYTES)
        for path, source in self.contents.copied.items():
            with (folder / path).open("xb") as file:
                size = source.stat().st_size
                for start in range(0, size, COPY_BYTES):
                    file.write(readers[0].read(source, start, buffer[: size - start]))
                    stop_if_signalled()
        for path, text in self.contents.rewritten.items():
            with (folder / path).open("xb") as file:
                file.writelines(map(str.encode, text()))

    def _write_tensors(self, new_file: NewFile, file: BinaryIO, readers: list[Reader]) -> None:
        writer, steps, lock = _TensorWriter(new_file, file), new_file.steps, threading.Lock()
        self.losses |= {step: Losses() for step in steps if step.to}

        def run_part(step: ConversionStep, start: int, reader: Reader) -> None:
            losses = Losses()
            for result in step.run(start, reader, losses):
                if losses.overflowed and not self.recipe.saturate:
                    self.refused = True
                if not self.refused:
                    writer.write(result)
            if step.to:
                with lock:
                    self.losses[step].add(losses)

        readers = readers if is_worth_sharing(steps) else readers[:1]
        run_jobs((job for step in steps for job in step.preparations()), readers)
        run_jobs((partial(run_part, step, at) for step in steps for at in step.parts), readers)
        assert self.refused or writer.written == new_file.data_size
        if not self.refused:
            writer.finish()
        self.refused |= any(map(self.underflows, steps))

    def underflows(self, step: ConversionStep) -> bool:
        """Whether a tensor is too small for its new type, and may not be."""
        # A bias that training had no use for is tiny in many sound models.
        is_allowed = self.recipe.allow_underflow or step.sources[0].name.endswith("bias")
        is_cast = is_type(step.to)
        return is_cast and not is_allowed and self.losses[step].is_underflow(FORMATS[step.to])


class _TensorWriter:
    """The header fixes where each tensor lies, so any thread can write its bytes as they come."""

    def __init__(self, new_file: NewFile, file: BinaryIO) -> None:
        self._file, self._lock = file, threading.Lock()
        self._starts, self._size = new_file.start(file), new_file.size()
        self._position = file.tell()
        self.written = 0

    def write(self, result: ResultBytes) -> None:
        position = self._starts[result.name] + result.offset
        with self._lock:
            # A seek empties the file's buffer, which would cost each small tensor a system call.
            if position != self._position:
                self._file.seek(position)
            self._position = position + self._file.write(result.data)
            self.written += len(result.data)

    def finish(self) -> None:
        """Adds any padding that the format has after its last tensor."""
        self._file.write(bytes(self._size - self._file.seek(0, os.SEEK_END)))

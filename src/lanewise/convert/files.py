"""The plan for the files of tensors, made from their headers before anything is written."""

from __future__ import annotations

import math
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, pairwise, zip_longest
from pathlib import Path
from typing import BinaryIO

from lanewise.convert.layouts import (
    WeightFormat,
    decoding_steps,
    refuse_unscaled,
    without_layer_formats,
)
from lanewise.convert.names import is_one_of_several_shards
from lanewise.convert.recipe import ModelRecipe, is_type
from lanewise.convert.steps import ConversionStep, plain_step
from lanewise.convert.weights import Npy, StoredTensor, Tensor, Weights, brief, read_weights
from lanewise.formats import FORMATS, Format


class NewFile:
    """A file of tensors to be written: its header, and the steps that fill the rest."""

    def __init__(self, source: Weights, steps: Sequence[ConversionStep]) -> None:
        self.source, self._size = source, 0
        # In this order the input is read from its start to its end.
        self.steps = sorted(
            steps, key=lambda step: (str(step.sources[0].path), step.sources[0].start)
        )
        tensors = self.tensors()
        self.data_size = sum(tensor.size for tensor in tensors)
        for name, following in pairwise(sorted(tensor.name for tensor in tensors)):
            if name == following:
                raise ValueError(f"{source.path}: it would get two tensors named {brief(name)}")

    def tensors(self) -> Sequence[Tensor]:
        return self.source.in_order([tensor for step in self.steps for tensor in step.results])

    def start(self, file: BinaryIO) -> dict[str, int]:
        """Writes the header, and gives where each tensor's bytes begin."""
        tensors, starts = self.tensors(), {}
        for start, tensor in zip_longest(self.source.write_header(tensors, file), tensors):
            if tensor:
                starts[tensor.name] = start
            self._size = start + (tensor.size if tensor else 0)
        return starts

    def size(self) -> int:
        """With its header and any padding, which are known only once a header has been made."""
        if not self._size:
            with tempfile.TemporaryFile() as file:
                self.start(file)
        return self._size


@dataclass
class Contents:
    """The output's files, by their paths within it. A lone file has the empty path."""

    inputs: list[Path]
    converted: dict[Path, NewFile] = field(default_factory=dict)
    copied: dict[Path, Path] = field(default_factory=dict)
    rewritten: dict[Path, Callable[[], Iterable[str]]] = field(default_factory=dict)
    """Each gives its text in pieces, as an index may be too large to hold."""
    left_out: list[Path] = field(default_factory=list)
    outside: list[Path] = field(default_factory=list)
    """Links that lead out of the model, which are left out too."""
    renamed: dict[Path, Path] = field(default_factory=dict)
    """The new name of each file whose old one named a type that it no longer has."""
    uncast: list[Path] = field(default_factory=list)
    """Copied weights of another format, which a part of the model cannot do without."""
    unquantized: list[Path] = field(default_factory=list)
    """Copied weights that lie beside a quantized model, such as those of an adapter."""
    cautions: list[str] = field(default_factory=list)
    schemes: dict[str, str] = field(default_factory=dict)
    """If the model is quantized, the name of each scheme and a phrase that describes it."""

    @property
    def input_tensors(self) -> list[StoredTensor]:
        return [tensor for file in self.converted.values() for tensor in file.source.tensors]

    @property
    def steps(self) -> list[ConversionStep]:
        return [step for file in self.converted.values() for step in file.steps]

    def size(self) -> int:
        """Of all the output's files."""
        texts = (len(piece.encode()) for pieces in self.rewritten.values() for piece in pieces())
        copies = (path.stat().st_size for path in self.copied.values())
        return sum(chain(texts, copies, (file.size() for file in self.converted.values())))

    @property
    def bytes_to_read(self) -> int:
        copies = sum(path.stat().st_size for path in self.copied.values())
        return copies + sum(step.bytes_to_read for step in self.steps)


def file_contents(path: Path, recipe: ModelRecipe) -> Contents:
    """The plan for a file that is converted on its own."""
    source = read_weights(path)
    if not is_type(recipe.to):
        raise ValueError(
            f"--to {recipe.to} writes a model with its config.json, so it needs the model's "
            f"folder, not the file {path}"
        )
    converted = plan_model({Path(): source}, recipe)
    if is_one_of_several_shards(path.name):
        steps = converted[Path()].steps
        alone = [step.sources[0] for step in steps if len(step.sources) == 1 and not step.note]
        refuse_unscaled(alone, "but another shard may hold one; convert the whole folder")
    return Contents([path], converted)


def plan_model(
    shards: Mapping[Path, Weights],
    recipe: ModelRecipe,
    formats: Sequence[WeightFormat] = (),
    stated: Format | None = None,
) -> dict[Path, NewFile]:
    """Plans the files of one model together, as a step may need tensors from several of them.

    `formats` are the ways in which its config says that it is quantized, and `stated` is
    the type that it names.
    """
    for name in recipe.to, *(rule.to for rule in recipe.rules):
        if not is_type(name):
            raise ValueError(
                f"--to {recipe.to} casts, so no --scheme can be {name}; give a scheme as --to, and "
                "leave the other tensors as they are with --keep"
            )
        for file in shards.values():
            if name not in file.floats:
                raise ValueError(
                    f"{file.path}: a {file.suffix} file cannot hold {name}; "
                    f"choose from {', '.join(file.floats)}"
                )
    return new_files(shards, _steps(list(shards.values()), recipe, formats, stated))


def new_files(
    shards: Mapping[Path, Weights], steps: Sequence[ConversionStep]
) -> dict[Path, NewFile]:
    """Gives each step to the file that takes the place of its first source's."""
    steps_by_file: dict[Path, list[ConversionStep]] = {file.path: [] for file in shards.values()}
    for step in steps:
        steps_by_file[step.sources[0].path].append(step)
    return {
        path: NewFile(without_layer_formats(file), steps_by_file[file.path])
        for path, file in shards.items()
    }


def _steps(
    files: Sequence[Weights],
    recipe: ModelRecipe,
    formats: Sequence[WeightFormat],
    stated: Format | None,
) -> list[ConversionStep]:
    """Tensors that belong together are taken first. Each of the rest is then cast or kept."""
    tensors = [tensor for file in files for tensor in file.tensors]
    if any(isinstance(file, Npy) for file in files):
        # Its one array is named after the file, so the name says nothing of a layout.
        return [plain_step(tensor, recipe) for tensor in tensors]
    steps, rest = decoding_steps(files, formats, recipe)
    is_narrow = (not stated or stated.size <= 2) if steps else _is_narrow(rest, stated)
    return steps + [plain_step(tensor, recipe, is_narrow) for tensor in rest]


def _is_narrow(tensors: Sequence[StoredTensor], stated: Format | None) -> bool:
    """Whether a model is one of 16 bits or fewer, so that any wider tensor is wide on purpose."""
    floats = [tensor for tensor in tensors if tensor.float_format]
    values = Counter[bool]()
    for tensor in [tensor for tensor in floats if len(tensor.shape) > 1] or floats:
        values[FORMATS[tensor.type].size <= 2] += math.prod(tensor.shape)
    # A config may state a narrow type for weights that are all still wide.
    return values[True] > (0 if stated and stated.size <= 2 else values[False])

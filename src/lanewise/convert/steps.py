"""The unit of a conversion: a step reads some tensors and gives others, a part at a time."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from lanewise.convert.losses import BLOCK_VALUES, Losses
from lanewise.convert.reader import BlockReader
from lanewise.convert.settings import CastOptions, Settings
from lanewise.convert.weights import StoredTensor, Tensor, shared
from lanewise.formats import FORMATS

COPY_BYTES = 1 << 20

Job = Callable[[BlockReader], None]
"""Work that any thread can do with its own reader."""


class ResultBytes(NamedTuple):
    """Some bytes of one of a step's results. They last until the step goes on."""

    name: str
    offset: int
    data: memoryview


class ConversionStep(ABC):
    """Turns its sources into its results.

    The sources may lie in any of a model's shards. The first one stands for the step in the
    report, and the results go into the file that takes the place of its file.
    """

    sources: Sequence[StoredTensor]
    results: Sequence[Tensor]
    parts: range
    """Where each part of the work starts. Parts run in any order, on any thread."""
    note: str | None = None
    """What the report says in place of the losses, for a step that changes no value."""
    memory = 0
    """Roughly the most bytes that a part needs, if that depends on the tensor."""

    @property
    def bytes_to_read(self) -> int:
        return sum(tensor.size for tensor in self.sources)

    def preparations(self) -> Iterator[Job]:
        """The jobs that must finish before any part runs."""
        return iter(())

    @abstractmethod
    def run(self, start: int, reader: BlockReader, losses: Losses) -> Iterator[ResultBytes]:
        """Does the part that begins at `start`."""


class CopyStep(ConversionStep):
    def __init__(self, tensor: StoredTensor, reason: str) -> None:
        self.sources = self.results = (tensor,)
        self.parts = range(0, tensor.size, COPY_BYTES)
        self.note = shared(f"kept: {reason}")

    def run(self, start: int, reader: BlockReader, losses: Losses) -> Iterator[ResultBytes]:
        (tensor,) = self.sources
        block = reader.block(tensor, start, reader.buffer("input", COPY_BYTES))
        yield ResultBytes(tensor.name, start, block)


class CastStep(ConversionStep):
    def __init__(self, tensor: StoredTensor, options: CastOptions) -> None:
        self.sources, self.results = (tensor,), (tensor.as_format(options.to),)
        self.parts = range(0, tensor.size // FORMATS[tensor.type].size, BLOCK_VALUES)
        self._options = options

    def run(self, start: int, reader: BlockReader, losses: Losses) -> Iterator[ResultBytes]:
        (tensor,) = self.sources
        source = FORMATS[tensor.type]
        caster = reader.caster(source, tensor.swapped, self._options)
        block = reader.block(tensor, start * source.size, caster.block)
        offset = start * self._options.to.size
        yield ResultBytes(tensor.name, offset, caster.cast(len(block), losses))


class DropStep(ConversionStep):
    def __init__(self, tensor: StoredTensor, reason: str) -> None:
        self.sources, self.results, self.parts = (tensor,), (), range(0)
        self.note = shared(f"left out: {reason}")

    def run(self, start: int, reader: BlockReader, losses: Losses) -> Iterator[ResultBytes]:
        return iter(())


def plain_step(tensor: StoredTensor, settings: Settings, is_model_narrow: bool) -> ConversionStep:
    """The step for a tensor that means something on its own."""
    reason = settings.reason_to_keep(tensor, is_model_narrow)
    return CopyStep(tensor, reason) if reason else CastStep(tensor, settings.cast)

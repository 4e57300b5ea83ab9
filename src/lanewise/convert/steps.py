"""The unit of a conversion, and the threads that run it within a fixed amount of memory.

A step reads some tensors and gives others, a part at a time. Each thread has a `Reader`, which
holds its open files, buffers and kernels.
"""

from __future__ import annotations

import math
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lanewise.convert.losses import PART_VALUES, Caster, Losses
from lanewise.convert.recipe import CastOptions, ModelRecipe
from lanewise.convert.weights import StoredTensor, Tensor, shared
from lanewise.formats import FORMATS, Format
from lanewise.outputs.signals import stop_if_signalled
from lanewise.runtime.cpu.threads import get_num_threads, set_num_threads

_MOST_OPEN_FILES = 4
_CACHE_LINE = 64


class Reader:
    """Reads parts of the input into memory that it uses again and again."""

    def __init__(self, advance: Callable[[int], object]) -> None:
        """`advance` is told of each number of bytes that is read."""
        self._advance = advance
        self._files: dict[Path, BinaryIO] = {}
        self._buffers: dict[str, NDArray[np.uint8]] = {}
        self.caster = cache(Caster)

    def read(self, path: Path, start: int, into: memoryview) -> memoryview:
        file = self._files.get(path)
        if file is None:
            if len(self._files) == _MOST_OPEN_FILES:
                self.close()
            file = self._files[path] = path.open("rb")
        file.seek(start)
        if file.readinto(into) < len(into):  # type: ignore[attr-defined]
            raise ValueError(f"{path}: it was truncated while it was being read")
        self._advance(len(into))
        return into

    def part(self, tensor: StoredTensor, offset: int, buffer: memoryview) -> memoryview:
        """As many of a tensor's bytes, from `offset` on, as fit in the buffer."""
        return self.read(tensor.path, tensor.start + offset, buffer[: tensor.size - offset])

    def buffer(self, purpose: str, size: int) -> memoryview:
        """Memory that lasts until the next call for the same purpose."""
        if purpose not in self._buffers or len(self._buffers[purpose]) < size:
            self._buffers.pop(purpose, None)
            memory = np.empty(size + _CACHE_LINE, np.uint8)
            self._buffers[purpose] = memory[-memory.ctypes.data % _CACHE_LINE :]
        return self._buffers[purpose].data[:size]

    def array(self, purpose: str, shape: tuple[int, ...], format: Format) -> NDArray[Any]:
        """The same memory, as an array."""
        return np.ndarray(shape, format.dtype, self.buffer(purpose, math.prod(shape) * format.size))

    def rows(
        self, purpose: str, tensor: StoredTensor, rows: range, width: int, format: Format
    ) -> NDArray[Any]:
        """Some rows of a tensor, which is taken to be a matrix of that width and format."""
        array = self.array(purpose, (len(rows), width), format)
        self.part(tensor, rows.start * width * format.size, bytes_of(array))
        return array

    def close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()


def bytes_of(array: NDArray[Any]) -> memoryview:
    """A contiguous array's memory. `array.data` fails on the types of ml_dtypes."""
    return array.reshape(-1).view(np.uint8).data


COPY_BYTES = 1 << 20

Job = Callable[[Reader], None]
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
    to = ""
    """The name of the type or the scheme that it gives, if it changes the values."""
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
    def run(self, start: int, reader: Reader, losses: Losses) -> Iterator[ResultBytes]:
        """Does the part that begins at `start`."""


class CopyStep(ConversionStep):
    def __init__(self, tensor: StoredTensor, reason: str) -> None:
        self.sources = self.results = (tensor,)
        self.parts = range(0, tensor.size, COPY_BYTES)
        self.note = shared(f"kept: {reason}")

    def run(self, start: int, reader: Reader, losses: Losses) -> Iterator[ResultBytes]:
        (tensor,) = self.sources
        data = reader.part(tensor, start, reader.buffer("input", COPY_BYTES))
        yield ResultBytes(tensor.name, start, data)


class CastStep(ConversionStep):
    def __init__(self, tensor: StoredTensor, options: CastOptions) -> None:
        self.sources: Sequence[StoredTensor] = (tensor,)
        self.results = (Tensor.of(tensor.name, options.to, tensor.shape),)
        self.parts = range(0, math.prod(tensor.shape), PART_VALUES)
        self.to, self._options = options.to.name, options

    def run(self, start: int, reader: Reader, losses: Losses) -> Iterator[ResultBytes]:
        (tensor,) = self.sources
        source = FORMATS[tensor.type]
        caster = reader.caster(source, tensor.swapped, self._options)
        data = reader.part(tensor, start * source.size, caster.input)
        offset = start * self._options.to.size
        yield ResultBytes(tensor.name, offset, caster.cast(len(data), losses))


class DropStep(ConversionStep):
    def __init__(self, tensor: StoredTensor, reason: str) -> None:
        self.sources, self.results, self.parts = (tensor,), (), range(0)
        self.note = shared(f"left out: {reason}")

    def run(self, start: int, reader: Reader, losses: Losses) -> Iterator[ResultBytes]:
        return iter(())


# These choose the experts, by differences that are small beside their values.
_ROUTER_BIAS = re.compile(
    r"(.*[._])?((correction|experts?|balanc\w*|rout(er|ing)\w*|gating)[._](\w+\.)?bias(es)?"
    r"|gate(\.wg)?[._]bias|e_score_correction)"
)


def plain_step(
    tensor: StoredTensor, recipe: ModelRecipe, is_model_narrow: bool = False
) -> ConversionStep:
    """The step for a tensor that means something on its own, and is to have a float type."""
    reason = _reason_to_keep(tensor, recipe, is_model_narrow)
    return CopyStep(tensor, reason) if reason else CastStep(tensor, recipe.cast_for(tensor))


def _reason_to_keep(tensor: Tensor, recipe: ModelRecipe, is_model_narrow: bool) -> str | None:
    source, to = tensor.float_format, recipe.cast_for(tensor).to
    if not source:
        return "its type"
    if recipe.keeps(tensor):
        return "--keep"
    if source is to:
        has_values_to_clamp = recipe.saturate and to.has_infinity
        return None if has_values_to_clamp else "no change"
    if to.size == 1 and len(tensor.shape) < 2:
        # Biases and norms are small, and 8 bits would ruin them.
        return "under 2 dimensions"
    if to.size <= 2 and to.fraction_bits < source.fraction_bits:
        rule = recipe.rule_for(tensor)
        # A pattern such as `*.mlp.*` matches a router's bias only by the way.
        if _ROUTER_BIAS.fullmatch(tensor.name) and not (rule and "bias" in rule.pattern):
            return "a router's bias"
        if is_model_narrow and source.size > 2 and not rule:
            return "the model keeps it wide"
    return None


_MEMORY_OF_ALL_THREADS = 112 << 20
_LEAST_MEMORY_OF_A_THREAD = 3 << 20
# Smaller parts are mostly work for the interpreter, at which threads only hinder each other.
_LEAST_SHARED_PART_BYTES = 64 << 10


def run_jobs(jobs: Iterable[Job], readers: Sequence[Reader]) -> None:
    """Does them on a thread for each reader, the caller's first. An error or a signal stops all."""
    pending, lock, stopped = iter(jobs), threading.Lock(), threading.Event()

    def work(reader: Reader) -> None:
        try:
            while not stopped.is_set():
                with lock:
                    job = next(pending, None)
                if job is None:
                    return
                job(reader)
                if reader is readers[0]:
                    stop_if_signalled()
        finally:
            stopped.set()

    with ThreadPoolExecutor(len(readers)) as pool:
        helpers = [pool.submit(work, reader) for reader in readers[1:]]
        work(readers[0])
    for helper in helpers:
        helper.result()


def is_worth_sharing(steps: Sequence[ConversionStep]) -> bool:
    parts = sum(len(step.parts) for step in steps)
    size = sum(step.sources[0].size for step in steps)
    return parts > 1 and size >= parts * _LEAST_SHARED_PART_BYTES


@contextmanager
def readers_for(
    steps: Iterable[ConversionStep], advance: Callable[[int], object]
) -> Iterator[list[Reader]]:
    """One for each thread: as many as there are cores, or as there is memory for."""
    cores = get_num_threads()
    memory = _LEAST_MEMORY_OF_A_THREAD + max((step.memory for step in steps), default=0)
    count = max(1, min(cores, _MEMORY_OF_ALL_THREADS // memory))
    with ExitStack() as stack:
        # A part stays in one core's cache from its reading to its writing, so no kernel shares it.
        set_num_threads(1)
        stack.callback(set_num_threads, cores)
        yield [stack.enter_context(closing(Reader(advance))) for _ in range(count)]

"""The arguments that say which part of which random stream a sampler draws from."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from lanewise.formats import FORMATS
from lanewise.kernels.descriptions import Sample
from lanewise.kernels.layout import Layout
from lanewise.kernels.sampling.sampler import Sampler
from lanewise.ops.arguments import integer
from lanewise.ops.declaration import PerCallArguments, Words
from lanewise.runtime.libraries.numpy import is_swapped

Seed: TypeAlias = (
    "int | np.random.Generator | np.random.BitGenerator | np.random.SeedSequence | None"
)


@dataclass(frozen=True)
class Tile:
    """Says that a result is the block at `origin` of a larger one of shape `frame`.

    Both have one entry for each axis of the result, those of `samples` included.
    """

    origin: tuple[int, ...]
    frame: tuple[int, ...]

    def __init__(self, origin: int | Sequence[int], frame: int | Sequence[int]) -> None:
        object.__setattr__(self, "origin", shape_of(origin, "origin"))
        object.__setattr__(self, "frame", shape_of(frame, "frame"))
        if len(self.origin) != len(self.frame):
            raise ValueError(f"origin={origin!r} and frame={frame!r} must have the same length")


def shape_of(value: Any, argument: str) -> tuple[int, ...]:
    many = isinstance(value, tuple | list | range) or np.ndim(value) == 1
    return tuple(integer(extent, argument, 0) for extent in (value if many else [value]))


def sample_of(sampler: Sampler, samples: Any, tile: Any, dtype: object, *inputs: Layout) -> Sample:
    """Checks the arguments that every sampler has."""
    for name, layout in zip(sampler.names, inputs, strict=True):
        if layout.format.kind == "complex":
            raise TypeError(f"{name} has type {layout.format}, but it must be real")
    sample = Sample(sampler, shape_of(samples, "samples"), swapped=is_swapped(dtype))
    if tile is None:
        return sample
    if not isinstance(tile, Tile):
        raise TypeError(f"tile={tile!r} must be a lanewise.Tile or None")
    shape = sample.outputs(*inputs)[0].shape
    axes = zip(tile.origin, shape, tile.frame, strict=False)
    if len(tile.frame) != len(shape) or any(start + n > whole for start, n, whole in axes):
        raise ValueError(f"tile={tile!r} must hold the result, whose shape is {shape}")
    return replace(sample, origin=tile.origin, frame=tile.frame)


def _words_for(sample: Sample, outputs: tuple[Layout, ...]) -> Words:
    (result,) = outputs
    first, steps = sample.indexing(result.shape)
    last = first + sum((n - 1) * step for n, step in zip(result.shape, steps, strict=True))
    last = last if result.size else 0
    offsets = 2**64 - last

    def words(seed: Any, stream: Any, offset: Any) -> tuple[int, int, int]:
        # Plain integers are the usual case, and a call on a few rates takes only microseconds.
        are_plain = type(seed) is type(stream) is type(offset) is int
        if are_plain and 0 <= seed < 2**64 and 0 <= stream < 2**32 and 0 <= offset < offsets:
            return seed, stream, offset
        return _words(last, seed, stream, offset)

    return words


def _words(last: int, seed: Any, stream: Any, offset: Any) -> tuple[int, int, int]:
    """`last` is the last element's position. A Generator is advanced only if all else is well."""
    stream = integer(stream, "stream", 0, 2**32 - 1)
    offset = integer(offset, "offset", 0, 2**64 - 1)
    if (offset + last) >> 64:
        raise ValueError(
            f"offset={offset} puts the last element at index {offset + last}, past 2**64 - 1"
        )
    return _seed_from(seed), stream, offset


def _seed_from(source: Any) -> int:
    if source is None:
        return int.from_bytes(os.urandom(8))
    if hasattr(source, "__index__") and not np.ndim(source):
        return integer(source, "seed", 0, 2**64 - 1)
    random = np.random
    if isinstance(source, random.Generator | random.BitGenerator | random.SeedSequence):
        # As in NumPy, a SeedSequence gives the same numbers every time, and the others advance.
        return seeds_of(random.default_rng(source).bit_generator)()
    raise TypeError(
        f"seed={source!r} must be an integer, None, or a Generator, BitGenerator or SeedSequence "
        "of numpy.random"
    )


def seeds_of(bits: np.random.BitGenerator) -> Callable[[], int]:
    """The function that gives its next 64 bits."""
    if type(bits) is np.random.PCG64:
        return bits.random_raw  # They are the same numbers, in a twentieth of the time.
    generator = np.random.Generator(bits)
    return lambda: int(generator.integers(2**64, dtype="uint64"))


SEEDING = PerCallArguments(
    {"seed": FORMATS["uint64"], "stream": FORMATS["uint32"], "offset": FORMATS["uint64"]},
    _words_for,
)

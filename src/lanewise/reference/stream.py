"""The random words that Philox gives to each index."""

from __future__ import annotations

import math
import operator
import secrets
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from lanewise.reference.bits import Array

_WORD = (1 << 32) - 1
_BLOCK = 1 << 14


class TileLike(Protocol):
    @property
    def origin(self) -> Sequence[int]: ...
    @property
    def frame(self) -> Sequence[int]: ...


def philox(counter: Sequence[Any], key: Sequence[int]) -> Array:
    """Philox4x32-10. The counter's four words broadcast; the result's are its first axis."""
    a, b, c, d = np.broadcast_arrays(*(np.asarray(word, np.uint64) for word in counter))
    first, second = map(int, key)
    for _ in range(10):
        p, q = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = (q >> 32) ^ b ^ first, q & _WORD, (p >> 32) ^ d ^ second, p & _WORD
        first, second = (first + 0x9E3779B9) & _WORD, (second + 0xBB67AE85) & _WORD
    return np.array([a, b, c, d], np.uint32)


def uniform_bits(seed: int, stream: int, indices: object, halves: Sequence[int] = (0, 1)) -> Array:
    """2^32·hi + lo at each index, as uint64; u = (that + 1/2) / 2^64.

    `halves` gives the third word of the counter for hi and for lo.
    """
    index = np.asarray(indices, np.uint64)
    flat, key = index.reshape(-1), (int(seed) & _WORD, int(seed) >> 32)
    result = np.zeros(flat.shape, np.uint64)
    for start in range(0, flat.size, _BLOCK):
        part = slice(start, start + _BLOCK)
        block, word = flat[part] >> 2, (flat[part] & 3).astype(np.intp)
        for half in halves:
            words = philox((block & _WORD, block >> 32, half, stream), key)
            result[part] = (result[part] << 32) | words[word, np.arange(word.size)]
    return result.reshape(index.shape)


def positions(shape: Sequence[int], offset: int = 0, tile: TileLike | None = None) -> Array:
    """The uint64 index of each element of a result."""
    origin, frame = ([0] * len(shape), shape) if tile is None else (tile.origin, tile.frame)
    if not len(origin) == len(frame) == len(shape) or any(
        not 0 <= start <= whole - n for start, n, whole in zip(origin, shape, frame, strict=True)
    ):
        raise ValueError(f"tile={tile!r} does not hold a result of shape {tuple(shape)}")
    offset = _bounded("offset", offset, 64)
    index = np.zeros(shape, np.uint64)
    if index.size == 0:
        return index
    steps = [math.prod(map(int, frame[axis + 1 :])) for axis in range(len(shape))]
    first = offset + sum(int(start) * step for start, step in zip(origin, steps, strict=True))
    last = first + sum((n - 1) * step for n, step in zip(shape, steps, strict=True))
    if last >> 64:
        raise ValueError(f"offset={offset} puts an element at index {last}, past 2**64 - 1")
    for along, step in zip(np.indices(shape, np.uint64, sparse=True), steps, strict=True):
        index += along * np.uint64(step % (1 << 64))
    index += np.uint64(first)
    return index


class Places(NamedTuple):
    """The part of the random stream that a result is drawn from."""

    seed: int
    stream: int
    indices: Array

    @staticmethod
    def of(
        parameters: Sequence[Array],
        samples: int | Sequence[int] = (),
        seed: int | np.random.Generator | None = None,
        stream: int = 0,
        offset: int = 0,
        tile: TileLike | None = None,
    ) -> Places:
        shape = (*np.broadcast_shapes(samples), *np.broadcast_shapes(*map(np.shape, parameters)))
        return Places(*_checked_key(seed, stream), positions(shape, offset, tile))

    def bits(self, halves: Sequence[int]) -> Array:
        return uniform_bits(*self, halves)


def _checked_key(seed: int | np.random.Generator | None, stream: int) -> tuple[int, int]:
    """The seed and the stream as integers."""
    if isinstance(seed, np.random.Generator):
        seed = int(seed.integers(2**64, dtype="uint64"))
    seed = secrets.randbits(64) if seed is None else _bounded("seed", seed, 64)
    return seed, _bounded("stream", stream, 32)


def _bounded(name: str, value: int, bits: int) -> int:
    if not 0 <= operator.index(value) < (1 << bits):
        raise ValueError(f"{name}={value!r} must be in [0, 2**{bits})")
    return operator.index(value)

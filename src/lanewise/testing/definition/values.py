"""Test data of each kind, for any format."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.random import Generator

from lanewise.formats import FORMATS, Format, format_of
from lanewise.peers.base import Array
from lanewise.reference import codes, from_codes
from lanewise.testing.definition.cases import Case, CaseLayout, Sweep
from lanewise.testing.definition.expected import parts, widen

Shape = int | tuple[int, ...]

FLOATS = tuple(FORMATS[name] for name in ("float32", "float16", "bfloat16", "float64"))

_TILES = (16, 32, 64, 128)
LENGTHS = tuple(
    sorted(
        {*range(1, 41), 1023, 1024, 1025}
        | {tile * times + step for tile in _TILES for times in (1, 2, 3, 4) for step in (-1, 0, 1)}
    )
)
"""Every length to 40, then those below, at and above the multiples of each tile."""

FEW_LENGTHS = (1, 2, 3, 8, 17, 64, 131)
LARGE_LENGTHS = (2049, 4095, 4096, 4097, 8193, 16_385, 65_536, 65_537, 270_001)

STRIDED = (
    CaseLayout("rows", "rows"),
    CaseLayout("rows", "dense"),
    CaseLayout("dense", "rows"),
    CaseLayout("stepped", "dense"),
    CaseLayout("dense", "stepped"),
    CaseLayout("reversed", "dense"),
    CaseLayout("transposed", "dense"),
    CaseLayout("transposed", "not given"),
    CaseLayout("misaligned", "misaligned"),
)


def lengths(sweep: Sweep) -> Sequence[int]:
    if sweep.is_shared:
        return (127, 128, 129, 255, 256, 257)
    return FEW_LENGTHS if sweep.is_peer else LENGTHS


def large_lengths(sweep: Sweep) -> Sequence[int]:
    return (4096, 65_537) if sweep.is_peer else sweep.share(LARGE_LENGTHS, 0)


def strided(format: Format) -> Iterator[CaseLayout]:
    yield from STRIDED
    if format.size > 1 and hasattr(np, format.name):
        yield CaseLayout("swapped", "dense")


def smallest_normal(format: Format) -> float:
    return math.ldexp(1.0, 1 - format.part.bias)


def make(values: Any, format: Format) -> Array:
    return np.asarray(values).astype(format.dtype)


def ordinary(rng: Generator, shape: Shape, format: Format) -> Array:
    """Floats of both signs between 1/4 and 8; integers from their whole range."""
    if format.kind == "complex":
        real, imaginary = (ordinary(rng, shape, format.part) for _ in range(2))
        return make(real + 1j * imaginary, format)
    if format.kind == "float":
        magnitude = rng.uniform(max(0.25, smallest_normal(format)), min(8, format.max_value), shape)
        return make(magnitude * rng.choice((-1, 1), shape), format)
    integers = rng.integers(format.lowest, format.highest, shape, format.dtype, endpoint=True)
    return np.asarray(integers)


def negative(rng: Generator, shape: Shape, format: Format) -> Array:
    """Values below zero, or the lowest values of an unsigned type."""
    if format.kind == "float":
        return make(-np.abs(ordinary(rng, shape, format)), format)
    highest = -1 if format.kind == "int" else min(1, format.highest - 1)
    return np.asarray(rng.integers(format.lowest, highest, shape, format.dtype, endpoint=True))


def signed(rng: Generator, magnitudes: Array, format: Format) -> Array:
    """Floats from the codes of their magnitudes, with random signs."""
    signs = rng.integers(0, 2, magnitudes.shape, np.uint64) * np.uint64(format.sign_bit)
    return from_codes(magnitudes.astype(np.uint64) | signs, format)


def wide(rng: Generator, shape: Shape, format: Format) -> Array:
    """Normal floats with every exponent equally likely."""
    magnitudes = rng.integers(1 << format.fraction_bits, format.max_code, shape, endpoint=True)
    return signed(rng, magnitudes, format)


def subnormal(rng: Generator, shape: Shape, format: Format) -> Array:
    fractions = rng.integers(1, 1 << format.fraction_bits, shape)
    shifts = rng.integers(0, format.fraction_bits, shape)
    return signed(rng, np.maximum(fractions >> shifts, 1), format)


def close(rng: Generator, shape: Shape, format: Format) -> Array:
    """Values that differ only in their last bits, which a narrower type would merge."""
    top = format.highest - 8 if format.is_integer else int(codes(make(1.5, format)))
    return from_codes(np.uint64(top) + rng.integers(0, 8, shape, np.uint64), format)


def nans(format: Format) -> Array:
    """Quiet and signalling NaNs of both signs, with the least and the greatest payload."""
    if not format.has_infinity:
        return make([np.nan, -np.nan], format)
    infinity = format.max_code + 1
    signs = np.array([0, format.sign_bit], np.uint64)
    magnitudes = [infinity | (1 << (format.fraction_bits - 1)), infinity | 1, format.sign_bit - 1]
    return from_codes(np.bitwise_or.outer(np.array(magnitudes, np.uint64), signs).ravel(), format)


def sprinkled(rng: Generator, array: Array, specials: Any, share: float = 0.2) -> Array:
    """A copy with a share of its elements, and at least one, replaced by `specials`."""
    result = array.copy()
    places = rng.permutation(array.size)[: max(1, int(share * array.size))]
    pool = np.asarray(specials, array.dtype)
    result.reshape(-1)[places] = pool[rng.integers(0, pool.size, places.size)]
    return result


def specials(rng: Generator, shape: Shape, format: Format) -> Iterator[tuple[str, Array]]:
    """For each check of special values, data that holds that kind and no other."""
    if format.kind != "uint":
        yield "negative", negative(rng, shape, format)
    if format.kind != "float":
        return
    plain = ordinary(rng, shape, format)
    yield "nan", sprinkled(rng, plain, nans(format), 0.05)
    yield "infinity", sprinkled(rng, plain, [np.inf, -np.inf], 0.1)
    yield "zeros", sprinkled(rng, negative(rng, shape, format), [0.0, -0.0], 0.6)
    yield "subnormals", subnormal(rng, shape, format)


def crossed(cases: Iterable[Case], sweep: Sweep) -> Iterator[Case]:
    """The cases, and then each kind of special value in the largest plain one of each rank.

    A kernel may have another path for those, which the special values of short rows never take.
    """
    hosts: dict[int, Case] = {}
    for case in cases:
        yield case
        x = case.call.arrays[0]
        if case.is_plain and hosts.get(x.ndim, case).size <= case.size and x.size:
            hosts[x.ndim] = case
    rng, format = sweep.generator("crossed"), sweep.format
    for host in hosts.values() if format.kind == "float" else ():
        x = host.call.arrays[0]
        lone = "nan", sprinkled(rng, x, nans(format), share=0)
        for check, array in (*specials(rng, x.shape, format), lone):
            yield replace(host.with_array(0, array), check=check)


def flushed(array: Array) -> Array:
    """A copy with every subnormal replaced by the zero of its sign."""
    result, format = array.copy(), format_of(array.dtype)
    if format.part.kind == "float":
        for part in parts(result):
            wide = widen(part)
            np.copyto(part, make(wide * 0, format.part), where=abs(wide) < smallest_normal(format))
    return result

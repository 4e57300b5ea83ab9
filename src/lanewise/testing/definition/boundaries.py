"""The inputs on which a cast from one format to another is most likely to go wrong."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from numpy.random import Generator

from lanewise import reference
from lanewise.formats import Format
from lanewise.peers.base import Array
from lanewise.testing.definition import values
from lanewise.testing.definition.expected import Mask, widen

_SAMPLES = 256


def harmless(rng: Generator, shape: values.Shape, source: Format, target: Format) -> Array:
    """Values well inside the normal range of both formats."""
    if source.kind == "complex":
        real, imaginary = (harmless(rng, shape, source.part, target) for _ in range(2))
        return _complex(source, real, imaginary)
    if source.kind == "bool":
        return values.ordinary(rng, shape, source)
    floats = [each for each in (source, target.part) if each.kind == "float"]
    low = max([1 if source.is_integer else 0.25, *map(values.smallest_normal, floats)])
    high = min([100, *(each.max_value for each in floats)])
    signs = [1] if "uint" in (source.kind, target.kind) else [-1, 1]
    signs += [0] if target.kind == "bool" else []
    return values.make(rng.uniform(low, high, shape) * rng.choice(signs, shape), source)


def by_check(rng: Generator, source: Format, target: Format) -> Iterator[tuple[str, Array]]:
    """The hard values, sorted into the check that each belongs to."""
    pool = _pool(rng, source.part, target.part)
    for check, belongs in _classes(pool, source.part, target.part):
        chosen, pool_size = pool[belongs], int(belongs.sum())
        if pool_size:
            # Repeating the values makes each one meet both the vector loop and the tail.
            chosen = np.resize(rng.permutation(chosen), max(pool_size, 131))
            if source.kind == "complex":
                ones = np.ones_like(chosen)
                imaginary = np.where(rng.random(chosen.size) < 0.5, rng.permutation(chosen), ones)
                chosen = _complex(source, chosen, imaginary)
            yield check, chosen


def beyond(x: Array, target: Format) -> Mask:
    """Where a value lies outside the target's finite range."""
    wide = widen(x)
    if target.is_integer:
        return np.asarray((wide < target.lowest) | (wide > target.highest) | (wide >= 2.0**64))
    return np.asarray(np.abs(wide) > (target.max_value if target.kind == "float" else np.inf))


def _complex(format: Format, real: Array, imaginary: Array) -> Array:
    result = np.empty(real.shape, format.dtype)
    result.real, result.imag = real, imaginary
    return result


def _classes(pool: Array, source: Format, target: Format) -> Iterator[tuple[str, Mask]]:
    magnitude = np.abs(widen(pool))
    normals = [values.smallest_normal(each) for each in (source, target) if each.kind == "float"]
    left = np.ones(pool.shape, bool)
    for check, belongs in (
        ("nan", np.isnan(magnitude)),
        ("infinity", np.isinf(magnitude)),
        ("zeros", (magnitude == 0) & (source.kind == "float")),
        ("subnormals", (magnitude < max(normals, default=0)) & (source.kind == "float")),
        ("range", beyond(pool, target) | ((target.kind != "float") & (magnitude >= 2**31 - 1))),
        ("rounding", left),
    ):
        yield check, left & belongs
        left = left & ~belongs


def _pool(rng: Generator, source: Format, target: Format) -> Array:
    if source.kind == "bool":
        return np.array([False, True])
    if source.size <= 2:
        count = 2 * source.sign_bit if source.kind == "float" else 1 << (8 * source.size)
        return reference.from_codes(np.arange(count), source)
    if source.is_integer:
        return _integers(rng, source, target)
    marks = reference.cast(_marks(rng, target), source)
    steps = np.array([-1, 0, 1]).astype(np.uint64)
    near = np.add.outer(reference.codes(marks).astype(np.uint64), steps).ravel()
    edges = [0, 1, 1 << source.fraction_bits, source.max_code, source.max_code + 1]
    magnitudes = np.concatenate([near, np.array(edges, np.uint64)]) & np.uint64(source.sign_bit - 1)
    both_signs = np.concatenate([magnitudes, magnitudes | np.uint64(source.sign_bit)])
    drawn = [draw(rng, _SAMPLES, source) for draw in (values.wide, values.subnormal)]
    return np.concatenate([reference.from_codes(both_signs, source), *drawn, values.nans(source)])


def _marks(rng: Generator, target: Format) -> Array:
    """Values of the target and the midpoints above them, as positive float64s."""
    if target.kind != "float" or target.size == 8:
        whole = np.concatenate([np.arange(9), 2.0 ** np.arange(66), 2.0 ** np.arange(66) - 1])
        whole = np.concatenate([whole, np.floor(2 ** rng.uniform(0, 53, _SAMPLES))])
        return np.concatenate([whole, whole + 0.5])
    first_normal, last = 1 << target.fraction_bits, target.max_code
    edges = [0, 1, 2, first_normal - 1, first_normal, last - 1]
    drawn = [rng.integers(0, limit, _SAMPLES) for limit in (last, first_normal)]
    codes = np.arange(last) if target.size == 1 else np.concatenate([edges, *drawn])
    below, above = (widen(reference.from_codes(codes + step, target)) for step in (0, 1))
    gap = above[codes == last - 1][0] - below[codes == last - 1][0]
    past = target.max_value + gap * np.array([0, 0.5, 1, 2])
    return np.concatenate([below, (below + above) / 2, past])


def _integers(rng: Generator, source: Format, target: Format) -> Array:
    width = 8 * source.size
    marks = [0, *(1 << bit for bit in range(width + 1))]
    if target.kind == "float":
        kept = target.fraction_bits + 1
        marks.append(int(min(target.max_value, source.highest)))
        for dropped in range(1, width - kept + 1):
            tops = [*rng.integers(1 << (kept - 1), 1 << kept, 6).tolist(), (1 << kept) - 1]
            marks += [(2 * top + 1) << (dropped - 1) for top in tops]
    near = {sign * mark + step for mark in marks for step in (-1, 0, 1) for sign in (-1, 1)}
    fitting = sorted(value for value in near if source.lowest <= value <= source.highest)
    return np.concatenate([np.array(fitting, source.dtype), values.ordinary(rng, _SAMPLES, source)])

"""A search of an elementwise reference for the inputs at which its result takes a step.

Ties, thresholds and the edges of overflow are a few values among billions, so random inputs miss
them. Bisection finds them without knowing what the function is.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from lanewise.formats import Format, format_of
from lanewise.peers.base import Array
from lanewise.reference import codes, from_codes
from lanewise.testing.definition import values
from lanewise.testing.definition.expected import Mask, widen

Function = Callable[[Array], Array]

_NEIGHBOURS = (-2, -1, 0, 1, 2, 3)


def around_steps(
    random: Generator, function: Function, shape: tuple[int, ...], format: Format
) -> list[Array]:
    """Inputs of `shape`, whose elements lie on both sides of the steps that were found.

    `function` gives the rounded result. Each element is searched on its own, so a step may depend
    on the other arguments.
    """
    label = _labeller(random, function, shape, format)
    # The first search starts from every magnitude, to learn where the steps lie.
    usual = values.make(2 ** random.uniform(-12, 12, shape) * random.choice((-1, 1), shape), format)
    start = np.where(random.random(shape) < 0.75, usual, values.wide(random, shape, format))
    first, is_found = _bisect(random, label, start, values.wide(random, shape, format))
    if not is_found.any():
        return []
    # The second is spread evenly over that stretch, where the first favours small magnitudes.
    low, high = widen(first)[is_found].min(), widen(first)[is_found].max()
    shares = random.uniform(-0.05, 1.05, shape)
    ends = (_between(low, high, shares + step, format) for step in (-0.02, 0.02))
    second, _ = _bisect(random, label, *ends)
    return [shifted(found, step) for found in (first, second) for step in _NEIGHBOURS]


def shifted(x: Array, steps: int) -> Array:
    """The finite floats that lie `steps` places above those of `x`."""
    format = format_of(x.dtype)
    return _from_ranks((_ranks(x) + steps).clip(-format.max_code, format.max_code), format)


def _between(low: float, high: float, shares: Array, format: Format) -> Array:
    points = np.nan_to_num(low * (1 - shares) + high * shares)
    return values.make(points.clip(-format.max_value, format.max_value), format)


def _labeller(
    random: Generator, function: Function, shape: tuple[int, ...], format: Format
) -> Function:
    """A function whose value changes at the steps that are worth finding.

    A smooth result changes at every input, so only a change of its sign or exponent counts.
    """
    x = values.ordinary(random, shape, format)
    result = function(x)
    is_flat = codes(result) == codes(function(shifted(x, 4)))
    produced = format_of(result.dtype)
    ignored_bits = 0 if is_flat.mean() > 0.75 else produced.fraction_bits
    return lambda x: codes(function(x)) >> ignored_bits


def _bisect(random: Generator, label: Function, one: Array, other: Array) -> tuple[Array, Mask]:
    """Where the labels of two inputs differ, the last value before a step between them."""
    format = format_of(one.dtype)
    low, high = np.minimum(_ranks(one), _ranks(other)), np.maximum(_ranks(one), _ranks(other))
    at_low, at_high = label(_from_ranks(low, format)), label(_from_ranks(high, format))
    for _ in range(8 * format.size):
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        at_middle = label(_from_ranks(middle, format))
        # Where both halves hold a step, a coin decides.
        prefers_upper = random.random(low.shape) < 0.5
        goes_up = (at_middle == at_low) | ((at_middle != at_high) & prefers_upper)
        low, at_low = np.where(goes_up, middle, low), np.where(goes_up, at_middle, at_low)
        high, at_high = np.where(goes_up, high, middle), np.where(goes_up, at_high, at_middle)
    return _from_ranks(low, format), np.asarray(at_low != at_high)


def _ranks(x: Array) -> Array:
    """Integers in the order of the floats, with 1 between neighbours."""
    sign_bit = format_of(x.dtype).sign_bit
    magnitudes = (codes(x) & (sign_bit - 1)).astype(np.int64)
    return np.where(codes(x) & sign_bit, -magnitudes, magnitudes)


def _from_ranks(ranks: Array, format: Format) -> Array:
    signs = np.where(ranks < 0, np.uint64(format.sign_bit), np.uint64(0))
    return from_codes(np.abs(ranks).astype(np.uint64) | signs, format)

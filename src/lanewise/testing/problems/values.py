"""Harder values for a problem's inputs and weights, with the structure that its own ones have."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from scipy.special import expit, softmax

from lanewise.formats import format_of
from lanewise.peers.base import Array

Shape = tuple[int, ...]


@dataclass(frozen=True)
class ValueKind:
    check: str
    draw: Callable[[Generator, Shape], Array]
    is_essential: bool = False
    """Whether a problem of real size gets it too."""
    needs_float32: bool = False


def _normal(scale: float = 1.0, mean: float = 0.0) -> Callable[[Generator, Shape], Array]:
    return lambda random, shape: random.normal(mean, scale, shape)


def _negative(random: Generator, shape: Shape) -> Array:
    return np.asarray(-0.5 - 2 * np.abs(random.normal(size=shape)))


def _tied(random: Generator, shape: Shape) -> Array:
    return np.asarray(random.integers(-6, 7, shape) / 2)


def _constant(random: Generator, shape: Shape) -> Array:
    return np.full(shape, random.uniform(0.3, 0.9))


def _sparse(random: Generator, shape: Shape) -> Array:
    """A sum of few terms has a tight bound, however long its axis."""
    share = min(0.25, 3 / max(shape, default=1) ** 0.5)
    return np.asarray(random.normal(size=shape) * (random.random(shape) < share))


def _peaked(random: Generator, shape: Shape) -> Array:
    """The ends of each axis stand out, so that a reduction cannot drop them unseen."""
    x = np.asarray(random.normal(size=shape))
    for axis, length in enumerate(shape):
        rows = np.moveaxis(x, axis, -1)
        for end in (0, -1):
            rows[..., end] += random.choice((-8, 0, 8), rows.shape[:-1]) * (1 + length / 4096)
    return x


def _uneven(random: Generator, shape: Shape) -> Array:
    """Each row of the batch has a scale and a level of its own."""
    each_row = shape[:1] + (1,) * (len(shape) - 1)
    x = random.normal(size=shape) + 4 * random.normal(size=each_row)
    return np.asarray(x * 10 ** random.uniform(-2, 2, each_row))


def _every_size(random: Generator, shape: Shape) -> Array:
    return np.asarray(random.choice((-1, 1), shape) * 10 ** random.uniform(-4, 2, shape))


WITH_OTHER_WEIGHTS = ValueKind("weights", _normal())
AT_OTHER_SHAPES = (ValueKind("shapes", _peaked), ValueKind("shapes", _negative))
KINDS = (
    ValueKind("sizes", _normal(), is_essential=True),
    ValueKind("sizes", _normal(5)),
    ValueKind("negative", _negative, is_essential=True),
    ValueKind("precision", _sparse, is_essential=True),
    ValueKind("precision", _normal(0.02, 1)),
    ValueKind("dominant", _peaked, is_essential=True),
    ValueKind("rounding", _tied),
    ValueKind("range", _normal(100), is_essential=True),
    ValueKind("range", _normal(3e4), needs_float32=True),
    ValueKind("range", _normal(0.03)),
    ValueKind("range", _normal(1e-3), is_essential=True),
    ValueKind("range", _normal(1e-6), needs_float32=True),
    ValueKind("range", _every_size),
    ValueKind("shifts", _uneven),
    ValueKind("shifts", _normal(1, 30)),
    ValueKind("shifts", _normal(1, -200)),
    ValueKind("shifts", _normal(1, 1000), is_essential=True),
    ValueKind("shifts", _normal(1, -2e4), needs_float32=True),
    ValueKind("cancellation", _constant),
    ValueKind("all-zero", lambda random, shape: np.zeros(shape)),
)


def inputs(kind: ValueKind, random: Generator, own: Sequence[Array]) -> Iterator[list[Array]]:
    """Inputs of this kind, and then tamer forms for a reference whose domain they leave."""
    drawn = [kind.draw(random, each.shape) if is_free(each) else None for each in own]
    # A loss takes the logarithm of its first input, but its targets may still be zero.
    for first, rest in (
        (np.asarray, np.asarray),
        (np.abs, np.abs),
        (expit, np.abs),
        (expit, expit),
    ):
        yield [
            model if x is None else _like(model, (rest if number else first)(x))
            for number, (model, x) in enumerate(zip(own, drawn, strict=True))
        ]


def close_inputs(random: Generator, own: Sequence[Array]) -> list[Array] | None:
    """Inputs of one shape that nearly agree, as a good prediction and its target do."""
    alike = [is_free(each) and each.shape == own[0].shape for each in own]
    if sum(alike) < 2:
        return None
    shared = random.normal(size=own[0].shape)
    return [
        _like(each, shared + random.normal(0, 1e-2, each.shape)) if is_alike else each
        for each, is_alike in zip(own, alike, strict=True)
    ]


def is_free(own: Array) -> bool:
    """Whether any numbers may stand here. Indices, labels and masks are left as they are."""
    if format_of(own.dtype).kind != "float" or not own.size:
        return False
    x = own.reshape(-1)[:: max(1, own.size // 4099)].astype(np.float64)
    is_whole = (x == x.round()) | (np.abs(x) > 1e4)
    return bool(np.isfinite(x).all() and not is_whole.all())


def _like(own: Array, x: Array) -> Array:
    """With whatever an answer may rely on in `own`: symmetry, a triangle, rows that sum to 1."""
    if _is_symmetric(own):
        x = np.triu(x) + np.triu(x, 1).mT
    for side in _empty_triangles(own):
        x = np.where(side, 0, x)
    if _is_distribution(own):
        is_possible = (x != 0) | (x == 0).all(-1, keepdims=True)
        x = softmax(np.where(is_possible, x.clip(x.max() - 60, None), -np.inf), -1)
    return np.asarray(x).astype(own.dtype)


def keeps_structure(own: Array, x: Array) -> bool:
    return (
        (not _is_symmetric(own) or _is_symmetric(x))
        and len(_empty_triangles(x)) >= len(_empty_triangles(own))
        and (not _is_distribution(own) or _is_distribution(x))
    )


def _is_symmetric(x: Array) -> bool:
    return x.ndim > 1 and x.shape[-1] == x.shape[-2] > 1 and bool((x == x.mT).all())


def _empty_triangles(x: Array) -> list[Array]:
    if x.ndim < 2 or min(x.shape[-2:]) < 2:
        return []
    everywhere = np.ones(x.shape[-2:], bool)
    sides = ((np.triu, 1, x[..., 0, 1:]), (np.tril, -1, x[..., 1:, 0]))
    masks = (side(everywhere, offset) for side, offset, edge in sides if not edge.any())
    return [mask for mask in masks if not x[..., mask].any()]


def _is_distribution(x: Array) -> bool:
    if format_of(x.dtype).kind != "float" or not x.ndim or x.shape[-1] < 2 or (x < 0).any():
        return False
    return np.allclose(x.sum(-1, dtype=np.float64), 1, atol=1e-4 if x.itemsize > 2 else 1e-2)


def perturbed(random: Generator, weights: Mapping[str, Array], shift: float = 0.0) -> list[Array]:
    """Weights as training leaves them: no ones or zeros, and both signs. Biases get `shift`."""
    arrays = []
    for name, own in weights.items():
        x = own.astype(np.float64)
        if name.endswith("running_var"):
            x = x * 2 ** random.normal(size=x.shape)
        else:
            x = x + random.normal(size=x.shape) * (x.std() or max(np.abs(x).max(), 0.5))
        arrays.append(np.asarray(x + shift * name.endswith("bias")).astype(own.dtype))
    return arrays


def negated(weights: Mapping[str, Array], arrays: Sequence[Array]) -> list[Array]:
    """So that each weight is tried with both signs, even one that is a single number."""
    pairs = zip(weights, arrays, strict=True)
    return [x if name.endswith("running_var") else np.asarray(-x) for name, x in pairs]

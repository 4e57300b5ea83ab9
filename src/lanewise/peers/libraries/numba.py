"""Numba, as a peer for fused functions and samplers: each is written out as loops."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numba
import numpy as np

from lanewise.peers import Choice, pipelines
from lanewise.peers.arguments import DrawArguments
from lanewise.peers.arrays import KINDS
from lanewise.peers.base import Array, Call, Prepared
from lanewise.peers.everyday import EVERYDAY
from lanewise.peers.libraries import numba_loops
from lanewise.peers.library import Peer, Ways, lacks, offers, then


class NumbaPeer(Peer):
    name = "numba"
    refusals = (numba.TypingError, NotImplementedError)

    def __init__(self, choice: Choice) -> None:
        self.version = numba.__version__
        self._is_parallel = (choice.threads or 1) > 1
        if self._is_parallel:
            numba.set_num_threads(choice.threads)

    @offers(*EVERYDAY)
    def everyday(self, call: Call) -> Ways:
        loops = getattr(numba_loops, EVERYDAY[call.operator].__name__)
        yield Prepared(partial(loops, *call.arrays, *call.options.values()), KINDS["numpy"].collect)

    @offers(pipelines.CAMERA)
    def camera(self, call: Call) -> Ways:
        height, width = call.arrays[0].shape
        out = np.empty((height // 2, width // 2), np.uint16)
        yield from self._compiled(_camera, call, out, np.float32(call.options["gain"]))

    @offers(pipelines.GATED)
    def gated(self, call: Call) -> Ways:
        lacks(axes=call.arrays[0].ndim != 1)
        yield from self._compiled(_gated, call, np.empty_like(call.arrays[0]))

    @offers(pipelines.AFFINE)
    def affine(self, call: Call) -> Ways:
        (x,) = call.arrays
        lacks(axes=x.ndim != 1)
        numbers = (np.float32(call.options[name]) for name in ("scale", "shift"))
        yield from self._compiled(_affine, call, np.empty(x.shape, np.uint8), *numbers)

    @offers(pipelines.PRELU_POOL)
    def prelu_pool(self, call: Call) -> Ways:
        """Numba has no float16, so it is spared the cast, which is made after the timing."""
        size, padding = call.options["size"], call.options["padding"]
        batch, channels, *space = call.arrays[0].shape
        shape = batch, channels, *((extent + 2 * padding - size) // 2 + 1 for extent in space)
        for way in self._compiled(_prelu_pool(size, padding), call, np.empty(shape, np.float32)):
            yield then(way, lambda y: y.astype(np.float16))

    @offers(DrawArguments, "binomial", "gamma")
    def draw(self, draw: DrawArguments) -> Ways:
        (first, second), loop = draw.parameters, _gamma
        if draw.operator == "binomial":
            lacks(dtype=draw.to.name != "int64", nan=np.isnan(first).any())
            first, loop = first.astype(np.int64), _binomial
        flat = [np.broadcast_to(x, draw.shape).flatten() for x in (first, second)]
        generator, out = np.random.default_rng(draw.seed), np.empty(flat[0].size, draw.to.dtype)
        yield Prepared(partial(loop, generator, *flat, out), lambda y: y.reshape(draw.shape))

    def _compiled(self, loops: Callable[..., Array], call: Call, out: Array, *numbers: Any) -> Ways:
        """Numba's own errors, such as for a division by zero, would stop it from vectorising."""
        lacks(dtype=call.arrays[0].dtype != np.float32)
        for fastmath in False, True:
            options = {"fastmath": fastmath, "parallel": self._is_parallel, "error_model": "numpy"}
            compiled = numba.njit(loops, **options)
            yield Prepared(partial(compiled, *call.arrays, *numbers, out), np.asarray)


@numba.njit  # type: ignore[untyped-decorator]
def _binomial(generator: Any, n: Array, p: Array, out: Array) -> Array:
    for i in range(out.size):
        out[i] = generator.binomial(n[i], p[i])
    return out


@numba.njit  # type: ignore[untyped-decorator]
def _gamma(generator: Any, shape: Array, scale: Array, out: Array) -> Array:
    for i in range(out.size):
        out[i] = generator.gamma(shape[i], scale[i])
    return out


def _camera(photons: Array, dark: Array, gain: Any, out: Array) -> Array:
    for row in numba.prange(out.shape[0]):
        for column in range(out.shape[1]):
            total = 0.0
            for i in range(2 * row, 2 * row + 2):
                for j in range(2 * column, 2 * column + 2):
                    electrons = np.random.poisson(photons[i, j] * 0.8 + dark[i, j])
                    volts = np.random.normal(electrons * gain + 100, 2.5)
                    total += np.rint(min(max(volts, 0), 4095))
            out[row, column] = total
    return out


def _gated(gate: Array, x: Array, out: Array) -> Array:
    for i in numba.prange(out.size):
        out[i] = gate[i] / (np.float32(1) + np.exp(-gate[i])) * x[i]
    return out


def _affine(x: Array, scale: Any, shift: Any, out: Array) -> Array:
    for i in numba.prange(out.size):
        out[i] = np.int32(min(max(x[i] * scale + shift, np.float32(0)), np.float32(255)))
    return out


def _prelu_pool(size: int, padding: int) -> Callable[..., Array]:
    """Numba compiles what a closure holds as constants, and so unrolls the window."""

    def loops(x: Array, slope: Array, out: Array) -> Array:
        batch, channels, height, width = x.shape
        for plane in numba.prange(batch * channels):
            image, channel = plane // channels, plane % channels
            cells, results, factor = x[image, channel], out[image, channel], slope[channel]
            for row in range(results.shape[0]):
                for column in range(results.shape[1]):
                    greatest = np.float32(-np.inf)
                    for i in range(2 * row - padding, 2 * row - padding + size):
                        for j in range(2 * column - padding, 2 * column - padding + size):
                            if padding == 0 or (0 <= i < height and 0 <= j < width):
                                cell = cells[i, j]
                                greatest = max(greatest, cell * factor if cell < 0 else cell)
                    results[row, column] = greatest
        return out

    return loops

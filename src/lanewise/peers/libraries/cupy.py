"""CuPy: NumPy's adapter on device arrays, with a fused kernel where NumPy needs several passes."""

from __future__ import annotations

from functools import partial

import cupy

from lanewise.peers import Choice
from lanewise.peers.arguments import PreluArguments
from lanewise.peers.base import Prepared
from lanewise.peers.libraries.numpy import NumPyPeer
from lanewise.peers.library import Ways, offers


class CuPyPeer(NumPyPeer):
    name = "cupy"
    device = "cuda"
    xp = cupy

    def __init__(self, choice: Choice) -> None:
        if not cupy.is_available():
            raise ValueError("CuPy finds no CUDA device")
        super().__init__(choice)

    @offers(PreluArguments)
    def prelu(self, prelu: PreluArguments) -> Ways:
        yield from super().prelu(prelu)
        if prelu.low is None and prelu.high is None:
            kernel = cupy.ElementwiseKernel(
                "T x, T w", "T y", "y = x < T(0) ? T(x * w) : x", "prelu"
            )
            x, slope = self._wrap(prelu.x), self._wrap(prelu.slope)
            yield Prepared(partial(kernel, x, slope, cupy.empty_like(x)), self._collect)

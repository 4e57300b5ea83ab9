"""numexpr, as a peer for the fused functions that are elementwise."""

from __future__ import annotations

from functools import partial
from typing import Any

import numexpr
import numpy as np

from lanewise.peers import Choice, pipelines
from lanewise.peers.base import Array, Call, Prepared
from lanewise.peers.library import Peer, Ways, lacks, offers


class NumExprPeer(Peer):
    name = "numexpr"
    refusals = (TypeError, ValueError, NotImplementedError)

    def __init__(self, choice: Choice) -> None:
        self.version = numexpr.__version__
        if choice.threads is not None:
            numexpr.set_num_threads(choice.threads)

    @offers(pipelines.GATED)
    def gated(self, call: Call) -> Ways:
        gate, x = call.arrays
        yield _evaluating("gate / (1 + exp(-gate)) * x", np.empty_like(x), gate=gate, x=x)

    @offers(pipelines.AFFINE)
    def affine(self, call: Call) -> Ways:
        (x,) = call.arrays
        numbers = {name: x.dtype.type(value) for name, value in call.options.items()}
        y = "(x * scale + shift)"
        out = np.empty(x.shape, np.uint8)
        yield _evaluating(f"where({y} < 0, 0, where({y} > 255, 255, {y}))", out, x=x, **numbers)


def _evaluating(expression: str, out: Array, **values: Any) -> Prepared:
    lacks(dtype=values["x"].dtype not in (np.float32, np.float64))
    return Prepared(
        partial(numexpr.evaluate, expression, values, out=out, casting="unsafe"), np.asarray
    )

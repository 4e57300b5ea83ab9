"""The rules that keep noise from repeating by accident. They hold for any operator with a seed.

A draw with no seed, or with a Generator, must be new at each run, so nothing may keep its seed.
Two seeded draws of one fused function must not use the same random numbers.
"""

from __future__ import annotations

import operator
import os
import sys
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lanewise.ops.declaration import CheckedCall
from lanewise.runtime.backend import backend_of
from lanewise.runtime.libraries import library_of, package_of
from lanewise.runtime.selection import target_for

GRAPH_SEED: ContextVar[int | None] = ContextVar("graph_seed", default=None)
"""The seed that a PyTorch graph has drawn for the node that is running."""


@dataclass(frozen=True)
class SharedSeed:
    """A seed whose noise several draws of one fused function share on purpose."""

    seed: int

    def __index__(self) -> int:
        return operator.index(self.seed)


def is_fresh(seed: Any) -> bool:
    """Whether it stands for other noise each time that it is used."""
    if seed is None or type(seed) is int:
        return seed is None
    # Naming these types imports numpy.random, which is slow, and no instance exists before that.
    return "numpy.random" in sys.modules and isinstance(
        seed, np.random.Generator | np.random.BitGenerator
    )


def fresh_seed(seed: Any, inputs: Sequence[Any]) -> Any:
    """A new seed in place of None, or else the Generator. It refuses if the seed would be kept."""
    packages = [package_of(type(array)) for array in inputs]  # type: ignore[arg-type]
    drawn = GRAPH_SEED.get()
    if keeper := (drawn is None and tracer_in_use()) or _capturer(inputs, packages):
        raise TypeError(
            f"{keeper} would keep the noise of seed={seed!r}, and repeat it at every run. "
            f"{_ADVICE[keeper]}, or give an integer seed if the noise is meant to stay the same"
        )
    if seed is not None or drawn is not None:
        return drawn if seed is None else seed
    return int(torch_seed()) if "torch" in packages else int.from_bytes(os.urandom(8))


def torch_seed() -> Any:
    """A tensor from PyTorch's generator, which `manual_seed` sets and `checkpoint` restores."""
    import torch

    return torch.randint(2**63 - 1, (), device="cpu")


_ADVICE = {
    "A PyTorch graph": "Give the call a tensor, as in lw.normal(torch.zeros(()), samples=...)",
    "A PyTorch trace": "Use torch.export or torch.compile",
    "A JAX trace": "Call it through jax.experimental.io_callback",
    "A CUDA graph": "Draw outside the graph, into an `out` that the graph reads",
}


def tracer_in_use() -> str | None:
    """What is recording this thread's code, and takes any array that it makes for a constant."""
    # While another thread is importing one of these, its module is not yet complete.
    if hasattr(torch := sys.modules.get("torch"), "compiler") and torch:
        if torch._C._is_tracing():
            return "A PyTorch trace"
        keys = torch._C._TorchDispatchModeKey
        if torch._C._len_torch_dispatch_stack() and any(
            map(torch._C._get_dispatch_mode, (keys.FAKE, keys.PROXY))
        ):
            return "A PyTorch graph"
    is_eager = getattr(sys.modules.get("jax._src.core"), "trace_state_clean", None)
    return None if is_eager is None or is_eager() else "A JAX trace"


def _capturer(inputs: Sequence[Any], packages: Sequence[str]) -> str | None:
    for array, package in zip(inputs, packages, strict=True):
        if package == "cupy" or (package == "torch" and array.is_cuda):
            view = library_of(array).view(array, "an input")
            return (
                "A CUDA graph" if backend_of(target_for(view.device)).is_capturing(view) else None
            )
    return None


class TracedDraw(NamedTuple):
    """One call of an operator that draws noise, in a fused function."""

    name: str
    place: str
    """The user's file and line."""
    checked: CheckedCall
    arguments: dict[str, Any]
    """Its seed, stream and offset."""
    slots: Sequence[tuple[int, int]]
    """Pairs of a place among the trace's words, and which of the draw's words goes there."""

    def overlaps(self, other: TracedDraw) -> bool:
        """Whether the two have an index in common."""
        (frame, box), (other_frame, other_box) = self._box(), other._box()
        if (frame, self.arguments["offset"]) != (other_frame, other.arguments["offset"]):
            box, other_box = [self._span()], [other._span()]
        pairs = zip(box, other_box, strict=True)
        return all(max(a.start, b.start) < min(a.stop, b.stop) for a, b in pairs)

    def _box(self) -> tuple[tuple[int, ...], list[range]]:
        """The shape in which its indices count, and the part of it that is drawn."""
        sample: Any = self.checked.description
        shape = self.checked.outputs[0].shape
        if sample.frame:
            pairs = zip(sample.origin, shape, strict=True)
            return sample.frame, [range(start, start + extent) for start, extent in pairs]
        return shape, list(map(range, shape))

    def _span(self) -> range:
        """From its first index to its last."""
        first = last = 0
        for extent, part in zip(*self._box(), strict=True):
            if not part:
                return range(0)
            first, last = first * extent + part[0], last * extent + part[-1]
        offset = operator.index(self.arguments["offset"])
        return range(offset + first, offset + last + 1)


class Noise:
    """The draws of one run of a fused function."""

    def __init__(self, defers: bool) -> None:
        """With `defers`, the run advances no Generator, so it can be dropped or repeated."""
        self._defers = defers
        self.draws: list[TracedDraw] = []
        self.fresh: list[TracedDraw] = []
        """All the draws, and those that must be new at each run."""
        self.deferred: list[TracedDraw] = []
        """Those of them whose words are still to be drawn."""
        self.seeded: dict[tuple[Any, ...], list[TracedDraw]] = {}
        """Those that must not share their noise, by operator, seed and stream."""

    def words_of(self, draw: TracedDraw, is_shared: bool) -> tuple[int, ...]:
        """Adds a draw. Raises `TypeError` if it would repeat the noise of an earlier one."""
        seed, *others = draw.arguments.values()
        is_deferred = seed is None or (self._defers and is_fresh(seed))
        words = draw.checked.words(0 if is_deferred else seed, *others)
        if not words:
            return words  # With these options the operator draws nothing.
        self.draws.append(draw)
        if is_fresh(seed):
            self.fresh.append(draw)
            self.deferred += [draw] * is_deferred
        elif not is_shared:
            # Each operator has random numbers of its own, whatever the seed and the stream.
            same_stream = self.seeded.setdefault((draw.name, *words[:2]), [])
            if earlier := next(filter(draw.overlaps, same_stream), None):
                raise TypeError(
                    f"{draw.place}: this {draw.name} would repeat the noise of the one at "
                    f"{earlier.place}, since both have seed={words[0]} and stream={words[1]}; give "
                    "each its own stream, or write seed=lw.SharedSeed(seed) to share it on purpose"
                )
            same_stream.append(draw)
        return words

    @property
    def seed(self) -> Any:
        """The seed of the function as a whole: None or a Generator if a draw has one, else 0."""
        if not self.fresh:
            return 0
        seeds = [draw.arguments["seed"] for draw in self.fresh]
        return None if any(seed is None for seed in seeds) else seeds[0]

    def filled(self, words: Sequence[int], seed: Any) -> tuple[int, ...]:
        """The trace's words for one call. Its unseeded draws count up from `seed`."""
        if not self.deferred:
            return tuple(words)
        filled = list(words)
        for count, draw in enumerate(self.deferred):
            own, *others = draw.arguments.values()
            drawn = draw.checked.words((seed + count) % 2**64 if own is None else own, *others)
            for place, number in draw.slots:
                filled[place] = drawn[number]
        return tuple(filled)

"""Inputs of real size that repeat a few distinct rows, so that only those need a bound.

The answer gets a whole batch, in which each row is a copy of one of the few, in a random order.
Every copy of an output row is then judged, by way of the least and the greatest among them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

# The elements that are copied at a time.
_CHUNK = 1 << 24


@dataclass(frozen=True)
class Folding:
    inputs: tuple[int, ...]
    """The input tensors whose first axis is the batch."""
    outputs: tuple[bool, ...]
    """Whether each output has the batch as its first axis."""
    is_coupled: bool
    """Whether rows affect each other through means over the batch, as in a loss or batch norm."""
    batch: int = 0
    distinct: int = 0

    @property
    def order(self) -> Tensor:
        """For each row of the batch, the distinct row that it is a copy of."""
        random = torch.Generator().manual_seed(self.batch)
        return torch.randperm(self.batch, generator=random) % self.distinct

    def unfolded(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return _picked(tensors, self.inputs, self.order)

    def folded(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        """The least of the copies in every output, and then the greatest."""
        if len(outputs) != len(self.outputs):
            return list(outputs)
        ends = [
            self.extremes(each) if has_batch else (each, each)
            for each, has_batch in zip(outputs, self.outputs, strict=True)
        ]
        return [end for side in zip(*ends, strict=True) for end in side]

    def extremes(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if x.shape[:1] != (self.batch,):
            raise ValueError(f"its result has shape {tuple(x.shape)}, for a batch of {self.batch}")
        order, rows = self.order.to(x.device), max(1, _CHUNK // max(1, x[0].numel()))
        low = x[order.argsort()[torch.searchsorted(order.sort().values, order.unique())]]
        high = low.clone()
        for row in range(self.distinct):
            for copies in (order == row).nonzero()[:, 0].split(rows):
                part = x[copies]
                low[row] = torch.minimum(low[row], part.amin(0))
                high[row] = torch.maximum(high[row], part.amax(0))
        return low, high


def _picked(tensors: Sequence[Tensor], which: Sequence[int], rows: Tensor) -> list[Tensor]:
    return [x[rows.to(x.device)] if n in which else x for n, x in enumerate(tensors)]


def find(
    function: Callable[[Sequence[Tensor]], list[Tensor]],
    tensors: Sequence[Tensor],
    which: tuple[int, ...],
) -> Folding | None:
    """The folding over these inputs that experiment on a small float64 function bears out."""
    batch = tensors[which[0]].shape[0]
    random = torch.Generator().manual_seed(0)
    uneven = torch.randint(batch, (batch + 3,), generator=random)
    even = torch.randperm(3 * batch, generator=random) % batch
    plain = function(tensors)
    for is_coupled, rows in enumerate((uneven, even) if batch > 1 else ()):
        try:
            results = function(_picked(tensors, which, rows))
        except (RuntimeError, ValueError, IndexError, AssertionError):
            return None
        has_batch = tuple(a.shape != b.shape for a, b in zip(plain, results, strict=True))
        is_alike = (
            (not moves or len(a) == batch) and _agree(a[rows] if moves else a, b)
            for a, b, moves in zip(plain, results, has_batch, strict=True)
        )
        if all(is_alike):
            return Folding(which, has_batch, bool(is_coupled))
    return None


def _agree(a: Tensor, b: Tensor) -> bool:
    return bool(a.shape == b.shape and a.allclose(b, rtol=1e-9, atol=1e-12, equal_nan=True))

"""How much error one step adds, as a standard deviation. docs/bounds.md derives each formula."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

SIGMAS = 6
"""An output passes within this many standard deviations."""

SINGLE = 2.0**-24
"""The unit roundoff of float32, in which every type's functions and products are evaluated."""

UNIFORM = 1 / math.sqrt(3)
"""The standard deviation of an error that is spread evenly over -1 to 1."""

# No kernel adds more terms than this into one accumulator. One that did would lose most of them.
_LONGEST_CHAIN = 1 << 19
# Up to this many terms, the allowance for independent errors covers the worst case too.
_SHORT_SUM = 48
_MOST_SAMPLES = 2048


def unit(dtype: torch.dtype) -> float:
    """The greatest relative error of one rounding."""
    return float(torch.finfo(dtype).eps) / 2


def least_kept(dtype: torch.dtype) -> float:
    """The least magnitude that survives. Hardware flushes subnormals, except those of float16."""
    info = torch.finfo(dtype)
    return float(info.tiny * info.eps if dtype == torch.float16 else info.tiny)


@dataclass(frozen=True)
class Likeness:
    """How alike the terms of a sum are. Like terms are rounded alike, so their errors add up."""

    equal: Tensor | float = 0.0
    """The chance that two of the terms are equal."""
    near: Tensor | float = 0.0
    """The chance that two differ by less than the last place of the sum."""
    lost: Tensor | float = 0.0
    """The mean loss to terms that lie wholly below that last place, as a share of it."""

    @classmethod
    def of(cls, rows: Tensor, roundoff: float, repeats: int = 1) -> Likeness:
        """Measured along the last axis, which is kept with length 1."""
        length = rows.shape[-1]
        if length * repeats <= _SHORT_SUM or length < 2:
            return cls()
        # A sample of 4√n terms holds 8n pairs, which is enough to see a chance of 1/n.
        count = min(length, 4 * math.isqrt(length), _MOST_SAMPLES)
        random = torch.Generator().manual_seed(length)
        is_short = length < 1 << 16
        places = (
            torch.randperm(length, generator=random)[:count]
            if is_short
            else torch.randint(length // count, (count,), generator=random)
            + torch.arange(count) * (length // count)
        )
        terms = rows[..., places].double().abs().contiguous().sort().values
        is_term = terms > 0
        present = is_term.sum(-1, keepdim=True).double().clamp(min=2)
        width = roundoff * (present * (length * repeats / count)).clamp(max=_LONGEST_CHAIN)

        def chance(within: Tensor | float) -> Tensor:
            later = torch.searchsorted(terms, terms * (1 + within), right=True)
            pairs = ((later - torch.arange(1, count + 1)) * is_term).sum(-1, keepdim=True)
            return 2 * pairs / (present * (present - 1))

        shares = (terms * present / (width * terms.sum(-1, keepdim=True))).nan_to_num(0.0)
        lost = (shares * (shares < 1)).sum(-1, keepdim=True) / present
        return cls(chance(4 * SINGLE), chance(width), lost)

    def times(self, other: Likeness) -> Likeness:
        """That of the products. Two are alike if both factors are, and tiny if either is."""
        return Likeness(self.equal * other.equal, self.near * other.near, self.lost + other.lost)

    @property
    def coherence(self) -> Tensor:
        """From 0, if the errors are independent, to 1, if they all have one sign."""
        return torch.as_tensor(self.equal**0.5 + self.near + 2 * self.lost).clamp(max=1)


def of_sum(total: Tensor, magnitude: Tensor, count: Tensor, coherence: Tensor, u: float) -> Tensor:
    """The error of adding `count` terms in any order, where `magnitude` is Σ|term|."""
    # No partial sum is greater than that of all the terms of one sign.
    greatest = (magnitude + total.abs()).mul_(u / 2)
    chain = count.clamp(max=_LONGEST_CHAIN)
    return greatest * ((chain + 2) * UNIFORM**2 + (chain * coherence / 8) ** 2).sqrt_()

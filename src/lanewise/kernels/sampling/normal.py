"""Normal draws: the quantile of a uniform, scaled and shifted.

The quantile z of u is 2u - 1 times a smooth function of v = 4u(1 - u), which is the same for both
tails. A rational function of √v covers all but the far tails, and needs no logarithm. A polynomial
in √(-log v) covers the rest.
"""

from __future__ import annotations

from lanewise.kernels.access import storage_type
from lanewise.kernels.coefficients import NORMAL_DENOMINATOR, NORMAL_NUMERATOR, NORMAL_TAIL
from lanewise.kernels.elementary import log_of_normal, polynomial
from lanewise.kernels.sampling.elementary import polynomials
from lanewise.kernels.sampling.philox import NORMAL, Key, word_at
from lanewise.kernels.sampling.sampler import Batch, FloatSampler
from lanewise.lang import (
    I32,
    U32,
    Lanes,
    Type,
    sqrt,
    where,
)

# Within this many high words of either end, u is less than 2^-14 from 0 or 1. Anywhere else, the
# low word moves z by under an eighth of the error that float32 is allowed, so that type ignores it.
_TAIL_WORDS = 1 << 18


class Normal(FloatSampler):
    """mean + std·z, where all three and each step are rounded to the result's type."""

    names = ("mean", "std")

    def draw(self, batch: Batch) -> None:
        (mean, std), type = batch.parameters, storage_type(self.result)
        words = [batch.words(kind) for kind in NORMAL[: type.size // 4]]
        for _ in batch.tiles(prefetch=True):
            z = central_quantile(type, *(each.value for each in words))
            batch.finish(mean.value + std.value * z, is_in_tail(words[0].value))

    def settle(self, key: Key[Lanes], index: Lanes, *parameters: Lanes) -> Lanes:
        mean, std = parameters
        return mean + std * tail_quantile(mean.type, *(word_at(key, index, n) for n in NORMAL))


def is_in_tail(high: Lanes) -> Lanes:
    return (high + _TAIL_WORDS) < 2 * _TAIL_WORDS


def central_quantile(type: Type, high: Lanes, low: Lanes | None = None) -> Lanes:
    centred, v = _arguments(type, high, low)
    above, below = polynomials(sqrt(v), NORMAL_NUMERATOR[type.bits], NORMAL_DENOMINATOR[type.bits])
    return centred * above / below


def tail_quantile(type: Type, high: Lanes, low: Lanes) -> Lanes:
    centred, v = _arguments(type, high, low)
    return centred * polynomial(sqrt(-log_of_normal(v)) - 4.5, NORMAL_TAIL[type.bits])


def _arguments(type: Type, high: Lanes, low: Lanes | None) -> tuple[Lanes, Lanes]:
    """2u - 1 and v. Without its low word, u is the middle of the range that is left open."""
    # Flipping every bit turns u into 1 - u, which keeps the upper tail as precise as the lower.
    flip = high.view(I32) >> 31
    whole = (high.view(I32) ^ flip).to(type)
    fraction = 0.5 if low is None else ((low ^ flip.view(U32)).to(type) + 0.5) * 2.0**-32
    both_tails = (whole + fraction) * 2.0**-31
    centred = where(flip < 0, 1 - both_tails, both_tails - 1)
    return centred, both_tails * (2 - both_tails)

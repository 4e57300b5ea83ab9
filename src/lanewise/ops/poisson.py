"""`poisson`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

from lanewise.formats import format_of
from lanewise.kernels.descriptions import Sample
from lanewise.kernels.sampling.poisson import Poisson
from lanewise.ops.arguments import Array, choice, real_array
from lanewise.ops.registry import declare
from lanewise.ops.seeding import SEEDING, Seed, Tile, in_tile, shape_of
from lanewise.runtime.libraries.numpy import is_swapped


@declare("rate", per_call=SEEDING, shape_options=("samples", "tile"), from_number=real_array)
def poisson(
    rate: Array,
    *,
    samples: int | Sequence[int] = (),
    seed: Seed = None,
    stream: int = 0,
    offset: int = 0,
    tile: Tile | None = None,
    dtype: object = "int64",
    invalid: Literal["raise", "mark"] = "raise",
    out: Any = None,
) -> Sample:
    """Calls that share `seed` and `stream` share their noise: give each frame its own `stream`.

    Draws Poisson counts of shape `samples + rate.shape`, for rates from 0 to 2^62. A count is
    the exact quantile of a uniform that depends only on the seed, the stream and the element's
    index, which is `offset` plus its row-major position in the result, or in the frame of `tile`.

    `seed` is an int below 2^64, a NumPy Generator or SeedSequence to draw one from, or None.
    Counts saturate in `dtype`. A negative, NaN, infinite or too large rate is a ValueError;
    `invalid="mark"` stores NaN or -1 for it instead.
    """
    if rate.format.kind == "complex":
        raise TypeError(f"rate has type {rate.format}, but it must be real")
    format, leading = format_of(dtype), shape_of(samples, "samples")
    marks = choice(invalid, "invalid", ("raise", "mark")) == "mark"
    if marks and format.kind != "int" and not format.part.has_nan:
        raise ValueError(f"invalid='mark' needs a dtype that has NaN or -1, not {format}")
    sample = Sample(Poisson((rate.format,), format, marks), leading, swapped=is_swapped(dtype))
    return in_tile(sample, tile, rate)

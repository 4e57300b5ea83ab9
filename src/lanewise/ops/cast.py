"""`cast`."""

from __future__ import annotations

from typing import Any, Literal

from lanewise.formats import ROUNDINGS, Rounding, format_of
from lanewise.kernels.cast import Cast
from lanewise.kernels.descriptions import Map, Sample
from lanewise.kernels.sampling.stochastic import StochasticCast, StochasticRounding
from lanewise.ops.arguments import Array, choice, flag
from lanewise.ops.declaration import SpecialCase
from lanewise.ops.registry import declare
from lanewise.ops.seeding import SEEDING, Seed, Tile, sample_of
from lanewise.runtime.libraries.numpy import is_swapped

_ROUNDINGS: tuple[Any, ...] = (*ROUNDINGS, "stochastic")


@declare("x", per_call=SEEDING, shape_options=("tile",), is_listed=False)
def stochastic_cast(
    x: Array,
    dtype: object,
    *,
    rounding: Literal["stochastic"] = "stochastic",
    saturate: bool = False,
    truncate: bool = False,
    seed: Seed = None,
    stream: int = 0,
    offset: int = 0,
    tile: Tile | None = None,
    out: Any = None,
) -> Sample:
    """An operator of its own, so that other casts have no seed to check or to export."""
    format = format_of(dtype)
    if format.kind in ("bool", "complex"):
        raise TypeError(f"rounding='stochastic' needs a float or integer dtype, not {format}")
    if flag(truncate, "truncate"):
        raise ValueError("truncate=True would clear the bits that rounding='stochastic' weighs")
    body = StochasticCast(x.format, format, flag(saturate, "saturate"))
    return sample_of(StochasticRounding(body), (), tile, dtype, x)


# To users, in their C code and in messages, it is still `cast`.
vars(stochastic_cast)["declaration"].name = "cast"


@declare(
    "x",
    shape_options=("seed", "stream", "offset", "tile"),
    special_case=SpecialCase("rounding", "stochastic", stochastic_cast),
)
def cast(
    x: Array,
    dtype: object,
    *,
    rounding: Rounding | Literal["stochastic"] | None = None,
    saturate: bool = False,
    truncate: bool = False,
    seed: Seed = None,
    stream: int = 0,
    offset: int = 0,
    tile: Tile | None = None,
    out: Any = None,
) -> Map:
    """`x` as another type, each exact value rounded once.

    `rounding` defaults to "nearest_even" for a float and "toward_zero" for an integer. A float
    that an integer type cannot hold is clamped, and NaN gives 0. `saturate` also clamps where a
    float would overflow or an integer would wrap. `truncate` first clears the significand bits
    that a float target lacks, as TensorFlow's Truncate does.

    "stochastic" picks between a value's two neighbours in proportion to nearness, so it has no
    bias. `seed`, `stream`, `offset` and `tile` are for that alone, and are those of `poisson`.
    """
    if seed is not None or tile is not None or stream != 0 or offset != 0:
        raise ValueError("seed, stream, offset and tile are only for rounding='stochastic'")
    format = format_of(dtype)
    if rounding is None:
        rounding = "toward_zero" if format.is_integer else "nearest_even"
    body = Cast(
        x.format,
        format,
        choice(rounding, "rounding", _ROUNDINGS),
        flag(saturate, "saturate"),
        flag(truncate, "truncate"),
    )
    return Map(body, (format,), swapped=is_swapped(dtype))

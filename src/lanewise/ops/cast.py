"""`cast`, and the scalar arguments that other operators cast to their arrays' type."""

from __future__ import annotations

import sys
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lanewise.formats import ROUNDINGS, Format, Rounding, format_of
from lanewise.kernels.cast import Cast
from lanewise.kernels.descriptions import Map, Sample
from lanewise.kernels.sampling.stochastic import StochasticCast, StochasticRounding
from lanewise.ops.arguments import Array, choice, flag
from lanewise.ops.declaration import SpecialCase
from lanewise.ops.registry import declare
from lanewise.ops.seeding import SEEDING, Seed, Tile, sample_of
from lanewise.runtime.libraries.numpy import is_swapped
from lanewise.runtime.selection import best_cpu_target, use_target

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


class Scalar(NamedTuple):
    """It is kept as bits, so that flush-to-zero cannot change it."""

    dtype: np.dtype[Any]
    data: bytes

    @staticmethod
    def of(value: Any, argument: str) -> Scalar:
        try:
            array = np.asanyarray(value)
        except ValueError:
            array = np.empty(0)
        if array.size != 1 or array.dtype.kind in "OSUcmM":
            raise TypeError(f"{argument}={value!r} must be one real number of at most 64 bits")
        return Scalar(array.dtype, array.tobytes())

    def __repr__(self) -> str:
        return repr(self._array().item())

    def bits_as(self, format: Format, argument: str) -> int:
        """Its bits once cast to `format`, which must reach that far if it is not a float."""
        format_of(self.dtype, f"{argument}.dtype")
        value = self._array().item()
        if format.kind != "float" and not format.lowest - 1 < value < format.highest + 1:
            raise ValueError(f"{argument}={self!r} does not fit the type {format}")
        with use_target(best_cpu_target().name):
            return int.from_bytes(cast(self._array(), format).tobytes(), sys.byteorder)

    def _array(self) -> NDArray[Any]:
        return np.frombuffer(self.data, self.dtype)


def float_order(bits: int, format: Format) -> int | None:
    """An integer that compares as the float with these bits does, or None for NaN."""
    magnitude = bits & (format.sign_bit - 1)
    if magnitude > format.max_code + 1:
        return None
    return -magnitude if bits & format.sign_bit else magnitude

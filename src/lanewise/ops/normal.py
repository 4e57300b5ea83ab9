"""`normal`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lanewise.formats import Format, format_of
from lanewise.kernels.descriptions import Sample
from lanewise.kernels.layout import Layout
from lanewise.kernels.sampling.normal import Normal
from lanewise.ops.arguments import Array, real_array
from lanewise.ops.registry import declare
from lanewise.ops.seeding import SEEDING, Seed, Tile, in_tile, shape_of
from lanewise.runtime.libraries.numpy import is_swapped

# A Python number has no type of its own, so it has no say in the result's.
_NUMBERS = ("int", "float", "OpenNumber", "SymInt", "SymFloat")
_LIKE_FIRST, _LIKE_SECOND = "as the first parameter needs", "as the second parameter needs"


def _usual_dtype(first: Any, second: Any) -> str | None:
    if type(first).__name__ in _NUMBERS:
        return "float32" if type(second).__name__ in _NUMBERS else _LIKE_SECOND
    return _LIKE_FIRST if type(second).__name__ in _NUMBERS else None


def _float_result(dtype: object, first: Layout, second: Layout) -> Format:
    """By default it is float32, unless that cannot hold every value of a parameter's type."""
    deciding = {None: (first, second), _LIKE_FIRST: (first,), _LIKE_SECOND: (second,)}
    if isinstance(dtype, str | None) and dtype in deciding:
        is_wide = (x.format.size > (2 if x.format.is_integer else 4) for x in deciding[dtype])
        return format_of("float64" if any(is_wide) else "float32")
    format = format_of(dtype)
    if format.name not in ("float32", "float64"):
        raise TypeError(f"dtype={dtype!r} must be float32 or float64; cast the result for another")
    return format


@declare(
    "mean",
    "std",
    per_call=SEEDING,
    shape_options=("samples", "tile"),
    from_number=real_array,
    usual_dtype=_usual_dtype,
)
def normal(
    mean: Array = 0,
    std: Array = 1,
    *,
    samples: int | Sequence[int] = (),
    seed: Seed = None,
    stream: int = 0,
    offset: int = 0,
    tile: Tile | None = None,
    dtype: object = None,
    out: Any = None,
) -> Sample:
    """Calls that share `seed` and `stream` share their noise: give each frame its own `stream`.

    Draws `mean + std * z` in float32 or float64, with the shape `samples` and then that of `mean`
    and `std` broadcast together. z is the normal quantile of a uniform that depends only on the
    seed, the stream and the element's index, which is `offset` plus its row-major position in the
    result, or in the frame of `tile`. It is independent of `poisson` under the same seed.

    `dtype` defaults to float64 if a parameter is an array of float64 or of integers wider than 16
    bits, and else to float32.

    `seed` is an int below 2^64, a NumPy Generator or SeedSequence to draw one from, or None.
    """
    for name, layout in (("mean", mean), ("std", std)):
        if layout.format.kind == "complex":
            raise TypeError(f"{name} has type {layout.format}, but it must be real")
    format = _float_result(dtype, mean, std)
    sampler = Normal(mean.format, std.format, format)
    sample = Sample(sampler, shape_of(samples, "samples"), swapped=is_swapped(dtype))
    return in_tile(sample, tile, mean, std)

"""`poisson`, `binomial`, `normal`, `uniform` and `gamma`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from math import inf
from typing import Any, Literal

from numpy import ndarray

from lanewise.formats import Format, format_of
from lanewise.kernels.descriptions import Sample
from lanewise.kernels.layout import Layout
from lanewise.kernels.sampling.binomial import Binomial
from lanewise.kernels.sampling.continuous import Gamma, Normal, Uniform
from lanewise.kernels.sampling.counts import CountSampler
from lanewise.kernels.sampling.poisson import Poisson
from lanewise.kernels.sampling.sampler import FloatSampler
from lanewise.ops.arguments import Array, choice, real_array
from lanewise.ops.registry import declare
from lanewise.ops.seeding import SEEDING, Seed, Tile, sample_of

_LIKE_FIRST, _LIKE_SECOND = "as the first parameter needs", "as the second parameter needs"
# In a fused function or a PyTorch graph, these stand for Python's numbers.
_STAND_INS = frozenset({"OpenNumber", "SymInt", "SymFloat"})


def _usual_dtype(spread: Callable[[Any, Any], float], first: Any, second: Any) -> str | None:
    """A Python number has no type of its own, so it has no say in the result's."""
    one, other = type(first), type(second)
    is_first, is_second = one is float or one is int, other is float or other is int
    if is_first and is_second:
        _check_float32_holds(abs(first), spread(first, second))
    is_first = is_first or (one is not ndarray and one.__name__ in _STAND_INS)
    is_second = is_second or (other is not ndarray and other.__name__ in _STAND_INS)
    if is_first:
        return "float32" if is_second else _LIKE_SECOND
    return _LIKE_FIRST if is_second else None


def _check_float32_holds(magnitude: float, spread: float) -> None:
    """Two Python numbers give float32, whose steps must be finer than the noise."""
    if 0 < spread < inf and magnitude < inf:
        is_in_range = 2.0**-126 <= spread < 2.0**128 and magnitude < 2.0**128
        if not is_in_range or spread < magnitude * 2.0**-22:
            raise ValueError(
                f"float32, the default for Python numbers, cannot hold a spread of {spread} "
                f"at {magnitude}; pass dtype='float64'"
            )


_declare = partial(
    declare, per_call=SEEDING, shape_options=("samples", "tile"), from_number=real_array
)


@_declare("rate")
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
    return sample_of(_counts(Poisson, dtype, invalid, rate), samples, tile, dtype, rate)


@_declare("n", "p", axis_names=lambda options: [("size",)] * 2)
def binomial(
    n: Array,
    p: Array,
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

    Draws how many of `n` trials succeed, if each does with chance `p`. The two broadcast. `n` is a
    whole number from 0 to 2^53, of any real type, and `p` is from 0 to 1. A count is the exact
    quantile of a uniform. The other arguments are those of `poisson`.
    """
    return sample_of(_counts(Binomial, dtype, invalid, n, p), samples, tile, dtype, n, p)


@_declare("mean", "std", usual_dtype=partial(_usual_dtype, lambda mean, std: abs(std)))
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
    result, or in the frame of `tile`. It is independent of other distributions under the same seed.

    `dtype` defaults to float64 if a parameter is an array of float64 or of integers wider than 16
    bits, and else to float32.

    `seed` is an int below 2^64, a NumPy Generator or SeedSequence to draw one from, or None.
    """
    return sample_of(_floats(Normal, dtype, mean, std), samples, tile, dtype, mean, std)


@_declare("low", "high", usual_dtype=partial(_usual_dtype, lambda low, high: high - low))
def uniform(
    low: Array = 0,
    high: Array = 1,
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

    Draws evenly from `low` up to, but never reaching, `high`. Equal bounds give that value. It is a
    ValueError unless `high - low` is finite and at least 0. The other arguments are as in `normal`.
    """
    return sample_of(_floats(Uniform, dtype, low, high), samples, tile, dtype, low, high)


@_declare("shape", "scale", usual_dtype=partial(_usual_dtype, lambda shape, scale: 0))
def gamma(
    shape: Array,
    scale: Array = 1,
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

    Draws from the gamma distribution whose mean is `shape * scale`. A shape of 0 gives 0. A
    negative, NaN or infinite parameter is a ValueError. The other arguments are those of `normal`.
    """
    return sample_of(_floats(Gamma, dtype, shape, scale), samples, tile, dtype, shape, scale)


def _counts(
    kind: Callable[..., CountSampler], dtype: object, invalid: str, *parameters: Layout
) -> CountSampler:
    format = format_of(dtype)
    marks = choice(invalid, "invalid", ("raise", "mark")) == "mark"
    if marks and format.kind != "int" and not format.part.has_nan:
        raise ValueError(f"invalid='mark' needs a dtype that has NaN or -1, not {format}")
    return kind(tuple(x.format for x in parameters), format, marks)


def _floats(kind: Callable[..., FloatSampler], dtype: object, *parameters: Layout) -> FloatSampler:
    formats = tuple(x.format for x in parameters)
    return kind(formats, _float_result(dtype, formats))


def _float_result(dtype: object, formats: tuple[Format, ...]) -> Format:
    """By default it is float32, unless that cannot hold every value of a parameter's type."""
    deciding = {None: formats, _LIKE_FIRST: formats[:1], _LIKE_SECOND: formats[1:]}
    if isinstance(dtype, str | None) and dtype in deciding:
        is_wide = (format.size > (2 if format.is_integer else 4) for format in deciding[dtype])
        return format_of("float64" if any(is_wide) else "float32")
    format = format_of(dtype)
    if format.name not in ("float32", "float64"):
        raise TypeError(f"dtype={dtype!r} must be float32 or float64; cast the result for another")
    return format

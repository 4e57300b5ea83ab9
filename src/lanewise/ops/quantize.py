"""`quantize` and `dequantize`."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from lanewise.formats import FORMATS, Format, format_of
from lanewise.kernels.descriptions import Description
from lanewise.kernels.layout import Layout
from lanewise.kernels.quantize.codes import Decoder, Encoder
from lanewise.kernels.quantize.descriptions import Block, MeasuredBlock
from lanewise.ops.arguments import Array, check_type
from lanewise.ops.declaration import FlatCall
from lanewise.ops.registry import declare_structured
from lanewise.runtime.libraries.numpy import is_swapped
from lanewise.schemes import E8M0, GgufScheme, Quantized, Scheme, check_parts, scheme_of, shape_of
from lanewise.system.shield import IMPORT_LOCK

TYPES = [FORMATS[name] for name in ("float16", "bfloat16", "float32", "float64")]
PARTS = ("scales", "zero_points", "global_scale")
MOST_SEARCHED = 2**16
"""In a longer block, the float32 sums of the errors would be too coarse to tell scales apart."""

_NO_PARTS = dict.fromkeys(PARTS)
_FLOATS = [format for format in FORMATS.values() if format.kind == "float"]


def describe_quantize(
    x: Layout,
    scales: Layout | None = None,
    zero_points: Layout | None = None,
    global_scale: Layout | None = None,
    importance: Layout | None = None,
    *,
    scheme: Scheme | str,
    search: bool = False,
    out: Any = None,
) -> Description:
    scheme = scheme_of(scheme)
    check_type(x, "x", TYPES, "quantize")
    given = _checked_parts("quantize", scheme, x.shape, scales, zero_points, global_scale)
    if search:
        _check_search(scheme, x.shape, importance)
    if isinstance(scheme, GgufScheme):
        with IMPORT_LOCK:
            from lanewise.kernels.quantize.gguf import ToGguf
        return ToGguf(scheme, search)
    results = _result_parts(scheme, given)
    encoder = Encoder(
        scheme,
        x.format,
        scheme.scale_format,
        has_zero_points="zero_points" in results,
        global_scale=FORMATS["float32"] if "global_scale" in results else None,
        measured=scales is None,
    )
    return MeasuredBlock(encoder, given if importance is None else (*given, "importance"), search)


@declare_structured("x", optional=(*PARTS, "importance"), describe=describe_quantize)
def quantize(
    x: Array,
    scheme: Scheme | str,
    *,
    scales: Array | None = None,
    zero_points: Array | None = None,
    global_scale: Array | None = None,
    search: bool = False,
    importance: Array | None = None,
    out: Quantized | None = None,
) -> FlatCall:
    """`x` as a `Quantized`: a code for each element, and a scale for each block of them.

    A code is `x / step` in float32, rounded to nearest even, plus any zero point, and saturated.
    The scales are measured from `x` unless they are given, with one entry for each block or one
    for all. `zero_points` may go with given scales. `global_scale` takes the place of the one
    that NVFP4 measures, so that several arrays can share it.

    With `search`, each block tries several scales and keeps the one of least squared error.
    `importance` has one entry for each column, by which that column's errors are multiplied.
    GGUF's k-quants always search.
    """
    scheme = scheme_of(scheme)
    if scales is None and zero_points is not None:
        raise ValueError("zero_points can be given only together with scales")
    if search not in (True, False):
        raise TypeError(f"search={search!r} must be True or False")
    if isinstance(scheme, GgufScheme):
        given = dict(zip(PARTS, (scales, zero_points, global_scale), strict=True))
        check_parts(scheme, shape_of(x), **{name: () for name in given if given[name] is not None})
        search = search or scheme.sub_blocks > 1
    if search and scales is not None:
        raise ValueError("search=True chooses the scales, so scales cannot be given with it")
    if importance is not None and not search:
        raise ValueError("importance guides the search, so it needs search=True")
    given = _given_parts(scheme, scales, zero_points, global_scale)
    names, shape = _result_parts(scheme, tuple(given)), shape_of(x)
    arrays = None if out is None else _arrays_of(out, scheme, shape, names)
    wrap = partial(_quantized, scheme, shape, names)
    if importance is not None:
        given["importance"] = _as_array(importance, "importance", None)
    return FlatCall(
        {"x": x, **given}, {"scheme": _as_option(scheme), "search": bool(search)}, arrays, wrap
    )


def describe_dequantize(
    codes: Layout,
    scales: Layout | None = None,
    zero_points: Layout | None = None,
    global_scale: Layout | None = None,
    *,
    scheme: Scheme | str,
    padded: bool,
    dtype: object,
    out: Any = None,
) -> Description:
    scheme = scheme_of(scheme)
    check_type(codes, "codes", [scheme.code_format], "dequantize with this scheme")
    format = format_of(dtype)
    if format.kind == "complex":
        raise TypeError(f"dtype={dtype!r} must be a real type")
    if isinstance(scheme, GgufScheme):
        with IMPORT_LOCK:
            from lanewise.kernels.quantize.gguf import FromGguf
        return FromGguf(scheme, format, is_swapped(dtype))
    assert scales is not None
    shared = None if global_scale is None else global_scale.format
    decoder = Decoder(scheme, format, scales.format, zero_points is not None, shared)
    block = Block(decoder, padded, is_swapped(dtype))
    shape = block.values_shape(codes.shape)
    _checked_parts("dequantize", scheme, shape, scales, zero_points, global_scale)
    return block


@declare_structured("q", describe=describe_dequantize)
def dequantize(q: Quantized, dtype: object = "float32", *, out: Any = None) -> FlatCall:
    """The values that `q` stands for: `(code - zero point) * step` in float32, cast to `dtype`."""
    if not isinstance(q, Quantized):
        raise TypeError(f"q must be a lanewise.Quantized, not {type(q).__name__}")
    scheme = q.scheme
    given = _given_parts(scheme, q.scales, q.zero_points, q.global_scale)
    padded = scheme.bits == 4 and bool(q.shape) and q.shape[-1] % 2 == 1
    options = {"scheme": _as_option(scheme), "padded": padded, "dtype": dtype}
    return FlatCall({"codes": _as_bytes(q.codes), **given}, options, out)


def _as_option(scheme: Scheme) -> Scheme | str:
    """A PyTorch graph stores an option as the arguments that make it. A GGUF type has its name."""
    return scheme.name if isinstance(scheme, GgufScheme) else scheme


def _check_search(scheme: Scheme, shape: tuple[int, ...], importance: Layout | None) -> None:
    extents = map(min, scheme.block_shape(shape), shape)
    if (elements := math.prod(extents)) > MOST_SEARCHED:
        raise ValueError(
            f"search=True takes blocks of at most {MOST_SEARCHED:,} elements, but "
            f"block={scheme.block} has {elements:,} in an array of shape {shape}"
        )
    if importance is not None:
        check_type(importance, "importance", TYPES, "quantize")
        if len(importance.shape) != 1 or importance.shape != shape[-1:]:
            raise ValueError(
                f"importance has shape {importance.shape}, but must be a vector with one entry "
                f"for each column of x, whose shape is {shape}"
            )


def _result_parts(scheme: Scheme, given: tuple[str, ...]) -> tuple[str, ...]:
    """Which arrays a result has besides its codes."""
    if "scales" in given or isinstance(scheme, GgufScheme):
        return given
    if scheme.measures_zero_points:
        return "scales", "zero_points"
    return ("scales", "global_scale") if scheme.has_global_scale else ("scales",)


def _given_parts(scheme: Scheme, scales: Any, zero_points: Any, global_scale: Any) -> Any:
    """The parts that are not None, by name, with Python's numbers and lists made arrays."""
    parts = {}
    if scales is not None:
        bytes_format = scheme.scale_format if scheme.scale_dtype == E8M0 else None
        parts["scales"] = _as_array(_as_bytes(scales), "scales", bytes_format)
    if zero_points is not None:
        format = scheme.zero_point_format if scheme.is_integer else None
        parts["zero_points"] = _as_array(zero_points, "zero_points", format)
    if global_scale is not None:
        # A traced scalar of a fused function would pass `isinstance`, but it has no value yet.
        is_number = issubclass(type(global_scale), int | float | np.number)
        if is_number and not 0 < global_scale < math.inf:
            raise ValueError(f"global_scale={global_scale!r} must be positive and finite")
        parts["global_scale"] = _as_array(global_scale, "global_scale", None)
    return parts


def _as_array(value: Any, argument: str, integers: Format | None) -> Any:
    """Python's own values have no type, so they take that of `integers`, or else float64."""
    if type(value) not in (int, float, list, tuple):
        return value
    # A single number takes the short way, which torch.compile can also follow.
    if integers is None and type(value) in (int, float):
        return float(value)
    if integers is not None and type(value) is int and integers.lowest <= value <= integers.highest:
        return np.array(value, integers.name)
    array = np.asarray(value)
    if integers is None:
        return array.astype(np.float64) if array.dtype.kind in "iu" else array
    if array.dtype.kind not in "iu" or (array.astype(integers.dtype) != array).any():
        raise ValueError(f"{argument} must hold integers that fit {integers}")
    return array.astype(integers.dtype)


def _as_bytes(array: Any) -> Any:
    """Other libraries have types of their own for e8m0 scales and for pairs of e2m1 codes."""
    if isinstance(array, (int, float)):
        return array  # torch.compile cannot look for an attribute of a number that changes.
    dtype = getattr(array, "dtype", None)
    if isinstance(dtype, np.dtype):
        return array.view(np.uint8) if dtype.type.__name__ == E8M0 else array
    if str(dtype) in (f"torch.{E8M0}", "torch.float4_e2m1fn_x2"):
        import torch

        return array.view(torch.uint8)
    return array


def _checked_parts(
    operator: str, scheme: Scheme, shape: tuple[int, ...], *parts: Layout | None
) -> tuple[str, ...]:
    """Refuses a wrong shape or type among the `PARTS`, and names those that are given."""
    given = {name: part for name, part in zip(PARTS, parts, strict=True) if part is not None}
    check_parts(scheme, shape, **{name: part.shape for name, part in given.items()})
    for name, part in given.items():
        formats = _FLOATS
        if name == "zero_points":
            formats = [scheme.zero_point_format]
        elif name == "scales" and scheme.scale_dtype == E8M0:
            formats = [scheme.scale_format]
        check_type(part, name, formats, f"{operator} with this scheme")
    return tuple(given)


def _arrays_of(out: Any, scheme: Scheme, shape: tuple[int, ...], names: tuple[str, ...]) -> Any:
    if not isinstance(out, Quantized):
        raise TypeError(f"out must be a lanewise.Quantized, not {type(out).__name__}")
    if out.scheme is not scheme and out.scheme != scheme:
        raise ValueError(f"out has {out.scheme}, but the result has {scheme}")
    if out.shape != shape:
        raise ValueError(f"out has shape {out.shape}, but x has {shape}")
    arrays = [_as_bytes(out.codes)]
    for name in PARTS:
        array = getattr(out, name)
        if array is None and name in names:
            raise ValueError(f"out has no {name}, but the result has")
        if array is not None and name not in names:
            raise ValueError(f"out has {name}, but the result has none")
        if name == "global_scale" and hasattr(array, "reshape") and array.ndim:
            array = array.reshape(())
        if array is not None:
            arrays.append(_as_bytes(array))
    return tuple(arrays) if names else arrays[0]


def _quantized(
    scheme: Scheme, shape: tuple[int, ...], names: tuple[str, ...], results: Any
) -> Quantized:
    codes, *parts = results if names else (results,)
    # The results fit by construction, and checking them takes longer than a small kernel.
    q = object.__new__(Quantized)
    vars(q).update(_NO_PARTS, codes=codes, scheme=scheme, shape=shape)
    vars(q).update(zip(names, parts, strict=True))
    return q

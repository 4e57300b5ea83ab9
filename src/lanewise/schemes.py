"""Quantization as data: how an array is divided into blocks and coded, and the result."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from lanewise.formats import FORMATS, Format, format_of

E8M0 = "float8_e8m0fnu"
"""The scale of the MX formats: a byte b that means 2^(b - 127), or NaN if it is 255."""

RULES = ("floor", "ceil", "even", "rceil")
"""The ways to choose a power of two for a block."""

SMALL_FLOATS = tuple(name for name, f in FORMATS.items() if f.kind == "float" and f.size == 1)
INTEGERS = ("int4", "uint4", "int8", "uint8", "int16", "uint16")
ELEMENTS = SMALL_FLOATS + INTEGERS
SCALE_TYPES = ("float32", "bfloat16", "float16", "float8_e4m3fn", E8M0)

_SHORT_NAMES = {name.partition("_")[2]: name for name in SMALL_FLOATS} | {
    "e2m1": "float4_e2m1fn",
    "e2m3": "float6_e2m3fn",
    "e3m2": "float6_e3m2fn",
    "e8m0": E8M0,
}


@dataclass(frozen=True, init=False)
class Scheme:
    """How to quantize: the type of the codes, the blocks that share a scale, and that scale.

    Args:
        element: An 8-, 6- or 4-bit float, or int4, uint4, int8, uint8, int16 or uint16.
        block: A block's extents along the last axes, where None is a whole axis. Earlier axes
            have extent 1. None in place of the tuple makes the whole array one block.
        scale_dtype: float32, bfloat16, float16, float8_e4m3fn, or "e8m0" for powers of two.
        rule: How an e8m0 scale is chosen: "floor" (the default), "ceil", "even" or "rceil".
        symmetric: Whether integer codes are centred on zero. If not, each block has a zero point.
    """

    element: str
    block: tuple[int | None, ...] | None
    scale_dtype: str
    rule: str | None
    symmetric: bool

    def __init__(
        self,
        element: Any,
        block: Iterable[int | None] | None,
        *,
        scale_dtype: Any = "float32",
        rule: str | None = None,
        symmetric: bool = True,
    ) -> None:
        element = _type_name(element, "element", ELEMENTS)
        scale_dtype = _type_name(scale_dtype, "scale_dtype", SCALE_TYPES)
        if symmetric not in (True, False):
            raise TypeError(f"symmetric={symmetric!r} must be True or False")
        if not symmetric and element not in INTEGERS:
            raise ValueError(f"symmetric=False needs an integer element, not {element}")
        if scale_dtype == E8M0:
            rule = "floor" if rule is None else rule
            if element in INTEGERS:
                raise ValueError(f"scale_dtype='e8m0' needs a float element, not {element}")
            if rule not in RULES:
                raise ValueError(f"rule={rule!r} is unknown; choose from {', '.join(RULES)}")
        elif rule is not None:
            raise ValueError(f"rule={rule!r} chooses a power of two, so scale_dtype must be 'e8m0'")
        object.__setattr__(self, "element", element)
        object.__setattr__(self, "block", _checked_block(block))
        object.__setattr__(self, "scale_dtype", scale_dtype)
        object.__setattr__(self, "rule", rule)
        object.__setattr__(self, "symmetric", bool(symmetric))

    @property
    def is_integer(self) -> bool:
        return self.element in INTEGERS

    @property
    def bits(self) -> int:
        """The width of a code."""
        if self.is_integer:
            return int(self.element.rpartition("int")[2])
        return FORMATS[self.element].sign_bit.bit_length()

    @property
    def code_range(self) -> tuple[int, int]:
        """The least and the greatest code of an integer element."""
        least = 0 if self.element.startswith("u") else -(1 << (self.bits - 1))
        return least, least + (1 << self.bits) - 1

    @property
    def has_global_scale(self) -> bool:
        """Whether this is NVFP4, with blocks of any shape: e2m1 codes under e4m3fn scales."""
        return (self.element, self.scale_dtype) == ("float4_e2m1fn", "float8_e4m3fn")

    @property
    def measures_zero_points(self) -> bool:
        """Whether measuring gives zero points. Symmetric unsigned codes get their middle one."""
        return self.is_integer and (not self.symmetric or self.code_range[0] == 0)

    @property
    def code_format(self) -> Format:
        """The type of the array of codes."""
        return FORMATS["uint8" if self.bits < 8 else self.element]

    @property
    def scale_format(self) -> Format:
        """The type of the array of scales."""
        return FORMATS["uint8" if self.scale_dtype == E8M0 else self.scale_dtype]

    @property
    def zero_point_format(self) -> Format:
        """The type of the zero points of an integer element. 4-bit ones take a byte each."""
        return FORMATS[self.element.replace("int4", "int8")]

    def block_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """A block's extent along every axis of an array. It is at least 1."""
        block = (None,) * len(shape) if self.block is None else self.block
        if len(block) > len(shape):
            raise ValueError(f"block={block} has more axes than an array of shape {shape}")
        block = (1,) * (len(shape) - len(block)) + block
        return tuple(extent or max(whole, 1) for extent, whole in zip(block, shape, strict=True))

    def scales_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The number of blocks along every axis. An empty axis has none."""
        extents = self.block_shape(shape)
        return tuple(-(-whole // extent) for whole, extent in zip(shape, extents, strict=True))

    def codes_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of the array of codes. 4-bit codes are packed in pairs along the last axis."""
        if self.bits != 4 or not shape:
            return shape
        return (*shape[:-1], (shape[-1] + 1) // 2)


def _type_name(dtype: Any, argument: str, choices: tuple[str, ...]) -> str:
    """The full name of a type. Some of the choices, such as int4, are not formats of arrays."""
    name = getattr(dtype, "__name__", None) or str(dtype).removeprefix("torch.")
    name = _SHORT_NAMES.get(name, name)
    if name not in choices:
        try:
            name = format_of(dtype).name
        except (TypeError, ValueError):
            name = ""
    if name not in choices:
        raise ValueError(f"{argument}={dtype!r} is not supported; choose from {', '.join(choices)}")
    return name


def _checked_block(block: Iterable[int | None] | None) -> tuple[int | None, ...] | None:
    if block is None:
        return None
    try:
        extents = tuple(None if extent is None else operator.index(extent) for extent in block)
    except TypeError:
        raise TypeError(
            f"block={block!r} must be None or a tuple of integers and None, such as (32,)"
        ) from None
    if any(extent is not None and extent < 1 for extent in extents):
        raise ValueError(f"block={block!r} must have positive extents")
    return extents


SCHEMES: dict[str, Scheme] = {
    "mxfp8": Scheme("e4m3fn", (32,), scale_dtype="e8m0", rule="rceil"),
    "mxfp8_e5m2": Scheme("e5m2", (32,), scale_dtype="e8m0", rule="rceil"),
    "mxfp6_e2m3": Scheme("e2m3", (32,), scale_dtype="e8m0", rule="even"),
    "mxfp6_e3m2": Scheme("e3m2", (32,), scale_dtype="e8m0", rule="even"),
    "mxfp4": Scheme("e2m1", (32,), scale_dtype="e8m0", rule="even"),
    "nvfp4": Scheme("e2m1", (16,), scale_dtype="e4m3fn"),
    "fp8": Scheme("e4m3fn", (None,)),
    "fp8_block": Scheme("e4m3fn", (128, 128)),
    "int8": Scheme("int8", (None,)),
    "int4": Scheme("int4", (128,)),
    "int4_asym": Scheme("int4", (128,), symmetric=False),
}


@dataclass(frozen=True, init=False, repr=False)
class GgufScheme(Scheme):
    """One of GGUF's block types, which keep a block's scales and codes together in some bytes."""

    name: str
    size: int
    """The bytes of a block."""
    length: int
    """The elements of a block."""
    sub_blocks: int
    """In a k-quant, how many parts of a block have a scale of their own. Elsewhere 1."""

    def __init__(self, name: str, element: str, size: int, sub_blocks: int = 1) -> None:
        length = 32 if sub_blocks == 1 else 256
        vars(self).update(element=element, block=(length,), scale_dtype="float16", rule=None)
        vars(self).update(symmetric=not element.startswith("u"), name=name, size=size)
        vars(self).update(length=length, sub_blocks=sub_blocks)

    def __repr__(self) -> str:
        return self.name

    @property
    def is_integer(self) -> bool:
        return True

    @property
    def code_range(self) -> tuple[int, int]:
        least, greatest = super().code_range
        return max(least, -127), greatest  # llama.cpp negates 8-bit codes, so none may be -128.

    @property
    def code_format(self) -> Format:
        return FORMATS["uint8"]

    def codes_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if not shape or shape[-1] % self.length:
            raise ValueError(
                f"{self.name} needs rows whose length is a multiple of {self.length}, but the "
                f"array has shape {shape}"
            )
        return (*shape[:-1], shape[-1] // self.length * self.size)

    def values_shape(self, codes: tuple[int, ...]) -> tuple[int, ...]:
        return (*codes[:-1], codes[-1] // self.size * self.length)


GGUF_SCHEMES = {
    scheme.name: scheme
    for scheme in (
        GgufScheme("q8_0", "int8", 34),
        GgufScheme("q4_0", "int4", 18),
        GgufScheme("q5_0", "int5", 22),
        GgufScheme("q5_1", "uint5", 24),
        GgufScheme("q4_k", "uint4", 144, sub_blocks=8),
        GgufScheme("q5_k", "uint5", 176, sub_blocks=8),
        GgufScheme("q6_k", "int6", 210, sub_blocks=16),
    )
}
_NAMED: dict[str, Scheme] = {**SCHEMES, **GGUF_SCHEMES}


def scheme_of(scheme: Scheme | str) -> Scheme:
    """The scheme itself, or the one that a name stands for."""
    if isinstance(scheme, Scheme):
        return scheme
    if isinstance(scheme, str) and scheme in _NAMED:
        return _NAMED[scheme]
    error = ValueError if isinstance(scheme, str) else TypeError
    raise error(f"scheme={scheme!r} must be a lanewise.Scheme or one of {', '.join(_NAMED)}")


@dataclass(frozen=True, eq=False, init=False)
class Quantized:
    """A quantized array. It holds arrays of any library and copies nothing.

    Args:
        codes: One code for each element. 4-bit codes are uint8, two along the last axis with the
            first in the low half. 6-bit codes are uint8 too. A GGUF type has its blocks' bytes.
        scales: One scale for each block, in an array of the original's rank, or one for all.
            It is None for a GGUF type.
        scheme: A `Scheme` or its name.
        shape: The shape of the original array.
        zero_points: The integer code that means zero, shaped as the scales are. None means 0.
        global_scale: The one float32 that NVFP4's scales are divided by. None means 1.
    """

    codes: Any
    scales: Any
    scheme: Scheme
    shape: tuple[int, ...]
    zero_points: Any
    global_scale: Any

    def __init__(
        self,
        codes: Any,
        scales: Any,
        scheme: Scheme | str,
        shape: Iterable[int],
        *,
        zero_points: Any = None,
        global_scale: Any = None,
    ) -> None:
        scheme = scheme_of(scheme)
        try:
            shape = tuple(map(operator.index, shape))
        except TypeError:
            raise TypeError(f"shape={shape!r} must be a tuple of integers") from None
        if any(extent < 0 for extent in shape):
            raise ValueError(f"shape={shape} has a negative extent")
        if codes is None or (scales is None and not isinstance(scheme, GgufScheme)):
            raise TypeError(f"{'codes' if codes is None else 'scales'} must be an array, not None")
        parts = {
            "codes": codes,
            "scales": scales,
            "zero_points": zero_points,
            "global_scale": global_scale,
        }
        shapes = {name: shape_of(part) for name, part in parts.items() if part is not None}
        check_parts(scheme, shape, **shapes)
        vars(self).update(parts, scheme=scheme, shape=shape)


def check_parts(
    scheme: Scheme,
    shape: tuple[int, ...],
    *,
    codes: tuple[int, ...] | None = None,
    scales: tuple[int, ...] | None = None,
    zero_points: tuple[int, ...] | None = None,
    global_scale: tuple[int, ...] | None = None,
) -> None:
    """Refuse parts, given by their shapes, that do not belong to an array of `shape`."""
    blocks = scheme.scales_shape(shape)
    if isinstance(scheme, GgufScheme) and (scales, zero_points, global_scale) != (None,) * 3:
        raise ValueError(
            f"{scheme} keeps its scales among its codes, so it takes no scales, zero_points or "
            "global_scale"
        )
    if codes is not None and codes != scheme.codes_shape(shape):
        raise ValueError(
            f"codes has shape {codes}, but the codes of an array of shape {shape} "
            f"have shape {scheme.codes_shape(shape)}"
        )
    if zero_points is not None and not scheme.is_integer:
        raise ValueError(f"zero_points needs an integer element, not {scheme.element}")
    for name, given in (("scales", scales), ("zero_points", zero_points)):
        if given is not None and given != blocks and math.prod(given) != 1:
            raise ValueError(
                f"{name} has shape {given}, but block={scheme.block} divides an array of shape "
                f"{shape} into {blocks} blocks"
            )
    if global_scale is not None and not scheme.has_global_scale:
        raise ValueError("global_scale belongs to NVFP4: e2m1 elements with float8_e4m3fn scales")
    if global_scale is not None and math.prod(global_scale) != 1:
        raise ValueError(f"global_scale has shape {global_scale}, but must be one number")


def shape_of(array: Any) -> tuple[int, ...]:
    """The shape of an array of any library, a list or a number. Nothing lazy is computed."""
    return tuple(array.shape) if hasattr(array, "shape") else np.shape(array)

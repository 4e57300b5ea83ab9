"""Number formats as data, and the ways that users name them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, get_args

import numpy as np

Rounding = Literal["nearest_even", "nearest_away", "toward_zero", "up", "down"]
ROUNDINGS: tuple[Rounding, ...] = get_args(Rounding)

Kind = Literal["bool", "int", "uint", "float", "complex"]

# What a float format does with its special codes:
#   ieee    the top exponent holds the infinities and the NaNs
#   fn      no infinity; the all-ones magnitude is NaN
#   fnuz    no infinity and one zero; the code of -0 is NaN
#   finite  every code is a number
Specials = Literal["ieee", "fn", "fnuz", "finite"]


@dataclass(frozen=True, eq=False, repr=False)
class Format:
    """One element type. There is one instance of each, so formats compare by identity."""

    name: str
    kind: Kind
    size: int
    """Bytes of storage. A 4- or 6-bit float takes the low bits of one byte."""
    exponent_bits: int = 0
    fraction_bits: int = 0
    bias: int = 0
    specials: Specials = "ieee"

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return format_of, (self.name,)

    @property
    @cache  # noqa: B019
    def dtype(self) -> np.dtype[Any]:
        """The NumPy type. ml_dtypes is slow to import, so it loads only for its own types."""
        if hasattr(np, self.name):
            return np.dtype(self.name)
        import ml_dtypes

        dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, self.name))
        return dtype

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @property
    def part(self) -> Format:
        """The format of each part of a complex number; any other format is its own part."""
        return FORMATS[f"float{4 * self.size}"] if self.kind == "complex" else self

    @property
    def parts(self) -> int:
        return self.size // self.part.size

    @property
    def lowest(self) -> int:
        """The least value of an integer format."""
        return -(1 << (8 * self.size - 1)) if self.kind == "int" else 0

    @property
    def highest(self) -> int:
        """The greatest value of an integer format, or 1 for bool."""
        return 1 if self.kind == "bool" else self.lowest + (1 << (8 * self.size)) - 1

    @property
    def has_infinity(self) -> bool:
        return self.kind == "float" and self.specials == "ieee"

    @property
    def has_nan(self) -> bool:
        return self.kind == "float" and self.specials != "finite"

    @property
    def sign_bit(self) -> int:
        """The mask of a float's sign."""
        return 1 << (self.exponent_bits + self.fraction_bits)

    @property
    def min_subnormal(self) -> float:
        return 2.0 ** (1 - self.bias - self.fraction_bits)

    @property
    def max_code(self) -> int:
        """The bits of the greatest finite float."""
        reserved = {"ieee": 1 << self.fraction_bits, "fn": 1}.get(self.specials, 0)
        return self.sign_bit - 1 - reserved

    @property
    def max_value(self) -> float:
        """The greatest finite float."""
        exponent, fraction = divmod(self.max_code, 1 << self.fraction_bits)
        significand = fraction + (1 << self.fraction_bits)
        return math.ldexp(significand, exponent - self.bias - self.fraction_bits)


FORMATS: dict[str, Format] = {
    format.name: format
    for format in (
        Format("bool", "bool", 1),
        *(Format(f"int{8 * size}", "int", size) for size in (1, 2, 4, 8)),
        *(Format(f"uint{8 * size}", "uint", size) for size in (1, 2, 4, 8)),
        Format("float16", "float", 2, 5, 10, 15),
        Format("bfloat16", "float", 2, 8, 7, 127),
        Format("float32", "float", 4, 8, 23, 127),
        Format("float64", "float", 8, 11, 52, 1023),
        Format("complex64", "complex", 8),
        Format("complex128", "complex", 16),
        Format("float8_e3m4", "float", 1, 3, 4, 3),
        Format("float8_e4m3", "float", 1, 4, 3, 7),
        Format("float8_e4m3fn", "float", 1, 4, 3, 7, "fn"),
        Format("float8_e4m3fnuz", "float", 1, 4, 3, 8, "fnuz"),
        Format("float8_e4m3b11fnuz", "float", 1, 4, 3, 11, "fnuz"),
        Format("float8_e5m2", "float", 1, 5, 2, 15),
        Format("float8_e5m2fnuz", "float", 1, 5, 2, 16, "fnuz"),
        Format("float6_e2m3fn", "float", 1, 2, 3, 1, "finite"),
        Format("float6_e3m2fn", "float", 1, 3, 2, 3, "finite"),
        Format("float4_e2m1fn", "float", 1, 2, 1, 1, "finite"),
    )
}

# TensorFlow's quantized types mean their storage integers.
QUANTIZED: dict[str, Format] = {
    f"q{name}": FORMATS[name] for name in ("int8", "uint8", "int16", "uint16", "int32")
}

_BY_NAME = FORMATS | QUANTIZED


def format_of(dtype: object, argument: str = "dtype") -> Format:
    """The format that a name, or a NumPy, ml_dtypes, PyTorch or TensorFlow type, stands for."""
    if isinstance(dtype, Format):
        return dtype
    name = _name_of(dtype)
    if name in _BY_NAME:
        return _BY_NAME[name]
    choices = [known for known in _BY_NAME if known.startswith(name)] or list(_BY_NAME)
    error = ValueError if isinstance(dtype, str) else TypeError
    raise error(f"{argument}={dtype!r} is not a supported type; choose from {', '.join(choices)}")


def _name_of(dtype: Any) -> str:
    if dtype is None or (isinstance(dtype, str) and dtype in _BY_NAME):
        return str(dtype)
    library = type(dtype).__module__.partition(".")[0]
    if library == "torch":
        return str(dtype).removeprefix("torch.")
    if library == "tensorflow":
        return str(dtype.name)
    try:
        described = np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        return str(dtype)
    for field in described.names or ():
        if field in QUANTIZED and described[field].name == field[1:] and len(described) == 1:
            return str(field)
    return str(described.name)

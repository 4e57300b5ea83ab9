"""What the user asked for."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple

from lanewise.convert.weights import Tensor
from lanewise.formats import Format, Rounding

SHORT_NAMES = {
    "fp64": "float64",
    "fp32": "float32",
    "fp16": "float16",
    "bf16": "bfloat16",
    "f64": "float64",
    "f32": "float32",
    "f16": "float16",
}
"""What the types are called in the names of model files, and in other tools."""

# These choose the experts, by differences that are small beside their values.
_ROUTER_BIAS = re.compile(
    r"(.*[._])?((correction|experts?|balanc\w*|rout(er|ing)\w*|gating)[._](\w+\.)?bias(es)?"
    r"|gate(\.wg)?[._]bias|e_score_correction)"
)


class CastOptions(NamedTuple):
    to: Format
    rounding: Rounding = "nearest_even"
    saturate: bool = False


@dataclass(frozen=True)
class QuantizeSettings:
    """For a conversion that quantizes."""

    scheme: str
    keep: Sequence[str] = ()

    def keeps(self, tensor: Tensor) -> bool:
        return any(matches(tensor, pattern) for pattern in self.keep)


@dataclass(frozen=True)
class Settings:
    """For a conversion that casts, and decodes what is quantized."""

    to: Format
    rounding: Rounding = "nearest_even"
    saturate: bool = False
    keep: Sequence[str] = ()
    allow_underflow: bool = False

    @property
    def cast(self) -> CastOptions:
        return CastOptions(self.to, self.rounding, self.saturate)

    def keeps(self, tensor: Tensor) -> bool:
        return any(matches(tensor, pattern) for pattern in self.keep)

    def reason_to_keep(self, tensor: Tensor, is_model_narrow: bool) -> str | None:
        """Why a tensor is copied as it is, or None if it is cast."""
        if not tensor.float_format:
            return "its type"
        if self.keeps(tensor):
            return "--keep"
        if tensor.float_format is self.to:
            has_values_to_clamp = self.saturate and self.to.has_infinity
            return None if has_values_to_clamp else "no change"
        if self.to.size == 1 and len(tensor.shape) < 2:
            # Biases and norms are small, and 8 bits would ruin them.
            return "under 2 dimensions"
        if self.to.size <= 2 and self.to.fraction_bits < tensor.float_format.fraction_bits:
            if _ROUTER_BIAS.fullmatch(tensor.name):
                return "a router's bias"
            if is_model_narrow and tensor.float_format.size > 2:
                return "the model keeps it wide"
        return None


def matches(tensor: Tensor, pattern: str) -> bool:
    return tensor.name == pattern or fnmatchcase(tensor.name, pattern)

"""The arithmetic that an answer is allowed to use."""

from __future__ import annotations

from dataclasses import dataclass

DTYPES = ("float32", "float16", "bfloat16")


@dataclass(frozen=True)
class Precision:
    dtype: str = "float32"
    """The type of the inputs and weights, in which the result of any step may be stored."""
    accumulator: str = "float32"
    """The type in which sums may be kept."""
    tf32: bool = False
    """Whether the factors of a matrix product or a convolution may be cut to 11 bits."""

    def __post_init__(self) -> None:
        for name in ("dtype", "accumulator"):
            if (value := getattr(self, name)) not in DTYPES:
                raise ValueError(f"{name}={value!r} must be one of {', '.join(DTYPES)}")

    def __str__(self) -> str:
        return f"{self.dtype} with sums in {self.accumulator}{' and TF32' * self.tf32}"

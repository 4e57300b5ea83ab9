"""Grading an answer to a PyTorch problem.

`problem` loads the files, and `reference` runs the problem's model at one set of sizes. `bound`
derives its tolerance from `rules` and `formulas`. `cases` makes that a definition for `check`, with
causes from `mistakes`. The sandbox runs an `answer`, which `weights` builds. `grading` and `folder`
give the verdicts, and import PyTorch only when they are used.
"""

from __future__ import annotations

from dataclasses import dataclass

from lanewise.formats import format_of

DTYPES = ("float32", "float16", "bfloat16")


@dataclass(frozen=True)
class Precision:
    """The arithmetic that an answer is allowed to use."""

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

    @classmethod
    def of(cls, dtype: object, accumulator: object, tf32: bool) -> Precision:
        """From any spelling of the types. None stands for float32."""
        stored, summed = (format_of("float32" if x is None else x) for x in (dtype, accumulator))
        return cls(stored.name, summed.name, tf32)

    def __str__(self) -> str:
        return f"{self.dtype} with sums in {self.accumulator}{' and TF32' * self.tf32}"

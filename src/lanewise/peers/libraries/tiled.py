"""Quantization by a float scale for each block, as users of NumPy and PyTorch write it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from lanewise.formats import FORMATS
from lanewise.peers.arguments import matrix_block
from lanewise.peers.library import lacks
from lanewise.schemes import Scheme

LEAST_SCALE = 2.0**-149
"""The least positive float32, which keeps a block of zeros from being divided by 0."""


@dataclass(frozen=True)
class TiledMatrix:
    """A symmetric scheme with float32 scales, on a matrix of whole blocks."""

    scheme: Scheme
    tiled: tuple[int, int, int, int]
    """The matrix's shape with each axis split in two: the blocks, and the elements of a block."""

    @classmethod
    def of(cls, scheme: Scheme, shape: tuple[int, ...]) -> TiledMatrix:
        lacks(
            scale_dtype=scheme.scale_dtype != "float32",
            zero_points=scheme.measures_zero_points,
            element=scheme.bits < 8 and not scheme.is_integer,
        )
        rows, columns = matrix_block(scheme, shape)
        return cls(scheme, (shape[0] // rows, rows, shape[1] // columns, columns))

    @property
    def limits(self) -> tuple[float, float]:
        if self.scheme.is_integer:
            return self.scheme.code_range
        greatest = FORMATS[self.scheme.element].max_value
        return -greatest, greatest

    @property
    def half_range(self) -> float:
        least, greatest = self.limits
        return (greatest - least) / 2

    @property
    def code_type(self) -> str:
        return self.scheme.element.replace("int4", "int8")

    def per_block(self, part: Any) -> Any:
        """Scales in the shape that broadcasts against the tiled matrix."""
        return part.reshape(self.tiled[0], 1, self.tiled[2], 1)

    def packed(self, codes: Any) -> Any:
        """The codes of a tiled matrix. 4-bit ones come in int8, and go two to a byte."""
        if self.scheme.bits != 4:
            return codes
        pairs = codes.reshape(-1, 2)
        return (pairs[:, 0] & 15) | (pairs[:, 1] << 4)

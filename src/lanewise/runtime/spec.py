"""The description of an array that need not exist yet."""

from __future__ import annotations

import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, SupportsIndex

import numpy as np

from lanewise.formats import format_of
from lanewise.kernels.layout import Layout
from lanewise.runtime.libraries import library_of
from lanewise.runtime.libraries.numpy import dtype_of, is_swapped


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Spec:
    """An array's shape, type, strides and device.

    `strides` are in bytes, as NumPy's are, and default to row-major with no gaps. `device` is
    "cpu", or "cuda" or "sycl" with an optional number, as in "cuda:1".
    """

    _layout: Layout
    device: str

    def __init__(
        self,
        shape: int | Sequence[int],
        dtype: object,
        *,
        strides: Sequence[int] | None = None,
        device: str = "cpu",
    ) -> None:
        extents = _integers((shape,) if isinstance(shape, SupportsIndex) else shape, "shape")
        if min(extents, default=0) < 0:
            raise ValueError(f"shape={shape!r} has a negative extent")
        layout = Layout.dense(extents, format_of(dtype))._replace(swapped=is_swapped(dtype))
        if strides is not None:
            layout = layout._replace(strides=_integers(strides, "strides"))
        if len(layout.strides) != len(extents):
            raise ValueError(f"strides={strides!r} must have one entry for each axis of {extents}")
        if max(layout.size, layout.span[1] - layout.span[0]) >= 2**63:
            raise ValueError(f"shape={shape!r} is too large: an array must be under 2^63 bytes")
        if not re.fullmatch(r"cpu|(cuda|sycl)(:\d+)?", device := str(device)):
            raise ValueError(f"device={device!r} must be cpu, cuda, sycl, cuda:N or sycl:N")
        object.__setattr__(self, "_layout", layout)
        object.__setattr__(self, "device", f"{device}:0" if device in ("cuda", "sycl") else device)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._layout.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return dtype_of(self._layout)

    @property
    def strides(self) -> tuple[int, ...]:
        return self._layout.strides

    def __eq__(self, other: object) -> bool:
        """Strides that no element is reached by do not count."""
        if not isinstance(other, Spec):
            return NotImplemented
        mine, theirs = self._layout, other._layout
        same_type = mine.format == theirs.format and mine.swapped == theirs.swapped
        return same_type and self.device == other.device and mine.steps_like(theirs)

    def __hash__(self) -> int:
        return hash((self.shape, self._layout.format, self.device))

    def __repr__(self) -> str:
        name = self.dtype.str if self._layout.swapped else self._layout.format.name
        return f"Spec({self.shape}, {name!r}, strides={self.strides}, device={self.device!r})"


def spec_of(layout: Layout, device: str) -> Spec:
    spec = object.__new__(Spec)
    object.__setattr__(spec, "_layout", layout)
    object.__setattr__(spec, "device", device)
    return spec


def spec_of_example(example: Any, argument: str) -> Spec:
    if isinstance(example, Spec):
        return example
    view = library_of(example).view(example, argument)
    return spec_of(view.layout, view.device)


def layout_of(spec: Spec) -> Layout:
    return spec._layout


def _integers(values: Any, argument: str) -> tuple[int, ...]:
    try:
        return tuple(operator.index(value) for value in values)
    except TypeError:
        raise TypeError(f"{argument}={values!r} must be a sequence of integers") from None

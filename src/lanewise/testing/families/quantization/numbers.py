"""A quantizer's outputs as plain numbers, and the elements at which two results differ."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from lanewise.peers.arguments import from_parts
from lanewise.peers.base import Array
from lanewise.reference import quantization
from lanewise.schemes import Scheme
from lanewise.testing.definition.expected import Mask, Outputs


@dataclass(frozen=True)
class Numbers:
    """All are float32. There is one code for each element, and one scale for each block."""

    scheme: Scheme
    codes: Array
    scales: Array
    zero_points: Array
    global_scale: Array

    @classmethod
    def of(cls, outputs: Outputs, scheme: Scheme, shape: tuple[int, ...]) -> Numbers:
        q = from_parts(outputs, scheme, shape)
        scales = quantization.scale_values(q.scales, scheme)
        zero_points = np.zeros(scales.shape) if q.zero_points is None else q.zero_points
        return cls(
            scheme,
            quantization.decode(quantization.unpack(q.codes, scheme, shape), scheme),
            scales,
            zero_points.astype(np.float32),
            np.asarray(1 if q.global_scale is None else q.global_scale, np.float32),
        )

    def spread(self, per_block: Array) -> Array:
        return quantization.spread(per_block, self.scheme, self.codes.shape)

    def decoded(self) -> Array:
        steps = self.spread(self.scales / self.global_scale)
        return np.asarray((self.codes - self.spread(self.zero_points)) * steps)

    def differences(self, other: Numbers) -> Mask:
        """The elements whose code, scale or zero point differs."""
        blocks = differ(self.scales, other.scales) | differ(self.zero_points, other.zero_points)
        blocks |= differ(self.global_scale, other.global_scale)
        return np.asarray(differ(self.codes, other.codes) | self.spread(blocks))


def unequal(left: Array, right: Array) -> Mask:
    """NaN equals NaN, and the two zeros are equal."""
    return np.asarray((left != right) & ~(np.isnan(left) & np.isnan(right)))


def differ(left: Array, right: Array) -> Mask:
    """NaN equals NaN, and the two zeros differ."""
    zeros_differ = (left == 0) & (np.signbit(left) != np.signbit(right))
    return np.asarray(unequal(left, right) | zeros_differ)


def by_byte(elements: Mask, scheme: Scheme) -> Mask:
    """A mask of elements as a mask of the stored codes, where two elements may share a byte."""
    if scheme.bits != 4 or elements.size == 0 or elements.ndim == 0:
        return np.resize(elements, scheme.codes_shape(elements.shape))
    return np.asarray(np.logical_or.reduceat(elements, range(0, elements.shape[-1], 2), -1))

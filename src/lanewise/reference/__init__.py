"""Slow, plainly right definitions of the operators, on NumPy arrays.

They share no code with the kernels. Casts and comparisons work on integer bits; float64 products
and sums use the processor's arithmetic, so they need flush-to-zero to be off. A family in
`lanewise.testing.families` may import its reference straight from its module.
"""

from lanewise.reference.bits import codes, from_codes, is_nan, same_bits
from lanewise.reference.casting import cast, cast_float32_range
from lanewise.reference.continuous import (
    float_type,
    gamma,
    gamma_accepts,
    normal,
    normal_accepts,
    uniform,
    uniform_accepts,
)
from lanewise.reference.distribution import BINOMIAL, POISSON, gamma_tail
from lanewise.reference.estimates import Estimate
from lanewise.reference.pooling import (
    avg_pool,
    avg_pool_exact,
    l2_pool,
    l2_pool_exact,
    max_pool,
    sum_pool,
    sum_pool_exact,
)
from lanewise.reference.quantization import dequantize, quantize
from lanewise.reference.rectifier import prelu
from lanewise.reference.reduction import reduce_max, reduce_min
from lanewise.reference.sampling import binomial, binomial_accepts, poisson, poisson_accepts
from lanewise.reference.stream import philox, positions, uniform_bits
from lanewise.reference.summation import reduce_sum

__all__ = [
    "BINOMIAL",
    "POISSON",
    "Estimate",
    "avg_pool",
    "avg_pool_exact",
    "binomial",
    "binomial_accepts",
    "cast",
    "cast_float32_range",
    "codes",
    "dequantize",
    "float_type",
    "from_codes",
    "gamma",
    "gamma_accepts",
    "gamma_tail",
    "is_nan",
    "l2_pool",
    "l2_pool_exact",
    "max_pool",
    "normal",
    "normal_accepts",
    "philox",
    "poisson",
    "poisson_accepts",
    "positions",
    "prelu",
    "quantize",
    "reduce_max",
    "reduce_min",
    "reduce_sum",
    "same_bits",
    "sum_pool",
    "sum_pool_exact",
    "uniform",
    "uniform_accepts",
    "uniform_bits",
]

"""Slow, plainly right definitions of the operators, on NumPy arrays.

They share no code with the kernels. Casts and comparisons work on integer bits; float64 products
and sums use the processor's arithmetic, so they need flush-to-zero to be off. `check` and
`bench` find an operator's definition here by its name.
"""

from lanewise.reference.bits import codes, from_codes, is_nan, same_bits
from lanewise.reference.casting import cast, cast_float32_range
from lanewise.reference.distribution import BINOMIAL, POISSON, gamma_tail
from lanewise.reference.pooling import (
    Estimate,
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
from lanewise.reference.reduction import reduce_max, reduce_min, reduce_sum
from lanewise.reference.sampling import (
    IS_VALID,
    binomial,
    binomial_accepts,
    float_type,
    gamma,
    gamma_accepts,
    normal,
    normal_accepts,
    poisson,
    poisson_accepts,
    uniform,
    uniform_accepts,
)
from lanewise.reference.stream import philox, positions, uniform_bits

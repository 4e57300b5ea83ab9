"""What users call: each operator validates its arguments and chooses its kernels."""

# The modules that declare Lanewise's own operators, in the order in which commands list them, and
# the public names in each.
BUILT_IN = {
    "lanewise.ops.cast": ("cast",),
    "lanewise.ops.reduce": ("reduce_max", "reduce_min", "reduce_sum"),
    "lanewise.ops.prelu": ("prelu",),
    "lanewise.ops.pooling": ("ArmQ", "avg_pool", "l2_pool", "max_pool", "sum_pool"),
    "lanewise.ops.sampling": ("poisson", "binomial", "normal", "uniform", "gamma"),
    "lanewise.ops.quantize": ("dequantize", "quantize"),
}

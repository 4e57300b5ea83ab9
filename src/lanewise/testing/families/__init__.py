"""One module for each family of operators: its cases, mistakes, conventions and benchmark."""

from lanewise.testing.definition.cases import Definition
from lanewise.testing.families import cast, pooling, prelu, quantization, reduce, sampling

DEFINITIONS: dict[str, Definition] = {
    definition.name: definition
    for definition in (
        cast.CastDefinition("cast"),
        *map(reduce.ReduceDefinition, ("reduce_max", "reduce_min")),
        reduce.SumDefinition("reduce_sum"),
        prelu.PreluDefinition("prelu"),
        *map(pooling.PoolDefinition, ("max_pool", "avg_pool", "l2_pool", "sum_pool")),
        sampling.PoissonDefinition("poisson"),
        sampling.BinomialDefinition("binomial"),
        sampling.NormalDefinition("normal"),
        sampling.UniformDefinition("uniform"),
        sampling.GammaDefinition("gamma"),
        quantization.QuantizeDefinition(),
        quantization.DequantizeDefinition(),
    )
}
"""In the order in which reports list them."""

"""The operators by name. Each family is a module of cases, mistakes, conventions and benchmark."""

from collections.abc import Iterable, Mapping
from typing import Any

from lanewise.ops.registry import is_fused
from lanewise.peers.loading import resolve
from lanewise.testing.definition.cases import Definition
from lanewise.testing.described.operator import Operator
from lanewise.testing.described.ready import READY_MADE
from lanewise.testing.families import cast, pooling, prelu, quantization, reduce, sampling
from lanewise.testing.fused import FusedDefinition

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


NAMED: dict[str, Definition] = {**DEFINITIONS, **READY_MADE}
"""The operators that a bare name stands for."""

LIBRARIES = sorted(
    {
        library
        for definition in DEFINITIONS.values()
        for convention in definition.conventions
        for library in convention.libraries
    }
)
"""The libraries whose conventions are known, which are the choices of `--like`."""


def definitions_named(
    names: Iterable[str | Definition],
    limits: Mapping[str, int | range] | None = None,
    fixed: Mapping[str, Any] | None = None,
) -> dict[str, Definition]:
    """Lanewise's operators and the ready-made ones go by name, and a user's by `file.py:name`."""
    definitions = {}
    for name in names:
        found: object = name
        if isinstance(name, str):
            found = resolve(name) if ":" in name else NAMED.get(name)
            if is_fused(found):
                found = FusedDefinition(name, found, dict(fixed or {}))
        if not isinstance(found, Definition):
            raise ValueError(
                f"{name!r} is not an operator; choose from {', '.join(NAMED)}, "
                "or give file.py:name of a fused function or a lanewise.testing.Operator"
            )
        definitions[name if isinstance(name, str) else found.name] = found
    if limits:
        if not definitions or not all(isinstance(each, Operator) for each in definitions.values()):
            raise ValueError(f"limits are for {', '.join(READY_MADE)} or an Operator of your own")
        for key, definition in definitions.items():
            assert isinstance(definition, Operator)
            definitions[key] = definition.limited(limits)
    return definitions

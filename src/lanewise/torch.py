"""Importing this defines `torch.ops.lanewise.*`, which loading an exported program needs."""

from lanewise.ops.registry import OPERATORS
from lanewise.ops.torch_graphs import register

for _declaration in list(OPERATORS.values()):
    for _inputs in _declaration.variants:
        register(_declaration, _inputs)
    if _declaration.special_case:
        register(_declaration.special_case.function.declaration, _declaration.inputs)

"""Importing this defines `torch.ops.lanewise.*`, which loading an exported program needs.

Programs that release 2dcc9dc saved call each operator's default overload. It is translated here to
the overload `node`, which graphs have today.
"""

from __future__ import annotations

import ast
from typing import Any

import torch

from lanewise.ops import torch_graphs
from lanewise.ops.declaration import Declaration, FlatCall
from lanewise.ops.registry import OPERATORS

_LIBRARY = torch.library.Library("lanewise", "FRAGMENT")
_SAMPLERS = "normal", "poisson"


def _translate_operator(whole: Declaration, inputs: tuple[str, ...], name: str) -> None:
    per_call = ("seed", "stream", "offset") if name in _SAMPLERS else ()

    def translated(*arguments: Any) -> list[Any]:
        tensors, (text, *numbers) = arguments[: len(inputs)], arguments[len(inputs) :]
        flat = whole.variants[inputs]
        options = {key: option.default for key, option in flat.options.items()}
        options |= torch_graphs.value_of_literal(ast.literal_eval(text))
        words = {key: flat.signature.parameters[key].default for key in flat.per_call}
        # A word of 64 bits was saved in two's complement.
        words |= {key: x and x % 2**64 for key, x in zip(per_call, numbers, strict=True)}
        call = FlatCall(dict(zip(inputs, tensors, strict=True)), options, None, per_call=words)
        results = torch_graphs.call(whole, call)
        return list(results) if isinstance(results, tuple) else [results]

    parameters = [
        *map("Tensor {}".format, inputs),
        "str options",
        *map("Scalar? {}".format, per_call),
    ]
    _define(name, ", ".join(parameters), translated)


def _translated_fused(tensors: list[Any], call: str, integers: list[int], floats: list[Any]) -> Any:
    function, arguments, keywords, results = ast.literal_eval(call)
    node = arguments, keywords, False, function, results
    return torch.ops.lanewise.fused.node(tensors, repr(node), integers, floats)


def _define(name: str, parameters: str, translated: Any) -> None:
    _LIBRARY.define(f"{name}({parameters}) -> Tensor[]")
    _LIBRARY.impl(name, translated, "CompositeImplicitAutograd")


_define(
    "fused", "Tensor[] tensors, str call, SymInt[] integers, Tensor[] floats", _translated_fused
)
for _declaration in list(OPERATORS.values()):
    for _inputs in _declaration.variants:
        _translate_operator(_declaration, _inputs, torch_graphs.register(_declaration, _inputs))
    if _declaration.special_case:
        torch_graphs.register(_declaration.special_case.function.declaration, _declaration.inputs)

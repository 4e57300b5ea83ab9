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
_PARTS = "scales", "zero_points", "global_scale"
_RELEASED = {
    **dict.fromkeys(("cast", "reduce_max", "reduce_min", "reduce_sum", "quantize"), ("x",)),
    **dict.fromkeys(("max_pool", "avg_pool", "sum_pool", "l2_pool"), ("x",)),
    "prelu": ("x", "slope"),
    "poisson": ("rate",),
    "normal": ("mean", "std"),
    "dequantize": ("codes", "scales"),
}
"""Each operator of that release, and the inputs that it always took. Its name listed any others."""


def _translate_operator(whole: Declaration, inputs: tuple[str, ...], name: str) -> None:
    per_call = ("seed", "stream", "offset") if name in ("normal", "poisson") else ()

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
for _name, _declaration in list(OPERATORS.items()):
    for _inputs in _declaration.variants:
        torch_graphs.register(_declaration, _inputs)
        _required = _RELEASED.get(_name, ())
        _others = _inputs[len(_required) :]
        if _inputs[: len(_required)] == _required != () and set(_others) <= set(_PARTS):
            _translate_operator(_declaration, _inputs, "_and_".join([_name, *_others]))
    if _declaration.special_case:
        torch_graphs.register(_declaration.special_case.function.declaration, _declaration.inputs)

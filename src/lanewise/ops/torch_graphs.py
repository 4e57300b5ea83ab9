"""The operators as `torch.ops.lanewise.*`, for `torch.compile`, `torch.export` and their kin.

Every node takes its tensors, the text of a `_Node`, and the numbers that may change from run to
run. So a saved graph holds all that the call needs, but for a fused function, which it names.
Dynamo traces `call`, `call_fused` and what they call, which must therefore stay plain Python.
"""

from __future__ import annotations

import ast
import dataclasses
import importlib
import operator
from collections.abc import Callable, Mapping, Sequence
from contextvars import copy_context
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch

from lanewise.formats import format_of
from lanewise.kernels.layout import Layout
from lanewise.ops.declaration import FUSED_FUNCTIONS, Declaration, FlatCall, argument_names
from lanewise.ops.noise import GRAPH_SEED, SharedSeed, torch_seed
from lanewise.ops.open_numbers import OpenNumber
from lanewise.ops.seeding import SEEDING
from lanewise.runtime.spec import Spec, layout_of, spec_of_example

_LIBRARY = torch.library.Library("lanewise", "FRAGMENT")
_NAMES: dict[Declaration, str] = {}
# A graph may outlive every other reference to a function that it calls.
_IN_GRAPHS: set[Any] = set()
_SEEDING = tuple(SEEDING.formats)
_INT64_LIMIT, _WORD_VALUES = 2**63, 2**64


class _Node(NamedTuple):
    arguments: tuple[tuple[str, Any], ...]
    """Each is a "tensor", an input ("int", "uint" or "float") or a "literal", and a detail."""
    keywords: tuple[str, ...]
    """The names of the last arguments."""
    is_unseeded: bool
    """Whether the last input is a seed that PyTorch draws, which keeps it from merging nodes."""
    function: str = ""
    results: tuple[tuple[Any, ...], ...] = ()
    """A fused function's name, and its results' layouts, so that caches notice an edit of it."""


def call(declaration: Declaration, flat: FlatCall) -> Any:
    """A call of a declared operator. Its shapes may be dynamic."""
    tensors = [_as_tensor(x) for x in flat.inputs.values()]
    _refuse_gradients(tensors, list(flat.inputs))
    numbers = [x.seed if isinstance(x, SharedSeed) else x for x in flat.per_call.values()]
    for name, number in zip(flat.per_call, numbers, strict=True):
        if not _is_plain(number):
            raise TypeError(f"in a PyTorch graph, {name} must be a Python number")
    arguments: list[tuple[str, Any]] = [("tensor", None)] * len(tensors)
    arguments += [("literal", _literal_of(value, name)) for name, value in flat.options.items()]
    arguments += [_described(number, "a seed", True) for number in numbers]
    keywords = (*flat.inputs, *flat.options, *flat.per_call)
    node = tuple(arguments), keywords, flat.per_call.get("seed", 0) is None
    given = [*tensors, *flat.options.values(), *numbers]
    name = register(declaration, tuple(flat.inputs))
    return _add_node(name, repr(node), arguments, given, node[2], flat.out, False)


def call_fused(
    name: str,
    labels: Sequence[str],
    arguments: Sequence[Any],
    keywords: Mapping[str, Any],
    out: Any,
    eagerly: Callable[..., Any],
) -> Any:
    """`labels` are the names of the function's positional parameters."""
    given = [*arguments, *keywords.values()]
    tensors = [x for x in given if isinstance(x, torch.Tensor)]
    if tensors and all(isinstance(x, torch.Tensor) or _is_plain(x) for x in given):
        _refuse_gradients(tensors, [f"an argument of {name}"] * len(tensors))
        labels = [*argument_names(labels, len(arguments)), *keywords]
        # A number that is an input can change with no new graph, but Python cannot see its value.
        for inputs in labels, _SEEDING, ():
            pairs = zip(given, labels, strict=True)
            described = tuple([_described(x, label, label in inputs) for x, label in pairs])
            text, is_unseeded, is_tuple = _fused_node(name, described, tuple(keywords))
            if text:
                return _add_node("fused", text, described, given, is_unseeded, out, is_tuple)
    if torch.compiler.is_dynamo_compiling():
        return fused_function_with_more_than_tensors_and_constants(
            eagerly, arguments, keywords, out
        )
    if torch.compiler.is_compiling():
        raise TypeError(
            f"in a PyTorch graph, the fused function {name} may take only tensors, Python numbers "
            "and strings, and may read only constants besides"
        )
    return eagerly(arguments, keywords, out)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def fused_function_with_more_than_tensors_and_constants(
    eagerly: Callable[..., Any], *call: Any
) -> Any:
    """It ends the graph. Dynamo gives its name as the reason."""
    return eagerly(*call)


def _add_node(
    name: str,
    text: str,
    described: Sequence[tuple[str, Any]],
    given: Sequence[Any],
    is_unseeded: bool,
    out: Any,
    is_tuple: bool,
) -> Any:
    kinds = [(x, kind) for x, (kind, _) in zip(given, described, strict=True)]
    tensors = [x for x, kind in kinds if kind == "tensor"]
    # PyTorch's integers are signed, so one that needs all 64 bits travels in two's complement.
    integers = [
        x - _WORD_VALUES if kind == "uint" else x for x, kind in kinds if kind in ("int", "uint")
    ]
    scalars = [_as_tensor(x) for x, kind in kinds if kind == "float"]
    scalars += [torch_seed()] if is_unseeded else []
    results = getattr(torch.ops.lanewise, name).node(tensors, text, integers, scalars)
    if out is not None:
        made, results = results, out if isinstance(out, tuple | list) else [out]
        for target, result in zip(results, made, strict=True):
            if target.shape != result.shape or target.dtype != result.dtype:
                raise ValueError("out must have the shape and the type of the result")
            target.copy_(result)
    return tuple(results) if is_tuple or len(results) > 1 else results[0]


def _refuse_gradients(tensors: Sequence[Any], names: Sequence[str]) -> None:
    for tensor, name in zip(tensors, names, strict=True):
        if tensor.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{name} requires gradients, which Lanewise does not compute")


def _as_tensor(value: Any) -> Any:
    """A Python float is a float64, as it is to NumPy."""
    if isinstance(value, float):
        # Dynamo builds a float into its graph, unless it meets a tensor in arithmetic.
        return torch.ones((), dtype=torch.float64, device="cpu") * value
    return torch.as_tensor(value)


def _is_plain(value: Any) -> bool:
    if type(value) is tuple:
        return all(_is_plain(item) for item in value)
    return value is None or type(value) in (bool, int, float, str, torch.SymInt)


def _described(value: Any, label: str, may_be_input: bool) -> tuple[str, Any]:
    if isinstance(value, torch.Tensor):
        # This fixes symbolic extents, since a fused function may do anything with a shape.
        shape = tuple([operator.index(extent) for extent in value.shape])
        steps = tuple([operator.index(step) for step in value.stride()])
        return "tensor", (shape, steps, _literal_of(value.dtype, "dtype"))
    if may_be_input and type(value) is float:
        return "float", None
    is_integer = type(value) in (int, torch.SymInt)
    if may_be_input and is_integer and -_INT64_LIMIT <= value < _WORD_VALUES:
        return ("int", None) if value < _INT64_LIMIT else ("uint", None)
    return "literal", _literal_of(value, label)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _fused_node(name: str, arguments: Any, keywords: tuple[str, ...]) -> tuple[str, bool, bool]:
    """Its text or "" if there can be none, whether it is unseeded, and whether it gives a tuple."""
    function = FUSED_FUNCTIONS[name]
    stand_ins = [_stand_in(number, *each) for number, each in enumerate(arguments)]
    try:
        flat = function.declaration.flatten(*_split(stand_ins, keywords), is_trial=True)
    except Exception:
        if any(type(x) is OpenNumber for x in stand_ins):
            return "", False, False
        raise
    # PyTorch cannot see what else a function reads, and might change it in another order.
    if (variables := flat.recording.variables) is None or variables & _pending_assignments():
        return "", False, False
    layouts = [layout_of(spec_of_example(x, label)) for label, x in flat.inputs.items()]
    results = _layouts(flat.recording.operator.check(layouts, **flat.options).outputs)
    _IN_GRAPHS.add(function)
    node = _Node(arguments, keywords, flat.per_call["seed"] is None, name, results)
    return repr(tuple(node)), node.is_unseeded, flat.recording.is_tuple


def _pending_assignments() -> set[str]:
    """The names that the compiled code has assigned. Dynamo does so only after the graph's run."""
    from torch._dynamo.symbolic_convert import tls

    if (translator := getattr(tls, "current_tx", None)) is None:
        return set()
    assignments = translator.output.side_effects.store_attr_mutations
    return {
        name
        for owner, names in assignments.items()
        for name in names
        if type(owner.mutation_type).__name__ == "AttributeMutationExisting"
    }


def _stand_in(number: int, kind: str, detail: Any) -> Any:
    if kind == "tensor":
        shape, steps, dtype = detail
        return Spec(shape, dtype, strides=[step * format_of(dtype).size for step in steps])
    if kind == "literal":
        return value_of_literal(detail)
    # Two seeds must not look equal.
    return OpenNumber(1.0 if kind == "float" else 1 + number, operator.itemgetter(kind))


def _layouts(outputs: Sequence[Layout]) -> tuple[tuple[Any, ...], ...]:
    return tuple(
        (shape, tuple(stride // format.size for stride in strides), format.name)
        for shape, strides, format, _ in outputs
    )


def _split(given: Sequence[Any], keywords: Sequence[str]) -> tuple[Sequence[Any], dict[str, Any]]:
    count = len(given) - len(keywords)
    return given[:count], dict(zip(keywords, given[count:], strict=True))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def register(whole: Declaration, inputs: tuple[str, ...]) -> str:
    """Defines the operator that takes these inputs, and gives its name in `torch.ops.lanewise`."""
    if (flat := whole.variants[inputs]) not in _NAMES:
        required = next(iter(whole.variants))
        name = "_and_".join(
            [whole.function.__name__, *(each for each in inputs if each not in required)]
        )
        if name in ("fused", *_NAMES.values()):
            name = f"{name}_{len(_NAMES)}"
        _define(name, flat)
        _NAMES[flat] = name
    return _NAMES[flat]


def _define(name: str, flat: Declaration | None) -> None:
    parameters = "Tensor[] tensors, str node, SymInt[] integers, Tensor[] scalars"
    _LIBRARY.define(f"{name}.node({parameters}) -> Tensor[]")
    _LIBRARY.impl(f"{name}.node", partial(_run, flat), "CompositeExplicitAutograd")
    torch.library.register_fake(f"lanewise::{name}.node", partial(_empty, flat), lib=_LIBRARY)


@lru_cache(maxsize=1024)
def _parsed(text: str) -> _Node:
    node = _Node(*ast.literal_eval(text))
    values = [(k, value_of_literal(x) if k == "literal" else x) for k, x in node.arguments]
    return node._replace(arguments=tuple(values))


def _run(
    flat: Declaration | None, tensors: list[Any], text: str, integers: list[int], scalars: list[Any]
) -> list[Any]:
    node, signed = _parsed(text), iter(integers)
    unsigned = (number + _WORD_VALUES for number in signed)
    inputs = {
        "tensor": iter(tensors),
        "int": signed,
        "uint": unsigned,
        "float": map(float, scalars),
    }
    given = [detail if kind == "literal" else next(inputs[kind]) for kind, detail in node.arguments]
    arguments, keywords = _split(given, node.keywords)
    if flat is not None:
        arrays, per_call = (tuple(map(keywords.get, x)) for x in (flat.inputs, flat.per_call))
        options = tuple(keywords.get(name, each.default) for name, each in flat.options.items())
        run = partial(flat.dispatcher.call, arrays, None, options, per_call)
    elif node.function in FUSED_FUNCTIONS:
        run = partial(FUSED_FUNCTIONS[node.function], *arguments, **keywords)
    else:
        raise LookupError(f"the graph calls the fused function {node.function}; import it first")
    context = copy_context()
    context.run(GRAPH_SEED.set, int(scalars[-1]) if node.is_unseeded else None)
    returned = context.run(run)
    results = list(returned) if isinstance(returned, tuple) else [returned]
    promised = [(shape, getattr(torch, dtype)) for shape, _, dtype in node.results]
    if promised and [(each.shape, each.dtype) for each in results] != promised:
        raise RuntimeError(
            f"{node.function} now gives other shapes or types than when its graph was made"
        )
    return results


def _empty(flat: Declaration | None, tensors: list[Any], text: str, *numbers: Any) -> list[Any]:
    """Results with no memory, by the operator's own shape rule. Extents may be symbolic."""
    node = _parsed(text)
    results = node.results
    if flat is not None:
        layouts = []
        for tensor in tensors:
            format = format_of(tensor.dtype)
            strides = tuple(step * format.size for step in tensor.stride())
            layouts.append(Layout(tuple(tensor.shape), strides, format))
        named = zip(node.keywords, node.arguments, strict=True)
        options = {name: value for name, (_, value) in named if name in flat.options}
        results = _layouts(flat.describe(layouts, **options).outputs(*layouts))
    return [
        tensors[0].new_empty_strided(shape, steps, dtype=getattr(torch, dtype))
        for shape, steps, dtype in results
    ]


def _literal_of(value: Any, name: str) -> Any:
    """An option in the terms of a literal. A list stands for a call of what it names first."""
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, bool | torch.SymBool):
        # One that depends on a dynamic extent stays symbolic until a branch is taken on it.
        return True if value else False  # noqa: SIM210
    if isinstance(value, int | torch.SymInt):
        return operator.index(value)
    if isinstance(value, float):
        return ["float", repr(value)]  # Infinity and NaN have no literal.
    if isinstance(value, tuple | list | range):
        return tuple([_literal_of(item, name) for item in value])
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if isinstance(value, type | np.dtype):
        return _format_name(value)
    if dataclasses.is_dataclass(value):
        fields = [
            _literal_of(getattr(value, each.name), name) for each in dataclasses.fields(value)
        ]
        return [type(value).__name__, *fields]
    raise TypeError(f"in a PyTorch graph, {name} must be made of Python numbers, not of arrays")


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _format_name(dtype: Any) -> str:
    return format_of(dtype).name


def value_of_literal(literal: Any) -> Any:
    if isinstance(literal, tuple):
        return tuple(map(value_of_literal, literal))
    if not isinstance(literal, list):
        return literal
    name, *arguments = literal
    if name == "float":
        return float(*arguments)
    # The text may come from a file, so it can name only one of Lanewise's public records.
    public = importlib.import_module("lanewise")
    record: Any = getattr(public, name) if name in public.__all__ else None
    if not dataclasses.is_dataclass(record):
        raise ValueError(f"{name!r} is not a type of option")
    pairs = zip(dataclasses.fields(record), arguments, strict=True)
    return record(**{field.name: value_of_literal(argument) for field, argument in pairs})  # type: ignore[operator]


_define("fused", None)

"""A problem's file and an answer's, in KernelBench's form."""

from __future__ import annotations

import ast
import inspect
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from lanewise.peers.loading import resolve

Sizes = Mapping[str, int]
"""Values for a problem's module-level integers. An element of a tuple goes by `name[0]`."""

# As in KernelBench, the two models get equal weights by being built from one seed.
_WEIGHT_SEED = 42
_PARTS = ("Model", "get_inputs", "get_init_inputs")


class Problem:
    """`Model`, `get_inputs` and `get_init_inputs`, at the stated sizes or at others."""

    def __init__(self, path: Path | str, dtype: str = "float32", sizes: Sizes | None = None):
        self.path, self.dtype = Path(path), dtype
        self.sizes: dict[str, int] = {}
        """Each module-level integer that is not worked out from another."""
        if not self.path.is_file():
            raise ValueError(f"there is no file {path}")
        self._module = ModuleType(f"_problem_{self.path.stem}")
        with self.blamed("cannot be loaded"):
            self._execute(sizes or {})
        if missing := [name for name in _PARTS if not callable(getattr(self._module, name, None))]:
            raise ValueError(f"{path} is not a problem: it defines no {' and no '.join(missing)}")

    def resized(self, sizes: Sizes) -> Problem:
        return Problem(self.path, self.dtype, sizes)

    @property
    def model_class(self) -> Any:
        return self._module.Model

    def inputs(self, seed: int) -> list[Any]:
        with self.blamed("fails in get_inputs()"), _seeded(seed):
            inputs = self._module.get_inputs()
        listed = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
        typed: list[Any] = tree_map_only(Tensor, self._typed, listed)
        return typed

    def arguments(self) -> list[Any]:
        """What a model is constructed with."""
        with self.blamed("fails in get_init_inputs()"), _seeded(_WEIGHT_SEED):
            return list(self._module.get_init_inputs())

    def build(self, model_class: Any = None, arguments: Sequence[Any] | None = None) -> Any:
        """The reference, or an answer, in the problem's type and with the problem's weights."""
        arguments = self.arguments() if arguments is None else arguments
        with _seeded(_WEIGHT_SEED):
            model = (model_class or self.model_class)(*arguments)
        return model.to(getattr(torch, self.dtype))

    @contextmanager
    def blamed(self, what: str) -> Iterator[None]:
        """Turns any error in the problem's own code into a `ValueError` that names the file."""
        try:
            yield
        except (Exception, SystemExit) as error:
            raise ValueError(f"{self.path} {what}: {type(error).__name__}: {error}") from error

    def _typed(self, x: Tensor) -> Tensor:
        return x.detach().to(getattr(torch, self.dtype) if x.is_floating_point() else x.dtype)

    def _execute(self, sizes: Sizes) -> None:
        """Runs the file a statement at a time, so that later ones see the changed sizes."""
        names = vars(self._module)
        names["__file__"] = str(self.path)
        sys.modules[self._module.__name__] = self._module
        if (folder := str(self.path.resolve().parent)) not in sys.path:
            sys.path.append(folder)  # It finds its neighbours, as a script does.
        for statement in ast.parse(self.path.read_bytes(), self.path).body:
            exec(compile(ast.Module([statement], []), self.path, "exec", dont_inherit=True), names)
            for name in _constants_set_by(statement):
                names[name] = self._replaced(name, names[name], sizes)

    def _replaced(self, name: str, value: Any, sizes: Sizes) -> Any:
        if type(value) is int:
            self.sizes[name] = sizes.get(name, value)
            return self.sizes[name]
        if type(value) in (tuple, list):
            parts = (self._replaced(f"{name}[{n}]", each, sizes) for n, each in enumerate(value))
            return type(value)(parts)
        return value


def _constants_set_by(statement: ast.stmt) -> list[str]:
    if not isinstance(statement, ast.Assign | ast.AnnAssign) or statement.value is None:
        return []
    if any(isinstance(node, ast.Name) for node in ast.walk(statement.value)):
        return []
    names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
    return [node.id for node in names if isinstance(node.ctx, ast.Store)]


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def answer_class(reference: str, problem: Problem) -> Any:
    """The `ModelNew` of `answer.py`, or the class of `answer.py:Name`, if it fits the problem."""
    found = resolve(f"{reference}:ModelNew" if reference.endswith(".py") else reference)
    if torch.nn.Module not in getattr(found, "__mro__", ()):
        raise ValueError(f"{reference}: an answer must be a subclass of torch.nn.Module")
    wanted = list(inspect.signature(problem.model_class.forward).parameters.values())
    inputs = [p for p in wanted if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
    is_open = any(each.kind is each.VAR_POSITIONAL for each in wanted)
    calls = [(found, problem.arguments(), "get_init_inputs")]
    calls += [] if is_open or len(inputs) < len(wanted) else [(found.forward, inputs, "get_inputs")]
    for function, arguments, source in calls:
        try:
            inspect.signature(function).bind(*arguments)
        except TypeError as error:
            raise ValueError(
                f"{reference}: {function.__qualname__} does not take what {source}() gives: {error}"
            ) from None
    return found

"""The calls that a PyTorch function makes of PyTorch's own operators, seen one at a time."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves


class NoRule(Exception):
    """No bound can be derived for a reference. The message says why."""


class IsRandom(NoRule):
    pass


@dataclass(frozen=True)
class TorchStep:
    """One call, with every argument by the name that the operator's schema gives it."""

    operator: Any
    arguments: dict[str, Any]

    @classmethod
    def of(cls, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> TorchStep:
        names = (each.name for each in operator._schema.arguments)
        return cls(operator, {**dict(zip(names, args, strict=False)), **kwargs})

    def __getitem__(self, name: str) -> Any:
        """The argument, or its default, or None if the operator has none of that name."""
        if name in self.arguments:
            return self.arguments[name]
        schema = self.operator._schema.arguments
        return next((each.default_value for each in schema if each.name == name), None)

    @property
    def name(self) -> str:
        """Such as "add". Operators from outside aten keep their namespace."""
        return str(self.operator._schema.name).removeprefix("aten::")

    @property
    def first(self) -> Any:
        return self[self.operator._schema.arguments[0].name]

    @property
    def axes(self) -> list[int]:
        """Those that a reduction takes away."""
        dim, rank = self["dim"], self.first.ndim
        listed = [dim] if isinstance(dim, int) else dim or range(rank)
        return sorted(each % rank for each in listed) if rank else []

    @property
    def tensors(self) -> list[Tensor]:
        return [each for each in tree_leaves(self.arguments) if isinstance(each, Tensor)]

    @property
    def is_view(self) -> bool:
        """Whether it only gives another way to index the same elements."""
        if self.name == "lift_fresh" or self.operator._overloadname == "dtype":
            return False
        is_alias = self.operator.is_view and not self._is_composite
        return bool(is_alias or self.name == "_unsafe_view" or self.has("inplace_view"))

    @property
    def _is_composite(self) -> bool:
        key = torch._C.DispatchKey.CompositeImplicitAutograd
        return bool(self.operator.has_kernel_for_dispatch_key(key))

    @staticmethod
    def unobserved() -> Any:
        """A context in which no `Interceptor` sees the calls."""
        return _disable_current_modes()

    def has(self, tag: str) -> bool:
        return getattr(torch.Tag, tag) in self.operator.tags

    def run(self, /, **changes: Any) -> Any:
        return self.operator(**{**self.arguments, **changes})

    def run_on(self, first: Tensor) -> Any:
        return self.run(**{self.operator._schema.arguments[0].name: first})

    def with_tensors(self, change: Any) -> TorchStep:
        def changed(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return list(map(changed, value))
            return change(value) if isinstance(value, Tensor) else value

        return TorchStep(
            self.operator, {name: changed(each) for name, each in self.arguments.items()}
        )

    def widened(self) -> TorchStep:
        """The same call in float64."""
        step = self.with_tensors(lambda x: x.double() if x.is_floating_point() else x)
        if getattr(self["dtype"], "is_floating_point", False):
            step.arguments["dtype"] = torch.float64
        return step

    def without_writing(self) -> TorchStep | None:
        """For a call such as `add_`, the one that returns a new tensor. Otherwise None."""
        if self.has("nondeterministic_seeded") or not self.name.endswith("_"):
            return None
        wanted = [(each.name, each.type) for each in self.operator._schema.arguments]
        packet = getattr(torch.ops.aten, self.name[:-1], None)
        for name in packet.overloads() if packet else ():
            operator = getattr(packet, name)
            if [(each.name, each.type) for each in operator._schema.arguments] == wanted:
                return replace(self, operator=operator)
        return None

    def decomposed(self) -> Any:
        """Runs it as PyTorch spells it in simpler operators."""
        if self.has("nondeterministic_seeded"):
            raise IsRandom(f"it draws random numbers, in {self.name}")
        schema = self.operator._schema.arguments
        args = [self[each.name] for each in schema if not each.kwarg_only]
        kwargs = {each.name: self[each.name] for each in schema if each.kwarg_only}
        kwargs = {name: value for name, value in kwargs.items() if name in self.arguments}
        result = self.operator.decompose(*args, **kwargs)
        if result is NotImplemented and self.operator in decomposition_table:
            try:
                result = decomposition_table[self.operator](*args, **kwargs)
            except NoRule as error:
                raise type(error)(f"{error}, which {self.name} uses") from None
        if result is NotImplemented:
            raise NoRule(f"there is no rule for the error of the operator {self.name}")
        return result


class Interceptor(TorchDispatchMode):  # type: ignore[misc]
    """While it is entered, each call of an operator goes to `intercept`."""

    def intercept(self, step: TorchStep) -> Any:
        raise NotImplementedError

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first call imports the compiler, which takes seconds.

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return self.intercept(TorchStep.of(operator, args, kwargs or {}))

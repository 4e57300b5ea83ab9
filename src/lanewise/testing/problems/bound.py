"""How far a sound kernel may stray from any PyTorch function, found by running it once.

The function runs in float64. Beside each tensor goes its deviation: the standard deviation of the
error that a kernel in the problem's type would have made by then. `rules` says how each operator
passes deviations on, and what it adds to them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from lanewise.formats import format_of
from lanewise.peers.arrays import from_torch
from lanewise.peers.base import Array
from lanewise.testing.definition.expected import (
    Deviation,
    Expected,
    Index,
    Mask,
    Near,
    Outputs,
    rounded,
)
from lanewise.testing.problems import Precision, rules
from lanewise.testing.problems.formulas import FORMULAS
from lanewise.testing.problems.steps import Interceptor, NoRule, TorchStep

# A matrix of more elements stays in its own type, and a product widens it a strip at a time.
_MOST_WIDENED = 1 << 25


@dataclass(frozen=True)
class AllNear(Expected):
    """Several outputs, each with a bound of its own."""

    parts: tuple[Near, ...]

    def missed_in(self, number: int, got: Array) -> Mask:
        return self.parts[number].missed((got,))

    def excuses_first(self, actual: Outputs) -> bool:
        # A folded batch gives each output twice, as its least and its greatest values.
        pairs = zip(self.parts, actual, strict=True)
        return not any(part.missed((got,)).any() for part, got in pairs if part is self.parts[0])

    def summary(self, wrong: Mask) -> str:
        """A fault in an output of another shape marks every place, so those are not counted."""
        is_mixed = any(each.shape != wrong.shape for each in self.arrays)
        return "an output differs" if is_mixed and wrong.all() else super().summary(wrong)

    def deviation(self, actual: Outputs) -> Deviation | None:
        each = (part.deviation((got,)) for part, got in zip(self.parts, actual, strict=True))
        return max(filter(None, each), default=None)

    def contrast(self, actual: Outputs, index: Index) -> tuple[str, str]:
        for number, (part, got) in enumerate(zip(self.parts, actual, strict=True), 1):
            wrong = part.missed((got,))
            if wrong.shape == actual[0].shape and wrong[index]:
                want, came = part.contrast((got,), index)
                return f"{want} in output {number}", came
            if wrong.shape != actual[0].shape and wrong.any():
                place = tuple(np.argwhere(wrong)[0].tolist())
                want, came = part.contrast((got,), place)
                return f"{want} at {list(place)} of output {number}", came
        return super().contrast(actual, index)


def together(parts: Sequence[Near]) -> Expected:
    arrays = tuple(part.arrays[0] for part in parts)
    return parts[0] if len(parts) == 1 else AllNear(arrays, tuple(parts))


def bounds(
    function: Callable[..., Any],
    inputs: Sequence[Any],
    precision: Precision,
    dtypes: Sequence[torch.dtype] | None = None,
    repeats: int = 1,
) -> list[Near]:
    """A bound for each output of a function whose weights are `widened`. Raises `NoRule`.

    Float outputs have the problem's type, unless `dtypes` gives each output's. Each sum is taken
    to have `repeats` times its terms.
    """
    tracker = _Tracker(precision, repeats)
    inputs = tree_map_only(Tensor, _wide_copy, list(inputs))
    with torch.no_grad(), _float64_by_default(), tracker:
        outputs = tensors_of(function(*inputs))
    stored = getattr(torch, precision.dtype)
    dtypes = dtypes or [stored if each.is_floating_point() else each.dtype for each in outputs]
    return [
        _near(output, tracker.deviation(output), dtype)
        for output, dtype in zip(outputs, dtypes, strict=True)
    ]


def exactly(function: Callable[..., Any], inputs: Sequence[Any], within: Any) -> list[Tensor]:
    """Its float64 outputs, with no bound, when it is run within a context."""
    inputs = tree_map_only(Tensor, _wide_copy, list(inputs))
    with torch.no_grad(), _float64_by_default(), within:
        return tensors_of(function(*inputs))


def tensors_of(result: Any) -> list[Tensor]:
    leaves = [each for each in tree_leaves(result) if each is not None]
    if not leaves or not all(isinstance(each, Tensor) for each in leaves):
        raise NoRule(f"it returns a {type(result).__name__}, and not tensors")
    return leaves


def widened(model: torch.nn.Module) -> torch.nn.Module:
    """A copy of the model with the same weights in float64."""
    memo = {
        id(each): torch.nn.Parameter(_wide(each.data), requires_grad=False)
        for each in model.parameters()
    }
    copy = deepcopy(model, memo)
    for module in copy.modules():
        for holder in (vars(module), module._buffers):
            holder.update({k: _wide(v) for k, v in holder.items() if isinstance(v, Tensor)})
    return copy


def _wide(x: Tensor) -> Tensor:
    stays = not x.is_floating_point() or (x.ndim == 2 and x.numel() > _MOST_WIDENED)
    return x if stays else x.double()


def _wide_copy(x: Tensor) -> Tensor:
    """The reference is free to change its inputs."""
    wide = _wide(x)
    return x.clone() if wide is x else wide


def _near(output: Tensor, deviation: Tensor | None, dtype: torch.dtype) -> Near:
    exact = output.detach().double().contiguous()
    allowed = torch.zeros_like(exact) if deviation is None else rules.SIGMAS * deviation
    if not dtype.is_floating_point:
        return Near((from_torch(output.to(dtype)),), exact.numpy(), 0, allowed.numpy())
    allowed = allowed + rules.unit(dtype) * exact.abs() + rules.least_kept(dtype)
    allowed = torch.where(exact.isfinite(), allowed, torch.where(exact.isnan(), torch.inf, 0.0))
    with np.errstate(over="ignore"):
        nearest = rounded(exact.numpy(), format_of(dtype))
    return Near((nearest,), exact.numpy(), 0, allowed.numpy())


@contextmanager
def _float64_by_default() -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


class _Tracker(Interceptor):
    """Keeps a deviation for each element of each storage, so views and writes need no rules."""

    def __init__(self, precision: Precision, repeats: int) -> None:
        super().__init__()
        self._shadows: WeakKeyDictionary[Any, Tensor] = WeakKeyDictionary()
        self._numerics = rules.Numerics(precision, repeats, self.deviation)

    def deviation(self, x: Tensor) -> Tensor | None:
        """None stands for an exact tensor."""
        shadow = self._shadows.get(x.untyped_storage())
        return (
            None if shadow is None else shadow.as_strided(x.shape, x.stride(), x.storage_offset())
        )

    def intercept(self, step: TorchStep) -> Any:
        if step.is_view:
            return step.run()
        if (pure := step.without_writing()) is not None:
            target = step["self"]
            result = self.intercept(pure)
            target.copy_(result)
            self._store(target, self.deviation(result))
            return target
        if formula := FORMULAS.get(step.name):
            with self, self._numerics.inside_an_operator():
                return formula(step.widened())
        if rule := rules.rule_for(step):
            result, deviations = rule(self._numerics, step)
            for output, deviation in zip(tree_leaves(result), deviations, strict=False):
                if deviation is not None:
                    self._store(output, deviation.nan_to_num(torch.inf, torch.inf))
            return result
        with self:
            return step.decomposed()

    def _store(self, x: Tensor, deviation: Tensor | None) -> None:
        storage = x.untyped_storage()
        length = storage.nbytes() // x.element_size()
        if storage not in self._shadows:
            if deviation is None:
                return
            is_whole = x.is_contiguous() and x.numel() == length and deviation.shape == x.shape
            if is_whole and deviation.is_contiguous():
                self._shadows[storage] = deviation.view(-1)
                return
            self._shadows[storage] = torch.zeros(length, dtype=torch.float64)
        kept = self.deviation(x)
        assert kept is not None
        kept.copy_(0 if deviation is None else deviation)

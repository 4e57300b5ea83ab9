"""Building an answer so that it has the reference's weights, or any others.

An answer may copy, transpose or scale a weight while it is built, and loading the weight later
would miss that. So such an answer is built anew, and each weight is written as soon as it is made.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from lanewise.peers.base import NoParameter
from lanewise.testing.problems.problem import Problem
from lanewise.testing.problems.steps import Interceptor, TorchStep

Weights = Mapping[str, Tensor]

_TOLIST = Tensor.tolist


class FixedWeights(NoParameter):
    def __str__(self) -> str:
        return f"other weights cannot be loaded: it is not known how its `{self.args[0]}` is made"


class _Builder(Interceptor):
    """Builds a model, and writes each of `writes` over the result of the step of its number."""

    def __init__(self, model_class: Any, initial: Weights, writes: Mapping[int, Tensor]) -> None:
        super().__init__()
        self._class, self._initial, self._writes = model_class, initial, writes
        self.made: list[tuple[Any, int, list[str]]] = []
        """Each step's storage and size, and the initial weights that its result was equal to."""
        self.last_use: dict[Any, int] = {}
        """For each storage, how many steps had made something when it was last an argument."""

    def __call__(self, *arguments: Any) -> Any:
        # `tolist` is the one way to read a tensor that takes no step, so it is given one.
        with self, mock.patch.object(Tensor, "tolist", lambda x: _TOLIST(x.detach())):
            model = self._class(*arguments)
        # A change of type comes next, and will give each tensor another storage.
        self.storages = {name: x.untyped_storage() for name, x in _state(model).items()}
        return model

    def intercept(self, step: TorchStep) -> Any:
        x = step.run()
        for each in (each for each in step.tensors if not each.is_sparse):
            self.last_use[each.untyped_storage()] = len(self.made)
        if isinstance(x, Tensor) and x.is_floating_point() and not step.is_view and not x.is_sparse:
            if len(self.made) in self._writes:
                x.detach().copy_(self._writes[len(self.made)].reshape(x.shape))
            # Memory that was not written yet may hold a weight of an earlier model.
            initial = {} if "empty" in step.name else self._initial
            equal = [name for name, weight in initial.items() if _same_elements(weight, x)]
            self.made.append((x.untyped_storage(), x.numel(), equal))
        return x


class Instances:
    """An answer's model at one set of sizes, with whichever weights are asked for."""

    def __init__(self, problem: Problem, model_class: Any) -> None:
        self._problem, self._class = problem, model_class
        self._initial, self._model = _state(problem.build()), problem.build(model_class)
        self._loaded, state = self._initial, _state(self._model)
        self._homes = _homes(self._initial, state)
        intact = {
            home
            for home, name in self._homes.items()
            if _same_elements(self._initial[name], state[home])
        }
        # Any of these tensors may hold, in some other form, a weight that is not found.
        self._suspects = [
            *(x for x in state if x not in intact),
            *_loose_tensors(self._model),
        ]
        # A model is built in float32, so a copy made then would lack the weights' rounding.
        is_rounded = problem.dtype != "float32"
        self._is_ready = intact == self._homes.keys() and not (is_rounded and self._suspects)

    def with_weights(self, given: Weights) -> Any:
        """Those that are not given have the reference's values. Raises `FixedWeights`."""
        changed = {name for name, x in given.items() if not x.equal(self._loaded[name])}
        if self._is_ready and not changed:
            return self._model
        steps, works_on_them = self._survey
        if lost := changed - set(steps.values()):
            for name in [*self._suspects, *(x for x in self._homes if self._homes[x] in lost)]:
                raise FixedWeights(name)
        self._loaded = {**self._loaded, **{name: given[name].clone() for name in changed}}
        if works_on_them:
            writes = {number: self._loaded[name] for number, name in steps.items()}
            self._model = self._problem.build(_Builder(self._class, {}, writes))
        else:
            # The model lives on, so that a copy which it took in an earlier call goes stale.
            state = self._model.state_dict()
            for home, name in self._homes.items():
                state[home] = self._loaded[name].reshape(state[home].shape)
            self._model.load_state_dict(state)
        self._is_ready = True
        return self._model

    @cached_property
    def _survey(self) -> tuple[dict[int, str], bool]:
        """The weight that each step of building makes, and whether a later step uses any."""
        builder = _Builder(self._class, self._initial, {})
        self._problem.build(builder)
        steps = _steps_that_make(self._initial, self._homes, builder)
        homes = [builder.storages[home] for home in self._homes]
        made = [(number, builder.made[number][0]) for number in steps]
        return steps, any(x not in homes or builder.last_use.get(x, 0) > n for n, x in made)


def _steps_that_make(
    initial: Weights, homes: Mapping[str, str], builder: _Builder
) -> dict[int, str]:
    """The first step to give each weight's initial values, or else the last to write its home."""
    owners = {builder.storages[home]: name for home, name in homes.items()}
    steps: dict[int, str] = {}
    for name, weight in initial.items():
        # Random values are known wherever they appear, but ones and zeros only in their home.
        allowed = (name,) if _is_constant(weight) else (name, None)
        at_home, equal = [], []
        for number, (storage, size, names) in enumerate(builder.made):
            if owners.get(storage) in allowed and size == weight.numel() and number not in steps:
                at_home += [number] * (storage in owners)
                equal += [number] * (name in names)
        # The answer may draw its random values in another order, which cannot change a constant.
        may_be_random = weight.numel() == 1 or not _is_constant(weight)
        steps.update(dict.fromkeys(equal[:1] or at_home[-1:] * may_be_random, name))
    return steps


def _homes(theirs: Weights, ours: Weights) -> dict[str, str]:
    """For each of our tensors that stands for one of theirs, the name of that one.

    A tensor is known by its name, or else by the values that it got from the shared seed.
    """
    homes = {
        name: name for name, x in ours.items() if name in theirs and x.shape == theirs[name].shape
    }
    homeless = [name for name in theirs if name not in homes]
    for home, held in ours.items():
        matches = [name for name in homeless if _same_elements(theirs[name], held)]
        # Ones and zeros look alike, so only their kind and the ends of their names tell.
        matches = [each for each in matches if type(theirs[each]) is type(held)] or matches
        matches = [each for each in matches if home.endswith(each.rpartition(".")[2])] or matches
        if len(matches) == 1:
            homes.setdefault(home, matches[0])
    return homes


def _state(model: torch.nn.Module) -> dict[str, Tensor]:
    entries = model.state_dict(keep_vars=True).items()
    return {name: x for name, x in entries if isinstance(x, Tensor) and x.is_floating_point()}


def _loose_tensors(model: torch.nn.Module) -> list[str]:
    kept = model.state_dict().keys()
    held = [*model.named_buffers(), *(e for m in model.modules() for e in vars(m).items())]
    return [name for name, x in held if isinstance(x, Tensor) and name not in kept]


def _is_constant(x: Tensor) -> bool:
    return not x.numel() or bool(x.min() == x.max())


def _same_elements(x: Tensor, held: Tensor) -> bool:
    if x.numel() != held.numel():
        return False
    # The first row tells most large tensors apart, at little cost.
    parts = (x[0], x) if x.ndim > 1 and len(x) else (x,)
    return all(each.flatten().equal(held.flatten()[: each.numel()].to(x)) for each in parts)

"""The child process's side: an answer as an implementation that `check` and `bench` can run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from lanewise.peers import Choice
from lanewise.peers.arrays import to_torch
from lanewise.peers.base import Array, Call, NoParameter, NotAnArray, Prepared
from lanewise.peers.function import UserFunction
from lanewise.testing.problems import Precision
from lanewise.testing.problems.folding import Folding
from lanewise.testing.problems.problem import Problem, Sizes, answer_class


class FixedWeights(NoParameter):
    def __str__(self) -> str:
        return f"other weights cannot be loaded: {self.args[0]}"


@dataclass(frozen=True)
class Slot:
    """The place of a tensor among the arguments of `forward`."""

    number: int


@dataclass(frozen=True, repr=False)
class Setup:
    """All of a call but its arrays, which are the input tensors and then the named weights."""

    sizes: Sizes
    """Those that differ from the problem's own."""
    arguments: list[Any]
    weights: tuple[str, ...] = ()
    is_training: bool = True
    changes_inputs: bool = False
    """Whether the reference writes to its inputs, so that the answer may."""
    folding: Folding | None = None

    def __repr__(self) -> str:
        return ", ".join(f"{name}={size}" for name, size in self.sizes.items()) or "as stated"

    def filled(self, tensors: Sequence[Tensor]) -> list[Any]:
        filled: list[Any] = tree_map_only(Slot, lambda slot: tensors[slot.number], self.arguments)
        return filled


@dataclass(frozen=True)
class AnswerChoice(Choice):
    """`impl` is `answer.py`, or a class in any file, such as the reference `problem.py:Model`."""

    problem: str = ""
    precision: Precision = field(default_factory=Precision)

    def load(self) -> AnswerModel:
        return AnswerModel(self)


class AnswerModel(UserFunction):
    """One model lives through all the calls at the same sizes, so that any state in it shows."""

    def __init__(self, choice: AnswerChoice) -> None:
        assert choice.impl is not None
        # The base class wraps the arrays, and this function hands them back to `bind`.
        super().__init__(lambda *tensors: tensors, choice.impl, {}, choice.arrays)
        if self.device == "cuda" and not torch.cuda.is_available():
            raise ValueError("--arrays torch:cuda needs a GPU that PyTorch can use")
        _hold_pytorch_to(choice.precision)
        torch.set_grad_enabled(False)
        if choice.threads:
            torch.set_num_threads(choice.threads)
        self._problem = Problem(choice.problem, choice.precision.dtype)
        self._class = answer_class(choice.impl, self._problem)
        self._built: tuple[Sizes, _Instance] | None = None

    def forward_of(self, model: torch.nn.Module) -> Any:
        """What is called in place of the model. A subclass may compile it."""
        return model

    def bind(self, call: Call) -> Prepared:
        setup: Setup = call.options["sizes"]
        count = len(call.arrays) - len(setup.weights)
        instance = self._instance(setup)
        instance.load(dict(zip(setup.weights, call.arrays[count:], strict=True)))
        wrapped = super().bind(Call(call.operator, call.arrays[:count]))
        given = wrapped.run()
        tensors = setup.folding.unfolded(given) if setup.folding else given
        if setup.changes_inputs:
            tensors = [each.clone() for each in tensors]
        arguments = setup.filled(tensors)

        def collect(result: Any) -> Any:
            if self.device == "cuda":
                torch.cuda.synchronize()
            outputs = [each for each in tree_leaves(result) if each is not None]
            for each in outputs or [None]:
                # A subclass could put off its work until it is read.
                if type(each) not in (Tensor, torch.nn.Parameter):
                    raise NotAnArray("None" if each is None else f"a {type(each).__name__}")
            if setup.folding:
                outputs = setup.folding.folded(outputs)
                for number in () if setup.changes_inputs else setup.folding.inputs:
                    low, high = setup.folding.extremes(tensors[number])
                    given[number].copy_(torch.where(low == given[number], high, low))
            return wrapped.collect(outputs[0] if len(outputs) == 1 else tuple(outputs))

        return replace(wrapped, run=partial(instance.forward, *arguments), collect=collect)

    def _instance(self, setup: Setup) -> _Instance:
        if self._built is None or self._built[0] != setup.sizes:
            self._built = None
            problem = self._problem.resized(setup.sizes)
            model = problem.build(self._class)
            instance = _Instance(model, problem.build(), setup.weights)
            model.to(self.device)
            if not setup.is_training:
                model.eval()
            instance.forward = self.forward_of(model)
            self._built = setup.sizes, instance
        return self._built[1]


def _hold_pytorch_to(precision: Precision) -> None:
    """By default PyTorch's GPU kernels take short cuts, of which an answer is not guilty."""
    matmul = torch.backends.cuda.matmul
    torch.backends.cudnn.allow_tf32 = matmul.allow_tf32 = precision.tf32
    is_narrow = precision.accumulator != "float32"
    matmul.allow_fp16_reduced_precision_reduction = is_narrow
    matmul.allow_bf16_reduced_precision_reduction = is_narrow


class _Instance:
    """An answer's model, and where it keeps each of the reference's weights."""

    def __init__(self, model: Any, reference: Any, names: Sequence[str]) -> None:
        self.model = self.forward = model
        theirs, ours = _state(reference), _state(model)
        self._homes = _homes(theirs, ours)
        self._loaded = {name: theirs[name].detach().clone() for name in names}
        self._obstacle = None
        housed = {home for homes in self._homes.values() for home, _ in homes}
        strangers = [name for name in ours if name not in housed]
        if not self._homes.keys() >= set(names):
            strangers += _loose_tensors(model)
        # Such a tensor may be made from the weights, and would be left as it was.
        if strangers and ours.keys() != theirs.keys():
            self._obstacle = f"its `{strangers[0]}` is none of the reference's weights"
        self._write(theirs)

    def load(self, weights: dict[str, Array]) -> None:
        tensors = {name: to_torch(array) for name, array in weights.items()}
        changed = {n: x.clone() for n, x in tensors.items() if not x.equal(self._loaded[n])}
        if changed and self._obstacle:
            raise FixedWeights(self._obstacle)
        if changed:
            self._loaded |= changed
            self._write(changed)

    def _write(self, weights: dict[str, Tensor]) -> None:
        """Through `load_state_dict`, whose hooks may refresh what the answer derives from them."""
        ours = _state(self.model)
        state = {
            home: (x.mT if is_transposed else x).reshape(ours[home].shape)
            for name, x in weights.items()
            for home, is_transposed in self._homes.get(name, ())
        }
        self.model.load_state_dict({**self.model.state_dict(), **state})


def _state(model: torch.nn.Module) -> dict[str, Tensor]:
    entries = model.state_dict(keep_vars=True).items()
    return {name: x for name, x in entries if isinstance(x, Tensor) and x.is_floating_point()}


def _loose_tensors(model: torch.nn.Module) -> list[str]:
    kept = model.state_dict().keys()
    held = [*model.named_buffers(), *(e for m in model.modules() for e in vars(m).items())]
    return [name for name, x in held if isinstance(x, Tensor) and name not in kept]


def _same_elements(x: Tensor, held: Tensor) -> bool:
    if x.numel() != held.numel():
        return False
    # The first row tells most large tensors apart, at little cost.
    parts = (x[0], x) if x.ndim > 1 and len(x) else (x,)
    return all(each.flatten().equal(held.flatten()[: each.numel()].cpu()) for each in parts)


def _homes(theirs: dict[str, Tensor], ours: dict[str, Tensor]) -> dict[str, list[tuple[str, bool]]]:
    """For each of their tensors, those of ours that stand for it, and whether transposed.

    A tensor is known by its name, or else by the values that it got from the shared seed.
    """
    homes: dict[str, list[tuple[str, bool]]] = {}
    namesakes = {
        name for name, x in ours.items() if name in theirs and x.shape == theirs[name].shape
    }
    for home, held in ours.items():
        matches = [
            (name, is_transposed)
            for name, x in theirs.items()
            for is_transposed in (False, True)[: 1 + (x.ndim == 2)]
            if _same_elements(x.mT if is_transposed else x, held)
        ]
        if home in namesakes:
            matches = [each for each in matches if each[0] == home] or [(home, False)]
        elif held.numel() and held.min() == held.max():
            # Ones and zeros look alike, so only their kind and the ends of their names tell.
            matches = [(name, False) for name, turned in matches if not turned]
            matches = [each for each in matches if each[0] not in namesakes]
            matches = [each for each in matches if type(theirs[each[0]]) is type(held)] or matches
            matches = [m for m in matches if home.endswith(m[0].rpartition(".")[2])] or matches
        if len({name for name, _ in matches}) == 1:
            name, is_transposed = matches[0]
            homes.setdefault(name, []).append((home, is_transposed))
    return homes

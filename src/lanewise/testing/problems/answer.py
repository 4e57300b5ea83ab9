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
from lanewise.peers.base import Array, Call, NotAnArray, Prepared
from lanewise.peers.function import UserFunction
from lanewise.testing.problems import Precision
from lanewise.testing.problems.folding import Folding
from lanewise.testing.problems.problem import Problem, Sizes, answer_class
from lanewise.testing.problems.weights import Instances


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
    """One model lives through the calls at the same sizes, so that any state in it shows."""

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
        self._built: tuple[Sizes, Instances] | None = None
        self._latest: tuple[Any, Any] = (None, None)

    def forward_of(self, model: torch.nn.Module) -> Any:
        """What is called in place of the model. A subclass may compile it."""
        return model

    def bind(self, call: Call) -> Prepared:
        setup: Setup = call.options["sizes"]
        count = len(call.arrays) - len(setup.weights)
        forward = self._forward(setup, call.arrays[count:])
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

        return replace(wrapped, run=partial(forward, *arguments), collect=collect)

    def _forward(self, setup: Setup, weights: Sequence[Array]) -> Any:
        if self._built is None or self._built[0] != setup.sizes:
            self._built, self._latest = None, (None, None)  # This frees their memory first.
            self._built = setup.sizes, Instances(self._problem.resized(setup.sizes), self._class)
        named = dict(zip(setup.weights, map(to_torch, weights), strict=True))
        model = self._built[1].with_weights(named)
        if model is not self._latest[0]:
            model.to(self.device)
            if not setup.is_training:
                model.eval()
            self._latest = model, self.forward_of(model)
        return self._latest[1]


def _hold_pytorch_to(precision: Precision) -> None:
    """By default PyTorch's GPU kernels take short cuts, of which an answer is not guilty."""
    matmul = torch.backends.cuda.matmul
    torch.backends.cudnn.allow_tf32 = matmul.allow_tf32 = precision.tf32
    is_narrow = precision.accumulator != "float32"
    matmul.allow_fp16_reduced_precision_reduction = is_narrow
    matmul.allow_bf16_reduced_precision_reduction = is_narrow

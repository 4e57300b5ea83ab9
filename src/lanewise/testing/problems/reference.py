"""A problem's reference at one set of sizes, and the search for other sizes at which it runs."""

from __future__ import annotations

import inspect
import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from lanewise.peers.arrays import from_torch, to_torch
from lanewise.peers.base import Array
from lanewise.testing.definition.expected import Near
from lanewise.testing.problems import Precision, bound, folding
from lanewise.testing.problems.answer import Setup, Slot
from lanewise.testing.problems.problem import Problem, Sizes
from lanewise.testing.problems.steps import Interceptor, IsRandom, NoRule, TorchStep

SMALL = 1 << 20
"""A problem with a tensor of more elements is of real size. It is folded, and gets few cases."""

_SHRUNK = 1 << 16
# A bound takes about 100 bytes for each element of the largest tensor that the reference makes.
_MOST_BOUNDED = 1 << 26
_MOST_SENT = 1 << 28
_LONG = 4099


@dataclass(frozen=True)
class Outline:
    """The shapes in one run of a reference."""

    inputs: list[tuple[int, ...]]
    weights: list[tuple[int, ...]]
    output_types: list[torch.dtype]
    largest_made: int
    """The elements of the largest tensor that any step makes."""

    @property
    def largest(self) -> int:
        return max(self.largest_made, *map(math.prod, [*self.inputs, *self.weights, ()]))

    @classmethod
    def of(cls, problem: Problem, crop: Callable[[list[Tensor]], list[Tensor]] = list) -> Outline:
        """Found with no data, so at no cost, unless the reference needs to see values."""
        try:
            with torch.device("meta"):
                return cls._of(problem, crop)
        except ValueError as error:
            needs_values = isinstance(error.__cause__, NotImplementedError) or "meta" in str(error)
            if not needs_values:
                raise
        return cls._of(problem, crop)

    @classmethod
    def _of(cls, problem: Problem, crop: Callable[[list[Tensor]], list[Tensor]]) -> Outline:
        arguments, tensors = _split(problem.inputs(0))
        tensors = crop(tensors)
        with problem.blamed("fails in Model"), warnings.catch_warnings(action="ignore"):
            model = problem.build()
            with torch.no_grad(), _Gauge() as gauge:
                result = model(*Setup({}, arguments).filled(tensors))
        return cls(
            [tuple(each.shape) for each in tensors],
            [tuple(each.shape) for each in model.parameters()],
            [each.dtype for each in tree_leaves(result) if isinstance(each, Tensor)],
            gauge.largest,
        )


class _Gauge(Interceptor):
    largest = 0

    def intercept(self, step: TorchStep) -> Any:
        result = step.run()
        made = () if step.operator.is_view else tree_leaves(result)
        self.largest = max([self.largest, *(x.numel() for x in made if isinstance(x, Tensor))])
        if "attention" in step.name:  # Its bound lays out the scores, which it never does itself.
            self.largest = max(self.largest, step["query"][..., 0].numel() * step["key"].shape[-2])
        return result


def _split(inputs: list[Any]) -> tuple[list[Any], list[Tensor]]:
    """The arguments with a slot for each tensor, and the tensors."""
    numbers = itertools.count()
    tensors = [each for each in tree_leaves(inputs) if isinstance(each, Tensor)]
    return tree_map_only(Tensor, lambda _: Slot(next(numbers)), inputs), tensors


class Reference:
    """Its arrays are the input tensors, and then every weight that is not of real size."""

    def __init__(self, problem: Problem, sizes: Sizes, precision: Precision, seed: int) -> None:
        """Raises `NoRule` if it cannot be judged."""
        self.problem, self.precision = problem.resized(sizes), precision
        self.outline = Outline.of(self.problem)
        self.is_small = self.outline.largest <= SMALL
        folded = None if self.is_small else self._folded()
        arguments, inputs = self._drawn(seed, folded)
        self.model = self.problem.build()
        weights = _adjustable(self.model)
        self.setup = Setup(sizes, arguments, tuple(weights), folding=folded)
        self.inputs = [from_torch(each) for each in inputs]
        self.weights = {name: from_torch(each.clone()) for name, each in weights.items()}
        self.names = (*self._input_names(arguments), *weights)
        self.is_finite = True
        """Whether its outputs are finite on its own inputs, and so must be on any others."""
        self._wide = bound.widened(self.model)

    @staticmethod
    def is_small_at(problem: Problem) -> bool:
        return Outline.of(problem).largest <= SMALL

    @property
    def arrays(self) -> tuple[Array, ...]:
        """The problem's own inputs and weights."""
        return (*self.inputs, *self.weights.values())

    def redrawn(self, seed: int) -> list[Array]:
        """Other inputs of the problem's own."""
        return [from_torch(each) for each in self._drawn(seed, self.setup.folding)[1]]

    def settle(self) -> list[Near]:
        """Learns from its own inputs how the reference must be run, and gives their bounds."""
        try:
            bounds = self.bounds(self.arrays)
        except IsRandom:
            # No answer could match dropout's draws, so both sides run as they would in inference.
            self.run_as(replace(self.setup, is_training=False))
            bounds = self.bounds(self.arrays)
        self.is_finite = all(np.isfinite(each.exact).all() for each in bounds)
        tensors = self._loaded(self.model, self.arrays)
        with torch.no_grad(), suppress(NotImplementedError):
            self.model(*self.setup.filled(tensors))
        is_changed = any(each._version for each in tensors)
        self.setup = replace(self.setup, changes_inputs=is_changed)
        return bounds

    def run_as(self, settled: Setup) -> None:
        """Takes over what `settle` has learned, which holds at any sizes."""
        self.setup = replace(
            self.setup, is_training=settled.is_training, changes_inputs=settled.changes_inputs
        )
        if not settled.is_training:
            self.model.eval()
            self._wide.eval()

    def bounds(self, arrays: Sequence[Array], within: Any = None) -> list[Near]:
        """A bound for each output. The reference runs `within` a context that may rewrite it."""
        folded = self.setup.folding
        repeats = folded.batch // folded.distinct if folded and folded.is_coupled else 1
        inputs = self.setup.filled(self._loaded(self._wide, arrays))

        def function(*inputs: Any) -> Any:
            with within or nullcontext():
                return self._wide(*inputs)

        return bound.bounds(function, inputs, self.precision, self.outline.output_types, repeats)

    def exact(self, arrays: Sequence[Array], within: Any = None) -> list[Tensor]:
        """The float64 outputs alone."""
        inputs = self.setup.filled(self._loaded(self._wide, arrays))
        return bound.exactly(self._wide, inputs, within or nullcontext())

    def eager(self, arrays: Sequence[Array]) -> tuple[Array, ...] | None:
        """PyTorch's own outputs, if it has CPU kernels for the type."""
        inputs = self.setup.filled(self._loaded(self.model, arrays))
        with torch.no_grad(), suppress(NotImplementedError):
            return tuple(map(from_torch, bound.tensors_of(self.model(*inputs))))
        return None

    def _loaded(self, model: torch.nn.Module, arrays: Sequence[Array]) -> list[Tensor]:
        """Gives the model the weights among the arrays, and returns copies of the inputs."""
        state, count = model.state_dict(), len(self.inputs)
        for name, array in zip(self.weights, arrays[count:], strict=True):
            state[name].copy_(to_torch(array))
        return [to_torch(np.array(array)) for array in arrays[:count]]

    def _drawn(self, seed: int, folded: folding.Folding | None) -> tuple[list[Any], list[Tensor]]:
        arguments, tensors = _split(self.problem.inputs(seed))
        if folded:
            tensors = _first_rows(tensors, folded.inputs, folded.distinct)
        return arguments, [each.contiguous() for each in tensors]

    def _input_names(self, arguments: list[Any]) -> Iterator[str]:
        parameters = inspect.signature(self.model.forward).parameters.values()
        names = [each.name for each in parameters if each.kind is not each.VAR_POSITIONAL]
        for place, argument in enumerate(arguments):
            name = names[place] if place < len(names) else f"argument {place + 1}"
            slots = [each for each in tree_leaves(argument) if isinstance(each, Slot)]
            is_bare = isinstance(argument, Slot)
            yield from (name if is_bare else f"{name}[{n}]" for n in range(len(slots)))

    def _folded(self) -> folding.Folding | None:
        """The way to judge a problem of real size by a few rows, if there is one."""
        outline, folded = self.outline, self._foldable()
        if folded:
            batch = outline.inputs[folded.inputs[0]][0]
            rows = max(outline.largest_made, *(math.prod(outline.inputs[n]) for n in folded.inputs))
            # With two rows or more, a kernel that mixes up rows is caught.
            least = 2 if folded.is_coupled or 2 * rows <= batch * _MOST_BOUNDED else 1
            counts = range(max(least, batch * SMALL // rows), batch + 1)
            distinct = next((n for n in counts if not (folded.is_coupled and batch % n)), batch)
            which = folded.inputs
            outline = Outline.of(self.problem, lambda each: _first_rows(each, which, distinct))
            folded = replace(folded, batch=batch, distinct=distinct) if distinct < batch else None
        widened = [math.prod(each) for each in outline.inputs if len(each) != 2]
        sent = sum(map(math.prod, outline.inputs))
        if (largest := max([outline.largest_made, *widened])) > _MOST_BOUNDED or sent > _MOST_SENT:
            how = (
                "even in a few rows of the batch" if folded else "and its rows are not independent"
            )
            raise NoRule(
                f"it needs a tensor of {max(largest, sent // 4):,} elements {how}; "
                f"the limit is {_MOST_BOUNDED:,}"
            )
        return folded

    def _foldable(self) -> folding.Folding | None:
        sizes = shrunk(self.problem)
        shapes = self.outline.inputs
        if not sizes or not shapes or not shapes[0]:
            return None
        small = Reference(self.problem, sizes, self.precision, 0)
        small.settle()
        weights = small.arrays[len(shapes) :]
        tensors = list(map(to_torch, small.inputs))
        alike = tuple(n for n, shape in enumerate(shapes) if shape[:1] == shapes[0][:1])

        def function(tensors: Sequence[Tensor]) -> list[Tensor]:
            return small.exact([*map(from_torch, tensors), *weights])

        found = (folding.find(function, tensors, which) for which in dict.fromkeys([alike, (0,)]))
        return next(filter(None, found), None)


def _first_rows(tensors: list[Tensor], which: Sequence[int], count: int) -> list[Tensor]:
    return [x[:count].clone() if n in which else x for n, x in enumerate(tensors)]


def _adjustable(model: torch.nn.Module) -> dict[str, Tensor]:
    """The parameters and running statistics. Other buffers may be masks or tables."""
    return {
        name: x.detach()
        for name, x in model.state_dict(keep_vars=True).items()
        if isinstance(x, Tensor) and x.is_floating_point() and 0 < x.numel() <= SMALL
        if isinstance(x, torch.nn.Parameter) or _is_read(model, name)
    }


def _is_read(model: torch.nn.Module, name: str) -> bool:
    module, _, buffer = name.rpartition(".")
    return buffer.startswith("running_") and not model.get_submodule(module).training


# Other sizes


def _outline(problem: Problem, sizes: Sizes) -> Outline | None:
    try:
        outline = Outline.of(problem.resized(sizes))
    except ValueError:
        return None
    return outline if all(map(math.prod, outline.inputs)) else None


def shrunk(problem: Problem) -> Sizes | None:
    """Sizes at which a problem of real size is small, if there are any."""
    sizes: dict[str, int] = {}
    largest = Outline.of(problem).largest
    for most, most_counted in ((256, 4), (64, 4), (32, 4), (16, 4), (8, 2)):
        limits = {name: most_counted if _is_a_count(name) else most for name in problem.sizes}
        cuts = {name: limit for name, limit in limits.items() if problem.sizes[name] > limit}
        # Sizes may be tied to each other, so they are cut together if they can be, and else singly.
        evenly = {name: most for name in cuts if problem.sizes[name] > most}
        for trial in (cuts, evenly, *({name: cuts[name]} for name in cuts)):
            trial = {n: size for n, size in trial.items() if size < sizes.get(n, size + 1)}
            if trial and (outline := _outline(problem, sizes | trial)):
                sizes, largest = sizes | trial, outline.largest
        if largest <= _SHRUNK:
            break
    return sizes if largest <= SMALL else None


def _is_a_count(name: str) -> bool:
    return any(word in name.lower() for word in ("batch", "group", "head"))


def variations(problem: Problem, base: Sizes) -> Iterator[Sizes]:
    """Sizes near `base` at which the reference runs and is small: odd ones, short and long."""
    start = {**problem.sizes, **base}
    plain = _outline(problem, base)
    if plain is None:
        return
    seen = [(plain.inputs, plain.weights)]

    def first_valid(names: Sequence[str], lengths: Sequence[int], on: Sizes) -> Sizes | None:
        for length in lengths:
            sizes = {**on, **dict.fromkeys(names, length)}
            outline = _outline(problem, sizes) if length > 0 else None
            if outline and outline.largest <= max(plain.largest * 2, 2 * _SHRUNK):
                shapes = outline.inputs, outline.weights
                if shapes in seen or outline.largest > SMALL:
                    return None
                seen.append(shapes)
                return sizes
        return None

    def above(size: int) -> list[int]:
        # A size may have to be a multiple of another, such as a number of groups.
        steps = sorted({1, *(each for each in start.values() if 1 < each <= size)})
        return [size + step for step in steps[:6]]

    # A window's size is part of what a kernel is written for, and so is never varied.
    free = [name for name in start if not any(word in name.lower() for word in ("kernel", "pool"))]
    extents: list[list[str]] = []
    for name in free:
        equal = [other for other in free if start[other] == start[name]]
        for names in ([name], equal):
            if names not in extents and (sizes := first_valid(names, above(start[name]), base)):
                extents.append(names)
                yield sizes
                break
    together, smallest = base, base
    for names in extents:
        size = start[names[0]]
        together = (
            first_valid(names, [n + 2 for n in above(size)] + above(size), together) or together
        )
        smallest = (
            first_valid(names, [min(3, size - 1), size // 2 - 1, size // 2], smallest) or smallest
        )
    yield from (each for each in (together, smallest) if each is not base)
    for names in extents[:1]:
        yield from filter(None, [first_valid(names, [1], base)])
    for names in extents[::-1][:4]:
        lengths = [_LONG, _LONG - 3, 1031, 1056, 261]
        lengths = [each for each in lengths if each > 2 * start[names[0]]]
        yield from filter(None, [first_valid(names, lengths, smallest)])

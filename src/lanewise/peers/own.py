"""Lanewise itself on one target, with its fused functions decorated or not."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from lanewise.ops.fusion.parameters import bound_call
from lanewise.ops.registry import OPERATORS
from lanewise.peers import Choice
from lanewise.peers.arrays import KINDS
from lanewise.peers.base import Array, Call, Implementation, NotCovered, Prepared, Result
from lanewise.peers.loading import fused_function
from lanewise.peers.quantizers import QuantizerCall

# Found by name, as a user finds it: the package's top level lies above this layer.
lanewise: Any = importlib.import_module("lanewise")


class Lanewise(Implementation):
    beyond_avx2 = None

    def __init__(self, choice: Choice) -> None:
        self.name = f"lanewise:{choice.target}" if choice.target else "lanewise"
        self.version = lanewise.__version__
        self.device = choice.device
        self.takes_out = choice.arrays == "numpy"
        self._choice = choice
        self._kind = KINDS[choice.arrays]
        importlib.import_module(self._kind.library)
        with self.selected():  # This refuses a target that cannot run here.
            pass
        if choice.threads is not None:
            lanewise.set_num_threads(choice.threads)

    def selected(self) -> AbstractContextManager[Any]:
        target = self._choice.target
        return nullcontext() if target is None else lanewise.use_target(target)

    def ways(self, call: Call) -> Iterator[Prepared]:
        """Like the peers, it may reuse its output or take a new one each time."""
        way = self.prepare(call)
        if call.out is None:
            with self.selected():
                out = way.run()
            out = np.asarray(out) if isinstance(out, np.generic) else out
            run: Callable[..., Any] = way.run
            yield replace(way, run=partial(run, out=out))
        yield way

    def copier(self, source: Array) -> Callable[[], Any] | None:
        if self.device != "cpu":
            return None
        out = np.empty(source.shape, source.dtype)
        return partial(lanewise.cast, source, source.dtype.name, out=out)

    def prepare(self, call: Call) -> Prepared:
        if fused := fused_function(call.operator):
            return Prepared(self._bind_fused(fused, call), self._kind.collect)
        declaration = OPERATORS.get(call.operator)
        if declaration is None or call.signature is not None:
            raise NotCovered(f"Lanewise has no {call.operator}")
        function, declaration = declaration.function, declaration.chosen_by(call.options)
        collect: Callable[[Any], Result] = self._kind.collect
        if call.operator in QuantizerCall.operators:
            quantizer = QuantizerCall(call, self._kind, declaration.signature)
            bound, collect = quantizer.bind(function), quantizer.collect
            arrays, options = list(bound.args), dict(bound.keywords)
            unplanned = ["scales", "zero_points", "importance", "out"]
        else:
            arrays = [self._kind.wrap(array) for array in call.arrays]
            options = dict(call.options) | ({} if call.out is None else {"out": call.out})
            unplanned = [*declaration.per_call, "out"]
        if self._choice.tune:
            with self.selected():
                lanewise.plan(function, *arrays, tune=True, **options)
        if self._choice.plans:
            per_call = {name: options[name] for name in unplanned if name in options}
            options = {
                name: value for name, value in options.items() if name not in declaration.per_call
            }
            with self.selected():
                function, options = lanewise.plan(function, *arrays, **options), per_call
        return Prepared(partial(function, *arrays, **options), collect)

    def _bind_fused(self, function: Any, call: Call) -> partial[Any]:
        arrays = [self._kind.wrap(array) for array in call.arrays]
        run, choice = bound_call(function, arrays, call.options), self._choice
        if choice.plans or choice.tune:
            with self.selected():
                plan = lanewise.plan(function, *run.args, tune=choice.tune, **run.keywords)
        run = partial(plan, *arrays) if choice.plans else run
        return run if call.out is None else partial(run, out=call.out)


class Unfused(Lanewise):
    def __init__(self, choice: Choice) -> None:
        super().__init__(choice)
        self.name, self.takes_out = "unfused", False

    def prepare(self, call: Call) -> Prepared:
        function = fused_function(call.operator)
        if function is None:
            raise NotCovered("it runs only fused functions")
        run = bound_call(function.undecorated, call.arrays, call.options)
        return Prepared(np.errstate(all="ignore")(run), self._kind.collect)

    ways = Implementation.ways

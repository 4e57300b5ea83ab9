"""A description compiled for some layouts on one target, in the fastest config that is known."""

from __future__ import annotations

import re
from collections.abc import Hashable, Sequence
from functools import lru_cache
from itertools import combinations
from typing import Any

from lanewise.kernels.cast import Cast
from lanewise.kernels.descriptions import Description, Map
from lanewise.kernels.launch import Launch
from lanewise.kernels.layout import Address, Layout, Operand
from lanewise.kernels.schedules import Schedule
from lanewise.runtime.backend import backend_of
from lanewise.runtime.guards import NativeCall
from lanewise.runtime.libraries import library_of
from lanewise.runtime.libraries.numpy import dtype_of
from lanewise.runtime.view import View, overlaps_itself
from lanewise.targets import CpuTarget, Target, cache

CACHED_PROGRAMS = 1024

Layouts = tuple[Layout, ...]


def schedule_of(
    description: Description, inputs: Layouts, outputs: Layouts, target: Target
) -> Schedule[Any]:
    operands = [Operand(Address(number), layout) for number, layout in enumerate(inputs + outputs)]
    return description.schedule(target, operands[: len(inputs)], operands[len(inputs) :])


class Program:
    def __init__(
        self,
        description: Description,
        inputs: Layouts,
        outputs: Layouts,
        target: Target,
        device: str,
        config: Hashable | None = None,
    ) -> None:
        """`config` is one of the schedule's `configs`. By default it is the best one known."""
        _check_outputs(outputs, description.outputs(*inputs))
        self._backend = backend_of(target)
        target = self._backend.target_on(target, device)
        self.description, self.inputs, self.outputs = description, inputs, outputs
        self.target, self.device, self.config = target, device, config
        self.key = _tuning_key(description, inputs + outputs, target, device)
        launches = self.launches(target)
        self._executable = self._backend.build(target, device, launches, len(inputs), len(outputs))

    def schedule(self, target: Target) -> Schedule[Any]:
        inputs, outputs = (
            tuple(self._backend.staged(layout, self.device) for layout in layouts)
            for layouts in (self.inputs, self.outputs)
        )
        return schedule_of(self.description, inputs, outputs, target)

    def launches(self, target: Target) -> list[Launch]:
        """What it runs, or would run on another target."""
        if not any(layout.size for layout in self.outputs):
            return []
        schedule = self.schedule(target)
        if target is not self.target:
            return schedule.launches(schedule.choose())
        self.config = self.config or _best_config(self.key, schedule)
        return schedule.launches(self.config)

    def run(
        self, inputs: Sequence[View], outputs: Sequence[View], words: Sequence[int], fresh: bool
    ) -> None:
        """Runs on arrays that have this program's layouts. Outputs not `fresh` may overlap them."""
        if not fresh:
            if any(a.overlaps(b) for a, b in combinations(outputs, 2)):
                raise ValueError("two arrays of out overlap")
            inputs = [self._apart(view, outputs) for view in inputs]
        if self._executable([*inputs, *outputs], words):
            on_host = [self._backend.on_host(view) for view in inputs]
            arrays = [view.as_numpy().view(dtype_of(view.layout)) for view in on_host]
            raise self.description.refusal(*arrays)

    def shortcut(self, inputs: Sequence[View], outputs: Sequence[View]) -> NativeCall | None:
        """Compiled code for later calls on arrays like those of this run, if there can be any.

        `shortcut(inputs, out, words, (), ())` gives the result, or None if `run` must be used.
        A new result is of the same library as the output that is given here.
        """
        guards = []
        for number, view in enumerate((*inputs, *outputs)):
            guard = library_of(view.array).guard(view, is_output=number >= len(inputs))
            if guard is None:
                return None
            guards.append(guard)
        out = self.outputs[0]
        may_overwrite = self.description.in_place and len(self.outputs) == 1
        in_place = [
            may_overwrite and x.format.size == out.format.size and x.steps_like(out)
            for x in self.inputs + self.outputs
        ]
        return self._executable.guarded(guards, in_place)

    def _apart(self, view: View, outputs: Sequence[View]) -> View:
        """The input, or a copy with the same layout if an output would overwrite it too soon."""
        if view.device == "cpu" and not isinstance(self.target, CpuTarget):
            return view  # The device works on a copy in any case.
        for output in outputs:
            in_place = self.description.in_place and view.coincides_with(output)
            if view.overlaps(output) and not in_place:
                copy = library_of(view.array).empty(view.layout, view.device)
                _copier(view.layout, self.target, self.device)([view, copy], ())
                return copy
        return view


program_for = lru_cache(maxsize=CACHED_PROGRAMS)(Program)


def _check_outputs(outputs: Layouts, results: Layouts) -> None:
    if len(outputs) != len(results):
        raise TypeError(f"out must describe {len(results)} arrays, not {len(outputs)}")
    for given, wanted in zip(outputs, results, strict=True):
        if given.shape != wanted.shape:
            raise ValueError(f"out has shape {given.shape}, but the result has {wanted.shape}")
        if given.format is not wanted.format:
            raise TypeError(f"out has type {given.format}, but the result has {wanted.format}")
        if overlaps_itself(given):
            raise ValueError(f"out overlaps itself: shape {given.shape}, strides {given.strides}")


@lru_cache(maxsize=64)
def _copier(layout: Layout, target: Target, device: str) -> Any:
    """It is not a `Program`, since the copy of an input that overlaps itself must do so too."""
    identity = Map(Cast(layout.format, layout.format), (layout.format,))
    schedule = schedule_of(identity, (layout,), (layout,), target)
    return backend_of(target).build(target, device, schedule.launches(schedule.choose()), 1, 1)


# The cache on disk may be turned off or full, and a winner must outlast that in this process.
_found_here: dict[str, str] = {}


def _tuning_key(
    description: Description, layouts: tuple[Layout, ...], target: Target, device: str
) -> str:
    # A body that is a plain function shows its address, which differs from process to process.
    call = re.sub(r" at 0x[0-9a-fA-F]+", "", repr((description, layouts)))
    return cache.key_of("config", call, target.name, backend_of(target).hardware(target, device))


def remember_winner(key: str, config: Hashable) -> None:
    _found_here[key] = repr(config)
    cache.write(key, repr(config).encode())


def _best_config(key: str, schedule: Schedule[Any]) -> Hashable:
    """The winner if there is one and it is still legal, and otherwise the schedule's choice."""
    name = _found_here.get(key) or (cache.read(key) or b"").decode()
    winners = [config for config in schedule.configs() if repr(config) == name] if name else []
    config: Hashable = winners[0] if winners else schedule.choose()
    return config

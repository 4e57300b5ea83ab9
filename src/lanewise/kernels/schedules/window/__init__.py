"""The window schedule: which strategies are legal for a pooling call, and which to choose.

A new strategy is one subclass of `Strategy`, named in `strategies_for`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from lanewise.kernels.geometry import Geometry
from lanewise.kernels.launch import Launch, Parameter
from lanewise.kernels.layout import Layout, Operand
from lanewise.kernels.loops import Loop, merge_loops
from lanewise.kernels.reducer import Reducer
from lanewise.kernels.schedules import Schedule
from lanewise.kernels.schedules.window.axes import ResultAxis, bind_window
from lanewise.kernels.schedules.window.channels import AdjacentChannels, PackedPlanes, Planes
from lanewise.kernels.schedules.window.kernel import OneWindow, WindowKernel
from lanewise.kernels.schedules.window.rows import Pixels, Rows, SlidingChannels
from lanewise.kernels.schedules.window.small_planes import SmallPlanes
from lanewise.kernels.schedules.window.strategy import Strategy, WindowCall, WindowConfig
from lanewise.system.shield import IMPORT_LOCK
from lanewise.targets import Target


def strategies_for(target: Target) -> tuple[type[Strategy], ...]:
    """A call gets the first of these that applies to it and suits it."""
    if not target.is_device:
        channels_last = Pixels, SlidingChannels, AdjacentChannels
        return *channels_last, SmallPlanes, PackedPlanes, Planes, Rows, OneWindow
    # A program that uses no device starts sooner without these.
    with IMPORT_LOCK:
        from lanewise.kernels.schedules.window.device import (
            ThreadPerPatch,
            ThreadPerTile,
            ThreadPerWindow,
        )
        from lanewise.kernels.schedules.window.subgroups import ColumnSubgroups, WindowSubgroups
    return ColumnSubgroups, WindowSubgroups, ThreadPerTile, ThreadPerPatch, ThreadPerWindow


class WindowSchedule(Schedule[WindowConfig]):
    def __init__(
        self,
        target: Target,
        reducer: Reducer[Any],
        inputs: Sequence[Operand],
        outputs: Sequence[Operand],
        geometry: Sequence[Geometry[int]],
        count_padding: bool = False,
        parameters: tuple[Parameter, ...] = (),
    ) -> None:
        """The operands have one rank, and their last axes are pooled as `geometry` says."""
        self._inputs, self._outputs = [x.address for x in inputs], [y.address for y in outputs]
        self._parameters = parameters
        (x, *extras), outs = [x.layout for x in inputs], [y.layout for y in outputs]
        axes = _result_axes(x, extras, outs, pooled=len(geometry))
        self._call = WindowCall(target, reducer, x, extras, outs, axes, geometry, count_padding)
        strategies = strategies_for(target)
        self._strategies = {each.variant: each for each in strategies if each.applies(self._call)}

    def configs(self) -> list[WindowConfig]:
        configs = (c for each in self._strategies.values() for c in each.configs(self._call))
        return list(dict.fromkeys(configs))

    def choose(self, any_channels: bool = False) -> WindowConfig:
        """With `any_channels`, the kernel will serve other channel counts and planes too."""
        return next(
            strategy.config(self._call)
            for strategy in self._strategies.values()
            if strategy.suits(self._call) and not (any_channels and strategy.builds_extents_in)
        )

    def kernel(self, config: WindowConfig) -> WindowKernel:
        strategy = self._strategies[config.variant]
        assert issubclass(strategy, WindowKernel)
        return strategy.build(self._call, config)

    def launches(self, config: WindowConfig) -> list[Launch]:
        call, options = self._call, (self._call.count_padding, self._parameters)
        arguments = bind_window(self._inputs, self._outputs, call.axes, call.geometry, *options)
        return self._strategies[config.variant].launches(call, config, arguments)


def _result_axes(
    x: Layout, extras: Sequence[Layout], outs: Sequence[Layout], pooled: int
) -> list[ResultAxis[int]]:
    """The fewest batch axes but at least one, then the channels, then the pooled axes."""
    layouts = x, *outs, *extras
    strides = zip(*(layout.strides for layout in layouts), strict=True)
    loops = [Loop(*axis) for axis in zip(outs[0].shape, strides, strict=True)]
    # An axis along which the input is broadcast goes outermost.
    kept = sorted(loops[:-pooled], key=lambda loop: -(abs(loop.strides[0]) or math.inf))
    kept = merge_loops(kept)
    kept = [Loop(1, (0,) * len(layouts))] * (2 - len(kept)) + kept
    return [
        ResultAxis(extent, x_stride, tuple(others[: len(outs)]), tuple(others[len(outs) :]))
        for extent, (x_stride, *others) in kept + loops[-pooled:]
    ]

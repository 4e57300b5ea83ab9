"""Times every legal config of a program on this machine, and remembers the fastest."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from lanewise.kernels.cast import Cast
from lanewise.kernels.descriptions import Map
from lanewise.kernels.layout import Layout
from lanewise.runtime.backend import backend_of
from lanewise.runtime.libraries import library_named, module_for_device
from lanewise.runtime.program import Program, program_for, remember_winner
from lanewise.runtime.view import View

_ROUNDS = 9
_BATCH_SECONDS = 1e-3
# A config this many times slower than the best is not timed again.
_HOPELESS = 2
# A smaller gain over the schedule's own choice is as likely to be noise.
_LEAST_GAIN = 1.03


def tune(program: Program, examples: Sequence[View | None], words: Sequence[int]) -> None:
    """Programs made from now on use the winner. An input with no example is filled with ones."""
    if not any(layout.size for layout in program.outputs):
        return
    pairs = zip(examples, program.inputs, strict=True)
    inputs = [view or _ones(layout, program) for view, layout in pairs]
    outputs = [_ones(layout, program) for layout in program.outputs]
    schedule = program.schedule(program.target)
    call = program.description, program.inputs, program.outputs, program.target, program.device
    runs = {
        config: partial(Program(*call, config).run, inputs, outputs, words, fresh=True)
        for config in schedule.configs()
    }
    # Reading an element back makes the host wait for a device.
    marker = _ones(Layout.dense((1,), program.outputs[0].format), program)
    wait = partial(backend_of(program.target).on_host, marker)
    times = {config: [_seconds(run, wait, 1)] for config, run in runs.items()}
    calls = math.ceil(_BATCH_SECONDS / min(first for (first,) in times.values()))
    for round in range(_ROUNDS):
        best = min(map(min, times.values()))
        # The configs take turns, so that a busy moment slows them all alike.
        for config, run in runs.items():
            if round == 0 or min(times[config]) < _HOPELESS * best:
                times[config].append(_seconds(run, wait, calls))
    medians = {config: statistics.median(each[1:]) for config, each in times.items()}
    medians[schedule.choose()] /= _LEAST_GAIN
    remember_winner(program.key, min(medians, key=medians.__getitem__))
    program_for.cache_clear()


def _seconds(run: Callable[[], None], wait: Callable[[], object], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        run()
    wait()
    return (time.perf_counter() - start) / calls


def _ones(layout: Layout, program: Program) -> View:
    """One is a valid rate and scale, and unlike fresh zeros it really occupies memory."""
    (low, high), format, device = layout.span, layout.format, program.device
    dense = Layout.dense([math.ceil((high - low) / format.size)], format, swapped=layout.swapped)
    memory = library_named(module_for_device(device)).empty(dense, device)
    one = library_named("numpy").view(np.broadcast_to(np.uint8(1), dense.shape), "one")
    fill = Map(Cast(one.layout.format, format), (format,))
    program_for(fill, (one.layout,), (dense,), program.target, device).run(
        [one], [memory], (), fresh=True
    )
    return View(layout, memory.address - low, memory.array, device)

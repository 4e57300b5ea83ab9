"""How a batch of calls is made and timed, on the host or on a device."""

from __future__ import annotations

import gc
import importlib
import itertools
import time
from collections.abc import Callable
from functools import cache, partial
from time import perf_counter
from types import FunctionType
from typing import Any

import numpy as np

from lanewise.peers.arrays import KINDS
from lanewise.system.machine import another_thread_runs

# A clock takes a function and how often to call it, and returns the seconds that passed.
Clock = Callable[[Callable[[], Any], int], float]

_LONGEST_SPIN = 0.5
_BALLAST_BYTES = 2**28


@cache
def clock_for(arrays: str) -> Clock:
    """The clock for work on one kind of array. It keeps the timers that it first finds."""
    if arrays == "torch:cuda":
        cuda = importlib.import_module("torch").cuda
        event = partial(cuda.Event, enable_timing=True)
        timers = cuda.Event.record, cuda.Event.elapsed_time, cuda.synchronize
        return partial(_between_events, event, *timers)
    if arrays == "cupy":
        cuda = importlib.import_module("cupy").cuda
        timers = cuda.Event.record, cuda.get_elapsed_time, cuda.runtime.deviceSynchronize
        return partial(_between_events, cuda.Event, *timers)
    if arrays == "dpnp":
        return partial(_until_idle, importlib.import_module("dpnp").empty(0).sycl_queue)
    return on_host


def on_host(run: Callable[[], Any], calls: int) -> float:
    """As `timeit`, but with a timer that was bound before any user's module could replace it."""
    was_collecting, counter = gc.isenabled(), itertools.repeat(None, calls)
    gc.disable()
    try:
        started = perf_counter()
        for _ in counter:
            run()
        return perf_counter() - started
    finally:
        if was_collecting:
            gc.enable()


def _between_events(
    event: Callable[[], Any],
    record: Callable[[Any], None],
    milliseconds: Callable[[Any, Any], float],
    join_streams: Callable[[], None],
    run: Callable[[], Any],
    calls: int,
) -> float:
    """The whole device is idle at both ends, so that work on another stream is counted too."""
    start, end = event(), event()
    join_streams()
    record(start)
    on_host(run, calls)
    join_streams()
    record(end)
    join_streams()
    return milliseconds(start, end) / 1000


def _until_idle(queue: Any, run: Callable[[], Any], calls: int) -> float:
    queue.wait()
    return on_host(run, calls) + on_host(queue.wait, 1)


def evictor_for(arrays: str) -> Callable[[], Any]:
    """A function that empties a GPU's cache, by writing more than it holds."""
    if arrays not in ("torch:cuda", "cupy"):
        return lambda: None
    ballast = cache(lambda: KINDS[arrays].wrap(np.zeros(_BALLAST_BYTES, np.uint8)))
    return lambda: ballast().__imul__(0)


def wait_for_other_threads() -> None:
    """Thread pools spin after their work, and would take cores from the next contender."""
    deadline = time.monotonic() + _LONGEST_SPIN
    while another_thread_runs() and time.monotonic() < deadline:
        time.sleep(0.0005)


def as_written(run: Callable[[], Any]) -> Callable[[], Any]:
    """A Python function that makes the call as it would stand in a user's source text.

    A `partial` copies its keywords on every call, which takes longer than a small kernel does.
    """
    if isinstance(run, FunctionType):
        return run
    bound = partial(run)  # A partial of a partial has the inner one's function and arguments.
    maker = _maker_of_calls(len(bound.args), tuple(bound.keywords))
    return maker(bound.func, *bound.args, *bound.keywords.values())


@cache
def _maker_of_calls(count: int, keywords: tuple[str, ...]) -> Callable[..., Callable[[], Any]]:
    """Calls of one form share their code, which Python speeds up only once it has run often."""
    if not all(map(str.isidentifier, keywords)):
        raise ValueError(f"the keywords {', '.join(keywords)} must be names")
    names = [f"argument_{number}" for number in range(count + len(keywords))]
    named = (f"{keyword}={name}" for keyword, name in zip(keywords, names[count:], strict=True))
    parameters, arguments = ", ".join(names), ", ".join([*names[:count], *named])
    maker: Callable[..., Any] = eval(
        f"lambda function, {parameters}: lambda: function({arguments})"
    )
    return maker

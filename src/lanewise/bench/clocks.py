"""How a batch of calls is made and timed, on the host or on a device."""

from __future__ import annotations

import importlib
import time
import timeit
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

from lanewise.system.machine import another_thread_runs

# A clock takes a function and how often to call it, and returns the seconds that passed.
Clock = Callable[[Callable[[], Any], int], float]

_LONGEST_SPIN = 0.5


def clock_for(arrays: str) -> Clock:
    """The clock for work on one kind of array."""
    if arrays == "torch:cuda":
        event = partial(importlib.import_module("torch").cuda.Event, enable_timing=True)
        return partial(_between_events, event, lambda start, end: start.elapsed_time(end))
    if arrays == "cupy":
        cuda = importlib.import_module("cupy").cuda
        return partial(_between_events, cuda.Event, cuda.get_elapsed_time)
    if arrays == "dpnp":
        return partial(_until_idle, importlib.import_module("dpnp").empty(0).sycl_queue)
    return _on_host


def _on_host(run: Callable[[], Any], calls: int) -> float:
    return timeit.timeit(run, number=calls)


def _between_events(
    event: Callable[[], Any],
    milliseconds: Callable[[Any, Any], float],
    run: Callable[[], Any],
    calls: int,
) -> float:
    start, end = event(), event()
    start.record()
    _on_host(run, calls)
    end.record()
    end.synchronize()
    return milliseconds(start, end) / 1000


def _until_idle(queue: Any, run: Callable[[], Any], calls: int) -> float:
    queue.wait()
    return _on_host(run, calls) + _on_host(queue.wait, 1)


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
    if not all(map(str.isidentifier, bound.keywords)):
        raise ValueError(f"the keywords {', '.join(bound.keywords)} must be names")
    positional = {f"argument_{number}": value for number, value in enumerate(bound.args)}
    keywords = {f"keyword_{name}": value for name, value in bound.keywords.items()}
    arguments = ", ".join([*positional, *(f"{name}=keyword_{name}" for name in bound.keywords)])
    names = {"function": bound.func, **positional, **keywords}
    written: Callable[[], Any] = eval(f"lambda: function({arguments})", names)
    return written

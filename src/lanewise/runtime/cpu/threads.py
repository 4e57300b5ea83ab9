"""The worker pool's memory, and how many threads a call may use."""

from __future__ import annotations

import ctypes
import operator
import os
from functools import cache

from lanewise.runtime.cpu.pool import BLOCK, BUSY, LIMIT, MAX_THREADS, POOL_BYTES
from lanewise.system.machine import usable_cpus
from lanewise.system.shield import at_fork


def set_num_threads(count: int) -> None:
    """Sets how many threads, the caller's included, a call may use. Results do not depend on it."""
    if isinstance(count, bool) or not hasattr(count, "__index__"):
        raise TypeError(f"count={count!r} must be an integer")
    _limit().value = _checked(operator.index(count), "count")


def get_num_threads() -> int:
    """How many threads a call may use: LANEWISE_NUM_THREADS, or the CPUs allowed, unless set."""
    return _limit().value or _default_count()


def pool_address() -> int:
    """The pool's memory, ready for use."""
    _limit().value = get_num_threads()
    return _POOL


def _allocate() -> int:
    # Never freed: a worker may still look at its mailbox while the interpreter shuts down.
    allocate = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)
    memory = allocate(("PyMem_RawCalloc", ctypes.pythonapi))(1, POOL_BYTES + BLOCK)
    return int(memory + -memory % BLOCK)


_POOL = _allocate()

# A child has none of its parent's workers, so it starts its own when it needs them.
at_fork(after_in_child=lambda: ctypes.memset(_POOL + BUSY, 0, LIMIT - BUSY))


@cache
def _limit() -> ctypes.c_int64:
    return ctypes.c_int64.from_address(_POOL + LIMIT)


def _default_count() -> int:
    if text := os.environ.get("LANEWISE_NUM_THREADS", "").strip():
        return _checked(int(text) if text.isdecimal() else text, "LANEWISE_NUM_THREADS")
    return min(usable_cpus(), MAX_THREADS)


def _checked(count: int | str, argument: str) -> int:
    if isinstance(count, str) or not 1 <= count <= MAX_THREADS:
        raise ValueError(f"{argument}={count!r} must be an integer from 1 to {MAX_THREADS}")
    return count

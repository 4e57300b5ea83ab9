"""Keeps signals, forks, other threads and the end of the process away from LLVM.

llvmlite frees objects and releases its lock in Python code. An exception from a signal handler,
such as `KeyboardInterrupt`, can land between any two of those steps, and then the process crashes
or hangs. So every use of llvmlite, freeing included, is inside a function marked `@shielded`.
"""

from __future__ import annotations

import _thread
import atexit
import gc
import importlib
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from typing import Any, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# Held by the one thread that is using LLVM.
_LLVM_LOCK: Any = threading.RLock()

IMPORT_LOCK: Any = threading.RLock()
"""Held while a module is imported on first use, because a child could not finish that import."""


def shielded(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Makes a function run to its end, with no other shielded one and no fork beside it.

    Python runs signal handlers in the main thread only, so that thread hands the work to another
    and waits. Ctrl-C ends the wait at once, and the work finishes unseen.
    """

    @wraps(function)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        def locked() -> Result:
            with _LLVM_LOCK:
                return function(*arguments, **keywords)

        in_main_thread = threading.get_ident() == threading.main_thread().ident
        if in_main_thread and not _LLVM_LOCK._is_owned():
            return _in_another_thread(locked)
        return locked()

    return call


def import_module(name: str) -> Any:
    """An import makes thousands of objects and no garbage, so the collector is spared them."""
    with IMPORT_LOCK:
        collects, is_new = gc.isenabled(), name not in sys.modules
        try:
            gc.disable()
            return importlib.import_module(name)
        finally:
            if collects and is_new and not gc.get_freeze_count():
                # This moves everything to the oldest generation, without a look at any of it.
                gc.freeze()
                gc.unfreeze()
            if collects:
                gc.enable()


def at_fork(**hooks: Callable[[], object]) -> None:
    """Registers the hooks of `os.register_at_fork`, on the systems that can fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


def _in_another_thread(work: Callable[[], Result]) -> Result:
    # `threading.Thread` starts and joins in Python code, which is itself not safe to interrupt.
    results: list[Result] = []
    errors: list[BaseException] = []
    finished = _thread.allocate_lock()
    finished.acquire()

    def run() -> None:
        try:
            results.append(work())
        except BaseException as error:
            errors.append(error)
        finally:
            finished.release()

    try:
        _thread.start_new_thread(run, ())
    except RuntimeError:
        return work()  # Python is shutting down, or the process may have no more threads.
    finished.acquire()
    if errors:
        raise errors.pop()
    return results.pop()


def _wait_for(lock: Any) -> None:
    """Takes the lock even if a signal comes: Python would print the exception and go on."""
    while not lock._is_owned():
        with suppress(BaseException):
            lock.acquire()


class _ExitGuard:
    """Takes the lock for good at exit, because LLVM's globals are about to be destroyed.

    Other exit handlers may still need threads that compile. So it waits until it is deleted, which
    `atexit` does once all of them have run.
    """

    exiting = False

    def __call__(self) -> None:
        self.exiting = True

    def __del__(self) -> None:
        if self.exiting:
            _wait_for(_LLVM_LOCK)


atexit.register(_ExitGuard())
# These hooks run last first. An import may use LLVM, so a fork must wait for imports first.
for _lock in _LLVM_LOCK, IMPORT_LOCK:
    at_fork(
        before=partial(_wait_for, _lock),
        after_in_parent=_lock.release,
        after_in_child=_lock.release,
    )

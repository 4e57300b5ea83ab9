"""What runs launches for a kind of target, and the cache of compiled kernels."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, wraps
from typing import Any, ParamSpec, Protocol, TypeVar

from lanewise.kernels.launch import Kernel, Launch, trace
from lanewise.kernels.layout import Layout
from lanewise.lang import Module
from lanewise.runtime.guards import ArrayGuard, NativeCall
from lanewise.runtime.view import View
from lanewise.system.shield import at_fork, import_module
from lanewise.targets import CpuTarget, Target

CACHED_KERNELS = 1024

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_turn = threading.RLock()


def one_at_a_time(cached: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Makes threads take turns at a cached function, so that only the first does its work."""

    @wraps(cached)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        with _turn:
            return cached(*arguments, **keywords)

    return call


def _reset_turn() -> None:
    """The thread whose turn it was does not exist in a forked child."""
    global _turn
    _turn = threading.RLock()


at_fork(after_in_child=_reset_turn)


class Executable(Protocol):
    """Some launches, compiled. It keeps their code alive, and several threads may call it."""

    def __call__(self, views: Sequence[View], words: Sequence[int]) -> int:
        """Runs them on a call's arrays and `PerCall` words, and gives the `STATUS`."""

    def guarded(self, guards: Sequence[ArrayGuard], in_place: Sequence[bool]) -> NativeCall | None:
        """The same as compiled code that checks the arrays itself, if it can be.

        `in_place` says which of the arrays an output may be.
        """


class Backend(ABC):
    @abstractmethod
    def unavailable(self, target: Any) -> str | None:
        """Why this machine cannot run the target, or None if it can."""

    @abstractmethod
    def load(self, target: Any, device: str, module: Module) -> Any:
        """Compiles and loads a kernel. Its code lives for as long as the result does."""

    @abstractmethod
    def build(
        self, target: Any, device: str, launches: Sequence[Launch], inputs: int, outputs: int
    ) -> Executable:
        """`device` is where the first of the call's arrays lies. One on the host is copied."""

    @abstractmethod
    def hardware(self, target: Any, device: str) -> str:
        """What a call runs on. A timing holds for as long as this stays the same."""

    def target_on(self, target: Target, device: str) -> Target:
        """The form of the target that makes the most of the device on which a call will run."""
        return target

    def staged(self, layout: Layout, device: str) -> Layout:
        """The layout that a kernel meets in place of an array's own, in a call on `device`."""
        return layout

    def is_capturing(self, view: View) -> bool:
        """Whether a graph is recording the calls on this array, to repeat them later."""
        return False

    def on_host(self, view: View) -> View:
        """The array, or a copy of it that the host can read."""
        return view


@cache
def backend_of(target: Target) -> Backend:
    name = "cpu" if isinstance(target, CpuTarget) else target.name
    backend: Backend = import_module(f"lanewise.runtime.{name}").BACKEND
    return backend


@one_at_a_time
@lru_cache(maxsize=CACHED_KERNELS)
def loaded_kernel(target: Target, device: str, kernel: Kernel, signature: Any) -> Any:
    return backend_of(target).load(target, device, trace(target, kernel, signature))

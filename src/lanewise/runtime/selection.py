"""Which target runs a call."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cache

from lanewise.runtime.backend import backend_of
from lanewise.targets import TARGETS, CpuTarget, Target

CHOSEN: ContextVar[Target | None] = ContextVar("target", default=None)


def targets() -> list[str]:
    """The targets that this machine can run, CPUs first and from slowest to fastest."""
    return [name for name, target in TARGETS.items() if not _unavailable(target)]


def use_target(name: str) -> AbstractContextManager[None]:
    """Runs the calls in a `with` block, in this thread, on one of `targets()`.

    Raises `ValueError`, saying why, if this machine cannot run it.
    """
    return _choosing(usable_target(name))


def target_named(
    name: str, argument: str = "target", choices: Mapping[str, Target] = TARGETS
) -> Target:
    if not isinstance(name, str) or name not in choices:
        raise ValueError(f"{argument}={name!r} is unknown; choose from {', '.join(choices)}")
    return choices[name]


def usable_target(name: str, argument: str = "target") -> Target:
    target = target_named(name, argument)
    if reason := _unavailable(target):
        raise ValueError(f"{argument}={name!r} cannot run here: {reason}")
    return target


def target_for(device: str) -> Target:
    """A device array runs on its own device, and a host array on the chosen target."""
    if device != "cpu":
        return usable_target(device.partition(":")[0], "device")
    return CHOSEN.get() or _default_target()


@cache
def best_cpu_target() -> Target:
    cpus = [target for target in TARGETS.values() if isinstance(target, CpuTarget)]
    return next(target for target in reversed(cpus) if not _unavailable(target))


@cache
def _default_target() -> Target:
    name = os.environ.get("LANEWISE_TARGET")
    return usable_target(name, "LANEWISE_TARGET") if name else best_cpu_target()


@cache
def _unavailable(target: Target) -> str | None:
    return backend_of(target).unavailable(target)


@contextmanager
def _choosing(target: Target) -> Iterator[None]:
    token = CHOSEN.set(target)
    try:
        yield
    finally:
        CHOSEN.reset(token)

"""What a user asked to have checked."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from lanewise.formats import Format, format_of
from lanewise.ops.registry import is_fused
from lanewise.peers.loading import resolve
from lanewise.testing.definition.cases import CHECKS, Definition
from lanewise.testing.described.operator import Operator
from lanewise.testing.described.ready import READY_MADE
from lanewise.testing.families import DEFINITIONS
from lanewise.testing.fused import FusedDefinition

NAMED: dict[str, Definition] = {**DEFINITIONS, **READY_MADE}
"""The operators that a bare name stands for."""

LIBRARIES = sorted(
    {
        library
        for definition in DEFINITIONS.values()
        for convention in definition.conventions
        for library in convention.libraries
    }
)
"""The libraries whose conventions are known, which are the choices of `--like`."""


@dataclass(frozen=True)
class CheckRequest:
    operators: Mapping[str, Definition] = field(default_factory=dict)
    """The keys are the names that the user gave. If it is empty, the implementation decides."""
    dtype: str | None = None
    """A type, several with commas, or "all"."""
    fixed: Mapping[str, Any] = field(default_factory=dict)
    waived: tuple[str, ...] = ()
    like: str | None = None
    only: str | None = None
    exhaustive: bool = False
    require_all: bool = False
    seed: int = 0
    timeout: float | None = None
    may_skip: bool = False
    """Whether a target or a peer may be missing, since the user did not name it."""

    def __post_init__(self) -> None:
        if self.like is not None and self.like not in LIBRARIES:
            raise ValueError(f"like={self.like!r} must be one of {', '.join(LIBRARIES)}")
        if self.only is not None and self.only not in CHECKS:
            raise ValueError(f"only={self.only!r} must be one of {', '.join(CHECKS)}")
        if not isinstance(self.seed, int) or self.seed < 0:
            raise ValueError(f"seed={self.seed!r} must be an integer, 0 or more")
        if self.timeout is not None and not 0 < self.timeout <= 1e6:
            raise ValueError(f"timeout={self.timeout!r} must be above 0 and at most 1e6 seconds")
        if self.exhaustive:
            self._require_exhaustive_sweep()
        known = {name for definition in self._candidates for name in definition.options}
        flags = {name for definition in self._candidates for name in definition.flags}
        for name in self.fixed.keys() - known:
            raise ValueError(f"cannot fix {name!r}; choose from {', '.join(sorted(known))}")
        for name in self.fixed.keys() & flags:
            if self.fixed[name] not in (True, False):
                raise ValueError(f"{name}={self.fixed[name]!r} must be True or False")

    @property
    def formats(self) -> list[Format]:
        """The types that were asked for by name."""
        names = [] if self.dtype in (None, "all") else str(self.dtype).split(",")
        return list(dict.fromkeys(format_of(name.strip()) for name in names))

    @property
    def assumed(self) -> Mapping[str, Any]:
        """The options that give the behaviour of the library in `like`."""
        assumed: dict[str, Any] = {}
        if self.like is not None:
            for definition in self._candidates:
                assumed.update(definition.library_defaults.get(self.like, {}))
        return assumed

    @property
    def _candidates(self) -> list[Definition]:
        return list((self.operators or DEFINITIONS).values())

    def _require_exhaustive_sweep(self) -> None:
        if len(self.operators) != 1 or not self._candidates[0].exhaustive_options(self.fixed):
            names = ", ".join(name for name, each in NAMED.items() if each.exhaustive_options({}))
            raise ValueError(
                f"--exhaustive is for one operator: {names}, "
                "or an elementwise Operator of one float32 vector"
            )
        if self.dtype and self.formats != [format_of("float32")]:
            raise ValueError("--exhaustive sweeps float32; --fix dtype=T chooses what it becomes")


def definitions_named(
    names: Iterable[str | Definition],
    limits: Mapping[str, int | range] | None = None,
    fixed: Mapping[str, Any] | None = None,
) -> dict[str, Definition]:
    """Lanewise's operators and the ready-made ones go by name, and a user's by `file.py:name`."""
    definitions = {}
    for name in names:
        found: object = name
        if isinstance(name, str):
            found = resolve(name) if ":" in name else NAMED.get(name)
            if is_fused(found):
                found = FusedDefinition(name, found, dict(fixed or {}))
        if not isinstance(found, Definition):
            raise ValueError(
                f"{name!r} is not an operator; choose from {', '.join(NAMED)}, "
                "or give file.py:name of a fused function or a lanewise.testing.Operator"
            )
        definitions[name if isinstance(name, str) else found.name] = found
    if limits:
        if not definitions or not all(isinstance(each, Operator) for each in definitions.values()):
            raise ValueError(f"limits are for {', '.join(READY_MADE)} or an Operator of your own")
        for key, definition in definitions.items():
            assert isinstance(definition, Operator)
            definitions[key] = definition.limited(limits)
    return definitions

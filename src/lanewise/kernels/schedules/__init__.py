"""Schedules: the loops, tiles and tails that apply a kernel's arithmetic to whole arrays."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Generic, TypeVar

from lanewise.kernels.launch import Launch

Config = TypeVar("Config", bound=Hashable)
"""One way to run a call, as a frozen dataclass: a named variant and its sizes.

Every legal config gives the same bits, so the choice among them is only about speed.
"""


class Schedule(ABC, Generic[Config]):
    """The ways to run one call, whose layouts are known, on one target."""

    @abstractmethod
    def configs(self) -> list[Config]:
        """The legal configs that are worth trying, among them the one that `choose` gives."""

    @abstractmethod
    def choose(self) -> Config:
        """The config that the target's tuning record expects to be fastest."""

    @abstractmethod
    def launches(self, config: Config) -> list[Launch]: ...


class OneWay(Schedule[None]):
    """A schedule with nothing to choose."""

    def __init__(self, launches: list[Launch]) -> None:
        self._launches = launches

    def configs(self) -> list[None]:
        return [None]

    def choose(self) -> None:
        return None

    def launches(self, config: None) -> list[Launch]:
        return self._launches

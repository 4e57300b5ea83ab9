"""Max pooling that also says where each maximum is."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from lanewise.formats import FORMATS, Format
from lanewise.kernels.access import storage_type
from lanewise.kernels.extremum import mirrored
from lanewise.kernels.floats import is_nan_code
from lanewise.kernels.reducer import Counts, Elements, Order, Reducer
from lanewise.lang import I64, U64, Lanes, constant, minimum, where


class Leader(NamedTuple):
    key: Lanes
    """An integer that sorts as the value does, with NaN above all."""
    position: Lanes
    """-1 until an element has been seen."""


@dataclass(frozen=True)
class FirstMax(Reducer[Leader]):
    """The maximum, and the position of the first element that holds it."""

    format: Format

    @property
    def results(self) -> tuple[Format, ...]:
        return self.format, FORMATS["int64"]

    @property
    def lane_size(self) -> int:
        return max(self.format.size, 4)

    @property
    def state_size(self) -> int:
        return self.format.size + I64.size

    @property
    def order(self) -> Order:
        return "row_major"

    @property
    def unordered(self) -> Reducer[Leader] | None:
        return UnorderedFirstMax(self.format)

    @property
    def gives_positions(self) -> bool:
        return True

    def identity(self) -> Leader:
        stored = storage_type(self.format)
        key = stored.signed if self.format.kind == "float" else stored
        return Leader(constant(0, key), constant(-1, I64))

    def lift(self, elements: Elements) -> Leader:
        assert elements.position is not None
        key = elements.stored
        if self.format.kind == "float":
            is_nan = is_nan_code(key.view(key.type.unsigned), self.format)
            key = where(is_nan, self.format.sign_bit - 1, mirrored(key.view(key.type.signed)))
        elif self.format.kind == "bool":
            key = minimum(key, 1)
        return Leader(key, elements.position)

    def merge(self, earlier: Leader, later: Leader) -> Leader:
        wins = (later.key > earlier.key) | (earlier.position < 0)
        key = where(wins, later.key, earlier.key)
        return Leader(key, where(wins, later.position, earlier.position))

    def finish(self, state: Leader, counts: Counts) -> tuple[Lanes, ...]:
        value = state.key
        if self.format.kind == "float":
            value = mirrored(value).view(storage_type(self.format))
        return value, state.position


class UnorderedFirstMax(FirstMax):
    """Settles a tie by position, so that the threads of a device may share a window."""

    @property
    def order(self) -> Order:
        return "any"

    @property
    def unordered(self) -> None:
        return None

    @property
    def idempotent(self) -> bool:
        return True

    def identity(self) -> Leader:
        key, position = super().identity()
        least = -(1 << (key.type.bits - 1)) if key.type.kind == "int" else 0
        return Leader(constant(least, key.type), position)

    def merge(self, earlier: Leader, later: Leader) -> Leader:
        # As an unsigned number, the position of a state that has seen nothing is the last.
        comes_first = later.position.view(U64) < earlier.position.view(U64)
        wins = (later.key > earlier.key) | ((later.key == earlier.key) & comes_first)
        key = where(wins, later.key, earlier.key)
        return Leader(key, where(wins, later.position, earlier.position))

"""A file of tensors as its header describes it, whatever its format."""

from __future__ import annotations

import json
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO, ClassVar, TypeVar

from lanewise.formats import FORMATS, Format

MAX_JSON_BYTES = 100_000_000
_MAX_JSON_VALUES = 2_500_000
"""A tensor takes about nine in a header, and one in an index."""

Shared = TypeVar("Shared")


@dataclass(frozen=True, slots=True)
class Tensor:
    """A tensor as a header lists it, whether it is read or written."""

    name: str
    type: str
    """The name of a format, or the file's own name for a type that Lanewise only copies."""
    shape: tuple[int, ...]
    size: int
    """In bytes."""

    @property
    def float_format(self) -> Format | None:
        format = FORMATS.get(self.type)
        return format if format and format.kind == "float" else None

    @property
    def is_float8(self) -> bool:
        return self.type.startswith("float8")

    @staticmethod
    def of(name: str, format: Format, shape: tuple[int, ...]) -> Tensor:
        return Tensor(name, format.name, shared(shape), math.prod(shape) * format.size)

    def as_format(self, format: Format) -> Tensor:
        return Tensor.of(self.name, format, self.shape)


@dataclass(frozen=True, slots=True)
class StoredTensor(Tensor):
    """A tensor of the input, and where its bytes lie."""

    path: Path
    start: int
    swapped: bool = False


@dataclass(frozen=True)
class Weights(ABC):
    suffix: ClassVar[str]
    floats: ClassVar[Sequence[str]]
    """The float formats that such a file can hold."""

    path: Path
    tensors: Sequence[StoredTensor]
    metadata: dict[str, str] | None

    def in_order(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """The order in which a file like this one holds these tensors."""
        return tensors

    @abstractmethod
    def write_header(self, tensors: Sequence[Tensor], file: BinaryIO) -> Iterable[int]:
        """Starts a file like this one, and gives the position of each tensor's bytes in it."""


@lru_cache(maxsize=256)
def shared(value: Shared) -> Shared:
    """An equal value that was seen lately. A large model has few shapes, and many tensors."""
    return value


def json_object(
    data: bytes, what: str, compact: Callable[[dict[str, Any]], Any] = lambda x: x
) -> dict[str, Any]:
    """`compact` is given each object as soon as it is parsed, and gives what stands for it."""
    # Parsed, a value takes up to a hundred times the room of its text.
    if sum(map(data.count, (b",", b"[", b"{"))) > _MAX_JSON_VALUES:
        raise ValueError(f"{what} is over the limit of {_MAX_JSON_VALUES:,} values")
    try:
        text = data.decode(json.detect_encoding(data), "surrogatepass")
        del data  # It may be 100 MB.
        value = json.loads(text, object_pairs_hook=lambda pairs: compact(_unique(pairs)))
    except MemoryError:
        raise ValueError(f"{what} does not fit in memory") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{what} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{what} must be a JSON object, not {brief(value)}")
    return value


def brief(value: object) -> str:
    """Something from a file, short enough to quote in one line."""
    text = repr(value)
    return text if len(text) <= 160 else f"{text[:160]}…"


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        counts = Counter(key for key, _ in pairs)
        raise ValueError(f"the key {brief(max(counts, key=counts.__getitem__))} appears twice")
    return members

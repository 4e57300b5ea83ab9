"""GGUF files as their headers describe them, whole or split.

The `gguf` package supplies the format's constants, but not the reading: its reader makes arrays
for every token of the vocabulary, which takes seconds and several times the memory that `convert`
allows itself. Here each field of the metadata is stepped over, and copied as the bytes that it is.
"""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGUF_VERSION, GGUFReader, Keys
from gguf import GGMLQuantizationType as TensorType
from gguf import GGUFValueType as ValueType

from lanewise.convert.weights import StoredTensor, Tensor, Weights, brief

_MOST_HEADER_BYTES = 100_000_000
_MOST_STRINGS = 4_000_000
"""The largest vocabularies, with their merges, have about a million."""
_MOST_ENTRIES = 100_000
_MOST_RANK = 4
_MOST_ALIGNMENT = 1 << 16

_PLAIN_TYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_PLAIN_TYPES |= {f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)}
TYPES = {_PLAIN_TYPES.get(type.name, type.name.lower()): type for type in GGML_QUANT_SIZES}
"""GGUF's types of tensor, by the names that Lanewise shows."""
_NAMES = {type.value: name for name, type in TYPES.items()}
_NUMBERS: dict[int, np.dtype[Any]] = {
    type.value: np.dtype(each) for type, each in GGUFReader.gguf_scalar_to_np.items()
}

_SPLIT = Keys.Split
_SPLIT_KEYS = _SPLIT.LLM_KV_SPLIT_NO, _SPLIT.LLM_KV_SPLIT_COUNT, _SPLIT.LLM_KV_SPLIT_TENSORS_COUNT


class Field(NamedTuple):
    stored: bytes
    """Its type and its value, as a file holds them."""
    value: Any
    """None for an array."""

    @staticmethod
    def of(value: int | str) -> Field:
        if isinstance(value, str):
            return Field(struct.pack("<I", ValueType.STRING) + _string(value), value)
        return Field(struct.pack("<II", ValueType.UINT32, value), value)


@dataclass(frozen=True)
class Gguf(Weights):
    """The metadata, a list of the tensors, and then their bytes, each on an aligned position."""

    suffix = ".gguf"
    floats = ("float32", "float16", "bfloat16")

    fields: Mapping[str, Field]

    def value(self, key: str, type: type[Any], default: Any) -> Any:
        """That of a field, unless there is no such field of that type."""
        value = self.fields[key].value if key in self.fields else None
        return value if isinstance(value, type) else default

    def write_header(self, tensors: Sequence[Tensor], file: BinaryIO) -> Iterable[int]:
        alignment = _alignment(self.fields)
        offsets = list(accumulate((_padded(x.size, alignment) for x in tensors), initial=0))
        file.write(b"GGUF" + struct.pack("<IQQ", GGUF_VERSION, len(tensors), len(self.fields)))
        for key, field in self.fields.items():
            file.writelines([_string(key), field.stored])
        for tensor, offset in zip(tensors, offsets, strict=False):
            rank, type = len(tensor.shape), TYPES[tensor.type]
            entry = struct.pack(f"<I{rank}QIQ", rank, *reversed(tensor.shape), type, offset)
            file.write(_string(tensor.name) + entry)
        start = _padded(file.tell(), alignment)
        return [start + offset for offset in offsets]


def size_of(type: str, shape: Sequence[int]) -> int:
    length, size = GGML_QUANT_SIZES[TYPES[type]]
    return int(math.prod(shape) // length * size)


def read_model(path: Path) -> tuple[Gguf, list[Path]]:
    """The whole model as if it were one file, and its files. `path` may be any of them."""
    given = read_file(path)
    count = given.value(_SPLIT.LLM_KV_SPLIT_COUNT, int, 1)
    if count <= 1:
        return given, [path]
    name = re.fullmatch(rf"(.*)-\d{{5}}-of-{count:05}\.gguf", path.name)
    if not name:
        raise ValueError(
            f"{path}: it is one of {count} parts, so its name must end as in "
            f"-00001-of-{count:05}.gguf, by which the others are found"
        )
    parts = []
    for number in range(count):
        other = path.with_name(f"{name[1]}-{number + 1:05}-of-{count:05}.gguf")
        if not other.is_file():
            raise ValueError(f"{path}: it is one of {count} parts, but {other} is missing")
        part = given if other == path else read_file(other)
        place = [part.value(key, int, None) for key in _SPLIT_KEYS]
        if place != [number, count, given.value(_SPLIT_KEYS[2], int, None)]:
            raise ValueError(
                f"{part.path}: it is not part {number + 1} of the same model as {path}"
            )
        parts.append(part)
    tensors = [tensor for part in parts for tensor in part.tensors]
    if len(tensors) != given.value(_SPLIT.LLM_KV_SPLIT_TENSORS_COUNT, int, len(tensors)):
        raise ValueError(f"{path}: it is inconsistent: its parts have another number of tensors")
    fields = {key: field for key, field in parts[0].fields.items() if key not in _SPLIT_KEYS}
    return replace(given, tensors=tensors, fields=fields), [part.path for part in parts]


def read_file(path: Path) -> Gguf:
    with path.open("rb") as file:
        try:
            return _parsed(path, Cursor(file, path.stat().st_size, _MOST_HEADER_BYTES))
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None


class Cursor:
    """Reads a header in order. No length that it is told is trusted."""

    def __init__(self, file: BinaryIO, size: int, limit: int) -> None:
        self._file, self.size, self._limit = file, size, min(size, limit)
        self.position, self._strings = 0, 0

    def take(self, count: int) -> bytes:
        self._advance(count)
        return self._file.read(count)

    def skip(self, count: int) -> None:
        self._advance(count)
        self._file.seek(self.position)

    def integer(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def count(self, size: int, what: str, most: int = _MOST_ENTRIES) -> int:
        if (count := self.integer(size)) > most:
            raise ValueError(
                f"it is damaged: it claims {count:,} {what}, over the limit of {most:,}"
            )
        return count

    def name(self, size: int = 8) -> str:
        name = self.take(self.count(size, "bytes in a name", 65535))
        try:
            return name.decode()
        except UnicodeDecodeError:
            raise ValueError(f"it is damaged: the name {brief(name)} is not UTF-8") from None

    def field(self) -> Field:
        start, type = self.position, self.integer(4)
        value: Any = None
        if type == ValueType.STRING:
            value = self.take(self.integer(8)).decode(errors="replace")
        elif type == ValueType.ARRAY:
            self._skip_array()
        else:
            value = np.frombuffer(self.take(_number(type).itemsize), _number(type)).item()
        self._file.seek(start)
        return Field(self._file.read(self.position - start), value)

    def _skip_array(self) -> None:
        if (type := self.integer(4)) != ValueType.STRING:
            self.skip(self.integer(8) * _number(type).itemsize)
            return
        count = self.count(8, "strings", _MOST_STRINGS - self._strings)
        self._strings += count
        for _ in range(count):
            self.take(self.integer(8))

    def _advance(self, count: int) -> None:
        self.position += count
        if self.position > self._limit:
            if self.position > self.size:
                raise ValueError("it is truncated or damaged: it ends within its header")
            raise ValueError(
                f"it is damaged: its header is over the limit of {self._limit:,} bytes"
            )


def _parsed(path: Path, cursor: Cursor) -> Gguf:
    if cursor.take(4) != b"GGUF":
        raise ValueError("it is not a GGUF file")
    if (version := cursor.integer(4)) not in (2, 3):
        fault = "is big-endian" if version >> 24 in (2, 3) else f"has version {version}"
        raise ValueError(f"it {fault}; only little-endian files of versions 2 and 3 can be read")
    tensor_count, field_count = cursor.count(8, "tensors"), cursor.count(8, "fields")
    fields = {cursor.name(): cursor.field() for _ in range(field_count)}
    if len(fields) < field_count:
        raise ValueError("it is damaged: a key of its metadata appears twice")
    listed = [_tensor(path, cursor) for _ in range(tensor_count)]
    start = _padded(cursor.position, _alignment(fields))
    tensors = [replace(tensor, start=start + tensor.start) for tensor in listed]
    in_order = sorted(tensors, key=lambda tensor: (tensor.start, tensor.size))
    for tensor, following in pairwise(in_order):
        if _padded(tensor.start + tensor.size, _alignment(fields)) != following.start:
            raise ValueError(
                f"it is damaged: {brief(following.name)} does not follow its neighbour"
            )
    # With too low a count of tensors, all would be read from the wrong place. Only the size tells.
    end = in_order[-1].start + in_order[-1].size if in_order else cursor.position
    if not end <= cursor.size <= _padded(end, _alignment(fields)):
        fault = "truncated" if cursor.size < end else "damaged"
        raise ValueError(
            f"it is {fault}: it has {cursor.size:,} bytes, but its header says {end:,}"
        )
    return Gguf(path, tensors, None, fields)


def _tensor(path: Path, cursor: Cursor) -> StoredTensor:
    """Its start counts from that of the first tensor."""
    name = cursor.name()
    shape = tuple(cursor.integer(8) for _ in range(cursor.count(4, "axes", _MOST_RANK)))[::-1]
    if (number := cursor.integer(4)) not in _NAMES:
        raise ValueError(f"{brief(name)} has the type {number}, which this gguf package lacks")
    type = _NAMES[number]
    if math.prod(shape[-1:]) % GGML_QUANT_SIZES[TensorType(number)][0]:
        raise ValueError(f"it is damaged: the rows of {brief(name)} are not whole {type} blocks")
    return StoredTensor(name, type, shape, size_of(type, shape), path, cursor.integer(8))


def _number(type: int) -> np.dtype[Any]:
    if type not in _NUMBERS:
        raise ValueError(f"it is damaged: its metadata has a value of the unknown type {type}")
    return _NUMBERS[type]


def _alignment(fields: Mapping[str, Field]) -> int:
    value = fields.get(Keys.General.ALIGNMENT, Field.of(GGUF_DEFAULT_ALIGNMENT)).value
    if not isinstance(value, int) or not 0 < value <= _MOST_ALIGNMENT or value & (value - 1):
        raise ValueError(f"it is damaged: its alignment is {brief(value)}")
    return value


def _padded(size: int, alignment: int) -> int:
    return size + -size % alignment


def _string(text: str) -> bytes:
    stored = text.encode(errors="replace")
    return struct.pack("<Q", len(stored)) + stored

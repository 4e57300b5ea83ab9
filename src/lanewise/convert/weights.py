"""Files of tensors as their headers describe them: .safetensors and .npy.

The `safetensors` package is not used: it holds whole tensors in memory, and needs PyTorch for
float8.
"""

from __future__ import annotations

import io
import json
import math
import re
import tokenize
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any, BinaryIO, ClassVar, NamedTuple, TypeGuard, TypeVar

import numpy as np
from numpy.lib import format as npy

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
    def prefix(self) -> str:
        """`a.b.weight` has the prefix `a.b.` and the leaf `weight`."""
        return self.name[: self.name.rfind(".") + 1]

    @property
    def leaf(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def is_float8(self) -> bool:
        return self.type.startswith("float8")

    @staticmethod
    def of(name: str, format: Format, shape: tuple[int, ...]) -> Tensor:
        return Tensor(name, format.name, shared(shape), math.prod(shape) * format.size)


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
        """Starts a file like this one, and gives the position of each tensor's bytes in it.

        One more position may follow, up to which the file is padded.
        """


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


_METADATA = "__metadata__"
_MAX_RANK = 64

_CODES = {
    "float64": "F64",
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "bool": "BOOL",
    "complex64": "C64",
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}
_TYPES = {code: name for name, code in _CODES.items()}
# Packed floats and their scales mean nothing apart, so they are only ever copied.
_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6, "F8_E8M0": 8}
_BITS |= {code: 8 * FORMATS[name].size for name, code in _CODES.items()}


@dataclass(frozen=True)
class Safetensors(Weights):
    """The header's length, a JSON header, then the tensors with no gaps."""

    suffix = ".safetensors"
    floats = tuple(name for name in _CODES if FORMATS[name].kind == "float")

    @staticmethod
    def read(path: Path, file: BinaryIO, file_size: int) -> Safetensors:
        if file_size < 8:
            raise ValueError(f"it is truncated: it has only {file_size} bytes")
        length = int.from_bytes(file.read(8), "little")
        if length > MAX_JSON_BYTES:
            raise ValueError(f"its header claims {length:,} bytes, over the limit of 100 MB")
        if 8 + length > file_size:
            raise ValueError(f"it is truncated: it ends within its header of {length:,} bytes")
        header = json_object(file.read(length), "its header", _compact)
        metadata = header.pop(_METADATA, None)
        if metadata is not None and not (
            isinstance(metadata, dict) and all(isinstance(text, str) for text in metadata.values())
        ):
            raise ValueError(f"its {_METADATA} must map strings to strings: {brief(metadata)}")
        tensors = [_tensor(name, fields, path, 8 + length) for name, fields in header.items()]
        _check_tiling(tensors, 8 + length, file_size)
        return Safetensors(path, tensors, metadata)

    def in_order(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        # The widest come first, so that every tensor is aligned for those who map the file.
        return sorted(tensors, key=lambda tensor: -_BITS[_code(tensor)])

    def write_header(self, tensors: Sequence[Tensor], file: BinaryIO) -> Iterable[int]:
        file.write(bytes(8) + b"{")
        for number, member in enumerate(self._members(tensors)):
            file.write(f"{',' * (number > 0)}{member}".encode())
        file.write(b"}" + b" " * (-(file.tell() + 1) % 8))
        end = file.tell()
        if end - 8 > MAX_JSON_BYTES:
            raise ValueError(f"{self.path}: its new header would be over the limit of 100 MB")
        file.seek(0)
        file.write((end - 8).to_bytes(8, "little"))
        return accumulate((tensor.size for tensor in tensors), initial=end)

    def _members(self, tensors: Sequence[Tensor]) -> Iterator[str]:
        """One at a time, since a whole header takes more memory than all else."""
        encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
        if self.metadata is not None:
            yield f'"{_METADATA}":{encode(self.metadata)}'
        start = 0
        for tensor in tensors:
            shape, end = ",".join(map(str, tensor.shape)), start + tensor.size
            yield (
                f'{encode(tensor.name)}:{{"dtype":"{_code(tensor)}","shape":[{shape}],'
                f'"data_offsets":[{start},{end}]}}'
            )
            start = end


class _Entry(NamedTuple):
    """What a header says of a tensor, in a fifth of the room of its JSON object."""

    code: Any
    shape: Any
    offsets: Any


def _compact(fields: dict[str, Any]) -> _Entry | dict[str, Any]:
    code, shape, offsets = map(fields.get, ("dtype", "shape", "data_offsets"))
    # The header and its metadata are objects too, and may have any keys.
    if not isinstance(code, str) or not isinstance(offsets, list):
        return fields
    shape = shared(tuple(shape)) if _are_counts(shape) else shape
    return _Entry(shared(code), shape, tuple(offsets) if _are_counts(offsets) else offsets)


def _code(tensor: Tensor) -> str:
    return _CODES.get(tensor.type, tensor.type)


def _tensor(name: str, fields: Any, path: Path, data_start: int) -> StoredTensor:
    def fault(rule: str) -> ValueError:
        return ValueError(f"tensor {brief(name)} {rule}")

    if not isinstance(fields, _Entry):
        raise fault("must have a dtype, a shape and data_offsets")
    code, shape, offsets = fields
    if code not in _BITS:
        raise fault(f"has the unknown type {brief(code)}")
    if not isinstance(shape, tuple) or len(shape) > _MAX_RANK:
        raise fault(f"has the shape {brief(shape)}, which must be up to {_MAX_RANK} counts")
    if not isinstance(offsets, tuple) or len(offsets) != 2:
        raise fault(f"has the data_offsets {brief(offsets)}, which must be a start and an end")
    size = offsets[1] - offsets[0]
    if math.prod(shape) * _BITS[code] != 8 * size:
        raise fault(f"is inconsistent: {code} of shape {brief(shape)} is not {size:,} bytes")
    return StoredTensor(name, _TYPES.get(code, code), shape, size, path, data_start + offsets[0])


def _are_counts(values: Any) -> TypeGuard[list[int]]:
    return isinstance(values, list) and all(type(n) is int and 0 <= n < 2**63 for n in values)


def _check_tiling(tensors: Sequence[StoredTensor], end: int, file_size: int) -> None:
    for tensor in sorted(tensors, key=lambda tensor: (tensor.start, tensor.size)):
        if tensor.start != end:
            fault = "overlaps the one before it" if tensor.start < end else "follows a gap"
            raise ValueError(f"it is inconsistent: tensor {brief(tensor.name)} {fault}")
        end += tensor.size
    if end != file_size:
        fault = "truncated" if end > file_size else "inconsistent"
        raise ValueError(f"it is {fault}: it has {file_size:,} bytes, but its header says {end:,}")


# NumPy refuses a header of over 10,000 bytes, but only after reading all of it.
_HEAD_BYTES = 1 << 16


@dataclass(frozen=True)
class Npy(Weights):
    """One array, after a header that NumPy reads and writes."""

    suffix = ".npy"
    floats = ("float64", "float32", "float16")

    dtype: np.dtype[Any]
    fortran_order: bool

    @staticmethod
    def read(path: Path, file: BinaryIO, file_size: int) -> Npy:
        head = io.BytesIO(file.read(_HEAD_BYTES))
        try:
            old = npy.read_magic(head) == (1, 0)
            read_header = npy.read_array_header_1_0 if old else npy.read_array_header_2_0
            shape, fortran_order, dtype = read_header(head)
        except (ValueError, TypeError, SyntaxError, LookupError, tokenize.TokenError) as error:
            raise ValueError(f"its header is truncated or damaged: {brief(str(error))}") from None
        if dtype.hasobject:
            raise ValueError("it holds Python objects as a pickle, which Lanewise never loads")
        if dtype.kind == "V" or dtype.char == "g":
            raise ValueError(f"it has the type {brief(dtype)}, which is not one that can be cast")
        if min(shape, default=0) < 0:
            raise ValueError(f"it is inconsistent: it has the shape {brief(shape)}")
        start, size = head.tell(), math.prod(shape) * dtype.itemsize
        tensor = StoredTensor(path.stem, dtype.name, shape, size, path, start, not dtype.isnative)
        _check_tiling([tensor], start, file_size)
        return Npy(path, [tensor], None, dtype, fortran_order)

    def write_header(self, tensors: Sequence[Tensor], file: BinaryIO) -> Iterable[int]:
        (tensor,) = tensors
        # A tensor that is copied keeps its byte order.
        dtype = self.dtype if tensor is self.tensors[0] else FORMATS[tensor.type].dtype
        fields = {
            "descr": npy.dtype_to_descr(dtype),
            "fortran_order": self.fortran_order,
            "shape": tensor.shape,
        }
        npy.write_array_header_1_0(file, fields)
        return [file.tell()]


# How files begin that are often taken for weights that can be read.
_OTHER_FILES = {
    rb"\x80[\x02-\x05]": "a pickle, which Lanewise never loads; save the weights as .safetensors",
    rb"PK\x03\x04": "a zip archive, such as a PyTorch pickle or an .npz; save it as .safetensors",
    rb"version \S+git-lfs": "a Git LFS pointer, not the weights; fetch them with `git lfs pull`",
    rb"GGUF": "a GGUF file, not a .safetensors or .npy file",
    rb"\x89HDF": "an HDF5 file, not a .safetensors or .npy file",
    rb"(?s).{4,7}[^\x00]": "not a .safetensors, .npy or GGUF file",
}


def is_gguf(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def read_weights(path: Path) -> Weights:
    """Tells the format by the content, as a file in a cache may have any name."""
    if path.exists() and not path.is_file():
        raise ValueError(f"{path}: it is not a regular file")
    with path.open("rb") as file:
        head, size = file.read(64), path.stat().st_size
        file.seek(0)
        try:
            return _format_of(head).read(path, file, size)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None


def _format_of(head: bytes) -> type[Npy | Safetensors]:
    if head.startswith(b"\x93NUMPY"):
        return Npy
    # A header's length can look like any of the other beginnings, so the header itself decides.
    if head[8:9] != b"{":
        for beginning, what in _OTHER_FILES.items():
            if re.match(beginning, head):
                raise ValueError(f"it is {what}")
    return Safetensors

"""The .safetensors format: the header's length, a JSON header, then the tensors with no gaps.

The `safetensors` package holds whole tensors in memory, and needs PyTorch for float8.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeGuard

from lanewise.convert.weights import (
    MAX_JSON_BYTES,
    StoredTensor,
    Tensor,
    Weights,
    brief,
    json_object,
    shared,
)
from lanewise.formats import FORMATS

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

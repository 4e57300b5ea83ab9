"""The .npy format: one array, after a header that NumPy reads and writes."""

from __future__ import annotations

import io
import math
import tokenize
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy

from lanewise.convert.weights import StoredTensor, Tensor, Weights, brief
from lanewise.formats import FORMATS

# NumPy refuses a header of over 10,000 bytes, but only after reading all of it.
_HEAD_BYTES = 1 << 16


@dataclass(frozen=True)
class Npy(Weights):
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
        if start + size != file_size:
            fault = "truncated" if start + size > file_size else "inconsistent"
            raise ValueError(
                f"it is {fault}: it has {file_size:,} bytes, but its header says {start + size:,}"
            )
        tensor = StoredTensor(path.stem, dtype.name, shape, size, path, start, not dtype.isnative)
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

"""The importance matrices of `llama-imatrix`: for each weight, the mean square of each input."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lanewise.convert.gguf.container import Cursor, read_file
from lanewise.convert.steps import Reader
from lanewise.convert.weights import StoredTensor, brief, is_gguf
from lanewise.formats import FORMATS

_SUMS = ".in_sum2"
_LEAST_SHARE = 2.0**-10
"""Of the mean importance."""
_FLOAT32 = FORMATS["float32"]


def read_entries(path: Path) -> dict[str, StoredTensor]:
    """Where each weight's sums lie. Only their ratios matter, so the counts are not needed."""
    if not path.is_file():
        raise ValueError(f"--imatrix {path} is not a file")
    if not is_gguf(path):
        return _older_entries(path)
    sums = [x for x in read_file(path).tensors if x.name.endswith(_SUMS) and x.type == "float32"]
    return {tensor.name.removesuffix(_SUMS): tensor for tensor in sums}


def _older_entries(path: Path) -> dict[str, StoredTensor]:
    """A .dat file has a name, a count of calls and some floats for each weight."""
    entries, size = {}, path.stat().st_size
    with path.open("rb") as file:
        cursor = Cursor(file, size, size)
        try:
            for _ in range(cursor.count(4, "entries")):
                name, _calls, count = cursor.name(4), cursor.integer(4), cursor.integer(4)
                size = count * _FLOAT32.size
                entries[name] = StoredTensor(name, "float32", (count,), size, path, cursor.position)
                cursor.skip(size)
        except ValueError:
            raise ValueError(f"--imatrix {path} is damaged, or is no importance matrix") from None
    return entries


def entry_for(weight: StoredTensor, entries: dict[str, StoredTensor]) -> StoredTensor | None:
    """A stack of experts has a row of sums for each."""
    entry, wanted = entries.get(weight.name), math.prod(weight.shape[:-2]) * weight.shape[-1]
    if entry is None or math.prod(entry.shape) == wanted:
        return entry
    if weight.name == "token_embd.weight":
        return None  # Some models also use it as a matrix the other way round.
    raise ValueError(
        f"--imatrix {entry.path} was made for another model: it has {math.prod(entry.shape):,} "
        f"numbers for {brief(weight.name)}, which needs {wanted:,}"
    )


def read_importance(reader: Reader, entry: StoredTensor, matrix: int, width: int) -> NDArray[Any]:
    sums = reader.rows("importance", entry, range(matrix, matrix + 1), width, _FLOAT32).ravel()
    greatest = sums.max()
    if not 0 <= sums.min() <= greatest < np.inf:
        raise ValueError(
            f"--imatrix {entry.path}: {brief(entry.name)} holds a number that is negative or not "
            "finite"
        )
    if not greatest:  # The sample text never reached this expert.
        return np.ones_like(sums)
    sums /= greatest
    # An input that the sample text left idle may still matter on another text.
    return sums.clip(min=_LEAST_SHARE * sums.mean())

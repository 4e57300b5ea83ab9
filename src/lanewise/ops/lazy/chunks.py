"""What the graphs of all kinds of description are built from."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask.array.utils import meta_from_array
from dask.base import tokenize

from lanewise.formats import format_of
from lanewise.kernels.descriptions import Description
from lanewise.runtime.arrays import evaluate

Chunks = tuple[tuple[int, ...], ...]


class LazyCall(NamedTuple):
    """What all the layers of one call share."""

    name: str
    words: tuple[int, ...]
    like: Any
    """An empty array of the chunks' library."""

    def map_blocks(
        self,
        function: Callable[..., Any],
        arrays: Sequence[Any],
        results: Sequence[tuple[Any, Chunks]],
        **keywords: Any,
    ) -> list[Any]:
        """One array for each dtype and chunks of `results`. `function` gives a tuple if several."""
        blocks = self._mapped(function, arrays, *results[0], **keywords)
        if len(results) == 1:
            return [blocks]
        return [self._mapped(itemgetter(n), [blocks], *result) for n, result in enumerate(results)]

    def _mapped(
        self,
        function: Callable[..., Any],
        arrays: Sequence[Any],
        dtype: Any,
        chunks: Chunks,
        **keywords: Any,
    ) -> Any:
        # Given the type of the result, Dask makes no trial call to find it.
        meta = meta_from_array(self.like, len(chunks), dtype)
        name = f"{self.name}-{tokenize(function, arrays, chunks, keywords)}"
        return da.map_blocks(
            function, *arrays, name=name, dtype=dtype, meta=meta, chunks=chunks, **keywords
        )


def with_declared_type(x: Any, argument: str) -> Any:
    """Dask lets a chunk differ from its array's dtype, but a kernel would then misread its bits."""
    function = partial(_as_declared, x.dtype, argument)
    return x.map_blocks(function, name=f"typed-{tokenize(x, argument)}", meta=x._meta)


def _as_declared(dtype: Any, argument: str, chunk: Any) -> Any:
    chunk = chunk if hasattr(chunk, "dtype") else np.asarray(chunk)
    if np.can_cast(chunk.dtype, dtype, "equiv"):
        return chunk
    with np.errstate(invalid="ignore", over="ignore"):
        converted = chunk.astype(dtype)
        is_exact = (converted == chunk).all() and (converted.astype(chunk.dtype) == chunk).all()
    # Some of Dask's own functions, such as `percentile`, give wider floats than they declare.
    are_floats = format_of(dtype).kind == format_of(chunk.dtype).kind == "float"
    if is_exact or (are_floats and (np.isfinite(converted) == np.isfinite(chunk)).all()):
        return converted
    raise TypeError(
        f"{argument} is a Dask array of {dtype}, but one of its chunks holds {chunk.dtype} values "
        "that do not fit it; declare the true type, as in map_blocks(np.asarray, dtype=...)"
    )


def run_chunk(description: Description, words: tuple[int, ...], *chunks: Any) -> Any:
    return evaluate(description, chunks, words)


def rechunked(x: Any, chunks: Any) -> Any:
    # The shuffle that `distributed` may otherwise choose goes through the workers' disks.
    return x.rechunk(chunks, method="tasks")


def without_empty_chunks(x: Any) -> Any:
    """Slicing and filtering leave such chunks behind."""
    return rechunked(x, tuple(tuple(filter(None, sizes)) or (0,) for sizes in x.chunks))

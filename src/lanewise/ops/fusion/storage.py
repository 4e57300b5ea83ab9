"""The memory of a traced array. A write gives it a new value, which all its views then see."""

from __future__ import annotations

import math
from functools import lru_cache

from lanewise.kernels.indexing import IndexMap
from lanewise.kernels.planner.graph import Assembled, TracedValue, Viewed
from lanewise.ops.fusion.promotion import cast_value
from lanewise.ops.fusion.trace import CACHED_STEPS, traced_call
from lanewise.runtime.libraries.numpy import dtype_of

# A write is compared with this many earlier ones, so that a loop of writes takes linear time.
_MOST_PIECES = 256


class Storage:
    """It holds a background, and pieces that were written over that and do not meet.

    A read of one piece, or of the background alone, then needs none of the others. So a loop that
    fills `y[i]` from `y[i - 1]` never copies `y`.
    """

    def __init__(self, value: TracedValue, is_given: bool = False) -> None:
        self.layout = value.layout
        self.is_given = is_given
        """Whether it is, or may be, an array that the caller owns."""
        self.twins = [self]
        """Those that NumPy may keep in the same memory, depending on strides, as after `ravel`."""
        self.is_stale = False
        """Whether a twin has been written, so that what NumPy would read here is unknown."""
        self._background, self._pieces = value, dict[IndexMap, TracedValue]()

    def twin(self, value: TracedValue) -> Storage:
        twin = Storage(value, self.is_given)
        twin.twins = self.twins
        self.twins.append(twin)
        return twin

    def read(self, view: IndexMap | None) -> TracedValue:
        if view in self._pieces:
            return self._pieces[view]
        if self._pieces and (view is None or any(map(view.meets, self._pieces))):
            self._settle()
        return self._background if view is None else viewed(self._background, view)

    def write(self, view: IndexMap | None, value: TracedValue) -> None:
        """The value has the view's shape and the storage's type."""
        for twin in self.twins:
            twin.is_stale = twin is not self
        if view is None or view.is_whole:
            self._background, self._pieces = value, {}
        elif value.layout.size and value is not self._pieces.get(view):
            self._pieces.pop(view, None)
            if len(self._pieces) == _MOST_PIECES or any(map(view.meets, self._pieces)):
                self._settle()
            self._pieces[view] = value

    def _settle(self) -> None:
        pieces = self._pieces
        left, whole = self.layout.size, IndexMap.whole(self.layout.shape)
        left -= sum(math.prod(view.shape) for view in pieces)
        if len(pieces) == 1 and 4 * left < self.layout.size and (rim := _around(*pieces)):
            pieces, left = pieces | {view: viewed(self._background, view) for view in rim}, 0
        if left:
            pieces = {whole: self._background} | pieces
        self._background, self._pieces = assembled(pieces, has_background=left > 0), {}


def _around(inner: IndexMap) -> list[IndexMap]:
    """The slabs that lie around a box, or none if the view is no box."""
    whole = IndexMap.whole(inner.base)
    box = [inner.span(axis) for axis in range(len(inner.base))]
    if whole.sliced(box) != inner:
        return []
    slabs = [
        whole.sliced([*box[:axis], edge, *map(range, inner.base[axis + 1 :])])
        for axis, extent in enumerate(inner.base)
        for edge in (range(box[axis].start), range(box[axis].stop, extent))
    ]
    return [slab for slab in slabs if 0 not in slab.shape]


@lru_cache(maxsize=CACHED_STEPS)
def viewed(value: TracedValue, view: IndexMap) -> TracedValue:
    return value if view.is_whole else traced_call("a view", Viewed(view), (value,)).results[0]


def assembled(pieces: dict[IndexMap, TracedValue], has_background: bool = False) -> TracedValue:
    work = Assembled(tuple(pieces), has_background)
    (whole,) = traced_call("an assignment", work, tuple(pieces.values())).results
    # Pieces are put together in the machine's byte order, but the array keeps their own.
    own = next(iter(pieces.values())).layout
    return cast_value(whole, dtype_of(own), name="") if own.swapped else whole

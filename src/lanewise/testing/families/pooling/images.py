"""Input images for the cases of pooling."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from lanewise.peers.base import Array
from lanewise.testing.definition import values
from lanewise.testing.definition.cases import DENSE, Case, CaseLayout, Sweep

_CHANNELS = (2, 3, 7, 8, 9, 16, 17, 31, 32, 33, 64, 65, 129)


class ImageCases:
    """Inputs for one window, sized by how many outputs a row should have."""

    def __init__(self, sweep: Sweep, options: dict[str, Any]) -> None:
        self._sweep, self._rng, self._format = sweep, sweep.rng, sweep.format
        self._options = options
        self._merged = {**options, **sweep.fixed}
        size = self._merged.get("size", self._merged.get("output_size"))
        self._rank = len(size) if isinstance(size, tuple | list) else 2
        self._axes = None if self._merged.get("axes") is None else np.ravel(self._merged["axes"])
        if self._axes is not None:
            self._rank = min(len(self._axes), 3)
        self.wide = (67, 3) if self._merged.get("channels_last") else (3, 67)
        """Channels and outputs a row that fill the widest tile, with a tail."""

    def case(
        self,
        check: str,
        channels: int,
        width: int,
        height: int = 2,
        batch: int = 1,
        draw: Callable[[tuple[int, ...]], Array] | None = None,
        layout: CaseLayout = DENSE,
    ) -> Case:
        shape = self._shape(batch, channels, (2, height, width)[-self._rank :])
        x = draw(shape) if draw else values.ordinary(self._rng, shape, self._format)
        return self._sweep.case(check, x, layout=layout, **self._options)

    def sizes(self) -> Iterator[Case]:
        sweep, is_last = self._sweep, self._merged.get("channels_last")
        # Vectors run along whichever axis is last.
        for length in (each for each in values.lengths(sweep) if each < 300):
            yield self.case("sizes", length, 2) if is_last else self.case("sizes", 2, length)
        for count in sweep.some(sweep.share(_CHANNELS, 0), 2):
            yield self.case("sizes", 67, count) if is_last else self.case("sizes", count, 67)
        for height in sweep.some((1, 3, 4, 5, 8, 9), 1):
            yield self.case("shapes", *self.wide, height, batch=3)
        for channels, side in sweep.some(sweep.share(((3, 67), (67, 17)), 0), 1):
            yield self.case("large", channels, side, side, batch=2)

    def specials(self) -> Iterator[Case]:
        rng, format = self._rng, self._format
        channels, width = self.wide
        case = partial(self.case, channels=channels, width=width)
        shape = self._shape(1, channels, (2, 2, width)[-self._rank :])
        for check, x in values.specials(rng, shape, format):
            yield self._sweep.case(check, x, **self._options)
        if format.kind != "bool":
            yield case("rounding", draw=partial(values.close, rng, format=format))
        if format.kind != "float":
            for end in (format.lowest, format.highest):
                yield case("range", draw=partial(np.full, fill_value=end, dtype=format.dtype))
            return
        for check, value in (("infinity", -np.inf), ("nan", np.nan), ("zeros", -0.0)):
            yield case(check, draw=partial(np.full, fill_value=value, dtype=format.dtype))
        for scale in (format.max_value / 2, values.smallest_normal(format)):
            yield case("range", draw=partial(self._near, scale))

    def variant(self, is_window: bool) -> Iterator[Case]:
        check = "shapes" if is_window else "options"
        narrow = [] if self._sweep.is_quick else [(1, 1), (3, 4), (5, 19), (35, 5)]
        for channels, width in [*self._sweep.some(narrow, 1), self.wide]:
            yield self.case(check, channels, width, height=3, batch=2)
        yield self.case(
            "negative", *self.wide, draw=partial(values.negative, self._rng, format=self._format)
        )
        if not self._sweep.is_peer and (not is_window or self._sweep.is_quick):
            yield from self.specials()

    def long_sums(self) -> Iterator[Case]:
        """Large windows of one sign, where a narrow accumulator stalls or wraps."""

        def draw(shape: tuple[int, ...]) -> Array:
            if self._format.kind == "bool":
                return np.ones(shape, bool)
            if self._format.is_integer:
                return values.close(self._rng, shape, self._format)
            return self._near(1.5, shape)

        if self._merged.get("size") != "global":
            return
        for side in self._sweep.sample((7, 64, 260), 1):
            yield self.case("range", 2, side, side, draw=draw)

    def _near(self, scale: float, shape: tuple[int, ...]) -> Array:
        return values.make(scale * self._rng.uniform(1, 1.9, shape), self._format)

    def _shape(self, batch: int, channels: int, outputs: Sequence[int]) -> tuple[int, ...]:
        option, space = self._merged.get, np.array(outputs)
        if option("size") not in ("global", None):
            size, stride = np.array(option("size")), np.array(option("stride") or option("size"))
            span = np.array(option("dilation", 1)) * (size - 1) + 1
            if stride.size in (1, len(outputs)) and span.size in (1, len(outputs)):
                # The spare cells are what floor, ceil and "same" treat differently.
                spare = self._rng.integers(0, np.broadcast_to(stride, space.shape))
                spare[-1] = np.ravel(stride)[-1] - 1 if space[-1] in self.wide else spare[-1]
                space = (space - 1) * stride + span + spare
        extents = space.tolist()
        if self._axes is not None:
            # The array has the named axes and at least one more, the last of which is the channels.
            rank = max(self._axes.max() + 1, 0) + max(-self._axes.min(), 0) + 1
            pooled = dict(zip((self._axes % rank).tolist(), extents, strict=False))
            *others, last = (axis for axis in range(rank) if axis not in pooled)
            named = dict.fromkeys(others[:1], batch) | {last: channels} | pooled
            return tuple(named.get(axis, 1) for axis in range(rank))
        return (
            (batch, *extents, channels) if option("channels_last") else (batch, channels, *extents)
        )

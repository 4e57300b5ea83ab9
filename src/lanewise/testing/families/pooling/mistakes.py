"""Known mistakes of pooling kernels."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np

from lanewise import reference
from lanewise.formats import format_of
from lanewise.peers.arguments import walks
from lanewise.peers.base import Array, Call
from lanewise.reference.windows import GatheredCells, WindowGrid
from lanewise.testing.definition import models, values
from lanewise.testing.definition.cases import Model, with_first, with_options
from lanewise.testing.definition.expected import Expected, Mask, any_of, replaced, widen
from lanewise.testing.definition.models import Expect

_WINDOW = (
    "size",
    "stride",
    "padding",
    "dilation",
    "ceil_mode",
    "channels_last",
    "axes",
    "output_size",
)


def models_for(operator: str, expect: Expect) -> Iterator[Model]:
    for option in ("stride", "size", "dilation"):
        yield Model(f"swaps the axes of `{option}`", partial(_swapped, expect, option))
    if operator == "max_pool":
        yield from models.extremum_models(expect, greatest=True)
        yield Model("pads with zeros", partial(_padded_with_zeros, expect))
        yield Model("gives the index of the last maximum", partial(_last_index, expect))
        return
    if operator == "sum_pool":
        yield Model(models.OVERFLOWS, partial(_overflowing, expect), partial=True)
        yield Model("drops NaN", partial(_without_nan, expect), partial=True)
        return
    yield models.setting("counts the padding", expect, count_padding=True)
    yield models.setting("does not count the padding", expect, count_padding=False)
    yield Model("counts the ceil_mode overhang", partial(_counting_overhang, expect))
    if operator == "l2_pool":
        yield models.setting("does not divide by the number of cells", expect, mean=False)
        name = "scales a window with an overhang up to a whole one"
        yield Model(name, partial(_scaled_up, expect))
    yield from models.roundings(expect)
    yield Model(models.OVERFLOWS, partial(_overflowing, expect), partial=True)
    yield Model("drops NaN", partial(_without_nan, expect), partial=True)
    if operator == "avg_pool":
        yield Model("adds in the input's own narrow type", _narrow_sum)


def out_of_range(call: Call) -> tuple[Mask, Mask]:
    """Where a sum in the input's type might overflow, and where its terms might underflow."""
    x, format = call.arrays[0], format_of(call.arrays[0].dtype)
    if call.operator == "max_pool" or format.kind != "float":
        return np.zeros((), bool), np.zeros((), bool)
    terms = np.abs(widen(x).astype(np.longdouble)) ** (2 if call.operator == "l2_pool" else 1)
    total, cells = _windows(call).map(terms, 0, lambda c: [c.values.sum(axis=0), c.real])
    is_tiny = (total > 0) & (total < cells * values.smallest_normal(format))
    return np.isfinite(total) & (total * (1 + 2.0**-7) > format.max_value), is_tiny


def _windows(call: Call) -> WindowGrid:
    window = {name: call.options[name] for name in _WINDOW if name in call.options}
    return WindowGrid(call.arrays[0].shape, **window)


def _margins(call: Call) -> dict[int, tuple[int, int]]:
    """For each pooled axis, in the call's order, how far the windows reach past its ends."""
    if call.options.get("output_size") is not None:
        raise ValueError("adaptive windows have no padding")
    x, named = call.arrays[0], call.options.get("axes")
    pooled = _windows(call).pooled if named is None else (np.ravel(named) % x.ndim).tolist()
    along = walks(tuple(x.shape[axis] for axis in pooled), call)
    return {axis: each.margins for axis, each in zip(pooled, along, strict=True)}


def _swapped(expect: Expect, option: str, call: Call) -> Expected | None:
    value = call.options.get(option)
    if not isinstance(value, tuple | list) or value[::-1] == value:
        return None
    return expect(with_options(call, **{option: value[::-1]}))


def _padded_with_zeros(expect: Expect, call: Call) -> Expected:
    margins = _margins(call)
    widths = [margins.get(axis, (0, 0)) for axis in range(call.arrays[0].ndim)]
    padded = with_first(call, np.pad(call.arrays[0], widths))
    return expect(with_options(padded, padding=0, ceil_mode=False))


def _counting_overhang(expect: Expect, call: Call) -> Expected:
    margins = list(_margins(call).values())
    return expect(with_options(call, padding=margins, ceil_mode=False, count_padding=True))


def _scaled_up(expect: Expect, call: Call) -> Expected | None:
    """A sum of squares taken as their mean times the size of a whole window."""
    x = call.arrays[0]
    if call.options.get("mean", True) or x.dtype.kind in "iu":
        return None
    scaled = (widen(x) * np.sqrt(np.prod(_windows(call).size))).astype(x.dtype)
    return expect(with_options(with_first(call, scaled), mean=True))


def _last_index(expect: Expect, call: Call) -> Expected:
    def last(cells: GatheredCells) -> list[Array]:
        best = cells.values.max(axis=0)
        holds = (cells.values == best) | np.isnan(cells.values)
        return [np.where(holds, cells.positions, -1).max(axis=0)]

    lowest = np.iinfo(np.int64).min
    return Expected(
        (expect(call).arrays[0], *_windows(call).map(widen(call.arrays[0]), lowest, last))
    )


def _overflowing(expect: Expect, call: Call) -> Expected | None:
    expected, (overflows, underflows) = expect(call), out_of_range(call)
    if not overflows.ndim:
        return None
    choices = [replaced(expected, overflows, value) for value in (np.inf, -np.inf, np.nan)]
    if call.operator == "l2_pool":
        choices.append(replaced(expected, underflows, 0.0))
    return any_of(*choices)


def _without_nan(expect: Expect, call: Call) -> Expected | None:
    format = format_of(call.arrays[0].dtype)
    if format.kind != "float":
        return None
    limits = (np.inf, format.max_value)
    return models.nan_becomes(expect(call), 0.0, *limits, *(-limit for limit in limits))


def _narrow_sum(call: Call) -> Expected | None:
    """Cell by cell, in row-major order, rounding or wrapping at each step."""
    x = call.arrays[0]
    if x.itemsize > 2:
        return None

    def total(cells: GatheredCells) -> list[Array]:
        divisor = cells.padded if call.options.get("count_padding", True) else cells.real
        return [widen(np.add.accumulate(cells.values, dtype=x.dtype)[-1]) / divisor]

    (mean,) = _windows(call).map(x, 0, total)
    rounding = call.options.get("rounding") or "nearest_away" if x.dtype.kind in "iu" else None
    return Expected((reference.cast(mean, x.dtype, rounding=rounding),))

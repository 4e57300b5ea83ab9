"""Operators on xarray's arrays: the call runs on what they wrap, and the result gets their labels.

What they wrap may be a Dask array, so a lazy one stays lazy. Kernels pair axes by position, so the
arrays are first lined up by name. The names are then followed through the footprint of each call,
to label the results and to find where position and name would disagree.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import xarray

from lanewise.formats import format_of
from lanewise.kernels.layout import Layout
from lanewise.kernels.planner.graph import TracedCall, TracedValue, calls_in_order
from lanewise.ops.declaration import Declaration, FlatCall
from lanewise.runtime.libraries import library_of, package_of
from lanewise.runtime.libraries.containers import is_labelled


class _Dimensions(NamedTuple):
    names: tuple[Hashable | None, ...]
    """One for each axis. None stands for an axis that has no name, or that was inserted."""
    order: tuple[Hashable, ...] = ()
    """The names as xarray would hold them. In `a * b`, those of `a` come first."""
    intact: frozenset[Hashable] = frozenset()
    """Those whose coordinates still hold."""
    is_cut: bool = False
    """Whether it is a part of a labelled array, which xarray would line up by its coordinates."""


def call(operator: Declaration, flat: FlatCall) -> Any:
    """See `DELEGATES`."""
    inputs, options = list(flat.inputs.values()), flat.options
    first, axis = inputs[operator.lead(inputs)], options.get("axis")
    lined_up = (_lined_up(x, name, first, axis) for name, x in flat.inputs.items())
    arrays, dimensions = zip(*lined_up, strict=True)
    results = operator.dispatcher.call(
        arrays, flat.out, (*options.values(),), (*flat.per_call.values(),)
    )
    # An operator that users do not call makes the parts of a record, which holds bare arrays.
    if flat.out is not None or not is_labelled(first) or operator.function is None:
        return results
    layouts = list(map(_layout, arrays, operator.inputs))
    values = tuple(TracedValue(layout, None, number) for number, layout in enumerate(layouts))
    made = TracedCall(operator.name, operator.describe(layouts, **options), values).results
    found = _followed(operator.name, dict(zip(values, dimensions, strict=True)), made, first)
    # Attributes such as units describe the values, and not the indices that may follow them.
    return _labelled_all(results, found, first, first.attrs)


def call_fused(
    function: Declaration,
    arguments: Sequence[Any],
    keywords: Mapping[str, Any],
    out: Any,
    flatten: Callable[[Sequence[Any], Mapping[str, Any]], FlatCall],
    run: Callable[[FlatCall], Any],
) -> Any:
    """A fused function must see the arrays as they are once lined up, so that comes first."""
    given = function.named(arguments, keywords)
    first = next(filter(is_labelled, given.values()))
    lined_up: dict[int, tuple[Any, _Dimensions | None]] = {}
    for name, x in given.items():
        if id(x) not in lined_up:
            lined_up[id(x)] = _lined_up(x, name, first, None, adds_axes=False)
    # Two arguments may disagree along a dimension for which the first has no coordinate.
    _refuse_other_coordinates("an argument", *given.values())
    bare = {name: lined_up[id(x)][0] for name, x in keywords.items()}
    flat = flatten([lined_up[id(x)][0] for x in arguments], bare | {"out": out})
    by_name = {name: lined_up[id(x)][1] for name, x in given.items()}
    known = dict(zip(flat.recording.trace.inputs, map(by_name.get, flat.inputs), strict=True))
    found = _followed(function.name, known, flat.recording.results, first)
    # The attributes are dropped, since arithmetic may have changed the units.
    if out is not None:
        return run(flat)
    return flat.result(_labelled_all(run(flat._replace(wrap=None)), found, first, {}))


def _lined_up(
    array: Any, argument: str, first: Any, axis: Any, adds_axes: bool = True
) -> tuple[Any, _Dimensions | None]:
    """An input's bare array, with its axes where the first input has those of the same names.

    Without `adds_axes`, one that broadcasts rightly as it is keeps its shape.
    """
    if not is_labelled(array):
        if package_of(array.__class__) == "xarray":
            kind = type(array).__name__
            raise TypeError(f"{argument} is an xarray {kind}; give one DataArray at a time")
        return array, None
    own = _Dimensions(array.dims, array.dims, frozenset(array.dims))
    if array is first or not is_labelled(first):
        return array.data, own
    if not set(array.dims) <= set(first.dims):
        raise ValueError(f"{argument} has dimensions {array.dims}, not all among {first.dims}")
    _refuse_other_coordinates(argument, first, array)
    if axis is not None and array.ndim == 1:
        position = first.dims.index(array.dims[0])
        if axis not in (position, position - first.ndim):
            raise ValueError(f"{argument} runs along {array.dims[0]!r}, which is not axis={axis!r}")
    elif adds_axes or not _is_lined_up(array, first):
        variable = array.variable if isinstance(array, xarray.DataArray) else array
        names = tuple(dim if dim in array.dims else None for dim in first.dims)
        return variable.set_dims(first.dims).data, own._replace(names=names)
    return array.data, own


def _refuse_other_coordinates(argument: str, *arrays: Any) -> None:
    try:
        with_coordinates = [array for array in arrays if isinstance(array, xarray.DataArray)]
        xarray.align(*with_coordinates, join="exact", copy=False)
    except ValueError as error:
        raise ValueError(f"{argument} has other coordinates: {error}") from None


def _is_lined_up(array: Any, first: Any) -> bool:
    """Whether NumPy's broadcasting already pairs the dimensions that have the same name."""
    return bool(array.dims == first.dims[first.ndim - array.ndim :])


def refuse_for_plan(names: Sequence[str], arrays: Sequence[Any], axis: Any) -> None:
    """A plan pairs axes by position, so it takes only what a call would not have moved."""
    labelled = [(name, x) for name, x in zip(names, arrays, strict=True) if is_labelled(x)]
    (first_name, first), *others = sorted(labelled, key=lambda pair: -pair[1].ndim)
    _refuse_other_coordinates(" or ".join(name for name, _ in others), *(x for _, x in labelled))
    for name, array in others:
        if axis is not None and array.ndim == 1:
            _lined_up(array, name, first, axis)
        elif not _is_lined_up(array, first):
            raise ValueError(
                f"{name} has dimensions {array.dims}, but a plan needs the last ones of "
                f"{first_name}'s {first.dims}; transpose it, or call the operator itself"
            )


def _layout(array: Any, argument: str) -> Layout:
    if package_of(array.__class__) != "dask":
        return library_of(array).view(array, argument).layout
    shape = [1 if math.isnan(extent) else extent for extent in array.shape]
    return Layout.dense(shape, format_of(array.dtype))


def _followed(
    name: str,
    inputs: Mapping[TracedValue, _Dimensions | None],
    results: Sequence[TracedValue],
    first: Any,
) -> list[_Dimensions]:
    """The dimensions of the results. It refuses the calls that xarray would make otherwise."""
    known = {x: own or _Dimensions((None,) * len(x.layout.shape)) for x, own in inputs.items()}
    indexed = set(getattr(first, "indexes", ()))
    for each in calls_in_order(results):
        operands, footprint = [known[x] for x in each.operands], each.footprint
        by_axis: dict[int, Hashable] = {}
        intact, is_cut = set(), any(x.is_cut for x in operands)
        agrees = not is_cut or sum(bool(x.names) for x in operands) < 2
        has_lost_a_name = False
        for operand, value, reaches in zip(operands, each.operands, footprint.inputs, strict=True):
            for dim, extent, reach in zip(operand.names, value.layout.shape, reaches, strict=True):
                if dim is not None and reach.axis is not None:
                    agrees &= by_axis.setdefault(reach.axis, dim) == dim
                    intact |= {dim} & operand.intact if reach.is_same else set()
                    is_cut |= dim in indexed and extent > 1 and not reach.moves
                elif dim is not None:
                    has_lost_a_name |= extent > 1 and len(operands) == 1
        # A reshape makes axes that cannot be told apart.
        is_cut |= has_lost_a_name and any(
            extent > 1 and axis not in by_axis for axis, extent in enumerate(footprint.shape)
        )
        if not agrees or len(set(by_axis.values())) < len(by_axis):
            raise TypeError(
                f"in {name}, {each.name} would pair dimensions of different names or coordinates; "
                "check its axis, reduce with keepdims=True, or give the function the array's .data"
            )
        order = tuple(dict.fromkeys(dim for operand in operands for dim in operand.order))
        new: list[int] = []
        if order and footprint.counts_positions:
            followed = {reach.axis for reaches in footprint.inputs for reach in reaches}
            new = [axis for axis in range(len(footprint.shape)) if axis not in followed]
            by_axis |= dict(zip(new, _sample_dims(len(new), order), strict=True))
            order = (*map(by_axis.get, new), *order)
        names = tuple(map(by_axis.get, range(len(footprint.shape))))
        # A view may drop or move dimensions, so what it is given is what counts.
        held = operands[0].names if len(operands) == 1 and not new else names
        is_moved = order and order != held
        if is_moved and _depends_on_order(each, operands):
            raise TypeError(
                f"{name} calls {each.name} on dimensions {order}, which are not the last ones "
                "of its first argument; transpose that argument, or write a * b for b * a"
            )
        for result, reaches in zip(each.results, footprint.outputs, strict=True):
            dims = tuple(None if reach.axis is None else names[reach.axis] for reach in reaches)
            kept = intact.intersection(
                dim for dim, x in zip(dims, reaches, strict=True) if x.is_same
            )
            remaining = tuple(dim for dim in order if dim in dims)
            if len(operands) == 1 and not is_moved:
                remaining = tuple(dim for dim in dims if dim is not None)
            known[result] = _Dimensions(dims, remaining, frozenset(kept), is_cut and bool(dims))
    return [known[result] for result in results]


def _depends_on_order(call: TracedCall, operands: Sequence[_Dimensions]) -> bool:
    """Whether it would give other values if the named dimensions were in another order."""
    footprint = call.footprint
    if footprint.merges and not any(footprint.units):  # It reduces every axis.
        return footprint.counts_positions
    pairs = zip(operands, call.operands, strict=True)
    has_bare = any(not own.order and x.layout.size > 1 for own, x in pairs)
    return has_bare or not footprint.is_elementwise or footprint.counts_positions


def _labelled_all(results: Any, found: Sequence[_Dimensions], like: Any, attrs: Any) -> Any:
    if not isinstance(results, tuple):
        return _labelled(results, found[0], like, attrs)
    pairs = enumerate(zip(results, found, strict=True))
    return tuple(_labelled(x, own, like, {} if number else attrs) for number, (x, own) in pairs)


def _labelled(result: Any, dimensions: _Dimensions, like: Any, attrs: Mapping[Any, Any]) -> Any:
    """The result with the labels that still hold, or bare if one of its axes has no name."""
    if None in dimensions.names:
        return result
    if not isinstance(like, xarray.DataArray):
        return xarray.Variable(dimensions.names, result, attrs)
    changed = [dim for dim in like.dims if dim not in dimensions.intact]
    coords = like.coords.to_dataset().drop_dims(changed, errors="ignore").coords
    labelled = xarray.DataArray(result, coords, dimensions.names, attrs=attrs)
    labelled.name = like.name  # Left as None above, it would become the name of a Dask graph.
    return labelled


def _sample_dims(count: int, taken: Sequence[Hashable]) -> list[str]:
    """The first `count` of "sample", "sample_1", "sample_2" and so on that are not taken."""
    names = ["sample", *(f"sample_{number}" for number in range(1, count + len(taken)))]
    return [name for name in names if name not in taken][:count]

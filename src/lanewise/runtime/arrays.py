"""From a caller's arrays to views, and from the views of the results back to arrays."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lanewise.kernels.body import IDENTITY
from lanewise.kernels.descriptions import Description, Map, Step, Use
from lanewise.kernels.layout import Layout
from lanewise.runtime.libraries import Library, library_of
from lanewise.runtime.program import program_for
from lanewise.runtime.selection import target_for
from lanewise.runtime.view import View

_NUMBERS = (int, float, np.generic)


def leading(arrays: Sequence[Any]) -> int:
    """The place of the first input that is more than a number on the host, or else 0."""
    is_number = (isinstance(x, _NUMBERS) or (type(x) is np.ndarray and not x.ndim) for x in arrays)
    return next((place for place, gives_way in enumerate(is_number) if not gives_way), 0)


def input_views(arrays: Sequence[Any], names: Sequence[str], lead: int = 0) -> list[View]:
    """The array at `lead` decides the device. Each of the others is there too, or on the host."""
    views = [library_of(array).view(array, name) for array, name in zip(arrays, names, strict=True)]
    device = views[lead].device
    for view, name in zip(views, names, strict=True):
        if view.device not in ("cpu", device):
            raise ValueError(f"{name} is on {view.device}, but {names[lead]} is on {device}")
    return views


def output_views(out: Any, layouts: Sequence[Layout], library: Library, device: str) -> list[View]:
    """The arrays of `out`, or new ones."""
    if out is None:
        return [library.empty(layout, device) for layout in layouts]
    count = len(layouts)
    if count > 1 and not (isinstance(out, tuple | list) and len(out) == count):
        wanted = "a pair of" if count == 2 else f"a tuple of {count}"
        raise TypeError(
            f"out must be {wanted} arrays, one for each result, not {type(out).__name__}"
        )
    views = [library_of(array).view_out(array) for array in (out if count > 1 else [out])]
    for view in views:
        if view.device != device:
            raise ValueError(f"out is on {view.device}, but the input is on {device}")
    return views


def results(out: Any, outputs: Sequence[View], library: Library, like: Any) -> Any:
    """What the caller gets: one array, or a tuple of several."""
    if len(outputs) == 1:
        return library.finish(outputs[0], like) if out is None else out
    return tuple([library.finish(view, like) for view in outputs] if out is None else out)


def evaluate(description: Description, arrays: Sequence[Any], words: Sequence[int] = ()) -> Any:
    """Runs a description that is known to be valid for these arrays, into new results."""
    lead = leading(arrays)
    views, library = input_views(arrays, ["an input"] * len(arrays), lead), library_of(arrays[lead])
    inputs, device = tuple(view.layout for view in views), views[lead].device
    outputs = output_views(None, description.outputs(*inputs), library, device)
    layouts = tuple(view.layout for view in outputs)
    program = program_for(description, inputs, layouts, target_for(device), device)
    program.run(views, outputs, words, fresh=True)
    return results(None, outputs, library, arrays[lead])


def cause_of_refusal(pipeline: Any, arrays: Sequence[Any], words: Sequence[int]) -> Exception:
    """The error of the first step that refuses its input. A tile does not know where it lies."""

    def error_of(description: Description, inputs: Any, first_word: int = 0) -> Exception | None:
        try:
            evaluate(description, inputs, words[first_word:])
        except (ValueError, IndexError) as error:
            return error
        return None

    def refuses(last: int) -> bool:
        results = tuple({use.array for use in steps[last].outputs})
        return bool(error_of(replace(pipeline, steps=steps[: last + 1], results=results), arrays))

    steps = pipeline.steps
    number = bisect_left(range(len(steps) - 1), True, key=refuses)
    layouts = pipeline.stages().layouts(*(library_of(x).view(x, "x").layout for x in arrays))
    copies = tuple(
        Step(Map(IDENTITY, (layouts[use.array].format,)), (use,), (Use(new),))
        for new, use in enumerate(steps[number].inputs, max(layouts) + 1)
    )
    results = tuple(step.outputs[0].array for step in copies)
    read = evaluate(
        replace(pipeline, steps=steps[:number] + copies, results=results), arrays, words
    )
    step = steps[number]
    error = error_of(step.description, read if len(copies) > 1 else [read], step.first_word)
    return error or ValueError("an input changed during the call")

"""The form in which a fused function returns its arrays, which its operator gives as a tuple."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from lanewise.ops.fusion.scope import is_constant
from lanewise.ops.open_numbers import OpenNumber, needs_value
from lanewise.runtime.libraries import is_array
from lanewise.runtime.libraries.containers import is_labelled
from lanewise.schemes import Quantized


class ResultForm(NamedTuple):
    kind: Any
    """A class of container, or else `ARRAY` or `CONSTANT`."""
    parts: Any = None
    """The form of each item by its key, or the constant."""

    def built(self, results: Any) -> Any:
        return self._filled(iter(results if isinstance(results, tuple) else [results]))

    def arrays_in(self, out: Any) -> list[Any]:
        """The arrays of an `out` that has this form."""
        if self.kind is ARRAY or self.kind is CONSTANT:
            return [out] * (self.kind is ARRAY)
        items = _items(out)
        is_like = items is not None and items.keys() == self.parts.keys()
        if is_like and self.kind is Quantized:
            is_like = form_of(out, []) == self
        if not is_like:
            raise ValueError(f"out must have the form of the result, a {self.kind.__name__}")
        return [array for key, part in self.parts.items() for array in part.arrays_in(items[key])]

    def _filled(self, arrays: Iterator[Any]) -> Any:
        if self.kind is ARRAY or self.kind is CONSTANT:
            return next(arrays) if self.kind is ARRAY else self.parts
        items = {key: part._filled(arrays) for key, part in self.parts.items()}
        if self.kind is Quantized:  # It holds bare arrays, which fit by construction.
            record = object.__new__(Quantized)
            vars(record).update({key: x.data if is_labelled(x) else x for key, x in items.items()})
            return record
        if self.kind is dict or self.kind is list:
            return items if self.kind is dict else list(items.values())
        return tuple.__new__(self.kind, items.values())


ARRAY, CONSTANT = object(), object()


def form_of(returned: Any, arrays: list[Any]) -> ResultForm:
    """It adds the arrays that it finds to `arrays`."""
    if is_array(returned):
        arrays.append(returned)
        return ResultForm(ARRAY)
    if (items := _items(returned)) is not None:
        return ResultForm(type(returned), {key: form_of(x, arrays) for key, x in items.items()})
    if type(returned) is OpenNumber:
        needs_value()
    if not is_constant(returned):
        raise TypeError(f"a fused function cannot return a {returned.__class__.__name__}")
    return ResultForm(CONSTANT, returned)


def _items(container: Any) -> Any:
    """Its items by their keys, or None if it is not a container."""
    kind = type(container)
    if kind is list or issubclass(kind, tuple):
        return dict(enumerate(container))
    return container if kind is dict else vars(container) if kind is Quantized else None

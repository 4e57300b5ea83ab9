"""The stand-in for an array inside a fused function, and what NumPy's functions are built from."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn, TypeVar

import numpy as np

from lanewise.formats import format_of
from lanewise.kernels.indexing import IndexMap
from lanewise.kernels.planner.graph import TracedCall, TracedValue
from lanewise.ops.declaration import Declaration, FlatCall
from lanewise.ops.dispatch import TRACE
from lanewise.ops.fusion.dialects import class_of_result, counterpart, dialect_of, is_own_method
from lanewise.ops.fusion.promotion import apply_ufunc, cast_value
from lanewise.ops.fusion.storage import Storage, viewed
from lanewise.ops.fusion.trace import Trace, user_line
from lanewise.ops.open_numbers import OpenNumber
from lanewise.runtime.libraries.containers import is_labelled
from lanewise.runtime.libraries.numpy import dtype_of

Function = TypeVar("Function", bound=Callable[..., Any])

FUNCTIONS: dict[Any, Callable[..., Any]] = {}
"""What is traced in place of each of NumPy's functions and methods. `functions` fills it."""
REPLACEMENTS: dict[Any, Any] = {}
"""What a fused function is handed in place of functions that have no hook for a tracer."""
TYPE_REPLACEMENTS: dict[Any, Any] = {}
"""The same for scalar types and ufuncs. `is` can tell these apart, so they are a second resort."""

_OUTSIDE = "do that before or after the call"
# NumPy looks for these on any object, and then calls `__array__`.
_PROBED = "__array_interface__", "__array_struct__", "__array_priority__", "__array_wrap__"
_ARGUMENT_NOT_TAKEN = re.compile(r"\(\) (got an unexpected keyword|takes .* positional|missing \d)")
# A loop over an array is unrolled, so each row adds its calls to the trace.
_MOST_ROWS = 1024


def implements(*functions: Any) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        FUNCTIONS.update(dict.fromkeys(functions, function))
        return function

    return register


def refuse(what: str, instead: str = _OUTSIDE) -> NoReturn:
    """Raises a `TypeError` at the user's line. The call fails even if the function catches it."""
    error = TypeError(f"{user_line()}: a fused function cannot {what}; {instead}")
    raise error if (trace := TRACE.get()) is None else trace.refused(error)


def _operators(name: str) -> tuple[Callable[..., Tracer], ...]:
    """The methods behind `a + b`, `b + a` and `a += b`, for one ufunc."""

    def result_of(a: Any, b: Any) -> Tracer:
        result: Tracer = FUNCTIONS[operator.pow](a, b) if name == "power" else apply(name, a, b)
        return result

    def forward(self: Tracer, other: Any) -> Tracer:
        return result_of(self, other)

    def reflected(self: Tracer, other: Any) -> Tracer:
        return result_of(other, self)

    def in_place(self: Tracer, other: Any) -> Tracer:
        result = result_of(self, other)
        return result if self.is_scalar else self.update(result)  # Scalars do not change.

    return forward, reflected, in_place


def _refusing(what: str, instead: str = _OUTSIDE) -> Callable[..., NoReturn]:
    return lambda *_, **__: refuse(what, instead)


class Selection(NamedTuple):
    """What `x[mask]` picks. Its length depends on values, so the tracer keeps the whole of `x`."""

    mask: TracedValue
    first_axis: int

    @property
    def axes(self) -> range:
        return range(self.first_axis, self.first_axis + len(self.mask.layout.shape))

    def spread(self, rank: int) -> Tracer:
        """The mask, with its axes in their places among that many."""
        own = self.mask.layout.shape
        shape = (1,) * self.first_axis + own + (1,) * (rank - self.axes.stop)
        return made(viewed(self.mask, IndexMap.placing(own, self.axes, shape)))


class Tracer:
    """It has an array's shape and type, but no values.

    Its own attributes avoid names that a function may look for on an array, such as `value`.
    """

    __slots__ = (
        "dialect_class",
        "index_map",
        "is_scalar",
        "is_writable",
        "run",
        "selection",
        "storage",
    )

    def __init__(self, trace: Trace, value: TracedValue | Storage, is_scalar: bool = False) -> None:
        """`is_scalar` says that NumPy would hold a scalar here, and not an array with no axes."""
        self.run, self.is_scalar, self.is_writable = trace, is_scalar, True
        self.storage = value if isinstance(value, Storage) else Storage(value, value.call is None)
        self.index_map: IndexMap | None = None
        self.selection: Selection | None = None
        self.dialect_class: type | None = None
        """That of pandas, xarray or PyTorch which the undecorated function holds here, if any."""

    def __repr__(self) -> str:
        return f"<traced {self.dtype} array of shape {self.extents}>"

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` and `np.isscalar` must send the function down the path that NumPy would."""
        return self.dtype.type if self.is_scalar else self._labelled_class or np.ndarray

    @property
    def _labelled_class(self) -> type | None:
        # PyTorch's compiled code would read the memory of anything that claims to be a tensor.
        kind = self.dialect_class
        return None if kind is None or dialect_of(kind) == "torch" else kind

    @property
    def traced_value(self) -> TracedValue:
        """What it holds now. That of a selection has the elements that were left out, too."""
        if self.run is not (trace := TRACE.get()):
            problem = "a fused function cannot use a traced array outside the call that made it"
            problem += ", or on another thread; return it as a result"
            error = self.run.refused(TypeError(f"{user_line()}: {problem}"))
            raise error if trace is None else trace.refused(error)
        if self.storage.is_stale:
            what = "read an array after writing to another form of it, as ravel gives"
            refuse(what, "write to a .copy(), or reshape after the write")
        return self.storage.read(self.index_map)

    @property
    def extents(self) -> tuple[int, ...]:
        """The shape of `traced_value`, for code that would work on any other in the same way."""
        return self.storage.layout.shape if self.index_map is None else self.index_map.shape

    @property
    def shape(self) -> tuple[int, ...]:
        self.require_whole()
        self.run.depends_on_shapes = True
        return self.extents

    @shape.setter
    def shape(self, _: Any) -> None:
        refuse("assign to an array's .shape", "write x = x.reshape(shape)")

    @property
    def ndim(self) -> int:
        return len(self.extents) - (len(self.selection.axes) - 1 if self.selection else 0)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return dtype_of(self.storage.layout)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    def __len__(self) -> int:
        return len(np.broadcast_to(0, self.shape))

    def require_whole(self) -> None:
        if self.selection is not None:
            refuse(
                "use x[mask] like this, since its length depends on the values",
                "it can be computed with, reduced, and assigned to y[mask]",
            )

    def through(self, view: IndexMap, is_writable: bool = True) -> Tracer:
        """A view of it, which shares its storage."""
        result = Tracer(self.run, self.storage)
        result.index_map = view if self.index_map is None else self.index_map.then(view)
        result.is_writable = is_writable and self.is_writable
        return result

    def holding(self, value: TracedValue) -> Tracer:
        """A new array that is a scalar or a selection if this one is."""
        result = Tracer(self.run, Storage(value), self.is_scalar)
        result.selection, result.dialect_class = self.selection, self.dialect_class
        return result

    def in_dialect_of(self, kind: type | None) -> Tracer:
        """The same memory, as an array of that class if it has a dialect, and else as NumPy's."""
        kind = kind if kind and not self.is_scalar and dialect_of(kind) else None
        if kind is self.dialect_class:
            return self
        result = Tracer(self.run, self.storage, self.is_scalar)
        result.index_map, result.is_writable = self.index_map, self.is_writable
        result.selection, result.dialect_class = self.selection, kind
        return result

    def twin(self, value: TracedValue | None = None) -> Tracer:
        """An array that may share its memory. After a write to either, the other is refused."""
        result = Tracer(self.run, self.storage.twin(value or self.traced_value), self.is_scalar)
        result.selection = self.selection
        return result

    def astype(
        self,
        dtype: Any,
        order: str = "K",
        casting: Any = "unsafe",
        subok: bool = True,
        copy: bool = True,
    ) -> Tracer:
        try:
            format_of(dtype)
        except (TypeError, ValueError) as error:
            raise self.run.refused(error) from None
        if np.empty(0, self.dtype).astype(dtype, casting=casting).dtype != self.dtype:
            return self.holding(cast_value(self.traced_value, dtype))
        # Whether an array already has a given order, and so is not copied, depends on its strides.
        return self.copy() if copy else self if order == "K" else self.twin()

    def copy(self, order: Any = "C") -> Tracer:
        return self.holding(self.traced_value)

    __copy__ = __deepcopy__ = copy

    def update(self, result: Tracer, casting: Any = "same_kind") -> Tracer:
        """Stores a ufunc's result. The array keeps its type, and changes under all its names."""
        if not np.can_cast(result.dtype, self.dtype, casting):
            refuse(f"store {result.dtype} in an array of {self.dtype}", "write y = y + x")
        if np.broadcast_shapes(result.extents, self.extents) != self.extents:
            raise ValueError(f"a result of shape {result.extents} does not fit in {self.extents}")
        if self.selection is None:
            result.require_whole()
        shared_selection([self, result])
        self.write(result)
        return self

    def write(self, values: Tracer) -> None:
        """Replaces every element. The values broadcast, and are cast as by `astype`."""
        if self.storage.is_given:
            refuse(
                "change an argument or a captured array in place",
                "change a .copy() of it, return that, and pass the array as out= in the call",
            )
        if not self.is_writable:
            raise ValueError("assignment destination is read-only")
        self.traced_value  # noqa: B018  It refuses an array that may not be used.
        value, own = values.astype(self.dtype, copy=False).traced_value, values.extents
        places = range(len(self.extents) - len(own), len(self.extents))
        self.storage.write(
            self.index_map, viewed(value, IndexMap.placing(own, places, self.extents))
        )

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("subtract")
    __mul__, __rmul__, __imul__ = _operators("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floor_divide")
    __mod__, __rmod__, __imod__ = _operators("remainder")
    _power, __rpow__, __ipow__ = _operators("power")
    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _operators("left_shift")
    __rshift__, __rrshift__, __irshift__ = _operators("right_shift")
    __eq__: Any = _operators("equal")[0]
    __ne__: Any = _operators("not_equal")[0]
    __lt__, __le__ = _operators("less")[0], _operators("less_equal")[0]
    __gt__, __ge__ = _operators("greater")[0], _operators("greater_equal")[0]

    def __pow__(self, exponent: Any) -> Tracer:
        if self.dtype.kind == "b" and type(exponent) is int and exponent == 2:
            return apply("square", self)  # So NumPy reads it, and that has a narrower type.
        if self.dtype == np.float16 and type(exponent) is float:
            return apply("power_by_number", self, exponent)  # Here only `**` takes shortcuts.
        return self._power(exponent)

    def __divmod__(self, other: Any) -> tuple[Tracer, Tracer]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Tracer, Tracer]:
        return other // self, other % self

    def __neg__(self) -> Tracer:
        return apply("negative", self)

    def __pos__(self) -> Tracer:
        return apply("positive", self)

    def __abs__(self) -> Tracer:
        return apply("absolute", self)

    def __invert__(self) -> Tracer:
        return apply("invert", self)

    def __getitem__(self, key: Any) -> Any:
        return _follow(operator.getitem, self, key)

    def __setitem__(self, key: Any, values: Any) -> None:
        _follow(operator.setitem, self, key, values)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        if (function := FUNCTIONS.get(getattr(np.ufunc, method))) is None:
            refuse(f"call np.{ufunc.__name__}.{method}")
        return function(ufunc, *operands, **options)

    def __array_function__(self, function: Any, _: Any, arguments: Any, keywords: Any) -> Any:
        if function not in FUNCTIONS:
            refuse(f"call {function.__module__.replace('numpy', 'np')}.{function.__name__}")
        try:
            return _follow(function, *arguments, **keywords)
        except TypeError as error:
            # NumPy has checked the call already, so this is an argument that only NumPy takes.
            if not _ARGUMENT_NOT_TAKEN.search(str(error)):
                raise
        given = ", ".join(f"{keyword}=" for keyword in keywords) or "that many arguments"
        refuse(f"call np.{function.__name__} with {given}")

    def __getattr__(self, name: str) -> Any:
        if (kind := self._labelled_class) is not None and hasattr(kind, name):
            if name in ("values", "data", "to_numpy"):
                return partial(_bare, self) if name == "to_numpy" else _bare(self)
            if not hasattr(np.ndarray, name):
                refuse(f"use a {kind.__name__}'s .{name}")
        if name in _PROBED or not hasattr(np.ndarray, name):
            raise AttributeError(f"a fused function sees NumPy arrays, which have no {name!r}")
        member = getattr(np.ndarray, name)
        if name.startswith("__") or member not in FUNCTIONS:
            refuse(f"use an array's .{name}")
        return partial(_follow, member, self) if callable(member) else _follow(member, self)

    def __iter__(self) -> Iterator[Tracer]:
        if not self.ndim:
            raise TypeError("iteration over a 0-d array")
        return self._rows()

    def _rows(self) -> Iterator[Tracer]:
        """It is a generator because `np.iterable` asks only for the iterator."""
        if len(self) > _MOST_ROWS:
            refuse(f"loop over more than {_MOST_ROWS} rows", "work on the whole array at once")
        yield from map(self.__getitem__, range(len(self)))

    def __hash__(self) -> int:
        if not self.is_scalar:
            raise TypeError("unhashable type: 'numpy.ndarray'")
        refuse("look up a value that it has computed")

    def __format__(self, spec: str) -> str:
        return refuse("format an array's values") if spec else repr(self)

    __bool__ = _refusing(
        "branch on an array, as `if`, `and`, `or`, `not`, `max` and `min` do",
        "write np.where(condition, a, b), & and |, or np.maximum",
    )
    __contains__ = _refusing("search an array")
    __float__ = __int__ = __index__ = __complex__ = _refusing(
        "turn an array into a number, as the math module does", "use NumPy's function of that name"
    )
    __round__ = __trunc__ = _refusing("round an array to a Python number")
    __matmul__ = __rmatmul__ = __imatmul__ = _refusing("multiply matrices")
    __array__ = __reduce_ex__ = _refusing("hand an array to a function that reads its values")


def _follow(member: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Traces one of NumPy's functions or methods, by the rules of the array that it is given."""
    kind = arguments[0].dialect_class if arguments and type(arguments[0]) is Tracer else None
    arguments, keywords = _bare(arguments), {name: _bare(x) for name, x in keywords.items()}
    if kind is None or not is_own_method(member):
        return FUNCTIONS[member](*arguments, **keywords)
    if (found := counterpart(kind, member, arguments, keywords)) is None:
        what = "index" if member.__name__.endswith("etitem") else f"take the {member.__name__} of"
        refuse(
            f"{what} a {kind.__name__} like this, which has other rules than NumPy's",
            f"write np.asarray(x) for NumPy's meaning, or {_OUTSIDE}",
        )
    kind = class_of_result(kind, member, arguments, keywords)
    result = FUNCTIONS[found[0]](*arguments, **found[1])
    return result.in_dialect_of(kind) if type(result) is Tracer else result


def _bare(item: Any) -> Any:
    if type(item) in (list, tuple) and holds_a_tracer(item):
        return type(item)(map(_bare, item))
    return item.in_dialect_of(None) if type(item) is Tracer else item


def _dialect_class_of(operands: Sequence[Any]) -> type | None:
    for operand in operands:
        kind = operand.dialect_class if type(operand) is Tracer else type(operand)
        if kind and dialect_of(kind):
            return kind
    return None


def made(value: TracedValue, is_scalar: bool = False) -> Tracer:
    """A new array of the function's own."""
    return Tracer(TRACE.get(), Storage(value), is_scalar)


def traced(operand: Any) -> Tracer:
    """Anything that NumPy would take as an array."""
    if type(operand) is Tracer:
        return operand
    if type(operand) in (list, tuple) and holds_a_tracer(operand):
        stacked: Tracer = FUNCTIONS[np.stack](operand)
        return stacked
    trace = TRACE.get()
    if type(operand) is not OpenNumber and isinstance(operand, float | int | np.generic):
        return made(trace.input(np.array(operand), f"number {len(trace.arrays)}"), is_scalar=True)
    return Tracer(trace, Storage(value_of(trace, operand), is_given=True))


def into(out: Any, result: Tracer, casting: Any = "same_kind") -> Tracer:
    """Stores a result in the `out` of one of NumPy's functions."""
    (out,) = out if type(out) is tuple else (out,)
    return written_to(out).update(result, casting)


def written_to(array: Any) -> Tracer:
    """The array, which is about to be given values that only a tracer can hold."""
    if type(array) is not Tracer:
        TRACE.get().written_table = getattr(array, "number_in_trace", None)
        refuse("write to this array", "write to one that np.empty or np.zeros has made")
    return array


def holds_a_tracer(item: Any) -> bool:
    return any(map(holds_a_tracer, item)) if type(item) in (list, tuple) else type(item) is Tracer


def value_of(trace: Trace, operand: Any) -> TracedValue:
    if type(operand) is Tracer:
        operand.require_whole()
        return operand.traced_value
    if holds_a_tracer(operand):
        return traced(operand).traced_value
    if is_labelled(operand):
        refuse("capture an xarray array", "pass it as an argument of its own")
    return trace.captured(operand)


def apply(name: str, *operands: Any) -> Tracer:
    """A ufunc, `where` or `clip`."""
    trace = TRACE.get()
    values: list[Any] = []
    for operand in operands:
        kind = type(operand)
        if kind is float or kind is int or kind is OpenNumber:
            values.append(operand)
        elif kind is Tracer:
            values.append(operand.traced_value)
        elif isinstance(operand, bool | complex | np.generic):
            values.append(np.asarray(operand)[()])
        else:
            values.append(value_of(trace, operand))
    if (handling := np.geterr()) != trace.float_errors and "raise" in handling.values():
        refuse("raise floating-point errors", "test the result with np.isfinite")
    selection = shared_selection(operands)
    try:
        value = apply_ufunc(trace, name, values)
    except TypeError as error:
        raise trace.refused(error) from None  # NumPy has types that the kernels lack.
    result = made(value, is_scalar=name != "where" and not value.layout.shape)
    result.selection = selection
    return result.in_dialect_of(_dialect_class_of(operands))


def shared_selection(operands: Sequence[Any]) -> Selection | None:
    """That of the operands, if any has one. They must pair up as the selected elements would."""
    first = next((x for x in operands if type(x) is Tracer and x.selection is not None), None)
    if first is None or (selection := first.selection) is None:
        return None
    if not all(_pairs_with(selection, len(first.extents), operand) for operand in operands):
        first.require_whole()
    return selection


def _pairs_with(selection: Selection, rank: int, operand: Any) -> bool:
    """Whether an operand has the same selection, or is broadcast along the selected elements."""
    if type(operand) is Tracer and (theirs := operand.selection) is not None:
        are_alike = len(operand.extents) == rank and theirs.axes == selection.axes
        return are_alike and _is_same(selection.mask, theirs.mask)
    later_axes = rank - selection.axes.stop
    if type(operand) is OpenNumber or np.ndim(operand) <= later_axes:
        return True
    shape = np.shape(operand)
    return len(selection.axes) == 1 and len(shape) <= rank and shape[-later_axes - 1] == 1


def _is_same(first: TracedValue, second: TracedValue) -> bool:
    """Whether two values are computed alike, as those of `x > 0` are when that is written twice."""
    trace, pending, seen = TRACE.get(), [(first, second)], set()
    while pending:
        a, b = pair = pending.pop()
        if a is b or pair in seen:
            continue
        if a.call is None or b.call is None or a.number != b.number:
            return False
        if _work_of(trace, a.call) != _work_of(trace, b.call):
            return False
        seen.add(pair)
        pending += zip(a.call.operands, b.call.operands, strict=True)
    return True


def _work_of(trace: Trace, call: TracedCall) -> Any:
    """What a call does. One with no operands is a number, which counts by its type and value."""
    work: Any = call.description
    if call.operands:
        return work, call.first_word
    place = work.parameters[0].number
    return work.body, trace.words[place], id(trace.open_words.get(place, [None])[0])


def call(operator: Declaration, flat: FlatCall) -> Any:
    """Records a call of one of Lanewise's operators. See `DELEGATES`."""
    inputs, options, per_call = list(flat.inputs.values()), flat.options, flat.per_call
    if flat.out is not None:
        refuse(f"give {operator.name} an out", "return the result, and pass out= in the call")
    for name, value in (*options.items(), *per_call.items()):
        if type(value) is Tracer:
            refuse(f"give {operator.name} an array as {name}", "pass it as a plain number")
    trace = TRACE.get()
    operands = tuple([value_of(trace, array) for array in inputs])
    results = [Tracer(trace, x) for x in trace.call_operator(operator, operands, options, per_call)]
    # An operator gives a tensor for a tensor and keeps xarray's labels, but not those of pandas.
    if (kind := _dialect_class_of(inputs[:1])) and dialect_of(kind) in ("xarray", "torch"):
        results = [result.in_dialect_of(kind) for result in results]
    return tuple(results) if len(results) > 1 else results[0]

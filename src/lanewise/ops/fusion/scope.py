"""A private copy of all that a fused function can reach, and a record of what it reads there.

The function's code runs with stand-ins for its arguments, variables, modules and objects. Each
array among them is a tracer, wherever it lies. Each read is noted as a guard, and a later call that
passes the guards needs no run. The copy cannot change the real program. Where the function needs
something that may have state, it leaves the scope, and is run again on the real objects.
"""

from __future__ import annotations

import builtins
import dis
import enum
import io
import keyword
import sys
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from itertools import pairwise
from operator import itemgetter
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple, NoReturn

import numpy as np

from lanewise.ops.dispatch import TRACE
from lanewise.ops.fusion.trace import MOST_TABLE_BYTES, Trace, module_name
from lanewise.ops.fusion.tracer import (
    REPLACEMENTS,
    TYPE_REPLACEMENTS,
    Tracer,
    holds_a_tracer,
    refuse,
    value_of,
)
from lanewise.ops.noise import is_fresh
from lanewise.ops.open_numbers import OpenNumber, applied, is_number
from lanewise.ops.registry import is_fused, operator_of
from lanewise.runtime.libraries import is_array, package_of

Match = Callable[[tuple[Any, ...]], tuple[tuple[Any, ...], tuple[int, ...]] | None]
"""Takes a call's arguments, and gives the trace's inputs and words, or None if a guard fails."""

_MOST_ITEMS, _MOST_GUARDS = 1024, 10_000
_MISSING = object()

_VALUES = frozenset({int, float, bool, str, bytes, complex, range, type(None), type(...)})
_RECORDS = frozenset({"ArmQ", "Scheme", "SharedSeed", "Tile"})
# The functions and classes of these packages have no state, but for those that are named next.
_PURE_PACKAGES = (
    *("numpy.", "scipy.special.", "ml_dtypes.", "math.", "cmath.", "numbers.", "itertools."),
    *("_operator.", "operator.", "_functools.", "functools.partial", "builtins."),
)
_IMPURE_PACKAGES = "numpy.random.", "numpy.testing.", "numpy.ctypeslib.", "numpy.lib.format."
_IMPURE_NAMES = frozenset({
    "__import__", "breakpoint", "callable", "compile", "dir", "eval", "exec", "globals", "hash",
    "id", "input", "is_", "is_not", "locals", "object", "open", "print", "super", "type", "vars",
    "DataSource", "fromfile", "fromregex", "genfromtxt", "get_printoptions", "getbufsize", "geterr",
    "geterrcall", "info", "load", "loadtxt", "memmap", "open_memmap", "save", "savetxt", "savez",
    "savez_compressed", "set_printoptions", "setbufsize", "seterr", "seterrcall",
})  # fmt: skip
_OWN_BUILTINS = {id(print): "_print", id(type): "_type", id(super): "_super"}
_OWN_BUILTINS[id(hasattr)] = "_hasattr"
_INDEX_HELPERS = np.r_, np.c_, np.s_, np.mgrid, np.ogrid
_ROUTINES = FunctionType, BuiltinFunctionType, type(np.where), type
# Code that has these instructions, or uses these names, can get past the stand-ins.
_ESCAPING_INSTRUCTIONS = {"STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME"}
_ESCAPING_NAMES = {"__class__", "dump", "tofile", "spawn", "eval", "exec", "globals"}


class OutOfScope(BaseException):
    """The function needs the real objects. Its own `except Exception` must not catch this."""


class Guards:
    """Reads and conditions, as the lines of a Python function, since that is the fastest check."""

    def __init__(self, arguments: int) -> None:
        self._constants: list[Any] = []
        self.lines = [f"{listed(f'a{number}' for number in range(arguments))} = given"]

    def constant(self, value: Any) -> str:
        self._constants.append(value)
        return f"c{len(self._constants) - 1}"

    def read(self, expression: str) -> str:
        self.lines.append(f"v{len(self.lines)} = {expression}")
        return f"v{len(self.lines) - 1}"

    def call(self, function: Any, *arguments: str) -> str:
        return self.read(f"{self.constant(function)}({', '.join(arguments)})")

    def require(self, condition: str) -> None:
        self.lines.append(f"if not ({condition}): return None")

    def compile(self, inputs: Sequence[str], words: str) -> Match:
        lines = *self.lines, f"return {listed(inputs)}, {words}"
        return _compiled(lines, len(self._constants))(*self._constants)


def listed(names: Iterable[str]) -> str:
    """A tuple, as Python spells it."""
    return f"({''.join([f'{name}, ' for name in names])})"


@lru_cache(maxsize=256)
def _compiled(lines: tuple[str, ...], constants: int) -> Callable[..., Match]:
    body = "\n            ".join(lines)
    source = f"""
def make({", ".join(f"c{number}" for number in range(constants))}):
    def match(given):
        try:
            {body}
        except Exception:
            return None
    return match
"""
    names: dict[str, Any] = {"same": is_same, "missing": _MISSING}
    exec(source, names)
    make: Callable[..., Match] = names["make"]
    return make


class Scope:
    """One run's stand-ins. Each value comes with `source`, the name that it has in the guards."""

    def __init__(
        self, trace: Trace, arguments: int, replaces_types: bool, opened: Collection[str]
    ) -> None:
        """With `replaces_types`, the function is given the `TYPE_REPLACEMENTS` too.

        `opened` has the names of the numbers for which the function is given an `OpenNumber`.
        """
        self._opened = opened
        self.numbers: dict[str, Any] = {}
        """The numbers that it has read, by name."""
        self.trace, self.guards, self._replaces_types = trace, Guards(arguments), replaces_types
        self._has_replaced_a_type = False
        self.sources: dict[int, str] = {}
        """The source of each input of the trace that a later call supplies anew."""
        self.effects: list[Callable[[], Any]] = []
        """What the function has printed or assigned. It is done once the run has succeeded."""
        self.has_left = self.has_stored_a_tracer = self.compares_identities = False
        self.names_read: set[str] = set()
        self.reads_state = False
        """Whether it reads something that can change with no assignment to one of those names."""
        self._known: dict[int, tuple[Any, str, Any]] = {}
        """By the `id` of each real object: that object, its source and its stand-in."""
        self._clones: dict[int, Callable[..., Any]] = {}
        self._attributes: dict[tuple[int, str], Any] = {}
        """Those that have been read or assigned, by the `id` of their owner and their name."""
        self._is_unchanged: list[Callable[[], bool]] = []

    def leave(self) -> NoReturn:
        self.has_left = True
        raise OutOfScope

    def finish(self) -> None:
        """Leaves if the function has changed a copy, since it meant to change the original."""
        if self.has_left or not all(is_unchanged() for is_unchanged in self._is_unchanged):
            self.leave()
        if self.compares_identities:
            if self._has_replaced_a_type:
                self.leave()
            ids = [f"id({source})" for _, source, _ in self._known.values()]
            self.guards.require(f"len({{{', '.join(ids)}}}) == {len(ids)}")

    def traced(self, array: Any, source: str, name: str, may_repeat: bool = True) -> Any:
        """The tracer of an array. One that is met twice has one tracer, if it `may_repeat`."""
        names = self.trace.names
        value = self.trace.input(array, f"{name} {len(names)}" if name in names else name)
        self.sources[value.number] = source
        if may_repeat and id(array) in self._known:
            return self._met_again(array, source)
        return self._remember(array, source, Tracer(self.trace, value).in_dialect_of(type(array)))

    def stand_in(self, value: Any, source: str, name: str) -> Any:
        """What the function is given in place of a value. `name` is for messages."""
        guards, kind = self.guards, type(value)
        if len(guards.lines) > _MOST_GUARDS:
            self.leave()
        if is_number(value):
            self.numbers[name] = value
            if name in self._opened:
                guards.require(f"type({source}) is {guards.constant(kind)}")
                return OpenNumber(value, itemgetter(name), guards, source)
        own = getattr(self, _OWN_BUILTINS[id(value)]) if id(value) in _OWN_BUILTINS else None
        if own or is_constant(value):
            expected = guards.constant(value)
            guards.require(f"{source} is {expected} or same({source}, {expected})")
            return own or (self._replacement(value) if callable(value) else value)
        if id(value) in self._known:
            return self._met_again(value, source)
        if is_plain_array(value) and (array := self._array(value, source, name)) is not None:
            return array
        # Any object of the same class will do if what is read from it is the same.
        is_unique = isinstance(value, FunctionType | ModuleType | type)
        self.reads_state |= is_fresh(value) or isinstance(value, list | dict | np.ndarray)
        if is_unique or is_fresh(value):
            guards.require(f"{source} is {guards.constant(value)}")
        else:
            guards.require(f"type({source}) is {guards.constant(kind)}")
        is_container = kind in (tuple, list, dict, OrderedDict) or _is_named_tuple(kind)
        if is_container and len(value) <= _MOST_ITEMS:
            return self._container(value, source, name)
        return self._remember(value, source, StandIn(_Real(self, value, source, name)))

    def _replacement(self, function: Any) -> Any:
        if self._replaces_types and function in TYPE_REPLACEMENTS:
            self._has_replaced_a_type = True
            return TYPE_REPLACEMENTS[function]
        if self._opened and getattr(function, "__module__", None) == "math":
            return partial(applied, function)
        return REPLACEMENTS.get(function, function)

    def _remember(self, value: Any, source: str, stand_in: Any) -> Any:
        self._known[id(value)] = value, source, stand_in
        return stand_in

    def _met_again(self, value: Any, source: str) -> Any:
        _, first_source, stand_in = self._known[id(value)]
        self.guards.require(f"{source} is {first_source}")
        return stand_in

    def _array(self, array: Any, source: str, name: str) -> Any:
        """A tracer, or a copy of a small table, or None for an array that no kernel takes."""
        is_small = type(array) is np.ndarray and array.nbytes <= MOST_TABLE_BYTES
        if self.trace.reads_tables and is_small and not array.dtype.hasobject:
            copy, contents = array.copy("K"), array.tobytes()
            self.reads_state = True
            self.require_kind(array, source)
            self.guards.require(f"{source}.tobytes() == {self.guards.constant(contents)}")
            self._is_unchanged.append(
                lambda: (copy.shape, copy.tobytes()) == (array.shape, contents)
            )
            return self._remember(array, source, copy)
        try:
            return self.traced(array, source, name)
        except (TypeError, ValueError):
            return None

    def require_kind(self, array: Any, source: str) -> None:
        expected = self.guards.constant((type(array), array.shape, array.dtype))
        self.guards.require(f"(type({source}), {source}.shape, {source}.dtype) == {expected}")

    def _container(self, real: Any, source: str, name: str) -> Any:
        guards = self.guards
        if isinstance(real, dict):
            if not is_constant(keys := tuple(real)):
                return self._remember(real, source, StandIn(_Real(self, real, source, name)))
            guards.require(f"same(tuple({source}), {guards.constant(keys)})")
        else:
            keys = tuple(range(len(real)))
            guards.require(f"len({source}) == {len(real)}")

        def item(key: Any) -> Any:
            read = guards.read(f"{source}[{guards.constant(key)}]")
            return self.stand_in(real[key], read, f"{name}[{key!r}]")

        if isinstance(real, tuple):
            return self._remember(real, source, tuple.__new__(type(real), map(item, keys)))
        copy = self._remember(real, source, real.copy())
        for key in keys:
            copy[key] = item(key)
        # Holding the items keeps other objects from taking their addresses.
        items = _items(copy)
        self._is_unchanged.append(lambda: list(map(id, _items(copy))) == list(map(id, items)))
        return copy

    def attribute(self, owner: _Real, name: str) -> Any:
        _, real, source, path = owner
        if (known := self._attributes.get((id(real), name), _MISSING)) is not _MISSING:
            return known
        self.names_read.add(name)
        declared = _declared(real, name)
        if type(declared) is property:
            getter = self.guards.read(f"getattr(type({source}), {name!r}).fget")
            return self.stand_in(declared.fget, getter, name)(self._known[id(real)][2])
        is_dunder = name.startswith("__") and name not in ("__name__", "__call__")
        is_computed = isinstance(getattr(type(declared), "__get__", None), FunctionType)
        if is_dunder or (is_computed and type(declared) is not cached_property):
            self.leave()
        if (value := getattr(real, name, _MISSING)) is _MISSING:
            self.guards.require(f"getattr({source}, {name!r}, missing) is missing")
            raise AttributeError(f"{path} has no attribute {name!r}")
        is_plain = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
        read = self.guards.read(f"{source}.{name}" if is_plain else f"getattr({source}, {name!r})")
        known = self._attributes[id(real), name] = self.stand_in(value, read, f"{path}.{name}")
        return known

    def assign(self, owner: _Real, name: str, value: Any) -> None:
        real = owner.value
        if type(value) is Tracer:
            self.has_stored_a_tracer = True
            refuse(
                f"store an array as {owner.name}.{name}", "return it, and store it after the call"
            )
        declared = _declared(real, name)
        is_plain = type(declared) is MemberDescriptorType or is_constant(declared)
        is_plain &= _declared(real, "__setattr__") is object.__setattr__
        if not (is_plain and is_constant(value)):
            self.leave()
        self._attributes[id(real), name] = value
        self.effects.append(partial(setattr, real, name, value))

    def callee(self, owner: _Real) -> Callable[..., Any]:
        """What runs in the scope when a stand-in is called."""
        if id(owner.value) not in self._clones:
            self._clones[id(owner.value)] = self._callee(owner)
        return self._clones[id(owner.value)]

    def _callee(self, owner: _Real) -> Any:
        _, real, source, name = owner

        def part(attribute: str, shown: str = name) -> Any:
            read = self.guards.read(f"{source}.{attribute}")
            return self.stand_in(getattr(real, attribute), read, shown)

        if type(real) is partial:
            return partial(part("func"), *part("args"), **part("keywords"))
        if type(real) is MethodType:
            function, instance = part("__func__"), part("__self__", "self")
            # The methods of Lanewise's Generator only hand it to a sampler, as the seed.
            is_sampler = is_fresh(real.__self__) and _home(real.__func__).startswith("lanewise.")
            return MethodType(real.__func__ if is_sampler else function, instance)
        if type(real) is not FunctionType:
            is_method = type(_declared(real, "__call__")) is FunctionType
            return part("__call__") if is_method and not isinstance(real, type) else self.leave()
        if is_fused(real):
            return partial(call_within_trace, part("undecorated"))

        code = real.__code__
        habits = _habits(code)
        if habits.escapes or _home(real).startswith(("lanewise.", "numpy.")):
            self.leave()
        self.compares_identities |= habits.compares_identities
        self.guards.require(f"{source}.__code__ is {self.guards.constant(code)}")
        cells = tuple(map(self._cell, real.__closure__ or (), code.co_freevars))
        defaults = part("__defaults__", f"the defaults of {name}") if code.co_argcount else None
        clone = FunctionType(code, _Globals(self, real), None, defaults, cells)
        if code.co_kwonlyargcount:
            reads_state = self.reads_state or not is_constant(
                (*(real.__kwdefaults__ or {}).values(),)
            )
            clone.__kwdefaults__ = part("__kwdefaults__", f"the defaults of {name}")
            self.reads_state = reads_state  # The dict that holds the defaults does not count.
        return clone

    def _cell(self, cell: CellType, name: str) -> CellType:
        try:
            value = cell.cell_contents
        except ValueError:  # It is not assigned yet.
            self.leave()
        read = self.guards.read(f"{self.guards.constant(cell)}.cell_contents")
        self.names_read.add("cell_contents")
        copy = CellType(stand_in := self.stand_in(value, read, name))
        self._is_unchanged.append(lambda: copy.cell_contents is stand_in)
        return copy

    def _print(self, *values: Any, file: Any = None, flush: bool = False, **options: Any) -> None:
        if file is not None:
            self.leave()
        print(*values, **options, file=(text := io.StringIO()))
        self.effects.append(partial(print, text.getvalue(), end="", flush=flush))

    def _super(self, *arguments: Any) -> Any:
        if not arguments:
            frame = sys._getframe(1)
            arguments = frame.f_locals.get("__class__"), frame.f_locals[frame.f_code.co_varnames[0]]
        if len(arguments) != 2 or any(type(each) is not StandIn for each in arguments):
            self.leave()
        kind, instance = map(real_of, arguments)
        source = self.guards.call(super, kind.source, instance.source)
        return self.stand_in(super(kind.value, instance.value), source, "super()")

    def imported(self, name: str, *details: Any, **options: Any) -> Any:
        """To import a module a second time does nothing, so a later call need not."""
        module = __import__(name, *details, **options)
        return self.stand_in(module, self.guards.constant(module), name)

    def _hasattr(self, value: Any, name: str) -> bool:
        """One class stands for both arrays and scalars, which have different attributes."""
        return hasattr(value.__class__ if type(value) is Tracer else value, name)

    def _type(self, value: Any) -> Any:
        if type(value) is StandIn:
            _, real, source, name = real_of(value)
            return self.stand_in(type(real), self.guards.read(f"type({source})"), f"type({name})")
        return value.__class__


class _Globals(dict[str, Any]):
    """A function's global and built-in names, each of which is looked up when it is first read."""

    def __init__(self, scope: Scope, function: FunctionType) -> None:
        self._scope, self._real = scope, function.__globals__
        imports = _habits(function.__code__).imports
        super().__init__(
            __builtins__=vars(builtins) | {"__import__": scope.imported} if imports else builtins,
            __name__=self._real.get("__name__", ""),
            __package__=self._real.get("__package__"),
        )

    def __missing__(self, name: str) -> Any:
        guards, names = self._scope.guards, self._real
        if name.startswith("__") and name not in names and name not in vars(builtins):
            raise KeyError(
                name
            )  # Debuggers and pytest look for such names in a traceback's frames.
        self._scope.names_read.add(name)
        if name not in names:
            guards.require(f"{name!r} not in {guards.constant(names)}")
            names = vars(builtins)
        if name not in names:
            self._scope.leave()
        read = guards.read(f"{guards.constant(names)}[{name!r}]")
        return self.setdefault(name, self._scope.stand_in(names[name], read, name))


class _Real(NamedTuple):
    scope: Scope
    value: Any
    source: str
    name: str


class StandIn:
    """Any other object. It can be called, and its attributes read. All else leaves the scope."""

    __slots__ = ("real",)

    def __init__(self, real: _Real) -> None:
        object.__setattr__(self, "real", real)

    def __getattribute__(self, name: str) -> Any:
        real = real_of(self)
        return type(real.value) if name == "__class__" else real.scope.attribute(real, name)

    def __setattr__(self, name: str, value: Any) -> None:
        real_of(self).scope.assign(real_of(self), name, value)

    def __bool__(self) -> bool:
        scope, real, *_ = real_of(self)
        return scope.leave() if _declared(real, "__bool__") or _declared(real, "__len__") else True

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return real_of(self).scope.callee(real_of(self))(*arguments, **keywords)


def real_of(stand_in: StandIn) -> _Real:
    real: _Real = object.__getattribute__(stand_in, "real")
    return real


_ARITHMETIC = "add sub mul truediv floordiv mod divmod pow matmul and or xor lshift rshift"
for _name in (
    *(prefix + name for name in _ARITHMETIC.split() for prefix in ("", "r")),
    *("abs", "neg", "pos", "invert", "round", "eq", "ne", "lt", "le", "gt", "ge", "hash"),
    *("int", "float", "complex", "index", "repr", "str", "format", "delattr", "instancecheck"),
    *("subclasscheck", "len", "iter", "next", "contains", "getitem", "setitem", "delitem"),
    *("enter", "exit"),
):
    setattr(StandIn, f"__{_name}__", lambda self, *_: real_of(self).scope.leave())


def call_within_trace(
    function: Callable[..., Any], /, *arguments: Any, out: Any = None, **keywords: Any
) -> Any:
    """A fused function that another one calls becomes part of it."""
    if out is not None:
        refuse("give another fused function an out", "return the result instead")
    trace = TRACE.get()

    def traced(argument: Any) -> Any:
        is_untraced = type(argument) not in (Tracer, StandIn) and is_array(argument)
        return Tracer(trace, value_of(trace, argument)) if is_untraced else argument

    return function(*map(traced, arguments), **{key: traced(x) for key, x in keywords.items()})


def is_plain_array(value: Any) -> bool:
    """Whether its shape and type say all about it but its values, as labels and masks would not."""
    kind = type(value)
    if kind is np.ndarray or kind is np.memmap:
        return True
    return package_of(kind) not in ("numpy", "xarray", "fusion") and hasattr(kind, "dtype")  # type: ignore[arg-type]


def is_constant(value: Any) -> bool:
    """Whether it never changes, and nothing that is done with it reaches anything that does."""
    kind = type(value)
    if kind in _VALUES or kind is OpenNumber:
        return True
    if kind is tuple or _is_named_tuple(kind):
        return all(map(is_constant, value))
    if kind is slice:
        return is_constant((value.start, value.stop, value.step))
    if kind is np.ufunc:
        return not all("O" in types for types in value.types)  # `frompyfunc` runs Python code.
    if issubclass(kind, _ROUTINES):
        return _is_pure(value)
    if issubclass(kind, enum.Enum):
        return is_constant(value.value) and not _has_methods(kind)
    return (
        issubclass(kind, np.number | np.bool_ | np.dtype | np.finfo | np.iinfo)
        or (kind.__name__, kind.__module__.partition(".")[0]) in _CONSTANT_CLASSES
        or any(value is helper for helper in _INDEX_HELPERS)
    )


_CONSTANT_CLASSES = {
    *((name, "lanewise") for name in _RECORDS),
    *(("dtype", "torch"), ("SeedSequence", "numpy"), ("bfloat16", "ml_dtypes")),
}


def is_same(value: Any, constant: Any) -> bool:
    """Whether a value means the same as a constant. 2 is not 2.0, and 0.0 is not -0.0."""
    if (kind := type(value)) is not type(constant):
        return False
    if kind is int or (kind is float and value):
        return bool(value == constant)
    if isinstance(constant, tuple):
        return len(value) == len(constant) and all(map(is_same, value, constant))
    if issubclass(kind, float | np.floating):
        return bool(value == constant) and (bool(value) or str(value) == str(constant))
    return value is constant or (kind not in (OpenNumber, complex, slice) and value == constant)


@lru_cache(maxsize=1024)
def _is_pure(routine: Any) -> bool:
    home, name = _home(routine), routine.__name__
    if home.startswith("lanewise."):
        return name in _RECORDS or operator_of(routine) is not None
    if (home + name).startswith(_PURE_PACKAGES) and not home.startswith(_IMPURE_PACKAGES):
        return name not in _IMPURE_NAMES
    return _is_named_tuple(routine)


def _home(routine: Any) -> str:
    """The module that defines it, and a dot. A wrapper's `__module__` would name another."""
    is_python = type(routine) is FunctionType
    return f"{module_name(routine.__globals__) if is_python else routine.__module__}."


def _is_named_tuple(kind: Any) -> bool:
    is_tuple = isinstance(kind, type) and issubclass(kind, tuple)
    return is_tuple and hasattr(kind, "_fields") and not _has_methods(kind)


def _has_methods(kind: type) -> bool:
    """Whether its user has given the class code, which would run outside the scope."""
    own = (base for base in kind.__mro__ if base.__module__ not in sys.stdlib_module_names)
    members = (member for base in own for member in vars(base).values())
    functions = (getattr(x, "fget", None) or getattr(x, "__func__", x) for x in members)
    homes = (_home(function) for function in functions if type(function) is FunctionType)
    return any(not home.startswith(("collections.", "namedtuple_", "enum.")) for home in homes)


def _declared(instance: Any, name: str) -> Any:
    """What its class has under that name, before any descriptor has run, or None."""
    for base in type(instance).__mro__:
        if name in base.__dict__:
            return base.__dict__[name]
    return None


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, Mapping) else [*container]


class _Habits(NamedTuple):
    escapes: bool
    """Whether the code can get past the stand-ins."""
    compares_identities: bool
    imports: bool


@lru_cache(maxsize=256)
def _habits(code: CodeType) -> _Habits:
    names = [x.opname for each in nested_code(code) for x in dis.get_instructions(each)]
    used = {name for each in nested_code(code) for name in each.co_names}
    return _Habits(
        bool(_ESCAPING_INSTRUCTIONS & {*names} or _ESCAPING_NAMES & used),
        any(this == "IS_OP" and before != "LOAD_CONST" for before, this in pairwise(names)),
        "IMPORT_NAME" in names,
    )


def compares_identities(function: Any) -> bool:
    code = getattr(function, "__code__", None)
    return code is not None and _habits(code).compares_identities


def with_replacements(function: Any) -> Any:
    """The function on its real variables, but for the NumPy functions that take no tracer."""
    if type(function) is MethodType:
        return MethodType(with_replacements(function.__func__), function.__self__)
    if type(function) is not FunctionType or _habits(function.__code__).escapes:
        return function
    names = _RealGlobals(function.__globals__)
    clone = FunctionType(
        function.__code__, names, None, function.__defaults__, function.__closure__
    )
    clone.__kwdefaults__ = function.__kwdefaults__
    return clone


class _RealGlobals(dict[str, Any]):
    def __init__(self, real: dict[str, Any]) -> None:
        super().__init__({key: real[key] for key in ("__name__", "__package__") if key in real})
        self["__builtins__"], self._real = builtins, real

    def __missing__(self, name: str) -> Any:
        if name == "type" and name not in self._real:
            return _TypeForTracers
        return _NUMPY if (value := self._real[name]) is np else value


class _LikeType(type):
    def __call__(cls, *arguments: Any) -> Any:
        return arguments[0].__class__ if type(arguments[0]) is Tracer else type(*arguments)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, type)


class _TypeForTracers(metaclass=_LikeType):
    """The built-in `type`, but that it takes a tracer for an array."""


class _NumPyForTracers(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if not callable(original := getattr(np, name)) or original not in REPLACEMENTS:
            return original

        # An array that it makes of plain values must be real, since the function may keep it.
        def either(*arguments: Any, **options: Any) -> Any:
            chosen = REPLACEMENTS[original] if holds_a_tracer(arguments) else original
            return chosen(*arguments, **options)

        return either


_NUMPY = _NumPyForTracers("numpy")


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)

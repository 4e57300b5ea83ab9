"""One module for each library whose arrays the operators take. None is imported until met."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import numpy as np

from lanewise.kernels.layout import Layout
from lanewise.runtime.guards import ArrayGuard
from lanewise.runtime.view import View
from lanewise.system.shield import import_module

# The package that defines an array's class, and the module here that handles it.
_MODULES = {"torch": "torch", "jax": "jax", "jaxlib": "jax", "cupy": "cupy", "dpnp": "dpnp"}
# The arrays of these packages are made of other arrays, and `ops` takes them apart.
_COMPOSITE = ("dask", "xarray")

KeyFunction = Callable[[Any], tuple[Any, ...]]


class Library(ABC):
    @abstractmethod
    def view(self, array: Any, argument: str) -> View:
        """Describes an input without copying it, or refuses it, naming the `argument`."""

    @abstractmethod
    def view_out(self, array: Any) -> View:
        """Describes an array to be written, or refuses it."""

    @abstractmethod
    def empty(self, layout: Layout, device: str) -> View:
        """Memory for a result. Its strides are those asked for if the library allows."""

    def finish(self, result: View, like: Any) -> Any:
        """What the caller of input `like` gets, once the memory from `empty` is written."""
        return result.array

    def stream(self, view: View) -> int | None:
        """The CUDA stream that the caller is using for a GPU array. With None, a call waits."""
        return None

    def guard(self, view: View, is_output: bool) -> ArrayGuard | None:
        """How compiled code can know an array like this one. With None, Python makes every call."""
        return None

    def key_function(self, array_type: type) -> KeyFunction | None:
        """For a class that has guards, what tells its arrays apart when their guards differ."""
        return None


@cache
def library_named(name: str) -> Library:
    library: Library = import_module(f"{__name__}.{name}").LIBRARY
    return library


@lru_cache(maxsize=256)
def package_of(array_type: type) -> str:
    """The library that a class comes from, or "numpy" for whatever NumPy has to read."""
    if array_type.__module__ == "lanewise.ops.fusion.tracer":
        return "fusion"
    packages = (base.__module__.partition(".")[0] for base in array_type.__mro__)
    return next((name for name in packages if name in _MODULES or name in _COMPOSITE), "numpy")


def is_array(argument: Any) -> bool:
    """Whether it is an array of any library, or a `Spec`. Lists and NumPy's scalars are not."""
    return _is_array_class(type(argument))  # type: ignore[arg-type]


@lru_cache(maxsize=256)
def _is_array_class(kind: type) -> bool:
    is_spec = kind.__module__ == "lanewise.runtime.spec"
    is_any = is_spec or hasattr(kind, "__array__") or package_of(kind) in ("cupy", "dpnp")
    return is_any and not issubclass(kind, np.generic)


def module_of(array_type: type) -> str:
    package = package_of(array_type)
    if package == "dask":
        raise TypeError("a Dask array is lazy, so it cannot be `out` or be given to a plan")
    return _MODULES.get(package, "numpy")


def module_for_device(device: str) -> str:
    """The library whose arrays a plan allocates when it was made from a `Spec`."""
    if device.startswith("cuda"):
        return "torch" if "torch" in sys.modules else "cupy"
    return "numpy" if device == "cpu" else "dpnp"


@lru_cache(maxsize=256)
def key_function_of(array_type: type) -> KeyFunction | None:
    if package_of(array_type) not in _MODULES:
        return None
    return _library_of_type(array_type).key_function(array_type)


def library_of(array: object) -> Library:
    return _library_of_type(type(array))  # type: ignore[arg-type]


@lru_cache(maxsize=256)
def _library_of_type(array_type: type) -> Library:
    return library_named(module_of(array_type))

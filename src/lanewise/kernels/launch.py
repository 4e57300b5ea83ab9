"""A kernel, the arguments of one run of it, and its tracing into a module."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from lanewise.kernels.layout import Address
from lanewise.lang import I64, Lanes, Module, Pointer, constant, dialect, loop, maximum, minimum
from lanewise.lang.calls import call, define, function_address
from lanewise.lang.trace import current
from lanewise.targets import Target
from lanewise.targets.grid import Grid, RangeGrid, unravel

ENTRY = "lanewise_kernel"
CACHE_LINE = 64

# A kernel's arguments are nested tuples, filled with ints and addresses when a call is planned
# and with int64 lanes and pointers when the kernel is traced.
N = TypeVar("N")
P = TypeVar("P")


class Kernel(Hashable, Protocol):
    """Everything that is fixed at compile time. Equal kernels share their code."""

    def trace(self, grid: Grid, arguments: Any) -> None: ...


@dataclass(frozen=True)
class PerCall:
    """An argument that each call supplies anew, such as a seed."""

    number: int


Parameter = int | PerCall
"""A run-time number that a body or a reducer takes, such as the bits of a bound."""


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    arguments: tuple[Any, ...]
    items: int
    """How many items of work its grid has."""
    cost: int
    """About how many bytes could be copied in the time that it takes."""
    scratch: int = 0
    """How many bytes of `SCRATCH` it reaches."""

    @property
    def words(self) -> list[int | Address | PerCall]:
        """The arguments, in the order that the compiled kernel takes them."""
        return list(leaves(self.arguments))

    @property
    def signature(self) -> Any:
        """The arguments' structure, with a type in place of each value."""
        return signature_of(self.arguments)

    @property
    def kernels(self) -> list[tuple[Kernel, Any]]:
        """Each kernel that a CPU compiles for it, with its signature."""
        if not isinstance(self.kernel, TileLoop):
            return [(self.kernel, self.signature)]
        runs = zip(self.kernel.kernels, self.arguments, strict=True)
        inner = (pair for kernels, run in runs for pair in zip(kernels, run.launches, strict=True))
        return [(kernel, signature_of(launch.arguments)) for kernel, launch in inner]


class InnerLaunch(NamedTuple, Generic[N]):
    items: N
    arguments: Any
    """Those for the first tile of its run."""
    moves: tuple[tuple[N, ...], ...]
    """For each argument, how far it moves from one tile to the next along each axis of the run.

    A last entry is 1 if it points into the tile's scratch memory, and else 0.
    """


class TileRun(NamedTuple, Generic[N]):
    """A box of tiles that differ only in their place."""

    counts: tuple[N, ...]
    launches: tuple[InnerLaunch[N], ...]


@dataclass(frozen=True)
class TileLoop:
    """Runs some kernels in turn on each tile. Its arguments are runs, and an item is a tile.

    The CPU's runtime does not trace it, but calls the kernels from a table. Each is then compiled
    only once, however many runs, steps and functions use it.
    """

    kernels: tuple[tuple[Kernel, ...], ...]
    """Those of each run."""
    scratch: int
    """The bytes that one tile needs. They end the launch's scratch, and each thread has its own."""

    def trace(self, grid: Grid, arguments: tuple[TileRun[Lanes], ...]) -> None:
        functions: dict[tuple[Kernel, Any], Pointer] = {}
        sizes = [math.prod(run.counts, start=constant(1, I64)) for run in arguments]
        for _, start, stop in grid.runs([sum(sizes[1:], start=sizes[0])], 1):
            for kernels, run, size in zip(self.kernels, arguments, sizes, strict=True):
                for tile in loop(maximum(start, 0), minimum(stop, size)):
                    index = unravel(tile, run.counts)
                    for kernel, launch in zip(kernels, run.launches, strict=True):
                        if (key := (kernel, signature_of(launch.arguments))) not in functions:
                            functions[key] = _function_of(*key)
                        words = zip(leaves(launch.arguments), launch.moves, strict=True)
                        moved = (advanced(word, index, moves) for word, moves in words)
                        call(functions[key], launch.items, *moved)
                start, stop = start - size, stop - size


def _function_of(kernel: Kernel, signature: Any) -> Pointer:
    """A function of its own takes stack only while it runs, and serves every run."""
    module = current().module
    name, suffix = f"kernel{len(module.definitions)}", getattr(dialect(), "attributes", "")
    kinds = [I64, *leaves(signature)]
    with define(module, name, kinds, prefix="internal", suffix=f"noinline {suffix}") as values:
        items, *words = values
        kernel.trace(RangeGrid(constant(0, I64), items), with_leaves(signature, words))
    return function_address(name)


def signature_of(arguments: Any) -> Any:
    return map_leaves(lambda w: Pointer if isinstance(w, Address | Pointer) else I64, arguments)


def trace(target: Target, kernel: Kernel, signature: Any) -> Module:
    module = Module(target, passes="module" if target.is_device else "function")
    with target.entry(module, ENTRY, list(leaves(signature))) as (grid, values):
        kernel.trace(grid, with_leaves(signature, values))
    return module


def leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, tuple):
        for branch in tree:
            yield from leaves(branch)
    else:
        yield tree


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if not isinstance(tree, tuple):
        return function(tree)
    return tuple.__new__(type(tree), [map_leaves(function, branch) for branch in tree])


def with_leaves(tree: Any, values: Iterable[Any]) -> Any:
    remaining = iter(values)
    return map_leaves(lambda _: next(remaining), tree)


def advanced(pointer: Pointer, index: Sequence[Lanes], strides: Sequence[Lanes | int]) -> Pointer:
    """`pointer` moved to `index` along the leading axes."""
    for position, stride in zip(index, strides, strict=False):
        pointer += position * stride
    return pointer


def in_cache_lines(size: int) -> int:
    """A number of bytes, rounded up to whole cache lines."""
    return -(-size // CACHE_LINE) * CACHE_LINE


def fitted_tile(tile: int, extent: int, least: int) -> int:
    """A tile for an axis. Where the last overlaps, work is done twice, so that is kept small."""
    while tile > max(least, 1) and -extent % tile > extent // 6:
        tile //= 2
    return power_of_two(min(tile, extent))


def next_power_of_two(at_least: int) -> int:
    return power_of_two(2 * at_least - 1)


def power_of_two(at_most: int) -> int:
    """The greatest power of two that is no more than `at_most`, and at least 1."""
    return 1 << (max(at_most, 1).bit_length() - 1)

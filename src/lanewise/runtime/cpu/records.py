"""The records that Python builds once for a call, and that the compiled entry then reads.

Every field is an int64. A program is a `Header`, a `Guard` for each array, and a `LaunchRecord` for
each launch. A device has a `runner`, and records of its own for the launches.
"""

from __future__ import annotations

from typing import Any, Generic, NamedTuple

from lanewise.kernels.launch import N, PerCall
from lanewise.kernels.layout import SCRATCH, STATUS, Address
from lanewise.lang import I64, Lanes, Pointer, loop

# A kernel's argument is a base plus an offset. These bases come first, then arrays, then words.
# `OWN_BASE` is the address of the bases themselves.
ZERO_BASE, STATUS_BASE, SCRATCH_BASE, OWN_BASE, FIRST_ARRAY_BASE = range(5)
MAX_ARRAYS = 512
MAX_WORDS = 4096
MAX_ARGUMENTS = 512
# A guard's reader gives these in place of an address. After `FAILED` an exception is set.
DIFFERS, FAILED = 0, -1


class Header(NamedTuple, Generic[N]):
    arrays: N
    outputs: N
    steps: N
    steps_offset: N
    scratch: N
    releases_lock: N
    runner: N
    """0, or a function that takes the launches' records and the bases, in place of the CPU's."""
    tile_scratch: N = 0  # type: ignore[assignment]
    """The scratch that each thread after the first adds."""
    tile_threads: N = 1  # type: ignore[assignment]
    """The most threads that a launch with tiles can use."""


class Guard(NamedTuple, Generic[N]):
    """What an array must be. The `details` of a NumPy array are pairs of an extent and a stride."""

    reader: N
    """0 for NumPy's arrays. For others, a function that takes the details: see `readers`."""
    details: N
    """How many bytes follow this record."""
    dtype: N
    rank: N
    low: N
    high: N
    may_be_output: N


class LaunchRecord(NamedTuple, Generic[N]):
    """One launch. Its arguments follow, as pairs of a base's number and an offset."""

    kernel: N
    items: N
    items_between_signals: N
    threads: N
    arguments: N


def read_record(record: Any, at: Pointer) -> tuple[Any, Pointer]:
    """A record, and what follows it."""
    count = len(record._fields)
    return record(*((at + 8 * field).load(I64) for field in range(count))), at + 8 * count


def fill_arguments(arguments: Pointer, pairs: Pointer, count: Lanes, bases: Pointer) -> None:
    """Works out a launch's arguments from pairs of a base's number and an offset."""
    for number in loop(0, count):
        base, offset = (pairs + 16 * number).load(I64), (pairs + (16 * number + 8)).load(I64)
        (arguments + 8 * number).store((bases + 8 * base).load(I64) + offset)


def base_and_offset(word: int | Address | PerCall, arrays: int) -> tuple[int, int]:
    """The pair for one argument of a launch, in a call that has this many arrays."""
    if isinstance(word, PerCall):
        return FIRST_ARRAY_BASE + arrays + word.number, 0
    if not isinstance(word, Address):
        return ZERO_BASE, word
    special = {SCRATCH.array: SCRATCH_BASE, STATUS.array: STATUS_BASE}
    return special.get(word.array, FIRST_ARRAY_BASE + word.array), word.offset

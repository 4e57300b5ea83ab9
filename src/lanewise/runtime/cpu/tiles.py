"""Runs a `TileLoop` from a table, so that its kernels are compiled apart and only once.

The table holds the number of runs, and then for each a `_RunRecord`, its counts and its launches.
A launch is an `_InnerRecord`, its arguments as after a `LaunchRecord`, and then those that move:
the place of each among the arguments, its move along each axis, and its move from thread to thread.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Generic, NamedTuple

from lanewise.kernels.launch import N, TileRun, leaves
from lanewise.lang import (
    I64,
    Lanes,
    Module,
    Pointer,
    Variable,
    constant,
    loop,
    maximum,
    minimum,
    stack_buffer,
    when,
)
from lanewise.lang.calls import call, define
from lanewise.runtime.cpu.records import (
    MAX_ARGUMENTS,
    STATUS_BASE,
    base_and_offset,
    fill_arguments,
    read_record,
)

_MOST_AXES = 64


class _RunRecord(NamedTuple, Generic[N]):
    tiles: N
    axes: N
    launches: N
    size: N
    """How many bytes follow this record, up to the next run."""


class _InnerRecord(NamedTuple, Generic[N]):
    kernel: N
    items: N
    arguments: N
    moving: N


def tile_table(
    runs: Sequence[TileRun[int]], scratch: int, kernels: Iterator[int], arrays: int
) -> list[int]:
    """`kernels` gives the address of each launch's code in turn."""
    table = [len(runs)]
    for run in runs:
        rest = list(run.counts)
        for items, arguments, moves in run.launches:
            moving = [(n, *x[:-1], x[-1] * scratch) for n, x in enumerate(moves) if any(x)]
            rest += _InnerRecord(next(kernels), items, len(moves), len(moving))
            rest += (field for x in leaves(arguments) for field in base_and_offset(x, arrays))
            rest += leaves(tuple(moving))
        table += _RunRecord(
            math.prod(run.counts), len(run.counts), len(run.launches), 8 * len(rest)
        )
        table += rest
    return table


def define_tile_loop(module: Module) -> None:
    """Defines the kernel `run_tiles`, whose arguments are the call's bases and a table."""
    with define(module, "run_tiles", [Pointer, I64, I64, I64]) as (given, begin, end, thread):
        bases, table = (Pointer.at((given + 8 * number).load(I64)) for number in range(2))
        index, arguments = stack_buffer(8 * (_MOST_AXES + 1)), stack_buffer(8 * MAX_ARGUMENTS)
        cursor, first = Variable((table + 8).address), Variable(constant(0, I64))
        for _ in loop(0, table.load(I64)):
            run, counts = read_record(_RunRecord, Pointer.at(cursor.value))
            (index + 8 * run.axes).store(thread)
            for tile in loop(
                maximum(begin - first.value, 0), minimum(end - first.value, run.tiles)
            ):
                rest = Variable(tile)
                for turn in loop(0, run.axes):
                    axis = 8 * (run.axes - 1 - turn)
                    count = (counts + axis).load(I64)
                    (index + axis).store(rest.value % count)
                    rest.value //= count
                _run_tile(run, counts + 8 * run.axes, index, arguments, bases)
            cursor.value, first.value = (counts + run.size).address, first.value + run.tiles


def _run_tile(
    run: _RunRecord[Lanes], launches: Pointer, index: Pointer, arguments: Pointer, bases: Pointer
) -> None:
    cursor, status = Variable(launches.address), Pointer.at((bases + 8 * STATUS_BASE).load(I64))
    for _ in loop(0, run.launches):
        launch, pairs = read_record(_InnerRecord, Pointer.at(cursor.value))
        fill_arguments(arguments, pairs, launch.arguments, bases)
        cursor.value = (pairs + 16 * launch.arguments).address
        for _ in loop(0, launch.moving):
            moves = Pointer.at(cursor.value)
            argument = arguments + 8 * moves.load(I64)
            for axis in loop(0, run.axes + 1):
                move = (moves + 8 * (axis + 1)).load(I64) * (index + 8 * axis).load(I64)
                argument.store(argument.load(I64) + move)
            cursor.value += 8 * (run.axes + 2)
        with when(status.load(I64) == 0):
            call(Pointer.at(launch.kernel), arguments, constant(0, I64), launch.items)

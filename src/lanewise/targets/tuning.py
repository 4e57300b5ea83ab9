"""The numbers that decide speed, in one record for each target. None of them changes a result."""

from __future__ import annotations

import math
from typing import NamedTuple

from lanewise.system.machine import CacheSizes

KIB, MIB = 1 << 10, 1 << 20


class MapTuning(NamedTuple):
    vectors: int = 4
    """How many vectors of 32-bit lanes a tile has on a CPU."""
    long_row: int = 1024
    """In a row of this many elements, it pays to compute an extra tile that aligns the stores."""
    streamed_bytes: float = 16 * MIB
    """An output this large bypasses the caches, from which it would only push other data."""
    prefetched_bytes: int = 16 * MIB
    """Arrays this large in all come from memory. Prefetching from a cache gains nothing here."""
    heavy_body: int = 32
    """Copies of a body this long are slow to compile, so its end tiles share the main loop."""
    huge_body: int = 1200
    """A body of this many instructions gets one vector, which is quicker to compile. A shorter one
    gains more from several chains of dependent work than it loses by spilling registers."""
    repeated_rows: int = 8
    """This many short rows make it worth unrolling an input that they all share."""
    transposed_run_bytes: int = 512
    """A block takes this much of each line of a transposed input."""
    transposed_block_bytes: int = 64 * KIB
    """Its buffers lie on the stack. Smaller ones would write runs too short to prefetch."""
    device_panel_bytes: int = 16 * KIB
    """A group transposes this much in shared memory, so each thread finds its place for many."""


class ReduceTuning(NamedTuple):
    vectors: int = 4
    """How many vectors a tile has, so that the latency of a merge is hidden."""
    column_vectors: int = 16
    deep_column: int = 32
    """Columns this long jump about in memory, so the state of their tile takes so many vectors."""
    short_row_vectors: int = 16
    """A row of fewer vectors than this is read one vector at a time."""
    least_row: int = 8
    """A shorter row is not worth merging lanes for, if there are more results than that."""
    unrolled_loads: int = 16
    """Rows that this many loads cover are reduced several at a time."""
    rows_together: int = 16
    loads_together: int = 128
    """More unrolled loads than this take too long to compile. A wide state gets a quarter."""
    channel_vectors: int = 9
    """How many vectors of interleaved channels may be kept in registers at once."""
    strip_bytes: int = 8 * KIB
    """The unfinished results of one strip, which should stay in the first-level cache."""
    wide_state_bytes: int = 16
    wide_strip_bytes: int = 64 * KIB
    """The strip for states that wide. A small one would read runs too short to prefetch."""
    rows_per_visit: int = 8
    """Rows merged for each load of a strip. A wide state doubles it, unless they are prefetched."""
    row_prefetch_bytes: int = 256
    """Rows that are read side by side may share a set of the cache, so each looks little ahead."""
    cached_bytes: int = 512 * KIB
    cached_rows: int = 64
    """So few rows of an array that fits the second-level cache are best read column by column."""
    prefetched_bytes: float = 4 * MIB
    """Rows of this much in all come from beyond the second-level cache, so they are prefetched."""
    prefetched_sum_bytes: int = 4 * MIB
    """The same for a sum, which has so much arithmetic that the core cannot start loads early."""
    prefetched_column_bytes: int = 16 * MIB
    """Columns are prefetched only if they come from memory."""

    items: int = 32
    """A CPU wants this many items of work to share among its threads."""
    least_item_bytes: int = 64 * KIB
    most_item_bytes: int = 4 * MIB
    """Ctrl-C is looked for only between items, so none may be much larger than this."""
    item_row_bytes: int = 2 * KIB
    """A thread should read at least this much of a row, or it wastes the prefetched lines."""
    least_part_rows: int = 16
    """A part with fewer rows would spend too much of its time on storing its state."""

    recount_part: int = 1 << 18
    """How many elements one item of a recount takes on a CPU."""
    device_recount_part: int = 1 << 13
    recount_cost: int = 4
    """An element counts as this many bytes when threads are chosen. Few results need a recount."""

    device_threads: int = 1 << 18
    """A device wants this many threads."""
    loads_in_flight: int = 4
    """A device thread starts this many loads before it waits, to hide the latency of memory."""


class WindowTuning(NamedTuple):
    unrolled_cells: int = 100
    """A larger window is a loop, so that the time to compile does not grow with it."""
    unrolled_column: int = 16
    """In such a window of adjacent channels, a column of this many cells is still unrolled."""
    grouped_cells: int = 64
    """The windows that are computed as one piece of code have at most this many cells in all."""
    state_vectors: int = 8
    """How many vector registers the unfinished results of a tile may take."""
    deep_window: int = 32
    """A lone window of this many cells jumps about in memory, so its tile is twice as long."""
    least_lanes: int = 4
    """An axis shorter than this is not worth putting in the lanes, if another is longer."""
    few_channels: int = 8
    """Pixels of up to this many channels can share a vector with their neighbours."""
    pixel_stride: int = 8
    """At a greater stride, a tile of such pixels would not fit the registers."""
    pixel_prefetch_distance: int = 2 * KIB
    """How far ahead in its rows such a tile prefetches, in a large image."""

    row_strides: tuple[int, ...] = (1, 2, 3, 4)
    """At these strides a row is loaded as whole vectors, which are then shuffled apart."""
    row_grain: int = 1024
    """A row of more windows than this may be shared between threads."""
    huge_cells: int = 1 << 14
    """Ctrl-C is looked for only between items, so with larger windows an item is one tile."""
    prefetched_bytes: int = MIB
    """Rows are prefetched if the array outgrows the second-level cache."""
    memory_bytes: int = 8 * MIB
    """An input this large comes from memory. Only then do slides and small planes prefetch."""
    slide: int = 64
    """A tile of channels slides over this many windows, whose other channels stay in the cache."""
    aliased_stride: int = 2 * KIB
    """Pixels a multiple of this apart share a few sets of the cache, so such a tile is longer."""
    most_prefetched_stride: int = 4
    """At a greater stride, a tile would have to ask for too many cache lines at once."""
    short_row_bytes: int = 2 * KIB
    """Rows up to this long are taken in groups, which share the cost of starting a loop."""
    most_prefetched_bytes: int = 16 * KIB
    """The rows that are being read and those that are prefetched share the first-level cache."""

    small_side: int = 128
    """A plane of up to this many cells a side may get a kernel of its own shape."""
    least_small_planes: int = 16
    """Fewer planes than this are not worth the time that such a kernel takes to compile."""
    traced_vectors: int = 64
    """How many vectors of results such a kernel may trace, in all its different steps."""

    gathered_tile: int = 16
    """Windows that are loaded one by one gain nothing from a wider tile."""
    gathered_cells: int = 64
    """How many cells the loads of such a tile should bring together."""
    wide_window: int = 8
    wide_window_tile: int = 4
    """For windows that wide, long loads from this few of them need the fewest shuffles."""
    long_window: int = 48
    """A window by itself is read as vectors if its rows have this many cells."""
    packed_side: int = 16
    """A plane of up to this many cells a side is read with one load for each row."""
    packed_loads: int = 256
    """How many such loads are unrolled for one tile."""

    device_unrolled_values: int = 80
    """A device thread unrolls its windows if they have at most this many elements in all."""
    device_patch_windows: int = 8
    """A device thread takes up to this many neighbouring windows, and finds their place once."""
    device_subgroup_cells: int = 128
    """If there are too few to fill a device, windows of this many cells each get a subgroup."""
    device_subgroup_width: int = 7
    """With fewer columns than this, a subgroup's loads would leave much of each sector unused."""
    device_split_rows: int = 128
    device_few_columns: int = 1 << 15
    """Columns that long are worth a launch of their own, if there are at most this many."""


class SampleTuning(NamedTuple):
    short_row: int = 8
    """In rows shorter than this, generating four words at a time wastes more than it saves."""
    cost: int = 16
    """A sample takes about as long as copying this many bytes."""


class PlannerTuning(NamedTuple):
    tile_bytes: int = 256 * KIB
    """The budget for all that one tile touches, which should stay in the second-level cache."""
    most_budgets: int = 16
    """A tile that cannot be that small, such as one long row, still gains from the last level."""
    least_large_tiles: int = 4
    """With fewer tiles over the budget than this, threads share whole arrays better."""
    tile_to_halo: int = 4
    """A tile is at least this many times as long as its halo, which is computed twice."""
    most_runs: int = 128
    """A tile's runs of adjacent memory are no shorter than this share of the budget."""
    group_bytes: int = 0
    """On a device, the shared memory that one group may take."""


class BlockTuning(NamedTuple):
    vectors: int = 4
    """How many vectors of 32-bit lanes a tile has on a CPU."""
    short_block: int = 256
    """Blocks up to this long are measured several at a time, by unrolled loads."""
    group_bytes: int = 256 * KIB
    """The most that is measured at one time. The next strip joins it in the second-level cache."""
    strip_bytes: int = 4 * KIB
    """About this much is measured before it is converted. Two strips fit the first-level cache."""
    strip_row_bytes: int = 2 * KIB
    """A strip of several rows takes at least this much of each, or it wastes prefetched lines."""
    cached_bytes: int = 2 * MIB
    """A strip larger than this would leave the cache before it was read again."""
    device_block_bytes: int = 1 * KIB
    """A device thread measures a block of up to this size alone."""
    device_held_bytes: int = 256
    """A thread of a subgroup holds up to this much of a block in its registers."""
    grain: int = 4096
    """How many elements make an item of work on a CPU. It is a power of two."""
    prefetch_bytes: int = 2 * KIB


class Tuning(NamedTuple):
    prefetch_distance: int = 4 * KIB
    """Hardware prefetchers stop at the end of a page, so this reaches into the next one."""
    aligned_bytes: int = 2 * KIB
    """Along an axis this long, it pays to move the tiles so that their loads are aligned."""
    rotated_tiles: int = 32
    """An axis of so few tiles is rotated for that. In a longer one, an extra tile costs less."""
    gathered_tile: int = 8
    """Elements that are loaded one by one gain nothing from a wider tile."""
    map: MapTuning = MapTuning()
    reduce: ReduceTuning = ReduceTuning()
    window: WindowTuning = WindowTuning()
    sample: SampleTuning = SampleTuning()
    planner: PlannerTuning = PlannerTuning()
    block: BlockTuning = BlockTuning()


def device_tuning(group_bytes: int) -> Tuning:
    """Several groups should fit a multiprocessor, so only a long row takes a larger tile."""
    planner = PlannerTuning(32 * KIB, most_budgets=4, least_large_tiles=1, group_bytes=group_bytes)
    return Tuning(planner=planner)


# One such core writes memory faster with prefetched stores than with stores that bypass the caches.
_SLOW_STREAMING = ("skylake-avx512", "cascadelake", "cooperlake")


def tuning_for(core: str, caches: CacheSizes) -> Tuning:
    """The record of a CPU, given LLVM's name for its kind of core."""
    # The last level is shared, often with other virtual machines, so a huge one is not believed.
    usable = min(caches.third, 64 * MIB)
    streamed = math.inf if core in _SLOW_STREAMING else max(usable // 2, 2 * caches.second)
    # AMD's cores follow a single stream by themselves, and prefetching it slows a maximum.
    prefetched = math.inf if core.startswith("znver") else 2 * caches.second
    return Tuning(
        map=MapTuning(streamed_bytes=streamed, prefetched_bytes=usable // 2),
        reduce=ReduceTuning(
            strip_bytes=min(caches.first // 4, 16 * KIB),
            cached_bytes=caches.second // 2,
            prefetched_bytes=prefetched,
            prefetched_sum_bytes=2 * caches.second,
            prefetched_column_bytes=usable // 2,
        ),
        window=WindowTuning(prefetched_bytes=caches.second, memory_bytes=usable // 4),
        planner=PlannerTuning(tile_bytes=min(caches.second // 2, 256 * KIB)),
    )

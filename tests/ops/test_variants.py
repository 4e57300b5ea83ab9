"""Every legal config of every schedule, against the reference."""

import itertools
import typing
from dataclasses import dataclass, replace

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from ops.inputs import any_bits, noise
from ops.judge import CPU_TARGETS, DEFAULT_TARGET, assert_right, assert_same, mostly_slow, results
from ops.quantizing import arrays_of, tame, weights

import lanewise as lw
from lanewise import reference
from lanewise.formats import FORMATS
from lanewise.kernels.descriptions import Map, Reduce, Window
from lanewise.kernels.geometry import WindowAxis
from lanewise.kernels.reducer import IntegerSum
from lanewise.kernels.schedules.block import BlockVariant
from lanewise.kernels.schedules.map.rows import MapVariant
from lanewise.kernels.schedules.reduce import ReduceVariant
from lanewise.kernels.schedules.window import strategies_for
from lanewise.kernels.wrappers import OnLoad, OnStore
from lanewise.lang import I32, I64
from lanewise.ops.quantize import describe_dequantize, describe_quantize
from lanewise.runtime.arrays import input_views, output_views
from lanewise.runtime.libraries.numpy import LIBRARY as NUMPY
from lanewise.runtime.program import Program, schedule_of
from lanewise.schemes import SCHEMES
from lanewise.targets import TARGETS

INT32, INT64 = FORMATS["int32"], FORMATS["int64"]
EACH_TARGET = pytest.mark.parametrize(
    "target", mostly_slow([*CPU_TARGETS, "sycl", "cuda"], *DEFAULT_TARGET)
)


def assert_every_config(target, description, arrays, expected, words=()):
    """Gives the variants that ran."""
    if target not in CPU_TARGETS and target not in lw.targets():
        pytest.skip(f"{target} is not usable here")
    views = input_views(arrays, ["x"] * len(arrays))
    inputs = tuple(view.layout for view in views)
    layouts = description.outputs(*inputs)
    schedule = schedule_of(description, inputs, layouts, TARGETS[target])
    assert schedule.choose() in schedule.configs()
    for config in schedule.configs():
        outputs = output_views(None, layouts, NUMPY, "cpu")
        for view in outputs:
            view.array[...] = 77
        Program(description, inputs, layouts, TARGETS[target], "cpu", config).run(
            views, outputs, words, fresh=True
        )
        assert_same(
            results(expected), tuple(view.array for view in outputs), f"{config} of {inputs}"
        )
    return {getattr(config, "variant", None) for config in schedule.configs()}


def assert_operator(target, operator, *arrays, words=(), **options):
    expected = assert_right(operator, *arrays, targets=DEFAULT_TARGET, **options)
    layouts = [view.layout for view in input_views(arrays, ["x"] * len(arrays))]
    description = operator.declaration.describe(layouts, **options)
    return assert_every_config(target, description, arrays, expected, words)


def integers(*shape):
    return any_bits(int(np.prod(shape)), "int32").reshape(shape)


def layouts_to_reduce():
    """Each with its axes. Lengths are not multiples of any tile, nor of the number of parts."""
    yield np.ones(1000, np.int32), (0,)
    yield integers(70_001)[1:], (0,)
    yield integers(37, 21), (1,)
    yield integers(53, 83), (0,)
    yield integers(2, 101, 3), (1,)
    yield integers(21, 6), (0,)
    yield integers(5, 7, 9, 11)[::-1, :, :, ::2], (0, 1, 3)
    yield np.broadcast_to(integers(41).astype(">i4"), (13, 41)), (0, 1)
    yield integers(0, 5), (0,)


@EACH_TARGET
def test_an_int32_sum_counts_each_element_once(target):
    variants = set()
    for x, axes in layouts_to_reduce():
        expected = np.asarray(x.sum(axes, dtype=np.int64))
        variants |= assert_every_config(target, Reduce(IntegerSum(INT64, I64), axes), [x], expected)
    if target in DEFAULT_TARGET and target != "scalar":
        assert variants == set(typing.get_args(ReduceVariant)) - {"subgroups"}


@EACH_TARGET
def test_float_extrema_fall_back_in_every_variant(target):
    for shape, axis in [((37, 21), 1), ((50, 33), 0), ((2, 101, 3), 1)]:
        x = -abs(noise(shape, "float32", special=0.004))
        x.flat[::97] = -0.0
        assert_operator(target, lw.reduce_max, x, axis=axis)


@EACH_TARGET
def test_elementwise_variants(target):
    variants = assert_operator(target, lw.prelu, noise((41, 67), "float32"), noise(67, "float32"))
    if target in DEFAULT_TARGET and TARGETS[target].store_fence:
        assert variants == set(typing.get_args(MapVariant)) - {"tile_per_thread"}


@EACH_TARGET
def test_a_transposed_input(target):
    """The last block is narrower and lower than the squares that are transposed."""
    x, y = noise((131, 2, 133), "float32"), noise((133, 2, 131), "float32").T
    variants = assert_every_config(
        target, Map(Difference(), (FORMATS["float32"],)), [x, y], expected=x - y
    )
    assert ("transposing" in variants) == (target != "scalar")


@dataclass(frozen=True)
class Difference:
    def __call__(self, x, y):
        return x - y


@EACH_TARGET
def test_poisson_variants(target):
    rates = np.linspace(0, 300, 1501, dtype="float32")
    expected = assert_right(lw.poisson, rates, seed=5, offset=2, targets=DEFAULT_TARGET)
    description = lw.poisson.declaration.describe([NUMPY.view(rates, "rate").layout])
    variants = assert_every_config(target, description, [rates], expected, words=(5, 0, 2))
    assert variants == {"scattered", "consecutive"}


def assert_block_variants(target, x, scheme):
    q = reference.quantize(x, scheme)
    forward = describe_quantize(NUMPY.view(x, "x").layout, scheme=scheme)
    layouts = [NUMPY.view(part, "q").layout for part in arrays_of(q)]
    padded = scheme.bits == 4 and x.shape[-1] % 2 == 1
    back = describe_dequantize(*layouts, scheme=scheme, padded=padded, dtype="float32")
    variants = assert_every_config(target, forward, [x], arrays_of(q))
    variants |= assert_every_config(target, back, arrays_of(q), reference.dequantize(q))
    # A subgroup's threads do not share a byte of codes.
    has_subgroups = TARGETS[target].is_device and x.shape[-1] % 2 == 0
    assert variants | {"subgroups"} == set(typing.get_args(BlockVariant))
    assert ("subgroups" in variants) == has_subgroups


@EACH_TARGET
def test_block_variants(target):
    assert_block_variants(target, weights((3, 601), "bfloat16"), SCHEMES["mxfp4"])


@pytest.mark.slow
def test_variants_of_tiles_and_of_blocks_that_lie_across_the_lanes():
    tiles = lw.Scheme("uint8", (2, 16), symmetric=False)
    assert_block_variants(DEFAULT_TARGET[0], tame((5, 300)), tiles)
    assert_block_variants(DEFAULT_TARGET[0], tame((3, 70)).T, SCHEMES["int8"])


def sum_and_difference(a, b):
    return a + b, a - b


@dataclass(frozen=True)
class Shifted:
    def __call__(self, total, shift):
        return (total >> shift).to(I32)


@EACH_TARGET
def test_a_map_has_several_outputs(target):
    a, b = integers(3, 150), integers(3, 1)
    assert_every_config(target, Map(sum_and_difference, (INT32, INT32)), [a, b], (a + b, a - b))


@EACH_TARGET
def test_bodies_on_load_and_store_with_outputs_of_two_shapes(target):
    a, b = integers(19, 45), integers(45)
    loading = OnLoad(IntegerSum(INT64, I64), sum_and_difference, written=(INT32,))
    reducer = OnStore(loading, Shifted(), (INT32,), parameters=(0,))
    expected = a - b, ((a + b).sum(1, dtype=np.int64) >> 9).astype(np.int32)
    assert_every_config(target, Reduce(reducer, (1,), parameters=(9,)), [a, b], expected)


def off_a_cache_line(x, elements):
    memory = np.empty(x.size + 128, x.dtype)
    start = -memory.ctypes.data % 64 // x.itemsize + elements
    memory[start : start + x.size] = x.ravel()
    return memory[start : start + x.size].reshape(x.shape)


@pytest.mark.parametrize("target", mostly_slow(CPU_TARGETS, *DEFAULT_TARGET))
def test_aligned_tiles_cover_channels_that_start_anywhere(target):
    """An axis of whole vectors is rotated or peeled, and the other arrays must move with it."""
    loading = OnLoad(IntegerSum(INT64, I64), sum_and_difference, written=(INT32,))
    pooling = Window(replace(loading, written=()), (0, 1), (WindowAxis(2, 2),) * 2)
    for elements in (0, 1, 7, 15):
        a, b = off_a_cache_line(integers(2, 2, 528), elements), integers(528)
        sums = (a + b).sum((0, 1), dtype=np.int64)
        assert_every_config(target, Reduce(loading, (0, 1)), [a, b], (a - b, sums))
        assert_every_config(target, pooling, [a, b], sums[None, None])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float16", "int8", ">f8"])
def test_deep_windows_of_channels_that_start_anywhere(dtype):
    x = noise((1, 11, 10, 2112), np.dtype(dtype).name, special=0.001).astype(dtype)
    for pool, elements in itertools.product((lw.max_pool, lw.l2_pool), (1, 31)):
        moved = off_a_cache_line(x, elements)
        assert_right(pool, moved, "global", channels_last=True, targets=DEFAULT_TARGET)


def every_strategy(target):
    strategies = strategies_for(TARGETS[target])
    return {strategy.variant for strategy in strategies}


def images_to_pool(make, target):
    """Between them they meet every strategy. Each has its size, stride and padding."""
    yield make(1, 2, 11, 71), (3, 3), (2, 2), 1
    yield make(1, 5, 6, 3), (3, 3), (3, 3), 0
    yield make(1, 2, 7, 5), (3, 2), (1, 1), 1
    yield np.moveaxis(make(1, 5, 41, 3), -1, 1), (2, 3), (1, 2), 1
    if TARGETS[target].is_device:
        yield make(1, 2, 70, 20), (37, 11), (30, 9), 1


@EACH_TARGET
def test_window_variants_with_bodies_on_load_and_store(target):
    loading = OnLoad(IntegerSum(INT64, I64), sum_and_difference)
    reducer = OnStore(loading, Shifted(), (INT32,), parameters=(0,))
    variants = set()
    for x, size, stride, padding in images_to_pool(integers, target):
        bias = integers(x.shape[1], 1, 1)
        padded = np.pad(x + bias, [(0, 0), (0, 0), (padding, padding), (padding, padding)])
        cells = sliding_window_view(padded, size, (2, 3))[:, :, :: stride[0], :: stride[1]]
        expected = (cells.sum((-2, -1), dtype=np.int64) >> 9).astype(np.int32)
        pairs = zip(size, stride, strict=True)
        windows = tuple(WindowAxis(*pair, padding=(padding, padding)) for pair in pairs)
        description = Window(reducer, (2, 3), windows, parameters=(9,))
        variants |= assert_every_config(target, description, [x, bias], expected)
    assert variants == every_strategy(target) or target == "scalar"


@pytest.mark.slow
@pytest.mark.parametrize("target", [*DEFAULT_TARGET, "sycl", "cuda"])
@pytest.mark.parametrize(
    ("pool", "options"), [(lw.l2_pool, {}), (lw.max_pool, {"return_indices": True})]
)
def test_window_variants_keep_the_order_and_fall_back(target, pool, options):
    def floats(*shape):
        return noise(shape, "float32", special=0.01)

    for x, size, stride, padding in images_to_pool(floats, target):
        assert_operator(target, pool, x, size=size, stride=stride, padding=padding, **options)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sycl", "cuda"])
def test_subgroups_keep_the_order_of_one_axis_and_of_three(target):
    """The signal takes several turns of a subgroup. The volume's channels interleave them."""
    signal, volume = noise((1, 2, 2500), "float32"), noise((1, 3, 33, 5, 3), "float32")
    variants = assert_operator(target, lw.avg_pool, signal, size="global")
    variants |= assert_operator(target, lw.sum_pool, volume, size="global", channels_last=True)
    assert {"subgroups", "column_subgroups"} <= variants


@EACH_TARGET
def test_a_sum_in_blocks_has_the_same_bits_unrolled_or_not(target):
    assert_operator(target, lw.avg_pool, noise((1, 1, 31, 3), "float16"), size=(31, 3))

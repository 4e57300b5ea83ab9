"""Pooling of images as people hold them: any integer type, any axes, sums and adaptive windows."""

import numpy as np
import pytest
from ops.inputs import FLOATS, INTEGERS, any_bits, noise, specials
from ops.judge import CPU_TARGETS, DEFAULT_TARGET, assert_right, assert_same, mostly_slow

import lanewise as lw
from lanewise.formats import FORMATS, ROUNDINGS
from lanewise.targets import TARGETS

POOLS = [lw.max_pool, lw.avg_pool, lw.l2_pool, lw.sum_pool]
WIDE = ["uint16", "int32", "uint32", "int64", "uint64"]
EVERYWHERE = [*CPU_TARGETS, *(name for name in lw.targets() if name in ("sycl", "cuda"))]
HERE = {"targets": DEFAULT_TARGET}


def hard_integers(dtype, zero=0):
    """Rows of any bits, of the type's ends, of every magnitude, and of ties and exact roots."""
    format = FORMATS[dtype]
    x = any_bits((16, 70), dtype)
    x[4:8] = np.random.default_rng(0).choice(specials(dtype), (4, 70))
    x[8:12] >>= (np.arange(70) % (8 * format.size)).astype(dtype)
    x[12:] = x[12:] % 4 + min(zero, format.highest - 3)
    x[2:4, ::2], x[2:4, 1::2], x[2, 1::2] = x[2, ::2], x[2, ::2], x[2, ::2]
    return x


def test_binning_worked_by_hand():
    image = np.uint16([[65535, 65535, 1, 2], [65535, 65535, 3, 4]])
    assert_same(np.uint64([[262140, 10]]), lw.sum_pool(image, 2, axes=(0, 1)))
    assert_same(np.uint16([[65535, 10]]), lw.sum_pool(image, 2, axes=(0, 1), dtype="uint16"))
    assert_same(np.uint16([[65535, 3]]), lw.avg_pool(image, 2, axes=(0, 1)))
    assert lw.sum_pool(np.arange(5), output_size=3, axes=0).tolist() == [1, 6, 7]
    huge = np.int64([2**63 - 1, 2**63 - 1, -(2**63), 7])
    assert lw.sum_pool(huge, 4, axes=0).item() == 2**63 - 1
    assert lw.sum_pool(huge, 3, axes=0).item() == 2**63 - 2
    sides = np.uint64([3 * (2**61 + 1), 4 * (2**61 + 1)])
    assert lw.l2_pool(sides, 2, axes=0, mean=False).item() == 5 * (2**61 + 1)


@pytest.mark.slow
@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.parametrize("dtype", WIDE)
def test_wide_integers_are_exact(pool, dtype):
    targets = EVERYWHERE if dtype == "int64" else DEFAULT_TARGET
    assert_right(pool, hard_integers(dtype), 2, 1, 1, axes=(0, 1), targets=targets)


@pytest.mark.slow
@pytest.mark.parametrize("pool", [lw.avg_pool, lw.l2_pool])
@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("dtype", WIDE[2:])
def test_wide_roundings_and_zero_points(pool, dtype, rounding):
    format = FORMATS[dtype]
    for zero in (format.lowest, format.highest, 3, format.lowest // 2):
        options = {"rounding": rounding, "zero_point": zero, "targets": ["scalar"]}
        assert_right(pool, hard_integers(dtype, zero), 2, 1, 1, axes=(0, 1), **options)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", WIDE)
def test_wide_integers_in_large_windows(dtype):
    x = np.full((2, 1030, 1020), FORMATS[dtype].highest, dtype)
    x[1, 5:] = FORMATS[dtype].lowest
    assert_right(lw.avg_pool, x, "global", axes=(1, 2), **HERE)
    assert_right(lw.l2_pool, x[:, :90, :90], "global", axes=(1, 2), **HERE)
    assert_right(lw.l2_pool, hard_integers(dtype), (2, 1), axes=(0, 1), mean=False, **HERE)


SUMS = [
    *((each, None) for each in [*INTEGERS, *FLOATS, "bool"]),
    *(("int64", each) for each in ("uint64", "int8", "uint32", *FLOATS)),
    *(("uint64", each) for each in ("int64", "float32")),
    ("int8", "uint8"),
    ("uint16", "float16"),
    ("float16", "float32"),
    ("float32", "float64"),
    ("float64", "bfloat16"),
]


@pytest.mark.parametrize("types", mostly_slow(SUMS, ("bool", None), ("float32", None)), ids=str)
def test_sums_saturate_in_their_dtype(types):
    source, dtype = types
    x = hard_integers(source) if source in INTEGERS else noise((16, 70), source, special=0.05)
    assert_right(lw.sum_pool, x, (2, 3), 1, 1, axes=(0, 1), dtype=dtype, **HERE)


def test_a_mean_of_int64_is_exact():
    assert_right(lw.avg_pool, hard_integers("int64"), 3, axes=0, targets=["scalar"])


def test_a_bool_is_any_byte_but_zero():
    x = (any_bits((4, 40), "uint8") & 0x11).view(bool)
    assert_right(lw.max_pool, x, 2, axes=(0, 1), return_indices=True, **HERE)
    assert_right(lw.max_pool, x, 2, axes=(0, 1), **HERE)


@pytest.mark.parametrize(
    ("shape", "axes", "size"),
    [
        ((70,), 0, 3),
        ((6, 70, 3), (1, -3), (2, 3)),
        ((2, 5, 3, 2, 7, 4), (1, 4), 2),
        ((0, 4), 1, 2),
    ],
)
def test_any_axes_of_any_rank(shape, axes, size):
    x = noise(shape, "int16")
    assert_right(lw.max_pool, x, size, axes=axes, return_indices=True, **HERE)


@pytest.mark.slow
@pytest.mark.parametrize("channels", [2, 3, 4, 7])
def test_pixels_of_a_few_channels(channels):
    for pool, dtype, window in [
        (lw.max_pool, "uint8", (2, 2, 0)),
        (lw.avg_pool, "float16", (3, 1, 1)),
        (lw.l2_pool, "float32", (3, 3, 1)),
    ]:
        x = noise((7, 203, channels), dtype, special=0.01)
        targets = CPU_TARGETS if channels == 3 else DEFAULT_TARGET
        assert_right(pool, x, *window, axes=(0, 1), targets=targets)


@pytest.mark.parametrize("pool", mostly_slow(POOLS, lw.avg_pool))
def test_adaptive_windows(pool):
    options = {"return_indices": True} if pool is lw.max_pool else {}
    options["targets"] = DEFAULT_TARGET if pool is lw.avg_pool else EVERYWHERE
    x = noise((2, 9, 13, 20), "float32", special=0.002)
    assert_right(pool, x, output_size=(5, 7), **options)
    assert_right(pool, x, output_size=(17, None), **options)
    assert_right(
        pool, noise((1, 10, 11, 19), "uint8"), output_size=4, channels_last=True, **options
    )


@pytest.mark.slow
def test_large_images_and_a_stride_of_three():
    assert_right(lw.avg_pool, noise((600, 601, 3), "uint8"), 8, axes=(0, 1), **HERE)
    for size in (3, 4, 8):
        assert_right(lw.avg_pool, noise((20, 203), "float32"), size, 3, 1, axes=(0, 1))


@pytest.mark.parametrize(
    ("shape", "axes", "options"),
    [
        ((1030, 1101), (0, 1), {"size": 2}),
        ((130, 131, 67), (0, 1), {"size": 3, "stride": 2, "padding": 1}),
        pytest.param((190, 170, 70), (0, 1), {"size": 3, "stride": 1}, marks=pytest.mark.slow),
        pytest.param((9, 40, 41, 80), (0, 1, 2), {"size": 2}, marks=pytest.mark.slow),
    ],
)
def test_images_that_outgrow_the_cache_are_prefetched(shape, axes, options):
    x = noise(shape, "float32")
    assert_right(lw.max_pool, x, axes=axes, targets=DEFAULT_TARGET, **options)
    tuning = TARGETS[DEFAULT_TARGET[0]].tuning.window
    if x.nbytes >= (tuning.prefetched_bytes if options["size"] == 2 else tuning.memory_bytes):
        assert "llvm.prefetch" in lw.plan(lw.max_pool, x, axes=axes, **options).ir()


@pytest.mark.parametrize("dtype", mostly_slow(["uint8", "uint16"], "uint16"))
@pytest.mark.parametrize("channels", mostly_slow([3, 5, 6, 7], 3))
def test_a_cast_joins_the_load_of_pixels(channels, dtype):
    """The tiles of such pixels are no power of two, which x86's packs cannot take."""

    def binned(x):
        return lw.max_pool(lw.cast(x * 50, dtype, rounding="nearest_even"), 2, axes=(0, 1))

    x = noise((4, 200, channels), "float32")
    for target in CPU_TARGETS:
        with lw.use_target(target):
            assert_same(binned(x), lw.fuse(binned)(x))


def test_the_order_of_axes_changes_no_bit():
    x = noise((9, 50), "float32")
    swapped = lw.avg_pool(x, (5, 3), padding=[(1, 0), 2], axes=(1, 0))
    assert_same(lw.avg_pool(x, (3, 5), padding=[2, (1, 0)], axes=(0, 1)), swapped)


@pytest.mark.parametrize(
    ("error", "options", "message"),
    [
        (ValueError, {"size": 2}, r"axes=\(0, 1\)"),
        (TypeError, {"axes": 0}, "size or output_size"),
        (ValueError, {"size": 2, "axes": (0, -2)}, "twice"),
        (ValueError, {"size": 2, "axes": 2}, "out of range"),
        (ValueError, {"size": 2, "axes": ()}, "1 to 3"),
        (TypeError, {"size": 2, "axes": 0.0}, "axes=0.0"),
        (ValueError, {"size": 2, "axes": 0, "channels_last": True}, "channels_last"),
        (ValueError, {"size": 2, "axes": 0, "output_size": 2}, "size=2 cannot"),
        (ValueError, {"axes": 0, "output_size": 2, "padding": 1}, "padding=1 cannot"),
        (ValueError, {"axes": 0, "output_size": 0}, "output_size=0"),
        (ValueError, {"axes": 0, "output_size": (2, 2)}, "one entry"),
        (TypeError, {"size": 2, "axes": 0, "dtype": "int32"}, "float64"),
    ],
)
def test_refusals(error, options, message):
    with pytest.raises(error, match=message):
        lw.sum_pool(np.ones((4, 4), np.float32), **options)

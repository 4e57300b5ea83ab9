import numpy as np
import pytest
from ops.inputs import FLOATS, POOLED, POOLED_INTEGERS, noise, specials
from ops.judge import (
    DEFAULT_TARGET,
    assert_right,
    assert_right_in_both_layouts,
    assert_same,
    mostly_slow,
    two_targets,
)

import lanewise as lw
from lanewise import reference
from lanewise.formats import FORMATS, ROUNDINGS

OPERATORS = [lw.max_pool, lw.avg_pool, lw.l2_pool]
POOLS = pytest.mark.parametrize("pool", OPERATORS)
POOLS_BUT_ONE_SLOW = pytest.mark.parametrize("pool", mostly_slow(OPERATORS, lw.avg_pool))
SUMS = pytest.mark.parametrize("pool", [lw.avg_pool, lw.l2_pool])

# Wide enough in both channels and columns to fill vectors and leave a tail.
SHAPE = (2, 67, 5, 139)


def turn_of(pool, dtype):
    return OPERATORS.index(pool) + POOLED.index(dtype)


@POOLS
@pytest.mark.parametrize("dtype", mostly_slow(POOLED, "float16", "float32", "int8"))
def test_each_type(pool, dtype):
    assert_right_in_both_layouts(pool, noise(SHAPE, dtype, special=0.01), 3, 2, 1)


@pytest.mark.parametrize("dtype", mostly_slow(POOLED, "float32", "uint8"))
def test_indices_are_those_of_the_first_of_equals(dtype):
    rng = np.random.default_rng(0)
    for x in (rng.choice(specials(dtype), SHAPE), rng.choice(specials(dtype)[:2], SHAPE)):
        assert_right_in_both_layouts(lw.max_pool, x, (2, 3), 1, 1, return_indices=True)


@pytest.mark.parametrize(("dtype", "least"), [("float32", -np.inf), ("uint8", 0)])
def test_padding_never_holds_the_maximum(dtype, least):
    x = np.full(SHAPE, least, dtype)
    assert_right_in_both_layouts(lw.max_pool, x, (2, 3), 1, 1, return_indices=True)


@POOLS
@pytest.mark.parametrize(
    ("space", "args", "options"),
    [
        ((150,), ((4,), 3, [(2, 1)]), {"ceil_mode": True}),
        ((6, 70), (2,), {}),
        ((6, 70), ((2, 3), (1, 2), "same"), {"dilation": (3, 2), "ceil_mode": True}),
        ((7, 7), ("global",), {}),
        ((3, 4, 41), ((2, 3, 2), 2, "same_lower"), {}),
        ((2, 3), (5, 1, [(4, 0), 3]), {}),
        ((150, 1), ((4, 1), (3, 1), (1, 0)), {}),
    ],
)
def test_geometries(pool, space, args, options):
    x = noise((2, 35, *space), "float32")
    assert_right_in_both_layouts(pool, x, *args, **options, targets=DEFAULT_TARGET)


@pytest.mark.parametrize("count_padding", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "int8"])
@SUMS
def test_the_divisor_never_counts_the_overhang(pool, dtype, count_padding):
    x, options = noise((1, 35, 4, 70), dtype), {"count_padding": count_padding, "ceil_mode": True}
    assert_right_in_both_layouts(pool, x, 3, 2, 1, **options, targets=DEFAULT_TARGET)


@POOLS_BUT_ONE_SLOW
def test_every_width_and_count_of_channels(pool):
    for n in range(1, 75):
        assert_right(pool, noise((1, 2, 3, n), "float32"), 3, 2, 1)
        assert_right(pool, noise((1, 3, 4, n), "float32"), 3, 2, 1, channels_last=True)


@POOLS_BUT_ONE_SLOW
@pytest.mark.parametrize("dtype", mostly_slow(POOLED, "float16"))
def test_small_planes(pool, dtype):
    options = {"targets": two_targets(turn_of(pool, dtype))}
    for plane in (7, 7), (2, 3), (3, 13):
        assert_right_in_both_layouts(pool, noise((2, 37, *plane), dtype), "global", **options)
    assert_right_in_both_layouts(pool, noise((1, 37, 9, 5), dtype), (3, 5), 2, (1, 0), **options)


@pytest.mark.slow
@POOLS
@pytest.mark.parametrize("dtype", ["float32", "float64", "int8"])
def test_every_overlap_along_a_row(pool, dtype):
    x = noise((1, 2, 6, 150), dtype)
    windows = (2, 1), (4, 1), (7, 1), (5, 2), (8, 2), (5, 4), (11, 4)
    for turn, (size, stride) in enumerate(windows, turn_of(pool, dtype)):
        assert_right_in_both_layouts(pool, x, (2, size), (1, stride), 1, targets=two_targets(turn))


@POOLS_BUT_ONE_SLOW
@pytest.mark.parametrize("dtype", mostly_slow(POOLED, "float32"))
def test_large_windows(pool, dtype):
    x, targets = noise((1, 19, 40, 90), dtype), two_targets(turn_of(pool, dtype))
    assert_right_in_both_layouts(pool, x, "global", targets=targets)
    assert_right_in_both_layouts(pool, x, (17, 33), (9, 5), 4, ceil_mode=True, targets=targets)


@SUMS
@pytest.mark.parametrize(
    ("dtype", "value"),
    [("float32", 1.1), ("float64", 1.1), ("float16", 6e4), ("int16", -32768), ("uint8", 255)],
)
def test_the_error_does_not_grow_over_a_million_cells(pool, dtype, value):
    x = np.full((1, 2, 1000, 1001), value, dtype)
    x[0, 1, 0, 0] = 0 if x.dtype.kind != "f" else min(value * 2**24, np.finfo(dtype).max.item())
    assert_right_in_both_layouts(pool, x, "global", targets=DEFAULT_TARGET)


@SUMS
@pytest.mark.parametrize("dtype", mostly_slow(FLOATS, "float32"))
def test_nothing_overflows_or_underflows_on_the_way(pool, dtype):
    format, rng = FORMATS[dtype], np.random.default_rng(0)
    # Each channel keeps to a few binades, from the subnormals to the greatest values.
    bases = np.linspace(0, format.max_code - (4 << format.fraction_bits), SHAPE[1])
    codes = bases.astype(np.uint64)[:, None, None] + rng.integers(
        3 << format.fraction_bits, size=SHAPE, dtype=np.uint64
    )
    signs = rng.integers(2, size=SHAPE, dtype=np.uint64) * format.sign_bit
    x = reference.from_codes(codes | signs, dtype)
    assert_right_in_both_layouts(pool, x, 3, 2, 1)
    targets = two_targets(turn_of(pool, dtype))
    assert_right_in_both_layouts(pool, x, (4, 30), (1, 20), targets=targets)


@pytest.mark.parametrize("size", [2, "global"])
@pytest.mark.parametrize("cells", [[-0.0, -0.0], [-3.0, 3.0]])
def test_a_zero_sum_is_positive(cells, size):
    x = np.tile(np.float32(cells), (1, 35, 6, 35))
    y = assert_right_in_both_layouts(lw.avg_pool, x, size, targets=DEFAULT_TARGET)
    assert_same(np.zeros_like(y), y)


@SUMS
@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("dtype", mostly_slow(POOLED_INTEGERS, "int8"))
def test_integer_roundings_and_zero_points(pool, dtype, rounding):
    format = FORMATS[dtype]
    for zero in (format.lowest, format.highest, 3, format.lowest // 2):
        x = noise((2, 35, 3, 70), dtype, special=0.2)
        x[1] = (x[1] % 4 + min(zero, format.highest - 3)).astype(dtype)  # Ties and exact roots.
        options = {"rounding": rounding, "zero_point": zero, "targets": DEFAULT_TARGET}
        assert_right_in_both_layouts(pool, x, 2, 1, 1, **options)


@pytest.mark.parametrize("dtype", mostly_slow(["float16", "bfloat16"], "float16"))
def test_overlapping_maxima_rank_every_code(dtype):
    codes = np.arange(2**16, dtype="uint16")
    x = np.concatenate([codes, np.random.default_rng(0).permutation(codes), [0, 0x8000, 0x8000]])
    assert_right(lw.max_pool, x.astype("uint16").view(FORMATS[dtype].dtype), 2, 1, axes=(0,))


@pytest.mark.parametrize("rounding", mostly_slow(ROUNDINGS, "nearest_away"))
@pytest.mark.parametrize("cells", mostly_slow([15, 16, 17], 16))
def test_roots_of_bytes_that_are_nearest_to_a_boundary(cells, rounding):
    rng = np.random.default_rng(0)
    x = (rng.integers(12, 244, 300_000) + rng.integers(-12, 13, (cells, 300_000))).astype("uint8")
    halves = 2 * np.sqrt(np.mean(np.square(x, dtype=float), axis=0))
    x = x[:, np.argsort(abs(halves - halves.round()))[:1000]]
    assert_right(lw.l2_pool, x, cells, axes=(0,), rounding=rounding, targets=DEFAULT_TARGET)


@pytest.mark.parametrize("dtype", mostly_slow(POOLED, "float16", "uint8"))
def test_l2_without_the_mean_may_not_fit(dtype):
    x = noise((1, 35, 3, 70), dtype, special=0.1)
    assert_right_in_both_layouts(lw.l2_pool, x, 2, 1, 1, mean=False)


@pytest.mark.slow
@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_every_sum_that_nine_int16_cells_can_have(rounding):
    sums = np.arange(9 * -32768, 9 * 32767 + 1)
    x = ((sums + np.arange(9)[:, None]) // 9).astype(np.int16).reshape(1, 3, 3, -1)
    assert_right(lw.avg_pool, x, 3, channels_last=True, rounding=rounding)


ARM_FORMATS = [*(("int8", p) for p in range(1, 7)), *(("int16", p) for p in range(1, 15))]


@SUMS
@pytest.mark.parametrize("format", mostly_slow(ARM_FORMATS, ("int8", 4)), ids=str)
def test_arm_fixed_point(pool, format):
    dtype, p = format
    # Each channel has its own magnitude, from those that saturate at once to the least.
    x = noise(SHAPE, dtype)
    x >>= (np.arange(SHAPE[1]) % (8 * x.itemsize)).astype(dtype)[:, None, None]
    options = {"arithmetic": lw.ArmQ(fractional_bits=p), "ceil_mode": True}
    assert_right_in_both_layouts(pool, x, 3, 2, 1, **options, targets=two_targets(p))
    options |= {"count_padding": False, "targets": DEFAULT_TARGET}
    assert_right_in_both_layouts(pool, x, (2, 11), 1, 1, **options)
    every = reference.from_codes(np.arange(256**x.itemsize), dtype).reshape(1, 1, 2, -1)
    assert_right(pool, every, 1, **options)


@pytest.mark.parametrize(("dtype", "p", "greatest"), [("int8", 4, 127), ("int16", 9, 32767)])
def test_arm_l2_of_zeros_divides_by_zero(dtype, p, greatest):
    assert lw.l2_pool(np.zeros((1, 1, 2, 2), dtype), 2, arithmetic=lw.ArmQ(p)).item() == greatest


def test_arm_l2_is_negative_at_the_most_fractional_bits():
    """The constant wraps to -64. From 32, z goes to -18, 9 and -5, and 4096 / -5 saturates."""
    one = np.full((1, 1, 1, 1), 64, np.int8)
    assert lw.l2_pool(one, 1, arithmetic=lw.ArmQ(6)).item() == -128


def test_arm_fixed_point_is_not_a_true_mean():
    ones = [(np.full((1, 1, 3, 3), 2**p, np.int8), lw.ArmQ(p)) for p in range(1, 7)]
    assert [lw.avg_pool(x, 3, arithmetic=q).item() for x, q in ones] == [0, 0, 9, 16, 16, 14]


@pytest.mark.parametrize(("pool", "value"), [(lw.max_pool, np.nan), (lw.l2_pool, 3e38)])
def test_a_redone_channel_at_the_edge_of_a_threads_share(pool, value, set_threads):
    """Pixels of 642 channels differ in alignment, so their tiles could start apart."""
    set_threads(2)
    for channel in range(642):
        x = np.ones((2, 7, 7, 642), np.float32)
        x[:, 1::3, 3, channel] = value
        alone = pool(x[..., channel, None].copy(), 3, 1, channels_last=True)
        assert_same(alone, pool(x, 3, 1, channels_last=True)[..., channel, None], channel)


@pytest.mark.parametrize("side", mostly_slow([2, 7, 70], 2))
def test_float64_leaves_its_range_only_where_the_result_does(side):
    """Each plane is one window. The largest has a compensated sum."""
    values = np.array([1e308, -1.7e308, 1e-200, 5e-324, 1e-160, 3.0, 0.0, np.inf, 1e160])
    x = values.reshape(1, -1, 1, 1) * np.ones((side, side))
    for pool, expected in (lw.avg_pool, values), (lw.l2_pool, abs(values)):
        y = assert_right(pool, x, side, targets=DEFAULT_TARGET)
        np.testing.assert_allclose(y.ravel(), expected, rtol=2.0**-46)
    assert lw.sum_pool(np.array([1e308, 1e308, -1e308]), 3, axes=0) == 1e308

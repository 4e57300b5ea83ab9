"""`reduce_sum`: the exact sum rounded once, however it is computed."""

import math
import signal
import time
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import pytest
from ops.inputs import any_bits, noise
from ops.judge import DEFAULT_TARGET, assert_right, assert_same, mostly_slow
from ops.test_variants import EACH_TARGET, assert_operator
from platforms import needs

import lanewise as lw
from lanewise import reference
from lanewise.formats import FORMATS
from lanewise.kernels.descriptions import Reduce
from lanewise.kernels.exact_sum import exact_sum
from lanewise.kernels.reducer import SHORT_LENGTH, SUBTOTAL_LENGTH
from lanewise.kernels.wrappers import Flagged, OnLoad, OnStore, Wrapper
from lanewise.runtime.arrays import evaluate
from lanewise.testing.families.reduce import cancelling, near_tie

REAL = [name for name, format in FORMATS.items() if format.kind != "complex"]
FLOAT32 = FORMATS["float32"]


def right(x, **options):
    return assert_right(lw.reduce_sum, x, targets=DEFAULT_TARGET, **options)


def hard(shape, axis, dtype):
    """Sums that the fast pass cannot settle."""
    extents = [n for number, n in enumerate(shape) if number != axis]
    rows = cancelling(np.random.default_rng(0), (*extents, shape[axis]), FORMATS[dtype])
    return np.ascontiguousarray(np.moveaxis(rows, -1, axis))


def test_the_reference_agrees_with_fractions_and_fsum():
    for seed in range(20):
        x = noise(300, "float64", seed) * 2.0 ** np.random.default_rng(seed).integers(-1070, 900)
        assert reference.reduce_sum(x) == math.fsum(x) == float(sum(map(Fraction, x)))
    # Rounded to float64 first, this would be a tie, and would go down.
    assert reference.reduce_sum([1, 2**-24, 2**-99], dtype="float32") == 1 + 2**-23


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_special_sums(dtype):
    info = np.finfo(dtype)
    big, tiny, half = info.max, info.smallest_subnormal, info.eps / 2
    table = [
        ([big, big, -big, 0], big),
        ([big, big, big, 0], np.inf),
        ([-big, -big, np.inf, 0], np.inf),
        ([big, big, -big, -big], 0.0),
        ([big, tiny, -big, 0], tiny),
        ([1, half, 0, 0], 1),
        ([1, half, tiny, 0], 1 + info.eps),
        ([-1, -info.eps, -half, tiny], -1 - info.eps),
        ([big, big * half / 2, 0, 0], big),
        ([big, 2.0 ** (info.maxexp - info.nmant - 2), 0, 0], np.inf),
        ([big, 2.0 ** (info.maxexp - info.nmant - 2), -tiny, 0], big),
        ([-0.0] * 4, 0.0),
        ([np.inf, -np.inf, 1, 1], np.nan),
        ([np.nan, 1, 1, 1], np.nan),
    ]
    rows, sums = (np.array(column, dtype) for column in zip(*table, strict=True))
    assert_same(sums, right(rows, axis=1))
    assert_same(np.zeros(14, dtype), lw.reduce_sum(rows[:, :0], axis=1))


@pytest.mark.parametrize("dtype", mostly_slow(REAL, "int8"))
def test_every_type(dtype):
    x = any_bits((40, 300), dtype)
    if FORMATS[dtype].kind == "float":
        x[1:][~np.isfinite(reference.cast(x[1:], "float64"))] = 0
    right(x, axis=1)


@pytest.mark.parametrize(
    ("source", "result"),
    [
        pytest.param(*pair, marks=pytest.mark.slow)
        for pair in [
            ("float64", "float16"),
            ("float64", "float32"),
            ("float32", "float64"),
            ("float32", "bfloat16"),
            ("float32", "float8_e4m3fn"),
            ("int64", "float32"),
            ("uint64", "float64"),
            ("uint32", "float32"),
            ("int16", "uint8"),
        ]
    ],
)
def test_rounded_once_to_dtype(source, result):
    rows = [noise((30, 300), source)]
    if FORMATS[source].kind == "float":
        random = np.random.default_rng(1)
        rows += [hard((30, 300), 1, source)]
        rows += [near_tie(random, (30, 300), FORMATS[source], FORMATS[result])]
    right(np.concatenate(rows), axis=1, dtype=result)


@EACH_TARGET
@pytest.mark.parametrize("dtype", mostly_slow(["float32", "float64"], "float32"))
def test_doubt_is_settled_after_every_variant(target, dtype):
    x = hard((101, 21), 0, dtype)
    x[:, ::3] = noise((101, 7), dtype)
    assert_operator(target, lw.reduce_sum, x, axis=0)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_doubt_in_other_layouts(dtype):
    for shape, axis in [((37, 21), 1), ((2, 101, 3), 1), ((70_001,), 0)]:
        assert_operator(*DEFAULT_TARGET, lw.reduce_sum, hard(shape, axis, dtype), axis=axis)
    block = hard((3, 7 * 11), 1, dtype).reshape(3, 7, 11).transpose(1, 0, 2)
    right(block[::-1].astype(block.dtype.newbyteorder()), axis=(0, 2), keepdims=True)
    right(np.broadcast_to(hard((41,), 0, dtype), (13, 41)))
    right(block, axis=())


@pytest.mark.parametrize("dtype", mostly_slow(["float32", "float64"], "float32"))
def test_a_long_recount_is_cut_into_parts(dtype):
    x = hard((2, 600_001), 1, dtype)
    x[1, 2000:-2000] = noise(596_001, dtype)
    right(x, axis=1)


class Unchecked(Wrapper):
    tally = None


@pytest.mark.parametrize("dtype", mostly_slow(["float32", "float64"], "float32"))
def test_ties_zeros_and_nans_need_no_recount(dtype):
    format = FORMATS[dtype]
    x = np.random.default_rng(2).integers(-99, 99, (5, 4000)).astype(dtype)
    x[:2, :2] = 0
    x[:2, 2] -= x[:2].sum(1)
    x[1, :2] = 2 << format.fraction_bits, 1
    x[2, 7], x[3], x[4] = np.nan, noise(4000, dtype), hard((4000,), 0, dtype)
    _, flags = evaluate(Reduce(Unchecked(Flagged(exact_sum(format, format))), (1,)), [x])
    assert flags.tolist() == [0, 0, 0, 0, 1]


@dataclass(frozen=True)
class WithBound(Wrapper):
    """A subtotal's two halves, and the bound on their error."""

    length: int
    results = (FORMATS["float64"],) * 3

    def finish(self, state, counts):
        low = getattr(state, "low", state[0] * 0)
        return state[0], low, self.inner.error_bound(state, self.length)


@pytest.mark.parametrize("length", mostly_slow([SUBTOTAL_LENGTH, SHORT_LENGTH], SUBTOTAL_LENGTH))
@pytest.mark.parametrize("dtype", mostly_slow(["float64", "float32", "bfloat16"], "float32"))
def test_a_subtotal_bounds_its_error_and_knows_when_it_has_none(dtype, length):
    """Each column has large elements, one that is smaller by some binades, and maybe a zero."""
    format, gaps = FORMATS[dtype], np.arange(64).repeat(2)
    x = np.random.default_rng(0).uniform(1.9, 1.99, (length, gaps.size)) * 2.0**100
    x[-1] = -(1 + 2.0**-format.fraction_bits) * 2.0 ** (100 - gaps)
    x[0, ::2] = 0
    x = reference.cast(x, dtype)
    parts = evaluate(Reduce(WithBound(exact_sum(format, format).subtotal, length), (0,)), [x])
    errors = [
        abs(sum(map(Fraction, column.tolist())) - Fraction(high) - Fraction(low))
        for column, high, low, _ in zip(x.T.astype("f8"), *parts, strict=True)
    ]
    assert all(error <= bound for error, bound in zip(errors, parts[2], strict=True))
    assert any(errors) and not parts[2][:36].any()


@pytest.mark.parametrize("dtype", mostly_slow(["float32", "float64"], "float32"))
def test_a_recount_carries_before_a_digit_overflows(dtype):
    """Each column repeats a full significand at one place in a digit, and then cancels it."""
    x = np.ones((4201, 1), dtype) * (2 - np.finfo(dtype).eps) * 2 ** np.arange(40, dtype=dtype)
    x[2100:] *= -1
    x[::20], x[-1] = 2.0**-100, 2.0**-90
    right(x, axis=0)
    right(np.ascontiguousarray(x.T), axis=1)


@pytest.mark.parametrize("dtype", mostly_slow(["float32", "float64"]))
@pytest.mark.parametrize("length", [5, SHORT_LENGTH, SHORT_LENGTH + 1])
def test_adjacent_results_are_recounted_together(dtype, length):
    x, big = hard((length, 101), 0, dtype), np.finfo(dtype).max
    x[:, 10:80] = noise((length, 70), dtype)
    x[:3, 95:99] = np.transpose(
        [[big, big, -np.inf], [np.inf, 1, -np.inf], [np.nan] * 3, [big] * 3]
    )
    right(x, axis=0)
    right(np.ascontiguousarray(x.T), axis=1)


@pytest.mark.parametrize("dtype", mostly_slow(["float32", "float64", "bfloat16"], "float32"))
def test_a_recount_rounds_ties_at_every_place_in_a_digit(dtype):
    """Each column is a tie, or just beside one, between huge elements that cancel."""
    format = FORMATS[dtype]
    scale, last, beside, sign = np.stack(
        np.meshgrid(2.0 ** np.arange(-33, 33), [0, 1, -0.5], [-1, 0, 1], [-1, 1])
    ).reshape(4, -1)
    ulp, huge = 2.0**-format.fraction_bits, np.full(scale.size, format.max_value)
    small = [1 + last * ulp, np.where(last < 0, ulp / 4, ulp / 2), beside * 2.0**-90]
    x = reference.cast(np.stack([huge, *(sign * scale * each for each in small), -huge]), dtype)
    right(x, axis=0)
    right(np.ascontiguousarray(x.T), axis=1)


@EACH_TARGET
def test_what_a_subtotal_loses_is_recounted(target):
    """The large elements cancel within each subtotal, after they have swallowed a small one."""
    x = np.zeros((40, 128), "float32")
    x[9], x[10], x[11] = 2.0**60, noise(128, "float32"), -(2.0**60)
    for axis in None, 0:
        assert_operator(target, lw.reduce_sum, x, axis=axis)


def product(a, b):
    return a * b, a


def negated(total):
    return -total


def test_a_recount_keeps_the_bodies_on_load_and_store():
    x, signs = hard((3, 200), 1, "float32"), np.float32([[1], [-1], [2]])
    loading = OnLoad(exact_sum(FLOAT32, FLOAT32), product, written=(FLOAT32,))
    results = evaluate(Reduce(OnStore(loading, negated, (FLOAT32,)), (1,)), [x, signs])
    assert_same((x, -reference.reduce_sum(x * signs, 1)), results)


@pytest.mark.parametrize("dtype", mostly_slow(["float32", "float64"], "float32"))
def test_dask_chunks_change_nothing(dtype):
    da = pytest.importorskip("dask.array")
    x = hard((9, 700), 1, dtype)
    x[3, 5], x[4, 0], x[4, -1] = np.inf, np.inf, -np.inf
    lazy = da.from_array(x, (5, 130))
    assert_same(reference.reduce_sum(x, 1), lw.reduce_sum(lazy, 1).compute())


@pytest.mark.slow
def test_dask_splits_chunks_whose_tallies_would_be_huge():
    dask, da = pytest.importorskip("dask"), pytest.importorskip("dask.array")
    x = hard((9, 700), 0, "float64")
    lazy = da.from_array(x, (5, 130))
    with dask.config.set({"array.chunk-size": 12_000}):
        narrowed = lw.reduce_sum(lazy, 0, keepdims=True)
    assert max(narrowed.chunks[1]) < 130
    assert_same(reference.reduce_sum(x, 0, keepdims=True), narrowed.compute())
    assert lw.reduce_sum(lazy).compute() == reference.reduce_sum(x)


@pytest.mark.slow
@needs.posix("SIGALRM")
def test_ctrl_c_is_heard_in_a_recount():
    """The fast pass runs first, so the signal is sent once its time has gone by."""
    hard_row = hard((4096,), 0, "float32")
    easy, doubtful = (np.broadcast_to(row, (2**20, 4096)) for row in (hard_row * 0, hard_row))
    lw.plan(lw.reduce_sum, easy)
    start = time.monotonic()
    lw.reduce_sum(easy)
    fast_pass = time.monotonic() - start
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 1.5 * fast_pass)
        start = time.monotonic()
        with pytest.raises(KeyboardInterrupt):
            lw.reduce_sum(doubtful)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert time.monotonic() - start < 3 * fast_pass + 1


@pytest.mark.parametrize(
    ("x", "dtype", "message"),
    [
        ([1j], None, "must be real"),
        ([1.5], "int32", "must be a float type"),
        ([1], "bool", "an integer or a float type"),
        ([1.5], ">f4", "byte order"),
    ],
)
def test_bad_types_are_named(x, dtype, message):
    with pytest.raises(TypeError, match=message):
        lw.reduce_sum(x, dtype=dtype)

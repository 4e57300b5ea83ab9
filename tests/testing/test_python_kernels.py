"""Each broken Python kernel is caught and explained, and each right one passes."""

import sys

import numpy as np
import pytest
from testing import kernels as k
from testing.judging import BFLOAT16, HALF, WINDOW, assert_caught, assert_passed, findings, judge

FP8 = {"dtype": "float8_e4m3fn"}
PADDED = WINDOW | {"padding": 1}

# Windows ends an aborted process with an exception, and Wine with the status 3.
ABORTED = "" if sys.platform == "win32" else "signal 6"

BROKEN = [
    ("cast", "float32", k.bfloat16_truncating, BFLOAT16, "value", "truncates"),
    ("cast", "float32", k.bfloat16_ties_away, BFLOAT16, "value", "ties away from zero"),
    ("cast", "float32", k.bfloat16_losing_nan, BFLOAT16, "value", "drops NaN"),
    ("cast", "float64", k.half_through_single, HALF, "value", "rounds twice, through float32"),
    ("cast", "int64", k.half_flattened, HALF, "shape", "wrong shape"),
    ("cast", "float32", k.half_flushing, HALF, "value", "flushes subnormals"),
    ("cast", "float32", k.half_wrong_type, HALF, "type", "wrong type"),
    ("cast", "float32", k.half_not_returned, HALF, "type", "returned None"),
    ("cast", "float32", k.half_unwritten_tail, HALF, "unwritten", "never written"),
    ("cast", "float32", k.half_clearing_its_input, HALF, "changed input", "input x"),
    ("cast", "float32", k.half_cached_by_address, HALF, "stale", "old address"),
    ("cast", "float32", k.to_fp8, FP8, "value", "saturates"),
    ("cast", "float32", k.to_int8_unclamped, {"dtype": "int8"}, "value", "wraps"),
    ("reduce_max", "float32", k.largest_from_zero, {}, "value", "starts from 0"),
    ("reduce_max", "float32", k.largest_without_nan, {}, "value", "drops NaN"),
    ("reduce_max", "float32", k.largest_of_first_4096, {}, "value", "skips the tail"),
    ("reduce_max", "int8", k.largest_blind_in_one_lane, {}, "value", "no model"),
    ("reduce_max", "float32", k.largest_aborting_at_17, {}, "crash", ABORTED),
    ("prelu", "float32", k.prelu_identity, {}, "value", "returns its input"),
    ("prelu", "float32", k.prelu_by_comparison, {}, "value", "not the sign bit"),
    ("prelu", "float32", k.prelu_scaling_plus_zero, {}, "value", "tests x > 0"),
    ("prelu", "float32", k.prelu_as_maximum, {}, "value", "max(x, slope·x)"),
    ("prelu", "float32", k.prelu_first_slope, {}, "value", "first slope"),
    ("prelu", "float32", k.prelu_unclamped, {}, "value", "ignores the clamp"),
    ("prelu", "float32", k.prelu_wrong_after_row_4, {}, "value", "after the first 4 places"),
    ("prelu", "float32", k.prelu_wrong_past_32_channels, {}, "value", "after the first 32"),
    ("prelu", "float32", k.prelu_unsafe_in_place, {}, "value", "scales positive values"),
    ("max_pool", "float32", k.pool_from_lowest, WINDOW, "value", "lowest finite value"),
    ("max_pool", "float32", k.pool_padded_with_zeros, PADDED, "value", "pads with zeros"),
    ("max_pool", "float32", k.pool_wrong_past_32_channels, WINDOW, "value", "after the first 32"),
    ("avg_pool", "float32", k.mean_slightly_high, WINDOW, "value", "constant factor"),
    ("avg_pool", "float32", k.mean_backwards, WINDOW, "value", "overflows"),
    ("avg_pool", "float16", k.mean_in_half, WINDOW, "value", "own narrow type"),
    ("avg_pool", "int8", k.integer_mean_floored, WINDOW, "value", "rounds down"),
    (
        *("avg_pool", "float32", k.mean_counting_padding, PADDED | {"count_padding": False}),
        *("value", "counts the padding"),
    ),
    (
        *("avg_pool", "float32", k.mean_counting_overhang, WINDOW | {"ceil_mode": True}),
        *("value", "counts the ceil_mode overhang"),
    ),
    ("l2_pool", "float32", k.root_sum_square, WINDOW, "value", "does not divide"),
    ("poisson", "float32", k.sampler_normal_above_60, {}, "value", "quantiles"),
    ("poisson", "float32", k.sampler_one_percent_high, {}, "value", "standard errors"),
    ("poisson", "float32", k.sampler_in_single, {}, "value", "counts in the rate's type"),
    ("poisson", "float32", k.sampler_repeating_blocks, {}, "value", "independent draws"),
    ("poisson", "float32", k.sampler_accepting_nan, {}, "accepted", "nan"),
]

RIGHT = [
    ("cast", "float32", k.to_half, HALF),
    ("cast", "float64", k.to_half, HALF),
    ("cast", "float32", k.to_bfloat16, BFLOAT16),
    ("cast", "float32", k.to_fp8, FP8 | {"saturate": True}),
    ("reduce_max", "float32", k.largest, {}),
    ("reduce_max", "uint8", k.largest, {}),
    ("prelu", "float16", k.prelu, {}),
    ("max_pool", "float32", k.pool3x3, WINDOW),
    ("avg_pool", "float32", k.mean_in_double, WINDOW),
    ("avg_pool", "float32", k.mean_by_columns, WINDOW),
    ("avg_pool", "int8", k.integer_mean, WINDOW),
    ("l2_pool", "float32", k.root_mean_square, WINDOW),
    ("poisson", "float32", k.sampler, {}),
]


def named(rows):
    """The default run takes every cast, which is quick, and one in three of the others."""
    is_slow = [row[0] != "cast" and n % 3 for n, row in enumerate(rows)]
    return [
        pytest.param(*row, id=f"{row[2].__name__}-{row[1]}", marks=[pytest.mark.slow] * bool(slow))
        for row, slow in zip(rows, is_slow, strict=True)
    ]


@pytest.mark.parametrize(("operator", "dtype", "kernel", "fixed", "kind", "words"), named(BROKEN))
def test_broken_kernel_is_caught(operator, dtype, kernel, fixed, kind, words):
    assert_caught(judge(operator, kernel, fixed, dtype=dtype), kind, words)


@pytest.mark.parametrize(("operator", "dtype", "kernel", "fixed"), named(RIGHT))
def test_right_kernel_passes(operator, dtype, kernel, fixed):
    assert_passed(judge(operator, kernel, fixed, dtype=dtype))


@pytest.mark.parametrize(
    ("operator", "kernel", "fixed", "point"),
    [
        ("cast", k.half_flushing, HALF, "subnormals"),
        ("cast", k.to_int8_unclamped, {"dtype": "int8"}, "out-of-range"),
        pytest.param("reduce_max", k.largest_without_nan, {}, "nan", marks=pytest.mark.slow),
        pytest.param("prelu", k.prelu_by_comparison, {}, "signed-zero", marks=pytest.mark.slow),
        pytest.param("avg_pool", k.mean_backwards, WINDOW, "overflow", marks=pytest.mark.slow),
    ],
)
def test_the_suggested_waiver_excuses_the_fault(operator, kernel, fixed, point):
    assert findings(judge(operator, kernel, fixed))[-1].waiver == point
    waived = (point, "nan") if point == "out-of-range" else (point,)
    assert_passed(judge(operator, kernel, fixed, waived=waived))


@pytest.mark.slow
def test_a_waiver_excuses_nothing_else():
    everything_else = ("nan", "signed-zero", "subnormals", "out-of-range", "overflow")
    assert judge("cast", k.bfloat16_truncating, BFLOAT16, waived=everything_else).status == 1
    assert judge("cast", k.bfloat16_truncating, BFLOAT16, waived=("ulp=1",)).status == 0
    assert judge("cast", k.half_flushing, HALF, waived=("ulp=1",)).status == 1


def test_no_cause_is_named_that_the_passing_cases_refute():
    def passes_tiny_values(x, slope):
        return np.where(abs(x) < 1e-30, x, k.prelu(x, slope))

    said = findings(judge("prelu", passes_tiny_values, dtype="float32"))
    assert any("subnormals" in each.checks for each in said)
    assert not any("returns its input" in (each.cause or "") for each in said)


def test_an_overflow_that_is_clamped_is_not_called_a_dropped_nan():
    def clamps_below_500(x):
        return np.where(abs(x) < 500, k.to_fp8(x), x.astype(k.E4M3))

    (finding,) = findings(judge("cast", clamps_below_500, FP8, only="range"))
    assert finding.cause == "saturates some values"


def test_the_input_shrinks_to_the_size_where_the_fault_starts():
    (finding,) = findings(judge("reduce_max", k.largest_of_first_4096, only="large"))
    (x,) = finding.inputs
    assert x.shape == (4097,)
    assert [run.count for run in x.runs] == [4096, 1]
    assert finding.actual == "1.0 (0x3f800000)"


def test_a_hang_is_a_finding_and_the_run_goes_on():
    report = judge("reduce_max", k.largest_hanging_on_nan, timeout=1, dtype="float32")
    (finding,) = findings(report)
    assert (finding.kind, finding.checks) == ("hang", ["nan"])
    assert "nan" in [run.value for run in finding.inputs[0].runs]
    assert report.rows[0].checks["reuse"] == {"pass": 1}


@pytest.mark.slow
def test_a_built_in_axis_still_meets_special_values():
    def rows(x):
        return k.largest(x, 1)

    report = judge("reduce_max", rows, {"axis": 1})
    assert_passed(report)
    assert report.rows[0].checks["nan"]["pass"] > 10


def test_what_a_function_does_not_take_is_not_covered():
    def refuses_nan(x):
        if (x != x).any():
            raise NotImplementedError("no NaN")
        return k.largest(x)

    report = judge("reduce_max", refuses_nan, dtype="float32", waived=("nan",))
    assert report.status == 0
    assert set(report.rows[0].checks["nan"]) == {"not covered"}
    assert {"no NaN", "it takes no `axis`; if one is built in, --fix it"} < {
        *report.rows[0].not_covered
    }
    assert judge("reduce_max", refuses_nan, waived=("nan",), require_all=True).status == 1


@pytest.mark.slow
def test_like_judges_by_the_conventions_of_a_library():
    assert_passed(judge("cast", k.to_fp8, FP8, like="torch"))
    assert_caught(
        judge("avg_pool", k.mean_counting_padding, PADDED, like="litert"),
        "value",
        "counts the padding",
    )

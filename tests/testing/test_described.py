"""The ready-made operators pass sound kernels and catch faulty ones, and so does a user's own."""

import json

import numpy as np
import pytest
from testing import described_kernels as k
from testing.judging import assert_caught, assert_passed, findings, judge

from lanewise.testing import Operator, assert_conforms
from lanewise.testing.described.ready import READY_MADE
from lanewise.testing.reports import terminal

slow = pytest.mark.slow
MATRICES = {"a": ("m", "k"), "b": ("k", "n")}


def operator_of(kernel):
    return next(name for name in READY_MADE if kernel.__name__.startswith(name))


@pytest.mark.parametrize(
    ("kernel", "dtype"),
    [
        (k.exp_by_polynomial, "float32"),
        *(
            pytest.param(*row, marks=slow)
            for row in [
                (k.gelu_by_erf, "float32,float16,float64"),
                (k.softmax, "bfloat16,float64"),
                (k.softmax_by_polynomial, "float32"),
                (k.softmax_online, "float32"),
                (k.layer_norm, "float32,float16"),
                (k.layer_norm_by_welford, "float32"),
                (k.matmul, "float64"),
                (k.matmul_in_order, "float32"),
                (k.matmul_split, "float32"),
            ]
        ),
    ],
)
def test_a_sound_kernel_passes(kernel, dtype):
    assert_passed(judge(operator_of(kernel), kernel, dtype=dtype))


FAULTY = [
    (k.softmax_from_zero, "shifts", "starts its maximum from 0"),
    (k.softmax_skipping_the_tail, "dominant", "at large values"),
    (k.gelu_by_tanh, "sizes", "tanh approximation"),
    (k.exp_overflowing_early, "steps", "overflows"),
    (k.layer_norm_needing_weight_for_bias, "options", "ignores `bias`"),
    (k.softmax_with_a_finite_mask, "masks", "infinite inputs"),
    (k.matmul_misreading_a_transpose, "strides", "strides"),
    (k.softmax_failing_on_masks, "masks", "infinite inputs"),
    (k.softmax_online_from_infinity, "masks", "infinite inputs"),
    (k.softmax_narrow_in_long_rows, "precision", "as a narrower type does"),
    (k.softmax_missing_some_of_many_long_rows, "large", "after the first 32"),
    (k.softmax_wrong_at_odd_multiples_of_256, "large", "tile of 512"),
    (k.matmul_with_a_wrong_fast_path, "shapes", "skips the tail"),
    (k.softmax_on_axis_one, "shapes", "no model"),
    (k.exp_of_low_degree, "sizes", "no model"),
    (k.exp_with_short_logarithm, "rounding", "where |x| is above"),
    (k.exp_wrong_in_the_tail, "range", "tile of 8"),
    (k.gelu_cut_off, "negative", "and below -4."),
    (k.layer_norm_in_one_pass, "shifts", "E[x²] − E[x]²"),
    (k.layer_norm_unbiased, "reuse", "n - 1"),
    (k.layer_norm_narrow_in_long_rows, "precision", "rounds its inputs to float16"),
    (k.matmul_zero_from_six, "shapes", "gives 0 for every"),
    (k.matmul_in_bfloat16, "reuse", "rounds its inputs to bfloat16"),
    (k.matmul_narrow_in_long_sums, "precision", "TF32"),
    (k.matmul_dropping_a_late_term, "large", "skips the tail"),
]


@pytest.mark.parametrize(
    ("kernel", "check", "cause"),
    [pytest.param(*row, marks=[slow] * (number > 4)) for number, row in enumerate(FAULTY)],
)
def test_a_fault_is_one_finding(kernel, check, cause):
    report = judge(operator_of(kernel), kernel, only=check)
    assert_caught(report, "value", cause)
    assert len(findings(report)) == 1


@slow
def test_a_product_that_scales_its_old_output_by_zero_is_caught():
    def product(a, b, out):
        with np.errstate(all="ignore"):
            out[...] = a @ b + 0 * out
        return out

    assert_caught(judge("matmul", product, only="shapes"), "value", "old contents")


def test_a_result_that_the_next_call_overwrites_is_caught():
    workspaces = {}

    def exp(x):
        return np.exp(x, out=workspaces.setdefault(x.shape, np.empty(x.shape, x.dtype)))

    assert_caught(judge("exp", exp, only="reuse"), "type", "overwrote the result")


@slow
def test_a_cause_that_explains_every_fault_is_the_only_one():
    (finding,) = findings(judge("softmax", lambda x: k.softmax(x, top=0)))
    assert finding.cause == "does not subtract the maximum"


def test_a_cause_is_refuted_by_outputs_that_were_right():
    def softmax(x):
        return k.softmax(x, x.max(-1, keepdims=True, initial=-1e4))

    # On constant rows alone, it gives the very outputs of a maximum that starts from 0.
    (finding,) = findings(judge("softmax", softmax))
    assert "cancellation" in finding.checks and "from 0" not in finding.cause


def quantized(quotient, nearest=np.rint):
    return np.nan_to_num(nearest(quotient).clip(-128, 127)).astype(np.int8)


SCALE = np.float32(0.05)
QUANTIZE = Operator(
    "quantize", lambda x: quantized(x.astype(np.float32) / SCALE), result_dtype="int8"
)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=slow) for seed in range(1, 5))])
def test_the_steps_of_a_quantizer_are_found(seed):
    def wrong_at_one_tie(x):
        return np.where(x / SCALE == 100.5, np.int8(101), quantized(x / SCALE))

    kernels = [
        lambda x: quantized(x / SCALE, lambda q: np.trunc(q + np.copysign(0.5, q, dtype=float))),
        lambda x: quantized(x / SCALE, lambda q: np.floor(q.astype(float) + 0.5)),
        lambda x: quantized(x * (1 / SCALE)),
        wrong_at_one_tie,
        lambda x: quantized(x / SCALE),
    ]
    statuses = [judge(QUANTIZE, each, only="steps", seed=seed).status for each in kernels]
    assert statuses == [1, 1, 1, 1, 0]


@slow
def test_a_bound_may_follow_the_sum_of_magnitudes():
    def bound(a, b):
        return 1e-5 * (abs(a) @ abs(b))

    relative = Operator("product", np.matmul, shapes=MATRICES, rtol=1e-4)
    assert judge(relative, k.matmul, only="shapes").status == 1
    summed = Operator("product", np.matmul, shapes=MATRICES, bound=bound, domain=(-1e30, 1e30))
    assert judge(summed, k.matmul, only="shapes").status == 0
    assert judge(summed, k.matmul_zero_from_six, only="shapes").status == 1


def test_limits_hold_in_every_case_and_while_shrinking():
    def doubled(x):
        assert x.size in range(8, 65, 8)
        return x + x if x.size < 24 else x

    operator = Operator("twice", lambda x: 2 * x, limits={"n": range(8, 65, 8)})
    (finding,) = findings(judge(operator, doubled))
    assert (finding.kind, finding.inputs[0].shape) == ("value", (24,))
    assert_conforms(operator, doubled, limits={"n": range(8, 17, 8)}, only="sizes")


def test_a_case_of_ones_own_is_run():
    operator = Operator("twice", lambda x: 2 * x, cases=[[1, 1234.5]])
    report = judge(operator, lambda x: np.where(x == 1234.5, x, x + x), only="given")
    assert [run.value for run in findings(report)[0].inputs[0].runs] == ["1234.5"]


def test_a_kernel_for_matrices_is_not_blamed_for_other_ranks():
    report = judge("softmax", k.softmax_of_matrices, only="shapes", dtype="float32")
    assert (report.status, report.cases["not covered"]) == (0, 3)


def test_an_optional_array_never_goes_to_another_parameter():
    report = judge("layer_norm", k.layer_norm_without_parameters, only="options", dtype="float32")
    assert report.cases == {"pass": 1, "not covered": 1}
    assert list(report.rows[0].not_covered) == ["it takes no weight and bias"]


def test_the_report_says_what_was_tried():
    operator = Operator("third", lambda x: x / 3, ulps=4, domain=(-2, 50), limits={"n": 33})
    report = judge(operator, lambda x: x * np.float32(1 / 3), only="sizes")
    tried = json.loads(report.to_json())["rows"][0]["tried"]
    assert (tried["greatest_extents"], tried["tolerance"]) == ({"x": [33]}, "4 ulp")
    assert -2 <= tried["lowest"] < 0 and 8 < tried["highest"] <= 50
    assert "(1 ulp), 25% of what is allowed" in terminal.render(report)


@pytest.mark.parametrize(
    "arguments",
    [{"limits": {"m": 4}}, {"limits": {"n": 0}}, {"optional": ["x"]}, {"cases": {"odd": []}}],
)
def test_a_bad_description_is_refused(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        Operator("twice", np.negative, **arguments)

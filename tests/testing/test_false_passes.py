"""Status 0 means that the work was done and was right."""

from collections import Counter

import numpy as np
import pytest
from testing import described_kernels as described
from testing import kernels as k
from testing.judging import HALF, assert_caught, findings, judge

from lanewise.testing import Operator, assert_conforms
from lanewise.testing.reports import terminal

F32 = np.float32
slow = pytest.mark.slow
RELU = Operator("relu", lambda x: np.where(x < 0, 0, x))


def declining(is_declined, function=lambda x: np.where(x < 0, F32(0), x)):
    def kernel(x):
        if is_declined(x):
            raise NotImplementedError
        return function(x)

    return kernel


@pytest.mark.parametrize(
    ("is_declined", "check"),
    [(lambda x: (x < 0).any(), "sizes"), (lambda x: np.isnan(x).any(), "nan")],
)
def test_declining_values_is_wrong(is_declined, check):
    assert_caught(judge(RELU, declining(is_declined), only=check), "declined", "these values")


@slow
def test_an_error_on_some_values_does_not_decline_a_rank():
    def softmax(x):
        assert x.ndim < 3 or x.max() < 100
        return described.softmax(x)

    assert_caught(judge("softmax", softmax), "exception", "AssertionError")


def test_declining_most_sizes_is_no_pass_unless_they_were_limited():
    kernel = declining(lambda x: x.size % 16)
    report = judge(RELU, kernel, only="sizes")
    assert (report.status, report.rows[0].verdict) == (2, "not covered")
    assert "NOT JUDGED" in terminal.render(report)
    assert_conforms(RELU, kernel, limits={"n": range(16, 4096, 16)}, only="sizes")
    assert_conforms(RELU, kernel, waive="sizes", only="sizes")


def test_a_type_that_was_named_must_be_run():
    kernel = declining(lambda x: x.dtype != F32, k.to_half)
    assert judge("cast", kernel, HALF, dtype="float32", only="reuse").status == 0
    assert judge("cast", kernel, HALF, dtype="float32,float64", only="reuse").status == 2


@pytest.mark.parametrize(
    ("check", "least_size", "is_bad"),
    [
        ("reuse", 0, lambda count: count >= 4),
        ("reuse", 0, lambda count: count == 100),
        pytest.param("large", 2000, lambda count: count >= 6, marks=slow),
    ],
)
def test_garbage_from_a_later_identical_call_is_caught(check, least_size, is_bad):
    calls = Counter()

    def to_half(x):
        calls[x.tobytes()] += x.size > least_size
        return k.to_half(x + is_bad(calls[x.tobytes()]) * F32(1))

    assert_caught(judge("cast", to_half, HALF, only=check), "state", "state between calls")


@slow
@pytest.mark.parametrize("key", [lambda x: x[::50].tobytes(), lambda x: x.view("u4").sum()])
def test_a_cache_by_fingerprint_is_caught(key):
    cache = {}

    def to_half(x):
        return cache.setdefault((x.shape, key(x)), k.to_half(x)).copy()

    assert_caught(judge("cast", to_half, HALF, only="reuse"), "value", "state between calls")


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ("nchw", (0, 2, 3)),
        pytest.param("nchw", (2, 3), marks=slow),
        pytest.param("nhw", (0, 1), marks=slow),
    ],
)
def test_a_variance_that_cancels_is_caught_over_any_axes(shape, axes):
    def bound(x, exact):
        mean_error = 2e-6 * abs(x).mean(axes)
        return 1e-3 * exact + mean_error**2

    variance = Operator("var", lambda x: x.var(axes), shapes={"x": tuple(shape)}, bound=bound)
    narrow = variance.limited(dict.fromkeys(shape, 19))
    one_pass = judge(narrow, lambda x: (x * x).mean(axes) - x.mean(axes) ** 2, only="shifts")
    assert one_pass.status == 1 and findings(one_pass)[0].checks == ["shifts"]


@slow
def test_special_values_reach_the_path_for_long_arrays():
    def largest(x):
        return np.fmax.reduce(x, None) if x.size > 100_000 else k.largest(x)

    assert_caught(judge("reduce_max", largest, only="nan"), "value", "drops NaN")


@pytest.mark.parametrize(
    "tolerance",
    [{"atol": 10}, {"rtol": 1}, {"ulps": 2**40}, {"bound": lambda x: np.nan}],
)
def test_a_tolerance_that_passes_zeros_is_no_pass(tolerance):
    report = judge(Operator("half", lambda x: x / 2, **tolerance), lambda x: x / 2, only="sizes")
    assert report.status == 2
    assert "tolerance would pass zeros" in terminal.render(report)


@slow
def test_zeros_that_pass_only_at_great_lengths_are_no_pass():
    softmax = Operator("softmax", described.softmax, shapes={"x": ("m", "n")}, atol=0.01)
    report = judge(softmax, lambda x: described.softmax(x) * (x.shape[1] < 60_000), only="large")
    assert report.status == 2


def test_a_sampler_may_name_its_parameters_as_lanewise_does():
    def kernel(mean, std):
        shape = np.broadcast_shapes(mean.shape, std.shape)
        return (mean + std * np.random.default_rng().standard_normal(shape)).astype(mean.dtype)

    report = judge("normal", kernel, only="sizes")
    assert report.status == 0 and report.cases["pass"] > 50


def test_a_class_is_not_a_kernel():
    with pytest.raises(ValueError, match="is a class"):
        assert_conforms(RELU, type("Relu", (), {"__init__": lambda self, x: None}))


@slow
@pytest.mark.parametrize(
    ("padded", "words"),
    [(lambda n: -n % 8, "a multiple of 8"), (lambda n: 2 ** (n - 1).bit_length() - n, "a power")],
)
def test_a_variance_that_counts_the_padding_is_named(padded, words):
    def layer_norm(x):
        lanes = np.concatenate([x, np.zeros((*x.shape[:-1], padded(x.shape[-1])), F32)], -1)
        mean = x.mean(-1, keepdims=True)
        variance = ((lanes - mean) ** 2).sum(-1, keepdims=True) / F32(x.shape[-1])
        return described.normalized(x, mean, variance)

    causes = [each.cause for each in findings(judge("layer_norm", layer_norm, only="sizes"))]
    assert causes == [
        f"its variance counts the lanes that pad a row to {words}" + " of two" * ("power" in words)
    ]


def test_a_fault_is_shown_at_its_mildest_value():
    def gelu(x):
        return np.where(x >= F32(10.06), F32(np.nan), described.gelu_by_erf(x))

    (finding,) = findings(judge("gelu", gelu, only="range"))
    assert float(finding.inputs[0].runs[0].value) == pytest.approx(10.06, rel=1e-3)


def test_a_cast_that_loses_only_the_least_values_does_not_flush():
    def to_half(x):
        return k.to_half(np.where(abs(x) < 2.0**-24, x * 0, x))

    (finding,) = findings(judge("cast", to_half, HALF, only="subnormals"))
    assert "flush" not in (finding.cause or "") and finding.waiver is None

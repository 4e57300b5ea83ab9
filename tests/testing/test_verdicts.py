"""Faults that are easily missed, misnamed, or blamed on the wrong input."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided, sliding_window_view
from testing import kernels as k
from testing.judging import HALF, assert_caught, findings, judge

from lanewise.peers.arrays import KINDS, Kind
from lanewise.peers.function import UserFunction
from lanewise.testing.families import definitions_named
from lanewise.testing.session import CheckRequest, Session


def test_a_sampler_meets_rates_whose_exponential_is_one():
    def sampler(rate, seed):
        return k.sampler(rate, seed) - ((np.exp(-rate) == 1) & (rate > 0))

    assert_caught(judge("poisson", sampler, only="range"), "value", "-1")
    assert judge("poisson", k.sampler, only="range").status == 0


@pytest.mark.slow
def test_a_sampler_that_sticks_is_blamed_for_its_mean():
    def stuck(rate, seed):
        noise = k.sampler(np.minimum(rate, 745), seed)
        return np.where(rate > 745, noise, k.sampler(rate, seed))

    def wide(rate, seed):
        return 2 * k.sampler(rate / 2, seed)

    for sampler, named in ((stuck, "mean 74"), (wide, "variance / rate = ")):
        report = judge("poisson", sampler, only="distribution", waived=("rates-above=1000",))
        (finding,) = findings(report)
        assert finding.actual.startswith(named)


def test_a_start_from_the_least_normal_is_named_once():
    def largest(x):
        return k.largest(np.append(x, np.finfo(x.dtype).tiny))

    (finding,) = findings(judge("reduce_max", largest))
    assert "least positive normal" in finding.cause


@pytest.mark.slow
@pytest.mark.parametrize("fixed", [{}, {"size": (3, 3), "stride": (2, 1)}])
def test_swapped_strides_are_named_once(fixed):
    def pool(x, size, stride):
        if np.shape(size) != (2,) or x.ndim != 4:
            raise NotImplementedError
        cells = sliding_window_view(x, size, (2, 3))[:, :, :: stride[1], :: stride[0]]
        return k.largest(cells.reshape(*cells.shape[:4], -1), -1)

    (finding,) = findings(judge("max_pool", pool, fixed))
    assert finding.cause == "swaps the axes of `stride`"


def test_a_kernel_that_stays_broken_is_blamed_only_for_the_call_that_broke_it():
    errors = []

    def largest(x):
        errors.extend(["an illegal address"] * (x.size == 17))
        if errors:
            raise RuntimeError(errors[0])
        return k.largest(x)

    report = judge("reduce_max", largest, only="sizes")
    (finding,) = findings(report)
    assert finding.inputs[0].shape == (17,)
    assert report.cases["wrong"] <= 3  # Each length is tried with its maximum in three places.


@pytest.mark.parametrize("extra", [0, 1])
def test_a_write_past_an_output_on_a_device_is_seen(monkeypatch, extra):
    def to_half(x, out):
        as_strided(out, (out.size + extra,))[...] = 0
        out[...] = x

    # Like a device, this kind of array is a copy that no guard page protects.
    monkeypatch.setitem(KINDS, "copies", Kind("numpy", np.array, np.array))
    request = CheckRequest(definitions_named(["cast"]), fixed=HALF, only="reuse")
    report = Session(request).run([UserFunction(to_half, "to_half", HALF, "copies")])
    assert [each.message.partition(",")[0] for each in findings(report)] == [
        "wrote outside out"
    ] * extra

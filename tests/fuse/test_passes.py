"""What joins what, and passes that run tile by tile."""

import re
import threading
import tracemalloc

import numpy as np
import pytest
from fuse.camera import exposure, frame
from fuse.programs import assert_fuses
from ops.conftest import set_threads  # noqa: F401
from ops.inputs import noise
from ops.judge import assert_same, mostly_slow

import lanewise as lw
from lanewise.kernels.planner.pipeline import PipelineConfig, PipelineSchedule


def test_the_camera_crosses_memory_once(set_threads):  # noqa: F811
    photons, dark = exposure((601, 1031))
    expected = frame.__wrapped__(photons, dark, 1.5, 7)
    for threads in 1, 3:
        set_threads(threads)
        assert_same(expected, frame(photons, dark, 1.5, 7))
    tracemalloc.start()
    y = frame(photons, dark, 2.5, 8)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < y.nbytes + 3 * 2**18  # One tile for each thread.

    # The last row is in no window, and the tiles before it would have been written by then.
    photons[600, 5] = -100
    y[:] = 0
    with pytest.raises(ValueError, match=r"rate\[600, 5\] is -7"):
        frame(photons, dark, 1.5, 7, out=y)
    assert not y.any()
    assert len(lw.plan(frame, photons, dark, 1.5, 7).passes) == 1


def tiled_noise(x, slope):
    tile = lw.Tile((1, 0, 2, 3, 4), (9, 2, 9, 40, 99))
    return lw.normal(x * 2, samples=2, seed=3, offset=2**63, tile=tile, dtype="float64") > 0


JOINS = {
    "prelu, max_pool, cast": (
        lambda x, slope: lw.cast(lw.max_pool(lw.prelu(x, slope, axis=1), 3, 2, 1), "float16")
    ),
    "multiply, reduce_sum, sqrt": lambda x, slope: np.sqrt(lw.reduce_sum(x * x, (1, 3))),
    "multiply | prelu": lambda x, slope: lw.prelu(x, slope * 2, axis=1),
    "reduce_max | subtract, reduce_min": (
        lambda x, slope: lw.reduce_min(x - lw.reduce_max(x, 0, keepdims=True), 3)
    ),
    "floor_divide | avg_pool, add": lambda x, slope: lw.avg_pool(x // 0.3, (2, 5), (1, 2)) + 1,
    "max_pool | avg_pool": lambda x, slope: lw.avg_pool(lw.max_pool(x, 2), 3, 1, "same"),
    "max_pool | add": lambda x, slope: np.add(*lw.max_pool(x, 2, return_indices=True)),
    "multiply; quantize; dequantize": lambda x, slope: lw.dequantize(lw.quantize(x * 2, "nvfp4")),
    "multiply | normal | greater": tiled_noise,
    "avg_pool | reduce_max | divide": (
        lambda x, slope: (y := lw.avg_pool(x, 2)) / lw.reduce_max(y, -1, keepdims=True)
    ),
}


@pytest.mark.parametrize("passes", mostly_slow(JOINS, "prelu, max_pool, cast"))
def test_what_joins(passes, monkeypatch):
    monkeypatch.setattr(PipelineSchedule, "choose", lambda self: PipelineConfig(4096))
    arrays = noise((2, 5, 31, 90), "float32"), noise(5, "float32")
    fused = assert_fuses(JOINS[passes], *arrays)
    found = "; ".join(each.partition(" (")[0] for each in lw.plan(fused, *arrays).passes)
    assert found == passes


@pytest.mark.slow
def test_tuning_keeps_the_bits():
    function = lw.fuse(lambda x: lw.max_pool(x // 3, 2, 1))
    x = noise((1, 9, 100, 100), "int16")
    assert_same(function.__wrapped__(x), lw.plan(function, x, tune=True)(x))


def layer_norm(x, weight):
    centred = x - lw.reduce_sum(x, -1, keepdims=True) / x.shape[-1]
    variance = lw.reduce_sum(centred * centred, -1, keepdims=True) / x.shape[-1]
    return centred / np.sqrt(variance + 1e-5) * weight + weight


def quantized_rms_norm(x, weight):
    scale = np.sqrt(lw.reduce_sum(x * x, -1, keepdims=True) / x.shape[-1] + 1e-6)
    return lw.dequantize(lw.quantize(x / scale * weight, "mxfp4"))


def softmax(x, weight):
    raised = np.exp(x - lw.reduce_max(x, -1, keepdims=True))
    return raised / lw.reduce_sum(raised, -1, keepdims=True)


def padded_pool(x, weight):
    return np.tanh(lw.avg_pool(np.exp(x), 3, 1, 1, axes=(0, 1))) * x


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (layer_norm, (4096, 1024)),
        (quantized_rms_norm, (1024, 4096)),
        (softmax, (256, 128256)),
        (padded_pool, (2047, 2048)),
    ],
)
def test_one_pass_with_the_shipped_tuning(function, shape):
    fused, specs = lw.fuse(function), [lw.Spec(each, "float32") for each in (shape, shape[-1:])]
    assert len(lw.plan(fused, *specs).passes) == 1
    x = noise((max(2**19 // shape[-1], 9), shape[-1]), "float32", special=0)
    y = fused(x, x[0])
    assert len(lw.plan(fused, x, x[0]).passes) == 1
    # So few rows need no tiles. A pooling reads one more row, which is left out of the comparison.
    assert_same(fused(x[:3], x[0])[:2], y[:2])
    assert_same(fused(x[-3:], x[0])[1:], y[-2:])


def test_a_loop_with_a_reduction_in_each_step_is_planned_in_linear_work():
    def relax(x):
        for _ in range(100):
            x = x * 0.5 + x / lw.reduce_max(abs(x))
        return x

    x = noise(1000, "float32", special=0)
    plan = lw.plan(assert_fuses(relax, x), x)
    assert sum(len(each.split(", ")) for each in plan.passes) <= 3 * 500
    assert len(re.findall("^define ", plan.ir(), re.MULTILINE)) <= 12


def test_two_samplers_run_on_a_small_stack():
    function = lw.fuse(lambda x: lw.poisson(lw.poisson(x, seed=1) * 2.0, seed=2))
    x, found = np.full((600, 700), 5.0), []
    expected = function(x)
    threading.stack_size(256 << 10)
    try:
        thread = threading.Thread(target=lambda: found.append(function(x)))
        thread.start()
    finally:
        threading.stack_size(0)
    thread.join()
    assert_same(expected, found[0])

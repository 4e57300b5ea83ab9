"""The channels of a pixel, which one kernel takes side by side."""

import numpy as np
import pytest
from fuse.programs import assert_fuses, assert_obeys
from ops.inputs import any_bits, noise, specials
from ops.judge import CPU_TARGETS, assert_same, mostly_slow
from ops.test_guard_pages import guarded

import lanewise as lw
from lanewise import reference
from lanewise.kernels.planner.pipeline import PipelineConfig, PipelineSchedule


def unit_vectors(v):
    length = np.linalg.norm(v, axis=-1, keepdims=True)
    return v / length, length[..., 0]


def less_the_brightest(pixels):
    return pixels - pixels.max(axis=-1, keepdims=True)


def test_a_function_of_each_pixel_is_one_kernel():
    v = noise((500, 3), "float64")
    (only,) = lw.plan(assert_obeys(unit_vectors, v), v).passes
    assert "|" not in only


def test_heavy_steps_on_channels_are_cut_into_short_kernels():
    def drifted(p):
        for _ in range(8):
            p = p + np.sin(p) * np.exp(-(p * p).sum(axis=-1, keepdims=True))
        return p

    kernels = "|".join(lw.plan(lw.fuse(drifted), noise((500, 3), "float32")).passes).split("|")
    assert max(kernel.count("sin") for kernel in kernels) <= 4


@pytest.mark.parametrize("channels", mostly_slow([2, 3, 4], 3))
@pytest.mark.parametrize("dtype", mostly_slow(["uint8", "int16", ">i2", "float32", ">f8"], "uint8"))
def test_channels_stay_within_their_array(dtype, channels):
    for number, pixels in enumerate([64, 67, 257, 1100]):
        x = noise((pixels, channels), np.dtype(dtype).name).astype(dtype)
        with lw.use_target(CPU_TARGETS[-1 - number % len(CPU_TARGETS)]):
            for at_end in False, True:
                given = guarded(x, at_end)
                out = guarded(np.zeros_like(less_the_brightest(x)), at_end)
                assert_same(less_the_brightest(x), lw.fuse(less_the_brightest)(given, out=out))


def test_a_result_by_channels_has_the_order_of_the_input():
    planes = noise((3, 20, 30), "float32")
    for x in planes.transpose(1, 2, 0), np.asfortranarray(planes.T), planes.T.copy():
        assert assert_fuses(less_the_brightest, x)(x).strides == x.strides


@pytest.mark.slow
def test_slices_that_only_look_interleaved():
    x = noise(1000, "float32")
    assert_fuses(lambda x: x[:-2:2] * x[1:-1:2] - x[2::2], x)
    assert_fuses(lambda a, b: a - b, x[:-1:2], x[1::2])
    assert_fuses(lambda x: x[:4, :, 0] - x[::2, :, 1], noise((8, 100, 2), "int16"))
    assert_fuses(lambda x: np.stack([np.floor(x), x * 2, x * 2], axis=-1), x)


def hard_sums(length, dtype):
    """Terms of every size, terms that cancel but for one, ties, overflows and special values."""
    terms = any_bits((length, 1200), dtype, seed=length)
    terms[1, :600] = -terms[0, :600]
    terms[:, 300:600:3] = noise((length, 100), dtype)
    eps = np.finfo(dtype).eps
    terms[:, :4] = 0
    terms[:3, 0], terms[:3, 1] = (1, eps / 2, eps**3), (1, eps / 2, -(eps**3))
    terms[:3, 2], terms[:, 3] = np.finfo(dtype).max * np.array([1, 1, -1]), -0.0
    terms[:, 4:200] = np.random.default_rng(0).choice(specials(dtype), (length, 196))
    return terms


@pytest.mark.parametrize("length", mostly_slow([3, 4, 16], 3))
@pytest.mark.parametrize("dtype", mostly_slow(["float16", "float32", "float64"], "float64"))
def test_a_sum_of_a_few_is_exact(dtype, length):
    terms, total = hard_sums(length, dtype), lw.fuse(lambda x: x.sum(axis=0))
    expected = reference.reduce_sum(terms, 0)
    for target in {CPU_TARGETS[0], CPU_TARGETS[-1]}:
        with lw.use_target(target):
            assert_same(expected, total(terms), target)


def test_colours_from_a_palette():
    palette, paint = any_bits((7, 3), "uint8"), lw.fuse(lambda palette, i: palette[i])
    indices = np.random.default_rng(0).integers(-7, 7, (20, 30))
    assert_same(palette[indices], paint(palette, indices))
    indices[19, 29] = 7
    with pytest.raises(IndexError, match="out of range"):
        paint(palette, indices)


@pytest.mark.parametrize("dtype", mostly_slow(["float32", ">f4"], "float32"))
def test_an_inner_tile_reads_a_joined_array_from_its_source(dtype, monkeypatch):
    def smoothed(x):
        padded = np.concatenate([x[-1:], x, x[:1]])
        return padded[:-2] + padded[2:] * x

    monkeypatch.setattr(PipelineSchedule, "choose", lambda self: PipelineConfig(4096))
    x = noise(9000, "float32").astype(dtype)
    for given in x, x[::-2]:
        assert_fuses(smoothed, given)

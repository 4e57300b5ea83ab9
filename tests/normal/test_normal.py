"""`normal`: its accuracy, its addressing, and the ways that it can be called."""

from dataclasses import dataclass

import mpmath as mp
import numpy as np
import pytest
from ops.judge import CPU_TARGETS, DEFAULT_TARGET, assert_same, mostly_slow
from ops.test_variants import EACH_TARGET, assert_every_config

import lanewise as lw
from lanewise import reference
from lanewise.formats import FORMATS
from lanewise.kernels.descriptions import Map
from lanewise.kernels.sampling.continuous import central_quantile, is_in_tail, tail_quantile
from lanewise.lang import U32, Type, where
from lanewise.reference.sampling import TOLERANCE, normal_quantile
from lanewise.runtime.arrays import evaluate, input_views

EACH_TYPE = pytest.mark.parametrize("dtype", ["float32", "float64"])
MEANS = np.random.default_rng(0).uniform(-50, 50, (37, 90)).astype("float32")


@dataclass(frozen=True)
class Quantile:
    """z for given bits of u, which reaches tails that no seed would."""

    type: Type

    def __call__(self, bits):
        words = (bits >> 32).to(U32), bits.to(U32)
        central = central_quantile(self.type, *words[: self.type.size // 4])
        return where(is_in_tail(words[0]), tail_quantile(self.type, *words), central)


def uniforms(count):
    """As many in each binade of both tails, and those at the ends and at the change of method."""
    random = np.random.default_rng(1)
    bits = random.integers(2**64, size=count, dtype="uint64")
    scaled = bits >> random.integers(64, size=count, dtype="uint64")
    edges = np.uint64([0, 1, 2**32, 2**50 - 1, 2**50, 2**50 + 2**32 - 1, 2**63 - 1])
    return np.concatenate([edges, ~edges, bits, scaled, ~scaled])


@EACH_TYPE
@pytest.mark.parametrize("count", mostly_slow([20_000, 1_000_000], 20_000))
def test_z_is_the_quantile(dtype, count):
    bits, format = uniforms(count), FORMATS[dtype]
    z, exact = (
        evaluate(Map(Quantile(Type("float", 8 * format.size)), (format,)), [bits]),
        normal_quantile(bits),
    )
    share = (abs(z - exact) / np.maximum(1, abs(exact))).max() / TOLERANCE[dtype]
    print(f"{dtype} uses {share:.2f} of its tolerance")
    assert share < 0.75  # The rest is for the reference's own error, and for draws not tried.


def test_the_reference_agrees_with_mpmath():
    bits = uniforms(20)
    with mp.workdps(50):
        for word, z in zip(bits.tolist(), normal_quantile(bits).tolist(), strict=True):
            exact = mp.sqrt(2) * mp.erfinv(mp.mpf(2 * word + 1) / 2**64 - 1)
            assert abs(z - exact) < 2**-51 * max(1, abs(z))


def test_the_uniform_has_counters_of_its_own():
    high, low = (reference.philox((5, 0, half, 3), (9, 0)).tolist() for half in (2, 3))
    expected = normal_quantile(np.uint64([(a << 32) + b for a, b in zip(high, low, strict=True)]))
    z = lw.normal(samples=4, seed=9, stream=3, offset=20, dtype="float64")
    assert abs(z - expected).max() < 1e-14


@EACH_TARGET
@pytest.mark.parametrize("dtype", mostly_slow(["float32", "float64"], "float32"))
def test_every_variant_gives_the_same_bits(target, dtype):
    mean, std = np.resize(MEANS, 40_003), np.array(2.5)
    with lw.use_target(*DEFAULT_TARGET):
        y = lw.normal(mean, std, seed=5, offset=2, dtype=dtype)
    assert reference.normal_accepts(y, mean, std, seed=5, offset=2, dtype=dtype).all()
    assert (abs(y - mean) > 2.5 * 3.85).any(), "some draws must be in the far tails"
    layouts = [view.layout for view in input_views([mean, std], ["mean", "std"])]
    description = lw.normal.declaration.describe(layouts, dtype=dtype)
    variants = assert_every_config(target, description, [mean, std], y, words=(5, 0, 2))
    assert variants == {"scattered", "consecutive"}


@pytest.mark.parametrize("target", mostly_slow(CPU_TARGETS, *DEFAULT_TARGET))
def test_layouts_change_no_draw(target):
    z, std = lw.normal(samples=MEANS.shape, seed=3), np.arange(90, dtype=">i2")
    whole = MEANS + std.astype("float32") * z
    with lw.use_target(target):
        assert_same(whole, lw.normal(np.asfortranarray(MEANS), std, seed=3))
        tile = lw.Tile((5, 7), MEANS.shape)
        assert_same(whole[5:30, 7:], lw.normal(MEANS[5:30, 7:], std[7:], seed=3, tile=tile))
        in_place = MEANS.copy()
        assert lw.normal(in_place, std, seed=3, out=in_place) is in_place
        assert_same(whole, in_place)


@pytest.mark.parametrize(
    ("mean", "std", "dtype"),
    [
        (1.5, 2, "float32"),
        (np.ones(3, "float32"), 0.1, "float32"),
        (np.ones(3, "uint16"), np.float16(2), "float32"),
        (np.ones(3), 0.1, "float64"),
        (np.ones(3, "float32"), np.array(0.1), "float64"),
        (np.float64(1), 2, "float64"),
        (0, np.ones(3, "int32"), "float64"),
        ([1, 2], 1, "float64"),
    ],
)
def test_a_result_is_as_wide_as_its_parameters_need(mean, std, dtype):
    assert lw.plan(lw.normal, mean, std).output.dtype == dtype
    expected = lw.normal(mean, std, seed=1, dtype=dtype)
    assert_same(expected, lw.normal(mean, std, seed=1))
    assert reference.normal_accepts(expected, mean, std, seed=1).all()


def test_large_means_keep_their_noise():
    means = np.full(10_000, 2.0**26)
    for draw in lw.normal, lw.fuse(lambda x, std, seed: lw.normal(x, std, seed=seed)):
        assert draw(means, 1, seed=1).std() == pytest.approx(1, abs=0.03)
        assert draw(means.astype("float32"), 1.0, seed=1).dtype == "float32"


def test_numbers_plans_and_empty_results():
    z = lw.normal(samples=9, seed=3, stream=2)
    assert_same(
        np.float32(0.1) + np.float32(-3.0) * z, lw.normal(0.1, -3, samples=9, seed=3, stream=2)
    )
    assert_same(z, lw.plan(lw.normal, samples=9)(0, 1, seed=3, stream=2))
    assert lw.normal(np.zeros((0, 3))).shape == (0, 3)
    assert not np.array_equal(lw.normal(samples=9), lw.normal(samples=9))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"std": 1j}, TypeError, "std has type complex128"),
        ({"dtype": "float16"}, TypeError, "float32 or float64"),
        ({"mean": [1, 2], "std": [1, 2, 3]}, ValueError, "do not broadcast"),
        ({"samples": 2, "offset": 2**64 - 1}, ValueError, "offset"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        lw.normal(**arguments)


@pytest.mark.slow
def test_dask_chunks_change_no_draw():
    da = pytest.importorskip("dask.array")
    lazy = da.from_array(MEANS, (20, 64))
    assert_same(lw.normal(MEANS, 2.5, seed=4), lw.normal(lazy, 2.5, seed=4).compute())
    assert_same(
        lw.normal(1, MEANS, samples=2, seed=4), lw.normal(1, lazy, samples=2, seed=4).compute()
    )


@pytest.mark.slow
def test_std_decides_the_library_when_the_mean_is_a_number():
    torch, xarray = pytest.importorskip("torch"), pytest.importorskip("xarray")
    compiled = torch.compile(lambda x: lw.normal(x, 0.5, seed=1), backend="eager", fullgraph=True)
    assert all(compiled(torch.ones(3, dtype=x)).dtype == x for x in (torch.float32, torch.float64))
    expected, tensor = lw.normal(0, MEANS, seed=4), torch.from_numpy(MEANS)
    assert_same(expected, lw.normal(std=tensor, seed=4).numpy())
    assert_same(expected, lw.plan(lw.normal, 0, tensor, seed=4)(0, tensor).numpy())
    assert lw.normal(std=xarray.DataArray(MEANS, dims=("y", "x"))).dims == ("y", "x")


def test_normal_and_poisson_are_independent():
    counts = lw.poisson(1000, samples=2**16, seed=1)
    assert abs(np.corrcoef(counts, lw.normal(samples=2**16, seed=1))[0, 1]) < 5 / 2**8

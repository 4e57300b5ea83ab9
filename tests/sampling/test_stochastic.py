"""Stochastic rounding: its bits, its lack of bias, and its place in a fused function."""

import ctypes
import subprocess
import sys

import numpy as np
import pytest
from ml_dtypes import bfloat16
from ops.judge import DEFAULT_TARGET, assert_same, mostly_slow
from poisson.probe import TARGETS, on

import lanewise as lw
from lanewise import reference
from lanewise.export import export
from lanewise.formats import FORMATS
from lanewise.peers.base import Call
from lanewise.testing.definition.cases import Audience
from lanewise.testing.families import DEFINITIONS
from lanewise.testing.families.cast import by_check

REAL = [name for name, format in FORMATS.items() if format.kind not in ("bool", "complex")]
MAIN = ["float32 bfloat16", "float32 float8_e4m3fn", "float64 int32", "int64 float32"]
OTHERS = [
    *("float64 float32", "float64 bfloat16", "float64 uint64", "float64 float8_e5m2fnuz"),
    *("bfloat16 float16", "float16 bfloat16", "float16 float8_e5m2", "bfloat16 int8"),
    *("uint64 float64", "int16 bfloat16", "uint8 float4_e2m1fn", "bool int8"),
]
PAIRS = list(dict.fromkeys([*MAIN, *(f"float32 {target}" for target in REAL), *OTHERS]))
X = np.random.default_rng(0).normal(size=(40, 301)).astype("float32")


def rounded(x, dtype, seed=1, **options):
    return lw.cast(x, dtype, rounding="stochastic", seed=seed, **options)


def assert_defined(pair, **options):
    source, target = (FORMATS[name] for name in pair.split())
    random = np.random.default_rng(1)
    codes = random.integers(
        2 if source.kind == "bool" else 256, size=8000 * source.size, dtype="u1"
    )
    hard = [x[:2000] for _, x in by_check(random, source, target)]
    x = np.concatenate([*hard, codes.view(source.dtype), reference.cast(X.ravel() * 9, source)])
    expected = reference.cast(x, target, rounding="stochastic", seed=1, offset=3, **options)
    assert_same(expected, rounded(x, target.dtype, offset=3, **options), pair, x)


@pytest.mark.parametrize("pair", mostly_slow(PAIRS, *MAIN))
@pytest.mark.filterwarnings("ignore:invalid value")
def test_pairs_of_types(pair):
    assert_defined(pair)


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.filterwarnings("ignore:invalid value")
def test_every_target_and_saturation(target):
    with on(target):
        for pair in MAIN:
            assert_defined(pair, saturate=True)


@pytest.mark.parametrize(
    ("value", "dtype", "lower", "upper"),
    [
        (np.float32(1 + 2**-10), "bfloat16", 1, 1 + 2**-7),
        (np.float32(-(2**-11)), "float8_e4m3fn", -(2**-9), 0),
        (np.float64(-7.3), "int32", -8, -7),
        (np.int64(2**60 + 2**35), "float32", 2**60, 2**60 + 2**37),
    ],
)
def test_each_neighbour_is_picked_in_proportion_to_nearness(value, dtype, lower, upper):
    y = rounded(np.full(100_000, value), dtype).astype("float64")
    assert set(y) == {lower, upper}
    assert (y == upper).mean() == pytest.approx((value.item() - lower) / (upper - lower), abs=0.006)


@pytest.mark.parametrize("target", TARGETS)
def test_half_words_at_every_phase_and_in_any_order(target):
    for x, offset in (
        (X.T, 1),
        *((X[0, :length], offset) for length in (3, 301) for offset in range(9)),
    ):
        expected = reference.cast(x, "bfloat16", rounding="stochastic", seed=1, offset=offset)
        with on(target):
            assert_same(expected, rounded(x, "bfloat16", offset=offset))


def test_seeds_tiles_and_plans():
    whole, tile = rounded(X, "bfloat16"), lw.Tile((3, 7), X.shape)
    assert_same(whole[3:, 7:99], rounded(X[3:, 7:99], "bfloat16", tile=tile))
    plan = lw.plan(lw.cast, X, "bfloat16", rounding="stochastic")
    assert_same(whole, plan(X, seed=1))
    assert (plan(X) != plan(X)).any()
    assert (rounded(X, "bfloat16", stream=1) != whole).any()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dtype": "int8", "seed": 1}, ValueError, "only for rounding='stochastic'"),
        ({"dtype": "bool", "rounding": "stochastic"}, TypeError, "float or integer"),
        ({"dtype": "int8", "rounding": "stochastic", "truncate": True}, ValueError, "truncate"),
        ({"dtype": "int8", "rounding": "random"}, ValueError, "'stochastic'"),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    with pytest.raises(error, match=message):
        lw.cast(X, **options)


def momentum_step(weight, momentum, gradient, seed):
    momentum = momentum.astype("float32") * 0.9 + gradient
    weight = weight.astype("float32") - momentum * 1e-3
    return rounded(weight, "bfloat16", seed), rounded(momentum, "bfloat16", seed, stream=1)


def test_an_optimiser_step_is_one_elementwise_kernel():
    given, fused = (X.astype(bfloat16), X[::-1].astype(bfloat16), X, 5), lw.fuse(momentum_step)
    assert_same(momentum_step(*given), fused(*given))
    *words, elementwise = lw.plan(fused, *given).passes
    assert words == ["random words"] * 2
    assert elementwise.endswith("subtract, cast, cast")


def test_two_casts_do_not_share_their_noise_by_accident():
    with pytest.raises(TypeError, match="would repeat the noise"):
        lw.fuse(lambda x: (rounded(x, "bfloat16"), rounded(x + 1, "bfloat16")))(X)


@pytest.mark.slow
def test_other_libraries_get_the_same_bits():
    da, xr, torch = map(pytest.importorskip, ("dask.array", "xarray", "torch"))
    expected = rounded(X * 2, "float16")
    for function in (
        lambda x: rounded(x * 2, "float16"),
        lw.fuse(lambda x: rounded(x * 2, "float16")),
    ):
        assert_same(expected, function(da.from_array(X, (7, 100))).compute())
        assert function(xr.DataArray(X, dims=("y", "x"))).dims == ("y", "x")
        compiled = torch.compile(function, backend="eager", fullgraph=True)
        assert_same(expected, compiled(torch.from_numpy(X)).numpy())


def test_check_takes_any_fair_rounding_and_no_other():
    call = Call("cast", (X,), {"dtype": "bfloat16", "rounding": "stochastic"})
    expected = DEFINITIONS["cast"].expect(call, Audience("user"))
    assert not expected.missed((rounded(X, "bfloat16", seed=9),)).any()
    assert expected.missed((X.astype(bfloat16),)).any()
    assert expected.missed((rounded(X * 1.02, "bfloat16"),)).any()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it links a shared library with cc")
def test_an_exported_fused_function_gives_the_same_bits(tmp_path):
    @lw.fuse
    def halved(x, seed):
        return rounded(x * 0.5, "float16", seed)

    exported, y = export([halved], *DEFAULT_TARGET, shape=X.shape), np.empty(X.shape, "float16")
    (tmp_path / "k.o").write_bytes(exported.object)
    subprocess.run(["cc", "-shared", "k.o", "-o", "k.so"], cwd=tmp_path, check=True)
    workspace = np.empty(2**20, "uint8")
    function = ctypes.CDLL(tmp_path / "k.so").lanewise_halved
    assert function(X.ctypes, y.ctypes, workspace.ctypes, ctypes.c_uint64(3)) == 0
    assert_same(halved(X, 3), y)


def test_the_name_may_be_one_of_numpys_strings():
    x, (name,) = np.full(200, 0.5, "float32"), np.array(["stochastic"])
    assert set(lw.cast(x, "int8", rounding=name).tolist()) == {0, 1}

"""`quantize(search=True)`: the reference's bits, and what they are for."""

import ml_dtypes
import numpy as np
import pytest
from ops.judge import CPU_TARGETS, mostly_slow
from ops.quantizing import assert_round_trip, assert_same_quantized, mapped, tame, weights

import lanewise as lw
from lanewise import Scheme, reference
from lanewise.reference.quantization import reduce_blocks
from lanewise.schemes import SCHEMES
from lanewise.testing.running.memory import Guarded

OTHERS = [
    Scheme("uint4", (24,), scale_dtype="float16"),
    Scheme("uint8", (2, 3, 5), symmetric=False),
    Scheme("int4", (7, 1), scale_dtype="bfloat16"),
    Scheme("e2m1", (4, 200), scale_dtype="e4m3fn"),
    Scheme("e5m2fnuz", ()),
    Scheme("int16", (300,)),
]


def importance_of(columns):
    rng = np.random.default_rng(1)
    return np.float32(rng.lognormal(0, 2, columns) * (rng.random(columns) > 0.05))


def block_errors(x, q, importance):
    misses = reference.dequantize(q).astype(np.float64) - x.astype(np.float64)
    return reduce_blocks(np.add, misses**2 * importance, q.scheme)


@pytest.mark.parametrize("scheme", mostly_slow([*SCHEMES, *OTHERS], "nvfp4", "int4_asym"), ids=str)
def test_the_references_bits(scheme):
    x = weights((2, 19, 601))
    x[0] = tame((19, 601))
    assert_round_trip(x, scheme, search=True, importance=importance_of(601))


@pytest.mark.slow
@pytest.mark.parametrize("target", CPU_TARGETS)
def test_every_target(target):
    for name, dtype in [("nvfp4", "bfloat16"), ("int4", "float16"), ("int8", "float64")]:
        assert_round_trip(weights((5, 2100), dtype), name, [target], search=True)


@pytest.mark.parametrize("scheme", [*SCHEMES, *OTHERS], ids=str)
@pytest.mark.parametrize("importance", [None, importance_of(256)], ids=["plain", "weighted"])
def test_no_block_is_worse_than_by_the_plain_rule(scheme, importance):
    x = np.random.default_rng(0).standard_t(5, (2, 8, 256)).astype(np.float32)
    searched = reference.quantize(x, scheme, search=True, importance=importance)
    after, before = (
        block_errors(x, q, 1 if importance is None else importance)
        for q in (searched, reference.quantize(x, scheme))
    )
    assert (after <= before).all()
    if searched.scheme.bits == 4 and searched.scheme.scale_dtype != "float8_e8m0fnu":
        assert after.sum() < 0.95 * before.sum()


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("search", [True, False])
def test_int4_that_went_through_bfloat16_is_found_again(symmetric, search):
    scheme = Scheme("int4", (64,), scale_dtype="bfloat16", symmetric=symmetric)
    x = np.random.default_rng(0).normal(0, 0.02, (64, 512)).astype(ml_dtypes.bfloat16)
    once = reference.dequantize(reference.quantize(x, scheme, search=search), "bfloat16")
    twice = reference.dequantize(reference.quantize(once, scheme, search=True), "bfloat16")
    once, twice = once.astype(np.float32), twice.astype(np.float32)
    assert np.linalg.norm(twice - once) < 0.004 * np.linalg.norm(once)


@pytest.mark.slow
@pytest.mark.parametrize("arrangement", ["dense", "reversed", "transposed", "swapped"])
def test_no_byte_outside_an_array_is_touched(arrangement):
    x, importance, memory = tame((19, 301)), importance_of(301), []
    expected = reference.quantize(x, "int4_asym", search=True, importance=importance)

    def guarded(array):
        memory.append(Guarded(array.shape, array.dtype, arrangement, "end", 0xA5, gap=3))
        memory[-1].array[...] = array
        return memory[-1].array

    out = mapped(lambda part: guarded(np.zeros_like(part)), expected)
    lw.quantize(guarded(x), "int4_asym", search=True, importance=guarded(importance), out=out)
    assert_same_quantized(expected, out)
    assert [each.retire() for each in memory] == [None] * len(memory)


@pytest.mark.parametrize("shape", mostly_slow([(), (0,), (3, 0), (1,), (2, 1)], (3, 0)))
def test_tiny_shapes(shape):
    assert_round_trip(tame(shape), Scheme("int4", None), search=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["nvfp4", "int8", "int4_asym"])
def test_dask_and_plans(name):
    da = pytest.importorskip("dask.array")
    x, given = tame((5, 301)), {"importance": importance_of(301)}
    expected = reference.quantize(x, name, search=True, **given)
    q = lw.quantize(da.from_array(x, chunks=(2, 70)), name, search=True, **given)
    assert_same_quantized(expected, mapped(lambda part: part.compute(), q))
    assert_same_quantized(expected, lw.plan(lw.quantize, x, name, search=True, **given)(x, **given))


X = np.ones((2, 64), np.float32)


@pytest.mark.parametrize(
    ("scheme", "given", "message"),
    [
        ("int4", {"importance": X[0]}, "needs search=True"),
        ("int4", {"search": True, "scales": 1.0}, "scales cannot be given"),
        ("int4", {"search": "yes"}, "True or False"),
        ("int4", {"search": True, "importance": X}, "one entry for each column"),
        ("int4", {"search": True, "importance": -X[0]}, "not negative, but holds -1"),
        ("int4", {"search": True, "importance": X[0] * np.nan}, "but holds nan"),
        ("nvfp4", {"global_scale": np.float32([-2])}, "positive and finite, but holds -2"),
        ("int4", {"scales": 1.0, "zero_points": np.int8([[1], [100]])}, "int4, but holds 100"),
    ],
)
def test_a_bad_argument_is_named_and_nothing_is_written(scheme, given, message):
    like = {name: given[name] for name in ("scales", "zero_points") if name in given}
    out = mapped(np.zeros_like, reference.quantize(X, scheme, **like))
    for _ in range(2):  # The second call goes through compiled code.
        with pytest.raises((TypeError, ValueError), match=message):
            lw.quantize(X, scheme, **given, out=out)
    assert not out.codes.any()
    assert not out.scales.any()


def test_dequantize_refuses_a_zero_point_that_is_no_code():
    q = lw.Quantized(
        np.uint8([[0], [0]]), 1.0, Scheme("uint4", (2,)), (2, 2), zero_points=np.uint8([[15], [16]])
    )
    with pytest.raises(ValueError, match="fit uint4, but holds 16"):
        lw.dequantize(q)


def test_a_block_too_long_to_search_is_refused():
    with pytest.raises(ValueError, match="at most 65,536 elements"):
        lw.quantize(np.ones((300, 300)), Scheme("int8", None), search=True)

"""GGUF's block types against the reference, and both against the `gguf` package."""

import numpy as np
import pytest
from ops.inputs import any_bits
from ops.judge import CPU_TARGETS, assert_same, mostly_slow
from ops.quantizing import assert_round_trip, assert_same_quantized, mapped, tame, weights

import lanewise as lw
from lanewise import reference
from lanewise.schemes import GGUF_SCHEMES
from lanewise.testing.running.memory import Guarded

LEGACY = ["q8_0", "q4_0", "q5_0", "q5_1"]
IMPORTANCE = np.float32(np.random.default_rng(1).lognormal(0, 2, 768) * (np.arange(768) % 300 > 40))


def varied(dtype="float32"):
    """Rows of every kind of value, of ordinary ones, of one sign, constant, and near the limits."""
    ordinary = tame((3, 768))
    scaled = [ordinary * np.float32(2.0**n) for n in (-24, -17, 14, 20)]
    others = [
        abs(ordinary) + 1,
        -abs(ordinary),
        np.sign(ordinary),
        np.full((1, 768), 3),
        0 * ordinary,
    ]
    rows = np.concatenate([weights((19, 768)), ordinary, *scaled, *others], dtype=np.float32)
    return reference.cast(rows, dtype)


def error(x, q, importance=1):
    misses = reference.dequantize(q).astype(np.float64) - x
    return (misses**2 * importance).reshape(-1, q.scheme.length).sum(axis=1)


@pytest.mark.parametrize("name", mostly_slow(GGUF_SCHEMES, "q5_0", "q4_k"))
def test_the_references_bits(name):
    assert assert_round_trip(varied(), name).scales is None


@pytest.mark.slow
@pytest.mark.parametrize("name", GGUF_SCHEMES)
def test_with_importance(name):
    assert_round_trip(varied("bfloat16"), name, search=True, importance=IMPORTANCE)


@pytest.mark.slow
@pytest.mark.parametrize("target", CPU_TARGETS)
def test_every_target(target):
    for name in ("q5_1", "q5_k", "q6_k"):
        assert_round_trip(varied("float16").ravel(), name, [target], search=True)


@pytest.mark.parametrize("name", mostly_slow(GGUF_SCHEMES, "q6_k"))
def test_any_bytes_decode(name):
    codes = any_bits(GGUF_SCHEMES[name].codes_shape((9, 768)), "uint8")
    q = lw.Quantized(codes, None, name, (9, 768))
    assert_same(reference.dequantize(q), lw.dequantize(q))


@pytest.mark.parametrize("name", GGUF_SCHEMES)
def test_the_error_is_that_of_the_types_width_and_importance_moves_it(name):
    x = np.random.default_rng(0).normal(size=(16, 768)).astype(np.float32)
    searched = reference.quantize(x, name, search=True)
    assert np.sqrt(error(x, searched).sum() / x.size) < 1.35 * 2.0**-searched.scheme.bits
    guided = reference.quantize(x, name, search=True, importance=IMPORTANCE)
    assert error(x, guided, IMPORTANCE).sum() < 0.7 * error(x, searched, IMPORTANCE).sum()
    if name in LEGACY:
        assert (error(x, searched) <= error(x, reference.quantize(x, name)) * (1 + 1e-6)).all()


@pytest.mark.parametrize("name", GGUF_SCHEMES)
@pytest.mark.parametrize("value", [np.nan, -np.inf, 1e12])
def test_a_block_that_cannot_be_stored_decodes_to_nan(name, value):
    x = tame(512)
    x[3] = value
    is_nan = np.isnan(reference.dequantize(reference.quantize(x, name, search=True)))
    assert np.flatnonzero(is_nan).tolist() == list(range(GGUF_SCHEMES[name].length))


@pytest.mark.slow
@pytest.mark.parametrize("name", GGUF_SCHEMES)
def test_the_gguf_package_agrees(name):
    gguf = pytest.importorskip("gguf")
    type, scheme = gguf.GGMLQuantizationType[name.upper()], GGUF_SCHEMES[name]
    codes = any_bits(scheme.codes_shape((64, 768)), "uint8")
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(codes, type)
    assert_same(expected, lw.dequantize(lw.Quantized(codes, None, name, (64, 768))))
    if name in LEGACY:
        x = tame((64, 768), "bfloat16").astype(np.float32)
        assert_same(gguf.quantize(x, type), lw.quantize(x, name).codes)


@pytest.mark.slow
@pytest.mark.parametrize("arrangement", ["dense", "reversed", "transposed", "swapped"])
def test_no_byte_outside_an_array_is_touched(arrangement):
    x, memory = tame((3, 96)), []
    expected = reference.quantize(x, "q5_1")

    def guarded(array):
        memory.append(Guarded(array.shape, array.dtype, arrangement, "end", 0xA5, gap=3))
        return memory[-1].array

    source, q, y = guarded(x), mapped(guarded, expected), guarded(x)
    source[...] = x
    assert_same_quantized(expected, lw.quantize(source, "q5_1", out=q))
    assert_same(reference.dequantize(expected), lw.dequantize(q, out=y))
    assert [each.retire() for each in memory] == [None] * len(memory)


@pytest.mark.parametrize("shape", [(0, 256), (3, 0)])
def test_empty_arrays(shape):
    assert_round_trip(tame(shape), "q4_k")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: lw.quantize(x[:, :96], "q4_k"), "a multiple of 256"),
        (lambda x: lw.quantize(x[0, 0], "q8_0"), "more axes"),
        (lambda x: lw.quantize(x, "q8_0", scales=1.0), "takes no scales"),
        (lambda x: lw.quantize(x, "q4_0", importance=x[0]), "needs search=True"),
        (
            lambda x: lw.Quantized(np.zeros((2, 143), np.uint8), None, "q4_k", x.shape),
            "codes has shape",
        ),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call(np.ones((2, 256), np.float32))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["q5_0", "q4_k"])
def test_dask_plans_and_fused_functions(name):
    da = pytest.importorskip("dask.array")
    x, given = tame((5, 768)), {"search": True, "importance": IMPORTANCE}
    expected = reference.quantize(x, name, **given)
    q = lw.quantize(da.from_array(x, chunks=(2, 300)), name, **given)
    assert_same(expected.codes, q.codes.compute())
    recut = lw.Quantized(q.codes.rechunk((3, 100)), None, name, x.shape)
    assert_same(reference.dequantize(expected), lw.dequantize(recut).compute())
    planned = lw.plan(lw.quantize, x, name, **given)
    assert_same_quantized(expected, planned(x, importance=IMPORTANCE, out=planned.allocate()))

    @lw.fuse
    def error_of_doubled(x):
        return lw.dequantize(lw.quantize(x * 2, name)) - x * 2

    x = tame((300, 768))
    assert_same(reference.dequantize(reference.quantize(x * 2, name)) - x * 2, error_of_doubled(x))

"""`quantize` and `dequantize` against the reference."""

import pickle

import numpy as np
import pytest
from ops.inputs import any_bits, cast_inputs, specials
from ops.judge import CPU_TARGETS, DEFAULT_TARGET, assert_same, mostly_slow
from ops.quantizing import (
    arrays_of,
    assert_round_trip,
    assert_same_quantized,
    mapped,
    tame,
    weights,
)

import lanewise as lw
from lanewise import Scheme, reference
from lanewise.schemes import ELEMENTS, INTEGERS, RULES, SCHEMES, SMALL_FLOATS
from lanewise.testing.running.memory import Guarded

WIDE = ["bfloat16", "float32", "float16", "float64"]


@pytest.mark.parametrize("name", SCHEMES)
def test_a_named_scheme(name):
    number = list(SCHEMES).index(name)
    x = (
        tame((130, 1100), "bfloat16")
        if name == "fp8_block"
        else weights((9, 1101), WIDE[number % 2])
    )
    assert_round_trip(x, name)


@pytest.mark.slow
@pytest.mark.parametrize("target", CPU_TARGETS)
def test_named_schemes_on_every_target(target):
    for number, name in enumerate(SCHEMES, CPU_TARGETS.index(target)):
        x = weights((7, 2150), WIDE[number % 4])
        x[:3] = tame((3, 2150), x.dtype.name)
        assert_round_trip(x[:3] if name == "fp8_block" else x, name, [target])


@pytest.mark.parametrize("element", mostly_slow(ELEMENTS, "float8_e4m3fnuz", "uint4"))
def test_given_scales_meet_every_tie(element):
    """With a scale of 1 the quotients are the element's own boundaries; 3 makes them inexact."""
    if element in INTEGERS:
        x = np.float32(np.r_[-300:300, -33000:-32500, 32500:33000, 65400:65600])
        x = np.concatenate([x + np.float32(0.5), np.nextafter(x + np.float32(0.5), 0)])
    else:
        x = cast_inputs("float32", element)
    x = np.concatenate([x, specials("float32")])
    with np.errstate(all="ignore"):
        rows = np.stack([x, x * np.float32(3), x, x, x])
    scheme, scales = Scheme(element, (None,)), np.float32([[1], [3], [0], [-0.1], [np.nan]])
    given = (
        {"zero_points": np.full((5, 1), 3, scheme.zero_point_format.dtype)}
        if element in INTEGERS
        else {}
    )
    assert_round_trip(rows, scheme, scales=scales, **given)


@pytest.mark.parametrize("rule", mostly_slow(RULES, "rceil"))
def test_each_rule_at_every_bfloat16_and_its_neighbours(rule):
    high = np.arange(1 << 15, dtype=np.uint32) << 16
    x = np.concatenate([high, high + 1, high[1:] - 1]).view(np.float32)
    for element in SMALL_FLOATS[RULES.index(rule) % 2 :: 2][: 1 if rule == "rceil" else None]:
        assert_round_trip(x, Scheme(element, (1,), scale_dtype="e8m0", rule=rule))


@pytest.mark.parametrize(
    "scheme",
    mostly_slow(
        schemes := [
            Scheme("uint4", (32,), scale_dtype="float16", symmetric=False),
            Scheme("int4", (3,)),
            Scheme("e2m1", (4, 1), scale_dtype="bfloat16"),
            Scheme("int8", (64,), scale_dtype="e4m3fn", symmetric=False),
            Scheme("uint8", (2, None, 5)),
            Scheme("int16", (100,), symmetric=False),
            Scheme("uint16", (8,), scale_dtype="bfloat16"),
            Scheme("e2m1", (16, 16), scale_dtype="e4m3fn"),
            Scheme("e5m2fnuz", ()),
            Scheme("e3m4", (10**15,)),
        ],
        *schemes[:3],
    ),
    ids=lambda scheme: f"{scheme.element}{scheme.block}",
)
def test_other_schemes(scheme):
    assert_round_trip(weights((3, 9, 531), WIDE[len(scheme.element) % 4]), scheme)


@pytest.mark.parametrize("name", ["mxfp4", "mxfp6_e2m3", "mxfp6_e3m2", "mxfp8"])
def test_every_code_under_every_scale_decodes_to_bfloat16(name):
    bits = SCHEMES[name].bits
    row = np.arange(256, dtype="uint8") % 64 if bits == 6 else np.arange(256, dtype="uint8")
    codes = np.tile(row, (256, 1)).view(SCHEMES[name].code_format.dtype)
    width = 512 if bits == 4 else 256
    scales = np.arange(256, dtype="uint8")[:, None].repeat(width // 32, 1)
    q = lw.Quantized(codes, scales, name, (256, width))
    assert_same(reference.dequantize(q, "bfloat16"), lw.dequantize(q, "bfloat16"))


def test_nvfp4_takes_a_global_scale_or_ignores_what_is_not_finite():
    x = weights((9, 1101), "float32")
    greatest = abs(x[np.isfinite(x)]).max()
    assert lw.quantize(x, "nvfp4").global_scale == np.float32(2688) / greatest
    q = assert_round_trip(x, "nvfp4", global_scale=np.float32([37.5]))
    assert q.global_scale == 37.5
    assert lw.quantize(np.full_like(x, np.nan), "nvfp4").global_scale == 1
    assert lw.quantize(np.full_like(x, 1e-45), "nvfp4").global_scale == np.finfo("float32").max


@pytest.mark.parametrize("name", mostly_slow(SCHEMES, "mxfp4"))
def test_any_bits_decode(name):
    scheme, shape = SCHEMES[name], (130, 543)
    codes = any_bits(scheme.codes_shape(shape), scheme.code_format.name)
    scale_type = "bfloat16" if scheme.scale_dtype == "float32" else scheme.scale_format.name
    q = lw.Quantized(codes, any_bits(scheme.scales_shape(shape), scale_type), name, shape)
    for dtype in ("bfloat16", ">f4"):
        assert_same(reference.dequantize(q, dtype), lw.dequantize(q, dtype))


@pytest.mark.parametrize("shape", mostly_slow([(), (0,), (3, 0), (0, 5), (1,), (2, 1)], (), (3, 0)))
def test_tiny_shapes(shape):
    assert_round_trip(tame(shape), Scheme("e2m1", None, scale_dtype="e4m3fn"))


ARRANGEMENTS = ["dense", "rows", "stepped", "reversed", "transposed", "misaligned", "swapped"]


@pytest.mark.parametrize("arrangement", mostly_slow(ARRANGEMENTS, "dense"))
@pytest.mark.parametrize(
    "scheme", ["mxfp4", Scheme("uint8", (2, 100), symmetric=False)], ids=["mx", "tile"]
)
def test_no_byte_outside_an_array_is_touched(arrangement, scheme):
    for edge, columns in [("end", 1101), ("start", 1101), ("end", 1090), ("end", 1024)]:
        x, memory = weights((9, columns)), []

        def guarded(array, edge=edge, memory=memory):
            memory.append(Guarded(array.shape, array.dtype, arrangement, edge, 0xA5, gap=3))
            return memory[-1].array

        expected, source = reference.quantize(x, scheme), guarded(x)
        source[...] = x
        q, y = mapped(guarded, expected), guarded(x)
        assert lw.quantize(source, scheme, out=q) is q
        assert lw.dequantize(q, out=y) is y
        assert_same_quantized(expected, q)
        assert_same(reference.dequantize(expected), y)
        assert [each.retire() for each in memory] == [None] * len(memory)


@pytest.mark.slow
@pytest.mark.parametrize(
    "scheme", ["nvfp4", "fp8_block", Scheme("int4", None), Scheme("int4", (7,))]
)
def test_threads_change_nothing(scheme):
    before = lw.get_num_threads()
    lw.set_num_threads(3)
    try:
        assert_round_trip(tame((601, 1001)), scheme)
    finally:
        lw.set_num_threads(before)


def test_python_numbers_and_an_out_that_holds_the_given_scales():
    scheme = Scheme("uint8", None)
    q = lw.quantize([0.25, 1.25, -9.0, np.nan], scheme, scales=0.5, zero_points=1)
    assert q.codes.tolist() == [1, 3, 0, 1]
    assert lw.quantize([1.0, 2.0, 3.0, 4.0], scheme, scales=q.scales, zero_points=7, out=q) is q
    assert [part.tolist() for part in arrays_of(q)] == [[9, 11, 13, 15], [0.5], [7]]
    wrapped = lw.Quantized(q.codes, 2, scheme, (4,), zero_points=[9])
    assert lw.dequantize(wrapped).tolist() == [0, 4, 8, 12]


def test_a_repeated_call_still_checks_every_array_of_out():
    """From the second call on, compiled code does the checking."""
    x, memory = tame((2, 64)), np.zeros(136, np.int8)
    codes, scales = memory[:128].reshape(2, 64), memory[128:].view(np.float32).reshape(2, 1)
    expected, out = reference.quantize(x, "int8"), lw.Quantized(codes, scales, "int8", x.shape)
    for _ in range(3):
        memory[:] = 0
        assert_same_quantized(expected, lw.quantize(x, "int8", out=out))
        assert_same_quantized(expected, lw.quantize(x, "int8"))
    inside = memory[120:128].view(np.float32).reshape(2, 1)
    with pytest.raises(ValueError, match="overlap"):
        lw.quantize(x, "int8", out=lw.Quantized(codes, inside, "int8", x.shape))
    scales.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        lw.quantize(x, "int8", out=out)


def test_plans():
    x = weights((9, 1101), "float32")
    expected = reference.quantize(x, "nvfp4", global_scale=2.0)
    made = lw.plan(lw.quantize, lw.Spec(x.shape, x.dtype), "nvfp4", global_scale=1.0)
    forward = pickle.loads(pickle.dumps(made))
    assert forward.output.codes == lw.Spec((9, 551), "uint8")
    out = forward.allocate()
    assert forward(x, global_scale=2.0, out=out) is out
    assert_same_quantized(expected, out)
    assert_same_quantized(expected, forward(x, global_scale=2.0))
    with pytest.raises(TypeError, match="made for x, global_scale"):
        forward(x)
    back = lw.plan(lw.dequantize, forward.output)
    assert_same(reference.dequantize(expected), back(out))
    assert back.target == DEFAULT_TARGET[0]
    with pytest.raises(ValueError, match="scheme is"):
        back(
            lw.Quantized(
                out.codes,
                out.scales,
                Scheme("e2m1", (1, 16), scale_dtype="e4m3fn"),
                x.shape,
                global_scale=1.0,
            )
        )


X = np.ones((2, 64), np.float32)


@pytest.mark.parametrize(
    ("x", "scheme", "given", "error", "message"),
    [
        (X.astype(int), "int8", {}, TypeError, "x has type int64"),
        (X, "int7", {}, ValueError, "scheme='int7'"),
        (X[0], "fp8_block", {}, ValueError, "more axes"),
        (X[:1], "int8", {}, ValueError, "out has shape"),
        (X, "fp8", {}, ValueError, "out has Scheme"),
        (X, "int8", {"scales": X[:, 0]}, ValueError, r"scales has shape \(2,\)"),
        (X, "int8", {"scales": X[:, :1] > 0}, TypeError, "scales has type bool"),
        (X, "int8", {"zero_points": 1}, ValueError, "only together with scales"),
        (X, "int8", {"scales": 1, "zero_points": 128}, ValueError, "zero_points must hold"),
        (X, "int8", {"scales": 1, "zero_points": 1}, ValueError, "out has no zero_points"),
        (X, "int8", {"global_scale": 1.0}, ValueError, "belongs to NVFP4"),
        (X, "nvfp4", {"global_scale": 0.0}, ValueError, "positive and finite"),
    ],
)
def test_a_bad_argument_is_named_and_nothing_is_written(x, scheme, given, error, message):
    out = lw.Quantized(np.zeros((2, 64), np.int8), np.zeros((2, 1), np.float32), "int8", X.shape)
    with pytest.raises(error, match=message):
        lw.quantize(x, scheme, **given, out=out if scheme != "fp8_block" else None)
    assert not any(part.any() for part in arrays_of(out))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Scheme("float16", None), "element="),
        (lambda: Scheme("int8", 32), "block="),
        (lambda: Scheme("int8", (0,)), "positive"),
        (lambda: Scheme("int8", None, rule="floor"), "scale_dtype must be"),
        (lambda: Scheme("e2m1", None, symmetric=False), "integer element"),
        (lambda: lw.Quantized(X, 1.0, "int4", X.shape), "codes has shape"),
        (lambda: lw.dequantize(X), "q must be"),
        (lambda: lw.dequantize(lw.Quantized(X, 1.0, "fp8", X.shape)), "codes has type float32"),
        (lambda: lw.quantize(X, "mxfp4", scales=X[:, :2]), "scales has type float32"),
        (lambda: lw.quantize(X, "int8", out=X), "out must be a lanewise.Quantized"),
    ],
)
def test_other_refusals(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.slow
@pytest.mark.parametrize(
    "scheme",
    [
        "nvfp4",
        "int8",
        "fp8_block",
        Scheme("uint4", None, symmetric=False),
        Scheme("int4", (None, 5)),
    ],
    ids=str,
)
def test_dask_gives_the_same_bits_with_any_chunks(scheme):
    da = pytest.importorskip("dask.array")

    def chunked(array):
        return da.from_array(array, chunks=(2, 37)[: array.ndim])

    x = tame((5, 301))
    x[1, 7] = np.inf if scheme == "nvfp4" else 9
    expected = reference.quantize(x, scheme)
    lazy = da.from_array(x, chunks=((2, 0, 3), (37, 1, 200, 63)))
    given = {name: getattr(expected, name) for name in ("scales", "zero_points", "global_scale")}
    one = {"scales": 0.25}
    for keywords in ({}, given, one):
        q = lw.quantize(lazy, scheme, **keywords)
        assert isinstance(q.scales, da.Array)
        wanted = reference.quantize(x, scheme, **keywords)
        assert_same_quantized(wanted, mapped(lambda part: part.compute(), q), str(keywords))
        assert_same(reference.dequantize(wanted), lw.dequantize(q).compute())
    assert_same(reference.dequantize(expected), lw.dequantize(mapped(chunked, expected)).compute())
    assert_same_quantized(reference.quantize(x[:0], scheme), lw.quantize(lazy[:0], scheme))


@pytest.mark.slow
def test_a_dask_block_that_spans_chunks_is_never_joined():
    da = pytest.importorskip("dask.array")
    q = lw.quantize(da.ones((400, 600), chunks=(100, 200)), Scheme("int8", None))
    assert q.codes.chunksize == (100, 200)


@pytest.mark.slow
def test_pytorch_tensors_and_their_own_types():
    torch = pytest.importorskip("torch")
    x = weights((9, 1101))
    expected, q = reference.quantize(x, "mxfp4"), lw.quantize(torch.from_numpy(x), "mxfp4")
    assert_same_quantized(expected, mapped(torch.Tensor.numpy, q))
    typed = q.codes.view(torch.float4_e2m1fn_x2), q.scales.view(torch.float8_e8m0fnu)
    y = lw.dequantize(lw.Quantized(*typed, "mxfp4", x.shape))
    assert_same(reference.dequantize(expected), y.numpy())


@pytest.mark.parametrize(("element", "zero_points"), [("uint4", 16), ("int4", [-9])])
def test_a_zero_point_must_be_one_of_the_codes(element, zero_points):
    with pytest.raises(ValueError, match=f"zero_points must hold integers that fit {element}"):
        lw.quantize([1.0], lw.Scheme(element, None), scales=1, zero_points=zero_points)

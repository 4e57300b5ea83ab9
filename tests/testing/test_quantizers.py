"""The checker passes right quantizers, and names each planted mistake once."""

import shutil
from importlib.util import find_spec

import numpy as np
import pytest
from testing.judging import assert_passed, findings, judge
from testing.quantizers import E4M3, decode_mxfp4, decode_nvfp4, int8, mx, nvfp4

from lanewise import reference
from lanewise.peers import PEERS, Choice
from lanewise.peers.base import Call
from lanewise.schemes import Quantized
from lanewise.testing import assert_conforms
from lanewise.testing.families import definitions_named
from lanewise.testing.session import CheckRequest, Session

slow = pytest.mark.slow


def floor(significand):
    return 0


def away(x):
    return np.trunc(x + np.copysign(0.5, x))


def causes(operator, kernel, scheme, fixed=(), **request):
    report = judge(operator, kernel, {"scheme": scheme, **dict(fixed)}, **request)
    assert report.cases["pass"] + report.cases["wrong"] >= 15
    return [each.cause or f"no model: {each.message}" for each in findings(report)]


def assert_named(found, *expected):
    assert len(found) == len(expected), found
    assert all(any(words in cause for cause in found) for words in expected), found


def case(scheme, kernel, *expected, marks=slow):
    return pytest.param(scheme, kernel, expected, id=f"{scheme} {expected}", marks=marks)


@pytest.mark.parametrize(
    ("scheme", "kernel", "expected"),
    [
        case("mxfp4", mx(), marks=()),
        case("mxfp8", mx(E4M3, lambda m: m > 1.75)),
        case("nvfp4", nvfp4()),
        case("int8", int8()),
        case("mxfp4", mx(up=floor, ties="away"), "rule floor", "ties away", marks=()),
        case("mxfp4", mx(up=lambda m: m > 1), "rule ceil"),
        case("mxfp4", mx(up=lambda m: m > 1.5), "rule rceil"),
        case("mxfp8", mx(E4M3, lambda m: m >= 1.9375), "rule even"),
        case("mxfp8", mx(E4M3), "compressed-tensors"),
        case("mxfp4", mx(up=lambda m: m > 1.3), "no model"),
        case("mxfp4", mx(ties="toward zero"), "ties toward zero"),
        case("mxfp4", mx(swapped=True), "nibbles"),
        case("mxfp4", mx(swapped=True, up=floor, wraps=True), "nibbles", "floor", "wrap around"),
        case("mxfp4", mx(ignores_nan=True), "a scale that is not NaN"),
        case("mxfp4", mx(one_zero=True), "sign of zero"),
        case("nvfp4", nvfp4(inverted=True), "inverts the global scale"),
        case("nvfp4", nvfp4(guards_zero=False), "block of zeros a scale that is NaN"),
        case("int8", int8(away), "ties away"),
        case("int8", int8(np.trunc), "truncates"),
        case("int8", int8(divide=lambda x, s: x * (1 / s)), "reciprocal", marks=()),
        case("int8", int8(half_range=127), "greatest code"),
        case("int8", int8(limits=(-1e9, 1e9)), "does not saturate"),
    ],
)
def test_quantize(scheme, kernel, expected):
    assert_named(causes("quantize", kernel, scheme), *expected)


@slow
def test_a_rule_that_is_meant_is_accepted_and_held_to():
    meant = {"rule": "floor"}
    assert_named(causes("quantize", mx(up=floor), "mxfp4", meant))
    assert_named(causes("quantize", mx(log2=True), "mxfp4", meant), "log2")
    assert_named(causes("quantize", mx(E4M3, floor, overflows=True), "mxfp8", meant), "saturate")


@slow
def test_arithmetic_in_the_inputs_type():
    assert_named(causes("quantize", int8(narrow=True), "int8"))
    found = causes("quantize", int8(narrow=True), "int8", dtype="bfloat16", waived=("subnormals",))
    assert_named(found, "input's type")


@slow
def test_waivers_and_conventions_excuse_their_own_point_only():
    kernel = mx(ignores_nan=True, one_zero=True)
    assert_named(causes("quantize", kernel, "mxfp4", waived=("nan",)), "sign of zero")
    assert_named(causes("quantize", kernel, "mxfp4", waived=("nan", "signed-zero")))
    assert_named(causes("quantize", mx(E4M3), "mxfp8", like="compressed-tensors"))
    assert_named(causes("quantize", mx(E4M3, floor), "mxfp8", like="compressed-tensors"), "floor")


@pytest.mark.parametrize(
    ("scheme", "kernel", "expected"),
    [
        case("mxfp4", decode_mxfp4()),
        case("nvfp4", decode_nvfp4()),
        case("mxfp4", decode_mxfp4(swapped=True), "nibbles"),
        case("mxfp4", decode_mxfp4(shifts=True), "byte 0 as zero", "byte 255 as infinity"),
        case("nvfp4", decode_nvfp4(np.multiply), "multiplies by the global scale", marks=()),
    ],
)
def test_dequantize(scheme, kernel, expected):
    assert_named(causes("dequantize", kernel, scheme), *expected)


def test_partial_blocks_are_judged_unless_they_are_refused():
    def drops_the_edge(x):
        q = reference.quantize(x, "mxfp4")
        q.codes[:, x.shape[1] // 32 * 16 :] = 0
        return Quantized(q.codes, q.scales, "mxfp4", x.shape)

    fixed = {"scheme": "mxfp4"}
    assert judge("quantize", drops_the_edge, fixed, only="shapes").status == 1
    (row, *_) = judge("quantize", mx(), fixed, only="shapes").rows
    assert "it raises ValueError for a partial block or an odd row" in row.not_covered


def test_codes_that_the_element_lacks_are_not_repaired():
    def unclamped(x):
        scales = np.abs(x.reshape(len(x), -1, 128)).max(-1, keepdims=True) / 7.5
        return np.rint(x.reshape(len(x), -1, 128) / scales), scales

    report = judge("quantize", unclamped, {"scheme": "int4"}, only="sizes")
    assert [each.message for each in findings(report)] == ["its codes include 8, which int4 lacks"]


@slow
@pytest.mark.parametrize(
    ("peer", "scheme", "check", "words"),
    [
        ("torchao", "mxfp8", "range", "rounded log2"),
        ("compressed-tensors", "mxfp8", "range", "compressed-tensors' scale rule"),
        ("onnxruntime", "int4", "nan", "gives NaN a code"),
    ],
)
def test_what_is_known_of_the_peers_is_found(peer, scheme, check, words):
    if not all(map(find_spec, PEERS[peer])):
        pytest.skip(f"{peer} is not installed")
    report = judge("quantize", peer, {"scheme": scheme}, dtype="float32", only=check)
    assert any(words in str(each.cause) for each in findings(report))


@pytest.mark.parametrize("scheme", ["fp8", "fp8_block", "int8", "int4"])
def test_the_numpy_peer_computes_the_scheme(scheme):
    x = np.random.default_rng(0).standard_normal((128, 256), np.float32)
    numpy, q = Choice("numpy").load(), reference.quantize(x, scheme)
    codes, scales = numpy(Call("quantize", (x,), {"scheme": scheme}))
    assert (codes.tobytes(), scales.tobytes()) == (q.codes.tobytes(), q.scales.tobytes())
    decoded = numpy(Call("dequantize", (codes, scales), {"scheme": scheme}))
    assert decoded.tobytes() == reference.dequantize(q).tobytes()


@slow
@pytest.mark.parametrize("operator", ["quantize", "dequantize"])
def test_lanewise_passes(operator):
    request = CheckRequest(definitions_named([operator]))
    assert_passed(Session(request).run([Choice()]))


def test_a_gguf_quantizer_may_choose_its_own_scales_but_not_lose_values():
    def searching(x):
        return reference.quantize(x, "q5_0", search=True).codes

    def without_fifth_bits(x):
        codes = searching(x)
        codes.reshape(-1, 22)[:, 2:6] = 0
        return codes

    assert_conforms("quantize", searching, fixed={"scheme": "q5_0"}, only="sizes")
    with pytest.raises(AssertionError, match="lose more than a search should"):
        assert_conforms("quantize", without_fifth_bits, fixed={"scheme": "q5_0"}, only="sizes")


@slow
@pytest.mark.skipif(not shutil.which("llama-quantize"), reason="llama.cpp is not on the PATH")
@pytest.mark.parametrize("name", ["q4_k", "q5_k", "q6_k"])
def test_ggml_decodes_a_k_quant_alike_and_finds_no_better_one(name):
    x = np.random.default_rng(0).standard_t(8, (64, 1024)).astype(np.float32)
    ggml, q = Choice("ggml").load(), reference.quantize(x, name)
    ours = ggml(Call("dequantize", (q.codes,), {"scheme": name}))
    assert ours.tobytes() == reference.dequantize(q).tobytes()
    theirs = ggml(
        Call("dequantize", ggml(Call("quantize", (x,), {"scheme": name})), {"scheme": name})
    )
    assert np.linalg.norm(ours - x) <= np.linalg.norm(theirs - x)

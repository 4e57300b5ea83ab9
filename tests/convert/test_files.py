"""One .safetensors or .npy file: its values, and the report of what they lost."""

import math
from pathlib import Path

import numpy as np
import pytest
import safetensors
from convert.models import entry, loaded, raw, saved, weights
from platforms import needs

from lanewise import reference
from lanewise.convert.losses import PART_VALUES

CODES = {
    "float64": "F64",
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
}


@pytest.mark.parametrize("to", CODES)
def test_floats_are_cast_and_all_else_is_kept(convert, to):
    floats = {name: weights(7, 5).astype(name) for name in ("float16", "float32", "float64")}
    floats |= {"bfloat16": reference.cast(weights(3, 3), "bfloat16"), "层 é": weights(0, 4)}
    others = {"ids": np.arange(3), "mask": np.array([True]), "z": np.complex64([[1j]])}
    source = saved(floats | others, metadata={"format": "pt", "note": "naïve\n"})
    assert convert(source, "out", "--to", to).status == 0
    expected = {
        name: (CODES[to], x.shape, reference.cast(x, to).tobytes()) for name, x in floats.items()
    }
    assert loaded("out") == loaded(source) | expected
    with safetensors.safe_open("out", "numpy") as file:
        assert file.metadata() == {"format": "pt", "note": "naïve\n"}


def test_every_tensor_stays_aligned(convert):
    source = saved({"a": np.ones(3), "b": np.int32([0x01020304]), "c": np.int64([0x0A0B0C0D])})
    convert(source, "out", "--to", "float16")
    data = Path("out").read_bytes()
    assert data.index(b"\4\3\2\1") % 4 == data.index(b"\x0d\x0c\x0b\x0a") % 8 == 0


def test_the_report_covers_every_block_of_a_tensor(convert):
    x = weights(2 * PART_VALUES + 3)
    x[[0, 1, 2, PART_VALUES, -1, -2]] = 1e-9, 0, np.nan, -1e-30, 1e-9, 1000.2
    ran = convert(saved({"w": x, "exact": np.float32([1, -0.0])}), "out", "--to", "float16")
    y = reference.cast(x, "float16")
    assert loaded("out")["w"][2] == y.tobytes()
    assert ran.row("w") == (0, np.sum((y == 0) & (x != 0)), 0.2)
    assert ran.row("w")[1] >= 3
    assert ran.row("exact") == (0, 0, 0)


def test_an_overflow_writes_nothing_but_is_reported_for_every_tensor(convert):
    source = saved({"a": np.float32([7e4, -1e9, 1]), "b": weights(3), "c": np.float32([1e5])})
    ran = convert(source, "out", "--to", "float16")
    assert (ran.status, [ran.row(name)[0] for name in "abc"]) == (1, [2, 0, 1])
    assert "--saturate" in ran.err
    assert list(Path().iterdir()) == [source]

    ran = convert(source, "out", "--to", "float16", "--saturate")
    assert (ran.status, ran.row("c")) == (0, (1, 0, 3.45e4))
    assert loaded("out")["a"][2] == np.float16([65504, -65504, 1]).tobytes()


@pytest.mark.parametrize(
    ("to", "rounding", "fits", "overflows"),
    [
        ("float16", "nearest_even", [65519.99, math.inf, math.nan], [65520, -65520]),
        ("float16", "toward_zero", [65535.9, -math.inf], [65536, -1e30]),
        ("float16", "up", [65504, -65535], [65504.01, -65536]),
        ("bfloat16", "nearest_even", [3.39e38], [3.4e38, 1e300]),
        ("float8_e4m3fn", "nearest_even", [464, math.nan], [464.1, -math.inf]),
        ("float8_e4m3fn", "nearest_away", [463.9], [464]),
    ],
)
def test_overflow_is_judged_after_rounding(convert, to, rounding, fits, overflows):
    source = saved({"fits": np.array([fits], "f8"), "over": np.array([overflows], "f8")})
    ran = convert(source, "out", "--to", to, "--rounding", rounding)
    assert (ran.status, ran.row("fits")[0], ran.row("over")[0]) == (1, 0, len(overflows))


@pytest.mark.parametrize(
    ("to", "options", "x"),
    [
        ("float8_e4m3fn", [], weights(8, 8) * 1e-4),
        ("float8_e4m3fn", ["--rounding", "up", "--saturate"], abs(weights(8, 8)) * 1e-4),
        ("float8_e4m3fn", [], np.float32([[1, 0, 0, 0, 1e-4, 1e-4]])),
        ("float16", [], weights(8) * 1e-8),
    ],
)
def test_a_tensor_that_is_too_small_for_the_type_writes_nothing(convert, to, options, x):
    source = saved({"small": x, "sparse": np.eye(9, dtype="f4"), "k.bias": weights(4) * 1e-12})
    ran = convert(source, "out", "--to", to, *options)
    assert (ran.status, list(Path().iterdir())) == (1, [source])
    assert "1 tensor, such as small" in ran.err and ("--to fp8" in ran.err) == ("8" in to)
    assert convert(source, "out", "--to", to, *options, "--allow-underflow").status == 0


@pytest.mark.parametrize(
    ("model", "to", "decay"),
    [
        ("bfloat16", "bfloat16", "F32"),
        ("bfloat16", "float16", "F32"),
        ("float8_e4m3fn", "bfloat16", "F32"),
        ("float32", "bfloat16", "BF16"),
        ("bfloat16", "float64", "F64"),
    ],
)
def test_what_must_be_wide_stays_wide(convert, model, to, decay):
    biases = ["gate.e_score_correction_bias", "expert_bias", "router.bias", "gate.bias"]
    tensors = {f"h.0.mlp.{name}": np.float32([7, 7.005, 7.01, 6.995]) for name in biases}
    others = {"fc.weight": reference.cast(weights(8, 8), model), "A_log": weights(2, 2)}
    source = saved(tensors | others)
    assert convert(source, "out", "--to", to).status == 0
    types = {name: code for name, (code, *_) in loaded("out").items()}
    wide = dict.fromkeys(tensors, "F64" if to == "float64" else "F32")
    assert types == wide | {"fc.weight": CODES[to], "A_log": decay}


def test_saturate_clamps_a_tensor_that_is_already_of_the_type(convert):
    source = saved({"w": np.float16([np.inf, -np.inf, 1])})
    ran = convert(source, "out", "--to", "fp16", "--saturate")
    assert ran.row("w") == (2, 0, 0)
    assert loaded("out")["w"][2] == np.float16([65504, -65504, 1]).tobytes()


@pytest.mark.parametrize(("to", "code"), [("bf16", "BF16"), ("FP16", "F16"), ("fp32", "F32")])
def test_short_names(convert, to, code):
    convert(saved({"w": weights(2)}), "out", "--to", to)
    assert loaded("out")["w"][0] == code


def test_rounding_is_passed_on(convert):
    convert(saved({"w": weights(99)}), "out", "--to", "bfloat16", "--rounding", "down")
    expected = reference.cast(weights(99), "bfloat16", rounding="down")
    assert loaded("out")["w"][2] == expected.tobytes()


def test_8_bits_keep_vectors_and_say_that_there_are_no_scales(convert):
    source = saved({"w": weights(2, 2), "bias": weights(2), "scalar": weights()})
    assert "no scales" in convert(source, "out", "--to", "float8_e4m3fn").out
    assert {name: t[0] for name, t in loaded("out").items()} == {
        "w": "F8_E4M3",
        "bias": "F32",
        "scalar": "F32",
    }


def test_keep(convert, refused):
    source = saved({"a.norm.w": np.float32([1e9]), "b[0]": weights(2), "c": weights(2)})
    refused("'norm' matches no tensor", source, "out", "--keep", "norm")
    assert convert(source, "out", "--to", "half", "--keep", "*norm*", "--keep", "b[0]").status == 0
    assert [t[0] for _, t in sorted(loaded("out").items())] == ["F32", "F32", "F16"]


def test_packed_floats_are_copied(convert):
    Path("in").write_bytes(raw({"w": entry(0, 2, (2, 2), "F4")}, b"ab"))
    assert convert("in", "out", "--to", "float16").status == 0
    assert loaded("out") == loaded("in")


@needs.posix("control characters in file names")
def test_a_name_cannot_drive_the_terminal(convert):
    ran = convert(saved({"\x1b[2J[bold]\nx": weights(2)}), "out", "--to", "float16")
    assert "\\x1b[2J[bold]\\nx" in ran.out
    for ran in convert("\x1b[2J", "x", "--to", "f16"), convert("out", "\x1b[2J", "--to", "f16"):
        assert "\\x1b[2J" in ran.out + ran.err
    assert "\\x1b[2J exists" in convert("out", "\x1b[2J", "--to", "f16").err


@pytest.mark.parametrize(
    "x",
    [weights(5, 7), weights(5, 7).T, weights(9).astype(">f8"), weights(), weights(0, 3)],
    ids=["plain", "fortran", "big-endian", "scalar", "empty"],
)
def test_npy(convert, x):
    np.save("in.npy", x)
    assert convert("in.npy", "out.npy", "--to", "float16").status == 0
    y = np.load("out.npy")
    np.testing.assert_array_equal(y, reference.cast(x, "float16"), strict=True)
    assert y.flags.f_contiguous == x.flags.f_contiguous


def test_an_npy_of_integers_is_kept(convert):
    np.save("in.npy", np.arange(5, dtype=">i2"))
    assert "Cast 0 tensors" in convert("in.npy", "out.npy", "--to", "float16").out
    assert Path("out.npy").read_bytes() == Path("in.npy").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("to", ["bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"])
def test_pytorch_loads_its_own_cast(convert, to):
    torch = pytest.importorskip("torch")
    from safetensors.torch import load_file

    convert(saved({"w": weights(50, 50)}), "out", "--to", to)
    y, expected = load_file("out")["w"], torch.from_numpy(weights(50, 50)).to(getattr(torch, to))
    assert y.dtype == expected.dtype
    assert torch.equal(y.view(torch.uint8), expected.view(torch.uint8))

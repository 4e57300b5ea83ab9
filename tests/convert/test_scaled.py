"""Scaled float8 is widened with its scales, and every other quantized layout is refused."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors
from convert.models import loaded, saved, weights

from lanewise import reference
from lanewise.convert.losses import PART_VALUES

CODES = reference.cast([[448, -224]], "float8_e4m3fn")
SCALE = np.array(2.0**-12, "float32")
WIDENED = ("BF16", (1, 2), reference.cast([0.109375, -0.0546875], "bfloat16").tobytes())
BYTES = np.zeros((2, 2), "uint8")


def layers(format):
    return {"_quantization_metadata": json.dumps({"layers": {"fc": {"format": format}}})}


def layer_mark(format, **others):
    return np.frombuffer(json.dumps({"format": format} | others).encode(), "uint8")


@pytest.mark.parametrize(
    ("others", "metadata"),
    [
        ({"fc.scale_weight": SCALE}, {}),
        ({"fc.scale_weight": SCALE, "fc.scale_input": SCALE, "scaled_fp8": CODES[0]}, {}),
        ({"fc.weight_scale": SCALE.reshape(1)}, layers("float8_e4m3fn")),
        ({"fc.weight_scale": SCALE, "fc.comfy_quant": layer_mark("float8_e4m3fn")}, {}),
    ],
)
def test_the_scale_is_applied_and_its_traces_go(convert, others, metadata):
    source = saved({"fc.weight": CODES} | others, metadata=metadata | {"format": "pt"})
    assert convert(source, "out", "--to", "bfloat16").status == 0
    assert loaded("out") == {"fc.weight": WIDENED}
    with safetensors.safe_open("out", "numpy") as file:
        assert file.metadata() == {"format": "pt"}


def test_rows_that_cross_blocks_are_rounded_once(convert):
    codes = reference.cast(weights(5, PART_VALUES // 4 + 1), "float8_e5m2")
    scales = weights(5, 1, seed=1)
    source = saved({"weight": codes, "weight_scale": scales})
    convert(source, "out", "--to", "float32", "--rounding", "up")
    exact = codes.astype("float64") * scales.astype("float64")
    assert loaded("out")["weight"][2] == reference.cast(exact, "float32", rounding="up").tobytes()


def test_an_overflow_is_judged_after_scaling(convert):
    source = saved({"fc.weight": CODES, "fc.scale_weight": np.float32([200])})
    ran = convert(source, "out", "--to", "float16")
    assert (ran.status, ran.row("fc.weight")[0]) == (1, 1)


def test_a_scale_in_another_shard(convert, refused):
    first, second = (f"model-0000{n}-of-00002.safetensors" for n in (1, 2))
    saved({"fc.weight": CODES}, f"model/{first}")
    saved({"fc.weight_scale": SCALE, "ids": np.arange(2)}, f"model/{second}")
    index = {"weight_map": {"fc.weight": first, "fc.weight_scale": second, "ids": second}}
    Path("model/model.safetensors.index.json").write_text(json.dumps(index))
    refused("convert the whole folder", f"model/{first}")
    assert convert("model", "out", "--to", "bfloat16").status == 0
    assert loaded(f"out/{first}") == {"fc.weight": WIDENED}
    assert json.loads(Path("out/model.safetensors.index.json").read_text()) == {
        "weight_map": {"fc.weight": first, "ids": second},
        "metadata": {"total_size": 20},
    }


@pytest.mark.parametrize(
    ("cause", "tensors"),
    [
        ("of shape (2, 2)", {"fc.weight": CODES, "fc.weight_scale_inv": weights(2, 2)}),
        ("is uint8", {"fc.weight": CODES, "fc.weight_scale": BYTES[:1, :1]}),
        ("not finite", {"fc.weight": CODES, "fc.scale_weight": np.float32([np.nan])}),
        ("more than one", {"weight": CODES, "scale_weight": SCALE, "weight_scale": SCALE}),
        ("weight_scale_2", {"weight": CODES, "weight_scale": SCALE, "weight_scale_2": SCALE}),
        ("'b.weight' has no", {"a.weight": CODES, "a.weight_scale": SCALE, "b.weight": CODES}),
        ("the scale 'fc.scale'", {"fc.weight": CODES, "fc.scale": SCALE}),
        ("'fc.weight._scale'", {"fc.weight._data": CODES, "fc.weight._scale": SCALE}),
        ("_amax", {"fc.weight": CODES, "fc.weight_quantizer._amax": SCALE}),
        ("'fc_scale'", {"fc.weight": CODES, "fc_scale": SCALE}),
        ("'scales.fc.weight'", {"fc.weight": CODES, "scales.fc.weight": SCALE}),
        ("'fc.fp8_meta.scale_inv'", {"fc.weight": CODES, "fc.fp8_meta.scale_inv": SCALE}),
        ("'fc.w_scale'", {"fc.w": BYTES.astype("int8"), "fc.w_scale": SCALE}),
        ("'nvfp4'", {"fc.weight": BYTES, "fc.comfy_quant": layer_mark("nvfp4")}),
        ("fc.weight_scale", {"fc.weight": BYTES, "fc.weight_scale": SCALE}),
        ("'convrot'", {"weight": CODES, "comfy_quant": layer_mark("float8_e4m3fn", convrot=True)}),
        ("'fc.s_scale'", {"fc.q": BYTES, "fc.s_scale": SCALE}),
        ("no scales", {"e.mlp1_weight.blocks": np.zeros((1, 1, 1, 16), "uint8")}),
        ("GPTQ or AWQ", {"fc.qweight": BYTES}),
        ("bitsandbytes", {"fc.weight": BYTES, "fc.weight.absmax": SCALE}),
        ("compressed-tensors", {"fc.weight_packed": BYTES}),
        ("gpt-oss", {"e.down_proj_blocks": BYTES, "e.down_proj_scales": BYTES}),
        ("'fc.scales'", {"fc.weight": BYTES.astype("uint32"), "fc.scales": SCALE}),
    ],
)
def test_what_cannot_be_read_faithfully_is_refused(refused, cause, tensors):
    refused(cause, saved(tensors))


def test_a_weight_is_never_parted_from_its_scale(refused):
    source = saved({"fc.weight": CODES, "fc.scale_weight": SCALE})
    refused("choose a wider type", source, to="float8_e5m2")
    refused("--keep may match neither", source, "out", "--keep", "*scale*")
    refused("'mxfp8'", saved({"fc.weight": CODES}, metadata=layers("mxfp8")))


def test_parameters_that_are_only_named_like_scales_are_cast(convert):
    tensors = {"fc.weight": CODES, "fc.norm.scale": CODES[0], "pos": CODES, "logit_scale": SCALE}
    tensors |= {"upscale.weight": CODES, "upscale.bias": CODES[0], "fc_norm.scale": CODES[0]}
    assert convert(saved(tensors), "out", "--to", "float16").status == 0
    assert loaded("out").keys() == tensors.keys()
    assert loaded("out")["fc.weight"][2] == np.float16([448, -224]).tobytes()

"""Decoding checkpoints that are laid out here with NumPy, as other tools write them."""

import numpy as np
import pytest
from convert.models import config_of, loaded_folder, model_folder, weights

from lanewise import reference
from lanewise.convert import compressed
from lanewise.convert.losses import PART_VALUES

RANDOM = np.random.default_rng(0)
CODES = reference.cast(weights(6, 8), "float8_e4m3fn")
TILES = {"quant_method": "fp8", "weight_block_size": [4, 4]}


def compressed_tensors(*groups, **fields):
    config_groups = {f"group_{n}": {"weights": group} for n, group in enumerate(groups)}
    described = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    return described | {"config_groups": config_groups} | fields


def packed(codes, bits):
    """Along the rows, with the first code lowest."""
    per_word = 32 // bits
    unsigned = np.pad(codes + 2 ** (bits - 1), ((0, 0), (0, -codes.shape[1] % per_word)))
    words = unsigned.reshape(len(codes), -1, per_word) @ (2 ** (bits * np.arange(per_word)))
    return words.astype("uint32").view("int32")


def decoded(convert, *shards, **config):
    ran = convert(model_folder(*shards, **config), "out", "--to", "float32")
    assert ran.status == 0, ran.err
    assert "quantization_config" not in str(config_of("out"))
    return {
        name: np.frombuffer(data, "float32").reshape(shape)
        for name, (_, shape, data) in loaded_folder("out").items()
    }


def test_partial_tiles_take_their_size_from_the_config(convert):
    # A grid of 2 by 2 would also fit tiles of 96 by 80.
    codes, scales = reference.cast(weights(192, 160), "float8_e4m3fn"), weights(2, 2)
    out = decoded(
        convert,
        {"fc.weight": codes, "fc.input_scale": scales[0, :1]},
        {"fc.weight_scale_inv": scales, "norm.weight": scales[0]},
        text_config={"quantization_config": TILES | {"weight_block_size": [128, 128]}},
    )
    spread = scales.repeat(128, 0).repeat(128, 1)[:192, :160]
    assert out.keys() == {"fc.weight", "norm.weight"}
    assert np.array_equal(out["fc.weight"], codes.astype("float32") * spread)


@pytest.mark.slow
def test_a_row_of_tiles_that_is_larger_than_a_block(convert):
    codes = reference.cast(weights(5, PART_VALUES // 4 + 4), "float8_e4m3fn")
    scales = weights(2, codes.shape[1] // 4)
    out = decoded(convert, {"weight": codes, "weight_scale_inv": scales}, quantization_config=TILES)
    spread = scales.repeat(4, 0).repeat(4, 1)[:5]
    assert np.array_equal(out["weight"], codes.astype("float32") * spread)


@pytest.mark.parametrize("bits", [4, pytest.param(8, marks=pytest.mark.slow)])
def test_asymmetric_packed_integers_beside_another_format(convert, monkeypatch, bits):
    monkeypatch.setattr(compressed, "band_rows", lambda width, multiple, _: multiple)
    half = 2 ** (bits - 1)
    codes, points = (RANDOM.integers(-half, half, shape) for shape in [(19, 42), (19, 3)])
    scales = weights(19, 3).astype("float16")
    tensors = {
        "fc.weight_packed": packed(codes, bits),
        "fc.weight_scale": scales,
        "fc.weight_zero_point": packed(points.T, bits).T.copy(),
        "fc.weight_shape": np.array(codes.shape),
        "attention.k_scale": np.float32([1]),
    }
    group = {"num_bits": bits, "group_size": 14, "symmetric": False}
    described = compressed_tensors({"num_bits": 12 - bits, "group_size": 14}, group)
    out = decoded(convert, tensors, quantization_config=described)
    assert out.keys() == {"fc.weight"}
    assert np.array_equal(out["fc.weight"], (codes - points.repeat(14, 1)) * scales.repeat(14, 1))


@pytest.mark.slow
def test_one_scale_and_zero_point_for_a_tensor(convert):
    codes = RANDOM.integers(-128, 128, (700, 400), "int8")
    tensors = {"weight": codes, "weight_scale": np.float32([0.5])}
    tensors["weight_zero_point"] = np.int8([3])
    described = compressed_tensors({"symmetric": False}, format="int-quantized")
    out = decoded(convert, tensors, quantization_config=described)
    assert np.array_equal(out["weight"], (codes - 3.0) / 2)


def test_mxfp8_under_its_own_name(convert):
    codes = reference.cast(weights(3, 64), "float8_e4m3fn")
    scales = RANDOM.integers(120, 130, (3, 2), "uint8")
    tensors = {"fc.weight": codes, "fc.weight_scale_inv": scales}
    out = decoded(convert, tensors, quantization_config={"quant_method": "mxfp8"})
    expected = codes.astype("float32") * 2.0 ** (scales.repeat(32, 1) - 127.0)
    assert np.array_equal(out["fc.weight"], expected)


def test_gpt_oss_experts_are_transposed_except_in_the_publishers_layout(convert):
    blocks = RANDOM.integers(0, 256, (2, 5, 3, 16), "uint8")
    scales = RANDOM.integers(120, 130, (2, 5, 3), "uint8")
    tensors = {"experts.down_proj_blocks": blocks, "experts.down_proj_scales": scales}
    tensors |= {"mlp2_weight.blocks": blocks, "mlp2_weight.scales": scales}
    out = decoded(convert, tensors, quantization_config={"quant_method": "mxfp4"})
    magnitudes = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    values = np.concatenate([magnitudes, -magnitudes])[np.stack([blocks & 15, blocks >> 4], -1)]
    expected = values.reshape(2, 5, 3, 32) * 2.0 ** (scales[..., None] - 127.0)
    assert out.keys() == {"experts.down_proj", "mlp2_weight"}
    assert np.array_equal(out["mlp2_weight"], expected.reshape(2, 5, 96))
    assert np.array_equal(out["experts.down_proj"], expected.reshape(2, 5, 96).swapaxes(1, 2))


@pytest.mark.parametrize(
    ("cause", "described", "others"),
    [
        ("'gptq'", {"quant_method": "gptq"}, {}),
        ("'marlin-24'", compressed_tensors({}, format="marlin-24"), {}),
        ("3-bit", compressed_tensors({"num_bits": 3}), {}),
        ("transform_config", compressed_tensors({}, transform_config={"u": {}}), {}),
        ("'sub_block_structure'", compressed_tensors({"sub_block_structure": [1, 4]}), {}),
        ("'hadamard'", TILES | {"hadamard": 32}, {}),
        ("malformed", compressed_tensors(config_groups=[1]), {}),
        ("blocks of [0, 4]", TILES | {"weight_block_size": [0, 4]}, {}),
        ("fits none", TILES | {"weight_block_size": [2, 4]}, {}),
        ("reorders", TILES, {"fc.weight_g_idx": np.arange(8)}),
        ("'b.weight' has no scale", TILES, {"b.weight": CODES}),
        ("not finite", TILES, {"fc.weight_scale_inv": np.full((2, 2), -np.inf, "float32")}),
    ],
)
def test_what_cannot_be_decoded_is_refused(refused, cause, described, others):
    tensors = {"fc.weight": CODES, "fc.weight_scale_inv": weights(2, 2)} | others
    refused(cause, model_folder(tensors, quantization_config=described))


def test_a_weight_is_never_parted_from_its_scales(refused):
    tensors = {"fc.weight": CODES, "fc.weight_scale_inv": weights(2, 2)}
    source = model_folder(tensors, quantization_config=TILES)
    refused("choose a wider type", source, to="float8_e5m2")
    refused("--keep may match neither", source, "out", "--keep", "fc.weight")

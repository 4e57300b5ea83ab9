"""Quantizing a model's folder. test_transformers.py loads such models."""

import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from convert.models import config_of, loaded_folder, model_folder, raw, saved, weights

import lanewise as lw
from lanewise import reference
from lanewise.convert import compressed, steps
from lanewise.schemes import SCHEMES

LAYER = "model.layers.0.mlp.down_proj"
WEIGHT = f"{LAYER}.weight"
SMALL = weights(4, 32)


def bfloat16(*shape, seed=0):
    return lw.cast(weights(*shape, seed=seed), "bfloat16")


def is_ignored(layer, root="out"):
    """As compressed-tensors matches names."""
    ignore = config_of(root)["quantization_config"]["ignore"]
    return layer in ignore or any(re.match(each[3:], layer) for each in ignore if each[:3] == "re:")


@pytest.fixture
def small_bands_on_three_threads(monkeypatch):
    monkeypatch.setattr(compressed, "band_rows", lambda width, multiple, *_: max(16, multiple))
    monkeypatch.setattr(steps, "_LEAST_SHARED_PART_BYTES", 0)
    monkeypatch.setattr(steps, "get_num_threads", lambda: 3)
    threads = lw.get_num_threads()
    yield
    lw.set_num_threads(threads)


@pytest.mark.parametrize(
    ("name", "search"),
    [
        ("int4_asym", True),
        ("nvfp4", False),
        *(
            pytest.param(name, True, marks=pytest.mark.slow)
            for name in compressed.FORMAT_NAMES
            if name != "int4_asym"
        ),
    ],
)
def test_the_bytes_are_the_reference_s(convert, small_bands_on_three_threads, name, search):
    # 190 int8 codes do not fill their last int32.
    x = bfloat16(141, 190 if name == "int8" else 192)
    ran = convert(model_folder({WEIGHT: x}), "out", "--to", name, *["--no-search"] * (not search))
    scheme = SCHEMES[name]
    if scheme.scale_dtype == "float32":
        scheme = replace(scheme, scale_dtype="bfloat16")
    if "int4" in name:
        scheme = replace(scheme, block=(64,))
    q = reference.quantize(x, scheme, search=search and name != "mxfp8")
    codes = q.codes.view("uint8")
    if "int4" in name:
        codes = ((codes + 8) & 15) | ((((codes >> 4) + 8) & 15) << 4)
    if name == "int8":
        codes = np.pad(codes + np.uint8(128), ((0, 0), (0, 2)))
    out = loaded_folder("out")
    assert out.get(f"{WEIGHT}_packed", out.get(WEIGHT))[2] == codes.tobytes()
    assert out[f"{WEIGHT}_scale"][1:] == (q.scales.shape, q.scales.tobytes())

    decoded, exact = reference.dequantize(q, "float32"), x.astype("float64")
    (row,) = [line.split() for line in ran.out.splitlines() if line.startswith(WEIGHT)]
    error = np.linalg.norm(decoded - exact) / np.linalg.norm(exact)
    saved_bytes = x.nbytes - sum(len(data) for *_, data in out.values())
    assert float(row[3]) == pytest.approx(error, rel=0.01)
    assert row[4:] == [f"{saved_bytes / 1000:.1f}", "kB"]

    assert convert("out", "back", "--to", "float32").status == 0
    assert loaded_folder("back") == {WEIGHT: ("F32", x.shape, decoded.tobytes())}
    assert config_of("back") == {"model_type": "llama", "torch_dtype": "float32"}


@pytest.mark.parametrize("name", ["int4", "int4_asym"])
def test_quantizing_again_loses_nothing_more(convert, name):
    convert(model_folder({WEIGHT: bfloat16(16, 192)}), "once", "--to", name)
    convert("once", "back", "--to", "bfloat16")
    said = convert("back", "twice", "--to", name).out
    assert float(re.search(r"relative error is (\S+) in all", said)[1]) < 0.005


def test_the_index_says_which_files_are_the_model(convert):
    shards = {WEIGHT: "model.safetensors-00001-of-00001.safetensors"}
    shards["mtp.layers.0.mlp.up_proj.weight"] = "mtp.safetensors"
    for name, shard in (*shards.items(), ("w", "model_draft.safetensors")):
        saved({name: SMALL}, f"model/{shard}")
    Path("model/model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    Path("model/config.json").write_text("{}")
    assert "not quantized: model_draft" in convert("model", "out", "--to", "fp8").out
    assert loaded_folder("out").keys() == {*shards, *(f"{name}_scale" for name in shards)}


def test_fused_layers_share_a_global_scale_across_shards(convert):
    greatest = {"q_proj": 1, "k_proj": 8, "o_proj": 2, "mlp.0.w1": 4, "mlp.1.w1": 1}
    later = {"v_proj": 16, "mlp.0.w3": 2, "mlp.0.w2": 32, "mlp.1.w3": 0}
    shards = [
        {f"h.0.{name}.weight": np.full((16, 192), -a, np.float32) for name, a in each.items()}
        for each in (greatest, later)
    ]
    assert convert(model_folder(*shards), "out", "--to", "nvfp4").status == 0
    out = loaded_folder("out")
    found = [out[f"h.0.{name}.weight_global_scale"][2] for name in greatest | later]
    assert found == [np.float32(2688 / a).tobytes() for a in (16, 16, 2, 4, 1, 16, 4, 32, 1)]


@pytest.mark.parametrize(
    ("name", "keep", "cause"),
    [
        ("nvfp4", None, "decodes wrongly in nvfp4; choose one of fp8, int8, int4, mxfp4\n"),
        ("int4_asym", None, "cannot load in int4_asym"),
        ("fp8_block", None, "with --keep '*.experts.*'"),
        ("mxfp8", None, "'h.0.experts.0.w1.weight' is an expert's weight"),
        ("nvfp4", "*.experts.*", "(--keep), which transformers 5.27 cannot load"),
        ("int8", "*.experts.*", "(--keep), which transformers 5.27 cannot load"),
        ("mxfp4", None, "(its width is not a multiple of 32)"),
        ("fp8", "*.experts.1.*", "keep all of a layer's experts or none"),
    ],
)
def test_experts_that_transformers_would_not_load_are_refused(refused, name, keep, cause):
    tensors = {WEIGHT: SMALL}
    for expert in range(2):
        tensors[f"h.0.experts.{expert}.w1.weight"] = SMALL
        tensors[f"h.0.experts.{expert}.w2.weight"] = weights(32, 16)
    options = ["--keep", keep] if keep else []
    refused(cause, model_folder(tensors), "out", *options, to=name)


def test_what_is_left_is_explained_copied_and_ignored(convert):
    block = "language_model.model.layers.0"
    reasons = {
        "language_model.model.embed_tokens": "embedding",
        "language_model.lm_head": "head",
        "multi_modal_projector.linear_1": "not in the language model",
        "vision_tower.layers.0.mlp.down_proj": "not in the language model",
        "language_model.model.project_in": "outside the numbered blocks",
        f"{block}.block_sparse_moe.gate": "router",
        f"{block}.mlp.shared_expert_gate": "router",
        f"{block}.mystery": "not known to be a linear layer",
        f"{block}.mlp.down_proj": "--keep",
        f"{block}.mlp.up_proj": "its width is not a multiple of 64",
    }
    tensors = {f"{layer}.weight": SMALL for layer in reasons}
    tensors[f"{block}.mlp.up_proj.weight"] = weights(4, 24)
    tensors["language_model.model.layers.10.mlp.down_proj.weight"] = bfloat16(16, 192)
    source = model_folder(tensors, vision_config={})
    saved({"w": SMALL}, source / "consolidated.safetensors")
    saved({"w": SMALL}, source / "2_Dense/model.safetensors")
    ran = convert(source, "out", "--to", "int4", "--keep", "*model.layers.0.mlp.down*")
    before, after = loaded_folder(source), loaded_folder("out")
    for layer, reason in reasons.items():
        assert re.search(rf"{layer}\.weight .* kept: {reason}\n", ran.out)
        assert after[f"{layer}.weight"] == before[f"{layer}.weight"]
        assert is_ignored(layer)
    # These are the names that transformers gives the layers.
    assert is_ignored("lm_head") and is_ignored("model.language_model.layers.0.mlp.gate")
    assert is_ignored("model.language_model.layers.0.mlp.down_proj")
    assert not is_ignored("model.language_model.layers.10.mlp.down_proj")
    assert "Left out: consolidated.safetensors" in ran.out
    assert "Copied but not quantized: 2_Dense/model.safetensors" in ran.out


@pytest.mark.parametrize(
    ("cause", "tensors", "config"),
    [
        ("can only be cast, as with --to bfloat16", {"h.0.mlp.c_fc.weight": SMALL}, "gpt2"),
        ("'h.0.c_attn.weight' is a transposed", {"h.0.c_attn.weight": weights(32, 96)}, "new"),
        ("with --keep '*.experts.*'", {"h.0.experts.up": weights(2, 4, 32)}, "new"),
        ("its matrices: head (1)", {"lm_head.weight": SMALL}, "llama"),
        ("already quantized", {WEIGHT: SMALL, "h.1.fc1.qweight": SMALL}, "llama"),
    ],
)
def test_a_layout_that_is_not_understood_is_refused(refused, cause, tensors, config):
    refused(cause, model_folder(tensors, model_type=config), to="fp8")


def test_keeping_one_transposed_weight_does_not_hide_the_others(refused):
    tensors = {"h.0.attn.c_attn.weight": weights(32, 96), "h.0.mlp.c_fc.weight": SMALL}
    source = model_folder(tensors, model_type="new")
    refused("c_fc.weight' is a transposed", source, "out", "--keep", "*c_attn*", to="fp8")


def test_a_model_whose_matrices_are_split_on_loading_is_refused(refused):
    source = model_folder({"layers.0.attention.qkv_proj.weight": SMALL}, model_type="gte")
    refused("cannot load in nvfp4; choose fp8", source, to="nvfp4")


def test_a_layer_that_is_left_is_ignored_under_the_name_it_is_loaded_by(convert):
    tensors = {WEIGHT: SMALL, "transformer.h.0.mlp.c_fc_0.weight": SMALL}
    assert convert(model_folder(tensors, model_type="exaone"), "out", "--to", "fp8").status == 0
    ignored = config_of("out")["quantization_config"]["ignore"]
    patterns = [name.removeprefix("re:") for name in ignored if name.startswith("re:")]
    assert any(re.match(pattern, "model.layers.0.mlp.gate_proj") for pattern in patterns)


def test_a_model_whose_layers_are_all_renamed_on_loading_is_refused(refused):
    refused("renames", model_folder({WEIGHT: SMALL}, model_type="deepseek_v4"), to="fp8")


@pytest.mark.parametrize(("name", "value"), [("int4", np.nan), ("nvfp4", -np.inf)])
def test_a_weight_that_is_not_finite_is_refused(convert, small_bands_on_three_threads, name, value):
    x = bfloat16(144, 192)
    x[100, 5] = value
    ran = convert(model_folder({WEIGHT: x}), "out", "--to", name)
    assert ran.status == 2 and f"'{WEIGHT}' holds NaN or an infinity" in ran.err
    assert [path.name for path in Path().iterdir()] == ["model"]


@pytest.mark.slow
@pytest.mark.parametrize("factor", [2.0**-90, 2.0**100])
def test_the_error_of_values_whose_squares_leave_float32(convert, factor):
    x = weights(16, 64) * np.float32(factor)
    ran = convert(model_folder({WEIGHT: x}), "out", "--to", "fp8")
    assert 0.02 < float(re.search(r"relative error is (\S+) in all", ran.out)[1]) < 0.03


def test_bad_calls(refused):
    source = model_folder({WEIGHT: SMALL})
    refused("--saturate is for casts", source, "out", "--saturate", to="int8")
    refused("needs the model's folder", saved({WEIGHT: SMALL}), to="int8")
    model_folder({WEIGHT: SMALL}, quantization_config={"quant_method": "fp8"})
    refused("already quantized", source, to="int8")
    (source / "config.json").unlink()
    refused("has no config.json", source, to="int8")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_memory_does_not_grow_with_a_tensor_or_the_cores(tmp_path):
    source, shape = tmp_path / "model", (4096, 53248)
    size = 2 * shape[0] * shape[1]
    source.mkdir()
    (source / "config.json").write_text("{}")
    with open(source / "model.safetensors", "wb") as file:
        file.write(raw({WEIGHT: {"dtype": "BF16", "shape": shape, "data_offsets": [0, size]}}))
        file.truncate(file.tell() + size)
    program = (
        "import sys, lanewise, lanewise.cli\n"
        "lanewise.set_num_threads(64)\n"
        "try: lanewise.cli.main(sys.argv[1:])\n"
        "finally: print(open('/proc/self/status').read())"
    )
    for old, new, to in ("model", "tiles", "fp8_block"), ("tiles", "back", "bfloat16"):
        command = [sys.executable, "-c", program, "convert", old, new, "--to", to]
        ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
        assert int(re.search(r"VmHWM:\s*(\d+) kB", ran.stdout)[1]) * 1024 < 300e6

"""A scheme for each pattern, dry runs, the JSON report, and what servers need of a config."""

import json
import os
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from convert.models import config_of, loaded, loaded_folder, model_folder, saved, weights

import lanewise as lw

ATTENTION = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.o_proj"]
MLP = ["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"]
EXPERTS = [f"mlp.experts.{n}.{leaf}" for n in range(2) for leaf in ("w1", "w2", "w3")]


def model(*layers, shape=(16, 192), blocks=("model.layers.0", "model.layers.1"), **config):
    x = lw.cast(weights(*shape), "bfloat16")
    tensors = {f"{block}.{layer}.weight": x for block in blocks for layer in layers}
    tensors |= {"model.embed_tokens.weight": x, "lm_head.weight": x, "model.norm.weight": x[0]}
    return model_folder(tensors, **config)


def described(root="out"):
    return config_of(root)["quantization_config"]


def group_of(layer, kind="Linear"):
    """The group that a server gives a layer of that name and class, or None."""

    def has(targets):
        return any(t == layer or (t[:3] == "re:" and re.match(t[3:], layer)) for t in targets)

    groups = described()["config_groups"].values()
    by_name = [group for group in groups if has(group["targets"])]
    by_class = [group for group in groups if kind in group["targets"]]
    return None if has(described()["ignore"]) else next(iter(by_name + by_class), None)


def bits_of(*layers):
    return [group and group["weights"]["num_bits"] for group in map(group_of, layers)]


def test_a_scheme_for_each_pattern(convert):
    rules = ["*.1.mlp.down*=float32", "*down_proj*=int8", "*.0.self_attn.[qkv]*=int8"]
    options = [word for rule in rules for word in ("--scheme", rule)]
    ran = convert(model(*ATTENTION, *MLP), "out", "--to", "int4_asym", "--group", "32", *options)
    assert "Quantized 4 tensors to int8" in ran.out and "9 tensors to int4_asym" in ran.out
    out = loaded_folder("out")
    assert out["model.layers.1.mlp.down_proj.weight"][0] == "F32"
    assert out["model.layers.0.mlp.down_proj.weight_scale"][1] == (16, 1)
    assert out["model.layers.0.mlp.up_proj.weight_zero_point"][1] == (2, 6)
    for leaf, bits in {"self_attn.qkv_proj": [8, 4], "mlp.down_proj": [8, None]}.items():
        assert bits_of(*(f"language_model.layers.{n}.{leaf}" for n in range(2))) == bits
    assert "dequantize" not in described()
    assert convert("out", "back", "--to", "bfloat16").status == 0
    assert loaded_folder("back").keys() == loaded_folder("model").keys()


@pytest.mark.parametrize(("pattern", "bias"), [("b*", "F32"), ("b*bias", "BF16")])
def test_a_rule_overrules_what_a_cast_would_keep(convert, pattern, bias):
    tensors = dict.fromkeys(["b", "b.gate.bias", "c"], weights(2))
    source = saved(tensors | {"a": lw.cast(weights(9, 9), "bfloat16")})
    convert(source, "out", "--to", "fp16", "--scheme", "b=bf16", "--scheme", f"{pattern}=bf16")
    types = [code for _, (code, *_) in sorted(loaded("out").items())]
    assert types == ["F16", "BF16", bias, "F32"]


def test_an_embedding_is_quantized_only_by_a_pattern_of_its_own(convert):
    source, embedding = model(*MLP), "model.embed_tokens.weight"
    assert convert(source, "wide", "--to", "int4", "--scheme", "*=int8").status == 0
    assert embedding in loaded_folder("wide")
    ran = convert(source, "out", "--to", "int4", "--scheme", "*embed*=int4", "--scheme", "lm*=int4")
    assert {f"{embedding}_packed", "lm_head.weight_packed"} <= loaded_folder("out").keys()
    assert group_of("", "Embedding")["weights"]["num_bits"] == 4
    assert group_of("lm_head", "ParallelLMHead")["weights"]["num_bits"] == 4
    assert "SGLang 1.0 cannot load a quantized embedding" in ran.out


@pytest.mark.parametrize(
    ("cause", "line", "config"),
    [
        ("must be PATTERN=NAME", "int4 --scheme int8", {}),
        ("'int3' must be", "int4 --scheme *=int3", {}),
        ("matches no tensor", "int4 --scheme down_proj=int8", {}),
        ("narrower pattern first", "int4 --scheme *=int8 --scheme *down*=fp8", {}),
        ("to int8: norm (1)", "int4 --scheme *norm*=int8", {}),
        ("no --scheme can be int8", "bf16 --scheme *down*=int8", {}),
        ("must be one of 128, 64, 32", "int4 --group 16", {}),
        ("--group is for int4", "nvfp4 --group 32", {}),
        ("--group is for quantizing", "bf16 --group 32", {}),
        ("not a multiple of 128", "int4 --group 128", {}),
        ("join them into one matrix", "int4 --keep *k_proj*", {}),
        ("join them into one matrix", "int4 --scheme *.1.mlp.up*=int8", {}),
        ("can only be int8 or int4", "int4 --scheme *embed*=fp8", {}),
        ("the whole model has one scheme", "int4 --scheme *embed*=int8", {}),
        ("is tied to the embedding", "int4 --scheme lm*=int8", {"tie_word_embeddings": True}),
        ("have one scheme", "int4 --scheme *down*=int8", {"is_encoder_decoder": True}),
        ("must lie outside", "int4 --json out/config.json", {}),
        ("would replace the input", "int4 --json model/config.json --force", {}),
    ],
)
def test_bad_recipes(refused, cause, line, config):
    to, *options = line.split()
    refused(cause, model(*ATTENTION, *MLP, **config), "out", *options, to=to)


def test_experts_have_one_scheme(refused):
    refused(
        "all the experts one scheme", model(*EXPERTS), "out", "--scheme", "*w2*=int8", to="int4"
    )


def test_no_group_is_too_small_for_the_servers(refused):
    refused("its width is not a multiple of", model(*MLP, shape=(16, 48)), to="int4")


def test_ignore_names_layers(convert):
    """Some servers' layers have no prefix, or none with a number."""
    kept = ["self_attn.indexer.wk", "self_attn.indexer.weights_proj", "eh_proj"]
    assert convert(model(*ATTENTION, *kept), "out", "--to", "int4").status == 0
    assert bits_of("", "qkv_proj", "model.layers.self_attn.o_proj") == [4] * 3
    absent = ["proj_out", "cls.predictions.decoder", "score", "model.lm_head"]
    assert not any(bits_of(*absent, *(f"layers.1.{layer}" for layer in kept)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("to", "layers", "width", "inputs"),
    [
        ("fp8", MLP, 128, None),
        ("fp8", EXPERTS, 128, {"strategy": "token"}),
        ("fp8_block", MLP, 128, {"strategy": "group", "group_size": 128}),
        ("fp8_block", MLP, 192, None),
        ("mxfp8", MLP, 128, {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}),
    ],
)
def test_activations_are_stated_where_a_server_needs_them(convert, to, layers, width, inputs):
    ran = convert(model(*layers, shape=(128, width)), "out", "--to", to)
    dynamic = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": True}
    assert group_of("qkv_proj").get("input_activations") == (inputs and dynamic | inputs)
    assert described().get("dequantize", False) == bool(inputs)
    assert ("partial tiles" in ran.out) == (width == 192)


@pytest.mark.slow
def test_kept_experts_are_ignored_under_any_name(convert):
    source = model(*ATTENTION, *EXPERTS, blocks=("model.layers.0", "mtp.layers.0"))
    assert convert(source, "out", "--to", "fp8", "--keep", "mtp*").status == 0
    names = (f"{part}.layers.0.mlp.experts.0.gate_proj" for part in ("model", "mtp"))
    assert bits_of(*names) == [8, None]


@pytest.mark.parametrize("to", ["int4", "bfloat16"])
def test_a_dry_run_foretells_the_run(convert, to):
    line = [model(*MLP), "out", "--to", to, "--scheme", "*norm*=float32", "--json", "report.json"]
    said = convert(*line, "--dry-run").out
    foretold = json.loads(Path("report.json").read_text())
    assert (sorted(os.listdir()), foretold["status"]) == (["model", "report.json"], "dry run")
    assert re.search(r"model.norm.weight .* float32 +768 bytes\n", said)
    assert convert(*line).status == 0
    report = json.loads(Path("report.json").read_text())
    size = sum(path.stat().st_size for path in Path("out").iterdir())
    assert foretold["output_bytes"] == size and f"{size:,} bytes in all" in said
    for before, after in zip(foretold["tensors"], report["tensors"], strict=True):
        assert before.items() <= after.items()
    written = sum(len(data) for *_, data in loaded_folder("out").values())
    assert sum(tensor["new_bytes"] for tensor in report["tensors"]) == written
    assert report["status"] == "written"
    assert to != "int4" or 0.08 < report["relative_error"] < 0.11


def test_the_report_of_a_refused_cast_is_saved(convert):
    source = saved({"w": np.float32([1e9, 1e-20, 1])})
    assert convert(source, "out", "--to", "fp16", "--json", "report.json").status == 1
    report = json.loads(Path("report.json").read_text())
    assert (report["status"], report["overflowed"], report["became_zero"]) == ("refused", 1, 1)


def test_only_what_may_be_a_hub_name_is_sent_to_the_hub(convert, refused, monkeypatch):
    source, asked = model(*MLP), []
    hub = SimpleNamespace(snapshot_download=lambda name, **_: asked.append(name) or str(source))
    monkeypatch.setitem(sys.modules, "huggingface_hub", hub)
    for slip in "modle", "model/vae", "wieghts/a.safetensors", "a/b/c":
        refused(f"there is no file or folder {Path(slip)}", slip)
    assert (convert("owner/name-1.5B", "out", "--to", "fp16").status, asked) == (
        0,
        ["owner/name-1.5B"],
    )
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    refused("pip install huggingface_hub", "owner/name")

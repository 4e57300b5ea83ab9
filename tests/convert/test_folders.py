"""Model folders: shards, the index, the config and everything beside them."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from convert.models import loaded, saved, weights
from platforms import needs

from lanewise import reference

INDEX = "model.safetensors.index.json"
SHARDS = [f"model-0000{n}-of-00002.safetensors" for n in (1, 2)]
WEIGHT_MAP = {"a": SHARDS[0], "ids": SHARDS[0], "b": SHARDS[1]}
CONFIG = {"model_type": "bert", "torch_dtype": "float32", "text_config": {"dtype": "float32"}}
COPIED = ["tokenizer.json", "spiece.model", "1_Pooling/config.json", ".gitattributes"]
LEFT_OUT = ["pytorch_model.bin", "pytorch_model.bin.index.json", "tf_model.h5", "onnx/model.onnx"]


def write(path, value, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value, ensure_ascii=False, indent=1), encoding, newline="\r\n")


def read(path):
    return json.loads(Path(path).read_bytes())


def files(folder):
    return {
        path.relative_to(folder).as_posix() for path in Path(folder).rglob("*") if path.is_file()
    }


@pytest.fixture
def model(convert):
    root = Path("model")
    saved({"a": weights(4, 4), "ids": np.arange(3)}, root / SHARDS[0])
    saved({"b": weights(5)}, root / SHARDS[1])
    write(root / INDEX, {"metadata": {"total_size": 108, "note": 1}, "weight_map": WEIGHT_MAP})
    write(root / "config.json", CONFIG)
    for name in COPIED + LEFT_OUT:
        write(root / name, {"name": name})
    return root


def as_in_a_cache(model):
    snapshot, blobs = Path("cache/snapshots/abc"), Path("cache/blobs")
    blobs.mkdir(parents=True)
    for number, name in enumerate(files(model)):
        (link := snapshot / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(model / name, blobs / str(number))
        link.symlink_to(f"{'../' * (name.count('/') + 2)}blobs/{number}")
    return snapshot


@pytest.mark.parametrize("arrange", [Path, pytest.param(as_in_a_cache, marks=needs.LINKS)])
def test_a_sharded_model(convert, model, arrange):
    ran, out = convert(arrange(model), "out", "--to", "bfloat16"), Path("out")
    assert ran.status == 0
    assert files(out) == {INDEX, "config.json", *SHARDS, *COPIED}
    assert not any(path.is_symlink() for path in out.rglob("*"))
    assert all((out / name).read_bytes() == (model / name).read_bytes() for name in COPIED)
    assert f"Left out: {', '.join(sorted(LEFT_OUT))}\n" in ran.out.replace(os.sep, "/")
    assert loaded(out / SHARDS[1])["b"][2] == reference.cast(weights(5), "bfloat16").tobytes()
    metadata = {"total_size": 2 * 21 + 24, "note": 1}
    assert read(out / INDEX) == {"metadata": metadata, "weight_map": WEIGHT_MAP}
    changed = {"torch_dtype": "bfloat16", "text_config": {"dtype": "bfloat16"}}
    assert read(out / "config.json") == CONFIG | changed


def test_8_bits_leave_the_config_alone(convert, model):
    convert(model, "out", "--to", "float8_e5m2")
    assert Path("out/config.json").read_bytes() == (model / "config.json").read_bytes()
    assert read(f"out/{INDEX}")["metadata"]["total_size"] == 16 + 24 + 20


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_as_any_editor_saves_it_gains_the_type(convert, model, encoding):
    config = {"model_type": "bert", "id2label": {"0": "é猫"}}
    write(model / "config.json", config, encoding)
    convert(model, "out", "--to", "float16")
    assert read("out/config.json") == config | {"torch_dtype": "float16"}


def test_parts_of_a_model_in_subfolders(convert, model):
    saved({"w": weights(2)}, model / "2_Dense/model.safetensors")
    for name in "2_Dense/config.json", "2_Dense/pytorch_model.bin", "3_Dense/pytorch_model.bin":
        write(model / name, {"in_features": 2})
    for name in ".git/HEAD", "._model.safetensors":
        write(model / name, 0)
    said = convert(model, "out", "--to", "float16").out
    assert f"beside it: {Path('3_Dense/pytorch_model.bin')}" in said
    assert files("out") - {INDEX, "config.json", *SHARDS, *COPIED} == {
        "2_Dense/model.safetensors",
        "2_Dense/config.json",
        "3_Dense/pytorch_model.bin",
    }
    assert loaded("out/2_Dense/model.safetensors")["w"][0] == "F16"
    assert read("out/2_Dense/config.json") == {"in_features": 2}


@pytest.mark.parametrize("arrange", [Path, as_in_a_cache])
@needs.LINKS
def test_what_is_not_the_models_is_left_out_and_listed(convert, model, arrange):
    root = arrange(model)
    private = [".env", ".ssh", "1_Pooling/.netrc", "hf_token.txt", "server.pem"]
    for name in private:
        write(root / name.replace(".ssh", ".ssh/config"), "secret")
    write(Path("home/diary"), "secret")
    saved({"secret": weights(2)}, "home/tuned.safetensors")
    links = {"NOTICE": "home/diary", "docs": "home", "env": root / ".env"}
    links["model-tuned.safetensors"] = "home/tuned.safetensors"
    for name, target in links.items():
        (root / name).symlink_to(Path(target).absolute())
    (root / "LICENSE").symlink_to("tokenizer.json")
    said = convert(root, "out", "--to", "bfloat16").out
    assert files("out") == {INDEX, "config.json", "LICENSE", *SHARDS, *COPIED}
    assert f"out of the model: {', '.join(sorted(links))}\n" in said
    assert all(name in said.split("Left out:")[1] for name in private)
    assert all(name in said.split("Copied:")[1].split("\n")[0] for name in COPIED)


@pytest.mark.parametrize("arrange", [Path, as_in_a_cache])
@needs.LINKS
def test_a_folder_of_links_to_one_model(convert, refused, model, arrange):
    root = arrange(model).absolute()
    Path("links").mkdir()
    for name in INDEX, "config.json", "tokenizer.json", *SHARDS:
        Path("links", name).symlink_to(root / name)
    assert convert("links", "out", "--to", "bfloat16").status == 0
    assert files("out") == files("links")
    write(Path("docker/config.json"), {"auths": "secret"})
    Path("links/config.json").unlink()
    Path("links/config.json").symlink_to("../docker/config.json")
    refused("outside the model", "links", "again")


def test_a_variants_folder_stays_true(convert, refused):
    for folder in "fp16", "bf16":
        saved({"w": weights(2)}, f"model/{folder}/model.safetensors")
        write(Path("model", folder, "config.json"), {})
    refused(f"{Path('model/fp16')} would be untrue", "model", to="float32")
    assert "Left out: fp16" in convert("model", "out", "--to", "bfloat16").out
    assert files("out") == {"bf16/model.safetensors", "bf16/config.json"}


def test_training_state_and_other_data_are_copied_unread(convert, model):
    names = ["optimizer.pt", "scheduler.pt", "rng_state_0.pth", "training_args.bin", "scaler.pt"]
    names += ["optimizer.safetensors", "step1/mp_rank_00_model_states.pt", "voices/af.pt"]
    for name in names:
        write(model / name, name)
    assert convert(model, "out", "--to", "bfloat16").status == 0
    assert [read(f"out/{name}") for name in names] == names


@pytest.mark.parametrize(
    ("tags", "to", "expected"),
    [
        (["", ".fp16"], "bfloat16", {"": ""}),
        (["", ".fp16", "_bf16"], "float16", {"": "", ".fp16": ".fp16"}),
        ([".bf16", ".fp32"], "float16", {"": ".fp32"}),
        (["_pruned", "_fp16_pruned"], "bfloat16", {"_pruned": "_pruned"}),
        (["_fp8_e4m3fn_ema"], "bfloat16", {"_ema": "_fp8_e4m3fn_ema"}),
        (["-fp8-e4m3fn_scaled", "_fp16"], "bfloat16", {"": "_fp16"}),
        (["-fp16-fix"], "bfloat16", {"-fp16-fix": "-fp16-fix"}),
        (["-f16-vae", "-f16"], "bfloat16", {"-f16-vae": "-f16-vae", "": "-f16"}),
        (["", ".non_ema"], "float16", {"": "", ".non_ema": ".non_ema"}),
    ],
)
def test_a_variants_name_stays_true(convert, tags, to, expected):
    for tag in tags:
        saved({f"from{tag}": weights(2)}, f"model/model{tag}.safetensors")
    ran = convert("model", "out", "--to", to)
    assert {name: list(loaded(f"out/{name}")) for name in files("out")} == {
        f"model{new}.safetensors": [f"from{old}"] for new, old in expected.items()
    }
    for tag in set(tags) - set(expected.values()):
        assert f"model{tag}.safetensors" in ran.out.split("Left out:")[1]


@pytest.mark.parametrize("index", ["model.safetensors.index.fp16.json", INDEX])
def test_a_sharded_variant_on_its_own_takes_the_plain_name(convert, index):
    weight_map = {
        name: shard.replace("-", ".fp16-", 1) for name, shard in zip("ab", SHARDS, strict=True)
    }
    for name, shard in weight_map.items():
        saved({name: weights(2)}, f"model/{shard}")
    write(Path("model", index), {"weight_map": weight_map})
    assert "Renamed: " in convert("model", "out", "--to", "bfloat16").out
    assert files("out") == {INDEX, *SHARDS}
    assert read(f"out/{INDEX}")["weight_map"] == {"a": SHARDS[0], "b": SHARDS[1]}


def test_two_variants_may_not_take_one_name(refused):
    for name in "model.fp32", "model_fp32":
        saved({"w": weights(2)}, f"model/{name}.safetensors")
    refused("would both become model.safetensors", "model")


def test_an_overflow_in_the_last_shard_leaves_no_folder(convert, model):
    saved({"b": np.float32([1e6])}, model / SHARDS[1])
    assert convert(model, "out", "--to", "float16").status == 1
    assert list(Path().iterdir()) == [model]


@pytest.mark.parametrize(
    "text",
    [
        "../x.safetensors",
        "a/../../x.safetensors",
        "..\\x.safetensors",
        "C:x",
        "{}/x.safetensors",
        3,
    ],
)
def test_an_index_may_not_leave_the_folder(refused, model, text):
    saved({"b": weights(5)}, "x.safetensors")
    text = text.format(Path.cwd()) if isinstance(text, str) else text
    write(model / INDEX, {"weight_map": {"b": text}})
    refused("not a path within the folder", model)


@pytest.mark.parametrize(
    ("cause", "name", "value"),
    [
        ("missing", INDEX, {"weight_map": {"a": "absent.safetensors"}}),
        ("has no tensor 'b'", INDEX, {"weight_map": {"b": SHARDS[0]}}),
        ("weight_map", INDEX, {}),
        ("JSON object", "config.json", []),
        ("quantized", "config.json", {"quantization_config": {"bits": 4}}),
        ("quantized", "config.json", {"text_config": {"quantization": {"bits": 4}}}),
        ("quantized", "quantize_config.json", {}),
        (SHARDS[1], SHARDS[1], "text"),
    ],
)
def test_bad_folders(refused, model, cause, name, value):
    write(model / name, value)
    refused(cause, model)


def test_scales_mark_a_quantized_model(refused):
    saved({"a.weight_scale_inv": weights(1)}, "model/model.safetensors")
    refused("already quantized", "model")


def test_a_folder_of_pickles(refused):
    write(Path("model/pytorch_model.bin"), 0)
    refused("pickles or other formats such as pytorch_model.bin", "model")


@pytest.mark.parametrize(("cause", "target"), [("missing file", "absent"), ("holds it", ".")])
@needs.LINKS
def test_bad_links(refused, model, cause, target):
    (model / "link").symlink_to(target)
    refused(cause, model)


@pytest.mark.slow
def test_minilm_in_bfloat16_equals_pytorchs_own_cast(convert):
    torch, hub = pytest.importorskip("torch"), pytest.importorskip("huggingface_hub")
    from safetensors.torch import load_file

    patterns = ["*.json", "*.txt", "model.safetensors"]
    source = hub.snapshot_download(
        "sentence-transformers/all-MiniLM-L6-v2", allow_patterns=patterns
    )
    assert convert(source, "out", "--to", "bfloat16").status == 0
    before, after = (load_file(f"{folder}/model.safetensors") for folder in (source, "out"))
    assert before.keys() == after.keys()
    for name, x in before.items():
        expected = x.to(torch.bfloat16) if x.is_floating_point() else x
        assert (after[name].dtype, after[name].shape) == (expected.dtype, expected.shape)
        assert torch.equal(after[name].view(torch.uint8), expected.view(torch.uint8))
    assert read("out/config.json")["torch_dtype"] == "bfloat16"
    assert {"tokenizer.json", "vocab.txt", "1_Pooling/config.json"} <= files("out")

"""Converting GGUF files, which the `gguf` package writes and reads, and llama.cpp runs."""

import json
import re
import shutil
import struct
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import lanewise as lw

gguf = pytest.importorskip("gguf")
pytestmark = pytest.mark.slow
needs_llama_cpp = pytest.mark.skipif(
    not shutil.which("llama-perplexity"), reason="llama.cpp is not on the PATH"
)

WIDTH, HIDDEN = 256, 320
TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
TEXT = bytes(np.random.default_rng(0).integers(33, 127, 600, np.uint8)).decode()


def llama_tensors(layers, experts=0, hidden=HIDDEN):
    """`ffn_down` has rows that are too short for a k-quant. The norms make some inputs large."""
    rng, stack = np.random.default_rng(0), (experts,) if experts else ()
    shapes = {"token_embd": (len(TOKENS), WIDTH), "output": (len(TOKENS), WIDTH)}
    shapes["output_norm"] = (WIDTH,)
    for layer in range(layers):
        own = {f"attn_{name}": (WIDTH, WIDTH) for name in ("q", "k", "v", "output")}
        own |= {"attn_norm": (WIDTH,), "ffn_norm": (WIDTH,)}
        own |= {"ffn_gate_inp": (experts, WIDTH)} if experts else {}
        for name, shape in {
            "gate": (hidden, WIDTH),
            "up": (hidden, WIDTH),
            "down": (WIDTH, hidden),
        }.items():
            own[f"ffn_{name}{'_exps' if experts else ''}"] = (*stack, *shape)
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in own.items()}
    return {
        f"{name}.weight": rng.lognormal(-0.5, 0.7, shape).astype("float32")
        if len(shape) == 1
        else (rng.standard_normal(shape, "float32") / 16).astype("f4" if "inp" in name else "f2")
        for name, shape in shapes.items()
    }


def saved(tensors, path="model.gguf", layers=1, experts=0, hidden=HIDDEN, alignment=32, **options):
    """A tensor may be a pair of its bytes and its type."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_block_count(layers)
    writer.add_context_length(256)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(hidden)
    writer.add_head_count(4)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(TOKENS)
    writer.add_token_scores([0.0] * len(TOKENS))
    writer.add_token_types([2, 3, 3, *[6] * 256])
    if experts:
        writer.add_expert_count(experts)
        writer.add_expert_used_count(2)
    if alignment != 32:
        writer.add_custom_alignment(alignment)
    for name, tensor in tensors.items():
        data, type = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path(path)


def loaded(path):
    """Each tensor's type and data, and the metadata."""
    reader = gguf.GGUFReader(path)
    tensors = {x.name: (x.tensor_type.name.lower(), np.array(x.data)) for x in reader.tensors}
    fields = {
        key: (x.types, x.contents()) for key, x in reader.fields.items() if key[:5] != "GGUF."
    }
    return tensors, fields


def types_in(path):
    return {name: type for name, (type, _) in loaded(path)[0].items()}


def llama(program, *arguments):
    command = [f"llama-{program}", *map(str, arguments)]
    ran = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=300)
    assert ran.returncode == 0, ran.stderr[-2000:]


class Tiny(NamedTuple):
    model: Path
    short_run: tuple
    log_probabilities: np.ndarray


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    model = saved(llama_tensors(2), folder / "f16.gguf", layers=2)
    (folder / "text").write_text(TEXT)
    short_run = "-f", folder / "text", "-c", 128, "-b", 128, "-t", 1
    return Tiny(model, short_run, predicted(model, short_run))


def predicted(model, short_run):
    """From the file that llama-perplexity saves, since it may exit before its log is printed."""
    path = Path(model).with_suffix(".logits")
    llama("perplexity", "-m", model, *short_run, "--kl-divergence-base", path)
    context, vocabulary, chunks = np.fromfile(path, "<i4", 3, offset=8)
    row = [("scale", "<f4", 1), ("least", "<f4", 1), ("codes", "<u2", vocabulary + vocabulary % 2)]
    rows = np.fromfile(path, row, offset=20 + 4 * context * chunks)
    assert len(rows) > 200
    return rows["codes"][:, :vocabulary] * rows["scale"].astype(float) + rows["least"]


def divergence(model, tiny):
    """Half the mean square of the changes, which is the KL divergence while they are small."""
    changes, odds = (
        predicted(model, tiny.short_run) - tiny.log_probabilities,
        np.exp(tiny.log_probabilities),
    )
    return (odds * changes**2).sum(axis=1).mean() / 2


@needs_llama_cpp
@pytest.mark.parametrize("to", ["q8_0", "q6_k", "q5_k_m", "q4_k_m", "q5_1", "q5_0", "q4_0", "bf16"])
def test_llama_cpp_runs_each_type_as_well_as_its_own(convert, tiny, to):
    assert convert(tiny.model, "ours.gguf", "--to", to).status == 0
    llama("quantize", tiny.model, "theirs.gguf", to, 1)
    assert types_in("ours.gguf") == types_in("theirs.gguf")
    assert Path("ours.gguf").stat().st_size <= Path("theirs.gguf").stat().st_size
    # On so small a model luck is worth a fifth, and one bit less would make it four times as much.
    assert divergence("ours.gguf", tiny) < 1.5 * divergence("theirs.gguf", tiny) + 2e-5


@needs_llama_cpp
@pytest.mark.parametrize(("layers", "experts"), [(9, 0), (2, 8)])
def test_the_mix_is_that_of_llama_quantize(convert, layers, experts):
    tensors = llama_tensors(layers, experts, hidden=256)
    model = saved(tensors, layers=layers, experts=experts, hidden=256)
    assert convert(model, "ours.gguf", "--to", "q4_k_m").status == 0
    llama("quantize", model, "theirs.gguf", "q4_k_m", 1)
    assert types_in("ours.gguf") == types_in("theirs.gguf")


@needs_llama_cpp
def test_both_formats_of_llama_imatrix_guide_the_search(convert, tiny):
    for format in ("gguf", "dat"):
        options = "-o", f"i.{format}", "--output-format", format
        llama("imatrix", "-m", tiny.model, *options, *tiny.short_run)
        ran = convert(tiny.model, f"{format}.gguf", "--to", "q4_k_m", "--imatrix", f"i.{format}")
        assert ran.status == 0, ran
    convert(tiny.model, "plain.gguf", "--to", "q4_k_m")
    name = "blk.0.attn_q.weight"
    x, sums = loaded(tiny.model)[0][name][1], loaded("i.gguf")[0][f"{name}.in_sum2"][1]

    def weighted_error(path):
        q = lw.Quantized(loaded(path)[0][name][1], None, "q4_k", x.shape)
        return ((lw.dequantize(q) - x) ** 2 * sums).sum()

    assert weighted_error("gguf.gguf") < 0.95 * weighted_error("plain.gguf")
    assert weighted_error("dat.gguf") == pytest.approx(weighted_error("gguf.gguf"), rel=1e-3)
    assert np.isfinite(divergence("gguf.gguf", tiny))


def test_the_metadata_is_kept_and_each_tensor_is_what_quantize_gives(convert):
    tensors = llama_tensors(1) | {
        "blk.0.ssm_conv1d.weight": np.ones((32, 32), "float32"),
        "blk.0.odd.weight": np.ones((3, 33), "float16"),
        "blk.0.long.weight": np.random.default_rng(0).standard_normal((2, 700, 256), "float32"),
    }
    model = saved(tensors, alignment=64)
    options = "--to", "Q4_K_M", "--scheme", "*attn_k*=q8_0", "--scheme", "*ffn_up*=f32"
    options += "--keep", "*attn_q*"
    assert convert(model, "out.gguf", *options, "--dry-run", "--json", "plan.json").status == 0
    assert not Path("out.gguf").exists()
    assert convert(model, "out.gguf", *options).status == 0
    assert (
        json.loads(Path("plan.json").read_text())["output_bytes"] == Path("out.gguf").stat().st_size
    )

    written, fields = loaded("out.gguf")
    assert fields.pop("general.file_type")[1] == gguf.LlamaFileType.MOSTLY_Q4_K_M
    assert fields.pop("general.quantization_version")[1] == 2
    assert fields == loaded(model)[1]
    assert list(written) == list(tensors)
    wanted = {"attn_k": "q8_0", "attn_q": "f16", "attn_v": "q6_k", "ffn_up": "f32", "long": "q4_k"}
    wanted |= {"ffn_down": "q8_0", "attn_norm": "f32", "ssm_conv1d": "f32", "odd": "f16"}
    assert {name: written[f"blk.0.{name}.weight"][0] for name in wanted} == wanted
    for name, (type, data) in written.items():
        x = tensors[name]
        assert np.array_equal(
            data, x if type[0] == "f" else lw.quantize(x, type, search=True).codes
        )


def test_back_to_16_bits_from_our_types_and_the_packages(convert):
    x = np.random.default_rng(0).standard_normal((1100, 256), "float32")
    types = gguf.GGMLQuantizationType
    stored = {"a.weight": (lw.quantize(x, "q5_k").codes, types.Q5_K)}
    stored["b.weight"] = gguf.quantize(x, types.Q4_1), types.Q4_1
    assert convert(saved(stored), "out.gguf", "--to", "f16").status == 0
    for name, (_, data) in loaded("out.gguf")[0].items():
        assert np.array_equal(data, gguf.dequantize(*stored[name]).astype("float16"))
    again = convert("model.gguf", "q8.gguf", "--to", "q8_0")
    assert "2 of the tensors were quantized before" in again.out
    expected = lw.quantize(gguf.dequantize(*stored["b.weight"]), "q8_0", search=True).codes
    assert np.array_equal(loaded("q8.gguf")[0]["b.weight"][1], expected)


def test_a_split_model_gives_the_same_file(convert, refused):
    tensors = llama_tensors(1)
    convert(saved(tensors), "whole.gguf", "--to", "q4_0")
    saved(tensors, "part.gguf", split_max_tensors=5)
    assert convert("part-00002-of-00003.gguf", "joined.gguf", "--to", "q4_0").status == 0
    assert Path("joined.gguf").read_bytes() == Path("whole.gguf").read_bytes()
    first = "part-00001-of-00003.gguf"
    refused("input", first, "part-00003-of-00003.gguf", "--force", to="q4_0")
    shutil.copy(first, "part-00002-of-00003.gguf")
    refused("is not part 2", first, to="q4_0")
    Path("part-00002-of-00003.gguf").unlink()
    refused("part-00002-of-00003.gguf is missing", first, to="q4_0")
    refused("its name must end", shutil.copy(first, "renamed.gguf"), to="q4_0")


def test_each_expert_has_its_own_importance(convert, refused):
    rng = np.random.default_rng(0)
    x, sums = rng.standard_normal((2, 3, 256), "float32"), np.zeros((2, 256), "float32")
    sums[0] = rng.choice([1, 64], 256)
    model = saved({"e.weight": x})
    saved({"e.weight.in_sum2": sums}, "i.gguf")
    assert convert(model, "out.gguf", "--to", "q4_k_m", "--imatrix", "i.gguf").status == 0
    guided, unreached = loaded("out.gguf")[0]["e.weight"][1]
    assert np.array_equal(guided, lw.quantize(x[0], "q4_k", importance=sums[0]).codes)
    assert np.array_equal(unreached, lw.quantize(x[1], "q4_k").codes)
    for cause, entry in [
        ("made for another model", {"e.weight.in_sum2": sums[0]}),
        ("no entry for any weight", {"other.weight.in_sum2": sums}),
        ("negative or not finite", {"e.weight.in_sum2": sums * np.float32(np.nan)}),
    ]:
        ran = convert(model, "bad.gguf", "--to", "q4_0", "--imatrix", saved(entry, "i.gguf"))
        assert (ran.status, cause in ran.err, Path("bad.gguf").exists()) == (2, True, False)
    Path("i.dat").write_text("some text")
    refused("no importance matrix", model, "bad.gguf", "--imatrix", "i.dat", to="q4_0")


@pytest.mark.parametrize(("value", "cause"), [(np.nan, "holds NaN"), (1e12, "too large")])
def test_a_weight_that_cannot_be_stored_is_named(convert, value, cause):
    ran = convert(saved({"a.weight": np.full((2, 32), value, "f4")}), "out.gguf", "--to", "q8_0")
    assert (ran.status, Path("out.gguf").exists()) == (2, False)
    assert re.search(f"a.weight.*{cause}", ran.err)


def test_options_that_do_not_apply(refused):
    model = saved({"a.weight": np.ones((2, 32), "float32")})
    refused("cannot hold int4", model, to="int4")
    refused("--group is not for", model, "out", "--group", 64, to="q4_0")
    refused("must end in .gguf", model, "out.safetensors", to="q4_0")
    refused("no weight that", model, "out", "--keep", "*", to="q4_0")


def test_a_rule_that_no_tensor_can_follow_is_refused(convert, refused):
    shapes = {"a.weight": (2, 32), "odd.weight": (2, 33), "a_norm.weight": (32,)}
    model = saved({name: np.ones(shape, "float32") for name, shape in shapes.items()})
    refused("not a matrix", model, "out", "--scheme", "*norm*=f16", to="q8_0")
    refused("no multiple of 32", model, "out", "--scheme", "odd*=q4_0", to="q8_0")
    rules = "--scheme", "*norm*=f32", "--scheme", "odd*=f16", "--scheme", "a.*=q4_k"
    ran = convert(model, "out.gguf", "--to", "q8_0", *rules)
    assert (ran.status, "a larger type than a k-quant" in ran.out) == (0, True)


def test_a_header_that_lists_too_few_tensors_is_refused(refused):
    model = saved({"a.weight": np.ones((2, 32), "f4"), "b.weight": np.ones((2, 32), "f4")})
    whole = model.read_bytes()
    model.write_bytes(whole[:8] + struct.pack("<Q", 1) + whole[16:])
    refused("it is damaged: it has", model, to="q8_0")


def test_a_damaged_header_never_gives_a_traceback(convert, refused):
    whole = saved(
        {"a.weight": np.ones((2, 32), "f4"), "b.weight": np.ones((2, 32), "f4")}
    ).read_bytes()
    damaged, listing = Path("damaged.gguf"), whole.index(b"a.weight") - 8
    for size in (4, 20, 500, listing + 20, len(whole) - 1):
        damaged.write_bytes(whole[:size])
        refused("truncated", damaged, to="q8_0")
    damaged.write_bytes(whole[:4] + struct.pack(">I", 3) + whole[8:])
    refused("big-endian", damaged, to="q8_0")
    for place in [*range(4, 120, 3), *range(listing, listing + 96, 2)]:
        damaged.write_bytes(whole[:place] + b"\xf1\xff" + whole[place + 2 :])
        ran = convert(damaged, "out.gguf", "--to", "q8_0", "--dry-run")
        assert ran.status == 0 or (ran.status, ran.err.count("\n")) == (2, 1), place

"""transformers gives the same logits for a quantized model as for the one decoded from it."""

import runpy
import sys
from pathlib import Path

import pytest
from convert.models import config_of, loaded_folder, model_folder

from lanewise.convert.compressed import FORMAT_NAMES

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples" / "quantize_model.py"
ENCODER = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
DECODER = ENCODER | {"num_key_value_heads": 2, "pad_token_id": 0, "eos_token_id": 2}
VISION = ENCODER | {"image_size": 28, "patch_size": 14}
T5 = {"vocab_size": 96, "d_model": 64, "d_kv": 32, "d_ff": 128, "num_layers": 1, "num_heads": 2}
GEMMA = {"text_config": DECODER | {"head_dim": 32}, "vision_config": VISION}

WHISPER = {"vocab_size": 96, "d_model": 64, "num_mel_bins": 4, "max_source_positions": 8}
WHISPER |= {f"{end}_token_id": 0 for end in ("pad", "bos", "eos", "decoder_start")}
for side in "encoder", "decoder":
    WHISPER |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 128}
TIED = DECODER | {"tie_word_embeddings": True}
STACKED = DECODER | {"num_local_experts": 4, "head_dim": 32}
TILED = DECODER | {"hidden_size": 128, "intermediate_size": 256}
T5 |= {"decoder_start_token_id": 0}

# A class, its config, its type, the schemes, and further options.
MODELS = [
    ("LlamaForCausalLM", TIED, "bfloat16", FORMAT_NAMES, ""),
    ("LlamaForCausalLM", TILED, "bfloat16", ["fp8_block"], ""),
    ("LlamaForCausalLM", DECODER, "bfloat16", ["int4_asym", "nvfp4"], "--scheme *down_proj*=int8"),
    ("LlamaForCausalLM", DECODER, "float32", ["int4"], "--scheme *embed*=int4 --scheme lm*=int4"),
    ("LlamaForCausalLM", TIED, "bfloat16", ["int8"], "--scheme *embed*=int8"),
    ("Qwen2ForCausalLM", DECODER, "float16", ["int4", "nvfp4"], "--keep *layers.1.mlp*"),
    ("Phi3ForCausalLM", DECODER, "float32", ["fp8"], ""),
    ("MixtralForCausalLM", DECODER, "bfloat16", ["fp8", "int8", "int4", "mxfp4"], ""),
    ("MixtralForCausalLM", DECODER, "bfloat16", ["int8"], "--scheme *experts*=int4"),
    ("MixtralForCausalLM", TILED, "bfloat16", ["fp8_block", "mxfp8"], "--keep *.experts.*"),
    ("GptOssForCausalLM", STACKED, "bfloat16", ["int4"], "--keep *.experts.*"),
    ("FalconForCausalLM", ENCODER, "bfloat16", ["int8", "int4"], ""),
    ("BertForMaskedLM", ENCODER, "bfloat16", ["int4"], ""),
    ("T5ForConditionalGeneration", T5, "bfloat16", ["int8", "int4_asym", "nvfp4"], ""),
    ("WhisperForConditionalGeneration", WHISPER, "float32", ["int4", "fp8"], ""),
    ("Gemma3ForConditionalGeneration", GEMMA, "bfloat16", ["int4"], "--keep *layers.0.self_attn*"),
    ("ViTForImageClassification", VISION, "bfloat16", ["int4"], "--keep *.0.intermediate*"),
]


def outputs(torch, model_class, folder):
    """Its logits, and any tokens that it generates. Generating comes first, as users do it."""
    model, problems = model_class.from_pretrained(folder, output_loading_info=True)
    assert not any(problems.values()), problems
    tokens, ramp = torch.arange(3, 20)[None], torch.linspace(0, 1, 3 * 28 * 28)
    given = {
        "input_ids": tokens,
        "pixel_values": ramp.reshape(1, 3, 28, 28),
        "input_features": ramp[:64].reshape(1, 4, 16),
    }
    inputs = {model.main_input_name: given[model.main_input_name]}
    generated = model.generate(**inputs, max_new_tokens=3).tolist() if model.can_generate() else []
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = tokens
    with torch.no_grad():
        return model(**inputs).logits, generated


def test_transformers_loads_every_scheme(convert):
    """It is one test, so that only one process pays for the imports."""
    pytest.importorskip("compressed_tensors")
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    for number, (name, config, dtype, schemes, options) in enumerate(MODELS):
        model_class, source = getattr(transformers, name), f"{number}-{name}"
        model = model_class(model_class.config_class(**config)).to(getattr(torch, dtype))
        model.save_pretrained(source, max_shard_size="40KB")
        original = outputs(torch, model_class, source)[0].float()
        for scheme in schemes:
            quantized, decoded = f"{source}-{scheme}", f"{source}-{scheme}-decoded"
            assert convert(source, quantized, "--to", scheme, *options.split()).status == 0
            assert convert(quantized, decoded, "--to", config_of(quantized)["dtype"]).status == 0
            got, generated = outputs(torch, model_class, quantized)
            expected, tokens = outputs(torch, model_class, decoded)
            assert torch.equal(got, expected) and generated == tokens, quantized
            error = (got - original).norm() / original.norm()
            assert 0 < error < (0.4 if "4" in scheme + options else 0.1), quantized

    check_gpt_oss(convert, torch)


def check_gpt_oss(convert, torch):
    """transformers has a decoder of its own for these experts."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks = torch.randint(0, 256, (2, 64, 3, 16), dtype=torch.uint8)
    scales = torch.randint(115, 130, (2, 64, 3), dtype=torch.uint8)
    source = model_folder({"up_proj_blocks": blocks.numpy(), "up_proj_scales": scales.numpy()})
    assert convert(source, "experts", "--to", "bfloat16").status == 0
    expected = convert_moe_packed_tensors(blocks, scales).contiguous()
    data = expected.view(torch.uint8).numpy().tobytes()
    assert loaded_folder("experts") == {"up_proj": ("BF16", tuple(expected.shape), data)}


def test_the_example(monkeypatch, capsys):
    pytest.importorskip("compressed_tensors")
    pytest.importorskip("transformers")
    monkeypatch.setattr(sys, "argv", [EXAMPLE.name, "--to", "int8", "--tokens", "128"])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    original, int8 = (line.split() for line in capsys.readouterr().out.splitlines()[1:])
    size, _, error, divergence, *_, perplexity, _ = int8
    assert (size, error) == ("163.2", "0.0084") and 0 < float(divergence) < 0.02
    assert float(perplexity) == pytest.approx(float(original[-2]), rel=0.05)

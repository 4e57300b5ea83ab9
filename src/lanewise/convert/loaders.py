"""What the programs that load a compressed-tensors model need, and where they fall short.

Each table holds for the version that is named before it. Those of transformers were found by
running it, and those of the servers by reading their source.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from lanewise.convert import layers
from lanewise.convert.compressed import Group
from lanewise.convert.weights import StoredTensor, brief
from lanewise.schemes import E8M0, Scheme

Chosen = Mapping[StoredTensor, str]
"""The name of the scheme of each weight that is quantized."""
Left = Mapping[StoredTensor, str]
"""The reason why each other tensor is not."""

TRANSFORMERS = "transformers 5.27"
# While it sets these models up, it reads `weight`, which a packed layer does not have.
_NEED_UNPACKED_WEIGHTS = {
    *("t5", "mt5", "umt5", "longt5", "switch_transformers", "pix2struct", "udop", "pop2piano"),
    *("mamba", "mamba2", "falcon_mamba", "recurrent_gemma", "gpt_bigcode", "nanochat"),
    *("modernbert", "modernbert-decoder", "clip", "siglip", "siglip2", "dinov2", "dinov3_vit"),
    *("falcon", "rwkv"),
}
# It splits or joins these models' matrices as it loads them, which few schemes survive.
_SCHEMES_OF_SPLIT_MODELS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("gte", "jina_embeddings_v3", "hrm_text"), ("fp8",)),
    **dict.fromkeys(("param2moe", "sarvam_moe"), ("fp8", "mxfp4")),
    "olmo_hybrid": ("fp8", "fp8_block", "mxfp8"),
    "nomic_bert": (),
}
# It builds these models' layers under such other names, or classes, that no config finds them.
_UNMATCHED_MODELS = {
    *("ergo", "deepseek_v4", "mistral_large4", "molmo2", "molmo3", "cosmos3_edge", "cosmos3_omni"),
    *("unlimited_ocr", "nemo_speechlm", "cohere_asr", "cohere_asr_v2", "ibert"),
    *("llama4", "llama4_text"),
}
# It stacks a layer's experts as it loads them, with a decoder that takes few schemes.
_SCHEMES_OF_EXPERTS = ("fp8", "int8", "int4", "mxfp4")
_SCHEMES_BESIDE_PLAIN_EXPERTS = ("fp8", "fp8_block", "mxfp8")

VLLM = "vLLM 0.36"
_SCHEMES_OF_EMBEDDINGS = ("int8", "int4")
# It builds the embeddings of these models, among others, so that they can be quantized.
_TAKE_QUANTIZED_EMBEDDINGS = {
    *("llama", "mistral", "qwen3", "qwen3_moe", "granite", "apertus", "exaone4", "chatglm"),
    *("ernie4_5_moe", "minimax_m2", "bailing_moe"),
}

SGLANG = "SGLang 1.0"
GROUP_SIZES = (128, 64, 32)
"""Of integers, in both servers."""
# Its kernel for integers takes a width that is a multiple of this.
_MARLIN_WIDTH = 64
# It builds some layers of these models without names, so it cannot tell which the config means.
_HAVE_UNNAMED_LAYERS = ("phi", "persimmon", "falcon_h1")


def needs_bfloat16(scheme: Scheme) -> bool:
    """Whether transformers decodes the weights to bfloat16, whatever the type of the model."""
    return scheme.scale_dtype == E8M0 or scheme.has_global_scale


def needs_activations(name: str, weights: Sequence[StoredTensor]) -> bool:
    """Whether the servers take these weights only if the config has their inputs quantized too."""
    if name == "fp8":
        return any(map(layers.experts_of, weights))
    return name == "mxfp8" or (name == "fp8_block" and not _partial_tile(weights))


def should_dequantize(groups: Sequence[Group], config: dict[str, Any]) -> bool:
    """Whether transformers is told to decode the weights as it loads, not at the first call.

    It then leaves the activations alone. But it decodes every weight by the first group's scheme.
    """
    first, *others = groups
    is_needed = "Embedding" in first.targets or _is_used_before_a_call(config)
    return not others and (is_needed or first.has_activations)


def _is_used_before_a_call(config: dict[str, Any]) -> bool:
    # `generate` runs an encoder on its own, which is no call of the whole model.
    is_encoder_decoder = config.get("is_encoder_decoder") or "decoder_start_token_id" in config
    return bool(is_encoder_decoder) or str(config.get("model_type")) in _NEED_UNPACKED_WEIGHTS


def cautions(chosen: Chosen, left: Left, config: dict[str, Any]) -> Iterator[str]:
    """Which loaders cannot take the model, though transformers can."""
    model_type, names = str(config.get("model_type")), set(chosen.values())
    if len(names) > 1:
        yield (
            f"{TRANSFORMERS} loads a model of several schemes as it is, but not with "
            "dequantize=True."
        )
    if misfit := _partial_tile([weight for weight in chosen if chosen[weight] == "fp8_block"]):
        yield (
            f"{VLLM} and {SGLANG} cannot load the partial tiles of {misfit.name}; "
            "they take this model in fp8."
        )
    integers = (weight for weight, name in chosen.items() if name.startswith("int"))
    if misfit := next((weight for weight in integers if weight.shape[1] % _MARLIN_WIDTH), None):
        yield f"{SGLANG} has no kernel for integers of the width of {misfit.name}."
    if any(map(layers.is_embedding, chosen)):
        yield f"{SGLANG} cannot load a quantized embedding."
        has_head = sum(map(layers.has_row_for_each_token, (*chosen, *left))) > 1
        if config.get("tie_word_embeddings") or not has_head:
            yield f"{VLLM} cannot load a quantized embedding that is also the head."
        elif model_type not in _TAKE_QUANTIZED_EMBEDDINGS:
            yield f"{VLLM} is not known to load a quantized embedding in a {model_type} model."
    is_uneven = len(names) > 1 or any(map(layers.is_linear_in_a_block, left))
    if is_uneven and model_type in _HAVE_UNNAMED_LAYERS:
        yield f"{SGLANG} serves a {model_type} model only if all its layers have one scheme."


def _partial_tile(weights: Sequence[StoredTensor]) -> StoredTensor | None:
    """A weight with a partial tile where servers have none: along a row, or within a join."""
    for weight in weights:
        rows, width = weight.shape
        if width % 128 or (rows % 128 and layers.is_joined_to_a_later_layer(weight)):
            return weight
    return None


def refuse_unmatched_model(root: Path, config: dict[str, Any]) -> None:
    if (model_type := str(config.get("model_type"))) in _UNMATCHED_MODELS:
        raise ValueError(
            f"{root} is a {model_type} model, whose layers {TRANSFORMERS} renames or rebuilds as "
            "it loads them, and then leaves at random values; choose a 16-bit type"
        )


def refuse_unloadable(root: Path, chosen: Chosen, left: Left, config: dict[str, Any]) -> None:
    names = sorted(set(chosen.values()))
    _refuse_schemes(root, names, config)
    _refuse_experts(names, chosen, left)
    _refuse_split_joins(chosen, left)
    for weight in filter(layers.has_row_for_each_token, chosen):
        if chosen[weight] not in _SCHEMES_OF_EMBEDDINGS:
            raise _refusal(weight, f"can only be {' or '.join(_SCHEMES_OF_EMBEDDINGS)}")
        if not layers.is_embedding(weight) and config.get("tie_word_embeddings"):
            raise _refusal(weight, "is tied to the embedding; quantize that instead")
        if layers.is_embedding(weight) and len(names) > 1:
            raise _refusal(
                weight,
                f"is an embedding, which {TRANSFORMERS} loads quantized only if the whole model "
                f"has one scheme, not {' and '.join(names)}",
            )


def _refuse_schemes(root: Path, names: Sequence[str], config: dict[str, Any]) -> None:
    model_type = str(config.get("model_type"))
    model = f"{root} is a {model_type} model"
    schemes = _SCHEMES_OF_SPLIT_MODELS.get(model_type)
    if schemes is not None and (len(names) > 1 or names[0] not in schemes):
        raise ValueError(
            f"{model}, whose matrices {TRANSFORMERS} splits or joins as it loads them, and cannot "
            f"load in {' with '.join(names)}; choose {' or '.join(schemes) or 'a 16-bit type'}"
        )
    if len(names) > 1 and _is_used_before_a_call(config):
        raise ValueError(
            f"{model}, which {TRANSFORMERS} runs only if its weights have one scheme, not "
            f"{' and '.join(names)}; leave some as they are with --keep instead"
        )


def _refuse_experts(names: Sequence[str], chosen: Chosen, left: Left) -> None:
    experts = list(filter(layers.experts_of, chosen))
    for expert in experts:
        if (name := chosen[expert]) != chosen[experts[0]]:
            raise _refusal(
                expert,
                f"would be {name} and other experts {chosen[experts[0]]}, but {TRANSFORMERS} "
                "decodes them all alike; give all the experts one scheme",
            )
        if name not in _SCHEMES_OF_EXPERTS:
            fault = "decodes wrongly" if name == "nvfp4" else "cannot load"
            advice = f"choose one of {', '.join(_SCHEMES_OF_EXPERTS)}"
            if name in _SCHEMES_BESIDE_PLAIN_EXPERTS:
                advice += ", or leave the experts as they are with --keep '*.experts.*'"
            raise _refusal(
                expert, f"is an expert's weight, which {TRANSFORMERS} {fault} in {name}; {advice}"
            )

    stacks = set(map(layers.experts_of, experts))
    for expert in filter(layers.experts_of, left):
        state = f"is an expert's weight, and would stay unquantized ({left[expert]})"
        if unfit := [name for name in names if name not in _SCHEMES_BESIDE_PLAIN_EXPERTS]:
            raise _refusal(
                expert,
                f"{state}, which {TRANSFORMERS} cannot load in a model of {unfit[0]}; "
                "fp8 loads with its experts quantized or kept",
            )
        if layers.experts_of(expert) in stacks:
            raise _refusal(
                expert,
                f"{state} while other experts of its layer are quantized, which no loader takes; "
                "keep all of a layer's experts or none",
            )


def _refuse_split_joins(chosen: Chosen, left: Left) -> None:
    joins: dict[tuple[str, int], list[StoredTensor]] = defaultdict(list)
    for weight in (*chosen, *filter(layers.is_linear_in_a_block, left)):
        if not layers.experts_of(weight):
            joins[layers.joined_layer_of(weight), weight.shape[1]].append(weight)
    for first, *others in joins.values():
        for other in others:
            if chosen.get(first) != chosen.get(other):
                raise _refusal(
                    first,
                    f"would be {chosen[first]} and {brief(other.name)} {chosen.get(other, 'kept')}"
                    f", but {VLLM} and {SGLANG} join them into one matrix; treat them alike",
                )


def _refusal(weight: StoredTensor, fault: str) -> ValueError:
    return ValueError(f"{weight.path}: {brief(weight.name)} {fault}")

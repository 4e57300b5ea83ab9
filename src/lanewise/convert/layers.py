"""Which of a model's tensors are the weights of linear layers, judged by names and shapes.

A checkpoint does not say what kind of layer a matrix belongs to. So only those with the well-known
name of a linear layer, in one of the model's numbered blocks, are taken for one.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from lanewise.convert.weights import StoredTensor, Tensor, brief

QUANTIZABLE_TYPES = ("bfloat16", "float16", "float32")

_LINEAR = re.compile(
    r"(\w+_)?proj(_\w+)?|[qkvo]|w?qkv|w[qkvo123]|wi(_[01])?|w_pack|query|key|value|query_key_value"
    r"|dense(_h_to_4h|_4h_to_h)?|fc([12]|_in|_out)|c_attn|q_attn|c_fc|(q|k|v|out)_lin"
    r"|lin(ear)?_?[12]|(intermediate|output)_dense|(input|output)_linear",
    re.IGNORECASE,
)
_ROUTERS = "gate|router"
_ROUTER = re.compile(rf"(.*\.)?({_ROUTERS}|\w*expert_gate|\w*rout(er|ing)\w*)(\..*)?")
_EMBEDDING = re.compile(r".*(embed|_emb\b|relative_attention_bias).*|(.*\.)?(wte|wpe|shared)")
_HEADS = r"\w*heads?|cls|(pre_)?classifier|score|pooler|embed_out|qa_outputs"
_HEAD = re.compile(rf"(.*\.)?({_HEADS})(\..*)?")
# A head that is tied to the embedding is not in the file. These are its other names.
_TIED_HEADS = (
    r"proj_out|output(_projection)?|vocab_projector|unembed\w*|lm_loss|pred_layer\.proj|decoder"
)
_TOKEN_EMBEDDING = re.compile(r"(.*\.)?(embed_tokens|word_embeddings|tok_embeddings|wte|embed_in)")
_TOKEN_HEAD = re.compile(r"(.*\.)?(lm_head|embed_out)")
# Servers build DeepSeek's indexer, and the input of its draft layer, partly of plain layers.
_PLAIN_IN_SERVERS = re.compile(r".*\.(indexer\..*|eh_proj)")
# These set the time steps and decays of recurrent layers. They are small, and errors add up there.
_RECURRENT_GATE = re.compile(r"(.*\.)?(dt_proj|x_proj|in_proj_(a|b|ba))")
_TOWERS = r"\w*(?:vision|visual|audio|image|speech|modal|projector|connector|resampler)\w*|vit|vpm"
_TOWER = re.compile(rf"(.*\.)?({_TOWERS})\..*")
_IN_BLOCK = r"(.*\.)?\d+\."
_FUSED_EXPERTS = re.compile(r"expert|moe")
_EXPERT = re.compile(r"(?P<experts>.*\.experts)\.\d+\.\w+\.weight")

# These models have Conv1D layers, whose weights are the transposes of linear ones.
_TRANSPOSED_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp")
_CONV1D_LAYERS = (".c_attn", ".q_attn", ".c_fc", ".c_proj")

# A server joins each of these sets of sibling layers into one matrix, under the name beside it.
_JOINED_BY_SERVERS = {
    ("q_proj", "k_proj", "v_proj"): "qkv_proj",
    ("query", "key", "value"): "qkv_proj",
    ("wq", "wk", "wv"): "wqkv",
    ("q", "k", "v"): "qkv_proj",
    ("q_a_proj", "kv_a_proj_with_mqa"): "fused_qkv_a_proj_with_mqa",
    ("in_proj_qkv", "in_proj_z"): "in_proj_qkvz",
    ("gate_proj", "up_proj"): "gate_up_proj",
    ("w1", "w3"): "gate_up_proj",
    ("wi_0", "wi_1"): "wi",
}
_JOIN_OF = {leaf: leaves for leaves in _JOINED_BY_SERVERS for leaf in leaves}

# transformers 5.27 saves vision models under the first of these endings, and loads the second.
_RENAMED_ENDINGS = {
    r"attention\.(attention|self)\.query": "attention.q_proj",
    r"attention\.(attention|self)\.key": "attention.k_proj",
    r"attention\.(attention|self)\.value": "attention.v_proj",
    r"attention\.output\.dense": "attention.o_proj",
    r"intermediate\.dense": "mlp.fc1",
    r"output\.dense": "mlp.fc2",
}
# It renames these models' layers as it loads them, and `ignore` must have the new names.
_RENAMED_IN_MODELS = {
    "exaone": {r"c_fc_0": "gate_proj", r"c_fc_1": "up_proj", r"c_proj": "down_proj"},
    "axk2": {r"W_down": "mlp.fc1", r"W_up": "mlp.fc2", r"q_b_proj": "q_gate_proj"},
}


class LayerChoice:
    """Tells the weights that can be quantized from the rest, in one model."""

    def __init__(self, config: dict[str, Any], tensors: Sequence[Tensor]) -> None:
        self._config = config
        self._names = {tensor.name for tensor in tensors}
        self._has_conv1d_layers = any(map(_is_gpt2_attention, tensors))
        self._is_multimodal = any(
            key.endswith("_config") and re.fullmatch(rf"{_TOWERS}|thinker_config", key)
            for key in config
        )

    def reason_to_leave(self, tensor: StoredTensor) -> str | None:
        """Why a tensor is not quantized, or None if it is. Raises if no loader could take it."""
        layer, rank = layer_of(tensor), len(tensor.shape)
        if not tensor.float_format or (rank > 1 and tensor.type not in QUANTIZABLE_TYPES):
            return "its type"
        if tensor.name.endswith("bias"):
            return "bias"
        if rank < 2:
            return "norm" if re.search(r"norm|\bln", layer, re.IGNORECASE) else "not a matrix"
        if self._is_multimodal and _TOWER.fullmatch(tensor.name):
            return "not in the language model"
        if rank > 2 and "conv" not in layer and _FUSED_EXPERTS.search(tensor.name):
            advice = f"leave the experts as they are with --keep {_experts_pattern(tensor)!r}"
            raise _not_understood(tensor, "holds several experts in one tensor", advice)
        if rank > 2:
            return "convolution" if tensor.name.endswith("weight") else "not a matrix"
        for reason, pattern in (
            ("head", _HEAD),
            ("embedding", _EMBEDDING),
            ("router", _ROUTER),
            ("gate of a recurrent layer", _RECURRENT_GATE),
            ("servers do not quantize it", _PLAIN_IN_SERVERS),
        ):
            if pattern.fullmatch(layer):
                return reason
        if not re.match(_IN_BLOCK, layer):
            return "outside the numbered blocks"
        if not self._is_linear(tensor):
            return "not known to be a linear layer"
        if self._is_transposed(tensor):
            advice = "such a model can only be cast, as with --to bfloat16"
            raise _not_understood(tensor, "is a transposed weight, as in GPT-2's Conv1D", advice)
        return None if tensor.size else "empty"

    def _is_linear(self, tensor: Tensor) -> bool:
        parent, _, leaf = layer_of(tensor).rpartition(".")
        # PyTorch's MultiheadAttention reads the weight of its out_proj without calling it.
        is_read_directly = f"{parent}.in_proj_weight" in self._names
        return (
            tensor.name.endswith(".weight")
            and bool(_LINEAR.fullmatch(leaf))
            and not is_read_directly
        )

    def _is_transposed(self, tensor: Tensor) -> bool:
        is_conv1d = self._has_conv1d_layers and layer_of(tensor).endswith(_CONV1D_LAYERS)
        return is_conv1d or self._config.get("model_type") in _TRANSPOSED_MODELS

    def ignored(self, left: Collection[Tensor], quantized: Collection[Tensor]) -> list[str]:
        """The names and patterns that tell a loader which layers are not quantized.

        A loader matches them against its own names for the layers. Those may have other prefixes
        than the file's, and they include layers that the file lacks, such as a tied head.
        """
        matrices = [each for each in left if len(each.shape) == 2 and each.name.endswith(".weight")]
        names = {layer_of(each) for each in matrices if not is_embedding(each)}
        patterns = []
        if not any(_TOKEN_HEAD.fullmatch(layer_of(each)) for each in quantized):
            names.add("lm_head")
            patterns += [rf"(.*\.)?({_HEADS})(\.|$)", rf"(?!{_IN_BLOCK})(.*\.)?({_TIED_HEADS})$"]
        if self._is_multimodal:
            patterns.append(rf"(.*\.)?({_TOWERS})(\.|$)")
        if any(map(_ROUTER.fullmatch, names)):
            patterns.append(rf".*\.({_ROUTERS})$")
        # Each loader has its own names for an expert's layers, however the file stores them.
        kept = {each.name.partition(".experts.")[0] for each in left if _is_in_experts(each)}
        stacks = filter(None, map(experts_of, quantized))
        patterns += _patterns([f"{layer}.experts" for layer in sorted(kept)], stacks, r"(\.|$)")

        covered = re.compile("|".join(patterns) or "(?!)")
        rest = [name for name in self._loaded_names(matrices) if not covered.match(name)]
        patterns += _patterns(rest, self._loaded_names(quantized, joined=True))
        return sorted(names) + [f"re:{pattern}" for pattern in patterns]

    def targets(
        self, weights: Sequence[Tensor], others: Sequence[Tensor], is_default: bool
    ) -> list[str]:
        """What tells a loader the layers of one scheme. `others` have other schemes."""
        targets = ["Linear"] if is_default else []
        if others and any(map(experts_of, weights)):
            targets.append(r"re:.*\.experts\.\d+\.")
        if any(map(is_embedding, weights)):
            targets.append("Embedding")  # vLLM gives it no name.
        # To a server a head is no linear layer, so it is always named.
        named = [
            weight
            for weight in weights
            if not is_embedding(weight) and (has_row_for_each_token(weight) or not is_default)
        ]
        ours, theirs = (self._loaded_names(each, joined=True) for each in (named, others))
        return targets + [f"re:{pattern}" for pattern in _patterns(list(ours), theirs)]

    def _loaded_names(self, weights: Iterable[Tensor], joined: bool = False) -> Iterator[str]:
        """The names that loaders give the layers, apart from their prefixes."""
        renamed = _RENAMED_IN_MODELS.get(str(self._config.get("model_type")), {})
        endings = _RENAMED_ENDINGS if "patch_size" in self._config else renamed
        for layer in map(layer_of, weights):
            yield layer
            for old, new in endings.items():
                if found := re.search(rf"\b{old}$", layer):
                    yield layer[: found.start()] + new
                    break
            parent, _, leaf = layer.rpartition(".")
            if joined and leaf in _JOIN_OF:
                yield f"{parent}.{_JOINED_BY_SERVERS[_JOIN_OF[leaf]]}"


def _patterns(layers: Sequence[str], others: Iterable[str], end: str = "$") -> list[str]:
    """Patterns that match the layers under any prefix, by endings that none of the others has."""
    leaves = {layer.rpartition(".")[2] for layer in layers}
    alike = (other for other in others if other.rpartition(".")[2] in leaves)
    taken = {ending for other in alike for ending in _endings(other)}
    patterns = []
    for layer in layers:
        if shortest := next((each for each in _endings(layer) if each not in taken), None):
            patterns.append(rf"(.*\.)?{re.escape(shortest)}{end}")
        elif re.match(_IN_BLOCK, layer):
            patterns.append(re.escape(layer) + end)
        else:
            patterns.append(rf"(?!{_IN_BLOCK})(.*\.)?{re.escape(layer)}{end}")
    return list(dict.fromkeys(patterns))


def layer_of(tensor: Tensor) -> str:
    return tensor.name.removesuffix(".weight")


def joined_layer_of(tensor: Tensor) -> str:
    """A name that is the same for all the layers that a server joins into one."""
    parent, _, leaf = layer_of(tensor).rpartition(".")
    return f"{parent}.{_JOIN_OF.get(leaf, [leaf])[0]}"


def is_joined_to_a_later_layer(tensor: Tensor) -> bool:
    leaf = layer_of(tensor).rpartition(".")[2]
    return leaf in _JOIN_OF.get(leaf, ())[:-1]


def is_linear_in_a_block(tensor: Tensor) -> bool:
    layer = layer_of(tensor)
    is_matrix = len(tensor.shape) == 2 and layer != tensor.name
    return is_matrix and bool(
        re.match(_IN_BLOCK, layer) and _LINEAR.fullmatch(layer.rpartition(".")[2])
    )


def experts_of(tensor: Tensor) -> str | None:
    """The set of experts that a weight belongs to, if it is one expert's."""
    found = _EXPERT.fullmatch(tensor.name)
    return found["experts"] if found else None


def _experts_pattern(tensor: Tensor) -> str:
    """A shell pattern for all the tensors that hold experts as this one does."""
    parent = layer_of(tensor).rpartition(".")[0].rpartition(".")[2]
    return f"*.{parent}.*"


def _is_in_experts(tensor: Tensor) -> bool:
    return ".experts." in tensor.name and len(tensor.shape) > 1 and "bias" not in tensor.name


def is_embedding(tensor: Tensor) -> bool:
    layer = layer_of(tensor)
    return bool(_EMBEDDING.fullmatch(layer)) and not _HEAD.fullmatch(layer)


def has_row_for_each_token(tensor: Tensor) -> bool:
    """Whether it is a language model's embedding or head."""
    layer = layer_of(tensor)
    return bool(_TOKEN_EMBEDDING.fullmatch(layer) or _TOKEN_HEAD.fullmatch(layer))


def _is_gpt2_attention(tensor: Tensor) -> bool:
    """A linear layer would have the query, key and value in its rows, not its columns."""
    is_attention = tensor.name.endswith("c_attn.weight") and len(tensor.shape) == 2
    return is_attention and tensor.shape[1] == 3 * tensor.shape[0]


def _endings(layer: str) -> list[str]:
    """`a.b.c` gives `c`, `b.c` and `a.b.c`."""
    parts = layer.split(".")
    return [".".join(parts[start:]) for start in reversed(range(len(parts)))]


def _not_understood(tensor: StoredTensor, fault: str, advice: str) -> ValueError:
    return ValueError(
        f"{tensor.path}: {brief(tensor.name)} {fault}, which compressed-tensors cannot hold; "
        f"{advice}"
    )

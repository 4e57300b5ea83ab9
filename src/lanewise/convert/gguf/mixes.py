"""Which type each tensor of a GGUF model gets. A name means what it does in llama.cpp."""

from __future__ import annotations

import math
import re

from lanewise.convert.gguf.container import Gguf
from lanewise.convert.weights import Tensor
from lanewise.schemes import GGUF_SCHEMES

_NARROW_ROWS = {"q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"}
"""What stands in for a k-quant in rows that are no multiple of 256. It is at least as accurate."""

# llama.cpp reads these with operations that take only floats, or they are too small to matter.
_UNQUANTIZED = {
    "a norm": r"norm\.weight$",
    "a router": r"ffn_gate_inp",
    "a convolution": r"conv|\.patch_(embd|merger)|sam\.(neck\.|net_)",
    "a table of positions or token types": r"pos(ition)?_embd|token_types|attn_rel_b|\.rel_pos",
    "a small mixing weight": r"altup|laurel|per_layer_model_proj|"
    r"time_mix_(first|[wvag]\d|decay_w\d|lerp_fused)\.",
}
_VALUES = re.compile(r"attn_(v|qkv|kv_b)\.weight$")


def reason_to_keep(tensor: Tensor) -> str | None:
    """Why a tensor must keep its type, whatever is asked for."""
    if tensor.type.startswith("int") or tensor.type == "float64":
        return "its type"
    if math.prod(tensor.shape[:-1]) < 2 or not tensor.size:
        return "not a matrix"
    if not tensor.name.endswith("weight"):
        return "not a weight"
    return next((why for why, name in _UNQUANTIZED.items() if re.search(name, tensor.name)), None)


def fitting(type: str, tensor: Tensor) -> str | None:
    """The type itself, or else one whose blocks fill the tensor's rows, if there is one."""
    choices = type, _NARROW_ROWS.get(type, type)
    return next((x for x in choices if tensor.shape[-1] % GGUF_SCHEMES[x].length == 0), None)


class Mix:
    """Gives more bits to the tensors whose errors cost a model most."""

    def __init__(self, model: Gguf) -> None:
        architecture = model.value("general.architecture", str, "")

        def count(key: str) -> int:
            return int(model.value(f"{architecture}.{key}", int, 0))

        names = [tensor.name for tensor in model.tensors]
        self._output = "output.weight" if "output.weight" in names else "token_embd.weight"
        self._layers = count("block_count")
        values = sorted(filter(_VALUES.search, names), key=lambda name: (_layer(name), name))
        self._values = {name: number for number, name in enumerate(values)}
        # In both kinds of model, attention is so small a part that its bits are nearly free.
        self._has_eight_experts = count("expert_count") == 8
        shares_heads = count("attention.head_count_kv") not in (0, count("attention.head_count"))
        self._is_70b = self._layers == 80 and shares_heads

    def type_of(self, tensor: Tensor, mix: str) -> str:
        name, usual = tensor.name, mix.removesuffix("_m")
        is_medium = usual in ("q4_k", "q5_k")
        if name == self._output:
            return "q8_0" if usual == "q8_0" else "q6_k"
        if self._has_eight_experts and (name in self._values or name.endswith("attn_k.weight")):
            return "q8_0"
        if self._has_eight_experts and name.endswith("attn_output.weight") and is_medium:
            return "q5_k"
        if is_medium and name in self._values:
            if _needs_more_bits(self._values[name], len(self._values)):
                return "q6_k"
            return "q5_k" if self._is_70b else usual
        if is_medium and "ffn_down" in name and _needs_more_bits(_layer(name), self._layers):
            return "q6_k"
        return usual


def _needs_more_bits(layer: int, layers: int) -> bool:
    """The first eighth of the layers, the last eighth, and every third one between them."""
    early = layers // 8
    return not early <= layer < 7 * layers // 8 or (layer - early) % 3 == 2


def _layer(name: str) -> int:
    match = re.search(r"\bblk\.(\d{1,9})\.", name)
    return int(match[1]) if match else 0

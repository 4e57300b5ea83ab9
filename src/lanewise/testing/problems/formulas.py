"""Compound operators, each spelled in the usual stable way in operators that have `rules`.

Some take a further argument that spells them as a mistaken kernel would.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from lanewise.testing.problems.steps import TorchStep

Formula = Callable[..., Any]
Shift = Literal["row", "tensor", "nothing"]
"""What has its maximum subtracted before exp."""

FORMULAS: dict[str, Formula] = {}
NORMS = ("native_layer_norm", "native_group_norm", "native_batch_norm")


def _formula(names: str) -> Callable[[Formula], Formula]:
    def register(formula: Formula) -> Formula:
        FORMULAS.update(dict.fromkeys(names.split(), formula))
        return formula

    return register


def _exact(x: Tensor) -> Tensor:
    """A copy with no deviation, for a number that cancels whatever it is."""
    with TorchStep.unobserved():
        return x.clone()


def _peak(x: Tensor, axes: Any, shift: Shift) -> Tensor | int:
    if shift == "nothing":
        return 0
    return _exact(x.amax(axes if shift == "row" else [], keepdim=True).nan_to_num(0.0, 0.0, 0.0))


def _log_sum_exp(x: Tensor, axes: Any, shift: Shift) -> Tensor:
    peak = _peak(x, axes, shift)
    return (x - peak).exp().sum(axes, keepdim=True).log() + peak


def _softmax(x: Tensor, axis: int, is_safe: bool, shift: Shift) -> Tensor:
    """A safe one gives zeros for a row that is masked throughout."""
    terms = (x - _peak(x, axis, shift)).exp()
    total = terms.sum(axis, keepdim=True)
    return terms / (total.masked_fill(_exact(total) == 0, 1) if is_safe else total)


@dataclass(frozen=True)
class Spread:
    """A way to measure a variance and to divide by its root. The defaults are PyTorch's."""

    correction: float = 0
    is_one_pass: bool = False
    is_eps_outside: bool = False
    is_centred: bool = True

    def moments(self, x: Tensor, axes: list[int]) -> tuple[Tensor, Tensor]:
        mean, count = x.mean(axes, keepdim=True), math.prod(x.shape[axis] for axis in axes)
        mean = mean if self.is_centred else torch.zeros_like(mean)
        if self.is_one_pass:
            squares = (x * x).sum(axes, keepdim=True) - mean * mean * count
        else:
            centred = x - mean
            squares = (centred * centred).sum(axes, keepdim=True)
        return mean, squares / max(count - self.correction, 0)

    def scale(self, variance: Tensor, eps: float) -> Tensor:
        return 1 / (variance.sqrt() + eps) if self.is_eps_outside else (variance + eps).rsqrt()


_USUAL = Spread()


def _affine(x: Tensor, step: TorchStep, shape: Sequence[int]) -> Tensor:
    x = x if step["weight"] is None else x * step["weight"].reshape(shape)
    return x if step["bias"] is None else x + step["bias"].reshape(shape)


def _per_channel(x: Tensor) -> tuple[int, ...]:
    return (-1, *[1] * (x.ndim - 2))


@_formula("native_layer_norm")
def _layer_norm(step: TorchStep, way: Spread = _USUAL) -> Any:
    x, shape = step["input"], step["normalized_shape"]
    mean, variance = way.moments(x, list(range(-len(shape), 0)))
    scale = way.scale(variance, step["eps"])
    return _affine((x - mean) * scale, step, shape), mean, scale


@_formula("native_group_norm")
def _group_norm(step: TorchStep, way: Spread = _USUAL) -> Any:
    x = step["input"]
    groups = x.reshape(step["N"], step["group"], -1)
    mean, variance = way.moments(groups, [2])
    scale = way.scale(variance, step["eps"])
    y = _affine(((groups - mean) * scale).reshape(x.shape), step, _per_channel(x))
    return y, mean.squeeze(2), scale.squeeze(2)


@_formula("native_batch_norm")
def _batch_norm(step: TorchStep, way: Spread = _USUAL) -> Any:
    """The running statistics are left as they are, since no output of this call shows them."""
    x = step["input"]
    if step["training"]:
        mean, variance = way.moments(x, [0, *range(2, x.ndim)])
    else:
        mean, variance = (step[f"running_{n}"].view(_per_channel(x)) for n in ("mean", "var"))
    scale = way.scale(variance, step["eps"])
    return _affine((x - mean) * scale, step, _per_channel(x)), mean.flatten(), scale.flatten()


@_formula("var std var_mean std_mean")
def _variance(step: TorchStep, way: Spread = _USUAL) -> Any:
    x, correction = step["self"], step["correction"]
    axes = step.axes
    mean, spread = replace(way, correction=1 if correction is None else correction).moments(x, axes)
    results = [spread.sqrt() if step.name.startswith("std") else spread, mean]
    results = [each if step["keepdim"] else each.squeeze(axes) for each in results]
    return tuple(results) if step.name.endswith("mean") else results[0]


@_formula("linalg_vector_norm")
def _norm(step: TorchStep) -> Tensor:
    x, order = step["self"].abs(), step["ord"]
    over = step.axes, step["keepdim"]
    if math.isinf(order):
        return x.amax(*over) if order > 0 else x.amin(*over)
    if order in (0, 1):
        return (x if order else (x != 0).double()).sum(*over)
    return (x * x).sum(*over).sqrt() if order == 2 else (x**order).sum(*over) ** (1 / order)


@_formula("prod")
def _product(step: TorchStep) -> Tensor:
    x, axis = step["self"], step["dim"]
    if axis is None:
        return x.flatten().cumprod(0)[-1]
    last = x.cumprod(axis).narrow(axis, -1, 1)
    return last if step["keepdim"] else last.squeeze(axis)


@_formula("_softmax _safe_softmax _log_softmax")
def _softmaxes(step: TorchStep, shift: Shift = "row") -> Tensor:
    x, axis = step["self"], step["dim"]
    if step.name == "_log_softmax":
        return x - _log_sum_exp(x, axis, shift)
    return _softmax(x, axis, step.name == "_safe_softmax", shift)


@_formula("logsumexp")
def _logsumexp(step: TorchStep, shift: Shift = "row") -> Tensor:
    axes = step.axes
    y = _log_sum_exp(step["self"], axes, shift)
    return y if step["keepdim"] else y.squeeze(axes)


@_formula("_scaled_dot_product_flash_attention_for_cpu")
def _attention(step: TorchStep, shift: Shift = "row") -> Any:
    query, key, value = step["query"], step["key"], step["value"]
    if (heads := query.shape[-3] // key.shape[-3]) > 1:
        key, value = (each.repeat_interleave(heads, -3) for each in (key, value))
    scale = query.shape[-1] ** -0.5 if step["scale"] is None else step["scale"]
    scores = query @ key.mT * scale
    if step["is_causal"]:
        is_later = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
        scores = scores.masked_fill(is_later, -torch.inf)
    if step["attn_mask"] is not None:
        scores = scores + step["attn_mask"]
    return _softmax(scores, -1, True, shift) @ value, scores.new_empty(scores.shape[:-1])


@_formula("gelu")
def _gelu(step: TorchStep) -> Tensor:
    x = step["self"]
    if step["approximate"] == "tanh":
        return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh())
    return 0.5 * x * (1 + (x * math.sqrt(0.5)).erf())


@_formula("elu")
def _elu(step: TorchStep) -> Tensor:
    x = step["self"]
    below = (x.clamp(max=0) * step["input_scale"]).expm1() * step["alpha"]
    return (x.relu() + below) * step["scale"]


def _reduced(losses: Tensor, step: TorchStep) -> Tensor:
    return (losses, losses.mean(), losses.sum())[step["reduction"]]


@_formula("smooth_l1_loss huber_loss")
def _huber_loss(step: TorchStep) -> Tensor:
    distance = (step["self"] - step["target"]).abs()
    knee = step["delta"] if step.name == "huber_loss" else step["beta"]
    inner = distance.clamp(max=knee)
    losses = distance - inner + (0.5 * inner * inner / knee if knee else 0)
    return _reduced(losses * knee if step.name == "huber_loss" else losses, step)


@_formula("xlogy")
def _xlogy(step: TorchStep) -> Tensor:
    x, y = (torch.as_tensor(step[name]) for name in ("self", "other"))
    return x * torch.where(_exact(x) == 0, 1.0, y).log()


FORMULAS.update(
    silu=lambda step: step["self"] * step["self"].sigmoid(),
    mish=lambda step: step["self"] * torch.nn.functional.softplus(step["self"]).tanh(),
    hardsigmoid=lambda step: (step["self"] + 3).clamp(0, 6) / 6,
    hardswish=lambda step: step["self"] * (step["self"] + 3).clamp(0, 6) / 6,
    mse_loss=lambda step: _reduced((step["self"] - step["target"]) ** 2, step),
    mv=lambda step: (step["self"] @ step["vec"][:, None])[:, 0],
    dot=lambda step: (step["self"][None] @ step["tensor"][:, None])[0, 0],
)

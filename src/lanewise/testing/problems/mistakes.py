"""Mistakes that an answer may have made, each as a rewriting of one of the reference's steps."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from lanewise.testing.problems.formulas import FORMULAS, NORMS, Spread
from lanewise.testing.problems.steps import Interceptor, TorchStep

Rewrite = Callable[[TorchStep], Any]

_MOST_STEPS = 24
_SOFTMAXES = ("_softmax", "_safe_softmax", "_log_softmax", "logsumexp")
_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
_POOLS = ("max_pool2d_with_indices", "max_pool3d_with_indices")
_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm", "mv", "convolution", _ATTENTION)
_PLUMBING = ("clone", "copy_", "_to_copy", "lift_fresh", "empty", "empty_like", "zeros_like")
_NOT_OPTIONS = ("keepdim", "dtype", "dim", "memory_format", "stride", "half_to_float")
_NUMBERS = (
    *("negative_slope", "alpha", "beta", "delta", "eps", "scale", "other", "exponent"),
    *("min", "max", "min_val", "max_val"),
)
_NAMES = {_ATTENTION: "attention", "addmm": "linear", "mm": "matmul", "bmm": "matmul"}


@dataclass(frozen=True)
class StepMistake:
    name: str
    places: frozenset[int]
    """The steps that it rewrites, counted from 0."""
    rewrite: Rewrite
    is_unstable: bool = False
    """Whether it is right in exact arithmetic, and only rounds or overflows more."""
    number: tuple[str, float] | None = None
    """An argument and its right value, if the mistake is another value that must be fitted."""

    def with_number(self, value: float) -> StepMistake:
        assert self.number is not None
        return replace(self, rewrite=_with(**{self.number[0]: value}))


class Rewriter(Interceptor):
    """Records the steps of a reference, and makes a mistake in them if it is given one."""

    def __init__(self, mistake: StepMistake | None = None) -> None:
        super().__init__()
        self.steps: list[tuple[TorchStep, Any]] = []
        self._mistake = mistake

    def intercept(self, step: TorchStep) -> Any:
        if step.is_view or step.name in _PLUMBING:
            return step.run()
        pure = step.without_writing()
        is_mistaken = self._mistake is not None and len(self.steps) in self._mistake.places
        rewrite = self._mistake.rewrite if self._mistake and is_mistaken else TorchStep.run
        result = rewrite(pure or step)
        self.steps.append((pure or step, result))
        return step["self"].copy_(result) if pure else result


def mistakes_in(steps: list[tuple[TorchStep, Any]], greatest: float) -> list[StepMistake]:
    """Those that could be made in these steps, with the most particular first.

    Values above `greatest` overflow the problem's type.
    """
    found: list[StepMistake] = []
    names = [_spoken(step) for step, _ in steps]
    seen: Counter[str] = Counter()
    before = ""
    for place, (step, result) in enumerate(steps[:_MOST_STEPS]):
        seen[names[place]] += 1
        what = f"`{names[place]}`"
        what += f" (number {seen[names[place]]})" if names.count(names[place]) > 1 else ""
        here = frozenset([place])
        for find in (_particular, _general):
            found += [
                StepMistake(name, here, rewrite) for name, rewrite in find(step, result, what)
            ]
        found += [
            StepMistake(name, here, rewrite, True)
            for name, rewrite in _unstable(step, what, greatest)
        ]
        for name, value in _numbers(step, is_last=place == len(steps) - 1):
            words = f"uses another value than {value:g} for the `{name}` of {what}"
            found.append(StepMistake(words, here, TorchStep.run, number=(name, value)))
        if place and step.first is tree_leaves(steps[place - 1][1])[0]:
            both = frozenset([place - 1, place])
            found.append(
                StepMistake(f"applies {what} before {before}, not after it", both, _Swap())
            )
            if _bias_name(steps[place - 1][0]):
                words = f"adds the bias of {before} after {what}, not before it"
                found.append(StepMistake(words, both, _Swap(is_bias_only=True)))
        before = what
    products = frozenset(n for n, (step, _) in enumerate(steps) if step.name in _PRODUCTS)
    for name, narrow in _NARROWINGS.items() if products else ():
        rewrite = partial(_with_narrow_factors, narrow)
        found.append(
            StepMistake(f"rounds the factors of its products to {name}", products, rewrite)
        )
    return sorted(found, key=lambda each: (each.is_unstable, each.number is not None))


class _Swap:
    """Rewrites two steps in a row so that the second comes before the first, or before its bias."""

    def __init__(self, is_bias_only: bool = False) -> None:
        self._is_bias_only = is_bias_only
        self._earlier: tuple[TorchStep, Tensor] | None = None

    def __call__(self, step: TorchStep) -> Any:
        result = step.run()
        if self._earlier is None or step.first is not self._earlier[1]:
            self._earlier = step, tree_leaves(result)[0]
            return result
        earlier, self._earlier = self._earlier[0], None
        if self._is_bias_only:
            name = _bias_name(earlier)
            bare = earlier.run(**{name: torch.zeros_like(earlier[name])})
            swapped = tree_leaves(step.run_on(bare))[0] + (step.first - bare)
        else:
            swapped = earlier.run_on(tree_leaves(step.run_on(earlier.first))[0])
        return _first_changed(result, lambda y: tree_leaves(swapped)[0].reshape(y.shape))


def _bias_name(step: TorchStep) -> str:
    """The argument that a product adds at its end, or "" if there is none."""
    if step.name == "convolution" and step["bias"] is not None:
        return "bias"
    return "self" if step.name in ("addmm", "baddbmm") else ""


def _numbers(step: TorchStep, is_last: bool) -> Iterator[tuple[str, float]]:
    """Its real arguments. A wrong last factor is left to the causes that any kernel gets."""
    if step.name == _ATTENTION and step["scale"] is None:
        yield "scale", step.first.shape[-1] ** -0.5
    is_last_factor = is_last and step.name in ("mul", "div")
    for argument in () if is_last_factor else step.operator._schema.arguments:
        name, value = argument.name, step[argument.name]
        is_factor = name in ("alpha", "beta") and step.name.startswith(("add", "sub", "rsub"))
        if (
            name in _NUMBERS
            and not is_factor
            and type(value) in (int, float)
            and math.isfinite(value)
        ):
            yield name, float(value)


def _spoken(step: TorchStep) -> str:
    name = step.name.removeprefix("native_").removesuffix("_with_indices").strip("_")
    return _NAMES.get(step.name, name)


def _with(**changes: Any) -> Rewrite:
    return lambda step: step.run(**changes)


def _first_changed(result: Any, change: Callable[[Tensor], Tensor]) -> Any:
    return change(result) if isinstance(result, Tensor) else (change(result[0]), *result[1:])


def _general(step: TorchStep, result: Any, what: str) -> Iterator[tuple[str, Rewrite]]:
    for argument in step.operator._schema.arguments:
        name, value = argument.name, step[argument.name]
        is_optional = argument.has_default_value() or "Optional" in str(argument.type)
        if name in _NOT_OPTIONS or name.startswith("running") or not is_optional:
            continue
        default = argument.default_value
        if isinstance(value, bool):
            yield f"acts as if {what} had {name}={not value}", _with(**{name: not value})
        elif value is not default and (isinstance(value, Tensor) or value != default):
            used = "" if default is None else f", and uses {default}"
            yield f"ignores the `{name}` of {what}{used}", _with(**{name: default})
    x, y = step.first, tree_leaves(result)[0]
    if not (isinstance(x, Tensor) and isinstance(y, Tensor) and x.is_floating_point()):
        return
    if x.shape == y.shape and y.is_floating_point() and step.name not in _PRODUCTS:
        yield f"leaves out {what}", lambda s: _first_changed(s.run(), lambda _: s.first.clone())
    if step.name in ("add", "mul") and isinstance(step["other"], Tensor):
        yield f"leaves out the first operand of {what}", _second_operand
    dim = step["dim"]
    if isinstance(dim, int) or (isinstance(dim, list) and len(dim) == 1):
        own = (dim if isinstance(dim, int) else dim[0]) % max(x.ndim, 1)
        for axis in (n for n in range(x.ndim) if n != own):
            if x.shape == y.shape or x.shape[axis] == x.shape[own]:
                wrong = axis if isinstance(dim, int) else [axis]
                yield f"takes {what} along axis {axis}, not {own}", _with(dim=wrong)


def _second_operand(step: TorchStep) -> Tensor:
    return step["other"].expand_as(step.run()).clone()


def _particular(step: TorchStep, result: Any, what: str) -> Iterator[tuple[str, Rewrite]]:
    name = step.name
    if name == "gelu":
        is_exact = step["approximate"] == "none"
        form = "the tanh approximation" if is_exact else "the erf form, not the tanh form,"
        yield f"uses {form} of {what}", _with(approximate="tanh" if is_exact else "none")
        yield f"uses x·sigmoid(1.702x) for {what}", lambda s: s.first * (1.702 * s.first).sigmoid()
    if name in NORMS:
        yield f"divides the variance of {what} by n - 1", _norm(correction=1)
        yield f"adds eps outside the square root in {what}", _norm(is_eps_outside=True)
        yield f"does not subtract the mean in {what}", _norm(is_centred=False)
        if step["weight"] is not None and step["bias"] is not None:
            yield f"ignores the `weight` and `bias` of {what}", _with(weight=None, bias=None)
        yield f"leaves eps out of {what}", _with(eps=0.0)
        for eps in (e for e in (1e-3, 1e-4, 1e-5, 1e-6, 1e-8) if e != step["eps"]):
            yield f"uses eps={eps:g} in {what}, not {step['eps']:g}", _with(eps=eps)
    if name == "native_group_norm":
        yield f"takes the statistics of {what} over all channels", _with(group=1)
        yield f"takes the statistics of {what} over each channel", lambda s: s.run(group=s["C"])
    if name == "native_layer_norm" and len(step["normalized_shape"]) > 1:
        yield f"takes the statistics of {what} over the last axis alone", _norm_of_rows
    if name in _FORMS:
        yield from ((words.format(what), rewrite) for words, rewrite in _FORMS[name].items())
    if name == "native_batch_norm" and step["running_mean"] is not None:
        kind = "running statistics, not the batch's," if step["training"] else "batch's statistics"
        yield f"uses the {kind} in {what}", _with(training=not step["training"])
    if name in ("var", "std", "var_mean", "std_mean"):
        is_biased = step["correction"] == 0
        yield f"divides {what} by n{' - 1' * is_biased}", _with(correction=int(is_biased))
    if name in ("amax", "amin", "max", "min", *_POOLS) and step["other"] is None:
        limit = partial(torch.clamp, **{"max" if "min" in name else "min": 0})
        if name in _POOLS and any(step["padding"]):
            yield f"pads {what} with zeros, not with -inf", _pool_padded_with_zeros
        yield f"starts {what} from 0", lambda s: _first_changed(s.run(), limit)
    if name == "mean" and len(step.axes) == step.first.ndim:
        for tile in (2**power for power in range(5, 13) if step.first.numel() % 2**power):
            words = f"takes {what} of the means of tiles of {tile}, though the last is shorter"
            yield words, partial(_mean_of_means, tile)
    if name == "_log_softmax":
        for eps in (1e-6, 1e-7, 1e-8, 1e-9, 1e-10, 1e-12):
            words = f"adds {eps:g} to each probability before the logarithm in {what}"
            yield words, partial(_log_with_eps, eps)
    if name == "cumsum":
        yield f"leaves each element out of its own {what}", lambda s: s.run() - s.first
    if name == "convolution":
        axes = list(range(2, step["weight"].ndim))
        yield f"flips the kernel of {what}", lambda s: s.run(weight=s["weight"].flip(axes))
        if len(axes) > 1:
            yield f"transposes the kernel of {what}", lambda s: s.run(weight=s["weight"].mT)
        for mode in ("replicate", "reflect", "circular") if any(step["padding"]) else ():
            yield f"pads {what} in {mode} mode, not with zeros", partial(_padded, mode)
    if name == _ATTENTION:
        yield f"does not scale the scores of {what}", _with(scale=1.0)
        words = f"scales the scores of {what} by 1/d, not 1/√d"
        yield words, lambda s: s.run(scale=1 / s.first.shape[-1])
    if name.startswith("avg_pool") and step["ceil_mode"]:
        words = f"divides by the whole window where {what} overhangs the edge"
        yield words, lambda s: s.run(divisor_override=math.prod(s["kernel_size"]))
    if name in ("triu", "tril"):
        for shift in (-1, 1):
            yield f"has the diagonal of {what} off by one", _with(diagonal=step["diagonal"] + shift)


def _norm_of_rows(step: TorchStep) -> Any:
    y = functional.layer_norm(step.first, step.first.shape[-1:], eps=step["eps"])
    return _first_changed(step.run(), lambda _: y * step["weight"] + step["bias"])


def _mean_of_means(tile: int, step: TorchStep) -> Tensor:
    whole = step.first.numel() // tile * tile
    x = step.first.flatten()
    means = torch.cat([x[:whole].view(-1, tile).mean(1), x[whole:].mean(0, keepdim=True)])
    return (means if whole < len(x) else x).mean().reshape(step.run().shape)


def _log_with_eps(eps: float, step: TorchStep) -> Tensor:
    return (step.first.softmax(step["dim"]) + eps).log()


def _without_offset(step: TorchStep) -> Tensor:
    distance, knee = (step.first - step["target"]).abs(), step["beta"] or step["delta"]
    excess = (distance >= knee) * (0.5 * knee * (step["delta"] or 1))
    return step.run() + (excess, excess.mean(), excess.sum())[step["reduction"]]


def _squared(step: TorchStep) -> Tensor:
    losses = torch.ops.aten.mse_loss(step.first, step["target"], step["reduction"])
    return losses / (2 * (step["beta"] or 1))


_HUBER: dict[str, Rewrite] = {
    "has no linear branch in {}": _squared,
    "does not subtract the offset in the linear branch of {}": _without_offset,
}
_FORMS: dict[str, dict[str, Rewrite]] = {
    "hardswish": {"has no upper limit in {}": lambda s: s.first * (s.first + 3).relu() / 6},
    "hardsigmoid": {
        "has no upper limit in {}": lambda s: (s.first + 3).relu() / 6,
        "has a slope of 0.2 in {}": lambda s: (0.2 * s.first + 0.5).clamp(0, 1),
    },
    "hardtanh": {
        "has no upper limit in {}": _with(max_val=math.inf),
        "has no lower limit in {}": _with(min_val=-math.inf),
    },
    "smooth_l1_loss": _HUBER,
    "huber_loss": _HUBER,
}


def _unstable(step: TorchStep, what: str, greatest: float) -> Iterator[tuple[str, Rewrite]]:
    if step.name in (*_SOFTMAXES, _ATTENTION):
        name = f"overflows or underflows: it does not subtract the maximum before exp in {what}"
        yield name, partial(FORMULAS[step.name], shift="nothing")
        name = f"underflows: it subtracts the whole tensor's maximum, not each row's, in {what}"
        yield name, partial(FORMULAS[step.name], shift="tensor")
    if step.name in (*NORMS, "var", "std", "var_mean", "std_mean"):
        name = f"finds the variance of {what} as E[x²] - E[x]², which cancels"
        yield name, _norm(is_one_pass=True)
    if step.name in ("argmax", "argmin"):
        # Once its input is rounded, the bound lets any of the tied indices pass.
        yield f"does not give the first of tied indices in {what}", lambda s: s.run_on(s.first * 1)
    if step.name in _THROUGH_EXP:
        yield (
            f"overflows: it takes exp of a large number in {what}",
            partial(_overflowing, greatest),
        )


def _overflowing(greatest: float, step: TorchStep) -> Any:
    """Short of an overflow, the formula would only widen the bound, and so fit other mistakes."""
    with step.unobserved():
        # tanh takes exp of twice its argument.
        exponent = 2 * float(step.first.abs().max()) * (step["beta"] or 1)
    return _THROUGH_EXP[step.name](step) if exponent > math.log(greatest) else step.run()


def _tanh_by_exp(x: Tensor) -> Tensor:
    return (x.exp() - (-x).exp()) / (x.exp() + (-x).exp()) + 0 * (2 * x).exp()


_THROUGH_EXP: dict[str, Rewrite] = {
    "softplus": lambda s: (s.first * s["beta"]).exp().log1p() / s["beta"],
    "sigmoid": lambda s: s.first.exp() / (1 + s.first.exp()),
    "silu": lambda s: s.first * s.first.exp() / (1 + s.first.exp()),
    "tanh": lambda s: _tanh_by_exp(s.first),
    "mish": lambda s: s.first * _tanh_by_exp(functional.softplus(s.first)),
    "elu": lambda s: s.run() + 0 * s.first.exp(),
}


def _norm(**traits: Any) -> Rewrite:
    return lambda step: FORMULAS[step.name](step, Spread(**traits))


def _margins(step: TorchStep, rank: int) -> list[int]:
    padding = step["padding"] * (rank // len(step["padding"]))
    return [each for side in reversed(padding) for each in (side, side)]


def _pool_padded_with_zeros(step: TorchStep) -> Any:
    rank = 2 if "2d" in step.name else 3
    return step.run(self=functional.pad(step.first, _margins(step, rank)), padding=[0] * rank)


def _padded(mode: str, step: TorchStep) -> Any:
    rank = step.first.ndim - 2
    padded = functional.pad(step.first, _margins(step, rank), mode)
    return step.run(input=padded, padding=[0] * rank)


def _to_tf32(x: Tensor, half: int) -> Tensor:
    return ((x.float().view(torch.int32) + half) & -(1 << 13)).view(torch.float32)


_NARROWINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "float16": Tensor.half,
    "bfloat16": Tensor.bfloat16,
    "TF32 (to allow it, --tf32)": partial(_to_tf32, half=1 << 12),
    "TF32, by truncation (to allow it, --tf32)": partial(_to_tf32, half=0),
}


def _with_narrow_factors(narrow: Callable[[Tensor], Tensor], step: TorchStep) -> Any:
    bias = step[_bias_name(step)]

    def narrowed(x: Tensor) -> Tensor:
        with step.unobserved():
            return x if x is bias or not x.is_floating_point() else narrow(x).double()

    return step.with_tensors(narrowed).run()

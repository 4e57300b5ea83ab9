"""How each PyTorch operator passes on the deviations of its arguments, and what it adds.

A rule gives an operator's float64 result and a deviation for each output. An operator with no
rule is spelled in those that have one, by `formulas` or else by PyTorch's own decomposition.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from lanewise.testing.problems import Precision
from lanewise.testing.problems.steps import NoRule, TorchStep

# How much error one step adds, as a standard deviation. docs/bounds.md derives each formula.


SIGMAS = 6
"""An output passes within this many standard deviations."""

SINGLE = 2.0**-24
"""The unit roundoff of float32, in which every type's functions and products are evaluated."""

UNIFORM = 1 / math.sqrt(3)
"""The standard deviation of an error that is spread evenly over -1 to 1."""

# No kernel adds more terms than this into one accumulator. One that did would lose most of them.
_LONGEST_CHAIN = 1 << 19
# Up to this many terms, the allowance for independent errors covers the worst case too.
_SHORT_SUM = 48
_MOST_SAMPLES = 2048


def unit(dtype: torch.dtype) -> float:
    """The greatest relative error of one rounding."""
    return float(torch.finfo(dtype).eps) / 2


def least_kept(dtype: torch.dtype) -> float:
    """The least magnitude that survives. Hardware flushes subnormals, except those of float16."""
    info = torch.finfo(dtype)
    return float(info.tiny * info.eps if dtype == torch.float16 else info.tiny)


@dataclass(frozen=True)
class Likeness:
    """How alike the terms of a sum are. Like terms are rounded alike, so their errors add up."""

    equal: Tensor | float = 0.0
    """The chance that two of the terms are equal."""
    near: Tensor | float = 0.0
    """The chance that two differ by less than the last place of the sum."""
    lost: Tensor | float = 0.0
    """The mean loss to terms that lie wholly below that last place, as a share of it."""

    @classmethod
    def of(cls, rows: Tensor, roundoff: float, repeats: int = 1) -> Likeness:
        """Measured along the last axis, which is kept with length 1."""
        length = rows.shape[-1]
        if length * repeats <= _SHORT_SUM or length < 2:
            return cls()
        # A sample of 4√n terms holds 8n pairs, which is enough to see a chance of 1/n.
        count = min(length, 4 * math.isqrt(length), _MOST_SAMPLES)
        random = torch.Generator().manual_seed(length)
        is_short = length < 1 << 16
        places = (
            torch.randperm(length, generator=random)[:count]
            if is_short
            else torch.randint(length // count, (count,), generator=random)
            + torch.arange(count) * (length // count)
        )
        terms = rows[..., places].double().abs().contiguous().sort().values
        is_term = terms > 0
        present = is_term.sum(-1, keepdim=True).double().clamp(min=2)
        width = roundoff * (present * (length * repeats / count)).clamp(max=_LONGEST_CHAIN)

        def chance(within: Tensor | float) -> Tensor:
            later = torch.searchsorted(terms, terms * (1 + within), right=True)
            pairs = ((later - torch.arange(1, count + 1)) * is_term).sum(-1, keepdim=True)
            return 2 * pairs / (present * (present - 1))

        shares = (terms * present / (width * terms.sum(-1, keepdim=True))).nan_to_num(0.0)
        lost = (shares * (shares < 1)).sum(-1, keepdim=True) / present
        return cls(chance(4 * SINGLE), chance(width), lost)

    def times(self, other: Likeness) -> Likeness:
        """That of the products. Two are alike if both factors are, and tiny if either is."""
        return Likeness(self.equal * other.equal, self.near * other.near, self.lost + other.lost)

    @property
    def coherence(self) -> Tensor:
        """From 0, if the errors are independent, to 1, if they all have one sign."""
        return torch.as_tensor(self.equal**0.5 + self.near + 2 * self.lost).clamp(max=1)


def of_sum(total: Tensor, magnitude: Tensor, count: Tensor, coherence: Tensor, u: float) -> Tensor:
    """The error of adding `count` terms in any order, where `magnitude` is Σ|term|."""
    # No partial sum is greater than that of all the terms of one sign.
    greatest = (magnitude + total.abs()).mul_(u / 2)
    chain = count.clamp(max=_LONGEST_CHAIN)
    return greatest * ((chain + 2) * UNIFORM**2 + (chain * coherence / 8) ** 2).sqrt_()


# The rules


Outcome = tuple[Any, Sequence[Tensor | None]]
Rule = Callable[["Numerics", TorchStep], Outcome]

_RULES: dict[str, Rule] = {}

# Tensor cores cut each factor to 11 bits, and may truncate where they could round.
_TF32 = 2.0**-10
# The float64 elements in a strip of a matrix, or in the patches of a convolution.
_STRIP = 1 << 24


class Numerics:
    """The types that a kernel may work in, and the deviations found so far."""

    def __init__(
        self, precision: Precision, repeats: int, deviation: Callable[[Tensor], Tensor | None]
    ) -> None:
        self.storage = getattr(torch, precision.dtype)
        self.accumulator = unit(getattr(torch, precision.accumulator))
        self.tf32 = precision.tf32
        self.repeats = repeats
        self._deviation = deviation
        self.is_inside = False

    def deviation(self, x: Any) -> Tensor | None:
        return self._deviation(x) if isinstance(x, Tensor) else None

    @contextmanager
    def inside_an_operator(self) -> Iterator[None]:
        before, self.is_inside = self.is_inside, True
        try:
            yield
        finally:
            self.is_inside = before

    @property
    def greatest(self) -> float:
        """Within one operator, such as a variance, float16's range is no excuse."""
        return float(torch.finfo(torch.float32 if self.is_inside else self.storage).max)

    def stored(self, y: Tensor, *deviations: Tensor | None) -> Tensor:
        """The deviation of `y` once it has these independent errors and is rounded."""
        size = y.abs()
        own = (size * (UNIFORM * unit(self.storage))).add_(self.least / SIGMAS)
        total = _combined(own, *deviations)
        assert total is not None
        if size.numel() and not size.max() <= self.greatest:
            # Anything may follow an overflow. An infinity in float64 too is a mask, and exact.
            total = total.masked_fill(size > self.greatest, torch.inf).masked_fill(size > 1e300, 0)
        return total

    @property
    def least(self) -> float:
        return least_kept(self.storage)

    def constant(self, y: Tensor) -> Tensor | None:
        """The deviation of numbers that the reference spells out, as 0.1."""
        error = (y - y.to(self.storage)).abs().nan_to_num(0.0, 0.0)
        return error * UNIFORM if y.is_floating_point() and error.any() else None


def rule_for(step: TorchStep) -> Rule | None:
    # max and min are reductions, or with a second tensor elementwise.
    is_pair = step.name in ("max", "min") and step["other"] is not None
    return _selection if is_pair else _RULES.get(step.name)


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def _combined(*deviations: Tensor | None) -> Tensor | None:
    """Independent errors add in quadrature."""
    present = [each for each in deviations if each is not None]
    return reduce(torch.hypot, present) if present else None


def _scaled(deviation: Tensor | None, factor: Any) -> Tensor | None:
    return None if deviation is None else deviation * abs(factor)


def _is_unsure(numerics: Numerics, x: Any) -> bool:
    deviation = numerics.deviation(x)
    return deviation is not None and bool(deviation.any())


# Elementwise operators


def _passed_on(step: TorchStep, y: Tensor, name: str, deviation: Tensor | None) -> Tensor | None:
    """The change in `y` when one argument moves as far as it may, in either direction.

    Unlike a derivative, this sees a kink or a jump that lies within reach.
    """
    if deviation is None:
        return None
    x, reach = step[name], SIGMAS * deviation
    if x.dtype == torch.bool:
        ends = [x ^ (deviation > 0)]
    else:
        ends = [x - reach, x + reach]
        if step.name == "sqrt":
            ends[0] = ends[0].clamp(min=0)
    moved = [step.run(**{name: end}) for end in ends]
    changes = [(each.double() - y.double()).abs_().masked_fill_(each == y, 0) for each in moved]
    change = reduce(torch.maximum, changes)
    if step.name in ("eq", "ne"):
        change = change + ((step["self"] - step["other"]).abs() < reach)
    return change / SIGMAS


def _inherited(numerics: Numerics, step: TorchStep) -> tuple[Tensor, Tensor | None]:
    wide = step.widened()
    y = wide.run()
    deviations = {name: numerics.deviation(x) for name, x in step.arguments.items()}
    return y, _combined(*(_passed_on(wide, y, name, each) for name, each in deviations.items()))


@_rule(
    "abs neg relu clamp clamp_min clamp_max hardtanh maximum minimum fmax fmin threshold where "
    "masked_fill sign sgn floor ceil round trunc copysign nan_to_num hardshrink eq ne lt le gt ge "
    "isnan isinf isposinf isneginf signbit logical_not logical_and logical_or logical_xor "
    "bitwise_not bitwise_and bitwise_or bitwise_xor"
)
def _selection(numerics: Numerics, step: TorchStep) -> Outcome:
    """These round nothing, except a constant that becomes the result."""
    y, deviation = _inherited(numerics, step)
    numbers = [each for each in step.arguments.values() if isinstance(each, float)]
    for number in numbers:
        error = numerics.constant(torch.tensor(number))
        if error is not None and y.is_floating_point():
            deviation = _combined(deviation, error * (y == number))
        if error is not None and step.name in ("lt", "le", "gt", "ge", "eq", "ne", "threshold"):
            jump = _passed_on(step.widened(), y, "self", error.expand(y.shape))
            deviation = _combined(deviation, jump)
    return y, [_combined(deviation, _of_cancelling_formula(numerics, step, y))]


def _of_cancelling_formula(numerics: Numerics, step: TorchStep, y: Tensor) -> Tensor | None:
    """The error of a usual formula without branches, whose terms are larger than its result."""
    x, other = step.first, step["other"]
    if numerics.is_inside or not (y.is_floating_point() and isinstance(x, Tensor)):
        return None
    size: Any = None
    if step.name in ("hardtanh", "clamp", "clamp_min", "clamp_max"):
        # (|x - low| - |x - high| + low + high) / 2. A far limit is a guard, and gets a comparison.
        limits = [step[name] for name in ("min", "max", "min_val", "max_val")]
        near = [
            abs(each) for each in limits if isinstance(each, int | float) and 0 < abs(each) <= 256
        ]
        size = x.abs() + max(near) if near else None
    elif step.name in ("leaky_relu", "_prelu_kernel"):
        size = x.abs()  # ((1 + slope)·x + (1 - slope)·|x|) / 2
    elif step.name == "div" and isinstance(other, Tensor) and other.shape == x.shape:
        # x / (c + |x|), as in softsign, is ±(1 - c / (c + |x|)).
        gap = other - x.abs()
        is_constant = gap.numel() > 1 and gap.min() > 0 and gap.max() <= gap.min() * (1 + 1e-6)
        size = torch.ones_like(y) if is_constant else None
    return None if size is None else size.nan_to_num(0.0, 0.0) * (UNIFORM * SINGLE)


@_rule("add sub rsub")
def _addition(numerics: Numerics, step: TorchStep) -> Outcome:
    y = step.widened().run()
    a, b = (step["other"], step["self"]) if step.name == "rsub" else (step["self"], step["other"])
    inherited = _combined(numerics.deviation(a), _scaled(numerics.deviation(b), step["alpha"]))
    if not y.is_floating_point():
        return y, [inherited]
    # A kernel may scale the terms before it adds them, or add them in another order.
    sizes = (torch.as_tensor(each).double().abs() for each in (a, b * step["alpha"]))
    terms = torch.minimum(*sizes).nan_to_num(0.0, 0.0) * SINGLE
    numbers = (numerics.constant(torch.tensor(x)) for x in (a, b) if isinstance(x, float))
    return y, [numerics.stored(y, inherited, terms, *numbers)]


@_rule("mul")
def _multiplication(numerics: Numerics, step: TorchStep) -> Outcome:
    y = step.widened().run()
    a, b = step["self"], step["other"]
    of_a, of_b = numerics.deviation(a), numerics.deviation(b)
    sizes = [x.double() if isinstance(x, Tensor) else x for x in (a, b)]
    parts = [_scaled(of_a, sizes[1]), _scaled(of_b, sizes[0])]
    if of_a is not None and of_b is not None:
        parts += [SIGMAS * of_a * of_b, *(parts if a is b else [])]
    return y, [numerics.stored(y, *parts) if y.is_floating_point() else _combined(*parts)]


@_rule("div reciprocal rsqrt sqrt leaky_relu _prelu_kernel softshrink remainder fmod floor_divide")
def _algebraic(numerics: Numerics, step: TorchStep) -> Outcome:
    y, deviation = _inherited(numerics, step)
    if not y.is_floating_point():
        return y, [deviation]
    divisor = step[{"div": "other", "reciprocal": "self"}.get(step.name, "")]
    if deviation is not None and (doubt := numerics.deviation(divisor)) is not None:
        deviation = deviation.masked_fill(SIGMAS * doubt > divisor.abs(), torch.inf)
    # A GPU's fast division and roots are good to 2 ulp.
    own = y.abs() * SINGLE, _of_cancelling_formula(numerics, step, y)
    return y, [numerics.stored(y, deviation, *own)]


# The absolute error of each function's usual formulas, in units of float32's roundoff: sigmoid as
# (1 + tanh)/2, tanh as 2·sigmoid − 1, exp(x) − 1, log(1 + x), and erf by a short polynomial.
_ABSOLUTE = {
    **dict.fromkeys(("exp", "exp2", "pow", "cosh", "tan", "atan", "asin", "atan2", "hypot"), 0.0),
    **dict.fromkeys(("tanh", "expm1", "log1p", "softplus", "sinh", "asinh", "atanh"), 1.0),
    **dict.fromkeys(("log", "log2", "log10", "sin", "cos", "acos", "acosh"), 1.0),
    "sigmoid": 0.3,
    "erf": 3.0,
    "erfc": 3.0,
}


@_rule(" ".join(_ABSOLUTE))
def _function(numerics: Numerics, step: TorchStep) -> Outcome:
    wide = step.widened()
    y = wide.run()
    if not y.is_floating_point():
        return _selection(numerics, step)
    parts = []
    for name, x in wide.arguments.items():
        if isinstance(x, Tensor):
            # Scaling an argument, as exp2(x·log₂e) does, rounds it once more.
            scaling = x.double().abs().nan_to_num(0.0, 0.0) * (UNIFORM * SINGLE)
            deviation = _combined(numerics.deviation(step[name]), scaling)
            parts.append(_passed_on(wide, y, name, deviation))
    relative = 2.0
    if step.name == "pow" and step["exponent"] not in (2, 3):
        relative += y.abs().log().abs().nan_to_num(0.0, 0.0)  # It may be exp(p·log x).
    own = (y.abs() * relative + _ABSOLUTE[step.name]) * SINGLE
    return y, [numerics.stored(y, own, *parts)]


# Making and moving elements


@_rule(
    "zeros ones full empty empty_strided zeros_like ones_like full_like empty_like new_zeros "
    "new_ones new_full new_empty scalar_tensor arange linspace eye lift_fresh zero tril_indices "
    "triu_indices"
)
def _constant(numerics: Numerics, step: TorchStep) -> Outcome:
    y = step.widened().run()
    if "empty" in step.name or not y.is_floating_point():
        return y, []
    is_computed = step.name in ("arange", "linspace") and not y.equal(y.round())
    if is_computed:
        return y, [numerics.stored(y, y.abs().max() * SINGLE)]
    return y, [numerics.constant(y)]


@_rule("_to_copy")
def _conversion(numerics: Numerics, step: TorchStep) -> Outcome:
    dtype = step["dtype"]
    if dtype is not None and not dtype.is_floating_point:
        return _selection(numerics, step)
    y, deviation = step.widened().run(), numerics.deviation(step["self"])
    if dtype is not None and unit(dtype) > unit(numerics.storage):
        numerics.storage = dtype  # The reference itself goes on in a narrower type.
    return y, [_combined(deviation, numerics.constant(y)) if y.is_floating_point() else deviation]


@_rule("_local_scalar_dense equal nonzero")
def _decision(numerics: Numerics, step: TorchStep) -> Outcome:
    if any(_is_unsure(numerics, each) for each in step.tensors):
        raise NoRule(f"it hands an inexact value to Python, in {step.name}")
    return step.run(), []


_INDICES = ("index", "indices", "mask", "repeats")


@_rule(
    "clone copy cat stack flip roll repeat tril triu diag_embed constant_pad_nd fill index "
    "index_select gather embedding masked_select index_put index_copy scatter slice_scatter "
    "select_scatter pixel_shuffle pixel_unshuffle channel_shuffle im2col reflection_pad1d "
    "reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d "
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d"
)
def _movement(numerics: Numerics, step: TorchStep) -> Outcome:
    """Deviations go wherever their elements go."""
    if step["accumulate"] or step["reduce"]:
        raise NoRule(f"there is no rule for the error of {step.name} with accumulation")
    wide = step.widened()
    y = wide.run()
    indices = tree_leaves([step[name] for name in _INDICES])
    if any(_is_unsure(numerics, each) for each in indices):
        return y, [torch.full(y.shape, torch.inf)]
    value = step["value"]
    error = numerics.constant(torch.tensor(value)) if isinstance(value, float) else None
    if error is None and all(numerics.deviation(each) is None for each in step.tensors):
        return y, []

    def shadow(x: Tensor) -> Tensor:
        if any(x is each for each in indices):
            return x
        deviation = numerics.deviation(x)
        return torch.zeros(x.shape) if deviation is None else deviation

    filling = {"value": float(error or 0)} if isinstance(value, int | float) else {}
    return y, [step.with_tensors(shadow).run(**filling)]


# Extremes


@_rule(
    "amax amin max min argmax argmin cummax cummin sort topk median kthvalue "
    "max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d"
)
def _order(numerics: Numerics, step: TorchStep) -> Outcome:
    """Each value rises with every input, so it lies between those for the lowest and highest."""
    wide = step.widened()
    result, deviation = wide.run(), numerics.deviation(step["self"])
    if deviation is None:
        return result, []
    x, reach = wide["self"], SIGMAS * deviation
    if step.name in ("argmax", "argmin"):
        return result, [_contested(step, x if step.name == "argmax" else -x, reach, result)]
    y, *indices = tree_leaves(result)
    moved = _passed_on_first(wide, y, x - reach, x + reach)
    if indices and step.name in ("max", "min"):
        return result, [moved, _contested(step, x if step.name == "max" else -x, reach, indices[0])]
    # Nothing says which of the other operators' indices are beyond doubt.
    return result, [moved, *(torch.tensor(torch.inf) for _ in indices)]


def _passed_on_first(step: TorchStep, y: Tensor, low: Tensor, high: Tensor) -> Tensor:
    below, above = (tree_leaves(step.run(self=end))[0] for end in (low, high))
    return torch.maximum(above - y, y - below).masked_fill(y.isinf(), 0) / SIGMAS


def _contested(step: TorchStep, x: Tensor, reach: Tensor, indices: Tensor) -> Tensor:
    """Any index passes where rounding could make another element the greatest."""
    axes = [] if step["dim"] is None else [step["dim"]]
    is_rival = x + reach >= (x - reach).amax(axes, keepdim=True)
    is_open = (is_rival.sum(axes) > 1) & ((is_rival * reach).amax(axes) != 0)
    return torch.where(is_open, torch.inf, 0.0).reshape(indices.shape)


@_rule("any all")
def _vote(numerics: Numerics, step: TorchStep) -> Outcome:
    deviation = numerics.deviation(step["self"])
    return step.run(), [None if deviation is None else step.run(self=deviation > 0) / SIGMAS]


# Sums. The errors of the terms may have one source, such as a mean, so they add in full.


def _rows(x: Tensor, axes: list[int]) -> Tensor:
    """With the axes of the terms joined into the last."""
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    length = math.prod(x.shape[axis] for axis in axes)
    return x.permute(*kept, *axes).reshape(*(x.shape[axis] for axis in kept), length)


def _of_row_sums(numerics: Numerics, rows: Tensor, total: Tensor) -> Tensor:
    """The error of adding up each row. It has the rows' rank, as `total` must."""
    u, repeats = numerics.accumulator, numerics.repeats
    count = (rows != 0).sum(-1, keepdim=True).double() * repeats
    coherence = Likeness.of(rows, u, repeats).coherence
    return of_sum(total, rows.abs().sum(-1, keepdim=True), count, coherence, u)


@_rule("sum mean")
def _sum(numerics: Numerics, step: TorchStep) -> Outcome:
    wide = step.widened()
    y, deviation = wide.run(), numerics.deviation(step["self"])
    inherited = None if deviation is None else wide.run(self=deviation).double()
    if not y.is_floating_point():
        return y, [None if deviation is None else wide.run(self=deviation, dtype=torch.float64)]
    rows = _rows(wide["self"].double(), step.axes)
    count = max(rows.shape[-1], 1) if step.name == "mean" else 1
    total = y.reshape(*rows.shape[:-1], 1) * count
    own = _of_row_sums(numerics, rows, total).reshape(y.shape) / count
    return y, [numerics.stored(y, inherited, own)]


@_rule("cumsum")
def _running_sum(numerics: Numerics, step: TorchStep) -> Outcome:
    """A scan may subtract from the total, so each element is allowed the whole row's error."""
    wide = step.widened()
    y, deviation = wide.run(), numerics.deviation(step["self"])
    inherited = None if deviation is None else deviation.cumsum(step["dim"])
    if not y.is_floating_point():
        return y, [inherited]
    rows = wide["self"].double().movedim(step["dim"], -1)
    own = _of_row_sums(numerics, rows, rows.sum(-1, keepdim=True)).movedim(-1, step["dim"])
    return y, [numerics.stored(y, inherited, own)]


@_rule("cumprod")
def _running_product(numerics: Numerics, step: TorchStep) -> Outcome:
    wide, axis = step.widened(), step["dim"]
    y, deviation = wide.run(), numerics.deviation(step["self"])
    if not y.is_floating_point():
        return y, [None if deviation is None else deviation.sum() * torch.inf]
    x, size = wide["self"].double().abs(), y.abs()
    inherited = None
    if deviation is not None:
        inherited = ((x + SIGMAS * deviation).cumprod(axis) - size) / SIGMAS
    count = torch.ones_like(x).cumsum(axis)
    coherence = Likeness.of(x.movedim(axis, -1), 0.0).equal ** 0.5
    coherence = coherence.movedim(-1, axis) if isinstance(coherence, Tensor) else coherence
    # It may be the exponential of a running sum of logarithms.
    logarithms = x.log().abs().nan_to_num(0.0, 0.0).cumsum(axis)
    spread = (count.sqrt() + count * coherence / 3) * (1 + logarithms / 3)
    own = size * spread * numerics.accumulator
    # Once a product has left the type's range, it does not come back.
    own += size * (size.cummin(axis).values < torch.finfo(numerics.storage).tiny)
    own.masked_fill_(size.cummax(axis).values > numerics.greatest, torch.inf)
    return y, [numerics.stored(y, inherited, own)]


@_rule(
    "avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d upsample_linear1d "
    "upsample_bilinear2d upsample_trilinear3d"
)
def _average(numerics: Numerics, step: TorchStep) -> Outcome:
    wide = step.widened()
    x, y, deviation = wide["self"], wide.run(), numerics.deviation(step["self"])
    rank = int(step.name[-2])
    if window := step["kernel_size"]:
        count = math.prod(window) if len(window) == rank else window[0] ** rank
    else:
        sides = zip(x.shape[-rank:], y.shape[-rank:], strict=True)
        count = math.prod(before // after + 1 for before, after in sides)
    u = numerics.accumulator
    own = of_sum(y, wide.run(self=x.abs()), torch.tensor(count), torch.tensor(1.0), u)
    if step.name.startswith("upsample"):
        # The weights come from a position, which is rounded too.
        own = own + x.abs().amax(list(range(-rank, 0)), True) * max(x.shape[-rank:]) * SINGLE
    return y, [numerics.stored(y, None if deviation is None else wide.run(self=deviation), own)]


# Sums of products


def _of_products(
    numerics: Numerics,
    product: Callable[[Tensor, Tensor], Tensor],
    factors: tuple[Tensor, Tensor],
    deviations: tuple[Tensor | None, Tensor | None],
    coherence: Tensor,
) -> tuple[Tensor, Tensor | None]:
    """Any function that is linear in each of two factors, and its deviation before rounding."""
    (a, b), (of_a, of_b) = factors, deviations
    y, magnitude = product(a, b), product(a.abs(), b.abs())
    count = product((a != 0).float(), (b != 0).float()).double()
    parts = [of_sum(y, magnitude, count, coherence, numerics.accumulator)]
    if numerics.tf32:
        parts += [product(a * a, b * b).sqrt() * _TF32, y.abs() * (2 * _TF32 / SIGMAS)]
    # The factors' errors may be independent, or may all have one sign.
    if of_a is not None:
        parts.append(torch.maximum(product(of_a**2, b * b).sqrt(), product(of_a, b).abs()))
    if of_b is not None:
        parts.append(torch.maximum(product(a * a, of_b**2).sqrt(), product(a, of_b).abs()))
    parts.append(torch.where(magnitude > torch.finfo(torch.float32).max, torch.inf, 0.0))
    return y, _combined(*parts)


@_rule("mm bmm")
def _matrix_product(numerics: Numerics, step: TorchStep) -> Outcome:
    a, b, u = step["self"], step["mat2"], numerics.accumulator
    if not a.is_floating_point():
        return _decision(numerics, step)
    of_a, of_b = numerics.deviation(a), numerics.deviation(b)
    rows = Likeness.of(a, u)
    width = max(1, _STRIP // max(1, b[..., :1].numel()))
    results, deviations = [], []
    for start in range(0, max(1, b.shape[-1]), width):
        strip = b[..., start : start + width].double()
        of_strip = None if of_b is None else of_b[..., start : start + width]
        columns = Likeness.of(strip.mT, u)
        turned = Likeness(*(x.mT if isinstance(x, Tensor) else x for x in vars(columns).values()))
        coherence = rows.times(turned).coherence
        y, deviation = _of_products(
            numerics, torch.matmul, (a.double(), strip), (of_a, of_strip), coherence
        )
        results.append(y)
        deviations.append(numerics.stored(y, deviation))
    return torch.cat(results, -1), [torch.cat(deviations, -1)]


@_rule("convolution")
def _convolution(numerics: Numerics, step: TorchStep) -> Outcome:
    wide = step.widened()
    x, weight, bias = wide["input"], wide["weight"], wide["bias"]
    is_transposed, taps = step["transposed"], math.prod(weight.shape[2:])

    def convolved(x: Tensor, weight: Tensor) -> Tensor:
        # In float64 PyTorch lays out every patch, so it is given a few channels at a time.
        width = max(1, _STRIP * x.shape[1] // max(1, x.numel() * taps))
        if is_transposed or step["groups"] > 1 or x.dtype != torch.float64:
            width = x.shape[1]
        pieces = zip(x.split(width, 1), weight.split(width, 1 - is_transposed), strict=True)
        return reduce(Tensor.add_, (wide.run(input=a, weight=b, bias=None) for a, b in pieces))

    u = numerics.accumulator
    filters = _filters(weight, is_transposed, step["groups"])
    likeness = Likeness.of(filters, u)
    deviations = numerics.deviation(step["input"]), numerics.deviation(step["weight"])
    y, deviation = _of_products(
        numerics, convolved, (x, weight), deviations, likeness.coherence.max()
    )
    parts = [deviation]
    shape = (-1, *[1] * (y.ndim - 2))
    if taps > 1:
        # Winograd's method and the FFT spread the error of large inputs over their neighbours.
        norms = filters.norm(dim=1).view(shape)
        parts.append(x.abs().amax(list(range(1, x.ndim)), keepdim=True) * norms * SINGLE)
    if is_transposed and numerics.storage != torch.float32:
        # PyTorch adds the contribution of each tap to the stored output.
        spread = torch.hypot(convolved(x * x, weight * weight).sqrt(), y)
        overlap = math.ceil(taps / math.prod(step["stride"]))
        parts.append(spread * (math.sqrt(overlap) * UNIFORM * unit(numerics.storage)))
    if bias is not None:
        of_bias = numerics.deviation(step["bias"])
        parts += [numerics.stored(y), None if of_bias is None else of_bias.view(shape)]
        parts.append(_of_bias(bias.view(shape), filters.shape[1], u))
        y = y + bias.view(shape)
    return y, [numerics.stored(y, *parts)]


def _filters(weight: Tensor, is_transposed: bool, groups: int) -> Tensor:
    """A row of weights for each output channel."""
    if is_transposed:
        weight = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
    return weight.flatten(1)


def _of_bias(bias: Tensor, count: int, u: float) -> Tensor:
    """A sum may start from its bias, which is then part of every partial sum."""
    return of_sum(bias, bias.abs(), torch.tensor(count), torch.tensor(0.0), u)


@_rule("addmm baddbmm")
def _biased_product(numerics: Numerics, step: TorchStep) -> Outcome:
    a, b = (step[name] for name in ("mat1", "mat2", "batch1", "batch2") if name in step.arguments)
    y, (deviation,) = _matrix_product(
        numerics, TorchStep(torch.ops.aten.mm, {"self": a, "mat2": b})
    )
    parts = [_scaled(deviation, step["alpha"])]
    y = y * step["alpha"]
    if step["beta"]:
        bias = step["self"].double() * step["beta"]
        parts.append(_scaled(numerics.deviation(step["self"]), step["beta"]))
        parts.append(_of_bias(bias, a.shape[-1], numerics.accumulator))
        y = y + bias
    return y, [numerics.stored(y, *parts)]

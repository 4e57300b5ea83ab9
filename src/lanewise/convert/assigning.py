"""The plan for quantizing a model: a scheme for each weight, and the config that says so."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lanewise.convert import compressed, layers, layouts, loaders
from lanewise.convert.compressed import Group
from lanewise.convert.config import stated_type, with_type
from lanewise.convert.files import Contents, new_files
from lanewise.convert.layers import QUANTIZABLE_TYPES, LayerChoice
from lanewise.convert.loaders import Chosen, Left
from lanewise.convert.quantizing import QuantizeStep, SharedScale
from lanewise.convert.recipe import ModelRecipe, Rule, is_type
from lanewise.convert.steps import CopyStep, plain_step
from lanewise.convert.weights import StoredTensor, Weights, brief
from lanewise.formats import FORMATS
from lanewise.schemes import SCHEMES, Scheme

_GROUPED = ("int4", "int4_asym")


def plan_quantization(
    root: Path,
    shards: Mapping[Path, Weights],
    config: dict[str, Any],
    recipe: ModelRecipe,
    contents: Contents,
) -> dict[str, Any]:
    """Adds the new shards to the contents, with their schemes and cautions. Gives the config."""
    files = shards.values()
    tensors = [tensor for file in files for tensor in file.tensors]
    layouts.refuse_quantized(tensors)
    for file in files:
        layouts.refuse_quantized_header(file)
    loaders.refuse_unmatched_model(root, config)
    recipe.check_patterns(tensors)
    choice = LayerChoice(config, tensors)
    chosen, left = _choose(tensors, choice, recipe)
    schemes = _fitted_schemes(chosen, config, recipe)
    for weight, name in list(chosen.items()):
        if reason := _misfit(weight, schemes[name]):
            left[weight] = reason
            del chosen[weight]
    _refuse_idle(root, chosen, left, recipe)
    schemes = {name: schemes[name] for name in chosen.values()}
    loaders.refuse_unloadable(root, chosen, left, config)

    steps = [
        plain_step(tensor, recipe) if reason == "--scheme" else CopyStep(tensor, reason)
        for tensor, reason in left.items()
    ]
    global_scales: dict[str, SharedScale] = defaultdict(SharedScale)
    for weight, name in chosen.items():
        shared = None
        if schemes[name].has_global_scale:
            shared = global_scales[layers.joined_layer_of(weight)]
            shared.weights.append(weight)
        # MXFP8's plain rule already finds the best power of two.
        search = recipe.search and name != "mxfp8"
        steps.append(QuantizeStep(weight, name, schemes[name], search, shared))

    groups = _groups(chosen, schemes, choice, recipe)
    contents.cautions += loaders.cautions(chosen, left, config)
    dequantize = loaders.should_dequantize(groups, config)
    needy = [name for name, scheme in schemes.items() if loaders.needs_bfloat16(scheme)]
    if needy and not dequantize and _compute_type(chosen, config) != "bfloat16":
        config = with_type(config, FORMATS["bfloat16"])
        contents.cautions.append(
            f"config.json now says bfloat16, the only type in which transformers runs {needy[0]}."
        )
    described = compressed.quantization_config(groups, choice.ignored(left, chosen), dequantize)
    contents.schemes = {group.name: _phrase(group) for group in groups}
    contents.converted = new_files(shards, steps)
    return config | {"quantization_config": described}


def _phrase(group: Group) -> str:
    scheme = group.scheme
    block = "row" if scheme.block == (None,) else "x".join(map(str, scheme.block or ())) + " values"
    zero_point = "" if scheme.symmetric else " and one zero point"
    inputs = "; a server quantizes their inputs too" if group.has_activations else ""
    return f"with one {scheme.scale_dtype} scale{zero_point} for each {block}{inputs}"


def _choose(
    tensors: Sequence[StoredTensor], choice: LayerChoice, recipe: ModelRecipe
) -> tuple[dict[StoredTensor, str], dict[StoredTensor, str]]:
    """The name of the scheme for each weight, and the reason why each other tensor has none."""
    chosen, left = {}, {}
    for tensor in tensors:
        if recipe.keeps(tensor):
            left[tensor] = "--keep"
        elif is_type(name := recipe.name_for(tensor)):
            left[tensor] = "--scheme"
        elif reason := choice.reason_to_leave(tensor):
            left[tensor] = reason
        else:
            chosen[tensor] = name
    # A pattern such as `*` is about linear layers. Only one that has none means anything else.
    about_linear_layers = set(map(recipe.rule_for, chosen))
    for tensor, reason in list(left.items()):
        if reason in ("embedding", "head") and layers.has_row_for_each_token(tensor):
            rule = recipe.rule_for(tensor)
            if rule and rule not in about_linear_layers:
                chosen[tensor] = rule.to
                del left[tensor]
    return chosen, left


def _refuse_idle(root: Path, chosen: Chosen, left: Left, recipe: ModelRecipe) -> None:
    """Refuses a recipe, or a rule of one, that would quantize nothing."""

    def reasons(rule: Rule | None) -> str:
        counts = Counter(
            reason
            for tensor, reason in left.items()
            if (recipe.rule_for(tensor) is rule if rule else len(tensor.shape) > 1)
        )
        return ", ".join(f"{reason} ({count:,})" for reason, count in counts.items()) or "none"

    if not chosen:
        raise ValueError(f"{root} has no linear weight to quantize; its matrices: {reasons(None)}")
    used = set(map(recipe.rule_for, chosen))
    for rule in recipe.rules:
        if rule not in used and not is_type(rule.to):
            raise ValueError(
                f"--scheme {brief(rule.pattern)} matches only tensors that cannot be quantized to "
                f"{rule.to}: {reasons(rule)}"
            )


def _compute_type(chosen: Chosen, config: dict[str, Any]) -> str:
    """The type that a loader will compute in, and round the scales to."""
    if (stated := stated_type(config)) and stated.name in QUANTIZABLE_TYPES:
        return stated.name
    return Counter(weight.type for weight in chosen).most_common(1)[0][0]


def _fitted_schemes(
    chosen: Chosen, config: dict[str, Any], recipe: ModelRecipe
) -> dict[str, Scheme]:
    """The named schemes, with scales of the model's type and groups that divide its widths."""
    schemes = {name: SCHEMES[name] for name in set(chosen.values())}
    asked = {recipe.to, *(rule.to for rule in recipe.rules)}
    grouped = {*_GROUPED, "int8"} if recipe.group and recipe.to == "int8" else {*_GROUPED}
    if recipe.group is not None and grouped.isdisjoint(asked):
        raise ValueError(f"--group is for int4, int4_asym and --to int8, not --to {recipe.to}")
    if recipe.group not in (None, *loaders.GROUP_SIZES):
        raise ValueError(
            f"--group {recipe.group} must be one of {', '.join(map(str, loaders.GROUP_SIZES))}, "
            f"the sizes for which {loaders.VLLM} and {loaders.SGLANG} have kernels"
        )
    for name, scheme in schemes.items():
        if scheme.scale_dtype == "float32":
            scheme = replace(scheme, scale_dtype=_compute_type(chosen, config))
        if name in grouped:
            widths = [weight.shape[1] for weight in chosen if chosen[weight] == name]
            # Of the sizes that fit the most weights, `max` gives the first, which is the largest.
            fits = {size: sum(w % size == 0 for w in widths) for size in loaders.GROUP_SIZES}
            scheme = replace(scheme, block=(recipe.group or max(fits, key=fits.__getitem__),))
        schemes[name] = scheme
    return schemes


def _misfit(weight: StoredTensor, scheme: Scheme) -> str | None:
    """Why the scheme cannot hold a weight. Loaders take partial tiles, but no partial group."""
    (block_rows, block_width), width = scheme.block_shape(weight.shape), weight.shape[1]
    if block_rows == 1 and width % block_width:
        return f"its width is not a multiple of {block_width}"
    band_rows = compressed.row_multiple(scheme, weight.shape)
    if min(band_rows, weight.shape[0]) * width > compressed.MAX_BAND_VALUES:
        return f"it is over {compressed.MAX_BAND_VALUES // band_rows:,} wide"
    return None


def _groups(
    chosen: Chosen, schemes: Mapping[str, Scheme], choice: LayerChoice, recipe: ModelRecipe
) -> list[Group]:
    """The config's groups. One takes every linear layer that no other one names."""
    experts = {name for weight, name in chosen.items() if layers.experts_of(weight)}
    # Servers find the scheme of experts by their class, as they do that of unnamed layers.
    default = min(schemes, key=lambda name: (name not in experts, name != recipe.to, name))
    # With dequantize=True, transformers decodes all by the first group. It fails if that has the
    # widest codes, but takes narrower ones in silence.
    names = sorted(schemes, key=lambda name: (name not in experts, -schemes[name].bits, name))
    groups = []
    for name in names:
        weights = [weight for weight in chosen if chosen[weight] == name]
        others = [weight for weight in chosen if chosen[weight] != name]
        targets = choice.targets(weights, others, is_default=name == default)
        activations = loaders.needs_activations(name, weights)
        groups.append(Group(name, schemes[name], targets, activations))
    return groups

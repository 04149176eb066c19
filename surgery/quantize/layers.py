"""Chooses the models of a pipeline and the linears in them that are to be quantized."""

import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import diffusers
from accelerate import init_empty_weights
from torch import nn

from surgery.checkpoint.choice import spared_by_recipe
from surgery.checkpoint.files.components import convertible_components
from surgery.checkpoint.files.index import without_places
from surgery.checkpoint.model.from_class import PACKAGES
from surgery.checkpoint.model.from_recipe import describe_recipe
from surgery.checkpoint.model.levels import describe_model
from surgery.checkpoint.model.names import block_of
from surgery.checkpoint.model.recipe import Recipe, load_recipe
from surgery.checkpoint.source.ignore import matches
from surgery.errors import OptionError
from surgery.formats import BLOCK

CONTROLNET = "controlnet"


def choose_layers(
    pipe: Any, recipe: str | Path | None, ignore: Sequence[str], format: str = "nvfp4"
) -> dict[str, list[str]]:
    """The names of the linears to quantize, for each component that has any. Changes nothing."""
    if isinstance(getattr(getattr(pipe, CONTROLNET, None), "nets", None), nn.ModuleList):
        raise OptionError("The pipeline has several ControlNets. Quantize with one ControlNet at a time.")
    index = without_places(json.loads(pipe.to_json_string()))
    # The ControlNet comes last, so that ModelOpt knows a module that it borrows by the transformer's name.
    names = [name for name in convertible_components(index) if name != CONTROLNET] + [CONTROLNET]
    models = {name: model for name in names if (model := getattr(pipe, name, None)) is not None}
    if not models.keys() - {CONTROLNET}:
        raise OptionError(f"{type(pipe).__name__} has no transformer, and only transformers are quantized.")
    for component, model in models.items():
        _check_stock(component, model)
    given = load_recipe(recipe) if recipe else None

    layers: dict[str, list[str]] = {}
    unused = set(ignore) - models.keys()
    for component, model in models.items():
        if component in ignore:
            continue
        linears = dict(_own_linears(component, model))
        chosen = _by_recipe(linears, model, given) if given else _in_blocks(linears, model, format)
        for pattern in ignore:
            spared = {name for name in linears if _covers(pattern.removeprefix(f"{component}."), name)}
            unused -= {pattern} if spared else set()
            chosen = [name for name in chosen if name not in spared]
        if not chosen:
            raise OptionError(f"Every linear of the {component} is ignored, so there is nothing to quantize.")
        layers[component] = chosen
    if not layers:
        raise OptionError("Every model of the pipeline is ignored, so there is nothing to quantize.")
    if unused:
        example = next(iter(layers.values()))[-1]
        raise OptionError(f"The pattern {min(unused)!r} matches no linear. They have names like {example!r}.")
    return layers


def borrowed_parts(component: str, model: Any) -> list[str]:
    """What a ControlNet's class leaves empty, and its pipeline has filled in from the transformer."""
    if component != CONTROLNET:
        return []
    empty = {name for name, value in vars(_empty_twin(model)).items() if value is None}
    parts = [*model.named_children(), *model.named_parameters(recurse=False)]
    return [name for name, _ in parts if name in empty]


def _empty_twin(model: Any) -> nn.Module:
    with init_empty_weights():
        return type(model).from_config(model.config)


def _check_stock(component: str, model: Any) -> None:
    """Refuses now what could only be refused after calibration, when the export is converted."""
    kind = type(model).__name__
    if type(model) is not getattr(diffusers, kind, None):
        raise OptionError(
            f"The {component} is a {type(model).__module__}.{kind}, which diffusers {diffusers.__version__} "
            "does not have. Custom code cannot be quantized: give the stock class, uncompiled."
        )
    if not type(model).__module__.startswith(PACKAGES):
        raise OptionError(f"The {component} is a {kind}, which is no transformer.")
    if getattr(model, "peft_config", None):
        raise OptionError("The pipeline holds a LoRA. Call fuse_lora() and unload_lora_weights() first.")
    if getattr(model, "is_quantized", False):
        raise OptionError(f"The {component} is already quantized. Load the unquantized pipeline.")
    stock, modules = _empty_twin(model), dict(model.named_modules())
    for name, layer in stock.named_modules():
        if isinstance(layer, nn.Linear) and type(modules.get(name)) is not type(layer):
            raise OptionError(
                f"{component}.{name} is already quantized, or was replaced. Load the pipeline again."
            )
    known, borrowed = stock.state_dict().keys(), borrowed_parts(component, model)
    for name in model.state_dict():
        if name not in known and name.partition(".")[0] not in borrowed:
            raise OptionError(
                f"The {component} has {name}, which a stock {kind} lacks. "
                "Give the model without merged projections or adapters."
            )


def _own_linears(component: str, model: nn.Module) -> Iterator[tuple[str, nn.Linear]]:
    borrowed = borrowed_parts(component, model)
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear) and name.partition(".")[0] not in borrowed:
            yield name, module


def _covers(pattern: str, name: str) -> bool:
    return matches(pattern, name) or matches(f"{pattern}.*", name)


def _by_recipe(linears: dict[str, nn.Linear], model: Any, family: Recipe) -> list[str]:
    """Whatever the recipe's list leaves, if the kernels take its width."""
    kind = type(model).__name__
    if (recipe := family.for_class(kind)) is None:
        raise OptionError(f"The recipe does not describe a {kind}. Spare layers with `ignore` instead.")
    describe_recipe(recipe, dict(model.config), "The pipeline")  # converting would refuse a misfit too
    return [
        name
        for name, layer in linears.items()
        if not layer.in_features % BLOCK and not any(_covers(pattern, name) for pattern in recipe.ignore)
    ]


def _in_blocks(linears: dict[str, nn.Linear], model: Any, format: str) -> list[str]:
    """Those of the repeated blocks whose width the kernels take, less what a built-in recipe spares."""
    structure = describe_model(type(model).__name__, dict(model.config), "The pipeline")
    blocks = {block for block in structure.blocks if _in_own_list(block, model)}
    wanted = structure.linears.keys() - spared_by_recipe(structure, format)
    return [
        name
        for name, layer in linears.items()
        if name in wanted and block_of(name, blocks) and not layer.in_features % BLOCK
    ]


def _in_own_list(block: str, model: nn.Module) -> bool:
    """Whether only containers lie between the model and the block. An embedder's blocks are sensitive."""
    parents = itertools.accumulate(block.split(".")[:-1], "{}.{}".format)
    return all(isinstance(model.get_submodule(name), nn.ModuleList | nn.ModuleDict) for name in parents)

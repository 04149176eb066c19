"""Whether a model in memory is still what its class and config describe, which is all that we can pack."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import diffusers
import torch
from torch import nn

from surgery import torch_private
from surgery.checkpoint.model.from_class import GIVE_TRANSFORMER, find_class
from surgery.engine.guard import has_other_forward
from surgery.errors import CheckpointError, OptionError
from surgery.runtime.diffusers_private import accelerate_hook, diffusers_hooks
from surgery.runtime.layout import find, settings_of

_AFTERWARDS = "Call optimize first, and do that afterwards."


def config_of(model: Any) -> dict[str, Any]:
    """As `save_pretrained` would write it."""
    return json.loads(model.to_json_string())


def empty_twin(model: Any) -> Any:
    """The stock class with the same config, on the meta device. Refuses a model of any other class."""
    kind = type(torch_private.uncompiled(model))
    if kind is not type(model):
        raise OptionError(f"The {kind.__name__} is compiled. {_AFTERWARDS}")
    if kind is not getattr(diffusers, kind.__name__, None):
        name = f"{kind.__module__}.{kind.__name__}"
        raise OptionError(f"{name} is not a class of diffusers {diffusers.__version__}. {GIVE_TRANSFORMER}")
    try:
        find_class(kind.__name__, "")
    except CheckpointError:
        raise OptionError(
            f"{kind.__name__} is not a transformer or a ControlNet. {GIVE_TRANSFORMER}"
        ) from None
    if getattr(model, "is_quantized", False):
        raise OptionError(f"The {kind.__name__} is quantized by another library. Load it unquantized.")
    with torch.device("meta"):
        return model.from_config(config_of(model))


@contextmanager
def without_adapters(model: nn.Module) -> Iterator[None]:
    """Takes PEFT's wrappers out, and afterwards puts each around whatever stands in its place by then."""
    wrappers: dict[str, Any] = {
        name: module
        for name, module in model.named_modules()
        if "base_layer" in torch_private.children(module)
    }
    for name, wrapper in wrappers.items():
        if getattr(wrapper, "merged", False):
            raise OptionError(
                f"A LoRA is fused into {name}, and could never be taken out again. "
                "Call unload_lora_weights() to keep it in the weights, or unfuse_lora() to keep it apart."
            )
    for name, wrapper in wrappers.items():
        model.set_submodule(name, wrapper.base_layer)
        wrapper.base_layer = None  # or it would keep the dense weight alive
    try:
        yield
    finally:
        for name, wrapper in wrappers.items():
            wrapper.base_layer = find(model, name)
            model.set_submodule(name, wrapper)


def refuse_hooks(model: nn.Module) -> None:
    """These hold on to the stock `forward` or the dense weights. Model offloading does neither."""
    for name, module in model.named_modules():
        where, hook = name or f"The {type(model).__name__}", accelerate_hook(module)
        if torch_private.is_compiled(module) or torch_private.uncompiled(module) is not module:
            raise OptionError(f"{where} is compiled. {_AFTERWARDS}")
        if hook is not None and (name or type(hook).__name__ != "CpuOffload"):
            raise OptionError(f"{where} is offloaded, or spread by a device map. {_AFTERWARDS}")
        if hooks := diffusers_hooks(module):
            raise OptionError(
                f"{where} has the hook {next(iter(hooks))!r}, of offloading, a step cache or the like. "
                + _AFTERWARDS
            )
        if name and has_other_forward(module):
            raise OptionError(f"{where} has a patched forward. {_AFTERWARDS}")


def refuse_changes(model: nn.Module, twin: nn.Module, fused_blocks: tuple[str, ...]) -> None:
    """A fused block would overlook them, and a saved checkpoint would lose them."""
    inside = tuple(f"{block}." for block in fused_blocks)
    for name, stock in twin.named_modules():
        if cause := _change(find(model, name), stock, name, f"{name}.".startswith(inside)):
            raise OptionError(
                f"{name or 'The model'} {cause}, so this is not the stock {type(model).__name__} any more. "
                "Undo that, or call optimize before it, as with an IP-Adapter or fuse_qkv_projections()."
            )


def _change(module: Any, stock: nn.Module, name: str, fused: bool) -> str:
    if type(module) is not type(stock):
        return "was removed" if module is None else f"was replaced by a {type(module).__name__}"
    ours, theirs = _members(module), _members(stock)
    # Some pipelines lend parts of their transformer to their ControlNet, which gains them as its children.
    if gained := ours.keys() - theirs.keys() if name else ():
        return f"has gained {min(gained)!r}"
    for key, expected in theirs.items():
        if isinstance(expected, nn.Parameter):
            found = ours.get(key)
            if type(found) is not nn.Parameter or found.shape != expected.shape:
                return f"has no plain {key} of shape {list(expected.shape)}"
    changed = [key for key, value in settings_of(stock).items() if getattr(module, key, None) != value]
    return f"has another {changed[0]}" if fused and changed else ""


def _members(module: nn.Module) -> dict[str, Any]:
    members = torch_private.children(module) | torch_private.parameters(module)
    return {name: member for name, member in members.items() if member is not None}

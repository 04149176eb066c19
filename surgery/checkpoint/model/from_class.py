"""The architecture of a model without a recipe, read from its diffusers class on the meta device.

It imports torch and diffusers only when called, so that checking a fused family needs neither.
"""

import inspect
import itertools
import json
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Any

from surgery.checkpoint.files import limits
from surgery.checkpoint.files.documents import brief
from surgery.checkpoint.findings import fault
from surgery.checkpoint.model.architecture import Architecture
from surgery.checkpoint.model.config_values import check_arguments
from surgery.checkpoint.model.names import block_of

if TYPE_CHECKING:
    from torch import nn

PACKAGES = ("diffusers.models.transformers.", "diffusers.models.controlnets.")
GIVE_TRANSFORMER = "Give a diffusers transformer or ControlNet, or a pipeline that has one."
_INTEGER_DTYPES = {
    "torch.bool": "BOOL",
    "torch.uint8": "U8",
    **{f"torch.int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
}


def describe_class(name: object, config: dict[str, Any], file: Path | str) -> Architecture:
    """The model that the class `name` builds from `config`. No memory is taken for its weights."""
    from torch import nn

    stock = _build(find_class(name, file), config, file)
    check_arguments(type(stock), config, file)
    saved = json.loads(stock.to_json_string())
    settings = {key: saved[key] for key in _parameters(type(stock)) if key in saved}
    model = Architecture(type(stock).__name__, None, settings, blocks=_blocks(stock, ""))
    if len(model.blocks) > limits.ALL_BLOCKS:
        cause = f"The model's {len(model.blocks):,} blocks are over the limit of {limits.ALL_BLOCKS:,}."
        raise fault(file, None, cause, "Use the config that came with these weights.")

    state = stock.state_dict(keep_vars=True)
    names: dict[int, list[str]] = {}
    for key, tensor in state.items():
        names.setdefault(id(tensor), []).append(key)
    model.tied = {key: tuple(keys) for keys in names.values() if len(keys) > 1 for key in keys}
    for path, module in stock.named_modules():
        own = [f"{path}.weight", f"{path}.bias"]
        # A subclass may compute something else, and a tied weight has readers that expect it dense.
        if type(module) is nn.Linear and not any(key in model.tied for key in own):
            model.linears[path] = (module.out_features, module.in_features)
            if module.bias is None:
                model.without_bias.add(path)
            for key in own:
                state.pop(key, None)
        elif hasattr(module, "processor") or type(module).__name__.endswith("Attention"):
            model.attention.append(path)
    for key, tensor in state.items():
        model.tensors[key] = tuple(tensor.shape)
        if dtype := _INTEGER_DTYPES.get(str(tensor.dtype)):
            model.dtypes[key] = dtype
    model.borrowed, model.sensitive = _borrowed(stock), _sensitive(stock, model)
    return model


def find_class(name: object, file: Path | str) -> type:
    """The transformer or ControlNet class that diffusers calls `name`."""
    import diffusers

    found = getattr(diffusers, name, None) if isinstance(name, str) and name.isidentifier() else None
    if not isinstance(found, type):
        cause = f"diffusers {diffusers.__version__} has no class {brief(name)}."
        remedy = "If the class is new, upgrade diffusers. Code that comes with a checkpoint is never run."
        raise fault(file, None, cause, remedy)
    is_model = issubclass(found, diffusers.ModelMixin) and issubclass(found, diffusers.ConfigMixin)
    if not is_model or not found.__module__.startswith(PACKAGES) or found.__name__.startswith("UNet"):
        raise fault(file, None, f"{name} is not a transformer or a ControlNet.", GIVE_TRANSFORMER)
    return found


def _parameters(model_class: type) -> list[str]:
    return list(inspect.signature(model_class).parameters)


def _build(model_class: Any, config: dict[str, Any], file: Path | str) -> Any:
    import torch
    from torch.nn.modules.module import register_module_module_registration_hook

    thread, modules = threading.get_ident(), itertools.count()

    def count_module(*_: object) -> None:
        """Stops a config that asks for millions of blocks. The hook is global, so it minds its thread."""
        if threading.get_ident() == thread and next(modules) > limits.MODULES:
            raise OverflowError(f"its modules are over the limit of {limits.MODULES:,}")

    arguments = {key: config[key] for key in _parameters(model_class) if key in config}
    try:
        with register_module_module_registration_hook(count_module), torch.device("meta"):
            return model_class.from_config(arguments)
    except Exception as error:  # a constructor may raise anything on a value that it did not expect
        cause = f"{model_class.__name__} cannot be built from this config: {type(error).__name__}: {error}."
        raise fault(file, None, cause, "Use the config that came with these weights.") from error


def _borrowed(stock: Any) -> set[str]:
    """What `from_transformer(controlnet, transformer)` takes from the transformer, if the class has that."""
    names: set[str] = set()

    class Lender:
        def __getattr__(self, name: str) -> None:
            names.add(name)

    lend = getattr(stock, "from_transformer", None)
    if lend is not None and list(inspect.signature(lend).parameters) == ["controlnet", "transformer"]:
        lend(stock, Lender())
    return names


def _sensitive(stock: Any, model: Architecture) -> set[str]:
    """A block is an embedder's if anything but containers lies between it and the model."""
    from torch import nn

    def is_embedded(block: str) -> bool:
        parents = itertools.accumulate(block.split(".")[:-1], "{}.{}".format)
        return not all(
            isinstance(stock.get_submodule(name), nn.ModuleList | nn.ModuleDict) for name in parents
        )

    embedded, in_fp32 = set(filter(is_embedded, model.blocks)), set(stock._keep_in_fp32_modules or ())
    return {name for name in model.linears if block_of(name, embedded) or in_fp32 & set(name.split("."))}


def _blocks(module: "nn.Module", prefix: str) -> list[str]:
    """The members of the outermost module lists that hold several linears each."""
    from torch import nn

    blocks = []
    for name, child in module.named_children():
        listed = isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList)
        if listed and sum(isinstance(part, nn.Linear) for part in child.modules()) > 1:
            blocks.append(prefix + name)
        else:
            blocks += _blocks(child, f"{prefix}{name}.")
    return blocks

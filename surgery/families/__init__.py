"""The fused families. Each is `recipes/<name>.toml` and `<name>.py` here, which defines `FAMILY`."""

import importlib
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from surgery.engine.sparsity import TokenOrder
from surgery.errors import CheckpointError

NAMES = tuple(module.name for module in pkgutil.iter_modules(__path__))
# A module's bound parts: an attribute for each site, by its role, and for each attention module, by name.
Parts = Any


@dataclass(frozen=True)
class Block:
    """Each function takes `Parts`, a `Run`, and then the arguments of the stock module's `forward`.

    An attention module may have a function too, which stands for it when someone else calls it, and may
    return `NotImplemented`. Without one, a hook or another processor there sends the block to stock code.
    """

    function: Callable[..., Any]
    attentions: Mapping[str, Callable[..., Any] | None]
    label: str  # how `explain` counts these blocks
    mlp_gelu: str | None = None  # the value of that option which selects these blocks alone


@dataclass(frozen=True)
class Family:
    blocks: Mapping[type, Block]  # by stock class
    processors: tuple[type, ...]  # the stock attention processors, whose arithmetic the functions repeat
    # One call's arguments, from the config, a grid of rows x columns tokens, and a source of noise.
    sample_inputs: Callable[[Any, int, int, Callable[..., Tensor]], dict[str, Any]]
    # Values that make any config's model tiny. Loading runs that one, to compare its blocks with ours.
    tiny: Mapping[str, Any]
    # For sparse attention, by the names of its model classes and of any that are built like them.
    token_orders: Mapping[str, TokenOrder]
    # By the stock class of the modules that get them. A checkpoint's tables replace tensors that stock code
    # reads, so a table's owner needs one. Its `drop_folded()` removes that tensor, and returns the shape.
    mixins: Mapping[type, type] = field(default_factory=dict)
    fp32_components: tuple[str, ...] = ()  # classes that a pipeline keeps in FP32
    caches_tensors: bool = True  # its stock code may keep some where no guard sees them, as `lru_cache` does
    # Changes a copy of the model so that its stock code runs on meta tensors, for compiling ahead.
    prepare_rehearsal: Callable[[Any], None] = lambda model: None


def family(name: str) -> Family:
    if name not in NAMES:
        raise CheckpointError(
            f"The checkpoint is of the family {name!r}; this version has {', '.join(NAMES)}."
        )
    return importlib.import_module(f"{__name__}.{name}").FAMILY


def component_dtypes(index: Mapping[str, Any], default: torch.dtype) -> dict[str, torch.dtype]:
    """`dtype` for a pipeline's `from_pretrained`, given its model_index.json."""
    classes = [kind for name in NAMES for kind in family(name).fp32_components]
    kept = [
        name
        for name, entry in index.items()
        if isinstance(entry, list) and entry[-1:] and entry[-1] in classes
    ]
    return {"default": default} | dict.fromkeys(kept, torch.float32)

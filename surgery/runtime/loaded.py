"""What a loaded transformer knows about itself."""

from dataclasses import dataclass
from typing import Any

import torch

from surgery import torch_private
from surgery.checkpoint.descriptors import Plan
from surgery.checkpoint.files.components import convertible_components
from surgery.errors import OptionError
from surgery.options import Options
from surgery.runtime.diffusers_private import accelerate_hook
from surgery.runtime.linear import PackedLinear


@dataclass
class Loaded:
    """The model's attribute `_surgery`."""

    plan: Plan
    options: Options
    block_classes: dict[str, type]  # the stock ones


def is_loaded(model: Any) -> bool:
    return isinstance(getattr(torch_private.uncompiled(model), "_surgery", None), Loaded)


def loaded(model: Any) -> Loaded:
    if not is_loaded(model):
        raise OptionError(
            f"This {type(model).__name__} is not a transformer loaded from a re-packed checkpoint, "
            "nor one that `optimize` has packed."
        )
    return model._surgery


def transformers_of(pipeline: Any) -> dict[str, torch.nn.Module]:
    """A pipeline's transformers and ControlNets, by component. One that has two names is listed once."""
    parts = {
        name: part
        for name, part in getattr(pipeline, "__dict__", {}).items()
        if isinstance(part, torch.nn.Module)
    }
    kinds = {name: type(torch_private.uncompiled(part)) for name, part in parts.items()}
    index = {name: [kind.__module__.partition(".")[0], kind.__name__] for name, kind in kinds.items()}
    first_names = {id(parts[name]): name for name in reversed(convertible_components(index))}
    return {name: part for name, part in parts.items() if first_names.get(id(part)) == name}


def execution_device(model: Any) -> torch.device:
    """Where the blocks run, which under offloading is not where their weights rest."""
    for module in model.modules():
        device = getattr(accelerate_hook(module), "execution_device", None)
        if device is not None:
            return torch.device(device)
    return model.device


def model_dtype(model: Any) -> torch.dtype:
    """`model.dtype` may be that of a part which is kept in FP32."""
    packed = (m.dtype for m in model.modules() if isinstance(m, PackedLinear) and not m.weights.exact)
    return next(packed, None) or model.dtype


def ignored_blocks(plan: Plan) -> set[str]:
    """The blocks that calibration left alone: no layer is packed, or those that are were ignored."""
    names = [layer.name for layer in plan.layers if layer.quantize_input or not layer.calibrated]
    return {block for block in plan.blocks if not any(name.startswith(f"{block}.") for name in names)}

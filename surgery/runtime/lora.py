"""Reads PEFT's LoRA wrappers, so that their terms can go into the GEMM."""

from typing import Any, NamedTuple

import torch
from torch import nn

from surgery.checkpoint.descriptors import Segment
from surgery.engine.lora import Term
from surgery.runtime.hooks import is_watched
from surgery.torch_private import children, parameters

# All that a plain wrapper's `forward` reads of itself, and so all that `unwrap` does.
_WRAPPER_SETTINGS = (
    *("_disable_adapters", "_active_adapter", "merged_adapters"),
    *("scaling", "lora_variant", "cast_input_dtype_enabled"),
)


class Adapter(NamedTuple):
    """An active adapter of one wrapper. Its tensors and its scaling are read for each call."""

    name: str
    down: dict[str, Any]
    up: dict[str, Any]
    scalings: dict[str, Any]

    def term(self, dtype: torch.dtype, rows: Segment | None = None) -> Term:
        """For the whole linear, or for those of its rows."""
        tensors = [self.down["weight"], self.up["weight"], self.up["bias"]]
        if rows is not None and rows.rows != tensors[1].shape[0]:
            tensors[1:] = [x if x is None else x.narrow(0, rows.start, rows.rows) for x in tensors[1:]]
        down, up, bias = (x if x is None or x.dtype == dtype else x.to(dtype) for x in tensors)
        return Term(down, up, bias, self.scalings[self.name])


class Unwrapped(NamedTuple):
    base: Any
    adapters: list[Adapter]
    bypassed: list[nn.Module]  # the modules that the wrapper's `forward` would have called, and itself


def _is_wrapper(module: Any) -> bool:
    return type(module).__name__ == "Linear" and type(module).__module__ == "peft.tuners.lora.layer"


def settings_of(module: Any) -> tuple[str, ...] | None:
    """For a guard, which has a few hundred wrappers to look at in each step. None: all its attributes."""
    if type(module) in (nn.Linear, nn.Identity):  # as the parts of a wrapper are
        return ()
    is_plain = _is_wrapper(module) and not module.lora_variant
    return _WRAPPER_SETTINGS if is_plain and vars(module).keys() >= set(_WRAPPER_SETTINGS) else None


def unwrap(module: Any) -> Unwrapped:
    """Any module but a plain LoRA wrapper is its own base."""
    itself = Unwrapped(module, [], [])
    if not _is_wrapper(module) or module.merged or is_watched(module):
        return itself
    adapters, bypassed = [], [module]
    downs, ups, dropouts = (children(children(module)[name]) for name in ("lora_A", "lora_B", "lora_dropout"))
    for name in [] if module.disable_adapters else module.active_adapters:
        if name not in downs:
            continue
        down, up, dropout = downs[name], ups[name], dropouts[name]
        if name in module.lora_variant or type(down) is not nn.Linear or type(up) is not nn.Linear:
            return itself
        if is_watched(down) or is_watched(up) or is_watched(dropout):
            return itself
        if type(dropout) is not nn.Identity and (dropout.training or type(dropout) is not nn.Dropout):
            return itself
        adapters.append(Adapter(name, parameters(down), parameters(up), module.scaling))
        bypassed += [down, up]
    return Unwrapped(module.base_layer, adapters, bypassed)

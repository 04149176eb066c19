"""Every private name of diffusers, accelerate and PEFT that the package uses."""

import dataclasses
from typing import Any

from diffusers.hooks._helpers import TransformerBlockMetadata, TransformerBlockRegistry
from diffusers.models.attention_dispatch import _AttentionBackendRegistry
from torch import nn


class KeepsMergedLayers(nn.Module):
    """An attention module whose projections are merged already. Unfusing would delete the weights."""

    _supports_qkv_fusion = False


def register_like(block: type, stock: type) -> None:
    """Step caches look a block's exact class up. The fused blocks that diffusers omits return one stream."""
    try:
        metadata = dataclasses.replace(TransformerBlockRegistry.get(stock))
    except ValueError:
        metadata = TransformerBlockMetadata(return_hidden_states_index=0)
    TransformerBlockRegistry.register(block, metadata)


def active_backend() -> Any:
    return _AttentionBackendRegistry._active_backend


def chosen_backend(processor: Any) -> Any:
    return getattr(processor, "_attention_backend", None)


def parallel_config(processor: Any) -> Any:
    return getattr(processor, "_parallel_config", None)


def ulysses_group(context_parallel: Any) -> Any:
    return context_parallel._ulysses_mesh.get_group()


def diffusers_hooks(module: Any) -> dict[str, Any]:
    """By name, the innermost first."""
    return module._diffusers_hook.hooks if "_diffusers_hook" in module.__dict__ else {}


def accelerate_hook(module: Any) -> Any:
    return module._hf_hook if "_hf_hook" in module.__dict__ else None

"""Notices when the user has chosen how attention is to run. Our own kernels then step aside."""

from typing import Any

import torch
from diffusers.hooks.layer_skip import AttentionProcessorSkipHook
from diffusers.models.attention_dispatch import AttentionBackendName

from surgery import torch_private
from surgery.runtime import diffusers_private


@torch.compiler.assume_constant_result
def in_force() -> bool:
    """A diffusers back end, `sdpa_kernel`, or something that replaces or intercepts PyTorch's function."""
    cuda = torch.backends.cuda
    # PyTorch's own modes set the default device, or trace.
    modes = [type(mode).__module__ for mode in torch_private.function_modes()]
    return (
        diffusers_private.active_backend() != AttentionBackendName.NATIVE
        or torch.nn.functional.scaled_dot_product_attention is not torch_private.own_attention
        or not (cuda.cudnn_sdp_enabled() and cuda.flash_sdp_enabled() and cuda.math_sdp_enabled())
        or any(not module.startswith(("torch.", "surgery.")) for module in modes)
    )


def on_module(attention: Any) -> bool:
    """Whether this module's processor has its own back end, or works with other ranks."""
    processor = getattr(attention, "processor", None)
    choices = diffusers_private.chosen_backend(processor), diffusers_private.parallel_config(processor)
    return any([choice is not None for choice in choices])


def skips_scores(attention: Any) -> bool:
    """That hook works by intercepting PyTorch's attention, so no kind of ours may run."""
    hooks = diffusers_private.diffusers_hooks(attention).values()
    return any([isinstance(hook, AttentionProcessorSkipHook) for hook in hooks])

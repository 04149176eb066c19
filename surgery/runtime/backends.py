"""Notices when the user has chosen how 16-bit attention is to run. Our own kernel then steps aside."""

import torch
from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry

from surgery.ops import attention_wide


def none_chosen() -> bool:
    """No diffusers back end, no `sdpa_kernel`, and nothing that replaces or intercepts PyTorch's function."""
    cuda = torch.backends.cuda
    return (
        _AttentionBackendRegistry._active_backend == AttentionBackendName.NATIVE
        and torch.nn.functional.scaled_dot_product_attention is torch._C._nn.scaled_dot_product_attention
        and cuda.cudnn_sdp_enabled()
        and cuda.flash_sdp_enabled()
        and cuda.math_sdp_enabled()
        and not (torch._C._len_torch_function_stack() and _has_foreign_mode())
    )


def _has_foreign_mode() -> bool:
    """PyTorch's own modes set the default device, or trace."""
    modes = torch.overrides._get_current_function_mode_stack()
    return any(not type(mode).__module__.startswith("torch.") for mode in modes)


@torch.compiler.assume_constant_result
def ours_may_run(device: torch.device, head_dim: int) -> bool:
    return attention_wide.available(device, head_dim) and none_chosen()

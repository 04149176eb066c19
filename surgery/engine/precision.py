"""The value that decides which kernels a module runs, and how it follows the device."""

from typing import NamedTuple

import torch

from surgery.errors import OptionError
from surgery.ops import selftest

DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class Precision(NamedTuple):
    """The options as they apply to one module. Bindings and recordings are kept by this value."""

    activations: str
    gemm: str
    fuse: bool
    share_quantization: bool
    activation_in_gemm: bool
    attention: tuple[str, ...]  # the kind of each attention module in it
    attention_min_tokens: int
    stock_attention: bool
    # These two come with a call, since a model may be loaded on one device and run on another.
    device: torch.device = torch.device("meta")
    dtype: torch.dtype = torch.float32

    def on(self, device: torch.device, dtype: torch.dtype) -> "Precision":
        """With "auto" resolved. On a GPU, the kernels have then passed their self-test."""
        mode = _tested_mode(device, dtype, self.activations, self.gemm, self.fuse)
        return self._replace(activations=mode, device=device, dtype=dtype)


@torch.compiler.assume_constant_result
def _tested_mode(device: torch.device, dtype: torch.dtype, activations: str, gemm: str, fuse: bool) -> str:
    mode = resolve(device, dtype, activations)
    if device.type == "cuda":
        selftest.layers(device, dtype, mode, gemm, fuse)
    return mode


def resolve(device: torch.device, dtype: torch.dtype, activations: str) -> str:
    """Turns "auto" into a mode, and refuses what `device` cannot serve."""
    if dtype not in DTYPES:
        raise OptionError(f"dtype={dtype!r} is not one of {', '.join(map(str, DTYPES))}.")
    if device.type == "cpu":
        return "bf16" if activations == "auto" else activations
    if device.type != "cuda":
        raise OptionError(f"device={str(device)!r} is not one of 'cuda', 'cpu'.")
    if not torch.cuda.is_available():
        raise OptionError("PyTorch finds no CUDA device. Pass device='cpu', or run `surgery doctor`.")
    if (device.index or 0) >= (count := torch.cuda.device_count()):
        raise OptionError(f"device={str(device)!r} does not exist: PyTorch finds {count} CUDA device(s).")
    if dtype == torch.float32:
        raise OptionError(
            "The kernels run torch.bfloat16 and torch.float16; torch.float32 is for the CPU. "
            "Load with dtype=torch.bfloat16."
        )
    capability = torch.cuda.get_device_capability(device)
    if capability < (8, 0):
        raise OptionError(f"{torch.cuda.get_device_name(device)} is older than Ampere. Pass device='cpu'.")
    if activations == "auto":
        return "nvfp4" if capability >= (10, 0) else "fp8" if capability >= (8, 9) else "bf16"
    if activations == "fp8" and capability < (8, 9):
        raise OptionError(
            f"{torch.cuda.get_device_name(device)} has no FP8 tensor cores. "
            "Choose activations='auto', 'bf16' or 'nvfp4'."
        )
    return activations

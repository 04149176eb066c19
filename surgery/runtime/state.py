"""What all modules of one loaded transformer share, and how its mode follows the device."""

import functools
from typing import Any

import torch
from torch import Tensor

from surgery.checkpoint.descriptors import Plan
from surgery.errors import OptionError
from surgery.options import Options

DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class Runtime:
    def __init__(self, plan: Plan, options: Options, head_dim: int) -> None:
        self.plan = plan
        self.options = options
        self.head_dim = head_dim
        self.loaded = False

    def activations(self, x: Tensor) -> str:
        """The mode in which `x` is processed. A model may be loaded on one device and run on another."""
        return _prepared(x.device, x.dtype, *self.choices(self.options))

    def choices(self, options: Options) -> tuple[str, str, str, bool, int, bool]:
        """What decides which kernels run."""
        kernels = options.activations, options.attention, options.gemm, options.fuse
        return *kernels, self.head_dim, options.stock_attention


def runtime_of(model: Any) -> Runtime:
    runtime = getattr(model, "_surgery", None)
    if runtime is None:
        raise OptionError(
            f"This {type(model).__name__} is not a transformer loaded from a re-packed checkpoint."
        )
    return runtime


def execution_device(model: Any) -> torch.device:
    """Where the blocks run, which under offloading is not where their weights rest."""
    for module in model.modules():
        device = getattr(getattr(module, "_hf_hook", None), "execution_device", None)
        if device is not None:
            return torch.device(device)
    return model.device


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
            "Load with dtype=torch.bfloat16 (torch_dtype= in from_pretrained)."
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


@functools.cache
def prepare(
    device: torch.device,
    dtype: torch.dtype,
    activations: str,
    attention: str,
    gemm: str,
    fuse: bool,
    head_dim: int,
    stock_attention: bool,
) -> str:
    """`resolve`, and on a GPU the self-test of the chosen kernels."""
    activations = resolve(device, dtype, activations)
    if device.type == "cuda":
        from surgery.ops import selftest
        from surgery.ops.attention import backend

        if attention != "bf16":
            backend(attention, device, head_dim)
        selftest.run(device, dtype, activations, attention, gemm, fuse, head_dim, stock_attention)
    return activations


@torch.compiler.assume_constant_result
def _prepared(*arguments: Any) -> str:
    return prepare(*arguments)

"""The value that decides which kernels a module runs, and how it follows the device."""

import sys
from typing import NamedTuple

import torch

from surgery.cuda import driver
from surgery.engine.sparsity import Sparse
from surgery.engine.steps import DenseSteps
from surgery.errors import OptionError
from surgery.ops import selftest
from surgery.ops.gemm.problem import NATIVE_NVFP4

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
GPU_SYSTEMS = "The GPU kernels run on Linux, and on Windows through WSL2."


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
    layer_kinds: tuple[selftest.LayerKind, ...]  # in the whole model
    # For each attention module in it, None if it is dense. Empty if all are.
    sparse: tuple[Sparse | None, ...] = ()
    dense_steps: DenseSteps | None = None  # None where `sparse` is empty
    # These two come with a call, since a model may be loaded on one device and run on another.
    device: torch.device = torch.device("meta")
    dtype: torch.dtype = torch.float32

    def in_this_step(self) -> "Precision":
        """A dense step shares its bindings and recordings with dense attention."""
        dense = self.dense_steps is not None and self.dense_steps.now
        return self._replace(sparse=(), dense_steps=None) if dense else self

    def sparse_at(self, index: int) -> Sparse | None:
        return self.sparse[index] if self.sparse else None

    def on(self, device: torch.device, dtype: torch.dtype) -> "Precision":
        """With "auto" resolved. On a GPU, the kernels have then passed their self-test."""
        mode = _tested_mode(device, dtype, self.activations, self.gemm, self.fuse, self.layer_kinds)
        return self._replace(activations=mode, device=device, dtype=dtype)


@torch.compiler.assume_constant_result
def _tested_mode(
    device: torch.device,
    dtype: torch.dtype,
    activations: str,
    gemm: str,
    fuse: bool,
    kinds: tuple[selftest.LayerKind, ...],
) -> str:
    mode = resolve(device, dtype, activations)
    for kind in kinds if device.type == "cuda" else ():
        selftest.layers(device, dtype, mode, gemm, fuse, kind)
    return mode


def resolve(device: torch.device, dtype: torch.dtype, activations: str) -> str:
    """Turns "auto" into a mode, and refuses what `device` cannot serve."""
    if dtype not in DTYPES:
        raise OptionError(f"dtype={dtype!r} is not one of {', '.join(map(str, DTYPES))}.")
    if device.type == "cpu":
        return "bf16" if activations == "auto" else activations
    if device.type != "cuda":
        raise OptionError(f"device={str(device)!r} is not one of 'cuda', 'cpu'.")
    if sys.platform != "linux":
        raise OptionError(f"{GPU_SYSTEMS} Here, pass device='cpu'.")
    if not torch.cuda.is_available():
        raise OptionError("PyTorch finds no CUDA device. Pass device='cpu', or run `surgery doctor`.")
    if (device.index or 0) >= (count := torch.cuda.device_count()):
        raise OptionError(f"device={str(device)!r} does not exist: PyTorch finds {count} CUDA device(s).")
    if dtype == torch.float32:
        raise OptionError(
            "The kernels run torch.bfloat16 and torch.float16; torch.float32 is for the CPU. "
            "Load with dtype=torch.bfloat16."
        )
    capability = driver.capability(device.index or 0)
    if capability < 80:
        raise OptionError(f"{torch.cuda.get_device_name(device)} is older than Ampere. Pass device='cpu'.")
    if activations == "auto":
        return default_mode(capability)
    if activations == "fp8" and capability < 89:
        raise OptionError(
            f"{torch.cuda.get_device_name(device)} has no FP8 tensor cores. "
            "Choose activations='auto', 'bf16' or 'nvfp4'."
        )
    return activations


def default_mode(capability: int) -> str:
    return "nvfp4" if capability >= 100 else "fp8" if capability >= 89 else "bf16"


def why_slower(capability: int, option: str, value: str) -> str:
    """Why this value of `activations` or `attention` is slower on such a GPU than the default, if it is."""
    if option == "activations" and value == "nvfp4" and capability not in NATIVE_NVFP4:
        return "this GPU has no FP4 tensor cores, so the codes are decoded to 16 bits, exactly"
    if option == "activations" and value not in ("auto", default_mode(capability)):
        return f"this GPU multiplies {default_mode(capability)!r} at a higher rate"
    if option == "attention" and value == "int8" and capability == 103:
        return "this GPU's INT8 rate is far below its 16-bit rate; 'fp8' is its fast kind"
    if option == "attention" and value == "int8" and capability == 100 and not _has_fast_int8(capability):
        return (
            "this Triton multiplies INT8 with an older, slower instruction here; upgrade it, or choose 'fp8'"
        )
    return ""


def _has_fast_int8(capability: int) -> bool:
    from surgery.ops.attention import triton  # a CPU build of torch has no Triton

    return "kind::i8" in triton.compile_for(capability, torch.bfloat16, 128, False, False)[-1].ptx

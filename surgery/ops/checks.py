"""A kernel sees only addresses, so a wrong tensor has to be caught before the launch."""

import torch
from torch import Tensor

from surgery.errors import KernelError


def require(like: Tensor, name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    if tensor.shape != shape or tensor.dtype != dtype or tensor.get_device() != like.get_device():
        raise KernelError(
            f"{name} should be {dtype} {list(shape)} on {like.device}, "
            f"but is {tensor.dtype} {list(tensor.shape)} on {tensor.device}"
        )


def is_half(dtype: torch.dtype) -> bool:
    if dtype not in (torch.bfloat16, torch.float16):
        raise KernelError(f"The CUDA kernels take bfloat16 or float16, not {dtype}")
    return dtype == torch.float16


def aligned(tensor: Tensor) -> Tensor:
    """`tensor`, or a copy if its rows cannot be read 16 bytes at a time."""
    *outer, inner = tensor.stride()
    low_bits, size = tensor.data_ptr(), tensor.itemsize
    for stride in outer:
        low_bits |= stride * size
    return tensor if inner == 1 and not low_bits & 15 else tensor.clone(memory_format=torch.contiguous_format)

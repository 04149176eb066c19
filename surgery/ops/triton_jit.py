"""Compiles a Triton kernel from an explicit signature, with or without a GPU."""

import functools
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from surgery.errors import KernelError

TYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}


@functools.cache
def capability(device: int) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


@functools.cache
def processors(device: int) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def compile_for(
    capability: int, kernel: Any, types: dict[str, str], constants: dict[str, Any], options: dict[str, int]
) -> CompiledKernel:
    """`types` holds Triton's type names; `i32:16` or `*bf16:16` promises a multiple of 16."""
    signature, hints = {}, {}
    for index, name in enumerate(kernel.arg_names):
        signature[name], _, multiple = ("constexpr" if name in constants else types[name]).partition(":")
        if multiple:
            hints[index,] = [["tt.divisibility", int(multiple)]]
    # sm_121 has sm_120's instructions, but Triton 3.6 selects them only under that name.
    instructions = 120 if capability == 121 else capability
    try:
        return triton.compile(
            ASTSource(kernel, signature, constants, hints),
            target=GPUTarget("cuda", capability, 32),
            options={**options, "arch": f"sm{instructions}"},
        )
    except (triton.TritonError, RuntimeError) as error:
        raise KernelError(
            f"Triton {triton.__version__} cannot compile {kernel.__name__} for sm_{capability}: {error}"
        ) from error

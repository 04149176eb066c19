"""Compiles a Triton kernel from an explicit signature, with or without a GPU, for our own launcher.

Triton's launcher rebuilds every argument on each call, and needs a C compiler. This file holds all that
we assume about its compiler's interface and its calling convention.
"""

import ctypes
import re
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from surgery.cuda import tensor_map
from surgery.cuda.launch import Binary, Function
from surgery.cuda.parameters import FLOAT, INTEGER, POINTER, structure, walk
from surgery.errors import KernelError

TYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}
_SCALARS = {"i32": ctypes.c_int32, "i64": INTEGER, "fp32": FLOAT}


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


def binary_of(kernel: CompiledKernel) -> Binary:
    """A field for each run-time argument, checked against the entry point that Triton wrote.

    A tensor descriptor `x` becomes its map `x`, and the arrays `x_shape` and `x_strides`.
    """
    fields: dict[str, Any] = {}
    for name, kind in kernel.src.signature.items():
        if kind.startswith("tensordesc"):
            rank = kind.count(",") + 1
            fields[name] = tensor_map.TensorMap
            fields[f"{name}_shape"], fields[f"{name}_strides"] = ctypes.c_int32 * rank, INTEGER * rank
        elif kind != "constexpr":
            fields[name] = POINTER if kind.startswith("*") else _SCALARS[kind]
    # Triton appends two pointers, which stay null for kernels that ask for no scratch memory.
    parameters = structure(kernel.name, **fields, global_scratch=POINTER, profile_scratch=POINTER)
    ours = [
        (start + offset, size)
        for _, start, kind in walk(parameters)
        for size in [ctypes.sizeof(kind._type_ if issubclass(kind, ctypes.Array) else kind)]
        for offset in range(0, ctypes.sizeof(kind), size)
    ]
    offsets, sizes = zip(*ours, strict=True)

    declared = re.findall(rf"\.param ([^,\n]*){kernel.name}_param_\d+(\[128\])?,?\n", kernel.asm["ptx"])
    theirs = tuple(128 if array else 8 if "64" in kind else 4 for kind, array in declared)
    meta = kernel.metadata
    padded = any(box["fp4_padded"] for box in meta.tensordesc_meta or ())
    if sizes != theirs or padded or meta.global_scratch_size or meta.profile_scratch_size:
        raise KernelError(f"Triton {meta.triton_version} gave {kernel.name} parameters that we cannot pass")
    threads = 32 * meta.num_warps
    return Binary(
        kernel.name, kernel.asm["cubin"], threads, meta.shared, parameters, offsets, meta.launch_pdl
    )


class TritonFunction(Function):
    def __init__(self, kernel: CompiledKernel, device: int) -> None:
        super().__init__(binary_of(kernel), device)
        names = [name for name, kind in kernel.src.signature.items() if kind.startswith("tensordesc")]
        self._boxes = {
            name: (tuple(box["block_size"]), box["elem_size"], box["swizzle"])
            for name, box in zip(names, kernel.metadata.tensordesc_meta or (), strict=True)
        }

    def matrix(
        self, name: str, address: int, shape: tuple[int, ...], strides: tuple[int, ...]
    ) -> dict[str, Any]:
        """The fields of an argument that is a tensor descriptor in some builds, and a pointer in others."""
        if name not in self._boxes:
            return {name: address}
        encoded = tensor_map.encode(address, shape, strides, *self._boxes[name])
        return {name: encoded, f"{name}_shape": shape, f"{name}_strides": strides}

"""Compiles a Triton kernel from an explicit signature, with or without a GPU, for our own launcher.

Triton's launcher rebuilds every argument on each call, and needs a C compiler. This file holds all that
we assume about its compiler's interface and its calling convention.
"""

import ctypes
import functools
import json
import re
import tempfile
import threading
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from surgery.cuda import disk_cache, tensor_map
from surgery.cuda.launch import Binary, Function
from surgery.cuda.parameters import FLOAT, INTEGER, POINTER, structure, walk
from surgery.errors import KernelError

TYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}
_SCALARS = {"i32": ctypes.c_int32, "i64": INTEGER, "fp32": FLOAT}
_SETTINGS = threading.Lock()  # Triton's are those of the process


class Compiled(NamedTuple):
    """What we keep of Triton's result."""

    name: str
    cubin: bytes
    ptx: str
    types: dict[str, str]  # of the run-time arguments, in their order
    boxes: list[dict[str, Any]]  # one for each tensor descriptor among those
    threads: int
    shared_bytes: int
    tensor_memory: int  # columns, on the large Blackwells
    scratch_bytes: int
    overlaps: bool


def compile_for(
    capability: int, kernel: Any, types: dict[str, str], constants: dict[str, Any], options: dict[str, int]
) -> Compiled:
    """`types` holds Triton's type names; `i32:16` or `*bf16:16` promises a multiple of 16."""
    key = (triton.__version__, kernel.cache_key, _own_source(), capability, types, constants, options)
    if (stored := disk_cache.read("kernels", key)) is not None:
        fields, _, cubin = stored.partition(b"\n")
        return Compiled(cubin=cubin, **json.loads(fields))
    compiled = _kept(_compile(capability, kernel, types, constants, options))
    described = {name: value for name, value in compiled._asdict().items() if name != "cubin"}
    disk_cache.write("kernels", key, json.dumps(described).encode() + b"\n" + compiled.cubin)
    return compiled


@functools.cache
def _own_source() -> bytes:
    return Path(__file__).read_bytes()


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory:
    """Triton has to write its stages somewhere, and its own cache needs a home folder that can be written."""
    return tempfile.TemporaryDirectory(prefix="surgery-triton-", ignore_cleanup_errors=True)


def _compile(
    capability: int, kernel: Any, types: dict[str, str], constants: dict[str, Any], options: dict[str, int]
) -> CompiledKernel:
    signature, hints = {}, {}
    for index, name in enumerate(kernel.arg_names):
        signature[name], _, multiple = ("constexpr" if name in constants else types[name]).partition(":")
        if multiple:
            hints[index,] = [["tt.divisibility", int(multiple)]]
    # sm_121 has sm_120's instructions, but Triton 3.6 selects them only under that name.
    instructions = 120 if capability == 121 else capability
    try:
        with _SETTINGS, triton.knobs.cache.scope():
            triton.knobs.cache.dir = _scratch().name
            return triton.compile(
                ASTSource(kernel, signature, constants, hints),
                target=GPUTarget("cuda", capability, 32),
                options={**options, "arch": f"sm{instructions}"},
            )
    except (triton.TritonError, RuntimeError) as error:
        raise KernelError(
            f"Triton {triton.__version__} cannot compile {kernel.__name__} for sm_{capability}: {error}"
        ) from error


def _kept(kernel: CompiledKernel) -> Compiled:
    meta = kernel.metadata
    return Compiled(
        name=kernel.name,
        cubin=kernel.asm["cubin"],
        ptx=kernel.asm["ptx"],
        types={name: kind for name, kind in kernel.src.signature.items() if kind != "constexpr"},
        boxes=meta.tensordesc_meta or [],
        threads=32 * meta.num_warps,
        shared_bytes=meta.shared,
        tensor_memory=meta.tmem_size or 0,
        scratch_bytes=meta.global_scratch_size + meta.profile_scratch_size,
        overlaps=meta.launch_pdl,
    )


def binary_of(kernel: Compiled) -> Binary:
    """A field for each run-time argument, checked against the entry point that Triton wrote.

    A tensor descriptor `x` becomes its map `x`, and the arrays `x_shape` and `x_strides`.
    """
    fields: dict[str, Any] = {}
    for name, kind in kernel.types.items():
        if kind.startswith("tensordesc"):
            rank = kind.count(",") + 1
            fields[name] = tensor_map.TensorMap
            fields[f"{name}_shape"], fields[f"{name}_strides"] = ctypes.c_int32 * rank, INTEGER * rank
        else:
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

    declared = re.findall(rf"\.param ([^,\n]*){kernel.name}_param_\d+(\[128\])?,?\n", kernel.ptx)
    theirs = tuple(128 if array else 8 if "64" in kind else 4 for kind, array in declared)
    if sizes != theirs or kernel.scratch_bytes or any(box["fp4_padded"] for box in kernel.boxes):
        raise KernelError(f"Triton {triton.__version__} gave {kernel.name} parameters that we cannot pass")
    sizing = kernel.threads, kernel.shared_bytes
    return Binary(kernel.name, kernel.cubin, *sizing, parameters, offsets, kernel.overlaps)


class TritonFunction(Function):
    def __init__(self, kernel: Compiled, device: int) -> None:
        super().__init__(binary_of(kernel), device)
        names = [name for name, kind in kernel.types.items() if kind.startswith("tensordesc")]
        self._boxes = {
            name: (tuple(box["block_size"]), box["elem_size"], box["swizzle"])
            for name, box in zip(names, kernel.boxes, strict=True)
        }

    def matrix(
        self, name: str, address: int, shape: tuple[int, ...], strides: tuple[int, ...]
    ) -> dict[str, Any]:
        """The fields of an argument that is a tensor descriptor in some builds, and a pointer in others."""
        if name not in self._boxes:
            return {name: address}
        encoded = tensor_map.encode(address, shape, strides, *self._boxes[name])
        return {name: encoded, f"{name}_shape": shape, f"{name}_strides": strides}

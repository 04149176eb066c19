"""Compiles a Triton kernel from an explicit signature, with or without a GPU, for our own launcher.

Triton's launcher rebuilds every argument on each call, and needs a C compiler. This file holds all that
we assume about its compiler's interface and its calling convention.
"""

import ctypes
import functools
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.compiler.compiler import ir

from surgery.cuda import builds, rehearsal, tensor_map
from surgery.cuda.launch import Binary, Function, Understudy
from surgery.cuda.parameters import FLOAT, INTEGER, POINTER, structure, walk
from surgery.errors import KernelError

TYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}
_SCALARS = {"i32": ctypes.c_int32, "i64": INTEGER, "fp32": FLOAT}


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


_UNBUILT = Compiled("", b"", "", {}, [], 0, 0, 0, 0, False)  # what a rehearsal gets


def compile_for(
    capability: int, kernel: Any, types: dict[str, str], constants: dict[str, Any], options: dict[str, int]
) -> Compiled:
    """`types` holds Triton's type names; `i32:16` or `*bf16:16` promises a multiple of 16."""
    request = capability, types, constants, options
    key = (triton.__version__, kernel.cache_key, _own_source(), *request)
    name = f"{kernel.__name__}({', '.join(f'{name}={value}' for name, value in constants.items())})"
    build = builds.build(name, key, lambda: _as_bytes(_compile(kernel, *request)))
    if rehearsal.current.launching:
        build.start(rehearsal.current.spare)
        return _UNBUILT
    fields, _, cubin = build.result().partition(b"\n")
    return Compiled(cubin=cubin, **json.loads(fields))


def _as_bytes(compiled: Compiled) -> bytes:
    described = {name: value for name, value in compiled._asdict().items() if name != "cubin"}
    return json.dumps(described).encode() + b"\n" + compiled.cubin


@functools.cache
def _own_source() -> bytes:
    return Path(__file__).read_bytes()


def _compile(
    kernel: Any, capability: int, types: dict[str, str], constants: dict[str, Any], options: dict[str, int]
) -> Compiled:
    signature, hints = {}, {}
    for index, name in enumerate(kernel.arg_names):
        signature[name], _, multiple = ("constexpr" if name in constants else types[name]).partition(":")
        if multiple:
            hints[index,] = [["tt.divisibility", int(multiple)]]
    # sm_121 has sm_120's instructions, but Triton 3.6 selects them only under that name.
    instructions = 120 if capability == 121 else capability
    try:
        source, target = ASTSource(kernel, signature, constants, hints), GPUTarget("cuda", capability, 32)
        # Unasked, Triton 3.9 warns, and later ones no longer fuse a product with a sum.
        made = _run_stages(source, target, {**options, "arch": f"sm{instructions}", "enable_fp_fusion": True})
    except (triton.TritonError, RuntimeError) as error:
        raise KernelError(
            f"Triton {triton.__version__} cannot compile {kernel.__name__} for sm_{capability}: {error}"
        ) from error
    return Compiled(
        name=made["name"],
        cubin=made["cubin"],
        ptx=made["ptx"],
        types={name: kind for name, kind in signature.items() if kind != "constexpr"},
        boxes=made["tensordesc_meta"] or [],
        threads=32 * made["num_warps"],
        shared_bytes=made["shared"],
        tensor_memory=made["tmem_size"] or 0,
        scratch_bytes=made["global_scratch_size"] + made["profile_scratch_size"],
        overlaps=made["launch_pdl"],
    )


def _run_stages(source: ASTSource, target: GPUTarget, options: dict[str, Any]) -> dict[str, Any]:
    """The metadata, and each stage's result under its name.

    `triton.compile` would also write to Triton's cache, whose folder is a setting of the whole process, and
    whose key is a hash of all of Triton, which takes as long as a kernel.
    """
    backend, context = make_backend(target), ir.context()
    parsed = backend.parse_options(options | source.parse_options())
    made: dict[str, Any] = {"target": target, **vars(parsed)}
    stages: dict[str, Any] = {}
    backend.add_stages(stages, parsed, source.language)
    ir.load_dialects(context)
    backend.load_dialects(context)
    functions = backend.get_codegen_implementation(parsed)
    module = source.make_ir(target, parsed, functions, backend.get_module_map(), context)
    results = {}
    for name, stage in stages.items():
        module = results[name] = stage(module, made)
    return made | {name: results[name] for name in ("ptx", "cubin")}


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
    def __new__(cls, kernel: Compiled, device: int) -> Any:
        return (
            _TritonUnderstudy() if kernel is _UNBUILT and device == rehearsal.META else super().__new__(cls)
        )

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


class _TritonUnderstudy(Understudy):
    def matrix(self, *arguments: Any) -> dict[str, Any]:
        return {}

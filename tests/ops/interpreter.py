"""Runs the Triton launch code on the CPU, in Triton's interpreter, as if on a given GPU.

Triton reads TRITON_INTERPRET when it is imported, so such tests live in a process of their own.
"""

import ctypes
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

TYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
    "fp8e4nv": torch.float8_e4m3fn,
    "u8": torch.uint8,
    "i8": torch.int8,
    "i32": torch.int32,
}


def run_in_subprocess(name):
    root = Path(__file__).resolve().parents[2]
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", f"tests/ops/{name}"]
    environment = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
    assert result.returncode == 0 and " passed" in result.stdout, (
        result.stdout[-6000:] + result.stderr[-2000:]
    )


def without_gpu(suite):
    """A test class less its `gpu` mark and its `device` and `dtype` fixtures."""
    kept = {name: item for name, item in vars(suite).items() if name.startswith(("test_", "run"))}
    return type(suite.__name__, (), kept)


class Interpreted:
    """Stands in for a `TritonFunction`, and holds each argument to what the signature promises."""

    def __init__(self, compiled, device):
        _, self.kernel, self.types, self.constants, _ = compiled

    def matrix(self, name, address, shape, strides):
        return {name: (address, shape, strides) if self.types[name].startswith("tensordesc") else address}

    def __call__(self, grid, /, **fields):
        assert set(fields) <= set(self.kernel.arg_names) - set(self.constants)
        self.start(grid, [self.argument(name, fields.get(name) or 0) for name in self.kernel.arg_names])

    def start(self, grid, arguments):
        self.kernel[grid](*arguments)

    def argument(self, name, value):
        from triton.tools.tensor_descriptor import TensorDescriptor

        if name in self.constants:
            return self.constants[name]
        kind, _, multiple = self.types[name].partition(":")
        if match := re.fullmatch(r"tensordesc<(\w+)\[(.*)\]>", kind):
            block = [int(size) for size in match[2].split(",")]
            return TensorDescriptor(tensor_at(value[0], match[1]), *value[1:], block)
        assert not multiple or value % int(multiple) == 0, name
        return tensor_at(value, kind[1:]) if kind.startswith("*") else value


def tensor_at(address, element):
    """One element: the interpreter, like a kernel, reads on from its address."""
    dtype = TYPES[element]
    if not address:
        return torch.empty(0, dtype=dtype)
    return torch.frombuffer((ctypes.c_char * dtype.itemsize).from_address(address), dtype=dtype)


def skip_the_compiler(monkeypatch, function):
    """Each Triton launch goes to `function`, a kind of `Interpreted`. Nothing of that stays in a cache."""
    from surgery.cuda import triton as compiler
    from surgery.ops.attention import sparse_builds
    from surgery.ops.attention import triton as attention
    from surgery.ops.gemm import triton as gemm

    monkeypatch.setattr(compiler, "compile_for", lambda *arguments: arguments)
    monkeypatch.setattr(compiler, "TritonFunction", function)
    monkeypatch.setattr(gemm, "TritonFunction", function)
    monkeypatch.setattr(gemm, "_function", gemm._function.__wrapped__)
    monkeypatch.setattr(attention, "_loaded", attention._loaded.__wrapped__)
    monkeypatch.setattr(sparse_builds, "loaded", sparse_builds.loaded.__wrapped__)


def bind_on_the_cpu(monkeypatch, capability, processors=3):
    """`Gemm` takes its GPU path for CPU tensors."""
    from surgery.cuda import driver
    from surgery.ops import gemm
    from surgery.ops.gemm import select

    monkeypatch.setattr(driver, "capability", lambda device: capability)
    monkeypatch.setattr(driver, "processors", lambda device: processors)
    monkeypatch.setattr(gemm, "capability_of", lambda device: capability)
    monkeypatch.setattr(select, "check_weight", lambda weight: None)
    monkeypatch.setattr(select, "_choice", select._choice.__wrapped__)
    monkeypatch.setattr(gemm._op, "on", lambda x: gemm._op.launch)


def expand_by_the_reference(monkeypatch):
    from surgery.ops import expand

    monkeypatch.setattr(expand, "launch", expand._reference)


def install(monkeypatch, capability):
    import triton.language as tl
    from triton.runtime import interpreter

    from surgery.ops.gemm import triton_kernel

    skip_the_compiler(monkeypatch, Interpreted)
    bind_on_the_cpu(monkeypatch, capability)
    expand_by_the_reference(monkeypatch)
    for name in ("gdc_launch_dependents", "gdc_wait"):  # here, kernels never overlap
        monkeypatch.setattr(triton_kernel, name, lambda: None)

    # The interpreter's own casts to E4M3 do not round to nearest even, and its FMA rounds twice.
    def convert(data, source, target, rounding):
        source, target = TYPES[str(source)], TYPES[str(target)]
        values = torch.from_numpy(np.ascontiguousarray(data).view(np.uint8).copy()).view(source).float()
        values = values.clamp(-448, 448) if target == torch.float8_e4m3fn else values
        return values.to(target).view(torch.uint8).numpy().view(f"uint{8 * target.itemsize}")

    def fma(builder, x, y, z):
        exact = x.data.astype(np.float64) * y.data + z.data
        return interpreter.TensorHandle(exact.astype(np.float32), z.dtype.scalar)

    def assembly(text, constraints, arguments, *rest, **options):
        if text.startswith("prefetch"):
            return None
        (x,) = arguments
        if text.startswith("cvt.rn.satfinite.e4m3x2"):
            return x.to(tl.float8e4nv).to(tl.uint8, bitcast=True).to(tl.int16) * 257
        assert text.startswith("tanh.approx")
        return tl.tensor(interpreter.TensorHandle(np.tanh(x.handle.data), tl.float32), x.type)

    # Triton 3.6 calls int() on arrays of one element, which newer NumPy refuses.
    def patch_tensor(tensor, scope, patch=interpreter._patch_lang_tensor):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    # The interpreter keeps a comparison of scalars as an integer, which Triton 3.9 then refuses as a mask.
    memory = interpreter._interpreter
    with_boolean_masks = dict(
        load=lambda pointers, mask, *rest: memory.load(pointers, np.asarray(mask, bool), *rest),
        store=lambda pointers, values, mask: memory.store(pointers, values, np.asarray(mask, bool)),
    )
    monkeypatch.setattr(interpreter, "_interpreter", SimpleNamespace(**vars(memory) | with_boolean_masks))
    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_tensor)
    monkeypatch.setattr(interpreter, "_convert_float", convert)
    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_fma", fma)
    monkeypatch.setattr(tl, "inline_asm_elementwise", assembly)

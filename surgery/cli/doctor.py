"""`surgery doctor`: what a bug report needs, the modes that each GPU allows, and whether the kernels work."""

import importlib.metadata
import os
import platform
import sys
from collections.abc import Callable, Sequence

import torch

import surgery
from surgery import options, resources
from surgery.checkpoint.findings import printable
from surgery.cuda import driver
from surgery.engine.precision import GPU_SYSTEMS, default_mode, why_slower
from surgery.errors import KernelError, OptionError
from surgery.ops import attention, selftest, targets

PACKAGES = ("torch", "triton", "diffusers", "cuda-bindings", "nvidia-cudnn-frontend")
NATIVE_INSTRUCTIONS = {
    "FP8 MMA": ("e4m3.e4m3", "kind::f8f6f4"),
    "NVFP4 MMA": ("mxf4nvf4",),
    "E2M1 conversion": ("cvt.rn.satfinite.e2m1x2",),
}
_HEAD_DIM = 128


def run(arch: Sequence[str] = ()) -> int:
    """Prints the report and returns the exit status. With `arch`, only compiles, for those targets."""
    capabilities = list(dict.fromkeys(map(targets.capability_of, arch)))
    _environment()
    if sys.platform == "win32":
        print(f"\nWindows itself is not supported. {GPU_SYSTEMS}")
        return 1
    if capabilities:
        sound = [_compiles(capability) for capability in capabilities]
    elif torch.cuda.is_available():
        # GPUs of one kind run the same binaries.
        kinds = {
            torch.cuda.get_device_name(index): index for index in reversed(range(torch.cuda.device_count()))
        }
        sound = [_works(index) for index in sorted(kinds.values())]
    else:
        cause = "finds no CUDA device" if torch.version.cuda else "was built without CUDA"
        print(f'\nPyTorch {cause}. With device="cpu" every mode runs on the PyTorch references.')
        print("`surgery doctor --arch sm_90a` compiles the kernels without a GPU.")
        sound = []
    return 0 if all(sound) else 1


def _row(name: str, value: object) -> None:
    print(f"{name:<24}{printable(str(value), 4000)}", flush=True)


def _environment() -> None:
    _row("dit-surgery", surgery.__version__)
    _row("Python", f"{platform.python_version()} on {platform.platform()}")
    for package in PACKAGES:
        try:
            _row(package, importlib.metadata.version(package))
        except importlib.metadata.PackageNotFoundError:
            _row(package, "not installed")
    _row("CUDA of torch", torch.version.cuda or "none")
    if torch.cuda.is_available():
        version = driver.api().cuDriverGetVersion()[1]
        _row("CUDA of the driver", f"{version // 1000}.{version % 1000 // 10}")
        _row("GPUs", ", ".join(map(torch.cuda.get_device_name, range(torch.cuda.device_count()))))
    _row("Cache", resources.cache_folder(""))
    for name in (*options.DISABLE_FUSION, *options.FUSED_MLP_GELU, "CUDA_VISIBLE_DEVICES"):
        if name in os.environ:
            _row(name, os.environ[name])


def _compiles(capability: int) -> bool:
    builds: list[targets.Build] = []
    faults = []
    print(flush=True)
    for job in targets.jobs(capability):
        try:
            builds += job()
        except KernelError as error:
            faults.append(error)
    native = [
        name
        for name, spellings in NATIVE_INSTRUCTIONS.items()
        if any(spelling in build.ptx for spelling in spellings for build in builds)
    ]
    _row(
        driver.architecture(capability),
        f"{len(builds)} kernels compile and fit, {len(faults)} FAILED"
        if faults
        else f"all {len(builds)} kernels compile and fit",
    )
    _row("  native", ", ".join(native) or "no FP8 or FP4 instructions")
    for fault in faults:
        print(fault, file=sys.stderr)
    return not faults


def _works(index: int) -> bool:
    device, gpu = torch.device("cuda", index), torch.cuda.get_device_properties(index)
    capability = driver.capability(index)
    print()
    _row(
        str(device),
        f"{gpu.name}, sm_{capability}, {gpu.multi_processor_count} SMs, {gpu.total_memory / 1e9:.0f} GB",
    )
    try:
        driver.architecture(capability)
    except KernelError as error:
        _row("  FAILED", error)
        return False

    sound = []
    for mode in ("nvfp4", "fp8", "bf16"):
        label = f"  activations={mode}"
        if mode == "fp8" and capability < 89:
            _row(label, "unavailable: no FP8 tensor cores")
            continue
        note = _slowness(capability, "activations", mode) or "the default" * (
            mode == default_mode(capability)
        )
        sound.append(_passes(label, note, _layers, device, mode))
    for kind in ("bf16", "fp8", "int8"):
        label = f"  attention={kind}"
        try:
            kernel = attention.backend(kind, device, _HEAD_DIM)
        except OptionError as error:
            _row(label, "by diffusers" if kind == "bf16" else f"unavailable: {error}")
            continue
        note = "; ".join(filter(None, [f"{kernel} kernel", _slowness(capability, "attention", kind)]))
        sound.append(_passes(label, note, selftest.attention_kernel, device, torch.bfloat16, kind, _HEAD_DIM))
    return all(sound)


def _slowness(capability: int, option: str, value: str) -> str:
    reason = why_slower(capability, option, value)
    return f"slower than the default: {reason}" * bool(reason)


def _layers(device: torch.device, mode: str) -> None:
    for kind in (selftest.CALIBRATED_NVFP4, selftest.UNCALIBRATED_FP8):
        selftest.layers(device, torch.bfloat16, mode, "auto", True, kind)


def _passes(label: str, note: str, self_test: Callable[..., None], *arguments: object) -> bool:
    try:
        self_test(*arguments)
    except KernelError as error:
        _row(label, f"FAILED. {error}")
        return False
    _row(label, f"self-test passed{f' ({note})' if note else ''}")
    return True

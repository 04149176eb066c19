"""Offloading, and what to tell a user whose GPU is too small."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate import cpu_offload
from diffusers import ModularPipeline
from diffusers.hooks import apply_group_offloading

from surgery.errors import OptionError, SurgeryError
from surgery.runtime.modular import enable_model_offload

# For each kind of offloading, the one that needs less memory.
SMALLER = {None: "model", "model": "group", "group": "sequential"}


def check_offload(kind: str | None, device: torch.device, cuda_graph: bool) -> None:
    if kind and cuda_graph:
        raise OptionError(
            "--cuda-graph needs the weights to stay on the GPU, so it cannot go with --offload."
        )
    if kind == "sequential" and device.type == "cpu":  # accelerate fails on the text encoder's tied weights
        raise OptionError("--offload sequential needs a GPU.")


def enable_offload(pipe: Any, kind: str, device: torch.device) -> None:
    if kind == "model":
        enable_model_offload(pipe, device)
    elif isinstance(pipe, ModularPipeline):
        _offload_layers(pipe, kind, device)
    elif kind == "sequential":
        pipe.enable_sequential_cpu_offload(device=device)
    else:
        # The VAE is small enough to stay on the device.
        small = [name for name in pipe.components if name.endswith("vae")]
        stream = device.type == "cuda"
        pipe.enable_group_offload(device, offload_type="leaf_level", use_stream=stream, exclude_modules=small)


def _offload_layers(pipe: Any, kind: str, device: torch.device) -> None:
    """A modular pipeline has no methods for this."""
    for name, part in pipe.components.items():
        if not isinstance(part, torch.nn.Module):
            continue
        # The others are small, and a decoder of sound gives wrong values when its layers are offloaded.
        if "transformer" not in name and "text_encoder" not in name:
            part.to(device)
        elif kind == "sequential":
            cpu_offload(part, device, offload_buffers=bool(list(part.parameters(recurse=False))))
        else:
            apply_group_offloading(part, device, offload_type="leaf_level", use_stream=device.type == "cuda")


def is_out_of_memory(error: BaseException) -> bool:
    # Only torch's allocator raises the class; the driver and cuBLAS say it in their own words.
    words = ("out of memory", "OUT_OF_MEMORY", "ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError) or any(word in str(error) for word in words)


@contextmanager
def advice_on_memory(device: torch.device, offload: str | None, cuda_graph: bool) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        remedy = "a smaller --height, --width or --frames"
        if offload in SMALLER:
            remedy = f"--offload {SMALLER[offload]}{' in place of --cuda-graph' * cuda_graph}, or {remedy}"
        raise SurgeryError(f"{device} ran out of memory. Try {remedy}.") from error

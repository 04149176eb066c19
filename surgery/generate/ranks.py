"""Under torchrun, the ranks share each step by Ulysses context parallelism."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import diffusers
import torch
import torch.distributed as dist

from surgery.checkpoint.files.components import TRANSFORMERS
from surgery.errors import OptionError


@contextmanager
def process_group(device: torch.device) -> Iterator[int]:
    """Joins the other ranks, if there are any, and yields this one's number."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield 0
        return
    if torch.accelerator.device_count() == 0:
        raise OptionError("diffusers' context parallelism needs GPUs. Run this without torchrun.")
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield dist.get_rank()
    finally:
        dist.destroy_process_group()


def share_steps(pipe: Any, device: torch.device) -> None:
    if not dist.is_initialized():
        return
    pipe.set_progress_bar_config(disable=dist.get_rank() > 0)
    ranks = dist.get_world_size()
    mesh = dist.device_mesh.init_device_mesh(device.type, (1, ranks), mesh_dim_names=("ring", "ulysses"))
    for component in TRANSFORMERS:
        if (model := getattr(pipe, component, None)) is not None:
            if (heads := model.config.get("num_attention_heads", 0)) % ranks:
                raise OptionError(f"{ranks} ranks cannot share the model's {heads} heads evenly.")
            model.enable_parallelism(config=diffusers.ContextParallelConfig(ulysses_degree=ranks, mesh=mesh))

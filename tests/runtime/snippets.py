"""Runs the snippets of docs/howto.md on the CPU, with small pictures. As a script, it runs the last one."""

import contextlib
import functools
import os
import re
from pathlib import Path
from unittest import mock

import diffusers
import torch

PAGE = Path(__file__).resolve().parents[2] / "docs" / "howto.md"
SNIPPETS = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
ON_THE_CPU = {
    '"cuda"': '"cpu"',
    "use_stream=True": "use_stream=False",
    "torch.cuda.set_device": "torch.cpu.set_device",
    "fullgraph=True": 'fullgraph=True, backend="eager"',
}
SMALL = {
    diffusers.FluxPipeline: dict(height=16, width=16, max_sequence_length=16),
    diffusers.FluxImg2ImgPipeline: dict(height=16, width=16, max_sequence_length=16),
    diffusers.WanPipeline: dict(height=32, width=32, num_frames=5, max_sequence_length=16),
}


def execute(snippet, names):
    for old, new in ON_THE_CPU.items():
        snippet = snippet.replace(old, new)
    with contextlib.ExitStack() as patches:
        for kind, sizes in SMALL.items():
            small = functools.partialmethod(kind.__call__, num_inference_steps=3, **sizes)
            patches.enter_context(mock.patch.object(kind, "__call__", small))
        exec(snippet, names)
    return names


def ranks_on_the_cpu():
    """diffusers places each rank on an accelerator, even if its tensors are on the CPU."""
    torch.accelerator.device_count = lambda: 1
    torch._C._get_accelerator = lambda *args: torch.device("cpu")


if __name__ == "__main__":
    ranks_on_the_cpu()
    torch.distributed.init_process_group = functools.partial(torch.distributed.init_process_group, "gloo")
    torch.save(torch.from_numpy(execute(SNIPPETS[-1], {})["result"]), f"rank{os.environ['RANK']}.pt")

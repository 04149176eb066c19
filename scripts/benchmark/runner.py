"""Loads our transformer and times its steps.

The baseline's worker runs this same class on another commit, so it uses the public interface alone.
"""

import copy
import functools
import gc
import itertools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import surgery

from . import models, timing, turns
from .settings import Settings

# Each row states its options as changes to these. The tuned threshold for 8-bit attention stays.
DEFAULTS = {
    "activations": "auto",
    "attention": "bf16",
    "stock_attention": False,
    "fuse": True,
    "share_quantization": True,
    "mlp_gelu": "full",
    "weights": "packed",
    "cuda_graph": False,
    "replay_launches": True,
}
MAX_RECORDING_STEPS = 4

Options = dict[str, Any]
Adapter = dict[str, tuple[tuple[int, int], float]]  # each LoRA factor's shape and standard deviation


def twin(model: Any) -> Any:
    """A copy of the modules that shares their tensors."""
    return copy.deepcopy(model, {id(t): t for t in itertools.chain(model.parameters(), model.buffers())})


def step(model: Any, inputs: dict[str, Tensor]) -> Tensor:
    return model(**inputs, return_dict=False)[0]


def with_adapter(model: Any, adapter: Adapter, device: torch.device) -> Any:
    """A twin of `model` with a random LoRA, which is the same in every process."""
    rng = torch.Generator(device).manual_seed(0)
    state = {
        name: (size * torch.randn(shape, generator=rng, device=device)).bfloat16()
        for name, (shape, size) in adapter.items()
    }
    model = twin(model)
    model.load_lora_adapter(state, prefix=None, low_cpu_mem_usage=True)
    return model


def recorded_blocks(model: Any) -> int:
    found = re.search(r"replay_launches: on, (\d+) of \d+ blocks recorded", surgery.explain(model))
    return int(found[1]) if found else 0


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


class Runner:
    """One transformer. A row is `ready`, then `time` for each of its turns, then `finish`."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.device = settings, settings.device
        self.model: Any = None
        self.call: Callable[[], Tensor] | None = None
        self.output: Tensor | None = None

    def load(self, folder: Path) -> float:
        """Returns the gigabytes that the model holds."""
        allocated = torch.cuda.memory_allocated if self.device.type == "cuda" else lambda: 0
        before = allocated()
        self.model = surgery.load_transformer(folder, device=self.device)
        tensors = itertools.chain(self.model.parameters(), self.model.buffers())
        return max(sum(t.untyped_storage().nbytes() for t in tensors), allocated() - before) / 1e9

    def unload(self) -> None:
        self.model = self.call = self.output = None
        release_memory()

    def using(self, options: Options) -> Any:
        """The model, switched in place to `options`."""
        options = DEFAULTS | options
        if self.device.type == "cpu":
            options["cuda_graph"] = False
            options["activations"] = options["activations"].replace("auto", "fp8")
        surgery.configure(self.model, **options)
        return self.model

    def inputs(self, case: str, seed: int = 0) -> dict[str, Tensor]:
        inputs = models.step_inputs(self.model, self.settings.case(case), seed)
        return {name: tensor.to(self.device) for name, tensor in inputs.items()}

    def ready(self, case: str, options: Options, adapter: Adapter | None = None) -> None:
        """Runs the step until it has nothing left to compile, tune or record."""
        model = self.using(options)
        # The other tree's process may need what the last row left in this one's allocator.
        torch.cuda.empty_cache()
        if adapter:
            model = with_adapter(model, adapter, self.device)
        # Another input than the timed one, so that a stale replay would be noticed.
        warm_up = functools.partial(step, model, self.inputs(case, seed=1))
        warm_up()
        if not self.settings.is_long(case):
            before = None
            for _ in range(MAX_RECORDING_STEPS):
                warm_up()
                if (recorded := recorded_blocks(model)) == before:
                    break
                before = recorded
        self.call = functools.partial(step, model, self.inputs(case))
        timing.synchronize(self.device)

    def ready_offloaded(self, case: str) -> None:
        """In place of `ready`. The model serves no other row afterwards."""
        on_gpu = self.device.type == "cuda"
        model = self.using({}).to("cpu")
        model.enable_group_offload(
            self.device,
            torch.device("cpu"),
            offload_type="block_level",
            num_blocks_per_group=1,
            use_stream=on_gpu,
        )
        release_memory()
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        self.call = functools.partial(step, model, self.inputs(case))
        for _ in range(2):  # diffusers learns the order of the blocks, and then prefetches
            self.call()
        timing.synchronize(self.device)

    def time(self, count: int) -> list[turns.Sample]:
        assert self.call is not None
        samples, self.output = turns.time_steps(self.call, count, self.device)
        return samples

    def finish(self) -> Tensor:
        """The last step's output, on the CPU."""
        assert self.output is not None
        output, self.output, self.call = self.output, None, None
        return output.cpu()

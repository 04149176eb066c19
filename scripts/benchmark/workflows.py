"""What a LoRA and group offload add to a step."""

import functools
import gc
from typing import Any

import torch
from torch import Tensor, nn

from . import models, timing
from .family import Family, step, twin
from .results import Record, checked

LORA_CASES = ("flux_1024", "wan_32760")
LORA_RANK = 64
LORA_SIZE = 0.3  # of each weight's norm: large enough that leaving it out would fail the check
OFFLOAD_CASE = "wan_32760"


def lora(family: Family) -> None:
    for case in family.cases:
        if case in LORA_CASES:
            family.results.attempt(("lora", case, f"rank {LORA_RANK}"), _lora, family, case)


def _adapter(stock: nn.Module) -> dict[str, Tensor]:
    """Random factors for every attention and MLP linear of the blocks."""
    state = {}
    for name, module in stock.named_modules():
        if isinstance(module, nn.Linear) and "blocks." in name and not name.endswith(".linear"):
            rows, width = module.weight.shape
            size = (LORA_SIZE * module.weight.std() / LORA_RANK**0.5).sqrt()
            state[f"{name}.lora_A.weight"] = size * torch.randn(LORA_RANK, width, device=size.device).to(size)
            state[f"{name}.lora_B.weight"] = size * torch.randn(rows, LORA_RANK, device=size.device).to(size)
    return state


def _with_adapter(model: Any, state: dict[str, Tensor]) -> Any:
    model = twin(model)
    model.load_lora_adapter(dict(state), prefix=None, low_cpu_mem_usage=True)
    return model


def _lora(family: Family, case: str) -> Record:
    plain = family.measure(case, {})
    state, inputs = _adapter(family.stock), family.inputs(case)
    expected = step(_with_adapter(family.stock, state), inputs)
    call = functools.partial(step, _with_adapter(family.using(), state), inputs)
    for _ in range(1 if family.settings.case(case).tokens > models.LONG_TOKENS else 3):
        call()
    record, output = timing.time_calls(call, family.device)
    cosine = timing.cosine(output, expected)
    change = timing.cosine(output - family.defaults[case], expected - family.reference(case))
    record |= {"plain_ms": plain["ms"], "cost": record["ms"] / plain["ms"] - 1, "layers": len(state) // 2}
    return checked(
        record | {"cosine_bf16": cosine, "cosine_of_change": change},
        (cosine >= 0.98, "wrong output against the BF16 model with the same LoRA"),
        (change >= 0.9, "the LoRA changes the output otherwise than in the BF16 model"),
    )


def offload(family: Family) -> None:
    """Runs last: it uses up the family's models, so that the peak is the whole process's."""
    if OFFLOAD_CASE in family.cases:
        family.results.attempt(("offload", OFFLOAD_CASE, "group, stream"), _offload, family, OFFLOAD_CASE)


def _offload(family: Family, case: str) -> Record:
    resident, inputs, device = family.measure(case, {}), family.inputs(case), family.device
    on_gpu = device.type == "cuda"
    model = family.using().to("cpu")
    vars(family).pop("stock", None)
    del family.ours
    model.enable_group_offload(
        device, torch.device("cpu"), offload_type="block_level", num_blocks_per_group=1, use_stream=on_gpu
    )
    torch.compiler.reset()
    gc.collect()
    if on_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    call = functools.partial(step, model, inputs)
    for _ in range(2):  # diffusers learns the order of the blocks, and then prefetches
        call()
    record, output = timing.time_calls(call, device)
    record |= {"plain_ms": resident["ms"], "cost": record["ms"] / resident["ms"] - 1}
    if on_gpu:
        record["peak_gb"] = torch.cuda.max_memory_allocated() / 1e9
        record["idle_gb"] = torch.cuda.memory_allocated() / 1e9
        record["reserved_gb"] = torch.cuda.max_memory_reserved() / 1e9
    cosine = timing.cosine(output, family.defaults[case])
    return checked(record | {"cosine_default": cosine}, (cosine >= 0.99999, "offloading changes the output"))

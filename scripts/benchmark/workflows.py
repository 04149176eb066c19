"""What a LoRA and group offload add to a step."""

import torch
from torch import nn

from . import timing
from .family import Family
from .results import Record, checked
from .runner import Adapter, step, with_adapter

LORA_CASES = ("flux_1024", "wan_32760")
LORA_RANK = 64
LORA_SIZE = 0.3  # of each weight's norm: large enough that leaving it out would fail the check
OFFLOAD_CASE = "wan_32760"


def lora(family: Family) -> None:
    for case in family.cases:
        if case in LORA_CASES:
            family.results.attempt(("lora", case, f"rank {LORA_RANK}"), _lora, family, case)


def _adapter(stock: nn.Module) -> Adapter:
    """Two factors for every attention and MLP linear of the blocks."""
    adapter: Adapter = {}
    for name, module in stock.named_modules():
        if isinstance(module, nn.Linear) and "blocks." in name and not name.endswith(".linear"):
            rows, width = module.weight.shape
            size = (LORA_SIZE * module.weight.std().item() / LORA_RANK**0.5) ** 0.5
            adapter[f"{name}.lora_A.weight"] = (LORA_RANK, width), size
            adapter[f"{name}.lora_B.weight"] = (rows, LORA_RANK), size
    return adapter


def _lora(family: Family, case: str) -> Record:
    plain, adapter = family.measure(case, {}), _adapter(family.stock)
    expected = step(with_adapter(family.stock, adapter, family.device), family.stock_inputs(case))
    record, output = family.time_row("ready", case, {}, adapter)
    cosine = timing.cosine(output, expected)
    change = timing.cosine(output - family.defaults[case], expected - family.reference(case))
    record |= {"plain_ms": plain["ms"], "cost": record["ms"] / plain["ms"] - 1, "layers": len(adapter) // 2}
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
    resident = family.measure(case, {})
    family.drop_stock()
    record, output = family.time_row("ready_offloaded", case)
    record |= {"plain_ms": resident["ms"], "cost": record["ms"] / resident["ms"] - 1}
    if family.device.type == "cuda":
        record["peak_gb"] = torch.cuda.max_memory_allocated() / 1e9
        record["idle_gb"] = torch.cuda.memory_allocated() / 1e9
        record["reserved_gb"] = torch.cuda.max_memory_reserved() / 1e9
    cosine = timing.cosine(output, family.defaults[case])
    return checked(record | {"cosine_default": cosine}, (cosine >= 0.99999, "offloading changes the output"))

"""Finds and checks LoRA files, and later loads them through diffusers."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from surgery.checkpoint.files import hub
from surgery.checkpoint.files.components import TRANSFORMERS
from surgery.checkpoint.files.folders import check_weights
from surgery.checkpoint.files.tensors import FLOATS
from surgery.checkpoint.files.values import require_finite
from surgery.checkpoint.findings import Findings, describe
from surgery.errors import CheckpointError, OptionError, SurgeryError


@dataclass(frozen=True)
class Lora:
    source: str
    path: Path
    strength: float
    component: str


def find_loras(given: Mapping[str, Sequence[tuple[str, float]]], **download: Any) -> list[Lora]:
    """`given` holds the sources and strengths for each component."""
    found = []
    for component, entries in given.items():
        for source, strength in entries:
            path = hub.resolve(source, **download).path
            if path.suffix != ".safetensors":
                raise OptionError(f"The LoRA {source} is not a safetensors file.")
            _check(path)
            found.append(Lora(source, path, strength, component))
    return found


def _check(path: Path) -> None:
    findings = Findings()
    for tensor in check_weights(path, findings):
        for position, data in tensor.chunks() if tensor.dtype in FLOATS else ():
            require_finite(tensor, position, data, tensor.dtype)
    for line in describe(findings):
        print(f"surgery: {line}", file=sys.stderr)


def load_loras(pipe: Any, loras: Sequence[Lora]) -> None:
    names = [f"lora_{index}" for index in range(len(loras))]
    for name, lora in zip(names, loras, strict=True):
        model = getattr(pipe, lora.component)
        where = {} if lora.component == TRANSFORMERS[0] else {f"load_into_{lora.component}": True}
        try:
            pipe.load_lora_weights(
                str(lora.path.parent),
                weight_name=lora.path.name,
                adapter_name=name,
                use_safetensors=True,
                **where,
            )
        except (SurgeryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # diffusers meets another model's file with errors of any class
            raise CheckpointError(
                f"The LoRA {lora.source} does not fit {type(model).__name__}. {error}"
            ) from error
        # For keys that it does not know, diffusers only logs a warning.
        if name not in getattr(model, "peft_config", {}):
            raise OptionError(f"The LoRA {lora.source} has no weights for {type(model).__name__}.")
    if loras:
        pipe.set_adapters(names, [lora.strength for lora in loras])

"""What one run measures, and where."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from . import models


@dataclass(frozen=True)
class Settings:
    device: torch.device
    work: Path  # holds the checkpoints
    cases: tuple[str, ...]
    rows: tuple[str, ...] | None = None  # None leaves the choice to each case
    blocks: int | None = None
    tiny: bool = False
    peers: bool = True
    baseline: Path | None = None  # a checkout of another commit

    def architecture(self, family: str, blocks: int | None = None, **config: Any) -> models.Architecture:
        depth = {"blocks": blocks or self.blocks} if blocks or self.blocks else {}
        if self.tiny:
            return models.tiny(family, **depth, **config)
        return {"wan": models.wan, "flux": models.flux}[family](**depth, **config)

    def case(self, name: str) -> models.Case:
        return models.CASES[name].shrunk(16) if self.tiny else models.CASES[name]

    def is_long(self, case: str) -> bool:
        return self.case(case).tokens > models.LONG_TOKENS

    def flags(self) -> list[str]:
        """What tells another process of the benchmark about the device, the models and the rows."""
        rows = ["--rows", *self.rows] if self.rows else []
        return [*rows, "--device", str(self.device), "--work", str(self.work), *["--tiny"] * self.tiny]

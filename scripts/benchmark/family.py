"""A model family's stock transformer and its re-packed twin, made once and shared by all sections."""

import copy
import functools
import itertools
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import surgery
from surgery.checkpoint.convert import convert
from surgery.runtime import replay

from . import models, synthetic, timing
from .results import Record, Results, checked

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
# Rounding to FP8 and BF16 adds up to about 0.1 at full depth.
MAX_BLOCK_ERROR = 0.2
MIN_COSINE_SAME_WEIGHTS = 0.995


@dataclass(frozen=True)
class Settings:
    device: torch.device
    work: Path  # holds the checkpoints
    cases: tuple[str, ...]
    rows: tuple[str, ...] | None = None
    blocks: int | None = None
    tiny: bool = False

    def architecture(self, family: str, blocks: int | None = None, **config: Any) -> models.Architecture:
        depth = {"blocks": blocks or self.blocks} if blocks or self.blocks else {}
        if self.tiny:
            return models.tiny(family, **depth, **config)
        return {"wan": models.wan, "flux": models.flux}[family](**depth, **config)

    def case(self, name: str) -> models.Case:
        return models.CASES[name].shrunk(16) if self.tiny else models.CASES[name]


def twin(model: Any) -> Any:
    """A copy of the modules that shares their tensors."""
    return copy.deepcopy(model, {id(t): t for t in itertools.chain(model.parameters(), model.buffers())})


def step(model: Any, inputs: dict[str, Tensor]) -> Tensor:
    return model(**inputs, return_dict=False)[0]


class Family:
    def __init__(self, name: str, settings: Settings, results: Results) -> None:
        self.name, self.settings, self.results = name, settings, results
        self.device = settings.device
        self.architecture = settings.architecture(name)
        self.cases = [case for case in settings.cases if models.CASES[case].family == name]
        self.folder = settings.work / f"{name}-{settings.blocks or 'all'}{'-tiny' * settings.tiny}"
        self.references: dict[str, Tensor] = {}  # the stock model's output
        self.defaults: dict[str, Tensor] = {}  # ours, with default options
        self.timed: dict[tuple, Record] = {}

    def prepare(self) -> None:
        """Writes and converts the checkpoint, unless an earlier run left it in the work folder."""
        if self.folder.exists():
            return
        source = self.folder.with_name(f"{self.folder.name}-export")
        synthetic.export(models.build(self.architecture, self.device), self.architecture, source)
        self.results.log(f"{self.name}: exported")
        convert(source, self.folder)
        shutil.rmtree(source)
        self.results.log(f"{self.name}: converted")

    @functools.cached_property
    def stock(self) -> Any:
        """With the checkpoint's weights in BF16, so that their rounding does not hide a kernel's error."""
        model = models.build(self.architecture, self.device)
        synthetic.round_weights(model, self.architecture)
        return model

    @functools.cached_property
    def ours(self) -> Any:
        allocated = torch.cuda.memory_allocated if self.device.type == "cuda" else lambda: 0
        before = allocated()
        model = surgery.load_transformer(self.folder, device=self.device)
        held = sum(t.untyped_storage().nbytes() for t in itertools.chain(model.parameters(), model.buffers()))
        self.results.add(("weights", self.name, "packed"), {"gb": max(held, allocated() - before) / 1e9})
        return model

    def using(self, **options: Any) -> Any:
        """Our model, switched in place to `options`."""
        options = DEFAULTS | options
        if self.device.type == "cpu":
            options["cuda_graph"] = False
            options["activations"] = options["activations"].replace("auto", "fp8")
        surgery.configure(self.ours, **options)
        return self.ours

    def inputs(self, case: str, seed: int = 0) -> dict[str, Tensor]:
        return models.step_inputs(self.ours, self.settings.case(case), seed)

    def stock_inputs(self, case: str) -> dict[str, Tensor]:
        return models.step_inputs(self.stock, self.settings.case(case))

    def reference(self, case: str) -> Tensor:
        if case not in self.references:
            self.references[case] = step(self.stock, self.stock_inputs(case))
        return self.references[case]

    def against_bf16(self, case: str, record: Record, output: Tensor) -> Record:
        """Randomly initialized blocks change little, so the error is measured against what they change."""
        reference, bare = self.reference(case).float(), copy.copy(self.stock)
        bare._modules = {
            name: nn.ModuleList() if isinstance(child, nn.ModuleList) else child
            for name, child in self.stock.named_children()
        }
        without_blocks = step(bare, self.stock_inputs(case)).float()
        error = timing.relative_error(output - without_blocks, reference - without_blocks)
        record = record | {"cosine_bf16": timing.cosine(output, reference), "block_error": error}
        return checked(record, (error <= MAX_BLOCK_ERROR, f"wrong output: the blocks are off by {error:.0%}"))

    def has_run(self, case: str, options: dict[str, Any]) -> bool:
        """Whether `measure` has already compiled and tuned everything that these options need."""
        return any(
            (case, *(DEFAULTS | options | {"cuda_graph": g}).values()) in self.timed for g in (False, True)
        )

    def settled(self, case: str, options: dict[str, Any]) -> Callable[[], Tensor]:
        """A step that has nothing left to compile, tune or record."""
        model = self.using(**options)
        call = functools.partial(step, model, self.inputs(case))
        if not self.has_run(case, options) or self.settings.case(case).tokens <= models.LONG_TOKENS:
            call()
        if replay.awaits_recording(model):
            call()
        return call

    def measure(self, case: str, options: dict[str, Any]) -> Record:
        """Our step's time under `options`, with its output checked. Sections share the result."""
        options = DEFAULTS | options
        key = (case, *options.values())
        if key in self.timed:
            return self.timed[key]
        model = self.using(**options)
        # Another input, so that a stale replay would be noticed. A short step's second call records it.
        for _ in range(1 if self.settings.case(case).tokens > models.LONG_TOKENS else 2):
            step(model, self.inputs(case, seed=1))
        call = functools.partial(step, model, self.inputs(case))
        record, output = timing.time_calls(call, self.device)
        if record["ms"] < 200:
            record["host_ms"] = min(timing.host_ms(call, self.device) for _ in range(2))
        record = self.against_bf16(case, record, output)
        if options == DEFAULTS:
            self.defaults[case] = output
        elif case in self.defaults:
            cosine = record["cosine_default"] = timing.cosine(output, self.defaults[case])
            message = f"wrong output: cosine {cosine:.4f} against the default options"
            record = checked(record, (cosine >= MIN_COSINE_SAME_WEIGHTS, message))
        self.timed[key] = record
        return record

"""A model family's stock transformer and its re-packed twin, made once and shared by all sections."""

import copy
import functools
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from . import models, synthetic, timing, trees, turns
from .baseline import Baseline, BaselineError
from .results import Record, Results, checked, summarize_error
from .runner import DEFAULTS, Options, Runner, release_memory, step
from .settings import Settings

# Rounding to FP8 and BF16 adds up to about 0.1 at full depth.
MAX_BLOCK_ERROR = 0.2
MIN_COSINE_SAME_WEIGHTS = 0.995


def block_error(stock: Any, call: Callable[[Any], Tensor], output: Tensor, reference: Tensor) -> float:
    """Randomly initialized blocks change little, so the error is measured against what they change."""
    bare = copy.copy(stock)
    bare._modules = {
        name: nn.ModuleList() if isinstance(child, nn.ModuleList) else child
        for name, child in stock.named_children()
    }
    without_blocks = call(bare).float()
    return timing.relative_error(output - without_blocks, reference - without_blocks)


class Family:
    def __init__(
        self, name: str, settings: Settings, results: Results, baseline: Baseline | None = None
    ) -> None:
        self.name, self.settings, self.results, self.baseline = name, settings, results, baseline
        self.device = settings.device
        self.architecture = settings.architecture(name)
        self.cases = [case for case in settings.cases if models.CASES[case].family == name]
        self.folder = settings.work / f"{name}-{settings.blocks or 'all'}{'-tiny' * settings.tiny}"
        self.baseline_error: str | None = None  # why the baseline has no model
        self.references: dict[str, Tensor] = {}  # the stock model's output
        self.defaults: dict[str, Tensor] = {}  # ours, with default options
        self.timed: dict[tuple, Record] = {}

    def prepare(self) -> None:
        """Writes a checkpoint, and lets each tree convert it. Ours is reused from the work folder."""
        if self.folder.exists() and not self.baseline:
            return
        source = self.folder.with_name(f"{self.folder.name}-export")
        try:
            synthetic.export(models.build(self.architecture, self.device), self.architecture, source)
            release_memory()
            self.results.log(f"{self.name}: exported")
            with ThreadPoolExecutor() as pool:
                if self.baseline:
                    pool.submit(self._load_baseline, self.baseline, source)
                if not self.folder.exists():
                    trees.imported().convert(source, self.folder)
        finally:
            shutil.rmtree(source, ignore_errors=True)
        self.results.log(f"{self.name}: converted")

    def _load_baseline(self, baseline: Baseline, source: Path) -> None:
        """The trees may write different formats. The baseline's is removed at once, to spare the disk."""
        folder = self.folder.with_name(f"{self.folder.name}-baseline")
        try:
            shutil.rmtree(folder, ignore_errors=True)
            baseline.tree.convert(source, folder)
            baseline.ask(self.name, "load", folder)
        except Exception as error:
            self.baseline_error = summarize_error(error)
            self.results.log(f"{self.name}: the baseline did not load: {self.baseline_error}")
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    @functools.cached_property
    def stock(self) -> Any:
        """With the checkpoint's weights in BF16, so that their rounding does not hide a kernel's error."""
        model = models.build(self.architecture, self.device)
        synthetic.round_weights(model, self.architecture)
        return model

    @functools.cached_property
    def ours(self) -> Runner:
        runner = Runner(self.settings)
        self.results.add(("weights", self.name, "packed"), {"gb": runner.load(self.folder)})
        return runner

    def drop_stock(self) -> None:
        vars(self).pop("stock", None)
        torch.compiler.reset()
        release_memory()

    def drop_all(self) -> None:
        vars(self).pop("ours", None)
        self.drop_stock()
        if self.baseline:
            with suppress(BaselineError):  # a worker that has ended holds nothing
                self.baseline.ask(self.name, "unload")

    def stock_inputs(self, case: str) -> dict[str, Tensor]:
        return models.step_inputs(self.stock, self.settings.case(case))

    def reference(self, case: str) -> Tensor:
        if case not in self.references:
            self.references[case] = step(self.stock, self.stock_inputs(case))
        return self.references[case]

    def against_bf16(self, case: str, record: Record, output: Tensor) -> Record:
        reference = self.reference(case)
        error = block_error(self.stock, lambda model: step(model, self.stock_inputs(case)), output, reference)
        record = record | {"cosine_bf16": timing.cosine(output, reference), "block_error": error}
        return checked(record, (error <= MAX_BLOCK_ERROR, f"wrong output: the blocks are off by {error:.0%}"))

    def take_turns(self, case: str, *timers: turns.Timer) -> list[Record]:
        if self.settings.is_long(case):
            turns.heat(self.device)
        return turns.take_turns(timers, once=self.device.type != "cuda")

    def time_row(self, ready: str, case: str, *args: Any) -> tuple[Record, Tensor]:
        """Our time and output after the `Runner`'s method `ready`, and the baseline's time beside it.

        The trees get ready one after the other, since each tunes its kernels by timing them.
        """
        getattr(self.ours, ready)(case, *args)
        failure = {}
        if self.baseline:
            ask = functools.partial(self.baseline.ask, self.name)
            try:
                if self.baseline_error:
                    raise BaselineError(self.baseline_error)
                ask(ready, case, *args)
                return self._beside_baseline(case, ask)
            except BaselineError as error:
                failure = {"baseline_error": str(error)}
        [record] = self.take_turns(case, self.ours.time)
        return record | failure, self.ours.finish().to(self.device)

    def _beside_baseline(self, case: str, ask: Callable[..., Any]) -> tuple[Record, Tensor]:
        record, theirs = self.take_turns(case, self.ours.time, functools.partial(ask, "time"))
        their_output, output = ask("finish"), self.ours.finish()
        cosine = timing.cosine(output, their_output)
        record |= {
            "baseline_ms": theirs["ms"],
            "baseline_host_ms": theirs["host_ms"],
            "against_baseline": record["ms"] / theirs["ms"],
            "cosine_baseline": cosine,
        }
        if not cosine >= MIN_COSINE_SAME_WEIGHTS:
            record["baseline_error"] = f"its output is not ours: cosine {cosine:.4f}"
        return record, output.to(self.device)

    def settled(self, case: str, options: Options) -> Callable[[], Tensor]:
        """Our step, with nothing left to compile, tune or record."""
        options = DEFAULTS | options
        has_run = any((case, *(options | {"cuda_graph": g}).values()) in self.timed for g in (False, True))
        if has_run and self.settings.is_long(case):
            self.ours.using(options)
        else:
            self.ours.ready(case, options)
        return functools.partial(step, self.ours.model, self.ours.inputs(case))

    def measure(self, case: str, options: Options) -> Record:
        """Our step's time under `options`, with its output checked. Sections share the result."""
        options = DEFAULTS | options
        key = (case, *options.values())
        if key in self.timed:
            return self.timed[key]
        record, output = self.time_row("ready", case, options)
        record = self.against_bf16(case, record, output)
        if options == DEFAULTS:
            self.defaults[case] = output
        elif case in self.defaults:
            cosine = record["cosine_default"] = timing.cosine(output, self.defaults[case])
            message = f"wrong output: cosine {cosine:.4f} against the default options"
            record = checked(record, (cosine >= MIN_COSINE_SAME_WEIGHTS, message))
        self.timed[key] = record
        return record

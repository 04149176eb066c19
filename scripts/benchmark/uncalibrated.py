"""Models without calibration: their steps, and what `optimize` takes to make one."""

import shutil
import time
from typing import Any

import torch

import surgery

from . import models, synthetic, timing, trees
from .family import Family
from .results import Record, Results, checked
from .runner import Runner, release_memory, twin
from .settings import Settings

CASES = ("flux_1024", "wan_32760")
RUNTIME_SCALES = "runtime_scales"  # the calibrated checkpoint, with its input scales removed
FROM_BF16 = "fp8_from_bf16"  # `format="fp8"`, which spares no block
FROM_BF16_SPARED = "fp8_from_bf16_spared"  # the same, sparing the blocks that the peers spare
ROWS = (RUNTIME_SCALES, FROM_BF16, FROM_BF16_SPARED)
MAX_WEIGHT_ERROR = {"fp8": 0.03, "nvfp4": 0.1}


def usual_rows(case: str) -> tuple[str, ...]:
    if case not in CASES:
        return ()
    return ROWS if models.CASES[case].family == "wan" else ROWS[:2]


def ready(family: Family, case: str, row: str) -> Runner:
    """The row's own model, with default options and nothing left to compile, tune or record."""
    runner = Runner(family.settings)
    if row == RUNTIME_SCALES:
        _load_without_input_scales(family, runner)
    else:
        blocks = [name for name in family.architecture.spared if "blocks." in name]
        runner.model = surgery.optimize(twin(family.stock), ignore=blocks if row == FROM_BF16_SPARED else ())
    runner.ready(case, {})
    return runner


def _load_without_input_scales(family: Family, runner: Runner) -> None:
    folder = family.folder.with_name(f"{family.folder.name}-uncalibrated")
    try:
        synthetic.export(family.stock, family.architecture, folder / "export", input_scales=False)
        trees.imported().convert(folder / "export", folder / "converted")
        runner.load(folder / "converted")
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def measure(family: Family, case: str, row: str) -> Record:
    """Run-time scales take turns with static ones, since the chip's drift is as large as their cost."""
    runner = ready(family, case, row)
    try:
        if row == RUNTIME_SCALES:
            family.ours.ready(case, {})
            record, static = family.take_turns(case, runner.time, family.ours.time)
            family.ours.finish()
            record |= {"static_ms": static["ms"], "cost": record["ms"] / static["ms"] - 1}
        else:
            [record] = family.take_turns(case, runner.time)
        return family.against_bf16(case, record, runner.finish().to(family.device))
    finally:
        runner.unload()


def optimizing(settings: Settings, results: Results) -> None:
    results.attempt(("optimize", "flux", "fp8, 2 blocks, first call"), _optimize, settings, "fp8", 2)
    for format in MAX_WEIGHT_ERROR:
        results.attempt(("optimize", "flux", format), _optimize, settings, format, None)
    release_memory()


def _optimize(settings: Settings, format: str, blocks: int | None) -> Record:
    """A process's first call also imports the package, and compiles and tests the kernels."""
    release_memory()
    device, name = settings.device, "transformer_blocks.0.ff.net.2"
    model: Any = models.build(settings.architecture("flux", blocks), device)
    weight, record = model.get_submodule(name).weight.float(), {}
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        allocated, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    timing.synchronize(device)
    start = time.perf_counter()
    surgery.optimize(model, format)
    timing.synchronize(device)
    record["seconds"] = time.perf_counter() - start
    if device.type == "cuda":
        record["extra_gb"] = (torch.cuda.max_memory_allocated() - allocated) / 1e9
        record["extra_reserved_gb"] = (torch.cuda.max_memory_reserved() - reserved) / 1e9
        record["freed_gb"] = (allocated - torch.cuda.memory_allocated()) / 1e9
    error = record["weight_error"] = timing.relative_error(model.get_submodule(name).decode(), weight)
    return checked(record, (error <= MAX_WEIGHT_ERROR[format], f"wrong weights: off by {error:.1%}"))

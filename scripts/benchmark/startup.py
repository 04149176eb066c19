"""FLUX in new processes: from loading to the end of the first step, and what each new size adds.

Run as a module, this is such a process.
"""

import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

import surgery

from . import models, timing, trees
from .family import Family
from .results import Record, checked
from .runner import step

CASE, STEPS = "flux_512", 4
EMPTY, WARMING, WARMED = "empty cache", "surgery warm", "after surgery warm"
# 768 x 768, 1024 x 1024 and 1344 x 768, each with another prompt length. `surgery warm` is told of none.
NEW_SIZES = (
    models.Case("flux", 1, 48, 48, 512),
    models.Case("flux", 1, 64, 64, 300),
    models.Case("flux", 1, 48, 84, 77),
)


def startup(family: Family) -> None:
    if family.name != models.CASES[CASE].family:
        return
    with TemporaryDirectory(dir=family.settings.work) as folder:
        attempt = family.results.attempt
        attempt(("startup", CASE, EMPTY), _start, family, Path(folder, "empty"))
        if ("startup", CASE, WARMED) not in family.results.records:  # a resumed run has lost the cache
            family.results.records.pop(("startup", CASE, WARMING), None)
        attempt(("startup", CASE, WARMING), _warm, family, Path(folder, "warm"))
        attempt(("startup", CASE, WARMED), _start, family, Path(folder, "warm"))


def run_python(arguments: list[Any], cache: Path) -> None:
    """With the default number of compiling threads, and without the cache that NVRTC keeps by itself."""
    environment = trees.imported().environment() | {"SURGERY_CACHE": str(cache), "CUDA_CACHE_DISABLE": "1"}
    environment.pop("SURGERY_COMPILE_THREADS", None)
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=environment, cwd=trees.SCRIPT.parent, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(" ".join(done.stderr.split())[-280:])


def _warm(family: Family, cache: Path) -> Record:
    case, start = family.settings.case(CASE), time.perf_counter()
    size = f"{16 * case.width}x{16 * case.height}"
    run_python(["-m", "surgery", "warm", family.folder, "--size", size, "--device", family.device], cache)
    files = [file for file in cache.rglob("*") if file.is_file()]
    megabytes = sum(file.stat().st_size for file in files) / 1e6
    return {"process_seconds": time.perf_counter() - start, "entries": len(files), "mb": megabytes}


def _start(family: Family, cache: Path) -> Record:
    out, start = cache.with_suffix(".pt"), time.perf_counter()
    shrink = 16 if family.settings.tiny else 1
    run_python(["-m", "benchmark.startup", family.folder, family.device, shrink, out], cache)
    record, output, repeatable = torch.load(out, map_location=family.device)
    record = family.against_bf16(CASE, record | {"process_seconds": time.perf_counter() - start}, output)
    return checked(record, (repeatable, "wrong output: a size's first step differs from its later ones"))


@torch.no_grad()
def measure(folder: str, device_name: str, shrink: str, out: str) -> None:
    """The clock starts when the loader is imported and the GPU is open. The files are in the page cache."""
    device, load = torch.device(device_name), surgery.load_transformer
    torch.ones(1, device=device).item()
    start = time.perf_counter()
    model = load(folder, device=device)
    timing.synchronize(device)
    loaded = time.perf_counter()
    output = step(model, models.step_inputs(model, models.CASES[CASE].shrunk(int(shrink))))
    timing.synchronize(device)
    record: Record = {"seconds": time.perf_counter() - start, "load_seconds": loaded - start}

    def request(inputs: dict[str, torch.Tensor]) -> tuple[float, torch.Tensor]:
        begin, outputs = time.perf_counter(), []
        for _ in range(STEPS):
            outputs.append(step(model, inputs))
            timing.synchronize(device)
        return time.perf_counter() - begin, outputs[0]

    extra, repeatable = [], True
    for case in NEW_SIZES:
        inputs = models.step_inputs(model, case.shrunk(int(shrink)))
        (first, early), (later, late) = request(inputs), request(inputs)
        extra.append(first - later)
        repeatable &= torch.equal(early, late)
    record |= {"new_size_seconds": max(extra), "new_sizes": extra, "cores": len(os.sched_getaffinity(0))}
    torch.save((record, output, repeatable), out)


if __name__ == "__main__":
    measure(*sys.argv[1:])

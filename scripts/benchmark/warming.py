"""Fills the compilers' caches on disk from background processes, before anything is timed.

Each process runs one case on a model cut to a block of each kind. What they tune while sharing
the GPU is thrown away; only compiled code is kept.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from surgery.resources import cache_folder
from surgery.verify.sites import compare_paths

from . import models, peers, steps, timing
from .family import Family, Settings, step
from .results import Results


def warm(settings: Settings, case: str, job: str) -> None:
    """`job` is a compiled peer, or one of our activation modes."""
    name = models.CASES[case].family
    if job in peers.COMPILED:
        if name == "flux":  # a first block's inputs are laid out differently from a later one's
            architecture = settings.architecture(name, num_layers=2, num_single_layers=2)
        else:
            architecture = settings.architecture(name, 3, **{} if settings.tiny else {"edge": 1})
        model = peers.compiled(models.build(architecture, settings.device), architecture, job)
        step(model, models.step_inputs(model, settings.case(case)))
    else:
        family = _cut(name, settings, Results())
        rows = [{}, *steps.LADDER.values(), {"attention": "int8"}] if job == "auto" else []
        for options in rows:
            step(family.using(**options | {"activations": job, "cuda_graph": False}), family.inputs(case))
        if case in steps.SMALL_CASES.values():
            compare_paths(family.using(activations=job), family.inputs(case))
    timing.synchronize(settings.device)


def _cut(name: str, settings: Settings, results: Results) -> Family:
    return Family(name, replace(settings, blocks=1), results)


@contextmanager
def warming(settings: Settings, jobs: list[tuple[str, str]], results: Results) -> Iterator[None]:
    """Starts `warm` for each case and job, and waits on leaving. A failure here only costs time."""
    running: dict[Path, subprocess.Popen] = {}
    flags = ["--device", str(settings.device), "--work", str(settings.work)] + ["--tiny"] * settings.tiny
    with tempfile.TemporaryDirectory() as cache:
        cache_folder("kernels").mkdir(parents=True, exist_ok=True)
        Path(cache, "kernels").symlink_to(cache_folder("kernels").resolve())
        own = {"SURGERY_CACHE": cache, "TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "1"}
        try:
            for case, job in jobs:
                log = settings.work / f"warm-{case}-{job}.log"
                if log.exists():
                    continue
                if job not in peers.COMPILED:
                    _cut(models.CASES[case].family, settings, results).prepare()
                with log.open("w") as file:
                    command = [sys.executable, sys.argv[0], "--warm", case, job, *flags]
                    running[log] = subprocess.Popen(command, env=os.environ | own, stdout=file, stderr=file)
            yield
            for log, process in running.items():
                results.log(f"{log.stem} failed: {log.read_text()[-300:]}" if process.wait() else log.stem)
        finally:
            for log, process in running.items():
                if process.poll() != 0:
                    process.kill()
                    process.wait()
                    log.unlink()

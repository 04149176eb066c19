"""Fills the compilers' caches on disk from background processes, before anything is timed.

Each process runs one case on a model cut to a block of each kind. What they tune while sharing
the GPU is thrown away; only compiled code is kept.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from . import breakdown, models, peers, steps, timing, trees, uncalibrated
from .family import Family
from .results import Results
from .runner import DEFAULTS, Options
from .settings import Settings

# Each holds a few gigabytes of the GPU's memory.
MAX_PROCESSES = 18


class Job(NamedTuple):
    tree: trees.Tree
    case: str
    subject: str  # a compiled peer, an uncalibrated row, or one of our activation modes


def plan(settings: Settings, sections: list[str], results: Results) -> list[Job]:
    """What to compile ahead. A cut-down run has too little of ours for another process to pay."""
    ours, jobs = trees.imported(), []
    if settings.blocks is None and set(sections) - {
        "requests",
        "startup",
        "soak",
    }:  # those compile for themselves
        for tree in filter(None, (ours, trees.baseline(settings))):
            jobs += [Job(tree, case, "auto") for case in settings.cases]
    if "steps" in sections:
        for case in settings.cases:
            rows = [
                row for row in steps.rows_of(settings, case) if ("steps", case, row) not in results.records
            ]
            jobs += [Job(ours, case, row) for row in rows if row in peers.COMPILED]
            if settings.blocks is None:
                jobs += [Job(ours, case, row) for row in rows if row in uncalibrated.ROWS[:2]]
    if settings.blocks is None and "agreement" in sections:
        small = [case for case in settings.cases if case in steps.SMALL_CASES.values()]
        jobs += [Job(ours, case, mode) for case in small for mode in ("nvfp4", "bf16")]
    return jobs


def warm(settings: Settings, sections: list[str], case: str, subject: str) -> None:
    """One job, in its own process."""
    name = models.CASES[case].family
    if subject in peers.COMPILED:
        if name == "flux":  # a first block's inputs are laid out differently from a later one's
            architecture = settings.architecture(name, num_layers=2, num_single_layers=2)
        else:
            architecture = settings.architecture(name, 3, **{} if settings.tiny else {"edge": 1})
        stock = models.build(architecture, settings.device)
        model = peers.compiled(stock, architecture, fp8=subject != "bf16_compiled")
        peers.compiled_step(model, models.step_inputs(model, settings.case(case)), subject)
    else:
        with tempfile.TemporaryDirectory(dir=settings.work) as work:
            family = Family(name, replace(settings, blocks=1, work=Path(work)), Results())
            family.prepare()
            if subject in uncalibrated.ROWS:
                uncalibrated.ready(family, case, subject)
                return
            runner = family.ours
        for options in _distinct_options(settings, sections, case) if subject == "auto" else []:
            runner.ready(case, options)
        if "agreement" in sections and case in steps.SMALL_CASES.values():
            steps.fused_against_unfused(family, subject)
    timing.synchronize(settings.device)


def _distinct_options(settings: Settings, sections: list[str], case: str) -> list[Options]:
    """Those that the run will use on `case`. A graph needs no kernel of its own."""
    used: list[Options] = []
    if "steps" in sections:
        used += [steps.OURS[row] for row in steps.rows_of(settings, case) if row in steps.OURS]
    if "ladder" in sections:
        used += steps.rungs_of(case).values()
    if "profile" in sections:
        used += breakdown.rows_of(settings).values()
    whole = [DEFAULTS | options | {"cuda_graph": False} for options in used or [{}]]
    return list({tuple(options.values()): options for options in whole}.values())


class Warming:
    """Runs the jobs in the background, and ends them on leaving. A failure here only costs time."""

    def __init__(self, settings: Settings, sections: list[str], jobs: list[Job], results: Results) -> None:
        self.settings, self.sections, self.results = settings, sections, results
        self.caches = Path(tempfile.mkdtemp(prefix="surgery-warm-"))
        for tree in {job.tree for job in jobs}:
            (tree.cache / "kernels").mkdir(parents=True, exist_ok=True)
            (self.caches / tree.name).mkdir()
            (self.caches / tree.name / "kernels").symlink_to((tree.cache / "kernels").resolve())
        self.lock, self.closed = threading.Lock(), False
        self.processes: list[subprocess.Popen] = []
        self.pool = ThreadPoolExecutor(min(MAX_PROCESSES, len(os.sched_getaffinity(0)) + 2))
        self.pending: set[Future] = {self.pool.submit(self._run, job) for job in jobs}

    def _run(self, job: Job) -> None:
        log = self.settings.work / f"warm-{job.tree.name}-{job.case}-{job.subject}.log"
        # What a peer compiles does not change with our code, so a kept work folder spares its job.
        if job.subject in peers.COMPILED and log.exists():
            return
        command = [sys.executable, str(trees.SCRIPT), *self.sections, "--warm", job.case, job.subject]
        environment = replace(job.tree, cache=self.caches / job.tree.name).environment()
        environment |= {"TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "1"}
        with self.lock:
            if self.closed:
                return
            with log.open("w") as file:
                process = subprocess.Popen(
                    [*command, *self.settings.flags()], env=environment, stdout=file, stderr=file
                )
            self.processes.append(process)
        if process.wait():
            self.results.log(f"{log.stem} failed: {log.read_text()[-600:]}")
            log.unlink()
        else:
            self.results.log(log.stem)

    def wait(self, leaving: int = 0) -> None:
        """Until no more than `leaving` jobs are unfinished."""
        finishing = as_completed(set(self.pending))
        while len(self.pending) > leaving:
            done = next(finishing)
            self.pending.remove(done)
            done.result()

    def close(self) -> None:
        with self.lock:
            self.closed = True
            for process in self.processes:
                process.kill()
        self.pool.shutdown()
        shutil.rmtree(self.caches, ignore_errors=True)

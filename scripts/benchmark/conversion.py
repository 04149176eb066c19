"""`surgery convert` on a Wan expert against `cp` plus `sync`, and the memory to convert and load it."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from . import synthetic
from .results import Record, Results
from .settings import Settings

SURGERY = (sys.executable, "-m", "surgery")
# A child's peak starts from its parent's resident size, so a small process stands between.
PEAK = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)
# Reading every weight makes the pages of the mapped files count too.
LOAD = (
    "import sys, surgery; model = surgery.load_transformer(sys.argv[1], device='cpu');"
    "[weight.max() for weight in model.parameters()]"
)


def conversion(settings: Settings, results: Results) -> None:
    results.attempt(("convert", "surgery --help", "start"), _help)
    results.attempt(("convert", "wan", "4 blocks"), _convert, settings, 4)
    results.attempt(("convert", "wan", "all blocks"), _convert, settings, None)


def _run(*command: str | Path) -> tuple[float, str]:
    start = time.perf_counter()
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    )
    if done.returncode:
        raise RuntimeError(" ".join(done.stderr.split())[-280:])
    return time.perf_counter() - start, done.stdout


def _help() -> Record:
    return {"seconds": min(_run(*SURGERY, "--help")[0] for _ in range(3))}


def _convert(settings: Settings, blocks: int | None) -> Record:
    """Both commands read a source that was just written, and are timed until their output is on disk."""
    folder = settings.work / "conversion"
    source, copy, out = folder / "source", folder / "copy", folder / "out"
    try:
        synthetic.export_quickly(settings.architecture("wan", blocks), source)
        os.sync()
        copy_seconds = _run("cp", "-r", "--reflink=never", source, copy)[0] + _run("sync")[0]
        shutil.rmtree(copy)
        os.sync()
        seconds, peak_kib = _run(sys.executable, "-c", PEAK, *SURGERY, "convert", source, out)
        seconds += _run("sync")[0]
        load_kib = _run(sys.executable, "-c", PEAK, sys.executable, "-c", LOAD, out)[1]
        return {
            "load_peak_gb": int(load_kib) * 1024 / 1e9,
            "gb": sum(file.stat().st_size for file in source.iterdir()) / 1e9,
            "seconds": seconds,
            "copy_seconds": copy_seconds,
            "ratio": seconds / copy_seconds,
            "peak_gb": int(peak_kib) * 1024 / 1e9,
        }
    finally:
        shutil.rmtree(folder, ignore_errors=True)

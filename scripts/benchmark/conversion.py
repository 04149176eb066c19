"""`surgery convert` against `cp` plus `sync`, and its memory: on a Wan expert, and quantizing FLUX."""

import functools
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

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
    with TemporaryDirectory(dir=settings.work) as folder:
        source = functools.cache(functools.partial(_bf16_flux, settings, Path(folder)))
        for device in dict.fromkeys(("cpu", settings.device.type)):
            for format in ("fp8", "nvfp4"):
                results.attempt(
                    ("convert", "flux", f"to {format}, {device}"), _quantize, source, format, device
                )


def _run(*command: str | Path, device: str = "cpu") -> tuple[float, str]:
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    start = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | hidden)
    if done.returncode:
        raise RuntimeError(" ".join(done.stderr.split())[-280:])
    return time.perf_counter() - start, done.stdout


def _help() -> Record:
    return {"seconds": min(_run(*SURGERY, "--help")[0] for _ in range(3))}


def _convert(settings: Settings, blocks: int | None) -> Record:
    with TemporaryDirectory(dir=settings.work) as folder:
        source, out = Path(folder, "source"), Path(folder, "out")
        synthetic.export_quickly(settings.architecture("wan", blocks), source)
        record = _timed_conversion(source, out, _copy_seconds(source))
        load_kib = _run(sys.executable, "-c", PEAK, sys.executable, "-c", LOAD, out)[1]
        return record | {"load_peak_gb": int(load_kib) * 1024 / 1e9}


def _bf16_flux(settings: Settings, folder: Path) -> tuple[Path, float]:
    source = synthetic.export_quickly(synthetic.unquantized(settings.architecture("flux")), folder / "source")
    return source, _copy_seconds(source)


def _quantize(written: Callable[[], tuple[Path, float]], format: str, device: str) -> Record:
    source, copy_seconds = written()
    out = source.with_name("out")
    try:
        return _timed_conversion(source, out, copy_seconds, "--format", format, device=device)
    finally:
        shutil.rmtree(out, ignore_errors=True)


def _copy_seconds(source: Path) -> float:
    """A shard at a time, to spare the disk. Like a conversion, it reads a source that was just written."""
    seconds, copy = 0.0, source.with_name("copy")
    for shard in source.glob("*.safetensors"):
        os.sync()
        seconds += _run("cp", "--reflink=never", shard, copy)[0] + _run("sync")[0]
        copy.unlink()
    return seconds


def _timed_conversion(
    source: Path, out: Path, copy_seconds: float, *flags: str, device: str = "cpu"
) -> Record:
    """Until the output is on disk."""
    os.sync()
    seconds, peak_kib = _run(
        sys.executable, "-c", PEAK, *SURGERY, "convert", source, out, *flags, device=device
    )
    seconds += _run("sync")[0]
    return {
        "gb": sum(file.stat().st_size for file in source.iterdir()) / 1e9,
        "seconds": seconds,
        "copy_seconds": copy_seconds,
        "ratio": seconds / copy_seconds,
        "peak_gb": int(peak_kib) * 1024 / 1e9,
    }

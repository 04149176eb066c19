"""A Wan expert's first load, which verifies every byte, beside the baseline's."""

import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from . import synthetic, trees
from .results import Record, Results
from .settings import Settings

ROUNDS = 3
# The CPU only maps the files, so there the weights are read once, as a first step would.
_TIMED = """
import sys, time, torch
from surgery import load_transformer
folder, device = sys.argv[1:]
torch.ones(1, device=device).item()
start = time.perf_counter()
model = load_transformer(folder, device=device)
[weight.max() for weight in model.parameters()] if device == "cpu" else torch.cuda.synchronize()
print(time.perf_counter() - start)
"""


def first_load(settings: Settings, results: Results) -> None:
    results.attempt(("load", "wan", "first"), _compare, settings)


def _compare(settings: Settings) -> Record:
    """The files are in the page cache, which leaves the least time to hide the verification in."""
    rivals = list(filter(None, [trees.imported(), trees.baseline(settings)]))
    with TemporaryDirectory(dir=settings.work) as folder:
        source = synthetic.export_quickly(settings.architecture("wan"), Path(folder, "source"))
        for tree in rivals:
            tree.convert(source, Path(folder, tree.name))
        shutil.rmtree(source)
        rounds = [
            [seconds(tree, Path(folder, tree.name), settings) for tree in rivals]
            for _ in range(1 if settings.tiny else ROUNDS)
        ]
    ours, *baseline = map(min, zip(*rounds, strict=True))  # the first round compiles the kernels
    return {"seconds": ours} | (
        {"baseline_seconds": baseline[0], "ratio": ours / baseline[0]} if baseline else {}
    )


def seconds(tree: trees.Tree, folder: Path, settings: Settings) -> float:
    """In a new process that has imported the loader, and has never verified these files."""
    shutil.rmtree(tree.cache / "verified", ignore_errors=True)
    command = [sys.executable, "-P", "-c", _TIMED, str(folder), str(settings.device)]
    environment = tree.environment() | {"SURGERY_COMPILE_THREADS": ""}  # the default
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{tree.name}: {' '.join(done.stderr.split())[-250:]}")
    return float(done.stdout)

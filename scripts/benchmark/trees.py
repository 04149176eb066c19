"""Starts processes that import `surgery` from a chosen checkout: this one, or the baseline."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import surgery
from surgery.resources import cache_folder

from .settings import Settings

SCRIPT = Path(__file__).resolve().parents[1] / "bench.py"


@dataclass(frozen=True)
class Tree:
    name: str
    root: Path  # holds the package
    cache: Path  # its compiled kernels and tuning

    def environment(self) -> dict[str, str]:
        path = os.pathsep.join(filter(None, [str(self.root), os.environ.get("PYTHONPATH")]))
        return os.environ | {"PYTHONPATH": path, "SURGERY_CACHE": str(self.cache)}

    def convert(self, source: Path, out: Path) -> None:
        # Without -P, a package in the current folder would win over this tree's.
        command = [sys.executable, "-P", "-m", "surgery", "convert", "--quiet", str(source), str(out)]
        done = subprocess.run(command, env=self.environment(), capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"{self.name}: convert failed: {' '.join(done.stderr.split())[-250:]}")


def imported() -> Tree:
    """The tree that this process runs."""
    return Tree("ours", Path(surgery.__file__).resolve().parents[1], cache_folder("kernels").parent)


def baseline(settings: Settings) -> Tree | None:
    """It has a cache of its own, so that neither tree reads what the other has tuned."""
    return settings.baseline and Tree("baseline", settings.baseline, settings.work / "baseline-cache")

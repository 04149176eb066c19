"""Runs a `Runner` on another commit's package, in a worker process that is idle between requests.

The worker is this benchmark's own code, so both trees get the same inputs and the same timer.
"""

import multiprocessing
import pickle
import subprocess
import sys
import traceback
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import surgery

from . import trees
from .results import summarize_error
from .runner import Runner
from .settings import Settings

# Enough to compile every kernel of a step. A worker that takes longer has hung.
PATIENCE_SECONDS = 240


class BaselineError(Exception):
    """The baseline failed. Our own row can still be measured."""


class Baseline:
    def __init__(self, tree: trees.Tree, settings: Settings) -> None:
        self.tree = tree
        # The worker's standard input carries both directions, so nothing that it prints gets in the way.
        self.channel, theirs = multiprocessing.Pipe()
        with theirs:
            command = [sys.executable, str(trees.SCRIPT), "--serve", str(tree.root), *settings.flags()]
            self.process = subprocess.Popen(command, env=tree.environment(), stdin=theirs.fileno())

    def ask(self, family: str, method: str, *args: Any) -> Any:
        """Calls a method of the worker's `Runner` for `family`."""
        try:
            self.channel.send((family, method, args))
            if not self.channel.poll(PATIENCE_SECONDS):
                self.close()
                raise BaselineError(f"`{method}` took over {PATIENCE_SECONDS} s")
            error, result = self.channel.recv()
        except (OSError, EOFError):
            self.close()
            raise BaselineError("its worker has ended") from None
        if error:
            raise BaselineError(error)
        return result

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self.channel.close()


@contextmanager
def started(settings: Settings) -> Iterator[Baseline | None]:
    """None if the run has no baseline."""
    tree = trees.baseline(settings)
    baseline = tree and Baseline(tree, settings)
    try:
        yield baseline
    finally:
        if baseline:
            baseline.close()


def serve(settings: Settings, root: Path) -> None:
    """The worker's side: answers requests until they end."""
    if (found := trees.imported().root) != root.resolve():
        raise SystemExit(f"The baseline's worker imported surgery from {found}, not from {root}.")
    channel = Connection(sys.stdin.fileno())
    _ = surgery.load_transformer  # imports diffusers while the checkpoints are still being written
    runners: dict[str, Runner] = defaultdict(lambda: Runner(settings))
    while True:
        try:
            family, method, args = channel.recv()
        except EOFError:
            return
        try:
            error, result = None, getattr(runners[family], method)(*args)
        except Exception as failure:
            traceback.print_exc(limit=-4)
            error, result = summarize_error(failure), None
        channel.send_bytes(pickle.dumps((error, result)))  # `send` would put a tensor in shared memory

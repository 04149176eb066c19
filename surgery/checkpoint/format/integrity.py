"""Verifies every byte of a re-packed transformer on other threads, while a loader reads the same files.

Files that have passed are remembered in the cache, by their place, size and times of change.
"""

import mmap
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from surgery import resources
from surgery.checkpoint.files import hashing, values
from surgery.checkpoint.files.documents import open_file
from surgery.checkpoint.files.tensors import FLOATS, Stored, Weights
from surgery.checkpoint.findings import Findings
from surgery.checkpoint.format.config import read_config
from surgery.checkpoint.format.validate import compare_checksums, has_checksums, validate

WORKERS = 4
BATCH_BYTES = 64 << 20
# A file system's clock may tick this slowly, so a younger file could change without a trace.
SETTLED_NS = 2 * 10**9


class Verification:
    """Making one validates the structure and starts the reading. `finish` gives the verdict."""

    def __init__(
        self, quantization_config: object, weights: Weights, model_config: dict[str, Any] | None, file: Path
    ) -> None:
        self.config, self.weights, self.file = read_config(quantization_config, file), weights, file
        self.receipt = self._receipt()
        self.batches: list[Future[dict[str, str]]] = []
        if self.receipt is None or not _exists(self.receipt):
            pool = ThreadPoolExecutor(WORKERS)
            self.batches = [
                pool.submit(_checksums, batch, has_checksums(weights.metadata[batch[0].file]))
                for batch in _batches(weights)
            ]
            pool.shutdown(wait=False)
        try:
            validate(self.config, weights, model_config, file)
        except BaseException:
            self.cancel()
            raise

    def finish(self) -> None:
        """Waits for the reading, and raises `CheckpointError` if any tensor is damaged."""
        if not self.batches:
            return
        findings = Findings()
        found: dict[str, str] = {}
        for batch in self.batches:
            with findings.collect():
                found |= batch.result()
        findings.raise_faults()
        compare_checksums(self.config, self.weights, found, self.file, findings)
        findings.raise_faults()
        if self.receipt is not None and self.receipt == self._receipt():
            with suppress(OSError):  # without a receipt, the next load verifies again
                self.receipt.parent.mkdir(parents=True, exist_ok=True)
                self.receipt.touch()

    def cancel(self) -> None:
        for batch in self.batches:
            batch.cancel()

    def _receipt(self) -> Path | None:
        """The cache entry that stands for these files as they are now, unless they have just changed."""
        stats = [(str(file.resolve()), file.stat()) for file in self.weights.files]
        if any(time.time_ns() - stat.st_ctime_ns < SETTLED_NS for _, stat in stats):
            return None
        files = [(name, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in stats]
        return resources.cache_folder("verified") / hashing.of_json([files, vars(self.config.checksums)])


def _exists(path: Path) -> bool:
    with suppress(OSError):
        return path.exists()
    return False


def _batches(weights: Weights) -> list[list[Stored]]:
    """Runs of neighbouring tensors, in the order of the files."""
    batches: list[list[Stored]] = []
    for tensor in sorted(weights.tensors.values(), key=lambda tensor: (tensor.file, tensor.offset)):
        first = batches[-1][0] if batches else None
        if first is None or first.file != tensor.file or tensor.offset - first.offset >= BATCH_BYTES:
            batches.append([])
        batches[-1].append(tensor)
    return batches


def _checksums(batch: list[Stored], recorded: bool) -> dict[str, str]:
    """Hashes the pages that the loader maps too: nothing is copied, and the GIL is taken once a tensor."""
    found = {}
    with (
        open_file(batch[0].file) as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped,
        memoryview(mapped) as data,
    ):
        for tensor in batch:
            checksum = hashing.new()
            checksum.update(data[tensor.offset : tensor.offset + tensor.nbytes])
            found[tensor.name] = checksum.hexdigest()
            if not recorded and tensor.dtype in FLOATS:
                for position, piece in tensor.chunks():
                    values.require_finite(tensor, position, piece, tensor.dtype)
    return found

"""Streams tensors into safetensors shards, and copies files, with checksums taken on the way."""

import json
import math
import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from surgery.checkpoint.files import hashing
from surgery.checkpoint.files.documents import write_json
from surgery.checkpoint.files.tensors import FLOATS, ITEM_BYTES, SHARD_INDEX, WEIGHTS, Stored

SHARD_BYTES = 5 * 10**9
WORKERS = 4
Advance = Callable[[int], object]


@dataclass(frozen=True)
class Pending:
    """A tensor whose contiguous pieces are read only when it is written."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    read: Callable[[], Iterable[np.ndarray]]
    after: str | None = None  # another tensor, whose reading computes this one on the way

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]


@dataclass(frozen=True)
class Written:
    tensors: dict[str, Stored]
    checksums: dict[str, str]


def write_weights(
    folder: Path, tensors: list[Pending], shard_bytes: int, advance: Advance, workers: int = WORKERS
) -> Written:
    """Writes the shards, and an index if there are several. The bytes depend on `tensors` alone."""
    shards = _split(folder, tensors, shard_bytes)
    targets: dict[str, Stored] = {}
    for path, members in shards.items():
        path.touch()
        blank = dict.fromkeys((tensor.name for tensor in members), hashing.PLACEHOLDER)
        offset = len(_header(members, blank, hashing.PLACEHOLDER))
        for tensor in members:
            targets[tensor.name] = Stored(path, tensor.name, tensor.dtype, tensor.shape, offset)
            offset += tensor.nbytes

    lock = threading.Lock()

    def count(size: int) -> None:
        with lock:
            advance(size)

    def write(job: list[Pending]) -> dict[str, str]:
        return {tensor.name: _write_at(targets[tensor.name], tensor.read(), count) for tensor in job}

    jobs = {tensor.name: [tensor] for members in shards.values() for tensor in members if not tensor.after}
    for tensor in tensors:
        if tensor.after:
            jobs[tensor.after].append(tensor)
    pool = ThreadPoolExecutor(workers)
    try:
        sums = {name: value for written in pool.map(write, jobs.values()) for name, value in written.items()}
    finally:
        pool.shutdown(cancel_futures=True)

    identity = hashing.of_json(sums)
    for path, members in shards.items():
        with path.open("r+b") as file:
            file.write(_header(members, sums, identity))
    if len(shards) > 1:
        homes = {name: target.file.name for name, target in sorted(targets.items())}
        total = sum(tensor.nbytes for tensor in tensors)
        write_json(folder / SHARD_INDEX, {"metadata": {"total_size": total}, "weight_map": homes})
    return Written({tensor.name: targets[tensor.name] for tensor in tensors}, sums)


def _split(folder: Path, tensors: list[Pending], shard_bytes: int) -> dict[Path, list[Pending]]:
    shards: list[list[Pending]] = [[]]
    used = 0
    for tensor in tensors:
        if shards[-1] and used + tensor.nbytes > shard_bytes:
            shards.append([])
            used = 0
        shards[-1].append(tensor)
        used += tensor.nbytes
    stem = WEIGHTS.removesuffix(".safetensors")
    names = [f"{stem}-{i + 1:05}-of-{len(shards):05}.safetensors" for i in range(len(shards))]
    # The format allows no gaps, so the tensors whose size keeps the next one aligned go first.
    return {
        folder / name: sorted(members, key=lambda tensor: -math.gcd(tensor.nbytes, 64))
        for name, members in zip(names if len(shards) > 1 else [WEIGHTS], shards, strict=True)
    }


def _header(tensors: list[Pending], sums: dict[str, str], identity: str) -> bytes:
    own = json.dumps({tensor.name: sums[tensor.name] for tensor in tensors}, separators=(",", ":"))
    metadata = {"format": "pt", hashing.IDENTITY_KEY: identity, hashing.TENSORS_KEY: own}
    dtypes = {tensor.name: tensor.dtype for tensor in tensors if tensor.dtype in FLOATS}
    metadata[hashing.DTYPES_KEY] = json.dumps(dtypes, separators=(",", ":"))
    header: dict[str, object] = {"__metadata__": metadata}
    offset = 0
    for tensor in tensors:
        span = [offset, offset + tensor.nbytes]
        header[tensor.name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": span}
        offset += tensor.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text = text + b" " * (-(8 + len(text)) % 64)
    return len(text).to_bytes(8, "little") + text


def _write_at(target: Stored, pieces: Iterable[np.ndarray], advance: Advance) -> str:
    checksum = hashing.new()
    with target.file.open("r+b") as file:
        file.seek(target.offset)
        for piece in pieces:
            data = piece.data.cast("B")
            checksum.update(data)
            file.write(data)
            advance(len(data))
        assert file.tell() == target.offset + target.nbytes, target.name
        if target.nbytes >= 1 << 20 and hasattr(os, "posix_fadvise"):
            # On Linux this starts the write-back now, so that the final fsync has little left to do.
            os.posix_fadvise(file.fileno(), target.offset, target.nbytes, os.POSIX_FADV_DONTNEED)
    return checksum.hexdigest()


def as_bytes(path: Path) -> Stored:
    """A whole file, as one tensor."""
    return Stored(path, "", "U8", (path.stat().st_size,), 0)


def copy_file(source: Path, target: Path, advance: Advance) -> str:
    """Copies the content alone, through any link, and returns its checksum."""
    content = as_bytes(source)
    target.touch()
    return _write_at(
        Stored(target, "", "U8", content.shape, 0), (data for _, data in content.chunks()), advance
    )

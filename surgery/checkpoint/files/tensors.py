"""Reads safetensors files: headers with errors that name the tensor, and data a few rows at a time.

The `safetensors` library maps whole files, whose pages count as resident memory, and needs torch
for BF16 and E4M3. Plain reads keep a conversion small and let a check start at once.
"""

import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from surgery.checkpoint.files import limits
from surgery.checkpoint.files.documents import FETCH_LFS, LFS_POINTER, brief, open_file, parse_json, read_json
from surgery.checkpoint.findings import DOWNLOAD_AGAIN, Findings, fault

ITEM_BYTES = {
    **dict.fromkeys(("BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2", "F8_E8M0"), 1),
    **dict.fromkeys(("U16", "I16", "F16", "BF16"), 2),
    **dict.fromkeys(("U32", "I32", "F32"), 4),
    **dict.fromkeys(("U64", "I64", "F64"), 8),
}
FLOATS = ("BF16", "F16", "F32", "F64")
CHUNK_BYTES = 2 << 20  # stays in the processor's cache from the read to the write
WEIGHTS_STEM = "diffusion_pytorch_model"
WEIGHTS = f"{WEIGHTS_STEM}.safetensors"
SHARD_INDEX = f"{WEIGHTS}.index.json"
PICKLES = (".bin", ".ckpt", ".pkl", ".pickle", ".pt", ".pth")
NO_PICKLES = "Pickle files can run code and are never opened; use the safetensors version."
GIVE_SAFETENSORS = "Give a .safetensors file, or the folder of a diffusers model or pipeline."
TOO_LARGE = "No supported model is that large; check that this is the right file."
_OPENINGS = {b"GGUF": "a GGUF file", b"\x89HDF": "an HDF5 file", b"\x1f\x8b\x08": "a gzip archive"}


@dataclass(frozen=True)
class Stored:
    """A tensor's place in a file."""

    file: Path
    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * ITEM_BYTES[self.dtype]

    def read(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Bytes `start` to `stop`, as uint8."""
        data = np.empty((self.nbytes if stop is None else min(stop, self.nbytes)) - start, np.uint8)
        with open_file(self.file) as file:
            try:
                file.seek(self.offset + start)
                count = file.readinto(data)  # type: ignore[attr-defined]
            except OSError as error:
                raise fault(self.file, self.name, f"Reading failed: {error}.", "Check the disk.") from None
        if count != data.size:
            raise fault(self.file, self.name, "The file shrank while it was being read.", DOWNLOAD_AGAIN)
        return data

    def chunks(self, rows: range | None = None) -> Iterator[tuple[int, np.ndarray]]:
        """Whole rows, a few at a time: the offset of each piece in the tensor, and its bytes."""
        size = max(1, self.row_bytes)
        start, stop = (0, self.nbytes) if rows is None else (rows.start * size, rows.stop * size)
        step = max(1, CHUNK_BYTES // size) * size
        for position in range(start, min(stop, self.nbytes), step):
            yield position, self.read(position, min(position + step, stop))

    def floats(self) -> np.ndarray:
        return to_float32(self.read(), self.dtype).reshape(self.shape)


def to_float32(data: np.ndarray, dtype: str) -> np.ndarray:
    """Bytes of `dtype` as FP32. I32 holds the bits of FP32 values."""
    if dtype == "BF16":
        return (data.view("<u2").astype(np.uint32) << 16).view(np.float32)
    with np.errstate(all="ignore"):
        return data.view({"F16": "<f2", "F32": "<f4", "I32": "<f4", "F64": "<f8"}[dtype]).astype(np.float32)


@dataclass(frozen=True)
class Weights:
    """The tensors of one model, over all its shards."""

    tensors: dict[str, Stored]
    metadata: dict[Path, dict[str, str]]

    @property
    def files(self) -> list[Path]:
        return list(self.metadata)


def read_header(path: Path) -> tuple[dict[str, Stored], dict[str, str]]:
    """A file's tensors and metadata, once they are known to fill it exactly."""
    with open_file(path) as file:
        size = os.fstat(file.fileno()).st_size
        opening = file.read(len(LFS_POINTER))
        length = int.from_bytes(opening[:8], "little")
        if opening == LFS_POINTER:
            raise fault(path, None, "This is a Git LFS pointer, not the weights.", FETCH_LFS)
        if opening[8:9] != b"{":
            if opening.startswith((b"PK\x03\x04", b"\x80")):
                raise fault(path, None, "This is a pickle or zip file.", NO_PICKLES)
            if kind := _other_format(path, opening):
                raise fault(path, None, f"This is {kind}, not a safetensors file.", GIVE_SAFETENSORS)
            cause = "This is not a safetensors file." if size > 8 else f"The file has only {size} bytes."
            raise fault(path, None, cause, DOWNLOAD_AGAIN)
        if length > limits.HEADER_BYTES:
            cause = f"The header claims {length:,} bytes, over the limit of {limits.HEADER_BYTES:,}."
            raise fault(path, None, cause, DOWNLOAD_AGAIN)
        if 8 + length > size:
            raise fault(path, None, "The file is truncated inside its header.", DOWNLOAD_AGAIN)
        file.seek(8)
        header = parse_json(file.read(length), path, "The header")
    metadata = header.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise fault(path, None, "The header's metadata is not a table of strings.", DOWNLOAD_AGAIN)
    _limit_count(path, len(header))
    tensors = {name: _entry(path, name, entry, 8 + length) for name, entry in header.items()}
    end = 8 + length
    for tensor in sorted(tensors.values(), key=lambda tensor: (tensor.offset, tensor.nbytes)):
        if tensor.offset != end:
            raise fault(path, tensor.name, "Its data overlaps another's or follows a gap.", DOWNLOAD_AGAIN)
        end += tensor.nbytes
    if end != size:
        state = "is truncated" if size < end else "has data after its last tensor"
        raise fault(path, None, f"The file {state}: expected {end:,} bytes, found {size:,}.", DOWNLOAD_AGAIN)
    return tensors, metadata


def _other_format(path: Path, opening: bytes) -> str:
    """What a file is that was never meant to be safetensors. Nothing if it may be a damaged one."""
    known = next((kind for magic, kind in _OPENINGS.items() if opening.startswith(magic)), "")
    by_name = path.suffix not in ("", ".safetensors", ".part", ".incomplete", ".crdownload")
    return known or (f"a {path.suffix} file" if by_name else "")


def _limit_count(path: Path, count: int) -> None:
    if count > limits.TENSORS:
        raise fault(path, None, f"{count:,} tensors are over the limit of {limits.TENSORS:,}.", TOO_LARGE)


def _sizes(values: Any) -> bool:
    if not isinstance(values, list) or len(values) > 8:
        return False
    return all(type(value) is int and 0 <= value < 2**48 for value in values)


def _entry(path: Path, name: str, entry: Any, base: int) -> Stored:
    fields = entry if isinstance(entry, dict) else {}
    dtype, shape, offsets = fields.get("dtype"), fields.get("shape", ""), fields.get("data_offsets", "")
    if not (isinstance(dtype, str) and _sizes(shape) and _sizes(offsets) and len(offsets) == 2):
        raise fault(path, name, f"Its header entry is malformed: {brief(entry)}.", DOWNLOAD_AGAIN)
    if dtype not in ITEM_BYTES:
        raise fault(path, name, f"Its dtype {brief(dtype)} is not supported.", "Use an NVFP4 or FP8 export.")
    tensor = Stored(path, name, dtype, tuple(shape), base + offsets[0])
    if offsets[1] - offsets[0] != tensor.nbytes:
        cause = f"{dtype} {shape} needs {tensor.nbytes:,} bytes, found {offsets[1] - offsets[0]:,}."
        raise fault(path, name, cause, DOWNLOAD_AGAIN)
    return tensor


def read_files(paths: Iterable[Path]) -> Weights:
    findings, weights = Findings(), Weights({}, {})
    header_bytes = 0
    for path in paths:
        with findings.collect():
            tensors, weights.metadata[path] = read_header(path)
            header_bytes += min((tensor.offset for tensor in tensors.values()), default=path.stat().st_size)
            for name, tensor in tensors.items():
                if (first := weights.tensors.setdefault(name, tensor)) is not tensor:
                    findings.add("fault", path, name, f"It is also in {first.file.name}.", DOWNLOAD_AGAIN)
        _limit_count(path, len(weights.tensors))
        if header_bytes > 2 * limits.HEADER_BYTES:
            cause = f"The shards' headers together are over the limit of {2 * limits.HEADER_BYTES:,} bytes."
            raise fault(path, None, cause, DOWNLOAD_AGAIN)
    findings.raise_faults()
    return weights


def is_plain_name(name: object) -> bool:
    """Whether `name` can only mean an entry of the folder that mentions it."""
    if not isinstance(name, str) or name in ("", ".", "..") or not name.isprintable():
        return False
    return PureWindowsPath(name).name == name and len(name.encode()) < 256


def read_indexed(index: Path) -> Weights:
    """The shards that an index lists, which must hold exactly what it says."""
    homes = read_json(index).get("weight_map")
    if not isinstance(homes, dict) or not homes:
        raise fault(index, None, "The index has no weight_map.", DOWNLOAD_AGAIN)
    _limit_count(index, len(homes))
    for name, home in homes.items():
        if not is_plain_name(home):
            cause = f"The index names {brief(home)}, which is not a file of its own folder."
            raise fault(index, name, cause, "Get the checkpoint from a source that you trust.")
        if home.endswith(PICKLES):
            raise fault(index, name, f"The index names the pickle file {brief(home)}.", NO_PICKLES)
    shards = sorted(set(homes.values()))
    if len(shards) > limits.SHARDS:
        cause = f"{len(shards):,} shards are over the limit of {limits.SHARDS:,}."
        raise fault(index, None, cause, TOO_LARGE)
    weights = read_files(index.parent / shard for shard in shards)
    findings = Findings()
    for name in homes | weights.tensors:
        found = weights.tensors[name].file.name if name in weights.tensors else "no shard"
        if homes.get(name) != found:
            cause = f"The index puts it in {homes.get(name, 'no shard')}, but it is in {found}."
            findings.add("fault", index, name, cause, "Take the index and the shards from one export.")
    findings.raise_faults()
    return weights


def lone_file(folder: Path) -> Path | None:
    """A folder's only safetensors file, unless the folder has weights under diffusers' file names."""
    files = list(folder.glob("*.safetensors"))
    return files[0] if len(files) == 1 and not any(folder.glob(f"{WEIGHTS_STEM}*")) else None


def read_folder(folder: Path) -> Weights:
    """The weights of a transformer folder."""
    if os.path.lexists(folder / SHARD_INDEX):
        return read_indexed(folder / SHARD_INDEX)
    if os.path.lexists(folder / WEIGHTS):
        return read_files([folder / WEIGHTS])
    names = sorted(path.name for path in folder.iterdir())
    files = [name for name in names if name.endswith(".safetensors")]
    if any(name.startswith(f"{WEIGHTS_STEM}-0") for name in files):
        raise fault(
            folder / SHARD_INDEX, None, "The folder has shards, but their index is missing.", DOWNLOAD_AGAIN
        )
    if not files and (pickles := [name for name in names if name.endswith(PICKLES)]):
        raise fault(folder / pickles[0], None, "The weights are in a pickle file.", NO_PICKLES)
    if not files and (others := [name for name in names if name.endswith((".gguf", ".onnx", ".engine"))]):
        cause = f"The weights are in the {Path(others[0]).suffix[1:].upper()} format, which is not read."
        raise fault(folder / others[0], None, cause, GIVE_SAFETENSORS)
    remedy = f"To open a single file, name it: the folder has {brief(files)}." if files else DOWNLOAD_AGAIN
    raise fault(folder / WEIGHTS, None, "The file is missing.", remedy)

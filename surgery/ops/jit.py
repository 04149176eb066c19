"""Compiles the CUDA sources with NVRTC at first use, and keeps the results on disk."""

import functools
import hashlib
import io
import os
import struct
import tempfile
import threading
import warnings
from pathlib import Path
from typing import NamedTuple

import torch

from surgery import resources
from surgery.errors import KernelError

ARCHITECTURES = ("sm_80", "sm_89", "sm_90a", "sm_100a", "sm_103a", "sm_120a", "sm_121a")
_IMPORTING = threading.Lock()  # a second thread would find cuda.core half imported


class Binary(NamedTuple):
    cubin: bytes
    ptx: str
    log: str  # the assembler's report: registers, spills, static shared memory


def architecture(device: int) -> str:
    """The compile target of a CUDA device. From Hopper on, the `a` targets hold the instructions we need."""
    major, minor = torch.cuda.get_device_capability(device)
    if major < 8:
        name = torch.cuda.get_device_name(device)
        raise KernelError(f"{name} is sm_{major}{minor}; the kernels need sm_80 (Ampere) or later")
    return f"sm_{major}{minor}{'a' if major >= 9 else ''}"


class Kernel:
    """One specialization of `kernels/<source>`: `defines` become its macros."""

    def __init__(
        self,
        source: str,
        entry: str,
        *,
        threads: int,
        layout: str,
        shared_bytes: int = 0,
        only: str | None = None,
        role: str | None = None,
        **defines: int,
    ) -> None:
        self.source, self.entry, self.threads = source, entry, threads
        self.layout = layout  # of its parameter struct, as the `struct` module spells it; P is an address
        self.shared_bytes = shared_bytes  # dynamic
        self.only = only
        # A "guest" writes the whole of one new tensor, and nothing else. A "host" begins its parameters with
        # room for a guest's, and does that work in its spare warps.
        self.role = role
        self.defines = {name: int(value) for name, value in defines.items()}

    def __repr__(self) -> str:
        return f"{self.entry}({', '.join(f'{name}={value}' for name, value in self.defines.items())})"

    def supports(self, arch: str) -> bool:
        return self.only in (None, _target(arch))

    def compile(self, arch: str) -> Binary:
        """Needs no GPU."""
        try:
            with _IMPORTING:
                from cuda.bindings import nvrtc
                from cuda.core import Program, ProgramOptions

            macros = self.defines | {"PARAMS_BYTES": struct.calcsize(self.layout)}
            options = ProgramOptions(
                name=self.source,
                arch=_target(arch),
                std="c++17",
                include_path=str(resources.folder("kernels")),
                define_macro=[(name, str(value)) for name, value in macros.items()],
                ptxas_options="-v",
            )
            log = io.StringIO()
            program = Program(_sources()[self.source], "c++", options)
            cubin = bytes(program.compile("cubin", logs=log).code)
            # cuda-core returns PTX only where there is a driver to load it.
            ptx = b" " * nvrtc.nvrtcGetPTXSize(program.handle)[1]
            nvrtc.nvrtcGetPTX(program.handle, ptx)
        except Exception as error:
            raise KernelError(f"NVRTC could not compile {self} for {arch}: {error}") from error
        return Binary(cubin, ptx.rstrip(b"\0").decode(), log.getvalue())

    def cubin(self, arch: str) -> bytes:
        """From the cache if it is there and whole. Writes are atomic, so ranks can share one cache."""
        key = hashlib.sha256(repr((_toolchain(), self.source, self, self.layout, arch)).encode()).hexdigest()
        path = resources.cache_folder("kernels") / f"{self.entry}-{arch}-{key[:24]}.bin"
        try:
            stored = path.read_bytes()
        except OSError:
            stored = b""
        if stored[:32] == hashlib.sha256(stored[32:]).digest():
            return stored[32:]
        cubin = self.compile(arch).cubin
        try:
            _publish(path, hashlib.sha256(cubin).digest() + cubin)
        except OSError as error:
            message = f"Cannot cache kernels in {path.parent} ({error.strerror}); set SURGERY_CACHE"
            warnings.warn(message, stacklevel=1)
        return cubin


def _target(arch: str) -> str:
    return f"{arch}a" if f"{arch}a" in ARCHITECTURES else arch


@functools.cache
def _sources() -> dict[str, str]:
    paths = sorted(resources.folder("kernels").glob("*.cu*"))
    return {path.name: path.read_text(encoding="utf-8") for path in paths}


@functools.cache
def _toolchain() -> str:
    """Everything besides the macros that decides a build: compiler, sources, headers and flags."""
    try:
        from cuda.bindings import nvrtc

        version = nvrtc.nvrtcVersion()[1:]
    except Exception as error:
        raise KernelError(f"NVRTC is not available; it comes with torch's CUDA builds: {error}") from error
    return hashlib.sha256(repr((version, _sources(), Path(__file__).read_bytes())).encode()).hexdigest()


def _publish(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(content)
        os.replace(draft, path)

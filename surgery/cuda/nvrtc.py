"""Compiles the CUDA sources with NVRTC at first use, and keeps the results on disk."""

import ctypes
import functools
import hashlib
import os
from pathlib import Path
from typing import Any, NamedTuple

from surgery import resources
from surgery.cuda import builds, driver, rehearsal
from surgery.cuda.launch import Binary, Function, Understudy
from surgery.cuda.parameters import walk
from surgery.cuda.recording import Prefetch
from surgery.errors import KernelError


class Compiled(NamedTuple):
    cubin: bytes
    ptx: str
    log: str  # the assembler's report: registers, spills, static shared memory


class Kernel:
    """One specialization of `kernels/<source>`: `defines` become its macros.

    The entry point takes one struct, `Params`. `parameters` is its twin here, and the build fails unless
    every field has the same name, place and size in both.
    """

    def __init__(
        self,
        source: str,
        entry: str,
        parameters: Any,
        *,
        threads: int,
        shared_bytes: int = 0,
        hopper_only: bool = False,
        prefetch: Prefetch | None = None,
        **defines: int,
    ) -> None:
        self.source, self.entry, self.parameters = source, entry, parameters
        self.threads, self.shared_bytes = threads, shared_bytes
        self.hopper_only, self.prefetch = hopper_only, prefetch
        self.defines = {name: int(value) for name, value in defines.items()}
        self._loaded: dict[int, Function] = {}
        self._expected: set[int] = set()

    def __repr__(self) -> str:
        return f"{self.entry}({', '.join(f'{name}={value}' for name, value in self.defines.items())})"

    def supports(self, capability: int) -> bool:
        return capability == 90 or not self.hopper_only

    def on(self, device: int) -> Function:
        if device == rehearsal.META and rehearsal.current.launching:
            self._build(driver.capability(device)).start(rehearsal.current.spare)
            return Understudy()
        if device not in self._loaded:
            capability = driver.capability(device)
            call = (self.threads, self.shared_bytes, self.parameters, (0,), capability >= 90, self.prefetch)
            self._loaded[device] = Function(Binary(self.entry, self.cubin(capability), *call), device)
        return self._loaded[device]

    def expect(self, device: int) -> None:
        """For a kernel that another size would need: has it compiled in the background."""
        if device not in self._expected:
            self._expected.add(device)
            self._build(driver.capability(device)).start(spare=True)

    def cubin(self, capability: int) -> bytes:
        return self._build(capability).result()

    def _build(self, capability: int) -> builds.Build:
        key = (_toolchain(), self._text(), self, capability)
        return builds.build(repr(self), key, lambda: self.compile(capability).cubin)

    def compile(self, capability: int) -> Compiled:
        """Needs no GPU. NVRTC runs without the GIL, on any number of threads."""
        nvrtc, architecture = _api(), driver.architecture(capability)
        if capability not in nvrtc.nvrtcGetSupportedArchs()[1]:
            raise KernelError(
                f"NVRTC {_version()} is too old for {architecture}. It comes with torch: "
                "install a build of torch for a newer CUDA, such as 13.0."
            )
        options = [
            f"--gpu-architecture={architecture}",
            "--std=c++17",
            f"--include-path={resources.folder('kernels')}",
            "--ptxas-options=-v",
            *(f"--define-macro={name}={value}" for name, value in self.defines.items()),
        ]
        created = nvrtc.nvrtcCreateProgram(self._text().encode(), f"{self.entry}.main.cu".encode(), 0, [], [])
        program = driver.checked(created, f"compiling {self}")
        try:
            (status,) = nvrtc.nvrtcCompileProgram(program, len(options), list(map(os.fsencode, options)))
            log = _fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            if status:
                raise KernelError(f"NVRTC could not compile {self} for {architecture}: {status.name}\n{log}")
            return Compiled(_fetch(program, "CUBIN"), _fetch(program, "PTX").rstrip(b"\0").decode(), log)
        finally:
            nvrtc.nvrtcDestroyProgram(program)

    def _text(self) -> str:
        fields = (
            f"CHECK_FIELD({name}, {at}, {ctypes.sizeof(kind)});" for name, at, kind in walk(self.parameters)
        )
        size = f"static_assert(sizeof(Params) == {ctypes.sizeof(self.parameters)});"
        return "\n".join([f'#include "{self.source}"', size, *fields])


@functools.cache
def _api() -> Any:
    """`cuda.bindings.nvrtc`, in the version that torch brought."""
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()  # loads the library
    except (ImportError, RuntimeError, OSError) as error:
        raise KernelError(f"NVRTC is not available; it comes with torch's CUDA builds: {error}") from error
    return nvrtc


def _version() -> str:
    return ".".join(map(str, _api().nvrtcVersion()[1:]))


def _fetch(program: Any, part: str) -> bytes:
    content = bytearray(driver.checked(getattr(_api(), f"nvrtcGet{part}Size")(program), part))
    driver.checked(getattr(_api(), f"nvrtcGet{part}")(program, content), part)
    return bytes(content)


@functools.cache
def _toolchain() -> str:
    """Everything besides the macros that decides a build: compiler, sources, headers and flags."""
    files = [*sorted(resources.folder("kernels").glob("*.cu*")), Path(__file__)]
    return hashlib.sha256(repr((_version(), [file.read_bytes() for file in files])).encode()).hexdigest()

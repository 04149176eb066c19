"""One function per command, returning its exit status. Each imports what it needs, so `--help` is instant."""

import json
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any


def generate(out: Path, **options: Any) -> int:
    from surgery.checkpoint.findings import printable
    from surgery.generate.command import generate

    if generate(out=out, **options):
        _announce(f"Wrote {printable(out, 4000)}")
    return 0


def warm(**options: Any) -> int:
    from surgery import resources
    from surgery.checkpoint.findings import printable
    from surgery.generate.warm import warm

    if warm(**options).type == "cuda":
        _announce(f"Filled {printable(resources.cache_folder(''), 4000)}")
    else:
        _announce("The checkpoint loads and runs. The CPU has no kernels to compile or tune.")
    return 0


def check(as_json: bool, **options: Any) -> int:
    from surgery.checkpoint.check import check
    from surgery.cli import text

    report = check(**options)
    print(json.dumps(report.to_dict(plans=False), indent=2) if as_json else text.checked(report))
    return 0 if report.ok else 1


def inspect(as_json: bool, **options: Any) -> int:
    from surgery.checkpoint.check import check
    from surgery.cli import text

    report = check(quick=True, **options)
    print(json.dumps(report.to_dict(), indent=2) if as_json else text.inspected(report))
    return 0 if report.ok else 1


def convert(as_json: bool, **options: Any) -> int:
    from surgery.checkpoint.convert import convert
    from surgery.cli import text

    with _unstoppable_once_written():
        report = convert(**options)
        _announce(json.dumps(report.to_dict(), indent=2) if as_json else text.converted(report))
    return 0


def verify(**options: Any) -> int:
    from surgery.calls import PARAMETERS
    from surgery.verify.command import run

    request = {name: options.pop(name) for name in PARAMETERS}
    return run(request=request, **options)


def doctor(arch: list[str]) -> int:
    from surgery.cli.doctor import run

    return run(arch)


def quantize(out: str, **options: Any) -> int:
    from surgery.cli import text
    from surgery.quantize import quantize_source

    with _unstoppable_once_written():
        _announce(text.converted(quantize_source(out=out, **options)))
    return 0


def prune(keep_gb: float) -> int:
    from surgery import resources
    from surgery.checkpoint.findings import printable
    from surgery.checkpoint.prune import prune

    result = prune(keep_gb * 1e9)
    for path in result.busy:
        print(f"Kept {printable(path)}, which is being written.")
    sizes = f"Removed {result.removed_bytes / 1e9:.3f} GB and kept {result.kept_bytes / 1e9:.3f} GB"
    print(f"{sizes} in {printable(resources.cache_folder(''))}.")
    return 0


@contextmanager
def _unstoppable_once_written() -> Iterator[None]:
    """Once OUT takes its place the run has succeeded, so a signal must not end it with another status."""
    from surgery.checkpoint.files.staging import before_commit

    previous: dict[int, Any] = {}

    def ignore_signals() -> None:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                previous.setdefault(number, signal.signal(number, signal.SIG_IGN))

    token = before_commit.set(ignore_signals)
    try:
        yield
    finally:
        before_commit.reset(token)
        for number, handler in previous.items():
            signal.signal(number, handler)


def _announce(report: str) -> None:
    """OUT is written, whether or not the report can be."""
    try:
        print(report, flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        with suppress(OSError):
            print(
                f"surgery: the output is written, but its report is lost: {error.strerror}.", file=sys.stderr
            )

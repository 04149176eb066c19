"""One function per command, returning its exit status. Each imports what it needs, so `--help` is instant."""

import json
from pathlib import Path
from typing import Any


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

    report = convert(**options)
    print(json.dumps(report.to_dict(), indent=2) if as_json else text.converted(report))
    return 0


def verify(**options: Any) -> int:
    from surgery.verify.command import run

    return run(**options)


def doctor(arch: list[str]) -> int:
    from surgery.cli.doctor import run

    return run(arch)


def quantize(out: str, **options: Any) -> int:
    from surgery.cli import text
    from surgery.quantize import quantize_source

    print(text.converted(quantize_source(out=Path(out), **options)))
    return 0

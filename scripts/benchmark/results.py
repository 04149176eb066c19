"""The measurements of one run: printed, and saved as JSON, as soon as each is known."""

import json
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

Record = dict[str, Any]
Key = tuple[str, str, str]  # section, case, row


class DeviceLost(BaseException):
    """A CUDA error has left this process unable to use the GPU. It passes every `except Exception`."""


class Results:
    def __init__(self, path: Path | None = None) -> None:
        self.path = path
        self.setup: Record = {}
        self.records: dict[Key, Record] = {}
        self.start = time.perf_counter()

    def read(self, path: Path) -> None:
        saved = json.loads(path.read_text())
        self.setup |= saved["setup"]
        for record in saved["records"]:
            self.records[record.pop("section"), record.pop("case"), record.pop("row")] = record

    def save(self) -> None:
        if self.path is None:
            return
        names = ("section", "case", "row")
        records = [dict(zip(names, key, strict=True)) | record for key, record in self.records.items()]
        self.path.parent.mkdir(parents=True, exist_ok=True)
        draft = self.path.with_name(self.path.name + ".tmp")
        draft.write_text(json.dumps({"setup": self.setup, "records": records}, indent=1) + "\n")
        draft.replace(self.path)

    def log(self, text: str) -> None:
        print(f"[{time.perf_counter() - self.start:4.0f} s] {text}", flush=True)

    def add(self, key: Key, record: Record) -> None:
        self.records[key] = record
        self.save()
        shown = {name: value for name, value in record.items() if not isinstance(value, list | dict)}
        text = " ".join(f"{n}={v:.5g}" if isinstance(v, float) else f"{n}={v}" for n, v in shown.items())
        self.log(f"{' '.join(key)}: {text}")

    def attempt(self, key: Key, measure: Callable[..., Record], *args: Any) -> None:
        """Records `measure(*args)` or its failure, unless a resumed run already has it."""
        if key in self.records:
            return
        try:
            record = measure(*args)
        except Exception as error:
            traceback.print_exc(limit=-4)
            record = {"error": summarize_error(error)}
        self.add(key, record)
        if "error" in record and torch.cuda.is_initialized():
            try:
                torch.ones(1, device="cuda").item()
            except RuntimeError as error:
                raise DeviceLost from error

    def section(self, name: str) -> dict[tuple[str, str], Record]:
        return {key[1:]: record for key, record in self.records.items() if key[0] == name}

    def value(self, section: str, case: str, row: str, field: str = "ms") -> Any:
        """None if it was not measured, or if the output was wrong."""
        record = self.records.get((section, case, row), {})
        return None if "error" in record else record.get(field)

    def failures(self) -> dict[Key, str]:
        return {
            key: record.get("error") or f"the baseline: {record['baseline_error']}"
            for key, record in self.records.items()
            if "error" in record or "baseline_error" in record
        }


def summarize_error(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:300]


def checked(record: Record, *conditions: tuple[bool, str]) -> Record:
    """`record`, marked as failed with the message of the first condition that does not hold."""
    return record | next(({"error": message} for holds, message in conditions if not holds), {})

"""What a check has to say, and the error that carries it."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from surgery.errors import CheckpointError

Severity = Literal["fault", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = ("fault", "warning", "note")
DOWNLOAD_AGAIN = "Download or export the checkpoint again."
CONVERT_AGAIN = "Download the checkpoint again, or convert its source again."
SHOWN_PER_REMEDY = 8


def printable(text: object, limit: int = 600) -> str:
    """`text` on one line, with control characters spelled out so that no terminal obeys them."""
    whole = str(text)
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in whole[:limit])
    return shown + "..." * (len(whole) > limit)


@dataclass(frozen=True)
class Finding:
    """A fault stops conversion and loading; a warning changes how the model runs; a note does not."""

    severity: Severity
    file: str
    tensor: str | None
    cause: str
    remedy: str

    def __str__(self) -> str:
        place = ": ".join(printable(part) for part in (self.file, self.tensor) if part)
        return f"{self.severity}: {place}: {printable(self.cause)} {printable(self.remedy)}"


def describe(findings: Iterable[Finding]) -> list[str]:
    """One line per finding, the worst first. Long runs with one remedy are counted, not listed."""
    lines = []
    ordered = list(findings)
    for severity in SEVERITIES:
        seen: Counter[str] = Counter()
        for finding in ordered:
            if finding.severity == severity:
                seen[finding.remedy] += 1
                if seen[finding.remedy] <= SHOWN_PER_REMEDY:
                    lines.append(str(finding))
        if hidden := sum(max(0, count - SHOWN_PER_REMEDY) for count in seen.values()):
            lines.append(f"{severity}: {hidden} more like these; `surgery check --json` lists them all.")
    return lines


class UnsoundCheckpoint(CheckpointError):
    """A `CheckpointError` with the findings behind it."""

    def __init__(self, findings: Iterable[Finding]) -> None:
        self.findings = tuple(findings)
        super().__init__(self.findings)

    def __str__(self) -> str:
        return "\n".join(describe(f for f in self.findings if f.severity == "fault"))


def fault(file: object, tensor: str | None, cause: str, remedy: str) -> UnsoundCheckpoint:
    return UnsoundCheckpoint([Finding("fault", str(file), tensor, cause, remedy)])


class Findings:
    """Collects findings, each once, so that one run reports them all."""

    def __init__(self) -> None:
        self._found: dict[Finding, None] = {}
        self.fault_count = 0  # counts repeats too, so that a caller can tell whether a step failed

    def __iter__(self) -> Iterator[Finding]:
        return iter(self._found)

    def add(self, severity: Severity, file: object, tensor: str | None, cause: str, remedy: str) -> None:
        self._found[Finding(severity, str(file), tensor, cause, remedy)] = None
        self.fault_count += severity == "fault"

    @contextmanager
    def collect(self) -> Iterator[None]:
        """Records a fault raised inside the block, and carries on after the block."""
        try:
            yield
        except UnsoundCheckpoint as error:
            for found in error.findings:
                self.add(found.severity, found.file, found.tensor, found.cause, found.remedy)

    def raise_faults(self) -> None:
        if self.fault_count:
            raise UnsoundCheckpoint(self)

"""What `check`, `convert` and `inspect` return, and its JSON form."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

from surgery.checkpoint.descriptors import Plan
from surgery.checkpoint.findings import Finding
from surgery.checkpoint.format.records import Origin
from surgery.checkpoint.model.version1 import site_change
from surgery.checkpoint.source.layout import Layout


class Sized(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def nbytes(self) -> int: ...


def measure(tensors: Iterable[Sized]) -> dict[str, int]:
    """The bytes of re-packed tensors, by kind."""
    sizes = Counter(codes=0, block_scales=0, folded=0, unquantized=0)
    for tensor in tensors:
        leaf = tensor.name.rpartition(".")[2]
        kind = (
            "folded"
            if leaf.endswith("_bits")
            else leaf
            if leaf in ("codes", "block_scales")
            else "unquantized"
        )
        sizes[kind] += tensor.nbytes
    return dict(sizes)


@dataclass(frozen=True)
class Summary:
    """One transformer. A source with faults has no plan."""

    name: str  # its folder in a pipeline; empty for a bare transformer
    model_class: str
    family: str | None  # None if the class has no recipe
    layout: Layout
    plan: Plan | None = None
    sizes: dict[str, int] | None = None
    origin: Origin | None = None  # of a re-packed transformer

    @property
    def level(self) -> Literal["fused", "generic"]:
        return "fused" if self.family else "generic"

    def to_dict(self, with_plan: bool) -> dict[str, Any]:
        entries: dict[str, Any] = asdict(self) | {"level": self.level}
        if not with_plan:
            del entries["plan"]
        elif self.plan:
            for site in entries["plan"]["sites"]:  # a key of release 0.1.0, which `branch` has replaced
                change = site_change(self.family, site["block"], site["role"])
                site["producer"]["gate"] = change.preceding_gate
        return entries


@dataclass(frozen=True)
class Report:
    path: Path
    findings: tuple[Finding, ...]
    transformers: tuple[Summary, ...]

    @property
    def ok(self) -> bool:
        return not any(finding.severity == "fault" for finding in self.findings)

    def to_dict(self, plans: bool = True) -> dict[str, Any]:
        transformers = [summary.to_dict(plans) for summary in self.transformers]
        findings = [asdict(finding) for finding in self.findings]
        return {"ok": self.ok, "path": str(self.path), "findings": findings, "transformers": transformers}

"""Applies `format` and `ignore` to a source's transformers, or says why they do not apply."""

from collections.abc import Iterable
from pathlib import Path

from surgery.checkpoint.choice import Request
from surgery.checkpoint.files.folders import Transformer
from surgery.checkpoint.findings import Findings, Severity
from surgery.checkpoint.format.config import read_config
from surgery.checkpoint.source.layout import Layout
from surgery.checkpoint.source.transformer import Source

_GIVE_FORMAT = (
    "Pass --format fp8 or --format nvfp4 (format= in Python) to quantize it without data; "
    "`surgery quantize` calibrates a BF16 model."
)


def read_unquantized(
    source: Source, transformer: Transformer, request: Request | None, findings: Findings
) -> None:
    source.layout = Layout("unquantized", None, None, ("every weight is a floating tensor",))
    if request is None:
        severity: Severity = "warning" if transformer.beside_quantized else "fault"
        findings.add(severity, transformer.path, None, "No layer is quantized.", _GIVE_FORMAT)
        return
    source.choice = request.choose(source.model, transformer.name)
    for name in source.choice.too_narrow:
        cause = f"Its {source.model.linears[name][1]} columns are no multiple of 16."
        findings.add("note", transformer.path, f"{name}.weight", cause, "It stays unquantized.")


def compare_formats(formats: Iterable[str], request: Request | None, path: Path, findings: Findings) -> None:
    """Rounding twice loses more than either format does, so `format` must be what packed layers have."""
    if request and (others := set(formats) - {request.format}):
        cause = f"It has {min(others)} layers already, and is not quantized again to {request.format}."
        findings.add("fault", path, None, cause, "Drop --format (format=), or give the unquantized model.")


def compare_repacked(transformer: Transformer, request: Request | None, findings: Findings) -> None:
    if request:
        entries = (transformer.config or {}).get("quantization_config")
        layers = read_config(entries, transformer.config_file).plan().layers
        compare_formats((layer.format for layer in layers), request, transformer.path, findings)


def judge_request(request: Request | None, sources: Iterable[Source], path: Path, findings: Findings) -> None:
    """For a whole checkpoint, since a pattern need only match in one of its transformers."""
    choices = [source.choice for source in sources if source.choice]
    if request and not findings.fault_count and (cause := request.objection(choices)):
        remedy = (
            "A pattern names whole modules, and * stands for anything. nvfp4 also spares a recipe's list."
        )
        findings.add("fault", path, None, cause, remedy)

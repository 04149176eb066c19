"""Gathers what a source says about its quantization, whichever model it holds."""

from collections.abc import Collection
from dataclasses import dataclass

from surgery.checkpoint.files.documents import read_json
from surgery.checkpoint.files.folders import CONFIG, Transformer
from surgery.checkpoint.files.tensors import Stored, Weights
from surgery.checkpoint.findings import Findings
from surgery.checkpoint.source.compressed_tensors import weight_only_formats
from surgery.checkpoint.source.declared import Declared, Header, read_declared, read_metadata
from surgery.checkpoint.source.kinds import refuse_other_kinds
from surgery.checkpoint.source.marks import Marks
from surgery.checkpoint.source.spelling import COMPRESSED_TENSORS, Spelling, find_spelling

OTHER_MODELS = ("vae.", "text_encoders.", "first_stage_model.", "cond_stage_model.")  # of an all-in-one file


@dataclass(frozen=True)
class Dialect:
    tensors: dict[str, Stored]  # the transformer's own, under ModelOpt's leaves
    spelling: Spelling
    header: Header
    marks: Marks
    declared: Declared | None = None
    weight_only: Collection[str] = ()  # the formats whose uncalibrated layers are for unquantized input

    @property
    def always_scaled(self) -> bool:
        """Whether the file's writer gives every FP8 weight a scale."""
        return bool(self.declared or self.spelling.method)


def read_dialect(transformer: Transformer, weights: Weights, findings: Findings) -> Dialect:
    """Schemes that are not read are refused here, before their tensors are compared with a model's."""
    entries = (transformer.config or {}).get("quantization_config")
    entries = entries if isinstance(entries, dict) else {}
    own, method = _without_other_models(weights, findings), entries.get("quant_method")
    spelling = find_spelling(own, method)
    tensors, header = spelling.respell(own), read_metadata(weights)
    marks = Marks(tensors, header, weights.metadata, spelling)
    refuse_other_kinds(tensors, marks)
    if method is None or method != spelling.method:
        return Dialect(tensors, spelling, header, marks, _find_declared(transformer, header, weights))
    file = transformer.config_file or weights.files[0]
    weight_only = weight_only_formats(entries, file) if spelling is COMPRESSED_TENSORS else ()
    return Dialect(tensors, spelling, header, marks, weight_only=weight_only)


def _without_other_models(weights: Weights, findings: Findings) -> dict[str, Stored]:
    own = {}
    for name, tensor in weights.tensors.items():
        if name.startswith(OTHER_MODELS):
            cause = "This model of an all-in-one file is left out."
            remedy = "A pipeline takes its other components from --base."
            findings.add("note", tensor.file, f"{name.partition('.')[0]}.*", cause, remedy)
        else:
            own[name] = tensor
    return own


def _find_declared(transformer: Transformer, header: Header, weights: Weights) -> Declared | None:
    if (
        (file := transformer.config_file)
        and transformer.config is not None
        and not transformer.borrowed_config
    ):
        if entries := transformer.config.get("quantization_config"):
            return read_declared(entries, file)
        if file.name == CONFIG and (beside := file.with_name("hf_quant_config.json")).is_file():
            return read_declared(read_json(beside), beside)
    entries = header.config or header.flat
    return read_declared(entries, weights.files[0]) if entries else None

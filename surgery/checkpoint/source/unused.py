"""Reports the tensors of a source that the model has no place for."""

from surgery.checkpoint.model.architecture import Architecture
from surgery.checkpoint.source.ignore import Names
from surgery.checkpoint.source.linears import MATCH_CONFIG
from surgery.checkpoint.source.naming import Naming
from surgery.checkpoint.source.reader import Reader
from surgery.checkpoint.source.spelling import FP8_MARKER, leaf_of

# Ranges of quantizers that no consumer reads, and ComfyUI's choice of attention kernel and of noise levels.
STRAY = ("*_quantizer._amax", "*.comfy_attention.config", "model_sampling.sigmas")


def report_unused(reader: Reader, model: Architecture, names: Naming) -> None:
    borrowed = [pattern for part in model.borrowed for pattern in (part, f"{part}.*")]
    stray = (*STRAY, *(model.recipe.stray if model.recipe else ()), *borrowed)
    unused = {name: tensor for name, tensor in reader.unused.items() if leaf_of(name) != FP8_MARKER}
    known, _ = Names(name.removeprefix(names.prefix) for name in unused).match(stray)
    for name, tensor in unused.items():
        if name.removeprefix(names.prefix) in known:
            cause = "This known stray tensor is left out."
            reader.findings.add("note", tensor.file, tensor.name, cause, "Nothing reads it.")
        else:
            cause = f"{model.model_class} has no such tensor; it may be renamed, or belong to another model."
            reader.findings.add("fault", tensor.file, tensor.name, cause, MATCH_CONFIG)

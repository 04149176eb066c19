"""Compares what a source's config says about its layers with what its tensors are."""

from surgery.checkpoint.files.documents import brief
from surgery.checkpoint.findings import Findings
from surgery.checkpoint.model.recipe import recipe_for_class
from surgery.checkpoint.source.declared import ALGORITHMS
from surgery.checkpoint.source.ignore import Names
from surgery.checkpoint.source.linears import RECALIBRATE
from surgery.checkpoint.source.spelling import module_of
from surgery.checkpoint.source.transformer import Source


def apply_ignore_list(source: Source, findings: Findings) -> None:
    """The checkpoint's own list, and whatever a recipe file adds to its family's."""
    model, declared = source.model, source.declared
    usual = recipe_for_class(model.model_class)
    added = [p for p in model.recipe.ignore if p not in usual.ignore] if model.recipe and usual else []
    patterns = dict.fromkeys(added, "the recipe")
    if declared:
        patterns |= dict.fromkeys(declared.ignore, str(declared.file))
    modules = {
        *model.linears,
        *(name.rpartition(".")[0] for name in model.tensors if name.endswith(".weight")),
    }
    covered, idle = Names(modules).match(patterns)
    source.ignored |= covered
    for pattern in idle:
        cause = f"The ignore pattern {brief(pattern)} matches no layer."
        remedy = "Patterns match whole names; end one with * for a prefix."
        findings.add("warning", patterns[pattern], None, cause, remedy)


def compare_declared(source: Source, findings: Findings) -> None:
    declared = source.declared
    for name in source.model.linears:
        ignored, linear = name in source.ignored, source.packed.get(name)
        if linear is None:
            if declared and not ignored and (weight := source.dense.get(f"{name}.weight")):
                cause = "The layer is not ignored, yet it is not quantized."
                remedy = "It runs as it is, on unquantized input; add it to `ignore` if that is meant."
                findings.add("warning", weight.tensor.file, weight.tensor.name, cause, remedy)
            continue
        codes = linear.codes.tensor
        file, module = codes.file, module_of(codes.name)
        algorithm = declared.algorithm_of(name) if declared else None
        if ignored and not linear.full_precision:
            remedy = "It runs with its packed weights on unquantized input; take it off `ignore` to fuse it."
            findings.add("warning", file, codes.name, "The layer is ignored, yet it is packed.", remedy)
        if algorithm is None:
            continue
        if ALGORITHMS[algorithm] != linear.format:
            cause = f"The config says {algorithm}, but the tensors are {linear.format.upper()}."
            findings.add("warning", file, codes.name, cause, "The tensors decide; correct the config.")
        # These algorithms rewrite the weight, which is wrong without the tensors that undo that.
        elif algorithm in ("NVFP4_AWQ", "NVFP4_SVD") and linear.smoothing is None:
            cause = f"The tensor is missing, and {algorithm} needs it."
            findings.add("fault", file, f"{module}.pre_quant_scale", cause, RECALIBRATE)
        elif algorithm == "NVFP4_SVD" and linear.low_rank is None:
            cause = "The low-rank branch is missing, and NVFP4_SVD needs it."
            findings.add(
                "fault", file, f"{module}.svdquant_lora_a", cause, "Export with ModelOpt 0.46 or later."
            )

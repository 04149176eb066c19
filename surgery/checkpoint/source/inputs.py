"""Decides which layers keep unquantized input, and reports those that have no static input scale."""

from collections.abc import Collection

from surgery.checkpoint.findings import Findings
from surgery.checkpoint.source.declared import WEIGHTS_ONLY
from surgery.checkpoint.source.spelling import Spelling, module_of
from surgery.checkpoint.source.transformer import Source

AT_RUN_TIME = "Its input is quantized with scales that are computed at run time."
CALIBRATION_PICKLE = "calib.pt"  # LightX2V's


def spare_marked_layers(source: Source, weight_only: Collection[str], findings: Findings) -> None:
    """`weight_only`: the formats whose uncalibrated layers the config leaves on unquantized input."""
    declared, marked = source.declared, set()
    for name, linear in source.packed.items():
        by_config = linear.format in weight_only or (declared and declared.algorithm_of(name) == WEIGHTS_ONLY)
        if linear.full_precision or (by_config and linear.input_scale is None):
            marked.add(name)
    source.ignored |= marked
    if marked:
        cause = f"It marks {len(marked)} of {len(source.packed)} quantized linears for unquantized input."
        remedy = "They keep their packed weights and multiply in 16 bits."
        findings.add("note", source.weights.files[0], None, cause, remedy)


def report_uncalibrated(source: Source, spelling: Spelling, findings: Findings) -> None:
    """A gap among the calibrated layers of a format suggests a lost tensor. No calibration is a choice."""
    linears = [linear for name, linear in source.packed.items() if name not in source.ignored]
    calibrated = {linear.format for linear in linears if linear.input_scale is not None}
    uncalibrated, file = 0, source.weights.files[0]
    for linear in (linear for linear in linears if linear.input_scale is None):
        if linear.dynamic_input or linear.format not in calibrated:
            uncalibrated += 1
            continue
        codes = linear.codes.tensor
        name = spelling.own_name(f"{module_of(codes.name)}.input_scale")
        findings.add("warning", codes.file, name, "The input scale is missing.", AT_RUN_TIME)
    if not uncalibrated:
        return
    cause = f"{uncalibrated} of {len(source.packed)} quantized linears have no calibrated input scale."
    findings.add("note", file, None, cause, "Their scales are computed at run time.")
    if (pickle := file.with_name(CALIBRATION_PICKLE)).exists():
        cause = "These input ranges are in a pickle file, which is never opened."
        findings.add("note", pickle, None, cause, "Scales that are computed at run time serve instead.")

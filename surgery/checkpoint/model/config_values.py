"""Config values that shape no tensor, so that only their type and range can show them to be wrong."""

import inspect
from pathlib import Path
from typing import Any

from surgery.checkpoint.files import signatures
from surgery.checkpoint.files.documents import brief
from surgery.checkpoint.findings import Findings

OWN_CONFIG = "Use the config that came with these weights."


def check_bookkeeping(config: dict[str, Any], file: Path | str, findings: Findings) -> None:
    """The entries that diffusers keeps for itself."""
    if not isinstance(version := config.get("_diffusers_version", ""), str):
        cause = f"`_diffusers_version` should be a string, found {brief(version)}."
        findings.add("fault", file, None, cause, "Remove the entry.")
    if (keys := config.get("_use_default_values", [])) != []:
        cause = f"`_use_default_values` is {brief(keys)}, and makes diffusers drop values of this config."
        findings.add("fault", file, None, cause, "Remove the entry.")


def check_arguments(model_class: type, config: dict[str, Any], file: Path | str) -> None:
    """A constructor stores many values without looking at them, and the first call then fails."""
    findings = Findings()
    for key, declared in inspect.signature(model_class).parameters.items():
        if key in config and (expected := _expectation(key, config[key], declared)):
            cause = f"`{key}` should be {expected}, found {brief(config[key])}."
            findings.add("fault", file, None, cause, OWN_CONFIG)
    findings.raise_faults()


def _expectation(key: str, value: Any, declared: inspect.Parameter) -> str:
    default = declared.default
    if isinstance(default, tuple | list) and default and all(type(item) is int for item in default):
        items = value if isinstance(value, list | tuple) else [value]
        fine = value is None or all(type(item) in (int, float) and item >= min(0, *default) for item in items)
        return "" if fine else "a list of sizes"
    annotated = signatures.parameter(str(declared.annotation), repr(default))
    if declared.annotation is declared.empty:
        annotated = signatures.parameter(type(default).__name__, repr(default))
    # diffusers' annotations are loose: a default may contradict one, `int` may mean any number,
    # and null often switches a part off.
    if not annotated.is_setting or (default is not declared.empty and annotated.expectation(default)):
        return ""
    words = set(key.split("_"))
    positive = bool(words & {"eps", "epsilon", "theta"})
    if value is None and (not positive or "None" in annotated.types):
        return ""
    types = annotated.types | ({"float"} if "int" in annotated.types else set())
    if expected := signatures.Parameter(types, False).expectation(value):
        return "" if types >= {"bool"} and value in (0, 1) else expected
    if type(value) not in (int, float):
        return ""
    if positive and "theta" not in words:
        return "" if 0 < value < 1 else "a number between 0 and 1"
    if positive:
        return "" if value > 0 else "a positive number"
    return "zero or more" if value < 0 and type(default) in (int, float) and default > 0 else ""

"""The `quantization_config` of compressed-tensors. The tensors say which layers are quantized."""

from pathlib import Path
from typing import Any

from surgery.checkpoint.files.documents import brief
from surgery.checkpoint.findings import fault
from surgery.checkpoint.source.kinds import USE_ANOTHER


def weight_only_formats(config: dict[str, Any], file: Path) -> set[str]:
    """The formats that some group uses with unquantized input. Schemes that are not read are refused."""
    if config.get("transform_config"):
        raise fault(
            file, None, "`transform_config` rotates the weights, which is not supported.", USE_ANOTHER
        )
    groups = config.get("config_groups") or {}
    if not isinstance(groups, dict):
        raise fault(file, None, f"`config_groups` should be a table, found {brief(groups)}.", "Correct it.")
    found = set()
    for name, group in groups.items():
        if not (isinstance(group, dict) and isinstance(weights := group.get("weights"), dict)):
            continue  # a preset's list of targets, or a group for activations alone
        kind, bits, size = (weights.get(key) for key in ("type", "num_bits", "group_size"))
        if (kind, bits, size) not in (("float", 4, 16), ("float", 8, None), ("float", 8, -1)):
            scheme = f"{brief(bits)}-bit {brief(kind)} weights" + f" in groups of {brief(size)}" * bool(size)
            raise fault(file, None, f"The group {brief(name)} has {scheme}, which are not read.", USE_ANOTHER)
        if not group.get("input_activations"):
            found.add("nvfp4" if bits == 4 else "fp8")
    return found

"""What a source says about its own quantization, in any of the spellings in use."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from surgery.checkpoint.files import limits
from surgery.checkpoint.files.documents import brief, parse_json
from surgery.checkpoint.files.tensors import Weights
from surgery.checkpoint.findings import UnsoundCheckpoint, fault

WEIGHTS_ONLY = "W4A16_NVFP4"  # also what ModelOpt calls a quantized embedding
ALGORITHMS = {**dict.fromkeys(("NVFP4", "NVFP4_AWQ", "NVFP4_SVD", WEIGHTS_ONLY), "nvfp4"), "FP8": "fp8"}
SUPPORTED = f"Use an NVFP4, FP8 or unquantized file. ModelOpt's {', '.join(ALGORITHMS)} are read."


@dataclass(frozen=True)
class Declared:
    """A ModelOpt `quantization_config`."""

    file: Path
    algorithm: str | None
    ignore: tuple[str, ...]
    layers: dict[str, str]  # the algorithm of each layer of a mixed model
    version: str  # ModelOpt's
    attention_enabled: bool
    swap_nibbles: bool
    scale_layout: str | None

    def algorithm_of(self, name: str) -> str | None:
        return self.layers.get(name, self.algorithm if self.algorithm in ALGORITHMS else None)

    @property
    def leaks_attention(self) -> bool:
        """Up to 0.44, ModelOpt wrote Q/K/V ranges even for quantizers that were switched off."""
        found = re.match(r"0\.([0-9]{1,4})\b", self.version)
        return bool(found and int(found[1]) <= 44) and not self.attention_enabled


@dataclass(frozen=True)
class Header:
    """The quantization metadata in the safetensors headers."""

    config: dict[str, Any] | None = None  # ModelOpt's, after post-processing
    flat: dict[str, Any] | None = None  # SGLang's
    layers: dict[str, Any] = field(default_factory=dict)  # ComfyUI's and BFL's; ModelOpt's on request
    plain_mark: bool = False  # the one entry that diffusers' BFL quantizer writes


def read_metadata(weights: Weights) -> Header:
    found = {}
    for key in ("quantization_config", "_quantization_metadata"):
        for file, metadata in weights.metadata.items():
            if key in metadata and key not in found:
                found[key] = parse_json(metadata[key], file, f"The header's {key}")
    extra = found.get("_quantization_metadata")
    plain_mark = any(entries.get("quantization") == "nvfp4" for entries in weights.metadata.values())
    if extra is None or "layers" not in extra:
        flat = None if extra and extra.keys() == {"format_version"} else extra  # ComfyUI's, with no list
        return Header(found.get("quantization_config"), flat, plain_mark=plain_mark)
    if not isinstance(extra["layers"], dict):
        raise fault(weights.files[0], None, "The header's list of layers is not a table.", SUPPORTED)
    return Header(found.get("quantization_config"), None, extra["layers"], plain_mark)


def read_declared(config: object, file: Path) -> Declared:
    def malformed(key: str, expected: str, value: object) -> UnsoundCheckpoint:
        remedy = "Only NVFP4's blocks of 16 are supported." if key == "group_size" else "Correct the entry."
        return fault(file, None, f"`{key}` should be {expected}, found {brief(value)}.", remedy)

    def table(key: str, value: object) -> dict[str, Any]:
        if value is not None and not isinstance(value, dict):
            raise malformed(key, "a table", value)
        return value or {}

    def algorithm_in(entry: dict[str, Any], also: tuple[str | None, ...] = ()) -> Any:
        name = entry.get("quant_algo") or entry.get("quant_type")
        name = name.upper() if isinstance(name, str) else name
        if name not in (*ALGORITHMS, *also):
            raise fault(file, None, f"The algorithm {brief(name)} is not supported.", SUPPORTED)
        if name != "FP8" and entry.get("group_size") not in (None, 16):
            raise malformed("group_size", "16", entry["group_size"])
        return name

    outer = table("quantization_config", config)
    entries = outer | table("quantization", outer.get("quantization"))
    method = entries.get("quant_method", "modelopt")
    if not isinstance(method, str) or not method.startswith("modelopt"):
        raise fault(file, None, f"The quant_method {brief(method)} is not supported.", SUPPORTED)
    algorithm = algorithm_in(entries, ("MIXED_PRECISION", None))
    for name, group in table("config_groups", entries.get("config_groups")).items():
        for role in ("weights", "input_activations"):
            scheme = table(role, table(name, group).get(role))
            if scheme.get("num_bits") == 4 and scheme.get("group_size", 16) != 16:
                raise malformed("group_size", "16", scheme["group_size"])
    ignore = entries.get("ignore", entries.get("exclude_modules"))
    ignore = [] if ignore is None else ignore
    if not isinstance(ignore, list) or not all(isinstance(p, str) and len(p) <= 512 for p in ignore):
        raise malformed("ignore", "a list of module names", ignore)
    if len(ignore) > limits.IGNORE_PATTERNS:
        raise malformed("ignore", f"within the limit of {limits.IGNORE_PATTERNS:,} patterns", len(ignore))
    scale_layout = entries.get("checkpoint_weight_scale_layout")
    if scale_layout not in (None, "linear", "swizzled"):
        raise malformed("checkpoint_weight_scale_layout", "linear or swizzled", scale_layout)
    layers = table("quantized_layers", entries.get("quantized_layers"))
    return Declared(
        file=file,
        algorithm=algorithm,
        ignore=tuple(ignore),
        layers={name: algorithm_in(table(name, entry)) for name, entry in layers.items()},
        version=str(table("producer", entries.get("producer")).get("version", ""))[:40],
        attention_enabled=bool(entries.get("kv_cache_scheme") or entries.get("kv_cache_quant_algo")),
        swap_nibbles=bool(entries.get("swap_weight_nibbles")),
        scale_layout=scale_layout,
    )

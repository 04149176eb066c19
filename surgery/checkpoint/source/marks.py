"""What a file says about single layers, beyond their tensors: ComfyUI's, torchao's and other marks."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from surgery.checkpoint.files.documents import parse_json
from surgery.checkpoint.files.tensors import Stored
from surgery.checkpoint.findings import fault
from surgery.checkpoint.source.declared import SUPPORTED, Header
from surgery.checkpoint.source.naming import PREFIXES
from surgery.checkpoint.source.spelling import FP8_MARKER, TORCHAO, Spelling, leaf_of

# The dtypes of the codes, by the names that files give their formats.
CODE_DTYPES = {
    "nvfp4": ("U8",),
    "NVFP4Tensor": ("U8",),
    "fp8": ("F8_E4M3",),
    "float8_e4m3fn": ("F8_E4M3",),
    "float8_e5m2": ("F8_E5M2",),
    "Float8Tensor": ("F8_E4M3", "F8_E5M2"),
}
_MARK_BYTES = 4096


@dataclass(frozen=True)
class Mark:
    format: str | None = None  # in the file's own words; None if it does not list the layer
    unquantized_input: bool = False
    dynamic_input: bool = False  # a static input scale, if there is one, is not meant to be used
    rotated: bool = False  # the codes are those of a rotated weight
    one_level: bool = False  # NVFP4 without a tensor scale
    swizzled: bool = False  # the block scales are said to be swizzled


class Marks:
    def __init__(
        self,
        tensors: dict[str, Stored],
        header: Header,
        metadata: dict[Path, dict[str, str]],
        spelling: Spelling,
    ) -> None:
        self._tensors = tensors
        self._layers = {_bare(name): entry for name, entry in header.layers.items()}
        self._torchao = metadata if spelling is TORCHAO else {}
        markers = (tensor for name, tensor in tensors.items() if leaf_of(name) == FP8_MARKER)
        # ComfyUI reads a marker of two elements as `full_precision_matrix_mult` on every layer.
        self._default = Mark(unquantized_input=any(math.prod(marker.shape) == 2 for marker in markers))

    def of(self, module: str) -> Mark:
        entries = []
        if tensor := self._tensors.get(f"{module}.comfy_quant"):
            if tensor.dtype != "U8":
                raise fault(tensor.file, tensor.name, f"Expected U8, found {tensor.dtype}.", SUPPORTED)
            text = tensor.read(0, _MARK_BYTES).tobytes()
            entries.append(parse_json(text, tensor.file, f"The tensor {tensor.name}"))
        if (entry := self._layers.get(_bare(module))) is not None:
            entries.append(entry if isinstance(entry, dict) else {"format": entry})
        if entries:
            return _comfyui(entries)
        for file, metadata in self._torchao.items():
            if (key := f"{module}.weight") in metadata:
                return _torchao(parse_json(metadata[key], file, f"The header's entry for {key}"))
        return self._default


def _bare(name: str) -> str:
    """A layer's name without its prefix, since tools change that of the tensors and leave the header."""
    return min(map(name.removesuffix(".weight").removeprefix, PREFIXES), key=len)


def _comfyui(entries: list[dict[str, Any]]) -> Mark:
    """A layer may be described both in a tensor and in the header. What either asks for holds."""
    return Mark(
        format=next((str(entry["format"]) for entry in entries if "format" in entry), "unnamed"),
        unquantized_input=any(entry.get("full_precision_matrix_mult") for entry in entries),
        rotated=any(entry.get("convrot") or _table(entry, "params").get("convrot") for entry in entries),
    )


def _torchao(entry: dict[str, Any]) -> Mark:
    data, parts = _table(entry, "_data"), entry.get("_tensor_data_names")
    inputs = _table(data, "act_quant_kwargs")
    return Mark(
        format=str(entry.get("_type")),
        unquantized_input=not inputs,
        dynamic_input=bool(_table(inputs, "_data").get("use_dynamic_per_tensor_scale")),
        one_level=isinstance(parts, list) and "per_tensor_scale" not in parts,
        swizzled=bool(data.get("is_swizzled_scales")),
    )


def _table(entry: dict[str, Any], key: str) -> dict[str, Any]:
    return value if isinstance(value := entry.get(key), dict) else {}

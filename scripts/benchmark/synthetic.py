"""Writes NVFP4 checkpoints of any size in the layout of ModelOpt's export, without ModelOpt."""

import functools
import json
import re
import struct
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from surgery import formats

from .models import Architecture, Case, build, step_inputs

NVFP4_RANGE = formats.E2M1_MAX * formats.E4M3_MAX
WEIGHTS = "diffusion_pytorch_model"
SHARD_BYTES = 10 * 10**9
DTYPES = {
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.uint8: "U8",
}

Named = Iterator[tuple[str, Tensor]]


def export(
    model: Any,
    architecture: Architecture,
    out: Path,
    *,
    attention: bool = True,
    input_scales: bool = True,
    shard_bytes: int = SHARD_BYTES,
) -> Path:
    """Max-calibrates a stock `model` on one small step and writes it quantized; `model` is unchanged."""
    amax = _calibrate(model, architecture)
    scales = _weight_scales(model, architecture)

    def tensors() -> Named:
        for key, tensor in model.state_dict().items():
            name = key.removesuffix(".weight")
            if name not in scales:
                yield key, tensor
                continue
            scale = scales[name]
            yield from _packed(name, *formats.quantize_nvfp4(tensor, scale), scale, amax[name].float())
        if attention:
            yield from ((key, amax[key]) for key in _attention_keys(model, architecture))

    def kept(named: Named) -> Named:
        return ((key, tensor) for key, tensor in named if input_scales or not key.endswith(".input_scale"))

    layout = kept(_layout(model, architecture, attention))
    return _write(model, architecture, out, layout, kept(tensors()), shard_bytes)


def round_weights(model: nn.Module, architecture: Architecture) -> None:
    """Gives a stock `model` the weights that its export decodes to."""
    for name, scale in _weight_scales(model, architecture).items():
        weight = model.get_parameter(f"{name}.weight")
        codes, block_scales = formats.quantize_nvfp4(weight, scale)
        weight.copy_(formats.decode_nvfp4(codes, formats.swizzle(block_scales)) * scale)


def export_quickly(
    architecture: Architecture, out: Path, *, attention: bool = True, shard_bytes: int = SHARD_BYTES
) -> Path:
    """A sound export that repeats a few random rows: written at the disk's speed, in little memory."""
    model = build(architecture, "meta")
    linears = _linears(model, architecture)
    rng = torch.Generator().manual_seed(0)
    scale, amax = torch.tensor(0.1 / NVFP4_RANGE), torch.tensor(6.0)

    @functools.cache
    def dense_rows(width: int) -> Tensor:
        return 0.02 * torch.randn(formats.TILE_ROWS, width, generator=rng)

    @functools.cache
    def packed_rows(width: int) -> tuple[Tensor, Tensor]:
        return formats.quantize_nvfp4(dense_rows(width), scale)

    def repeated(rows: Tensor, count: int) -> Tensor:
        return rows[torch.arange(count) % len(rows)]

    def tensors() -> Named:
        for key, like in model.state_dict().items():
            name, count = key.removesuffix(".weight"), len(like)
            if name in linears:
                codes, scales = packed_rows(like.shape[1])
                yield from _packed(name, repeated(codes, count), repeated(scales, count), scale, amax)
            elif like.ndim == 1:
                noise = 0.02 * torch.randn(count, generator=rng)
                yield key, (noise + key.endswith(".weight")).to(like.dtype)
            else:
                yield key, repeated(dense_rows(like[0].numel()).to(like.dtype), count).view(like.shape)
        if attention:
            yield from ((key, amax.bfloat16()) for key in _attention_keys(model, architecture))

    return _write(model, architecture, out, _layout(model, architecture, attention), tensors(), shard_bytes)


def unquantized(architecture: Architecture) -> Architecture:
    """The same model with every module spared, whose export is a plain BF16 folder."""
    return replace(architecture, spared=tuple(dict(build(architecture, "meta").named_children())))


def _linears(model: nn.Module, architecture: Architecture) -> dict[str, nn.Linear]:
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) and architecture.quantizes(name)
    }


def _attention_keys(model: nn.Module, architecture: Architecture) -> list[str]:
    names = [n for n, m in model.named_modules() if hasattr(m, "processor") and architecture.quantizes(n)]
    return [f"{name}.{part}_bmm_quantizer._amax" for name in names for part in "qkv"]


def _weight_scales(model: nn.Module, architecture: Architecture) -> dict[str, Tensor]:
    linears = _linears(model, architecture)
    largest: dict[str, Tensor] = {}
    for name, linear in linears.items():
        own = linear.weight.abs().max().float()
        largest[_scale_group(name)] = torch.maximum(own, largest.get(_scale_group(name), own))
    return {name: largest[_scale_group(name)] / NVFP4_RANGE for name in linears}


def _scale_group(name: str) -> str:
    """The exporter gives one weight scale to the projections that read the same input."""
    if name.endswith("attn2.to_q"):
        return name
    return re.sub(r"(to|add)_[qkv](_proj)?$", r"\1_qkv", name)


def _packed(name: str, codes: Tensor, scales: Tensor, weight_scale: Tensor, input_amax: Tensor) -> Named:
    yield f"{name}.weight", codes
    yield f"{name}.weight_scale", scales.view(torch.float8_e4m3fn)
    yield f"{name}.weight_scale_2", weight_scale
    yield f"{name}.input_scale", input_amax / NVFP4_RANGE


class _Observer(TorchFunctionMode):
    """Collects the largest magnitude of each linear's input, and of Q, K and V at the attention call."""

    def __init__(self) -> None:
        super().__init__()
        self.amax: dict[str, Tensor] = {}
        self.attention = ""

    def record(self, key: str, values: Tensor) -> None:
        found = values.abs().max()
        self.amax[key] = torch.maximum(found, self.amax.get(key, found))

    def enter(self, name: str, module: nn.Module, args: tuple[Tensor, ...]) -> None:
        if isinstance(module, nn.Linear):
            self.record(name, args[0])
        else:
            self.attention = name

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            given = dict(zip(("query", "key", "value"), args, strict=False)) | kwargs
            for part in ("query", "key", "value"):
                self.record(f"{self.attention}.{part[0]}_bmm_quantizer._amax", given[part])
        return func(*args, **kwargs)


@torch.no_grad()
def _calibrate(model: nn.Module, architecture: Architecture) -> dict[str, Tensor]:
    inputs = step_inputs(model, Case(architecture.family, 1, 16, 16, 256), seed=1000)
    observer = _Observer()
    with ExitStack() as hooks, observer:
        for name, module in model.named_modules():
            if isinstance(module, nn.Linear) or hasattr(module, "processor"):
                hooks.enter_context(module.register_forward_pre_hook(functools.partial(observer.enter, name)))
        model(**inputs)
    return observer.amax


def _quantization_config(model: nn.Module, architecture: Architecture) -> dict[str, Any]:
    quantized = _linears(model, architecture)
    ignore = []
    for name in sorted(architecture.spared):
        if not list(model.get_submodule(name).children()):
            ignore.append(name)
        else:
            ignore.append(f"{name}.*" if any(other.startswith(name) for other in quantized) else f"{name}*")
    nvfp4 = {"dynamic": False, "num_bits": 4, "type": "float", "group_size": formats.BLOCK}
    return {
        "config_groups": {"group_0": {"input_activations": nvfp4, "weights": nvfp4, "targets": ["Linear"]}},
        "ignore": ignore,
        "quant_algo": "NVFP4",
        "group_size": formats.BLOCK,
        "producer": {"name": "modelopt", "version": "0.49.0"},
        "quant_method": "modelopt",
    }


def _layout(model: Any, architecture: Architecture, attention: bool) -> Named:
    """Every tensor of the export, on the meta device."""
    linears = _linears(model, architecture)
    scalar = torch.empty((), device="meta")
    for key, tensor in model.state_dict().items():
        if (name := key.removesuffix(".weight")) in linears:
            rows, width = tensor.shape
            codes, scales = (
                scalar.new_empty(rows, width // n, dtype=torch.uint8) for n in (2, formats.BLOCK)
            )
            yield from _packed(name, codes, scales, scalar, scalar)
        else:
            yield key, tensor.to("meta")
    if attention:
        dtype = model.proj_out.bias.dtype
        yield from ((key, scalar.to(dtype)) for key in _attention_keys(model, architecture))


def _header(tensors: dict[str, Tensor]) -> tuple[bytes, dict[str, int]]:
    """A safetensors header and each tensor's place in the file. Wide types come first, for alignment."""
    entries: dict[str, Any] = {}
    end = 0
    for key, like in sorted(tensors.items(), key=lambda item: (-item[1].element_size(), item[0])):
        start, end = end, end + like.nbytes
        entries[key] = {"dtype": DTYPES[like.dtype], "shape": list(like.shape), "data_offsets": [start, end]}
    text = json.dumps({"__metadata__": {"format": "pt"}} | entries).encode()
    header = struct.pack("<Q", formats.round_up(len(text), 8)) + text.ljust(formats.round_up(len(text), 8))
    return header, {key: len(header) + entry["data_offsets"][0] for key, entry in entries.items()}


def _write(
    model: Any,
    architecture: Architecture,
    out: Path,
    layout: Named,
    tensors: Named,
    shard_bytes: int,
) -> Path:
    out.mkdir(parents=True, exist_ok=True)
    config = json.loads(model.to_json_string())
    if _linears(model, architecture):
        config["quantization_config"] = _quantization_config(model, architecture)
    (out / "config.json").write_text(json.dumps(config, indent=4))

    shards: dict[int, dict[str, Tensor]] = defaultdict(dict)
    index = filled = total = 0
    for key, like in layout:
        if filled and filled + like.nbytes > shard_bytes:
            index, filled = index + 1, 0
        shards[index][key] = like
        filled, total = filled + like.nbytes, total + like.nbytes

    with ExitStack() as files:
        places = {}
        for index, members in shards.items():
            number = f"-{index + 1:05d}-of-{len(shards):05d}" if len(shards) > 1 else ""
            file = files.enter_context((out / f"{WEIGHTS}{number}.safetensors").open("wb"))
            header, offsets = _header(members)
            file.write(header)
            places |= {key: (file, offset) for key, offset in offsets.items()}
        for key, tensor in tensors:
            file, offset = places[key]
            file.seek(offset)
            file.write(tensor.reshape(-1).view(torch.uint8).cpu().numpy().data)
    if len(shards) > 1:
        names = {key: Path(file.name).name for key, (file, _) in sorted(places.items())}
        listing = {"metadata": {"total_size": total}, "weight_map": names}
        (out / f"{WEIGHTS}.safetensors.index.json").write_text(json.dumps(listing, indent=2))
    return out

"""Runs a ModelOpt export in FP32 inside stock diffusers.

This is the oracle for the whole product, so it shares no code with `surgery`.
"""

import json
from unittest import mock

import diffusers
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch.utils._pytree import tree_map_only

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def round_nvfp4(x, tensor_scale):
    """Quantize blocks of 16 and decode them again. Ties go to the even code."""
    blocks = x.float().unflatten(-1, (-1, 16))
    wanted = blocks.abs().amax(-1, keepdim=True) / (6 * tensor_scale)
    scale = wanted.clamp(max=448).to(torch.float8_e4m3fn).float() * tensor_scale
    scaled = (blocks / torch.where(scale > 0, scale, 1.0)).clamp(-6, 6)
    spacing = torch.where(scaled.abs() < 2, 0.5, torch.where(scaled.abs() < 4, 1.0, 2.0))
    return ((scaled / spacing).round() * spacing * scale).flatten(-2).to(x.dtype)


def round_fp8(x, scale):
    return ((x.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale).to(x.dtype)


def decode_weight(tensors, rows, columns, swizzled):
    scales = tensors["weight_scale"].float()
    if "weight_scale_2" not in tensors:
        return tensors["weight"].float() * scales
    row, block = torch.arange(rows)[:, None], torch.arange(columns // 16)
    if swizzled:
        tile = row // 128 * (scales.shape[1] // 4) + block // 4
        scales = scales.flatten()[tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + block % 4]
    else:
        scales = scales[row, block]
    packed = tensors["weight"].long()
    values = E2M1[torch.stack([packed % 16, packed // 16], -1).flatten(-2)[:rows, :columns]]
    return values * (scales * tensors["weight_scale_2"]).repeat_interleave(16, 1)


class DecodedLinear(torch.nn.Module):
    def __init__(self, stock, tensors, swizzled):
        super().__init__()
        self.tensors, self.bias = tensors, stock.bias
        self.weight = decode_weight(tensors, *stock.weight.shape, swizzled)
        self.round = round_nvfp4 if "weight_scale_2" in tensors else round_fp8

    def forward(self, x):
        own = self.tensors
        if "pre_quant_scale" in own:
            x = x * own["pre_quant_scale"].float()
        y = F.linear(self.round(x, own["input_scale"].float()), self.weight, self.bias)
        if "svdquant_lora_a" in own:
            y = y + x @ own["svdquant_lora_a"].float().T @ own["svdquant_lora_b"].float().T
        return y


def widen(x):
    return x.float() if x.is_floating_point() else x


def read_export(folder):
    """The stock class with arbitrary weights, the export's tensors, and the file that each came from."""
    tensors, files = {}, {}
    for path in folder.glob("diffusion_pytorch_model*.safetensors"):
        shard = load_file(path)
        tensors |= shard
        files |= dict.fromkeys(shard, path)
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    return getattr(diffusers, config["_class_name"]).from_config(config).eval(), tensors, files


def tensors_below(name, tensors):
    return {key.removeprefix(f"{name}."): t for key, t in tensors.items() if key.startswith(f"{name}.")}


def decoded_model(folder):
    """The stock class, unchanged, with the decoded weights of an export whose scales are not swizzled."""
    model, tensors, _ = read_export(folder)
    for name, tensor in model.state_dict().items():
        if f"{name}_scale" in tensors:
            own = tensors_below(name.removesuffix(".weight"), tensors)
            assert "pre_quant_scale" not in own, f"{name} needs more than a weight"
            tensor.copy_(decode_weight(own, *tensor.shape, swizzled=False))
        else:
            tensor.copy_(tensors[name])
    return model.requires_grad_(False)


@torch.no_grad()
def read_back(folder, inputs, *, swizzled=False, fp8_attention=False):
    """The model that a transformer folder decodes to, and its output for `inputs`."""
    model, tensors, files = read_export(folder)
    for name, tensor in model.state_dict().items():
        if f"{name}_scale" not in tensors:
            tensor.copy_(tensors[name])

    amax = [None] * 3  # of the attention module that is running
    for name, module in list(model.named_modules()):
        own = tensors_below(name, tensors)
        if "weight_scale" in own:
            # ModelOpt does not swizzle a layer whose tensors fall into two shards.
            whole = len({files[f"{name}.{key}"] for key in own if key.startswith("weight")}) == 1
            model.set_submodule(name, DecodedLinear(module, own, swizzled and whole))
        elif fp8_attention and hasattr(module, "to_q"):

            def enter(*_, own=own):
                amax[:] = [own.get(f"{part}_bmm_quantizer._amax") for part in "qkv"]

            module.register_forward_pre_hook(enter)

    def attention(query, key, value, stock=F.scaled_dot_product_attention, **rest):
        pairs = zip((query, key, value), amax, strict=True)
        return stock(*(x if top is None else round_fp8(x, top.float() / 448) for x, top in pairs), **rest)

    with mock.patch.object(F, "scaled_dot_product_attention", attention):
        return model, model(**tree_map_only(torch.Tensor, widen, inputs), return_dict=False)[0]

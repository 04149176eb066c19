import json

import pytest
import torch
from safetensors.torch import load_file

from scripts.benchmark import models, synthetic
from surgery import formats


def read(folder):
    files = sorted(folder.glob("diffusion_pytorch_model*.safetensors"))
    tensors = {key: tensor for file in files for key, tensor in load_file(file).items()}
    config = json.loads((folder / "config.json").read_text())
    return tensors, {key: value for key, value in config.items() if not key.startswith("_")}


def equal_weight_scales(tensors):
    groups = {}
    for key, tensor in tensors.items():
        if key.endswith("weight_scale_2"):
            groups.setdefault((key.rsplit(".", 2)[0], tensor.item()), set()).add(key)
    return [group for group in groups.values() if len(group) > 1]


@pytest.mark.parametrize("quick", [False, True])
@pytest.mark.parametrize(
    ("name", "architecture"),
    [
        ("wan_small_fp8attn", models.tiny("wan")),
        ("flux_nvfp4_fp8attn", models.tiny("flux", num_attention_heads=2, num_layers=2, num_single_layers=2)),
    ],
)
def test_the_layout_is_modelopts(export, tmp_path, name, architecture, quick):
    if quick:
        synthetic.export_quickly(architecture, tmp_path, shard_bytes=500_000)
    else:
        synthetic.export(models.build(architecture), architecture, tmp_path)
    (ours, our_config), (real, real_config) = read(tmp_path), read(export(name))
    assert {key: (t.dtype, t.shape) for key, t in ours.items()} == {
        key: (t.dtype, t.shape) for key, t in real.items()
    }
    for config in (our_config, real_config):
        del config["quantization_config"]["producer"]["version"]
    assert our_config == real_config
    assert (tmp_path / "diffusion_pytorch_model.safetensors.index.json").exists() == quick
    shared = [group for group in equal_weight_scales(real) if any("k" in key.split(".")[-2] for key in group)]
    assert shared
    assert all(len({ours[key].item() for key in group if "attn" in key}) == 1 for group in shared)


def test_the_weights_decode_to_the_models(tmp_path):
    architecture = models.tiny("wan")
    model = models.build(architecture)
    tensors, _ = read(synthetic.export(model, architecture, tmp_path, shard_bytes=80_000))
    name = "blocks.1.ffn.net.0.proj"
    scales = formats.swizzle(tensors[f"{name}.weight_scale"].view(torch.uint8))
    decoded = formats.decode_nvfp4(tensors[f"{name}.weight"], scales) * tensors[f"{name}.weight_scale_2"]
    weight = model.get_submodule(name).weight.float()
    assert 0.05 < (decoded - weight).norm() / weight.norm() < 0.12
    assert torch.equal(tensors["blocks.0.ffn.net.2.weight"], model.blocks[0].ffn.net[2].weight)


def test_a_full_wan_expert_has_nvidias_ignore_list():
    architecture = models.wan()
    config = synthetic._quantization_config(models.build(architecture, "meta"), architecture)
    blocks = ["blocks.0*", "blocks.1.*", "blocks.2.*", "blocks.37*", "blocks.38*", "blocks.39*"]
    assert config["ignore"] == [*blocks, "condition_embedder*", "patch_embedding", "proj_out"]

from types import SimpleNamespace

import pytest
import torch

from scripts.benchmark import models, synthetic

FRAGILE = {"wan": "blocks.1.ffn.net.2", "flux": "transformer_blocks.0.ff.net.2"}


@pytest.fixture(scope="session", params=["wan", "flux"])
def planted(request, tmp_path_factory):
    """A BF16 model and its export. One layer has large weights that cancel, so rounding them does harm."""
    architecture, root = models.tiny(request.param), tmp_path_factory.mktemp("planted")
    model, fragile = models.build(architecture), FRAGILE[request.param]
    up, down = model.get_submodule(fragile.replace("net.2", "net.0.proj")), model.get_submodule(fragile)
    up.weight[1::2], up.bias[1::2] = up.weight[::2], up.bias[::2]
    large = 2 * torch.randn_like(down.weight[:, ::2])
    down.weight[:, ::2] += large
    down.weight[:, 1::2] -= large
    model.save_pretrained(root / "original")
    export = synthetic.export(model, architecture, root / "export")
    return SimpleNamespace(
        original=root / "original", export=export, fragile=fragile, architecture=architecture
    )

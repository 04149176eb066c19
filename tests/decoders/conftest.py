import pytest
import torch

from surgery.runtime import decoder


@pytest.fixture
def on_references(monkeypatch):
    """The CPU decodes as a GPU does, through the kernels' references."""
    monkeypatch.setattr(decoder, "DEVICES", ("cuda", "cpu"))


@pytest.fixture
def exactly(on_references, monkeypatch):
    """An FP32 VAE is decoded in FP32, so that only a mistake can set it apart from stock."""
    monkeypatch.setitem(decoder.PRECISIONS, torch.float32, (torch.float32,))

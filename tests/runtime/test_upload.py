"""Packed weights reach the device whole, through a buffer that is smaller than they are."""

import pytest
import torch

from surgery.runtime import quantizer, upload
from tests.runtime.models import ON_GPU, WAN, inputs_of, load, run


@pytest.fixture
def small_buffer(monkeypatch):
    def use():
        monkeypatch.setattr(upload, "BUFFER_BYTES", 1000)
        monkeypatch.setattr(upload, "SMALL_BYTES", 100)

    return use


def test_every_byte_arrives_and_floating_or_small_tensors_stay(device, small_buffer):
    small_buffer()
    values = torch.randint(256, (37, 129), generator=torch.Generator().manual_seed(0))
    packed = {"codes": values.byte(), "bits": values.int() << 20, "strided": values.short().t()}
    others = {"bias": values.float(), "scale": values[0, :8].int()}
    found = upload.upload(packed | others, torch.device(device))
    for name, tensor in packed.items():
        assert found[name].data_ptr() != tensor.data_ptr()
        torch.testing.assert_close(found[name], tensor.to(device), rtol=0, atol=0)
    assert all(found[name] is tensor for name, tensor in others.items())


@pytest.mark.gpu
def test_a_model_that_came_through_the_buffer_gives_the_same_bits(export, small_buffer, monkeypatch):
    inputs, moved = inputs_of(export(WAN), device="cuda", dtype=torch.bfloat16), {}
    expected = run(load(export(WAN), **ON_GPU), inputs)
    small_buffer()
    monkeypatch.setattr(
        quantizer, "upload", lambda *given: moved.update(upload.upload(*given)) or dict(moved)
    )
    assert torch.equal(run(load(export(WAN), **ON_GPU), inputs), expected)
    assert any(tensor.is_cuda for name, tensor in moved.items() if name.endswith(".codes"))

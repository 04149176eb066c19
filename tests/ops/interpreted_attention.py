"""The GPU tests of the Triton attention, on the CPU: as Ada, and as Ampere. See interpreter.py."""

import pytest
import torch

from tests.ops import interpreter, test_attention_portable

seed = test_attention_portable.seed


@pytest.fixture(autouse=True, params=[89, 80])
def pretend(request, monkeypatch):
    interpreter.install(monkeypatch, request.param)


@pytest.fixture
def device():
    return "cpu"


@pytest.fixture
def dtype():
    return torch.float16  # the interpreter cannot multiply BF16


TestTriton = interpreter.without_gpu(test_attention_portable.TestTriton)

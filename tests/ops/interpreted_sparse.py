"""The GPU tests of sparse attention's stages, on the CPU as Hopper, whose CUDA kernel is a model.

See interpreter.py.
"""

import pytest
import torch

from tests.ops import interpreter, sparse_model, test_attention_sparse_stages


@pytest.fixture(autouse=True)
def pretend(monkeypatch):
    interpreter.install(monkeypatch, 90)
    sparse_model.install(monkeypatch)
    # New memory holds NaNs, as E4M3 and as any float.
    new = test_attention_sparse_stages.sparse.Stages._new

    def poisoned(*arguments):
        (tensor := new(*arguments)).view(torch.uint8).fill_(0xFF)
        return tensor

    monkeypatch.setattr(test_attention_sparse_stages.sparse.Stages, "_new", poisoned)


@pytest.fixture
def device():
    return "cpu"


@pytest.fixture
def dtype():
    return torch.float16  # the interpreter cannot multiply BF16


TestStages = interpreter.without_gpu(test_attention_sparse_stages.TestStages)

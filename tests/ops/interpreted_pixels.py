"""The GPU tests of the decoders' kernels, on the CPU. See interpreter.py."""

import pytest
import torch

from surgery.ops import registry
from tests.ops import interpreter, test_pixels
from tests.ops.compare import moved


@pytest.fixture
def on_kernels(monkeypatch):
    interpreter.install(monkeypatch, 90)
    test_pixels.skip_the_cache(monkeypatch)

    def call(function, *arguments):
        with monkeypatch.context() as patches:
            patches.setattr(registry, "launches_directly", lambda x: True)
            return function(*moved(arguments, "cpu"))

    return call


@pytest.fixture
def dtype():
    return torch.float16


TestKernels = interpreter.without_gpu(test_pixels.TestKernels)

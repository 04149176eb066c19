"""What a user is told about a mode that is slow on their GPU, and about a model that does not fit it."""

import gc
import weakref

import diffusers
import pytest
import torch

import surgery
from surgery.engine import precision
from tests.runtime.models import ON_GPU, WAN, load
from tests.support.gpu import CAPABILITY


@pytest.mark.parametrize(
    ("option", "value", "slow"),
    [
        ("activations", "auto", []),
        ("activations", "nvfp4", [80, 89, 90]),
        ("activations", "bf16", [89, 90, 100, 103, 120]),
        ("attention", "bf16", []),
        ("attention", "int8", [103]),
    ],
)
def test_which_modes_are_slower_than_the_default(option, value, slow, monkeypatch):
    monkeypatch.setattr(precision, "_has_fast_int8", lambda capability: True)
    assert [gpu for gpu in (80, 89, 90, 100, 103, 120) if precision.why_slower(gpu, option, value)] == slow


def test_int8_on_a_b200_depends_on_what_triton_makes_of_it():
    triton = pytest.importorskip("surgery.ops.attention.triton")
    old_instruction = "mma.sync" in triton.compile_for(100, torch.bfloat16, 128, False, False)[-1].ptx
    assert ("slower instruction" in precision.why_slower(100, "attention", "int8")) == old_instruction


@pytest.mark.gpu
def test_a_slow_mode_warns_and_is_explained(export):
    if CAPABILITY >= 100:
        pytest.skip("NVFP4 is this GPU's default")
    model = load(export(WAN), **ON_GPU)
    assert "slower" not in surgery.explain(model)
    with pytest.warns(UserWarning, match="activations='nvfp4' is slower than the default"):
        surgery.configure(model, activations="nvfp4")
    assert "slower than the default: this GPU has no FP4" in surgery.explain(model)


@pytest.mark.parametrize("loader", ["load_transformer", "load_pipeline"])
def test_a_model_that_does_not_fit_names_the_offloading_and_is_let_go(sample, loader, monkeypatch):
    made = []

    def too_large(*args, **kwargs):
        loaded_so_far = torch.ones(1)
        made.append(weakref.ref(loaded_so_far))
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 1 GiB")

    monkeypatch.setattr(diffusers.FluxTransformer2DModel, "from_pretrained", too_large)
    with pytest.raises(
        surgery.SurgeryError, match=r"(?s)enable_model_cpu_offload.*group_offload.*1 GiB"
    ) as caught:
        getattr(surgery, loader)(sample, device="cpu")
    gc.collect()
    assert isinstance(caught.value, torch.OutOfMemoryError) and made[0]() is None

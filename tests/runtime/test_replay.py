"""Replayed launches give the very bytes that running the Python does, whatever changes in between."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from surgery.runtime.sites import FusedBlock

import surgery
from surgery.runtime import replay
from tests.runtime.models import inputs_of, load, lora_for, pipeline, run, stock_twin


@pytest.fixture(autouse=True)
def on_the_cpu_too(monkeypatch):
    monkeypatch.setattr(replay, "pays", lambda x: True)


class Subject:
    def __init__(self, folder, device, **options):
        options = dict(device=device, dtype=torch.bfloat16, activations="fp8", gemm="fixed") | options
        self.model, self.inputs = (
            load(folder, **options),
            inputs_of(folder, device=device, dtype=options["dtype"]),
        )
        self.inputs["hidden_states"] = self.inputs["hidden_states"].to(options["dtype"])
        self.blocks = [module for module in self.model.modules() if isinstance(module, FusedBlock)]

    def recorded(self):
        return [any(block.replayer.tapes.values()) for block in self.blocks]

    def check(self, calls=3):
        """Each call has new inputs at new addresses, and is compared with the same call unreplayed."""
        kept = []
        for _ in range(calls):
            inputs = self.inputs | {"hidden_states": torch.randn_like(self.inputs["hidden_states"])}
            kept.append((inputs, run(self.model, inputs)))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(replay, "pays", lambda x: False)
            for inputs, found in kept:
                assert torch.equal(found, run(self.model, inputs))


@pytest.mark.parametrize(
    "options",
    [
        {},
        dict(gemm="cublas", dtype=torch.float16),
        dict(gemm="triton", activations="nvfp4"),
        dict(attention="int8", attention_min_tokens=0, weights="expanded"),
    ],
    ids=str,
)
def test_replays_without_running_the_blocks_python(folder, device, options, monkeypatch):
    subject = Subject(folder, device, **options)
    subject.check(5)
    assert all(subject.recorded())
    assert f"{len(subject.blocks)} of {len(subject.blocks)} blocks recorded" in surgery.explain(subject.model)
    for block in subject.blocks:
        monkeypatch.setattr(type(block), "compute", lambda *_: pytest.fail("the block's Python ran"))
    run(subject.model, subject.inputs)


@pytest.mark.parametrize(
    "name", ["wan_i2v", "wan_ti2v", "wan_small_mixed", "flux_nvfp4_svdquant", "flux_nvfp4_fp8attn"]
)
def test_other_kinds_of_checkpoint(export, device, name):
    subject = Subject(
        export(name), device, attention="fp8" if "fp8attn" in name else "bf16", attention_min_tokens=0
    )
    subject.check(5)
    assert all(subject.recorded())


def test_follows_every_change_to_the_model(folder, device, monkeypatch):
    subject = Subject(folder, device)
    model, pipe, stock = subject.model, pipeline(subject.model), stock_twin(folder)
    norm = next(module for module in subject.blocks[0].modules() if isinstance(module, torch.nn.RMSNorm))
    attend = F.scaled_dot_product_attention
    changes = [
        lambda: pipe.load_lora_weights(lora_for(stock, 0.3, rank=8), adapter_name="a"),
        lambda: pipe.set_adapters("a", 0.5),
        lambda: pipe.load_lora_weights(lora_for(stock, 0.3, rank=8, seed=1), adapter_name="a", hotswap=True),
        lambda: pipe.disable_lora(),
        lambda: norm.weight.data.mul_(2),
        lambda: setattr(norm.weight, "data", norm.weight * 2),
        lambda: setattr(norm, "eps", 1.0),
        lambda: surgery.configure(model, activations="bf16"),
        lambda: monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *a, **k: 2 * attend(*a, **k)),
        lambda: norm.register_forward_hook(lambda module, args, out: 0 * out),
    ]
    for change in changes:
        subject.check(4)
        assert all(subject.recorded())
        before = run(model, subject.inputs)
        change()
        assert not torch.equal(run(model, subject.inputs), before)
    subject.check()
    assert subject.recorded() == [False] + [True] * (len(subject.blocks) - 1)


def test_a_global_hook_still_sees_every_call(folder):
    subject, calls = Subject(folder, "cpu"), []
    subject.check()
    with torch.nn.modules.module.register_module_forward_hook(lambda module, *_: calls.append(module)):
        run(subject.model, subject.inputs)
    assert any(isinstance(module, torch.nn.RMSNorm) for module in calls)


def test_the_option_turns_it_off(folder):
    subject = Subject(folder, "cpu", replay_launches=False)
    subject.check()
    assert not any(subject.recorded())


def test_a_copy_starts_afresh_and_tapes_hold_no_memory(folder):
    subject = Subject(folder, "cpu")
    subject.check()
    twin = copy.deepcopy(subject.model)
    assert torch.equal(run(twin, subject.inputs), run(subject.model, subject.inputs))
    weight = next(subject.blocks[0].parameters())
    storage, weight.data = weakref.ref(weight.untyped_storage()), weight.clone()
    gc.collect()
    assert storage() is None

"""Replayed launches give the very bytes that running the Python does, whatever changes in between."""

import contextlib
import copy
import gc
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F

import surgery
from surgery.engine import replay
from surgery.runtime.adopt import BoundBlock, binding_of
from surgery.runtime.fused import FusedBinding
from surgery.torch_private import outside_dispatch_modes
from tests.runtime.models import FLUX, WAN, error, inputs_of, load, lora_for, pipeline, run, stock_twin
from tests.support.gpu import USUAL_MODE


@pytest.fixture(autouse=True)
def on_the_cpu_too(monkeypatch):
    monkeypatch.setattr(replay, "pays", lambda x: True)


class Subject:
    def __init__(self, folder, device, **options):
        options = dict(device=device, dtype=torch.bfloat16, activations=USUAL_MODE, gemm="fixed") | options
        self.model, self.inputs = (
            load(folder, **options),
            inputs_of(folder, device=device, dtype=options["dtype"]),
        )
        self.inputs["hidden_states"] = self.inputs["hidden_states"].to(options["dtype"])
        self.blocks = [module for module in self.model.modules() if isinstance(module, BoundBlock)]

    def recorded(self):
        return [binding_of(block).recordings() > 0 for block in self.blocks]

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
    monkeypatch.setattr(FusedBinding, "compute", lambda *_: pytest.fail("the block's Python ran"))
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
        lambda: surgery.configure(model, activations="nvfp4"),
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


def swapped_for_a_copy(container, name):
    container[name] = copy.deepcopy(container[name])
    container[name].weight.data.neg_()


LORA_CHANGES = {
    "scaling": lambda layer: layer.scaling.update(a=3.0),
    "another table of scalings": lambda layer: setattr(layer, "scaling", {"a": 3.0}),
    "disabled": lambda layer: layer.enable_adapters(False),
    "none active": lambda layer: layer.set_adapter([]),
    "none active, in place": lambda layer: layer.active_adapter.clear(),
    "deleted": lambda layer: layer.lora_A.pop("a"),
    "a factor replaced": lambda layer: swapped_for_a_copy(layer.lora_B, "a"),
    "a factor hooked": lambda layer: layer.lora_A["a"].register_forward_hook(lambda m, args, y: -y),
    "a factor patched": lambda layer: setattr(layer.lora_dropout["a"], "forward", torch.neg),
    "a bias": lambda layer: setattr(layer.lora_B["a"], "bias", torch.nn.Parameter(layer.base_layer.bias + 1)),
    "dropout replaced": lambda layer: layer.lora_dropout.update({"a": torch.nn.Dropout(1.0)}),
}


@pytest.mark.parametrize("change", LORA_CHANGES)
def test_follows_a_change_to_one_wrapper(export, change):
    subject, stock = (
        Subject(export(FLUX), "cpu", dtype=torch.float32, activations="bf16"),
        stock_twin(export(FLUX)),
    )
    lora = lora_for(stock, 0.3, rank=8)
    for model in (subject.model, stock):
        pipeline(model).load_lora_weights(dict(lora), adapter_name="a")
    subject.check(4)
    before = run(subject.model, subject.inputs)
    assert all(subject.recorded())
    for model in (subject.model, stock):
        LORA_CHANGES[change](model.transformer_blocks[0].ff.net[2])
    expected = run(stock, subject.inputs)
    assert error(run(subject.model, subject.inputs), expected) < 0.2 * error(before, expected)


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


def test_a_copy_starts_afresh_and_recordings_hold_no_memory(folder):
    subject = Subject(folder, "cpu")
    subject.check()
    twin = copy.deepcopy(subject.model)
    assert torch.equal(run(twin, subject.inputs), run(subject.model, subject.inputs))
    weight = next(subject.blocks[0].parameters())
    storage, weight.data = weakref.ref(weight.untyped_storage()), weight.clone()
    gc.collect()
    assert storage() is None


def linear_by_pointer(x, weight, bias=None):
    """As a Triton kernel does it: PyTorch sees the result allocated, and never written."""
    out = x.new_empty(*x.shape[:-1], len(weight))
    with outside_dispatch_modes():
        out.copy_(torch._C._nn.linear(x, weight, bias))
    return out


@pytest.mark.parametrize("calls_before", [0, 4], ids=["from the start", "after recording"])
@pytest.mark.parametrize("place", ["the class", "the function"])
def test_a_kernel_that_no_recording_sees_is_not_dropped(export, device, monkeypatch, place, calls_before):
    subject = Subject(export(WAN), device)  # its first block is unquantized
    subject.check(calls_before)
    if place == "the class":
        monkeypatch.setattr(
            torch.nn.Linear, "forward", lambda m, x: 2 * linear_by_pointer(x, m.weight, m.bias)
        )
    else:
        monkeypatch.setattr(F, "linear", lambda *arguments: 2 * linear_by_pointer(*arguments))
    subject.check(5)
    assert subject.recorded()[0] == (
        place == "the function" and calls_before > 0
    )  # the one from before, now idle


@pytest.mark.parametrize("read", [torch.Tensor.item, torch.Tensor.tolist, lambda x: float(x.cpu().numpy())])
def test_a_value_read_on_the_host_is_not_baked_in(export, device, monkeypatch, read):
    subject, linear = Subject(export(WAN), device), F.linear
    monkeypatch.setattr(F, "linear", lambda x, *rest: linear(x, *rest) + read(x.float().flatten()[0]))
    subject.check(5)
    assert not subject.recorded()[0]


@pytest.mark.parametrize(
    ("path", "name", "value"),
    [("norm2", "eps", 10.0), ("attn.norm_q", "eps", 10.0), ("ff.net.0", "approximate", "none")],
)
def test_a_changed_attribute_takes_effect(export, path, name, value):
    subject = Subject(export(FLUX), "cpu", dtype=torch.float32, activations="bf16")
    subject.check()
    stock, before = stock_twin(export(FLUX)), run(subject.model, subject.inputs)
    for model in (subject.model, stock):
        setattr(model.transformer_blocks[0].get_submodule(path), name, value)
    expected = run(stock, subject.inputs)
    assert error(run(subject.model, subject.inputs), expected) < 0.2 * error(before, expected)


def test_sizes_and_options_that_take_turns_stay_recorded(export, device, monkeypatch):
    subject = Subject(export(WAN), device)
    text = subject.inputs["encoder_hidden_states"]

    def one_round():
        for tokens in range(4, 10):
            for mode in ("fp8", "bf16"):
                surgery.configure(subject.model, activations=mode)
                yield run(subject.model, subject.inputs | {"encoder_hidden_states": text[:, :tokens].clone()})

    first, _ = list(one_round()), list(one_round())
    assert [binding_of(block).recordings() for block in subject.blocks] == [12] * len(subject.blocks)
    monkeypatch.setattr(FusedBinding, "compute", lambda *_: pytest.fail("the block's Python ran"))
    assert all(map(torch.equal, one_round(), first))


def test_recordings_are_bounded_and_outlast_calls_that_come_once(export, monkeypatch):
    monkeypatch.setattr(replay, "MAX_RECORDINGS", 2)
    subject = Subject(export(WAN), "cpu")
    text, binding = subject.inputs["encoder_hidden_states"], binding_of(subject.blocks[1])
    for lengths, expected in (((1, 1), 1), ((2, 3, 4, 5), 1), ((6, 6, 7, 7, 8, 8), 2)):
        for tokens in lengths:
            run(subject.model, subject.inputs | {"encoder_hidden_states": text[:, :tokens].clone()})
        assert binding.recordings() == expected


@pytest.mark.gpu
def test_new_prompt_lengths_never_wait_for_the_gpu(export):
    subject = Subject(export(WAN), "cuda", gemm="auto")
    text = subject.inputs["encoder_hidden_states"].repeat(1, 8, 1)
    subject.check()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for tokens in range(1, 51):
            for _ in range(3):
                found = run(subject.model, subject.inputs | {"encoder_hidden_states": text[:, :tokens]})
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert found.isfinite().all()


@pytest.mark.parametrize("replay_launches", [True, False])
def test_threads_on_their_own_streams(export, device, replay_launches):
    subject = Subject(export(FLUX), device, replay_launches=replay_launches)
    calls = [subject.inputs | {"hidden_states": k * subject.inputs["hidden_states"]} for k in (1, -1, 0.5)]
    expected, found = [run(subject.model, call).cpu() for call in calls], {}

    def work(index):
        with torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else contextlib.nullcontext():
            found[index] = [y.cpu() for y in [run(subject.model, calls[index]) for _ in range(6)]]

    threads = [threading.Thread(target=work, args=(index,)) for index in range(len(calls))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert all(torch.equal(y, expected[index]) for index in range(len(calls)) for y in found[index])


def assign(model, name, values):
    owner, _, name = name.rpartition(".")
    setattr(model.get_submodule(owner), name, torch.nn.Parameter(values, requires_grad=False))


WRITES = {
    "load_state_dict": lambda model, name, values: model.load_state_dict({name: values}, strict=False),
    "assign=True": lambda model, name, values: model.load_state_dict({name: values}, False, assign=True),
    "in place": lambda model, name, values: model.get_parameter(name).copy_(values),
    "setattr": assign,
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("tensor", ["codes", "block_scales", "weight_scale_bits"])
def test_what_is_derived_from_a_weight_follows_it(export, device, write, tensor):
    """The resident expansion, and whether a merged layer's segments have one scale."""
    subject, name = Subject(export(WAN), device, weights="expanded"), f"blocks.1.attn1.to_qkv.{tensor}"
    layer = subject.model.blocks[1].attn1.to_qkv
    layer.weight_scale_bits.fill_(layer.weight_scale_bits[0])
    subject.check()
    assert layer.weights.uniform
    before, values = run(subject.model, subject.inputs), subject.model.get_parameter(name).detach().clone()
    if tensor == "weight_scale_bits":
        values[-1] += 1 << 23  # doubles it
    else:
        values = values.flip(0)
    WRITES[write](subject.model, name, values)
    found = run(subject.model, subject.inputs)

    twin = Subject(export(WAN), device).model
    for ours, theirs in zip(layer.named_parameters(), twin.blocks[1].attn1.to_qkv.parameters(), strict=False):
        theirs.data.copy_(ours[1])
    twin.blocks[1].attn1.to_qkv.weights.uniform = False
    assert torch.equal(found, run(twin, subject.inputs)) and not torch.equal(found, before)


def test_blocks_are_recorded_again_once_their_expansions_are_dropped(export, device):
    subject = Subject(export(WAN), device)
    for weights in ("packed", "expanded", "packed", "expanded"):
        surgery.configure(subject.model, weights=weights)
        subject.check(2)
        assert all(subject.recorded()), weights

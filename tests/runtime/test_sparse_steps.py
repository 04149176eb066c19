"""Dense steps are counted for each request, and every way of running a step heeds them."""

import contextlib
import copy
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import diffusers
import pytest
import torch
from diffusers.modular_pipelines.wan.modular_blocks_wan import WanCoreDenoiseStep
from torch._dynamo.testing import CompileCounterWithBackend
from tqdm import tqdm

import surgery
from surgery.engine import replay, steps
from surgery.runtime.adopt import BoundBlock, binding_of
from tests.runtime.models import error, pipeline, prompt
from tests.support import sparse
from tests.support.generic import TEXT, outputs
from tests.support.recorded_graphs import recorded_graphs

SIZES = {"wan": dict(height=128, width=128, num_frames=5), "flux": dict(height=128, width=256)}  # 128 tokens


@pytest.fixture(scope="module")
def models():
    return {name: sparse.build(name) for name in SIZES}


@pytest.fixture
def model(models):
    surgery.configure(models["wan"], dense_steps=2)
    return models["wan"]


def request(pipe, family="wan", **extra):
    return pipe(**prompt(family) | SIZES[family] | dict(num_inference_steps=4) | extra)[0]


@contextlib.contextmanager
def steps_taken(*models):
    """By thread, a letter for each call of the models: D if all its attention was dense, or else S."""
    taken = {}

    def note(*_):
        own = [call for call in calls if call.thread == threading.get_ident()]
        letters, seen = taken.get(threading.get_ident(), ""), counts.get(threading.get_ident(), 0)
        taken[threading.get_ident()] = letters + "DS"[any(call.sparsity for call in own[seen:])]
        counts[threading.get_ident()] = len(own)

    with sparse.attention_calls() as calls, contextlib.ExitStack() as hooks:
        counts = {}
        for model in models:
            hooks.enter_context(model.register_forward_hook(note))
        yield taken


def pattern(action, *models):
    with steps_taken(*models) as taken:
        action()
    return taken[threading.get_ident()]


@pytest.mark.parametrize(
    ("amount", "total", "dense"),
    [
        (0.2, 15, 3),
        (0.2, 4, 1),
        (0.2, 50, 10),
        (0.1, 30, 3),
        (0, 5, 0),
        (0.0, 5, 0),
        (1, 5, 1),
        (1.0, 5, 5),
        (9, 5, 5),
    ],
)
def test_a_share_is_rounded_up_and_a_count_is_a_count(amount, total, dense):
    counter, found = steps.dense_steps(amount), []
    for done in range(total):
        with steps.starting_at(steps.Step(done, total)):
            found.append(counter.now)
    assert found == [True] * dense + [False] * (total - dense) and not counter.now


def test_guidance_makes_two_calls_a_step(model, capsys):
    pipe = pipeline(model)
    assert pattern(lambda: request(pipe), model) == "DDDDSSSS"
    pipe.set_progress_bar_config(mininterval=0)
    assert pattern(lambda: request(pipe, guidance_scale=1), model) == "DDSS"
    assert "4/4" in capsys.readouterr().err
    assert pattern(lambda: outputs(model, sparse.inputs("wan")), model) == "S"


def test_the_second_expert_goes_on_with_the_count(model):
    second = copy.deepcopy(model)
    pipe = pipeline(model, transformer_2=second, boundary_ratio=0.95)
    assert pattern(lambda: request(pipe, guidance_scale=1), second) == "DSS"
    surgery.configure(pipe, dense_steps=0.2)
    assert pattern(lambda: request(pipe, guidance_scale=1), model, second) == "DSSS"


def test_pipelines_that_pass_no_step_index(models):
    model = models["flux"]
    surgery.configure(model, dense_steps=0.5)
    pipe = pipeline(model)
    assert pattern(lambda: request(pipe, "flux"), model) == "DDSS"

    vae = diffusers.AutoencoderKL(
        block_out_channels=(8,), latent_channels=16, norm_num_groups=2, shift_factor=0.0
    )
    from_image = diffusers.FluxImg2ImgPipeline(**pipe.components | dict(vae=vae))
    half = dict(image=torch.rand(1, 3, 16, 32), height=16, width=32, strength=0.5, num_inference_steps=8)
    assert pattern(lambda: request(from_image, "flux", **half), model) == "DDSS"


def test_guidance_in_one_batch():
    model = sparse.build("sd3", dense_steps=1)
    parts = dict.fromkeys(f"{part}{n}" for part in ("text_encoder", "tokenizer") for n in ("", "_2", "_3"))
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipe = diffusers.StableDiffusion3Pipeline(transformer=model, scheduler=scheduler, vae=None, **parts)
    text = dict(prompt_embeds=torch.randn(1, 8, 48), pooled_prompt_embeds=torch.randn(1, 32))
    text |= {f"negative_{name}": -x for name, x in text.items()}
    size = dict(height=128, width=256, num_inference_steps=3, output_type="latent")
    assert pattern(lambda: pipe(**text, **size), model) == "DSS"


def test_a_modular_pipeline(model):
    pipe = WanCoreDenoiseStep().init_pipeline()
    pipe.update_components(transformer=model, scheduler=pipeline(model).scheduler)
    arguments = prompt("wan") | SIZES["wan"] | dict(num_inference_steps=3)
    del arguments["output_type"]
    assert pattern(lambda: pipe(**arguments), model) == "DDDDSS"
    surgery.configure(pipe, dense_steps=1)
    assert pattern(lambda: pipe(**arguments), model) == "DDSSSS"


def test_other_loops(model):
    pipe, call = pipeline(model), sparse.inputs("wan")

    def over_the_bar():
        for _ in pipe.progress_bar(range(3)):
            outputs(model, call)
        outputs(model, call)

    def by_hand():
        for index in range(3):
            with model.cache_context("cond", step_index=index, num_inference_steps=3):
                outputs(model, call)

    assert pattern(over_the_bar, model) == "DDSS" and pattern(by_hand, model) == "DDS"
    with contextlib.suppress(KeyboardInterrupt):
        for _ in pipe.progress_bar(range(3)):
            raise KeyboardInterrupt
    assert steps.current() is None


def test_a_pipeline_that_hides_its_steps_is_told_so(models):
    pipe = pipeline(models["flux"])
    pipe.progress_bar = lambda total: tqdm(total=total, disable=True)
    with pytest.warns(UserWarning, match="dense_steps has no effect"):
        request(pipe, "flux", num_inference_steps=1)


@pytest.mark.parametrize("failure", [KeyboardInterrupt, torch.OutOfMemoryError, "interrupt"])
def test_a_request_that_ends_early_leaves_nothing_behind(model, failure):
    pipe, short = pipeline(model), dict(guidance_scale=1, num_inference_steps=3)
    expected = request(pipe, **short)

    def fail(*_):
        if failure != "interrupt":
            raise failure
        pipe._interrupt = True

    with model.blocks[1].register_forward_hook(fail), contextlib.suppress(KeyboardInterrupt, RuntimeError):
        request(pipe, **short)
    assert pattern(lambda: outputs(model, sparse.inputs("wan")), model) == "S"
    assert torch.equal(request(pipe, **short), expected)


def test_each_thread_has_its_own_steps(models):
    model = models["flux"]
    surgery.configure(model, dense_steps=0.5)
    turn = threading.Barrier(2, timeout=60)

    def run(count, meet=lambda: None):
        def after_step(pipe, index, timestep, tensors):
            if index < 2:
                meet()
            return tensors

        return request(pipeline(model), "flux", num_inference_steps=count, callback_on_step_end=after_step)

    alone = [run(2), run(6)]
    with steps_taken(model) as taken, ThreadPoolExecutor(2) as pool:
        together = list(pool.map(run, (2, 6), itertools.repeat(turn.wait)))
    assert sorted(taken.values()) == ["DDDSSS", "DS"] and all(map(torch.equal, together, alone))


def test_step_caches_and_offloading():
    model = sparse.build("wan", dense_steps=1)
    pipe, short = pipeline(model), dict(guidance_scale=1, num_inference_steps=3)
    expected = request(pipe, **short)
    model.enable_cache(diffusers.FirstBlockCacheConfig(threshold=0))
    assert pattern(lambda: request(pipe, **short), model) == "DSS"
    assert error(request(pipe, **short), expected) < 1e-5
    model.disable_cache()
    model.enable_group_offload(torch.device("cpu"), offload_type="block_level", num_blocks_per_group=1)
    assert torch.equal(request(pipe, **short), expected)


def both_kinds_of_step(model, call, count=2):
    """The results of `count` dense steps and as many sparse ones, each with another index."""
    results = []
    for done in range(2 * count):
        with steps.starting_at(steps.Step(done, 2 * count)):
            results.append(outputs(model, call))
    return results


def assert_equal_steps(found, expected):
    assert not torch.equal(expected[0], expected[-1]) and all(map(torch.equal, found, expected))


def with_more_text(call):
    """As many tokens in all, of which 64 more are text."""
    return call | dict(
        hidden_states=call["hidden_states"][:, 64:].contiguous(),
        encoder_hidden_states=call["hidden_states"][:, : TEXT + 64].contiguous(),
        img_ids=call["img_ids"][64:],
        txt_ids=call["img_ids"][: TEXT + 64] * 0,
    )


def test_recordings(device, monkeypatch):
    monkeypatch.setattr(replay, "pays", lambda x: True)
    model = sparse.build("flux", device, dense_steps=0.5, replay_launches=False)
    calls = [call := sparse.inputs("flux", device), with_more_text(call)]
    expected = [both_kinds_of_step(model, call, 1) for call in calls]
    surgery.configure(model, replay_launches=True)
    for call, (dense, pooled) in zip(calls, expected, strict=True):
        assert_equal_steps(both_kinds_of_step(model, call, 3), [dense] * 3 + [pooled] * 3)
    blocks = [module for module in model.modules() if isinstance(module, BoundBlock)]
    assert [binding_of(block).recordings() for block in blocks] == [2, 4, 4]


def test_a_joined_sequence_of_the_same_length_with_more_text(monkeypatch):
    """Its blocks' arguments look the same, so only the model's call shows that a recording does not fit."""
    monkeypatch.setattr(replay, "pays", lambda x: True)
    model, call = sparse.build("krea2"), sparse.inputs("krea2") | dict(encoder_attention_mask=None)
    longer = dict(
        hidden_states=call["hidden_states"][:, 64:], encoder_hidden_states=torch.randn(2, TEXT + 64, 2, 64)
    )
    for _ in range(3):
        outputs(model, call)
    assert sparse.spans(model, call | longer)[-1] == (TEXT + 64, TEXT + sparse.PICTURE)


@pytest.mark.parametrize(
    ("name", "device"),
    [("wan", "cpu"), ("chroma", "cpu")]
    + [pytest.param(name, "cuda", marks=pytest.mark.gpu) for name in ("wan", "sd3")],
)
def test_graphs(name, device):
    model, call = sparse.build(name, device, dense_steps=0.5), sparse.inputs(name, device)
    expected = both_kinds_of_step(model, call)
    with recorded_graphs() if device == "cpu" else contextlib.nullcontext():
        surgery.configure(model, cuda_graph=True)
        assert_equal_steps(both_kinds_of_step(model, call), expected)
        assert_equal_steps(both_kinds_of_step(model, call), expected)
    assert len(model.forward.graphs.steps) == 2


@pytest.mark.gpu
def test_a_forward_that_copies_from_the_host_is_not_captured_and_runs_afterwards():
    model, call = sparse.build("chroma", "cuda", dense_steps=0.5), sparse.inputs("chroma", "cuda")
    expected = both_kinds_of_step(model, call)
    surgery.configure(model, cuda_graph=True)
    with pytest.raises(surgery.KernelError, match="load with cuda_graph=False"):
        outputs(model, call)
    surgery.configure(model, cuda_graph=False)
    assert_equal_steps(both_kinds_of_step(model, call), expected)


@pytest.mark.parametrize(("name", "whole"), [("wan", False), ("chroma", True)])
def test_compiled_code_has_one_form_for_each_kind_of_step(name, whole):
    torch.compiler.reset()
    model, call = sparse.build(name, dense_steps=0.5), sparse.inputs(name)
    expected, counter = both_kinds_of_step(model, call), CompileCounterWithBackend("eager")
    (model.compile if whole else model.compile_repeated_blocks)(fullgraph=True, backend=counter)
    assert_equal_steps(both_kinds_of_step(model, call), expected)
    assert counter.frame_count == 2
    torch.compiler.reset()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["wan", "flux", "krea2", "minimax_h3"])
def test_no_step_waits_for_the_gpu(name):
    model, call = sparse.build(name, "cuda", dense_steps=0.5), sparse.inputs(name, "cuda")
    both_kinds_of_step(model, call, 3)
    torch.cuda.set_sync_debug_mode("error")
    try:
        both_kinds_of_step(model, call)
    finally:
        torch.cuda.set_sync_debug_mode("default")

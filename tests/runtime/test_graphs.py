"""A replayed step equals the step run kernel by kernel, whatever has happened to the model since."""

import contextlib
import copy
import inspect
import pickle

import accelerate
import pytest
import torch
from diffusers import FirstBlockCacheConfig

import surgery
from surgery.runtime import graphs
from tests.runtime.models import (
    FLUX,
    ON_GPU,
    WAN,
    generate,
    inputs_of,
    load,
    lora_for,
    pipeline,
    run,
    stock_twin,
)
from tests.support.recorded_graphs import recorded_graphs


@pytest.fixture
def options(device):
    with recorded_graphs() if device == "cpu" else contextlib.nullcontext():
        yield ON_GPU | {"device": device}


class Pair:
    """A model that replays and one that does not, treated alike."""

    def __init__(self, folder, options):
        self.graphed, self.plain = load(folder, **options, cuda_graph=True), load(folder, **options)
        self.inputs = inputs_of(folder, device=options["device"], dtype=torch.bfloat16)
        self.pipes = pipeline(self.graphed), pipeline(self.plain)

    def both(self, action):
        for pipe in self.pipes:
            action(pipe)

    def check(self, inputs=None, **extra):
        """Two calls with different values, so that at least the second is a replay. Returns its output."""
        inputs = inputs or self.inputs
        for sign in (-1, 1):
            given = inputs | {"hidden_states": sign * inputs["hidden_states"]}
            found = run(self.graphed, given, **extra)
            assert torch.equal(found, run(self.plain, given, **extra))
        assert captured(self.graphed)
        return found


def captured(model):
    return list(vars(model)["_graphed_forward"].captures.steps.values())


def with_text(inputs, tokens):
    shorter = {"encoder_hidden_states": inputs["encoder_hidden_states"][:, :tokens]}
    return inputs | shorter | ({"txt_ids": inputs["txt_ids"][:tokens]} if "txt_ids" in inputs else {})


def test_a_replay_runs_no_block_and_leaves_earlier_results_alone(folder, options, monkeypatch):
    pair = Pair(folder, options)
    first = pair.check()
    kept, other = first.clone(), pair.inputs | {"timestep": pair.inputs["timestep"] / 2}
    expected = run(pair.plain, other)
    monkeypatch.setattr(type(pair.graphed), "forward", lambda *args, **kwargs: pytest.fail("forward ran"))
    second = run(pair.graphed, other)
    assert torch.equal(second, expected)
    assert torch.equal(first, kept) and not torch.equal(first, second)


def test_the_cache_drops_the_least_recently_used_shape(export, options, monkeypatch):
    monkeypatch.setattr(graphs, "MAX_GRAPHS", 2)
    pair = Pair(export(WAN), options)
    for tokens in (8, 16, 8):
        pair.check(with_text(pair.inputs, tokens))
    eight = captured(pair.graphed)[-1]
    pair.check()
    assert len(captured(pair.graphed)) == 2 and captured(pair.graphed)[0] is eight
    for tokens in (8, 16):
        pair.check(with_text(pair.inputs, tokens))


def test_two_experts_with_guidance_at_two_resolutions(export, options):
    pipes = []
    for cuda_graph in (True, False):
        experts = [
            load(export("wan22_nvfp4"), name, **options, cuda_graph=cuda_graph)
            for name in ("transformer", "transformer_2")
        ]
        pipes.append(pipeline(experts[0], transformer_2=experts[1], boundary_ratio=0.875))
    for height in (64, 32, 64):
        assert torch.equal(*(generate(pipe, height=height, num_inference_steps=4) for pipe in pipes))
    assert [len(captured(model)) for model in (pipes[0].transformer, pipes[0].transformer_2)] == [2, 2]


def test_the_flux_pipeline(export, options):
    pair = Pair(export(FLUX), options)
    for width in (96, 64):
        assert torch.equal(*(generate(pipe, width=width) for pipe in pair.pipes))
    assert len(captured(pair.graphed)) == 2


def test_every_change_of_lora(folder, options):
    pair, stock = Pair(folder, options), stock_twin(folder)
    first, second, third = (lora_for(stock, 0.3, rank, seed) for seed, rank in enumerate((8, 8, 16)))
    outputs = [pair.check()]
    # Of the hot swaps, the first writes in place, and the second needs larger tensors.
    changes = [
        lambda pipe: pipe.load_lora_weights(dict(first), adapter_name="a"),
        lambda pipe: pipe.set_adapters(["a"], [0.5]),
        lambda pipe: pipe.load_lora_weights(dict(second), adapter_name="a", hotswap=True),
        lambda pipe: pipe.load_lora_weights(copy.deepcopy(third), adapter_name="a", hotswap=True),
        lambda pipe: pipe.load_lora_weights(dict(first), adapter_name="b"),
        lambda pipe: pipe.set_adapters(["a", "b"]),
        lambda pipe: pipe.disable_lora(),
        lambda pipe: pipe.enable_lora(),
        lambda pipe: pipe.delete_adapters("a"),
        lambda pipe: pipe.unload_lora_weights(),
    ]
    for change in changes:
        pair.both(change)
        outputs.append(pair.check())
        assert not torch.equal(outputs[-1], outputs[-2])
    assert torch.equal(outputs[-1], outputs[0])


def test_a_hot_swap_whose_scalings_stayed_on_the_cpu(export, options):
    pair, stock = Pair(export(WAN), options), stock_twin(export(WAN))
    pair.both(lambda pipe: pipe.to("cpu").enable_lora_hotswap(target_rank=8))
    pair.both(lambda pipe: pipe.load_lora_weights(lora_for(stock, 0.3, rank=8), adapter_name="a"))
    pair.both(lambda pipe: pipe.to(options["device"]))
    before, step = pair.check(), captured(pair.graphed)[0]
    pair.both(lambda pipe: pipe.transformer.blocks[1].ffn.net[2].scaling["a"].fill_(3))  # as a swap does
    assert not torch.equal(pair.check(), before) and captured(pair.graphed)[0] is not step


def test_a_scale_for_each_call_keeps_both_graphs(export, options):
    pair = Pair(export(WAN), options)
    pair.both(lambda pipe: pipe.load_lora_weights(lora_for(stock_twin(export(WAN)), 0.3, rank=8)))
    half, whole = (pair.check(attention_kwargs={"scale": scale}) for scale in (0.5, 1.0))
    before = captured(pair.graphed)
    assert torch.equal(pair.check(attention_kwargs={"scale": 0.5}), half) and not torch.equal(half, whole)
    assert captured(pair.graphed)[-1] is before[0]


def test_a_change_of_options_weights_or_attention_backend(export, options):
    pair = Pair(export(WAN), options)

    def replace_a_bias(pipe):
        out = pipe.transformer.proj_out
        out.bias = torch.nn.Parameter(out.bias + 1, requires_grad=False)

    pair.check()
    for change in (
        lambda pipe: surgery.configure(pipe.transformer, weights="expanded"),
        lambda pipe: surgery.configure(pipe.transformer, fuse=False),
        replace_a_bias,
        lambda pipe: pipe.transformer.set_attention_backend("_native_math"),
    ):
        before = captured(pair.graphed)[-1]
        pair.both(change)
        pair.check()
        assert all(step is not before for step in captured(pair.graphed))


def test_copies_replay_their_own_weights(export, options):
    pair = Pair(export(WAN), options)
    expected = pair.check()
    copies = copy.deepcopy(pair.graphed), pickle.loads(pickle.dumps(pair.graphed))
    pair.graphed.proj_out.bias.data += 1
    for model in copies:
        assert all(torch.equal(run(model, pair.inputs), expected) for _ in range(2))
        assert len(captured(model)) == 1


def test_inference_mode_and_the_output_class(export, options):
    pair = Pair(export(WAN), options)
    with torch.inference_mode():
        expected = pair.check()
    for _ in range(2):
        assert torch.equal(pair.graphed(**pair.inputs).sample, expected)


def test_an_argument_that_cannot_be_compared_is_refused(export, options):
    pair = Pair(export(WAN), options)
    with pytest.raises(surgery.OptionError, match="argument of type object"):
        run(pair.graphed, pair.inputs, attention_kwargs={"state": object()})


def test_switching_off_restores_the_stock_forward(export):
    model = load(export(WAN), cuda_graph=True)
    assert "hidden_states" in inspect.signature(model.forward).parameters
    assert "not on a GPU" in surgery.explain(model)
    surgery.configure(model, cuda_graph=False)
    assert "forward" not in vars(model) and "cuda_graph: off" in surgery.explain(model)


def test_freeing_the_weights_frees_the_graphs(export):
    model = load(export(WAN), cuda_graph=True)
    captures = vars(model)["_graphed_forward"].captures
    run(model, inputs_of(export(WAN)))
    captures.steps["a step"] = None
    model.to(torch.bfloat16)
    assert not captures.steps


def test_compiling_the_whole_model_takes_over(export):
    model, inputs = load(export(WAN), cuda_graph=True), inputs_of(export(WAN))
    torch.testing.assert_close(
        run(torch.compile(model, fullgraph=True, backend="eager"), inputs), run(model, inputs)
    )


CPU = torch.device("cpu")
OBSTACLES = [
    ("a step cache", lambda model: model.enable_cache(FirstBlockCacheConfig())),
    ("offloading", lambda model: model.enable_group_offload(CPU, CPU, num_blocks_per_group=1)),
    ("offloading", lambda model: accelerate.cpu_offload(model, CPU)),
    ("offloading", lambda model: accelerate.cpu_offload_with_hook(model, CPU)),
    ("a forward hook", lambda model: model.blocks[1].register_forward_hook(lambda *_: None)),
]


@pytest.mark.parametrize(("name", "add"), OBSTACLES)
def test_what_needs_python_in_every_step_is_refused(export, name, add):
    model, inputs = load(export(WAN), cuda_graph=True), inputs_of(export(WAN))
    expected = run(model, inputs)
    add(model)
    with model.cache_context("cond"):
        with pytest.raises(surgery.OptionError, match=f"cannot work with {name}"):
            run(model, inputs)
        assert name in graphs.status(model)
        surgery.configure(model, cuda_graph=False)
        torch.testing.assert_close(run(model, inputs), expected)
    with pytest.raises(surgery.OptionError, match=f"cannot work with {name}"):
        surgery.configure(model, cuda_graph=True)


def test_a_cache_that_comes_back_is_noticed(export):
    model, inputs = load(export(WAN), cuda_graph=True), inputs_of(export(WAN))
    for _ in range(2):
        model.enable_cache(FirstBlockCacheConfig())
        with model.cache_context("cond"), pytest.raises(surgery.OptionError, match="a step cache"):
            run(model, inputs)
        model.disable_cache()
        run(model, inputs)


@pytest.mark.gpu
def test_a_move_to_the_cpu_and_back(export):
    pair = Pair(export(WAN), ON_GPU)
    expected = pair.check()
    pair.graphed.to("cpu")
    assert not captured(pair.graphed)
    # Takes the places that the weights had.
    poison = [torch.full_like(parameter, 127) for parameter in pair.plain.parameters()]
    pair.graphed.to("cuda")
    assert torch.equal(pair.check(), expected) and poison


@pytest.mark.gpu
def test_a_replay_on_a_side_stream(export):
    pair = Pair(export(WAN), ON_GPU)
    expected, stream = pair.check(), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        found = run(pair.graphed, pair.inputs)
    stream.synchronize()
    assert torch.equal(found, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("attention", ["fp8", "int8"])
def test_eight_bit_attention_and_the_triton_gemm(export, attention):
    options = dict(attention=attention, attention_min_tokens=0, gemm="triton")
    Pair(export("flux_nvfp4_fp8attn"), ON_GPU | options).check()

"""A replayed step equals the step run kernel by kernel, whatever has happened to the model since."""

import contextlib
import copy
import functools
import gc
import inspect
import pickle
import weakref
from unittest import mock

import accelerate
import pytest
import torch
from diffusers import FirstBlockCacheConfig

import surgery
from surgery.engine import graphs
from surgery.runtime import graphed_forward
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
from tests.support import generic
from tests.support.gpu import USUAL_MODE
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
    return list(vars(model)["_graphed_forward"].graphs.steps.values())


def with_text(inputs, tokens):
    shorter = {"encoder_hidden_states": inputs["encoder_hidden_states"][:, :tokens]}
    return inputs | shorter | ({"txt_ids": inputs["txt_ids"][:tokens]} if "txt_ids" in inputs else {})


def test_a_replay_runs_no_block_and_leaves_earlier_results_alone(folder, options, monkeypatch):
    pair = Pair(folder, options)
    first = pair.check()
    kept, other = first.clone(), pair.inputs | {"timestep": pair.inputs["timestep"] / 2}
    expected = run(pair.plain, other)
    monkeypatch.setattr(
        graphed_forward.GraphedForward, "run", lambda *args, **kwargs: pytest.fail("forward ran")
    )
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


def test_a_change_of_weights_or_attention_backend(export, options):
    pair = Pair(export(WAN), options)

    def replace_a_bias(pipe):
        out = pipe.transformer.proj_out
        out.bias = torch.nn.Parameter(out.bias + 1, requires_grad=False)

    pair.check()
    for change in (
        lambda pipe: surgery.configure(pipe.transformer, weights="expanded"),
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
    captures = vars(model)["_graphed_forward"].graphs
    run(model, inputs_of(export(WAN)))
    captures.steps["a step"] = None
    model.to(torch.bfloat16)
    assert not captures.steps


def test_compiling_the_whole_model_takes_over(export):
    model, inputs = load(export(WAN), cuda_graph=True), inputs_of(export(WAN))
    torch.testing.assert_close(
        run(torch.compile(model, fullgraph=True, backend="eager"), inputs), run(model, inputs)
    )


def patch_forward(module):
    module.forward = functools.partial(module.forward)


class Wrapping(torch.nn.Module):
    def __init__(self, block):
        super().__init__()
        self.block = block

    def forward(self, *args, **kwargs):
        return self.block(*args, **kwargs)


CPU = torch.device("cpu")
OBSTACLES = [
    ("a step cache", lambda model: model.enable_cache(FirstBlockCacheConfig())),
    ("offloading", lambda model: model.enable_group_offload(CPU, CPU, num_blocks_per_group=1)),
    ("offloading", lambda model: accelerate.cpu_offload(model, CPU)),
    ("offloading", lambda model: accelerate.cpu_offload_with_hook(model, CPU)),
    ("a patched forward", lambda model: patch_forward(model.blocks[1])),
    ("a patched forward", lambda model: patch_forward(model.condition_embedder)),
    ("a replaced block", lambda model: model.blocks.__setitem__(1, Wrapping(model.blocks[1]))),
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
        assert name in graphed_forward.status(model)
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
@pytest.mark.parametrize("attention", ["fp8", "int8"])
def test_eight_bit_attention_and_the_triton_gemm(export, attention):
    options = dict(attention=attention, attention_min_tokens=0, gemm="triton")
    Pair(export("flux_nvfp4_fp8attn"), ON_GPU | options).check()


def test_a_patch_on_the_class_or_on_the_model_is_refused(export, options, monkeypatch):
    pair, model = Pair(export(WAN), options), load(export(WAN))
    pair.check()
    kind = type(pair.graphed.rope)
    stock = kind.forward
    monkeypatch.setattr(kind, "forward", functools.wraps(stock)(lambda *args: stock(*args)))
    with pytest.raises(surgery.OptionError, match=r"a patched forward \(on rope"):
        run(pair.graphed, pair.inputs)
    monkeypatch.undo()
    patch_forward(model)
    with pytest.raises(surgery.OptionError, match=r"a patched forward \(on the transformer"):
        surgery.configure(model, cuda_graph=True)


def test_blocks_that_a_cache_swaps_in_for_each_call_are_refused(export, options):
    """That is how cache-dit works."""
    pair = Pair(export(WAN), options)
    pair.check()
    model, cached = pair.graphed, torch.nn.ModuleList([Wrapping(pair.graphed.blocks[0])])
    with (
        mock.patch.dict(model._modules, blocks=cached),
        pytest.raises(surgery.OptionError, match="replaced block"),
    ):
        run(model, pair.inputs)
    pair.check()


def test_a_step_that_keeps_changing_an_attribute_is_refused(export, options):
    class Counting(torch.nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x * self.calls

    pair = Pair(export(WAN), options)
    pair.graphed.norm_out = Counting()
    with pytest.raises(surgery.OptionError, match="changes its modules' attributes"):
        run(pair.graphed, pair.inputs)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model.pos_embed, "theta", 100),
        lambda model: setattr(model.pos_embed, "axes_dim", model.pos_embed.axes_dim[::-1]),
        lambda model: setattr(model.time_text_embed.time_proj, "scale", 2),
        lambda model: setattr(model.transformer_blocks[0].norm2, "eps", 10.0),
        lambda model: model.single_transformer_blocks.pop(0),
    ],
    ids=["theta", "a list", "a nested module's", "a block's", "a block less"],
)
def test_a_changed_attribute_is_noticed(export, options, change):
    pair = Pair(export(FLUX), options)
    before = pair.check()
    pair.both(lambda pipe: change(pipe.transformer))
    assert not torch.equal(pair.check(), before)


def test_options_that_take_turns_keep_their_graphs(export, options):
    pair, rounds = Pair(export(WAN), options), []
    for _ in range(2):
        for activations, fuse in (("nvfp4", True), (USUAL_MODE, True), (USUAL_MODE, False)):
            for model in (pair.graphed, pair.plain):
                surgery.configure(model, activations=activations, fuse=fuse)
            pair.check()
        rounds.append(captured(pair.graphed))
    assert len(rounds[0]) == 3 and all(a is b for a, b in zip(*rounds, strict=True))


@pytest.mark.gpu
@pytest.mark.parametrize("then", ["drop the graphs", "replay here"])
def test_a_replay_that_is_pending_on_a_side_stream(export, then):
    pair = Pair(export(WAN), ON_GPU)
    expected, stream = pair.check(), torch.cuda.Stream()
    shapes = [(x.shape, x.dtype) for x in captured(pair.graphed)[0].inputs]
    other = pair.inputs | {"hidden_states": -pair.inputs["hidden_states"]}
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(2**30)
        found = run(pair.graphed, pair.inputs)
    if then == "replay here":
        run(pair.graphed, other)
        torch.cuda.current_stream().synchronize()
        assert stream.query()  # the two share their buffers, so the second has waited for the first
    else:
        surgery.configure(pair.graphed, cuda_graph=False)
        assert stream.query()
        # These take the places of the graph's inputs, which a pending step would overwrite.
        fresh = [torch.zeros(shape, dtype=dtype, device="cuda") for shape, dtype in shapes * 8]
        torch.cuda.synchronize()
        assert not any(x.any() for x in fresh)
    assert torch.equal(found, expected)


def test_a_tensor_that_stock_code_caches_outlives_the_cache(export, options):
    """Some models keep their RoPE tables in an `lru_cache`, which a replay does not refresh."""
    table = functools.cache(lambda device: torch.full((), 2.0, device=device))

    class Scaled(torch.nn.Module):
        def forward(self, x):
            return x * table(x.device)

    model = load(export("flux2_generic"), **options, cuda_graph=True)
    model.proj_out = torch.nn.Sequential(model.proj_out, Scaled())
    call = generic.inputs("flux2_generic", options["device"], torch.bfloat16)
    expected = generic.outputs(model, call)
    storage = weakref.ref(table(expected.device).untyped_storage())
    assert any(kept is storage() for kept in captured(model)[0].cached)
    table.cache_clear()
    gc.collect()
    assert storage() is not None and torch.equal(generic.outputs(model, call), expected)

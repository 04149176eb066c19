"""`optimize`, against a conversion of the same weights."""

import copy
import functools
import gc
import warnings
import weakref

import diffusers
import pytest
import torch
from diffusers.hooks import FirstBlockCacheConfig
from diffusers.models.transformers.transformer_flux import FluxAttnProcessor, FluxIPAdapterAttnProcessor

import surgery
from surgery import rounding
from surgery.checkpoint.check import check
from surgery.checkpoint.convert import convert
from surgery.runtime.loaded import is_loaded, loaded
from tests.checkpoint.editing import load_config, load_tensors
from tests.runtime.models import generate, lora_for, pipeline, run
from tests.support import generic, tiny
from tests.support.pipelines import ForwardPipeline, chroma_pipeline, generic_model

SPECS = {"wan": tiny.wan(0, heads=1, layers=4, ffn=80), "flux": tiny.flux(0, heads=1, double=1, single=1)}
FORMATS = ("fp8", "nvfp4")
SPARED = {"wan": "*.attn2.to_k", "flux": ["*.0.norm1", "single*.attn.to_k"]}
ZEROED = {"wan": "blocks.3.ffn.net.2", "flux": "transformer_blocks.0.ff.net.2"}


@functools.cache
def original(name, seed=0):
    return tiny.build_model(SPECS[name], seed) if name in SPECS else generic_model(name)


def fresh(name="flux", device="cpu", seed=0):
    model = copy.deepcopy(original(name, seed))
    return model.cuda() if device == "cuda" else model


def dtype_of(name):
    return getattr(torch, generic.MODELS[name].dtype)


def output(model, name="flux"):
    if name not in SPECS:
        return generic.outputs(model, generic.inputs(name, model.device, dtype_of(name)))
    return run(model, {key: x.to(model.device) for key, x in tiny.make_inputs(SPECS[name], 0).items()})


def converted(stock, folder, **request):
    stock.save_pretrained(folder / "stock")
    convert(folder / "stock", folder / "converted", **request)
    return folder / "converted"


def assert_same_checkpoint(first, second):
    torch.testing.assert_close(load_tensors(first), load_tensors(second), rtol=0, atol=0)
    assert load_config(first)["quantization_config"] == load_config(second)["quantization_config"]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("name", SPECS)
def test_it_gives_what_convert_gives(name, format, device, tmp_path, monkeypatch):
    monkeypatch.setattr("surgery.runtime.repacking._BAND", {device: 10_000})
    model, ignore = fresh(name), SPARED[name]
    model.get_submodule(ZEROED[name]).weight.data.zero_()
    folder = converted(model, tmp_path, format=format, ignore=ignore)
    options = dict(activations="fp8", gemm="fixed")
    assert surgery.optimize(model.to(device), format, ignore=ignore, **options) is model
    reference = surgery.load_transformer(folder, device=device, **options)
    assert torch.equal(output(model, name), output(reference, name))
    assert surgery.explain(model) == surgery.explain(reference)
    assert not any(parameter.requires_grad for parameter in model.parameters())
    model.save_pretrained(tmp_path / "saved")
    assert check(tmp_path / "saved").findings == ()
    assert_same_checkpoint(tmp_path / "saved", folder)


@pytest.mark.parametrize("name", generic.GENERIC)
def test_it_serves_any_class(name, tmp_path):
    model, format = fresh(name), FORMATS[generic.GENERIC.index(name) % 2]
    folder = converted(model, tmp_path, format=format)
    surgery.optimize(model, format).save_pretrained(tmp_path / "saved")
    assert_same_checkpoint(tmp_path / "saved", folder)
    reference = surgery.load_transformer(tmp_path / "saved", device="cpu", dtype=dtype_of(name))
    assert torch.equal(output(model, name), output(reference, name))


@pytest.mark.parametrize(
    ("name", "format"),
    [("flux2_dev", "nvfp4"), ("krea2", "nvfp4"), ("minimax_h3", "fp8"), ("wan_vace", "fp8")],
)
def test_split_unequal_and_interleaved_rows_are_packed_as_convert_packs_them(name, format, tmp_path):
    model = fresh(name)
    folder = converted(model, tmp_path, format=format)
    surgery.optimize(model, format).save_pretrained(tmp_path / "saved")
    assert_same_checkpoint(tmp_path / "saved", folder)


def test_a_config_that_its_recipe_does_not_describe_gets_a_warning():
    with pytest.warns(UserWarning, match="does not describe .* generic level"):
        assert "level: generic" in surgery.explain(surgery.optimize(fresh("flux2_generic")))


def test_a_pipeline_with_two_experts_is_saved_and_loaded(device, tmp_path):
    experts = [fresh("wan", device, seed) for seed in (0, 1)]
    pipe = pipeline(experts[0], transformer_2=experts[1], boundary_ratio=0.9)
    assert surgery.optimize(pipe, ignore="transformer_2.blocks.0", gemm="fixed") is pipe
    assert [len(loaded(expert).plan.layers) for expert in experts] == [28, 21]
    pipe.save_pretrained(tmp_path)
    assert check(tmp_path).ok
    again = surgery.load_pipeline(tmp_path, device=device, gemm="fixed")
    assert torch.equal(generate(pipe), generate(again))


def test_an_embedders_own_blocks_and_other_components_are_spared():
    pipe = chroma_pipeline()
    vae = copy.deepcopy(pipe.vae.state_dict())
    surgery.optimize(pipe)
    stacks = {layer.name.partition(".")[0] for layer in loaded(pipe.transformer).plan.layers}
    assert stacks == {"transformer_blocks", "single_transformer_blocks"}
    assert surgery.optimize(pipe.vae) is pipe.vae
    torch.testing.assert_close(pipe.vae.state_dict(), vae, rtol=0, atol=0)


def test_a_controlnet_may_share_parts_with_the_transformer():
    pipe = ForwardPipeline(fresh(), fresh("flux_controlnet"))
    pipe.controlnet.lent = pipe.transformer.time_text_embed
    surgery.optimize(pipe)
    assert is_loaded(pipe.controlnet) and torch.equal(
        output(pipe.transformer), output(surgery.optimize(fresh()))
    )


def test_packed_parts_keep_their_weights_and_take_the_options():
    pipe = pipeline(surgery.optimize(fresh("wan"), "nvfp4", fuse=False), transformer_2=fresh("wan"))
    codes = pipe.transformer.blocks[3].attn1.to_qkv.codes
    surgery.optimize(pipe, activations="fp8")
    first, second = loaded(pipe.transformer), loaded(pipe.transformer_2)
    assert pipe.transformer.blocks[3].attn1.to_qkv.codes is codes and second.plan.layers[0].format == "fp8"
    assert (first.options.activations, first.options.fuse) == ("fp8", False) and second.options.fuse


def test_each_dense_weight_is_freed_before_the_next_layer(monkeypatch):
    model, alive, to_fp8 = fresh("wan"), [], rounding.to_fp8
    pipeline(model).load_lora_weights(lora_for(model))
    names = [f"blocks.{index}.ffn.net.2.base_layer.weight" for index in range(4)]
    storages = [weakref.ref(model.get_parameter(name).untyped_storage()) for name in names]

    def counting(*args):
        alive.append(sum(storage() is not None for storage in storages))
        return to_fp8(*args)

    monkeypatch.setattr(rounding, "to_fp8", counting)
    gc.disable()
    try:
        surgery.optimize(model)
    finally:
        gc.enable()
    assert {4, 3, 2, 1} <= set(alive) and not any(storage() for storage in storages)


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
def test_the_host_waits_as_often_for_any_number_of_layers(format):
    def waits(**request):
        model = fresh("flux", "cuda")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                surgery.optimize(model, format, **request)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("called a synchronizing" in str(warning.message) for warning in caught)

    waits()  # the kernels' self-test
    assert 0 < waits() == waits(ignore="transformer_blocks")


@pytest.mark.parametrize("name", SPECS)
def test_a_lora_works_as_if_it_were_loaded_afterwards(name, device, tmp_path):
    before, after = (
        pipeline(fresh(name, device)),
        pipeline(surgery.optimize(fresh(name, device), gemm="fixed")),
    )
    plain, lora = output(after.transformer, name), lora_for(original(name), 0.3)
    for pipe in (before, after):
        pipe.load_lora_weights(dict(lora), adapter_name="style")
        pipe.set_adapters("style", 0.5)
    surgery.optimize(before, gemm="fixed")
    assert torch.equal(output(before.transformer, name), output(after.transformer, name))
    assert not torch.equal(output(before.transformer, name), plain)
    before.unload_lora_weights()
    assert torch.equal(output(before.transformer, name), plain)
    before.save_pretrained(tmp_path)
    assert check(tmp_path).ok


def test_a_processor_and_hooks_outside_the_linears_keep_working():
    calls = []

    class Counting(FluxAttnProcessor):
        def __call__(self, attn, hidden_states, encoder_hidden_states, attention_mask, image_rotary_emb):
            calls.append("processor")
            return super().__call__(attn, hidden_states, encoder_hidden_states, None, image_rotary_emb)

    def prepare(model):
        model.transformer_blocks[0].attn.set_processor(Counting())
        model.single_transformer_blocks[0].act_mlp.register_forward_hook(lambda *_: calls.append("hook"))
        return model

    assert torch.equal(output(surgery.optimize(prepare(fresh()))), output(prepare(surgery.optimize(fresh()))))
    assert calls == ["processor", "hook"] * 2


def test_a_removed_step_cache_leaves_the_blocks_fused():
    model = fresh("wan")
    model.enable_cache(FirstBlockCacheConfig())
    model.disable_cache()
    with torch.inference_mode():
        surgery.optimize(model)
    assert torch.equal(output(model, "wan"), output(surgery.optimize(fresh("wan")), "wan"))
    assert not any(parameter.is_inference() for parameter in model.parameters())


def test_model_offloading_may_come_first(device):
    pipe = pipeline(fresh())
    pipe.enable_model_cpu_offload(device=device)
    surgery.optimize(pipe, gemm="fixed")
    assert all(parameter.is_cpu for parameter in pipe.transformer.parameters())
    assert torch.equal(
        generate(pipe), generate(surgery.optimize(pipeline(fresh(device=device)), gemm="fixed"))
    )


def fuse_a_lora(pipe):
    pipe.load_lora_weights(lora_for(pipe.transformer))
    pipe.fuse_lora()


def spoil_under_a_lora(pipe):
    pipe.transformer.single_transformer_blocks[0].attn.to_v.weight.data[3, 5] = torch.nan
    pipe.load_lora_weights(lora_for(original("flux")))


def block(pipe):
    return pipe.transformer.transformer_blocks[0]


REFUSED = {
    "fused into": fuse_a_lora,
    r"single_transformer_blocks\.0\.attn\.to_v\.weight has a value that is NaN": spoil_under_a_lora,
    r"proj_out\.bias has a value": lambda pipe: pipe.transformer.proj_out.bias.data.fill_(-torch.inf),
    "is offloaded": lambda pipe: pipe.enable_sequential_cpu_offload(device="cpu"),
    "group_offloading": lambda pipe: pipe.transformer.enable_group_offload("cpu", num_blocks_per_group=1),
    "fbc_": lambda pipe: pipe.transformer.enable_cache(FirstBlockCacheConfig()),
    "layerwise_casting": lambda pipe: pipe.transformer.enable_layerwise_casting(torch.float8_e4m3fn),
    "blocks.0 is compiled": lambda pipe: pipe.transformer.compile_repeated_blocks(),
    "Model is compiled": lambda pipe: setattr(pipe, "transformer", torch.compile(pipe.transformer)),
    "has gained 'to_added_qkv'": lambda pipe: pipe.transformer.fuse_qkv_projections(),
    "has gained 'processor'": lambda pipe: block(pipe).attn.set_processor(FluxIPAdapterAttnProcessor(128, 8)),
    "replaced by a Identity": lambda pipe: setattr(block(pipe), "norm2", torch.nn.Identity()),
    "norm2 has another eps": lambda pipe: setattr(block(pipe).norm2, "eps", 0.1),
    "forward hook": lambda pipe: block(pipe).attn.to_q.register_forward_hook(print),
    "patched forward": lambda pipe: setattr(block(pipe), "forward", print),
    "one dtype": lambda pipe: block(pipe).ff.float(),
    "float8_e4m3fn": lambda pipe: block(pipe).ff.to(torch.float8_e4m3fn),
    "is on meta": lambda pipe: block(pipe).ff.to("meta"),
}


def assert_refused(pipe, message, **request):
    def state():
        models = [part for part in vars(pipe).values() if isinstance(part, torch.nn.Module)]
        modules = [(name, module, type(module)) for model in models for name, module in model.named_modules()]
        return modules, [id(parameter) for model in models for parameter in model.parameters()]

    before = state()
    with pytest.raises(surgery.SurgeryError, match=message):
        surgery.optimize(pipe, **request)
    assert state() == before


@pytest.mark.parametrize("message", REFUSED)
def test_a_changed_model_is_refused_and_left_as_it_was(message):
    REFUSED[message](pipe := pipeline(fresh()))
    assert_refused(pipe, message)


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("fp8 or nvfp4", dict(format="int8")),
        ("Did you mean 'activations'", dict(activation="fp8")),
        ("static Q/K/V scales", dict(attention="fp8")),
        ("matches none", dict(attention_exempt="blocks.9")),
        ("matches no unquantized linear", dict(ignore="blocks.9")),
        ("nothing to quantize", dict(ignore="*")),
        ("cuda_graph", dict(cuda_graph=True)),
    ],
)
def test_a_bad_option_changes_nothing(message, options):
    block(pipe := pipeline(fresh())).register_forward_hook(lambda *_: None)
    assert_refused(pipe, message, **options)


def test_a_fault_in_the_second_expert_spares_the_first():
    pipe = pipeline(fresh("wan"), transformer_2=fresh("wan"))
    pipe.transformer_2.blocks[2].ffn.net[2].weight.data[0, 0] = torch.inf
    assert_refused(pipe, r"transformer_2\.blocks\.2\.ffn\.net\.2\.weight")


def test_other_things_are_refused():
    class Custom(diffusers.WanTransformer3DModel):
        pass

    with torch.device("meta"):
        custom, unet = Custom(num_layers=1), diffusers.UNet2DModel()
    for thing, message in (
        (custom, "not a class of"),
        (unet, "not a transformer"),
        ("a/b", "no transformer"),
    ):
        with pytest.raises(surgery.OptionError, match=message):
            surgery.optimize(thing)


def test_configure_takes_a_pipeline_whole_or_not_at_all():
    pipe = pipeline(fresh("wan"), transformer_2=fresh("wan"))
    with pytest.raises(surgery.OptionError, match="WanPipeline is not"):
        surgery.configure(pipe, fuse=False)
    surgery.configure(surgery.optimize(pipe), activations="fp8")
    pipe.transformer_2.blocks[0].register_forward_hook(lambda *_: None)
    with pytest.raises(surgery.OptionError, match="forward hook"):
        surgery.configure(pipe, activations="bf16", cuda_graph=True)
    for expert in (pipe.transformer, pipe.transformer_2):
        assert loaded(expert).options.activations == "fp8" and "forward" not in vars(expert)

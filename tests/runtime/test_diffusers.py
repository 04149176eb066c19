"""The rest of diffusers, against the stock model with the same decoded weights."""

import copy
import gc
import pickle
import weakref

import diffusers
import pytest
import torch
from diffusers.hooks import LayerSkipConfig, apply_layer_skip
from torch.utils._pytree import tree_map_only

import surgery
from surgery.checkpoint.check import check
from tests.runtime.models import (
    FLUX,
    WAN,
    assert_same,
    error,
    generate,
    inputs_of,
    load,
    lora_for,
    pipeline,
    prompt,
    run,
    stock_twin,
)
from tests.support import pipelines


@pytest.mark.parametrize("batch", [1, 3])
def test_text_to_image_and_video(twins, batch):
    assert_same(generate(pipeline(twins.ours), batch), generate(pipeline(twins.stock), batch))


def test_samples_of_a_batch_stay_apart(twins):
    """In `nvfp4` mode one tile of block scales holds rows of several samples."""
    surgery.configure(twins.ours, activations="nvfp4", attention="int8")
    ids = {name: x for name, x in twins.inputs.items() if name.endswith("_ids")}
    first = {name: x for name, x in twins.inputs.items() if name not in ids}
    second = {name: x / 2 for name, x in first.items()}
    both = run(twins.ours, {name: torch.cat([first[name], second[name]]) for name in first} | ids)
    assert error(both, torch.cat([run(twins.ours, part | ids) for part in (first, second)])) < 5e-3


def test_image_to_image(export):
    parts, results = pipelines.flux_pipeline().components, []
    image = torch.rand(1, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    for model in (load(export(FLUX)), stock_twin(export(FLUX))):
        pipe = diffusers.FluxImg2ImgPipeline(**parts | dict(transformer=model, vae=parts["vae"].float()))
        results.append(pipe(image=image, strength=0.7, **prompt("flux") | dict(height=16, width=16))[0])
    assert_same(*results)


def test_image_to_video(export):
    parts, folder, results = pipelines.wan_pipeline(2, image_to_video=True).components, export("wan_i2v"), []
    stock, rng = stock_twin(folder), torch.Generator().manual_seed(0)
    image, text = torch.rand(1, 3, 32, 32, generator=rng), torch.randn(1, 512, 64, generator=rng)
    features = torch.randn(1, 17, stock.config.image_dim, generator=rng)
    for model in (load(folder), stock):
        pipe = diffusers.WanImageToVideoPipeline(**parts | dict(transformer=model, transformer_2=None))
        pipe.encode_image = lambda *args: features
        changes = dict(height=32, width=32, prompt_embeds=text, guidance_scale=1.0)
        results.append(pipe(image=image, **prompt("wan") | changes)[0])
    assert_same(*results)


def test_controlnet(export):
    stock, results = stock_twin(export("flux_nvfp4")), []
    torch.manual_seed(0)
    config = {key: value for key, value in stock.config.items() if key[0] != "_" and key != "out_channels"}
    controlnet = diffusers.FluxControlNetModel(**config | dict(num_layers=1, num_single_layers=1))
    for layer in (*controlnet.controlnet_blocks, *controlnet.controlnet_single_blocks):
        torch.nn.init.normal_(layer.weight, std=0.05)
    parts, control = pipelines.flux_pipeline().components, torch.rand(1, 3, 16, 16)
    for model, strength in ((load(export("flux_nvfp4")), 1.0), (stock, 1.0), (stock, 0.0)):
        changes = dict(transformer=model, controlnet=controlnet, vae=parts["vae"].float())
        pipe = diffusers.FluxControlNetPipeline(**parts | changes)
        arguments = prompt("flux") | dict(height=16, width=16, controlnet_conditioning_scale=strength)
        results.append(pipe(control_image=control, **arguments)[0])
    assert_same(*results[:2])
    assert error(*results[1:]) > 0.01


def test_ip_adapter_with_lora(export):
    stock, rng, results = stock_twin(export(FLUX)), torch.Generator().manual_seed(0), []

    def normal(*shape):
        return torch.randn(shape, generator=rng) / 8

    projection = {"proj.weight": normal(256, 16), "proj.bias": normal(256)}
    projection |= {"norm.weight": 1 + normal(64), "norm.bias": normal(64)}
    layers = {f"0.to_{part}_ip.weight": normal(128, 64) for part in "kv"}
    layers |= {f"0.to_{part}_ip.bias": normal(128) for part in "kv"}
    lora, image = lora_for(stock, 0.1), [normal(1, 1, 16)]
    for model in (load(export(FLUX)), stock):
        pipe = pipeline(model)
        pipe.load_lora_weights(dict(lora))
        without = generate(pipe)
        model._load_ip_adapter_weights([{"image_proj": projection, "ip_adapter": layers}])
        results.append(generate(pipe, ip_adapter_image_embeds=image, negative_ip_adapter_image_embeds=image))
    assert_same(*results)
    assert error(results[0], without) > 1e-3


CACHES = {
    "first block": lambda pipe: diffusers.FirstBlockCacheConfig(threshold=10.0),
    "broadcast": lambda pipe: diffusers.PyramidAttentionBroadcastConfig(
        spatial_attention_block_skip_range=2,
        spatial_attention_timestep_skip_range=(0, 1000),
        current_timestep_callback=lambda: pipe.current_timestep,
    ),
    "taylor": lambda pipe: diffusers.TaylorSeerCacheConfig(
        cache_interval=3, disable_cache_before_step=2, taylor_factors_dtype=torch.float32
    ),
}


@pytest.mark.parametrize(
    ("name", "cache"), [(WAN, "first block"), (WAN, "broadcast"), *((FLUX, cache) for cache in CACHES)]
)
def test_step_caches(export, name, cache):
    ours, stock = pipeline(load(export(name))), pipeline(stock_twin(export(name)))
    exact, report = generate(ours, num_inference_steps=5), surgery.explain(ours)
    for pipe in (ours, stock):
        pipe.transformer.enable_cache(CACHES[cache](pipe))
    cached = generate(ours, num_inference_steps=5)
    assert_same(cached, generate(stock, num_inference_steps=5))
    assert error(cached, exact) > 1e-3
    hooked = surgery.explain(ours)
    assert (
        hooked.split("\n\n")[0] == report.split("\n\n")[0] and "packed linears" not in hooked
    )  # still fused
    assert ("the module is hooked" in hooked) == (cache != "first block")
    ours.transformer.disable_cache()
    assert torch.equal(generate(ours, num_inference_steps=5), exact)


@pytest.mark.parametrize(
    "skipped",
    [
        dict(skip_attention=False),
        dict(skip_ff=False, skip_attention=False, skip_attention_scores=True),
    ],
    ids=["feed-forward", "scores"],
)
def test_layer_skip(export, skipped):
    ours, stock, inputs = load(export(FLUX)), stock_twin(export(FLUX)), inputs_of(export(FLUX))
    before = run(ours, inputs)
    for model in (ours, stock):
        model.transformer_blocks[0].attn.is_cross_attention = False  # the hook asks, and FLUX does not say
        apply_layer_skip(model, LayerSkipConfig([0], "transformer_blocks", **skipped))
    expected = run(stock, inputs)
    assert_same(run(ours, inputs), expected)
    surgery.configure(ours, attention="int8")
    assert error(run(ours, inputs), expected) < 0.2 * error(before, expected)


def test_a_hook_on_any_module_sees_what_it_would_in_the_stock_model(twins):
    def disturb(module, args):
        return (args[0] * 1.5, *args[1:]) if args else None

    names = [name for name, _ in twins.stock.named_modules() if "blocks.1." in name or "_blocks.0." in name]
    assert len(names) > 20
    for name in names:
        hooks = [
            model.get_submodule(name).register_forward_pre_hook(disturb)
            for model in (twins.ours, twins.stock)
        ]
        assert error(run(twins.ours, twins.inputs), run(twins.stock, twins.inputs)) < 1e-5, name
        for hook in hooks:
            hook.remove()


def test_replaced_modules_and_forwards_are_used(export):
    ours, stock, inputs = load(export(WAN)), stock_twin(export(WAN)), inputs_of(export(WAN))
    for change in (
        lambda block: setattr(block.attn1, "to_k", torch.nn.Identity()),
        lambda block: setattr(block.attn2.norm_q, "forward", lambda x: x),
        lambda block: setattr(block, "ffn", torch.nn.Tanh()),
    ):
        for model in (ours, stock):
            change(model.blocks[1])
        assert_same(run(ours, inputs), run(stock, inputs))
    assert "hooked or replaced" in surgery.explain(ours)


def test_an_attention_mask(export):
    ours, stock, inputs = (
        load(export(FLUX), attention="int8"),
        stock_twin(export(FLUX)),
        inputs_of(export(FLUX)),
    )

    def masked(model, mask):
        return run(model, inputs, joint_attention_kwargs={"attention_mask": mask})

    padding = (torch.arange(128) > 20).view(1, 1, 1, -1)
    expected = masked(stock, padding)
    assert_same(
        masked(ours, padding.expand(-1, -1, 128, -1)), expected
    )  # a mask for each query runs in 16 bits
    assert 1e-5 < error(masked(ours, padding), expected) < 0.3 * error(run(stock, inputs), expected)
    surgery.configure(ours, attention="bf16")
    assert_same(masked(ours, padding), expected)
    with pytest.warns(UserWarning, match="colour"):
        run(ours, inputs, joint_attention_kwargs={"colour": 1})


def test_set_attention_backend(twins):
    twins.ours.set_attention_backend("_native_math")
    try:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            found = run(twins.ours, twins.inputs)
    finally:
        twins.ours.set_attention_backend("native")
    names = {event.name for event in profile.events() if "scaled_dot_product" in event.name}
    assert names == {"aten::scaled_dot_product_attention", "aten::_scaled_dot_product_attention_math"}
    assert_same(found, run(twins.stock, twins.inputs))


def test_fusing_projections_changes_nothing(twins):
    expected = run(twins.ours, twins.inputs)
    twins.ours.fuse_qkv_projections()
    twins.ours.unfuse_qkv_projections()
    assert torch.equal(run(twins.ours, twins.inputs), expected)


def integers(model):
    return {name: tensor.cpu() for name, tensor in model.named_parameters() if not tensor.is_floating_point()}


def test_casts_and_moves_leave_codes_and_scales_alone(twins, device):
    model, before = twins.ours, integers(twins.ours)
    surgery.configure(model, gemm="cublas")
    expected = run(model, twins.inputs)
    for dtype, cast in ((torch.float16, model.half), (torch.bfloat16, lambda: model.to(torch.bfloat16))):
        cast().to(device)
        assert error(run(model, inputs_of(twins.folder, device=device, dtype=dtype)), expected) < 0.08
    after = integers(model.to("cpu").float())
    assert after.keys() == before.keys()
    assert all(
        after[name].dtype == bits.dtype and torch.equal(after[name], bits) for name, bits in before.items()
    )


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_independent(twins, clone):
    surgery.configure(twins.ours, activations="nvfp4")
    expected, other = run(twins.ours, twins.inputs), clone(twins.ours)
    assert_same(run(other, twins.inputs), expected)

    surgery.configure(other, activations="bf16")
    lora = lora_for(twins.stock, 0.1)
    for model in (other, twins.stock):
        pipeline(model).load_lora_weights(dict(lora))
    assert_same(run(other, twins.inputs), run(twins.stock, twins.inputs))
    assert torch.equal(run(twins.ours, twins.inputs), expected)


def test_deleting_a_model_frees_its_weights_at_once(folder):
    model = load(folder)
    gc.collect()
    gc.disable()
    try:
        run(model, inputs_of(folder))
        tensors = [weakref.ref(tensor) for tensor in model.parameters()]
        del model
        assert not any(tensor() is not None for tensor in tensors)
    finally:
        gc.enable()


@pytest.mark.parametrize("shard", ["10GB", "100KB"])
def test_save_pretrained_writes_a_repacked_checkpoint(twins, tmp_path, shard):
    surgery.configure(twins.ours, activations="fp8", weights="expanded")
    twins.ours.save_pretrained(tmp_path, max_shard_size=shard)
    assert check(tmp_path).ok
    assert_same(run(load(tmp_path, activations="fp8"), twins.inputs), run(twins.ours, twins.inputs))


def test_saving_with_an_adapter_is_refused(twins, tmp_path):
    pipe = pipeline(twins.ours)
    pipe.load_lora_weights(lora_for(twins.stock))
    with pytest.raises(ValueError, match="unload_lora_weights"):
        twins.ours.save_pretrained(tmp_path / "refused")
    pipe.unload_lora_weights()
    pipe.save_pretrained(tmp_path / "saved")
    again = surgery.load_pipeline(tmp_path / "saved", device="cpu", dtype=torch.float32)
    assert_same(generate(again), generate(pipe))


def test_weights_read_as_the_stock_ones_and_refuse_writes(twins):
    twins.ours.load_state_dict(twins.ours.state_dict())
    for name, linear in twins.stock.named_modules():
        if isinstance(linear, torch.nn.Linear):
            assert_same(twins.ours.get_submodule(name).weight.clone(), linear.weight)
    with pytest.raises(ValueError, match="cannot be changed"):
        twins.ours.load_state_dict(twins.stock.state_dict(), strict=False)


def test_blocks_leave_their_inputs_alone(twins):
    def remember(block, args, kwargs):
        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor)]
        seen.extend((x, x.clone()) for x in tensors)

    seen, expected = [], run(twins.ours, twins.inputs)
    for module in twins.ours.modules():
        if type(module).__name__ in twins.ours._repeated_blocks:
            module.register_forward_pre_hook(remember, with_kwargs=True)
    with torch.inference_mode():
        assert torch.equal(run(twins.ours, twins.inputs), expected)
    assert seen and all(torch.equal(*pair) for pair in seen)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("batch", [1, 2])
def test_single_stream_blocks_do_not_concatenate_again(mode, batch):
    from surgery.families.flux import joined

    with mode():
        whole = torch.randn(batch, 10, 16)
        assert joined(whole[:, :4], whole[:, 4:]).data_ptr() == whole.data_ptr()
        for parts in (
            (whole[:, :4], whole[:, 4:]),
            (whole[:, :4], whole[:, 5:]),
            (whole[:, 4:], whole[:, :4]),
        ):
            assert torch.equal(joined(*parts), torch.cat(parts, 1))
        assert torch.equal(joined(whole[:, :4], (whole + 1)[:, 4:])[:, 4:], whole[:, 4:] + 1)


@pytest.mark.parametrize("source", ["input", "lora"])
def test_backward_raises(twins, source):
    inputs = dict(twins.inputs)
    assert not twins.ours(**inputs).sample.requires_grad
    if source == "input":
        inputs["hidden_states"] = inputs["hidden_states"].clone().requires_grad_()
    else:
        pipeline(twins.ours).load_lora_weights(lora_for(twins.stock))
        for name, parameter in twins.ours.named_parameters():
            parameter.requires_grad_("lora_" in name)
    found = twins.ours(**inputs).sample
    assert_same(found, run(twins.ours, inputs))
    with pytest.raises(RuntimeError, match="Gradients do not flow"):
        found.sum().backward()


def test_fluxs_rope_tables_are_the_stock_ones(export, device):
    ours, stock = load(export(FLUX)).pos_embed, stock_twin(export(FLUX)).pos_embed
    ids = torch.cartesian_prod(*map(torch.arange, (3, 130, 70))).to(device, torch.bfloat16)
    assert type(ours) is not type(stock)
    torch.testing.assert_close(ours(ids), stock(ids), rtol=0, atol=2**-24)


def doubled(forward):
    return lambda *args, **kwargs: tree_map_only(torch.Tensor, lambda y: 2 * y, forward(*args, **kwargs))


@pytest.mark.parametrize("decorator", [lambda f: f, torch.no_grad()], ids=["bare", "decorated"])
@pytest.mark.parametrize("path", ["", ".attn", ".norm2", ".ff.net.0", ".attn.norm_q"])
def test_a_patch_on_a_stock_class_takes_effect(export, monkeypatch, path, decorator):
    ours, stock, inputs = load(export(FLUX)), stock_twin(export(FLUX)), inputs_of(export(FLUX))
    before, kind = run(ours, inputs), type(stock.get_submodule(f"transformer_blocks.0{path}"))
    monkeypatch.setattr(kind, "forward", decorator(doubled(kind.forward)))
    assert_same(run(ours, inputs), run(stock, inputs))
    assert error(run(ours, inputs), before) > 1e-3


def test_a_patch_on_a_class_that_only_inherited_its_forward(export, monkeypatch):
    ours, inputs = load(export(FLUX)), inputs_of(export(FLUX))
    before, kind = run(ours, inputs), type(ours.transformer_blocks[0].norm1)
    monkeypatch.setattr(kind, "forward", doubled(kind.forward))
    assert error(run(ours, inputs), before) > 1e-3


@pytest.mark.parametrize(
    "change",
    [
        lambda block: block.ffn.net.append(torch.nn.Tanh()),
        lambda block: setattr(
            block.norm3, "weight", torch.nn.Parameter(torch.full(block.norm3.normalized_shape, 2.0))
        ),
        lambda block: setattr(block.attn1.norm_q, "weight", None),
    ],
    ids=["a module more", "a weight more", "a weight less"],
)
def test_what_is_added_to_a_block_takes_effect(export, change):
    ours, stock, inputs = load(export(WAN)), stock_twin(export(WAN)), inputs_of(export(WAN))
    before = run(ours, inputs)
    for model in (ours, stock):
        change(model.blocks[1])
    assert_same(run(ours, inputs), run(stock, inputs))
    assert not torch.equal(run(ours, inputs), before)


@pytest.mark.parametrize("first", ["patch", "offload"])
def test_a_patch_on_an_offloaded_linear_takes_effect(export, first):
    ours, stock, inputs = load(export(WAN)), stock_twin(export(WAN)), inputs_of(export(WAN))
    for model in (ours, stock):
        for step in (first, "offload" if first == "patch" else "patch"):
            linear = model.blocks[1].ffn.net[2]
            if step == "patch":
                linear.forward = doubled(linear.forward)
            else:
                model.enable_group_offload(torch.device("cpu"), offload_type="leaf_level")
    assert_same(run(ours, inputs), run(stock, inputs))

"""When a VAE decodes fused, and what happens when other code has a hand in it."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import accelerate
import diffusers
import peft
import pytest
import torch
from diffusers.models.attention_processor import AttnProcessor
from diffusers.models.autoencoders import autoencoder_kl_wan
from torch import nn

import surgery
from surgery.cuda import background
from surgery.cuda.launch import Understudy
from surgery.errors import KernelError, OptionError
from surgery.ops import pixels, registry
from surgery.ops.pixels import selftest
from surgery.runtime import decoder, stock_decoder
from tests.decoders import vaes
from tests.decoders.vaes import decoded, last_call, latents, psnr, stock_result
from tests.ops import interpreter, test_pixels
from tests.support import pipelines

FUSED = "fused, in FP32"


def test_the_cpu_keeps_the_stock_decoder(caplog):
    vae = vaes.fused("flux")
    z = latents(vae)
    assert torch.equal(decoded(vae, z), decoded(vaes.stock("flux"), z))
    assert "stock decoder, because it is not on a GPU" in surgery.explain(vae) and not caplog.text


def test_other_vaes_stay_stock(on_references):
    class Own(diffusers.AutoencoderKL):
        pass

    vaes.fused("flux")  # wraps the methods that `Own` inherits
    tiny = diffusers.AutoencoderTiny()
    for vae in (tiny.requires_grad_(False), Own().requires_grad_(False)):
        z = torch.randn(1, 4, 2, 2)
        before = decoded(vae, z)
        assert surgery.optimize(vae) is vae and torch.equal(decoded(vae, z), before)
        assert surgery.explain(vae).endswith("stock decoder, because this class has no fused one")


def test_configure_switches_a_vae_and_a_pipeline(on_references, saved):
    pipe = surgery.load_pipeline(saved, device="cpu", decoder="stock")
    with pytest.raises(OptionError):
        surgery.configure(pipe, decoder="fused", gemm="none")
    assert not is_fused(pipe)
    surgery.configure(pipe, decoder="fused", fuse=False)
    assert "\n\nvae: AutoencoderKL: fused decoder in BF16" in surgery.explain(pipe)
    surgery.configure(pipe.vae, decoder="stock")
    assert not is_fused(pipe)


def test_a_bad_choice_is_refused():
    with pytest.raises(OptionError, match="decoder='fast' is not one of 'fused', 'stock'"):
        surgery.load_pipeline("nowhere", decoder="fast")
    with pytest.raises(OptionError, match="decoder=True is not one of"):
        surgery.optimize(vaes.stock("flux"), decoder=True)
    with pytest.raises(OptionError, match="a pipeline or a VAE, not of a Linear"):
        surgery.optimize(nn.Linear(2, 2), decoder="fused")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    pipe = surgery.optimize(pipelines.flux_pipeline(), decoder="fused")
    pipe.save_pretrained(folder := tmp_path_factory.mktemp("pipeline"))
    return folder


def is_fused(pipe):
    return "fused decoder in BF16" in surgery.explain(pipe.vae)


def test_the_default_is_fused_and_gives_way_to_a_choice(on_references, saved):
    pipe = surgery.load_pipeline(saved, device="cpu")
    assert is_fused(pipe)
    assert not is_fused(surgery.optimize(pipe, decoder="stock"))
    assert not is_fused(surgery.optimize(pipe))
    assert not is_fused(surgery.load_pipeline(saved, device="cpu", vae=pipe.vae))


def test_a_pipeline_decodes_fused_with_model_offloading_and_after_from_pipe(on_references, device, saved):
    pipe = surgery.load_pipeline(saved, device="cpu", decoder="fused")
    pipe = diffusers.FluxPipeline.from_pipe(pipe)
    pipe.enable_model_cpu_offload(device=device)

    def draw():
        size = dict(height=8, width=8, num_inference_steps=1, max_sequence_length=8)
        return pipe("a cat", **size, generator=torch.Generator().manual_seed(0), output_type="pt").images

    found = draw()
    assert last_call(pipe.vae) == "fused, in BF16" and type(pipe.vae) is diffusers.AutoencoderKL
    surgery.optimize(pipe.vae, decoder="stock")
    assert psnr(found, draw()) > 40


def test_saving_writes_the_stock_files(exactly, tmp_path):
    vae = vaes.fused("wan")
    decoded(vae, latents(vae))
    vae.save_pretrained(tmp_path / "fused")
    vaes.stock("wan").save_pretrained(tmp_path / "stock")
    ours, theirs = ({p.name: p.read_bytes() for p in (tmp_path / n).iterdir()} for n in ("fused", "stock"))
    assert ours == theirs
    again = surgery.optimize(type(vae).from_pretrained(tmp_path / "fused"))
    with torch.inference_mode():
        assert torch.equal(decoded(again, latents(vae)), decoded(vae, latents(vae)))
    assert last_call(again) == FUSED


def test_copies_casts_and_changed_weights(exactly):
    vae = vaes.fused("flux")
    z = latents(vae)
    before = decoded(vae, z)
    for twin in (copy.deepcopy(vae), pickle.loads(pickle.dumps(vae))):
        for parameter in twin.decoder.parameters():
            parameter.data.mul_(1.1)
        found = decoded(twin, z)
        assert last_call(twin) == FUSED and psnr(found, stock_result(twin, z)) > 110 > psnr(found, before)
    assert torch.equal(decoded(vae, z), before)
    assert psnr(decoded(vae.to(memory_format=torch.channels_last), z), before) > 110
    assert psnr(decoded(vae.half(), z), before) > 55 and last_call(vae) == "fused, in FP16"
    assert psnr(decoded(vae.double(), z), before) > 55 and "torch.float64" in last_call(vae)


def add_lora(vae):
    config = peft.LoraConfig(r=2, target_modules=["to_v", "conv1"], init_lora_weights=False)
    torch.manual_seed(0)
    vae.add_adapter(config)


def block(vae):
    return vae.decoder.mid_block.resnets[0]


def train_with_dropout(vae):
    block(vae).dropout.p = 1.0
    vae.train()


CHANGES = {
    "conv1 has a hook": lambda vae: block(vae).conv1.register_forward_hook(lambda m, x, y: 2 * y + 1),
    "decoder has a hook": lambda vae: vae.decoder.register_forward_pre_hook(lambda m, x: (x[0] + 1,)),
    "norm1 has a hook or a patched forward": lambda vae: setattr(block(vae).norm1, "forward", torch.tanh),
    "has a patched _conv_forward": lambda vae: setattr(block(vae).conv1, "_conv_forward", lambda x, *_: x),
    "conv_act was replaced by a torch.nn": lambda vae: setattr(vae.decoder, "conv_act", nn.Tanh()),
    "was replaced by a peft": add_lora,
    "upsamplers.1 was added": lambda vae: vae.decoder.up_blocks[0].upsamplers.append(nn.Tanh()),
    "has another padding_mode": lambda vae: setattr(vae.decoder.conv_in, "padding_mode", "circular"),
    "has another output_scale_factor": lambda vae: setattr(block(vae), "output_scale_factor", 2.0),
    "has another processor": lambda vae: vae.set_attn_processor(AttnProcessor()),
    "has another kind of bias": lambda vae: setattr(block(vae).conv1, "bias", None),
    "is dropping values": train_with_dropout,
    "is offloaded": lambda vae: accelerate.cpu_offload(vae, "cpu"),
    "is offloaded by itself": lambda vae: vae.enable_group_offload("cpu", num_blocks_per_group=1),
    "a method that was replaced": lambda vae: setattr(vae, "_decode", vae._decode),
}


@pytest.mark.parametrize("cause", CHANGES)
def test_a_changed_decoder_runs_as_it_stands_and_says_why(exactly, cause, caplog):
    vae, stock = vaes.fused("flux"), vaes.stock("flux")
    z = latents(vae)
    decoded(vae, z)
    with torch.no_grad():
        for each in (vae, stock):
            CHANGES[cause](each)
        for _ in range(2):
            assert torch.equal(vae.decode(z).sample, stock.decode(z).sample)
    assert cause in last_call(vae) and caplog.text.count(cause) == 1


def test_it_is_fused_again_when_the_change_is_undone(exactly, monkeypatch):
    vae = vaes.fused("flux")
    z = latents(vae)
    with block(vae).register_forward_hook(lambda *_: None):
        assert "has a hook" in surgery.explain(vae)
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert "for all modules" in surgery.explain(vae)
    with monkeypatch.context() as patches:
        patches.setattr(nn.SiLU, "forward", lambda self, x: x.relu())
        assert "the class SiLU is patched" in surgery.explain(vae)
    accelerate.hooks.remove_hook_from_submodules(accelerate.cpu_offload(vae, "cpu"))
    decoded(vae, z)
    assert last_call(vae) == FUSED
    vae.decode = torch.compile(vae.decode)
    assert "may not reach it" in surgery.explain(vae)
    del vae.decoder
    assert "decoder was removed" in surgery.explain(vae)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*jit.trace")
def test_gradients_autocast_and_compiling_get_the_stock_decoder(on_references, device):
    vae, stock = vaes.fused("flux", device), vaes.stock("flux", device)
    z = latents(vae).requires_grad_()
    ours, theirs = (torch.autograd.grad(decoded(each, z).sum(), z)[0] for each in (vae, stock))
    torch.testing.assert_close(ours, theirs, rtol=1e-2, atol=1e-2)
    assert "gradients" in last_call(vae)
    z = z.detach()
    if hasattr(torch.jit, "trace"):  # until torch 2.15
        traced = torch.jit.trace(lambda z: decoded(vae, z), z, check_trace=False)
        assert psnr(traced(2 * z), decoded(stock, 2 * z)) > 60 and "traced" in last_call(vae)
    with torch.autocast(device, torch.bfloat16):
        assert torch.equal(decoded(vae, z), decoded(stock, z)) and "autocast" in last_call(vae)
    compiled = torch.compile(vae.decode, backend="eager", fullgraph=True)
    assert torch.equal(compiled(z).sample, decoded(stock, z)) and "torch.compile" in last_call(vae)
    assert torch.equal(
        torch.compile(stock.decode, backend="eager", fullgraph=True)(z).sample, decoded(stock, z)
    )
    vae.decoder.compile(backend="eager")
    assert "decoder is compiled" in surgery.explain(vae)


def test_bad_latents_meet_the_stock_errors(on_references):
    vae = vaes.fused("flux")
    z = latents(vae)
    for wrong in (z[:, :5], z.half(), z[None]):
        with pytest.raises(RuntimeError, match=r"channels|type|Expected 3D"):
            vae.decode(wrong)


@pytest.mark.gpu
def test_a_cuda_graph_captures_the_stock_decoder():
    vae, stock = vaes.fused("flux", "cuda"), vaes.stock("flux", "cuda")
    z, graph = latents(vae), torch.cuda.CUDAGraph()
    expected = decoded(stock, z)
    with torch.cuda.graph(graph):
        found = decoded(vae, z)
    graph.replay()
    assert psnr(found, expected) > 60 and "CUDA graph" in last_call(vae)


def test_a_diffusers_that_computes_something_else_is_noticed(exactly, monkeypatch):
    monkeypatch.setattr(stock_decoder, "_disagreement", stock_decoder._disagreement.__wrapped__)
    monkeypatch.setattr(autoencoder_kl_wan, "CACHE_T", 1)
    other = surgery.optimize(vaes.build("AutoencoderKL", vaes.CONFIGS["flux"][1] | {"act_fn": "gelu"}))
    for vae in (vaes.fused("wan"), other):
        state, z = torch.get_rng_state(), latents(vae)
        found = decoded(vae, z)
        assert "is not the one that was fused" in last_call(vae) and torch.equal(torch.get_rng_state(), state)
        assert torch.equal(found, stock_result(vae, z))


def test_threads_and_an_interrupted_decode_leave_no_trace(exactly, device, monkeypatch):
    vae = vaes.fused("wan", device)
    requests = [latents(vae, 1, 2 + seed % 2, 1, 1 + seed, seed) for seed in range(4)]
    alone = [decoded(vae, z) for z in requests]

    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patches, pytest.raises(KeyboardInterrupt):
        patches.setattr(pixels, "transform_after", interrupt)
        decoded(vae, requests[0])
    assert not any(getattr(vae, "_feat_map", ()))
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda z: decoded(vae, z), requests))
    assert all(map(torch.equal, together, alone)) and last_call(vae) == FUSED


def test_every_launch_passes_its_checks_and_a_new_size_needs_no_new_build(on_references, monkeypatch):
    kernels, builds = pytest.importorskip("surgery.ops.pixels.triton"), set()

    class Checked(interpreter.Interpreted):
        def start(self, grid, arguments):
            builds.add((self.kernel.__name__, str(self.types), str(self.constants)))

    models = [vaes.fused(name, dtype=torch.float32) for name in ("wan", "wan_5b", "flux")]
    monkeypatch.setitem(decoder.PRECISIONS, torch.float32, (torch.float32,))
    for vae in models:
        surgery.explain(vae)  # decodes with a miniature, on the references
    interpreter.skip_the_compiler(monkeypatch, Checked)
    test_pixels.skip_the_cache(monkeypatch)
    monkeypatch.setattr(kernels.driver, "capability", lambda device: 90)
    monkeypatch.setattr(registry, "launches_directly", lambda x: True)
    for vae in models:
        builds.clear()
        decoded(vae, latents(vae, 2, 3, 2, 3))
        first = set(builds)
        decoded(vae, latents(vae, 1, 4, 1, 5))
        assert builds == first and 3 <= len(first) <= 6


@pytest.mark.parametrize("name", ["wan_5b", "flux"])
def test_the_builds_that_a_decode_needs_are_started_ahead(on_references, monkeypatch, name):
    kernels, builds = pytest.importorskip("surgery.ops.pixels.triton"), set()
    vae = vaes.fused(name, dtype=torch.bfloat16)
    surgery.explain(vae)
    monkeypatch.setenv(background.VARIABLE, "1")
    monkeypatch.setattr(kernels, "_loaded", lambda device, variant: builds.add(variant) or Understudy())
    decoder._compile_ahead.__wrapped__(stock_decoder.blueprint_of(vae), torch.device("cuda", 0), vae.dtype)
    background.finish()
    ahead = set(builds)
    builds.clear()
    monkeypatch.setattr(registry, "launches_directly", lambda x: True)
    decoded(vae, latents(vae, 1, 4, 1, 2))
    assert builds and ahead == builds


def test_the_self_test_names_the_remedy(monkeypatch):
    verify = selftest.verify

    def with_a_wrong_kernel(check, device):
        verify(check._replace(kernel=lambda *given: check.reference(*given).roll(1, 3)), device)

    monkeypatch.setattr(selftest, "verify", with_a_wrong_kernel)
    for test, sizes in ((selftest.transform_kernel, (96, 2, 192, 0)), (selftest.statistics_kernels, (96, 2))):
        with pytest.raises(KernelError, match=r'96 channels.* differs .*Use decoder="stock"'):
            test(torch.device("cpu"), torch.float16, *sizes)


@pytest.mark.gpu
def test_a_wrong_kernel_stops_the_first_decode(monkeypatch):
    from surgery.ops.pixels import triton

    stock_transform = triton.transform
    monkeypatch.setattr(selftest, "transform_kernel", selftest.transform_kernel.__wrapped__)
    monkeypatch.setattr(pixels._transform, "prepared", {})
    monkeypatch.setattr(triton, "transform", lambda x, *rest: stock_transform(x._replace(bias=None), *rest))
    vae = vaes.fused("flux", "cuda")
    with pytest.raises(KernelError, match="Self-test"):
        decoded(vae, latents(vae))

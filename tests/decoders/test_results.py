"""What a fused decoder returns, beside the stock one."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import surgery
from surgery.torch_private import tree_leaves
from tests.decoders import vaes
from tests.decoders.vaes import CONFIGS, decoded, last_call, latents, psnr, stock_result

pytestmark = pytest.mark.usefixtures("on_references")
EXACT = 110  # dB; FP32's rounding leaves 130
FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("size", [(2, 4, 2, 3), (1, 1, 3, 1), (1, 2, 1, 1)], ids=str)
def test_any_size_and_frame_count(exactly, name, size):
    vae = vaes.fused(name)
    z = latents(vae, *size)
    found = decoded(vae, z)
    assert last_call(vae) == "fused, in FP32" and found.is_contiguous()
    assert psnr(found, stock_result(vae, z)) > EXACT


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("wan", dict(dim_mult=[1, 2, 2], temperal_downsample=[True, False], num_res_blocks=2)),
        ("wan", dict(base_dim=36, dim_mult=[1, 2, 2], temperal_downsample=[True, True])),  # padded filters
        ("flux", dict(mid_block_add_attention=False, use_post_quant_conv=True, out_channels=4)),
        ("flux2", dict(decoder_block_out_channels=(8, 16, 24))),
    ],
)
def test_other_configs(exactly, name, changes):
    vae = surgery.optimize(vaes.build(CONFIGS[name][0], CONFIGS[name][1] | changes))
    z = latents(vae)
    assert psnr(decoded(vae, z), stock_result(vae, z)) > EXACT and last_call(vae) == "fused, in FP32"


@pytest.mark.parametrize("name", ["wan_5b", "qwen", "flux"])
def test_tiling_and_slicing(exactly, name):
    vae = vaes.fused(name)
    z = latents(vae, 2, 2, 3, 2)
    whole = stock_result(vae, z)
    vae.enable_slicing()
    if name == "flux":
        vae.use_tiling, vae.tile_latent_min_size, vae.tile_sample_min_size = True, 2, 8
        vae.tile_overlap_factor = 0.5
    else:
        pixels = vae.spatial_compression_ratio
        vae.enable_tiling(2 * pixels, 2 * pixels, pixels, 2 * pixels)
    tiled = stock_result(vae, z)
    assert psnr(tiled, whole) < 40
    assert psnr(decoded(vae, z), tiled) > EXACT and last_call(vae) == "fused, in FP32"
    assert psnr(vae.tiled_decode(z[:1], return_dict=False)[0], tiled[:1]) > EXACT


@pytest.mark.parametrize("name", ["wan", "wan_5b", "flux"])
def test_an_fp32_vae_decodes_in_fp16_and_encodes_as_before(device, name):
    vae, stock = vaes.fused(name, device), vaes.stock(name, device)
    z = latents(vae, 1, 3, 2, 2)
    found = decoded(vae, z)
    assert last_call(vae) == "fused, in FP16" and found.dtype == FP32
    assert psnr(found, stock_result(vae, z)) > 60
    assert torch.equal(vae.encode(found).latent_dist.mean, stock.encode(found).latent_dist.mean)


def with_a_pass_for_the_bias(conv, x, weight, bias):
    """As PyTorch runs cuDNN. A CPU adds the bias before it rounds, and its stock decoder then draws level."""
    return F.conv2d(x, weight, None, conv.stride, conv.padding) + bias.view(-1, 1, 1)


def test_bf16_is_no_further_from_fp32_than_stock_on_a_gpu(device, monkeypatch):
    vae = vaes.fused("flux", device, BF16)
    z = latents(vae, 2, 1, 12, 12)
    found, exact = decoded(vae, z), stock_result(vae, z)
    assert last_call(vae) == "fused, in BF16" and found.dtype == BF16
    if device == "cpu":
        monkeypatch.setattr(torch.nn.Conv2d, "_conv_forward", with_a_pass_for_the_bias)
    assert psnr(found, exact) >= psnr(decoded(vaes.stock("flux", device, BF16), z), exact)


def scale(module, factor):
    for parameter in module.parameters():
        parameter *= factor


def large_gain(block):
    scale(block.norm2, 1e4)
    block.conv2.weight *= 1e-4


def large_from_now_on(decoder):
    scale(decoder.up_blocks[1].resnets[1].conv2, 5e4)
    decoder.up_blocks[1].resnets[1].conv2.bias[0] = 6e4


def small_before_a_norm(block):
    scale(block.norm1, 2e-3)
    scale(block.conv1, 1e-2)
    block.conv1.bias.zero_()


PLANTED = {
    "large before a norm": lambda decoder: scale(decoder.mid_block.resnets[0].conv1, 3e5),
    "large in the residual stream": large_from_now_on,
    "small weights": lambda decoder: large_gain(decoder.mid_block.resnets[1]),
    "small before a norm": lambda decoder: small_before_a_norm(decoder.mid_block.resnets[0]),
}


@pytest.mark.parametrize(
    ("name", "dtype", "fault"),
    [
        *(("wan", FP32, fault) for fault in PLANTED),
        ("flux", FP32, "large before a norm"),
        ("flux", FP32, "large in the residual stream"),
        ("flux", FP16, "large in the residual stream"),  # whose stock decoder returns NaN
    ],
)
def test_values_past_fp16s_range(device, name, dtype, fault, caplog):
    vae = vaes.fused(name, device, dtype)
    PLANTED[fault](vae.decoder)
    z = latents(vae, 1, 2, 1, 2)
    assert psnr(decoded(vae, z), stock_result(vae, z)) > 55
    assert "second time in FP32" in last_call(vae) and "FP16's range" in caplog.text


def test_an_overflow_in_the_last_frame_is_noticed_and_not_remembered(device):
    vae = vaes.fused("wan", device)
    z = latents(vae, 1, 2, 1, 2)
    before, large = decoded(vae, z), z.clone()
    large[:, :, -1, 0, 0] *= 1e6
    assert psnr(decoded(vae, large), stock_result(vae, large)) > 55 and "second time" in last_call(vae)
    assert torch.equal(decoded(vae, z), before)


class Watch(TorchDispatchMode):
    """The most bytes that were alive in the results of operators, and each convolution's arguments."""

    def __init__(self):
        super().__init__()
        self.alive, self.peak, self.convolutions = weakref.WeakSet(), 0, []

    def __torch_dispatch__(self, function, types, args, kwargs=None):
        result = function(*args, **kwargs or {})
        if not function.is_view:
            self.alive |= {x.untyped_storage() for x in tree_leaves(result) if isinstance(x, torch.Tensor)}
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self.alive))
        if function is torch.ops.aten.convolution.default:
            x, filters, bias = args[:3]
            layouts = x.movedim(1, -1).is_contiguous(), filters.movedim(1, -1).is_contiguous()
            self.convolutions.append((*layouts, bias is None, len(filters) % 4 == 0))
        return result


@pytest.mark.parametrize("name", ["wan", "wan_5b", "qwen", "flux"])
def test_no_more_memory_than_stock_in_the_same_dtype_and_nothing_for_cudnn_to_copy(exactly, name):
    vae, stock = vaes.fused(name), vaes.stock(name)
    z = latents(vae, 1, 1 if name == "qwen" else 3, *[12 if name == "flux" else 4] * 2)
    surgery.explain(vae)  # decodes with a miniature, once
    with Watch() as ours:
        decoded(vae, z)
    with Watch() as theirs:
        decoded(stock, z)
    assert 0 < ours.peak <= theirs.peak
    assert all(map(all, ours.convolutions[name != "flux" :]))  # after the stock post_quant_conv


FULL_WIDTH = {
    "wan": (dict(base_dim=96, num_res_blocks=2), FP32),
    "wan_5b": (dict(base_dim=16, decoder_base_dim=256, z_dim=48, num_res_blocks=2), FP32),
    "qwen": (dict(base_dim=96, num_res_blocks=2), BF16),
    "flux": (dict(block_out_channels=(128, 256, 512), norm_num_groups=32, layers_per_block=2), BF16),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", FULL_WIDTH)
def test_at_full_width(name):
    changes, dtype = FULL_WIDTH[name]
    vae = vaes.build(CONFIGS[name][0], CONFIGS[name][1] | changes, "cuda")
    torch.nn.Module.to(vae, dtype)
    z = latents(vae, 1, 1 if name == "qwen" else 4, *((85, 134) if name == "flux" else (21, 34)))

    def measured():
        decoded(vae, z)
        torch.cuda.reset_peak_memory_stats()
        return decoded(vae, z).cpu(), torch.cuda.max_memory_allocated()

    stock, stock_peak = measured()
    surgery.optimize(vae)
    found, peak = measured()
    assert last_call(vae).startswith("fused, in")
    assert torch.equal(decoded(vae, z).cpu(), found)
    exact = decoded(surgery.optimize(torch.nn.Module.to(vae, FP32), decoder="stock"), z)
    assert psnr(found, exact) >= (50 if dtype == FP32 else psnr(stock, exact))
    assert peak <= stock_peak

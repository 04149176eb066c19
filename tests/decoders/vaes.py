"""Narrow VAEs of the real designs, with every parameter random."""

import copy
import functools

import diffusers
import torch

import surgery

_BLOCKS = dict(down_block_types=("DownEncoderBlock2D",) * 3, up_block_types=("UpDecoderBlock2D",) * 3)
_GROUPS = _BLOCKS | dict(block_out_channels=(16, 32, 32), norm_num_groups=4, latent_channels=16)
_5B = dict(is_residual=True, patch_size=2, in_channels=12, out_channels=12, scale_factor_spatial=16)
CONFIGS = {
    "wan": ("AutoencoderKLWan", dict(base_dim=12, num_res_blocks=1)),
    "wan_5b": ("AutoencoderKLWan", dict(base_dim=4, decoder_base_dim=12, num_res_blocks=1, **_5B)),
    "qwen": ("AutoencoderKLQwenImage", dict(base_dim=12, num_res_blocks=1)),
    "flux": ("AutoencoderKL", _GROUPS | dict(use_post_quant_conv=False, use_quant_conv=False)),
    "flux2": ("AutoencoderKLFlux2", _GROUPS | dict(layers_per_block=1)),
}


def build(kind, config, device="cpu"):
    with torch.device(device):
        vae = getattr(diffusers, kind)(**config).eval().requires_grad_(False)
    generator = torch.Generator(device).manual_seed(0)
    for name, parameter in vae.named_parameters():
        if name.endswith("bias"):
            parameter.normal_(0, 0.2, generator=generator)
        elif "norm" in name:
            parameter.normal_(1, 0.2, generator=generator)
        else:
            parameter.normal_(0, parameter[0].numel() ** -0.5, generator=generator)
    vae.decoder.conv_out.weight *= 0.5  # few pixels are clamped
    return vae


@functools.cache
def _built(name):
    return build(*CONFIGS[name])


def stock(name, device="cpu", dtype=torch.float32):
    return torch.nn.Module.to(copy.deepcopy(_built(name)), device, dtype)


def fused(name, device="cpu", dtype=torch.float32):
    return surgery.optimize(stock(name, device, dtype))


def latents(vae, batch=1, frames=3, height=2, width=3, seed=0):
    conv = vae.decoder.conv_in
    shape = (batch, conv.in_channels, *[frames] * (conv.weight.ndim == 5), height, width)
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(vae.device, vae.dtype)


def decoded(vae, z):
    return vae.decode(z.to(vae.device, vae.dtype)).sample


def stock_result(vae, z):
    """By the stock code, with the same weights, on the CPU and in FP32."""
    twin = surgery.optimize(torch.nn.Module.to(copy.deepcopy(vae), "cpu", torch.float32), decoder="stock")
    return decoded(twin, z)


def psnr(found, expected):
    """Pixels run from -1 to 1."""
    assert found.shape == expected.shape
    return 10 * torch.log10(4 / (found.cpu().double() - expected.cpu().double()).square().mean()).item()


def last_call(vae):
    return surgery.explain(vae).partition("last call: ")[2]

"""The decoder with causal 3D convolutions and RMS norms. It is called for one latent frame after another."""

from typing import Any

import torch
from torch import Tensor, nn

from surgery.decoders.activation import Activation
from surgery.decoders.run import Run, vector
from surgery.ops.pixels.records import Transform

# For each convolution, the latest frames of its input.
Histories = dict[nn.Module, Tensor]


def decoder(
    m: Any, run: Run, z: Tensor, feat_cache: list[Any], feat_idx: list[int], first_chunk: bool = False
) -> Tensor:
    """The stock code hands each video or tile an empty `feat_cache`, so our histories live there too."""
    first = feat_cache[0] is None
    histories = feat_cache[0] = {} if first else feat_cache[0]
    x = run.convolve(_input(run, histories, Activation(run.enter(z)), m.conv_in), m.conv_in)

    x = residual_block(m.mid_block.resnets[0], run, histories, x)
    for attention, resnet in zip(m.mid_block.attentions, m.mid_block.resnets[1:], strict=True):
        x = attention_block(attention, run, x)
        x = residual_block(resnet, run, histories, x)

    for block in m.up_blocks:
        shortcut = getattr(block, "avg_shortcut", None)
        start = None if shortcut is None else x
        for resnet in block.resnets:
            x = residual_block(resnet, run, histories, x)
        for upsampler in filter(
            None, getattr(block, "upsamplers", None) or [getattr(block, "upsampler", None)]
        ):
            if upsampler.mode == "upsample3d" and not first:
                x = double_frames(upsampler.time_conv, run, histories, x)
            x = run.upsample(x.values(), upsampler.resample[1])
        if start is not None and shortcut is not None:
            x.plus(start.values(), spread=shortcut.factor_t)

    h = _input(run, histories, x, m.conv_out, m.norm_out)
    return run.leave(run.convolve(h, m.conv_out, last=True), m.conv_out)


def residual_block(m: Any, run: Run, histories: Histories, x: Activation) -> Activation:
    h: Any = _input(run, histories, x, m.conv1, m.norm1, keep=True)
    h = run.convolve(h, m.conv1)
    h = _input(run, histories, h, m.conv2, m.norm2)
    h = run.convolve(h, m.conv2)
    same = isinstance(m.conv_shortcut, nn.Identity)
    return h.plus(x.values() if same else run.linear(x.values(), m.conv_shortcut))


def attention_block(m: Any, run: Run, x: Activation) -> Activation:
    h = x.transform(Transform(rms=True, scale=vector(m.norm.gamma)), keep=True)
    h = run.attention(*run.linear(h, m.to_qkv).chunk(3, -1))
    return Activation(run.linear(h, m.proj)).plus(x.values())


def double_frames(conv: Any, run: Run, histories: Histories, x: Activation) -> Activation:
    """Each half of the convolution's channels is a frame. One copy puts them in order and adds the bias."""
    y = run.convolve(_input(run, histories, x, conv), conv).terms.values[..., : conv.out_channels]
    halves = y.unflatten(4, (2, -1)).movedim(4, 2)
    frames = torch.add(halves, conv.bias.to(y.dtype).view(2, 1, 1, -1), out=y.new_empty(halves.shape))
    return Activation(frames.flatten(1, 2))


def _input(
    run: Run, histories: Histories, x: Activation, conv: Any, norm: Any = None, keep: bool = False
) -> Tensor:
    """What `conv` reads: `x`, through `norm` and SiLU if there is one, behind the frames that came before."""
    how = Transform() if norm is None else Transform(rms=True, scale=vector(norm.gamma), silu=True)
    past = histories.get(conv)
    if past is None and x.terms.shape[1] == 1:
        frames = kept = x.transform(how, keep)
    else:
        frames, kept = x.transform_after(past, how, keep)
    if run.chunks > 1:
        histories[conv] = kept
    return frames


def miniature(config: dict[str, Any]) -> dict[str, Any]:
    return config | {name: 8 for name in ("base_dim", "decoder_base_dim") if name in config}

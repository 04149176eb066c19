"""The decoder with 2D convolutions and GroupNorms, which is diffusers' `Decoder`."""

from typing import Any

from torch import Tensor

from surgery.decoders.activation import Activation
from surgery.decoders.run import Run, vector
from surgery.ops.pixels.records import GroupNorm


def decoder(m: Any, run: Run, z: Tensor) -> Tensor:
    x = run.convolve(run.enter(z.unsqueeze(2)), m.conv_in)

    x = residual_block(m.mid_block.resnets[0], run, x)
    for attention, resnet in zip(m.mid_block.attentions, m.mid_block.resnets[1:], strict=True):
        x = x if attention is None else attention_block(attention, run, x)
        x = residual_block(resnet, run, x)

    for block in m.up_blocks:
        for resnet in block.resnets:
            x = residual_block(resnet, run, x)
        for upsampler in block.upsamplers or ():
            x = run.upsample(x.values(), upsampler.conv)

    x = run.convolve(_normalized(x, m.conv_norm_out), m.conv_out, last=True)
    return run.leave(x, m.conv_out).squeeze(2)


def residual_block(m: Any, run: Run, x: Activation) -> Activation:
    h: Any = _normalized(x, m.norm1, keep=True)
    h = run.convolve(h, m.conv1)
    h = _normalized(h, m.norm2)
    h = run.convolve(h, m.conv2)
    return h.plus(x.values() if m.conv_shortcut is None else run.linear(x.values(), m.conv_shortcut))


def attention_block(m: Any, run: Run, x: Activation) -> Activation:
    h = _normalized(x, m.group_norm, silu=False, keep=True)
    h = run.attention(run.linear(h, m.to_q), run.linear(h, m.to_k), run.linear(h, m.to_v))
    return Activation(run.linear(h, m.to_out[0])).plus(x.values())


def _normalized(x: Activation, norm: Any, silu: bool = True, keep: bool = False) -> Tensor:
    how = x.group_statistics(GroupNorm(norm.num_groups, norm.eps, vector(norm.weight), vector(norm.bias)))
    return x.transform(how._replace(silu=silu), keep)


def miniature(config: dict[str, Any]) -> dict[str, Any]:
    """Widths that differ stay different, since a block has a shortcut only between those."""
    narrow = {
        name: [8 + 4 * sorted(set(widths)).index(width) for width in widths]
        for name in ("block_out_channels", "decoder_block_out_channels")
        if (widths := config.get(name))
    }
    return config | narrow | {"norm_num_groups": 2}

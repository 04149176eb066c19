import pytest
import torch
from diffusers.models.embeddings import apply_rotary_emb

from surgery import formats
from surgery.errors import KernelError
from surgery.ops.qk import qk_norm
from tests.ops.compare import DTYPES, assert_rounds_alike, both, error, moved, normal

gpu = pytest.mark.gpu


def tables(tokens, head_dim=128):
    angles = (3 * normal(tokens, head_dim // 2, dtype=torch.float32)).repeat_interleave(2, -1)
    return angles.cos(), angles.sin()


@pytest.mark.parametrize("group", [128, 256])
def test_it_is_what_diffusers_computes(device, group):
    x, weight, rope = normal(2, 19, 256), 1 + 0.2 * normal(group), tables(19)
    normed = torch.rms_norm(x.unflatten(-1, (-1, group)), [group], weight, 1e-6).reshape(2, 19, 2, 128)
    found = qk_norm(x.to(device), weight.to(device), 1e-6, 128, rope=moved(rope, device))
    assert_rounds_alike(found.cpu(), apply_rotary_emb(normed, rope, sequence_dim=1).flatten(2))


@gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("width", "group", "head_dim"),
    [(5120, 5120, 128), (1536, 1536, 128), (3072, 128, 128), (96, 32, 32), (48, 48, 24)],
)
def test_matches_the_reference(width, group, head_dim, dtype):
    x, weight = (
        normal(2, 77, 3 * width, dtype=dtype)[..., width : 2 * width],
        1 + 0.2 * normal(group, dtype=dtype),
    )
    x[0, 0] = 0
    assert_rounds_alike(*both(qk_norm, x, weight, 1e-6, head_dim))
    rope = tuple(table[None, :, None] for table in tables(77, head_dim))
    assert_rounds_alike(*both(qk_norm, x, weight, 1e-6, head_dim, rope=rope))
    scales = formats.to_bits(torch.tensor([9.0, 3.0, 1.0]) / 448)
    found, expected = both(qk_norm, x, weight, 1e-6, head_dim, rope=rope, scale=scales, scale_index=1)
    assert (found != expected).float().mean() < 0.002
    assert error(formats.decode_e4m3(found), formats.decode_e4m3(expected)) < 0.005


def test_two_streams_fill_the_joint_buffers(device):
    qkv, weight, rope = moved((normal(2, 80, 768), 1 + 0.2 * normal(128), tables(80)), device)
    _, k, v = qkv.chunk(3, -1)
    keys, values = torch.full_like(k, torch.nan), torch.full_like(v, torch.nan)
    for start, end in ((3, 80), (0, 3)):
        part = slice(start, end)
        qk_norm(
            k[:, part], weight, 1e-6, 128, rope=rope, out=keys, row=start, value=v[:, part], value_out=values
        )
    assert torch.equal(keys, qk_norm(k, weight, 1e-6, 128, rope=rope))
    assert torch.equal(values, v)


@gpu
def test_short_tables_and_buffers_are_refused():
    x, weight, rope = moved((normal(1, 8, 128), normal(128), tables(8)), "cuda")
    with pytest.raises(KernelError, match="RoPE needs 9 positions"):
        qk_norm(x, weight, 1e-6, 128, rope=rope, out=x.new_empty(1, 9, 128), row=1)
    with pytest.raises(KernelError, match="The output"):
        qk_norm(x, weight, 1e-6, 128, out=torch.empty_like(x), row=1)

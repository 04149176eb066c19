import pytest
import torch
from diffusers.models.embeddings import apply_rotary_emb

from surgery import formats
from surgery.errors import KernelError
from surgery.ops.qk import QKNorm, qk_norm
from tests.ops.compare import DTYPES, assert_rounds_alike, both, error, moved, normal

gpu = pytest.mark.gpu


def normed(x, how):
    out = x.new_empty(x.shape, dtype=x.dtype if how.scales is None else torch.uint8)
    qk_norm(x, how, out)
    return out


def tables(*leading, head_dim=128):
    angles = (3 * normal(*leading, head_dim // 2, dtype=torch.float32)).repeat_interleave(2, -1)
    return angles.cos(), angles.sin()


@pytest.mark.parametrize("group", [128, 256])
def test_it_is_what_diffusers_computes(device, group):
    x, weight, rope = normal(2, 19, 256), 1 + 0.2 * normal(group), tables(19)
    heads = torch.rms_norm(x.unflatten(-1, (-1, group)), [group], weight, 1e-6).reshape(2, 19, 2, 128)
    found = normed(*moved((x, QKNorm(weight, 1e-6, 128, *rope)), device))
    assert_rounds_alike(found.cpu(), apply_rotary_emb(heads, rope, sequence_dim=1).flatten(2))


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
    assert_rounds_alike(*both(normed, x, QKNorm(weight, 1e-6, head_dim)))
    rope = tuple(table[None, :, None] for table in tables(77, head_dim=head_dim))
    assert_rounds_alike(*both(normed, x, QKNorm(weight, 1e-6, head_dim, *rope)))
    scales = formats.to_bits(torch.tensor([9.0, 3.0, 1.0]) / 448)
    found, expected = both(normed, x, QKNorm(weight, 1e-6, head_dim, *rope, scales, 1))
    assert (found != expected).float().mean() < 0.002
    assert error(formats.decode_e4m3(found), formats.decode_e4m3(expected)) < 0.005


@pytest.mark.parametrize("first", [0, 5])
@pytest.mark.parametrize("samples", [1, 3])
def test_each_sample_is_turned_by_its_own_table(device, samples, first):
    # The tables are longer than the tokens, so a sample's does not start where the last one's tokens end.
    x, weight = normal(3, 19, 256), 1 + 0.2 * normal(128)
    angles = 3 * normal(samples, 30, 1, 64, dtype=torch.float32)
    rope = (table.repeat_interleave(2, -1) for table in (angles.cos(), angles.sin()))
    out = torch.zeros(3, first + 19, 256, dtype=x.dtype, device=device)
    qk_norm(*moved((x, QKNorm(weight, 1e-6, 128, *rope)), device), out, first)

    pairs = torch.rms_norm(x.view(3, 19, 2, 128), [128], weight, 1e-6).double().view(3, 19, 2, 64, 2)
    turned = torch.view_as_complex(pairs) * torch.exp(1j * angles[:, first : first + 19].double())
    assert_rounds_alike(out[:, first:].cpu(), torch.view_as_real(turned).flatten(2).bfloat16())
    assert not out[:, :first].any()


@pytest.mark.parametrize("shape", [(2, 8, 1), (4, 8, 1), (3, 8), (3, 8, 2), (3, 7, 1), (7,)], ids=str)
def test_tables_for_other_samples_or_fewer_tokens_are_refused(device, shape):
    x, how = moved((normal(3, 8, 256), QKNorm(normal(128), 1e-6, 128, *tables(*shape))), device)
    with pytest.raises(KernelError, match="RoPE needs 8 positions of 128 for 1 or 3 samples"):
        normed(x, how)


def test_two_streams_fill_the_joint_buffers(device):
    qkv, how = moved((normal(2, 80, 768), QKNorm(1 + 0.2 * normal(128), 1e-6, 128, *tables(80))), device)
    _, k, v = qkv.chunk(3, -1)
    keys, values = torch.full_like(k, torch.nan), torch.full_like(v, torch.nan)
    for start, end in ((3, 80), (0, 3)):
        qk_norm(k[:, start:end], how, keys, start, v[:, start:end], values)
    assert torch.equal(keys, normed(k, how))
    assert torch.equal(values, v)


@gpu
def test_short_tables_and_buffers_are_refused():
    x, weight, rope = moved((normal(1, 8, 128), normal(128), tables(8)), "cuda")
    with pytest.raises(KernelError, match="RoPE needs 9 positions"):
        qk_norm(x, QKNorm(weight, 1e-6, 128, *rope), x.new_empty(1, 9, 128), 1)
    with pytest.raises(KernelError, match="The result should be"):
        qk_norm(x, QKNorm(weight, 1e-6, 128), torch.empty_like(x), 1)


@pytest.mark.parametrize("samples", [(), (2,)])
def test_a_complex_table_turns_neighbours(device, samples):
    x, weight, turns = (
        normal(2, 19, 256),
        1 + 0.2 * normal(128),
        (3j * normal(*samples, 19, 64).float()).exp(),
    )
    heads = torch.rms_norm(x.unflatten(-1, (2, 128)), [128], weight, 1e-6)
    expected = torch.view_as_real(
        torch.view_as_complex(heads.float().unflatten(-1, (64, 2))) * turns[..., None, :]
    )
    how = QKNorm(
        weight, 1e-6, 128, torch.view_as_real(turns).reshape(-1, 19, 1, 128), rope="complex", origin=5
    )
    out = torch.zeros(2, 24, 256, dtype=x.dtype, device=device)
    qk_norm(*moved((x, how), device), out, 5)
    assert_rounds_alike(out[:, 5:].cpu(), expected.flatten(2).to(x.dtype))


@pytest.mark.parametrize("rope", ["pairs", "halves"])
@pytest.mark.parametrize(("head_dim", "turned"), [(128, 128), (128, 96), (32, 18), (128, 24)])
def test_rope_over_the_first_columns_of_each_head(device, rope, head_dim, turned):
    x, weight = normal(2, 19, 3 * head_dim), 1 + 0.2 * normal(head_dim)
    angles, pairs = 3 * normal(19, 1, turned // 2).float(), torch.arange(turned // 2)
    first, second = (2 * pairs, 2 * pairs + 1) if rope == "pairs" else (pairs, pairs + turned // 2)
    heads = torch.rms_norm(x.unflatten(-1, (3, head_dim)), [head_dim], weight, 1e-6).float()
    rotated = torch.complex(heads[..., first], heads[..., second]) * (1j * angles).exp()
    heads[..., first], heads[..., second] = rotated.real, rotated.imag
    table = torch.zeros(19, turned)
    table[:, first] = table[:, second] = angles[:, 0]
    found = normed(
        *moved(
            (x, QKNorm(weight, 1e-6, head_dim, table.cos(), table.sin(), rope=rope, turned=turned)), device
        )
    )
    assert_rounds_alike(found.cpu(), heads.flatten(2).to(x.dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_weight_that_counts_from_one(device, dtype):
    x, weight = normal(2, 19, 256), 0.2 * normal(128, dtype=dtype)
    expected = torch.rms_norm(x.float().unflatten(-1, (2, 128)), [128], weight.float() + 1, 1e-5)
    found = normed(*moved((x, QKNorm(weight, 1e-5, 128, weight_offset=1)), device))
    assert_rounds_alike(found.cpu(), expected.flatten(2).to(x.dtype))

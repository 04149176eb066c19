import pytest
import torch

from surgery.errors import KernelError
from surgery.ops.key_places import key_places
from surgery.ops.qk import QKNorm, qk_norm
from tests.ops.compare import assert_rounds_alike, moved, normal


@pytest.mark.parametrize(("masked", "keys"), [(1, 1), (24, 120), (1025, 1025), (512, 75_601)])
def test_kept_keys_come_first_in_their_order(device, masked, keys):
    kept = normal(masked, 4).T > 0  # strided
    kept[0], kept[1] = True, False
    places, lengths = moved(key_places(moved(kept, device), keys), "cpu")
    whole = torch.cat([kept, torch.ones(4, keys - masked, dtype=torch.bool)], 1)
    assert torch.equal(lengths, whole.sum(1).int())
    assert torch.equal(places.argsort(1), (~whole).byte().argsort(dim=1, stable=True))
    assert torch.equal(places.sort(1).values, torch.arange(keys).int().expand(4, -1))


def test_the_qk_kernel_sends_k_and_v_to_their_places(device):
    k, v, angles = normal(2, 30, 256), normal(2, 30, 256, seed=1), normal(30, 128).float()
    how, kept = QKNorm(1 + 0.2 * normal(128), 1e-6, 128, angles.cos(), angles.sin()), normal(2, 11) > 0
    places = key_places(kept.to(device), 30).places
    keys, values = torch.zeros(2, 2, 30, 256, dtype=k.dtype, device=device)
    for part in (slice(0, 11), slice(11, 30)):
        x, on_device, value = moved((k[:, part], how, v[:, part]), device)
        qk_norm(x, on_device, keys, part.start, value, values, places)
    samples = torch.arange(2)[:, None]
    assert torch.equal(values.cpu()[samples, places.cpu()], v)
    assert_rounds_alike(keys.cpu()[samples, places.cpu()], how.applied_to(k))


def test_a_mask_of_another_kind_is_refused():
    for mask in (torch.ones(1, 4), torch.ones(1, 9, dtype=torch.bool), torch.ones(4, dtype=torch.bool)):
        with pytest.raises(KernelError, match="A mask of 8 keys"):
            key_places(mask, 8)

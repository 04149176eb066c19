"""The peer with cuDNN's FP8 attention. torchao's linears need a GPU, so the CPU's stay in BF16."""

import pytest
import torch
import torch.nn.functional as F

from scripts.benchmark import cudnn_attention, models, peers, timing
from scripts.benchmark.runner import step
from tests.support.gpu import needs_cudnn_attention


@pytest.fixture(autouse=True)
def fresh_compiler():
    import torch._dynamo.config
    import torch._inductor.config

    # `peers.compiled` changes these for the whole process.
    dynamo = torch._dynamo.config.patch(recompile_limit=64, fail_on_recompile_limit_hit=True)
    with dynamo, torch._inductor.config.patch(autotune_local_cache=False), torch.no_grad():
        yield
    torch.compiler.reset()


@pytest.mark.parametrize("name", ["flux_1024", "wan_32760"])
def test_each_peer_keeps_its_own_attention_in_shared_modules(name):
    case = models.CASES[name].shrunk(16)
    architecture = models.tiny(case.family, 2)
    stock = models.build(architecture)
    model, inputs = peers.compiled(stock, architecture, fp8=False), models.step_inputs(stock, case)
    plain, eight_bit = (peers.compiled_step(model, inputs, p) for p in (peers.TORCHAO, peers.TORCHAO_CUDNN))
    before = cudnn_attention.calls
    error = timing.relative_error(eight_bit(), step(stock, inputs))
    assert 0 < error < 0.02
    assert torch.equal(plain(), step(stock, inputs))
    assert cudnn_attention.calls - before == 2  # each block's self-attention


def test_a_peer_that_misses_its_attention_is_an_error(monkeypatch):
    model = models.build(models.tiny("wan", 1))
    inputs = models.step_inputs(model, models.CASES["wan_1560"].shrunk(16))
    monkeypatch.setattr(cudnn_attention, "attend", cudnn_attention.dispatch_attention_fn)
    with pytest.raises(RuntimeError, match="made 0 calls"):
        peers.compiled_step(model, inputs, peers.TORCHAO_CUDNN)


def test_the_attention_is_right_to_e4m3s_rounding(device):
    if device == "cuda":
        needs_cudnn_attention()
    rng = torch.Generator().manual_seed(0)
    q, k, v = torch.randn(3, 2, 600, 3, 128, generator=rng).to(device, torch.bfloat16)
    expected = F.scaled_dot_product_attention(*(x.float().transpose(1, 2) for x in (q, k, v))).transpose(1, 2)
    cudnn_attention.attend(q, k, v)
    found = timing.captured(lambda: cudnn_attention.attend(q, k, v), torch.device(device))()
    assert found.dtype == q.dtype and 0.02 < timing.relative_error(found, expected) < 0.08

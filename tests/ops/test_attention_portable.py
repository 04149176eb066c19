"""The attention kernels of GPUs other than Hopper: ours in Triton, and cuDNN's. Both also run on Hopper.

`interpreted_attention.py` runs `TestTriton` again without a GPU.
"""

import importlib.util
import re
import sys

import pytest
import torch
import torch.nn.functional as F

from surgery import formats
from surgery.errors import KernelError, OptionError
from surgery.ops import attention_cudnn
from surgery.ops.attention import attention_fp8, attention_int8
from surgery.ops.operand import DENSE
from tests.ops import interpreter
from tests.ops.gemm_cases import move

attention_triton = pytest.importorskip("surgery.ops.attention_triton")
parameters = pytest.importorskip("surgery.ops.triton_launch").parameters
needs_cudnn = pytest.mark.skipif(importlib.util.find_spec("cudnn") is None, reason="needs the `cudnn` extra")
SCALES = torch.tensor([5.0, 6.0, 7.0]) / 448
# Rounding P to E4M3, which the references do not, moves a result on normal data by 2.7%.
P_ROUNDING = 0.035
LENGTHS = [(1, 1), (77, 129), (300, 77), (130, 640)]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def strided(batch, queries, keys, head_dim, dtype=torch.float32):
    """Q, K and V as slices of merged projections."""
    q = torch.randn(batch, queries, 3, 2, head_dim).to(dtype)[:, :, 1]
    return q, *torch.randn(batch, keys, 2, 2, head_dim).to(dtype).unbind(2)


def to_e4m3(x, scale):
    codes = torch.zeros(*x.shape[:2], 2, *x.shape[2:], dtype=torch.uint8)[:, :, 1]
    return codes.copy_(formats.encode_e4m3(x.float() / scale))


def error(actual, expected):
    return ((actual.cpu().float().flatten(2) - expected.flatten(2)).norm() / expected.norm()).item()


def fp8_reference(q8, k8, v):
    bits = formats.to_bits(SCALES)
    return attention_fp8(q8.flatten(2), k8.flatten(2), (v.float().flatten(2),), bits, v.shape[3], DENSE).dense


@pytest.mark.gpu
class TestTriton:
    @pytest.fixture
    def device(self):
        return "cuda"

    @pytest.fixture
    def dtype(self):
        return torch.bfloat16

    @staticmethod
    def run(device, q, k, v, scales=None):
        """Writes between two other heads' columns, which must stay as they are."""
        wide = torch.full((*q.shape[:2], q.shape[2] + 2, q.shape[3]), 7.0, dtype=v.dtype, device=device)
        out = wide[:, :, 1:-1]
        attention_triton.run(*(move(x, device) for x in (q, k, v)), out, move(scales, device))
        assert (wide[:, :, [0, -1]] == 7).all()
        return out

    @pytest.mark.parametrize("head_dim", [64, 128])
    @pytest.mark.parametrize(("queries", "keys"), LENGTHS)
    def test_int8(self, device, dtype, head_dim, queries, keys):
        q, k, v = strided(2, queries, keys, head_dim, dtype)
        flat = [x.float().flatten(2) for x in (q, k, v)]
        expected = attention_int8(*flat[:2], (flat[2],), head_dim, DENSE).dense
        assert error(self.run(device, q, k, v), expected) < P_ROUNDING

    @pytest.mark.parametrize(("queries", "keys"), LENGTHS)
    def test_static_fp8(self, device, dtype, queries, keys):
        if attention_triton.triton_jit.capability(0) < 89:
            pytest.skip("needs FP8")
        q, k, v = strided(2, queries, keys, 128, dtype)
        q, k = to_e4m3(q, SCALES[0]), to_e4m3(k, SCALES[1])
        assert error(self.run(device, q, k, v, formats.to_bits(SCALES)), fp8_reference(q, k, v)) < P_ROUNDING

    def test_large_key_mean_and_uneven_channels_cost_nothing(self, device, dtype):
        q, k, v = strided(1, 100, 300, 128)
        gains = torch.logspace(-3, 3, 128)
        q[:, 5] = 0
        q, k, v = q.to(dtype), (k + 30 * torch.randn(128)).to(dtype), (v * gains).to(dtype)
        exact = F.scaled_dot_product_attention(*(x.float().transpose(1, 2) for x in (q, k, v))).transpose(
            1, 2
        )
        assert error(self.run(device, q, k, v).cpu() / gains, exact / gains) < 0.05

    def test_uniform_attention_over_many_keys_keeps_the_mean(self, device, dtype):
        keys = 75_600 if device == "cuda" else 1000
        q, k, v = strided(1, 16, keys, 128, dtype)
        out = self.run(device, q * 0, k, v + 3)
        torch.testing.assert_close(out[0, 0].cpu().float(), (v + 3).float().mean((0, 1)), rtol=0.01, atol=0)

    def test_wrong_tensors_are_refused(self, device, dtype):
        q, k, v = strided(1, 8, 8, 32, dtype)
        with pytest.raises(OptionError, match="heads of 64 or 128"):
            self.run(device, q, k, v)
        with pytest.raises(KernelError, match="V should be"):
            self.run(device, q, k, v[:, :4])


def test_triton_code_in_the_interpreter():
    interpreter.run_in_subprocess("interpreted_attention.py")


@pytest.mark.parametrize("capability", [80, 89, 90, 100, 103, 120, 121])
def test_triton_compiles_to_8_bit_tensor_cores_and_fits(capability):
    for dtype, head_dim, static in attention_triton.variants(capability):
        kernels = attention_triton.compile_for(capability, dtype, head_dim, static)
        assert all(kernel.metadata.shared <= 101_376 and parameters(kernel) for kernel in kernels)
        multiplies = " ".join(re.findall(r"\S*mma\S*", kernels[-1].asm["ptx"]))
        assert static or re.search(r"\.s8|kind::i8", multiplies)
        assert capability == 80 or re.search(r"e4m3|f8f6f4", multiplies)


@pytest.mark.gpu
@needs_cudnn
class TestCudnn:
    @pytest.fixture(autouse=True)
    def needs_fp8_attention(self):
        if torch.cuda.get_device_capability()[0] not in (9, 10):
            pytest.skip("needs Hopper or a large Blackwell")

    @staticmethod
    def case(queries, keys):
        q, k, v = strided(2, queries, keys, 128)
        codes = [to_e4m3(x, scale) for x, scale in zip((q, k, v), SCALES, strict=True)]
        on_device = [move(x, "cuda") for x in (*codes, formats.to_bits(SCALES))]
        return on_device, fp8_reference(*codes[:2], v)

    @pytest.mark.parametrize(("queries", "keys"), [(300, 77), (130, 1000)])
    def test_e4m3_result_in_a_wider_operand(self, queries, keys):
        inputs, expected = self.case(queries, keys)
        wide = torch.zeros(2, queries, 5, 128, dtype=torch.uint8, device="cuda")
        scale = torch.tensor([2 / 2688], device="cuda")
        attention_cudnn.run(*inputs, wide[:, :, :2], formats.to_bits(scale), 6.0)
        assert error(formats.decode_e4m3(wide[:, :, :2]) * 6 * scale, expected) < 2**0.5 * P_ROUNDING
        assert not wide[:, :, 2:].any()

    def test_16_bit_result_from_a_replayed_graph(self):
        (inputs, first), (others, second) = self.case(300, 77), self.case(300, 77)
        out = torch.empty(2, 300, 2, 128, dtype=torch.bfloat16, device="cuda")
        attention_cudnn.run(*inputs, out)
        assert error(out, first) < 2**0.5 * P_ROUNDING
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            attention_cudnn.run(*inputs, out)
        for old, new in zip(inputs, others, strict=True):
            old.copy_(new)
        graph.replay()
        assert error(out, second) < 2**0.5 * P_ROUNDING


def test_missing_cudnn_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "cudnn", None)
    with pytest.raises(OptionError, match="`cudnn` extra"):
        attention_cudnn._frontend.__wrapped__()

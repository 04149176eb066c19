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
from surgery.cuda import driver
from surgery.errors import KernelError, OptionError
from surgery.ops.attention import attention, backend
from surgery.ops.attention import cudnn as attention_cudnn
from surgery.ops.attention.problem import Problem
from surgery.ops.records import DENSE
from tests.ops import interpreter
from tests.ops.gemm_cases import move
from tests.support.gpu import needs_cudnn_attention

attention_triton = pytest.importorskip("surgery.ops.attention.triton")
binary_of = pytest.importorskip("surgery.cuda.triton").binary_of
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
    problem = Problem(q8.flatten(2), k8.flatten(2), v.float().flatten(2), v.shape[3], "fp8")
    return attention(problem._replace(scales=formats.to_bits(SCALES)), DENSE).dense


@pytest.mark.gpu
class TestTriton:
    @pytest.fixture
    def device(self):
        return "cuda"

    @pytest.fixture
    def dtype(self):
        return torch.bfloat16

    @staticmethod
    def run(device, q, k, v, scales=None, lengths=None):
        """Writes between two other heads' columns, which must stay as they are."""
        wide = torch.full((*q.shape[:2], q.shape[2] + 2, q.shape[3]), 7.0, dtype=v.dtype, device=device)
        out = wide[:, :, 1:-1]
        attention_triton.run(
            *(move(x, device) for x in (q, k, v)), out, move(scales, device), move(lengths, device)
        )
        assert (wide[:, :, [0, -1]] == 7).all()
        return out

    @pytest.mark.parametrize("head_dim", [64, 128])
    @pytest.mark.parametrize(("queries", "keys"), LENGTHS)
    def test_int8(self, device, dtype, head_dim, queries, keys):
        q, k, v = strided(2, queries, keys, head_dim, dtype)
        flat = [x.float().flatten(2) for x in (q, k, v)]
        expected = attention(Problem(*flat, head_dim, "int8"), DENSE).dense
        assert error(self.run(device, q, k, v), expected) < P_ROUNDING

    @pytest.mark.parametrize(("queries", "keys"), LENGTHS)
    def test_static_fp8(self, device, dtype, queries, keys):
        if driver.capability(0) < 89:
            pytest.skip("needs FP8")
        q, k, v = strided(2, queries, keys, 128, dtype)
        q, k = to_e4m3(q, SCALES[0]), to_e4m3(k, SCALES[1])
        assert error(self.run(device, q, k, v, formats.to_bits(SCALES)), fp8_reference(q, k, v)) < P_ROUNDING

    def test_shared_heads(self, device, dtype):
        _, k, v = strided(2, 1, 70, 64, dtype)
        q, v = torch.randn(2, 9, 4, 64).to(dtype), v * torch.tensor([[1], [3]])
        expected = attention(Problem(*(x.float().flatten(2) for x in (q, k, v)), 64, "int8"), DENSE).dense
        assert error(self.run(device, q, k, v), expected) < P_ROUNDING

    def test_large_key_mean_and_uneven_channels_cost_nothing(self, device, dtype):
        q, k, v = strided(1, 100, 300, 128)
        gains = torch.logspace(-3, 3, 128)
        q[:, 5] = 0
        q, k, v = q.to(dtype), (k + 30 * torch.randn(128)).to(dtype), (v * gains).to(dtype)
        exact = F.scaled_dot_product_attention(*(x.float().transpose(1, 2) for x in (q, k, v))).transpose(
            1, 2
        )
        assert error(self.run(device, q, k, v).cpu() / gains, exact / gains) < 0.05

    def test_weak_keys_count_after_a_sink(self, device, dtype):
        q, k, v = torch.zeros(1, 16, 1, 128), torch.zeros(1, 2048, 1, 128), torch.ones(1, 2048, 1, 128)
        q[..., 0], k[0, 0, 0, 0], v[0, 0] = 128**0.5, 13, 0
        expected = F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2)
        assert error(self.run(device, *(x.to(dtype) for x in (q, k, v))), expected) < 0.08

    def test_uniform_attention_over_many_keys_keeps_the_mean(self, device, dtype):
        keys = 75_600 if device == "cuda" else 1000
        q, k, v = strided(1, 16, keys, 128, dtype)
        out = self.run(device, q * 0, k, v + 3)
        torch.testing.assert_close(out[0, 0].cpu().float(), (v + 3).float().mean((0, 1)), rtol=0.01, atol=0)

    @pytest.mark.parametrize(("kind", "limit"), [("int8", 0.05), ("fp8", 0.07)])
    def test_key_lengths(self, device, dtype, kind, limit):
        if kind == "fp8" and driver.capability(0) < 89:
            pytest.skip("needs FP8")
        lengths = torch.tensor([0, 1, 64, 131, 999], dtype=torch.int32)
        q, k, v = (x[:, :, :1] for x in strided(5, 40, 200, 128, dtype))
        seen = torch.arange(200) < lengths[:, None]
        heads = (x.double().transpose(1, 2) for x in (q, k, v))
        expected = F.scaled_dot_product_attention(*heads, seen[:, None, None]).transpose(1, 2)

        def run(k, v):
            if kind == "int8":
                return self.run(device, q, k, v, None, lengths)
            codes = to_e4m3(q, SCALES[0]), to_e4m3(k, SCALES[1])
            return self.run(device, *codes, v, formats.to_bits(SCALES), lengths)

        found = run(k, v)
        assert not found[0].any()
        for sample in range(1, 5):
            assert error(found[sample, None], expected[sample, None]) < limit, sample
        padding = ~seen[:, :, None, None]
        assert torch.equal(run(k.masked_fill(padding, torch.nan), v.masked_fill(padding, torch.inf)), found)

    def test_a_misaligned_result_is_refused(self, device, dtype):
        q, k, v = move(strided(1, 8, 8, 64, dtype), device)
        with pytest.raises(KernelError, match="16-byte-aligned rows"):
            attention_triton.run(q, k, v, q.new_empty(1, 8, 2, 72)[..., 1:65], None, None)


@pytest.mark.parametrize(
    ("capability", "kind", "head_dim", "key_lengths", "expected"),
    [
        (90, "bf16", 128, True, "hopper"),
        (90, "int8", 64, False, "triton"),
        (100, "fp8", 128, False, "cudnn"),
        (100, "fp8", 128, True, "triton"),
        (120, "fp8", 128, False, "triton"),
        (89, "int8", 32, False, OptionError("heads of 64 or 128")),
        (80, "fp8", 128, False, OptionError("needs an Ada")),
        (100, "bf16", 128, False, OptionError("needs Hopper")),
    ],
)
def test_each_gpu_gets_its_kernel(monkeypatch, capability, kind, head_dim, key_lengths, expected):
    monkeypatch.setattr(driver, "capability", lambda device: capability)
    monkeypatch.setattr("surgery.ops.attention.importlib.util.find_spec", lambda name: name)
    arguments = (kind, torch.device("cuda"), head_dim, key_lengths)
    if isinstance(expected, str):
        assert backend.__wrapped__(*arguments) == expected
    else:
        with pytest.raises(OptionError, match=str(expected)):
            backend.__wrapped__(*arguments)


def test_sparse_attention_never_goes_to_cudnn(monkeypatch):
    monkeypatch.setattr(driver, "capability", lambda device: 100)
    assert backend.__wrapped__("fp8", torch.device("cuda"), 128, False, True) == "triton"


def test_triton_code_in_the_interpreter():
    interpreter.run_in_subprocess("interpreted_attention.py")


@pytest.mark.parametrize("capability", [80, 89, 90, 100, 103, 120, 121])
def test_triton_compiles_to_8_bit_tensor_cores_and_fits(capability):
    for dtype, head_dim, static, lengths in attention_triton.variants(capability):
        kernels = attention_triton.compile_for(capability, dtype, head_dim, static, lengths)
        assert all(kernel.shared_bytes <= 101_376 and binary_of(kernel) for kernel in kernels)
        multiplies = " ".join(re.findall(r"\S*mma\S*", kernels[-1].ptx))
        assert static or re.search(r"\.s8|kind::i8", multiplies)
        assert ("block_scale" in multiplies) == (capability >= 120)
        assert capability == 80 or re.search(r"e4m3|f8f6f4", multiplies)


@pytest.mark.gpu
@needs_cudnn
class TestCudnn:
    @pytest.fixture(autouse=True)
    def needs_fp8_attention(self):
        needs_cudnn_attention()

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
        scale = torch.tensor([2 / 448], device="cuda")
        attention_cudnn.run(*inputs, wide[:, :, :2], formats.to_bits(scale))
        assert error(formats.decode_e4m3(wide[:, :, :2]) * scale, expected) < 2**0.5 * P_ROUNDING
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


@needs_cudnn
def test_a_fault_of_the_install_is_not_blamed_on_the_gpu(monkeypatch):
    def handle(device):
        raise RuntimeError("Multiple libcudart libraries found: libcudart.so.12 and libcudart.so.13")

    monkeypatch.setattr(attention_cudnn, "_handle", handle)
    with pytest.raises(
        KernelError, match=r"frontend failed: Multiple libcudart .* install the `cudnn` extra"
    ):
        attention_cudnn._plan(0, (), torch.uint8)

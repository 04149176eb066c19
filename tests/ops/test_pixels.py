"""The decoders' kernels against their references. tests/decoders compares the references with stock."""

import re

import pytest
import torch

from surgery.errors import KernelError
from surgery.ops import pixels, targets
from surgery.ops.pixels import selftest
from surgery.ops.pixels.records import GroupNorm, Sum, Transform
from surgery.torch_private import tree_leaves
from tests.ops import interpreter
from tests.ops.compare import moved, normal

FP32 = torch.float32
# One rounding, and the hardware's tanh, whose error of up to 2^-11 is multiplied by half of SiLU's input.
TOLERANCES = {torch.bfloat16: 2**-7, torch.float16: 2**-9, FP32: 2**-9}


def sum_of(shape, dtype, folded=False, spread=0, source=0):
    batch, frames, height, width, channels = shape
    stored = (batch, frames, height // 2 + 1, width // 2 + 1, 4 * channels) if folded else shape
    other = (batch, -(-frames // spread), height // 2, width // 2, source) if spread else shape
    terms = normal(*stored, dtype=dtype), normal(channels, dtype=FP32), normal(*other, dtype=dtype, seed=1)
    return Sum(*terms, folded, spread)


def gain(*shape):
    return 1 + normal(*shape, dtype=FP32, seed=2) / 4


def total_for(x):
    """Where a decoder keeps the sum."""
    return x.values if x.values.shape == x.shape else x.values.new_empty(x.shape)


def with_total(x, how):
    return pixels.transform(x, how, total := total_for(x)), total


def statistics(x, norm):
    how = pixels.group_statistics(x, norm, total := total_for(x))
    return how.scale, how.shift, total


def decoders(device):
    """The workload of sanitize.py."""
    for dtype, channels in ((torch.float16, 96), (torch.bfloat16, 1024), (FP32, 5)):
        for variant in ((0, 0), (2, 2 * channels), (0, 0, -channels % 64)):
            for check in selftest.transform_checks(dtype, channels, *variant):
                check.reference(*moved(check.arguments, device))
        norm = GroupNorm(1 if channels == 5 else 32, 1e-6, gain(channels), gain(channels))
        for folded in (False, True):
            statistics(*moved((sum_of((2, 1, 2, 70, channels), dtype, folded), norm), device))


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_the_self_test_expects_finite_values_of_the_narrowest_decoders(channels):
    for check in selftest.transform_checks(torch.float16, channels, 0, 0):
        assert check.reference(*check.arguments).isfinite().all()


def skip_the_cache(monkeypatch):
    """What `interpreter.skip_the_compiler` needs for these kernels."""
    from surgery.ops.pixels import triton

    monkeypatch.setitem(interpreter.TYPES, "fp64", torch.float64)
    monkeypatch.setattr(triton, "_loaded", triton._loaded.__wrapped__)


@pytest.fixture
def on_kernels():
    return lambda function, *arguments: function(*moved(arguments, "cuda"))


@pytest.mark.gpu
class TestKernels:
    @pytest.fixture(params=[torch.float16, torch.bfloat16, FP32])
    def dtype(self, request):
        return request.param

    def run(self, on_kernels, dtype, function, *arguments):
        expected, found = function(*moved(arguments, "cpu")), on_kernels(function, *arguments)
        for ours, theirs in zip(tree_leaves(found), tree_leaves(expected), strict=True):
            limit = TOLERANCES[dtype] if ours.ndim == 5 else 2e-5
            torch.testing.assert_close(ours.cpu(), theirs, rtol=limit, atol=limit, equal_nan=True)
        return found

    # No power of two; a whole tile for each pixel; too few to load 16 bytes.
    @pytest.mark.parametrize(("channels", "width"), [(96, 38), (640, 6), (5, 2)])
    @pytest.mark.parametrize("folded", [False, True])
    def test_the_sum_is_kept_and_normalized(self, on_kernels, dtype, channels, width, folded):
        x = sum_of((1, 1, 2, width, channels), dtype, folded)
        self.run(on_kernels, dtype, with_total, x, Transform(True, gain(channels), silu=True))

    def test_padding_is_not_read(self, on_kernels, dtype):
        x = sum_of((2, 2, 2, 38, 96), dtype)
        x = x._replace(values=torch.nn.functional.pad(x.values, (0, 32), value=torch.nan), padding=32)
        out, _ = self.run(on_kernels, dtype, with_total, x, Transform(True, gain(96), silu=True))
        assert out.isfinite().all()

    def test_each_sample_has_its_scale_and_shift(self, on_kernels, dtype):
        x = Sum(normal(2, 1, 1, 7, 96, dtype=dtype))
        self.run(on_kernels, dtype, pixels.transform, x, Transform(False, gain(2, 96), -gain(2, 96)))
        self.run(on_kernels, dtype, pixels.transform, x, Transform())

    @pytest.mark.parametrize(("earlier", "frames"), [(0, 2), (1, 1), (2, 1), (2, 3)])
    def test_the_past_comes_first_and_the_last_frames_are_kept(self, on_kernels, dtype, earlier, frames):
        past = normal(2, earlier, 1, 5, 96, dtype=dtype, seed=3) if earlier else None
        x = sum_of((2, frames, 1, 5, 96), dtype)
        self.run(on_kernels, dtype, pixels.transform_after, past, x, Transform(True, gain(96), silu=True))

    @pytest.mark.parametrize(("frames", "spread", "source"), [(1, 2, 16), (4, 2, 16), (2, 1, 32)])
    def test_a_residual_is_spread(self, on_kernels, dtype, frames, spread, source):
        x = sum_of((2, frames, 2, 6, 16), dtype, True, spread, source)
        self.run(on_kernels, dtype, with_total, x, Transform())

    def test_a_pixel_outside_fp16s_range_becomes_nan(self, on_kernels, dtype):
        values = normal(1, 1, 1, 4, 96, dtype=FP32) * torch.tensor([1e-5, 1e-3, 1e4, 1e5]).view(4, 1)
        out = self.run(on_kernels, dtype, pixels.transform, Sum(values.to(dtype)), Transform(True, silu=True))
        lost = dtype == torch.float16
        assert out.isnan().any(-1).flatten().tolist() == [lost, False, False, lost]

    # Two blocks in a row; groups whose size is no power of two; a group that is written in two parts.
    @pytest.mark.parametrize(("channels", "groups", "width"), [(1024, 2, 70), (96, 8, 38)])
    @pytest.mark.parametrize("folded", [False, True])
    def test_statistics(self, on_kernels, dtype, channels, groups, width, folded):
        x = sum_of((1 + (width < 64), 1, 2, width, channels), dtype, folded)
        self.run(on_kernels, dtype, statistics, x, GroupNorm(groups, 0.1, gain(channels), -gain(channels)))

    def test_a_large_mean_does_not_cost_the_variance_its_precision(self, on_kernels, dtype):
        x = Sum(normal(1, 1, 2, 38, 96, dtype=dtype), torch.full((96,), 3000.0))
        norm = GroupNorm(2, 1e-6, gain(96), gain(96))
        self.run(on_kernels, dtype, lambda *given: pixels.group_statistics(*given).scale, x, norm)

    def test_a_wrong_tensor_is_refused(self, on_kernels, dtype):
        x = sum_of((1, 2, 2, 4, 16), dtype)
        for wrong, cause in (
            (x._replace(bias=x.bias[:8]), "bias should be"),
            (x._replace(residual=x.residual[:, :1]), "residual should be"),
            (x._replace(values=x.values.transpose(1, 2)), "values should be contiguous"),
            (x._replace(residual=x.residual[:, :, :1, :2, :3], spread=1), "cannot be spread"),
        ):
            with pytest.raises(KernelError, match=cause):
                on_kernels(pixels.transform, wrong, Transform())
        with pytest.raises(KernelError, match="single frames"):
            on_kernels(pixels.group_statistics, x, GroupNorm(2, 1e-6, gain(16), gain(16)))


@pytest.mark.gpu
def test_more_elements_than_32_bits_count():
    if torch.cuda.mem_get_info()[0] < 16e9:
        pytest.skip("needs 16 GB")
    rows = normal(1, 1, 2, 4100, 128, dtype=torch.float16)
    x = torch.zeros((1, 1, 4100, 4100, 128), dtype=torch.float16, device="cuda")
    x[:, :, -2:] = rows.cuda()
    how = Transform(scale=gain(128), silu=True)
    found = pixels.transform(Sum(x), moved(how, "cuda"))[:, :, -2:].cpu()
    torch.testing.assert_close(found, pixels.transform(Sum(rows), how), rtol=2**-9, atol=2**-9)
    scale = pixels.group_statistics(Sum(x), moved(GroupNorm(1, 0.0, gain(128), gain(128)), "cuda")).scale
    torch.testing.assert_close(
        scale[0].cpu(), gain(128) * (rows.float().square().mean() * 2 / 4100) ** -0.5, rtol=1e-3, atol=0
    )


def test_triton_code_in_the_interpreter():
    pytest.importorskip("triton")
    interpreter.run_in_subprocess("interpreted_pixels.py")


@pytest.mark.parametrize("capability", [80, 90, 120])
def test_the_kernels_compile_to_wide_accesses(capability):
    kernels = pytest.importorskip("surgery.ops.pixels.triton")
    spread = [variant for (variant,) in kernels.variants(capability)] if capability == 90 else []
    plain = kernels.Variant("transform_pixels", torch.float16, 96, padding=32)
    for variant in (*spread, plain):
        (kernel,) = kernels.compile_for(capability, variant)
        kernels.compiler.binary_of(kernel)
        assert kernel.shared_bytes <= 1024 * targets.SHARED_KB[capability]
    # Narrow accesses, or a trip through shared memory, would cost the kernel its speed.
    assert kernel.shared_bytes == 0
    assert all(".v4." in access for access in re.findall(r"(?:ld|st)\.global\S*", kernel.ptx))

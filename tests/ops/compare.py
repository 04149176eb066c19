"""Runs an op's kernel and its reference on the same inputs, and compares what they stored."""

import importlib

import torch

from surgery import formats
from surgery.ops.records import Modulation, Store
from surgery.ops.store import dequantize

FORMS = ("dense", "e4m3", "nvfp4")
DTYPES = (torch.bfloat16, torch.float16)


def normal(*shape, dtype=torch.bfloat16, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape))).to(dtype)


def store_for(form, amax=5.0, **fields):
    """A scale from a BF16 amax, as calibration gives it: that puts many values on rounding ties."""
    if form == "dense":
        return Store(**fields)
    scale = formats.to_bits(torch.tensor([amax]).bfloat16().float() / 2688)
    return Store(form, scale, 6.0 if form == "e4m3" else 1.0, **{"dense": False} | fields)


def modulation(*shape, dtype=torch.bfloat16, table=True):
    """Six rows for a `shape` of `(B, D)`, or of `(B, S, D)`. Rows 1 and 4 are scales, and so near one."""
    *leading, width = shape
    ones = torch.tensor([0, 1, 0, 0, 1, 0.0])[:, None]
    values = 0.3 * normal(*leading, 6, width, dtype=dtype)
    if not table:
        return Modulation(values + ones)
    return Modulation(values, formats.to_bits(ones + 0.1 * normal(6, width)))


def moved(value, device):
    if isinstance(value, torch.Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=device).copy_(value)
    if isinstance(value, dict):
        return {key: moved(item, device) for key, item in value.items()}
    if isinstance(value, tuple):
        return getattr(type(value), "_make", tuple)(moved(item, device) for item in value)
    return value


def poison():
    """Fills the allocator's free blocks with E4M3's NaN, so that an unwritten byte shows."""
    torch.cuda.empty_cache()
    sizes = [1 << 26] + [1 << 19] * 16
    blocks = [torch.full((size,), 0x7F, dtype=torch.uint8, device="cuda") for size in sizes]
    del blocks


def both(op, *args, **kwargs):
    """The kernel's result, brought to the CPU, and the reference's."""
    gpu_args, gpu_kwargs = moved(args, "cuda"), moved(kwargs, "cuda")
    poison()
    return moved(op(*gpu_args, **gpu_kwargs), "cpu"), op(*args, **kwargs)


def opcheck(module, *arguments):
    """Whether the op of `surgery.ops.<module>` passes torch's checks, such as on what it writes to."""
    op = importlib.import_module(f"surgery.ops.{module}")._op
    results = torch.library.opcheck(op._op, op._signature.flatten(*arguments))
    return set(results.values()) == {"SUCCESS"}


def error(found, expected):
    found, expected = found.double(), expected.double()
    return ((found - expected).norm() / expected.norm().clamp(min=1e-30)).item()


def assert_equal(found, expected):
    assert found.factor == expected.factor
    for name in ("dense", "codes", "block_scales", "scale", "token_scales"):
        a, b = getattr(found, name), getattr(expected, name)
        assert (a is None) == (b is None), name
        if a is not None and not torch.equal(a, b):
            at = tuple((a != b).nonzero()[0].tolist())
            raise AssertionError(f"{name}: {(a != b).sum()} differ, first at {at}: {a[at]} for {b[at]}")


def assert_rounds_alike(found, expected):
    """For 16-bit results of FP32 arithmetic in another order: a few values may round the other way."""
    assert error(found, expected) < 1e-3
    step = 2 * torch.finfo(found.dtype).eps
    torch.testing.assert_close(found, expected, rtol=step, atol=step * expected.float().abs().mean().item())


def assert_agree(found, expected):
    if expected.dense is not None:
        assert_rounds_alike(found.dense, expected.dense)
    if expected.codes is None:
        return
    assert (found.codes != expected.codes).sum() <= 2 + 0.002 * expected.codes.numel()
    if expected.block_scales is not None:
        rows = expected.codes.shape[0] * expected.codes.shape[1]
        assert (found.block_scales != expected.block_scales).sum() <= 1 + 0.0002 * expected.codes.numel()
        assert not formats.unswizzle(found.block_scales)[rows:].any()
    assert error(dequantize(found, None), dequantize(expected, None)) < 0.01

"""Operands for the GEMM tests, and the comparison of a device's result with the reference's."""

import torch
import torch.nn.functional as F

from surgery import formats
from surgery.cuda import recording
from surgery.ops import gemm
from surgery.ops.records import DENSE, PLAIN, Epilogue, LowRank, Operand, Residual, Store, Weight
from surgery.ops.store import write_reference
from tests.support.gpu import needs_fp8

INPUT_AMAX = 5.0
GELU, SWIGLU = Epilogue("gelu"), Epilogue("swiglu")
# (format of the input, format of the weight)
ROUTES = [("e4m3", "nvfp4"), ("e4m3", "fp8"), ("nvfp4", "nvfp4"), (None, "nvfp4"), (None, "fp8")]


def linear(x, weight, dtype, backend="auto", **options):
    return gemm_for(dtype, backend)(x, weight, **options)


def gemm_for(dtype, backend="auto"):
    """Binds a GEMM to whatever layer it is called with."""

    def call(x, weight, *rest, **options):
        form = None if x.codes is None else "e4m3" if x.block_scales is None else "nvfp4"
        if form == "e4m3" and weight.block_scales is not None and x.data.is_cuda:
            needs_fp8()  # `fp8` mode
        widths = (len(weight.codes) // weight.segments,) * weight.segments
        return gemm.bind(x.data.device, dtype, backend, form, widths)(x, weight, *rest, **options)

    return call


def added_to(*residual):
    return Epilogue(residual=Residual(*residual))


def scale_bits(value):
    return formats.to_bits(torch.tensor([value]))


def make_weight(columns, depth, dtype, format="nvfp4", gains=(1.0,), bias=True):
    """One segment per gain. A product with unit normal input has a deviation of about the gain."""
    largest = 2688.0 if format == "nvfp4" else 448.0
    values = F.pad(torch.randn(columns, depth), (0, formats.padded_width(depth) - depth))
    if format == "nvfp4":
        codes, scales = formats.quantize_nvfp4(values, torch.tensor(5 / largest))
        scales = formats.swizzle(scales)
    else:
        codes, scales = formats.encode_e4m3(values / (5 / largest)), None
    weight_scale = torch.tensor(gains) * (5 / largest / depth**0.5)
    offsets = (0.3 * torch.randn(columns)).to(dtype) if bias else None
    return Weight(codes, scales, formats.to_bits(weight_scale), offsets, uniform=len(set(gains)) == 1)


def make_input(values, format, weight):
    if format is None:
        return Operand(values)
    factor = 6.0 if format == "e4m3" and weight.block_scales is not None else 1.0
    scale = scale_bits(INPUT_AMAX / (448 if weight.block_scales is None else 2688))
    return quantized(values, Store(format, scale, factor, dense=False))


def quantized(values, store):
    out = store.allocate(values, values.shape, values.dtype)
    write_reference(values, out)
    return out.operand


def make_case(route, shape, columns, dtype, **options):
    weight = make_weight(columns, shape[-1], dtype, route[1], **options)
    return make_input(torch.randn(shape).to(dtype), route[0], weight), weight


def make_uncalibrated_case(route, shape, columns, dtype):
    """Tokens of many sizes, with a scale for each. An FP8 weight has one for each row."""
    weight = make_weight(columns, shape[-1], dtype, route[1])
    if route[1] == "fp8":
        weight = with_row_scales(weight)
    values = (torch.randn(shape) * (0.25 + 2 * torch.rand(*shape[:2], 1))).to(dtype)
    return Operand(values) if route[0] is None else quantized(values, Store(route[0], dense=False)), weight


def with_row_scales(weight):
    scales = formats.from_bits(weight.scale)[:1] * (0.5 + torch.rand(len(weight.codes)))
    return weight._replace(scale=formats.to_bits(scales), uniform=False)


def make_store(format, dense=False, amax=4.0):
    return Store(format, scale_bits(amax / 2688), 6.0 if format == "e4m3" else 1.0, dense)


def make_low_rank(batch, tokens, rows, rank, parts, dtype):
    """A term about as large as the product."""
    low, up = torch.randn(batch, tokens, parts * rank), torch.randn(rows, rank) / rank**0.5
    return LowRank(low.to(dtype), up.to(dtype))


def poisoned(store, shape, dtype):
    """`store` with a destination in which every byte is E4M3's NaN."""
    into = store.allocate(torch.empty(0), shape, dtype).operand
    for part in into[:3]:
        if part is not None:
            part.view(torch.uint8).fill_(0x7F)
    return store._replace(into=into)


def move(value, device):
    """Copies the tensors in `value`, keeping their strides and offsets."""
    if isinstance(value, torch.Tensor):
        whole = value.as_strided((value.untyped_storage().nbytes() // value.itemsize,), (1,), 0)
        return whole.to(device, copy=True).as_strided(value.shape, value.stride(), value.storage_offset())
    if isinstance(value, tuple):
        return getattr(type(value), "_make", tuple)(move(item, device) for item in value)
    return value


def assert_agree(actual, expected, fast_accumulation=False):
    """Dense values differ by rounding. Codes are equal, but where such a difference crosses a boundary.

    Hopper's FP8 tensor cores keep about 13 bits of a sum, which moves some more codes.
    """
    assert [part is None for part in actual] == [part is None for part in expected]
    assert actual.factor == expected.factor
    if expected.dense is not None:
        got, want = actual.dense.cpu().float(), expected.dense.float()
        limit = 0.6 * torch.finfo(expected.dense.dtype).eps + 2e-3 * fast_accumulation
        assert (got - want).norm() <= limit * want.norm()
        torch.testing.assert_close(got, want, rtol=4 * limit, atol=20 * limit * want.std().item())
    for got, want in zip(actual[1:4], expected[1:4], strict=True):
        if want is not None:
            assert (got.cpu() == want).float().mean() >= (0.97 if fast_accumulation else 0.995)


def check(device, x, weight, dtype, backend="auto", **options):
    """Runs `linear` on `device` and compares it with the reference. Returns the device's result."""
    moved = {name: move(value, device) for name, value in options.items()}
    actual = linear(move(x, device), move(weight, device), dtype, backend=backend, **moved)
    with torch.no_grad():
        expected = reference(x, weight, dtype, **options)
    assert_agree(actual, expected, x.codes is not None and x.block_scales is None and device == "cuda")
    return actual


def reference(x, weight, dtype, epilogue=PLAIN, to=DENSE, low_rank=None):
    """Calls the registered CPU op itself, so that it stays the reference when `Gemm` is redirected."""
    out = to.allocate(x.data, (*x.data.shape[:2], epilogue.width(len(weight.codes))), dtype)
    gemm._op.dispatch(x, weight, low_rank, epilogue, out, None, dtype, "reference", False)
    return out.operand


def recorded_products(rows, channels, depth, device="cuda"):
    """Three unrelated products, a function that replays their recording, and how many launches that has."""
    sizes = [((1, rows, 256), 1024), ((1, 40, depth), channels), ((1, 40, 336), 256)]
    cases = [move(make_case(("e4m3", "nvfp4"), *size, torch.bfloat16), device) for size in sizes]
    inputs = [x.codes for x, _ in cases]
    held = [part for x, weight in cases for part in (*weight, x.scale) if isinstance(part, torch.Tensor)]
    weights = [lambda part=part: part for part in held]

    def products():
        return [linear(*case, torch.bfloat16, "fixed").dense for case in cases]

    def replay(poisoned=False, _owner_of_the_weights=held):
        return recorded(inputs, [part.data_ptr() for part in inputs], poisoned)

    products()
    expected, recorded = recording.record(products, inputs, weights)
    return expected, replay, sum(isinstance(step, recording.Launch) for step in recorded._steps)

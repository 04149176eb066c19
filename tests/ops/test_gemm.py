"""The packed linear: its reference against first principles, and the GPU back ends against the reference.

`interpreted_gemm.py` runs the tests of `TestBackends` again without a GPU.
"""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

from surgery import formats
from surgery.cuda import driver, recording
from surgery.errors import KernelError, OptionError
from surgery.ops.activation import activation
from surgery.ops.expand import expand
from surgery.ops.gemm import bind, product_reference
from surgery.ops.gemm.problem import Call, check_weight, checked
from surgery.ops.records import (
    DENSE,
    PLAIN,
    Destination,
    Epilogue,
    Modulation,
    Operand,
    Residual,
    Store,
    Weight,
)
from surgery.ops.store import dequantize
from tests.ops import interpreter
from tests.ops.compare import assert_equal, opcheck
from tests.ops.gemm_cases import (
    GELU,
    ROUTES,
    SWIGLU,
    added_to,
    assert_agree,
    check,
    gemm_for,
    linear,
    make_case,
    make_input,
    make_low_rank,
    make_store,
    make_uncalibrated_case,
    make_weight,
    move,
    poisoned,
    quantized,
    reference,
    with_row_scales,
)
from tests.support.gpu import HAS_FP8, STANDS_IN, needs_fp8

BF16 = torch.bfloat16
FP8_MODE, NVFP4_MODE, BF16_MODE = ROUTES[0], ROUTES[2], ROUTES[3]
USUAL_ROUTE = FP8_MODE if HAS_FP8 else BF16_MODE
gpu = pytest.mark.gpu


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("route", ROUTES, ids=str)
def test_reference_approximates_the_unquantized_product(route):
    gains = torch.tensor([1.0, 4.0, 0.25])
    weight = make_weight(96, 336, torch.float32, route[1], tuple(gains.tolist()))
    torch.manual_seed(0)
    matrix = torch.randn(96, 336) * gains.repeat_interleave(32)[:, None] / 336**0.5
    x = torch.randn(2, 40, 336)
    y = linear(make_input(x, route[0], weight), weight, torch.float32).dense - weight.bias
    exact = F.linear(x, matrix)
    for got, want in zip(y.chunk(3, -1), exact.chunk(3, -1), strict=True):
        assert (got - want).norm() / want.norm() < (0.15 if route[1] == "nvfp4" else 0.05)


@pytest.mark.parametrize("format", ["e4m3", "nvfp4"])
def test_reference_epilogues_equal_the_separate_ops(format):
    x, weight = make_case(NVFP4_MODE, (2, 9, 64), 80, BF16)
    rows = Modulation(torch.randn(2, 6, 80), formats.to_bits(torch.randn(6, 80)))
    product, gated = linear(x, weight, BF16).dense, added_to(torch.randn(2, 9, 80).to(BF16), rows, 5)
    for epilogue, store in ((GELU, make_store(format, dense=True)), (gated, DENSE)):
        fused = linear(x, weight, BF16, epilogue=epilogue, to=store)
        assert_equal(fused, activation(product, store, epilogue))


@pytest.mark.parametrize("route", ROUTES[:3], ids=str)
def test_reference_applies_each_tokens_and_each_rows_scale(route):
    x, weight = make_uncalibrated_case(route, (2, 9, 336), 96, torch.float32)
    matrix = weight.decode()[:, :336] * formats.from_bits(weight.scale)[:, None]
    y, exact = linear(x, weight, torch.float32).dense, F.linear(dequantize(x, 336), matrix, weight.bias)
    assert (y - exact).norm() / exact.norm() < (0.03 if route == FP8_MODE else 1e-6)  # the expansion rounds


def test_reference_reads_a_resident_expansion():
    x, weight = make_case(FP8_MODE, (1, 9, 64), 32, BF16)
    other = make_weight(32, 64, BF16)
    resident = weight._replace(expanded=expand(other.codes, other.block_scales, torch.uint8))
    assert_equal(linear(x, resident, BF16), linear(x, other._replace(bias=weight.bias), BF16))
    dense = Operand(torch.randn(1, 9, 64).to(BF16))  # which multiplies the exact codes, as on a GPU
    assert_equal(linear(dense, resident, BF16), linear(dense, weight, BF16))


def test_reference_gives_a_uniform_weight_its_first_scale():
    x, weight = make_case(FP8_MODE, (1, 9, 64), 32, BF16, gains=(1.0, 4.0), bias=False)
    first, second = linear(x, weight, BF16).dense.chunk(2, -1)
    found = linear(x, weight._replace(uniform=True), BF16).dense
    assert torch.equal(found, torch.cat([first, second / 4], -1))


def test_misuse_is_named():
    x, weight = make_case(NVFP4_MODE, (1, 4, 64), 32, BF16)
    with pytest.raises(ValueError, match="64 features, and the weight 128"):
        linear(x, make_weight(32, 128, BF16), BF16)
    with pytest.raises(ValueError, match="needs its scale"):
        linear(x._replace(scale=None), weight, BF16)
    with pytest.raises(ValueError, match="FP8 layer"):
        linear(x, make_weight(32, 64, BF16, "fp8"), BF16)
    with pytest.raises(ValueError, match="no activation"):
        linear(x, weight, BF16, epilogue=Epilogue("gelu", Residual(torch.zeros(1, 4, 32))))


@pytest.mark.parametrize(
    ("capability", "backend", "form", "widths", "expected"),
    [
        (90, "auto", "e4m3", (128, 128), ("hopper", True)),
        (90, "fixed", "e4m3", (256,), ("hopper", False)),
        (90, "fixed", "e4m3", (144,), ("triton", False)),
        (90, "auto", None, (256,), ("triton", True)),
        (100, "auto", "e4m3", (256,), ("triton", True)),
        (90, "cublas", "e4m3", (256,), ("cublas", False)),
    ],
)
def test_binding_picks_the_kernel(monkeypatch, capability, backend, form, widths, expected):
    monkeypatch.setattr("surgery.cuda.driver.capability", lambda device: capability)
    bound = bind(torch.device("cuda"), BF16, backend, form, widths)
    assert (bound.kernel, bound.timed) == expected


def test_binding_names_what_no_gpu_can_run(monkeypatch):
    monkeypatch.setattr("surgery.cuda.driver.capability", lambda device: 80)
    weight = make_weight(32, 64, BF16)
    for dtype, backend, message in (
        (BF16, "cutlass", "'cutlass' is not one of auto"),
        (torch.float32, "auto", "bfloat16 or float16"),
    ):
        with pytest.raises(OptionError, match=message):
            bind(torch.device("cuda"), dtype, backend, "e4m3", (32,))
    for change, message in (
        ({}, "on cpu cannot run on a GPU"),
        ({"scale": torch.ones(1)}, "`scale` should be torch.int32"),
        ({"bias": weight.bias[:16]}, "`bias` should be"),
        ({"block_scales": weight.block_scales[:64]}, "`block_scales` should be"),
        ({"expanded": weight.codes}, "`expanded` should be"),
        ({"codes": weight.codes.T}, "`codes` must be contiguous"),
    ):
        with pytest.raises(KernelError, match=message):
            check_weight(weight._replace(**change))


def test_traces_whole(device):
    x, weight = (move(part, device) for part in make_case(USUAL_ROUTE, (1, 129, 128), 256, BF16))
    store = move(make_store("e4m3", dense=True), device)

    gemm = gemm_for(BF16, "triton")

    def step(x):
        return gemm(x, weight, GELU, store)

    traced = torch.compile(step, fullgraph=True, backend="aot_eager")(x)
    assert_equal(traced, step(x))
    assert opcheck("gemm", x, weight, None, GELU, Destination(*traced), None, BF16, "triton", False)


def test_gpu_code_in_the_interpreter():
    pytest.importorskip("triton")
    interpreter.run_in_subprocess("interpreted_gemm.py")


@gpu
@pytest.mark.parametrize("backend", ["cublas", "triton"])
class TestBackends:
    @pytest.fixture
    def device(self):
        return "cuda"

    @pytest.fixture
    def dtype(self):
        return BF16

    @pytest.mark.parametrize("route", ROUTES, ids=str)
    @pytest.mark.parametrize("gains", [(1.0, 1.0, 1.0), (1.0, 2.0, 0.5)], ids=["uniform", "segments"])
    @pytest.mark.parametrize("columns", [768, 144])  # segments of whole tiles, and within one
    def test_product(self, device, dtype, backend, route, gains, columns):
        check(device, *make_case(route, (1, 77, 336), columns, dtype, gains=gains), dtype, backend)

    @pytest.mark.parametrize("route", ROUTES, ids=str)
    def test_token_and_row_scales(self, device, dtype, backend, route):
        for columns in (336, 12):
            check(device, *make_uncalibrated_case(route, (2, 77, 336), columns, dtype), dtype, backend)

    @pytest.mark.parametrize("route", [FP8_MODE, NVFP4_MODE, BF16_MODE], ids=str)
    @pytest.mark.parametrize("rows", [0, 1, 130])
    def test_twelve_columns_without_bias(self, device, dtype, backend, route, rows):
        x, weight = make_case(route, (1, max(rows, 1), 64), 12, dtype, bias=False)
        if rows:
            check(device, x, weight, dtype, backend)
        else:
            x = Operand(*(None if t is None else t[:, :0] if t.ndim == 3 else t[:0] for t in x[:3]), *x[3:])
            assert linear(move(x, device), move(weight, device), dtype).dense.shape == (1, 0, 12)

    @pytest.mark.parametrize("format", ["e4m3", "nvfp4"])
    @pytest.mark.parametrize("rows", [1, 77, 127, 129, 1560])
    def test_gelu_and_store_write_their_padding(self, device, dtype, backend, format, rows):
        if device == "cpu" and rows > 1000:
            pytest.skip("slow in the interpreter")
        x, weight = make_case((format, "nvfp4"), (1, rows, 128), 336, dtype)
        store = poisoned(make_store(format, dense=True), (1, rows, 336), dtype)
        out = move(check(device, x, weight, dtype, backend, epilogue=GELU, to=store), "cpu")
        assert not out.codes[..., 336 // (2 if format == "nvfp4" else 1) :].any()
        if format == "nvfp4":
            scales = formats.unswizzle(out.block_scales)
            assert not scales[rows:].any() and not scales[:, 21:].any()
        # Given its own dense result, the kernel's quantization is the reference's, bit for bit.
        assert_equal(out, quantized(out.dense, store._replace(into=None)))

    @pytest.mark.parametrize("format", ["e4m3", "nvfp4"])
    @pytest.mark.parametrize(("column", "columns"), [(128, 336), (64, 128), (48, 64), (0, 48)])
    def test_store_at_a_column_leaves_the_others(self, device, dtype, backend, format, column, columns):
        x, weight = make_case((format, "nvfp4"), (2, 70, 128), columns, dtype)
        store = poisoned(make_store(format), (2, 70, 464), dtype)._replace(column=column)
        out = move(check(device, x, weight, dtype, backend, epilogue=GELU, to=store), "cpu")
        written = ~dequantize(out, 464).isnan()
        assert written[..., column : column + columns].all()
        assert written.sum() == 2 * 70 * columns

    @pytest.mark.parametrize("format", ["e4m3", "nvfp4"])
    def test_store_saturates_and_keeps_zero_rows(self, device, dtype, backend, format):
        weight = make_weight(128, 128, dtype, bias=False)
        values = torch.randn(1, 40, 128).to(dtype)
        values[0, 3] = 0
        store = make_store(format, amax=0.3)
        out = check(
            device, make_input(values, format, weight), weight, dtype, backend, epilogue=GELU, to=store
        )
        result = dequantize(move(out, "cpu"), 128)
        assert result.max() == pytest.approx(0.3) and not result[0, 3].any()

    @pytest.mark.parametrize(
        ("batch", "gates", "table"),
        [(1, (1, 6), True), (1, (1, 3), False), (2, (2, 6), True), (2, (2, 70, 6), True), (2, None, False)],
    )
    def test_gate_and_residual(self, device, dtype, backend, batch, gates, table):
        x, weight = make_case(USUAL_ROUTE, (batch, 70, 128), 336, dtype)
        stream, rows = torch.randn(batch, 90, 400).to(dtype)[:, 20:, 32:368], None
        if gates:
            bits = formats.to_bits(torch.randn(gates[-1], 336)) if table else None
            values = torch.randn(*gates, 336).to(torch.float32 if table else dtype)
            rows = Modulation(values, bits)
        check(device, x, weight, dtype, backend, epilogue=added_to(stream, rows, 2))

    @pytest.mark.parametrize(
        ("route", "format"), [(ROUTES[0], "e4m3"), (ROUTES[2], "nvfp4"), (ROUTES[4], None)]
    )
    def test_swiglu_beside_another_producer(self, device, dtype, backend, route, format):
        x, weight = make_case(route, (2, 77, 336), 384, dtype)
        store = poisoned(make_store(format, dense=True), (2, 77, 256), dtype)._replace(column=64)
        store.into.dense[..., :64] = 1
        check(device, x, with_row_scales(weight), dtype, backend, epilogue=SWIGLU, to=store)

    def test_swiglu_with_token_scales(self, device, dtype, backend):
        x, weight = make_uncalibrated_case(USUAL_ROUTE, (1, 140, 128), 256, dtype)
        check(device, x, weight, dtype, backend, epilogue=SWIGLU)

    def test_the_last_producer_writes_the_padding(self, device, dtype, backend):
        # Not unquantized input, for which the library rounds the weights and so moves more codes.
        x, weight = make_case(FP8_MODE if HAS_FP8 else NVFP4_MODE, (1, 40, 64), 128, dtype)
        store = poisoned(make_store("e4m3"), (1, 40, 160), dtype)._replace(column=32)
        assert not check(device, x, weight, dtype, backend, epilogue=GELU, to=store).codes[..., 160:].any()

    @pytest.mark.parametrize("squash", [None, "sigmoid"])
    def test_each_token_picks_its_gate(self, device, dtype, backend, squash):
        x, weight = make_case(USUAL_ROUTE, (2, 77, 64), 256, dtype)
        gates = Modulation(torch.randn(1, 5, 3, 256), picks=torch.randint(5, (1, 77)))
        check(
            device,
            x,
            weight,
            dtype,
            backend,
            epilogue=added_to(torch.randn(2, 77, 256).to(dtype), gates, 2, squash),
        )

    def test_strided_and_misaligned_input(self, device, dtype, backend):
        weight = make_weight(64, 128, dtype)
        wide = torch.randn(2, 50, 400).to(dtype)
        for values in (wide[..., 128:256], wide[:, 10:, :128], wide[..., 3:131]):
            check(device, Operand(values), weight, dtype, backend)

    def test_later_calls_of_a_kind_read_their_own_tensors(self, device, dtype, backend):
        gemm = gemm_for(dtype, backend)
        for offset in (0, 8, 1, 0):  # equal shapes and strides, and once an address that needs a copy
            x, weight = make_case(USUAL_ROUTE, (1, 40, 128), 64, dtype)
            stream = torch.randn(1, 40, 80).to(dtype)[..., offset : offset + 64]
            found = gemm(*move((x, weight, added_to(stream)), device))
            assert_agree(found, reference(x, weight, dtype, added_to(stream)), device == "cuda")

    def test_resident_expansion_is_what_is_read(self, device, dtype, backend):
        x, weight = make_case(FP8_MODE, (1, 40, 128), 64, dtype)
        resident = weight._replace(
            codes=torch.zeros_like(weight.codes),
            expanded=expand(weight.codes, weight.block_scales, torch.uint8),
        )
        out = linear(move(x, device), move(resident, device), dtype, backend)
        assert_agree(out, reference(x, weight, dtype), fast_accumulation=True)

    @pytest.mark.parametrize("route", [FP8_MODE, NVFP4_MODE], ids=str)
    def test_unscaled_sums_do_not_overflow_float16(self, device, backend, route):
        weight = make_weight(64, 512, torch.float16)
        x = make_input(torch.full((1, 8, 512), 5.0).half(), route[0], weight)
        scale = formats.from_bits(weight.scale) * formats.from_bits(x.scale)
        assert (product_reference(x, weight) / scale).abs().max() > 1e7
        check(device, x, weight, torch.float16, backend)

    def test_wrong_tensors_are_refused(self, device, dtype, backend):
        x, weight = (move(part, device) for part in make_case(USUAL_ROUTE, (1, 8, 64), 64, dtype))
        stream = torch.zeros(1, 8, 64, dtype=dtype, device=device)
        with pytest.raises(KernelError, match="The residual should be"):
            linear(x, weight, dtype, backend, epilogue=added_to(stream[:, :4]))
        with pytest.raises(KernelError, match=r"The modulation should be .* \[1, 9, 64\]"):
            linear(x, weight, dtype, backend, epilogue=added_to(stream, Modulation(stream), 8))
        with pytest.raises(KernelError, match="The result should be"):
            linear(x, weight, dtype, backend, to=Store(into=Operand(stream), column=64))


@gpu
class TestKernel:
    """The Triton kernel's variants that a small problem, or this GPU, would not choose."""

    @pytest.fixture
    def device(self):
        return "cuda"

    @pytest.fixture
    def dtype(self):
        return BF16

    @staticmethod
    def run(device, route, x, weight, dtype, tiling, epilogue=PLAIN, to=DENSE):
        from surgery.ops.gemm.methods import Method

        out = move(to, device).allocate(
            move(x.data, device), (*x.data.shape[:2], epilogue.width(len(weight.codes))), dtype
        )
        call = Call(move(x, device), move(weight, device), None, move(epilogue, device), out, dtype)
        Method(route, tiling, True).run(checked(call))
        expected = reference(x, weight, dtype, epilogue, to)
        assert_agree(out.operand, expected, route == "fp8" and device == "cuda")

    @pytest.mark.parametrize("index", range(3))
    def test_every_tiling_over_several_waves(self, device, dtype, index):
        from surgery.ops.gemm import triton

        tilings = triton.tilings(driver.capability(0))
        tiling = tilings[index % len(tilings)]
        rows, columns = (
            (4200, 2384) if device == "cuda" else (1100, 336)
        )  # ragged, and over one group of rows
        x, weight = make_case(USUAL_ROUTE, (1, rows, 336), columns, dtype)
        stream = torch.randn(1, rows, columns).to(dtype)
        gates = Modulation(torch.randn(1, 3, columns).to(dtype))
        route, store = ("fp8", make_store("e4m3")) if HAS_FP8 else ("dense", DENSE)
        self.run(device, route, x, weight, dtype, tiling)
        self.run(device, route, x, weight, dtype, tiling, epilogue=GELU, to=store)
        self.run(device, route, x, weight, dtype, tiling, added_to(stream, gates, 2))
        x, weight = make_case(USUAL_ROUTE, (1, rows // 4, 64), columns // 128 * 128 + 128, dtype)
        self.run(device, route, x, with_row_scales(weight), dtype, tiling, epilogue=SWIGLU, to=store)

    def test_block_scaled_kernel(self, device, dtype):
        """Before Blackwell only the dot is emulated: loads, scale addressing and epilogue are real."""
        from surgery.ops.gemm import triton

        if driver.capability(0) < 90:
            pytest.skip("block scales are loaded by TMA")
        x, weight = make_case(NVFP4_MODE, (2, 150, 336), 336, dtype, gains=(1.0, 2.0, 0.5))
        store = poisoned(make_store("nvfp4", dense=True), (2, 150, 336), dtype)
        # Two tiles of scales each way, with shared memory to spare for the decoded operands.
        tiling = triton.Tiling(128, 256, 64, 8, 2, 16)
        self.run(device, "nvfp4", x, weight, dtype, tiling, epilogue=GELU, to=store)
        x, weight = make_case(NVFP4_MODE, (1, 150, 128), 384, dtype)
        self.run(device, "nvfp4", x, with_row_scales(weight), dtype, tiling, SWIGLU, make_store("nvfp4"))
        self.run(
            device, "nvfp4", *make_uncalibrated_case(NVFP4_MODE, (2, 150, 336), 336, dtype), dtype, tiling
        )


@gpu
@pytest.mark.parametrize("backend", ["cublas", "triton"])
@pytest.mark.parametrize("route", [FP8_MODE, NVFP4_MODE], ids=str)
def test_fused_epilogue_gives_the_unfused_codes(backend, route):
    if STANDS_IN and (backend, route) == ("cublas", FP8_MODE):
        pytest.skip("the library sums as the GPU at hand does, and our kernel as the other would")
    x, weight = (move(part, "cuda") for part in make_case(route, (1, 1560, 1536), 1024, BF16))
    store = move(make_store(route[0]), "cuda")
    fused = linear(x, weight, BF16, "triton", epilogue=GELU, to=store)
    unfused = activation(F.gelu(linear(x, weight, BF16, backend).dense, approximate="tanh"), store)
    assert_agree(fused, move(unfused, "cpu"))


@gpu
@pytest.mark.parametrize("backend", ["auto", "cublas", "triton"])
def test_graph_replay_and_side_stream(backend):
    weight = make_weight(256, 128, BF16)
    first, second = (make_input(torch.randn(1, 129, 128).to(BF16), "e4m3", weight) for _ in range(2))
    x, on_device = move(first, "cuda"), move(weight, "cuda")
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        eager = linear(x, on_device, BF16, backend, epilogue=GELU)
    side.synchronize()
    assert_agree(eager, reference(first, weight, BF16, epilogue=GELU), fast_accumulation=True)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = linear(x, on_device, BF16, backend, epilogue=GELU)
        unseen = linear(x._replace(codes=x.codes[:, :100]), on_device, BF16, backend, epilogue=GELU)
    x.codes.copy_(second.codes)
    graph.replay()
    expected = reference(second, weight, BF16, epilogue=GELU)
    assert_agree(out, expected, fast_accumulation=True)
    assert_agree(unseen, Operand(expected.dense[:, :100]), fast_accumulation=True)


@gpu
def test_first_cuda_work_of_a_thread():
    x, weight = make_case(USUAL_ROUTE, (1, 77, 128), 256, BF16, gains=(1.0, 2.0))
    arguments = move(x, "cuda"), move(weight, "cuda"), BF16
    linear(*arguments, "triton")
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: linear(*arguments, "triton"), range(64)))
    for result in results:
        assert_agree(result, reference(x, weight, BF16), fast_accumulation=True)


@gpu
@pytest.mark.parametrize("backend", ["auto", "cublas", "triton"])
@pytest.mark.parametrize("part", ["codes", "block_scales", "scale", "bias", "expanded", "input scale"])
def test_a_half_moved_layer_is_refused_and_the_context_lives(backend, part):
    x, weight = move(make_case(FP8_MODE, (1, 77, 128), 256, BF16), "cuda")
    weight = weight._replace(expanded=expand(weight.codes, weight.block_scales, torch.uint8))
    gemm = gemm_for(BF16, backend)
    expected = gemm(x, weight)
    if part == "input scale":
        broken = x._replace(scale=x.scale.cpu()), weight
    else:
        broken = x, weight._replace(**{part: getattr(weight, part).cpu()})
    for _ in range(2):  # the refused weight must not count as bound
        with pytest.raises(KernelError, match="on cpu"):
            gemm(*broken)
    torch.cuda.synchronize()
    assert_equal(gemm(x, weight), expected)


@gpu
@pytest.mark.parametrize("backend", ["cublas", "triton"])
def test_offsets_past_32_bits(backend):
    """720p with batched guidance: 151,200 x 15,360 as a result, and then as an input."""
    rows, width = 151_200, 15_360
    x, up = make_case(FP8_MODE, (1, 200, 64), width, BF16)
    down = make_weight(64, width, BF16)
    store = make_store("e4m3")
    tall = move(x, "cuda")._replace(codes=x.codes.cuda().repeat(1, rows // 200, 1))
    hidden = linear(tall, move(up, "cuda"), BF16, backend, epilogue=GELU, to=move(store, "cuda"))
    last = hidden._replace(codes=hidden.codes[:, -200:].cpu(), scale=hidden.scale.cpu())
    assert_agree(last, reference(x, up, BF16, epilogue=GELU, to=store), fast_accumulation=True)
    out = linear(hidden, move(down, "cuda"), BF16, backend).dense
    assert torch.equal(out[:, -200:], out[:, :200])
    expected = product_reference(last, down)
    assert (out[:, -200:].cpu() - expected).norm() / expected.norm() < 0.02


@gpu
def test_residual_whose_strides_span_32_bits():
    x, weight = make_case(USUAL_ROUTE, (2, 70, 128), 336, BF16)
    stream = torch.randn(2, 70, 336).to(BF16)
    spread = torch.empty(2**32 + stream[0].numel(), dtype=BF16, device="cuda")
    spread = spread.as_strided(stream.shape, (2**32, 336, 1)).copy_(stream)
    out = linear(move(x, "cuda"), move(weight, "cuda"), BF16, "triton", epilogue=added_to(spread))
    assert_agree(out, reference(x, weight, BF16, added_to(stream)), fast_accumulation=True)


@gpu
def test_all_positive_sum_is_no_worse_than_the_library():
    """The worst case for Hopper's FP8 accumulator, which truncates."""
    needs_fp8()
    rows, columns, depth = 2048, 2048, 13_824
    a, b = (formats.encode_e4m3(torch.rand(size, depth, device="cuda") * 448) for size in (rows, columns))
    one = torch.ones(1, device="cuda")
    weight = Weight(b, None, formats.to_bits(one))
    exact = formats.decode_e4m3(a).double() @ formats.decode_e4m3(b).double().T
    e4m3 = torch.float8_e4m3fn
    library = torch._scaled_mm(a.view(e4m3), b.view(e4m3).T, one, one, out_dtype=BF16, use_fast_accum=True)
    ours = linear(Operand(codes=a[None], scale=weight.scale), weight, BF16, "triton").dense[0]
    errors = [((result - exact).norm() / exact.norm()).item() for result in (ours, library)]
    print(f"relative error: Triton {errors[0]:.4f}, library {errors[1]:.4f}")
    assert errors[0] <= 1.01 * errors[1]


@pytest.mark.parametrize("backend", ["cublas", "triton", "fixed"])
@pytest.mark.parametrize(("rank", "parts"), [(4, 3), (16, 1)])
def test_low_rank_term(device, backend, rank, parts):
    x, weight = make_case(USUAL_ROUTE, (2, 40, 128), 384, BF16)
    low_rank, residual = make_low_rank(2, 40, 384, rank, parts, BF16), torch.randn(2, 40, 384).to(BF16)
    pairs = zip(low_rank.low.float().chunk(parts, 2), low_rank.up.float().chunk(parts), strict=True)
    y = product_reference(x, weight) + torch.cat([low @ up.T for low, up in pairs], 2)
    for options, expected in (({}, y), ({"epilogue": added_to(move(residual, device))}, y + residual)):
        found = linear(*move((x, weight), device), BF16, backend, low_rank=move(low_rank, device), **options)
        assert (found.dense.cpu() - expected).norm() < 0.005 * expected.norm()


@gpu
@pytest.mark.parametrize("backend", ["fixed", "triton", "cublas"])
def test_a_recording_follows_its_inputs(backend):
    """Each back end passes addresses in its own way: in a struct, as Triton's arguments, or as tensors."""
    x, weight = move(make_case(FP8_MODE, (2, 70, 128), 256, BF16), "cuda")
    gemm = gemm_for(BF16, backend)

    def new_inputs():
        codes = make_input(torch.randn(2, 70, 128).to(BF16), "e4m3", weight).codes
        return [part.cuda() for part in (codes, torch.randn(2, 70, 256).to(BF16), torch.randn(2, 3, 256))]

    def step(codes, stream, gates):
        return gemm(x._replace(codes=codes), weight, added_to(stream, Modulation(gates), 2)).dense

    first, second = new_inputs(), new_inputs()
    weights = [lambda part=part: part for part in (*weight[:4], x.scale)]
    step(*first)
    _, recorded = recording.record(lambda: step(*first), first, weights)
    for inputs in (second, second, first):
        assert torch.equal(recorded(inputs, [part.data_ptr() for part in inputs], True), step(*inputs))

import threading

import pytest
import torch
import torch.nn.functional as F

from surgery import formats
from surgery.errors import KernelError
from surgery.ops.activation import activation
from surgery.ops.records import DENSE, PLAIN, Epilogue, Residual
from surgery.ops.store import dequantize
from tests.ops.compare import (
    DTYPES,
    FORMS,
    assert_agree,
    assert_equal,
    assert_rounds_alike,
    both,
    error,
    modulation,
    moved,
    normal,
    poison,
    store_for,
)

gpu = pytest.mark.gpu
QUANTIZED = FORMS[1:]
GELU = Epilogue("gelu")


@pytest.mark.parametrize(
    ("form", "low", "high"), [("dense", 0, 0.004), ("e4m3", 0.02, 0.03), ("nvfp4", 0.07, 0.11)]
)
def test_gelu_carries_its_formats_error(device, form, low, high):
    x, store = normal(2, 77, 336), store_for(form)
    out = moved(activation(*moved((x, store), device), GELU), "cpu")
    assert low < error(dequantize(out, 336), F.gelu(x.double(), approximate="tanh")) < high


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("split", [128, 48])
def test_two_stores_fill_one_operand(device, form, split):
    x, store = moved((normal(2, 67, 592), store_for(form, dense=True)), device)
    if x.is_cuda:
        poison()
    into = store.allocate(x, x.shape, x.dtype).operand
    activation(x[..., split:], store._replace(into=into, column=split))
    activation(x[..., :split], store._replace(into=into))
    assert_equal(into, activation(x, store))


@gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("form", QUANTIZED)
def test_quantizing_is_bit_exact(form, dtype):
    # Row counts around the 128-row scale tile; 336 needs K padded; an amax of 0.4 is 10x too small.
    for rows in (1, 77, 127, 129, 1560):
        for amax in (5.0, 0.4, 5.25, 3e4):
            x = normal(1, rows, 336, dtype=dtype)
            x[0, 0, :16], x[0, rows // 2, 16:] = 0, -0.0
            assert_equal(*both(activation, x, store_for(form, amax)))


@gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("form", QUANTIZED)
def test_every_16_bit_value_is_bit_exact(form, dtype):
    every = torch.arange(-(2**15), 2**15).short().view(dtype).nan_to_num(0, torch.inf, -torch.inf)
    shuffled = every[torch.randperm(2**16, generator=torch.Generator().manual_seed(0))]
    for amax in (5.0, 0.013, 2688.0):
        assert_equal(
            *both(activation, torch.stack([every, shuffled]).view(1, 128, 1024), store_for(form, amax))
        )


@pytest.mark.parametrize("form", QUANTIZED)
def test_nan_is_not_hidden(device, form):
    x, store = normal(1, 3, 64), store_for(form)
    x[0, 1, 20] = torch.nan
    values = dequantize(moved(activation(*moved((x, store), device)), "cpu"), 64)
    assert values.isnan().any(-1).tolist() == [[False, True, False]]


@gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("form", FORMS)
def test_every_option_matches_the_reference(form, dtype):
    x, store = normal(2, 200, 3200, dtype=dtype)[:, 3:, 64:3136], store_for(form, dense=True)
    assert_agree(*both(activation, x, store, GELU))
    residual, smoothing = Residual(normal(*x.shape, dtype=dtype)), formats.to_bits(normal(3072).exp())
    assert_equal(*both(activation, x, store, Epilogue(residual=residual), smoothing))
    if form == "dense":
        assert_equal(*both(activation, x, store, PLAIN, smoothing))
        x, residual, smoothing = moved((x, residual, smoothing), "cuda")
        in_steps = activation(activation(x, DENSE, GELU).dense, DENSE, Epilogue(residual=residual), smoothing)
        assert_equal(activation(x, DENSE, Epilogue("gelu", residual), smoothing), in_steps)


def test_the_residual_is_the_block_formula(device):
    stream, y, rows = normal(2, 9, 336), normal(2, 9, 336, seed=1), modulation(2, 336)
    found = activation(*moved((y, DENSE, Epilogue(residual=Residual(stream, rows, 2))), device))
    gate = (rows.values.double() + formats.from_bits(rows.table))[:, 2:3]
    assert_rounds_alike(found.dense.cpu(), (stream + y * gate).bfloat16())


@gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("gates", ["per sample", "per token", "shared", "FP32 without a table", "none"])
def test_gate_and_residual_are_exact(gates, form, dtype):
    store, width = store_for(form, 8.0, dense=True), 3072 + 336
    stream, y = normal(2, 150, width, dtype=dtype)[:, 21:], normal(2, 129, width, dtype=dtype)
    rows = {
        "per sample": lambda: modulation(2, width, dtype=dtype),
        "per token": lambda: modulation(2, 129, width, dtype=dtype),
        "shared": lambda: modulation(1, width, dtype=dtype),
        "FP32 without a table": lambda: modulation(2, width, dtype=torch.float32, table=False),
        "none": lambda: None,
    }[gates]()
    assert_equal(*both(activation, y, store, Epilogue(residual=Residual(stream, rows, 5))))


@gpu
@pytest.mark.parametrize("form", FORMS)
def test_offsets_are_64_bit(form):
    store = moved(store_for(form), "cuda")
    wide = torch.empty(2, 75600, 2 * 15360, dtype=torch.bfloat16, device="cuda")  # spans over 2^32 elements
    x = wide[..., 15360:].normal_()
    # The last 160 rows start on a scale tile.
    found, tail = (activation(y, store, Epilogue(residual=Residual(y))) for y in (x, x[1:, -160:]))
    for a, b in zip(found[:2], tail[:2], strict=True):
        assert a is None or torch.equal(a[1:, -160:], b)
    assert tail.block_scales is None or torch.equal(found.block_scales[-256:], tail.block_scales)


@gpu
def test_graph_replay_side_stream_and_thread():
    x, store = moved((normal(1, 129, 336), store_for("nvfp4")), "cuda")
    activation(x, store)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = activation(activation(x, DENSE, GELU).dense, store)
    x.copy_(normal(1, 129, 336, seed=1))
    graph.replay()
    expected = activation(activation(x, DENSE, GELU).dense, store)
    assert_equal(captured, expected)

    results, stream = [], torch.cuda.Stream()
    thread = threading.Thread(target=lambda: results.append(activation(x, store)))
    thread.start()
    thread.join()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        late = torch.zeros_like(x)
        torch.cuda._sleep(10**7)
        results.append(activation(late.copy_(x), store))
    stream.synchronize()
    assert_equal(*results)


@gpu
def test_wrong_tensors_are_refused():
    x = normal(1, 4, 64).cuda()
    with pytest.raises(KernelError, match="bfloat16 or float16"):
        activation(x.float(), DENSE)
    with pytest.raises(KernelError, match="input scale on that device"):
        activation(x, store_for("e4m3"))
    with pytest.raises(KernelError, match="multiples of 16"):
        activation(x[..., :40], DENSE)
    with pytest.raises(KernelError, match="The residual should be"):
        activation(x, DENSE, Epilogue(residual=Residual(x[:, :2])))
    with pytest.raises(KernelError, match="The modulation should be"):
        activation(x, DENSE, Epilogue(residual=Residual(x, moved(modulation(1, 64), "cuda"), 6)))


@gpu
def test_misaligned_and_transposed_inputs():
    x, store = moved((normal(1, 64, 80), store_for("e4m3")), "cuda")
    for view in (x[..., 3:67], x.transpose(1, 2)):
        assert_equal(activation(view, store), activation(view.contiguous(), store))

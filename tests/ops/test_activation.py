import threading

import pytest
import torch
import torch.nn.functional as F

from surgery import formats
from surgery.errors import KernelError
from surgery.ops.activation import activation
from surgery.ops.operand import DENSE
from surgery.ops.store import dequantize
from tests.ops.compare import (
    DTYPES,
    FORMS,
    assert_agree,
    assert_equal,
    both,
    error,
    moved,
    normal,
    poison,
    store_for,
)

gpu = pytest.mark.gpu
QUANTIZED = FORMS[1:]


@pytest.mark.parametrize(
    ("form", "low", "high"), [("dense", 0, 0.004), ("e4m3", 0.02, 0.03), ("nvfp4", 0.07, 0.11)]
)
def test_gelu_carries_its_formats_error(device, form, low, high):
    x, store = normal(2, 77, 336), store_for(form)
    out = moved(activation(*moved((x, store), device), gelu=True), "cpu")
    assert low < error(dequantize(out, store, 336), F.gelu(x.double(), approximate="tanh")) < high


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("split", [128, 48])
def test_two_stores_fill_one_operand(device, form, split):
    x, store = moved((normal(2, 67, 592), store_for(form, dense=True)), device)
    if x.is_cuda:
        poison()
    into = store.allocate(x, x.shape, x.dtype)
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
    values = dequantize(moved(activation(*moved((x, store), device)), "cpu"), store, 64)
    assert values.isnan().any(-1).tolist() == [[False, True, False]]


@gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("form", FORMS)
def test_every_option_matches_the_reference(form, dtype):
    x, store = normal(2, 200, 3200, dtype=dtype)[:, 3:, 64:3136], store_for(form, dense=True)
    assert_agree(*both(activation, x, store, gelu=True), store)
    options = {"addend": normal(*x.shape, dtype=dtype), "smoothing": formats.to_bits(normal(3072).exp())}
    assert_equal(*both(activation, x, store, **options))


@gpu
@pytest.mark.parametrize("form", FORMS)
def test_offsets_are_64_bit(form):
    store = moved(store_for(form), "cuda")
    wide = torch.empty(2, 75600, 2 * 15360, dtype=torch.bfloat16, device="cuda")  # spans over 2^32 elements
    x = wide[..., 15360:].normal_()
    found, tail = activation(x, store), activation(x[1:, -160:], store)  # 160 rows start on a scale tile
    for a, b in zip(found[:2], tail[:2], strict=True):
        assert a is None or torch.equal(a[1:, -160:], b)
    assert tail.block_scales is None or torch.equal(found.block_scales[-256:], tail.block_scales)


@gpu
def test_graph_replay_side_stream_and_thread():
    x, store = moved((normal(1, 129, 336), store_for("nvfp4")), "cuda")
    activation(x, store)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = activation(activation(x, DENSE, gelu=True).dense, store)
    x.copy_(normal(1, 129, 336, seed=1))
    graph.replay()
    expected = activation(activation(x, DENSE, gelu=True).dense, store)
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
    with pytest.raises(KernelError, match="addend"):
        activation(x, DENSE, addend=x[:, :2])


@gpu
def test_misaligned_and_transposed_inputs():
    x, store = moved((normal(1, 64, 80), store_for("e4m3")), "cuda")
    for view in (x[..., 3:67], x.transpose(1, 2)):
        assert_equal(activation(view, store), activation(view.contiguous(), store))

"""Each fused decoder beside the stock one: time, error, peak memory, and where the time goes."""

import functools
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import diffusers
import numpy as np
import torch
from diffusers.video_processor import VideoProcessor
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

import surgery

from . import timing
from .results import Record, Results, checked
from .runner import release_memory
from .settings import Settings

LEAST_PSNR = 50  # of an FP32 VAE; a BF16 one has to match the stock decoder's
TOP_KERNELS = 12


class Case(NamedTuple):
    kind: str
    config: dict[str, Any]
    tiny: dict[str, Any]  # the entries that make a toy of it
    dtype: torch.dtype
    latents: tuple[int, ...]
    speedups: tuple[float, ...] = ()  # the floor, and perhaps an aim
    aim_ms: float | None = None


_NARROW = {"base_dim": 4, "num_res_blocks": 0, "dim_mult": [1, 1], "temperal_downsample": [True]}
_5B = {"base_dim": 160, "decoder_base_dim": 256, "z_dim": 48, "is_residual": True, "patch_size": 2}
_5B |= {"in_channels": 12, "out_channels": 12, "scale_factor_spatial": 16}
_FLUX = {"block_out_channels": (128, 256, 512, 512), "layers_per_block": 2, "latent_channels": 16}
_FLUX |= {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
_FLUX |= {"use_quant_conv": False, "use_post_quant_conv": False}
_FEW_GROUPS = {"block_out_channels": (8, 8, 16, 16), "norm_num_groups": 2, "layers_per_block": 0}
CASES = {
    "flux_1024": Case("AutoencoderKL", _FLUX, _FEW_GROUPS, torch.bfloat16, (16, 128, 128), (2.5,), 25),
    "wan_480p": Case("AutoencoderKLWan", {}, _NARROW, torch.float32, (16, 21, 60, 104), (3.2,), 600),
    "wan_720p": Case("AutoencoderKLWan", {}, _NARROW, torch.float32, (16, 21, 90, 160), (2.8, 3.5)),
    "wan_5b_720p": Case(
        "AutoencoderKLWan",
        _5B,
        _NARROW | {"decoder_base_dim": 4},
        torch.float32,
        (48, 31, 44, 80),
        (2.8, 3.5),
    ),
    "qwen_1328": Case("AutoencoderKLQwenImage", {}, _NARROW, torch.bfloat16, (16, 1, 166, 166)),
}


def decoders(settings: Settings, results: Results) -> None:
    for name, case in CASES.items():
        results.attempt(("decoders", name, "fused"), _compare, settings, case)
        release_memory()
    results.attempt(("decoders", "wan_480p", "post-processing"), _postprocessing, settings)


def profiles(settings: Settings, results: Results) -> None:
    for name in ("flux_1024", "wan_480p", "wan_5b_720p"):
        if ("decoder_profile", name, "all") not in results.records:
            results.attempt(("decoder_profile", name, "all"), _profile, settings, results, name)
            release_memory()


def targets(results: Results) -> Iterator[tuple[str, float | None, str, float]]:
    """The fields of each `Target`. A row whose output is wrong has no values."""
    for name, case in CASES.items():
        record = {
            field: results.value("decoders", name, "fused", field) for field in ("speedup", "ms", "memory")
        }
        for label, bound in zip(("", "aim, "), case.speedups, strict=False):
            yield f"{name} decoder: {label}fused / stock", record["speedup"], ">=", bound
        if case.aim_ms:
            yield f"{name} decoder: aim, ms", record["ms"], "<=", case.aim_ms
        yield f"{name} decoder: peak memory / stock's", record["memory"], "<=", 1.0


def psnr(found: Tensor, expected: Tensor) -> float:
    """Pixels run from -1 to 1."""
    return -10 * math.log10((found.float() - expected).square_().mean().item() / 4 + 1e-30)


def _vae_and_latents(settings: Settings, case: Case) -> tuple[Any, Tensor]:
    channels, *axes = case.latents
    shape = (1, channels, *(min(size, 2) if settings.tiny else size for size in axes))
    torch.manual_seed(0)
    with settings.device:
        vae = getattr(diffusers, case.kind)(**case.config | (case.tiny if settings.tiny else {})).eval()
        return nn.Module.to(vae, case.dtype), torch.randn(shape).to(case.dtype)


def _compare(settings: Settings, case: Case) -> Record:
    """The reference is the stock decoder in FP32, as PyTorch runs it: cuDNN may use TF32."""
    vae, z = _vae_and_latents(settings, case)
    stock, expected = _measured(vae, z)
    fused, found = _measured(surgery.optimize(vae), z)
    report = surgery.explain(vae)
    record = {**fused, "stock_ms": stock["ms"], "stock_peak_gb": stock["peak_gb"]}
    record |= {
        "speedup": stock["ms"] / fused["ms"],
        "memory": fused["peak_gb"] and fused["peak_gb"] / stock["peak_gb"],
    }
    if case.dtype != torch.float32:
        exact = nn.Module.to(surgery.optimize(vae, decoder="stock"), torch.float32).decode(z.float()).sample
        record["stock_psnr"], expected = psnr(expected, exact), exact
    record["psnr"], least = psnr(found, expected), record.get("stock_psnr", LEAST_PSNR)
    return checked(
        record,
        ("last call: fused, in" in report or not z.is_cuda, f"not fused: {report}"),
        (expected.std().item() > 0.05, "the reference is blank"),
        (record["psnr"] >= least, f"wrong output: {record['psnr']:.1f} dB, under {least:.1f}"),
    )


def _measured(vae: Any, z: Tensor) -> tuple[Record, Tensor]:
    """The peak leaves out the weights. Three latent frames meet every shape that a longer video does."""
    start = time.perf_counter()
    vae.decode(z[:, :, :3] if z.ndim == 5 else z)
    timing.synchronize(z.device)
    record = {"warming_s": time.perf_counter() - start, "peak_gb": None}
    if z.is_cuda:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
    start = time.perf_counter()
    out = vae.decode(z).sample
    timing.synchronize(z.device)
    record["ms"] = 1e3 * (time.perf_counter() - start)
    if z.is_cuda:
        record["peak_gb"] = (torch.cuda.max_memory_allocated() - before) / 1e9
        if record["ms"] < 4000:  # the allocator was still growing, which a longer call hardly notices
            record["ms"] = min(record["ms"], _wall_ms(lambda: vae.decode(z), z.device, record["ms"]))
    return record, out


def _wall_ms(call: Callable[[], Any], device: torch.device, about_ms: float) -> float:
    """The median of calls that fill half a second, each followed by a synchronization as in a pipeline."""
    times = []
    for _ in range(math.ceil(500 / about_ms)):
        start = time.perf_counter()
        call()
        timing.synchronize(device)
        times.append(1e3 * (time.perf_counter() - start))
    return sorted(times)[len(times) // 2]


def _postprocessing(settings: Settings) -> Record:
    """What a pipeline does with the decoder's result, for its default `output_type="np"`."""
    vae = diffusers.AutoencoderKLWan(**_NARROW)
    pipe = diffusers.WanPipeline(tokenizer=None, text_encoder=None, vae=vae, scheduler=None)
    surgery.configure(pipe, decoder="fused")
    video = torch.randn((1, 3, 81, *((8, 8) if settings.tiny else (480, 832))), device=settings.device)
    calls = {
        field: functools.partial(processor.postprocess_video, video)
        for field, processor in (("ms", pipe.video_processor), ("stock_ms", VideoProcessor()))
    }
    equal = np.array_equal(calls["ms"](), calls["stock_ms"]())
    record = {field: _wall_ms(call, settings.device, 200) for field, call in calls.items()}
    return checked(record | {"speedup": record["stock_ms"] / record["ms"]}, (equal, "wrong output"))


def _profile(settings: Settings, results: Results, name: str) -> Record:
    """Of at most six latent frames. Adds a row for each kernel, and for each shape of convolution."""
    vae, z = _vae_and_latents(settings, CASES[name])
    z = z[:, :, :6] if z.ndim == 5 else z
    surgery.optimize(vae).decode(z)
    with _Convolutions() as convolutions:
        vae.decode(z)
    kernels = timing.trace(lambda: vae.decode(z), settings.device)
    total = sum(ms for _, ms in kernels.values())
    top = sorted(kernels.items(), key=lambda item: -item[1][1])[:TOP_KERNELS]
    rows = {
        f"{rank}. {kernel[:90]}": {"launches": n, "ms": ms} for rank, (kernel, (n, ms)) in enumerate(top, 1)
    }
    for row, record in (rows | convolutions.rows()).items():
        results.records["decoder_profile", name, row] = record | {"share": record["ms"] / total}
    return {"launches": sum(count for count, _ in kernels.values()), "ms": total, "share": 1.0}


class _Convolutions(TorchFunctionMode):
    """Times each convolution on a GPU. cuDNN's kernel names do not tell their shapes."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[str, int, Any, Any]] = []

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if function not in (torch.conv2d, torch.conv3d) or not args[0].is_cuda:
            return function(*args, **kwargs or {})
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        out = function(*args, **kwargs or {})
        end.record()
        x, filters = args[:2]
        shape = f"filters {list(filters.shape)} on {list(x.shape)}"
        self.calls.append((shape, 2 * out.numel() * math.prod(filters.shape[1:]), start, end))
        return out

    def rows(self) -> dict[str, Record]:
        launches, work, times = Counter(), Counter(), Counter()
        for shape, operations, start, end in self.calls:
            end.synchronize()
            launches[shape] += 1
            work[shape] += operations
            times[shape] += start.elapsed_time(end)
        return {
            shape: {"launches": launches[shape], "ms": ms, "tflop_s": work[shape] / ms / 1e9}
            for shape, ms in times.most_common(TOP_KERNELS)
        }

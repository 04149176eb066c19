"""Quantizes a source's layers while they are written. It needs torch, so it is imported only for that."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch

from surgery import rounding
from surgery.checkpoint.bands import Bands, in_bands_of, joined
from surgery.checkpoint.descriptors import Layer
from surgery.checkpoint.files.write import WORKERS
from surgery.checkpoint.findings import fault
from surgery.checkpoint.pack import Quantize
from surgery.checkpoint.source.linears import Rows
from surgery.checkpoint.source.transformer import Source

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64}
# Weights in one band: a CPU works in its cache, and a GPU needs enough to outlast a launch.
_BAND = {"cpu": 1 << 19, "cuda": 1 << 23}
_GPU_BYTES = 2 << 30  # that the workers' bands take together
_MOST_WORKERS = 32
_all_cores = threading.Lock()


@contextmanager
def processor() -> Iterator[tuple[Quantize, int]]:
    """The current GPU if it has room, or else the cores that torch may use, with a layer on each.

    Yields the function that quantizes there, and the number of workers that should call it.
    """
    if torch.cuda.is_available() and torch.cuda.mem_get_info()[0] > _GPU_BYTES:
        yield partial(quantized_codes, torch.device("cuda", torch.cuda.current_device())), WORKERS
        return
    with _all_cores:
        cores = torch.get_num_threads()
        torch.set_num_threads(1)  # or each worker would start a thread for every core
        try:
            yield partial(quantized_codes, torch.device("cpu")), min(max(cores, WORKERS), _MOST_WORKERS)
        finally:
            torch.set_num_threads(cores)


def quantized_codes(
    device: torch.device, source: Source, layer: Layer, scales: dict[str, np.ndarray]
) -> Bands:
    """The layer's codes. After the last, `scales` has `weight_scale_bits` and any row-major `block_scales`.

    FP8 reads each weight once. NVFP4 reads it twice, since its one tensor scale comes before any code.
    """
    parts = [source.dense[f"{segment.name}.weight"].of(segment) for segment in layer.segments]
    found: list[list[np.ndarray]] = [[] for _ in parts]

    def bands(part: Rows) -> Iterator[torch.Tensor]:
        chunks = (chunk.reshape(-1, part.tensor.row_bytes) for chunk in source.chunks(part))
        for band in in_bands_of(max(1, _BAND[device.type] // layer.in_features), chunks):
            weight = torch.from_numpy(band).view(_DTYPES[part.tensor.dtype]).to(device)
            if weight.dtype == torch.float64 and not weight.float().isfinite().all():
                raise fault(part.tensor.file, part.tensor.name, "It overflows FP32.", "Check the model.")
            yield weight

    def encode(part: Rows, kept: list[np.ndarray]) -> Bands:
        for weight in bands(part):
            if layer.format == "nvfp4":
                codes, own = rounding.to_nvfp4(weight, tensor_scale)
            else:
                own = rounding.fp8_scales(rounding.row_maxima(weight))
                codes = rounding.to_fp8(weight, own)
            kept.append(own.view(len(own), -1).cpu().numpy())
            yield codes.cpu().numpy()

    if layer.format == "nvfp4":
        maxima = [rounding.row_maxima(weight) for part in parts for weight in bands(part)]
        tensor_scale = rounding.nvfp4_scale(torch.cat(maxima))
        scales["weight_scale_bits"] = (
            tensor_scale.cpu().numpy().repeat(layer.out_features if layer.row_scales else len(parts))
        )
    yield from joined(layer, [encode(part, kept) for part, kept in zip(parts, found, strict=True)])
    by_row = np.concatenate(list(joined(layer, [iter(kept) for kept in found])))
    scales["block_scales" if layer.format == "nvfp4" else "weight_scale_bits"] = by_row

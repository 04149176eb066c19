"""Quantizes a pipeline or a transformer that is in memory already, as `convert` would on disk."""

from typing import Any, TypeVar

import torch
from torch import nn

from surgery import progress
from surgery.checkpoint.choice import Patterns, Request
from surgery.errors import OptionError
from surgery.options import NAMES, Options, also_takes
from surgery.runtime import recovery
from surgery.runtime.configure import apply_options, checked_options
from surgery.runtime.decoder import checked_decoder, choose_decoder, is_vae
from surgery.runtime.loaded import is_loaded, transformers_of
from surgery.runtime.repacking import Repacking

Subject = TypeVar("Subject")


@also_takes(*NAMES)
def optimize(
    x: Subject, format: str = "fp8", *, ignore: Patterns = None, decoder: str | None = None, **options: Any
) -> Subject:
    """Quantizes the block linears of `x` in place, without data, and puts it on our kernels. Returns `x`.

    Whatever is refused is refused before anything changes. `save_pretrained` afterwards writes a re-packed
    checkpoint. Enable offloading, step caches and compilation afterwards; a loaded LoRA may stay.

    Args:
        x: A pipeline, a transformer, a ControlNet or a VAE, on the GPU or the CPU. A VAE keeps its weights.
            A model that is packed already keeps its weights, and takes only `options`.
        format: "fp8" or "nvfp4".
        ignore: Patterns for the modules to spare, such as "blocks.0" or "*.attn2.*".
        decoder: "fused" or "stock", for the VAE. One that is given by itself is fused by default.
        **options: Those of `configure`.

    Raises:
        OptionError: A bad value, or a model that is not the stock one any more.
        CheckpointError: A weight is NaN or infinite.
    """
    request, chosen = Request.parse(format, ignore), Options.at_load(**options)
    decoder = checked_decoder(decoder, x) or ("fused" if is_vae(x) else None)
    models = _models_of(x)
    packed = [model for model in models.values() if is_loaded(model)]
    changes = [(model, checked_options(model, options)) for model in packed if options]
    # Tensors that are made in inference mode could never be written outside it.
    with torch.inference_mode(False), torch.no_grad():
        jobs = [Repacking(m, name, request, chosen) for name, m in models.items() if not is_loaded(m)]
        if jobs and (cause := request.objection([job.choice for job in jobs])):
            raise OptionError(cause)
        for job in jobs:
            with progress.task("Quantizing"):
                job.run()
    for model, changed in changes:
        apply_options(model, changed)
    choose_decoder(x, decoder)
    recovery.watch(x)
    return x


def _models_of(x: Any) -> dict[str, nn.Module]:
    """By their names in the pipeline. A model by itself has none."""
    if isinstance(x, nn.Module):
        return {} if is_vae(x) else {"": x}
    if not (models := transformers_of(x)):
        raise OptionError(
            f"This {type(x).__name__} has no transformer. Give a diffusers transformer, a ControlNet, "
            "or a pipeline that has one; a UNet cannot be optimized."
        )
    return models

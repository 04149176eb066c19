"""Has ModelOpt export a calibrated pipeline, into a hidden folder beside the output."""

import contextlib
import io
import json
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import diffusers
from accelerate.hooks import remove_hook_from_module
from torch import nn

from surgery.checkpoint.files.index import without_places, write_index
from surgery.checkpoint.files.notices import is_notice
from surgery.checkpoint.files.staging import DestinationError, locked
from surgery.errors import OptionError
from surgery.formats import BLOCK
from surgery.quantize.layers import borrowed_parts

BYTES_PER_WEIGHT = {"nvfp4": 0.5 + 1 / BLOCK, "fp8": 1}


def stock_class_name(pipe: Any) -> str:
    """A checkpoint holds no code, so a subclass is written as the pipeline that it derives from."""
    bases = (diffusers.DiffusionPipeline, diffusers.ModularPipeline)
    for kind in type(pipe).__mro__:
        if kind in bases:
            break
        if kind is getattr(diffusers, kind.__name__, None) and issubclass(kind, bases):
            return kind.__name__
    raise OptionError(
        f"{type(pipe).__name__} derives from none of diffusers' pipelines, so no checkpoint could name it."
    )


def export_bytes(pipe: Any, layers: dict[str, list[str]], format: str) -> float:
    models = [part for part in pipe.components.values() if isinstance(part, nn.Module)]
    weights = [
        getattr(pipe, component).get_parameter(f"{name}.weight")
        for component, names in layers.items()
        for name in names
    ]
    saved = sum(weight.nbytes - weight.numel() * BYTES_PER_WEIGHT[format] for weight in weights)
    return sum(parameter.nbytes for model in models for parameter in model.parameters()) - saved


@contextlib.contextmanager
def workspace(out: Path, size: float) -> Iterator[Path]:
    """A hidden place beside `out` for ModelOpt's export. The next run clears what a killed one left."""
    work = out.with_name(f".{out.name}.surgery-export")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with locked(work.with_name(f"{work.name}.lock"), wait=False):
            shutil.rmtree(work, ignore_errors=True)
            if (free := shutil.disk_usage(out.parent).free) < 2 * size:
                raise DestinationError(
                    f"{out} and its export need {2 * size / 1e9:.2f} GB, and {free / 1e9:.2f} GB is free."
                )
            try:
                yield work
            finally:
                shutil.rmtree(work, ignore_errors=True)
    except BlockingIOError:
        raise DestinationError(
            f"Another run is quantizing into {out}. Wait, or choose another folder."
        ) from None
    except OSError as error:
        raise DestinationError(f"Quantizing into {out} failed: {error}") from error


def export(pipe: Any, components: Collection[str], folder: Path, source: Path | None) -> None:
    """Packs the calibrated models in place, and writes the pipeline with the notices of its `source`."""
    from modelopt.torch.export import export_hf_checkpoint, unified_export_hf

    for component, model in pipe.components.items():
        if isinstance(model, nn.Module):
            remove_hook_from_module(model, recurse=True)
        for name in borrowed_parts(component, model) if model is not None else ():
            setattr(model, name, None)  # the pipeline lends it again when it is loaded
    for component in components:
        model = getattr(pipe, component)
        model.to(model.device)  # under offload, ranges are recorded on the GPU
    # q, k and v share their scales already. ModelOpt would look for them in a call on made-up inputs, which
    # raises for some classes, and it has no argument to skip that.
    no_call = mock.patch.object(
        unified_export_hf, "generate_diffusion_dummy_forward_fn", lambda _: lambda: None
    )
    with no_call, contextlib.redirect_stdout(io.StringIO()):
        if isinstance(pipe, diffusers.DiffusionPipeline):
            export_hf_checkpoint(pipe, export_dir=folder, export_attention_quantizers=True)
        else:  # ModelOpt does not know modular pipelines
            for name in pipe.pretrained_component_names:
                part = getattr(pipe, name)
                if name in components:
                    export_hf_checkpoint(part, export_dir=folder / name, export_attention_quantizers=True)
                elif part is not None:
                    part.save_pretrained(folder / name)
    # ModelOpt copies the source's index, which misses a replaced scheduler.
    index = json.loads(pipe.to_json_string()) | {"_class_name": stock_class_name(pipe)}
    absent = {name: [None, None] for name, part in pipe.components.items() if part is None}
    write_index(folder, without_places(index) | absent)
    for path in source.iterdir() if source else ():
        if is_notice(path.name) and path.is_file():
            shutil.copyfile(path, folder / path.name)

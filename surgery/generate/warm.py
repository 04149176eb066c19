"""`surgery warm`: fills the cache with all that later requests would compile or tune."""

import tempfile
from collections.abc import Sequence
from typing import Any

import torch

from surgery import families, progress, resources
from surgery.calls import PARAMETERS, call_arguments
from surgery.checkpoint.files.staging import DestinationError
from surgery.cuda import background
from surgery.errors import OptionError
from surgery.generate.command import Setup
from surgery.generate.pipelines import NeedsEmbeddings
from surgery.runtime.loaded import loaded, model_dtype
from surgery.runtime.loading import load_transformer
from surgery.torch_private import tree_map_only

Size = tuple[int | None, int | None, int | None]  # width, height and frames. None: the pipeline's default
PROMPT, STEPS = "a picture", 2
# For a transformer without its VAE. Most have these, and a timing serves up to twice its tokens.
_PIXELS_OF_A_TOKEN, _FRAMES_OF_A_TOKEN = 16, 4


def warm(checkpoint: str, sizes: Sequence[Size], **options: Any) -> torch.device:
    """Returns the device. `options` are those of `generate`, less the prompt, the size and the output."""
    settings = {name: options.pop(name, None) for name in PARAMETERS}
    if options["device"] is None and not torch.cuda.is_available():
        raise OptionError(
            "Kernels are compiled and timed for a GPU, and PyTorch finds none. Run this on the kind of "
            "GPU that will serve. With --device cpu it only converts and verifies the checkpoint."
        )
    _check_cache()
    setup = Setup(checkpoint, **options)
    sizes = [(width, height, frames or settings["frames"]) for width, height, frames in sizes]
    try:
        setup.read_outline(settings["image"] is not None)
    except NeedsEmbeddings as error:
        if any(setup.wanted_loras.values()) or setup.offload or "base" in setup.loading:
            raise OptionError(f"{error} So --lora, --offload and --base cannot be used.") from None
        _run_steps(setup, sizes)
    else:
        _run_requests(setup, sizes or [(None, None, settings["frames"])], settings)
    with progress.task("Compiling the kernels of other sizes"):
        background.finish()
    return setup.device


def _check_cache() -> None:
    for section in ("kernels", "gemm"):
        folder = resources.cache_folder(section)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            message = (
                f"Cannot write the cache {folder}: {error.strerror}. Set SURGERY_CACHE to another folder."
            )
            raise DestinationError(message) from error


def _run_requests(setup: Setup, sizes: Sequence[Size], settings: dict[str, Any]) -> None:
    given = [settings | dict(width=width, height=height, frames=frames) for width, height, frames in sizes]
    calls = [call_arguments(setup.outline.kind, **each | {"steps": each["steps"] or STEPS}) for each in given]
    with setup.pipeline(calls[0]) as (pipe, _):
        _finish_compiling()
        for arguments in calls:
            setup.draw(pipe, PROMPT, 0, arguments)


@torch.no_grad()
def _run_steps(setup: Setup, sizes: Sequence[Size]) -> None:
    """Without text encoders or a VAE, a fused transformer is called on noise."""
    options = {name: value for name, value in setup.loading.items() if name != "decoder"}
    model = load_transformer(setup.checkpoint, **options)
    name, device, dtype = loaded(model).plan.family, setup.device, model_dtype(model)
    if name is None and sizes:
        raise OptionError(
            f"Only its pipeline can call a {type(model).__name__}. Give that as --base, or leave --size "
            "out to compile without tuning."
        )
    _finish_compiling()
    for width, height, frames in sizes:
        assert name is not None and width is not None and height is not None
        columns, rows = (-(-side // _PIXELS_OF_A_TOKEN) for side in (width, height))
        tokens = rows * columns * -(-(frames or 1) // _FRAMES_OF_A_TOKEN)
        side = round(tokens**0.5)
        inputs = families.family(name).sample_inputs(
            model.config, side, tokens // side, lambda *shape: torch.randn(shape, dtype=dtype)
        )
        model(**tree_map_only(torch.Tensor, lambda x: x.to(device), inputs))


def _finish_compiling() -> None:
    """Timings are kept for good, so they are taken while nothing else runs."""
    with progress.task("Compiling kernels"):
        background.finish()

"""Draws one request with dense attention and at several densities, and measures what each changes."""

import functools
import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw

from surgery.engine import steps
from surgery.runtime import pipeline_loops, sparse
from surgery.runtime.adopt import Bound, BoundBlock, binding_of
from surgery.runtime.configure import configure
from surgery.runtime.loaded import is_loaded, loaded, transformers_of
from surgery.verify.inputs import copied, floating_tensors
from surgery.verify.measures import relative_error

Frames = list[Image.Image]
Call = tuple[tuple, dict[str, Any]]
STILLS = 5  # of a video, in a picture
_LABEL_HEIGHT = 24


@dataclass(frozen=True)
class Drawing:
    density: float | None  # None: dense
    frames: Frames
    seconds: float
    finite: bool  # every output of every step
    psnr: float  # against the dense frames; infinite if they are the same
    errors: dict[str, float]  # by the name of each sparse attention module in the pipeline

    @property
    def label(self) -> str:
        return "dense" if self.density is None else f"{self.density:g}"


@torch.no_grad()
def compare_densities(pipe: Any, draw: Callable[[], Frames], densities: Sequence[float]) -> list[Drawing]:
    """The dense drawing, then one for each density. `draw` runs the request from one seed.

    The transformers need 8-bit attention, and have their own options again afterwards.
    """
    models = {name: model for name, model in transformers_of(pipe).items() if is_loaded(model)}
    calls: dict[str, Call] = {}
    pipeline_loops.count_steps()
    with ExitStack() as undo:
        for model in models.values():
            undo.callback(configure, model, **asdict(loaded(model).options))
        configure(pipe, attention_density=None)
        with ExitStack() as hooks:
            for name, model in models.items():
                keep = functools.partial(_keep_first_sparse_call, calls, name)
                hooks.enter_context(model.register_forward_pre_hook(keep, with_kwargs=True))
            dense = _timed(draw, models)
        runs = []
        for density in densities:
            configure(pipe, attention_density=density)
            runs.append(_timed(draw, models))

        # Rounding the projections' input anew would count as attention's error.
        configure(pipe, activations="bf16", weights="packed", cuda_graph=False, dense_steps=1)
        drawings = [Drawing(None, *dense, math.inf, {})]
        for density, run in zip(densities, runs, strict=True):
            configure(pipe, attention_density=density)
            errors = {
                f"{name}.{path}": error
                for name, call in calls.items()
                for path, error in attention_errors(models[name], call).items()
            }
            drawings.append(Drawing(density, *run, psnr(run[0], dense[0]), errors))
    return drawings


def _keep_first_sparse_call(calls: dict[str, Call], name: str, model: Any, *call: Any) -> None:
    if name not in calls and not steps.dense_steps(loaded(model).options.dense_steps).now:
        calls[name] = copied(call)


def _timed(draw: Callable[[], Frames], models: dict[str, Any]) -> tuple[Frames, float, bool]:
    """Frames come on the host, so the GPU has finished by then. They would hide a NaN."""
    finite: list[torch.Tensor] = []

    def check(model: Any, args: tuple, output: Any) -> None:
        finite.extend(x.isfinite().all() for x in floating_tensors(output, type(model).__name__))

    with ExitStack() as hooks:
        for model in models.values():
            hooks.enter_context(model.register_forward_hook(check))
        start = time.perf_counter()
        frames = draw()
        return frames, time.perf_counter() - start, all(finite)


def attention_errors(model: Any, call: Call) -> dict[str, float]:
    """Each sparse module's output against its dense one. The model goes on with the latter.

    It needs at least one dense step among its options.
    """
    errors: dict[str, float] = {}

    def compare(path: str, module: Any, args: tuple, kwargs: dict[str, Any], output: Any) -> Any:
        with steps.starting_at(steps.Step(0, 1)):
            dense = module.forward(*args, **kwargs)
        errors[path] = relative_error(floating_tensors(output, path)[0], floating_tensors(dense, path)[0])
        return dense

    with ExitStack() as hooks:
        for path, module in model.named_modules():
            if _is_sparse_attention(model, module):
                hook = functools.partial(compare, path)
                hooks.enter_context(module.register_forward_hook(hook, with_kwargs=True))
        args, kwargs = copied(call)
        model(*args, **kwargs)
    return errors


def _is_sparse_attention(model: Any, module: Any) -> bool:
    binding = binding_of(module)
    if not isinstance(module, Bound) or isinstance(module, BoundBlock) or not binding.precision.sparse:
        return False
    return not sparse.why_dense(loaded(model).plan, binding.block_name, *binding.attention_names)


def psnr(frames: Frames, reference: Frames) -> float:
    """In dB, over all pixels of all frames."""
    pairs = zip(frames, reference, strict=True)
    squares = np.mean([np.square(np.asarray(a, np.float32) - np.asarray(b)).mean() for a, b in pairs])
    return 10 * math.log10(255**2 / squares) if squares else math.inf


def side_by_side(drawings: Sequence[Drawing]) -> Frames:
    """Each frame of each drawing under its density, the dense one on the left."""
    width, height = drawings[0].frames[0].size
    rows = []
    for frames in zip(*(drawing.frames for drawing in drawings), strict=True):
        row = Image.new("RGB", (width * len(drawings), _LABEL_HEIGHT + height), "white")
        for column, (frame, drawing) in enumerate(zip(frames, drawings, strict=True)):
            ImageDraw.Draw(row).text((column * width + 4, 2), drawing.label, fill="black", font_size=16)
            row.paste(frame, (column * width, _LABEL_HEIGHT))
        rows.append(row)
    return rows


def stills(rows: Frames) -> Image.Image:
    """A few of them, from the first to the last, one below the other."""
    chosen = np.linspace(0, len(rows) - 1, min(STILLS, len(rows))).round().astype(int)
    return Image.fromarray(np.concatenate([np.asarray(rows[index]) for index in chosen]))

"""Whole four-step requests, from prompt to pixels and by stage, beside the stock BF16 pipeline."""

import copy
import functools
import os
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

import surgery
from surgery.cuda import background
from surgery.runtime.decoder import explain_decoder

from . import timing, whole_pipelines
from .family import Family
from .results import Record, checked
from .runner import Options, release_memory

STEPS, PROMPT, STOCK = 4, "a red fox runs through fresh snow", "stock"
CASES = {"flux": "flux_1024", "wan": "wan_32760"}
ROWS: dict[str, dict[str, Options]] = {
    "flux": {"default": {}, "fp8": {"attention": "fp8"}},
    "wan": {
        "int8": {"attention": "int8"},
        "int8_sparse": {"attention": "int8", "attention_density": 0.25, "dense_steps": 1},
    },
}
# The first is against what the blocks change. One step's rounding comes to about 0.1 of that.
MAX_LATENT_ERROR, MAX_PIXEL_ERROR = 0.3, 0.05
_CHECKED_FRAMES = 3  # of the latents. The decoder is causal, so a video's beginning can be decoded alone


class Request(NamedTuple):
    seconds: Record
    latents: Tensor  # as the decoder got them
    pixels: Tensor  # as it gave them


def requests(family: Family) -> None:
    session, case = _Session(family), CASES[family.name]
    with mock.patch.dict(os.environ, {background.VARIABLE: ""}):
        for row in (STOCK, *ROWS[family.name]):
            family.results.attempt(("requests", case, row), session.measure, row)
    del session
    release_memory()


class _Session:
    def __init__(self, family: Family) -> None:
        self.family, self.is_video = family, family.name == "wan"
        self.is_long = family.settings.is_long(CASES[family.name])
        case = family.settings.case(CASES[family.name])
        self.arguments: dict[str, Any] = {"height": 16 * case.height, "width": 16 * case.width}
        self.arguments |= {"max_sequence_length": case.text, "num_inference_steps": STEPS}
        if self.is_video:
            self.arguments |= {"num_frames": 4 * case.frames - 3, "guidance_scale": 1.0}

    @functools.cached_property
    def parts(self) -> dict[str, Any]:
        return whole_pipelines.parts(self.family.name, self.family.settings)

    @functools.cached_property
    def stock(self) -> Request:
        return self._settled(whole_pipelines.pipeline(self.family.name, self.family.stock, **self.parts))

    @functools.cached_property
    def without_blocks(self) -> Tensor:
        bare = copy.copy(self.family.stock)
        bare._modules = {
            name: nn.ModuleList() if isinstance(child, nn.ModuleList) else child
            for name, child in self.family.stock.named_children()
        }
        pipe = whole_pipelines.pipeline(self.family.name, bare, **self.parts)
        with mock.patch.object(pipe.vae, "decode", lambda z, **_: (z[:, :3],)):
            return self._request(pipe, output_type="pt").latents

    def measure(self, row: str) -> Record:
        if row == STOCK:
            return checked(self.stock.seconds, (bool(self.stock.pixels.isfinite().all()), "it is not finite"))
        model = self.family.ours.using(ROWS[self.family.name][row])
        parts = self.parts | {"vae": copy.deepcopy(self.parts["vae"])}
        pipe = whole_pipelines.pipeline(self.family.name, model, **parts)
        surgery.configure(pipe, decoder="fused")
        try:
            ours = self._settled(pipe)
        finally:
            surgery.configure(model, attention_density=None)

        base = self.without_blocks.float()
        latent_error = timing.relative_error(ours.latents - base, self.stock.latents - base)
        expected = self.parts["vae"].decode(
            ours.latents[:, :, :_CHECKED_FRAMES] if self.is_video else ours.latents
        )
        pixel_error = timing.relative_error(ours.pixels[:, :, : expected.sample.shape[2]], expected.sample)
        how = explain_decoder(parts["vae"]).splitlines()[-1]
        speedup = self.stock.seconds["seconds"] / ours.seconds["seconds"]
        return checked(
            ours.seconds | {"speedup": speedup, "latent_error": latent_error, "pixel_error": pixel_error},
            (latent_error <= MAX_LATENT_ERROR, f"wrong latents: the blocks are off by {latent_error:.0%}"),
            (pixel_error <= MAX_PIXEL_ERROR, f"wrong pixels: off the stock decoder's by {pixel_error:.0%}"),
            (bool(ours.pixels.isfinite().all()), "wrong pixels: some are not finite"),
            (
                how.startswith("last call: fused") or not ours.pixels.is_cuda,
                f"the decoder is not fused: {how}",
            ),
        )

    def _settled(self, pipe: Any) -> Request:
        """A request that has nothing left to compile, tune or record: of short ones, the median of three."""
        on_gpu = self.family.device.type == "cuda"
        if self.is_long:  # a dense and a sparse step at full size, and each kind of chunk in the decoder
            steps = 1 if pipe.transformer is self.family.stock else 2
            pipe(PROMPT, **self.arguments | {"num_inference_steps": steps, "output_type": "latent"})
            self._request(pipe, num_inference_steps=1, num_frames=4 * _CHECKED_FRAMES - 3)
        elif on_gpu:
            self._request(pipe)
        background.finish()
        timed = [self._request(pipe) for _ in range(3 if on_gpu and not self.is_long else 1)]
        return sorted(timed, key=lambda request: request.seconds["seconds"])[len(timed) // 2]

    def _request(self, pipe: Any, **changes: Any) -> Request:
        seconds: Record = defaultdict(float)
        calls: dict[str, tuple[tuple, Any]] = {}

        def timed(stage: str, function: Callable[..., Any]) -> Callable[..., Any]:
            def call(*args: Any, **kwargs: Any) -> Any:
                timing.synchronize(self.family.device)
                start = time.perf_counter()
                calls[stage] = args, function(*args, **kwargs)
                timing.synchronize(self.family.device)
                seconds[stage] += time.perf_counter() - start
                return calls[stage][1]

            return call

        # An attribute of the transformer would count as a change to it, so its class is patched.
        stages = {
            "text": (pipe, "encode_prompt"),
            "steps": (type(pipe.transformer), "__call__"),
            "decoder": (pipe.vae, "decode"),
        }
        with ExitStack() as patches:
            for stage, (owner, name) in stages.items():
                patches.enter_context(mock.patch.object(owner, name, timed(stage, getattr(owner, name))))
            noise = torch.Generator().manual_seed(0)
            timed("seconds", pipe)(PROMPT, generator=noise, **self.arguments | changes)
        rest = seconds["seconds"] - sum(seconds[stage] for stage in stages)
        (latents, *_), (pixels, *_) = calls["decoder"]
        return Request(dict(seconds) | {"rest": rest}, latents, pixels)

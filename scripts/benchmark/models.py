"""Stock diffusers transformers with default initialization, and the inputs of one step."""

from dataclasses import dataclass, replace
from typing import Any

import diffusers
import torch
from torch import Tensor, nn

CLASSES = {"wan": "WanTransformer3DModel", "flux": "FluxTransformer2DModel"}
HEADS = {"wan": 40, "flux": 24}  # at full size


@dataclass(frozen=True)
class Architecture:
    family: str
    config: dict[str, Any]  # the constructor's arguments; the defaults are Wan 14B and FLUX.1
    spared: tuple[str, ...]  # modules left unquantized, with everything below them

    def quantizes(self, name: str) -> bool:
        return not f"{name}.".startswith(tuple(f"{module}." for module in self.spared))


def wan(blocks: int = 40, *, edge: int | None = None, **config: Any) -> Architecture:
    """A Wan 14B expert with `edge` BF16 blocks at each end: NVIDIA's 3 of 40, in proportion."""
    edge = round(3 * blocks / 40) if edge is None else edge
    ends = [f"blocks.{index}" for index in range(blocks) if not edge <= index < blocks - edge]
    spared = (*ends, "condition_embedder", "patch_embedding", "proj_out")
    return Architecture("wan", {"num_layers": blocks} | config, spared)


def flux(blocks: int = 57, **config: Any) -> Architecture:
    """FLUX.1-dev. A third of the blocks are double-stream."""
    double = max(1, blocks // 3)
    depth = {"num_layers": double, "num_single_layers": max(1, blocks - double), "guidance_embeds": True}
    spared = ("context_embedder", "norm_out", "proj_out", "time_text_embed", "x_embedder")
    return Architecture("flux", depth | config, spared)


def tiny(family: str, blocks: int = 3, **config: Any) -> Architecture:
    """One head wide, for a CPU."""
    if family == "wan":
        sizes = {"ffn_dim": 336, "text_dim": 64, "freq_dim": 64, "rope_max_seq_len": 64}
        return wan(blocks, edge=int(blocks > 2), **{"num_attention_heads": 1} | sizes | config)
    sizes = {"joint_attention_dim": 64, "pooled_projection_dim": 32}
    return flux(blocks, **{"num_attention_heads": 1} | sizes | config)


def build(
    architecture: Architecture,
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.bfloat16,
    seed: int = 0,
) -> Any:
    return build_class(CLASSES[architecture.family], architecture.config, device, dtype, seed)


def build_class(
    name: str,
    config: dict[str, Any],
    device: torch.device | str,
    dtype: torch.dtype = torch.bfloat16,
    seed: int = 0,
) -> Any:
    """The model as `from_pretrained(torch_dtype=dtype)` would leave it, made directly on `device`."""
    torch.manual_seed(seed)
    default = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        with torch.device(device):
            model = getattr(diffusers, name)(**config)
    finally:
        torch.set_default_dtype(default)
    for key, parameter in model.named_parameters():
        if set(key.split(".")) & set(model._keep_in_fp32_modules or ()):
            parameter.data = parameter.data.float()
    return model.eval().requires_grad_(False)


@dataclass(frozen=True)
class Case:
    family: str
    frames: int  # this, height and width count patches
    height: int
    width: int
    text: int

    @property
    def tokens(self) -> int:
        """The length of self-attention."""
        return self.frames * self.height * self.width + (self.text if self.family == "flux" else 0)

    def shrunk(self, factor: int) -> "Case":
        sizes = {name: -(-getattr(self, name) // factor) for name in ("frames", "height", "width", "text")}
        return replace(self, **sizes)


# In longer steps launches and weight expansion hardly count, so the rows that remove them are left out.
LONG_TOKENS = 10_000
CASES = {
    "flux_512": Case("flux", 1, 32, 32, 512),
    "flux_1024": Case("flux", 1, 64, 64, 512),
    "flux_2048": Case("flux", 1, 128, 128, 512),
    "wan_1560": Case("wan", 1, 30, 52, 77),
    "wan_32760": Case("wan", 21, 30, 52, 512),
}


def step_inputs(model: nn.Module, case: Case, seed: int = 0) -> dict[str, Tensor]:
    """Keyword arguments for one step at batch 1, with the dtypes that the pipelines pass."""
    config: Any = model.config
    like = model.get_parameter("proj_out.bias")
    rng = torch.Generator().manual_seed(seed)

    def normal(*shape: int) -> Tensor:
        return torch.randn(1, *shape, generator=rng).to(like)

    if case.family == "wan":
        return {
            "hidden_states": normal(config.in_channels, case.frames, 2 * case.height, 2 * case.width),
            "timestep": torch.tensor([500], device=like.device),
            "encoder_hidden_states": normal(case.text, config.text_dim),
        }
    grid = torch.cartesian_prod(torch.arange(1), torch.arange(case.height), torch.arange(case.width))
    inputs = {
        "hidden_states": normal(len(grid), config.in_channels),
        "encoder_hidden_states": normal(case.text, config.joint_attention_dim),
        "pooled_projections": normal(config.pooled_projection_dim),
        "timestep": like.new_tensor([0.5]),
        "img_ids": grid.to(like),
        "txt_ids": like.new_zeros(case.text, 3),
    }
    if config.guidance_embeds:
        inputs["guidance"] = torch.tensor([4.0], device=like.device)
    return inputs

"""Whether a VAE's decoder is the one that its fused design computes."""

import functools
import json
from collections.abc import Callable
from typing import Any, NamedTuple

import diffusers
import torch
from torch import Tensor, nn

from surgery import torch_private
from surgery.decoders import DESIGNS, Design
from surgery.decoders.run import Run
from surgery.engine.guard import has_other_forward, is_patched
from surgery.options import keywords
from surgery.runtime.diffusers_private import accelerate_hook, diffusers_hooks
from surgery.runtime.hooks import is_watched

MINIATURE_LIMIT = 1e-4  # the relative error; the references' FP32 gives 1e-6
_NO_BEARING = frozenset([*vars(nn.Module()), "gradient_checkpointing"])


class Blueprint(NamedTuple):
    kind: Any
    config: str  # as JSON, which can be hashed

    def build(self, change: Callable[[dict[str, Any]], dict[str, Any]] = dict) -> Any:
        """On the meta device."""
        config, known = change(json.loads(self.config)), keywords(self.kind.__init__)
        with torch.device("meta"):
            return self.kind(**{name: value for name, value in config.items() if name in known})


def design_of(vae: Any) -> Design | None:
    """A subclass has none: it may call its decoder in any way."""
    kind = type(vae)
    return DESIGNS.get(kind.__name__) if kind is getattr(diffusers, kind.__name__, None) else None


def stand_in(vae: Any, forward: Callable[..., Tensor] | None) -> Any:
    """`vae` for one call, whose state the stock code keeps in attributes. Its decoder may get a `forward`."""
    decoder = vae.decoder if forward is None else _twin(vae.decoder, forward=forward)
    return _twin(vae, decoder=decoder, _surgery=None)


def sample_latents(vae: Any) -> Tensor:
    """Uninitialized, and just large enough to take every branch of the design."""
    conv = vae.decoder.conv_in
    return conv.weight.new_empty((1, conv.in_channels, *DESIGNS[type(vae).__name__].sample))


def decode_sample(vae: Any, z: Tensor, dtype: torch.dtype) -> Tensor:
    """Fused, in `dtype`, with no questions asked."""
    forward = functools.partial(DESIGNS[type(vae).__name__].function, vae.decoder, Run(dtype, z.shape[2]))
    return stand_in(vae, forward).decode(z).sample


def _twin(module: nn.Module, **attributes: Any) -> Any:
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), **attributes)
    return twin


def blueprint_of(vae: Any) -> Blueprint:
    return Blueprint(type(vae), json.dumps(dict(vae.config), default=str))


def difference(vae: Any) -> str | None:
    """Why the decoder has to run as it stands, if it does. `vae` has a design."""
    blueprint = blueprint_of(vae)
    expected, dtype = _stock_modules(blueprint), next(vae.parameters()).dtype
    found = _modules_of(vae)
    for name, stock in expected.items():
        if cause := _change(found.get(name), stock, dtype):
            return f"{name} {cause}"
    if gained := found.keys() - expected.keys():
        return f"{min(gained)} was added"
    if patched := sorted(kind.__name__ for kind in set(map(type, found.values())) if is_patched(kind)):
        return f"the class {patched[0]} is patched"
    if torch_private.has_global_hooks():
        return "a hook is registered for all modules"
    return _disagreement(blueprint)


def _change(module: Any, stock: nn.Module, dtype: torch.dtype) -> str | None:
    if type(module) is not type(stock):
        kind = f"{type(module).__module__}.{type(module).__name__}"
        return "was removed" if module is None else f"was replaced by a {kind}"
    if torch_private.has_hooks(module) or has_other_forward(module):
        offloaded = not is_watched(module) and (accelerate_hook(module) or diffusers_hooks(module))
        return "is offloaded by itself" if offloaded else "has a hook or a patched forward"
    if torch_private.is_compiled(module):
        return "is compiled"
    if isinstance(module, nn.Dropout) and module.training and module.p:
        return "is dropping values for training"
    ours, theirs = vars(module), vars(stock)
    for key in theirs.keys() - _NO_BEARING:
        if not _equal(ours.get(key), theirs[key]):
            return f"has another {key}"
    for key in ours.keys() - theirs.keys() - {"forward"}:
        if callable(getattr(type(module), key, None)):
            return f"has a patched {key}"
    for key, expected in torch_private.parameters(stock).items():
        found = torch_private.parameters(module).get(key)
        if (type(found), getattr(found, "shape", None)) != (type(expected), getattr(expected, "shape", None)):
            return f"has another kind of {key}"
        if found is not None and found.dtype != dtype:
            return f"has a {key} in another dtype than the VAE's"
    return None


def _equal(found: Any, expected: Any) -> bool:
    if isinstance(expected, list | tuple):  # a saved config gives back lists for tuples
        return isinstance(found, list | tuple) and list(found) == list(expected)
    if hasattr(expected, "__dict__"):  # an attention processor
        return type(found) is type(expected) and not is_patched(type(found), "__call__")
    return not isinstance(found, Tensor) and found == expected


@functools.cache
def _stock_modules(blueprint: Blueprint) -> dict[str, nn.Module]:
    return _modules_of(blueprint.build())


def _modules_of(vae: Any) -> dict[str, nn.Module]:
    decoder = torch_private.children(vae).get("decoder")
    return {} if decoder is None else dict(decoder.named_modules(prefix="decoder", remove_duplicate=False))


@functools.cache
@torch.inference_mode(False)
@torch.no_grad()
def _disagreement(blueprint: Blueprint) -> str | None:
    """Decodes with a miniature of the VAE, by the installed diffusers and by our references.

    It is in FP64, which no setting of PyTorch's makes less precise.
    """
    design, generator = DESIGNS[blueprint.kind.__name__], torch.Generator().manual_seed(0)
    cause = (
        f"the stock decoder of this config in diffusers {diffusers.__version__} is not the one that was fused"
    )
    try:
        with torch.device("cpu"), torch.autocast("cpu", enabled=False):
            vae = blueprint.build(design.miniature).double().eval().to_empty(device="cpu")
            for parameter in vae.parameters():
                parameter.normal_(std=parameter[0].numel() ** -0.5, generator=generator)
            z = sample_latents(vae).normal_(generator=generator)
            expected, found = vae.decode(z).sample, decode_sample(vae, z, z.dtype)
            error = ((found - expected).norm() / expected.norm()).item()
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as failure:
        return f"{cause} ({type(failure).__name__}: {failure})"
    return None if error <= MINIATURE_LIMIT else f"{cause} (their results differ by {error:.1%})"

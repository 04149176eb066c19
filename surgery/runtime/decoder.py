"""Lets a stock VAE decode through its fused design.

diffusers offers no hook, so the class's two methods that decode are wrapped. For a VAE that has not chosen
`decoder="fused"`, the wrappers only call the original. For one that has, they call it on a stand-in whose
`decoder` is ours. Slicing, tiling, offloading and the loop over the frames are therefore the stock code, and
the state that it keeps in the VAE belongs to one call.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from diffusers import ModelMixin
from torch import Tensor, nn

from surgery import torch_private
from surgery.cuda import background, rehearsal
from surgery.decoders import DESIGNS
from surgery.decoders.run import Run
from surgery.errors import OptionError
from surgery.progress import log
from surgery.runtime.frames import choose_video_processor
from surgery.runtime.loaded import execution_device
from surgery.runtime.stock_decoder import (
    Blueprint,
    blueprint_of,
    decode_sample,
    design_of,
    difference,
    sample_latents,
    stand_in,
)

CHOICES = ("fused", "stock")
DEVICES = ("cuda",)  # elsewhere the references would run, which are slower than the stock code
# By the VAE's dtype, what to compute in. A decode that leaves FP16's range is repeated in the next.
PRECISIONS = {
    torch.float32: (torch.float16, torch.float32),
    torch.float16: (torch.float16, torch.float32),
    torch.bfloat16: (torch.bfloat16,),
}
_NAMES = {torch.float32: "FP32", torch.float16: "FP16", torch.bfloat16: "BF16"}


class Choice:
    """The VAE's attribute `_surgery`."""

    def __init__(self, kind: type, decoder: str, last: str | None = None) -> None:
        self.kind, self.decoder, self.last = kind, decoder, last
        if decoder == "fused" and kind.__name__ in DESIGNS:
            _wrap(kind)

    def __reduce__(self) -> tuple:
        return Choice, (self.kind, self.decoder)  # another process has to wrap the class too

    def note(self, outcome: str, expected: bool) -> None:
        if not expected and outcome != self.last:
            log.warning("%s decoded %s.", self.kind.__name__, outcome)
        self.last = outcome


def is_vae(model: Any) -> bool:
    bases = type(torch_private.uncompiled(model)).__mro__
    return ModelMixin in bases and any(".autoencoders." in base.__module__ for base in bases)


def vaes_of(x: Any) -> dict[str, Any]:
    """A pipeline's, by component. A VAE by itself has no name."""
    parts = {"": x} if isinstance(x, nn.Module) else getattr(x, "__dict__", {})
    return {name: torch_private.uncompiled(part) for name, part in parts.items() if is_vae(part)}


def checked_decoder(value: Any, x: Any = None) -> str | None:
    """`x` is what the option is meant for. None stands for no choice."""
    if value is not None and not (isinstance(value, str) and value.lower() in CHOICES):
        raise OptionError(f"decoder={value!r} is not one of {', '.join(map(repr, CHOICES))}.")
    if value is not None and isinstance(x, nn.Module) and not is_vae(x):
        raise OptionError(f"decoder= is an option of a pipeline or a VAE, not of a {type(x).__name__}.")
    return value and value.lower()


def choose_decoder(x: Any, decoder: str | None) -> None:
    """For a VAE, or each one of a pipeline. With None, one that has made no choice is fused."""
    vaes = vaes_of(x).values()
    for vae in vaes:
        if decoder is not None or _choice_of(vae) is None:
            vae._surgery = Choice(type(vae), decoder or "fused")
            if decoder != "stock" and design_of(vae) and vae.dtype in PRECISIONS:
                _compile_ahead(blueprint_of(vae), vae.device, PRECISIONS[vae.dtype][0])
    choose_video_processor(x, direct=any(vae._surgery.decoder == "fused" for vae in vaes))


def explain_decoder(vae: Any) -> str:
    """How a call without gradients would decode now, and how the last one did."""
    choice, kind = _choice_of(vae), type(vae).__name__
    if design_of(vae) is None:
        return f"{kind}: stock decoder, because this class has no fused one"
    if choice is None or choice.decoder == "stock":
        return f"{kind}: stock decoder, because decoder='stock'"
    if reason := _obstacle_of_the_model(vae, execution_device(vae)):
        text = f"stock decoder, because {reason}"
    else:
        first, *others = (_NAMES[dtype] for dtype in PRECISIONS[vae.dtype])
        text = f"fused decoder in {first}" + "".join(f", or in {name} past that range" for name in others)
        text += "; but the VAE has been given a decode() that may not reach it" * ("decode" in vars(vae))
    return f"{kind}: {text}" + f"\nlast call: {choice.last}" * bool(choice.last)


def _choice_of(vae: Any) -> Choice | None:
    return vae._surgery if "_surgery" in vae.__dict__ else None


@functools.cache
def _wrap(kind: Any) -> None:
    def wrapped(stock: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(stock)
        def method(self: Any, z: Tensor, *args: Any, **kwargs: Any) -> Any:
            choice = _choice_of(self)
            if choice is None or choice.decoder == "stock" or type(self) is not kind:
                return stock(self, z, *args, **kwargs)
            if torch.compiler.is_compiling():
                choice.last = "by the stock decoder, because torch.compile traced the call"
                return stock(self, z, *args, **kwargs)
            return _decode(
                self, choice, z, lambda forward: stock(stand_in(self, forward), z, *args, **kwargs)
            )

        return method

    kind.decode, kind.tiled_decode = wrapped(kind.decode), wrapped(kind.tiled_decode)


def _decode(vae: Any, choice: Choice, z: Tensor, decode_by: Callable[[Any], Any]) -> Any:
    if reason := _obstacle_of_the_call(vae, z) or _obstacle_of_the_model(vae, z.device):
        choice.note(f"by the stock decoder, because {reason}", expected=z.device.type not in DEVICES)
        return decode_by(None)
    first, *wider = PRECISIONS[z.dtype]
    _compile_ahead(blueprint_of(vae), z.device, first)  # if the VAE came to this GPU after its choice
    decoder = _Fused(vae, z, first)
    result = decode_by(decoder)
    if not decoder.sums:
        choice.note("by a method that was replaced", expected=False)
    elif wider and not decoder.stayed_in_range():
        del result, decoder
        result = decode_by(_Fused(vae, z, *wider))
        choice.note(f"fused, a second time in {_NAMES[wider[0]]}: values left FP16's range", expected=False)
    else:
        choice.note(f"fused, in {_NAMES[first]}", expected=True)
    return result


@functools.cache
def _compile_ahead(blueprint: Blueprint, device: torch.device, dtype: torch.dtype) -> None:
    """In the background, and after the transformer's kernels, which are needed first."""

    @torch.no_grad()
    def rehearse() -> None:
        vae = blueprint.build()
        decode_sample(vae, sample_latents(vae), dtype)

    if device.type == "cuda":
        background.submit(functools.partial(rehearsal.run, device.index, rehearse, spare=True), spare=True)


def _obstacle_of_the_call(vae: Any, z: Tensor) -> str | None:
    if type(z) is not Tensor or z.ndim != 2 + len(DESIGNS[type(vae).__name__].sample) or not z.numel():
        return "the latents are not a plain batch"
    if z.device.type not in DEVICES:
        return None  # the model's obstacle
    if torch.is_autocast_enabled(z.device.type):
        return "autocast is on"
    if z.dtype != next(vae.parameters()).dtype:
        return "the latents are not in the VAE's dtype"
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (z, *vae.parameters())):
        return "gradients are needed; decode under torch.no_grad() if they are not"
    if torch.jit.is_tracing() or torch.autograd.forward_ad.unpack_dual(z).tangent is not None:
        return "the call is traced, or differentiated in forward mode"
    if z.is_cuda and torch.cuda.is_current_stream_capturing():
        return "a CUDA graph is being captured"
    return None


def _obstacle_of_the_model(vae: Any, device: torch.device) -> str | None:
    if device.type not in DEVICES:
        return "it is not on a GPU"
    if device.type == "cuda" and (torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0)):
        return "the kernels need an NVIDIA GPU from Ampere on"
    if (dtype := next(vae.parameters()).dtype) not in PRECISIONS:
        return f"it is in {dtype}"
    return difference(vae)


class _Fused:
    """Stands for the `forward` of the VAE's decoder during one call."""

    def __init__(self, vae: Any, z: Tensor, dtype: torch.dtype) -> None:
        self.module, self.function = vae.decoder, DESIGNS[type(vae).__name__].function
        self.run = Run(dtype, chunks=z.shape[2] if z.ndim == 5 else 1)
        self.sums: list[Tensor] = []  # of each result, before the stock code clamps it

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        out = self.function(self.module, self.run, *args, **kwargs)
        self.sums.append(out.sum(dtype=torch.float32))
        return out

    def stayed_in_range(self) -> bool:
        """An overflow anywhere ends as NaN in the result, and so does an underflow that a norm would amplify.

        Weights that are too small for FP16 would lose their precision without such a sign.
        """
        weights = (each for name, each in self.module.named_parameters() if not name.endswith("bias"))
        largest = _largest(weights)
        lost = (largest > 0) & (largest < torch.finfo(torch.float16).tiny)
        return bool(torch.stack(self.sums).isfinite().all() & ~lost.any())


def _largest(tensors: Iterable[Tensor]) -> Tensor:
    return torch.stack([torch.linalg.vector_norm(tensor, torch.inf) for tensor in tensors])

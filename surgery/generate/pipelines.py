"""Learns from a pipeline's index and signatures what it can draw, before any weights are fetched."""

import inspect
from dataclasses import dataclass
from typing import Any

import diffusers

from surgery.calls import call_parameters, is_modular_class, parameter_for
from surgery.checkpoint.files import hub
from surgery.checkpoint.files.components import listed_components
from surgery.checkpoint.files.index import INDEX, is_modular, is_pipeline, read_index
from surgery.errors import CheckpointError, OptionError, SurgeryError
from surgery.options import keywords
from surgery.runtime.modular import empty_pipeline

DEFAULT_FPS = 16
VIDEO_PARAMETERS = {"num_frames", "frames", "video_length", "segment_frame_length"}
# diffusers' names for a pipeline that starts the same models from an image.
FROM_IMAGE = ("Img2ImgPipeline", "ImageToVideoPipeline")


class NeedsEmbeddings(SurgeryError):
    """The source has no way from a prompt to pixels."""


class _NoPipeline(NeedsEmbeddings, CheckpointError):
    pass


class _LacksParts(NeedsEmbeddings, OptionError):
    pass


@dataclass(frozen=True)
class Outline:
    kind: Any  # the class to call
    index: dict[str, Any]

    @property
    def is_twin(self) -> bool:
        """Whether the class was chosen, for an image, in place of the checkpoint's own."""
        return self.kind.__name__ != self.index["_class_name"]

    @property
    def draws_video(self) -> bool:
        return not VIDEO_PARAMETERS.isdisjoint(call_parameters(self.kind))

    @property
    def gives_sound(self) -> bool:
        """Whether the result has a sound and its rate, which is all that a file needs."""
        outputs = self.kind().blocks.outputs if is_modular_class(self.kind) else ()
        return {"audio", "sampling_rate"} <= {output.name for output in outputs}

    @property
    def fps(self) -> int:
        """The rate that the pipeline draws for, if it is told one."""
        accepted = call_parameters(self.kind)
        rate = next((accepted[name].default for name in ("frame_rate", "fps") if name in accepted), None)
        if is_modular_class(self.kind):
            rate = rate or getattr(self.kind(), "fps", None)
        return round(rate or DEFAULT_FPS)

    def has(self, component: str) -> bool:
        return self.index.get(component) not in (None, [None, None])

    def adopt(self, pipe: Any) -> Any:
        """A pipeline of this class around the models of `pipe`."""
        if not self.is_twin:
            return pipe
        parts = dict(pipe.config) | pipe.components
        return self.kind(**{name: parts[name] for name in keywords(self.kind.__init__) if name in parts})


def read_outline(source: str, from_image: bool, **download: Any) -> Outline:
    found = hub.resolve(source, without=listed_components, **download)
    if not is_pipeline(found.path):
        raise _NoPipeline(
            f"{source!r} is not a pipeline: it has no {INDEX}. "
            "A single transformer needs --base, which names a pipeline to give it the rest."
        )
    index = read_index(found.path)
    name = str(index.get("_class_name"))
    if (kind := type(empty_pipeline(index)) if is_modular(index) else _stock_pipeline(name)) is None:
        raise CheckpointError(
            f"{source!r} is a {name}, which diffusers {diffusers.__version__} does not have."
        )
    if from_image and not parameter_for(kind, "image"):
        kind = _from_image(kind, index)
    outline = Outline(kind, index)

    accepted = call_parameters(kind)
    if not (outline.draws_video or "height" in accepted or "image" in accepted):
        raise OptionError(f"{name} draws no picture or video, so call it from Python.")
    for needed in ("generator", "output_type"):
        if needed not in accepted:
            raise OptionError(f"{name} takes no `{needed}`, so call it from Python.")
    for role, label in (("text_encoder", "text encoder"), ("vae", "VAE")):
        places = [component for component in index if component.startswith(role)]
        if places and not any(map(outline.has, places)):
            raise _LacksParts(f"{source!r} has no {label}, so it cannot draw a prompt.")
    return outline


def _stock_pipeline(name: str) -> Any:
    kind = getattr(diffusers, name, None)
    return kind if isinstance(kind, type) and issubclass(kind, diffusers.DiffusionPipeline) else None


def _from_image(kind: Any, index: dict[str, Any]) -> Any:
    stem = kind.__name__.removesuffix("Pipeline")
    for twin in filter(None, (_stock_pipeline(stem + ending) for ending in FROM_IMAGE)):
        parameters = inspect.signature(twin).parameters
        required = {name for name, parameter in parameters.items() if parameter.default is parameter.empty}
        # With one timestep for all tokens, such a pipeline needs a model that has channels for the image.
        needs_channels = "expand_timesteps" in parameters and not index.get("expand_timesteps")
        if required <= set(keywords(kind.__init__)) and not needs_channels:
            return twin
    raise OptionError(f"{kind.__name__} does not take --image. Use a checkpoint that starts from one.")

"""Brings a decoded video to the host in one copy.

For `output_type="np"`, diffusers copies each video to a new tensor on the host, and then stacks those into
a new array. Both are hundreds of megabytes of fresh pages, and the GPU idles meanwhile.
"""

from typing import Any, cast

import numpy as np
import torch
from diffusers.video_processor import VideoProcessor
from torch import Tensor


class DirectVideoProcessor(VideoProcessor):
    """Gives the stock processor's values, bit for bit."""

    def postprocess_video(self, video: Tensor, output_type: str = "np", **kwargs: Any) -> Any:
        if output_type != "np" or kwargs:
            return super().postprocess_video(video, output_type, **kwargs)
        batch, channels, *axes = video.shape
        array = np.empty((batch, *axes, channels), np.float32)
        for clip, places in zip(video, torch.from_numpy(array), strict=True):
            for frame, place in zip(clip.unbind(1), places, strict=True):
                pixels = cast(Tensor, self.postprocess(frame[None], "pt"))[0]
                place.copy_(pixels.movedim(0, -1).float().contiguous())
        return array


def choose_video_processor(pipeline: Any, direct: bool) -> None:
    """A processor of another class may compute something else, and stays as it is."""
    processor = getattr(pipeline, "video_processor", None)
    if type(processor) in (VideoProcessor, DirectVideoProcessor):
        processor.__class__ = DirectVideoProcessor if direct else VideoProcessor

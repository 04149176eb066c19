"""A decoded video reaches the host with the stock values."""

import pickle

import numpy as np
import pytest
import torch
from diffusers.video_processor import VideoProcessor

import surgery
from surgery.runtime.frames import DirectVideoProcessor
from tests.support import pipelines


def video(device="cpu", dtype=torch.float32, shape=(2, 3, 5, 6, 7)):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_an_array_equals_the_stock_one(device, dtype):
    strided = video(device, dtype).transpose(2, 4)[:, :, ::2]
    for pixels in (video(device, dtype), video(device, dtype, (1, 1, 1, 4, 4)), strided):
        for do_normalize in (True, False):
            found = DirectVideoProcessor(do_normalize=do_normalize).postprocess_video(pixels)
            expected = VideoProcessor(do_normalize=do_normalize).postprocess_video(pixels)
            np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize(
    "arguments", [{"output_type": "pt"}, {"output_type": "pil"}, {"do_denormalize": [True, False] * 3}]
)
def test_other_calls_give_the_stock_results(arguments):
    found = DirectVideoProcessor().postprocess_video(video(), **arguments)
    expected = VideoProcessor().postprocess_video(video(), **arguments)
    assert type(found) is type(expected) and np.array_equal(found, expected)


def test_the_processor_follows_the_pipelines_decoder():
    class Own(VideoProcessor):
        pass

    pipe = surgery.optimize(pipelines.wan_pipeline())
    config = pipe.video_processor.config
    assert type(pickle.loads(pickle.dumps(pipe.video_processor))) is DirectVideoProcessor
    surgery.configure(pipe, decoder="stock")
    assert type(pipe.video_processor) is VideoProcessor and pipe.video_processor.config == config
    pipe.video_processor = Own()
    surgery.configure(pipe, decoder="fused")
    assert type(pipe.video_processor) is Own

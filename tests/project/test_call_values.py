"""`--arg`: videos, masks and references for a pipeline's call."""

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

from surgery.calls import call_arguments
from surgery.cli import main
from surgery.errors import OptionError
from surgery.generate import output
from tests.project.test_generate import pixels
from tests.project.test_generate_guards import generate  # noqa: F401
from tests.runtime.test_families_pipelines import PICTURE, SIZE, saved_pipeline

VIDEO = [PICTURE.rotate(0, translate=(3 * n, 0)) for n in range(5)]
MASK = [frame.point(lambda value: 255 * (value > 128)) for frame in VIDEO]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, frames in (
        ("video.webp", VIDEO),
        ("mask.gif", MASK),
        ("a.png", VIDEO[:1]),
        ("b.png", VIDEO[4:]),
    ):
        output.write(frames, tmp_path / name, fps=8)
    (tmp_path / "broken.mp4").write_text("no video")


@pytest.mark.parametrize(
    ("kind", "flags", "call"),
    [
        (
            "WanAnimatePipeline",
            "--image a.png --arg pose_video=video.webp --arg face_video=mask.gif "
            "--arg segment_frame_length=5",
            dict(image=VIDEO[0], pose_video=VIDEO, face_video=MASK, segment_frame_length=5),
        ),
        (
            "WanVACEPipeline",
            "--frames 5 --arg video=video.webp --arg mask=mask.gif --arg reference_images=b.png",
            dict(num_frames=5, video=VIDEO, mask=MASK, reference_images=VIDEO[4:]),
        ),
    ],
)
def test_generate_passes_files_as_python_would(kind, flags, call, tmp_path):
    stock = saved_pipeline(kind, tmp_path / "pipeline")
    flags += " --height 32 --width 32 --steps 2 --device cpu --dtype float32 --activations bf16"
    assert main(["generate", "pipeline", "a fox", "--out", "out.webp", *flags.split()]) == 0
    drawn = stock(
        prompt="a fox", **SIZE, **call, generator=torch.Generator().manual_seed(0), output_type="np"
    )
    assert np.abs(pixels(tmp_path / "out.webp") - 255 * drawn[0][0]).max() < 1


def test_files_of_one_name_are_joined_in_order(tmp_path):
    output.write(VIDEO, tmp_path / "video.mp4", fps=8)
    pairs = [("video", "video.mp4"), ("reference_images", "b.png"), ("reference_images", "a.png")]
    found = call_arguments(diffusers.WanVACEPipeline, arg=[*pairs, ("conditioning_scale", "0.5")])
    assert found["reference_images"] == [VIDEO[4], VIDEO[0]] and found["conditioning_scale"] == 0.5
    assert np.abs(np.array(found["video"], float) - np.array(VIDEO)).mean() < 8
    assert call_arguments(diffusers.WanImageToVideoPipeline, image=None, arg=[("image", "b.png")]) == {
        "image": VIDEO[4]
    }


def test_a_picture_of_16_bits_keeps_its_shades():
    def read(name):
        return call_arguments(diffusers.WanImageToVideoPipeline, image=None, arg=[("image", name)])["image"]

    shades = np.arange(256, dtype=np.uint16).reshape(16, 16)
    Image.fromarray(shades * 257).save("depth.png")
    assert np.array_equal(np.array(read("depth.png"))[..., 0], shades)
    Image.fromarray(shades.astype(np.float32)).save("depth.tiff")
    with pytest.raises(OptionError, match="no fixed range"):
        read("depth.tiff")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--arg video", "expected NAME=VALUE"),
        ("--arg masks=mask.gif", "'mask'"),
        ("--arg mask=none.gif", "none.gif cannot be read"),
        ("--arg mask=none.mp4", "no such file"),
        ("--arg mask=broken.mp4", "broken.mp4 cannot be read"),
        ("--arg latents=a.png", "from Python"),
        ("--arg output_type=np", "sets itself"),
        ("--arg guidance_scale=nan", "a finite number"),
        ("--arg num_frames=5 --arg num_frames=9", "one value"),
        ("--arg num_frames=5 --frames 9", "the same thing"),
    ],
)
def test_a_bad_argument_is_refused_before_loading(generate, flags, message):  # noqa: F811
    status, printed = generate("WanVACEPipeline", f"--out out.gif {flags}")
    assert status == 2 and message in printed

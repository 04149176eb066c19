import diffusers
import pytest
from PIL import Image

from surgery.calls import MAX_PROMPT_FILE_BYTES, call_arguments, choose_device, read_prompts
from surgery.errors import OptionError

PROMPTS = ["a café at night", "# 1 fan, {braces} and a line\u2028separator", "猫"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", "\n\n  \n"])
def test_every_spelling_of_a_prompt_file_reads_the_same(tmp_path, encoding, end):
    (tmp_path / "prompts").write_bytes(end.join([*PROMPTS, ""]).encode(encoding))
    assert read_prompts(tmp_path / "prompts") == PROMPTS


@pytest.mark.parametrize(
    ("data", "message"),
    [(None, "cannot be read"), (b"\r\n \n", "is empty"), (b"caf\xe9 noir", "not UTF-8 text, at byte 3")],
)
def test_a_bad_prompt_file(tmp_path, data, message):
    if data is not None:
        (tmp_path / "prompts").write_bytes(data)
    with pytest.raises(OptionError, match=message):
        read_prompts(tmp_path / "prompts")


def test_an_oversized_prompt_file(tmp_path):
    with open(tmp_path / "prompts", "wb") as file:
        file.truncate(MAX_PROMPT_FILE_BYTES + 1)
    with pytest.raises(OptionError, match="larger than 16 MiB"):
        read_prompts(tmp_path / "prompts")


def test_settings_become_the_pipelines_keywords(tmp_path):
    Image.new("P", (4, 2)).save(tmp_path / "a.png")
    settings = dict(steps=3, frames=None, guidance=0, image=tmp_path / "a.png")
    found = call_arguments(diffusers.WanImageToVideoPipeline, **settings)
    assert found.pop("image").mode == "RGB"
    assert found == dict(num_inference_steps=3, guidance_scale=0)


@pytest.mark.parametrize(
    ("pipeline", "settings", "message"),
    [
        ("FluxPipeline", dict(frames=5), "FluxPipeline does not take --frames"),
        ("FluxPipeline", dict(steps=0), "--steps must be at least 1"),
        ("WanImageToVideoPipeline", dict(image=None), "needs --image"),
        ("WanImageToVideoPipeline", dict(image=__file__), "cannot be read"),
    ],
)
def test_settings_that_do_not_fit(pipeline, settings, message):
    with pytest.raises(OptionError, match=message):
        call_arguments(getattr(diffusers, pipeline), **settings)


@pytest.mark.parametrize(
    ("name", "message"), [("gpu", "not a device"), ("meta", "cpu or cuda"), ("cuda:99", "no cuda:99")]
)
def test_a_bad_device(name, message):
    with pytest.raises(OptionError, match=message):
        choose_device(name)

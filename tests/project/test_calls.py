import diffusers
import pytest
from PIL import Image

from surgery.calls import MAX_PROMPT_FILE_BYTES, call_arguments, choose_device, read_prompts
from surgery.errors import OptionError

PROMPTS = ["a café at night", "# 1 fan, {braces} and a line\u2028separator", "猫"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", "\n\n  \n"])
def test_every_spelling_of_a_prompt_file_reads_the_same(tmp_path, encoding, end):
    for mark in ["\ufeff"] + [""] * (encoding == "utf-8"):
        (tmp_path / "prompts").write_bytes((mark + end.join([*PROMPTS, ""])).encode(encoding))
        assert read_prompts(tmp_path / "prompts") == PROMPTS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("prompt", ["*", "é", "$%^&*\x01\x02§¶", "+/v8 a sign", "# coding: latin-1 é"])
def test_text_that_looks_like_another_encoding_is_read_as_written(tmp_path, encoding, prompt):
    (tmp_path / "prompts").write_bytes(prompt.encode(encoding))
    assert read_prompts(tmp_path / "prompts") == [prompt]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "cannot be read"),
        (b"", "is empty"),
        (b"\xef\xbb\xbf\r\n \n", "is empty"),
        ("café noir".encode("cp1252"), "not UTF-8 text"),
        ("一只猫在雪地里".encode("gbk"), "not UTF-8 text"),
        ("a red fox".encode("utf-16")[:-1], "not UTF-8 text"),
    ],
)
def test_a_bad_prompt_file(tmp_path, data, message):
    if data is not None:
        (tmp_path / "prompts").write_bytes(data)
    with pytest.raises(OptionError, match=message):
        read_prompts(tmp_path / "prompts")


def test_utf16_without_its_mark_is_not_misread_in_silence(tmp_path):
    (tmp_path / "prompts").write_bytes("fox".encode("utf-16-le"))
    with pytest.warns(UserWarning, match="hold NUL characters"):
        assert read_prompts(tmp_path / "prompts") == ["f\0o\0x\0"]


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


def test_a_setting_finds_its_parameter_under_another_name():
    assert call_arguments(diffusers.SanaVideoPipeline, frames=5) == dict(frames=5)
    found = call_arguments(diffusers.QwenImage21Pipeline, guidance=4.0, negative_prompt="blur")
    assert found == dict(true_cfg_scale=4.0, negative_prompt="blur")


@pytest.mark.parametrize(
    ("pipeline", "settings", "message"),
    [
        ("FluxPipeline", dict(frames=5), "FluxPipeline does not take --frames"),
        ("FluxPipeline", dict(steps=0), "--steps must be at least 1"),
        ("FluxPipeline", dict(negative_prompt="blur"), "would ignore --negative-prompt"),
        ("FluxControlNetPipeline", dict(control_image=None), "needs --control-image"),
        ("WanAnimatePipeline", dict(), "needs `image`, which has no flag"),
        ("DiTPipeline", dict(), "takes no prompt"),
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

"""The snippets of docs/serving.md, with a tiny pipeline behind the test's own server on localhost."""

import contextlib
import functools
import http.client
import io
import itertools
import json
import logging
import re
from concurrent.futures import ThreadPoolExecutor

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import surgery
from surgery.cli.arguments import make_parser
from tests.runtime.models import lora_for
from tests.runtime.snippets import PAGE
from tests.support import pipelines

TEXT = PAGE.with_name("serving.md").read_text()
SMALL = {'"cuda"': '"cpu"', "(1024, 1024)": "(8, 8)", "(1344, 768)": "(12, 8)", "8000": "0"}
ASKED = dict(prompt="a fox", size="wide", style="style", seed=1)


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    """The names that the snippets define."""
    folder, pipe, names = tmp_path_factory.mktemp("serving"), pipelines.flux_pipeline(), {}
    for seed, name in enumerate(("style", "detail")):
        save_file(lora_for(pipe.transformer, 0.5, seed=seed), folder / f"{name}.safetensors")
    surgery.optimize(pipe, "nvfp4").save_pretrained(folder / "flux-4bit")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(logging, "basicConfig", lambda **_: None)
        patch.setattr(torch.cuda, "Stream", lambda: None)
        patch.setattr(torch.cuda, "stream", contextlib.nullcontext)
        short = functools.partialmethod(diffusers.FluxPipeline.__call__, max_sequence_length=8)
        patch.setattr(diffusers.FluxPipeline, "__call__", short)
        try:
            for snippet in re.findall(r"```python\n(.*?)```", TEXT, re.DOTALL):
                exec(functools.reduce(lambda text, pair: text.replace(*pair), SMALL.items(), snippet), names)
            yield names
        finally:
            if "server" in names:
                names["server"].shutdown()
                names["server"].server_close()


def post(page, body):
    with contextlib.closing(http.client.HTTPConnection(*page["server"].server_address, timeout=60)) as client:
        client.request("POST", "/", body if isinstance(body, bytes) else json.dumps(body))
        response = client.getresponse()
        return response.status, response.read()


def test_requests_at_once_get_what_each_gets_alone(page):
    requests = [ASKED | dict(style=style) for style in page["STYLES"]] + [ASKED | dict(size="square")]
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(functools.partial(post, page), requests))
    for asked, (status, body) in zip(requests, answers, strict=True):
        assert status == 200 and np.array_equal(Image.open(io.BytesIO(body)), page["draw"](**asked))
    assert len({body for _, body in answers}) == 4


def test_the_threads_draw_what_one_does(page):
    for seed, picture in enumerate(itertools.chain(*page["pictures"]), 1):
        assert np.array_equal(picture, page["draw"]("a red fox", "square", page["STYLES"][-1], seed))


@pytest.mark.parametrize("body", [b"{", b"[]", {}, ASKED | dict(size="vast"), ASKED | dict(seed=-1)], ids=str)
def test_a_bad_request_is_refused(page, body):
    assert post(page, body)[0] == 400


def test_it_goes_on_after_running_out_of_memory(page):
    def exhaust(*_):
        raise torch.OutOfMemoryError

    before = post(page, ASKED)
    with page["pipe"].transformer.proj_out.register_forward_hook(exhaust):
        assert post(page, ASKED)[0] == 503
    assert post(page, ASKED) == before


def test_the_container_warms_with_flags_that_exist():
    (command,) = re.findall(r"^ +surgery (warm .*)", TEXT, re.MULTILINE)
    assert make_parser().parse_args(command.split()).sizes == [(1024, 1024, None), (1344, 768, None)]

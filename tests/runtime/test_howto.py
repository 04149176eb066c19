"""The snippets of docs/howto.md, on whole pipelines with tiny text encoders and VAEs."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import surgery
from scripts.benchmark import models, synthetic
from surgery.checkpoint.convert import convert
from tests.runtime.models import error, lora_for
from tests.runtime.snippets import SNIPPETS, execute
from tests.runtime.test_parallel import torchrun
from tests.support import pipelines

LORAS = {"flux": ("style", "detail"), "wan": ("high-noise", "low-noise")}


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    """A folder with the checkpoints and LoRA files that the page names."""
    folder = tmp_path_factory.mktemp("howto")
    for family, pipe in (("flux", pipelines.flux_pipeline()), ("wan", pipelines.wan_pipeline(blocks=2))):
        source = folder / family
        pipe.save_pretrained(source)
        for expert in source.glob("transformer*"):
            shutil.rmtree(expert)
            synthetic.export(getattr(pipe, expert.name), models.tiny(family, blocks=2), expert)
        convert(source, folder / f"{family}-4bit")
        for seed, name in enumerate(LORAS[family]):
            save_file(lora_for(pipe.transformer, 0.1, seed=seed), folder / f"{name}.safetensors")
    return folder


@pytest.mark.parametrize("index", range(1, len(SNIPPETS) - 1))
def test_snippet(workspace, monkeypatch, index):
    monkeypatch.chdir(workspace)
    names = execute(SNIPPETS[0], {})
    first = names["result"]
    result = execute(SNIPPETS[index], names)["result"]
    assert result is not first
    assert np.asarray(result).std() > 0  # which NaN is not
    assert "quantized and fused" in surgery.explain(names["pipe"])


def test_the_torchrun_snippet(workspace, monkeypatch):
    monkeypatch.chdir(workspace)
    torchrun("tests.runtime.snippets", cwd=workspace)
    first, second = (torch.load(f"rank{rank}.pt") for rank in range(2))
    assert torch.equal(first, second)

    lines = SNIPPETS[-1].replace('int(os.environ["LOCAL_RANK"])', "0").splitlines()
    alone = "\n".join(line for line in lines if "distributed" not in line and "expert" not in line)
    assert error(first, torch.from_numpy(execute(alone, {})["result"])) < 0.02  # in BF16

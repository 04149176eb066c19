"""At real widths every SM has several pieces of work, and a race between its warps shows as a changed bit."""

import pytest
import torch

from scripts.benchmark import models
from scripts.benchmark.family import Family
from scripts.benchmark.results import Results
from scripts.benchmark.runner import step
from scripts.benchmark.settings import Settings
from tests.support.gpu import ATTENTIONS


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["flux_512", "wan_1560"])
def test_a_step_repeats_bit_for_bit(case, tmp_path):
    settings = Settings(torch.device("cuda"), tmp_path, (case,), blocks=1)
    family = Family(models.CASES[case].family, settings, Results())
    family.prepare()
    inputs = family.ours.inputs(case)
    with torch.no_grad():
        for attention in ATTENTIONS:
            model = family.ours.using({"attention": attention, "attention_min_tokens": 0, "gemm": "fixed"})
            first = step(model, inputs)  # the later ones are replayed
            assert first.isfinite().all()
            assert all(torch.equal(step(model, inputs), first) for _ in range(50))

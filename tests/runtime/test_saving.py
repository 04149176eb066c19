"""`save_pretrained` writes what loads and computes the same, or leaves the folder as it was."""

import errno

import pytest
import safetensors.torch
import torch
from peft import LoraConfig

import surgery
from surgery.checkpoint.check import check
from surgery.checkpoint.convert import convert
from tests.checkpoint.editing import WEIGHTS, assert_same_tensors, edit_tensors, snapshot
from tests.runtime.models import WAN, assert_same, inputs_of, load, pipeline, run

CHANGES = {
    "adapters": lambda model: model.add_adapter(LoraConfig(r=4, target_modules=["to_q"])),
    "NaN or infinite": lambda model: model.proj_out.weight.data.fill_(torch.inf),
    "Expected floating": lambda model: setattr(model.proj_out, "weight", torch.nn.Parameter(torch.ones(2))),
    "has gained": lambda model: setattr(model.proj_out, "extra", torch.nn.Parameter(torch.ones(2))),
    "was converted with": lambda model: model.register_to_config(eps=0.5),
    "has no data": lambda model: model.proj_out.to("meta"),
    "Save before casting": lambda model: model.proj_out.to(torch.float8_e4m3fn),
}


@pytest.mark.parametrize("name", [WAN, "flux2_generic"])
@pytest.mark.parametrize("words", CHANGES)
def test_a_refusal_touches_nothing(export, tmp_path, name, words):
    (tmp_path / "config.json").write_text("mine")
    model = load(export(name))
    CHANGES[words](model)
    for folder in (tmp_path, tmp_path / "new"):
        with pytest.raises(surgery.OptionError, match=words):
            model.save_pretrained(folder)
    assert snapshot(tmp_path) == {"config.json": b"mine"} and not (tmp_path / "new").exists()


def test_a_pipeline_refuses_before_it_saves_any_component(export, tmp_path):
    pipe = pipeline(load(export(WAN)))
    with pytest.raises(surgery.OptionError, match="always safetensors"):
        pipe.save_pretrained(tmp_path, safe_serialization=False)
    CHANGES["adapters"](pipe.transformer)
    with pytest.raises(surgery.OptionError, match="adapters"):
        pipe.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", [WAN, "flux2_generic"])
def test_saving_in_place_with_other_shards_keeps_an_edit(export, tmp_path, monkeypatch, name):
    monkeypatch.setenv("HOME", str(tmp_path))
    convert(export(name), tmp_path / "out")
    model = load(tmp_path / "out")
    for size in ("300KB", "10GB"):
        model.proj_out.weight.data.mul_(2)
        model.save_pretrained("~/out", max_shard_size=size)
        assert (tmp_path / "out" / WEIGHTS).exists() == (size == "10GB")
        assert check(tmp_path / "out").findings == ()
        again = load(tmp_path / "out")
        assert_same_tensors(dict(again.named_parameters()), dict(model.named_parameters()))
        if name == WAN:
            assert_same(run(again, inputs_of(export(name))), run(model, inputs_of(export(name))))
    with edit_tensors(tmp_path / "out") as tensors:
        tensors["proj_out.weight"][0, 0] += 1
    with pytest.raises(surgery.CheckpointError, match="does not match the checksum"):
        load(tmp_path / "out")


def test_a_full_disk_keeps_the_earlier_files(export, tmp_path, monkeypatch):
    convert(export("wan_small_fp8"), tmp_path / "out")
    before, model = snapshot(tmp_path), load(export(WAN))

    def fill_up(*args, **kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(safetensors.torch, "save_file", fill_up)
    with pytest.raises(OSError, match="No space"):
        model.save_pretrained(tmp_path / "out")
    assert snapshot(tmp_path) == before

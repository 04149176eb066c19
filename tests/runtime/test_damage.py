"""A damaged checkpoint raises `CheckpointError`, and a damaged cache entry is made again."""

import os

import diffusers
import pytest
import torch

import surgery
from surgery.checkpoint import cache
from surgery.checkpoint.check import check
from surgery.checkpoint.convert import convert
from surgery.checkpoint.format import integrity
from tests.checkpoint.editing import INDEX, WEIGHTS, copy_of, edit_json, edit_tensors, shards, snapshot
from tests.runtime.models import WAN, load


@pytest.fixture(params=[WAN, "flux2_generic"])
def out(request, export, tmp_path):
    convert(export(request.param), tmp_path / "out")
    return tmp_path / "out"


def flip(path, name="proj_out.weight", **options):
    with edit_tensors(path, **options) as tensors:
        tensors[name].view(torch.uint8)[-1, -2] ^= 1


def test_one_flipped_bit_fails_in_every_loader(out):
    flip(out)
    for loader in (load, diffusers.AutoModel.from_pretrained):
        with pytest.raises(surgery.CheckpointError, match=r"proj_out\.weight: The data does not match"):
            loader(out)


def test_a_relabelled_dtype_fails(out):
    data, entry = (out / WEIGHTS).read_bytes(), b'"proj_out.weight":{"dtype":'
    (out / WEIGHTS).write_bytes(data.replace(entry + b'"BF16"', entry + b' "F16"'))
    assert not check(out).ok
    with pytest.raises(surgery.CheckpointError, match=r"proj_out\.weight: It was written as 'BF16'"):
        load(out)


def test_a_shard_without_checksums_opens_unless_it_is_seen_to_be_damaged(out):
    with edit_tensors(out, keep_metadata=False) as tensors:
        expected = tensors["proj_out.weight"].float()
    assert torch.equal(load(out).proj_out.weight, expected)
    with edit_tensors(out) as tensors:
        tensors["proj_out.weight"][0, 0] = torch.nan
    with pytest.raises(surgery.CheckpointError, match="NaN"):
        load(out)


def test_one_shard_that_lost_its_checksums_is_still_covered(export, tmp_path):
    convert(export(WAN), tmp_path / "out", shard_bytes=500_000)
    flip(shards(tmp_path / "out")[0], keep_metadata=False)
    with pytest.raises(surgery.CheckpointError, match="one was saved again"):
        load(tmp_path / "out")


def test_only_settled_and_unchanged_files_are_spared(out, monkeypatch):
    reads, checksums = [], integrity._checksums
    monkeypatch.setattr(integrity, "_checksums", lambda *a: (reads.append(a), checksums(*a))[1])
    for age, expected in ((10**15, 1), (10**15, 2), (0, 3), (0, 3)):
        monkeypatch.setattr(integrity, "SETTLED_NS", age)
        load(out)
        assert len(reads) == expected
    flip(out)
    with pytest.raises(surgery.CheckpointError, match="checksum"):
        load(out)


def set_key(folder, **entries):
    with edit_json(folder / "config.json") as config:
        config |= entries


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: os.truncate(folder / WEIGHTS, 20_000),
        lambda folder: (folder / WEIGHTS).unlink(),
        lambda folder: set_key(folder, num_attention_heads=0),
        lambda folder: set_key(folder, num_layers="many"),
        lambda folder: set_key(folder, quantization_config=[1]),
        lambda folder: (folder / f"{WEIGHTS}.index.json").write_text('{"weight_map": 1}'),
    ],
)
def test_any_damage_is_a_checkpoint_error(out, damage):
    damage(out)
    with pytest.raises(surgery.CheckpointError):
        load(out)


@pytest.mark.parametrize("words", ["byte order mark", "_use_default_values"])
def test_a_config_that_diffusers_would_read_otherwise_fails_the_check(out, words):
    if words == "byte order mark":
        (out / "config.json").write_text((out / "config.json").read_text(), encoding="utf-8-sig")
    else:
        set_key(out, _use_default_values=["eps"])
    assert not check(out).ok
    with pytest.raises(surgery.CheckpointError, match=words):
        load(out)


@pytest.mark.parametrize("words", ["byte order mark", "no table `metadata`"])
def test_an_index_of_shards_that_diffusers_cannot_read_fails_the_check(export, tmp_path, words):
    convert(export(WAN), out := tmp_path / "out", shard_bytes=500_000)
    if words == "byte order mark":
        (out / INDEX).write_text((out / INDEX).read_text(), encoding="utf-8-sig")
    else:
        with edit_json(out / INDEX) as index:
            del index["metadata"]
    assert not check(out).ok
    with pytest.raises(surgery.CheckpointError, match=words):
        load(out)


def test_a_warning_that_took_all_the_data_is_repeated_from_the_cache(export, tmp_path):
    with edit_tensors(source := copy_of(export("wan_small_nvfp4"), tmp_path / "source")) as tensors:
        tensors["blocks.0.ffn.net.2.weight"].view(-1)[500:1500] = 0
    for _ in range(2):
        with pytest.warns(UserWarning, match="unfinished download") as caught:
            entry = cache.ensure_converted(source)
        assert str(caught[0].message).count("are zeros") == 1
    assert not check(entry).findings


def test_a_damaged_component_of_a_pipeline_is_a_checkpoint_error(export, tmp_path):
    convert(export("flux_nvfp4"), tmp_path / "out")
    (tmp_path / "out/scheduler/scheduler_config.json").write_text("{")
    with pytest.raises(surgery.CheckpointError, match="scheduler_config"):
        surgery.load_pipeline(tmp_path / "out", device="cpu")


@pytest.mark.parametrize("name", [WEIGHTS, "config.json", "surgery.json"])
def test_a_changed_cache_entry_is_converted_again(export, tmp_path, monkeypatch, name):
    monkeypatch.setenv("SURGERY_CACHE", str(tmp_path))
    before = snapshot(entry := cache.ensure_converted(export(WAN)))
    os.truncate(entry / name, 10)
    assert snapshot(cache.ensure_converted(export(WAN))) == before


def test_damage_that_leaves_no_trace_in_the_cache_is_converted_again(export, tmp_path, monkeypatch):
    monkeypatch.setenv("SURGERY_CACHE", str(tmp_path))
    before = snapshot(entry := cache.ensure_converted(export(WAN)))
    flip(entry)
    cache._receipt(entry).touch()
    with pytest.warns(UserWarning, match="is made again"):
        load(export(WAN))
    assert snapshot(entry) == before


def test_a_misspelt_option_is_refused_with_the_nearest_name(export, tmp_path):
    source = export("flux_nvfp4")
    for call, wrong, right in (
        (lambda **o: surgery.load_pipeline(source, device="cpu", **o), "atention", "attention"),
        (lambda **o: surgery.load_pipeline(source, device="cpu", **o), "text_encodr", "text_encoder"),
        (lambda **o: load(source, **o), "revison", "revision"),
        (lambda **o: load(source, **o), "dtpye", "dtype"),
        (lambda **o: surgery.configure(load(source), **o), "cuda_graphs", "cuda_graph"),
        (lambda **o: convert(source, tmp_path / "out", **o), "froce", "force"),
        (lambda **o: load(source).save_pretrained(tmp_path, **o), "varient", "variant"),
        (lambda **o: check(source, **o), "nibles", "nibbles"),
    ):
        with pytest.raises(surgery.OptionError, match=f"no option '{wrong}'. Did you mean '{right}'"):
            call(**{wrong: None})

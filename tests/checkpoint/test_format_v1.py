"""Checkpoints that release 0.1.0 wrote. Every later release must open them, so never make them again.

They are tiny random models that ModelOpt 0.49 calibrated. `wan` has an ignored block, NVFP4 and FP8
layers and attention scales. `expected.safetensors` has one call to each, as stock diffusers
computed it in FP32 from the ModelOpt export. The two TOML files are that release's recipes.
"""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import surgery
from surgery.checkpoint.check import check
from surgery.checkpoint.descriptors import Branch
from tests.checkpoint.editing import copy_of, edit_json, load_config, load_plan, only

FOLDER = Path(__file__).resolve().parents[1] / "data" / "format-v1"
NAMES = ["wan", "flux", "flux-svdquant"]


@pytest.mark.parametrize("name", NAMES)
def test_it_is_sound(name):
    assert check(FOLDER / name).findings == ()


@pytest.mark.parametrize("name", NAMES)
def test_it_computes_what_it_did(name):
    expected, prefix = load_file(FOLDER / "expected.safetensors"), f"{name}.input."
    inputs = {key.removeprefix(prefix): t.float() for key, t in expected.items() if key.startswith(prefix)}
    attention = "fp8" if name == "wan" else "bf16"
    model = surgery.load_transformer(
        FOLDER / name, device="cpu", dtype=torch.float32, activations="nvfp4", attention=attention
    )
    with torch.no_grad():
        output = model(**inputs).sample
    assert torch.cosine_similarity(output.flatten(), expected[f"{name}.output"].flatten(), 0) >= 0.9999


def test_its_plan_is_in_the_terms_of_version_2():
    plan = load_plan(FOLDER / "flux")
    double, single = "transformer_blocks.0", "single_transformer_blocks.0"
    assert (plan.model_class, plan.blocks) == ("FluxTransformer2DModel", (double, single))
    sites = {(site.block, site.role): site for site in plan.sites}
    assert sites[double, "context_ff_in"].producer.module == f"{double}.norm2_context"
    assert sites[double, "context_ff_hidden"].branch == Branch(gate=5)
    assert sites[single, "attn_in"].producer.module == f"{single}.norm.norm"
    assert sites[single, "proj_out_in"].branch == Branch(gate=2)


@pytest.mark.parametrize(
    "edit", [lambda site: site["producer"].update(gate=5), lambda site: site.update(reason="because")]
)
def test_its_own_checksum_still_guards_its_descriptors(tmp_path, edit):
    folder = copy_of(FOLDER / "wan", tmp_path / "wan")
    with edit_json(folder / "config.json") as config:
        edit(next(s for s in config["quantization_config"]["groups"][0]["sites"] if s["role"] == "attn2_in"))
    assert "descriptors were edited" in only(folder, "fault").cause


def test_the_json_report_keeps_the_producers_gate():
    (transformer,) = check(FOLDER / "wan").to_dict()["transformers"]
    gates = {site["role"]: site["producer"]["gate"] for site in transformer["plan"]["sites"]}
    assert {role: gate for role, gate in gates.items() if gate is not None} == {"attn2_in": 2}


@pytest.mark.parametrize(("family", "source"), [("wan", "wan_small_nvfp4"), ("flux", "flux_nvfp4_fp8attn")])
def test_its_recipe_files_still_serve(converted, family, source):
    assert load_config(converted(source, recipe=FOLDER / f"{family}.toml")) == load_config(converted(source))


def test_a_changed_gate_in_its_recipe_file_is_still_refused(export, tmp_path):
    recipe = tmp_path / "edited.toml"
    recipe.write_text((FOLDER / "wan.toml").read_text().replace("gate = 2", "gate = 5"))
    assert "'gate'" in only(export("wan_small_nvfp4"), "fault", recipe=recipe).cause

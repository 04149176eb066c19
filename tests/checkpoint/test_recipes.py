"""The built-in recipes against the diffusers classes that they describe, and the language of recipes."""

import copy
import tomllib
from pathlib import Path

import diffusers
import pytest
import torch

from scripts.benchmark import model_table
from surgery import resources
from surgery.checkpoint.descriptors import NormKind
from surgery.checkpoint.findings import UnsoundCheckpoint
from surgery.checkpoint.model.expressions import Terms
from surgery.checkpoint.model.from_recipe import describe_recipe
from surgery.checkpoint.model.levels import describe_model
from surgery.checkpoint.model.names import block_of
from surgery.checkpoint.model.recipe import built_in, load_recipe, parse_recipe, recipe_for_class
from tests.support.families import MODELS

RECIPES = [recipe for family in built_in().values() for recipe in (family, *family.variants.values())]
TWO = dict(num_layers=2)
CONFIGS = [
    *((recipe.model_class, {}) for recipe in RECIPES),
    *((model.class_name, model.config) for model in MODELS.values()),
    ("WanTransformer3DModel", TWO | dict(num_attention_heads=12, ffn_dim=8960, cross_attn_norm=False)),
    ("WanTransformer3DModel", TWO | dict(image_dim=1280, added_kv_proj_dim=5120, pos_embed_seq_len=514)),
    ("WanTransformer3DModel", TWO | dict(num_attention_heads=24, in_channels=48, out_channels=48)),
    ("WanAnimateTransformer3DModel", TWO | dict(motion_encoder_size=4, image_dim=None)),
    ("WanAnimateTransformer3DModel", TWO | dict(motion_encoder_channel_sizes=None, motion_encoder_size=64)),
    ("SkyReelsV2Transformer3DModel", TWO | dict(inject_sample_info=True)),
    (
        "FluxTransformer2DModel",
        dict(in_channels=384, out_channels=64, num_single_layers=0, guidance_embeds=True),
    ),
    (
        "Flux2Transformer2DModel",
        TWO | dict(num_single_layers=1, guidance_embeds=False, mlp_ratio=2, eps=1e-5),
    ),
    (
        "QwenImageTransformer2DModel",
        TWO | dict(use_additional_t_cond=True, use_layer3d_rope=True, out_channels=None),
    ),
    ("ZImageTransformer2DModel", dict(n_layers=1, siglip_feat_dim=1152, norm_eps=1e-6)),
    ("MiniMaxH3Transformer3DModel", TWO | dict(norm_eps=1e-4, patch_size=(2, 2, 2))),
]


@pytest.mark.parametrize(("name", "config"), CONFIGS)
def test_recipes_describe_diffusers_models(name, config):
    recipe = recipe_for_class(name)
    with torch.device("meta"):
        stock = getattr(diffusers, name)(**config)
    model, modules = describe_recipe(recipe, config, "config.json"), dict(stock.named_modules())
    assert model.shapes() == {name: tuple(tensor.shape) for name, tensor in stock.state_dict().items()}
    assert set(model.linears) == {n for n, module in modules.items() if isinstance(module, torch.nn.Linear)}
    assert model.blocks == [name for name in modules if name in model.blocks]

    assert {key for key in stock.config if key[0] != "_"} == {*model.settings, *recipe.unused}
    assert describe_recipe(recipe, dict(stock.config), "config.json").settings == model.settings

    producers = [site.producer for site in model.sites]
    producers += [site.branch.norm for site in model.sites if site.branch and site.branch.norm]
    for norm in (producer for producer in producers if producer.kind in NormKind.__args__):
        module = modules[norm.module]
        assert norm.kind.replace("_", "") in type(module).__name__.lower()
        assert (module.eps, module.weight is not None) == (norm.eps, norm.affine)
    in_blocks = [name for name in model.linears if block_of(name, model.blocks)]
    assert sorted(name for site in model.sites for name in site.linears) == sorted(in_blocks)
    assert all(block_of(name, model.blocks) for name in (*model.merges, *model.attention))


def test_sites_that_a_stack_adds_keep_the_order_of_its_block():
    def roles(name, block):
        model = describe_model(name, {}, "config.json")
        return [site.role for site in model.sites if site.block == block]

    wan = roles("WanTransformer3DModel", "blocks.0")
    assert roles("WanVACETransformer3DModel", "vace_blocks.0") == ["control_in", *wan, "control_out"]
    assert roles("WanVACETransformer3DModel", "vace_blocks.1") == [*wan, "control_out"]
    plain = ["attn_in", "attn_out", "ff_in", "ff_hidden"]
    assert roles("ZImageTransformer2DModel", "context_refiner.0") == plain
    assert roles("ZImageTransformer2DModel", "layers.0") == ["modulation", *plain]


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("z_image", dict(qk_norm=False), "`qk_norm` should hold"),
        ("z_image", dict(all_patch_size=[4]), "`all_patch_size == [2]`"),
        ("flux2_dev", dict(axes_dims_rope=[64, 64]), "a list of 4"),
        ("qwen_image", dict(zero_cond_t=None), "true or false"),
        ("wan_animate", dict(in_channels=None), "`in_channels`"),
        ("krea2", dict(num_refiner_text_blocks=257), "limit of 256"),
    ],
)
def test_a_config_that_no_recipe_describes_is_left_to_its_class(name, change, words):
    model = describe_model(MODELS[name].class_name, MODELS[name].config | change, "config.json")
    assert model.family is None and words in model.misfit


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("z_image", dict(norm_eps=2), "between 0 and 1"),
        ("z_image", dict(t_scale="fast"), "t_scale"),
        ("z_image", dict(axes_lens=[33, 8, 8]), "axes_lens"),
        ("flux2_dev", dict(rope_theta=-1), "positive"),
        ("flux2_dev", dict(mlp_ratio=float("inf")), "cannot be built"),
        ("flux2_dev", dict(axes_dims_rope=[32, 32, 32, 16]), "does not add up"),
        ("qwen_image", dict(axes_dims_rope=[15, 57, 56]), "even"),
        ("wan_vace", dict(vace_layers=[1]), "must include layer 0"),
        ("wan_vace", dict(vace_layers=[]), "cannot be built"),
        ("wan_animate", dict(motion_encoder_size=32), "lacks the entry '32'"),
        ("skyreels_v2", dict(num_frame_per_block="two"), "num_frame_per_block"),
        ("minimax_h3", dict(rope_freq_dim=32), "rope_freq_dim"),
        ("krea2", dict(num_key_value_heads=3), "num_key_value_heads"),
    ],
)
def test_a_config_that_cannot_run_is_refused(name, change, words):
    with pytest.raises(UnsoundCheckpoint, match=words):
        describe_model(MODELS[name].class_name, MODELS[name].config | change, "config.json")


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("2 * dim + sizes.1", 25),
        ("unset | 3 * width", 15),
        ("width * unset", 0),
        ("int(dim / 3 * 8)", 26),
        ("table[2**2] if len(sizes) == 2 else 0", 7),
    ],
)
def test_expressions(expression, value):
    terms = Terms(dict(width=5, unset=None, sizes=[3, 5], table={"4": 7}), dict(dim="2 * width"))
    assert terms.size(expression) == value


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('start = "3 * dim + inner"', 'start = "3 * dim"', "do not take each row"),
        ('start = "inner", rows = "inner"', 'start = "inner", rows = "64"', "needs equal members"),
        ('"ff.gate_up"', '"ff.linear_in"', "a name of its own"),
        ('"attn.add_v_proj"]\n', '"ff.linear_out"]\n', "different widths"),
        ('"attn.to_v"]\n', '{ linear = "attn.to_v", start = "0", rows = "8" }]\n', "mixes a part"),
    ],
)
def test_merges_that_do_not_fit_are_refused(old, new, words):
    text = (resources.folder("recipes") / "flux2.toml").read_text()
    with pytest.raises(UnsoundCheckpoint, match=words):
        describe_recipe(parse_recipe(tomllib.loads(text.replace(old, new)), ""), {}, "config.json")


@pytest.mark.parametrize("family", built_in())
def test_a_copy_of_a_recipe_is_a_recipe_file(family, tmp_path):
    before = copy.deepcopy(built_in()[family])
    assert load_recipe(resources.folder("recipes") / f"{family}.toml") == before
    (file := tmp_path / "own.toml").write_text(f'family = "{family}"\nignore = ["*.to_q"]\nmerge = {{}}')
    own = load_recipe(file)
    assert all((r.ignore, r.merge) == (("*.to_q",), {}) for r in (own, *own.variants.values()))


def test_stacks_that_are_like_each_other_are_refused(tmp_path):
    (file := tmp_path / "own.toml").write_text('family = "krea2"\nstacks = { a.like = "b", b.like = "a" }')
    with pytest.raises(UnsoundCheckpoint, match="not valid"):
        load_recipe(file)


def test_the_table_of_models_is_current_and_has_every_recipe():
    page, models = (Path(__file__).parents[2] / "docs" / "models.md").read_text(), model_table.MODELS.values()
    for model in models:
        assert f"| {' | '.join(model_table.counted(model))} |" in page
    assert "| Model | Class | Level | BF16 | FP8 | NVFP4 |" in page and page.count("Model` |") == len(models)
    assert {recipe.model_class for recipe in RECIPES} <= {model.class_name for model in models}

"""The options of sparse attention, and where it applies."""

import copy
import functools
import math
import pickle

import diffusers
import pytest
import torch

import surgery
from surgery.checkpoint.model.recipe import built_in
from surgery.engine import steps
from surgery.options import Options
from surgery.runtime.token_orders import token_orders
from tests.runtime.models import error, load
from tests.support import sparse
from tests.support.generic import TEXT, outputs
from tests.support.gpu import needs_fp8
from tests.support.sparse import PICTURE, SPARSE, attention_calls, spans

ALL, AFTER_TEXT = (0, PICTURE), (TEXT, TEXT + PICTURE)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        *[
            (dict(attention_density=x), "above 0 and at most 1.*None")
            for x in (0, -1, 1.5, 25, math.nan, "0.5", True)
        ],
        *[
            (dict(dense_steps=x), "count of steps.*share")
            for x in (-1, 2.0, -0.1, math.nan, math.inf, None, "2", True)
        ],
        (dict(sparse_method="pool"), "'regroup', 'topk'"),
        (dict(attention="bf16"), "needs 8-bit attention.*attention='int8', or attention_density=None"),
    ],
    ids=str,
)
def test_bad_values_are_refused_with_the_remedy(given, words):
    with pytest.raises(surgery.OptionError, match=words):
        Options().changed(**SPARSE | given)


def test_every_entry_point_refuses_16_bits_before_it_changes_anything(tmp_path):
    model = sparse.stock("wan")
    for refused in (
        lambda: surgery.load_transformer(tmp_path, device="cpu", attention_density=0.5),
        lambda: surgery.load_pipeline(tmp_path, device="cpu", attention_density=0.5),
        lambda: surgery.optimize(model, attention_density=0.5),
        lambda: surgery.configure(surgery.optimize(model, **SPARSE), attention="bf16"),
    ):
        with pytest.raises(surgery.OptionError, match="needs 8-bit attention"):
            refused()
    assert spans(model, sparse.inputs("wan")) == [None, None, ALL, None]


def test_a_class_whose_text_cannot_be_found_is_refused(export):
    with pytest.raises(surgery.OptionError, match=r"QwenImage21Transformer2DModel.*would pool the prompt"):
        load(export("qwen_image21"), **SPARSE)


def test_the_table_names_real_classes_and_every_family():
    assert set(token_orders()) <= set(dir(diffusers))
    without = {recipe.model_class for recipe in built_in().values()} - set(token_orders())
    assert without == {"QwenImage21Transformer2DModel"}  # its attention is partly causal


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("wan", [ALL]),
        ("ltx2", [ALL]),
        ("flux", [AFTER_TEXT] * 2),
        ("flux2", [AFTER_TEXT] * 2),
        ("qwen_image", [AFTER_TEXT]),
        ("krea2", [AFTER_TEXT]),
        ("sd3", [ALL] * 3),
        ("chroma", [AFTER_TEXT]),
        ("hunyuan_video", [ALL]),
        ("z_image", [ALL]),
        ("minimax_h3", [(TEXT + 8, TEXT + 8 + PICTURE)]),
    ],
)
def test_only_the_pictures_keys_are_pooled(name, expected, device):
    model, call = sparse.build(name, device, replay_launches=False), sparse.inputs(name, device)
    outputs(model, call)  # a GPU's self-tests make attention calls too
    with attention_calls() as calls:
        found = outputs(model, call)
    pooling = [each for each in calls if each.sparsity]
    assert [each.sparsity for each in pooling] == [(0.25, "regroup", *span) for span in expected]

    # The first block is dense, and has mixed nothing yet: its keys show which come from the prompt.
    prompt = "cap_feats" if name == "z_image" else "encoder_hidden_states"
    with attention_calls() as others:
        outputs(model, call | {prompt: sparse.inputs(name, device, seed=1)[prompt]})
    first = next(index for index, each in enumerate(calls) if each.k.shape == pooling[0].k.shape)
    from_prompt = (calls[first].k != others[first].k).any(2)
    if calls[first].key_lengths is not None:
        from_prompt &= torch.arange(from_prompt.shape[1], device=device) < calls[first].key_lengths[:, None]
    assert calls[first].sparsity is None and not from_prompt[:, slice(*expected[0])].any()
    assert from_prompt.any() == (name not in ("wan", "ltx2"))

    surgery.configure(model, attention_density=None)
    dense = outputs(model, call)
    assert 1e-4 < error(found, dense) < 0.5
    surgery.configure(model, attention_density=1)
    assert torch.equal(outputs(model, call), dense)


def test_tokens_placed_by_index_keep_their_result():
    model, call = sparse.build("minimax_h3", attention_exempt="*"), sparse.inputs("minimax_h3")
    moved = outputs(model, call)
    first = [call.pop("hidden_states"), call.pop("audio_hidden_states")]
    by_place = functools.partial(model, *first)
    assert torch.equal(outputs(by_place, call), moved)
    surgery.configure(model, attention_density=None)
    assert error(moved, outputs(by_place, call)) < 1e-5


def test_without_the_models_call_a_joined_sequence_stays_dense_and_says_so():
    model, call = sparse.build("krea2"), sparse.inputs("krea2")
    outputs(model, call)
    with (
        attention_calls() as calls,
        pytest.warns(UserWarning, match="which of its tokens are text"),
        torch.no_grad(),
    ):
        model.forward(**call)  # skips the model's hooks
    assert calls and not any(each.sparsity for each in calls)


def test_another_processor_is_not_trusted_with_the_order_of_the_text():
    model = sparse.build("sd3")
    attention = model.transformer_blocks[2].attn
    attention.set_processor(type("Other", (type(attention.processor),), {})())
    assert spans(model, sparse.inputs("sd3")) == [None, ALL, ALL, None]
    assert "dense: another processor" in surgery.explain(model)


@pytest.mark.parametrize("name", ["flux", "flux2"])
def test_what_stays_dense(name):
    model, call = sparse.build(name, sparse_method="topk"), sparse.inputs(name)
    assert spans(model, call) == [None, AFTER_TEXT, AFTER_TEXT]
    report = surgery.explain(model)
    assert "attention_density: 0.25, by topk; dense in the first 20% of a request's steps\n" in report
    assert report.count("dense: the first block") == 1 and report.count("; sparse") == 2

    surgery.configure(model, attention_exempt="single_*")
    assert spans(model, call) == [None, AFTER_TEXT] and surgery.explain(model).count("; sparse") == 1
    for fewest, span in ((None, None), (TEXT + PICTURE + 1, None), (TEXT + PICTURE, AFTER_TEXT)):
        surgery.configure(model, attention_min_tokens=fewest)
        assert spans(model, call) == [None, span]
        assert f"under {fewest or '8,192'} keys" in surgery.explain(model)


@pytest.mark.parametrize("stock_attention", [False, True])
@pytest.mark.parametrize(
    ("name", "ignored"),
    [("wan", "blocks.1"), *((name, "transformer_blocks.1") for name in ("qwen_image", "krea2", "ltx2"))],
)
def test_an_ignored_block_leaves_16_bits_only_for_its_sparse_calls(name, ignored, stock_attention, device):
    options = dict(ignore=[f"{ignored}.*"], replay_launches=False, stock_attention=stock_attention)
    model, call = sparse.build(name, device, **options), sparse.inputs(name, device)
    found = outputs(model, call)
    assert "the block is ignored; sparse in int8" in surgery.explain(model)
    with_density = spans(model, call)
    with steps.starting_at(steps.Step(0, 4)):
        in_dense_step = outputs(model, call)
    surgery.configure(model, attention_min_tokens=10 * PICTURE)
    assert not any(spans(model, call))

    surgery.configure(model, attention_density=None, attention_min_tokens=0)
    dense = outputs(model, call)
    assert with_density == [*spans(model, call), ALL if name in ("wan", "ltx2") else AFTER_TEXT]
    assert torch.equal(in_dense_step, dense) and 1e-4 < error(found, dense) < 0.5
    surgery.configure(model, attention_density=0.25, attention_exempt=ignored)
    assert torch.equal(outputs(model, call), dense) and "; sparse" not in surgery.explain(model)


def test_with_fp8_attention_the_blocks_that_calibration_left_alone_are_sparse_in_int8(export):
    model = load(export("wan_small_fp8attn"), **SPARSE | dict(attention="fp8", replay_launches=False))
    with attention_calls() as calls:
        outputs(model, sparse.inputs("wan"))
    assert [each.kind for each in calls if each.sparsity] == ["fp8", "int8"]


def test_cross_attention_is_dense_even_with_as_many_keys_as_queries():
    model, call = sparse.build("wan"), sparse.inputs("wan")
    assert spans(model, call | dict(encoder_hidden_states=torch.randn(2, PICTURE, 64))) == [
        None,
        None,
        ALL,
        None,
    ]
    assert "dense: not the picture's self-attention" in surgery.explain(model)


@pytest.mark.parametrize("name", ["flux_nvfp4_fp8attn", "flux_controlnet"])
def test_fp8_attention(export, name, device):
    needs_fp8()
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    options = SPARSE | dict(attention="fp8", activations="bf16", gemm="cublas", replay_launches=False)
    model, call = load(export(name), device=device, dtype=dtype, **options), sparse.inputs("flux", device)
    extra = (
        dict(controlnet_cond=call["hidden_states"])
        if name == "flux_controlnet"
        else dict(guidance=call["timestep"])
    )
    found = outputs(model, call | extra)
    with attention_calls() as calls:
        outputs(model, call | extra)
    assert {(each.kind, each.sparsity[2:]) for each in calls[1:]} == {("fp8", AFTER_TEXT)}
    surgery.configure(model, attention_density=None)
    assert 1e-4 < error(found, outputs(model, call | extra)) < 0.5


def test_every_path_through_a_fused_block_is_sparse():
    model, call = sparse.build("flux"), sparse.inputs("flux")
    expected = outputs(model, call)
    single = model.single_transformer_blocks[0]
    for watched in (single.attn, single.norm):  # the module is called; then the whole stock forward runs
        watched.register_forward_hook(lambda *_: None)
        assert spans(model, call) == [None, AFTER_TEXT, AFTER_TEXT]
    for twin in (copy.deepcopy(model := sparse.build("flux")), pickle.loads(pickle.dumps(model))):
        assert torch.equal(outputs(twin, call), expected)
    surgery.configure(model, fuse=False)
    assert spans(model, call) == [None, AFTER_TEXT, AFTER_TEXT]

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import surgery
from surgery.verify.input_file import nested, read_entries, save_call
from surgery.verify.inputs import read_inputs
from tests.runtime.models import WAN, inputs_of, load
from tests.support import generic


class Model(torch.nn.Module):
    def forward(self, x, rope=None, shapes=None, extra=None, frames=None):
        raise NotImplementedError


@pytest.fixture
def step(tmp_path):
    return tmp_path / "step.safetensors"


@pytest.fixture(scope="module")
def z_image(export):
    return load(export("z_image_generic"), dtype=torch.bfloat16)


def test_a_call_comes_back_as_it_was(step):
    shared = torch.arange(6.0).view(2, 3)
    x = [shared + index for index in range(11)]  # "x.10" sorts before "x.2"
    call = dict(
        rope=(shared, shared.T),
        shapes=[[(1, 4, 4), (1, 8, 12)], []],
        extra={"mask": shared > 2, "scale": 0.5, "mixed": [None, shared.long(), ("a", True)]},
        frames=np.int64(3),
    )
    save_call(step, Model(), (x,), call)
    tensors, others, tuples = read_entries(step)
    found = nested(tensors | others, tuples)
    torch.testing.assert_close(found["x"], x, rtol=0, atol=0)
    assert repr(found["rope"]) == repr(call["rope"]) and found["shapes"] == call["shapes"]
    assert repr(sorted(found["extra"].items())) == repr(sorted(call["extra"].items()))
    assert repr(found["frames"]) == "3" and len(found) == 5


@pytest.mark.parametrize(("value", "named"), [({"cache": object()}, r"extra\.cache"), ({1: 2}, "extra")])
def test_what_no_file_can_hold_is_refused_by_name(step, value, named):
    with pytest.raises(surgery.OptionError, match=f"Cannot save {named}, a"):
        save_call(step, Model(), (), {"extra": value})


@pytest.mark.parametrize(
    ("name", "saved", "kept"),
    [
        ("ltx2", torch.float16, {"timestep"}),
        ("ltx2", torch.float32, {"timestep"}),
        ("qwen_image21_generic", torch.bfloat16, {"timestep"}),
        ("hunyuan_video15", torch.float32, set()),  # it needs its timestep in the model's dtype
    ],
)
def test_floats_follow_the_model_and_masks_are_not_cast(export, step, name, saved, kept):
    model, call = load(export(name), dtype=torch.bfloat16), generic.inputs(name, dtype=saved)
    save_call(step, model, (), call)
    found = read_inputs(model, step)
    assert found.keys() == call.keys()
    for key, value in call.items():
        if not torch.is_tensor(value):
            assert found[key] == value
        else:
            cast = value.is_floating_point() and key not in kept
            assert found[key].dtype == (torch.bfloat16 if cast else value.dtype), key


def test_a_fused_family_takes_fp32_among_bf16(export, step):
    call = inputs_of(export(WAN), dtype=torch.bfloat16)
    save_file(call | {"hidden_states": call["hidden_states"].float(), "timestep": torch.tensor([501])}, step)
    found = read_inputs(load(export(WAN), dtype=torch.bfloat16), step)
    assert found["hidden_states"].dtype == torch.bfloat16 and found["timestep"].tolist() == [501]


def by_hand():
    call = generic.inputs("z_image_generic", dtype=torch.bfloat16)
    return {"t": call["t"]} | {f"{key}.{i}": call[key][i] for key in ("x", "cap_feats") for i in (0, 1)}


def test_lists_need_no_metadata(z_image, step):
    save_file(by_hand(), step)
    found = read_inputs(z_image, step)
    assert [len(x) for x in found["cap_feats"]] == [40, 13] and found["t"].dtype == torch.float32


@pytest.mark.parametrize(
    ("tensors", "metadata", "message"),
    [
        ({"x.3": torch.zeros(1)}, {}, r"lacks x\.2"),
        ({"x": torch.zeros(1)}, {}, r"both x and x\.1"),
        ({"x.1": torch.full((1,), -torch.inf)}, {}, r"x\.1 in .* is not finite"),
        ({"latents.0": torch.zeros(1)}, {}, r"holds 'latents\.0'"),
        ({}, {"arguments": '{"steps": 4}'}, "holds 'steps'"),
        ({}, {"arguments": '{"t": 4}'}, "t both as a tensor and"),
        ({}, {"arguments": "{"}, "not a JSON object"),
        ({}, {"tuples": "4"}, "not a JSON list"),
        ({}, {"arguments": '{"patch_size": 7}'}, "cannot run on"),
    ],
)
def test_a_bad_file_is_refused(z_image, step, tensors, metadata, message):
    save_file(by_hand() | tensors, step, metadata)
    with pytest.raises(surgery.OptionError, match=message):
        read_inputs(z_image, step)

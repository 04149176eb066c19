"""What `explain` says, and that the ops which run are the ones it names."""

from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import surgery
from scripts.benchmark import models, synthetic
from tests.runtime.models import FLUX, WAN, inputs_of, load, run


def test_a_wan_expert_with_nvidias_ignore_list(tmp_path):
    architecture = models.wan(40, num_attention_heads=1, ffn_dim=64, text_dim=64)
    report = surgery.explain(load(synthetic.export_quickly(architecture, tmp_path), dtype=torch.bfloat16))
    assert "blocks: 34 quantized and fused, 6 in BF16" in report
    assert "blocks 0-2, 37-39:" in report and "blocks 3-36:" in report


def test_flux_counts(tmp_path):
    model = load(synthetic.export_quickly(models.tiny("flux", blocks=57), tmp_path), activations="fp8")
    for options, dual, single, shared in (
        (dict(), 19, 38, 38),
        (dict(mlp_gelu="single"), 0, 38, 38),
        (dict(mlp_gelu="DUAL"), 19, 0, 38),
        (dict(mlp_gelu="0"), 0, 0, 38),
        (dict(mlp_gelu="1", share_quantization=False), 19, 38, 0),
        (dict(fuse=False, share_quantization=True), 0, 0, 0),
    ):
        surgery.configure(model, **options)
        report = surgery.explain(model)
        assert f"dual-stream blocks (19): {dual} fused GEMM + GELU" in report
        assert (
            f"single-stream blocks (38): {single} fused GEMM + GELU, {shared} shared-quantization" in report
        )


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("wan_small_awq", "after its own quantize kernel"),
        ("wan_small_mixed", "attn2.to_kv [W8A8 GEMM, static scale]"),
        ("flux_nvfp4_svdquant", "+ low rank"),
        ("flux_schnell", "outside the blocks:\n  proj_out: W4A8 GEMM"),
        ("wan_small_fp8attn", "the block is ignored"),
    ],
)
def test_each_kind_of_layer_is_named(export, name, expected):
    assert expected in surgery.explain(load(export(name), activations="fp8", attention="int8"))


class Launches(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not func.is_view and "empty" not in func.name():
            self.counts[func.name().split("::")[1].split(".")[0]] += 1
        return func(*args, **(kwargs or {}))


def launches(model, block, inputs):
    """The operations that one block runs, views and allocations aside."""
    mode = Launches()
    with (
        block.register_forward_pre_hook(lambda *args: mode.__enter__() and None),
        block.register_forward_hook(lambda *args: mode.__exit__(None, None, None)),
    ):
        run(model, inputs)
    return dict(mode.counts)


def test_a_fused_wan_block_runs_only_kernels(export):
    model = load(export(WAN), activations="fp8", attention="int8")
    expected = dict(norm=3, gemm=7, qk_norm=4, attention=2, activation=1)
    assert launches(model, model.blocks[1], inputs_of(export(WAN))) == expected


def test_fused_flux_blocks_run_only_kernels(export):
    model, inputs = (
        load(export("flux_nvfp4"), activations="fp8", attention="int8"),
        inputs_of(export("flux_nvfp4")),
    )
    expected = dict(gemv=2, norm=4, gemm=8, qk_norm=4, attention=1, activation=2)
    assert launches(model, model.transformer_blocks[1], inputs) == expected
    single, expected = (
        model.single_transformer_blocks[1],
        dict(gemv=1, norm=1, gemm=3, qk_norm=2, attention=1),
    )
    assert launches(model, single, inputs) == expected
    surgery.configure(model, share_quantization=False)
    assert launches(model, single, inputs) == expected | dict(activation=1)
    surgery.configure(model, mlp_gelu="dual")
    assert launches(model, single, inputs) == expected | dict(activation=2)


def test_an_unfused_block_runs_no_fused_kernel(export):
    model = load(export(FLUX), activations="fp8", fuse=False)
    found = launches(model, model.single_transformer_blocks[0], inputs_of(export(FLUX)))
    assert not found.keys() & {"norm", "qk_norm"}
    assert (found["activation"], found["gemm"], found["gelu"], found["native_layer_norm"]) == (3, 3, 1, 1)

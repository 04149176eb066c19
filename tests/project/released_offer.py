"""The names, options and flags of release 0.1.0 (commit 6b0e760), for test_released_interface.py."""

import torch

ERRORS = {
    "SurgeryError": Exception,
    "CheckpointError": ValueError,
    "OptionError": ValueError,
    "KernelError": RuntimeError,
}
FUNCTIONS = ("configure", "explain", "load_pipeline", "load_transformer", "quantize_pipeline")
MODULES = {"check": "surgery.checkpoint.check", "convert": "surgery.checkpoint.convert"}


# fmt: off
def configure(model, **changes): ...
def explain(model): ...
def load_pipeline(source, *, device="cuda", dtype=torch.bfloat16, **options): ...
def load_transformer(source, subfolder=None, *, device="cuda", dtype=torch.bfloat16, **options): ...
def quantize_pipeline(
    pipe, out, prompts, *, ignore=(), keep_export=False, force=False, recipe=None, seed=0, **arguments
): ...
def check(
    src, *, recipe=None, config=None, nibbles=None, scales=None, repair=False, quick=False, progress=False,
    **hub,
): ...
def convert(
    src, out, *, recipe=None, force=False, config=None, nibbles=None, scales=None, repair=False,
    shard_bytes=5 * 10**9, progress=False, **hub,
): ...
# fmt: on


SIGNATURES = (configure, explain, load_pipeline, load_transformer, quantize_pipeline, check, convert)

DEFAULTS = {
    "activations": "auto",
    "attention": "bf16",
    "attention_min_tokens": None,
    "attention_exempt": (),
    "stock_attention": False,
    "gemm": "auto",
    "fuse": True,
    "share_quantization": True,
    "mlp_gelu": "full",
    "weights": "packed",
    "cuda_graph": False,
    "replay_launches": True,
}
# Every other value of every option, but for those that released_numbers.py has. On a CPU in FP32 they
# change how the result is computed, and not the result.
SAME_NUMBERS = [
    {"fuse": False},
    {"share_quantization": False},
    *({"mlp_gelu": value} for value in ("single", "dual", "1", "0", 0)),
    *({"gemm": value} for value in ("cublas", "triton", "Fixed")),
    {"weights": "expanded"},
    {"stock_attention": True},
    {"cuda_graph": True},
    {"replay_launches": False},
    {"attention": "int8", "attention_exempt": ["*blocks.?"]},
    {"attention": "int8", "attention_exempt": "*"},
]
# Our name, TensorRT-LLM's, a value, the value that means the default, and the option that the first sets.
VARIABLES = [
    ("SURGERY_DISABLE_FUSION", "TRTLLM_DISABLE_NVFP4_LAYERNORM_FUSION", "1", "0", {"fuse": False}),
    ("SURGERY_FUSED_MLP_GELU", "TRTLLM_FLUX_FUSED_MLP_GELU", "dual", "full", {"mlp_gelu": "dual"}),
]

_HUB = "--revision --token --offline --local-files-only"
_READING = (
    "--recipe --json --quiet -q --config --nibbles low high --scales linear swizzled --repair "
    f"{_HUB} --subfolder --cache-dir"
)
_MODES = "--activations auto nvfp4 fp8 bf16"
_CALL = "--steps --height --width --frames --guidance --image --seed --device --offload"
# The flags and their choices.
HELP = {
    "surgery": "--version check convert inspect verify doctor quantize",
    "surgery check": _READING,
    "surgery inspect": _READING,
    "surgery convert": f"{_READING} --force",
    "surgery verify": (
        f"--json --subfolder --revision --device {_MODES} --attention int8 --gemm cublas triton fixed "
        "--tokens --inputs --reference --plot --top"
    ),
    "surgery doctor": "--arch",
    "surgery quantize": f"--force --prompts --ignore --keep-export --recipe {_CALL} {_HUB}",
    "scripts/convert.py": f"{_READING} --force",
    "scripts/demo": f"--out --device {_MODES}",
    "scripts/generate.py": (
        f"--out --revision --fps --negative-prompt --lora --lora-2 {_CALL} model group sequential "
        f"--dtype bfloat16 float16 float32 {_MODES} --attention int8 --cuda-graph"
    ),
    "scripts/bench.py": (
        "steps agreement ladder profile lora offload kernels attention convert report "
        "--json --resume --no-peers --blocks --work --no-warm --tiny --device --top --chart "
        "--cases flux_512 flux_1024 flux_2048 wan_1560 wan_32760 "
        "--rows bf16_eager bf16_compiled torchao_fp8 default graph fp8_graph int8_graph expanded_graph "
        "fp8_expanded_graph int8_expanded_graph own_attention stock_attention"
    ),
}

EXTRAS = ("quantize", "cudnn", "plot", "video", "bench", "test", "lint")
EXECUTABLES = ("scripts/demo", "scripts/setup", "scripts/test")
# What the docs send a user to read or to run, besides the commands above.
FILES = (
    "recipes/flux.toml",
    "recipes/wan.toml",
    "scripts/benchmark/targets.py",
    "surgery/checkpoint/descriptors.py",
    "tests/ops/sanitize.py",
)

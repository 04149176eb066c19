"""What the GPU that the tests run on can do. Without one, the references can do everything."""

import pytest
import torch

from surgery.cuda import driver

CAPABILITY = driver.capability(0) if torch.cuda.is_available() else None
# With `--as-gpu`.
STANDS_IN = CAPABILITY is not None and divmod(CAPABILITY, 10) != torch.cuda.get_device_capability()
HAS_FP8 = CAPABILITY is None or CAPABILITY >= 89
# For tests that are about something else than the mode.
USUAL_MODE = "fp8" if HAS_FP8 else "bf16"
MODES = tuple(mode for mode in ("nvfp4", "fp8", "bf16") if HAS_FP8 or mode != "fp8")
ATTENTIONS = tuple(kind for kind in ("bf16", "int8", "fp8") if HAS_FP8 or kind != "fp8")


def needs_hopper():
    if CAPABILITY != 90:
        pytest.skip("needs Hopper")


def needs_fp8():
    if not HAS_FP8:
        pytest.skip("needs FP8")


def needs_cudnn_attention():
    pytest.importorskip("cudnn")
    if CAPABILITY // 10 not in (9, 10):
        pytest.skip("needs Hopper or a large Blackwell")

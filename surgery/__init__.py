"""Check, re-pack and run quantized diffusion transformers on fused CUDA kernels.

Importing this package loads neither torch nor diffusers. It does teach diffusers'
`from_pretrained` to open re-packed checkpoints, whichever of the two is imported first.
"""

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING, Any

from surgery.errors import CheckpointError, KernelError, OptionError, SurgeryError

if TYPE_CHECKING:
    from surgery.quantize import quantize_pipeline
    from surgery.runtime.configure import configure
    from surgery.runtime.explain import explain
    from surgery.runtime.loading import load_pipeline, load_transformer
    from surgery.runtime.optimize import optimize

__version__ = "0.2.0"
__all__ = [
    "CheckpointError",
    "KernelError",
    "OptionError",
    "SurgeryError",
    "configure",
    "explain",
    "load_pipeline",
    "load_transformer",
    "optimize",
    "quantize_pipeline",
]

_HOMES = {
    "configure": "surgery.runtime.configure",
    "explain": "surgery.runtime.explain",
    "load_pipeline": "surgery.runtime.loading",
    "load_transformer": "surgery.runtime.loading",
    "optimize": "surgery.runtime.optimize",
    "quantize_pipeline": "surgery.quantize",
}
_QUANTIZER_TABLES = "diffusers.quantizers.auto"
_QUANTIZER = "surgery.runtime.quantizer"  # enters itself into those tables


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


class _RegisterOnImport:
    """An import hook that adds our quantizer as soon as diffusers has built its tables."""

    def __init__(self) -> None:
        self._searching = False

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != _QUANTIZER_TABLES or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == _QUANTIZER_TABLES:  # a zip file's modules share one loader
                    importlib.import_module(_QUANTIZER)

            spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec


if _QUANTIZER_TABLES in sys.modules:
    importlib.import_module(_QUANTIZER)
else:
    sys.meta_path.insert(0, _RegisterOnImport())

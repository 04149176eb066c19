"""Our entry in diffusers' tables of quantizers, by which `from_pretrained` opens re-packed checkpoints.

This file is imported while diffusers is still being imported, so it loads the models only when needed.
"""

import copy
import enum
import os
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from diffusers.quantizers import auto
from diffusers.quantizers.base import DiffusersQuantizer
from diffusers.quantizers.quantization_config import QuantizationConfigMixin

from surgery.errors import CheckpointError, OptionError
from surgery.options import Options
from surgery.runtime.upload import upload

if TYPE_CHECKING:
    from surgery.checkpoint.format.integrity import Verification

# Set by `load_transformer`: `from_pretrained` has no argument that reaches a checkpoint's own quantizer.
requested: ContextVar[Options | None] = ContextVar("requested", default=None)
started: "ContextVar[Verification | None]" = ContextVar("started", default=None)


class Method(enum.StrEnum):
    SURGERY = "dit-surgery"


class SurgeryConfig(QuantizationConfigMixin):
    """A checkpoint's `quantization_config`, kept as it was read."""

    quant_method: Any = Method.SURGERY

    def __init__(self, /, **content: Any) -> None:
        self.content = content

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self.content)

    def to_diff_dict(self) -> dict[str, Any]:
        """What printing a model's config shows: the descriptors would run to thousands of lines."""
        return {key: value for key, value in self.content.items() if not isinstance(value, list)}


class SurgeryQuantizer(DiffusersQuantizer):
    requires_calibration = True
    use_keep_in_fp32_modules = True
    is_serializable = True
    is_trainable = False
    is_compileable = True

    quantization_config: SurgeryConfig
    stored: frozenset[str]  # the names of the checkpoint's tensors
    parameters: frozenset[str]  # and those of the loaded model's parameters and children
    children: frozenset[str]
    verification: "Verification"  # only while the weights are loaded
    gpu: torch.device | None = None  # likewise, if they all go to one
    from_memory = False  # `optimize` packed the model, so no file has given it checksums

    def __init__(
        self, quantization_config: SurgeryConfig, options: Options | None = None, **kwargs: Any
    ) -> None:
        from surgery.checkpoint.format.config import read_plan

        super().__init__(quantization_config, **kwargs)
        self.plan = read_plan(quantization_config.content)
        self.options = options or requested.get() or Options.at_load()
        unbiased = [layer.name for layer in self.plan.layers if not layer.bias]
        self.markers = {f"{name}.codes": f"{name}.dtype_marker" for name in unbiased}

    def maybe_update_loaded_keys(self, loaded_keys: list[str], checkpoint_files: list[str]) -> list[str]:
        from surgery.checkpoint.files.documents import read_json
        from surgery.checkpoint.files.folders import CONFIG
        from surgery.checkpoint.files.tensors import read_files
        from surgery.checkpoint.format.integrity import Verification

        files, running = [Path(file) for file in checkpoint_files], started.get()
        if running is None or set(running.weights.files) != set(files):
            file = files[0].parent / CONFIG
            settings = read_json(file) if os.path.exists(file) else None
            running = Verification(self.quantization_config.content, read_files(files), settings, file)
        self.verification = running
        self.stored = frozenset(loaded_keys)
        return [*loaded_keys, *self.markers.values()]

    def maybe_update_state_dict(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """A marker is loaded beside its layer's codes, so that a device map treats it as it does them."""
        if self.gpu is not None:
            state_dict = upload(state_dict, self.gpu)
        return state_dict | {self.markers[key]: torch.zeros(1) for key in state_dict if key in self.markers}

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        from surgery.runtime.ahead import compile_ahead
        from surgery.runtime.swap import swap_modules

        kept_in_fp32 = kwargs.get("keep_in_fp32_modules") or ()
        swap_modules(model, self.plan, self.options, kept_in_fp32)
        if isinstance(places := kwargs.get("device_map"), dict) and places.get("", "disk") != "disk":
            compile_ahead(model, device := torch.device(places[""]), kept_in_fp32)
            self.gpu = device if device.type == "cuda" and len(places) == 1 else None

    def update_missing_keys(self, model: Any, missing_keys: list[str], prefix: str) -> list[str]:
        if missing_keys:  # diffusers would only warn, and leave them on the meta device
            raise CheckpointError(
                f"The checkpoint lacks {len(missing_keys)} tensor(s), first {min(missing_keys)!r}. "
                "Load it with the class and the settings in its config.json."
            )
        return missing_keys

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        self.verification.finish()
        del self.verification
        self.gpu = None
        self.finish(model)

    def finish(self, model: Any) -> None:
        """Makes a model whose tensors are all in place ready to run."""
        from surgery.runtime.configure import configure
        from surgery.runtime.linear import MergedSlice, PackedLinear
        from surgery.runtime.recovery import watch_new_pipelines
        from surgery.runtime.saving import guard_saving

        guard_saving()
        watch_new_pipelines()
        model.requires_grad_(False)
        model.is_quantized = False  # lets `.to(dtype)` through: codes and scales are integers, and stay
        for module in model.modules():
            if isinstance(module, PackedLinear | MergedSlice):
                module.finish_loading()
        configure(model)
        self.parameters = frozenset(name for name, _ in model.named_parameters(remove_duplicate=False))
        self.children = frozenset(name for name, _ in model.named_children())

    def get_state_dict_and_metadata(
        self, state_dict: dict[str, Any], safe_serialization: bool = False
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        from surgery.runtime.saving import header_entries, stored_tensors

        if not safe_serialization:
            raise OptionError("A re-packed checkpoint is always safetensors: drop safe_serialization=False.")
        tensors = stored_tensors(state_dict, self.stored)
        return tensors, header_entries(tensors, self.plan.blocks)


auto.AUTO_QUANTIZER_MAPPING[Method.SURGERY.value] = SurgeryQuantizer
auto.AUTO_QUANTIZATION_CONFIG_MAPPING[Method.SURGERY.value] = SurgeryConfig

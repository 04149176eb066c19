"""Our entry in diffusers' tables of quantizers, by which `from_pretrained` opens re-packed checkpoints.

This file is imported while diffusers is still being imported, so it loads the models only when needed.
"""

import copy
import enum
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from diffusers.quantizers import auto
from diffusers.quantizers.base import DiffusersQuantizer
from diffusers.quantizers.quantization_config import QuantizationConfigMixin

from surgery.errors import CheckpointError, OptionError
from surgery.options import Options

# Set by `load_transformer`: `from_pretrained` has no argument that reaches a checkpoint's own quantizer.
requested: ContextVar[Options | None] = ContextVar("requested", default=None)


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

    def __init__(self, quantization_config: SurgeryConfig, **kwargs: Any) -> None:
        from surgery.checkpoint.format.config import read_plan

        super().__init__(quantization_config, **kwargs)
        self.plan = read_plan(quantization_config.content)
        self.options = requested.get() or Options.at_load()
        unbiased = [layer.name for layer in self.plan.layers if not layer.bias]
        self.markers = {f"{name}.codes": f"{name}.dtype_marker" for name in unbiased}

    def maybe_update_loaded_keys(self, loaded_keys: list[str], checkpoint_files: list[str]) -> list[str]:
        from surgery.checkpoint.format.validate import validate_for_load

        validate_for_load(self.quantization_config.content, [Path(file) for file in checkpoint_files])
        self.stored = frozenset(loaded_keys)
        return [*loaded_keys, *self.markers.values()]

    def maybe_update_state_dict(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """A marker is loaded beside its layer's codes, so that a device map treats it as it does them."""
        return state_dict | {self.markers[key]: torch.zeros(1) for key in state_dict if key in self.markers}

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        from surgery.runtime.swap import swap_modules

        swap_modules(model, self.plan, self.options, kwargs.get("keep_in_fp32_modules") or ())

    def update_missing_keys(self, model: Any, missing_keys: list[str], prefix: str) -> list[str]:
        if missing_keys:  # diffusers would only warn, and leave them on the meta device
            raise CheckpointError(
                f"The checkpoint lacks {len(missing_keys)} tensor(s), first {min(missing_keys)!r}. "
                "Load it with the class and the settings in its config.json."
            )
        return missing_keys

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        from surgery.runtime.configure import configure
        from surgery.runtime.linear import MergedSlice, PackedLinear

        model.requires_grad_(False)
        model.is_quantized = False  # lets `.to(dtype)` through: codes and scales are integers, and stay
        for module in model.modules():
            if isinstance(module, PackedLinear | MergedSlice):
                module.finish_loading()
        configure(model)

    def get_state_dict_and_metadata(
        self, state_dict: dict[str, Any], safe_serialization: bool = False
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        if not safe_serialization:
            raise OptionError("A re-packed checkpoint is always safetensors: drop safe_serialization=False.")
        if any(".base_layer." in key or "_ip." in key for key in state_dict):
            raise OptionError(
                "A re-packed checkpoint holds no adapters. Call unload_lora_weights() and "
                "unload_ip_adapter() before save_pretrained(), and save a LoRA with save_lora_adapter()."
            )
        if missing := self.stored - state_dict.keys():
            raise OptionError(
                f"The model no longer has {min(missing)!r}, so its checkpoint could not be loaded. "
                "Put back the module that was replaced or wrapped before save_pretrained()."
            )
        # The rest is derived from these, or was lent by another model, as some pipelines do to a ControlNet.
        return {key: tensor for key, tensor in state_dict.items() if key in self.stored}, {}


auto.AUTO_QUANTIZER_MAPPING[Method.SURGERY.value] = SurgeryQuantizer
auto.AUTO_QUANTIZATION_CONFIG_MAPPING[Method.SURGERY.value] = SurgeryConfig

"""Turns one stock model into a re-packed one, in place. Every refusal comes before the first change."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from surgery import formats, rounding, torch_private
from surgery.checkpoint.choice import Request
from surgery.checkpoint.descriptors import Layer, Plan, Segment
from surgery.checkpoint.files import hashing
from surgery.checkpoint.format.config import make_config
from surgery.checkpoint.format.contents import contents
from surgery.checkpoint.format.records import Checksums, Origin
from surgery.checkpoint.model.levels import describe_model
from surgery.checkpoint.model.names import full_name
from surgery.checkpoint.model.recipe import TableRule
from surgery.checkpoint.plan import plan_choice, with_uniform
from surgery.engine.guard import has_other_forward
from surgery.engine.tables import folded
from surgery.errors import CheckpointError, OptionError
from surgery.options import Options
from surgery.runtime import stock
from surgery.runtime.configure import check_model
from surgery.runtime.hooks import is_bare
from surgery.runtime.layout import find
from surgery.runtime.loaded import execution_device
from surgery.runtime.quantizer import SurgeryConfig, SurgeryQuantizer
from surgery.runtime.saving import DTYPES
from surgery.runtime.swap import swap_modules

# Weights that are rounded at a time. NVFP4 needs about 40 bytes for each while it searches.
_BAND = {"cpu": 1 << 20, "cuda": 1 << 24}


class Repacking:
    """Making one checks the model and changes nothing. It waits for the device twice, and `run` never."""

    def __init__(self, model: Any, component: str, request: Request, options: Options) -> None:
        self.model, self.options = model, options
        twin = stock.empty_twin(model)
        stock.refuse_hooks(model)
        kind, config = type(model).__name__, stock.config_of(model)
        self.structure = describe_model(kind, config, f"The config of the {kind}")
        self.choice = request.choose(self.structure, component)
        plan = plan_choice(self.structure, self.choice)
        with stock.without_adapters(model):
            stock.refuse_changes(model, twin, plan.blocks if plan.family else ())
            tensors = self._own_tensors()
            self.device, self.dtype = execution_device(model), self._dtype()
            self._refuse_watchers()
        swap_modules(twin, plan, options, ())  # a rehearsal, for what the engine refuses
        check_model(twin, options, self.device, self.dtype)

        self.maxima = {name: rounding.row_maxima(tensors[f"{name}.weight"]) for name in self.choice.linears}
        _require_finite(
            tensors | {f"{name}.weight": maxima for name, maxima in self.maxima.items()}, component
        )
        self.plan = self._with_uniform(plan)
        shapes = {name: [DTYPES[tensor.dtype], tensor.shape] for name, tensor in tensors.items()}
        self.origin = Origin(
            "unquantized", hashing.of_json(shapes), self.choice.algorithm, component=component or None
        )

    def run(self) -> None:
        last_reader = {part.name: layer for layer in self.plan.layers for part in layer.segments}
        if self.structure.misfit:
            warnings.warn(f"{self.structure.misfit} It runs at the generic level.", stacklevel=2)
        with stock.without_adapters(self.model):
            tensors = {name: self._folded(table) for name, table in self.structure.tables.items()}
            try:
                for layer in self.plan.layers:
                    tensors |= {f"{layer.name}.{leaf}": x for leaf, x in self._quantized(layer).items()}
                    for name in {part.name for part in layer.segments if last_reader[part.name] is layer}:
                        _release(find(self.model, name))
            except BaseException as error:
                error.add_note(f"The {type(self.model).__name__} may have lost weights. Load it again.")
                raise
            self._install(tensors)

    def _own_tensors(self) -> dict[str, Tensor]:
        state = self.model.state_dict()
        tensors = {name: state[name] for name in self.structure.shapes()}
        home = next(iter(tensors.values())).device
        for name, tensor in tensors.items():
            if tensor.is_meta or tensor.device != home:
                raise OptionError(f"{name} is on {tensor.device}. Move the whole model to a GPU or the CPU.")
            if tensor.dtype not in DTYPES:
                raise OptionError(f"{name} is {tensor.dtype}. Load the model in BF16, FP16 or FP32.")
        return tensors

    def _dtype(self) -> torch.dtype:
        dtypes = {find(self.model, name).weight.dtype: name for name in self.choice.linears}
        if len(dtypes) > 1:
            found = " and ".join(f"{name} is {dtype}" for dtype, name in dtypes.items())
            raise OptionError(f"{found}. Cast the model to one dtype.")
        return next(iter(dtypes), self.model.dtype)

    def _refuse_watchers(self) -> None:
        for name in self.choice.linears:
            if torch_private.has_hooks(find(self.model, name)):
                raise OptionError(f"{name} has a forward hook, which would be lost. Register it afterwards.")
        for name, module in self.model.named_modules() if self.options.cuda_graph else ():
            if not is_bare(module):
                raise OptionError(
                    f"cuda_graph=True cannot work with the hook on {name or 'the transformer'}."
                )

    def _with_uniform(self, plan: Plan) -> Plan:
        scales = {layer.name: self._weight_scales(layer) for layer in plan.layers}
        uniform = _on_host({name: (values == values[0]).all() for name, values in scales.items()})
        return with_uniform(plan, lambda layer: uniform[layer.name])

    def _weight_scales(self, layer: Layer) -> Tensor:
        maxima = _joined(layer, [_rows(self.maxima[part.name], part) for part in layer.segments])
        if layer.format == "fp8":
            return rounding.fp8_scales(maxima)
        return rounding.nvfp4_scale(maxima).repeat(
            layer.out_features if layer.row_scales else len(layer.segments)
        )

    def _quantized(self, layer: Layer) -> dict[str, Tensor]:
        """Computed where the model runs, and put where it rests: under model offloading, those differ."""
        linears = [find(self.model, segment.name) for segment in layer.segments]
        home, scales = linears[0].weight.device, self._weight_scales(layer)
        height = max(1, _BAND[self.device.type] // layer.in_features)
        tensor_scale = scales[:1].to(self.device)

        def encode(weight: Tensor, maxima: Tensor) -> dict[str, Tensor]:
            weight = weight.to(self.device)
            if layer.format == "fp8":
                return {"codes": rounding.to_fp8(weight, rounding.fp8_scales(maxima.to(self.device)))}
            return dict(zip(("codes", "block_scales"), rounding.to_nvfp4(weight, tensor_scale), strict=True))

        segments = []
        for linear, part in zip(linears, layer.segments, strict=True):
            weight, maxima = (_rows(x, part).split(height) for x in (linear.weight, self.maxima[part.name]))
            bands = list(map(encode, weight, maxima))
            segments.append({leaf: torch.cat([band[leaf] for band in bands]).to(home) for leaf in bands[0]})
            if layer.bias:
                segments[-1]["bias"] = _rows(linear.bias, part)
        tensors = {leaf: _joined(layer, [segment[leaf] for segment in segments]) for leaf in segments[0]}
        if layer.format == "nvfp4":
            tensors["block_scales"] = formats.swizzle(tensors["block_scales"])
        if not layer.bias:
            tensors["dtype_marker"] = scales.new_zeros(1)
        return tensors | {"weight_scale_bits": formats.to_bits(scales)}

    def _folded(self, rule: TableRule) -> Tensor:
        return folded(self.model.get_parameter(rule.source), rule.rows, rule.scale_rows)

    def _install(self, tensors: dict[str, Tensor]) -> None:
        """What `from_pretrained` does with a re-packed checkpoint."""
        model = self.model
        for module in model.modules():
            if not has_other_forward(module):  # left by a removed hook, it would hide the fused forward
                vars(module).pop("forward", None)
        # The checksums wait for `save_pretrained`, since they need every code on the host.
        config = make_config(self.plan, self.structure.settings, self.origin, Checksums("", "", {}, {}))
        quantizer = SurgeryQuantizer(SurgeryConfig(**config.to_dict()), self.options, pre_quantized=True)
        quantizer.stored, quantizer.from_memory = frozenset(contents(self.plan, self.structure)), True
        quantizer.preprocess_model(model)
        for name, tensor in tensors.items():
            owner, _, leaf = name.rpartition(".")
            dtype = model.get_parameter(name).dtype
            setattr(find(model, owner), leaf, nn.Parameter(tensor.detach().to(dtype), requires_grad=False))
        model.hf_quantizer = quantizer
        model.register_to_config(quantization_config=quantizer.quantization_config)
        quantizer.finish(model.eval())


def _release(linear: nn.Linear) -> None:
    """Frees the dense weight, and leaves its shape and dtype for the swap to read."""
    linear.weight = nn.Parameter(linear.weight.to("meta"))


def _rows(tensor: Tensor, segment: Segment) -> Tensor:
    return tensor[segment.start : segment.start + segment.rows]


def _joined(layer: Layer, segments: list[Tensor]) -> Tensor:
    """The segments' rows in the layer's order."""
    if not layer.interleave:
        return torch.cat(segments)
    return torch.stack([rows.unflatten(0, (-1, layer.interleave)) for rows in segments], 1).flatten(0, 2)


def _require_finite(tensors: dict[str, Tensor], component: str) -> None:
    floating = {name: x for name, x in tensors.items() if x.is_floating_point()}
    for name, finite in _on_host({name: x.isfinite().all() for name, x in floating.items()}).items():
        if not finite:
            raise CheckpointError(
                f"{full_name(component, name)} has a value that is NaN or infinite. Nothing was changed."
            )


def _on_host(flags: dict[str, Tensor]) -> dict[str, bool]:
    """In one transfer."""
    return dict(zip(flags, torch.stack(list(flags.values())).tolist(), strict=True)) if flags else {}

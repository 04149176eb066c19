"""The peers: stock BF16 diffusers, the same with its blocks compiled, and that with torchao's FP8."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from . import models, timing
from .family import Family, step, twin
from .results import Record

COMPILED = ("bf16_compiled", "torchao_fp8")
PEERS = ("bf16_eager", *COMPILED)


def compiled(stock: Any, architecture: models.Architecture, peer: str) -> Any:
    import torch._dynamo.config
    import torch._inductor.config

    # Each case, peer and memory layout is a recompilation. At the limit, Dynamo would quietly run eagerly.
    torch._dynamo.config.recompile_limit = 64
    torch._dynamo.config.fail_on_recompile_limit_hit = True
    # Launch shapes tuned while the warming processes share the GPU would be unfair to the peers.
    torch._inductor.config.autotune_local_cache = False

    model = twin(stock)
    on_gpu = model.device.type == "cuda"
    if peer == "torchao_fp8":
        from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_

        config = Float8DynamicActivationFloat8WeightConfig(granularity=PerRow(), set_inductor_config=False)
        quantize_(model, config, lambda m, name: isinstance(m, nn.Linear) and architecture.quantizes(name))
    model.compile_repeated_blocks(dynamic=False, backend="inductor" if on_gpu else "eager")
    return model


class Peers:
    """A family's peers. The compiled ones are replayed as bare CUDA graphs."""

    def __init__(self, family: Family) -> None:
        self.family = family
        self.models: dict[str, Any] = {}
        self.calls: dict[tuple[str, str], Callable[[], Tensor]] = {}

    def ready(self, case: str, peer: str) -> Callable[[], Tensor]:
        family = self.family
        if (case, peer) not in self.calls:
            inputs = family.stock_inputs(case)
            if peer == "bf16_eager":
                family.reference(case)
                self.calls[case, peer] = functools.partial(step, family.stock, inputs)
            else:
                if peer not in self.models:
                    self.models[peer] = compiled(family.stock, family.architecture, peer)
                call = functools.partial(step, self.models[peer], inputs)
                call()
                self.calls[case, peer] = timing.captured(call, family.device)
        return self.calls[case, peer]

    def measure(self, case: str, peer: str) -> Record:
        return self.family.against_bf16(case, *timing.time_calls(self.ready(case, peer), self.family.device))

"""The peers: stock BF16 diffusers, then with compiled blocks, torchao's FP8, and cuDNN's FP8 attention."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from . import models, timing, turns
from .family import Family
from .results import Record
from .runner import step, twin

TORCHAO = "torchao_fp8"
TORCHAO_CUDNN = "torchao_cudnn"  # the same weights, with FP8 attention
COMPILED = ("bf16_compiled", TORCHAO, TORCHAO_CUDNN)
PEERS = ("bf16_eager", *COMPILED)


def compiled(stock: Any, architecture: models.Architecture, fp8: bool) -> Any:
    import torch._dynamo.config
    import torch._inductor.config

    # Each case, peer and memory layout is a recompilation. At the limit, Dynamo would quietly run eagerly.
    torch._dynamo.config.recompile_limit = 64
    torch._dynamo.config.fail_on_recompile_limit_hit = True
    # Launch shapes tuned while the warming processes share the GPU would be unfair to the peers.
    torch._inductor.config.autotune_local_cache = False

    model = twin(stock)
    on_gpu = model.device.type == "cuda"
    if fp8:
        from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_

        config = Float8DynamicActivationFloat8WeightConfig(granularity=PerRow(), set_inductor_config=False)
        quantize_(model, config, lambda m, name: isinstance(m, nn.Linear) and architecture.quantizes(name))
    model.compile_repeated_blocks(dynamic=False, backend="inductor" if on_gpu else "eager")
    return model


def compiled_step(model: Any, inputs: dict[str, Tensor], peer: str) -> Callable[[], Tensor]:
    """The step of a model from `compiled`, after one run of it."""
    from . import cudnn_attention

    def with_fp8_attention() -> Tensor:
        with cudnn_attention.in_use(model):
            return step(model, inputs)

    call = with_fp8_attention if peer == TORCHAO_CUDNN else functools.partial(step, model, inputs)
    before = cudnn_attention.calls
    call()
    # The two torchao peers share their modules, so only Dynamo's guards keep their code apart.
    if (cudnn_attention.calls > before) != (peer == TORCHAO_CUDNN):
        raise RuntimeError(f"{peer} made {cudnn_attention.calls - before} calls to cuDNN's FP8 attention")
    return call


class Peers:
    """A family's peers. The compiled ones are replayed as bare CUDA graphs."""

    def __init__(self, family: Family) -> None:
        self.family = family
        self.models: dict[bool, Any] = {}  # by whether the linears are FP8
        self.calls: dict[tuple[str, str], Callable[[], Tensor]] = {}

    def ready(self, case: str, peer: str) -> Callable[[], Tensor]:
        family = self.family
        if (case, peer) not in self.calls:
            inputs = family.stock_inputs(case)
            if peer == "bf16_eager":
                family.reference(case)
                self.calls[case, peer] = functools.partial(step, family.stock, inputs)
            else:
                fp8 = peer != "bf16_compiled"
                if fp8 not in self.models:
                    self.models[fp8] = compiled(family.stock, family.architecture, fp8)
                call = compiled_step(self.models[fp8], inputs, peer)
                self.calls[case, peer] = timing.captured(call, family.device)
        return self.calls[case, peer]

    def measure(self, case: str, peer: str) -> Record:
        call, outputs = self.ready(case, peer), []

        def timer(count: int) -> list[turns.Sample]:
            samples, output = turns.time_steps(call, count, self.family.device)
            outputs[:] = [output]
            return samples

        [record] = self.family.take_turns(case, timer)
        return self.family.against_bf16(case, record, outputs[0])

"""Names the quantization schemes that are not read, so that an intact file of one gets a single fault."""

from surgery.checkpoint.files.tensors import Stored
from surgery.checkpoint.findings import fault
from surgery.checkpoint.source.declared import SUPPORTED

# The last part of a tensor's name that only this tool writes. The first that a file has decides.
_SIGNS = {
    "a compressed-tensors or AutoRound export": ("weight_packed", "weight_zero_point"),
    "a torchao export": ("_weight_qdata", "_weight_scale"),
    "a Nunchaku export": ("wscales", "wcscales"),
    "a GPTQ or integer AWQ export": ("qweight", "qzeros"),
    "a bitsandbytes export": ("quant_map", "bitsandbytes__nf4", "bitsandbytes__fp4", "SCB"),
    "an optimum-quanto export": ("_data",),
    "an HQQ export": ("W_q",),
    "a block-wise FP8 export": ("weight_scale_inv",),
    "ComfyUI's older fp8_scaled format": ("scale_weight", "scaled_fp8"),
}
_ADAPTER_PARTS = {"lora_A", "lora_B", "lora_down", "lora_up", "lokr_w1", "hada_w1_a"}
_OTHER_MODELS = ("vae.", "text_encoders.")  # of an all-in-one file


def refuse_other_kinds(tensors: dict[str, Stored]) -> None:
    own = {name: tensor for name, tensor in tensors.items() if not name.startswith(_OTHER_MODELS)}
    leaves = {name.rpartition(".")[2]: tensor for name, tensor in own.items()}
    for kind, signs in _SIGNS.items():
        if tensor := next((leaves[sign] for sign in signs if sign in leaves), None):
            raise fault(tensor.file, tensor.name, f"This is {kind}, which is not supported.", SUPPORTED)
    adapters = [tensor for name, tensor in own.items() if _ADAPTER_PARTS.intersection(name.split("."))]
    if 4 * len(adapters) > len(own):
        remedy = "Load the model first, and give this file to the pipeline's load_lora_weights."
        raise fault(adapters[0].file, adapters[0].name, "This is a LoRA adapter, not a model.", remedy)
    cast = next((tensor for tensor in own.values() if tensor.dtype.startswith("F8_")), None)
    if cast and not any("scale" in leaf for leaf in leaves if leaf.startswith(("weight_", "input_"))):
        cause = "This is a plain cast to FP8, without scales, which is not supported."
        raise fault(cast.file, cast.name, cause, SUPPORTED)

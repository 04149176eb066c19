"""Names the quantization schemes that are not read, so that an intact file of one gets a single fault."""

from surgery.checkpoint.files.documents import brief
from surgery.checkpoint.files.recoding import FP8_VALUES
from surgery.checkpoint.files.tensors import FLOATS, Stored
from surgery.checkpoint.findings import fault
from surgery.checkpoint.source.marks import CODE_DTYPES, Mark, Marks
from surgery.checkpoint.source.spelling import leaf_of, module_of

USE_ANOTHER = "Use an NVFP4, FP8 or unquantized file of this model."
# The last part of a tensor's name that only this tool writes. The first that a file has decides.
_SIGNS = {
    "an integer compressed-tensors export": ("weight_shape", "weight_zero_point"),
    "a Nunchaku export": ("wscales", "wcscales"),
    "a GPTQ or integer AWQ export": ("qweight", "qzeros"),
    "a bitsandbytes export": ("quant_map", "bitsandbytes__nf4", "bitsandbytes__fp4", "SCB"),
    "an optimum-quanto export": ("_data",),
    "an HQQ export": ("W_q",),
    "a block-wise FP8 export": ("weight_scale_inv",),
}
_ADAPTER_PARTS = {"lora_A", "lora_B", "lora_down", "lora_up", "lokr_w1", "hada_w1_a"}
_EXPONENTS = ("U8", "F8_E8M0")  # the dtypes of the MX formats' scales


def refuse_other_kinds(tensors: dict[str, Stored], marks: Marks) -> None:
    leaves = {leaf_of(name): tensor for name, tensor in tensors.items()}
    for kind, signs in _SIGNS.items():
        if tensor := next((leaves[sign] for sign in signs if sign in leaves), None):
            raise fault(tensor.file, tensor.name, f"This is {kind}, which is not supported.", USE_ANOTHER)
    adapters = [tensor for name, tensor in tensors.items() if _ADAPTER_PARTS.intersection(name.split("."))]
    if 4 * len(adapters) > len(tensors):
        remedy = "Load the model first, and give this file to the pipeline's load_lora_weights."
        raise fault(adapters[0].file, adapters[0].name, "This is a LoRA adapter, not a model.", remedy)
    for name, codes in tensors.items():
        if leaf_of(name) != "weight" or codes.dtype in FLOATS:
            continue
        if kind := _other_format(codes, tensors.get(f"{name}_scale"), marks.of(module_of(name))):
            cause = f"The file has layers in {kind}, which is not supported."
            raise fault(codes.file, codes.name, cause, USE_ANOTHER)


def _other_format(codes: Stored, scales: Stored | None, mark: Mark) -> str:
    if mark.rotated:
        return f"rotated {'INT8' if codes.dtype == 'I8' else brief(mark.format)} (ConvRot)"
    if scales and codes.dtype in FP8_VALUES and scales.dtype in _EXPONENTS:
        return "MXFP8"
    if scales and codes.dtype == "U8" and scales.dtype == "F8_E8M0":
        return "MXFP4"
    if mark.format not in (None, *CODE_DTYPES):
        return f"the format {brief(mark.format)}"
    return "INT8" if scales and codes.dtype == "I8" else ""

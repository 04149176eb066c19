"""Other tools' names for the tensors of a quantized layer, which are read under ModelOpt's."""

from dataclasses import dataclass, field

from surgery.checkpoint.files.tensors import Stored

FP8_MARKER = "scaled_fp8"


def module_of(name: str) -> str:
    return name.rpartition(".")[0]


def leaf_of(name: str) -> str:
    return name.rpartition(".")[2]


@dataclass(frozen=True)
class Spelling:
    """How one tool names the tensors under a module."""

    name: str
    signs: tuple[str, ...] = ()  # leaves that only this tool writes
    leaves: dict[str, str] = field(default_factory=dict)  # ModelOpt's leaf for each of its own
    method: str | None = None  # the `quant_method` of its configs

    def respell(self, tensors: dict[str, Stored]) -> dict[str, Stored]:
        """The tensors by ModelOpt's names. Each keeps its own `name`, for findings."""
        renamed = {name: _with_leaf(name, self.leaves) for name in tensors}
        # A layer that has both spellings keeps both, and one is then reported as unused.
        return {name if new in tensors else new: tensors[name] for name, new in renamed.items()}

    def own_name(self, name: str) -> str:
        """What this tool would call a scale that the file lacks."""
        return _with_leaf(name, {ours: own for own, ours in self.leaves.items() if ours != "weight"})


def _with_leaf(name: str, leaves: dict[str, str]) -> str:
    leaf = leaf_of(name)
    return name.removesuffix(leaf) + leaves.get(leaf, leaf)


MODELOPT = Spelling("ModelOpt")  # also ComfyUI's current format, SGLang's and LightX2V's
FP8_SCALED = Spelling(
    "ComfyUI fp8_scaled",
    signs=("scale_weight", FP8_MARKER),
    leaves={"scale_weight": "weight_scale", "scale_input": "input_scale"},
)
COMPRESSED_TENSORS = Spelling(
    "compressed-tensors",
    signs=("weight_packed",),
    leaves={"weight_packed": "weight"},
    method="compressed-tensors",
)
TORCHAO = Spelling(
    "torchao",
    signs=("_weight_qdata",),
    leaves={
        "_weight_qdata": "weight",
        "_weight_scale": "weight_scale",
        "_weight_per_tensor_scale": "weight_scale_2",
        "_weight_act_per_tensor_scale": "input_scale",
    },
    method="torchao",
)


def find_spelling(tensors: dict[str, Stored], method: object) -> Spelling:
    """By the tensors' names, or else by the config's `quant_method`."""
    leaves, others = set(map(leaf_of, tensors)), (COMPRESSED_TENSORS, TORCHAO, FP8_SCALED)
    found = [spelling for spelling in others if leaves.intersection(spelling.signs)]
    found += [spelling for spelling in others if spelling.method and spelling.method == method]
    return found[0] if found else MODELOPT

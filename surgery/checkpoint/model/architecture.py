"""Every tensor and site that a model must have. `from_recipe` and `from_class` fill it in."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from surgery.checkpoint.descriptors import Branch, Layer, Producer, Segment
from surgery.checkpoint.model.recipe import Recipe, TableRule


@dataclass(frozen=True)
class RowMap:
    """Where a linear's rows lie in the module `name` of a file, which has `total` rows."""

    name: str
    total: int
    rows: tuple[range, ...]


@dataclass(frozen=True)
class Merge:
    """The rows that a layer has if its linears can share a GEMM."""

    segments: tuple[Segment, ...]
    interleave: int = 0

    @property
    def linears(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(segment.name for segment in self.segments))

    @property
    def is_unequal(self) -> bool:
        return len({segment.rows for segment in self.segments}) > 1

    @property
    def needs_row_scales(self) -> bool:
        """A GEMM finds a row's segment only among equal ones that follow each other."""
        return self.is_unequal or self.interleave > 0

    @property
    def has_whole_runs(self) -> bool:
        return not self.interleave or not any(segment.rows % self.interleave for segment in self.segments)


@dataclass(frozen=True)
class UnplannedSite:
    """A site whose readers are still the model's own linears."""

    block: str
    role: str
    producer: Producer
    linears: tuple[str, ...]
    branch: Branch | None


@dataclass
class Architecture:
    """All names are diffusers' own, from the transformer's root."""

    model_class: str
    recipe: Recipe | None
    settings: dict[str, Any]  # the config values that shape the model
    blocks: list[str] = field(default_factory=list)
    linears: dict[str, tuple[int, ...]] = field(default_factory=dict)  # [N, K] of those that can be packed
    without_bias: set[str] = field(default_factory=set)
    tensors: dict[str, tuple[int, ...]] = field(default_factory=dict)  # all the others
    dtypes: dict[str, str] = field(default_factory=dict)  # of the tensors that are not floating
    tied: dict[str, tuple[str, ...]] = field(default_factory=dict)  # all the names of a tensor with several
    attention: list[str] = field(default_factory=list)
    borrowed: set[str] = field(default_factory=set)  # the parts that its pipeline takes from another model
    sensitive: set[str] = field(default_factory=set)  # linears in an embedder's blocks, or kept in FP32
    misfit: str = ""  # why the recipe of its class does not apply
    # The rest stays empty without a recipe.
    tables: dict[str, TableRule] = field(default_factory=dict)
    folded: set[str] = field(default_factory=set)  # the tensors that `tables` replace
    merges: dict[str, Merge] = field(default_factory=dict)
    sites: list[UnplannedSite] = field(default_factory=list)
    original_linears: dict[str, RowMap] = field(default_factory=dict)  # in the model authors' own files
    original_tensors: dict[str, str] = field(default_factory=dict)
    original_shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # where those differ

    @property
    def family(self) -> str | None:
        return self.recipe.family if self.recipe else None

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The unquantized model's state dict."""
        shapes = dict(self.tensors)
        for name, shape in self.linears.items():
            shapes[f"{name}.weight"] = shape
            if name not in self.without_bias:
                shapes[f"{name}.bias"] = shape[:1]
        return shapes

    def keeps_bias(self, linear: str) -> bool:
        """Whether the linear has a bias that no table takes over."""
        return linear not in self.without_bias and f"{linear}.bias" not in self.folded

    def alone(self, linear: str) -> Merge:
        """The rows of a layer that is this linear and nothing else."""
        return Merge((Segment(linear, self.linears[linear][0]),))

    def consumers(self, layers: Iterable[Layer]) -> dict[tuple[str, str], tuple[str, ...]]:
        """What reads each site, by block and role, once `layers` stand for their linears."""
        owners: dict[str, list[str]] = {}
        for layer in layers:
            for segment in layer.segments:
                owners.setdefault(segment.name, []).append(layer.name)
        return {
            (site.block, site.role): tuple(
                dict.fromkeys(name for linear in site.linears for name in owners.get(linear, [linear]))
            )
            for site in self.sites
        }

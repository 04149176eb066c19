"""How the sites of release 0.1.0 differ from today's, for its checkpoints, recipe files and JSON reports.

That release wrote a branch's gate on the norm that follows the branch, and named no stock modules.
These tables are history: they do not change when a recipe does.
"""

from dataclasses import dataclass
from typing import Any

from surgery.checkpoint.descriptors import Branch

MODEL_CLASSES = {"wan": "WanTransformer3DModel", "flux": "FluxTransformer2DModel"}


@dataclass(frozen=True)
class SiteChange:
    module: str | None = None  # new: the stock norm, relative to the block
    branch: Branch | None = None  # new
    preceding_gate: int | None = None  # gone: the producer's `gate`


_CHANGES = {
    ("wan", "blocks"): {
        "attn1_in": SiteChange("norm1"),
        "attn1_out": SiteChange(branch=Branch(gate=2)),
        "attn2_in": SiteChange("norm2", preceding_gate=2),
        "attn2_out": SiteChange(branch=Branch()),
        "ffn_in": SiteChange("norm3"),
        "ffn_hidden": SiteChange(branch=Branch(gate=5)),
    },
    ("flux", "transformer_blocks"): {
        "attn_in": SiteChange("norm1.norm"),
        "context_attn_in": SiteChange("norm1_context.norm"),
        "attn_out": SiteChange(branch=Branch(gate=2)),
        "context_attn_out": SiteChange(branch=Branch(gate=2)),
        "ff_in": SiteChange("norm2", preceding_gate=2),
        "ff_hidden": SiteChange(branch=Branch(gate=5)),
        "context_ff_in": SiteChange("norm2_context", preceding_gate=2),
        "context_ff_hidden": SiteChange(branch=Branch(gate=5)),
    },
    ("flux", "single_transformer_blocks"): {
        "attn_in": SiteChange("norm.norm"),
        "proj_out_in": SiteChange(branch=Branch(gate=2)),
    },
}


def site_change(family: str | None, block: str, role: str) -> SiteChange:
    """`block` may also be the name of its stack."""
    return _CHANGES.get((family or "", block.partition(".")[0]), {}).get(role, SiteChange())


def upgrade_recipe(table: dict[str, Any]) -> None:
    """Respells, in place, the sites of a recipe file that was copied from release 0.1.0.

    Anything malformed is left for the recipe's parser to name.
    """
    for stack, rules in _tables_in(table, "stacks").items():
        sites = _tables_in(rules, "sites")
        if any("module" in site or "branch" in site for site in sites.values()):
            continue
        for role, site in sites.items():
            change = site_change(table["family"], stack, role)
            if change.module:
                site["module"] = change.module
            if change.branch:
                site["branch"] = {"gate": change.branch.gate}
            if "gate" in site and site["gate"] == change.preceding_gate:
                del site["gate"]
                if "scale" not in site:
                    site.pop("table", None)


def _tables_in(table: dict[str, Any], key: str) -> dict[str, dict[str, Any]]:
    entries = table.get(key)
    if not isinstance(entries, dict):
        return {}
    return {name: entry for name, entry in entries.items() if isinstance(entry, dict)}

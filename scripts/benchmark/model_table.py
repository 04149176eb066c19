"""The table of docs/models.md: each model's level, the size of its weights in each format, and its speed."""

import math

from surgery.checkpoint.choice import FORMATS, Request
from surgery.checkpoint.format.contents import contents
from surgery.checkpoint.model.levels import describe_model
from surgery.checkpoint.plan import plan_choice

from . import cells
from .family_models import MODELS, Model
from .results import Results

BYTES = {None: 2, "U8": 1, "I32": 4}  # None stands for a floating tensor


def counted(model: Model) -> list[str]:
    """A row's cells that need no run."""
    described = describe_model(model.class_name, model.config(None, tiny=False), model.title)
    sizes = [2 * sum(map(math.prod, described.shapes().values()))]
    for format in FORMATS:
        specs = contents(plan_choice(described, Request(format).choose(described, "")), described).values()
        sizes.append(sum(BYTES[spec.dtype] * math.prod(spec.shape) for spec in specs))
    level = "Fused" if described.family else "Generic"
    return [model.title, f"`{model.class_name}`", level, *(f"{size / 1e9:.1f}" for size in sizes)]


def table(results: Results) -> str:
    def timed(name: str) -> list[str]:
        ours, stock = (cells.needed(results, "families", name, row) for row in ("default", "bf16_eager"))
        return [f"{MODELS[name].case.tokens:,}", f"{cells.ms(ours)} ({stock / ours:.2f}x)"]

    names = sorted(MODELS, key=lambda name: MODELS[name].title)
    rows = ([*counted(MODELS[name]), *timed(name)] for name in names)
    return cells.table(["Model", "Class", "Level", "BF16", "FP8", "NVFP4", "Tokens", "A step, ms"], rows, 3)

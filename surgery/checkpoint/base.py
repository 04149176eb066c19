"""Makes a pipeline of single transformers and the other components of a base pipeline."""

import os
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from surgery.checkpoint.files.components import TRANSFORMERS, listed_components
from surgery.checkpoint.files.documents import brief
from surgery.checkpoint.files.folders import (
    Checkpoint,
    Given,
    Transformer,
    open_checkpoint,
    open_transformer,
)
from surgery.checkpoint.files.hub import Resolved, in_repository, resolve
from surgery.checkpoint.files.index import INDEX, index_file, is_pipeline, read_index
from surgery.checkpoint.findings import Findings, fault
from surgery.checkpoint.model.recipe import Recipe
from surgery.checkpoint.source.fitting import ANOTHER_BASE, fit_to_base
from surgery.errors import OptionError

Location = str | os.PathLike[str]
FIRST, SECOND = TRANSFORMERS


@dataclass(frozen=True)
class Base:
    pipeline: Resolved
    second: Resolved | None = None  # the second expert

    def place_of(self, name: str, source: Resolved) -> Resolved:
        """Where the pipeline's transformer or ControlNet `name` comes from."""
        return {FIRST: source, SECOND: self.second}.get(name) or self.pipeline


def locate(
    src: Location,
    base: Location | None,
    transformer_2: Location | None,
    *,
    config: Location | None = None,
    recipe: Recipe | None = None,
    without_second: bool = False,
    transformers_only: bool = False,
    **hub: Any,
) -> tuple[Resolved, Base | None]:
    """Fetches a source and its base. Each large download waits for the checks that could make it useless.

    `without_second`: the caller gives the pipeline its second expert itself. `revision` and `subfolder`
    are the source's, and the revision also holds for a second expert from the same repository.
    """
    for name, value in (("base", base), (SECOND, transformer_2)):
        if not isinstance(value, str | os.PathLike | None):
            raise OptionError(f"{name}={brief(value)} is neither a path nor a Hub id.")
    if base is None:
        if transformer_2 is not None:
            raise OptionError(
                "A file for transformer_2 needs --base (base= in Python), the pipeline to put it in."
            )
        return resolve(src, transformers_only=transformers_only, **hub), None

    access = {key: value for key, value in hub.items() if key not in ("revision", "subfolder")}
    pipeline = resolve(base, transformers_only=True, configs_only=TRANSFORMERS, **access)
    _check_places(pipeline.path, transformer_2 is not None, without_second)
    source, second = resolve(src, transformers_only=True, configs_only=TRANSFORMERS, **hub), None
    if transformer_2 is not None:
        revision = source.revision if in_repository(transformer_2, source.repo_id) else None
        second = resolve(
            transformer_2, revision=revision, transformers_only=True, configs_only=TRANSFORMERS, **access
        )
    found = Base(pipeline, second)
    if in_repository(base, pipeline.repo_id) and not transformers_only:
        _fitted(source.path, found, None if config is None else Path(config), recipe, Findings())
        pipeline = resolve(base, revision=pipeline.revision, configs_only=TRANSFORMERS, **access)
    return source, replace(found, pipeline=pipeline)


def _check_places(pipeline: Path, has_second: bool, without_second: bool) -> None:
    """Whether the base has a place for each transformer, and a transformer for each place."""
    if not is_pipeline(pipeline):
        raise fault(pipeline, None, f"The base is not a pipeline: it has no {INDEX}.", ANOTHER_BASE)
    file, listed = index_file(pipeline), listed_components(read_index(pipeline))
    for name in TRANSFORMERS[: 1 + has_second]:
        if name not in listed:
            raise fault(file, None, f"The base has no `{name}`.", ANOTHER_BASE)
    if SECOND in listed and not (has_second or without_second):
        remedy = (
            "The source is the high-noise one. Give the low-noise one as --transformer-2 (transformer_2=)."
        )
        raise fault(file, None, "The base has two experts, and only one is given.", remedy)


def _fitted(path: Path, base: Base, config: Path | None, recipe: Recipe | None, findings: Findings) -> Given:
    paths = {FIRST: path} | ({SECOND: base.second.path} if base.second else {})
    given: dict[str, Transformer | None] = dict.fromkeys(TRANSFORMERS)
    listed = listed_components(read_index(base.pipeline.path))
    for name, own in paths.items():
        with findings.collect():
            if is_pipeline(own):
                remedy = f"Drop --base (base=), or name the folder of its `{name}`."
                raise fault(own, None, "This is a whole pipeline, which needs no base.", remedy)
            transformer = replace(open_transformer("", own, config), name=name)
            listed_class = next(reversed(listed[name]), None)
            given[name] = fit_to_base(transformer, base.pipeline.path / name, listed_class, recipe, findings)
    findings.raise_faults()
    return given


def open_with_base(
    path: Path,
    base: Base | None,
    config: Path | None,
    recipe: Recipe | None,
    findings: Findings,
    quantizing: bool,
    without: Collection[str] = (),
) -> Checkpoint:
    """The checkpoint at `path`, or else the base with that transformer in place of its own."""
    if base is None:
        return open_checkpoint(path, config, findings, quantizing, dict.fromkeys(without))
    given = {**dict.fromkeys(without), **_fitted(path, base, config, recipe, findings)}
    return open_checkpoint(base.pipeline.path, None, findings, quantizing, given)

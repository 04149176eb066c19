"""Checks, plans, packs and writes a checkpoint, a few megabytes at a time."""

import os
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from surgery.checkpoint.base import Base, Location, locate, open_with_base
from surgery.checkpoint.choice import Patterns
from surgery.checkpoint.descriptors import Layer, Plan
from surgery.checkpoint.files import hashing
from surgery.checkpoint.files.documents import check_json, json_encoding, write_json
from surgery.checkpoint.files.folders import CONFIG, Checkpoint, carried_files
from surgery.checkpoint.files.hub import Resolved
from surgery.checkpoint.files.index import index_file, write_index
from surgery.checkpoint.files.manifest import write_manifest
from surgery.checkpoint.files.progress import progress_bar
from surgery.checkpoint.files.staging import check_destination, staged
from surgery.checkpoint.files.write import SHARD_BYTES, WORKERS, Advance, Written, copy_file, write_weights
from surgery.checkpoint.findings import Findings, UnsoundCheckpoint, fault
from surgery.checkpoint.format import checksums
from surgery.checkpoint.format.card import write_card
from surgery.checkpoint.format.config import make_config
from surgery.checkpoint.format.records import Config, Origin
from surgery.checkpoint.pack import Quantize, pack
from surgery.checkpoint.plan import make_plan, with_uniform
from surgery.checkpoint.report import Report, Summary, measure
from surgery.checkpoint.source.reading import Overrides, read_source
from surgery.checkpoint.source.transformer import Source
from surgery.checkpoint.source.unquantized import compare_repacked, judge_request
from surgery.errors import OptionError
from surgery.options import HUB_OPTIONS, also_takes
from surgery.resources import user_path


@also_takes(*HUB_OPTIONS)
def convert(
    src: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    base: Location | None = None,
    transformer_2: Location | None = None,
    format: str | None = None,
    ignore: Patterns = None,
    recipe: str | Path | None = None,
    force: bool = False,
    config: str | Path | None = None,
    nibbles: str | None = None,
    scales: str | None = None,
    repair: bool = False,
    shard_bytes: int = SHARD_BYTES,
    progress: bool = False,
    **hub: Any,
) -> Report:
    """Re-packs `src` into the folder `out`, which appears whole or not at all.

    A pipeline gives a pipeline; a transformer folder or a single file gives a transformer folder,
    or with `base` a pipeline.
    Faults raise `CheckpointError`; warnings and notes are in the report.

    Args:
        base: the pipeline that gives a single transformer its other components.
        transformer_2: the second expert, if `base` has two.
        format: `fp8` or `nvfp4`, to quantize an unquantized source's block linears without data.
        ignore: patterns for the modules that `format` is to spare.
        recipe: a family's name or a TOML file. By default it follows from the model's class.
        force: replace an earlier output.
        config: a diffusers `config.json` for the transformer.
        nibbles: `low` or `high`, the nibble that holds the even column, instead of detecting it.
        scales: `linear` or `swizzled`, the order of the block scales, instead of detecting it.
        repair: replace NaN block scales by 448.
        hub: `revision`, `subfolder`, `token`, `cache_dir` and `local_files_only`.
    """
    if not os.fspath(out):
        raise OptionError("The output is empty. Name a new folder.")
    overrides = Overrides.parse(recipe, nibbles, scales, repair, format, ignore)
    places = (place for place in (src, base, transformer_2) if isinstance(place, str | os.PathLike))
    local = [user_path(place) for place in places if os.fspath(place) and os.path.exists(user_path(place))]
    check_destination(user_path(out), local, force)  # before any download
    location, rest = locate(src, base, transformer_2, config=config, recipe=overrides.recipe, **hub)
    job = prepare(location, None if config is None else Path(config), overrides, rest)
    return job.write(user_path(out), force=force, shard_bytes=shard_bytes, progress=progress)


@dataclass(frozen=True)
class Conversion:
    """A source whose structure is sound. Its bulk values are checked as they are written."""

    location: Resolved
    checkpoint: Checkpoint
    sources: dict[str, Source]
    carried: dict[Path, Path]  # the files that are taken as they are, by their place in the output
    findings: Findings
    base: Base | None = None

    def inputs(self) -> list[Path]:
        """Every file that the output depends on."""
        files = [file for source in self.sources.values() for file in source.weights.files]
        files += [source.declared.file for source in self.sources.values() if source.declared]
        files += [part.config_file for part in self.checkpoint.transformers if part.config_file]
        return (
            files
            + list(self.carried.values())
            + ([index_file(self.checkpoint.path)] if self.checkpoint.index else [])
        )

    def write(
        self, out: Path, *, force: bool, shard_bytes: int, progress: bool, link: bool = False
    ) -> Report:
        """`link` points to the other components' files instead of copying them."""
        root = self.checkpoint.path
        plans = {name: make_plan(source) for name, source in self.sources.items()}
        sizes = {name: measure(pack(self.sources[name], plan)) for name, plan in plans.items()}
        size = sum(sum(kinds.values()) for kinds in sizes.values())
        size += 0 if link else sum(path.stat().st_size for path in self.carried.values())
        try:
            with (
                staged(out, [root, *self.inputs()], force, size) as folder,
                progress_bar("Converting", size, progress) as advance,
                self._processor() as (quantize, workers),
            ):
                configs = {}
                for name, plan in plans.items():
                    (folder / name).mkdir(exist_ok=True)
                    tensors = pack(self.sources[name], plan, quantize)
                    written = write_weights(folder / name, tensors, shard_bytes, advance, workers)
                    configs[name] = self._write_config(folder / name, name, plan, written)
                carried = self._carry(folder, link, advance)
                if not link:
                    found, base = self.location, self.base.pipeline.root if self.base else None
                    write_card(found.root, folder, repo_id=found.repo_id, revision=found.revision, base=base)
                write_manifest(folder, {name: c.checksums.identity for name, c in configs.items()}, carried)
        except UnsoundCheckpoint as error:
            # Writing stops at the first bad value, and the user should hear of them all.
            _scan(self.sources, self.findings)
            raise UnsoundCheckpoint(dict.fromkeys([*self.findings, *error.findings])) from None
        summaries = []
        for name, source in self.sources.items():
            source.report_repairs(self.findings)
            plan = configs[name].plan()
            summaries.append(Summary(name, plan.model_class, plan.family, source.layout, plan, sizes[name]))
        return Report(out, tuple(self.findings), tuple(summaries))

    def _processor(self) -> AbstractContextManager[tuple[Quantize | None, int]]:
        if not any(source.choice for source in self.sources.values()):
            return nullcontext((None, WORKERS))
        from surgery.checkpoint.quantizing import processor

        return processor()

    def _write_config(self, folder: Path, name: str, plan: Plan, written: Written) -> Config:
        def is_uniform(layer: Layer) -> bool:
            scales = written.tensors[f"{layer.name}.weight_scale_bits"].floats()
            return bool((scales == scales[0]).all())

        source = self.sources[name]
        plan = with_uniform(plan, is_uniform) if source.choice else plan
        sums = checksums.for_config(written.tensors, written.checksums, plan.blocks)
        location = self.base.place_of(name, self.location) if self.base else self.location
        origin = Origin(
            layout=str(source.layout),
            headers=hashing.of_json({key: [t.dtype, t.shape] for key, t in source.weights.tensors.items()}),
            algorithm=source.algorithm,
            modelopt=source.declared.version or None if source.declared else None,
            repo_id=location.repo_id,
            revision=location.revision,
            component=name or None,
            repaired_scales=sum(source.repaired.values()),
        )
        config = make_config(plan, source.model.settings, origin, sums)
        # diffusers builds some old class names as newer classes, and the plan names the one that is built.
        own = {"_class_name": plan.model_class, "quantization_config": config.to_dict()}
        settings = {key: value for key, value in source.config.items() if key != "_use_default_values"}
        write_json(folder / CONFIG, settings | own)
        return config

    def _carry(self, folder: Path, link: bool, advance: Advance) -> dict[str, str]:
        """Brings the rest of a pipeline along. Returns the checksums of the weights among it."""
        if self.checkpoint.index:
            write_index(folder, self.checkpoint.index)
        sums = {}
        for name, path in self.carried.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            if path.suffix == ".json":
                check_json(path)
            if path.suffix == ".json" and (encoding := json_encoding(path)) != "utf-8":
                (folder / name).write_bytes(path.read_bytes().decode(encoding).encode())
            elif link:
                (folder / name).symlink_to(path.resolve())
            else:
                checksum = copy_file(path, folder / name, advance)
                if path.suffix == ".safetensors":
                    sums[name.as_posix()] = checksum
        return sums


def _scan(sources: dict[str, Source], findings: Findings) -> None:
    for source in sources.values():
        source.scan(findings, lambda size: None)


def prepare(
    location: Resolved,
    config: Path | None,
    overrides: Overrides,
    base: Base | None = None,
    without: Collection[str] = (),
) -> Conversion:
    """`without` names transformers of a pipeline that are left out."""
    findings, sources = Findings(), {}
    carried: dict[Path, Path] = {}
    quantizing = overrides.request is not None
    checkpoint = open_with_base(location.path, base, config, overrides.recipe, findings, quantizing, without)
    for transformer in checkpoint.transformers:
        with findings.collect():
            if not transformer.repacked:
                sources[transformer.name] = read_source(transformer, overrides, findings)
            elif base:
                compare_repacked(transformer, overrides.request, findings)
                carried |= {Path(transformer.name, path.name): path for path in transformer.files()}
            else:
                raise fault(
                    transformer.path, None, "This transformer is already re-packed.", "Load it as it is."
                )
    judge_request(overrides.request, sources.values(), location.path, findings)
    carried |= {path.relative_to(checkpoint.path): path for path in carried_files(checkpoint, findings)}
    if findings.fault_count:
        _scan(sources, findings)
    findings.raise_faults()
    return Conversion(location, checkpoint, sources, carried, findings, base)

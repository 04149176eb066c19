"""`quantize_pipeline`: choose the layers, calibrate, export, convert."""

import dataclasses
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from surgery.calls import call_parameters
from surgery.checkpoint.convert import prepare
from surgery.checkpoint.files import hub
from surgery.checkpoint.files.staging import DestinationError, check_destination
from surgery.checkpoint.files.write import SHARD_BYTES
from surgery.checkpoint.findings import Finding
from surgery.checkpoint.report import Report
from surgery.checkpoint.source.reading import Overrides
from surgery.errors import OptionError, SurgeryError
from surgery.options import keywords, refuse_unknown
from surgery.quantize.calibration import calibrate, require_modelopt
from surgery.quantize.export import export, export_bytes, stock_class_name, workspace
from surgery.quantize.layers import choose_layers
from surgery.quantize.method import choose_method
from surgery.resources import user_path


def quantize_pipeline(
    pipe: Any,
    out: str | os.PathLike[str],
    prompts: Sequence[str | Mapping[str, Any]],
    *,
    format: str = "nvfp4",
    algorithm: str | None = None,
    ignore: Sequence[str] = (),
    keep_export: bool = False,
    force: bool = False,
    recipe: str | Path | None = None,
    seed: int = 0,
    **arguments: Any,
) -> Report:
    """Calibrates a pipeline's transformers and ControlNet, and writes a re-packed checkpoint.

    ModelOpt packs those models in place, so `pipe` cannot run afterwards: load `out` instead.

    Args:
        prompts: one pipeline call each: a prompt, or that call's own keyword arguments.
        format: "nvfp4" or "fp8", for weights and activations.
        algorithm: how NVFP4's block scales are chosen: "hessian" (the default) for the least error in
            each layer's output, "mse" for the least in its weights, or "max". FP8 takes only "max".
        ignore: more modules to spare, such as `blocks.5` or `*.ffn.net.2`. A pattern that starts with
            a component, such as `controlnet` or `transformer_2.blocks.5`, applies to that one alone.
        keep_export: keep ModelOpt's own export, as `<out>.modelopt`.
        force: replace an earlier output.
        seed: call number i draws its noise with `seed + i`.
        arguments: passed to every call, such as `height` or `num_inference_steps`.
    """
    require_modelopt()
    method = choose_method(format, algorithm)
    if isinstance(prompts, str | Mapping) or isinstance(ignore, str) or not prompts:
        raise OptionError("`prompts` must be a list with at least one entry, and `ignore` a list.")
    calls = [arguments | ({"prompt": call} if isinstance(call, str) else dict(call)) for call in prompts]
    layers = choose_layers(pipe, recipe, ignore, format)
    stock_class_name(pipe)
    accepted = call_parameters(type(pipe))
    if not any(p.kind is p.VAR_KEYWORD for p in accepted.values()):
        refuse_unknown((name for call in calls for name in call), (*keywords(quantize_pipeline), *accepted))
    origin = getattr(pipe, "name_or_path", None)
    source = Path(origin) if origin and os.path.isdir(origin) else None
    target = check_output(out, source, keep_export, force)

    with workspace(target, export_bytes(pipe, layers, format)) as folder:
        unreached = calibrate(pipe, layers, calls, seed, method)
        export(pipe, layers, folder, source)
        kept = _export_path(target)
        if keep_export:
            folder = folder.rename(kept)
        try:
            # The licence and the revision to record are those of the unquantized model.
            location = dataclasses.replace(hub.resolve(source or folder), path=folder)
            job = prepare(location, None, Overrides.parse(recipe, None, None, False))
            report = job.write(user_path(out), force=force, shard_bytes=SHARD_BYTES, progress=True)
        except SurgeryError as error:
            if not keep_export:  # calibration can take hours
                kept = folder.rename(tempfile.mkdtemp(prefix=f"{kept.name}-", dir=kept.parent))
            raise SurgeryError(
                f"{error}\nModelOpt's export is kept in {kept}, for `surgery convert`."
            ) from error
    cause = "Calibration gave this linear no range, so it is not quantized."
    remedy = "To quantize it, calibrate with calls that use it."
    spared = [Finding("warning", str(out), name, cause, remedy) for name in unreached]
    return dataclasses.replace(report, findings=(*report.findings, *spared))


def _export_path(out: Path) -> Path:
    return out.with_name(f"{out.name}.modelopt")


def check_output(out: str | os.PathLike[str], source: Path | None, keep_export: bool, force: bool) -> Path:
    if not os.fspath(out):
        raise OptionError("The output is empty. Name a new folder.")
    check_destination(user_path(out), [source] if source else [], force)
    target = Path(os.path.realpath(user_path(out)))
    if keep_export and os.path.lexists(_export_path(target)):
        raise DestinationError(
            f"{_export_path(target)} exists, and an export is never replaced. Move it away."
        )
    return target

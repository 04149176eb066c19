"""Loads what `surgery verify` names, runs the comparisons, and prints them."""

import importlib.util
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from surgery.calls import PARAMETERS
from surgery.checkpoint.cache import ensure_converted
from surgery.checkpoint.files.folders import Transformer, open_checkpoint
from surgery.checkpoint.files.hub import resolve
from surgery.checkpoint.findings import Findings, printable
from surgery.checkpoint.format.config import read_plan
from surgery.errors import CheckpointError, OptionError, SurgeryError
from surgery.runtime.loaded import loaded, model_dtype
from surgery.runtime.loading import load_transformer
from surgery.verify import display, prompted
from surgery.verify.inputs import DEFAULT_TOKENS, random_inputs, read_inputs
from surgery.verify.layers import LayerAgreement, compare_layers
from surgery.verify.ranking import Ranking, rank_layers
from surgery.verify.sites import Agreement, compare_paths

_PLOT_TYPES = (".png", ".svg", ".pdf")
_MAX_PLOTTED = 100
_OF_A_REQUEST = ("sparse_method", "dense_steps", "attention_min_tokens", "base", "format", "lora", "lora_2")
_OF_ONE_CALL = ("subfolder", "tokens", "inputs", "reference", "plot")
_NOISE = (
    "The input is random noise, so the clipped shares and the ranking are only a rough guide. "
    "Pass a real step with --inputs."
)


def run(
    checkpoint: str,
    *,
    prompt: str | None = None,
    densities: Sequence[float] | None = None,
    request: dict[str, Any] | None = None,
    seed: int = 0,
    out: Path | None = None,
    device: str | None = None,
    as_json: bool = False,
    **options: Any,
) -> int:
    """Returns the exit status. With a prompt it compares densities, and without one the kernels."""
    given = {name: value for name, value in options.items() if value not in (None, [])}
    if prompt is None and not densities:
        drawing = (request or {}) | {"out": out} | {name: given.get(name) for name in _OF_A_REQUEST}
        _refuse(drawing, "belongs to a comparison of densities, which needs --prompt and --attention-density")
        return _verify_kernels(checkpoint, device=device, as_json=as_json, **given)
    if prompt is None or not densities:
        raise OptionError("A comparison of densities needs both --prompt and --attention-density.")
    _refuse({name: given.get(name) for name in _OF_ONE_CALL}, "belongs to one forward call, not to --prompt")
    given.pop("top", None)
    loading = {"attention": "int8", "attention_min_tokens": 0} | given
    settings = dict.fromkeys(PARAMETERS) | (request or {})
    return prompted.run(
        checkpoint, prompt, densities, settings, loading, seed=seed, device=device, out=out, as_json=as_json
    )


def _refuse(options: dict[str, Any], reason: str) -> None:
    for name, value in options.items():
        if value is not None:
            raise OptionError(f"--{name.replace('_', '-')} {reason}.")


def _verify_kernels(
    checkpoint: str,
    *,
    subfolder: str | None = None,
    revision: str | None = None,
    device: str | None = None,
    activations: str = "auto",
    attention: str = "bf16",
    gemm: str = "auto",
    tokens: int | None = None,
    inputs: Path | None = None,
    reference: str | None = None,
    plot: Path | None = None,
    top: int = 20,
    as_json: bool = False,
) -> int:
    """0 if every site or layer of every transformer agrees."""
    if tokens is not None and inputs is not None:
        raise OptionError("--tokens sizes the random input, which --inputs replaces. Give one of them.")
    if plot is not None:
        _check_plot(plot, reference)
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    source = resolve(checkpoint, revision=revision, subfolder=subfolder, transformers_only=True)
    originals = [] if reference is None else _transformers(resolve(reference, transformers_only=True).path)
    reports, rankings = [], {}
    agreements: list[Agreement | LayerAgreement] = []

    def say(*lines: str) -> None:
        if not as_json:
            print(*(printable(line, 4000) for line in lines), "", sep="\n", flush=True)

    def verify(transformer: Transformer) -> None:
        name = transformer.name or (source.path.name if subfolder else "transformer")
        original = _counterpart(name, originals) if originals else None
        options: dict[str, Any] = {"activations": activations, "attention": attention, "gemm": gemm}
        model = load_transformer(transformer.path, device=device, attention_min_tokens=0, **options)
        fused, size = loaded(model).plan.family is not None, tokens or DEFAULT_TOKENS
        arguments = None if inputs is None else read_inputs(model, inputs)
        agreement: Agreement | LayerAgreement
        if fused:
            arguments = arguments or random_inputs(model, size)
            agreement = compare_paths(model, arguments)
            lines = display.agreement_lines(agreement)
        else:
            agreement = compare_layers(model, arguments, size)
            lines = display.layer_lines(agreement)
        agreements.append(agreement)
        say(f"{name} on {device}: activations {agreement.activations}, attention {attention}")
        say(*lines)
        ranking: Ranking | None = None
        if original is not None and arguments is not None:
            ranking = rankings[name] = rank_layers(model, _load_reference(original, model), arguments)
            say(*display.ranking_lines(ranking, top))
        report = {"name": name, "device": device, "attention": attention}
        reports.append(report | display.as_json(agreement, ranking))

    transformers = _transformers(
        ensure_converted(source.path, repo_id=source.repo_id, revision=source.revision)
    )
    if reference is not None and inputs is None:
        _require_recipes(transformers)
    for transformer in transformers:
        try:
            verify(transformer)
        except torch.OutOfMemoryError as error:
            raise SurgeryError(
                "The GPU ran out of memory. Verify a smaller input, or pass --device cpu."
            ) from error
    if plot is not None:
        display.plot(rankings, min(top, _MAX_PLOTTED), plot)
        say(f"Wrote {plot}")
    if inputs is None and any(isinstance(agreement, Agreement) for agreement in agreements):
        say(_NOISE if rankings else _NOISE.replace(" and the ranking", ""))
    ok = all(report["ok"] for report in reports)
    if as_json:
        print(json.dumps({"ok": ok, "transformers": reports}, indent=2, allow_nan=False))
    else:
        verdicts = (display.verdict(agreement) for agreement in agreements if agreement.ok == ok)
        print(*dict.fromkeys(verdicts), sep="\n")
    return 0 if ok else 1


def _check_plot(plot: Path, reference: str | None) -> None:
    if reference is None:
        raise OptionError("--plot draws the ranking of layers, which needs --reference.")
    if plot.suffix.lower() not in _PLOT_TYPES or not plot.parent.is_dir():
        raise OptionError(f"--plot {plot}: name a {', '.join(_PLOT_TYPES)} file in a folder that exists.")
    if importlib.util.find_spec("matplotlib") is None:
        raise OptionError("--plot needs matplotlib: pip install matplotlib")


def _require_recipes(transformers: list[Transformer]) -> None:
    """Asked before any weight is loaded."""
    for transformer in transformers:
        plan = (
            read_plan(transformer.config["quantization_config"])
            if transformer.config and transformer.repacked
            else None
        )
        if plan is not None and plan.family is None:
            raise OptionError(
                f"--reference ranks the layers on a forward pass, and a {plan.model_class} has no recipe to "
                "make up its arguments. Save a real step as docs/verify.md shows, and pass it with --inputs."
            )


def _transformers(path: Path) -> list[Transformer]:
    findings = Findings()
    checkpoint = open_checkpoint(path, None, findings)
    findings.raise_faults()
    return checkpoint.transformers


def _counterpart(name: str, originals: list[Transformer]) -> Transformer:
    original = next((found for found in originals if found.name in (name, "")), None)
    if original is None:
        raise CheckpointError(f"The reference has no {name}.")
    if not original.path.is_dir() or original.config is None or "quantization_config" in original.config:
        raise CheckpointError(f"The reference {original.path} is not an unquantized diffusers folder.")
    return original


def _load_reference(original: Transformer, model: Any) -> Any:
    assert original.config is not None
    kind = type(model)
    if (found := original.config.get("_class_name")) != kind.__name__:
        raise CheckpointError(f"The reference {original.path} is a {found}, not a {kind.__name__}.")
    try:
        reference, info = kind.from_pretrained(
            original.path, dtype=model_dtype(model), use_safetensors=True, output_loading_info=True
        )
    except (OSError, ValueError, RuntimeError) as error:
        raise CheckpointError(f"Cannot load the reference {original.path}: {error}") from error
    if missing := info["missing_keys"]:
        raise CheckpointError(
            f"The reference {original.path} lacks {len(missing)} tensors, such as {min(missing)}."
        )
    return reference

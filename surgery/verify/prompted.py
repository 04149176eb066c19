"""`surgery verify` with a prompt: checks what it can without weights, then compares the densities."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from surgery.calls import call_arguments, parameter_for
from surgery.checkpoint.findings import printable
from surgery.errors import OptionError, SurgeryError
from surgery.generate import output
from surgery.generate.command import Setup
from surgery.options import NAMES, Options
from surgery.runtime.configure import configure
from surgery.verify import display
from surgery.verify.densities import Frames, compare_densities, side_by_side, stills

DEFAULT_OUT = Path("densities.png")
_UNLESS_GIVEN: dict[str, Any] = {"lora": (), "lora_2": (), "offload": None, "dtype": "bfloat16"}


def run(
    checkpoint: str,
    prompt: str,
    densities: Sequence[float],
    request: dict[str, Any],
    loading: dict[str, Any],
    *,
    seed: int,
    device: str | None,
    out: Path | None,
    as_json: bool,
) -> int:
    """`request` has the call's settings, and `loading` what `Setup` takes. 0 if all is finite."""
    densities = list(dict.fromkeys(densities))
    for density in densities:
        Options().changed(
            **{name: loading[name] for name in NAMES if name in loading}, attention_density=density
        )
    if out is None and DEFAULT_OUT.exists():
        raise OptionError(f"{DEFAULT_OUT} exists. Name the file to write, or to replace, with --out.")
    output.check_destination(out := out or DEFAULT_OUT)
    setup = Setup(checkpoint, device=device, attention_density=min(densities), **_UNLESS_GIVEN | loading)
    outline = setup.read_outline(request["image"] is not None)
    arguments = call_arguments(outline.kind, **request)
    if not outline.draws_video:
        output.check_suffix(out, output.PICTURE_SUFFIXES, f", since {outline.kind.__name__} draws a picture")

    with setup.pipeline(arguments) as (pipe, _):

        def draw(arguments: dict[str, Any] = arguments) -> Frames:
            return output.frames_of(setup.draw(pipe, prompt, seed, arguments))

        try:
            if setup.device.type == "cuda":  # compiling and tuning, for both kinds of step, are not timed
                configure(pipe, dense_steps=1)
                draw(call_arguments(outline.kind, **request | {"steps": _warm_up_steps(outline.kind)}))
                configure(pipe, dense_steps=loading.get("dense_steps", Options.dense_steps))
            drawings = compare_densities(pipe, draw, densities)
        except torch.OutOfMemoryError as error:
            raise SurgeryError("The GPU ran out of memory. Verify a smaller or shorter request.") from error

    rows = side_by_side(drawings)
    as_video = out.suffix.lower() in output.VIDEO_SUFFIXES
    ok = all(drawing.finite for drawing in drawings)
    if as_json:
        report = {"ok": ok, "out": str(out), "densities": list(map(display.drawing_as_json, drawings))}
    else:
        print(*(printable(line, 4000) for line in display.density_lines(drawings)), sep="\n", flush=True)
    output.write(rows if as_video else [stills(rows)], out, outline.fps)
    print(json.dumps(report, indent=2, allow_nan=False) if as_json else f"Wrote {printable(out)}")
    return 0 if ok else 1


def _warm_up_steps(kind: type) -> int | None:
    """Enough to reach a second expert, and for a pipeline that starts from an image to run two."""
    return 4 if parameter_for(kind, "steps") else None

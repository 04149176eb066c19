"""Make an image or a video from a prompt.

    python scripts/generate.py CHECKPOINT "a red fox in the snow" --out fox.png
    python scripts/generate.py CHECKPOINT "a red fox runs" --out fox.mp4 --offload group
    torchrun --nproc-per-node 2 scripts/generate.py CHECKPOINT "a red fox runs" --out fox.mp4

Under torchrun the ranks share each step with Ulysses context parallelism, and rank 0 writes the result.
"""

import argparse
import importlib.util
import inspect
import math
import os
import sys
from pathlib import Path
from typing import Any

import diffusers
import torch
import torch.distributed as dist

import surgery
from surgery.calls import PARAMETERS, call_arguments, choose_device, lacks_text_encoder, parameter_for
from surgery.checkpoint.files import hub
from surgery.checkpoint.files.tensors import read_header
from surgery.errors import OptionError, SurgeryError
from surgery.options import CHOICES

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp")
VIDEO_SUFFIXES = (".mp4", ".webp", ".gif")
EXPERTS = ("transformer", "transformer_2")
FPS = 16


def lora(text: str) -> tuple[str, float]:
    source, _, tail = text.rpartition(":")
    try:
        strength = float(tail)
    except ValueError:
        return text, 1.0
    if not source or not math.isfinite(strength):
        raise argparse.ArgumentTypeError(f"{text!r} is not FILE or FILE:STRENGTH")
    return source, strength


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "checkpoint", help="a pipeline folder or Hub id, re-packed or as ModelOpt exported it"
    )
    parser.add_argument("prompt")
    parser.add_argument(
        "--out", type=Path, required=True, help="image: .png .jpg .webp; video: .mp4 .webp .gif"
    )
    parser.add_argument("--revision", help="of a Hub id")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--fps", type=int, help=f"of the file (default: the pipeline's own rate, or {FPS})")

    call = parser.add_argument_group("generation (default: the pipeline's own)")
    for flag in ("--steps", "--height", "--width", "--frames"):
        call.add_argument(flag, type=int)
    call.add_argument("--guidance", type=float)
    call.add_argument("--negative-prompt")
    call.add_argument("--image", type=Path, help="the picture to start from")
    call.add_argument("--control-image", type=Path, help="the condition, for a ControlNet pipeline")

    adapters = parser.add_argument_group(
        "LoRA (repeatable; FILE may be owner/name/file.safetensors on the Hub)"
    )
    options: dict[str, Any] = dict(type=lora, action="append", default=[], metavar="FILE[:STRENGTH]")
    adapters.add_argument("--lora", **options, help="for the transformer; in Wan 2.2, the high-noise expert")
    adapters.add_argument("--lora-2", **options, help="for Wan 2.2's low-noise expert")

    run = parser.add_argument_group("execution")
    run.add_argument("--device", help="default: this rank's GPU, or else the CPU")
    run.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    run.add_argument("--activations", choices=CHOICES["activations"], default="auto")
    run.add_argument("--attention", choices=CHOICES["attention"], default="bf16")
    run.add_argument("--offload", choices=["model", "group", "sequential"], help="from fastest to smallest")
    run.add_argument("--cuda-graph", action="store_true")
    args = parser.parse_args(argv)
    if args.fps is not None and args.fps < 1:
        parser.error("--fps must be at least 1")
    if args.offload and args.cuda_graph:
        parser.error("--cuda-graph needs the weights to stay on the GPU, so it cannot go with --offload")
    return args


def check_output(out: Path, video: bool) -> None:
    """Refuse now what would otherwise fail after the whole run."""
    suffixes = VIDEO_SUFFIXES if video else IMAGE_SUFFIXES
    if out.suffix.lower() not in suffixes or out.is_dir():
        raise OptionError(f"--out must be a file ending in one of {', '.join(suffixes)}.")
    if out.suffix.lower() == ".mp4" and not all(map(importlib.util.find_spec, ("imageio", "imageio_ffmpeg"))):
        raise OptionError('MP4 needs the video extra: pip install ".[video]". WebP and GIF need nothing.')
    out.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(out if out.exists() else out.parent, os.W_OK):
        raise OptionError(f"{out} cannot be written.")


def starting_from_an_image(pipe: Any) -> Any:
    """The image-conditioned pipeline around the same models, for those that serve both."""
    if parameter_for(type(pipe), "image"):
        return pipe
    if type(pipe).__name__ == "WanPipeline" and pipe.config.expand_timesteps:
        return diffusers.WanImageToVideoPipeline(**pipe.components, expand_timesteps=True)
    try:
        return diffusers.AutoPipelineForImage2Image.from_pipe(pipe)
    except ValueError:
        raise OptionError(f"{type(pipe).__name__} does not take --image.") from None


def frame_rate(pipe: Any) -> int:
    """The rate that a pipeline draws for, if it is told one."""
    accepted = inspect.signature(pipe.__call__).parameters
    rate = next((accepted[name].default for name in ("frame_rate", "fps") if name in accepted), None)
    return round(rate or FPS)


def add_loras(pipe: Any, expert: str, loras: list[tuple[str, float]]) -> None:
    model = getattr(pipe, expert, None)
    if model is None:
        raise OptionError(f"This pipeline has no {expert} to take a LoRA.")
    if not hasattr(pipe, "load_lora_weights"):
        raise OptionError(f"diffusers cannot load a LoRA into a {type(pipe).__name__}.")
    names = [f"{expert}_lora_{index}" for index in range(len(loras))]
    where = {"load_into_transformer_2": True} if expert == "transformer_2" else {}
    for name, (source, _) in zip(names, loras, strict=True):
        path = hub.resolve(source).path
        if path.suffix != ".safetensors":
            raise OptionError(f"The LoRA {source} is not a safetensors file.")
        read_header(path)  # names what is wrong with a damaged file
        pipe.load_lora_weights(
            str(path.parent), weight_name=path.name, adapter_name=name, use_safetensors=True, **where
        )
        # For keys that it does not know, diffusers only logs a warning.
        if name not in getattr(model, "peft_config", {}):
            raise OptionError(f"The LoRA {source} has no weights for {type(model).__name__}.")
    model.set_adapters(names, [strength for _, strength in loras])


def offload(pipe: Any, kind: str, device: torch.device) -> None:
    if kind == "model":
        pipe.enable_model_cpu_offload(device=device)
    elif kind == "sequential":
        if device.type == "cpu":  # accelerate fails on the text encoder's tied weights
            raise OptionError("--offload sequential needs a GPU.")
        pipe.enable_sequential_cpu_offload(device=device)
    else:
        # The VAE is small enough to stay on the device.
        stream = device.type == "cuda"
        pipe.enable_group_offload(device, offload_type="leaf_level", use_stream=stream, exclude_modules="vae")


def load(args: argparse.Namespace, device: torch.device) -> Any:
    pipe = surgery.load_pipeline(
        args.checkpoint,
        revision=args.revision,
        device="cpu" if args.offload else device,
        dtype=getattr(torch, args.dtype),
        activations=args.activations,
        attention=args.attention,
        cuda_graph=args.cuda_graph,
    )
    if lacks_text_encoder(pipe) or getattr(pipe, "vae", True) is None:
        raise OptionError(f"{args.checkpoint} has no text encoder or no VAE, so it cannot draw a prompt.")
    if args.image:
        pipe = starting_from_an_image(pipe)
    for expert, loras in zip(EXPERTS, (args.lora, args.lora_2), strict=True):
        if loras:
            add_loras(pipe, expert, loras)
    if dist.is_initialized():
        pipe.set_progress_bar_config(disable=dist.get_rank() > 0)
        ranks = dist.get_world_size()
        mesh = dist.device_mesh.init_device_mesh(device.type, (1, ranks), mesh_dim_names=("ring", "ulysses"))
        for expert in EXPERTS:
            if (model := getattr(pipe, expert, None)) is not None:
                if (heads := model.config.get("num_attention_heads", 0)) % ranks:
                    raise OptionError(f"{ranks} ranks cannot share the model's {heads} heads evenly.")
                model.enable_parallelism(
                    config=diffusers.ContextParallelConfig(ulysses_degree=ranks, mesh=mesh)
                )
    if args.offload:
        offload(pipe, args.offload, device)
    return pipe


def generate(args: argparse.Namespace, device: torch.device) -> None:
    pipe = load(args, device)
    if not any(parameter_for(type(pipe), setting) for setting in ("height", "frames", "image")):
        raise OptionError(f"{type(pipe).__name__} draws no image or video, so call it from Python.")
    video = parameter_for(type(pipe), "frames") is not None
    check_output(args.out, video)
    arguments = call_arguments(type(pipe), **{name: getattr(args, name) for name in PARAMETERS})
    # Noise from the CPU is the same on every rank and device.
    generator = torch.Generator().manual_seed(args.seed)
    output = pipe(prompt=args.prompt, generator=generator, output_type="pil", **arguments)
    if dist.is_initialized() and dist.get_rank() > 0:
        return
    result, fps = output[0][0], args.fps or frame_rate(pipe)
    if not video:
        result.save(args.out, quality=95)
    elif args.out.suffix.lower() == ".mp4":
        diffusers.utils.export_to_video(result, str(args.out), fps=fps)
    else:
        result[0].save(
            args.out,
            save_all=True,
            append_images=result[1:],
            duration=round(1000 / fps),
            loop=0,
            lossless=True,
        )
    if getattr(output, "audio", None) is not None:
        print("warning: the pipeline also made sound, which this script does not save.", file=sys.stderr)
    print(f"Wrote {args.out}")


def main(argv: list[str] | None = None) -> int:
    args = parse(argv)
    try:
        device = choose_device(args.device)
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            if torch.accelerator.device_count() == 0:
                raise OptionError("diffusers' context parallelism needs GPUs. Run this without torchrun.")
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        generate(args, device)
    except (SurgeryError, ValueError, OSError) as error:  # diffusers refuses bad sizes with ValueError
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, OptionError) else 1
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
    return 0


if __name__ == "__main__":
    sys.exit(main())

"""The command line's grammar. Each option is named after the parameter that receives it."""

import argparse
import re
from collections.abc import Callable
from typing import Any, NoReturn

from surgery import __version__
from surgery.checkpoint.findings import printable
from surgery.cli import values
from surgery.options import CHOICES, Options, suggestion
from surgery.resources import user_path

SOURCE = "a pipeline folder, a transformer or ControlNet folder, a single file, or a Hub id"
FORMATS = ("fp8", "nvfp4")
ALGORITHMS = ("hessian", "mse", "max")
EPILOG = "Exit status: 0 fine (warnings allowed), 1 the checkpoint or the run is at fault, 2 wrong usage."


class _Parser(argparse.ArgumentParser):
    """Names the nearest option when a command is given one that it does not have."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        options, unknown = super().parse_known_args(args, namespace)
        known = re.findall(r"--\w[\w-]*", self.format_help())
        for word in unknown:
            if word.startswith("-") and (hint := suggestion(word.partition("=")[0], known)):
                self.error(f"unrecognized arguments: {word.partition('=')[0]}.{hint}")
        return options, unknown

    def error(self, message: str) -> NoReturn:
        super().error(printable(message, 4000))  # a wildcard may have brought in any file's name


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="surgery",
        description="Check, re-pack and run quantized diffusion transformers.",
        epilog=EPILOG,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"dit-surgery {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary, declare in (
        ("generate", "draw a picture or a video from a prompt", _generate),
        ("warm", "compile and tune a checkpoint's kernels ahead of time, into the cache", _warm),
        ("check", "report every fault in a source or re-packed checkpoint", _check),
        ("convert", "check a checkpoint and re-pack it for the kernels", _convert),
        ("inspect", "show the level of support, what is fused and why, and the sizes", _check),
        ("verify", "compare the kernels with plain PyTorch on this machine", _verify),
        ("doctor", "show this GPU's modes, and test or compile the kernels", _doctor),
        ("quantize", "calibrate a BF16 pipeline with ModelOpt, then convert it", _quantize),
        ("prune", "empty or shrink the caches of conversions, kernels and timings", _prune),
    ):
        description = f"{summary[0].upper()}{summary[1:]}."
        declare(
            commands.add_parser(
                name, help=summary, description=description, epilog=EPILOG, allow_abbrev=False
            )
        )
    return parser


def _json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", dest="as_json", action="store_true", help="print one JSON object")


def _recipe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--recipe",
        metavar="NAME_OR_FILE",
        help="a built-in recipe or a TOML file (default: the model's, if it has one)",
    )


def _output(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("out", metavar="OUT", help="the folder to write; it appears whole or not at all")
    parser.add_argument("--force", action="store_true", help="replace an earlier output")


def _hub(parser: argparse.ArgumentParser, subfolder: bool = True) -> None:
    add = parser.add_argument_group("Hub").add_argument
    add("--revision", help="a branch, tag or commit")
    add("--token", help="default: HF_TOKEN, or the one saved by `hf auth login`")
    add(
        "--offline",
        "--local-files-only",
        dest="local_files_only",
        action="store_true",
        help="use the cache alone",
    )
    if subfolder:
        add("--subfolder", metavar="NAME", help="a folder inside SRC, such as transformer_2")
        add("--cache-dir", type=user_path, metavar="DIR", help="default: huggingface-hub's cache")


def _source(parser: argparse.ArgumentParser) -> Callable[..., object]:
    """Declares what a loader and the offline commands both take, and returns a way to add to its group."""
    add = parser.add_argument_group("quantizing an unquantized source, without data").add_argument
    add("--format", choices=FORMATS, help="fp8 is the more exact, nvfp4 the smaller")
    add("--ignore", action="append", metavar="PATTERN", help="spare these layers: 'blocks.5' (repeatable)")
    add = parser.add_argument_group("reading a source").add_argument
    add("--base", metavar="PIPELINE", help="a folder or Hub id that gives a single transformer the rest")
    add("--transformer-2", metavar="SRC", help="the second, low-noise expert, if the base has two")
    add("--config", type=user_path, metavar="FILE", help="the transformer's diffusers config.json")
    add(
        "--nibbles", choices=("low", "high"), help="the nibble that holds the even column (default: detected)"
    )
    add("--scales", choices=("linear", "swizzled"), help="the order of the block scales (default: detected)")
    return add


def _reading(parser: argparse.ArgumentParser) -> None:
    _recipe(parser)
    _json(parser)
    parser.add_argument("--quiet", "-q", dest="progress", action="store_false", help="show no progress bar")
    add = _source(parser)
    add("--repair", action="store_true", help="read NaN block scales as 448; the source is not changed")
    _hub(parser)


def _modes(add: Callable[..., object]) -> None:
    for name in ("activations", "attention", "gemm"):
        add(f"--{name}", choices=CHOICES[name], default=getattr(Options, name))


def _sparsity(add: Callable[..., object]) -> None:
    add("--sparse-method", choices=CHOICES["sparse_method"], help=f"default: {Options.sparse_method}")
    first = f"how many first steps stay dense: a count, or a share (default: {Options.dense_steps})"
    add("--dense-steps", type=values.count_or_share, metavar="N", help=first)
    add(
        "--attention-min-tokens",
        type=values.whole,
        metavar="N",
        help="shorter attention stays 16-bit and dense",
    )


def _call(parser: argparse.ArgumentParser, title: str, draws: bool = True) -> None:
    add = parser.add_argument_group(f"{title} (default: the pipeline's own settings)").add_argument
    for name in ("steps", "height", "width", "frames") if draws else ("frames",):
        add(f"--{name}", type=values.positive, metavar="N")
    add("--guidance", type=values.number, metavar="SCALE")
    add("--negative-prompt", type=values.prompt, metavar="TEXT")
    add("--image", type=user_path, metavar="FILE", help="the first frame, or the picture to edit")
    add("--control-image", type=user_path, metavar="FILE", help="the condition, for a ControlNet pipeline")
    other = "any other argument of the pipeline's call: a picture, a video or a plain value (repeatable)"
    add("--arg", type=values.named, action="append", metavar="NAME=VALUE", help=other)
    if draws:
        add("--seed", type=values.seed, default=0, metavar="N", help="default: 0")


def _loras(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("LoRA (repeatable; on the Hub, owner/name/file.safetensors)").add_argument
    lora: dict[str, Any] = dict(type=values.lora, action="append", default=[], metavar="FILE[:STRENGTH]")
    add("--lora", **lora, help="for the transformer; of two experts, the high-noise one")
    add("--lora-2", **lora, help="for the low-noise expert")


def _check(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("src", metavar="SRC", help=SOURCE)
    _reading(parser)


def _convert(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("src", metavar="SRC", help=SOURCE)
    _output(parser)
    _reading(parser)


def _verify(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", metavar="CKPT", help=SOURCE)
    _json(parser)
    add("--subfolder", metavar="NAME", help="default: every transformer")
    add("--revision", help="a branch, tag or commit on the Hub")
    add("--device", help="default: the GPU if there is one")
    _modes(add)
    parser.set_defaults(attention=None)  # it depends on what is compared
    add("--tokens", type=values.positive, metavar="N", help="tokens of the random input (default: 256)")
    add(
        "--inputs",
        type=user_path,
        metavar="FILE",
        help="a safetensors file with the arguments of one forward call",
    )
    add("--reference", metavar="BF16_MODEL", help="rank the layers by the error that they add to this model")
    add("--plot", type=user_path, metavar="FILE.png", help="draw that ranking")
    add("--top", type=values.positive, default=20, metavar="N", help="rows of the ranking (default: 20)")

    add = parser.add_argument_group("comparing sparse attention with dense, on a prompt").add_argument
    add("--prompt", type=values.prompt, metavar="TEXT")
    shares: dict[str, Any] = dict(type=values.number, nargs="+", action="extend", dest="densities")
    add("--attention-density", "--density", **shares, metavar="SHARE", help="the densities to compare")
    _sparsity(add)
    add("--out", type=user_path, metavar="FILE", help="a picture or a video of the results")
    add("--base", metavar="PIPELINE", help="a folder or Hub id that gives a single transformer the rest")
    add("--format", choices=FORMATS, help="for an unquantized source")
    _call(parser, "the request")
    _loras(parser)


def _doctor(parser: argparse.ArgumentParser) -> None:
    help_text = "compile every kernel for these targets, such as sm_100a; needs no GPU"
    parser.add_argument("--arch", nargs="+", action="extend", default=[], help=help_text)


def _prune(parser: argparse.ArgumentParser) -> None:
    help_text = "keep the most recent entries, up to this size (default: none)"
    parser.add_argument("--keep-gb", type=values.gigabytes, default=0, metavar="GB", help=help_text)


def _quantize(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("src", metavar="SRC", help="a BF16 pipeline: a folder or a Hub id")
    _output(parser)
    add("--prompts", type=user_path, required=True, metavar="FILE", help="calibration prompts, one a line")
    add("--format", choices=FORMATS, default="nvfp4", help="of weights and activations (default: nvfp4)")
    add("--algorithm", choices=ALGORITHMS, help="how NVFP4's block scales are chosen (default: hessian)")
    add("--ignore", action="append", default=[], metavar="PATTERN", help="spare more layers: 'blocks.5.*'")
    add("--keep-export", action="store_true", help="keep ModelOpt's own export at OUT.modelopt")
    _recipe(parser)
    _call(parser, "calibration")
    add = parser.add_argument_group("execution").add_argument
    add("--device", help="default: the GPU if there is one")
    add("--offload", action="store_true", help="keep idle components on the CPU")
    _hub(parser, subfolder=False)


def _generate(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", metavar="CKPT", help="a pipeline's folder or Hub id; with --base, a transformer")
    add("prompt", type=values.prompt, metavar="PROMPT")
    kinds = "a picture (.png .jpg .webp) or a video (.mp4 .webp .gif)"
    add("--out", type=user_path, required=True, metavar="FILE", help=kinds)
    add("--fps", type=values.positive, metavar="N", help="of the file (default: the pipeline's rate, or 16)")
    _source(parser)
    _call(parser, "generation")
    _pipeline(parser)


def _warm(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", metavar="CKPT", help=SOURCE)
    sizes: dict[str, Any] = dict(type=values.size, nargs="+", action="extend", default=[], dest="sizes")
    add("--size", **sizes, metavar="WxH[xFRAMES]", help="the sizes to tune for (default: the pipeline's own)")
    _source(parser)
    _call(parser, "the requests to come", draws=False)
    _pipeline(parser)


def _pipeline(parser: argparse.ArgumentParser) -> None:
    _loras(parser)
    add = parser.add_argument_group("execution").add_argument
    add("--device", help="default: the GPU if there is one; under torchrun, this rank's")
    add("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16")
    _modes(add)
    share = (
        "compute only this share of self-attention exactly; needs 8-bit --attention, and changes the result"
    )
    add("--attention-density", type=values.number, metavar="SHARE", help=share)
    _sparsity(add)
    add("--decoder", choices=("fused", "stock"), help="how the VAE decodes on a GPU (default: fused)")
    add("--offload", choices=("model", "group", "sequential"), help="from the fastest to the smallest")
    add("--cuda-graph", action="store_true", help="capture the step as a CUDA graph")
    _hub(parser)

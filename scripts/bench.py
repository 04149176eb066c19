#!/usr/bin/env python3
"""Times full-size FLUX and Wan transformers beside their peers, and checks every output.

The checkpoints have random weights, and go through `convert` and `load_transformer`. Each step is
followed by a synchronization, as in a pipeline.

sections (all but `report` if none is named):
  steps      one step of each case, beside eager and compiled BF16, and torchao FP8 with either attention
  agreement  fused against unfused, in every activations mode
  ladder     time and launches as one fusion after another is switched on
  profile    time by kernel class beside its floor, the top kernels, and the host's time
  lora       the cost of a rank-64 LoRA
  sparse     wan_32760 and flux_2048 against attention_density, and the PSNR of a tiny trained model
  sparse_720p, sparse_h3   the same steps for Wan at 75,600 tokens, and for MiniMax-H3
  offload    group offload with a stream: time and peak memory
  kernels    each memory-bound kernel against a device copy
  attention  our attention kernels against cuDNN's FP8 and BF16 ones, with errors
  sparse_stages  sparse attention alone: each stage, the extra memory, and other builds of its kernels
  decoders   the fused VAE decoders against the stock ones: time, error, peak memory, and a profile
  optimize   `surgery.optimize` on FLUX: time, and peak memory over the BF16 model
  convert    `surgery convert`, also with --format, against cp + sync, and its peak memory (40 GB of disk)
  load       a first load, which verifies every byte; with --baseline, against that checkout's
  requests   four-step requests from prompt to pixels, by stage, beside the stock BF16 pipeline
  startup    FLUX in new processes: load and first step, with an empty cache and after `surgery warm`
  soak       500 requests from four threads on a small model, also on a CPU: their results, and memory
  families   each model of docs/models.md from BF16 weights, with peers and profiles;
             it runs only if it is named, and MiniMax-H3 needs 125 GB on the GPU
  report     measures nothing: tables and a chart from earlier results

examples:
  scripts/bench.py --json bench.json
  scripts/bench.py steps profile --blocks 6 --cases flux_512 --no-peers --work /tmp/bench
  scripts/bench.py --quick
  scripts/bench.py families --models krea2 --blocks 4 --no-peers --top
  scripts/bench.py steps ladder lora offload --no-peers --baseline ../last-release
  scripts/bench.py report --json bench.json --chart steps.png
  scripts/bench.py report --json bench.json --publish
"""

import argparse
import gc
import os
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from benchmark import (
    baseline,
    chart,
    families,
    models,
    peers,
    report,
    session,
    sparse,
    steps,
    warming,
)
from benchmark.results import DeviceLost, Results
from benchmark.settings import Settings

ROOT = Path(__file__).resolve().parents[1]
SECTIONS = (*session.FAMILY_SECTIONS, "kernels", "attention", "sparse_stages", "optimize", "convert", "load")
SECTIONS += ("decoders", "sparse_h3", "soak")
SLOW_WHEN_TINY = ("startup", "soak")  # so --tiny runs them only if they are named


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("sections", nargs="*", metavar="SECTION")
    add("--json", type=Path, default=Path("bench.json"), help="the results (default: %(default)s)")
    add("--resume", action="store_true", help="keep what --json holds, and measure only the rest")
    add("--cases", nargs="+", choices=models.CASES, metavar="CASE", help="%(choices)s")
    add("--models", nargs="+", choices=families.MODELS, metavar="MODEL", help="for `families`: %(choices)s")
    add(
        "--rows",
        nargs="+",
        choices=dict.fromkeys((*steps.ROWS, *families.ROWS)),
        metavar="ROW",
        help="%(choices)s",
    )
    add("--no-peers", action="store_true", help="leave out the peers' rows")
    add("--quick", action="store_true", help="by default, only steps: flux_512, replayed and not")
    add("--baseline", type=Path, metavar="DIR", help="a checkout whose steps take turns with ours")
    add("--blocks", type=int, metavar="N", help="cut the models to N blocks")
    add("--work", type=Path, help="keep the checkpoints here, and reuse them (default: a temporary folder)")
    add("--no-warm", action="store_true", help="compile here, not in background processes")
    add("--tiny", action="store_true", help="toy models, to try the benchmark itself on a CPU")
    add("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    add("--top", action="store_true", help="list each profile's top kernels")
    add("--chart", type=Path, help="draw the steps into this PNG or SVG file")
    add("--publish", type=Path, nargs="?", const=ROOT, metavar="CHECKOUT", help="rewrite the docs' tables")
    add("--serve", type=Path, help=argparse.SUPPRESS)
    add("--warm", nargs=2, help=argparse.SUPPRESS)
    add("--remove-work", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    usual = [name for name in SECTIONS if not (args.tiny and name in SLOW_WHEN_TINY)]
    args.sections = args.sections or (["steps"] if args.quick else usual)
    args.cases = args.cases or ([steps.QUICK_CASE] if args.quick else list(models.CASES))
    args.rows = args.rows or (steps.QUICK_ROWS if args.quick else None)
    if unknown := set(args.sections) - {*SECTIONS, "families", "report"}:
        parser.error(
            f"no section {', '.join(sorted(unknown))}; choose from {', '.join(SECTIONS)}, families, report"
        )
    if args.sections != ["families"] and (own := set(args.rows or ()) - set(steps.ROWS)):
        parser.error(f"only the section `families` has the row {min(own)}")
    if args.blocks is not None and args.blocks < 1:
        parser.error("--blocks must be at least 1")
    if (
        args.device.type != "cuda"
        and not args.tiny
        and set(args.sections) - {"convert", "load", "soak", "report"}
    ):
        parser.error("without a GPU only `convert`, `load`, `soak` and `report` run at full size; try --tiny")
    if (args.resume or args.sections == ["report"]) and not args.json.is_file():
        parser.error(f"{args.json} does not exist; name the results with --json")
    if args.baseline and not (args.baseline / "surgery" / "__init__.py").is_file():
        parser.error(f"{args.baseline} is no checkout of this project: it has no surgery/__init__.py")
    if args.no_peers and set(args.rows or ()) <= set(peers.PEERS):
        args.rows = None
    return args


@torch.no_grad()
def measure(args: argparse.Namespace, results: Results) -> None:
    # Inductor would otherwise move Triton's cache in mid-run, away from what was compiled ahead.
    os.environ.setdefault("TRITON_CACHE_DIR", str(Path.home() / ".triton" / "cache"))
    # Nothing may compile in the background of a timing. The sections that want it lift this.
    os.environ["SURGERY_COMPILE_THREADS"] = "0"
    gc.freeze()  # the collection between two rows would walk the libraries' objects each time
    if args.device.index is not None:
        torch.cuda.set_device(args.device)
    work = Path(args.work or tempfile.mkdtemp(prefix="surgery-bench-")).resolve()
    work.mkdir(parents=True, exist_ok=True)
    temporary = args.work is None or args.remove_work
    settings = Settings(
        args.device,
        work,
        tuple(args.cases),
        args.rows and tuple(args.rows),
        args.blocks,
        args.tiny,
        peers=not args.no_peers,
        baseline=args.baseline and args.baseline.resolve(),
    )
    if args.warm:
        warming.warm(settings, args.sections, *args.warm)
        sys.exit()
    if args.serve:
        baseline.serve(settings, args.serve)
        sys.exit()
    results.setup = session.describe(settings) | results.setup
    try:
        session.run(settings, args.sections, results, warm=not args.no_warm)
        if "families" in args.sections:
            families.families(settings, args.models or list(families.MODELS), results, warm=not args.no_warm)
    except DeviceLost:
        results.log("that error left the GPU unusable; going on in a new process")
        again = ["--resume", "--no-warm", "--work", str(work)] + ["--remove-work"] * temporary
        os.execv(sys.executable, [sys.executable, *sys.argv, *again])
    finally:
        if temporary:
            shutil.rmtree(work)


def main() -> int:
    args = parse()
    results = Results(args.json)
    if args.resume or args.sections == ["report"]:
        results.read(args.json)
    if args.sections != ["report"]:
        measure(args, results)
    print(report.markdown(results, kernels=args.top))
    if args.chart:
        chart.chart(results, args.chart)
    if args.publish:
        from benchmark import publish  # it reaches into the package, which differs in a baseline

        print(*publish.publish(results, args.publish), sep="\n")
        print(sparse.publish(results, args.publish))
    return 1 if results.failures() else 0


if __name__ == "__main__":
    sys.exit(main())

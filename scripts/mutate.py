"""Changes checkpoints at random, one thing at a time, and looks for changes that `check` gets wrong."""

import argparse
import json
import random
import shutil
import signal
import struct
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import diffusers
import torch
from torch.utils._pytree import tree_leaves

import surgery
from surgery import families
from surgery.checkpoint.check import check
from surgery.checkpoint.convert import convert
from surgery.checkpoint.report import Report

SECONDS = 60  # for one mutation
VALUES = (
    None,
    True,
    False,
    0,
    1,
    -1,
    3,
    0.5,
    1e30,
    10**12,
    float("nan"),
    "",
    "x",
    "1",
    [],
    [1],
    {},
    {"a": 1},
)
SCALES = (0.0, -1.0, 1e-42, 1e-20, 1e20, 3e38, float("inf"), float("nan"))
DTYPES = ("U8", "I8", "F8_E4M3", "F8_E5M2", "F16", "BF16", "F32", "I32")
RIGHT = ("refused", "warned", "passed")


def mutate_json(document: Any, rng: random.Random) -> str:
    """Replaces, misspells or removes one value, at any depth."""
    parent, path = document, []
    while True:
        key = rng.choice(list(parent)) if isinstance(parent, dict) else rng.randrange(len(parent))
        path.append(key)
        if not (isinstance(value := parent[key], dict | list) and value and rng.random() < 0.8):
            break
        parent = value
    if (draw := rng.random()) < 0.2:
        del parent[key]
        return f"{path} removed"
    if draw < 0.5 and isinstance(value, str):
        parent[key] = rng.choice(DTYPES) if value in DTYPES else value[:-1]
    elif draw < 0.5 and type(value) in (int, float):
        parent[key] = rng.choice((value + 1, value * 2, -value, float(value)))
    else:
        parent[key] = rng.choice(VALUES)
    return f"{path} = {parent[key]!r}"


def mutate(path: Path, rng: random.Random) -> str:
    """Changes the file, and says how."""
    if path.suffix == ".json":
        change = mutate_json(document := json.loads(path.read_text()), rng)
        path.write_text(json.dumps(document))
        return change
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header, body = json.loads(data[8:end]), bytearray(data[end:])
    spans = {name: entry["data_offsets"] for name, entry in header.items() if name != "__metadata__"}
    scalars = [name for name, (start, stop) in spans.items() if stop - start == 4]
    kind, place = rng.choice(("header", "scale", "bit", "zeros", "cut")), rng.randrange(len(body))
    change = f"{kind} at byte {place} of the data"
    if kind == "header":
        change = mutate_json(header, rng)
    elif kind == "scale" and scalars:
        start = spans[name := rng.choice(scalars)][0]
        (old,) = struct.unpack_from("<f", body, start)
        struct.pack_into("<f", body, start, new := rng.choice((*SCALES, 1 / old, old * 2688, old * 1.5)))
        change = f"{name} = {new}"
    elif kind == "zeros":
        count = min(rng.choice((64, 4096, 1 << 16)), len(body) - place)
        body[place : place + count] = bytes(count)
    elif kind == "cut":
        del body[place:]
    else:
        body[place] ^= 1 << rng.randrange(8)
    text = json.dumps(header).encode()
    text += b" " * ((end - 8 - len(text)) % 64)  # a CPU's last bits depend on how the data is aligned
    path.write_bytes(len(text).to_bytes(8, "little") + text + body)
    return change


@torch.no_grad()
def outputs(folder: Path, report: Report, scratch: Path) -> dict[str, list[bytes]]:
    """Loads the checkpoint, and calls each model that has a recipe on one token."""
    if any(summary.layout.name != "re-packed" for summary in report.transformers):
        convert(folder, folder := scratch / "converted", force=True)
    options: dict[str, Any] = {"device": "cpu", "dtype": torch.float32}
    pipeline = None
    if (folder / "model_index.json").exists():
        # A warning may ask for a component to be passed, so then only the transformers must load.
        pipeline = None if warned(report) else surgery.load_pipeline(folder, **options)
    found = {}
    for summary in report.transformers:
        model = getattr(pipeline, summary.name, None) or surgery.load_transformer(
            folder / summary.name, **options
        )
        if summary.family:
            torch.manual_seed(0)
            inputs = families.family(summary.family).sample_inputs(model.config, 1, 1, torch.randn)
            results = tree_leaves(model(**inputs, return_dict=False))
            found[summary.name] = [result.numpy().tobytes() for result in results]
    return found


def warned(report: Report) -> bool:
    return any(finding.severity == "warning" for finding in report.findings)


class Hang(BaseException):
    """No `Exception`, so that the code under test cannot take it for one of its own."""


@contextmanager
def deadline() -> Iterator[None]:
    def stop(*_: object) -> None:
        raise Hang(f"no answer in {SECONDS} s")

    previous = signal.signal(signal.SIGALRM, stop)
    signal.alarm(SECONDS)
    try:
        yield
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, previous)


def judge(folder: Path, expected: dict[str, list[bytes]] | None, scratch: Path) -> str:
    """One of `RIGHT`, or what went wrong. `expected` are the outputs of a re-packed checkpoint."""
    stage = "check"
    try:
        with deadline(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if not (report := check(folder)).ok:
                return "refused"
            stage = "loading what passed"
            found = outputs(folder, report, scratch)
    except (Exception, Hang) as error:
        return f"{stage} raised {type(error).__name__}: {str(error)[:200]}"
    if warned(report):
        return "warned"
    return "passed" if expected in (None, found) else "the output changed unnoticed"


def run(exports: list[Path], count: int, seed: int, scratch: Path) -> Iterator[tuple[str, str]]:
    """Each mutation and its outcome."""
    subjects: list[tuple[Path, dict[str, list[bytes]] | None]] = []
    for number, export in enumerate(exports):
        source = shutil.copytree(export, scratch / f"{number}-{export.name}", copy_function=shutil.copyfile)
        convert(source, repacked := scratch / f"{number}-{export.name}-repacked")
        subjects += [(source, None), (repacked, outputs(repacked, check(repacked), scratch))]
    for number in range(count):
        rng = random.Random(f"{seed}-{number}")
        folder, expected = subjects[number % len(subjects)]
        patterns = ("config.json", "*index.json", "surgery.json", "diffusion_pytorch_model*.safetensors")
        path = rng.choice(sorted(path for pattern in patterns for path in folder.rglob(pattern)))
        original = path.read_bytes()
        change = mutate(path, rng)
        yield f"{number}: {path.relative_to(scratch)}: {change}", judge(folder, expected, scratch)
        path.write_bytes(original)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("exports", nargs="+", type=Path, help="folders of sound ModelOpt exports")
    parser.add_argument("--count", type=int, default=5000, help="how many mutations")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    diffusers.utils.logging.disable_progress_bar()
    tally: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as scratch:
        for change, outcome in run(arguments.exports, arguments.count, arguments.seed, Path(scratch)):
            tally[outcome if outcome in RIGHT else "wrong"] += 1
            if outcome not in RIGHT:
                print(f"{change}: {outcome}", flush=True)
    print(", ".join(f"{tally[outcome]:,} {outcome}" for outcome in (*RIGHT, "wrong")))
    return int(tally["wrong"] > 0)


if __name__ == "__main__":
    sys.exit(main())

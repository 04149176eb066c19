"""Edits copies of checkpoints, and reads re-packed ones back with the safetensors library."""

import json
import shutil
from contextlib import contextmanager

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from surgery import formats
from surgery.checkpoint.check import check
from surgery.checkpoint.format.config import read_plan

WEIGHTS = "diffusion_pytorch_model.safetensors"
INDEX = f"{WEIGHTS}.index.json"


def copy_of(source, target):
    shutil.copytree(source, target, copy_function=shutil.copyfile)
    for path in (target, *target.rglob("*")):
        path.chmod(0o755 if path.is_dir() else 0o644)
    return target


def shards(folder):
    return sorted(folder.glob("diffusion_pytorch_model*.safetensors"))


def load_tensors(folder):
    return {name: t.clone() for path in shards(folder) for name, t in load_file(path).items()}


def load_config(folder):
    return json.loads((folder / "config.json").read_text())


def load_plan(folder):
    return read_plan(load_config(folder)["quantization_config"])


@contextmanager
def edit_json(path):
    data = json.loads(path.read_text())
    yield data
    path.write_text(json.dumps(data))


@contextmanager
def edit_tensors(path, keep_metadata=True):
    path = path / WEIGHTS if path.is_dir() else path
    with safe_open(path, "pt") as file:
        metadata = file.metadata() if keep_metadata else {"format": "pt"}
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    yield tensors
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, path, metadata)


def split_header(path):
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    return json.loads(data[8:end]), data[end:]


def write_raw(path, header, body=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + body)


def snapshot(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_same_tensors(first, second):
    assert first.keys() == second.keys()
    for name, tensor in first.items():
        assert tensor.dtype == second[name].dtype and torch.equal(tensor, second[name]), name


def findings(path, severity, **options):
    return [finding for finding in check(path, **options).findings if finding.severity == severity]


def only(path, severity, **options):
    """The single finding of that severity."""
    (finding,) = findings(path, severity, **options)
    assert finding.file and finding.cause and finding.remedy
    return finding


def decoded_weights(folder):
    """The FP32 weight of each packed linear, under its diffusers name."""
    tensors, weights = load_tensors(folder), {}
    for layer in load_plan(folder).layers:
        codes = tensors[f"{layer.name}.codes"]
        if layer.format == "nvfp4":
            values = formats.decode_nvfp4(codes, tensors[f"{layer.name}.block_scales"])
        else:
            values = formats.decode_e4m3(codes)
        scales = formats.from_bits(tensors[f"{layer.name}.weight_scale_bits"])
        parts = values[:, : layer.in_features].split([segment.rows for segment in layer.segments])
        weights |= {
            s.name: part * scale for s, part, scale in zip(layer.segments, parts, scales, strict=True)
        }
    return weights

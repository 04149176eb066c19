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


def by_linear(layer, rows):
    """Something with a layer's rows, as the rows of each segment."""
    if not layer.interleave:
        return rows.split([segment.rows for segment in layer.segments])
    turns = rows.unflatten(0, (-1, len(layer.segments), layer.interleave))
    return [part.flatten(0, 1) for part in turns.unbind(1)]


def gather(plan, rows_of):
    """`rows_of(layer)` for each layer, sorted back into the model's linears."""
    parts = {}
    for layer in plan.layers:
        for segment, rows in zip(layer.segments, by_linear(layer, rows_of(layer)), strict=True):
            parts.setdefault(segment.name, {})[segment.start] = rows
    return {name: torch.cat([found[start] for start in sorted(found)]) for name, found in parts.items()}


def decoded_weights(folder):
    """The FP32 weight of each packed linear, under its diffusers name."""
    tensors = load_tensors(folder)

    def decode(layer):
        codes = tensors[f"{layer.name}.codes"]
        scales = formats.from_bits(tensors[f"{layer.name}.weight_scale_bits"])
        if layer.format == "nvfp4":
            values = formats.decode_nvfp4(codes, tensors[f"{layer.name}.block_scales"])
        else:
            values = formats.decode_e4m3(codes)
        if not layer.row_scales:
            scales = scales.repeat_interleave(torch.tensor([segment.rows for segment in layer.segments]))
        assert not values[:, layer.in_features :].any()
        return values[:, : layer.in_features] * scales[:, None]

    return gather(load_plan(folder), decode)


def assert_close_weights(found, expected):
    """Two decoders multiply the same three factors in different orders: two roundings each."""
    assert found
    for name, weight in found.items():
        torch.testing.assert_close(weight, expected[name], rtol=2**-22, atol=0, msg=name)

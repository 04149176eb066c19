"""Seeded property tests: round trips hold, and no mutated input gives a traceback."""

import copy
import json
import re
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from surgery import formats, resources
from surgery.checkpoint.check import check
from surgery.checkpoint.convert import convert
from surgery.checkpoint.files.tensors import Stored
from surgery.checkpoint.findings import printable
from surgery.checkpoint.format import tiles
from surgery.checkpoint.source import block_scales
from surgery.checkpoint.source.ignore import Names, matches
from surgery.cli import text
from surgery.errors import CheckpointError
from tests.checkpoint.editing import INDEX, WEIGHTS, copy_of, load_config, split_header, write_raw

seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
WORDS = [
    "",
    "..",
    "U8",
    "F32",
    "F8_E4M3",
    "blocks.1",
    "blocks.\u00b2",
    "*",
    "NVFP4_SVD",
    "dit-surgery",
    "\x00\x1b\ud800",
]
ATOMS = st.sampled_from([None, True, False, -1, 0, 1, 2, 16, 128, 2**70, 0.5, 1e308, float("nan"), *WORDS])
JSON = ATOMS | st.lists(ATOMS, max_size=3) | st.dictionaries(st.sampled_from(WORDS), ATOMS, max_size=2)


def random_bytes(rows, columns, seed, below=256):
    return np.random.default_rng(seed).integers(0, below, (rows, columns), dtype=np.uint8)


@seeded
@given(st.integers(1, 300), st.integers(1, 30), st.integers(0, 99))
def test_swizzling_round_trips_and_equals_the_specification(rows, blocks, seed):
    scales = random_bytes(rows, blocks, seed)
    swizzled = tiles.swizzle(scales)
    assert np.array_equal(swizzled, formats.swizzle(torch.from_numpy(scales)))
    assert np.array_equal(tiles.unswizzle(swizzled), tiles.pad(scales, *swizzled.shape))
    assert swizzled.shape[1] * 16 == tiles.padded_width(blocks * 16) == formats.padded_width(blocks * 16)


@seeded
@given(st.integers(1, 9), st.integers(1, 40), st.integers(0, 99))
def test_packing_round_trips_in_both_nibble_orders(rows, pairs, seed):
    codes = torch.from_numpy(random_bytes(rows, 2 * pairs, seed, below=16))
    assert torch.equal(formats.unpack_nibbles(formats.pack_nibbles(codes)), codes)
    high_first = (codes[:, 0::2] << 4 | codes[:, 1::2]).numpy()
    assert np.array_equal(tiles.swap_nibbles(high_first), formats.pack_nibbles(codes))


@seeded
@given(st.integers(0, 399), st.integers(1, 400), st.integers(1, 9), st.booleans())
def test_any_rows_of_block_scales_read_back(tmp_path, monkeypatch, start, count, blocks, swizzled):
    monkeypatch.setattr(block_scales, "BAND_BYTES", 1)
    scales, rows = random_bytes(400, blocks, start, below=127), range(400)[start : start + count]
    stored = tiles.swizzle(scales) if swizzled else scales
    (path := tmp_path / "scales").write_bytes(stored.tobytes())
    bands = block_scales.block_scale_bands(
        Stored(path, "", "U8", stored.shape, 0), swizzled, rows, blocks, False
    )
    assert np.array_equal(np.concatenate([band for band, _ in bands]), scales[rows.start : rows.stop])


@settings(seeded, max_examples=400)
@given(st.text("a1.*[?", max_size=6), st.text("a1.[?", max_size=6))
def test_ignore_matching_equals_a_regular_expression(pattern, name):
    assert matches(pattern, name) == bool(re.fullmatch(".*".join(map(re.escape, pattern.split("*"))), name))
    assert matches(pattern, pattern.replace("*", name))


@settings(seeded, max_examples=300)
@given(st.lists(st.text("ab.*\0", max_size=5), max_size=4), st.sets(st.text("ab.\0", max_size=5), max_size=6))
def test_matching_many_names_at_once_equals_matching_each(patterns, names):
    covered, idle = Names(names).match(patterns)
    assert covered == {name for name in names if any(matches(pattern, name) for pattern in patterns)}
    assert idle == [pattern for pattern in patterns if not any(matches(pattern, name) for name in names)]


@seeded
@given(st.text(st.characters()))
def test_any_text_becomes_printable(anything):
    assert printable(anything).isprintable()


def mutate(data, document):
    """A copy with one value, at any depth, replaced or removed, or with one added."""
    document = parent = copy.deepcopy(document)
    while True:
        key = data.draw(st.sampled_from(list(parent) if isinstance(parent, dict) else range(len(parent))))
        if not (parent[key] and isinstance(parent[key], dict | list) and data.draw(st.integers(0, 5))):
            break
        parent = parent[key]
    action = data.draw(st.sampled_from(["replace", "replace", "remove", "rename"]))
    if action == "replace":
        parent[key] = data.draw(JSON)
    elif action == "remove" or isinstance(parent, list):
        del parent[key]
    else:
        parent[data.draw(st.sampled_from(WORDS))] = parent.pop(key)
    return document


def assert_orderly(source, **options):
    """`check` reports, and `convert` agrees with it: a sound output, or the same faults."""
    report = check(source, **options)
    text.checked(report), text.inspected(report), json.dumps(report.to_dict())
    with tempfile.TemporaryDirectory() as folder:
        if report.ok:
            convert(source, Path(folder) / "out", **options)
            assert check(Path(folder) / "out").ok
        else:
            with pytest.raises(CheckpointError):
                convert(source, Path(folder) / "out", **options)
            assert not any(Path(folder).iterdir())


@pytest.mark.parametrize(
    ("name", "file", "inside"),
    [
        ("wan_small_mixed", "config.json", None),
        ("wan_small_mixed", "config.json", "quantization_config"),
        ("flux_schnell", "config.json", None),
        ("wan_small_sharded", INDEX, None),
        ("wan22_nvfp4", "model_index.json", None),
    ],
)
def test_mutated_configs(editable, name, file, inside):
    source = editable(name)
    original = json.loads((source / file).read_text())

    @settings(seeded, max_examples=30)
    @given(st.data())
    def run(data):
        changed = original | {inside: mutate(data, original[inside])} if inside else mutate(data, original)
        (source / file).write_text(json.dumps(changed))
        assert_orderly(source)

    run()


@pytest.mark.parametrize("lone", [False, True])
def test_mutated_headers(editable, lone):
    source = editable("wan_small_swizzled")
    header, body = split_header(source / WEIGHTS)
    if lone:
        (source / "config.json").unlink()

    @seeded
    @given(st.data())
    def run(data):
        changed, kind = (
            copy.deepcopy(header),
            data.draw(st.sampled_from(["entry", "reshape", "metadata", "bytes"])),
        )
        if kind == "entry":
            changed = mutate(data, header)
        elif kind == "reshape":  # still a valid safetensors file
            entry = changed[data.draw(st.sampled_from([name for name in header if "." in name]))]
            size = entry["data_offsets"][1] - entry["data_offsets"][0]
            dtype, width = data.draw(
                st.sampled_from([("U8", 1), ("F8_E4M3", 1), ("F16", 2), ("I32", 4), ("F32", 4)])
            )
            entry |= {
                "dtype": dtype,
                "shape": data.draw(st.sampled_from([[size // width], [1, size // width, 1]])),
            }
        elif kind == "metadata":
            key = data.draw(st.sampled_from(["quantization_config", "_quantization_metadata"]))
            changed["__metadata__"][key] = json.dumps(mutate(data, json.loads(header["__metadata__"][key])))
        else:
            changed = bytearray(json.dumps(header).encode())
            changed[data.draw(st.integers(0, len(changed) - 1))] = data.draw(st.integers(0, 255))
            changed = bytes(changed)
        write_raw(source / WEIGHTS, changed, body)
        assert_orderly(source)

    run()


def test_mutated_configs_of_a_class_without_a_recipe(editable):
    source = editable("flux2_generic")
    original = load_config(source)
    settings_only = {key: value for key, value in original.items() if key != "quantization_config"}

    @settings(seeded, max_examples=30)
    @given(st.data())
    def run(data):
        changed = mutate(data, settings_only) | {"quantization_config": original["quantization_config"]}
        (source / "config.json").write_text(json.dumps(changed))
        assert_orderly(source)

    run()


def test_mutated_recipes(export, tmp_path):
    lines, recipe = (
        (resources.folder("recipes") / "wan.toml").read_text().splitlines(),
        tmp_path / "recipe.toml",
    )
    token = re.compile(r'"[^"]*"|\w+|\S')
    replacements = [
        "",
        '""',
        '"dim"',
        '"x.1.y"',
        "0",
        "-1",
        "1.0",
        "true",
        "[]",
        "{}",
        "nan",
        "1979-05-27",
        "[",
    ]

    @seeded
    @given(st.sampled_from([i for i, line in enumerate(lines) if line]), st.data())
    def run(index, data):
        start, end = data.draw(st.sampled_from([found.span() for found in token.finditer(lines[index])]))
        changed = lines[index][:start] + data.draw(st.sampled_from(replacements)) + lines[index][end:]
        recipe.write_text("\n".join([*lines[:index], changed, *lines[index + 1 :]]))
        assert_orderly(export("wan_small_nvfp4"), recipe=recipe)

    run()


@pytest.mark.parametrize(
    ("name", "examples"), [("wan_small_fp8attn", 150), ("flux2_generic", 50), ("version 1", 50)]
)
def test_mutated_descriptors_never_pass(converted, tmp_path, name, examples):
    version_1 = Path(__file__).resolve().parents[1] / "data" / "format-v1" / "wan"
    out = copy_of(version_1 if name == "version 1" else converted(name), tmp_path / "edited")
    config = load_config(out)
    original = config["quantization_config"]
    keys = ("model_class", "family", "architecture", "blocks", "groups", "layers", "attention", "checksums")
    descriptors = {key: original[key] for key in keys if original.get(key)}
    rest = {key: value for key, value in original.items() if key not in descriptors}
    expected = check(out).transformers[0].plan

    @settings(seeded, max_examples=examples)
    @given(st.data())
    def run(data):
        changed = mutate(data, descriptors)
        (out / "config.json").write_text(json.dumps(config | {"quantization_config": rest | changed}))
        report = check(out)
        text.inspected(report)
        assert not report.ok or (changed == descriptors and report.transformers[0].plan == expected)

    run()

import json
import threading

import pytest
from huggingface_hub import constants, hf_hub_download

from surgery.checkpoint.files.hub import resolve
from surgery.errors import CheckpointError
from tests.support.hub_server import Handler

WEIGHTS = "diffusion_pytorch_model.safetensors"
INDEX = {
    "_class_name": "WanPipeline",
    "boundary_ratio": 0.875,
    "transformer": ["diffusers", "WanTransformer3DModel"],
    "transformer_2": ["diffusers", "WanTransformer3DModel"],
    "vae": ["diffusers", "AutoencoderKLWan"],
    "tokenizer": ["transformers", "T5Tokenizer"],
    "image_encoder": [None, None],
}
NOTICES = {"README.md", "LICENSE.md"}
EXPERTS = {f"{part}/{name}" for part in ("transformer", "transformer_2") for name in ("config.json", WEIGHTS)}
OTHERS = {"vae/config.json", f"vae/{WEIGHTS}", "tokenizer/spiece.model"}
UNNEEDED = {
    "wan-single-file.safetensors",
    "assets/demo.mp4",
    "pipeline.py",
    "vae/custom.py",
    "vae/diffusion_pytorch_model.bin",
    "vae/diffusion_pytorch_model.fp16.safetensors",
    "vae/diffusion_pytorch_model.fp16-00001-of-00002.safetensors",
    "vae/diffusion_pytorch_model.safetensors.index.fp16.json",
    "image_encoder/model.safetensors",
}


def contents(*names):
    return {name: f"the bytes of {name}".encode() for name in names}


PIPELINE = contents(*NOTICES, *EXPERTS, *OTHERS, *UNNEEDED) | {"model_index.json": json.dumps(INDEX).encode()}


def test_a_pipeline_fetches_its_components_once_and_nothing_else(hub):
    commit = hub.publish("lab/wan", PIPELINE)
    found = resolve("lab/wan")
    assert (found.repo_id, found.revision, found.root) == ("lab/wan", commit, found.path)
    assert hub.fetched == {"model_index.json"} | NOTICES | EXPERTS | OTHERS
    assert all((found.path / name).read_bytes() == PIPELINE[name] for name in hub.fetched)
    assert resolve("lab/wan") == found
    assert len(hub.downloads) == len(hub.fetched)


def test_transformers_only(hub):
    hub.publish("lab/wan", PIPELINE)
    resolve("lab/wan", transformers_only=True)
    assert hub.fetched == {"model_index.json"} | NOTICES | EXPERTS


def test_a_controlnet_counts_among_the_transformers(hub):
    index = INDEX | {"controlnet": ["diffusers", "FluxControlNetModel"]}
    controlnet = contents("controlnet/config.json", f"controlnet/{WEIGHTS}")
    hub.publish("lab/wan", PIPELINE | controlnet | {"model_index.json": json.dumps(index).encode()})
    resolve("lab/wan", transformers_only=True)
    assert hub.fetched == {"model_index.json", *NOTICES, *EXPERTS, *controlnet}


@pytest.mark.parametrize(
    ("src", "subfolder"), [("lab/wan", "transformer_2"), ("lab/wan/transformer_2/", None)]
)
def test_a_subfolder(hub, src, subfolder):
    hub.publish("lab/wan", PIPELINE)
    found = resolve(src, subfolder=subfolder)
    assert found.path == found.root / "transformer_2"
    assert hub.fetched == NOTICES | {"transformer_2/config.json", f"transformer_2/{WEIGHTS}"}


def test_the_only_single_file_needs_no_name(hub):
    hub.publish("lab/one", contents("flux1.dev [é].safetensors", "sample.png"))
    assert resolve("lab/one").path.name == "flux1.dev [é].safetensors"
    assert hub.fetched == {"flux1.dev [é].safetensors"}


def test_one_of_several_single_files_must_be_named(hub):
    hub.publish("lab/many", contents("wan2.1.safetensors", "wan2.2.safetensors"))
    with pytest.raises(CheckpointError, match=r"lab/many/NAME.*'wan2.1.safetensors', 'wan2.2.safetensors'"):
        resolve("lab/many")
    assert resolve("lab/many/wan2.2.safetensors").path.is_file()
    assert hub.fetched == {"wan2.2.safetensors"}


def test_revisions(hub):
    old = hub.publish("lab/m", {WEIGHTS: b"old"})
    hub.publish("lab/m", {WEIGHTS: b"new"})
    hub.publish("lab/m", {WEIGHTS: b"proposed"}, branch="refs/pr/1")
    for revision, expected in ((None, b"new"), (old, b"old"), ("refs/pr/1", b"proposed")):
        assert (resolve("lab/m", revision=revision).path / WEIGHTS).read_bytes() == expected
    with pytest.raises(CheckpointError, match="lab/m has no branch, tag or commit 'v9'"):
        resolve("lab/m", revision="v9")


@pytest.mark.parametrize(
    ("access", "message"), [("gated", "is gated. Accept its terms"), ("private", "private")]
)
@pytest.mark.parametrize("how", ["argument", "environment"])
def test_a_restricted_repository_needs_the_token(hub, monkeypatch, access, message, how):
    hub.publish("lab/wan", PIPELINE, access=access)
    with pytest.raises(CheckpointError, match=f"{message}.*hf auth login"):
        resolve("lab/wan")
    if how == "environment":
        monkeypatch.setenv("HF_TOKEN", hub.TOKEN)
    found = resolve("lab/wan", token=hub.TOKEN if how == "argument" else None)
    assert (found.path / "vae" / WEIGHTS).is_file()


@pytest.mark.parametrize(("status", "message"), [(403, "refused the token"), (503, "HTTP 503")])
def test_other_refusals(hub, status, message):
    hub.status = status
    with pytest.raises(CheckpointError, match=message):
        resolve("lab/wan")


@pytest.mark.parametrize("how", ["argument", "environment"])
def test_offline_mode_sends_nothing(hub, monkeypatch, tmp_path, how):
    hub.publish("lab/wan", PIPELINE)
    options = dict(cache_dir=tmp_path / "elsewhere")
    online = resolve("lab/wan", transformers_only=True, **options)
    assert online.path.is_relative_to(tmp_path.resolve() / "elsewhere")
    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", how == "environment")
    options["local_files_only"] = how == "argument"
    assert resolve("lab/wan", transformers_only=True, **options) == online
    for src in ("lab/wan", "lab/other"):
        with pytest.raises(CheckpointError, match="Offline mode is on"):
            resolve(src, **options)
    assert hub.requests == []


def test_offline_mode_reads_a_cache_that_was_filled_file_by_file(hub):
    hub.publish("lab/one", contents("flux.safetensors"))
    path = hf_hub_download("lab/one", "flux.safetensors", endpoint=hub.url)
    assert resolve("lab/one", local_files_only=True).path.samefile(path)


def test_an_unreachable_hub_falls_back_on_the_cache(hub):
    hub.publish("lab/wan", PIPELINE)
    found = resolve("lab/wan")
    hub.stop()
    assert resolve("lab/wan") == found
    with pytest.raises(CheckpointError, match="the Hub cannot be reached"):
        resolve("lab/other")


def test_a_dropped_connection_goes_on_from_where_it_stopped(hub, monkeypatch):
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 256)
    data = bytes(range(256)) * 64
    hub.publish("lab/m", {WEIGHTS: data})
    hub.cuts[WEIGHTS] = 1
    assert (resolve("lab/m").path / WEIGHTS).read_bytes() == data
    assert hub.downloads == [(WEIGHTS, 0), (WEIGHTS, len(data) // 2)]


def test_a_failed_download_says_so_and_the_next_run_fetches_the_rest(hub):
    hub.publish("lab/wan", PIPELINE)
    hub.cuts[f"vae/{WEIGHTS}"] = 1000
    with pytest.raises(CheckpointError, match=r"download of lab/wan stopped.*again"):
        resolve("lab/wan")
    hub.cuts.clear()
    hub.downloads.clear()
    assert (resolve("lab/wan").path / "vae" / WEIGHTS).read_bytes() == PIPELINE[f"vae/{WEIGHTS}"]
    assert hub.fetched == {f"vae/{WEIGHTS}"}


@pytest.mark.parametrize(
    ("files", "src", "message"),
    [
        (contents("config.json", "diffusion_pytorch_model.bin"), "lab/m", "is a pickle"),
        (contents("model.pt"), "lab/m/model.pt", "not a safetensors file"),
        (contents("README.md"), "lab/m", "no safetensors file"),
        (PIPELINE, "lab/m/transformer_3", "'lab/m/transformer_3' on the Hub is not"),
        ({"model_index.json": b"{"}, "lab/m", "model_index.json' cannot be read"),
        ({"model_index.json": b"[" * 100_000}, "lab/m", "model_index.json' cannot be read"),
        ({"model_index.json": b" " * (2 << 20)}, "lab/m", "larger than"),
        ({}, "lab/absent", "the Hub has no lab/absent"),
    ],
)
def test_unusable_repositories(hub, files, src, message):
    hub.publish("lab/m", files)
    with pytest.raises(CheckpointError, match=message) as refusal:
        resolve(src)
    assert "\n" not in str(refusal.value)
    assert hub.fetched <= {"model_index.json"}


@pytest.mark.parametrize(
    "src", ["", "absent", "./lab/m", "../lab/m", "/no/such", "lab/m/../x", "lab/a--b", "x" * 5000]
)
def test_what_is_neither_path_nor_id_never_reaches_the_hub(hub, src):
    with pytest.raises(CheckpointError):
        resolve(src)
    assert hub.requests == []


def test_a_local_folder_wins(hub, tmp_path):
    hub.publish("lab/wan", PIPELINE)
    (tmp_path / "lab/wan/transformer").mkdir(parents=True)
    (tmp_path / "lab/wan/model_index.json").touch()
    found = resolve("lab/wan", subfolder="transformer")
    assert found.path.samefile("lab/wan/transformer") and found.root.samefile("lab/wan")
    assert found.repo_id is None and hub.requests == []
    for subfolder, message in (("vae", "does not exist"), ("../wan", "outside"), (str(tmp_path), "outside")):
        with pytest.raises(CheckpointError, match=message):
            resolve("lab/wan", subfolder=subfolder)


def test_a_path_into_the_cache_keeps_its_origin(hub):
    hub.publish("lab/wan", PIPELINE)
    found = resolve("lab/wan/transformer")
    assert resolve(found.path) == found


@pytest.fixture
def misbehave(monkeypatch):
    """`misbehave(body, when)` answers the requests that `when` picks with `body`, or never if it is None."""
    over, usual = threading.Event(), Handler.do_GET

    def install(body, when=lambda path: True):
        def answer(handler):
            if not when(handler.path):
                return usual(handler)
            return over.wait() if body is None else handler.reply(200, body=body)

        if body is None:
            monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.5)
        monkeypatch.setattr(Handler, "do_GET", answer)

    yield install
    over.set()


@pytest.mark.parametrize("body", [None, b"<html>Please log in</html>", b"{}", b"[1]"])
def test_a_stall_or_a_web_page_gives_the_cached_copy_or_a_plain_message(hub, misbehave, body):
    hub.publish("lab/wan", PIPELINE)
    found = resolve("lab/wan", transformers_only=True)
    misbehave(body)
    with pytest.warns(UserWarning, match="Using the cached lab/wan"):
        assert resolve("lab/wan", transformers_only=True) == found
    for src in ("lab/wan", "lab/other"):  # the cache has only part of the first
        with pytest.raises(CheckpointError, match=r"cannot be reached \((no answer|the answer is not)"):
            resolve(src)


@pytest.mark.parametrize("body", [None, b"<html>"])
def test_a_hub_that_fails_half_way_gives_a_plain_message(hub, misbehave, body):
    hub.publish("lab/wan", PIPELINE)
    misbehave(body, lambda path: any("/tree/" in earlier for earlier in hub.requests))
    with pytest.raises(CheckpointError, match="Run the same command again"):
        resolve("lab/wan")

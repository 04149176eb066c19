import pytest
from huggingface_hub import ModelCard

from surgery.checkpoint.files.notices import is_notice
from surgery.checkpoint.format.card import write_card

SOURCE = """\
---
license: other
license_name: "terms: {with} #marks"
license_link: LICENSE.md
extra_gated_prompt: Lisez les conditions d'usage, s'il vous plaît.
base_model: lab/original
library_name: something-else
---
# The source
"""


@pytest.fixture
def folders(tmp_path):
    for name in ("src", "out"):
        (tmp_path / name).mkdir()
    return tmp_path / "src", tmp_path / "out"


@pytest.mark.parametrize("encode", [str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")])
def test_the_terms_and_origin_are_kept(folders, encode):
    src, out = folders
    (src / "README.md").write_bytes(encode(SOURCE))
    (src / "LICENSE.md").write_bytes(b"terms")
    (out / "model_index.json").touch()
    write_card(src, out, repo_id="lab/wan", revision="c" * 40)
    card = ModelCard.load(out / "README.md")
    assert (card.data.license, card.data.license_name) == ("other", "terms: {with} #marks")
    assert card.data["extra_gated_prompt"].endswith("plaît.")
    assert (card.data.base_model, card.data.library_name) == ("lab/wan", "diffusers")
    assert "c" * 40 in card.text and "load_pipeline" in card.text
    assert (out / card.data.license_link).read_bytes() == b"terms"
    assert (out / "SOURCE_README.md").read_bytes() == encode(SOURCE)


def test_a_lone_file_inherits_nothing_from_its_neighbours(folders):
    src, out = folders
    (src / "README.md").write_text(SOURCE)
    (src / "wan.safetensors").touch()
    write_card(src / "wan.safetensors", out)
    card = ModelCard.load(out / "README.md")
    assert [path.name for path in out.iterdir()] == ["README.md"]
    assert card.data.license is None
    assert "no licence file" in card.text and "load_transformer" in card.text and str(src) not in card.text


@pytest.mark.parametrize(
    "header",
    [
        "license: [",
        "- a list",
        "license: !!bool x",
        "license: !!binary aGk=",
        "a: &a mit\nlicense: *a",
        "license: mit\n---x: [",
        "license: 2024-13-45",
        "license: " + "[" * 2000,
    ],
)
def test_broken_metadata_is_kept_but_not_inherited(folders, header):
    src, out = folders
    (src / "README.md").write_text(f"---\n{header}\n---\n")
    write_card(src, out)
    assert ModelCard.load(out / "README.md").data.license is None
    assert header in (out / "SOURCE_README.md").read_text()


def test_links_to_the_source_are_not_written_through(folders):
    src, out = folders
    (src / "README.md").write_text(SOURCE)
    (out / "README.md").hardlink_to(src / "README.md")
    write_card(src, out)
    assert (src / "README.md").read_text() == SOURCE


def test_which_files_are_notices():
    assert all(map(is_notice, ["LICENSE", "licence.txt", "LICENSE-2.0", "NOTICE", "USE_POLICY.md"]))
    assert not any(map(is_notice, ["license.py", "policy.safetensors", "config.json", "notice](x).md"]))


def test_text_from_the_source_stays_text(folders):
    src, out = folders
    (src / "README.md").write_text("---\nlicense: other\nlicense_link: javascript:alert(1)\n---\n")
    write_card(src, out, repo_id="lab/`x`\n# <b>", revision="c")
    card = ModelCard.load(out / "README.md")
    assert card.data.license == "other" and card.data.license_link is None
    assert "`lab/'x'\\n# <b>`" in card.text and "\n# <b>" not in card.text

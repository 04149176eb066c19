import pytest

from surgery.cuda import builds, disk_cache, nvrtc
from surgery.cuda.nvrtc import Compiled, Kernel
from surgery.cuda.parameters import INTEGER, structure


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SURGERY_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_an_entry_is_found_by_its_section_and_key(cache):
    disk_cache.write("kernels", ("a", 1), b"old")
    disk_cache.write("kernels", ("a", 1), b"new")
    assert disk_cache.read("kernels", ("a", 1)) == b"new"
    assert disk_cache.read("kernels", ("a", 2)) is None and disk_cache.read("gemm", ("a", 1)) is None
    assert len(list((cache / "kernels").iterdir())) == 1


@pytest.mark.parametrize(
    "damage",
    [lambda stored: b"", lambda stored: stored[:-1], lambda stored: stored[:-1] + b"?"],
    ids=["empty", "cut short", "changed"],
)
def test_a_damaged_entry_counts_as_missing(cache, damage):
    disk_cache.write("kernels", "key", b"content")
    (file,) = (cache / "kernels").iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert disk_cache.read("kernels", "key") is None


def test_an_entry_under_anothers_name_counts_as_missing(caplog):
    for key in "ab":
        disk_cache.write("kernels", key, key.encode())
    disk_cache.path("kernels", "a").replace(disk_cache.path("kernels", "b"))
    assert disk_cache.read("kernels", "b") is None and "is damaged" in caplog.text


def test_a_new_process_builds_again_what_is_damaged_or_stale(cache, monkeypatch):
    compiled = []
    monkeypatch.setattr(Kernel, "compile", lambda *_: compiled.append(0) or Compiled(b"cubin", "", ""))

    def in_a_new_process():
        monkeypatch.setattr(builds, "_builds", {})
        assert (
            Kernel("expand.cu", "expand", structure("Params", rows=INTEGER), threads=32).cubin(90) == b"cubin"
        )
        return len(compiled)

    assert [in_a_new_process(), in_a_new_process()] == [1, 1]
    (file,) = (cache / "kernels").iterdir()
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    assert [in_a_new_process(), in_a_new_process()] == [2, 2]
    monkeypatch.setattr(nvrtc, "_toolchain", lambda: "another compiler, or other sources")
    assert in_a_new_process() == 3
    monkeypatch.setattr(disk_cache, "write", lambda *_: pytest.fail("A full cache was written to."))
    assert in_a_new_process() == 3


def test_a_cache_that_cannot_be_written_is_only_a_warning(cache):
    cache.touch()
    with pytest.warns(UserWarning, match="set SURGERY_CACHE"):
        disk_cache.write("kernels", "key", b"content")
    assert disk_cache.read("kernels", "key") is None


def test_a_kernel_is_compiled_once_for_its_macros_fields_and_target(monkeypatch):
    made = []

    def compile(kernel, capability):
        made.append(kernel)
        return Compiled(bytes([len(made)]), "", "")

    def cubin(capability=90, field="rows", entry="expand", **macros):
        parameters = structure("Params", **{field: INTEGER})
        return Kernel("expand.cu", entry, parameters, threads=256, **macros).cubin(capability)

    monkeypatch.setattr(Kernel, "compile", compile)
    found = [cubin(), cubin(HALF=1), cubin(89), cubin(field="width"), cubin(entry="other"), cubin()]
    assert found == [b"\1", b"\2", b"\3", b"\4", b"\5", b"\1"]

import pytest

from surgery.cuda import disk_cache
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


def test_a_cache_that_cannot_be_written_is_only_a_warning(cache):
    cache.touch()
    with pytest.warns(UserWarning, match="set SURGERY_CACHE"):
        disk_cache.write("kernels", "key", b"content")
    assert disk_cache.read("kernels", "key") is None


def test_a_kernel_is_compiled_once_for_its_macros_fields_and_target(monkeypatch):
    builds = []

    def compile(kernel, capability):
        builds.append(kernel)
        return Compiled(bytes([len(builds)]), "", "")

    def cubin(capability=90, field="rows", entry="expand", **macros):
        parameters = structure("Params", **{field: INTEGER})
        return Kernel("expand.cu", entry, parameters, threads=256, **macros).cubin(capability)

    monkeypatch.setattr(Kernel, "compile", compile)
    found = [cubin(), cubin(HALF=1), cubin(89), cubin(field="width"), cubin(entry="other"), cubin()]
    assert found == [b"\1", b"\2", b"\3", b"\4", b"\5", b"\1"]

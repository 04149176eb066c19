import pytest
import torch

from surgery.cli import doctor
from surgery.engine.precision import resolve
from surgery.errors import KernelError, OptionError
from surgery.ops import expand, selftest, targets


def test_without_a_gpu_reports_versions_and_the_way_on(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("SURGERY_DISABLE_FUSION", "\x1b[2J")
    assert doctor.run([]) == 0
    text = capsys.readouterr().out
    assert torch.__version__.partition("+")[0] in text and 'device="cpu"' in text
    assert "SURGERY_DISABLE_FUSION" in text and "\x1b" not in text


def test_a_system_without_gpu_kernels_is_named(monkeypatch, capsys):
    monkeypatch.setattr(doctor, "_environment", lambda: None)
    monkeypatch.setattr("sys.platform", "win32")
    assert doctor.run([]) == 1
    assert "Linux, and on Windows through WSL2" in capsys.readouterr().out
    with pytest.raises(OptionError, match="WSL2"):
        resolve(torch.device("cuda"), torch.bfloat16, "auto")


def test_compiles_for_a_blackwell_without_one(capsys):
    assert doctor.run(["sm_120", "SM_120A"]) == 0
    text = capsys.readouterr().out
    assert text.count("kernels compile and fit") == 1 and "FP8 MMA, NVFP4 MMA, E2M1 conversion" in text


@pytest.mark.parametrize("arch", ["sm_75", "sm_80a", "blackwell", ""])
def test_unknown_target_names_the_choices(arch):
    with pytest.raises(OptionError, match="sm_90a, sm_100a"):
        doctor.run(["sm_90", arch])


def test_a_kernel_that_does_not_fit_fails_the_run(monkeypatch, capsys):
    kernel = next(expand.variants())
    monkeypatch.setattr(kernel, "shared_bytes", 100 * 1024)
    monkeypatch.setattr(
        targets, "jobs", lambda capability: [lambda: [targets.build_cuda(kernel, capability)]]
    )
    assert doctor.run(["sm_80"]) == 0
    assert doctor.run(["sm_89", "sm_80"]) == 1
    assert "needs 100 KB of shared memory; sm_89 has 99 KB" in capsys.readouterr().err


@pytest.mark.gpu
def test_self_tests_every_mode_of_this_gpu(monkeypatch, capsys):
    assert doctor.run([]) == 0
    text = capsys.readouterr().out
    assert torch.cuda.get_device_name() in text and text.count("self-test passed") >= 3

    def fail(*arguments):
        raise KernelError("planted")

    monkeypatch.setattr(selftest, "layers", fail)
    assert doctor.run([]) == 1
    assert "FAILED. planted" in capsys.readouterr().out

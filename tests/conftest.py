"""Fixtures for the whole suite. Nothing here imports ModelOpt until an export has to be made."""

import gc
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from surgery.cuda import driver
from surgery.errors import SurgeryError
from tests.support import other_builds

ROOT = Path(__file__).resolve().parents[1]
DATA = ROOT / "tests" / "data"
RUNNING = pytest.StashKey[pytest.Item]()
# How the package refuses FP8 on a GPU that has none.
NO_FP8 = re.compile("has no FP8 tensor cores|needs an Ada|this GPU runs 'bf16'|not activations='bf16'")


def pytest_addoption(parser):
    parser.addoption("--as-gpu", choices=["sm_80", "sm_89"], help="see tests/support/other_builds.py")
    parser.addoption("--triton-builds", type=Path, metavar="FOLDER", help="likewise")


def pytest_configure(config):
    # A mistyped path looks like a Hub id. Tests of the Hub lift this for their own server.
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    # Subprocesses run this checkout, from any folder and whether or not it is installed.
    path = [str(ROOT), str(ROOT / "tests/support/quick_start"), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, path))
    # Each test would have its kernels compiled for all other sizes. Those of the start-up lift this.
    os.environ.setdefault("SURGERY_COMPILE_THREADS", "0")
    if "SURGERY_CACHE" not in os.environ:
        os.environ["SURGERY_CACHE"] = cache = tempfile.mkdtemp(prefix="surgery-test-cache-")
        config.add_cleanup(lambda: shutil.rmtree(cache, ignore_errors=True))
    if folder := config.getoption("--triton-builds"):
        other_builds.take_triton_builds(folder)
    if target := config.getoption("--as-gpu"):
        # A folder's conftest.py is imported before this, if the command line names the folder.
        assert "tests.support.gpu" not in sys.modules, "a conftest.py has asked for the GPU too early"
        other_builds.run_as(int(target.removeprefix("sm_")))


def pytest_terminal_summary(terminalreporter, config):
    if (folder := config.getoption("--triton-builds")) and not hasattr(config, "workerinput"):
        terminalreporter.write_line(other_builds.tally(folder))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except SurgeryError as error:
        if item.get_closest_marker("gpu") and NO_FP8.search(str(error)) and driver.capability(0) < 89:
            pytest.skip("needs FP8")
        raise


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


def pytest_collection_finish():
    gc.freeze()  # every full collection would walk the libraries' objects again


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    item.config.stash[RUNNING] = item


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def sample():
    """A trained FLUX pipeline as ModelOpt exported it; see tests/data/README.md."""
    return DATA / "shapes-flux"


@pytest.fixture(scope="session")
def export(request, tmp_path_factory):
    """`export(name)` is the folder of a real ModelOpt export. Copy it before changing it.

    The folders in $SURGERY_TEST_CHECKPOINTS are searched first, then tests/data/exports.
    The others are made together, once per run, by tests/support/exports.py.
    """
    listed = os.environ.get("SURGERY_TEST_CHECKPOINTS", "").split(os.pathsep)
    folders = [Path(folder).resolve() for folder in listed if folder] + [DATA / "exports"]
    # Under xdist, the workers' folders have this run's folder as their parent.
    base = tmp_path_factory.getbasetemp()
    made = (base.parent if hasattr(request.config, "workerinput") else base) / "modelopt-exports"

    def find(name):
        for folder in folders:
            if (folder / name).is_dir():
                return folder / name
        if importlib.util.find_spec("modelopt") is None:
            reason = f"{name} is not in $SURGERY_TEST_CHECKPOINTS, and making it needs the `test` extra"
            if request.config.stash[RUNNING].get_closest_marker("gpu"):
                pytest.skip(reason)
            pytest.fail(reason)
        with FileLock(made.with_suffix(".lock")):
            if not (made / name).is_dir():
                # Its own process, because it patches ModelOpt. One start serves them all.
                command = [sys.executable, "-m", "tests.support.exports", made, "--unless-in", *folders]
                done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
                if not (made / name).is_dir():
                    pytest.fail(f"tests/support/exports.py did not make {name}:\n{done.stderr}")
        return made / name

    return find

import os
import socket
import subprocess
import sys

import pytest

from tests.conftest import ROOT


def torchrun(module, *arguments, cwd=ROOT, gpu=False):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", "-m", module, *map(str, arguments)]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    environment["CUDA_VISIBLE_DEVICES"] = visible if gpu else ""
    if sys.platform == "linux":
        environment["GLOO_SOCKET_IFNAME"] = "lo"
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-6000:]
    return done.stdout


def test_two_ulysses_ranks_agree_with_one(export):
    folders = [export(name) for name in ("wan_i2v", "wan_ti2v", "flux_nvfp4_fp8attn")]
    out = torchrun("tests.runtime.ranks", "cpu", *folders)
    assert out.count("agrees:") == 2 * len(folders) and out.count("sparse too:") == 2 * 6


@pytest.mark.gpu
def test_two_ulysses_ranks_on_one_gpu(export):
    out = torchrun("tests.runtime.ranks", "cuda", export("flux_nvfp4_fp8attn"), gpu=True)
    print(out)
    assert out.count("sparse too:") == 2 * 6

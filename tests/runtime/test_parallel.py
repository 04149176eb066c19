import os
import socket
import subprocess
import sys

from tests.conftest import ROOT


def torchrun(module, *arguments, cwd=ROOT):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", "-m", module, *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    if sys.platform == "linux":
        environment["GLOO_SOCKET_IFNAME"] = "lo"
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-6000:]
    return done.stdout


def test_two_ulysses_ranks_agree_with_one(export):
    folders = [export(name) for name in ("wan_i2v", "wan_ti2v", "flux_nvfp4_fp8attn")]
    assert torchrun("tests.runtime.ranks", *folders).count("agrees:") == 2 * len(folders)

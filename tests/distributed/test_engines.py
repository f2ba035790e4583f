"""DDP and FSDP2 on two local gloo processes give one process's gradients, from fused kernels."""

import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("lgatr")

ROOT = Path(__file__).parents[2]
ENGINES = ["ddp", "ddp, checkpointed", "fsdp", "fsdp, checkpointed", "fsdp, accelerated last"]

# Programs in a forward pass, and the tolerance. lgatr rounds the constants of its linear maps to float32.
MODELS = {"o3": (2, 1e-12), "lorentz": (2, 1e-12), "unused output": (1, 1e-12), "e3nn": (3, 1e-12), "lgatr": (2, 1e-6)}


def on_loopback():
    return os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("processes")
    command = [sys.executable, Path(__file__).with_name("worker.py"), folder]
    workers = [subprocess.Popen([*command, str(rank), *ENGINES], env=on_loopback()) for rank in range(2)]
    try:
        assert [worker.wait(timeout=300) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("model", MODELS)
def test_gradients_equal_one_processes(results, model, engine):
    programs, tolerance = MODELS[model]
    for result in (each[f"{model}, {engine}"] for each in results):
        assert result["error"] < tolerance
        assert result["backends"] == ["cpu"] * programs
        assert result["empty parameters"] or model in ("o3", "e3nn", "unused output")


def train(*options):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launcher = ["torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, "-m", *launcher, ROOT / "examples" / "top_tagger_ddp.py", "--epochs=1", *options]
    done = subprocess.run(command, env=on_loopback(), capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return [float(x) for x in re.search(r"AUC (\S+),.* (\d+) fused kernels", done.stdout).groups()]


@pytest.mark.parametrize(
    "options", [pytest.param((), id="ddp"), pytest.param(("--fsdp",), id="fsdp", marks=pytest.mark.exhaustive)]
)
def test_the_example_learns_under_torchrun(options):
    auc, kernels = train(*options)
    assert auc > 0.9
    assert kernels

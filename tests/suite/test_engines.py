"""For every layer, DDP and FSDP2 on two local processes give one process's gradients."""

import copy
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from tests.suite.support import CASES, build, every_case, on_rows, present, sample

pytestmark = pytest.mark.exhaustive


@pytest.fixture(scope="module")
def errors(tmp_path_factory):
    folder = tmp_path_factory.mktemp("processes")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command, root = [sys.executable, "-m", "tests.suite.test_engines", folder], Path(__file__).parents[2]
    workers = [subprocess.Popen([*command, rank], env=environment, cwd=root) for rank in "01"]
    try:
        assert [worker.wait(timeout=1200) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in "01"]


@every_case
def test_gradients_equal_one_processes(case, errors):
    if not any(weight.requires_grad for weight in case.build().parameters()):
        pytest.skip("It has no parameters.")
    assert max(error for each in errors for error in each[case.name]) < 1e-12


def gradients(module, inputs, share):
    for _ in range(2):  # An engine notices a missing gradient only at its next step.
        module.zero_grad()
        (sum(y.square().sum() for y in present(module(*inputs))) / share).backward()
    found = [weight.grad for weight in module.parameters() if weight.numel()]
    return torch.cat([(g.full_tensor() if hasattr(g, "full_tensor") else g).flatten() for g in found])


def main(folder, rank):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", Path(folder, "store").as_uri(), rank=rank, world_size=2)
    mesh, place, errors = init_device_mesh("cpu", (2,)), torch.empty(0), {}
    for case in CASES:
        module, inputs = build(case, place), sample(case, place, (6,))
        if any(weight.requires_grad for weight in module.parameters()):
            ddp = nn.parallel.DistributedDataParallel(copy.deepcopy(module))
            fsdp = fully_shard(copy.deepcopy(module), mesh=mesh)
            # A graph cannot be cut in two, so both processes take all of it.
            expected = gradients(module, inputs, 1 if case.is_graph else 2)
            half = inputs if case.is_graph else on_rows(case, lambda x: x[rank::2], inputs)
            differences = [gradients(model, half, 1) - expected for model in (ddp, fsdp)]
            errors[case.name] = [float(x.abs().max() / expected.abs().max()) for x in differences]
    Path(folder, f"{rank}.json").write_text(json.dumps(errors))
    dist.barrier()  # Neither process leaves while the other still reads from it.


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
    os._exit(0)  # Gloo's threads abort the process if they free a tensor while Python shuts down.

"""The time to the first training step in a fresh process, on an empty kernel cache and on a warm one."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from benchmarks import modes
from benchmarks.cases import Case, named
from benchmarks.report import Report, duration, section
from references.pages import ROOT, table
from references.timing import in_turns, timed

METHOD = """\
Each time is from a fresh process: the first forward and backward pass of a layer, with tracing and code generation.
*Construction* comes before that step and includes importing the layer's package. Importing PyTorch is not counted."""


def run(names: Sequence[str], rows: int, backend: str | None, report: Report) -> bool:
    records: list[dict[str, Any]] = []
    failed = []
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            try:
                empty, warm = (_in_fresh_process(name, rows, report.device, backend, folder) for _ in range(2))
            except subprocess.CalledProcessError as error:
                failed.append(f"{name}: {(error.stderr.strip() or str(error)).splitlines()[-1]}")
                continue
        print(f"{name}: {duration(empty['first'])} on an empty cache, {duration(warm['first'])} warm", flush=True)
        records.append({"case": name, "rows": rows, "empty": empty, "warm": warm})
        report.save(records)
    lines = [
        {
            "Case": f"`{record['case']}`",
            "Rows": f"{rows:,}",
            "Empty cache": duration(record["empty"]["first"]),
            "Warm cache": duration(record["warm"]["first"]),
            "Second step": duration(record["warm"]["second"]),
            "Construction": duration(record["warm"]["construction"]),
        }
        for record in records
    ]
    report.publish(METHOD, table(lines), section("Failures", failed))
    return not failed


def _in_fresh_process(name: str, rows: int, device: torch.device, backend: str | None, folder: str) -> dict[str, float]:
    environment = os.environ | {"EQUIFUSE_CACHE": folder, "TRITON_CACHE_DIR": os.path.join(folder, "triton")}
    environment |= {"EQUIFUSE_BACKEND": backend} if backend else {}
    arguments = [sys.executable, "-m", __name__, name, str(rows), str(device), str(torch.get_num_threads())]
    child = subprocess.run(arguments, cwd=ROOT, env=environment, capture_output=True, text=True, check=True)
    return json.loads(child.stdout.splitlines()[-1])


def _first_steps(name: str, rows: str, device: str, threads: str) -> dict[str, float]:
    torch.set_num_threads(int(threads))

    def construct() -> tuple[Case, nn.Module]:
        case = named(name)
        return case, case.build().to(device)

    (case, module), construction = timed(construct)
    inputs = case.inputs(int(rows), device=device)
    for x in inputs:
        if x is not None and x.is_floating_point():
            x.requires_grad_()

    def step() -> None:
        torch.stack([y.square().mean() for y in modes.outputs(module(*inputs))]).sum().backward()

    first, second = in_turns({"step": step}, rounds=2)["step"].samples
    return {"construction": construction, "first": first, "second": second}


if __name__ == "__main__":
    print(json.dumps(_first_steps(*sys.argv[1:])))

"""Builds the kernels of some layers for sm_90 with no GPU, through the back end's own launches.

``python -m tests.backends.triton_build glu@reference:float32:2`` prints a JSON line for each kernel of that layer and
its derivatives up to order 2. It needs a process of its own, without ``TRITON_INTERPRET``.
"""

import contextlib
import io
import json
import re
import sys
import tempfile
import time
from unittest import mock

import torch
import triton

import equifuse
from benchmarks.cases import named
from equifuse.backends import triton as backend
from equifuse.explanation import listening
from tests.backends import emulator
from tests.backends.random_programs import derivatives, random_tensors


def programs_of(name):
    case = named(name)
    with listening() as calls, equifuse.backend("torch"):
        case.build()(*case.inputs(1))
    return [call.program for call in calls]


def build(program, dtype, rows=3):
    """What ptxas reports for each kernel that this call is the first to need."""
    reports, launch = [], triton.JITFunction.run

    def build_only(function, *args, warmup, **options):
        start = time.process_time()
        with contextlib.redirect_stdout(io.StringIO()) as stream:
            kernel = launch(function, *args, warmup=True, **options)
        if log := stream.getvalue():
            reports.append(
                {
                    "kernel": kernel.name,
                    "seconds": round(time.process_time() - start, 1),
                    "registers": int(re.search(r"Used (\d+) registers", log)[1]),
                    "spilled": sum(map(int, re.findall(r"(\d+) bytes spill", log))),
                    "shared": kernel.metadata.shared,
                    "tf32": ".tf32" in kernel.asm["ptx"],
                    "atomics": bool(re.search(r"\b(atom|red)\.", kernel.asm["ptx"])),
                }
            )

    with mock.patch.object(triton.JITFunction, "run", build_only):
        backend.run(program, random_tensors(program, (rows,), 0, dtype))
    return reports


def main(*jobs):
    for name, precision, order in (job.split(":") for job in jobs):
        torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
        dtype = torch.float32 if precision == "tf32" else getattr(torch, precision)
        for program in programs_of(name):
            for i, derived in enumerate(derivatives(program, int(order))):
                for report in build(derived, dtype):
                    print(json.dumps({"layer": name, "precision": precision, "order": i, **report}), flush=True)


if __name__ == "__main__":
    emulator.install()
    triton.knobs.nvidia.dump_ptxas_log = True
    with tempfile.TemporaryDirectory() as triton.knobs.cache.dir:
        main(*sys.argv[1:])

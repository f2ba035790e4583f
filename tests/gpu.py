"""Runs the shared suite and the triton back end's tests on a GPU, and if they pass, the benchmark.

It needs torch, triton, e3nn, llvmlite and pytest. equifuse itself need not be installed.
"""

import argparse
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parent.parent
TESTS = ("tests/suite", "tests/backends/test_triton.py", "tests/backends/test_triton_launches.py")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.gpu", description=__doc__)
    # Building kernels takes most of the time, and each process holds about 1 GB of the GPU.
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 16), help="processes that share the tests")
    parser.add_argument("--pytest", type=shlex.split, default=[], metavar="OPTIONS", help="more options for pytest")
    parser.add_argument("--benchmark", type=shlex.split, default=[], metavar="OPTIONS", help="and for the benchmark")
    args = parser.parse_args()
    if args.jobs < 1:
        parser.error(f"--jobs must be at least 1, but got {args.jobs}.")
    os.chdir(ROOT)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))

    def test(share):
        options = ["--backends", "torch,triton", "--device", "cuda", "--share", f"{share}/{args.jobs}", *args.pytest]
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *TESTS, *options]
        done = subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, capture_output=True, text=True)
        print(f"Share {share + 1} of {args.jobs}:\n{done.stdout}{done.stderr}", flush=True)
        return done.returncode

    with ThreadPoolExecutor(args.jobs) as pool:
        if set(pool.map(test, range(args.jobs))) - {5} != {0}:  # 5: a share with no tests.
            return "The tests did not pass, so the benchmark was not run."
    options = ["--device", "cuda", "--backend", "triton", *args.benchmark]
    return subprocess.call([sys.executable, "-m", "benchmarks", "headline", *options])


if __name__ == "__main__":
    sys.exit(main())

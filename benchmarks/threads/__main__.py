"""``python -m benchmarks.threads``"""

import os
import sys

if __name__ == "__main__":
    # Set before PyTorch is imported. A thread that spins while it waits would count the wait as work.
    os.environ.update(OMP_WAIT_POLICY="PASSIVE", GOMP_SPINCOUNT="0", OPENBLAS_NUM_THREADS="1")

    from benchmarks.threads.projection import main

    main(sys.argv[1:])

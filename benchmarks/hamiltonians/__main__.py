"""``python -m benchmarks.hamiltonians``"""

import os
import sys
from pathlib import Path

if __name__ == "__main__":
    # Set before PyTorch is imported, as for `python -m benchmarks`.
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(Path(__file__).parents[2] / "build" / "inductor"))

    from benchmarks.hamiltonians.races import main

    main(sys.argv[1:])

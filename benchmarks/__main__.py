"""``python -m benchmarks``"""

import os
import sys
import warnings
from pathlib import Path

if __name__ == "__main__":
    # Set before PyTorch is imported. Inductor's own default is a temporary folder, and its compiles take minutes.
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(Path(__file__).parent.parent / "build" / "inductor"))
    warnings.filterwarnings("ignore", "Dynamo detected a call to a `functools.lru_cache`")  # lgatr's constant tables.

    from benchmarks.cli import main

    sys.exit(main(sys.argv[1:]))

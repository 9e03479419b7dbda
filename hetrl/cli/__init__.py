"""The `hetrl` command. Each command imports what it needs when it runs, so that the others start quickly."""

import atexit
import gc
import os
import sys

_INTERRUPTED = 130


def main() -> None:
    # A search fills its caches with small tuples, which the collector would go through again and again.
    gc.set_threshold(100_000)
    # The products here are small, and on a busy machine BLAS's threads spin for seconds past a time limit.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    atexit.register(gc.freeze)
    try:
        from hetrl.cli.app import run

        run(sys.argv[1:])
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)

"""Every Python that the tests start runs this first, and collects garbage as the `hetrl` command does.

By default a third of the time that it takes to import PyTorch or verl, and to exit, goes to the collector.
"""

import atexit
import gc
import os
import time
from pathlib import Path

gc.set_threshold(100_000)
atexit.register(gc.freeze)


def fsync(descriptor, real=os.fsync):
    """Halts in the middle of a checkpoint, where a test has asked for that beside the run's folder."""
    path = Path(f"/proc/self/fd/{descriptor}").resolve()
    for folder in path.parents if path.suffix == ".safetensors" else ():
        if (folder / "halt-at-fsync").exists():
            (folder / "halt-at-fsync").unlink(missing_ok=True)
            (folder / "in-checkpoint").unlink(missing_ok=True)
            time.sleep(600)
    real(descriptor)


os.fsync = fsync

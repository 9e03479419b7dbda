"""Every Python that the tests start runs this first, and collects garbage as the `hetrl` command does.

By default a third of the time that it takes to import PyTorch or verl, and to exit, goes to the collector.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)

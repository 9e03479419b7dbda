"""The cores that this process may use."""

import os


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def threads_each(cpus_each: int, cores: int, processes: int) -> int:
    """For `processes` on one computer, to each of which Ray has given `cpus_each`."""
    return max(1, min(cpus_each, cores // processes))

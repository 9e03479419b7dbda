"""CPU quotas, through either version of cgroups."""

import errno
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_V1, _V2 = Path("/sys/fs/cgroup/cpu"), Path("/sys/fs/cgroup")
_PREFIX = "hetrl-testbed-"
# The default, 100 ms, would make a node that runs at full speed and then stops, not a slow one.
_PERIOD_US = 10_000


@contextmanager
def group() -> Iterator[Path]:
    """A parent for the nodes' own. It first clears away those of testbeds that were killed."""
    root = _V1 if (_V1 / "cpu.cfs_quota_us").exists() else _V2
    for stale in root.glob(f"{_PREFIX}*"):
        if not Path("/proc", stale.name.removeprefix(_PREFIX)).exists():
            _remove(stale, tries=1)
    (own := root / f"{_PREFIX}{os.getpid()}").mkdir()
    try:
        # With the greatest weight, the nodes get their quotas whatever else is running.
        if root == _V2:
            (own / "cgroup.subtree_control").write_text("+cpu")
            (own / "cpu.weight").write_text("10000")
        else:
            (own / "cpu.shares").write_text("262144")
        yield own
    finally:
        _remove(own, tries=100)


def confine(cgroup: Path, pid: int) -> None:
    cgroup.mkdir(exist_ok=True)
    (cgroup / "cgroup.procs").write_text(str(pid))


def limit(cgroup: Path, cores: float | None) -> None:
    quota = None if cores is None else round(cores * _PERIOD_US)
    if (cgroup / "cpu.max").exists():
        (cgroup / "cpu.max").write_text(f"{quota or 'max'} {_PERIOD_US}")
    else:
        (cgroup / "cpu.cfs_period_us").write_text(str(_PERIOD_US))
        (cgroup / "cpu.cfs_quota_us").write_text(str(quota or -1))


def _remove(cgroup: Path, tries: int) -> None:
    """A cgroup is busy until its last process has gone."""
    for _ in range(tries):
        try:
            for folder in (*filter(Path.is_dir, cgroup.iterdir()), cgroup):
                folder.rmdir()
        except OSError as error:
            if error.errno == errno.EBUSY:
                time.sleep(0.1)
                continue
        return

import os
import shutil
from pathlib import Path

import pytest

from tests.isolation import passed_in_isolation


@pytest.mark.long
def test_exports_train_under_a_real_slurm(tmp_path):
    if os.geteuid() or not all(map(shutil.which, ("ip", "munged", "slurmctld", "slurmd", "sbatch"))):
        pytest.skip("it needs root, and Debian's iproute2, munge, slurmctld, slurmd and slurm-client")
    assert passed_in_isolation(Path(__file__).with_name("on_real_slurm.py"), tmp_path) == 2

import subprocess
import sys
from pathlib import Path

from hetrl.spec.load import load_cluster
from hetrl.spec.workload import TASKS


def test_the_check_for_a_gpu_runs_on_a_cpu_too(tmp_path):
    command = [
        sys.executable,
        Path(__file__).parents[2] / "profiles/gpu_check.py",
        "-o",
        tmp_path / "profile.json",
    ]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    starts = [line.partition(" ")[0] for line in done.stdout.splitlines()]
    assert starts.count("ok") == 4
    assert set(TASKS) - set(starts) <= {"rollout"}
    assert load_cluster(tmp_path / "profile.json").profile.readings

"""Run by test_real_slurm.py, in a network namespace of its own: Slurm with two nodes on loopback."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import hetrl
from hetrl.exporter import exported
from tests.api.serving import TRAINABLE, until
from tests.cases import replica, task
from tests.isolation import raise_loopback

CONFIGURATION = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
AuthInfo=socket={home}/munge
StateSaveLocation={home}
SlurmdSpoolDir={home}/%n
SlurmctldPidFile={home}/controller.pid
SlurmdPidFile={home}/%n.pid
ProctrackType=proctrack/linuxproc
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SchedulerParameters=bf_interval=1
GresTypes=gpu
SelectType=select/cons_tres
SlurmdParameters=config_overrides
NodeName=n1 NodeHostname=localhost NodeAddr=127.0.0.1 Port=17001 CPUs=2 RealMemory=4000 Gres=gpu:h100:1
NodeName=n2 NodeHostname=localhost NodeAddr=127.0.0.1 Port=17002 CPUs=2 RealMemory=4000 Gres=gpu:l4:1
PartitionName=all Nodes=ALL Default=YES
"""
GPUS = """
NodeName=n1 Name=gpu Type=h100 File=/dev/zero
NodeName=n2 Name=gpu Type=l4 File=/dev/full
"""
# A Ray that is kept to loopback refuses a second node, and two on one machine must not share ports.
PYTHON = """#!{python}
import os, sys, types
if sys.argv[1:3] != ["-m", "ray.scripts.scripts"] or "--head" in sys.argv:
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
from ray.scripts import scripts
scripts.ray_constants = types.SimpleNamespace(**vars(scripts.ray_constants) | dict(ENABLE_RAY_CLUSTER=True))
scripts.cli([*sys.argv[3:], "--min-worker-port=20000", "--max-worker-port=20999"])
"""


@pytest.fixture(scope="module")
def slurm():
    """The variables of its users."""
    raise_loopback()
    socket.sethostname("localhost")
    # Or glibc would take it that there is no IPv4, and resolve nothing for Slurm.
    subprocess.run(["ip", "address", "add", "127.0.0.2/8", "dev", "lo"], check=True)
    with tempfile.TemporaryDirectory(prefix="hs", dir="/tmp", ignore_cleanup_errors=True) as home:
        Path(home).chmod(0o755)
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        Path(home, "slurm.conf").write_text(CONFIGURATION.format(home=home))
        Path(home, "gres.conf").write_text(GPUS)
        Path(home, "key").write_bytes(os.urandom(64))
        Path(home, "key").chmod(0o600)
        own = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        variables = own | {"HOME": home, "RAY_TMPDIR": home, "SLURM_CONF": f"{home}/slurm.conf"}
        files = [f"--{name}-file={home}/{name}" for name in ("key", "pid", "log", "seed")]
        subprocess.run(["munged", "--force", f"--socket={home}/munge", *files], check=True)
        commands = ["slurmctld", "-D"], ["slurmd", "-D", "-N", "n1"], ["slurmd", "-D", "-N", "n2"]
        daemons = [subprocess.Popen(command, env=variables) for command in commands]
        idle = ["sinfo", "--noheader", "--states=idle", "--responding", "--format=%D"]
        until(lambda: subprocess.run(idle, env=variables, capture_output=True).stdout.strip() == b"2", 40)
        yield variables
        for daemon in daemons:
            daemon.kill()
            daemon.wait()


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_batch_script_trains_to_the_end(slurm, tmp_path, nodes):
    cluster = {"nodes": [{"name": gpu.lower(), "gpu": gpu, "gpus": 1} for gpu in ("H100-SXM", "L4")]}
    first, last = (f"{cluster['nodes'][place]['name']}:0" for place in (0, nodes - 1))
    job = TRAINABLE["workload"] | {"prompts_per_step": 2, "responses_per_prompt": 4, "reference": "none"}
    job |= {"old_logprobs": "rollout"}
    layers = job["actor"]["num_hidden_layers"]
    tasks = {
        "actor_train": task(replica(8, first, layers=layers)),
        "rollout": task(replica(8, last, layers=layers)),
    }
    plan = hetrl.evaluate({"cluster": cluster, "workload": job, "tasks": tasks})
    (tmp_path / "job.sh").write_text(script := exported(plan, "torch", "slurm", "tiny", ()).text + "\n")
    assert ("#SBATCH hetjob" in script) == (nodes == 2)
    (python := tmp_path / "python").write_text(PYTHON.format(python=sys.executable))
    python.chmod(0o755)

    variables = slurm | {"PYTHON": str(python) if nodes == 2 else sys.executable}
    ended = subprocess.run(
        ["sbatch", "--wait", "job.sh", "--steps", "2"], cwd=tmp_path, env=variables, timeout=240
    )
    assert ended.returncode == 0, "".join(log.read_text() for log in tmp_path.glob("*.out"))
    run = tmp_path / "runs" / "hetrl-tiny"
    assert [json.loads(line)["step"] for line in (run / "metrics.jsonl").read_text().splitlines()] == [1, 2]
    assert (run / "model" / "config.json").exists()

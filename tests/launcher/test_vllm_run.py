"""`hetrl apply` with real vLLM, from start to finish."""

import json
import subprocess
import time
from statistics import fmean

import psutil
import pytest
import yaml

from hetrl.catalog.example import WORKLOAD
from tests.cases import cluster, task
from tests.tiny_runs import replica, typed_plan
from tests.verl.real import PYTHON, needs_vllm, variables

pytestmark = [pytest.mark.long, *needs_vllm]


def test_the_reward_rises_through_a_resume_and_the_loss_of_a_rollout_node(tmp_path):
    job = yaml.safe_load(WORKLOAD.with_name("example-run-workload.yaml").read_text())
    job["actor"]["head_dim"], job["training"]["checkpoint_every"] = 32, 5
    shares = {"a:0 a:1=2": 64, "b:0=1 | b:1=1": 48, "c:0=2": 16}
    rollout = task(*(replica(count, stages, micro_batch=count) for stages, count in shares.items()))
    nodes, others = cluster(("a", 2), ("b", 2), ("c", 1)), task(replica(128, "a:0=2", micro_batch=128))
    typed_plan(job | {"reference": "none"}, nodes, rollout=rollout, others=others).save(
        tmp_path / "plan.json"
    )
    command = [PYTHON, "-m", "hetrl", "apply", "plan.json", "--local", "-o", "run", "--steps"]
    options = {"cwd": tmp_path, "env": variables(), "text": True, "stderr": subprocess.PIPE}

    first = subprocess.run([*command, "10"], **options, check=False)
    assert (first.returncode, "Starting vLLM" in first.stderr) == (0, True), first.stderr
    with subprocess.Popen([*command, "60"], **options) as child:
        while not (tmp_path / "run/checkpoints/step-000015").exists() and child.poll() is None:
            time.sleep(0.1)
        started = psutil.Process(child.pid).children(recursive=True)
        (raylet,) = (own for own in started if own.name() == "raylet" and '"b"' in str(own.cmdline()))
        raylet.kill()
        errors = child.communicate()[1]
    assert child.returncode == 0, errors
    assert (
        errors.index("Resuming after step 10")
        < errors.index("again without b")
        < errors.rindex("Starting vLLM")
    )
    assert not [own for own in psutil.wait_procs(started, 30)[1] if own.status() != psutil.STATUS_ZOMBIE]

    lines = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines] == [*range(1, 61)]
    rewards = [line["reward"] for line in lines]
    assert fmean(rewards[:3]) < 0.15
    assert fmean(rewards[-3:]) > 0.5

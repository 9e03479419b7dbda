"""Plans as jobs for Slurm and KubeRay. test_real_slurm.py runs one."""

import base64
import gzip
import json
import os
import socket
import subprocess
from pathlib import Path

import jsonschema_rs
import pytest
import yaml

import hetrl
from hetrl.exporter import exported, read_choices
from hetrl.nodes.matching import label_for
from hetrl.spec.load import load_plan
from tests.api.serving import PRICED, QUICK
from tests.cases import link, replica, task, workload

HOSTILE = "$(touch owned) `touch owned` '\" #SBATCH {{x}} @plan; é"
# Stand-ins for Slurm's commands and for Python, which write down their arguments.
STUBS = {
    "scontrol": 'if [ "$2" = node ]; then echo NodeAddr=127.0.0.1; else tr , "\\n" <<< "$3"; fi',
    "srun": 'echo "$*" >> started',
    "python3": """if [ "$1" = -c ]; then echo secret; exit; fi
while [ "$(wc -l < started)" != 3 ]; do sleep 0.05; done
ls "${4%/*}" > beside; cp "$4" applied.json; echo "$RAY_AUTH_MODE $RAY_AUTH_TOKEN $*" > applied""",
}


def typed_plan(slow="l4", region="far", engine="torch"):
    nodes = [
        {"name": "h100", "gpu": "H100-SXM", "gpus": 2, "region": "home"},
        {"name": slow, "count": 2, "gpu": "L4", "gpus": 1, "region": region},
        {"name": "idle", "gpu": "A10", "gpus": 1, "region": "home"},
    ]
    job = workload(actor="Qwen/Qwen3-0.6B", engine=engine, mode="async", training={"data": HOSTILE})
    rollout = task(*(replica(128, "x", layers=28) for _ in range(2)))
    for number, own in enumerate(rollout["replicas"]):
        own["stages"][0]["gpus"] = [f"{slow}-{number}:0"]
    tasks = {
        "rollout": rollout,
        "actor_train": task(*(replica(128, f"h100:{n}", layers=28) for n in range(2))),
    }
    cluster = {"nodes": nodes, "links": [link("home", region, 10)]}
    return hetrl.evaluate({"cluster": cluster, "workload": job, "tasks": tasks})


def job_for(plan, launcher, stem="plan"):
    return exported(plan, *read_choices(plan, None, launcher), stem, ()).text


@pytest.mark.parametrize("engine", ["torch", "verl-fsdp"])
def test_slurm_is_asked_for_each_kind_of_node_that_the_plan_uses(engine):
    lines = [
        line for line in job_for(typed_plan(engine=engine), "slurm").split("\n") if line.startswith("#SBATCH")
    ]
    whole = "--ntasks-per-node=1 --exclusive --mem=0 --no-kill"
    assert [line.removeprefix("#SBATCH ") for line in lines] == [
        *("--job-name=hetrl-plan", f"--nodes=1 {whole}", "--gres=gpu:h100:2"),
        *("hetjob", f"--nodes=2 {whole}", "--gres=gpu:l4:1"),
    ]


def test_the_batch_script_labels_its_nodes_and_keeps_hostile_names_as_text(tmp_path, mock_port):
    plan = typed_plan(HOSTILE, HOSTILE)
    (tmp_path / "job.sh").write_text(job_for(plan, "slurm", HOSTILE) + "\n")
    (tmp_path / "started").touch()
    for name, body in STUBS.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {
        "SLURMD_NODENAME": "n1",
        "SLURM_JOB_NODELIST_HET_GROUP_0": "n1",
        "SLURM_JOB_NODELIST_HET_GROUP_1": "n2,n3",
    }
    variables = slurm | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "RAY_PORT": str(mock_port)}
    subprocess.run(["bash", "job.sh", "--steps", "3"], cwd=tmp_path, env=variables, check=True, timeout=60)

    started = sorted((tmp_path / "started").read_text().splitlines())
    names = ["h100", f"{HOSTILE}-0", f"{HOSTILE}-1"]
    assert [line.rpartition("hetrl/node=")[2] for line in started] == list(map(label_for, names))
    assert ["--head" in line for line in started] == [True, False, False]
    assert (applied := (tmp_path / "applied").read_text().split())[:2] == ["token", "secret"]
    assert applied[-2:] == ["--steps", "3"]
    carried = load_plan(tmp_path / "applied.json")
    assert (carried.cluster, carried.workload, carried.tasks) == (plan.cluster, plan.workload, plan.tasks)
    assert (tmp_path / "beside").read_text() == "plan.json\n"
    assert not (tmp_path / "owned").exists()


@pytest.fixture
def mock_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]


@pytest.mark.parametrize("engine", ["torch", "verl-fsdp"])
def test_a_ray_job_has_a_group_for_each_kind_and_keeps_hostile_names_as_text(engine, tmp_path):
    plan = typed_plan(HOSTILE, HOSTILE, engine)
    job, config = yaml.safe_load_all(job_for(plan, "kuberay", HOSTILE))
    cluster = job["spec"]["rayClusterSpec"]
    assert (job["metadata"]["name"], cluster["authOptions"]) == (
        config["metadata"]["name"],
        {"mode": "token"},
    )
    assert "touch owned" not in json.dumps(job)
    assert (
        load_plan(json.loads(gzip.decompress(base64.b64decode(config["binaryData"]["plan.json.gz"])))).tasks
        == plan.tasks
    )

    labels = []
    for group in cluster["workerGroupSpecs"]:
        [container] = group["template"]["spec"]["containers"]
        assert container["resources"]["limits"] == {
            "nvidia.com/gpu": int(group["rayStartParams"]["num-gpus"])
        }
        for index in range(group["replicas"]):  # KubeRay puts each parameter in a shell's command as it is
            variables = {
                "HETRL_NODES": container["env"][0]["value"],
                "HETRL_INDEX": str(index),
                "PATH": os.defpath,
            }
            command = ["bash", "-c", f"echo {group['rayStartParams']['labels']}"]
            labels += subprocess.check_output(command, env=variables, text=True, cwd=tmp_path).split()
    assert labels == [f"hetrl/node={label_for(name)}" for name in ("h100", f"{HOSTILE}-0", f"{HOSTILE}-1")]


def closed(schema):
    """Kubernetes drops a key that it does not know, so here that is a fault."""
    if not isinstance(schema, dict):
        return list(map(closed, schema)) if isinstance(schema, list) else schema
    strict = (
        {"additionalProperties": False} if schema.get("type") == "object" and "properties" in schema else {}
    )
    return strict | {key: closed(value) for key, value in schema.items()}


@pytest.mark.skipif(
    "RAYJOB_CRD" not in os.environ, reason="RAYJOB_CRD names no ray.io_rayjobs.yaml of KubeRay"
)
@pytest.mark.parametrize("engine", ["torch", "verl-fsdp"])
def test_a_ray_job_keeps_to_kuberays_schema(engine):
    versions = yaml.load(Path(os.environ["RAYJOB_CRD"]).read_text(), yaml.CSafeLoader)["spec"]["versions"]
    [schema] = (closed(own["schema"]["openAPIV3Schema"]) for own in versions if own["name"] == "v1")
    job, _ = yaml.safe_load_all(job_for(typed_plan(HOSTILE, HOSTILE, engine), "kuberay", HOSTILE))
    jsonschema_rs.validate(schema, job)
    job["spec"]["rayClusterSpec"]["authOption"] = {}
    assert not jsonschema_rs.is_valid(schema, job)


@pytest.mark.parametrize(
    ("engine", "target", "launcher", "field"),
    [
        ("torch", None, "shell", "launcher"),
        ("verl-fsdp", "torch", "slurm", "to"),
        ("torch", None, "pbs", "launcher"),
    ],
)
def test_a_choice_that_cannot_be_is_refused(engine, target, launcher, field):
    with pytest.raises(hetrl.InputError) as refused:
        read_choices(typed_plan(engine=engine), target, launcher)
    assert refused.value.field == field


def test_a_job_keeps_the_objective_so_that_a_cheap_plan_stays_cheap():
    plan = hetrl.plan(PRICED, QUICK["workload"], objective="cost", evaluations=5)
    carried = job_for(plan, "slurm").partition("END_OF_PLAN'\n")[2].partition("\n")[0]
    assert hetrl.evaluate(json.loads(carried)).search.objective == "cost"

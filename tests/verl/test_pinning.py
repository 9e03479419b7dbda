"""What of the pinning needs no real verl."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from hetrl.errors import RunError
from hetrl.nodes.matching import LABEL, LiveNode
from hetrl.verl.hook import pinning_variables
from hetrl.verl.placement import Group
from hetrl.verl.resource_pools import PoolAssigner, queue_hosts

PLACEMENT = {
    "trainer": (Group("a", (0, 1)), Group("b", (0, 1))),
    "rollout": (Group("c", (0, 1, 2, 3)), Group("d", (4, 5))),
}
VARIABLES = pinning_variables(PLACEMENT)
LOAD = """
import json, sys
from unittest import mock
for name in ("exceptions", "util.placement_group", "util.scheduling_strategies"):
    sys.modules[f"ray.{name}"] = mock.Mock()
sys.modules["ray"] = ray = mock.Mock(init=lambda runtime_env: print(json.dumps(runtime_env["env_vars"])))
sys.modules["verl"] = mock.Mock(__version__="0.9.1")
sys.modules["verl.single_controller.ray"] = mock.Mock(base=mock.Mock(Worker=type("Worker", (), {})))
import hetrl.launcher.verl_main, hetrl.verl.pinning
ray.init(runtime_env={"env_vars": {"THEIRS": "1"}})
"""


def load(variables):
    """With -S, no installed package can be imported."""
    command, root = [sys.executable, "-S", "-c", LOAD], Path(__file__).parents[2]
    return subprocess.run(command, cwd=root, env=variables, capture_output=True, text=True)


def test_it_needs_no_package_but_ray_and_verl_and_passes_itself_on():
    done = load(VARIABLES)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == VARIABLES | {"THEIRS": "1"}


def test_it_does_not_repeat_what_a_submitted_job_has():
    job = json.dumps({"runtime_env": {"env_vars": VARIABLES}})
    assert json.loads(load(VARIABLES | {"RAY_JOB_CONFIG_JSON_ENV_VAR": job}).stdout) == {"THEIRS": "1"}


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({}, "HETRL_PLACEMENT: is not set, so verl would run unpinned"),
        ({"HETRL_PLACEMENT": "a:0"}, "HETRL_PLACEMENT: is not a whole placement"),
        (VARIABLES | {"HETRL_WAIT_SECONDS": "nan"}, "HETRL_WAIT_SECONDS: expected a number of seconds"),
    ],
)
def test_a_missing_or_wrong_variable_stops_it(variables, words):
    done = load(variables)
    assert done.returncode
    assert words in done.stderr


def test_the_queue_takes_the_cpus_that_the_trainers_nodes_can_spare_and_then_the_nearest():
    free = {"head": 0, "far": 9, "a": 6 + 3, "b": 6 + 1, "c": 8 + 1, "d": 4}
    nodes = [LiveNode(name, "", "", {LABEL: name}, 8, 8, cpus) for name, cpus in free.items()]
    assert [host.id for host in queue_hosts(PLACEMENT, nodes, 6)] == ["a", "b", "a", "a", "c", "far"]
    with pytest.raises(RunError, match="needs 15 CPUs beside those of the pools, and Ray has 14 free"):
        queue_hosts(PLACEMENT, nodes, 15)


def test_replicas_take_the_rollout_gpus_in_turn_until_none_is_left():
    assigner = PoolAssigner(PLACEMENT)
    assert assigner.assign("rollout_pool_0", [2]) == [Group("c", (0, 1))]
    assert assigner.assign("rollout_pool_1", [2, 2]) == [Group("c", (2, 3)), Group("d", (4, 5))]
    with pytest.raises(RunError, match="rollout_pool_2 as 1 x 2 GPUs, and the placement has no GPU left"):
        assigner.assign("rollout_pool_2", [2])


@pytest.mark.parametrize(
    ("name", "sizes", "words"),
    [
        ("global_pool", [4], "global_pool as 1 x 4 GPUs, and the placement has 2 x 2 GPUs"),
        ("rollout_pool_0", [6], "as 1 x 6 GPUs, and the placement has 1 x 4 GPUs and 1 x 2 GPUs"),
        ("reward_pool", [2], "reward_pool, and the placement has no such pool"),
        ("rollout_pool_teacher_0", [2], "the placement has no such pool"),
    ],
)
def test_a_pool_that_was_not_planned_so_is_refused(name, sizes, words):
    with pytest.raises(RunError, match=words):
        PoolAssigner(PLACEMENT).assign(name, sizes)

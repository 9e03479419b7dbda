"""verl's real pools and workers, pinned through its hook, on a Ray with uneven nodes and declared GPUs."""

import json

import pytest

from hetrl.verl.hook import MODULE, pinning_variables
from hetrl.verl.placement import Group
from tests.verl.real import answer, needs_verl, ray_for_verl, run

pytestmark = needs_verl

NODES = [("big", 4, 12), ("odd", 3, 9), ("pair", 3, 6)]
ADDRESSES = {"big": "10.0.0.9", "odd": "10.0.0.10", "pair": "10.0.0.11"}
PLACEMENT = {
    "trainer": (Group("big", (2, 3)), Group("odd", (0, 1)), Group("big", (1, 0))),
    "rollout": (Group("pair", (0, 1, 2)),),
    "reward": (Group("odd", (2,)),),
}
MAKE_POOL = """
import ray
from verl.single_controller.ray import ResourcePoolManager
ray.init()
ResourcePoolManager({"global_pool": [3]}, {}).create_resource_pool()
"""


@pytest.fixture(scope="module")
def address():
    with ray_for_verl(NODES) as started:
        yield started


@pytest.fixture(scope="module")
def pools(address, tmp_path_factory):
    """Of a job whose shell alone has the variables."""
    folder, addresses = tmp_path_factory.mktemp("pools"), json.dumps(ADDRESSES)
    return answer("pools.py", folder, addresses, RAY_ADDRESS=address, **pinning_variables(PLACEMENT))


def test_a_shortage_times_out_with_each_node_and_what_it_lacks(address):
    short = {
        "trainer": (Group("pair", (0, 1, 2)),),
        "rollout": (Group("odd", (0, 1, 2, 3)), Group("absent", (0,))),
    }
    done = run("-c", MAKE_POOL, RAY_ADDRESS=address, HETRL_WAIT_SECONDS="1", **pinning_variables(short))
    assert done.returncode
    assert "pair: the plan needs 9 of its CPUs, as verl takes 3 with each GPU" in done.stderr
    assert "odd: the plan needs 4 of its GPUs, and 3 of 3 are free" in done.stderr
    assert "absent: no Ray node has that" in done.stderr


def test_each_rank_lands_as_planned_and_not_in_verls_order_of_addresses(pools):
    assert pools["trainer"] == ["big:2", "big:3", "odd:0", "odd:1", "big:1", "big:0"]
    assert pools["verls_own_order"] == ["odd", "big", "big"]


def test_each_rollout_replica_takes_the_next_gpus(pools):
    assert pools["rollout"] == [["pair:0", "pair:1"], ["pair:2"]]


def test_the_reward_pool_lands_as_planned(pools):
    assert pools["reward"] == ["odd:2"]


def test_a_pool_that_the_placement_lacks_stops_the_job(pools):
    assert "verl asks for teacher_pool, and the placement has no such pool" in pools["unplanned"]


def test_a_rank_that_lands_elsewhere_stops_the_job(pools):
    assert "rank 0 belongs on big:2, and is on GPU" in pools["misplaced"]


def test_gpus_that_are_taken_after_the_check_time_out(pools):
    assert "big: Ray did not grant 1 of its GPUs and 3 of its CPUs in 1 s" in pools["never_granted"]


def test_an_untested_version_is_refused():
    variables = pinning_variables(PLACEMENT) | {"VERL_USE_EXTERNAL_MODULES": f"newer_verl,{MODULE}"}
    done = run("-c", "import verl", **variables)
    assert done.returncode
    assert "this is verl 0.9.2, and pinning was tested only with 0.9.1" in done.stderr

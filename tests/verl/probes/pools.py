"""Makes verl's pools as its trainer does, in a Ray actor, and writes what came of each."""

import asyncio
import json
import runpy
import sys
from pathlib import Path
from unittest import mock

import ray
from landing import landings, witness
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from verl.single_controller.ray import RayResourcePool, RayWorkerGroup, base
from verl.workers.config import RolloutConfig
from verl.workers.rollout.replica import RolloutReplica

# Only a node at 127.0.0.1 listens on the loopback alone. So all are there, and just Ray's list has these.
ADDRESSES = json.loads(sys.argv[2])
MASTER = {"master_addr": "127.0.0.1", "master_port": "1"}  # unused; verl would start a process to find one


class Replica(RolloutReplica):
    def get_ray_class_with_init_args(self):
        return witness()

    async def launch_servers(self):
        pass


def replica(number, tensor):
    started = Replica(number, RolloutConfig(name="vllm", tensor_model_parallel_size=tensor), None, 2)
    asyncio.run(started.init_standalone())
    return started


def failure(attempt):
    try:
        attempt()
    except Exception as error:
        return str(error)


def misplaced(pool):
    """As if Ray had put rank 0 in another bundle than it was asked to."""
    worker = witness()
    worker.update_options({"scheduling_strategy": PlacementGroupSchedulingStrategy(pool.pgs[1], 0)})
    first, *_ = base.split_resource_pool(pool, 1)
    landings(RayWorkerGroup(first, worker, **MASTER).workers)


def never_granted():
    from hetrl.nodes.listing import live_nodes
    from hetrl.nodes.matching import find_node
    from hetrl.verl import placement_groups
    from hetrl.verl.placement import Group

    with mock.patch.object(placement_groups, "GRANT_SECONDS", 1):
        placement_groups.reserve([Group("big", (0,))], {"big": find_node("big", live_nodes())}, 3)


def verls_own_order(groups):
    unpatched = runpy.run_path(base.__file__)["sort_placement_group_by_node_ip"]
    names = {node["NodeID"]: node["Labels"].get("hetrl/node") for node in ray.nodes()}
    return [names[ray.util.placement_group_table(pg)["bundles_to_node_id"][0]] for pg in unpatched(groups)]


@ray.remote(num_cpus=0)
class TaskRunner:
    def run(self):
        nodes = [
            node | {"NodeManagerAddress": ADDRESSES.get(node["Labels"].get("hetrl/node"), "")}
            for node in ray.nodes()
        ]
        with mock.patch("ray.nodes", return_value=nodes):
            return self.make_pools()

    def make_pools(self):
        manager = base.ResourcePoolManager({"global_pool": [2, 2, 2], "reward_pool": [1]}, {})
        manager.create_resource_pool()
        trainers, rewards = manager.resource_pool_dict.values()
        trainer = RayWorkerGroup(trainers, witness(), **MASTER)
        (part,) = base.split_resource_pool(rewards, 1)
        reward = RayWorkerGroup(part, witness(), bin_pack=False, **MASTER)
        replicas = [replica(3, tensor=2), replica(4, tensor=1)]
        return {
            "trainer": landings(trainer.workers),
            "reward": landings(reward.workers),
            "rollout": [landings(one.workers) for one in replicas],
            "verls_own_order": verls_own_order(trainers.pgs),
            "unplanned": failure(RayResourcePool([1], name_prefix="teacher_pool").get_placement_groups),
            "misplaced": failure(lambda: misplaced(trainers)),
            "never_granted": failure(never_granted),
        }


ray.init()
Path(sys.argv[1]).write_text(json.dumps(ray.get(TaskRunner.remote().run.remote())))

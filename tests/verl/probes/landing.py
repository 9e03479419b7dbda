"""A verl worker that does nothing but say where it is."""

import ray
from verl.single_controller.base import Worker
from verl.single_controller.ray import RayClassWithInitArgs


class Witness(Worker):
    def whereabouts(self):
        return self.rank, ray.get_runtime_context().get_node_labels()["hetrl/node"], ray.get_gpu_ids()


def witness():
    return RayClassWithInitArgs(ray.remote(Witness))


def landings(workers):
    """Each GPU as a plan names it, by the rank that its worker knows."""
    answers = sorted(ray.get([worker.whereabouts.remote() for worker in workers]))
    return [f"{node}:{gpu}" for _, node, (gpu,) in answers]

"""Looks inside running workers. The functions that take a worker run in its process.

They give NumPy's arrays, since to pickle a tensor takes many times as long.
"""

import gc
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import ray
import torch

from hetrl.backends.torch.engine.weight_shards import index_of
from hetrl.launcher.worker_group import WorkerGroup
from hetrl.nodes.listing import live_nodes
from hetrl.nodes.matching import find_node


class Running(NamedTuple):
    workers: object
    job: object
    inputs: object
    fleet: object
    syncs: list  # of a decoupled rollout

    @property
    def prompts(self):
        return self.inputs.prompts

    def step(self, number):
        """The batch that it learnt from, its figures, and each rank's report."""
        reader = min(self.job.task_ranks["actor_train"])
        if self.fleet:
            prompts, batch, *_ = self.fleet.take()
            with self.fleet.training() as turns:
                reports = self.workers.call("learn", prompts, batch, turns)
            self.syncs.append(self.fleet.publish(self.workers))
        else:
            batch = self.workers.call(last_batch)[reader] if self.job.asynchronous else None
            reports = self.workers.call(
                "step", self.prompts.of_step(number), self.prompts.of_step(number + 1)
            )
        figures = {name: value for report in reports for name, value in report.figures.items()}
        return batch or self.workers.call(last_batch)[reader], figures, reports

    def weights(self, task):
        groups = self.fleet.replicas if self.fleet and task == "rollout" else [self.workers]
        return self.whole(task, [own for group in groups for own in group.call(weights, task)])

    def whole(self, task, slices_by_rank, trained=False):
        """Ranks that have the same part of a tensor must have the same bits."""
        model = self.job.definition(task)
        found = {w.name: torch.full(w.shape, torch.nan) for w in model.weights if not (trained and w.frozen)}
        for slices in slices_by_rank:
            for name, (box, array) in slices.items():
                place, values = found[name][index_of(box)], torch.tensor(array)
                assert ((place == values) | place.isnan()).all(), f"copies of {name} differ"
                place.copy_(values)
        assert not any(tensor.isnan().any() for tensor in found.values())
        return found


def until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def is_free(name):
    node = find_node(name, live_nodes())
    return node.free_gpus == node.free_cpus == node.gpus


def _array(tensor):
    return tensor.detach().float().numpy().copy()


def find_vllm(_):
    root = Path(__file__).parents[2]
    found = [*root.glob(".venv-verl/lib/*/site-packages"), root / "tests/verl/cpu"]
    sys.path.extend(str(path) for path in found if str(path) not in sys.path)


def prepare_with_vllm(workers, devices, prepare=WorkerGroup.prepare):
    """Of a decoupled replica, whose workers are new."""
    ray.get([actor.__ray_call__.remote(find_vllm) for actor in workers._actors])
    return prepare(workers, devices)


def close(actor):
    """Each process group has threads, which would slow the next tests."""
    torch.distributed.destroy_process_group()
    if worker := vars(actor).pop("worker", None):
        for holder in (worker.world, *worker.runners.values(), worker):
            vars(holder).clear()
    gc.collect()
    gc.freeze()


def last_batch(worker):
    return worker._next_batch if worker.job.asynchronous else worker.transfer.receive("rollout")


def weights(worker, task):
    runners = worker.runners if worker.job.replica is None else {task: worker.rollout.engine.runner}
    slices = runners[task].weights() if task in runners else {}
    return {name: (box, _array(tensor)) for name, (box, tensor) in slices.items()}


def record_gradients(worker):
    """As each optimizer gets them, after clipping."""
    worker.gradients = {task: [] for task in worker.trainers}
    for task, trainer in worker.trainers.items():

        def note(*_, task=task, own=trainer.optimizer):
            pairs = zip(own._chunks, own._masters, strict=True)
            worker.gradients[task].append({c.name: (c.box, _array(master.grad)) for c, master in pairs})

        trainer.optimizer.torch.register_step_pre_hook(note)


def gradients(worker, task, update):
    return worker.gradients[task][update] if worker.gradients.get(task) else {}


def state_bytes(worker, task):
    """Of its weights and its optimizer's moments, as they are allocated now."""
    if task not in worker.runners:
        return None
    parameters = [getattr(p, "_local_tensor", p) for p in worker.runners[task].stage.parameters()]
    moments = [state["exp_avg"] for state in worker.trainers[task].optimizer.torch.state.values()]
    return [sum(tensor.untyped_storage().nbytes() for tensor in each) for each in (parameters, moments)]


def count_passes(worker, task):
    """Of the first layer, with the tokens of each."""
    worker.passes = []
    if task in worker.runners:
        layer = worker.runners[task].stage.model.layers[0].self_attn.q_proj
        layer.register_forward_pre_hook(lambda _, inputs: worker.passes.append(inputs[0].shape[1]))


def passes(worker):
    return worker.passes


def fail_on(worker, rank):
    return 1 / (worker.world.rank - rank)


def wait_alone(worker, released):
    """Rank 0 enters a collective that rank 1 joins only once a file is there."""
    worker.world.progress.begin("in actor_train" if worker.world.rank else "in weight_move")
    while worker.world.rank and not released.exists():
        time.sleep(0.05)
    torch.distributed.barrier()
    worker.has_met = True


def work_slowly(worker, seconds):
    for _ in range(10 * seconds * worker.world.rank):
        time.sleep(0.1)
        worker.world.progress.tick()
    torch.distributed.barrier()


def await_barrier(worker):
    while not hasattr(worker, "has_met"):
        time.sleep(0.05)


def repeated_gradient(worker, count):
    """Of the final norm's weights, over `count` passes of one sequence."""
    runner = worker.runners["actor_train"]
    packing = runner.pack([np.arange(9, dtype=np.int32)], [np.ones(4, bool)], [0])
    runner.drop_gradients()
    for _ in range(count):
        runner.forward(packing.tokens, packing).sum().backward()
    return _array(runner.gradients()["model.norm.weight"][1])

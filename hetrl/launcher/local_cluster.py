"""Emulates a plan's cluster on this machine, for `--local`."""

import os

import psutil

from hetrl import planner
from hetrl.backends.registry import evaluator_for
from hetrl.backends.torch.engine.training_job import planned_gpus, planned_nodes
from hetrl.cost.constants import GIB
from hetrl.errors import RunError
from hetrl.nodes.matching import LABEL, LiveNode, label_for
from hetrl.profiler.live.host_probes import allowed_gib
from hetrl.spec.plan import Plan

_WORKER_GIB, _NODE_GIB = 0.45, 0.2  # resident, with PyTorch and transformers imported and no model


def stand_in_nodes(plan: Plan) -> list[LiveNode]:
    """A local Ray node for each node that the plan uses."""
    used, cpus = set(planned_nodes(plan)), max(1, (os.cpu_count() or 1) // len(planned_gpus(plan)))
    return [
        LiveNode(
            node.name, "127.0.0.1", "localhost", {LABEL: label_for(node.name)}, count, count, cpus * count
        )
        for node in plan.cluster.machines
        if node.name in used and (count := len(node.gpus))
    ]


def stand_in_devices(plan: Plan) -> list[str]:
    """The GPUs here, by rank; none if there are too few. Raises `RunError` if the plan is too large."""
    import torch

    gpus, count = planned_gpus(plan), torch.cuda.device_count()
    on_cpu = count < len(gpus)
    if on_cpu:
        plan = planner.evaluate(
            plan.model_copy(update={"workload": plan.workload.model_copy(update={"precision": "fp32"})})
        )
    assert plan.estimate
    peaks, models = plan.estimate.peak_memory_gib, sum(plan.estimate.host_memory_gib.values())
    if on_cpu:
        topology = evaluator_for(plan.cluster, plan.workload).topology
        models += sum(peaks[gpu] - topology.reserve[topology.index[gpu]] / GIB for gpu in gpus)
    for rank, gpu in enumerate(() if on_cpu else gpus):
        if peaks[gpu] > (has := torch.cuda.get_device_properties(rank).total_memory / GIB):
            raise _too_large(
                f"{gpu} is predicted to need {peaks[gpu]:,.1f} GiB, and GPU {rank} here has {has:,.1f}"
            )
    processes = _WORKER_GIB * len(gpus) + _NODE_GIB * (1 + len(planned_nodes(plan)))
    if processes + models > (free := allowed_gib(psutil.virtual_memory().available)):
        needs = (
            f"{processes:,.1f} GiB for Ray and {len(gpus):,} workers, and {models:,.1f} GiB for their work"
        )
        raise _too_large(
            f"it is predicted to need {needs}; {free:,.1f} GiB are free, and there are {count} GPUs"
        )
    return [] if on_cpu else visible_gpus()


def visible_gpus() -> list[str]:
    """This machine's GPUs, as CUDA_VISIBLE_DEVICES names them."""
    import torch

    visible, count = os.environ.get("CUDA_VISIBLE_DEVICES"), torch.cuda.device_count()
    return visible.split(",")[:count] if visible else list(map(str, range(count)))


def _too_large(figures: str) -> RunError:
    return RunError(f"this plan is too large for this machine: {figures}; use --ray, or plan a smaller job")

"""Workers are slow to start, so those on nodes a, b and c serve many tests. Commands get x and y."""

import gc
from contextlib import contextmanager

import pytest
import ray

from hetrl.backends.torch.engine.training_job import TrainingJob
from hetrl.launcher.claims import Claim
from hetrl.launcher.connection import connected
from hetrl.launcher.local import local_ray
from hetrl.launcher.reservation import reserved
from hetrl.launcher.training_inputs import prepare_inputs
from hetrl.launcher.worker_group import WorkerGroup
from hetrl.nodes.listing import live_nodes
from hetrl.nodes.matching import LABEL, LiveNode, find_node
from hetrl.spec.load import load_training
from tests.on_ray import probes

GPUS = {"a": 2, "b": 2, "c": 2, "x": 3, "y": 1}


@pytest.fixture(scope="package")
def ray_cluster():
    nodes = [LiveNode(name, "", "", {LABEL: name}, gpus, gpus, gpus) for name, gpus in GPUS.items()]
    with local_ray(nodes) as started, connected(started.address):
        yield started


@pytest.fixture(scope="package")
def reserved_gpus(ray_cluster, tmp_path_factory):
    with reserved([Claim(name, find_node(name, live_nodes()), [0, 1]) for name in "abc"]) as taken:
        assert WorkerGroup(taken, list(taken), tmp_path_factory.getbasetemp()).prepare({}) == "cpu"
        # Or `probes.close` would go through all that they have imported.
        ray.get([gpu.actor.__ray_call__.remote(lambda _: gc.freeze()) for gpu in taken.values()])
        yield taken


@pytest.fixture
def start(reserved_gpus, tmp_path):
    """Loads a plan on the shared workers, and gives them with their job and its prompts."""

    @contextmanager
    def started(plan, checkpoint=None, steps_done=0, vllm=False):
        inputs = prepare_inputs(plan.workload, load_training(plan.workload), [tmp_path], lambda _: None)
        job = TrainingJob(inputs.setup, plan, plan.workload.precision, vllm)
        (tmp_path / "scratch").mkdir(exist_ok=True)
        workers = WorkerGroup(reserved_gpus, job.gpus, tmp_path / "scratch")
        actors = [reserved_gpus[gpu].actor.__ray_call__ for gpu in job.gpus]
        if vllm:  # its process has the path of the worker that starts it
            ray.get([actor.remote(probes.find_vllm) for actor in actors])
        try:
            workers.load(job, "cpu", checkpoint, steps_done)
            if job.asynchronous and not checkpoint:
                workers.call("run_ahead", inputs.prompts.of_step(1))
            yield probes.Running(workers, job, inputs.prompts)
        finally:
            ray.get([actor.remote(probes.close) for actor in actors])

    return started

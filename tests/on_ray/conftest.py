"""Workers are slow to start, so those on nodes a, b and c serve many tests. Commands get x and y."""

import gc
from contextlib import contextmanager

import pytest
import ray

from hetrl.backends.torch.engine.job import Job
from hetrl.launcher.connection import connected
from hetrl.launcher.lesson import prepare
from hetrl.launcher.local import local_ray
from hetrl.launcher.placement import Claim
from hetrl.launcher.reservation import reserved
from hetrl.launcher.workers import Workers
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
def seats(ray_cluster, tmp_path_factory):
    with reserved([Claim(name, find_node(name, live_nodes()), [0, 1]) for name in "abc"]) as taken:
        assert Workers(taken, list(taken), tmp_path_factory.getbasetemp()).prepare([]) == "cpu"
        # Or `probes.close` would go through all that they have imported.
        ray.get([seat.actor.__ray_call__.remote(lambda _: gc.freeze()) for seat in taken.values()])
        yield taken


@pytest.fixture
def start(seats, tmp_path):
    """Loads a plan on the shared workers, and gives them with their job and its prompts."""

    @contextmanager
    def started(plan, checkpoint=None, steps_done=0):
        lesson = prepare(plan.workload, load_training(plan.workload), [tmp_path], lambda _: None)
        job = Job(lesson.problem, plan, plan.workload.precision)
        (tmp_path / "scratch").mkdir(exist_ok=True)
        workers = Workers(seats, job.gpus, tmp_path / "scratch")
        workers.load(job, "cpu", checkpoint, steps_done)
        if job.asynchronous and not checkpoint:
            workers.call("run_ahead", lesson.prompts.of_step(1))
        try:
            yield probes.Running(workers, job, lesson.prompts)
        finally:
            workers.call(probes.close)

    return started

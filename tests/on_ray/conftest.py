"""Workers are slow to start, so those on nodes a, b and c serve many tests. Commands get x and y."""

import gc
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import pytest
import ray

from hetrl.backends.torch.engine.ledger import Ledger
from hetrl.backends.torch.engine.training_job import TrainingJob, needs_decoupling
from hetrl.launcher.claims import Claim
from hetrl.launcher.connection import connected
from hetrl.launcher.fleet import Fleet
from hetrl.launcher.local import local_ray
from hetrl.launcher.reservation import reserved
from hetrl.launcher.training_inputs import prepare_inputs
from hetrl.launcher.worker_group import WorkerGroup
from hetrl.nodes.listing import live_nodes
from hetrl.nodes.matching import LABEL, LiveNode, find_node
from hetrl.spec.load import load_training
from tests.on_ray import probes
from tests.on_ray.plans import STEPS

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
def start(reserved_gpus, tmp_path, monkeypatch):
    """Loads a plan on the shared workers, and gives them with their job and its prompts."""

    @contextmanager
    def started(plan, checkpoint=None, steps_done=0, vllm=False, precision=None, steps=STEPS):
        inputs = prepare_inputs(plan.workload, load_training(plan.workload), [tmp_path], lambda _: None)
        job = TrainingJob(
            inputs.setup, plan, precision or plan.workload.precision, vllm, needs_decoupling(plan)
        )
        (scratch := tmp_path / "scratch").mkdir(exist_ok=True)
        workers, fleet = WorkerGroup(reserved_gpus, job.gpus, scratch), None
        actors = [reserved_gpus[gpu].actor.__ray_call__ for gpu in job.gpus]
        if vllm:  # its process has the path of the worker that starts it
            ray.get([actor.remote(probes.find_vllm) for actor in actors])
            monkeypatch.setattr(WorkerGroup, "prepare", probes.prepare_with_vllm)
        with ExitStack() as stack:
            stack.callback(lambda: ray.get([actor.remote(probes.close) for actor in actors]))
            if job.decoupled:
                fleet = stack.enter_context(
                    Fleet(job, Ledger(plan, steps_done, steps), inputs.prompts, print)
                )
                fleet.start(reserved_gpus, None, scratch, "cpu", {})
            workers.load(job, "cpu", checkpoint, steps_done)
            if fleet:
                fleet.publish(workers)
            elif job.asynchronous and not checkpoint:
                workers.call("run_ahead", inputs.prompts.of_step(1))
            yield probes.Running(workers, job, inputs, fleet, [])

    return started


@pytest.fixture
def apply(ray_cluster, tmp_path):
    """Starts the command on a plan. Afterwards nothing may stay reserved."""
    with ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))

        def start(plan, *options):
            plan.save(tmp_path / "plan.json")
            command = [
                sys.executable,
                "-m",
                "hetrl",
                "apply",
                "plan.json",
                "--ray",
                ray_cluster.address,
                "-o",
                "run",
            ]
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
            child = stack.enter_context(
                subprocess.Popen([*command, *options], cwd=tmp_path, text=True, **pipes)
            )
            stack.callback(child.kill)
            return child

        yield start
    probes.until(lambda: probes.is_free("x"))

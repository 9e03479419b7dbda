"""The size of a delta of SmolLM2-135M-Instruct in bf16, as it learns at a rate of 1e-6 on CPUs.

Every copy of the weights is compared with the trainer's, bit by bit, after every step.
"""

import hashlib
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import hetrl
from hetrl.launcher.connection import connected
from hetrl.launcher.local import local_ray
from hetrl.nodes.matching import LABEL, LiveNode

_MODEL, _STEPS = "HuggingFaceTB/SmolLM2-135M-Instruct", 12


def digests(worker: Any) -> dict[str, str]:
    """Of each tensor that a trainer or a rollout replica computes with."""
    runner = worker.runners["actor_train"] if worker.job.replica is None else worker.rollout.engine.runner
    return {name: hashlib.sha256(own.numpy().data).hexdigest() for name, (_, own) in runner.weights().items()}


def plan(folder: Path) -> hetrl.Plan:
    (folder / "sums.jsonl").write_text(
        "".join(json.dumps({"prompt": f"{n} plus {n + 3} is"}) + "\n" for n in range(48))
    )
    (folder / "reward.py").write_text("def reward(response):\n    return sum(map(str.isdigit, response))\n")
    training = {"data": "sums.jsonl", "reward_function": "reward.py", "learning_rate": 1e-6}
    workload: dict[str, Any] = {
        "algorithm": "grpo",
        "actor": _MODEL,
        "reference": "none",
        "old_logprobs": "rollout",
        "training": training,
    }
    workload |= {"prompts_per_step": 2, "responses_per_prompt": 4, "prompt_tokens": 8, "response_tokens": 6}
    tasks = {
        task: {"replicas": [{"sequences": 8, "stages": [{"gpus": [gpu], "layers": 30}]}], **more}
        for task, gpu, more in (("rollout", "b:0", {"weight_sync": "delta"}), ("actor_train", "a:0", {}))
    }
    nodes = [{"name": name, "gpu": "L4", "gpus": 1} for name in "ab"]
    return hetrl.evaluate({"cluster": {"nodes": nodes}, "workload": workload, "tasks": tasks})


def run(folder: Path) -> bool:
    from hetrl.backends.torch.engine.ledger import Ledger
    from hetrl.backends.torch.engine.training_job import TrainingJob
    from hetrl.launcher.claims import await_claims
    from hetrl.launcher.fleet import Fleet
    from hetrl.launcher.reservation import reserved
    from hetrl.launcher.steps import Steps
    from hetrl.launcher.training_inputs import prepare_inputs
    from hetrl.launcher.worker_group import WorkerGroup
    from hetrl.spec.load import load_training

    own, met = plan(folder), True
    inputs = prepare_inputs(own.workload, load_training(own.workload), [folder], print)
    job, whole = (
        TrainingJob(inputs.setup, own, "fp32", decoupled=True),
        2 * own.workload.models["rollout"].parameters,
    )
    with (
        reserved(await_claims(own, 60)) as gpus,
        Fleet(job, Ledger(own, 0, _STEPS), inputs.prompts, print) as fleet,
    ):
        workers = WorkerGroup(gpus, job.gpus, folder)
        fleet.start(gpus, lambda name: reserved([]), folder, device := workers.prepare({}), {})
        workers.load(job, device)
        fleet.publish(workers)
        for number in range(1, _STEPS + 1):
            sent = (
                Steps(job, device, workers, inputs.prompts, fleet).take(number, False).record.weight_bytes
                or 0
            )
            equal = all(replica.call(digests) == workers.call(digests) for replica in fleet.replicas)
            print(
                f"step {number}: {sent:,} bytes, 1/{whole / sent:.0f} of the weights; "
                f"the copy is {'equal' if equal else 'WRONG'}",
                flush=True,
            )
            met &= equal and 20 * sent <= whole
    return met


def time_one_thread() -> None:
    from hetrl.backends.torch.engine.weight_copy import WeightCopy

    rng, size, seconds = np.random.default_rng(0), 2**23, []
    copy, values = WeightCopy({0: size}, 2), rng.integers(2**16, size=size, dtype=np.uint16)
    for version, share in enumerate([0, *[0, 0.01] * 9]):
        values += rng.random(size) < share
        began, sent = time.perf_counter(), copy.put(0, values, version, as_delta=True)
        seconds.append(time.perf_counter() - began)
    plain, changes = np.median(seconds[1::2]), 0.01 * size
    each = f"{1e9 * (np.median(seconds[2::2]) - plain) / changes:.0f} ns and {sent / changes:.2f} bytes"
    print(f"A thread compares and hashes {values.nbytes / plain / 1e9:.2f} GB/s. A change takes {each}.")


def main() -> int:
    nodes = [LiveNode(name, "", "", {LABEL: name}, 1, 1, 1) for name in "ab"]
    with tempfile.TemporaryDirectory() as folder, local_ray(nodes) as started, connected(started.address):
        met = run(Path(folder))
        time_one_thread()
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())

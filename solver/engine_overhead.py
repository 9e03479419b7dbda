"""A step of the engine on one device of a real Ray, beside one of the plain single-process loop.

python solver/engine_overhead.py [--steps N] [--only TEXT]

They take turns, from the same weights, with one thread each. No response ends early, so their work is equal.
"""

import argparse
import dataclasses
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoModelForTokenClassification

import hetrl
from hetrl.backends.torch.engine.batch import text_of
from hetrl.backends.torch.engine.model_definition import ModelDefinition
from hetrl.backends.torch.engine.training_job import TrainingJob
from hetrl.backends.torch.engine.weight_loader import initial_weights
from hetrl.launcher.claims import await_claims
from hetrl.launcher.connection import connected
from hetrl.launcher.local import local_ray
from hetrl.launcher.local_cluster import stand_in_nodes
from hetrl.launcher.training_inputs import TrainingInputs, prepare_inputs
from hetrl.spec.load import load_training, load_workload
from plain_loop import Padded, PlainLoop, Settings

TARGET = 1.2
# Layers, hidden size and vocabulary.
MODELS = {"0.1M": (2, 64, 32), "5M": (4, 256, 2048)}
PROMPTS, GROUP, RESPONSE = 8, 4, 24


def one_device_plan(algorithm: str, layers: int, hidden: int, vocabulary: int) -> hetrl.Plan:
    actor = {"num_hidden_layers": layers, "hidden_size": hidden, "vocab_size": vocabulary}
    actor |= {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 4 * hidden}
    sizes = {"prompts_per_step": PROMPTS, "responses_per_prompt": GROUP, "response_tokens": RESPONSE}
    workload = {"algorithm": algorithm, "actor": actor, "prompt_tokens": 3, "precision": "fp32"} | sizes
    whole = {"sequences": PROMPTS * GROUP, "micro_batch": PROMPTS * GROUP}
    task = {"replicas": [whole | {"stages": [{"gpus": ["one:0"], "layers": layers}]}]}
    cluster = {"nodes": [{"name": "one", "gpu": "L4", "gpus": 1}]}
    tasks = dict.fromkeys(load_workload(workload).models, task)
    return hetrl.evaluate({"cluster": cluster, "workload": workload, "tasks": tasks})


def whole_model(definition: ModelDefinition) -> Any:
    definition.config.num_labels = 1
    kind: Any = AutoModelForTokenClassification if definition.scores else AutoModelForCausalLM
    model = kind.from_config(definition.config)
    read = initial_weights(definition, 0, trained=True)
    model.load_state_dict({weight.name: read(weight, weight.whole) for weight in definition.weights})
    return model.eval()


def plain_step(loop: PlainLoop, inputs: TrainingInputs, number: int) -> None:
    assert inputs.setup.reward_function
    reward = inputs.setup.reward_function.load()
    prompts = [prompt for prompt in inputs.prompts.of_step(number) for _ in range(GROUP)]
    tokens = [prompt.tokens.tolist() for prompt in prompts]
    responses = loop.generate(tokens, RESPONSE)
    texts = (text_of(inputs.setup.tokenizer, np.array(response)) for response in responses)
    loop.learn(Padded(tokens, responses), torch.tensor(list(map(reward, prompts, texts))))


def step_seconds(plan: hetrl.Plan, steps: int) -> list[tuple[float, float]]:
    """The engine's and the plain loop's, after a step of warm-up."""
    from hetrl.launcher.reservation import reserved  # once Ray's settings are made
    from hetrl.launcher.worker_group import WorkerGroup

    inputs = prepare_inputs(plan.workload, load_training(plan.workload), [], lambda _: None)
    job = TrainingJob(dataclasses.replace(inputs.setup, stop_tokens=frozenset()), plan, "fp32")
    with reserved(await_claims(plan, 30)) as reserved_gpus, tempfile.TemporaryDirectory() as scratch:
        workers = WorkerGroup(reserved_gpus, job.gpus, Path(scratch))
        workers.load(job, workers.prepare({}))
        models: dict[str, Any] = {
            name: whole_model(definition) for name, definition in job.setup.definitions.items()
        }
        optimizers: dict[str, torch.optim.Optimizer] = {
            name: torch.optim.AdamW(models[name].parameters(), 1e-6, weight_decay=0, fused=True)
            for name in models.keys() - {"reference"}
        }
        loop, found = PlainLoop(models, optimizers, Settings(GROUP)), []
        for number in range(1, steps + 2):
            began = time.perf_counter()
            workers.call("step", inputs.prompts.of_step(number))
            between = time.perf_counter()
            plain_step(loop, inputs, number)
            found.append((between - began, time.perf_counter() - between))
    return found[1:]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--only", default="", help="run the cases whose name has this text")
    options = parser.parse_args()
    torch.set_num_threads(1)
    plans = {
        f"{size} {kind}": one_device_plan(kind, *MODELS[size]) for size in MODELS for kind in ("grpo", "ppo")
    }
    nodes, ratios = [node._replace(free_cpus=1) for node in stand_in_nodes(plans["5M ppo"])], []
    print(f"{'on CPU':12}{'engine s':>10}{'plain s':>10}{'ratio':>8}")
    with local_ray(nodes) as ray, connected(ray.address):
        for name in (name for name in plans if options.only in name):
            pairs = step_seconds(plans[name], options.steps)
            ratios.append(median(engine / plain for engine, plain in pairs))
            engine, plain = map(median, zip(*pairs, strict=True))
            print(f"{name:12}{engine:10.3f}{plain:10.3f}{ratios[-1]:8.2f}", flush=True)
    return int(max(ratios) > TARGET)


if __name__ == "__main__":
    sys.exit(main())

"""Rollout on vLLM beside the generator for CPUs, on one thread each. Run it with .venv-verl's Python.

Both answer the same questions with SmolLM2-135M-Instruct, and stop where the model does. Their samples
differ, so the figure is generated tokens a second.
"""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from statistics import median

import numpy as np
import torch

from hetrl.backends.torch.engine.batch import Prompt
from hetrl.backends.torch.engine.gpu_worker import GpuWorker
from hetrl.backends.torch.engine.training_job import TrainingJob
from hetrl.inputs.prompts import prompt_tokens
from hetrl.launcher.training_inputs import prepare_inputs
from hetrl.spec.load import load_training
from one_device import only_worker, plan_on

QUESTIONS = ("What is 7 + 5?", "Name a colour.", "Why is the sky blue?", "Write a haiku about rain.")
CLUSTER = {"nodes": [{"name": "one", "gpu": "L4", "gpus": 1}]}
WORKLOAD = {
    "algorithm": "grpo",
    "actor": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "reference": "none",
    "old_logprobs": "rollout",
    "precision": "fp32",
    "prompts_per_step": len(QUESTIONS),
    "responses_per_prompt": 8,
    "prompt_tokens": {"mean": 38, "max": 48},
    "response_tokens": {"mean": 40, "max": 96},
}


class TimedRollout(GpuWorker):
    def tokens_a_second(self, prompts: Sequence[Prompt]) -> float:
        self.run_ahead(prompts)
        start, end = self._report.spans["rollout"]
        return sum(len(episode.response) for episode in self._next_batch) / (end - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats, rates = parser.parse_args().repeats, {}
    torch.set_num_threads(1)
    plan = plan_on(CLUSTER, WORKLOAD, {"rollout": {"replica": {"micro_batch": 32, "max_tokens": 32 * 256}}})
    setup = prepare_inputs(plan.workload, load_training(plan.workload), [], lambda _: None).setup
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = [
        Prompt(np.array(prompt_tokens({"prompt": chat}, "prompt", setup.tokenizer), np.int32), chat, {})
        for chat in chats
    ]
    setup = replace(setup, reward_function=None)
    for name in ("built-in", "vLLM"):
        with only_worker(TrainingJob(setup, plan, "fp32", name == "vLLM"), "cpu", TimedRollout) as worker:
            rates[name] = median(worker.tokens_a_second(prompts) for _ in range(repeats))
        print(f"{name:10}{rates[name]:8.1f} tokens a second, measured on a CPU", flush=True)
    print(f"vLLM is {rates['vLLM'] / rates['built-in']:.2f} times as fast")


if __name__ == "__main__":
    main()

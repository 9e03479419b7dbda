"""Check HetRL on one GPU, with no Ray and no download. It is meant to take under 8 minutes.

It runs the profiler's probes, holds the engine's gradients against a plain loop's, and prints each task's
measured time and peak memory beside the prediction. Rollout is vLLM where that is installed, and is otherwise
left out. With no GPU it runs the same on the CPU, at a size that shows only that it works.
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from threading import Event, Thread
from typing import Any

sys.path.append(str(Path(__file__).parents[1] / "solver"))
os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
os.environ["TRITON_F32_DEFAULT"] = "ieee"  # or vLLM's kernels would round fp32 to TF32
os.environ["HF_HUB_OFFLINE"] = os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import hetrl
from hetrl.backends.registry import evaluator_for
from hetrl.backends.torch.engine.batch import Episode, Prompt
from hetrl.backends.torch.engine.gpu_worker import GpuWorker
from hetrl.backends.torch.engine.training_job import TrainingJob
from hetrl.cost.constants import GIB
from hetrl.cost.peak_memory import peak_during
from hetrl.cost.plan_tasks import evaluate_tasks
from hetrl.launcher.profiling import profile
from hetrl.launcher.training_inputs import prepare_inputs
from hetrl.spec.load import load_training
from hetrl.spec.output import format_json, write_whole
from one_device import only_worker, plan_on
from plain_loop import Padded, PlainLoop, Settings

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HAS_VLLM = bool(find_spec("vllm"))
TOLERANCE = 1e-3  # of a tensor's gradient in fp32, relative; and of a log-probability

TINY: dict[str, Any] = {
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "intermediate_size": 256,
    "vocab_size": 128,
}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "initializer_range": 0.1}
QWEN3_06B = {"num_hidden_layers": 28, "hidden_size": 1024, "intermediate_size": 3072, "vocab_size": 151936}
QWEN3_06B |= {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
QWEN3: dict[str, Any] = {"model_type": "qwen3", "tie_word_embeddings": True}
EXPERTS = {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
# The model's keys, and the trainer's choices. Two of them wait for vLLM to start.
GRADIENT_CASES: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "tied head": (QWEN3, {}),
    "window, FSDP, recomputed": (
        {"model_type": "mistral", "sliding_window": 16},
        {"offload": True, "replica": {"sharding": "full", "recompute": True}},
    ),
    "experts, optimizer on the host": (EXPERTS, {"optimizer_on_cpu": True}),
    "weights on the host": ({"model_type": "llama"}, {"optimizer_on_cpu": True, "weights_on_cpu": True}),
}


class CheckedWorker(GpuWorker):
    """It notes each task's peak memory, and has rewards at random. With no vLLM, so are its responses."""

    peaks: dict[str, int]

    def _rollout(self, prompts: Sequence[Prompt], number: int) -> None:
        if self.vllm:
            return super()._rollout(prompts, number)
        workload, rng = self.job.plan.workload, np.random.default_rng(number)
        shape, vocabulary = (workload.sequences, workload.response.max), workload.models["rollout"].vocab
        episodes = (
            Episode(
                prompts[index // workload.responses_per_prompt].tokens,
                row,
                0.0 * row,
                0.0,
                self.steps_done,
                row >= 0,
            )
            for index, row in enumerate(rng.integers(vocabulary, size=shape, dtype=np.int32))
        )
        return self._send_output("rollout", dict(enumerate(episodes)))

    def _send_output(self, task: Any, output: Any) -> None:
        if task == "rollout":
            output = {index: own._replace(reward=float(own.response[0] % 5)) for index, own in output.items()}
        super()._send_output(task, output)

    @contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        """The whole GPU's memory is sampled, since vLLM's is in another process."""
        done = Event()

        def sample() -> None:
            while DEVICE == "cuda" and not done.wait(0.005):
                free, total = torch.cuda.mem_get_info()
                self.peaks[name] = max(self.peaks.get(name, 0), total - free)

        Thread(target=sample, daemon=True).start()
        with super()._timed(name):
            yield
        done.set()


@contextmanager
def started(plan: hetrl.Plan, vllm: bool) -> Iterator[tuple[CheckedWorker, list[Prompt]]]:
    """With prompts of the longest length and less, and no token that ends a response."""
    workload, rng = plan.workload, np.random.default_rng(0)
    setup = prepare_inputs(workload, load_training(workload), [], lambda _: None).setup
    setup = replace(setup, stop_tokens=frozenset(), reward_function=None)
    shortest, longest = round(2 * workload.prompt.mean - workload.prompt.max), workload.prompt.max
    lengths = np.linspace(longest, shortest, workload.prompts_per_step).astype(int)
    prompts = [Prompt(rng.integers(100, size=int(size), dtype=np.int32), "", {}) for size in lengths]
    with only_worker(TrainingJob(setup, plan, workload.precision, vllm), DEVICE, CheckedWorker) as worker:
        worker.peaks = {}
        yield worker, prompts


def gradient_errors(
    cluster: Any, keys: dict[str, Any], choices: dict[str, Any], vllm: bool
) -> tuple[float, float]:
    """The worst of any tensor's gradient; and of any log-probability from vLLM, after a sleep and a sync."""
    with tempfile.TemporaryDirectory() as folder:
        config = AutoConfig.for_model(**TINY | keys, bos_token_id=None, eos_token_id=None, pad_token_id=None)
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        rate, sizes = 0.1, {"prompts_per_step": 4, "responses_per_prompt": 2, "response_tokens": 14}
        training = {"optimizer": "sgd", "learning_rate": rate, "max_gradient_norm": 1e9}
        workload = {"algorithm": "grpo", "actor": folder, "precision": "fp32", "training": training, **sizes}
        workload |= {"prompt_tokens": {"mean": 32, "max": 52}}
        trainer = choices | {"replica": {"micro_batch": 3} | choices.get("replica", {})}
        with started(plan_on(cluster, workload, {"actor_train": trainer}), vllm) as (worker, prompts):
            batches = []
            for number in (1, 2):
                worker.step(prompts)
                batches.append(worker.transfer.receive("rollout"))
                worker.save_actor(Path(folder, str(number)))
        config.save_pretrained(Path(folder, "1"))
        actor, reference, trained = (
            AutoModelForCausalLM.from_pretrained(path, experts_implementation="eager")
            for path in (folder, folder, Path(folder, "1"))
        )
    first, second = (
        Padded([e.prompt.tolist() for e in own], [e.response.tolist() for e in own]) for own in batches
    )
    optimizers: dict[str, torch.optim.Optimizer] = {"actor": torch.optim.SGD(actor.parameters(), rate)}
    loop = PlainLoop({"actor": actor, "reference": reference}, optimizers, Settings(2, max_gradient_norm=1e9))
    loop.learn(first, torch.tensor([episode.reward for episode in batches[0]]))
    with torch.no_grad():
        tensors = zip(trained.parameters(), actor.parameters(), reference.parameters(), strict=True)
        worst = max(
            float((ours - theirs).norm() / (theirs - before).norm()) for ours, theirs, before in tensors
        )
        drawn = torch.tensor(np.array([episode.log_probabilities for episode in batches[1]]))
        return worst, float((drawn - loop.log_probabilities("actor", second)).abs().max()) if vllm else 0.0


def compare_with_prediction(cluster: Any) -> None:
    """The second step of PPO with a reward model, which has every task."""
    on_gpu = DEVICE == "cuda"
    model, half = (
        QWEN3 | (QWEN3_06B if on_gpu else TINY),
        "bf16" if on_gpu and torch.cuda.is_bf16_supported(False) else "fp16",
    )
    workload: dict[str, Any] = {
        "algorithm": "ppo",
        "actor": model,
        "reward": model,
        "precision": half if on_gpu else "fp32",
    }
    workload |= {"prompts_per_step": 16 if on_gpu else 2, "responses_per_prompt": 4}
    workload |= dict.fromkeys(["prompt_tokens", "response_tokens"], 512 if on_gpu else 16)
    plan = plan_on(cluster, workload, {})
    with started(plan, HAS_VLLM) as (worker, prompts):
        worker.step(prompts)
        peaks = worker.peaks = {}
        spans = worker.step(prompts).spans
    evaluator = evaluator_for(plan.cluster, plan.workload)
    step = evaluate_tasks(evaluator, plan.tasks)
    print(
        f"\n{f'On {DEVICE}':16}{'measured s':>12}{'predicted s':>13}{'measured GiB':>14}{'predicted GiB':>15}"
    )
    for task in (task for task in step.order if task != "rollout" or HAS_VLLM):
        measured = f"{peaks[task] / GIB:.2f}" if task in peaks else "-"
        predicted = peak_during(evaluator.topology, step, task).needed / GIB
        seconds = spans[task][1] - spans[task][0]
        print(f"{task:16}{seconds:12.3f}{step.spans[task].seconds:13.3f}{measured:>14}{predicted:15.2f}")
    (start, end), syncs = spans["weight_move"], sum(own.seconds for own in step.weight_syncs.values())
    print(f"{'weight syncs':16}{end - start:12.3f}{syncs:13.3f}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", type=Path, metavar="FILE", help="write the measured profile there, as JSON")
    output, began, failed = parser.parse_args().o, time.monotonic(), False
    print(f"PyTorch {torch.__version__} on {DEVICE}, {'with' if HAS_VLLM else 'without'} vLLM", flush=True)
    cluster = profile(None, 120, print).model_dump(mode="json", exclude_none=True)
    print(format_json(cluster["gpu_types"]))
    if output:
        write_whole(output, format_json(cluster) + "\n")
    for name, (keys, choices) in GRADIENT_CASES.items():
        gradients, scores = gradient_errors(
            cluster, keys, choices, vllm := HAS_VLLM and keys in (QWEN3, EXPERTS)
        )
        is_right = gradients <= TOLERANCE and scores <= TOLERANCE
        failed, of_vllm = failed or not is_right, f", vLLM's log-probabilities by {scores:.0e}" * vllm
        print(
            f"{'ok' if is_right else 'WRONG':6}{name}: gradients differ by {gradients:.0e}{of_vllm}",
            flush=True,
        )
    compare_with_prediction(cluster)
    print(f"\nIt took {time.monotonic() - began:.0f} s.")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())

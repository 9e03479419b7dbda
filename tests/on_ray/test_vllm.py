"""Real vLLM generates. At every step, `check` holds its log-probabilities to the trainer's, to 1e-4."""

import json
import string
from random import Random

import pytest

from tests.cases import task
from tests.on_ray.plans import ALONE, plain, workload
from tests.on_ray.test_mathematics import check
from tests.tiny_runs import replica, typed_plan
from tests.verl.real import needs_vllm

pytestmark = [pytest.mark.xdist_group("ray"), *needs_vllm]

# TP, two uneven stages on different nodes, and one GPU.
UNLIKE = task(replica(7, "a:0 a:1"), replica(5, "b:0=3 | c:0=1"), replica(3, "b:1"))


def cached_job(folder, kind, **changes):
    """Every step has the same prompts, each longer than a block of the cache."""
    job = workload(folder, f"wide-{kind}", "grpo", prompt_tokens={"mean": 150, "max": 300}, **changes)
    texts = ["".join(Random(size).choices(string.digits, k=size)) for size in (130, 140, 150, 160, 300)]
    (folder / "data.jsonl").write_text("".join(json.dumps({"prompt": t, "bonus": 0}) + "\n" for t in texts))
    return job


def test_unlike_replicas_share_their_gpus_with_training(start, tmp_path):
    trainers = plain(task(replica(9, "a:0=1 | b:1=3"), replica(6, "a:1 c:0")))
    plan = typed_plan(cached_job(tmp_path, "tied-qwen3"), rollout=UNLIKE, actor_train=trainers, others=ALONE)
    with start(plan, vllm=True) as running:
        check(running)


@pytest.mark.long
@pytest.mark.parametrize("mode", ["sync", "async"])
def test_unlike_replicas_generate_apart_from_training(start, tmp_path, mode):
    job = cached_job(tmp_path, "tied-qwen3", mode=mode)
    with start(typed_plan(job, rollout=UNLIKE, others=task(replica(15, "c:1"))), vllm=True) as running:
        check(running)


@pytest.mark.long
@pytest.mark.parametrize("stages", ["c:0", "a:0=3 | c:0=1"])
def test_a_stale_agent_goes_on_through_new_adapters_and_sleep(start, tmp_path, stages):
    (tmp_path / "tools.py").write_text("def step(response):\n    return response[:2]\n")
    changes = {"mode": "async", "max_staleness": 2, "lora": {"rank": 3}, "turns": 3, "tool_tokens": 2}
    job = cached_job(tmp_path, "tied-qwen3", training={"environment": "tools.py"}, **changes)
    with start(
        typed_plan(job, rollout=task(replica(15, stages)), others=ALONE), vllm=True, steps=5
    ) as running:
        check(running, steps=5)


@pytest.mark.long
def test_a_decoupled_engine_that_drops_its_weights_gets_them_back(start, tmp_path):
    rollout = task(replica(15, "a:0 a:1"), weight_sync="delta")
    with start(
        typed_plan(cached_job(tmp_path, "tied-qwen3"), rollout=rollout, others=ALONE), vllm=True
    ) as running:
        check(running)


@pytest.mark.long
def test_an_engine_that_runs_after_training_keeps_its_weights_on_the_host(start, tmp_path):
    job = cached_job(tmp_path, "qwen3", mode="async")
    last = task(replica(15, "a:0=1 | a:1=3"), order=9, offload=True)
    with start(
        typed_plan(job, rollout=last, actor_train=ALONE | {"order": 8}, others=ALONE), vllm=True
    ) as running:
        assert list(running.job.task_ranks)[-1] == "rollout"
        check(running)


@pytest.mark.long
def test_a_cache_with_room_for_one_sequence_preempts_and_is_still_right(start, tmp_path):
    small = task(replica(15, "a:0", micro_batch=15, max_tokens=1))
    with start(
        typed_plan(cached_job(tmp_path, "tied-llama"), rollout=small, others=ALONE), vllm=True
    ) as running:
        check(running)


@pytest.mark.long
@pytest.mark.parametrize("kind", ["llama", "qwen2", "mistral", "ministral", "smollm3", "experts"])
def test_each_kind_of_model_is_generated_as_it_is_trained(start, tmp_path, kind):
    job = cached_job(
        tmp_path, kind, training={"max_gradient_norm": 3}
    )  # so that changes are over fp32's rounding
    both = task(replica(15, "a:0 a:1=3 | b:0 b:1=1"))
    with start(typed_plan(job, rollout=both, others=ALONE), vllm=True) as running:
        check(running)

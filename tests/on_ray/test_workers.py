"""The workers do as the plan says, and learn."""

import os
import shutil
from pathlib import Path
from statistics import fmean

import pytest
import ray
import torch
import yaml
from pytest import approx
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import hetrl
from hetrl.catalog.example import WORKLOAD
from hetrl.errors import RunError
from hetrl.launcher.claims import Claim
from hetrl.launcher.reservation import reserved
from hetrl.launcher.run_folder import RunFolder
from hetrl.launcher.training_inputs import character_tokenizer
from hetrl.nodes.listing import live_nodes
from hetrl.nodes.matching import find_node
from hetrl.spec.load import load_training
from tests.cases import task
from tests.on_ray import probes
from tests.on_ray.plans import (
    ALONE,
    FULL,
    OPTIMIZER,
    PLAIN,
    SHAPES,
    TENSOR,
    UNEVEN_STAGES,
    plain,
    plan_of,
    workload,
)
from tests.tiny_runs import replica, save_model, typed_plan

pytestmark = pytest.mark.xdist_group("ray")

EXAMPLE = yaml.safe_load(WORKLOAD.with_name("example-run-workload.yaml").read_text())
ADAM = {"optimizer": "adamw", "learning_rate": 0.003, "critic_learning_rate": 0.003}


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize("algorithm", ["ppo", "grpo"])
def test_reward_rises(start, algorithm, mode):
    job = EXAMPLE | {"algorithm": algorithm, "mode": mode, "training": ADAM, "old_logprobs": "rollout"}
    here, there = (task(replica(128, f"{node}:0=2", micro_batch=128)) for node in "ac")
    with start(typed_plan(job | {"reference": "none"}, actor_train=there, others=here)) as running:
        rewards = [running.step(number)[1]["reward"] for number in range(1, 26)]
    assert fmean(rewards[:3]) < 0.15
    assert fmean(rewards[-3:]) > 0.3


def test_a_checkpoint_goes_on_under_another_layout_as_if_nothing_had_happened(start, tmp_path):
    job = workload(tmp_path, "tied-qwen3", "ppo", mode="async", training=ADAM)
    sharded = task(replica(9, "a:0 a:1", **FULL), replica(6, "b:0 b:1", **FULL), offload=True)
    with start(plan_of(job, sharded, UNEVEN_STAGES)) as running:
        running.step(1)
        running.workers.call("save_checkpoint", tmp_path / "saved")
        before = {name: running.weights(name) for name in ("actor_train", "critic_train")}
        batches = [running.step(number)[0] for number in (2, 3)]
        after = {name: running.weights(name) for name in before}
    with start(plan_of(job, plain(SHAPES), ALONE), tmp_path / "saved", 1) as running:
        for name, weights in before.items():
            assert all(map(torch.equal, running.weights(name).values(), weights.values()))
        for number, batch in enumerate(batches, 2):
            found = [(e.response.tolist(), e.weights_step) for e in running.step(number)[0]]
            assert found == [(e.response.tolist(), e.weights_step) for e in batch]
        for name in before:
            for key, tensor in running.weights(name).items():
                assert (tensor - after[name][key]).norm() <= 1e-3 * (tensor - before[name][key]).norm()


def test_a_run_of_version_1_resumes(start, tmp_path):
    path = Path(shutil.copytree(Path(__file__).parents[1] / "fixtures" / "run-v1", tmp_path / "run"))
    plan = hetrl.evaluate(path / "applied-plan.json")
    folder = RunFolder(path, plan.workload, load_training(plan.workload))
    with start(plan, folder.checkpoint, folder.steps_saved) as running:
        saved = load_file(folder.checkpoint / "actor" / "weights" / "model-00001.safetensors")
        assert all(torch.equal(running.weights("rollout")[name], tensor) for name, tensor in saved.items())
        assert running.step(3)[1]["rollout_weights_step"] == 1


def test_sharding_divides_the_state_and_offload_frees_it(start, tmp_path):
    job, found = workload(tmp_path, "qwen3", "grpo", training=ADAM), {}
    for sharding, offload in [(PLAIN, False), (OPTIMIZER, False), (FULL, False), (FULL, True)]:
        trainers = task(replica(8, "a:0", **sharding), replica(7, "a:1", **sharding), offload=offload)
        with start(plan_of(job, trainers, ALONE)) as running:
            running.step(1)
            found[sharding["sharding"], offload] = running.workers.call(probes.state_bytes, "actor_train")[1]
    whole, _ = found["none", False]
    assert found == {
        ("none", False): [whole, whole],
        ("optimizer", False): [whole, approx(whole / 2, rel=0.01)],
        ("full", False): approx([whole / 2, whole / 2], rel=0.01),
        ("full", True): [0, 0],
    }


def test_each_replica_makes_the_planned_passes(start, tmp_path):
    job = workload(tmp_path, "qwen3", "grpo", updates_per_step=1)
    trainers = task(
        replica(12, "a:0", **PLAIN | {"micro_batch": 4}), replica(3, "b:0", sharding="none", recompute=True)
    )
    with start(plan_of(job, trainers, ALONE)) as running:
        running.workers.call(probes.count_passes, "actor_train")
        batch, _, _ = running.step(1)
        fast, (slow, again) = running.workers.call(probes.passes)
    assert (len(fast), again) == (3, slow)
    assert sum(fast) + slow == sum(len(e.prompt) + len(e.response) - 1 for e in batch)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_sixteen_bits_run_and_keep_updates_too_small_for_them(start, tmp_path, precision):
    job = workload(tmp_path, "tied-qwen3", "grpo", precision=precision, training={"learning_rate": 1e-4})
    trainers = task(replica(8, "a:0", **OPTIMIZER), replica(7, "b:0", **OPTIMIZER), offload=True)
    with start(plan_of(job, trainers, TENSOR)) as running:
        _, figures, _ = running.step(1)
        assert all(
            map(torch.equal, running.weights("rollout").values(), running.weights("actor_train").values())
        )
        running.workers.call("save_checkpoint", tmp_path / "saved")
    assert 0.1 < figures["actor_gradient_norm"] < 10  # so the loss scale has been taken out
    name = "model.norm.weight"
    master = load_file(tmp_path / "saved" / "actor" / "weights" / "model-00005.safetensors")[name]
    assert 0 < (master - load_file(tmp_path / "actor" / "model.safetensors")[name]).abs().max() < 1e-4


def test_a_reward_model_with_its_own_tokenizer_reads_the_text(start, tmp_path):
    job = workload(tmp_path, "llama", "grpo")
    del job["training"]["reward_function"]
    folder = save_model(tmp_path / "judge", "qwen3", scores=True)
    judge = AutoModelForSequenceClassification.from_pretrained(folder)
    judge.save_pretrained(folder)
    own = character_tokenizer(12)
    own.chat_template = "{% for m in messages %}{{ m.role | length }}{{ m.content }}{% endfor %}"
    own.save_pretrained(folder)
    with start(plan_of(job | {"reward": folder}, ALONE, ALONE)) as running:
        batch, figures, _ = running.step(1)
    text = AutoTokenizer.from_pretrained(job["actor"]).decode
    chats = [f"4{text(e.prompt)}9{text(e.response, skip_special_tokens=True)}" for e in batch]
    scores = [judge(torch.tensor([own.encode(chat)])).logits.item() for chat in chats]
    assert figures["reward"] == approx(fmean(scores), rel=1e-4)


def test_a_worker_that_fails_is_named_and_its_traceback_kept(start, tmp_path):
    words = r"the worker on a:1 failed \(ZeroDivisionError"
    with (
        start(plan_of(workload(tmp_path, "llama", "grpo"), TENSOR, ALONE)) as running,
        pytest.raises(RunError, match=words),
    ):
        running.workers.call(probes.fail_on, 1)
    assert "in fail_on" in (tmp_path / "error.log").read_text()


def test_a_stuck_collective_ends_with_its_ranks_named_and_slow_work_does_not(start, tmp_path):
    limits = {"stall_timeout_seconds": 600, "reward_timeout_seconds": 1}
    with start(plan_of(workload(tmp_path, "llama", "grpo", training=limits), TENSOR, ALONE)) as running:
        assert running.workers._stall_seconds == 600
        running.workers._stall_seconds = 3  # only now, since loading has the same limit
        running.workers.call(probes.work_slowly, 5)
        with pytest.raises(
            RunError, match=r"no worker has made progress for 3 s \(a:0 in weight_move; a:1 in actor_train\)"
        ):
            running.workers.call(probes.wait_alone, tmp_path / "released")
        running.workers._stall_seconds = None
        (tmp_path / "released").touch()
        running.workers.call(probes.await_barrier)


@pytest.mark.parametrize("sharding", [PLAIN, FULL])
def test_hundreds_of_micro_batches_in_sixteen_bits_sum_as_one_does(start, tmp_path, sharding):
    job = workload(tmp_path, "qwen3", "grpo", precision="bf16", updates_per_step=1)
    trainers = task(replica(8, "a:0", **sharding), replica(7, "a:1", **sharding))
    with start(plan_of(job, trainers, ALONE)) as running:
        once, often = (running.workers.call(probes.repeated_gradient, count)[0] for count in (1, 300))
    assert often / 300 == approx(once, rel=1e-4)


def test_workers_have_the_hubs_token_and_nccls_settings(ray_cluster, monkeypatch):
    given = {"HF_TOKEN": "hf_made_up", "HF_HUB_OFFLINE": "1", "NCCL_IB_HCA": "mlx5_1"}
    for name, value in (given | {"AWS_SECRET_ACCESS_KEY": "kept"}).items():
        monkeypatch.setenv(name, value)
    with reserved([Claim("x", find_node("x", live_nodes()), [0])]) as gpus:
        found = ray.get(gpus["x:0"].actor.__ray_call__.remote(lambda _: dict(os.environ)))
    assert {name: found[name] for name in given} == given
    assert found["NCCL_SOCKET_IFNAME"] == "=lo"
    assert found.get("AWS_SECRET_ACCESS_KEY") != "kept"

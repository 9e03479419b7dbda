"""Rollout outside the trainers' group, agents and LoRA learn what one process does."""

import pytest
import torch
from peft import AutoPeftModelForCausalLM

from hetrl.launcher.saved_model import complete_model
from tests.cases import task
from tests.on_ray.plans import ALONE, FULL, OPTIMIZER, SHAPES, TENSOR_AND_STAGES, plain, plan_of, workload
from tests.on_ray.test_mathematics import check, fused, snapshot
from tests.tiny_runs import replica, typed_plan

pytestmark = pytest.mark.xdist_group("ray")

TOOLS = "def step(response, turn):\n    return None if len(response) == 3 else 'ab'[:turn] + response[:1]\n"


def agent(folder, kind, algorithm, **changes):
    (folder / "tools.py").write_text(TOOLS)
    training = {"environment": "tools.py", "learning_rate": 0.3, "critic_learning_rate": 0.3} | changes.pop(
        "training", {}
    )
    return workload(
        folder, kind, algorithm, turns={"mean": 2, "max": 3}, tool_tokens=3, training=training, **changes
    )


@pytest.mark.parametrize("algorithm", ["grpo", "ppo"])
def test_an_agent_learns_from_its_own_tokens_alone(start, tmp_path, algorithm):
    with start(
        plan_of(agent(tmp_path, "tied-qwen3", algorithm), plain(SHAPES), TENSOR_AND_STAGES)
    ) as running:
        check(running)
        assert not all(episode.written.all() for episode in running.step(3)[0])


def test_a_stale_agent_with_adapters_on_a_pipeline_that_shares_a_gpu(start, tmp_path):
    job = agent(tmp_path, "tied-qwen3", "grpo", mode="async", max_staleness=2, lora={"rank": 3})
    job["training"]["learning_rate"] = 2  # or lora_A's changes would be lost in fp32's rounding
    trainers = task(
        replica(9, "a:0 a:1=1 | b:0=3", **OPTIMIZER), replica(6, "c:0 c:1=1 | b:1=3", **OPTIMIZER)
    )
    plan = typed_plan(job, rollout=task(replica(15, "c:0=3 | b:1=1")), actor_train=trainers, others=ALONE)
    with start(plan, steps=5) as running:
        ages = [done - own["rollout_weights_step"] for done, own in enumerate(check(running, steps=5))]
        assert max(ages) in (1, 2)


@pytest.mark.parametrize("kind", ["llama", pytest.param("experts", marks=pytest.mark.long)])
def test_only_adapters_are_trained_sent_and_saved_and_peft_opens_them(start, tmp_path, kind):
    job = workload(tmp_path, kind, "grpo", lora={"rank": 3})
    trainers = task(
        replica(14, "a:0 a:1=3 | c:0=1", recompute=True, **FULL),
        replica(1, "b:0 b:1=3 | c:1=1", recompute=True, **FULL),
        offload=True,
    )
    plan = typed_plan(job, rollout=ALONE, actor_train=trainers, others=TENSOR_AND_STAGES)
    with start(plan, steps=4) as running:
        before = running.weights("actor_train")
        check(running) if kind == "llama" else running.step(1)
        trained, merged = running.weights("actor_train"), running.weights("rollout")
        running.workers.call("save_checkpoint", tmp_path / "checkpoint")
        running.workers.call("save_actor", tmp_path / "model")
        complete_model(running.inputs, "fp32", tmp_path / "model", tmp_path / "model")
        adapters = {name for name in trained if "lora_" in name}
        assert {name for name in trained if not torch.equal(trained[name], before[name])} <= adapters
        size = 4 * sum(trained[name].numel() for name in adapters)
        assert running.syncs[-1].received["a"] <= 1.1 * size
    assert sum(file.stat().st_size for file in (tmp_path / "checkpoint").rglob("*.safetensors")) < 2 * size
    opened = snapshot(
        AutoPeftModelForCausalLM.from_pretrained(tmp_path / "model").merge_and_unload().requires_grad_()
    )
    assert all(torch.allclose(opened[name], own, atol=1e-6) for name, own in fused(merged).items())
    assert not torch.allclose(merged[name := "model.layers.0.self_attn.v_proj.weight"], before[name])


def test_in_sync_mode_deltas_give_the_same_bits_and_figures_as_full_weights(start, tmp_path):
    job = workload(tmp_path, "tied-qwen3", "grpo", precision="bf16", old_logprobs="rollout")
    job["training"] |= {"optimizer": "adamw", "learning_rate": 2e-5}
    rollout, found = task(replica(10, "b:0"), replica(5, "c:0")), {}
    for way in ("full", "delta"):
        plan = typed_plan(job, rollout=rollout | {"weight_sync": way}, others=task(replica(15, "a:0 a:1")))
        with start(plan, precision="fp32", steps=4) as running:
            first, steps = running.weights("actor_train"), [running.step(number) for number in range(1, 5)]
            trained = running.weights("actor_train")
            assert all(torch.equal(own, trained[name]) for name, own in running.weights("rollout").items())
            assert any(not torch.equal(own, first[name]) for name, own in trained.items())
            found[way] = [figures for _, figures, _ in steps]
    assert found["delta"] == found["full"]
    assert 0 < running.syncs[-1].received["c"] < sum(own.numel() for own in trained.values()) / 4

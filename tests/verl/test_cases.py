"""What goes wrong for people who run verl, as their public reports describe it, and the answer to each."""

import json
import re
from dataclasses import replace

import pytest
from pytest import approx

import hetrl
from hetrl.backends.verl.checking import check, read_placement
from hetrl.backends.verl.export import export
from hetrl.backends.verl.reading import read_launch
from hetrl.backends.verl.text.hints import Hints
from hetrl.cost.constants import GIB
from hetrl.cost.fitted import FITTED
from hetrl.spec.load import load_cluster
from tests.cases import gpus_of, link
from tests.verl.jobs import CLUSTERS, job

pytestmark = pytest.mark.usefixtures("no_comparison")

GRPO = {
    "algorithm.adv_estimator": "grpo",
    "data.train_batch_size": 64,
    "data.max_prompt_length": 512,
    "data.max_response_length": 512,
    "A.model.path": "Qwen/Qwen3-1.7B",
    "A.actor.ppo_mini_batch_size": 32,
    "A.actor.ppo_micro_batch_size_per_gpu": 1,
    "A.rollout.log_prob_micro_batch_size_per_gpu": 1,
    "A.rollout.name": "vllm",
    "A.rollout.tensor_model_parallel_size": 1,
    "trainer.nnodes": 1,
    "trainer.n_gpus_per_node": 8,
}
CAPPED = {"A.rollout.max_model_len": 1024}
OFFLOAD = {"A.actor.fsdp_config.param_offload": True, "A.actor.fsdp_config.optimizer_offload": True}


def nodes(gpu, *counts, **more):
    return {"nodes": [{"name": f"n{i}", "gpu": gpu, "gpus": count} | more for i, count in enumerate(counts)]}


@pytest.fixture
def verdict(tmp_path):
    def of(cluster, changes, placement=None, means=()):
        lines = (f"{key}={value}\n" for key, value in (GRPO | changes).items())
        (path := tmp_path / "overrides").write_text(re.sub(r"(?m)^A\.", "actor_rollout_ref.", "".join(lines)))
        reading = read_launch(str(path), hints := Hints(*means))
        return check(load_cluster(cluster), replace(reading, placement=placement), hints)

    return of


def advice(found):
    return [warning for warning in found.plan.estimate.warnings if warning.startswith("It would")]


def test_two_7b_models_train_on_two_h100s_only_with_offload():
    cluster = nodes("H100-SXM", 2, host_memory_gib=1024)
    plan = hetrl.plan(cluster, job(algorithm="ppo", actor="Qwen/Qwen2.5-7B"), evaluations=5)
    trainers = [plan.tasks[name] for name in ("actor_train", "critic_train")]
    assert all(own.offload or own.weights_on_cpu or own.optimizer_on_cpu for own in trainers)


def test_training_and_rollout_are_balanced_across_a_link_and_each_sync_is_charged():
    workload = job(mode="async", actor="Qwen/Qwen3-8B", prompts_per_step=768)
    found = hetrl.plan(CLUSTERS["apart"], workload, solver="split")
    assert [{gpu[0] for gpu in gpus_of(found.tasks[name])} for name in ("actor_train", "rollout")] == [
        {"h"},
        {"l"},
    ]
    typed = found.to_dict()
    typed["tasks"]["rollout"]["weight_sync"] = "full"
    whole = hetrl.evaluate(typed).estimate.transfers[0].seconds
    assert found.estimate.transfers[0].seconds <= whole
    assert 1 < whole / (8.19e9 * 16 / 10e9) < 2


def test_a_7b_sync_over_90_mbit_takes_22_minutes(verdict):
    cluster = nodes("H100-SXM", 4, 4)
    cluster["nodes"][0]["region"], cluster["nodes"][1]["region"] = "london", "sydney"
    cluster["links"] = [link("london", "sydney", 0.09, measured=["gbps"])]
    apart = {"trainer.v1.trainer_mode": "separate_async", "trainer.v1.separate_async.parameter_sync_step": 2}
    apart |= {
        "A.rollout.nnodes": 1,
        "A.rollout.n_gpus_per_node": 4,
        "A.rollout.checkpoint_engine.backend": "nccl",
    }
    found = verdict(cluster, apart | {"A.model.path": "Qwen/Qwen2.5-7B", "trainer.n_gpus_per_node": 4})
    assert found.plan.estimate.transfers[0].seconds / 60 == approx(22.5, abs=0.5)


@pytest.mark.parametrize(
    ("cluster", "changes", "words"),
    [
        (
            nodes("L40S", 4, 2),
            {"trainer.nnodes": 2, "trainer.n_gpus_per_node": 3},
            r"wait for ever.*n_gpus_per_node=2.*nnodes=3",
        ),
        (
            nodes("L40S", 4, 2),
            {"trainer.nnodes": 3, "trainer.n_gpus_per_node": 2, "A.rollout.tensor_model_parallel_size": 4},
            r"=4 does not divide the 6 GPUs.*1 or 2",
        ),
        (
            nodes("H100-SXM", 8, 8),
            {
                "A.model.path": "Qwen/Qwen2.5-14B",
                "A.actor.ulysses_sequence_parallel_size": 16,
                "trainer.nnodes": 2,
            },
            "1, 2, 4, 8 or 40",
        ),
        (
            nodes("H100-SXM", 7),
            {"data.train_batch_size": 256, "A.actor.ppo_mini_batch_size": 256, "trainer.n_gpus_per_node": 7}
            | {"A.actor.ppo_micro_batch_size_per_gpu": 2},
            "252 or 266",
        ),
        (nodes("H100-SXM", 1), {}, r"8 GPUs.*\b1\b"),
        (
            nodes("L4", 8),
            CAPPED | {"A.model.path": "Qwen/Qwen3-8B"},
            r"utilization=0.5 does not hold.*at least 0\.7",
        ),
    ],
)
def test_a_launch_that_will_not_start_is_told_the_nearest_that_would(verdict, cluster, changes, words):
    with pytest.raises(hetrl.NoFitError, match=f"(?s)will not start.*{words}"):
        verdict(cluster, changes)


def test_72b_with_50k_tokens_needs_its_sequences_split():
    lengths = {"prompt_tokens": 40_000, "response_tokens": 10_000, "prompts_per_step": 256}
    workload = job(algorithm="ppo", actor="Qwen/Qwen2.5-72B", engine="verl-fsdp", **lengths)
    plan = hetrl.plan(nodes("A100-SXM-80GB", 8, count=32, nic_gbps=800), workload, solver="uniform")
    assert plan.tasks["actor_train"].sequence_parallel > 1


def test_ppo_of_3b_does_not_fit_on_four_a10s_at_any_batch_size(verdict):
    model = "meta-llama/Llama-3.2-3B"
    ppo = {"algorithm.adv_estimator": "gae", "A.model.path": model, "critic.model.path": model}
    ppo |= {"critic.ppo_micro_batch_size_per_gpu": 1, "trainer.n_gpus_per_node": 4}
    found = verdict(nodes("A10", 4), ppo | CAPPED | {"A.rollout.gpu_memory_utilization": 0.4})
    assert all(
        found.phases[name].needed > found.phases[name].available for name in ("actor_train", "critic_train")
    )
    assert found.phases["actor_train"].needed > 23.9 * GIB
    assert "optimizer_offload=True" in advice(found)[0]
    assert "GRPO" in advice(found)[-1]


def test_an_engine_that_wakes_beside_resident_training_state_is_a_phase_of_its_own(verdict):
    launch = {"A.model.path": "Qwen/Qwen3-14B", "A.rollout.tensor_model_parallel_size": 2}
    found = verdict(nodes("H100-SXM", 8), launch | {"A.rollout.gpu_memory_utilization": 0.8})
    assert [task for task, phase in found.phases.items() if phase.needed > phase.available] == ["rollout"]
    assert "as it wakes" in found.plan.estimate.warnings[0]
    (lower,) = (re.search(r"utilization=(\S+)$", words) for words in advice(found) if "utilization" in words)
    for mend in (
        OFFLOAD | {"A.rollout.gpu_memory_utilization": 0.8},
        {"A.rollout.gpu_memory_utilization": lower[1]},
    ):
        assert verdict(nodes("H100-SXM", 8), launch | mend).plan.estimate.fits == "yes"


def test_72b_does_not_wake_on_eight_40gb_gpus(verdict):
    launch = {"A.model.path": "Qwen/Qwen2.5-72B", "A.rollout.tensor_model_parallel_size": 8}
    rollout = verdict(nodes("A100-SXM-40GB", 8), launch | CAPPED).phases["rollout"]
    assert rollout.terms["weights"] / GIB == approx(17, abs=0.2)
    assert rollout.needed > rollout.available


def test_logits_overflow_in_the_log_probability_pass_of_32b(verdict):
    launch = {"A.model.path": "Qwen/Qwen2.5-32B", "A.rollout.tensor_model_parallel_size": 4}
    launch |= {"data.max_response_length": 5632, "A.rollout.log_prob_micro_batch_size_per_gpu": 8}
    launch |= {
        "trainer.v1.trainer_mode": "separate_async",
        "trainer.v1.separate_async.parameter_sync_step": 2,
    }
    launch |= {
        "A.rollout.nnodes": 1,
        "A.rollout.n_gpus_per_node": 8,
        "A.rollout.checkpoint_engine.backend": "nccl",
    }
    launch |= {"A.rollout.n": 2}
    found = verdict(nodes("H800", 8, 8), launch, means=(512, 5632))
    scoring = found.phases["actor_logprob"]
    assert scoring.needed > scoring.available
    assert scoring.terms["logits"] / GIB / FITTED["allocator_slack"] == approx(2 * 13.91, rel=0.05)
    fused = verdict(nodes("H800", 8, 8), launch | {"A.model.use_fused_kernels": True}, means=(512, 5632))
    assert fused.phases["actor_logprob"].needed < scoring.available


def test_verls_own_least_recipe_for_32b_is_close_to_the_limit_whatever_is_offloaded(verdict):
    launch = {"model_engine": "megatron", "A.model.path": "Qwen/Qwen2.5-32B", "A.actor.use_kl_loss": True}
    launch |= {"A.actor.megatron.tensor_model_parallel_size": 8, "A.rollout.tensor_model_parallel_size": 8}
    launch |= {f"A.actor.megatron.{what}_offload": True for what in ("param", "optimizer")}
    launch |= {"A.ref.log_prob_micro_batch_size_per_gpu": 1, "data.max_prompt_length": 2048}
    found = verdict(nodes("H20-96GB", 8), launch | {"data.max_response_length": 6144})
    terms = found.phases["actor_train"].terms
    assert (terms["weights"] + terms["optimizer state"] + terms["gradients"]) / GIB == approx(68.6, abs=0.2)
    assert found.plan.estimate.fits == "marginal"


def test_what_sleeps_and_is_offloaded_must_fit_in_the_hosts_memory(verdict):
    launch = OFFLOAD | {"A.model.path": "Qwen/Qwen2.5-7B"}
    roomy, tight = (
        verdict(nodes("H100-SXM", 8, host_memory_gib=gib), launch).plan.estimate for gib in (512, 160)
    )
    assert (roomy.fits, tight.fits) == ("yes", "no")
    assert roomy.host_memory_gib["n0"] > 113
    assert "the host of n0" in tight.warnings[0]


def test_two_nodes_can_be_slower_than_one_and_the_plan_does_not_shard_across_them(verdict):
    cluster, launch = nodes("H100-SXM", 8, 8, nic_gbps=25), {"A.model.path": "Qwen/Qwen3-8B"}
    one, two = (verdict(cluster, launch | {"trainer.nnodes": count}).plan for count in (1, 2))
    assert two.estimate.step_seconds > one.estimate.step_seconds
    groups = {}
    for replica in hetrl.plan(cluster, two.workload).tasks["actor_train"].replicas:
        groups.setdefault(replica.shard_group, set()).add(replica.stages[0].gpus[0].partition(":")[0])
    assert {len(own) for own in groups.values()} == {1}


def test_a_placement_moves_the_pools_and_one_that_is_for_another_launch_stops_it(verdict, tmp_path):
    cluster = {
        "nodes": [{"name": "slow", "gpu": "L40S", "gpus": 8}, {"name": "fast", "gpu": "H100-SXM", "gpus": 8}]
    }
    unpinned = verdict(cluster, {}).plan
    exported = export(hetrl.plan(cluster, unpinned.workload, evaluations=5))
    (path := tmp_path / "export.json").write_text(json.dumps({"env": exported.env}))
    pinned = verdict(cluster, {}, read_placement(str(path))).plan
    assert [gpus_of(plan.tasks["rollout"])[0] for plan in (unpinned, pinned)] == ["slow:0", "fast:0"]
    with pytest.raises(hetrl.NoFitError, match="1 x 4 GPUs in the launch, and 1 x 8 in the placement"):
        verdict(cluster, {"trainer.n_gpus_per_node": 4}, exported.placement)
    with pytest.raises(hetrl.NoFitError, match="fast:0, which this cluster lacks"):
        verdict(nodes("L40S", 8), {}, exported.placement)


@pytest.mark.parametrize(
    ("engine", "moved", "bytes_left"),
    [
        ("dp", "", 12),
        ("dp", "optimizer", 4),
        ("dp", "param", 8),
        ("megatron", "", 18),
        ("megatron", "optimizer", 6),
    ],
)
def test_what_training_leaves_beside_rollout_follows_each_offload_flag(verdict, engine, moved, bytes_left):
    section = "A.actor.megatron" if engine == "megatron" else "A.actor.fsdp_config"
    launch = {"model_engine": engine, "trainer.n_gpus_per_node": 1}
    launch |= {f"{section}.{what}_offload": what == moved for what in ("param", "optimizer")}
    phases = verdict(nodes("H100-SXM", 1), launch).phases
    assert phases["rollout"].terms["the resident state of actor_train"] == approx(
        bytes_left * 1.72e9, rel=0.01
    )
    assert phases["actor_train"].needed == approx(sum(phases["actor_train"].terms.values()))


def test_state_is_divided_as_verl_divides_it(verdict):
    def state(changes):
        terms = verdict(nodes("H200", 8), changes).phases["actor_train"].terms
        return (terms["weights"] + terms["optimizer state"] + terms["gradients"]) / GIB

    whole = {"A.actor.fsdp_config.fsdp_size": 1}
    assert (
        state(whole | {"A.actor.ulysses_sequence_parallel_size": 8}) == state(whole) == approx(8 * state({}))
    )
    assert state({"A.model.lora_rank": 1}) == approx(state({}) / 4, rel=0.01)
    assert state({"A.model.lora_rank": 1, "A.actor.fsdp_config.model_dtype": "bf16"}) == approx(
        state({}) / 8, rel=0.01
    )
    experts = {"model_engine": "megatron", "A.model.path": "Qwen/Qwen3-30B-A3B"}
    experts |= {"A.actor.megatron.expert_model_parallel_size": 8, "A.rollout.tensor_model_parallel_size": 4}
    assert state(experts | {"A.actor.megatron.context_parallel_size": 8}) == approx(state(experts), rel=0.15)


def test_bf16_on_gpus_that_lack_it_will_not_start(verdict):
    with pytest.raises(hetrl.NoFitError, match="dtype"):
        verdict(nodes("V100-SXM2-32GB", 8), {})

"""Staleness, agents, rewards, adapters, FP8 and experts, against arithmetic done here."""

import pytest
from pytest import approx

import hetrl
from hetrl.cost.fitted import FITTED
from hetrl.cost.waiting import with_waiting
from tests.cases import TINY, cluster, link, replica, task, workload
from tests.cost.figures import (
    FAST,
    GIB,
    LAYER,
    PARAMETERS,
    SLOW_ARITHMETIC,
    SLOW_MEMORY,
    TABLE,
    TOKENS,
    arithmetic_seconds,
    estimate,
    seconds,
    sending_seconds,
    tiled,
    trainer,
)

COMPUTE, MEMORY, QUICK = (cluster(("a", 4), **gpu) for gpu in (SLOW_ARITHMETIC, SLOW_MEMORY, FAST))
TAILED = {"mode": "async", "response_tokens": {"mean": 100, "max": 8000}}
AGENT = {"turns": {"mean": 6, "max": 16}, "tool_seconds": {"mean": 200, "max": 3000}}
EXPERTS = TINY | {
    "model_type": "qwen3_moe",
    "num_experts": 16,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 2048,
}
# Rank 8 on the four matrices of attention, and the three of the feed-forward block.
ADAPTERS = 8 * 8 * (2 * 2048 + 2 * 1536 + 3 * 5120)


def rollout(nodes, live=256, **job):
    return seconds(nodes, "rollout", task(replica(256, "a:1", micro_batch=live)), **job)


def two_regions(gbps, **gpu):
    nodes = ("a", 1, {"region": "x"}), ("b", 1, {"region": "y"})
    return cluster(*nodes, links=[link("x", "y", gbps)], **gpu)


def across(nodes, weight_sync=None, **job):
    """The plan whose rollout is in the other region."""
    tasks = {
        "rollout": task(replica(256, "b:0", micro_batch=256), weight_sync=weight_sync),
        "actor_train": task(trainer(256, "a:0")),
    }
    return hetrl.evaluate({"cluster": nodes, "workload": workload(mode="async", **job), "tasks": tasks})


def sync_seconds(plan):
    return sum(own.seconds for own in plan.estimate.transfers if own.name == "actor weights")


def test_the_longest_response_has_as_many_steps_to_end_in_as_it_may_be_stale():
    one, two, four = (rollout(QUICK, max_staleness=steps, **TAILED) for steps in (1, 2, 4))
    tail = 8000 * 8 * FITTED["decode_layer_seconds.vllm_in_rl"]
    assert (one - two, two - four) == approx((tail / 2, tail / 4), rel=0.02)


def test_without_a_barrier_the_cache_sets_the_pace_and_the_longest_response_does_not():
    times = [
        rollout(QUICK, 2, max_staleness=8, **TAILED | {"response_tokens": {"mean": 100, "max": cap}})
        for cap in (4000, 8000)
    ]
    steps = 256 * 100 / 2
    fixed = (
        steps * 8 * FITTED["decode_layer_seconds.vllm_in_rl"] + 25600 * FITTED["sampling_seconds.vllm_in_rl"]
    )
    assert times == approx([fixed, fixed], rel=0.02)


def test_without_a_barrier_weights_travel_beside_the_tasks():
    nodes = two_regions(0.01, **FAST)
    waiting, streaming = (across(nodes, "full", max_staleness=steps).estimate for steps in (1, 4))
    transit = sending_seconds(2 * PARAMETERS, 0.01)
    assert streaming.step_seconds == approx(transit, rel=1e-3)
    assert waiting.step_seconds > transit + waiting.tasks["rollout"].seconds
    assert (
        streaming.bottleneck
        == "Waiting for the link between x and y takes 100% of the step, in the sync of new weights."
    )


def test_a_delta_sends_a_hundredth_of_the_weights_and_keeps_a_copy_on_the_host():
    full, delta = (across(two_regions(0.001), way, engine="verl-fsdp") for way in ("full", "delta"))
    assert sync_seconds(full) == approx(sending_seconds(2 * PARAMETERS, 0.001), rel=0.01)
    sending = sync_seconds(delta) - FITTED["server_pause_seconds"]
    assert sending == approx(sending_seconds(0.01 * 6 * PARAMETERS, 0.001), rel=0.02)
    ratio = full.estimate.step_seconds / delta.estimate.step_seconds
    assert f"With full weights the step would be {ratio:.2f} times" in " ".join(delta.estimate.assumptions)
    assert ["needs vLLM 0.29" in " ".join(own.estimate.warnings) for own in (full, delta)] == [False, True]
    more = delta.estimate.host_memory_gib["a"] - full.estimate.host_memory_gib["a"]
    assert more == approx(2 * PARAMETERS / GIB, rel=1e-3)


@pytest.mark.parametrize(
    ("gbps", "job", "chosen"),
    [
        (0.1, {}, "delta"),
        (100, {}, "full"),
        (0.1, {"precision": "fp16"}, "full"),
        (0.1, {"training": {"learning_rate": 1e-3}}, "full"),
    ],
)
def test_a_delta_is_chosen_where_it_pays(gbps, job, chosen):
    plan = across(two_regions(gbps, tflops=10), engine="verl-fsdp", **job)
    assert plan.tasks["rollout"].weight_sync == chosen


def test_the_longest_response_waits_for_all_its_turns_and_the_slowest_call():
    assert rollout(QUICK, **AGENT) == approx(15 * 200 + 3000, rel=1e-3)
    assert rollout(QUICK, mode="async", max_staleness=4, **AGENT) == approx((15 * 200 + 3000) / 4, rel=1e-3)


def test_a_response_that_waits_keeps_its_place_in_the_cache():
    assert rollout(QUICK, 16, **AGENT) == approx(15 * 6 * 200 + 6000, rel=1e-3)


def test_verl_computes_an_evicted_context_again():
    def generating(memory_gib, **job):
        nodes = cluster(("a", 2), memory_gib=memory_gib, **SLOW_ARITHMETIC)
        placed = task(replica(256, "a:1", micro_batch=16), memory_share=0.9)
        return seconds(nodes, "rollout", placed, engine="verl-fsdp", **job)

    assert generating(40, turns=5) == generating(40)
    # About 3/4 of the responses lose a context of 384 tokens, four times each.
    again = arithmetic_seconds(0.75 * 256 * 4 * 384 * 8 * 2 * LAYER)
    assert generating(1, turns=5) - generating(1) == approx(again, rel=0.2)


def test_other_responses_use_the_gpu_while_one_waits():
    assert with_waiting(100, 0, 30) == 100
    assert with_waiting(100, 100, 30) == 130
    both = with_waiting(100, 40, 30)
    assert both == approx(30 + 40 / (1 - 60 / both))


def test_tool_tokens_are_read_by_rollout_and_pass_through_training():
    tools = {"turns": 3, "tool_tokens": 128, "responses_per_prompt": 1, "prompts_per_step": 256}
    found = estimate(COMPUTE, {}, **tools).tasks
    written = estimate(COMPUTE, {}, response_tokens=512).tasks
    assert found["actor_train"].seconds == approx(written["actor_train"].seconds)
    plain = estimate(COMPUTE, {}, **tools | {"tool_tokens": 0}).tasks
    read = arithmetic_seconds(256 * 256 * 8 * 2 * LAYER)
    assert found["rollout"].seconds - plain["rollout"].seconds == approx(read, rel=0.15)


def test_a_prompt_is_read_once_for_all_its_responses():
    long = {"prompt_tokens": 8192, "response_tokens": 1}
    shared, alone = (
        rollout(COMPUTE, prompts_per_step=256 // group, responses_per_prompt=group, **long)
        for group in (16, 1)
    )
    assert shared == approx(alone / 16, rel=0.01)


def test_verl_deals_a_prompts_responses_to_every_replica():
    long = {"prompt_tokens": 8192, "response_tokens": 1, "prompts_per_step": 16, "responses_per_prompt": 16}
    placed = task(*(replica(64, f"a:{gpu}", micro_batch=64) for gpu in range(4)))
    dealt, grouped = (
        seconds(COMPUTE, "rollout", placed, engine=name, **long) for name in ("verl-fsdp", "torch")
    )
    assert dealt == approx(4 * grouped, rel=0.01)


def test_oversampling_is_more_responses_for_rollout_and_the_reward_model_alone():
    tasks = {"reward": task(replica(256, "a:0", micro_batch=1))}
    plain, more = (estimate(COMPUTE, tasks, reward=TINY, oversampling=times).tasks for times in (1, 3))
    ratios = {name: more[name].seconds / plain[name].seconds for name in plain}
    assert ratios == approx({"rollout": 3, "reward": 3, "actor_train": 1}, rel=1e-3)


def test_each_epoch_repeats_the_updates_and_their_syncs():
    nodes, placed = two_regions(1), task(trainer(128, "a:0"), trainer(128, "b:0"))
    one, four = (seconds(nodes, "actor_train", placed, epochs_per_step=epochs) for epochs in (1, 4))
    assert four == approx(4 * one)


def test_a_reward_function_is_called_by_each_replica_or_by_verls_eight_workers():
    assert rollout(QUICK, reward_seconds=10) - rollout(QUICK) == approx(256 * 10)
    assert rollout(QUICK, reward_seconds=10, engine="verl-fsdp") == approx(256 * 10 / 8)


def test_a_judge_writes_as_rollout_does():
    placed = task(replica(256, "a:0", micro_batch=256))
    short, long = (seconds(MEMORY, "reward", placed, reward=TINY, reward_tokens=n) for n in (1, 513))
    alike = {"prompt_tokens": 512, "prompts_per_step": 256, "responses_per_prompt": 1}
    first, last = (rollout(MEMORY, response_tokens=n, **alike) for n in (1, 513))
    assert long - short == approx(last - first)


def test_frozen_weights_get_no_gradient():
    full, adapted = (
        estimate(COMPUTE, {}, lora=lora).tasks["actor_train"].seconds for lora in (None, {"rank": 1})
    )
    assert full - adapted == approx(
        arithmetic_seconds(TOKENS * 2 * (8 * LAYER * tiled(512) + TABLE)), rel=0.01
    )


def test_larger_adapters_take_longer():
    small, large = (estimate(COMPUTE, {}, lora={"rank": n}).tasks["actor_train"].seconds for n in (1, 256))
    assert large > 1.15 * small


def test_an_async_rollout_that_ends_early_is_not_the_bottleneck():
    tasks = {name: task(replica(256, "a:1")) for name in ("reference", "actor_logprob", "actor_train")}
    tasks["rollout"] = task(replica(256, "a:0", micro_batch=10))
    found = estimate(COMPUTE, tasks, mode="async", reference=TINY, old_logprobs="recompute")
    assert found.tasks["actor_train"].seconds < found.tasks["rollout"].seconds < 0.95 * found.step_seconds
    assert "60% in actor_train" in found.bottleneck
    assert "rollout" not in found.bottleneck


def test_only_adapters_have_an_optimizer_and_are_sent():
    full, adapted = (across(two_regions(0.001), "full", lora=lora) for lora in (None, {"rank": 8}))
    assert sync_seconds(adapted) == approx(sending_seconds(2 * ADAPTERS, 0.001), rel=0.05)
    saved = full.estimate.peak_memory_gib["a:0"] - adapted.estimate.peak_memory_gib["a:0"]
    assert saved == approx((16 * PARAMETERS - 18 * ADAPTERS) / GIB, rel=0.03)


def test_fp8_halves_what_a_layer_reads_and_holds():
    one = {"prompts_per_step": 1, "responses_per_prompt": 1, "prompt_tokens": 1}
    tasks = {"rollout": task(replica(1, "a:1")), "actor_train": task(trainer(1, "a:0"))}
    plain, fp8 = (estimate(MEMORY, tasks, rollout_precision=kind, **one) for kind in ("bf16", "fp8"))
    saved = 256 * 8 * LAYER / (0.1e9 * FITTED["memory_efficiency"])
    assert plain.tasks["rollout"].seconds - fp8.tasks["rollout"].seconds == approx(saved, rel=1e-3)
    assert plain.peak_memory_gib["a:1"] - fp8.peak_memory_gib["a:1"] == approx(8 * LAYER / GIB, rel=1e-3)


@pytest.mark.parametrize(("gpu", "faster"), [("H100-SXM", True), ("A100-SXM-80GB", False)])
def test_fp8_speeds_up_products_only_where_the_gpu_has_it(gpu, faster):
    nodes, job = (
        {"nodes": [{"name": "a", "gpu": gpu, "gpus": 2}]},
        {"prompt_tokens": 2048, "response_tokens": 1},
    )
    plain, fp8 = (rollout(nodes, rollout_precision=kind, **job) for kind in ("bf16", "fp8"))
    assert (fp8 < 0.95 * plain) == faster


def test_rollout_divides_its_experts_and_sends_tokens_over_the_real_link():
    def generating(ways):
        placed = task(
            replica(128, "a:0", micro_batch=128), replica(128, "b:0", micro_batch=128), expert_parallel=ways
        )
        return estimate(two_regions(0.001), {"rollout": placed}, actor=EXPERTS, engine="verl-fsdp")

    whole, divided = generating(1), generating(2)
    experts = 8 * 16 * 3 * 1024 * 2048
    assert whole.peak_memory_gib["b:0"] - divided.peak_memory_gib["b:0"] == approx(experts / GIB, rel=0.15)
    # A replica reads all 64 prompts. Half of a token's two experts are abroad, and it comes back from them.
    sent = (64 * 256 + 128 * 256) * 8 * 2 * 2 * 1024
    assert divided.tasks["rollout"].seconds == approx(sending_seconds(sent, 0.001), rel=0.01)


def test_todays_rocm_generates_about_as_its_bandwidth_allows():
    times = {
        gpu: rollout({"nodes": [{"name": "a", "gpu": gpu, "gpus": 2}]}, actor=TINY, response_tokens=4096)
        for gpu in ("MI300X", "A100-SXM-80GB", "B200-SXM")
    }
    assert times["B200-SXM"] < times["MI300X"] < times["A100-SXM-80GB"]


def test_what_is_not_modelled_is_named_and_widens_the_error():
    plain, odd = (estimate(QUICK, {}, unmodelled=names) for names in (None, ["a teacher model"]))
    assert odd.likely_error == approx((plain.likely_error**2 + 0.25**2) ** 0.5, abs=2e-3)
    assert "a teacher model" in odd.assumptions[0]

"""Each task's time, against arithmetic done here."""

import pytest
from pytest import approx

from hetrl import InputError
from hetrl.backends.registry import evaluator_for
from hetrl.cost import constants
from hetrl.cost.fitted import FITTED
from hetrl.spec.load import load_cluster, load_workload
from tests.cases import TINY, cluster, link, replica, task, workload
from tests.cost.figures import (
    FAST,
    KV_BYTES,
    LAYER,
    PARAMETERS,
    SLOW_ARITHMETIC,
    SLOW_MEMORY,
    TABLE,
    TOKENS,
    arithmetic_seconds,
    attention_flops,
    estimate,
    layer_flops,
    reading_seconds,
    seconds,
    sending_seconds,
    tiled,
    trainer,
)

COMPUTE = cluster(("a", 4), **SLOW_ARITHMETIC)
MEMORY = cluster(("a", 8), **SLOW_MEMORY)
BODY = TOKENS * 8 * layer_flops(context=256)
HEAD = TOKENS * 2 * TABLE


def test_a_forward_pass_is_two_operations_a_parameter_and_attention():
    found = seconds(COMPUTE, "reference", task(replica(256, "a:0", micro_batch=1)), reference=TINY)
    assert found == approx(arithmetic_seconds(BODY + HEAD), rel=1e-3)


def test_a_reward_model_has_no_vocabulary_projection():
    assert seconds(COMPUTE, "reward", task(replica(256, "a:0", micro_batch=1)), reward=TINY) == approx(
        arithmetic_seconds(BODY), rel=1e-3
    )


@pytest.mark.parametrize(("recompute", "passes"), [(False, 3), (True, 4)])
def test_training_is_three_passes_and_recomputation_a_fourth(recompute, passes):
    found = seconds(COMPUTE, "actor_train", task(trainer(256, "a:0", recompute=recompute)))
    assert found == approx(arithmetic_seconds(passes * BODY + 3 * HEAD), rel=1e-3)


def test_tensor_parallelism_divides_the_arithmetic():
    found = seconds(COMPUTE, "actor_train", task(trainer(256, "a:0 a:1 a:2 a:3")))
    assert found == approx(arithmetic_seconds(3 * (BODY + HEAD)) / 4, rel=2e-3)


def test_a_product_of_few_rows_pays_for_a_whole_tile():
    found = seconds(
        COMPUTE,
        "reward",
        task(replica(256, "a:0", micro_batch=1)),
        reward=TINY,
        prompt_tokens=1,
        response_tokens=1,
    )
    assert found == approx(arithmetic_seconds(256 * 8 * 2 * LAYER * FITTED["matmul_tile_rows"]), rel=0.01)


def test_the_slowest_replica_sets_the_time():
    found = seconds(COMPUTE, "actor_train", task(trainer(192, "a:0"), trainer(64, "a:1")))
    assert found == approx(0.75 * arithmetic_seconds(3 * (BODY + HEAD)), rel=1e-3)


def test_a_replica_with_longer_sequences_pays_for_their_attention():
    replicas = replica(128, "a:0", tokens=128 * 768, micro_batch=1), replica(128, "a:1", tokens=128 * 256)
    lengths = {"mean": 256, "max": 768}
    found = seconds(COMPUTE, "reward", task(*replicas), reward=TINY, response_tokens=lengths)
    # Lengths that pass x with probability (1 - x / 768)^2 have a variance of 256^2 / 2.
    context = 768 / 2 * (1 + 256**2 / 2 / 512**2)
    assert found == approx(arithmetic_seconds(128 * 768 * 8 * layer_flops(context, rows=768)), rel=1e-3)


@pytest.mark.parametrize("updates", [1, 64])
def test_a_pipeline_fills_and_drains_at_every_update(updates):
    first = arithmetic_seconds(3 * BODY / 2) / 256
    last = first + arithmetic_seconds(3 * HEAD) / 256
    found = seconds(COMPUTE, "actor_train", task(trainer(256, "a:0", "a:1")), updates_per_step=updates)
    assert found == approx(updates * (first + 256 / updates * last), rel=1e-3)


def test_tensor_parallelism_pays_four_all_reduces_a_layer_in_training():
    slow_bus = cluster(("a", 2, {"gpu_link_gbyte_s": 0.001}), **FAST)
    found = seconds(slow_bus, "actor_train", task(trainer(256, "a:0 a:1")))
    assert found == approx(4 * 8 * TOKENS * 1024 * 2 / 1e6, rel=1e-3)


def test_full_sharding_moves_the_weights_twice_and_fp32_gradients_once_at_every_micro_batch():
    slow_bus = cluster(("a", 2, {"gpu_link_gbyte_s": 0.001}), **FAST)
    replicas = (trainer(128, gpu, sharding="full", micro_batch=8) for gpu in ("a:0", "a:1"))
    half_of_the_layers = 8 * LAYER * 2 / 2
    assert seconds(slow_bus, "actor_train", task(*replicas)) == approx(
        16 * (2 + 2) * half_of_the_layers / 1e6, rel=1e-3
    )


def test_a_stage_that_splits_sequences_gathers_its_shards_over_its_own_links():
    slow_network = cluster(("a", 1, {"nic_gbps": 0.001}), ("b", 1), **FAST)

    def taken(sharding):
        one = trainer(256, "a:0 b:0", sharding=sharding, micro_batch=1)
        return seconds(slow_network, "actor_train", task(one, sequence_parallel=2))

    assert taken("full") > 2 * taken("optimizer")


EXPERTS = TINY | {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}
EXPERT = 3 * 1024 * 4096


def test_only_the_active_experts_compute():
    found = seconds(COMPUTE, "reward", task(replica(256, "a:0", micro_batch=256)), reward=EXPERTS)
    one_more_expert_and_the_router = EXPERT + 8 * 1024
    layer = layer_flops(context=256, rows=TOKENS) + 2 * one_more_expert_and_the_router
    assert found == approx(arithmetic_seconds(TOKENS * 8 * layer), rel=1e-3)


@pytest.mark.parametrize("link", ["gpu_link_gbyte_s", "nic_gbps"])
def test_expert_parallelism_sends_tokens_to_the_other_replicas_experts_and_back(link):
    nodes = cluster(("a", 2, {link: 0.001}), ("b", 1), **FAST)
    gpus = ("a:0", "a:1" if link == "gpu_link_gbyte_s" else "b:0")
    found = seconds(
        nodes, "reward", task(*(replica(128, gpu) for gpu in gpus), expert_parallel=2), reward=EXPERTS
    )
    size = TOKENS / 2 * 8 * 2 * 1024 * 2  # each token has two experts, one of them away, and comes back
    assert found == approx(
        size / 1e6 if link == "gpu_link_gbyte_s" else sending_seconds(size, 0.001), rel=0.01
    )


@pytest.mark.parametrize(
    ("name", "model", "choices", "message"),
    [
        ("reward", TINY, [{}, {}], "has no experts"),
        ("reward", EXPERTS, [{}], "must divide 8 experts and 1 replicas; use 1"),
        ("reward", EXPERTS, [{"sharding": "full"}] * 2, "cannot go with expert_parallel"),
        ("reward", EXPERTS, [{"micro_batch": 1}, {"micro_batch": 2}], "the same stages and choices"),
    ],
)
def test_expert_parallelism_that_cannot_run_is_refused(name, model, choices, message):
    replicas = (replica(256 // len(choices), f"a:{gpu}", **own) for gpu, own in enumerate(choices))
    tasks = {"reward": task(replica(256, "a:0")), name: task(*replicas, expert_parallel=2)}
    with pytest.raises(InputError, match=message):
        estimate(COMPUTE, tasks, actor=model, reward=model)


def test_launching_kernels_is_a_floor_under_small_micro_batches():
    found = seconds(
        cluster(("a", 1), **FAST), "reward", task(replica(256, "a:0", micro_batch=1)), reward=TINY
    )
    assert found == approx(256 * 8 * FITTED["launch_seconds"], rel=0.01)


def test_rollout_computes_prompts_and_responses_once():
    prefill = workload()["prompts_per_step"] * 256 * 8 * layer_flops(context=128, rows=TOKENS)
    decode = 256 * 256 * (8 * (2 * LAYER * tiled(256) + attention_flops(context=384)) + 2 * TABLE)
    assert estimate(COMPUTE, {}).tasks["rollout"].seconds == approx(
        arithmetic_seconds(prefill + decode), rel=2e-3
    )


def test_a_driver_adds_time_for_the_padded_batch():
    _, other = estimate(COMPUTE, {}, engine="verl", response_tokens={"mean": 10, "max": 744}).transfers
    assert other.seconds == approx(256 * 1000 * FITTED["driver_token_seconds"])


def test_every_wave_of_a_small_cache_reads_the_weights_again():
    def generating(live):
        return seconds(MEMORY, "rollout", task(replica(256, "a:0", micro_batch=live)))

    weights = 2 * (8 * LAYER + TABLE)
    assert generating(16) - generating(32) == approx(8 * 256 * reading_seconds(weights), rel=1e-3)


def test_each_decode_step_reads_every_live_cache():
    job = {"prompt_tokens": 1, "response_tokens": 16384}
    found = seconds(MEMORY, "rollout", task(replica(256, "a:0", micro_batch=256)), **job)
    caches = 256 * 16384 * (1 + 16384 / 2) * KV_BYTES
    weights = 16384 * 2 * (8 * LAYER + TABLE)
    assert found == approx(reading_seconds(caches, "cache_efficiency") + reading_seconds(weights), rel=0.03)


def test_the_longest_response_is_a_floor_that_more_gpus_do_not_lower():
    spread = task(*(replica(32, f"a:{i}") for i in range(8)))
    found = seconds(MEMORY, "rollout", spread, prompt_tokens=1, response_tokens={"mean": 2, "max": 4000})
    assert found == approx(4000 * reading_seconds(2 * (8 * LAYER + TABLE)), rel=0.01)


def test_each_token_pays_the_latency_of_a_pipeline_both_ways():
    nodes = ("a", 1, {"region": "x"}), ("b", 1, {"region": "y"})
    far = cluster(*nodes, links=[link("x", "y", 100, latency_ms=500)], **FAST)
    assert seconds(far, "rollout", task(replica(256, "a:0", "b:0"))) == approx(256 * 2 * 0.5, rel=0.02)


@pytest.mark.parametrize("factor", [0.5, 2])
def test_a_correction_scales_the_gpus_and_not_the_hops(factor):
    def generating(latency_ms, factor):
        nodes = ("a", 1, {"region": "x"}), ("b", 1, {"region": "y"})
        far = cluster(*nodes, links=[link("x", "y", 1e6, latency_ms=latency_ms)])
        far["corrections"] = {"tasks": {"rollout": {"round": factor}}}
        return seconds(far, "rollout", task(replica(256, "a:0", "b:0", micro_batch=1)))

    assert generating(0, factor) == approx(factor * generating(0, 1), rel=0.04)
    assert generating(50, factor) - generating(0, factor) == approx(256 * 256 * 2 * 0.05, rel=0.01)


def test_an_offloaded_trainer_copies_its_state_in_and_out():
    def training(offload):
        return seconds(COMPUTE, "actor_train", task(trainer(256, "a:0"), offload=offload))

    assert training(True) - training(False) == approx(
        2 * 14 * PARAMETERS / (25e9 * constants.HOST_COPY_EFFICIENCY)
    )


def test_a_profiled_cpu_that_is_twice_as_slow_takes_twice_as_long_to_decode():
    def decoding(layer_ms, cpu=True):
        nodes = cluster(("a", 1), layer_ms=layer_ms, cpu=cpu, **FAST)
        return seconds(nodes, "rollout", task(replica(256, "a:0", micro_batch=1)))

    assert decoding(4) == approx(2 * decoding(2), rel=0.01)
    # A CPU launches every layer of every token, and vLLM replays CUDA graphs.
    assert decoding(2, cpu=False) < 256 * 256 * 8 * 2e-3 < decoding(2)


def test_each_static_batch_on_a_cpu_waits_for_its_longest_response():
    def generating(sequences, cpu):
        nodes, job = (
            cluster(("a", 1), layer_ms=2, cpu=cpu, **FAST),
            {"response_tokens": {"mean": 10, "max": 1000}},
        )
        return seconds(nodes, "rollout", task(replica(256, "a:0", micro_batch=sequences)), **job)

    assert generating(4, cpu=True) > 20 * generating(256, cpu=True)
    assert generating(4, cpu=False) < 2 * generating(256, cpu=False)


def test_a_stage_does_not_compute_while_its_gradients_cross_a_hop():
    def training(gbps):
        nodes = ("a", 4, {"region": "x"}), ("b", 4, {"region": "y"})
        far = cluster(*nodes, links=[link("x", "y", gbps, latency_ms=0.001)], **FAST | {"tflops": 0.01})
        return seconds(
            far,
            "actor_train",
            task(trainer(256, *(f"{node}:{i}" for node in "ab" for i in range(4)))),
            actor=TINY | {"vocab_size": 16},
        )

    assert training(0.001) - training(1000) == approx(sending_seconds(TOKENS * 1024 * 2, 0.001), rel=0.05)


@pytest.mark.parametrize(("kind", "figure"), [({}, "tflops"), ({"cpu": True}, "fp32_tflops")])
def test_a_measured_rate_is_what_is_sustained_and_a_cpu_has_only_fp32(kind, figure):
    nodes = cluster(("a", 1), **kind, **FAST | {figure: 0.01, "measured": [figure]})
    evaluator = evaluator_for(load_cluster(nodes), load_workload(workload()))
    assert evaluator.topology.classes[0].device.flops == approx(1e10)

"""Traffic on links so slow that nothing else counts."""

import pytest
from pytest import approx

from tests.cases import TINY, cluster, link, replica, task
from tests.cost.figures import FAST, PARAMETERS, TABLE, TOKENS, estimate, seconds, sending_seconds, trainer

SLOW = 0.001
MODEL = 2 * PARAMETERS
ONE_COPY = sending_seconds(MODEL, SLOW)
GRADIENTS = 2 * ONE_COPY  # in fp32
ACTIVATIONS = TOKENS * 1024 * 2


def regions(*links, **nodes):
    """Each node has four GPUs, and is given with its region."""
    return cluster(*((name, 4, {"region": region}) for name, region in nodes.items()), links=links, **FAST)


def spread(*gpus, make=trainer):
    return task(*(make(256 // len(gpus), gpu) for gpu in gpus))


def weight_move(network, *rollout_gpus):
    rollout = spread(*rollout_gpus, make=replica) | {"weight_sync": "full"}
    (move,) = estimate(network, {"rollout": rollout}).transfers
    return move.seconds


TWO = regions(link("x", "y", SLOW), a="x", b="x", c="y", d="y")


@pytest.mark.parametrize("updates", [1, 4])
def test_gradients_cross_a_link_once_an_update_however_many_replicas_there_are(updates):
    for gpus in (["a:0", "c:0"], ["a:0", "c:0", "a:1", "c:1", "b:0", "d:0", "b:1", "d:1"]):
        found = seconds(TWO, "actor_train", spread(*gpus), updates_per_step=updates)
        assert found == approx(updates * GRADIENTS, rel=1e-3)


def test_a_ring_of_four_nodes_sends_one_and_a_half_copies_through_each_nic():
    slow_nics = cluster(*((name, 2, {"nic_gbps": SLOW}) for name in "abcd"), **FAST)
    gpus = [f"{name}:{index}" for name in "abcd" for index in range(2)]
    assert seconds(slow_nics, "actor_train", spread(*gpus)) == approx(1.5 * GRADIENTS, rel=1e-3)


def test_nodes_do_not_share_a_per_node_link():
    own = regions(link("x", "y", SLOW, per_node=True), a="x", b="x", c="y", d="y")
    assert seconds(own, "actor_train", spread("a:0", "b:0", "c:0", "d:0")) == approx(GRADIENTS / 2, rel=1e-3)


def test_pipelines_divide_the_link_that_they_cross():
    pipelines = task(replica(128, "a:0", "c:0", micro_batch=1), replica(128, "b:0", "d:0", micro_batch=1))
    assert seconds(TWO, "reward", pipelines, reward=TINY) == approx(
        sending_seconds(ACTIVATIONS, SLOW), rel=1e-3
    )


def test_each_direction_of_a_link_is_its_own():
    pipelines = task(replica(128, "a:0", "c:0", micro_batch=1), replica(128, "d:0", "b:0", micro_batch=1))
    assert seconds(TWO, "reward", pipelines, reward=TINY) == approx(
        sending_seconds(ACTIVATIONS / 2, SLOW), rel=1e-3
    )


def test_tasks_that_run_side_by_side_divide_a_link():
    tasks = {
        "critic_value": task(replica(256, "a:2")),
        "actor_train": spread("a:0", "c:0"),
        "critic_train": spread("b:0", "d:0"),
    }
    found = estimate(TWO, tasks, algorithm="ppo").tasks
    critic = sending_seconds(4 * (PARAMETERS - TABLE), SLOW)
    assert found["critic_train"].seconds == approx(2 * critic, rel=1e-3)
    assert found["actor_train"].seconds == approx(GRADIENTS + critic, rel=1e-3)


def test_weights_cross_a_slow_link_once_and_then_fan_out():
    assert weight_move(TWO, "c:0") == approx(ONE_COPY, rel=1e-3)
    assert weight_move(TWO, "c:0", "c:1", "d:0", "d:1") == approx(ONE_COPY, rel=1e-3)


def test_weights_are_passed_on_by_a_region_that_has_a_better_link():
    links = link("x", "y", 4 * SLOW), link("y", "z", 2 * SLOW), link("x", "z", SLOW)
    network = regions(*links, a="x", b="y", c="z")
    assert weight_move(network, "b:0", "c:0") == approx(ONE_COPY / 2, rel=1e-3)


def test_regions_with_no_link_talk_over_the_widest_path():
    links = link("x", "y", 8 * SLOW), link("y", "z", 2 * SLOW), link("x", "w", SLOW), link("w", "z", 100)
    assert weight_move(regions(*links, a="x", b="y", c="z", d="w"), "c:0") == approx(ONE_COPY / 2, rel=1e-3)


def test_weights_are_handed_to_vllm_even_on_the_trainers_gpu_and_whole_to_each_of_a_stage():
    slow_bus = cluster(("a", 2, {"gpu_link_gbyte_s": SLOW}), **FAST)
    for gpus in ("a:0", "a:0 a:1"):
        assert weight_move(slow_bus, gpus) == approx(MODEL / 1e6, rel=1e-2)


def test_on_cpus_a_task_laid_out_like_its_trainer_moves_no_weights():
    cpus = cluster(("a", 2), cpu=True)
    assert estimate(cpus, {}).transfers == ()
    assert estimate(cpus, {"rollout": task(replica(256, "a:0 a:1"))}).transfers[0].seconds > 0


def test_tied_embeddings_at_both_ends_of_a_pipeline_sum_their_gradients():
    pipeline, tied = task(trainer(256, "a:0", "c:0")), TINY | {"tie_word_embeddings": True}
    extra = seconds(TWO, "actor_train", pipeline, actor=tied) - seconds(TWO, "actor_train", pipeline)
    assert extra == approx(sending_seconds(4 * TABLE, SLOW), rel=1e-3)


def test_tensor_ranks_that_swap_nodes_swap_their_halves():
    nodes = cluster(("a", 1, {"nic_gbps": SLOW}), ("b", 1, {"nic_gbps": SLOW}), **FAST)
    tasks = {"rollout": task(replica(256, "b:0 a:0")), "actor_train": task(trainer(256, "a:0 b:0"))}
    assert ONE_COPY / 4 <= estimate(nodes, tasks).transfers[0].seconds <= ONE_COPY / 2 * 1.001


def test_the_batch_travels_to_the_tasks_that_read_it():
    found = estimate(TWO, {"rollout": task(replica(256, "c:0"))}).tasks
    ids_and_logprobs = 8 * TOKENS
    waited = found["actor_train"].start_seconds - found["rollout"].seconds
    assert waited == approx(sending_seconds(ids_and_logprobs, SLOW), rel=1e-3)

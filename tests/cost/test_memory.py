"""Peaks, against bytes counted here."""

import pytest
from pytest import approx

from hetrl.cost.fitted import FITTED
from tests.cases import TINY, cluster, replica, task
from tests.cost.figures import GIB, KV_BYTES, LAYER, PARAMETERS, TABLE, estimate, trainer

NODE = cluster(("a", 8))
# With sequences this short, activations and logits vanish beside the model.
SHORT = {"prompt_tokens": 1, "response_tokens": 1}
FOUR = ["a:1", "a:2", "a:3", "a:4"]
# In the gradient sync, the largest unit in fp32 and what arrives for it.
SYNCED = 2 * 4 * TABLE
IN_PASSING = 2 * TABLE + SYNCED  # with a table's gradient before it is added in fp32
GATHERED = 2 * 4 * LAYER + 4 * 2 * TABLE  # two layers and both tables, with their gradients


def held(tasks, gpu="a:1", **job):
    return estimate(NODE, tasks, **job).peak_memory_gib[gpu] * GIB - FITTED["reserve_gib"] * GIB


@pytest.mark.parametrize(
    ("sharding", "choices", "size"),
    [
        ("none", {}, 18 * PARAMETERS + IN_PASSING),
        ("optimizer", {}, (6 + 12 / 4) * PARAMETERS + IN_PASSING),
        ("full", {}, 18 / 4 * PARAMETERS + GATHERED + 4 * LAYER + SYNCED),
        ("none", {"optimizer_on_cpu": True}, 6 * PARAMETERS + IN_PASSING),
        ("none", {"weights_on_cpu": True}, GATHERED + SYNCED),
    ],
)
def test_training_state_under_each_sharding(sharding, choices, size):
    placed = task(*(trainer(64, gpu, sharding=sharding) for gpu in FOUR), **choices)
    assert held({"actor_train": placed}, **SHORT) == approx(size, rel=0.02)


def test_expert_parallelism_divides_the_experts_and_nothing_else():
    experts = TINY | {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}

    def weights(ways):
        placed = task(
            *(replica(64, gpu, micro_batch=1, sharding="none") for gpu in FOUR), expert_parallel=ways
        )
        return held({"reward": placed}, reward=experts, **SHORT)

    assert weights(1) - weights(4) == approx(2 * 8 * 6 * 3 * 1024 * 4096, rel=1e-3)


def test_tied_embeddings_are_held_once_by_one_stage_and_twice_by_a_pipeline():
    job = SHORT | {"reference": TINY | {"tie_word_embeddings": True}}
    whole, halves = ({"reference": task(replica(256, *s, micro_batch=1))} for s in (["a:1"], ["a:1", "a:2"]))
    assert held(whole, **job) == approx(2 * (8 * LAYER + TABLE), rel=0.005)
    assert [held(halves, gpu, **job) for gpu in ("a:1", "a:2")] == approx(
        [2 * (4 * LAYER + TABLE)] * 2, rel=0.005
    )


def test_activations_and_logits_are_those_of_the_longest_sequence():
    def growth(recompute):
        tasks = {"actor_train": task(trainer(256, "a:1", recompute=recompute))}
        short, long = (held(tasks, response_tokens={"mean": 100, "max": n}) for n in (1000, 2000))
        return (long - short) / 1000 / FITTED["allocator_slack"]

    # Residuals and norms; query, key, value and output; four feed-forward tensors.
    layer = 2 * (4 * 1024 + (1024 + 512 + 512 + 1024) + 4 * 4096)
    logits = 3 * 2 * 32000
    # What is kept has attention's output twice, and one feed-forward tensor fewer.
    assert growth(recompute=False) == approx(8 * (layer + 2 * (1024 - 4096)) + layer + logits, rel=1e-3)
    assert growth(recompute=True) == approx(8 * 2 * 1024 + layer + logits, rel=1e-3)


@pytest.mark.parametrize(("width", "ways"), [(1, 1), (2, 2), (8, 4)])
def test_the_kv_cache_splits_no_further_than_its_heads(width, ways):
    gpus = " ".join(f"a:{i}" for i in range(width))
    tasks = {"rollout": task(replica(256, gpus, micro_batch=100)), "actor_train": task(trainer(256, "b:0"))}
    two = cluster(("a", 8), ("b", 1))
    short, long = (estimate(two, tasks, response_tokens=n).peak_memory_gib["a:0"] for n in (1000, 2000))
    assert (long - short) * GIB == approx(100 * 1000 * KV_BYTES / ways, rel=1e-3)


def test_an_idle_model_stays_on_the_gpu_or_waits_on_the_host():
    def peaks(offload):
        found = estimate(
            NODE, {"reward": task(replica(256, "a:0", micro_batch=1), offload=offload)}, reward=TINY
        )
        return found.peak_memory_gib["a:0"] * GIB, found.host_memory_gib["a"] * GIB

    weights = 2 * (8 * LAYER + TABLE)
    (resident, empty_host), (offloaded, host) = peaks(offload=False), peaks(offload=True)
    assert empty_host == 0
    assert [resident - offloaded, host] == approx([weights, weights], rel=1e-3)


def test_a_micro_batch_larger_than_the_share_takes_no_more_memory():
    whole, larger = ({"actor_train": task(trainer(256, "a:1", micro_batch=n))} for n in (256, 1000))
    assert estimate(NODE, whole).peak_memory_gib == estimate(NODE, larger).peak_memory_gib


@pytest.mark.parametrize(("room", "fits"), [(1.2, "yes"), (1.02, "marginal"), (0.98, "no")])
def test_fits_follows_the_fullest_gpu(room, fits):
    tasks = {"actor_train": task(trainer(256, "a:1", micro_batch=64))}
    peak = estimate(NODE, tasks).peak_memory_gib["a:1"]
    found = estimate(cluster(("a", 8), memory_gib=room * peak), tasks)
    assert found.fits == fits
    assert len(found.warnings) == (fits != "yes")
    assert all("actor_train" in warning and "activations" in warning for warning in found.warnings)


def test_a_full_host_does_not_fit():
    found = estimate(
        cluster(("a", 1, {"host_memory_gib": 1})), {"actor_train": task(trainer(256, "a:0"), offload=True)}
    )
    assert found.fits == "no"
    assert "the host of a" in found.warnings[0]

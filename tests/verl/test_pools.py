import pytest

from hetrl.backends.verl.launch import Pool
from hetrl.backends.verl.pools import place
from hetrl.errors import NoFitError
from hetrl.spec.load import load_cluster
from hetrl.verl.placement import Group
from tests.cases import cluster

UNEVEN = load_cluster(cluster(("big", 4), ("small", 2)))


def test_groups_fill_nodes_in_order_and_the_trainer_goes_first():
    assert place({"reward": Pool(1, 1), "rollout": Pool(1, 2), "trainer": Pool(1, 3)}, UNEVEN, "bf16") == {
        "trainer": (Group("big", (0, 1, 2)),),
        "rollout": (Group("small", (0, 1)),),
        "reward": (Group("big", (3,)),),
    }


def test_two_groups_may_share_a_node():
    groups = place({"trainer": Pool(3, 2)}, UNEVEN, "bf16")["trainer"]
    assert [group.node for group in groups] == ["big", "big", "small"]


@pytest.mark.parametrize(
    ("pools", "message"),
    [
        ({"trainer": Pool(2, 3)}, r"wait for ever.*use trainer.n_gpus_per_node=2 trainer.nnodes=3"),
        ({"trainer": Pool(1, 8)}, r"would stop.*needs 8 GPUs, and the cluster has 6"),
        ({"trainer": Pool(1, 4), "rollout": Pool(1, 4)}, r"rollout pool.*2 left by the trainer.*_node=2 "),
        ({"trainer": Pool(3, 2), "reward": Pool(1, 1)}, r"reward pool.*free some GPUs"),
    ],
)
def test_a_pool_with_no_room_is_named_with_the_nearest_shape(pools, message):
    with pytest.raises(NoFitError, match=message):
        place(pools, UNEVEN, "bf16")


def test_gpus_that_lack_the_precision_are_passed_over():
    mixed = load_cluster(cluster(("old", 2, {"gpu": "T4"}), ("new", 2)))
    assert place({"trainer": Pool(1, 2)}, mixed, "fp16")["trainer"][0].node == "old"
    assert place({"trainer": Pool(1, 2)}, mixed, "bf16")["trainer"][0].node == "new"
    with pytest.raises(NoFitError, match="2 GPUs that cannot run bf16"):
        place({"trainer": Pool(2, 2)}, mixed, "bf16")

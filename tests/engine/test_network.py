"""Messages are played out on sets, which shows who ends with what, and what each link carried."""

from collections import Counter
from random import Random

import pytest

from hetrl.backends.torch.engine.rank_topology import RankTopology
from hetrl.backends.torch.engine.resharding import all_reduce_messages, broadcast_messages, buckets_by_unit
from hetrl.backends.torch.engine.weight_shards import Split, Weight
from hetrl.cost.constants import SLAB_VALUES
from hetrl.spec.load import load_cluster
from tests.cases import cluster, link

# The direct link from a to c is slow, and d is reached only through c.
LINKS = [link("a", "b", 10), link("b", "c", 10), link("a", "c", 1), link("c", "d", 1)]
NODES = [(f"{region}{index}", 2, {"region": region}) for region in "abcd" for index in range(3)]
GPUS = [f"{name}:{index}" for name, *_ in NODES for index in range(2)]
NETWORK = RankTopology.of(load_cluster(cluster(*NODES, links=LINKS)), GPUS)


def some_ranks(rng):
    return tuple(sorted(rng.sample(range(len(GPUS)), rng.choice([1, 2, 5, 12]))))


def played(messages, held):
    """A round reads only what earlier rounds have brought."""
    for number in sorted({message.round for message in messages}):
        before = dict(held)
        for _, source, target, *_ in (message for message in messages if message.round == number):
            held[target] = held[target] + before[source] if number < 0 else before[source]
    return held


@pytest.mark.parametrize("seed", range(40))
def test_weights_enter_each_region_and_each_node_once(seed):
    rng = Random(seed)
    src_ranks, dst_ranks = some_ranks(rng), some_ranks(rng)
    messages = list(broadcast_messages(NETWORK, src_ranks, dst_ranks))
    assert bool(messages) == bool(set(dst_ranks) - set(src_ranks))
    for piece in range(messages[0].pieces if messages else 0):
        own = [message for message in messages if message.piece == piece]
        assert played(own, dict.fromkeys(src_ranks, 1)).keys() == {*src_ranks, *dst_ranks}
        for place in (NETWORK.region_of, NETWORK.node_of, GPUS):
            entered = [place[m.target] for m in own if place[m.source] != place[m.target]]
            assert Counter(entered) == Counter(
                {place[rank] for rank in dst_ranks} - {place[r] for r in src_ranks}
            )


@pytest.mark.parametrize("seed", range(40))
def test_every_owner_gets_every_gradient_once(seed):
    rng = Random(seed)
    src_ranks = some_ranks(rng)
    dst_ranks = tuple(sorted(rng.sample(src_ranks, rng.randint(1, len(src_ranks)))))
    messages = list(all_reduce_messages(NETWORK, src_ranks, dst_ranks, rng.sample(range(4), 4)))
    for piece in range(messages[0].pieces if messages else 1):
        own = [message for message in messages if message.piece == piece]
        held = played(own, {rank: [rank] for rank in src_ranks})
        assert all(sorted(held[rank]) == list(src_ranks) for rank in dst_ranks)


@pytest.mark.parametrize("left_out", [0, 5])
def test_gradients_load_each_hop_of_the_ring_of_regions_as_the_cost_model_has_it(left_out):
    ranks = tuple(range(left_out, len(GPUS)))
    messages = list(all_reduce_messages(NETWORK, ranks, ranks, [0, 2, 1, 3]))
    crossings = Counter(GPUS[message.source][0] + GPUS[message.target][0] for message in messages)
    between = {pair: count / messages[0].pieces for pair, count in crossings.items() if pair[0] != pair[1]}
    assert between == dict.fromkeys(["ac", "cb", "bd", "da"], 2 - 2 / 4)


def test_an_rdma_network_is_a_group_of_its_own_unless_it_has_every_rank():
    rdma = ["InfiniBand"] * 4 + [""] * 2 + ["InfiniBand"] * 6 + [""] * 12
    assert NETWORK.fabrics(rdma) == [(0, 1, 2, 3), (6, 7, 8, 9, 10, 11)]
    assert RankTopology.of(load_cluster(cluster(*NODES[:3])), GPUS[:6]).fabrics(["InfiniBand"] * 6) == []


def test_weights_go_round_a_slow_link_and_cross_an_unavoidable_one_once():
    hops = NETWORK.broadcast_tree([0], range(len(GPUS)))
    crossings = [GPUS[hop.source][0] + GPUS[hop.target][0] for hop in hops]
    assert [pair for pair in crossings if pair[0] != pair[1]] == ["ab", "bc", "cd"]


def test_a_large_table_travels_in_slabs_that_cover_it_once():
    table = Weight("table", (5 * SLAB_VALUES // 1000, 1000), -1, Split.ROWS)
    halves = [(range(7), range(1000)), (range(7, table.shape[0]), range(1000))]
    (buckets,) = buckets_by_unit(
        [table], lambda _: tuple(enumerate(halves)), lambda _: ((2, table.whole),)
    ).values()
    sizes = Counter()
    for bucket in buckets:
        sizes[bucket.slab] += sum(chunk.size for chunk in bucket.chunks)
    assert max(sizes.values()) <= 2 * SLAB_VALUES
    rows = [row for bucket in buckets for chunk in bucket.chunks for row in chunk.box[0]]
    assert sorted(rows) == list(range(table.shape[0]))

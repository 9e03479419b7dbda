"""Messages are played out on sets, which shows who ends with what, and what each link carried."""

from collections import Counter
from random import Random

import pytest

from hetrl.backends.torch.engine.buckets import copies, sums
from hetrl.backends.torch.engine.network import Network
from hetrl.spec.load import load_cluster
from tests.cases import cluster, link

# The direct link from a to c is slow, and d is reached only through c.
LINKS = [link("a", "b", 10), link("b", "c", 10), link("a", "c", 1), link("c", "d", 1)]
NODES = [(f"{region}{index}", 2, {"region": region}) for region in "abcd" for index in range(3)]
GPUS = [f"{name}:{index}" for name, *_ in NODES for index in range(2)]
NETWORK = Network.of(load_cluster(cluster(*NODES, links=LINKS)), GPUS)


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
    holders, wanters = some_ranks(rng), some_ranks(rng)
    messages = list(copies(NETWORK, holders, wanters))
    assert bool(messages) == bool(set(wanters) - set(holders))
    for piece in range(messages[0].pieces if messages else 0):
        own = [message for message in messages if message.piece == piece]
        assert played(own, dict.fromkeys(holders, 1)).keys() == {*holders, *wanters}
        for place in (NETWORK.region_of, NETWORK.node_of, GPUS):
            entered = [place[m.target] for m in own if place[m.source] != place[m.target]]
            assert Counter(entered) == Counter(
                {place[rank] for rank in wanters} - {place[r] for r in holders}
            )


@pytest.mark.parametrize("seed", range(40))
def test_every_owner_gets_every_gradient_once(seed):
    rng = Random(seed)
    holders = some_ranks(rng)
    wanters = tuple(sorted(rng.sample(holders, rng.randint(1, len(holders)))))
    messages = list(sums(NETWORK, holders, wanters))
    for piece in range(len(wanters)):
        own = [message for message in messages if message.piece == piece]
        held = played(own, {rank: [rank] for rank in holders})
        assert all(sorted(held[rank]) == list(holders) for rank in wanters)


def test_gradients_cross_a_link_once_each_way():
    messages = list(sums(NETWORK, everyone := tuple(range(len(GPUS))), everyone))
    crossings = Counter(GPUS[message.source][0] + GPUS[message.target][0] for message in messages)
    between = {pair: count / messages[0].pieces for pair, count in crossings.items() if pair[0] != pair[1]}
    assert between == dict.fromkeys(["ab", "ba", "bc", "cb", "cd", "dc"], 1)


def test_weights_go_round_a_slow_link_and_cross_an_unavoidable_one_once():
    hops = NETWORK.spread([0], range(len(GPUS)))
    crossings = [GPUS[hop.source][0] + GPUS[hop.target][0] for hop in hops]
    assert [pair for pair in crossings if pair[0] != pair[1]] == ["ab", "bc", "cd"]

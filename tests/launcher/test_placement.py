import pytest

from hetrl.errors import RunError
from hetrl.launcher.claims import claims
from hetrl.nodes.matching import LABEL, LiveNode, find_node, label_for
from hetrl.spec.load import load_plan
from tests.cases import cluster, replica, task, workload

BOTH = task(replica(256, "a:0 a:3", "b:1"))
PLAN = load_plan(
    {
        "cluster": cluster(("a", 4), ("b", 2), ("idle", 8)),
        "workload": workload(),
        "tasks": {"rollout": BOTH, "actor_train": BOTH},
    }
)


def node(identity, label=None, **changes):
    labels = {LABEL: label_for(label)} if label else {}
    return LiveNode(identity, "10.0.0.9", "other", labels, 4, 4, 16)._replace(**changes)


def test_it_claims_only_the_gpus_that_are_used_with_their_share_of_the_cpus():
    head = node("head", gpus=0, free_gpus=0)
    found = claims(PLAN, [head, node("1", "b", free_cpus=5), node("old", "a", alive=False), node("2", "a")])
    assert [(c.name, c.node.id, c.indexes, c.node.cpus_each) for c in found] == [
        ("a", "2", [0, 3], 4),
        ("b", "1", [1], 1),
    ]


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("a", node("it", "a")),
        ("nœud 1", node("it", "nœud 1")),
        ("10.0.0.1", node("it", address="10.0.0.1")),
        ("gpu7", node("it", host_name="GPU7.example.org")),
        ("a", node("it", labels={"name": "a"})),
    ],
)
def test_a_node_is_found_by_label_address_or_host_name(name, wanted):
    impostor = node("labelled otherwise", "elsewhere", host_name=name, address=name)
    assert find_node(name, [impostor, wanted, node("another")]).id == "it"


@pytest.mark.parametrize(
    ("nodes", "words"),
    [
        ([], "a: no Ray node has that .*'b'.* --labels hetrl/node=a"),
        ([node("1", "a", alive=False)], "a: its Ray node is dead"),
        ([node("1", host_name="a"), node("2", host_name="a")], "a: 2 Ray nodes answer"),
        (
            [node("1", "a", gpus=3, free_gpus=3)],
            "a: the plan needs 2 of its GPUs, up to number 3, and Ray has 3",
        ),
        ([node("1", "a", free_gpus=1)], "a: the plan needs 2 of its GPUs, and 1 of 4 are free"),
        ([node("1", "a", free_cpus=1)], "a: the plan needs 2 of its CPUs"),
    ],
)
def test_what_is_short_is_named(nodes, words):
    with pytest.raises(RunError, match=words):
        claims(PLAN, [*nodes, node("0", "b")])


def test_two_nodes_cannot_be_one():
    with pytest.raises(RunError, match="b: it is the same Ray node as a"):
        claims(PLAN, [node("1", host_name="a", labels={"rack": "b"})])

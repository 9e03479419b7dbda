"""Where a model's layers lie, by node and by region."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hetrl.cost.caching import cached
from hetrl.cost.replica_group import ReplicaGroup
from hetrl.cost.task_cost import TaskCost
from hetrl.cost.topology import Floats, Topology

# Shards such as thirds do not add up exactly.
ROUNDING = 1e-9


def node_copies(topology: Topology, cost: TaskCost, groups: Iterable[ReplicaGroup]) -> Floats:
    """Copies on each node (rows) of each layer, and in the last column of the embeddings."""
    copies = np.zeros((len(topology.machines), cost.model.layers + 1))
    for group in groups:
        nodes, held = group.weight_copies
        if held.shape[1] == 1:
            copies[nodes] += held
        else:
            copies[nodes, :-1] += np.repeat(held, group.config.layers, axis=1)
            copies[nodes, -1] += held[:, 0] + held[:, -1] if cost.tied else held[:, 0]
    return copies


def by_region(topology: Topology, per_node: Floats) -> Floats:
    return topology.region_nodes @ per_node


@cached(64)
def layer_bytes(cost: TaskCost) -> Floats:
    """The weights behind each column of `node_copies`. A head of its own goes with the last layer."""
    inputs = cost.model.embedding_parameters + cost.model.encoder_parameters
    parameters = np.array([*cost.model.layer_parameters, inputs], dtype=np.float64)
    parameters[-2] += 0 if cost.tied else cost.head_parameters
    return cost.value_bytes * parameters


def segments(table: NDArray[Any], sizes: Floats) -> Iterator[tuple[list[Any], float]]:
    """Each run of layers whose columns in `table` are equal: that column, and the run's bytes."""
    starts = [0, *(np.flatnonzero((table[:, 1:] != table[:, :-1]).any(axis=0)) + 1).tolist()]
    return zip(table[:, starts].T.tolist(), np.add.reduceat(sizes, starts).tolist(), strict=True)

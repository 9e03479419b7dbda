"""Replicas of one shape on given GPUs: the unit that is costed once and then counted."""

from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from hetrl.cost.caching import remembered
from hetrl.cost.memory import host_bytes, stage_memory, stage_parameters, sync_bucket
from hetrl.cost.passes import micro_batches, pass_counts, pass_seconds
from hetrl.cost.rollout import rollout_seconds
from hetrl.cost.shape import Seats, Shape, columns, next_in_group
from hetrl.cost.topology import Floats, Ints, Topology, total
from hetrl.cost.work import Work


@remembered(32768)
def replica_seconds(work: Work, shape: Shape, seats: Seats, sequences: int) -> float:
    """One replica's time for its share, with its links to itself."""
    seconds = rollout_seconds if work.kind == "rollout" else pass_seconds
    return seconds(work, shape, seats, sequences)


class Holdings(NamedTuple):
    """What each GPU holds for a task: one array a field, with an entry a GPU. Sizes are bytes."""

    state: Floats  # stays on the GPU between runs of the task, unless it is offloaded
    working: Floats  # held only while the task runs
    on_host: Floats  # on the host at all times
    weights: Floats
    slice_key: Floats  # equal where two tasks hold the same slice of a model


class Block:
    """Replicas of one shape, one to a row of `gpus`. All are charged as the one on the worst `seats`."""

    def __init__(self, topology: Topology, work: Work, shape: Shape, gpus: Ints, seats: Seats) -> None:
        self.topology, self.work, self.shape, self.gpus, self.seats = topology, work, shape, gpus, seats
        self.count = len(gpus)
        self._nodes = topology.node_of[gpus]
        self._seconds: dict[int, float] = {}

    def seconds(self, sequences: int) -> float:
        """When each replica has `sequences`, and the block has the links to itself."""
        if sequences not in self._seconds:
            loads, seconds = self.loads(sequences), self.busy_seconds(sequences)
            self._seconds[sequences] = seconds if loads is None else max(seconds, float(loads.max()))
        return self._seconds[sequences]

    def busy_seconds(self, sequences: int) -> float:
        return replica_seconds(self.work, self.shape, self.seats, sequences)

    def loads(self, sequences: int) -> Floats | None:
        """Seconds of load on each link while each replica has `sequences`; None if there is none."""
        per_token, per_micro_batch = self._unit_loads
        gathers = self.work.updates * micro_batches(self.work, self.shape, sequences)
        times = (per_token, sequences * self.work.tokens), (per_micro_batch, gathers)
        return total([load * count for load, count in times if load is not None])

    @cached_property
    def mask(self) -> int:
        return _bits(self.gpus)

    @cached_property
    def node_mask(self) -> int:
        return _bits(self._nodes)

    @cached_property
    def slowest_nic(self) -> float:
        return float(self.topology.nic_rate[self._nodes].min())

    @cached_property
    def host_copy_seconds(self) -> float:
        return float((Holdings(*self.holdings).state / self.topology.host_rate[self.gpus.ravel()]).max())

    @cached_property
    def regions(self) -> tuple[int, ...]:
        """In the order that its GPUs are listed."""
        return tuple(dict.fromkeys(self.topology.region_of[self._nodes].ravel().tolist()))

    @cached_property
    def holdings(self) -> Floats:
        """The fields of `Holdings` as rows, with a column for each entry of `gpus`."""
        work, shape, column = self.work, self.shape, columns(self.shape.widths)
        stages = []
        cut = shape.weight_shards, shape.sequence_parallel, shape.expert_parallel
        places = zip(accumulate(shape.layers), shape.layers, shape.widths, strict=True)
        for place, memory, parameters in zip(
            places, stage_memory(work, shape), stage_parameters(work, shape), strict=True
        ):
            key = hash((place, cut)) % 2**48
            on_host, weights = host_bytes(work, shape, parameters), work.value_bytes * parameters.held
            stages.append((memory.state, sum(memory) - memory.state, on_host, weights, key))
        replica = np.array(stages).T[:, column.stage]
        replica[-1] += column.rank
        table = np.tile(replica, self.count)
        if work.memory_share:  # an engine takes all of its share, whatever it needs
            taken = work.memory_share * self.topology.memory[self.gpus.ravel()] + sync_bucket(work)
            table[1] = np.maximum(table[1], taken - table[0])
        return table

    @cached_property
    def copies(self) -> tuple[slice, Floats]:
        """For a range of nodes, the copies of each stage's weights that each holds. A shard is a fraction."""
        shape, depth = self.shape, len(self.shape.widths)
        first, end = int(self._nodes.min()), int(self._nodes.max()) + 1
        cells = (self._nodes - first) * depth + columns(shape.widths).stage
        gpus = np.bincount(cells.ravel(), minlength=(end - first) * depth).reshape(-1, depth)
        routed = self.work.model.routed_layer_parameters / self.work.layer_parameters
        held = (1 - routed + routed / shape.expert_parallel) / shape.weight_shards
        copies = gpus * (held * shape.sequence_parallel) / shape.widths
        return slice(first, end), copies

    @cached_property
    def _unit_loads(self) -> tuple[Floats | None, Floats | None]:
        """The load of one token through every replica, and of one micro-batch's weight gathers."""
        work, shape, nodes = self.work, self.shape, self._nodes
        groups = nodes.reshape(-1, shape.lockstep * nodes.shape[1])
        if (groups == groups[:, :1]).all():  # each replica, or group in lockstep, is inside one node
            return None, None
        column = columns(shape.widths)
        widths = np.array(shape.widths)[column.stage]
        layers = np.array(shape.layers)[column.stage]
        _, exchanges, fetches = pass_counts(work, shape)
        token = work.model.hidden * work.value_bytes

        ahead = nodes[:, column.in_next_stage]
        onward = token / widths * (column.stage < len(shape.widths) - 1)
        in_stage = 4 * exchanges * layers * token * (widths - 1) / widths / shape.sequence_parallel
        per_token = self.topology.loads(
            np.stack([nodes, ahead, nodes]),
            np.stack([ahead, nodes, nodes[:, column.next_in_stage]]),
            np.stack([onward, onward * (work.kind == "train"), in_stage])[:, None],
        )
        if shape.lockstep == 1:
            return per_token, None
        if shape.expert_parallel > 1:
            others = np.stack([next_in_group(nodes, shape.lockstep, by) for by in range(1, shape.lockstep)])
            routed = exchanges * layers * work.routed_bytes(shape.expert_parallel) / widths / len(others)
            return total(
                [per_token, self.topology.loads(np.broadcast_to(nodes, others.shape), others, routed)]
            ), None
        shard = Holdings(*self.holdings).weights.reshape(nodes.shape)
        gathered = fetches * shard * (shape.weight_shards - 1)
        return per_token, self.topology.loads(nodes, next_in_group(nodes, shape.lockstep), gathered)


def _bits(indexes: Ints) -> int:
    """A set as the bits of an integer, which makes tests for overlap quick."""
    return int.from_bytes(np.packbits(np.bincount(indexes.ravel()), bitorder="little").tobytes(), "little")

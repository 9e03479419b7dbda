"""Replicas with one parallel config on given GPUs: the unit that is costed once and then counted."""

from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from hetrl.cost.hardware import Hardware
from hetrl.cost.parallel import ParallelConfig, next_in_group, rank_table
from hetrl.cost.task_cost import TaskCost, stages
from hetrl.cost.topology import Floats, Ints, Topology, bit_mask, total


class GpuBytes(NamedTuple):
    """What each GPU holds for a task: one array a field, with an entry a GPU. Sizes are bytes."""

    state: Floats  # stays on the GPU between runs of the task, unless it is offloaded
    working: Floats  # held only while the task runs
    on_host: Floats  # on the host at all times
    weights: Floats
    slice_key: Floats  # equal where two tasks hold the same slice of a model


class ReplicaGroup:
    """One replica to a row of `gpus`. All are charged as the one on the worst `hardware`."""

    def __init__(
        self, topology: Topology, cost: TaskCost, config: ParallelConfig, gpus: Ints, hardware: Hardware
    ) -> None:
        self.topology, self.cost, self.config, self.gpus, self.hardware = (
            topology,
            cost,
            config,
            gpus,
            hardware,
        )
        self.count = len(gpus)
        self._nodes = topology.node_of[gpus]
        self._seconds: dict[int, float] = {}

    def seconds(self, sequences: int) -> float:
        """When each replica has `sequences`, and the group has the links to itself."""
        if sequences not in self._seconds:
            loads, seconds = self.loads(sequences), self.busy_seconds(sequences)
            self._seconds[sequences] = seconds if loads is None else max(seconds, float(loads.max()))
        return self._seconds[sequences]

    def busy_seconds(self, sequences: int) -> float:
        return self.cost.replica_seconds(self.config, self.hardware, sequences)

    def loads(self, sequences: int) -> Floats | None:
        """Seconds of load on each link while each replica has `sequences`; None if there is none."""
        per_token, per_micro_batch = self._unit_loads
        gathers = self.cost.repeats * self.cost.updates * self.cost.micro_batches(self.config, sequences)
        times = (per_token, self.cost.link_tokens(sequences)), (per_micro_batch, gathers)
        return total([load * count for load, count in times if load is not None])

    @cached_property
    def mask(self) -> int:
        return bit_mask(self.gpus)

    @cached_property
    def node_mask(self) -> int:
        return bit_mask(self._nodes)

    @cached_property
    def slowest_nic(self) -> float:
        return float(self.topology.nic_rate[self._nodes].min())

    @cached_property
    def host_copy_seconds(self) -> float:
        return float((GpuBytes(*self.gpu_bytes).state / self.topology.host_rate[self.gpus.ravel()]).max())

    @property
    def host_share(self) -> float:
        """The most that one GPU would put on its host, as a share of that GPU's even part of it."""
        held = GpuBytes(*self.gpu_bytes)
        return float(
            ((held.state + held.on_host) / self.topology.host_memory_per_gpu[self._nodes.ravel()]).max()
        )

    @cached_property
    def regions(self) -> tuple[int, ...]:
        """In the order that its GPUs are listed."""
        return tuple(dict.fromkeys(self.topology.region_of[self._nodes].ravel().tolist()))

    @cached_property
    def gpu_bytes(self) -> Floats:
        """The fields of `GpuBytes` as rows, with a column for each entry of `gpus`."""
        cost, config, ranks = self.cost, self.config, rank_table(self.config.stage_sizes)
        rows, split = [], config.split
        places = zip(accumulate(config.layers), stages(config.stage_sizes, config.layers), strict=True)
        for (end, stage), memory in zip(places, cost.stage_memory(config), strict=True):
            place = end, stage.layers, stage.size
            key = hash((place, (split.weight_shards, split.sequence_parallel, split.expert_parallel))) % 2**48
            parameters = cost.parameters(split, stage)
            on_host, weights = cost.host_bytes(config, parameters), cost.value_bytes * parameters.held
            weights *= stage.size if cost.takes_whole_tensors else 1
            if cost.kind == "rollout" and not cost.software.on_cpu:
                key += 2**48  # vLLM is another process, so even a trainer's own GPU copies its weights
            rows.append((memory.state, sum(memory) - memory.state, on_host, weights, key))
        replica = np.array(rows).T[:, ranks.stage]
        replica[-1] += ranks.rank
        table = np.tile(replica, self.count)
        if cost.memory_share:  # an engine takes all of its share, whatever it needs
            taken = cost.memory_share * self.topology.memory[self.gpus.ravel()] + cost.sync_bucket
            table[1] = np.maximum(table[1], taken - table[0])
        return table

    @cached_property
    def weight_copies(self) -> tuple[slice, Floats]:
        """For a range of nodes, the copies of each stage's weights that each holds. A shard is a fraction."""
        config, pp_size = self.config, len(self.config.stage_sizes)
        first, end = int(self._nodes.min()), int(self._nodes.max()) + 1
        cells = (self._nodes - first) * pp_size + rank_table(config.stage_sizes).stage
        gpus = np.bincount(cells.ravel(), minlength=(end - first) * pp_size).reshape(-1, pp_size)
        routed = self.cost.model.routed_layer_parameters / self.cost.layer_parameters
        held = (1 - routed + routed / config.expert_parallel) / config.weight_shards
        copies = gpus * (held * config.sequence_parallel) / config.stage_sizes
        return slice(first, end), copies

    @cached_property
    def _unit_loads(self) -> tuple[Floats | None, Floats | None]:
        """The load of one token through every replica, and of one micro-batch's weight gathers."""
        cost, config, nodes = self.cost, self.config, self._nodes
        groups = nodes.reshape(-1, config.lockstep * nodes.shape[1])
        if (groups == groups[:, :1]).all():  # each replica, or group in lockstep, is inside one node
            return None, None
        ranks = rank_table(config.stage_sizes)
        stage_sizes = np.array(config.stage_sizes)[ranks.stage]
        layers = np.array(config.layers)[ranks.stage]
        *_, exchanges, fetches = cost.passes(config)
        token = cost.model.hidden * cost.value_bytes

        ahead = nodes[:, ranks.in_next_stage]
        onward = token / stage_sizes * (ranks.stage < len(config.stage_sizes) - 1)
        in_stage = 4 * exchanges * layers * token * (stage_sizes - 1) / stage_sizes / config.sequence_parallel
        per_token = self.topology.loads(
            np.array([nodes, ahead, nodes]),
            np.array([ahead, nodes, nodes[:, ranks.next_in_stage]]),
            np.array([onward, onward * (cost.kind == "train"), in_stage])[:, None],
        )
        if config.lockstep == 1:
            return per_token, None
        if config.expert_parallel > 1:
            others = np.array([next_in_group(nodes, config.lockstep, by) for by in range(1, config.lockstep)])
            routed = (
                exchanges * layers * cost.routed_bytes(config.expert_parallel) / stage_sizes / len(others)
            )
            return total(
                [per_token, self.topology.loads(np.broadcast_to(nodes, others.shape), others, routed)]
            ), None
        shard = GpuBytes(*self.gpu_bytes).weights.reshape(nodes.shape)
        gathered = fetches * shard * (config.weight_shards - 1)
        return per_token, self.topology.loads(nodes, next_in_group(nodes, config.lockstep), gathered)

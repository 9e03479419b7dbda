"""A cluster as arrays, in bytes and seconds, with its defaults filled in."""

from collections import Counter
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hetrl.catalog.gpus import Gpu
from hetrl.cost import constants
from hetrl.cost.constants import GIB
from hetrl.cost.device import Device, sustained
from hetrl.cost.fitted import FITTED, Constants
from hetrl.cost.routes import find_routes, payload_rate, shared_rate
from hetrl.spec.cluster import Cluster, Machine

Floats = NDArray[np.float64]
Ints = NDArray[np.intp]


class GpuClass(NamedTuple):
    """A kind of GPU in a kind of node in a region. GPUs of one class are interchangeable."""

    device: Device
    per_node: int
    bus_rate: float
    nic_rate: float
    host_memory: float
    region: int

    @property
    def gpu_type(self) -> str:
        return self.device.gpu_type


class Topology:
    """The GPUs that can run `precision`, numbered in the order of the spec, and the network between them.

    Traffic is accounted as seconds of load on each of `link_count` links: every NIC outwards, every
    NIC inwards, then each direction of each link between regions.
    """

    def __init__(self, cluster: Cluster, precision: str, tf32: bool, fitted: Constants) -> None:
        self.cluster = cluster
        self.machines = [m for m in cluster.machines if any(can_run(gpu, precision) for gpu in m.gpus)]
        self.regions = list(dict.fromkeys(machine.region for machine in self.machines))
        self.routes = find_routes(self.regions, cluster.links)
        self.route_rate = np.array([[route.rate for route in row] for row in self.routes])
        self.route_latency = np.array([[route.latency for route in row] for row in self.routes])
        self.worst_route = lru_cache(maxsize=4096)(self._worst_route)
        self.link_count = 2 * len(self.machines) + 2 * len(cluster.links)
        # For each second of load on each direction of each link between regions.
        self.link_gigabytes = np.repeat([shared_rate(link) / 1e9 for link in cluster.links], 2)
        self.link_prices = self.link_gigabytes * np.repeat(
            [own.price_per_gb or 0.0 for own in cluster.links], 2
        )

        self.region_of = np.array([self.regions.index(m.region) for m in self.machines], dtype=np.intp)
        self.region_nodes = np.eye(len(self.regions))[:, self.region_of]
        self.bus_rate = np.array([gpu_link_gbyte_s(m, fitted) * 1e9 for m in self.machines])
        self.nic_rate = np.array([payload_rate(nic_gbps(m)) for m in self.machines])
        self._has_rdma = self.nic_rate >= payload_rate(constants.RDMA_GBPS)
        self._flow_rate = np.minimum(self.nic_rate, self.bus_rate)
        self.host_memory = np.array([host_memory_gib(m) * GIB for m in self.machines])

        self.names: list[str] = []
        classes: dict[GpuClass, int] = {}
        placed = []
        device = cache(lambda gpu: sustained(gpu, precision, tf32, fitted))
        for node, machine in enumerate(self.machines):
            class_of = {
                gpu: classes.setdefault(self._gpu_class(node, device(gpu), count), len(classes))
                for gpu, count in Counter(machine.gpus).items()
                if can_run(gpu, precision)
            }
            for index, gpu in enumerate(machine.gpus):
                if gpu in class_of:
                    self.names.append(f"{machine.name}:{index}")
                    placed.append((node, class_of[gpu]))
        self.index = {name: gpu for gpu, name in enumerate(self.names)}
        self.classes = list(classes)
        self.node_of, self.class_of = np.array(placed, dtype=np.intp).reshape(-1, 2).T.copy()
        self.memory = np.array([gpu_class.device.memory for gpu_class in self.classes])[self.class_of]
        self.host_rate = np.array([gpu_class.device.host_rate for gpu_class in self.classes])[self.class_of]
        self.is_spot = np.array([machine.spot for machine in self.machines], bool)
        self.spot_mask = bit_mask(np.flatnonzero(self.is_spot[self.node_of]))
        self.first_gpus = np.searchsorted(self.node_of, np.arange(len(self.machines)))
        self.gpu_counts = np.bincount(self.node_of)
        self.host_memory_per_gpu = self.host_memory / self.gpu_counts
        self.reserve = np.array([gpu_class.device.reserve for gpu_class in self.classes])[self.class_of]

    @property
    def cache_size(self) -> int:
        """How many layouts to keep. Each has a few figures a GPU, and one a layer on each node."""
        return max(48, min(4096, 600_000 // (len(self.names) + 8 * len(self.machines))))

    def _gpu_class(self, node: int, device: Device, per_node: int) -> GpuClass:
        return GpuClass(
            device,
            per_node,
            bus_rate=float(self.bus_rate[node]),
            nic_rate=float(self.nic_rate[node]),
            host_memory=float(self.host_memory[node]),
            region=int(self.region_of[node]),
        )

    def channels(self, senders: Ints, receivers: Ints) -> tuple[Floats, Floats]:
        """The rate and the latency of one flow between each pair of nodes."""
        regions = self.region_of[senders], self.region_of[receivers]
        # A GPU feeds the network no faster than it feeds its neighbours.
        nic = np.minimum(self._flow_rate[senders], self._flow_rate[receivers])
        local = senders == receivers
        direct = self._has_rdma[senders] & self._has_rdma[receivers] & (regions[0] == regions[1])
        latency = np.where(direct, constants.RDMA_LATENCY_SECONDS, self.route_latency[regions])
        return (
            np.where(local, self.bus_rate[senders], np.minimum(nic, self.route_rate[regions])),
            np.where(local, constants.NODE_LATENCY_SECONDS, latency),
        )

    def _worst_route(self, sources: tuple[int, ...], readers: tuple[int, ...]) -> tuple[float, float]:
        """The lowest rate and the highest latency from any of some regions to any of others."""
        routes = [self.routes[source][reader] for source in sources for reader in readers]
        return min(route.rate for route in routes), max(route.latency for route in routes)

    def loads(self, senders: Ints, receivers: Ints, sizes: Floats) -> Floats | None:
        """The load of sending `sizes` bytes between pairs of nodes; None if nothing leaves a node."""
        remote = (senders != receivers) & (sizes > 0)
        if not remote.any():
            return None
        senders, receivers, sizes = (
            senders[remote],
            receivers[remote],
            np.broadcast_to(sizes, remote.shape)[remote],
        )
        nodes, regions = len(self.machines), len(self.regions)
        loads = np.zeros(self.link_count)
        pairs = self.region_of[senders] * regions + self.region_of[receivers]
        totals = np.bincount(pairs, sizes)
        node_rates = np.empty(len(totals))
        for pair in np.flatnonzero(totals).tolist():
            route = self.routes[pair // regions][pair % regions]
            node_rates[pair] = route.node_rate
            for link, rate in route.links:
                loads[2 * nodes + link] += totals[pair] / rate
        for offset, ends in ((0, senders), (nodes, receivers)):
            seconds = sizes / np.minimum(self.nic_rate[ends], node_rates[pairs])
            loads[offset : offset + nodes] = np.bincount(ends, seconds, nodes)
        return loads

    def traffic_price(self, loads: Floats | None) -> float:
        return 0.0 if loads is None else float(loads[2 * len(self.machines) :] @ self.link_prices)

    def crosses_regions(self, gpus: Ints) -> bool:
        """Whether any row of them does."""
        regions = self.region_of[self.node_of[gpus]]
        return bool((regions != regions[:, :1]).any())

    def link_name(self, link: int) -> str:
        nodes = len(self.machines)
        if link < 2 * nodes:
            return f"the NIC of {self.machines[link % nodes].name}"
        return "the link between {} and {}".format(*self.cluster.links[link // 2 - nodes].between)


def total(loads: Sequence[Floats | None]) -> Floats | None:
    present = [load for load in loads if load is not None]
    return sum(present[1:], present[0]) if present else None


def bit_mask(indexes: Ints) -> int:
    """A set as the bits of an integer, which makes tests for overlap quick."""
    return int.from_bytes(np.packbits(np.bincount(indexes.ravel()), bitorder="little").tobytes(), "little")


def indexes_of(mask: int) -> Ints:
    packed = np.frombuffer(mask.to_bytes(mask.bit_length() // 8 + 1, "little"), np.uint8)
    return np.flatnonzero(np.unpackbits(packed, bitorder="little"))


def can_run(gpu: Gpu, precision: str) -> bool:
    return gpu.bf16 or precision != "bf16"


def nic_gbps(machine: Machine) -> float:
    return machine.nic_gbps or constants.DEFAULT_NIC_GBPS


def gpu_link_gbyte_s(machine: Machine, fitted: Constants = FITTED) -> float:
    if machine.gpu_link_gbyte_s:
        return machine.gpu_link_gbyte_s
    kinds = set(machine.gpus)
    if len({gpu.link for gpu in kinds}) == 1 and machine.gpus[0].link != "pcie":
        return constants.FABRIC_EFFICIENCY * min(gpu.link_gbyte_s for gpu in kinds)
    return fitted["pcie_efficiency"] * min(gpu.host_gbyte_s for gpu in kinds)


def host_memory_gib(machine: Machine) -> float:
    gpu_memory = sum(gpu.memory_gib for gpu in machine.gpus)
    return machine.host_memory_gib or constants.DEFAULT_HOST_MEMORY_PER_GPU_MEMORY * gpu_memory

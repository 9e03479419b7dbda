"""A footprint's GPUs as verl's pools: groups of one size, each on one node."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hetrl.cost.task_cost import TaskCost
from hetrl.cost.topology import indexes_of
from hetrl.solver.cells import Inventory
from hetrl.verl.placement import Group, Placement

Groups = tuple[Group, ...]

_SPEED_STEP = 1.1  # nodes within this ratio of each other are taken to be as fast


class Host(NamedTuple):
    """A node's GPUs in a footprint."""

    name: str
    region: int
    gpus: tuple[int, ...]
    node_gpus: int
    speed: float  # of the slowest of them, at the task in hand
    price: float  # of one GPU
    mixed: bool  # then it is taken whole or not at all, since verl cannot choose among its GPUs


def hosts_of(inventory: Inventory, cost: TaskCost, footprint: int) -> list[Host]:
    """From the quickest. A node with a GPU that lacks the job's precision is no use."""
    topology, gpus, hosts = inventory.topology, indexes_of(footprint), []
    for own in np.split(gpus, np.flatnonzero(np.diff(topology.node_of[gpus])) + 1) if footprint else ():
        node = int(topology.node_of[own[0]])
        machine, classes = topology.machines[node], set(topology.class_of[own].tolist())
        mixed = len(set(machine.gpus)) > 1
        if not mixed or len(own) == len(machine.gpus):
            speed = min(cost.ideal_speed(topology.classes[each]) for each in classes)
            indexes = tuple((own - topology.first_gpus[node]).tolist())
            price = (machine.price_per_hour or 0.0) / len(machine.gpus)
            region = int(topology.region_of[node])
            hosts.append(Host(machine.name, region, indexes, len(machine.gpus), speed, price, mixed))
    return sorted(hosts, key=lambda host: (-host.speed, -len(host.gpus), host.price))


def prefixes(hosts: Sequence[Host]) -> Iterator[Sequence[Host]]:
    """All hosts, from the quickest, and then without each slower kind: verl gives every rank as much work."""
    slowest = 0.0
    for count in range(len(hosts), 0, -1):
        if hosts[count - 1].speed > _SPEED_STEP * slowest:
            slowest = hosts[count - 1].speed
            yield hosts[:count]


def packed(inventory: Inventory, hosts: Sequence[Host], gpus: int) -> Groups | None:
    """So many GPUs of the first hosts, in the largest groups that there can be.

    Ranks go region by region along quick links, so that a pipeline crosses each link once.
    """
    for size in range(max(len(host.gpus) for host in hosts), 0, -1):
        groups = [
            (host.region, Group(host.name, host.gpus[start : start + size]))
            for host in hosts
            if gpus % size == 0 and (not host.mixed or len(host.gpus) == size)
            for start in range(0, len(host.gpus) - size + 1, size)
        ][: gpus // size]
        if len(groups) * size == gpus:
            path = inventory.ring(frozenset(region for region, _ in groups), False)
            return tuple(group for _, group in sorted(groups, key=lambda entry: path.index(entry[0])))
    return None


def gpu_count(hosts: Sequence[Host] | Groups) -> int:
    return sum(len(host.gpus) for host in hosts)


def renumbered(placement: Placement) -> Placement:
    """Ray hands out a node's GPUs from the first. They are alike, so this changes no cost."""
    used = Counter[str]()

    def shifted(group: Group) -> Group:
        used[group.node] += len(group.gpus)
        return Group(group.node, tuple(range(used[group.node] - len(group.gpus), used[group.node])))

    return {name: tuple(map(shifted, groups)) for name, groups in placement.items()}

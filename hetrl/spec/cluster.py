"""The hardware to plan for."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Self

from pydantic import (
    BeforeValidator,
    Field,
    field_validator,
    model_validator,
)

from hetrl.catalog.gpus import Gpu
from hetrl.errors import InputError
from hetrl.spec.base import Spec
from hetrl.spec.corrections import Corrections
from hetrl.spec.fields import (
    FORMAT_VERSION,
    Flag,
    Items,
    Name,
    OptionalName,
    Table,
    Version,
    number,
    read_name,
    some_of,
    whole,
)
from hetrl.spec.gpu_types import GpuFinder, GpuType
from hetrl.spec.limits import MAX_GPU_TYPES, MAX_GPUS, MAX_NODES
from hetrl.spec.profile import Profile
from hetrl.spec.regions import Bandwidth, Link, check_regions, nominal_gbps
from hetrl.spec.wording import show, within
from hetrl.spec.workload import Task

__all__ = ["Cluster", "GpuType", "Link", "Machine", "Node"]


@dataclass(frozen=True)
class Machine:
    """One computer, with its GPUs in PCI order. A figure that the spec leaves out is None."""

    name: str
    gpus: tuple[Gpu, ...]
    region: str = ""
    nic_gbps: float | None = None  # nominal
    gpu_link_gbyte_s: float | None = None
    host_memory_gib: float | None = None
    price_per_hour: float | None = None
    spot: bool = False


def _read_node_name(value: object) -> str:
    if ":" in (name := read_name(value)):
        raise InputError(f"{show(name)} has a ':', which parts a node from a GPU's index; use '-'")
    return name


def _read_gpu_names(value: object) -> str | tuple[str, ...]:
    return tuple(map(read_name, value)) if isinstance(value, list | tuple) else read_name(value)


class Node(Spec):
    """An entry of `nodes`: one machine, or `count` that are alike."""

    name: Annotated[str, BeforeValidator(_read_node_name)] = Field(examples=["node-a"])
    count: Annotated[int, whole(1, MAX_NODES)] | None = None
    gpu: Annotated[str | tuple[str, ...], BeforeValidator(_read_gpu_names)] | None = None
    gpus: Annotated[int, whole(0, MAX_GPUS)] = Field(examples=[8])
    region: OptionalName = None
    nic_gbps: Bandwidth | None = None
    gpu_link_gbyte_s: Bandwidth | None = None
    host_memory_gib: Annotated[float, number(1e-6, 1e9)] | None = None
    price_per_hour: Annotated[float, number(0, 1e12)] | None = None
    spot: Flag | None = None  # it may be taken away at any time
    measured: (
        Annotated[tuple[str, ...], some_of("nic_gbps", "gpu_link_gbyte_s", "host_memory_gib")] | None
    ) = None

    @classmethod
    def _prepare(cls, data: dict[str, Any]) -> dict[str, Any]:
        data = super()._prepare(data)
        if isinstance(data.get("gpu"), list | tuple):
            data.setdefault("gpus", len(data["gpu"]))
        return data

    @model_validator(mode="after")
    def _check_gpus(self) -> Self:
        if isinstance(self.gpu, tuple):
            if len(self.gpu) != self.gpus:
                problem = f"is {self.gpus}, but gpu lists {len(self.gpu)}; make them agree, or leave gpus out"
                raise InputError(problem, "gpus")
        elif self.gpu is None and self.gpus:
            raise InputError(f"missing; say what the {self.gpus} GPUs are, as in `gpu: H100-SXM`", "gpu")
        elif self.gpu is not None and not self.gpus:
            problem = f"is 0, but gpu is {show(self.gpu)}; give their number, or no gpu for a CPU-only node"
            raise InputError(problem, "gpus")
        return self

    @property
    def names(self) -> list[str]:
        """The names of this entry's machines."""
        return [self.name] if self.count is None else [f"{self.name}-{index}" for index in range(self.count)]


class Cluster(Spec):
    """Nodes in regions, and the links between those regions."""

    format_version: Version = FORMAT_VERSION
    name: OptionalName = None
    nodes: Items[Node] = Field(examples=[[{"name": "node-a", "gpu": "H100-SXM", "gpus": 8}]])
    links: Items[Link] = ()
    gpu_types: Table[Name, GpuType] = Field(default_factory=dict)
    corrections: Corrections | None = None
    profile: Profile | None = None

    @cached_property
    def task_factors(self) -> dict[Task, dict[str, float]]:
        """The corrections of tasks, by the name that each GPU has in `machines`."""
        finder, found = GpuFinder(self.gpu_types), {}
        for task, factors in (self.corrections.tasks if self.corrections else {}).items():
            with within(f"corrections.tasks.{task}"):
                found[task] = {finder.find(name).name: factor for name, factor in factors.items()}
                if len(found[task]) < len(factors):
                    raise InputError(f"{', '.join(map(show, factors))} name one GPU twice; keep one of them")
        return found

    @cached_property
    def machines(self) -> tuple[Machine, ...]:
        """Every machine, in the order of `nodes`, with `count` expanded."""
        finder = GpuFinder(self.gpu_types)
        return tuple(m for index, node in enumerate(self.nodes) for m in _expand(node, index, finder))

    @field_validator("nodes", mode="before")
    @classmethod
    def _count_gpus(cls, nodes: object) -> object:
        """Check the GPU limit early, since validating thousands of nodes is slow."""
        tables = [node for node in nodes if isinstance(node, dict)] if isinstance(nodes, list) else []
        sizes = ((table.get("count", 1), table.get("gpus", 0)) for table in tables)
        plain = [size for size in sizes if all(type(n) is int and 0 < n <= MAX_GPUS for n in size)]
        _check_limit(sum(count * gpus for count, gpus in plain), MAX_GPUS, "GPUs")
        return nodes

    @field_validator("gpu_types", mode="before")
    @classmethod
    def _count_types(cls, types: object) -> object:
        if isinstance(types, Mapping):
            _check_limit(len(types), MAX_GPU_TYPES, "types")
        return types

    @model_validator(mode="after")
    def _check(self) -> Self:
        self._check_size()
        self._check_names()
        if not any(machine.gpus for machine in self.machines):  # which also finds every GPU's type
            raise InputError("the cluster has no GPU; add a node with `gpu` and `gpus`", "nodes")
        first_node: dict[str, int] = {}
        for index, node in enumerate(self.nodes):
            if node.region or node.gpus:
                first_node.setdefault(node.region or "", index)
        check_regions(first_node, self.links)
        _ = self.task_factors  # which finds their GPUs
        return self

    def _check_size(self) -> None:
        _check_limit(sum((node.count or 1) * node.gpus for node in self.nodes), MAX_GPUS, "GPUs", "nodes")
        _check_limit(sum(node.count or 1 for node in self.nodes), MAX_NODES, "nodes", "nodes")

    def _check_names(self) -> None:
        owners: dict[str, int] = {}
        for index, node in enumerate(self.nodes):
            for name in node.names:
                if (owner := owners.setdefault(name, index)) != index:
                    problem = f"nodes[{owner}] already has a node named {show(name)}; rename one"
                    raise InputError(problem, f"nodes[{index}].name")


def _check_limit(count: int, limit: int, what: str, field: str = "") -> None:
    if count > limit:
        raise InputError(f"{count:,} {what} are over the limit of {limit:,}; leave some out", field)


def _expand(node: Node, index: int, finder: GpuFinder) -> Iterator[Machine]:
    gpu_names = node.gpu if isinstance(node.gpu, tuple) else (node.gpu or "",) * node.gpus
    with within(f"nodes[{index}].gpu"):
        gpus = tuple(map(finder.find, gpu_names))
    for name in node.names:
        yield Machine(
            name=name,
            gpus=gpus,
            region=node.region or "",
            nic_gbps=node.nic_gbps and nominal_gbps(node.nic_gbps, "nic_gbps" in (node.measured or ())),
            gpu_link_gbyte_s=node.gpu_link_gbyte_s,
            host_memory_gib=node.host_memory_gib,
            price_per_hour=node.price_per_hour,
            spot=bool(node.spot),
        )

"""A cluster as plain data, which need not be valid until it is finished."""

from contextlib import suppress
from typing import Any

from hetrl.catalog.gpus import Gpu
from hetrl.errors import InputError
from hetrl.profiler.cluster_file import cluster_data
from hetrl.profiler.importers.notes import Notes
from hetrl.spec.cluster import Cluster
from hetrl.spec.gpu_types import GpuFinder, GpuType
from hetrl.spec.load import load_cluster
from hetrl.spec.profile import Profile

Entry = dict[str, Any]


class Draft:
    """A node goes by the name of a machine, or by that of an entry with `count` for all of its machines."""

    def __init__(self, earlier: Cluster | None) -> None:
        self._data: Entry = {"nodes": [], "links": []} | (cluster_data(earlier) if earlier else {})
        self._types = dict(earlier.gpu_types) if earlier else {}
        self._finder = GpuFinder(self._types)
        entries = zip(earlier.nodes if earlier else (), self._data["nodes"], strict=True)
        self._machines: dict[str, Entry] = {name: entry for node, entry in entries for name in node.names}
        self._groups = {entry["name"]: entry for entry in self._data["nodes"] if "count" in entry}
        self.notes = Notes(earlier.profile if earlier and earlier.profile else Profile())

    @property
    def machines(self) -> list[str]:
        return list(self._machines)

    @property
    def regions(self) -> set[str]:
        ends = {region for link in self._data["links"] for region in link["between"]}
        return ends | {entry["region"] for entry in self._data["nodes"] if "region" in entry}

    def node(self, name: str) -> Entry:
        """To read; empty if there is none."""
        return self._machines.get(name) or self._groups.get(name) or {}

    def machines_besides(self, node: str) -> list[str]:
        group = self._groups.get(node)
        return [name for name, entry in self._machines.items() if name != node and entry is not group]

    def gpu_names(self, node: str) -> list[str]:
        entry = self.node(node)
        gpu: str | list[str] = entry.get("gpu") or []
        return [gpu] * int(entry["gpus"]) if isinstance(gpu, str) else gpu

    def set_node(self, name: str, key: str, value: object, *, measured: bool = False) -> None:
        """None takes the key away."""
        entry = self.node(name)
        if not entry:
            entry = self._machines[name] = {"name": name, "gpus": 0}
            self._data["nodes"].append(entry)
        elif "count" in entry and name in self._machines and _with(entry, key, value, measured) != entry:
            self._split(entry)
            entry = self._machines[name]
        entry.update(_with(entry, key, value, measured))

    def set_link(self, regions: tuple[str, str], key: str, value: float) -> None:
        links = self._data["links"]
        if not (link := next((link for link in links if {*link["between"]} == {*regions}), None)):
            links.append(link := {"between": list(regions)})
        link.update(_with(link, key, value, measured=True))

    def gpu(self, name: str) -> Gpu:
        return self._finder.find(name)

    def find_gpu(self, name: str) -> Gpu | None:
        with suppress(InputError):
            return self.gpu(name)
        return None

    def gpu_type(self, name: str) -> GpuType:
        """Its entry of `gpu_types`, under whichever spelling."""
        return self._types.get(self._type_key(name), GpuType())

    def define(self, name: str, entry: GpuType) -> None:
        if self._types.get(key := self._type_key(name)) != entry:
            self._types[key] = entry
            self._finder = GpuFinder(self._types)

    def finish(self) -> Cluster:
        types = {key: entry.model_dump(mode="json") for key, entry in self._types.items()}
        try:
            return load_cluster(self._data | {"gpu_types": types, "profile": self.notes.data()})
        except InputError as error:
            hint = " (--region sets a region, and an iperf3 file with --link a link)" * (
                "region" in error.field
            )
            raise InputError(error.problem + hint, error.field, "the resulting cluster") from None

    def _type_key(self, name: str) -> str:
        gpu = self.find_gpu(name)
        return next((key for key in self._types if self.gpu(key) == gpu), name)

    def _split(self, group: Entry) -> None:
        shared = {key: value for key, value in group.items() if key != "count"}
        alone = [shared | {"name": name} for name, entry in self._machines.items() if entry is group]
        place = self._data["nodes"].index(group)
        self._data["nodes"][place : place + 1] = alone
        self._machines |= {entry["name"]: entry for entry in alone}
        del self._groups[group["name"]]


def _with(entry: Entry, key: str, value: object, measured: bool) -> Entry:
    keys = entry.get("measured") or []
    if measured != (key in keys):
        entry = entry | {"measured": [*keys, key] if measured else [k for k in keys if k != key] or None}
    return entry if entry.get(key) == value else entry | {key: value}

"""Builds a cluster spec step by step, and validates it only at the end."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain
from typing import Any

from hetrl.catalog.gpus import Gpu
from hetrl.errors import InputError
from hetrl.profiler.cluster_file import cluster_data
from hetrl.profiler.importers.tool_output import ToolResult
from hetrl.spec.cluster import Cluster
from hetrl.spec.gpu_types import GpuFinder, GpuType
from hetrl.spec.load import load_cluster
from hetrl.spec.profile import Profile

Entry = dict[str, Any]

CLUSTER = "the cluster"  # the subject of a note that is about no one node


class ProfileNotes:
    """The cluster's `profile` block. A note starts with its topic, so that a later one can replace it."""

    def __init__(self, earlier: Profile) -> None:
        readings = earlier.model_dump(mode="json", exclude_none=True)["readings"]
        self._earlier: list[dict[str, Any]] = readings
        self._readings: dict[tuple[str, str], list[dict[str, Any]]] = {}
        self._assumptions = _by_topic(earlier.assumptions)
        self._warnings = _by_topic(earlier.warnings)

    def record(self, of: str, result: ToolResult) -> None:
        figures = {name: value for name, value in result.figures.items() if value is not None}
        reading = {"of": of, "source": f"{result.tool}: {result.summary}", "figures": figures}
        if reading not in (alike := self._readings.setdefault((of, result.tool), [])):
            alike.append(reading)

    def assume(self, of: str, key: str, text: str) -> None:
        self._assumptions[f"{of}, {key}"][f"{of}, {key}: {text}."] = None

    def warn(self, of: str, key: str, text: str) -> None:
        self._warnings[f"{of}, {key}"][f"{of}, {key}: {text}."] = None

    def is_assumed(self, of: str, key: str) -> bool:
        return f"{of}, {key}" in self._assumptions

    def forget(self, of: str, key: str) -> None:
        for notes in (self._assumptions, self._warnings):
            notes.pop(f"{of}, {key}", None)

    def data(self) -> dict[str, Any]:
        kept = [
            old for old in self._earlier if (old["of"], old["source"].split(": ")[0]) not in self._readings
        ]
        return {
            "readings": kept + [reading for alike in self._readings.values() for reading in alike],
            "assumptions": list(chain(*self._assumptions.values())),
            "warnings": list(chain(*self._warnings.values())),
        }


def _by_topic(notes: Iterable[str]) -> defaultdict[str, dict[str, None]]:
    topics: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for note in notes:
        topics[note.partition(": ")[0]][note] = None
    return topics


class ClusterBuilder:
    """A mutable cluster spec. A node's name is a machine's, or that of an entry with `count`."""

    def __init__(self, earlier: Cluster | None) -> None:
        self._data: Entry = {"nodes": [], "links": []} | (cluster_data(earlier) if earlier else {})
        self._types = dict(earlier.gpu_types) if earlier else {}
        self._finder = GpuFinder(self._types)
        entries = zip(earlier.nodes if earlier else (), self._data["nodes"], strict=True)
        self._machines: dict[str, Entry] = {name: entry for node, entry in entries for name in node.names}
        self._groups = {entry["name"]: entry for entry in self._data["nodes"] if "count" in entry}
        self.notes = ProfileNotes(earlier.profile if earlier and earlier.profile else Profile())

    @property
    def machines(self) -> list[str]:
        return list(self._machines)

    @property
    def regions(self) -> set[str]:
        ends = {region for link in self._data["links"] for region in link["between"]}
        return ends | {entry["region"] for entry in self._data["nodes"] if "region" in entry}

    def node(self, name: str) -> Entry:
        """A node's entry, for reading only. It is empty if there is no such node."""
        return self._machines.get(name) or self._groups.get(name) or {}

    def machines_besides(self, node: str) -> list[str]:
        group = self._groups.get(node)
        return [name for name, entry in self._machines.items() if name != node and entry is not group]

    def gpu_names(self, node: str) -> list[str]:
        entry = self.node(node)
        gpu: str | list[str] = entry.get("gpu") or []
        return [gpu] * int(entry["gpus"]) if isinstance(gpu, str) else gpu

    def set_node(self, name: str, key: str, value: object, *, measured: bool = False) -> None:
        """Set a key of a node's entry. None removes it."""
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
        """The GPU's entry of `gpu_types`, however its name is spelt there."""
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

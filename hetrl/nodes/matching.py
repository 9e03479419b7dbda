"""Matches the node names of a plan to Ray's nodes. It does not import Ray."""

import hashlib
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from hetrl.errors import RunError
from hetrl.spec.wording import show

LABEL = "hetrl/node"
_REGION_LABELS = ("hetrl/region", "ray.io/availability-region", "topology.kubernetes.io/region", "region")
_LEGAL_LABEL = re.compile(r"[a-zA-Z0-9]([\w.-]{0,61}[a-zA-Z0-9])?", re.ASCII)
_SHOWN = 8


class TakenError(RunError):
    """The GPUs are there, but other jobs hold them."""


class LiveNode(NamedTuple):
    id: str
    address: str
    host_name: str
    labels: Mapping[str, str]
    gpus: int
    free_gpus: int
    free_cpus: int
    alive: bool = True

    @property
    def cpus_each(self) -> int:
        """The free CPUs for each free GPU."""
        return max(1, self.free_cpus // max(1, self.free_gpus))


def find_nodes(
    names: Iterable[str], nodes: Sequence[LiveNode], check_capacity: Callable[[str, LiveNode], None]
) -> dict[str, LiveNode]:
    """Find each named node. Raise `RunError` naming all that are missing or fail `check_capacity`."""
    found: dict[str, LiveNode] = {}
    first_names: dict[str, str] = {}
    problems: dict[str, RunError] = {}
    for name in names:
        try:
            found[name] = node = find_node(name, nodes)
            if (first := first_names.setdefault(node.id, name)) != name:
                raise RunError(f"it is the same Ray node as {first}")
            check_capacity(name, node)
        except RunError as error:
            problems[name] = error
    if problems:
        kind = TakenError if all(isinstance(own, TakenError) for own in problems.values()) else RunError
        lines = _some(f"{name}: {error}" for name, error in problems.items())
        raise kind("\n  ".join(["the cluster cannot take this plan", *lines]))
    return found


def find_node(name: str, nodes: Sequence[LiveNode]) -> LiveNode:
    """Find a node by our label, address, host name, another label's value or Ray's id, in that order."""
    remedy = f"start its Ray with --labels {LABEL}={label_for(name)}"
    others = [node for node in nodes if LABEL not in node.labels]
    lookups = [
        [node for node in nodes if node.labels.get(LABEL) == label_for(name)],
        [node for node in others if node.address == name],
        [node for node in others if name.lower() in (host := node.host_name.lower(), host.split(".")[0])],
        [node for node in others if name in node.labels.values()],
        [node for node in nodes if node.id == name],
    ]
    for matches in lookups:
        if len(living := [node for node in matches if node.alive]) == 1:
            return living[0]
        if living:
            raise RunError(f"{len(living)} Ray nodes answer to that; {remedy}")
    if any(lookups):
        raise RunError("its Ray node is dead")
    known = [node.labels.get(LABEL, node.host_name) for node in nodes if node.alive and node.gpus]
    there = f"those with GPUs: {', '.join(_some(map(show, known)))}" if known else "none has a GPU"
    raise RunError(f"no Ray node has that address, host name or label ({there}); {remedy}")


def name_for(node: LiveNode, nodes: Sequence[LiveNode]) -> str:
    """The simplest name by which `find_node` finds this node, or would if it were alive."""
    candidates = [
        node._replace(alive=True),
        *(other for other in nodes if other.alive and other.id != node.id),
    ]
    if LABEL in node.labels and not node.alive:
        return node.labels[LABEL]
    own = [value for key, value in node.labels.items() if key.endswith(("node", "name"))]
    for name in filter(None, (node.labels.get(LABEL), node.host_name, node.address, *own)):
        with suppress(RunError):
            if ":" not in name and find_node(name, candidates).id == node.id:
                return name
    return node.id


def label_for(name: str) -> str:
    """The name itself, unless Ray forbids it as a label's value."""
    return name if _LEGAL_LABEL.fullmatch(name) else hashlib.sha256(name.encode()).hexdigest()[:12]


def region_of(labels: Mapping[str, str]) -> str:
    """The region that a node's labels name, or an empty string."""
    return next((labels[key] for key in _REGION_LABELS if labels.get(key)), "")


def check_free(node: LiveNode, gpus: int, cpus: int, cpus_rule: str) -> None:
    if gpus > node.free_gpus:
        kind = TakenError if gpus <= node.gpus else RunError
        raise kind(f"the plan needs {gpus} of its GPUs, and {node.free_gpus} of {node.gpus} are free")
    if cpus > node.free_cpus:
        raise RunError(f"the plan needs {cpus} of its CPUs, {cpus_rule}, and {node.free_cpus} are free")


def _some(items: Iterable[str]) -> list[str]:
    everything = list(items)
    return everything[:_SHOWN] + [f"and {len(everything) - _SHOWN} more"] * (len(everything) > _SHOWN)

"""What every scheduler is asked for. A user's text reaches a job only as JSON, or as a legal label."""

import json
import re
from collections import defaultdict
from typing import NamedTuple

from hetrl.catalog.gpus import Gpu
from hetrl.nodes.matching import label_for
from hetrl.spec.plan import Plan

WAIT_SECONDS = 900  # for the nodes to join, which may have an image to pull


class NodeKind(NamedTuple):
    """Nodes that a scheduler may take for each other. Each is asked for whole, as it is priced."""

    names: list[str]
    gpus: tuple[Gpu, ...]
    region: str
    is_spot: bool

    @property
    def labels(self) -> list[str]:
        return list(map(label_for, self.names))

    @property
    def description(self) -> str:
        """One line of ASCII."""
        types = " and ".join(dict.fromkeys(json.dumps(gpu.name) for gpu in self.gpus))
        return f"{len(self.gpus)} x {types}{f' in {json.dumps(self.region)}' * bool(self.region)}"


def node_kinds(plan: Plan) -> list[NodeKind]:
    """Of the nodes that it uses. The first has a trainer, and so is no spot node.

    Their NICs and host memory need only be roughly alike, since those may have been measured.
    """
    gpus = (gpu for task in plan.tasks.values() for replica in task.replicas for gpu in replica.gpus)
    used, found = {gpu.partition(":")[0] for gpu in gpus}, defaultdict(list)
    for machine in (own for own in plan.cluster.machines if own.name in used):
        roughly = tuple(f"{figure or 0:.1g}" for figure in (machine.nic_gbps, machine.host_memory_gib))
        found[(machine.gpus, machine.region, machine.spot), roughly].append(machine.name)
    trainer = plan.tasks["actor_train"].replicas[0].gpus[0].partition(":")[0]
    return sorted(
        (NodeKind(names, *kind) for (kind, _), names in found.items()),
        key=lambda own: trainer not in own.names,
    )


def is_listed_by(scheduler: str, plan: Plan, kind: NodeKind) -> bool:
    """Whether these nodes were imported from that scheduler's own list, so that it knows their names."""
    readings = plan.cluster.profile.readings if plan.cluster.profile else ()
    listed = {own.of for own in readings if own.source.startswith(f"{scheduler}: ")}
    return all(name in listed and re.fullmatch(r"[\w.-]+", name, re.ASCII) for name in kind.names)


def job_name(stem: str) -> str:
    """As Kubernetes allows, with room for what KubeRay adds."""
    return "-".join(["hetrl", *re.findall(r"[a-z0-9]+", stem.lower())])[:30].rstrip("-")


def plan_line(plan: Plan) -> str:
    """One line of ASCII, without the estimate, which `apply` makes afresh."""
    return json.dumps(plan.model_copy(update={"estimate": None}).to_dict(), separators=(",", ":"))

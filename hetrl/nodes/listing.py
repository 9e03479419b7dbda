"""Lists Ray's nodes. Ray is imported late, since it reads its settings on import."""

import time
from collections.abc import Callable
from typing import TypeVar

from hetrl.errors import RunError
from hetrl.nodes.matching import LiveNode, TakenError

POLL_SECONDS = 0.5

Queued = Callable[[str], None] | None
"""If there is one, GPUs that others hold are awaited without limit, and it is told what each node lacks."""

_Found = TypeVar("_Found")


def live_nodes() -> list[LiveNode]:
    import ray
    from ray._private.state import available_resources_per_node

    free = available_resources_per_node()
    return [
        LiveNode(
            id=node["NodeID"],
            address=node["NodeManagerAddress"],
            host_name=node["NodeManagerHostname"],
            labels=node.get("Labels") or {},
            gpus=int(node["Resources"].get("GPU", 0)),
            free_gpus=int(free.get(node["NodeID"], {}).get("GPU", 0)),
            free_cpus=int(free.get(node["NodeID"], {}).get("CPU", 0)),
            alive=node["Alive"],
        )
        for node in ray.nodes()
    ]


def await_nodes(find: Callable[[list[LiveNode]], _Found], seconds: float, queued: Queued = None) -> _Found:
    """Poll until `find` raises no `RunError`. Ray takes a moment to show resources that were just freed."""
    deadline, told = time.monotonic() + seconds, ""
    while True:
        try:
            return find(live_nodes())
        except RunError as error:
            if queued and isinstance(error, TakenError):
                deadline = time.monotonic() + seconds
            elif time.monotonic() >= deadline:
                raise
            if queued and str(error) != told:
                told = str(error)
                queued("; ".join(told.split("\n  ")[1:]))
        time.sleep(POLL_SECONDS)

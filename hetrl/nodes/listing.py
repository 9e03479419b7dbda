"""Lists Ray's nodes. Ray is imported late, since it reads its settings on import."""

import time
from collections.abc import Callable
from typing import TypeVar

from hetrl.errors import RunError
from hetrl.nodes.matching import LiveNode

POLL_SECONDS = 0.5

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


def await_nodes(find: Callable[[list[LiveNode]], _Found], seconds: float) -> _Found:
    """Poll until `find` raises no `RunError`. Ray takes a moment to show resources that were just freed."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            return find(live_nodes())
        except RunError:
            if time.monotonic() >= deadline:
                raise
        time.sleep(POLL_SECONDS)

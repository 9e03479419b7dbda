"""What the process of `local.py` runs: Ray's nodes, until its standard input is closed."""

import json
import os
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

_COMMON = {
    "node_ip_address": "127.0.0.1",  # with any other, Ray listens on every interface
    "object_store_memory": 200 * 2**20,
    "include_dashboard": False,
    "include_log_monitor": False,
    "min_worker_port": 0,
    "max_worker_port": 0,
    "node_manager_port": 0,
    "dashboard_agent_listen_port": 0,
}


def make_home(folder: Path) -> None:
    """With this file in it, Ray does not ask the clouds' metadata addresses where it is."""
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ["HOME"] = str(folder)


def main() -> None:
    # The path of a socket is limited to about 100 characters, which TMPDIR may use up.
    short = "/tmp" if len(tempfile.gettempdir()) > 12 else None
    with (
        tempfile.TemporaryDirectory(prefix="hr", dir=short, ignore_cleanup_errors=True) as folder,
        ExitStack() as stack,
    ):
        make_home(Path(folder))
        from ray._private.node import Node
        from ray._private.parameter import RayParams

        def start(head: bool, **settings: Any) -> Any:
            # Not through ray.cluster_utils, which makes itself the default for the user's other programs.
            node = Node(RayParams(**_COMMON, **settings, temp_dir=folder), head=head)
            stack.callback(node.kill_all_processes, check_alive=False, allow_graceful=False, wait=True)
            return node

        address = start(head=True, num_cpus=0, num_gpus=0, no_monitor=True).gcs_address
        for settings in json.loads(sys.argv[1]):
            start(head=False, gcs_address=address, **settings)
        print(address, flush=True)
        sys.stdin.read()


if __name__ == "__main__":
    main()

"""The check of a cluster for verl. It runs in verl's Python, which has the cluster's version of Ray."""

import json
import os
import sys
from functools import partial

from hetrl.errors import RunError
from hetrl.launcher.connection import connected
from hetrl.nodes.listing import await_nodes
from hetrl.verl.hook import WAIT_VARIABLE
from hetrl.verl.placement import VARIABLE, decode
from hetrl.verl.resource_pools import find_pool_nodes

ANSWER, WAITING = "hetrl-answer:", "hetrl-waiting:"  # since Ray may print too
QUEUE = "--queue"


def main() -> None:
    find = partial(find_pool_nodes, decode(os.environ[VARIABLE]))
    answer: object
    try:
        with connected(os.environ["RAY_ADDRESS"]):
            queued = _tell_waiting if QUEUE in sys.argv else None
            answer = {"nodes": await_nodes(find, float(os.environ[WAIT_VARIABLE]), queued)}
    except RunError as error:
        answer = {"problem": str(error)}
    sys.stdout.write(f"\n{ANSWER}{json.dumps(answer)}\n")


def _tell_waiting(lacking: str) -> None:
    sys.stdout.write(f"\n{WAITING}{lacking}\n")


if __name__ == "__main__":
    main()

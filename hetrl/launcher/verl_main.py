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

ANSWER = "hetrl-answer:"  # since Ray may print too


def main() -> None:
    find = partial(find_pool_nodes, decode(os.environ[VARIABLE]))
    answer: object
    try:
        with connected(os.environ["RAY_ADDRESS"]):
            answer = {"nodes": await_nodes(find, float(os.environ[WAIT_VARIABLE]))}
    except RunError as error:
        answer = {"problem": str(error)}
    sys.stdout.write(f"\n{ANSWER}{json.dumps(answer)}\n")


if __name__ == "__main__":
    main()

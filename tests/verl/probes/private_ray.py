"""Keeps a private Ray until its standard input is closed, and prints its address.

Its argument lists the nodes, as in '[["a", 2, 12], ["b", 1, 6]]': each one's name, GPUs and CPUs.
"""

import json
import os
import sys
from unittest import mock

from hetrl.launcher import local
from hetrl.nodes.matching import LABEL


def start_node(folder, address, head=None, start=local.start_node, **settings):
    """verl prints its steps in an actor. The head's log monitor forwards those of every node here."""
    with mock.patch.dict(local._COMMON, include_log_monitor=not head):
        return start(folder, address, head, **settings)


settings = local.environment()
os.environ.clear()
os.environ.update(settings)
nodes = [{"labels": {LABEL: name}, "num_gpus": g, "num_cpus": c} for name, g, c in json.loads(sys.argv[1])]
with mock.patch.object(local, "start_node", start_node):
    print(local.start_cluster(nodes).address, flush=True)
sys.stdin.read()

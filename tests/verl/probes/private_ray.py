"""Keeps a private Ray until its standard input is closed."""

import json
import sys

from hetrl.launcher.local import local_ray
from hetrl.nodes.matching import LABEL, LiveNode

nodes = [
    LiveNode(name, "", "", {LABEL: name}, gpus, gpus, cpus) for name, gpus, cpus in json.loads(sys.argv[1])
]
with local_ray(nodes) as started:
    print(started.address, flush=True)
    sys.stdin.read()

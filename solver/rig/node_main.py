"""One Ray node of the testbed. It waits for its network, and lives until its standard input is closed."""

import json
import os
import socket
import sys
from pathlib import Path

from hetrl.launcher.local import make_home, start_node


def main() -> None:
    socket.sethostname(sys.argv[1])
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # for the reason that `--local` has
    print(flush=True)
    settings = json.loads(sys.stdin.readline())
    make_home(Path(settings["folder"]))
    print(start_node(**settings), flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main()

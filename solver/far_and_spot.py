"""Slow links, spot nodes and responses that lengthen, on the testbed: CPUs, and links that are shaped.

It needs root on Linux, and two idle cores.
"""

import argparse
import sys
from pathlib import Path

from rig import drifting, slow_link, spot_losses
from rig.cluster import built
from rig.isolation import lacking, run_isolated

TRIALS = {"link": slow_link, "spot": spot_losses, "drift": drifting}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=TRIALS, default=list(TRIALS))
    parser.add_argument("--keep", type=Path, help="a new folder for the specs, plans and runs")
    parser.add_argument("--inside", nargs=2, type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.inside:
        if reason := lacking():
            print(f"SKIPPED: the testbed did not run, since {reason}.")
            return 2
        return run_isolated([sys.executable, *sys.argv])

    (folder, cgroup), all_met = options.inside, True
    for number, name in enumerate(options.only):
        print(f"{name}: CPUs stand in for GPUs, and the links are shaped", flush=True)
        (home := folder / str(number)).mkdir()
        (own := (options.keep or folder) / name).mkdir(parents=True)
        with built(TRIALS[name].SHAPE, home, cgroup) as cluster:
            for met, figure in TRIALS[name].checks(cluster, own):
                print(f"  {'met' if met else 'MISSED':7}{figure}", flush=True)
                all_met &= met
    return int(not all_met)


if __name__ == "__main__":
    sys.exit(main())

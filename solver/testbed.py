"""The whole product on real Ray nodes of this machine, with shaped links and unequal CPU quotas.

It profiles each shape, plans for what it found, runs those plans and some typed ones, and calibrates.
It needs root on Linux, and two idle cores.
"""

import argparse
import sys
from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

from rig.checks import plan_checks, profile_checks
from rig.cluster import built
from rig.isolation import lacking, run_isolated
from rig.shapes import SHAPES
from rig.trial import Trial, run_trial


def plot(trials: Mapping[str, Trial], path: Path) -> None:
    figure = Figure(figsize=(5.5 * len(trials), 4.6), layout="constrained")
    for axes, (shape, trial) in zip(
        figure.subplots(1, len(trials), squeeze=False)[0], trials.items(), strict=True
    ):
        names = sorted(trial.timings, key=lambda name: -trial.timings[name].measured)
        timings = [trial.timings[name] for name in names]
        spreads = [[t.measured - min(t.steps) for t in timings], [max(t.steps) - t.measured for t in timings]]
        axes.barh(
            names,
            [t.measured for t in timings],
            xerr=spreads,
            color="#c9d6e3",
            ecolor="#7b8794",
            label="Measured",
        )
        axes.plot(
            [t.predicted for t in timings], names, "o", color="#c2410c", fillstyle="none", label="Predicted"
        )
        axes.plot(
            [t.calibrated for t in timings], names, "x", color="#1d4ed8", label="Predicted, after calibration"
        )
        axes.set(title=shape, xlabel="Seconds a step, on CPUs and shaped links")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=100)


def report(trial: Trial, short: bool) -> bool:
    print(f"  {'seconds a step':30}{'predicted':>10}{'calibrated':>11}{'measured':>10}")
    for name, timing in trial.timings.items():
        print(f"  {name:30}{timing.predicted:10.2f}{timing.calibrated:11.2f}{timing.measured:10.2f}")
    checks = [*profile_checks(trial), *([] if short else plan_checks(trial))]
    for met, figure in checks:
        print(f"  {'met' if met else 'MISSED':7}{figure}", flush=True)
    return all(check.met for check in checks)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--short", action="store_true", help="one shape and one plan; it skips where it cannot run"
    )
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--steps", type=int, default=4, help="to time for each plan, after one to warm up")
    parser.add_argument("--plot", type=Path, help="draw the step times in this file")
    parser.add_argument("--keep", type=Path, help="a new folder for the specs, plans and runs")
    parser.add_argument("--inside", nargs=2, type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.inside:
        if reason := lacking():
            print(f"SKIPPED: the testbed did not run, since {reason}.")
            return 0 if options.short else 2
        return run_isolated([sys.executable, *sys.argv])

    (folder, cgroup), trials, met = options.inside, {}, True
    steps, only = (2, ["hybrid"]) if options.short else (options.steps, [])
    for number, name in enumerate(options.shapes[: 1 if options.short else None]):
        print(f"{name}: CPUs stand in for GPUs, and the links are shaped", flush=True)
        (home := folder / str(number)).mkdir()
        with built(SHAPES[name], home, cgroup) as cluster:
            trials[name] = run_trial(cluster, (options.keep or folder) / name, steps, only)
        met &= report(trials[name], options.short)
    if options.plot:
        plot(trials, options.plot)
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())

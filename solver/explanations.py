"""How long `explain` takes beside `plan`, and how near each of its figures is to `plan`'s."""

import argparse
import sys
import time
from pathlib import Path

import hetrl
from hetrl.spec.load import load_workload
from hetrl.what_ifs import changes_for

PROFILES = Path(__file__).resolve().parent.parent / "profiles"
CASE = PROFILES / "clusters/multi-region-hybrid.yaml", PROFILES / "workloads/qwen3-8b-grpo-sync.yaml"
MOST_TIMES, MOST_DIFFERENCE = 8, 0.03


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("specs", nargs="*", default=CASE, metavar="CLUSTER WORKLOAD")
    cluster, workload = parser.parse_args().specs
    began = time.monotonic()
    plan = hetrl.plan(cluster, workload)
    planned = time.monotonic()
    found = hetrl.explain(plan)
    times = (time.monotonic() - planned) / (planned - began)
    print(f"plan took {planned - began:.1f} s, and explain {times:.1f} times as long", flush=True)

    assert plan.estimate
    job, differences = load_workload(workload).model_dump(mode="json", exclude_unset=True), [0.0]
    for own in found.changes:
        [change] = (each for each in changes_for(plan, plan.estimate) if own.change.startswith(each.sentence))
        again = hetrl.plan(
            plan.cluster.model_dump(mode="json") | dict(change.cluster), job | dict(change.workload)
        )
        assert again.estimate
        pairs = (
            (own.step_seconds, again.estimate.step_seconds),
            (own.price_per_step, again.estimate.price_per_step),
        )
        differences.append(max(abs(ours / theirs - 1) for ours, theirs in pairs if ours and theirs))
        print(f"{own.step_seconds:9.1f} s {differences[-1]:6.1%} from plan's  {own.change}", flush=True)
    return int(times > MOST_TIMES or max(differences) > MOST_DIFFERENCE)


if __name__ == "__main__":
    sys.exit(main())

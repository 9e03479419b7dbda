"""What the process of `helper.py` runs."""

import gc
import os
import pickle
import sys

from hetrl.cost.evaluator import Evaluator
from hetrl.solver.budget import Budget, Progress
from hetrl.solver.helper import Request, Result
from hetrl.solver.solve import BASELINES, Phases


def main() -> None:
    gc.set_threshold(100_000)
    parent = int(sys.argv[1])  # which may have died already, while this process started
    request: Request = pickle.load(sys.stdin.buffer)

    def end_if_orphaned(_: Progress) -> None:
        if os.getppid() != parent:
            sys.exit(1)

    budget = Budget(request.seconds, request.evaluations, end_if_orphaned)
    phases = Phases(Evaluator(request.cluster, request.workload, request.machines), budget, request.seed)
    for solver in (solver for solver in BASELINES if solver in request.solvers):
        phases.baseline(solver, phases.asynchronous, 1.0 if solver == BASELINES[-1] else 0.5)
        pickle.dump(Result.of(budget, solver), sys.stdout.buffer)
        sys.stdout.buffer.flush()
    os._exit(0)  # the other process is waiting, and the caches are slow to free


if __name__ == "__main__":
    main()

"""A second process that runs the baselines while `hybrid` searches. They find just what they would here."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, NamedTuple

from hetrl.cost.block import Block
from hetrl.cost.evaluator import Evaluator, Step
from hetrl.cost.layout import Layout, Share
from hetrl.cost.shape import Shape, find_seats
from hetrl.cost.topology import Ints
from hetrl.solver.budget import Budget
from hetrl.solver.cores import usable_cores
from hetrl.spec.cluster import Cluster, Machine
from hetrl.spec.workload import Task, Workload

# With less than any of these, the baselines end before another interpreter has started.
_LEAST_GPUS, _LEAST_SECONDS, _LEAST_EVALUATIONS = 20, 5.0, 300
_START_SECONDS, _POLL_SECONDS = 1.0, 0.01


class Request(NamedTuple):
    cluster: Cluster
    workload: Workload
    machines: list[Machine]
    solvers: Sequence[str]
    seed: int
    seconds: float
    evaluations: int | None


class Result(NamedTuple):
    """Of one phase. Its best step has no `layouts` if it found none."""

    phase: str
    completed: bool
    evaluations: int
    layouts: dict[Task, list[tuple[Shape, Ints, int]]]
    order: list[Task]
    asynchronous: bool

    @classmethod
    def of(cls, budget: Budget, phase: str) -> "Result":
        counted = phase, phase in budget.completed, budget.by_phase[phase]
        if not (step := budget.finalists.get(phase)):
            return cls(*counted, {}, [], False)
        layouts = {
            task: [(block.shape, block.gpus, sequences) for block, sequences in layout.shares]
            for task, layout in step.layouts.items()
        }
        return cls(*counted, layouts, list(step.order), step.asynchronous)

    def step(self, evaluator: Evaluator) -> Step | None:
        topology, layouts = evaluator.topology, {}
        for task, parts in self.layouts.items():
            work, shares = evaluator.works[task], []
            for shape, gpus, sequences in parts:
                seats = find_seats(topology, gpus, shape.widths, shape.lockstep)
                shares.append(Share(Block(topology, work, shape, gpus, seats), sequences))
            layouts[task] = Layout(topology, work, shares)
        return evaluator.step(layouts, self.order, self.asynchronous) if layouts else None


class Helper:
    def __init__(self, process: subprocess.Popen[bytes], budget: Budget) -> None:
        self._process, self._budget = process, budget

    def failed(self) -> bool:
        """Waits for it, unless time runs out."""
        with self._budget.phase("baselines"):
            while self._process.poll() is None:
                self._budget.check_time()
                with suppress(subprocess.TimeoutExpired):
                    self._process.wait(_POLL_SECONDS)
        return bool(self._process.returncode)


@contextmanager
def helping(
    evaluator: Evaluator, budget: Budget, seed: int, solvers: Sequence[str]
) -> Iterator[Helper | None]:
    """None where it would not pay or cannot start. However this ends, what it has found goes to `budget`."""
    with ExitStack() as stack:
        process = None
        if _pays(evaluator, budget):
            topology, seconds = evaluator.topology, budget.seconds_left - _START_SECONDS
            request = Request(
                topology.cluster,
                evaluator.workload,
                topology.machines,
                solvers,
                seed,
                seconds,
                budget.evaluation_limit,
            )
            with suppress(OSError):
                results = stack.enter_context(tempfile.TemporaryFile())
                process = _start(request, results)
        try:
            yield Helper(process, budget) if process else None
        finally:
            if process:
                process.kill()
                process.wait()
                for result in _read(results):
                    budget.adopt(result.phase, result.step(evaluator), result.completed, result.evaluations)


def _pays(evaluator: Evaluator, budget: Budget) -> bool:
    return (
        usable_cores() > 1
        and not getattr(sys, "frozen", False)  # or `sys.executable` is the application itself
        and len(evaluator.topology.names) >= _LEAST_GPUS
        and budget.seconds_left >= _LEAST_SECONDS
        and (budget.evaluation_limit or _LEAST_EVALUATIONS) >= _LEAST_EVALUATIONS
    )


def _start(request: Request, results: IO[bytes]) -> subprocess.Popen[bytes]:
    """In a process group of its own, so that Ctrl-C reaches this process alone."""
    with tempfile.TemporaryFile() as given:
        pickle.dump(request, given)
        given.seek(0)
        return subprocess.Popen(
            [sys.executable or "", "-P", "-m", "hetrl.solver.helper_main", str(os.getpid())],
            stdin=given,
            stdout=results,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
            process_group=0,
        )


def _read(results: IO[bytes]) -> Iterator[Result]:
    results.seek(0)
    with suppress(EOFError, pickle.UnpicklingError):  # it may have been stopped in mid-write
        while True:
            yield pickle.load(results)

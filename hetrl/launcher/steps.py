"""One step of a run, as the driver takes it: with rollout among the workers, or decoupled from them."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import ray

from hetrl.backends.torch.engine.step_report import WEIGHT_MOVE, StepReport
from hetrl.backends.torch.engine.training_job import TrainingJob, node_of
from hetrl.cost.constants import GIB
from hetrl.launcher.fleet import Fleet
from hetrl.launcher.training_inputs import Prompts
from hetrl.launcher.worker_group import WorkerGroup
from hetrl.spec.metrics import StepRecord, placement_digest


class Step(NamedTuple):
    record: StepRecord
    reports: Mapping[str, StepReport]  # by GPU


@dataclass
class Steps:
    job: TrainingJob
    device: str
    workers: WorkerGroup
    prompts: Prompts
    fleet: Fleet | None

    def take(self, number: int, warm_up: bool) -> Step:
        began, job = time.perf_counter(), self.job
        seconds: dict[str, float] = {}  # that no worker has timed
        if not self.fleet:
            ahead = self.prompts.of_step(number + 1) if job.asynchronous else ()
            reports, received = (
                self._by_gpu(self.workers.call("step", self.prompts.of_step(number), ahead)),
                Counter[str](),
            )
        else:
            taken = self.fleet.take()
            waited = time.perf_counter() - began
            with self.fleet.training() as turns:
                reports = self._by_gpu(self.workers.call("learn", *map(ray.put, taken[:2]), turns))
            seconds[WEIGHT_MOVE], received = self.fleet.publish(self.workers)
            seconds["rollout"], reports = taken.rollout_seconds, _with_rollout(reports, waited, taken.seconds)
        whole = time.perf_counter() - began

        def longest(name: str) -> float:
            spans = [report.spans[name] for report in reports.values() if name in report.spans]
            return max(end - start for start, end in spans)

        for gpu, report in reports.items():
            received[node_of(gpu)] += report.weight_bytes
        figures = {name: value for report in reports.values() for name, value in report.figures.items()}
        peaks = {gpu: report.peak_bytes / GIB for gpu, report in reports.items() if report.peak_bytes}
        measured = {
            "step": number,
            "step_seconds": whole,
            "task_seconds": {task: seconds.get(task) or longest(task) for task in job.plan.tasks},
            "weight_move_seconds": longest(WEIGHT_MOVE) + seconds.get(WEIGHT_MOVE, 0.0),
            "weight_bytes": max(received.values()),
            "staleness_max": number - 1 - figures["rollout_weights_step"] if job.asynchronous else None,
            "peak_memory_gib": peaks or None,
            "warm_up": warm_up,
            "device": self.device,
            "precision": job.precision,
            "placement": placement_digest(job.plan.tasks),
        }
        return Step(StepRecord.model_validate(figures | measured), reports)

    def _by_gpu(self, reports: Sequence[StepReport]) -> dict[str, StepReport]:
        return dict(zip(self.job.gpus, reports, strict=True))


def _with_rollout(
    reports: Mapping[str, StepReport], waited: float, spent: Mapping[str, float]
) -> dict[str, StepReport]:
    """For the trace. The learners' times count from when their batch came."""
    found = {gpu: StepReport({"rollout": (0.0, seconds)}, {}, None) for gpu, seconds in spent.items()}
    for gpu, report in reports.items():
        spans = {name: (waited + start, waited + end) for name, (start, end) in report.spans.items()}
        found[gpu] = report._replace(spans=(found[gpu].spans if gpu in found else {}) | spans)
    return found

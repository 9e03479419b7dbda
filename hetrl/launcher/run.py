"""The driver's loop. It sends prompts and gets figures; weights and batches stay among the workers."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hetrl.backends.torch.engine.job import Job, planned_gpus
from hetrl.backends.torch.engine.report import WEIGHT_MOVE, Report
from hetrl.cost.constants import GIB
from hetrl.errors import RunError
from hetrl.launcher.folder import RunFolder
from hetrl.launcher.lesson import Lesson
from hetrl.launcher.placement import await_claims
from hetrl.launcher.record import TRACE_FILE
from hetrl.launcher.reservation import reserved
from hetrl.launcher.survivors import await_verdicts, gone_nodes, replanned
from hetrl.launcher.trace import Trace
from hetrl.launcher.watcher import Watcher
from hetrl.launcher.workers import Workers, WorkersLostError
from hetrl.nodes.listing import live_nodes
from hetrl.spec.metrics import StepRecord, placement_digest
from hetrl.spec.plan import Plan

# Workers may die on nodes that live, as when memory runs out. That is not tried again for ever.
_RESTARTS = 2
_RELEASE_SECONDS = 30  # for Ray to show as free what the last attempt held


@dataclass
class Run:
    lesson: Lesson
    folder: RunFolder
    steps: int
    watcher: Watcher
    wait_seconds: float
    devices: Sequence[str] | None  # of this machine, where it stands in for the cluster

    def finish(self, plan: Plan) -> None:
        """From the latest checkpoint, through any loss of nodes that leaves enough."""
        restarts, wait_seconds = 0, self.wait_seconds
        plan = self._for_nodes_left(plan, wait_seconds)
        while True:
            saved = self.folder.steps_saved
            try:
                return self._attempt(plan, wait_seconds)
            except RunError as error:
                await_verdicts(plan)
                gone, lost = gone_nodes(plan), isinstance(error, WorkersLostError)
                restarts = 0 if gone or self.folder.steps_saved > saved else restarts + 1
                if not (gone or lost) or restarts > _RESTARTS:
                    raise
                self.watcher.tell(f"Starting again, after this: {error}")
                wait_seconds = max(wait_seconds, _RELEASE_SECONDS)
                plan = self._for_nodes_left(plan, 0)

    def _for_nodes_left(self, plan: Plan, wait_seconds: float) -> Plan:
        if not (gone := gone_nodes(plan, wait_seconds)):
            return plan
        for name, reason in gone.items():
            self.watcher.tell(f"Planning again without {name}: {reason}.")
        try:
            return replanned(plan, live_nodes())
        except RunError as error:
            raise RunError(f"without {', '.join(gone)}, {error}") from None

    def _attempt(self, plan: Plan, wait_seconds: float) -> None:
        folder, training = self.folder, self.lesson.problem.training
        claims = await_claims(plan, wait_seconds)
        with reserved(claims) as seats:
            self.watcher.placed(plan, claims)
            workers = Workers(seats, planned_gpus(plan), folder.record.scratch)
            job, device = self._load(workers, plan)
            done = folder.steps_saved
            folder.rewind()
            folder.record.save_plan(plan)
            trace = Trace(folder.path / TRACE_FILE, done)
            for number in range(done + 1, self.steps + 1):
                began, prompts = time.perf_counter(), self.lesson.prompts
                ahead = prompts.of_step(number + 1) if job.asynchronous else ()
                reports = dict(
                    zip(job.gpus, workers.call("step", prompts.of_step(number), ahead), strict=True)
                )
                seconds = time.perf_counter() - began
                folder.add(
                    record := _record(job, device, number, seconds, reports, warm_up=number == done + 1)
                )
                trace.add(number, seconds, reports)
                self.watcher.stepped(record, self.steps)
                if number % training.checkpoint_every == 0 or number == self.steps:
                    with folder.new_checkpoint(number) as draft:
                        workers.call("save_checkpoint", draft)
            with folder.new_model() as draft:
                workers.call("save_actor", draft)
                self.lesson.save_beside(draft, plan.workload.precision)

    def _load(self, workers: Workers, plan: Plan) -> tuple[Job, str]:
        device, checkpoint = workers.prepare(self.devices), self.folder.checkpoint
        if device == "cpu":  # where 16-bit arithmetic is many times slower
            foreseen = all(gpu.cpu for machine in plan.cluster.machines for gpu in machine.gpus)
            caveat = "" if foreseen else ", so its predicted times do not apply"
            self.watcher.tell(f"CPUs stand in for the plan's GPUs, in fp32{caveat}.")
        job = Job(self.lesson.problem, plan, "fp32" if device == "cpu" else plan.workload.precision)
        workers.load(job, device, checkpoint, self.folder.steps_saved)
        if checkpoint:
            self.watcher.tell(f"Resuming after step {self.folder.steps_saved:,}.")
        elif job.asynchronous:
            workers.call("run_ahead", self.lesson.prompts.of_step(1))
        return job, device


def _record(
    job: Job, device: str, number: int, seconds: float, reports: Mapping[str, Report], warm_up: bool
) -> StepRecord:
    def longest(name: str) -> float:
        spans = [report.spans[name] for report in reports.values() if name in report.spans]
        return max(end - start for start, end in spans)

    peaks = {gpu: report.peak_bytes / GIB for gpu, report in reports.items() if report.peak_bytes}
    return StepRecord.model_validate(
        {name: value for report in reports.values() for name, value in report.figures.items()}
        | {
            "step": number,
            "step_seconds": seconds,
            "task_seconds": {task: longest(task) for task in job.roles},
            "weight_move_seconds": longest(WEIGHT_MOVE),
            "peak_memory_gib": peaks or None,
            "warm_up": warm_up,
            "device": device,
            "precision": job.precision,
            "placement": placement_digest(job.plan.tasks),
        }
    )

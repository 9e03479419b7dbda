"""The driver's training loop. It sends prompts and gets metrics; weights and batches stay on the workers."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hetrl.backends.torch.engine.step_report import WEIGHT_MOVE, StepReport
from hetrl.backends.torch.engine.training_job import TrainingJob, planned_gpus
from hetrl.cost.constants import GIB
from hetrl.errors import RunError
from hetrl.launcher.callbacks import RunCallbacks
from hetrl.launcher.claims import await_claims
from hetrl.launcher.dependencies import has_cpu_vllm
from hetrl.launcher.manifest import TRACE_FILE
from hetrl.launcher.preflight import check_nodes
from hetrl.launcher.recovery import await_health_checks, lost_nodes, replanned
from hetrl.launcher.reservation import reserved
from hetrl.launcher.run_folder import RunFolder, Trace
from hetrl.launcher.training_inputs import TrainingInputs
from hetrl.launcher.worker_group import WorkerGroup, WorkersLostError
from hetrl.nodes.listing import live_nodes
from hetrl.spec.foreign import uneven_rollout_stages
from hetrl.spec.metrics import StepRecord, placement_digest
from hetrl.spec.plan import Plan

# Workers may die on nodes that live, as when memory runs out. That is not tried again for ever.
_RESTARTS = 2
_RELEASE_SECONDS = 30  # for Ray to show as free what the last attempt held


@dataclass
class Driver:
    inputs: TrainingInputs
    folder: RunFolder
    steps: int
    callbacks: RunCallbacks
    wait_seconds: float
    devices: Sequence[str] | None  # of this machine, where it stands in for the cluster

    def finish(self, plan: Plan) -> None:
        """Train from the latest checkpoint to the end. If nodes are lost, replan and resume."""
        restarts, wait_seconds = 0, self.wait_seconds
        plan = self._replan_if_needed(plan, wait_seconds)
        while True:
            saved = self.folder.steps_saved
            try:
                return self._attempt(plan, wait_seconds)
            except RunError as error:
                await_health_checks(plan)
                missing_nodes, lost = lost_nodes(plan), isinstance(error, WorkersLostError)
                restarts = 0 if missing_nodes or self.folder.steps_saved > saved else restarts + 1
                if not (missing_nodes or lost) or restarts > _RESTARTS:
                    raise
                self.callbacks.tell(f"Starting again, after this: {error}")
                wait_seconds = max(wait_seconds, _RELEASE_SECONDS)
                plan = self._replan_if_needed(plan, 0)

    def _replan_if_needed(self, plan: Plan, wait_seconds: float) -> Plan:
        if not (missing_nodes := lost_nodes(plan, wait_seconds)):
            return plan
        for name, reason in missing_nodes.items():
            self.callbacks.tell(f"Planning again without {name}: {reason}.")
        try:
            return replanned(plan, live_nodes())
        except RunError as error:
            raise RunError(f"without {', '.join(missing_nodes)}, {error}") from None

    def _attempt(self, plan: Plan, wait_seconds: float) -> None:
        folder, training = self.folder, self.inputs.setup.training
        claims = await_claims(plan, wait_seconds)
        check_nodes(
            plan,
            claims,
            folder.path,
            None if self.devices is None else bool(self.devices),
            self.inputs.revisions,
        )
        with reserved(claims) as reserved_gpus:
            self.callbacks.on_placement(plan, claims)
            workers = WorkerGroup(reserved_gpus, planned_gpus(plan), folder.manifest.scratch)
            job, device = self._load(workers, plan)
            done = folder.steps_saved
            folder.rewind()
            folder.manifest.save_plan(plan)
            trace = Trace(folder.path / TRACE_FILE, done)
            for number in range(done + 1, self.steps + 1):
                began, prompts = time.perf_counter(), self.inputs.prompts
                ahead = prompts.of_step(number + 1) if job.asynchronous else ()
                reports = dict(
                    zip(job.gpus, workers.call("step", prompts.of_step(number), ahead), strict=True)
                )
                seconds = time.perf_counter() - began
                folder.add(
                    record := _record(job, device, number, seconds, reports, warm_up=number == done + 1)
                )
                trace.add(number, seconds, reports)
                self.callbacks.on_step(record, self.steps)
                if number % training.checkpoint_every == 0 or number == self.steps:
                    with folder.new_checkpoint(number) as temporary:
                        workers.call("save_checkpoint", temporary)
            with folder.new_model() as temporary:
                workers.call("save_actor", temporary)
                self.inputs.save_config_and_tokenizer(temporary, plan.workload.precision)

    def _load(self, workers: WorkerGroup, plan: Plan) -> tuple[TrainingJob, str]:
        device, checkpoint = workers.prepare(self.devices), self.folder.checkpoint
        planned_for_cpu = all(gpu.cpu for machine in plan.cluster.machines for gpu in machine.gpus)
        uses_vllm = device == "cuda" or (
            not planned_for_cpu and has_cpu_vllm() and not any(uneven_rollout_stages(plan))
        )
        if device == "cpu":  # where 16-bit arithmetic is many times slower
            caveat = "" if planned_for_cpu else ", so its predicted times do not apply"
            self.callbacks.tell(f"CPUs stand in for the plan's GPUs, in fp32{caveat}.")
        if uses_vllm:
            self.callbacks.tell("Starting vLLM.")
        job = TrainingJob(
            self.inputs.setup, plan, "fp32" if device == "cpu" else plan.workload.precision, uses_vllm
        )
        workers.load(job, device, checkpoint, self.folder.steps_saved)
        if checkpoint:
            self.callbacks.tell(f"Resuming after step {self.folder.steps_saved:,}.")
        elif job.asynchronous:
            workers.call("run_ahead", self.inputs.prompts.of_step(1))
        return job, device


def _record(
    job: TrainingJob,
    device: str,
    number: int,
    seconds: float,
    reports: Mapping[str, StepReport],
    warm_up: bool,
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
            "task_seconds": {task: longest(task) for task in job.task_ranks},
            "weight_move_seconds": longest(WEIGHT_MOVE),
            "peak_memory_gib": peaks or None,
            "warm_up": warm_up,
            "device": device,
            "precision": job.precision,
            "placement": placement_digest(job.plan.tasks),
        }
    )

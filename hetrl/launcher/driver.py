"""The driver's training loop, and how it starts again: after a loss, or on a better plan."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

from hetrl.backends.torch.engine.batch import NEXT_BATCH
from hetrl.backends.torch.engine.ledger import Ledger
from hetrl.backends.torch.engine.training_job import (
    TrainingJob,
    learners,
    needs_decoupling,
    planned_gpus,
    spot_nodes,
)
from hetrl.errors import RunError
from hetrl.launcher.callbacks import RunCallbacks
from hetrl.launcher.claims import Claim, await_claims, claim_of
from hetrl.launcher.dependencies import has_cpu_vllm
from hetrl.launcher.drift import DriftWatch
from hetrl.launcher.fleet import Fleet, NoRolloutError
from hetrl.launcher.manifest import TRACE_FILE
from hetrl.launcher.preflight import check_nodes
from hetrl.launcher.recovery import await_health_checks, lost_nodes, replanned
from hetrl.launcher.reservation import ReservedGpu, reserved
from hetrl.launcher.run_folder import RunFolder, Trace
from hetrl.launcher.saved_model import complete_model
from hetrl.launcher.steps import Steps
from hetrl.launcher.training_inputs import TrainingInputs
from hetrl.launcher.worker_group import WorkerGroup, WorkersLostError
from hetrl.nodes.listing import live_nodes
from hetrl.spec.foreign import uneven_rollout_stages
from hetrl.spec.metrics import read_metrics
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
        restarts, wait_seconds, self._given = 0, self.wait_seconds, plan.cluster
        plan = self._without(plan, lost_nodes(plan, wait_seconds))
        while True:
            saved = self.folder.steps_saved
            try:
                if not (better := self._attempt(plan, wait_seconds)):
                    return
                plan = better
            except RunError as error:
                await_health_checks(plan)
                missing = lost_nodes(plan, with_spot=isinstance(error, NoRolloutError))
                restarts = 0 if missing or self.folder.steps_saved > saved else restarts + 1
                if not (missing or isinstance(error, WorkersLostError)) or restarts > _RESTARTS:
                    raise
                self.callbacks.tell(f"Starting again, after this: {error}")
                plan = self._without(plan, missing)
            wait_seconds = max(wait_seconds, _RELEASE_SECONDS)

    def _attempt(self, plan: Plan, wait_seconds: float) -> Plan | None:
        """Returns a plan to go on with, unless the run has ended."""
        began, folder, training = time.monotonic(), self.folder, self.inputs.setup.training
        done = folder.steps_saved
        ledger = Ledger(plan, done, self.steps, folder.skipped_prompts)
        with self._started(plan, wait_seconds, ledger) as steps:

            def save(number: int) -> None:
                with folder.new_checkpoint(number, steps.fleet.skipped if steps.fleet else ()) as temporary:
                    steps.workers.call("save_checkpoint", temporary)

            folder.rewind()
            folder.manifest.save_plan(plan)
            trace = Trace(folder.path / TRACE_FILE, done)
            drift = DriftWatch(plan, self._given, list(read_metrics(folder.path)), time.monotonic() - began)
            for number in range(done + 1, self.steps + 1):
                try:
                    record, reports = steps.take(number, warm_up=number == done + 1)
                except NoRolloutError:
                    if number - 1 > folder.steps_saved:
                        save(number - 1)
                    raise
                folder.add(record)
                trace.add(number, record.step_seconds, reports)
                if not steps.fleet or steps.fleet.is_complete:  # a spot node's absence is no drift
                    drift.add(record)
                self.callbacks.on_step(record, self.steps)
                if number % training.checkpoint_every == 0 or number == self.steps:
                    save(number)
                    if training.replan and (switch := drift.better_plan(self.steps - number)):
                        self.callbacks.on_replan(switch.plan, switch.reason)
                        return switch.plan
            with folder.new_model() as temporary:
                steps.workers.call("save_actor", temporary)
                complete_model(self.inputs, plan.workload.precision, temporary, folder.manifest.model)
        return None

    @contextmanager
    def _started(self, plan: Plan, wait_seconds: float, ledger: Ledger) -> Iterator[Steps]:
        folder, prompts, spot = self.folder, self.inputs.prompts, spot_nodes(plan)
        claims = await_claims(plan, wait_seconds)
        lasting = [claim for claim in claims if claim.name not in spot]
        # Only a decoupled rollout takes prompts out of their order, and does without the run's folder.
        decoupled = needs_decoupling(plan) or bool(folder.skipped_prompts)
        decoupled |= not self._check(plan, lasting, decoupled)
        with ExitStack() as stack:
            gpus = stack.enter_context(reserved(lasting))
            self.callbacks.on_placement(plan, claims)
            ranks = planned_gpus(plan, learners(plan).values() if decoupled else ())
            local = (
                None if self.devices is None else dict(zip(planned_gpus(plan), self.devices, strict=False))
            )
            workers = WorkerGroup(gpus, ranks, folder.manifest.scratch)
            device = workers.prepare(local)
            job, fleet = self._job(plan, device, decoupled), None
            if decoupled:
                fleet = stack.enter_context(Fleet(job, ledger, prompts, self.callbacks.tell))
                reserve = partial(self._reserve_spot, plan, gpus[ranks[0]].claim)
                fleet.start(gpus, reserve, folder.manifest.scratch, device, local)
            with fleet.training() if fleet else ExitStack():
                workers.load(job, device, folder.checkpoint, folder.steps_saved)
            if folder.checkpoint:
                self.callbacks.tell(f"Resuming after step {folder.steps_saved:,}.")
            if fleet:
                fleet.publish(workers)
            elif job.asynchronous and not (folder.checkpoint and (folder.checkpoint / NEXT_BATCH).exists()):
                workers.call("run_ahead", prompts.of_step(folder.steps_saved + 1))
            yield Steps(job, device, workers, prompts, fleet)

    def _job(self, plan: Plan, device: str, decoupled: bool) -> TrainingJob:
        planned_for_cpu = all(gpu.cpu for machine in plan.cluster.machines for gpu in machine.gpus)
        uses_vllm = device == "cuda" or (
            not planned_for_cpu and has_cpu_vllm() and not any(uneven_rollout_stages(plan))
        )
        if device == "cpu":  # where 16-bit arithmetic is many times slower
            caveat = "" if planned_for_cpu else ", so its predicted times do not apply"
            self.callbacks.tell(f"CPUs stand in for the plan's GPUs, in fp32{caveat}.")
        if uses_vllm:
            self.callbacks.tell("Starting vLLM.")
        precision = "fp32" if device == "cpu" else plan.workload.precision
        return TrainingJob(self.inputs.setup, plan, precision, uses_vllm, decoupled)

    def _check(self, plan: Plan, claims: Sequence[Claim], decoupled: bool) -> bool:
        on_gpus = None if self.devices is None else bool(self.devices)
        return check_nodes(plan, claims, self.folder.path, on_gpus, self.inputs.revisions, decoupled)

    @contextmanager
    def _reserve_spot(self, plan: Plan, learner: Claim, name: str) -> Iterator[Mapping[str, ReservedGpu]]:
        """It is checked together with a learner's node, for the route between them."""
        self._check(plan, [learner, claim := claim_of(plan, name, live_nodes())], decoupled=True)
        with reserved([claim]) as gpus:
            yield gpus

    def _without(self, plan: Plan, missing: Mapping[str, str]) -> Plan:
        if not missing:
            return plan
        for name, reason in missing.items():
            self.callbacks.tell(f"Planning again without {name}: {reason}.")
        try:
            better = replanned(plan, self._given, live_nodes(), missing)
        except RunError as error:
            raise RunError(f"without {', '.join(missing)}, {error}") from None
        self.callbacks.on_replan(
            better, f"The run has lost {', '.join(missing)}, and goes on with a new plan."
        )
        return better

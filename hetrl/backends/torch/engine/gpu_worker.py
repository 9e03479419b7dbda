"""The RL loop as it runs on one GPU."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from itertools import accumulate
from pathlib import Path
from statistics import fmean

import numpy as np
import torch

from hetrl.backends.torch.engine.batch import (
    NEXT_BATCH,
    Batch,
    Floats,
    Mask,
    Prompt,
    Tokens,
    conversation_tokens,
    load_batch,
    save_batch,
    text_of,
)
from hetrl.backends.torch.engine.checkpoint import CheckpointWriter, make_durable, weight_readers
from hetrl.backends.torch.engine.cpu_rollout import CpuRollout
from hetrl.backends.torch.engine.losses import actor_loss, check_rollout, critic_loss, rewards_of
from hetrl.backends.torch.engine.model_runner import DTYPES, ModelRunner, score
from hetrl.backends.torch.engine.optimizer import MOMENTS, WEIGHTS
from hetrl.backends.torch.engine.output_transfer import Output, OutputTransfer
from hetrl.backends.torch.engine.resharding import Resharder, shard_map
from hetrl.backends.torch.engine.rollout import Rollout
from hetrl.backends.torch.engine.step_report import WEIGHT_MOVE, StepReport
from hetrl.backends.torch.engine.trainer import Trainer
from hetrl.backends.torch.engine.training_job import DTYPE_BYTES, MODEL_OF, TrainingJob
from hetrl.backends.torch.engine.vllm.rollout import VllmRollout
from hetrl.backends.torch.engine.weight_publisher import WeightPublisher
from hetrl.backends.torch.engine.weight_shards import Weight
from hetrl.backends.torch.engine.world import World
from hetrl.cost.weight_sync import WEIGHT_USERS
from hetrl.spec.workload import KINDS, NEEDS, Task

Turn = Callable[[], AbstractContextManager[None]]
"""While it is held, a decoupled rollout replica leaves this GPU to the other tasks."""


class GpuWorker:
    """One rank. The driver makes the same calls on every rank, in the same order."""

    def __init__(
        self, job: TrainingJob, world: World, checkpoint: Path | None = None, steps_done: int = 0
    ) -> None:
        self.job, self.world, self.steps_done = job, world, steps_done
        self.transfer = OutputTransfer(job, world)
        self.runners: dict[Task, ModelRunner] = {}
        self.trainers: dict[Task, Trainer] = {}
        self.vllm: VllmRollout | None = None
        if job.uses_vllm and world.rank in job.task_ranks.get("rollout", ()):
            world.progress.begin("starting vLLM")
            self.vllm = VllmRollout(job, world)
        world.progress.begin("loading models")
        self.publisher: WeightPublisher | None = None
        # Offloaded tasks load first, while the GPU is still empty.
        own = [task for task in job.torch_tasks if world.rank in job.task_ranks[task]]
        for task in sorted(own, key=lambda task: not job.plan.tasks[task].offload):
            read = {} if task == "rollout" else weight_readers(job, task, checkpoint)
            self.runners[task] = runner = ModelRunner(job, world, task, read.get(WEIGHTS))
            if runner.trains:
                self.trainers[task] = Trainer(runner, read, steps_done)
            if task == "actor_train" and job.decoupled:
                self.publisher = WeightPublisher(runner, read[WEIGHTS])
            runner.offload(self._optimizer_state(task))
        engine = CpuRollout(self.runners["rollout"]) if "rollout" in self.runners else self.vllm
        self.rollout = engine and Rollout(job, world, engine)
        self._writers = {task: CheckpointWriter(self.runners[task]) for task in self.trainers}
        self._weight_syncs = {
            trainer: self._weight_sync(trainer) for trainer in WEIGHT_USERS if trainer in job.task_ranks
        }
        has_batch = checkpoint and (checkpoint / NEXT_BATCH).exists()
        self._next_batch = load_batch(checkpoint / NEXT_BATCH) if checkpoint and has_batch else []
        self._began, self._report = 0.0, StepReport({}, {}, None)
        if not job.decoupled:
            self._sync_weights("actor_train")

    def run_ahead(self, prompts: Sequence[Prompt]) -> None:
        """Generate the batch for the first step of an async run."""
        self.transfer.prepare("rollout")
        if self.world.rank in self.job.task_ranks["rollout"]:
            with self._timed("rollout"), self._loaded("rollout"):
                self._rollout(prompts, self.steps_done + 1)
        self._next_batch = self.transfer.receive("rollout")
        if self.job.uses_vllm:  # which drops its weights when it sleeps
            self._sync_weights("actor_train")

    def step(
        self, prompts: Sequence[Prompt], next_prompts: Sequence[Prompt] = (), turn: Turn | None = None
    ) -> StepReport:
        """Run one RL step. In async mode it learns from the last batch, while rollout has `next_prompts`."""
        job, world, transfer, number = self.job, self.world, self.transfer, self.steps_done + 1
        world.barrier(world.cpu_group)
        self._began, self._report = time.perf_counter(), StepReport({}, {}, None)
        for task in job.task_ranks:
            transfer.prepare(task)

        with ExitStack() as holding:
            for place, task in enumerate(
                task for task in job.task_ranks if world.rank in job.task_ranks[task]
            ):
                world.progress.begin(f"waiting to start {task}")
                needs: list[Task] = [
                    need for need in NEEDS[task] if need in job.task_ranks and need != "rollout"
                ]
                outputs = {need: transfer.receive(need) for need in needs}
                is_at_hand = job.asynchronous or job.decoupled or task == "rollout"
                batch = self._next_batch if is_at_hand else transfer.receive("rollout")
                if turn and not place:
                    holding.enter_context(turn())
                world.empty_cache()  # before vLLM wakes
                world.barrier(world.task_cpu_groups[task])
                with self._timed(task), self._loaded(task):
                    if task == "rollout":
                        self._rollout(
                            next_prompts if job.asynchronous else prompts, number + job.asynchronous
                        )
                    elif KINDS[task] == "forward":
                        self._send_output(task, self._score(task, batch, prompts))
                    else:
                        self._train(task, batch, outputs)

        world.progress.begin("waiting for the other tasks")
        arrived = {task: transfer.receive(task) for task in job.task_ranks}
        self._next_batch = arrived.get("rollout", []) if job.asynchronous else []
        world.barrier(world.cpu_group)
        with self._timed(WEIGHT_MOVE):
            for trainer in self._weight_syncs:
                self._sync_weights(trainer)
        self.steps_done = number
        peak = torch.cuda.max_memory_reserved() if world.device.type == "cuda" else None
        values = sum(sync.values_from_other_nodes for sync in self._weight_syncs.values())
        return self._report._replace(peak_bytes=peak, weight_bytes=values * DTYPE_BYTES[job.weight_precision])

    def learn(self, prompts: Sequence[Prompt], batch: Batch, turns: Mapping[str, Turn]) -> StepReport:
        """Run one step on a batch from a decoupled rollout. `turns` are for the GPUs that it shares."""
        self._next_batch = batch
        return self.step(prompts, turn=turns.get(self.job.gpus[self.world.rank]))

    def publish(self) -> dict[int, int]:
        """Offer the actor's weights to a decoupled rollout. Returns the bytes of each piece's update."""
        self.world.progress.begin("publishing weights")
        return self.publisher.publish(self.steps_done) if self.publisher else {}

    def save_checkpoint(self, folder: Path) -> None:
        self.world.progress.begin("saving a checkpoint")
        for task in (task for task in WEIGHT_USERS if task in self.trainers):
            for kind in (WEIGHTS, *MOMENTS[self.job.setup.training.optimizer]):
                state = self.trainers[task].optimizer.state(kind)
                self._writers[task].save(state, folder / MODEL_OF[task] / kind, torch.float32)
        if self._next_batch and self.world.rank == min(self.job.task_ranks["actor_train"]):
            save_batch(self._next_batch, folder / NEXT_BATCH)
            make_durable(folder / NEXT_BATCH)

    def save_actor(self, folder: Path) -> None:
        self.world.progress.begin("saving the model")
        if trainer := self.trainers.get("actor_train"):
            dtype = DTYPES[self.job.plan.workload.precision]
            self._writers["actor_train"].save(trainer.optimizer.state(WEIGHTS), folder, dtype)

    def _rollout(self, prompts: Sequence[Prompt], number: int) -> None:
        job, workload = self.job, self.job.plan.workload
        first, group = (number - 1) * workload.sequences, workload.responses_per_prompt
        replica = job.task_ranks["rollout"][self.world.rank].replica_index
        # A run of the batch, so that the responses to a prompt share its place in one cache.
        ends = [0, *accumulate(own.sequences for own in job.plan.tasks["rollout"].replicas)]
        own = {first + index: prompts[index // group] for index in range(ends[replica], ends[replica + 1])}
        assert self.rollout
        episodes = self.rollout.generate(own, self.steps_done)
        self.rollout.engine.sleep(keep_weights=False)
        self._send_output("rollout", episodes)

    def _score(self, task: Task, batch: Batch, prompts: Sequence[Prompt]) -> Output:
        sequences, scored = _sequences(batch)
        if task == "reward":
            setup, group = self.job.setup, self.job.plan.workload.responses_per_prompt
            if tokenizer := setup.reward_tokenizer:
                texts = (text_of(setup.tokenizer, episode.response) for episode in batch)
                sequences = [
                    conversation_tokens(tokenizer, prompts[i // group], t) for i, t in enumerate(texts)
                ]
            # Its one number is read at the last token, where another would be predicted.
            sequences, scored = (
                [np.pad(tokens, (0, 1)) for tokens in sequences],
                [np.ones(1, bool)] * len(batch),
            )
        return score(self.runners[task], sequences, scored)

    def _train(self, task: Task, batch: Batch, outputs: Mapping[Task, Sequence[Floats]]) -> None:
        training, group = self.job.setup.training, self.job.plan.workload.responses_per_prompt
        if task == "actor_train":
            is_fresh = all(episode.weights_step == self.steps_done for episode in batch)
            if self.job.uses_vllm and "actor_logprob" in outputs and is_fresh:
                check_rollout(batch, outputs["actor_logprob"])
            # Adapters that are added to 16-bit weights are rounded, so that rollout lags a little too.
            lags = self.job.asynchronous or bool(self.job.plan.workload.lora)
            loss = actor_loss(batch, outputs, group, training, lags)
            self._report.figures.update(_batch_figures(batch, outputs))
        else:
            loss = critic_loss(batch, outputs, training)
        figures = self.trainers[task].train(*_sequences(batch), loss)
        figures[f"{MODEL_OF[task]}_gradient_norm"] = figures.pop("gradient_norm")
        self._report.figures.update(figures)

    def _send_output(self, task: Task, output: Output) -> None:
        if self.world.rank in self.job.output_ranks(task):
            self.transfer.send(task, output)

    def _sync_weights(self, trainer: Task) -> None:
        sync, runners, dtype = self._weight_syncs[trainer], self.runners, DTYPES[self.job.weight_precision]
        source = runners[trainer].weights() if trainer in runners else {}
        users = [runners[user].weights() for user in WEIGHT_USERS[trainer] if user in runners]
        if not self.vllm or "rollout" not in WEIGHT_USERS[trainer]:
            sync.run(source, users, dtype)
            return
        with self.vllm.updating():
            for unit in sync.units:
                with self.vllm.layer(unit) as tensors:
                    sync.run_unit(unit, source, [*users, tensors], dtype)
                del tensors  # before the next layer's are made

    def _loaded(self, task: Task) -> AbstractContextManager[None]:
        runner = self.runners.get(task)
        return runner.loaded(self._optimizer_state(task)) if runner else nullcontext()

    @contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        self.world.progress.begin(f"in {name}")
        start = time.perf_counter() - self._began
        yield
        self.world.synchronize()
        self._report.spans[name] = start, time.perf_counter() - self._began

    def _optimizer_state(self, task: Task) -> Sequence[torch.Tensor]:
        return self.trainers[task].optimizer.on_device if task in self.trainers else ()

    def _weight_sync(self, trainer: Task) -> Resharder:
        """Plan one weight sync to every task that uses the weights, so that no link carries them twice."""
        ranks, weights = self.job.task_ranks, self.job.definition(trainer).trained_weights
        targets = [
            shard_map(ranks[user].values(), Weight.held if user in self.job.torch_tasks else Weight.unsharded)
            for user in WEIGHT_USERS[trainer]
            if user in ranks
        ]
        source = shard_map(ranks[trainer].values(), Weight.held)
        return Resharder(
            self.world, weights, source, lambda own: sum((target(own) for target in targets), ())
        )


def _sequences(batch: Batch) -> tuple[list[Tokens], list[Mask]]:
    """Each prompt with its response, and which of the response's tokens the model wrote."""
    whole = [np.concatenate([episode.prompt, episode.response]) for episode in batch]
    return whole, [episode.written for episode in batch]


def _batch_figures(batch: Batch, outputs: Mapping[Task, Sequence[Floats]]) -> dict[str, float]:
    oldest = min(episode.weights_step for episode in batch)
    figures = {"reward": fmean(rewards_of(batch, outputs)), "rollout_weights_step": oldest}
    for name in ("prompt", "response"):
        lengths = [len(getattr(episode, name)) for episode in batch]
        figures |= {f"{name}_tokens_mean": fmean(lengths), f"{name}_tokens_max": max(lengths)}
    return figures

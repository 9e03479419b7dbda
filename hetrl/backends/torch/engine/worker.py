"""One GPU's share of the RL loop."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean

import numpy as np
import torch

from hetrl.backends.torch.engine.batch import Batch, Episode, Floats, Prompt, Tokens, load_batch, save_batch
from hetrl.backends.torch.engine.buckets import holding
from hetrl.backends.torch.engine.exchange import Exchange
from hetrl.backends.torch.engine.generation import generate
from hetrl.backends.torch.engine.job import MODEL_OF, Job
from hetrl.backends.torch.engine.losses import actor_objective, critic_objective, rewards_of
from hetrl.backends.torch.engine.mail import Mail, Output
from hetrl.backends.torch.engine.optimizer import MOMENTS, WEIGHTS
from hetrl.backends.torch.engine.part import DTYPES, Part
from hetrl.backends.torch.engine.reading import Reader, WeightFiles, first_weights
from hetrl.backends.torch.engine.report import WEIGHT_MOVE, Report
from hetrl.backends.torch.engine.rewards import conversation_tokens, text_of
from hetrl.backends.torch.engine.saving import Saver, make_durable
from hetrl.backends.torch.engine.scoring import score
from hetrl.backends.torch.engine.slices import Weight
from hetrl.backends.torch.engine.trainer import Trainer
from hetrl.backends.torch.engine.world import World
from hetrl.cost.evaluator import WEIGHT_USERS
from hetrl.spec.workload import KINDS, NEEDS, Task

_NEXT_BATCH = "next-batch.safetensors"


class Worker:
    """Every rank is given the same calls in the same order."""

    def __init__(self, job: Job, world: World, checkpoint: Path | None = None, steps_done: int = 0) -> None:
        self.job, self.world, self.steps_done = job, world, steps_done
        self.mail = Mail(job, world)
        self.parts: dict[Task, Part] = {}
        self.trainers: dict[Task, Trainer] = {}
        # Those that wait on the host come first, while there is room to load them.
        own = [task for task, roles in job.roles.items() if world.rank in roles]
        for task in sorted(own, key=lambda task: not job.plan.tasks[task].offload):
            read = self._readers(task, checkpoint)
            self.parts[task] = part = Part(job, world, task, read[WEIGHTS])
            if part.trains:
                self.trainers[task] = Trainer(part, read, steps_done)
            part.put_away(self._more_state(task))
        self._savers = {task: Saver(self.parts[task]) for task in self.trainers}
        self._moves = {trainer: self._move(trainer) for trainer in WEIGHT_USERS if trainer in job.roles}
        function = job.problem.reward_function
        self._reward = function.load() if function and "rollout" in self.parts else None
        self._ahead = load_batch(checkpoint / _NEXT_BATCH) if checkpoint and job.asynchronous else []
        self._began, self._report = 0.0, Report({}, {}, None)

    def run_ahead(self, prompts: Sequence[Prompt]) -> None:
        """Makes the batch of an async run's first step."""
        self.mail.expect("rollout")
        if "rollout" in self.parts:
            with self.parts["rollout"].awake():
                self._roll_out(prompts, 1)
        self._ahead = self.mail.collect("rollout")

    def step(self, prompts: Sequence[Prompt], next_prompts: Sequence[Prompt] = ()) -> Report:
        """In async mode rollout answers `next_prompts`, while the others work on its last batch."""
        job, world, mail, number = self.job, self.world, self.mail, self.steps_done + 1
        world.meet(world.host)
        self._began, self._report = time.perf_counter(), Report({}, {}, None)
        for task in job.roles:
            mail.expect(task)

        for task in (task for task in job.roles if task in self.parts):
            needs: list[Task] = [need for need in NEEDS[task] if need in job.roles and need != "rollout"]
            outputs = {need: mail.collect(need) for need in needs}
            batch = self._ahead if job.asynchronous or task == "rollout" else mail.collect("rollout")
            world.meet(world.task_hosts[task])
            with self._timed(task), self.parts[task].awake(self._more_state(task)):
                if task == "rollout":
                    self._roll_out(next_prompts if job.asynchronous else prompts, number + job.asynchronous)
                elif KINDS[task] == "forward":
                    self._post(task, self._score(task, batch, prompts))
                else:
                    self._train(task, batch, outputs)

        arrived = {task: mail.collect(task) for task in job.roles}
        self._ahead = arrived["rollout"] if job.asynchronous else []
        world.meet(world.host)
        with self._timed(WEIGHT_MOVE):
            for trainer, move in self._moves.items():
                source = self.parts[trainer].weights() if trainer in self.parts else {}
                users = [self.parts[user].weights() for user in WEIGHT_USERS[trainer] if user in self.parts]
                move.run(source, users, DTYPES[job.precision])
        self.steps_done = number
        peak = torch.cuda.max_memory_reserved() if world.device.type == "cuda" else None
        return self._report._replace(peak_bytes=peak)

    def save_checkpoint(self, folder: Path) -> None:
        for task in (task for task in WEIGHT_USERS if task in self.trainers):
            for kind in (WEIGHTS, *MOMENTS[self.job.problem.training.optimizer]):
                state = self.trainers[task].optimizer.state(kind)
                self._savers[task].save(state, folder / MODEL_OF[task] / kind, torch.float32)
        if self.job.asynchronous and self.world.rank == min(self.job.roles["actor_train"]):
            save_batch(self._ahead, folder / _NEXT_BATCH)
            make_durable(folder / _NEXT_BATCH)

    def save_actor(self, folder: Path) -> None:
        if trainer := self.trainers.get("actor_train"):
            dtype = DTYPES[self.job.plan.workload.precision]
            self._savers["actor_train"].save(trainer.optimizer.state(WEIGHTS), folder, dtype)

    def _roll_out(self, prompts: Sequence[Prompt], number: int) -> None:
        part, group = self.parts["rollout"], self.job.plan.workload.responses_per_prompt
        asked, episodes = [prompt for prompt in prompts for _ in range(group)], {}
        for index, response, scores in generate(part, [prompt.tokens for prompt in asked], number):
            reward = 0.0
            if self._reward and part.role.speaks:
                reward = self._reward(asked[index], text_of(self.job.problem.tokenizer, response))
            episodes[index] = Episode(asked[index].tokens, response, scores, reward, self.steps_done)
        self._post("rollout", episodes)

    def _score(self, task: Task, batch: Batch, prompts: Sequence[Prompt]) -> Output:
        sequences, scored = _sequences(batch)
        if task == "reward":
            problem, group = self.job.problem, self.job.plan.workload.responses_per_prompt
            if tokenizer := problem.reward_tokenizer:
                texts = (text_of(problem.tokenizer, episode.response) for episode in batch)
                sequences = [
                    conversation_tokens(tokenizer, prompts[i // group], t) for i, t in enumerate(texts)
                ]
            # Its one number is read at the last token, where another would be predicted.
            sequences, scored = [np.pad(tokens, (0, 1)) for tokens in sequences], [1] * len(batch)
        return score(self.parts[task], sequences, scored)

    def _train(self, task: Task, batch: Batch, outputs: Mapping[Task, Sequence[Floats]]) -> None:
        training, group = self.job.problem.training, self.job.plan.workload.responses_per_prompt
        if task == "actor_train":
            objective = actor_objective(batch, outputs, group, training)
            self._report.figures.update(_batch_figures(batch, outputs))
        else:
            objective = critic_objective(batch, outputs, training)
        figures = self.trainers[task].train(*_sequences(batch), objective)
        figures[f"{MODEL_OF[task]}_gradient_norm"] = figures.pop("gradient_norm")
        self._report.figures.update(figures)

    def _post(self, task: Task, output: Output) -> None:
        if self.parts[task].role.speaks:
            self.mail.post(task, output)

    @contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        start = time.perf_counter() - self._began
        yield
        self.world.settle()
        self._report.spans[name] = start, time.perf_counter() - self._began

    def _more_state(self, task: Task) -> Sequence[torch.Tensor]:
        return self.trainers[task].optimizer.on_device if task in self.trainers else ()

    def _readers(self, task: Task, checkpoint: Path | None) -> dict[str, Reader]:
        model, problem = MODEL_OF[task], self.job.problem
        if not checkpoint or model not in ("actor", "critic"):
            return {WEIGHTS: first_weights(problem.origins[model], problem.training.seed, model == "critic")}
        kinds = WEIGHTS, *MOMENTS[problem.training.optimizer]
        return {kind: WeightFiles(checkpoint / model / kind).read for kind in kinds}

    def _move(self, trainer: Task) -> Exchange:
        """To all of its users at once, so that no link is crossed again for another."""
        roles, weights = self.job.roles, self.job.problem.origins[MODEL_OF[trainer]].weights
        users = [role for user in WEIGHT_USERS[trainer] for role in roles.get(user, {}).values()]
        source = holding(roles[trainer].values(), Weight.held)
        return Exchange(self.world, weights, source, holding(users, Weight.held))


def _sequences(batch: Batch) -> tuple[list[Tokens], list[int]]:
    """Each whole, and the length of its response."""
    whole = [np.concatenate([episode.prompt, episode.response]) for episode in batch]
    return whole, [len(episode.response) for episode in batch]


def _batch_figures(batch: Batch, outputs: Mapping[Task, Sequence[Floats]]) -> dict[str, float]:
    figures = {"reward": fmean(rewards_of(batch, outputs)), "rollout_weights_step": batch[0].weights_step}
    for name in ("prompt", "response"):
        lengths = [len(getattr(episode, name)) for episode in batch]
        figures |= {f"{name}_tokens_mean": fmean(lengths), f"{name}_tokens_max": max(lengths)}
    return figures

"""One rank of a decoupled rollout replica. It generates what it is given, and takes new weights meanwhile."""

import time
from collections.abc import Mapping
from threading import Condition

import torch

from hetrl.backends.torch.engine.adapters import merge_adapters
from hetrl.backends.torch.engine.batch import Episode, Prompt
from hetrl.backends.torch.engine.cpu_rollout import CpuRollout
from hetrl.backends.torch.engine.model_runner import DTYPES, ModelRunner
from hetrl.backends.torch.engine.resharding import Shards, unpacked
from hetrl.backends.torch.engine.rollout import Rollout
from hetrl.backends.torch.engine.step_report import ReplicaNews
from hetrl.backends.torch.engine.training_job import TrainingJob, node_of
from hetrl.backends.torch.engine.vllm.rollout import VllmRollout
from hetrl.backends.torch.engine.weight_copy import MISSING, SharedCopy
from hetrl.backends.torch.engine.weight_pieces import weight_pieces
from hetrl.backends.torch.engine.weight_shards import index_of
from hetrl.backends.torch.engine.world import World

_NEWS_SECONDS = 0.25


class ReplicaWorker:
    """`serve` runs on every rank. On the first, other threads call `exchange`, `pause` and `resume`."""

    def __init__(self, job: TrainingJob, world: World) -> None:
        self.job, self.world = job, world
        world.progress.begin("starting rollout")
        engine = VllmRollout(job, world) if job.uses_vllm else CpuRollout(ModelRunner(job, world, "rollout"))
        self.rollout = Rollout(job, world, engine)
        self.rollout.actions |= {"load": self._load, "sleep": lambda: engine.sleep(job.asynchronous)}
        self._pieces = weight_pieces(job.of_learners())
        self._shapes = {weight.name: weight.shape for weight in job.definition("actor_train").weights}
        self._changed = Condition()
        self._prompts: dict[int, Prompt] = {}
        self._version = self._wanted = MISSING
        self._pauses, self._is_paused = 0, False
        self._episodes: dict[int, Episode] = {}
        self._load_seconds = 0.0
        # Time is shared out among the responses that are under way. This is one's share since the start.
        self._clock, self._seconds = 0.0, dict[int, float]()

    def serve(self, copies: Mapping[str, SharedCopy]) -> None:
        """For ever. Weights are read from the copy on each rank's own node."""
        self._copy = copies[node_of(self.job.gpus[self.world.rank])].open()
        self.world.progress.begin("in rollout")
        if (conversations := self.rollout.conversations) is None:
            return self.rollout.follow()
        while True:
            with self._changed:
                self._changed.wait_for(
                    lambda: self._pauses or self._prompts or self._wanted > self._version or conversations
                )
                pauses, wanted, prompts, self._prompts = self._pauses, self._wanted, self._prompts, {}
            if pauses:
                self._wait_out_pause()
            if wanted > self._version:
                self._switch_to(wanted)
            conversations.add(prompts, self._version)
            self._seconds |= dict.fromkeys(prompts, -self._clock)
            if count := len(conversations):
                began, episodes = time.perf_counter(), self.rollout.advance()
                self._clock += (time.perf_counter() - began) / count
                self._publish(episodes)

    def exchange(self, prompts: Mapping[int, Prompt], version: int, waits: bool) -> ReplicaNews:
        """Give it sequences, and the version to load. If it `waits`, it does so briefly, for news."""
        with self._changed:
            self._prompts |= prompts
            self._wanted, before = version, self._version
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._episodes or self._version != before, waits * _NEWS_SECONDS)
            episodes, self._episodes = self._episodes, {}
            seconds = {sequence: self._seconds.pop(sequence) for sequence in episodes}
            ticks = None if self._is_paused else self.world.progress.ticks
            return ReplicaNews(episodes, seconds, self._version, self._load_seconds, ticks)

    def pause(self) -> None:
        """Returns once it has left its GPUs to another task. Its responses go on after as many `resume`s."""
        with self._changed:
            self._pauses += 1
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._is_paused)

    def resume(self) -> None:
        with self._changed:
            self._pauses -= 1
            self._changed.notify_all()

    def _wait_out_pause(self) -> None:
        self.rollout.everyone("sleep")
        with self._changed:
            self._is_paused = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._pauses)
            self._is_paused = False

    def _switch_to(self, version: int) -> None:
        began = time.perf_counter()
        self.rollout.everyone("load")
        with self._changed:
            self._version, self._load_seconds = version, time.perf_counter() - began
            self._changed.notify_all()

    def _publish(self, episodes: Mapping[int, Episode]) -> None:
        with self._changed:
            for sequence in episodes:
                self._seconds[sequence] += self._clock
            if episodes:
                self._episodes |= episodes
                self._changed.notify_all()

    def _load(self) -> None:
        engine = self.rollout.engine
        with engine.updating():
            for unit in sorted({self._pieces[index].unit for index in self._copy}):
                with engine.layer(unit) as tensors:
                    self._fill(unit, tensors)
                del tensors  # before the next layer's are made
                self.world.progress.tick()

    def _fill(self, unit: int, tensors: Shards) -> None:
        """With adapters added in, so that any engine generates as it does without them."""
        if not tensors:
            return
        dtype, device = DTYPES[self.job.precision], self.world.device
        whole = {name: tensor for name, (_, tensor) in tensors.items() if tensor.shape == self._shapes[name]}
        for index in (index for index, piece in enumerate(self._pieces) if piece.unit == unit):
            flat = torch.from_numpy(self._copy[index].view("u1")).view(DTYPES[self.job.weight_precision])
            for (name, box), values in unpacked(self._pieces[index].chunks, flat):
                if name not in whole:
                    whole[name] = torch.empty(self._shapes[name], dtype=dtype, device=device)
                whole[name][index_of(box)].copy_(values)
        merge_adapters(whole)
        for name, (box, tensor) in tensors.items():
            if whole[name] is not tensor:
                tensor.copy_(whole[name][index_of(box)])

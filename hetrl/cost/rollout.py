"""The cost of generating responses."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from operator import add
from typing import Self

from hetrl.cost.caching import cached
from hetrl.cost.constants import VERL_BUCKET_BYTES
from hetrl.cost.correction import Correction
from hetrl.cost.engine_memory import with_vllm_buffers
from hetrl.cost.fitted import Constants
from hetrl.cost.hardware import Hardware
from hetrl.cost.layer import layer_times
from hetrl.cost.parallel import ParallelConfig
from hetrl.cost.software import COMPILED, Software, TrainingStack
from hetrl.cost.task_cost import Memory, Stage, TaskCost, variance
from hetrl.cost.waiting import Waits, with_waiting
from hetrl.spec.workload import Lengths, Task, Workload

# Stages are balanced for a batch in which both weights and caches matter.
_TYPICAL_BATCH = 32


@dataclass(frozen=True, eq=False)
class RolloutCost(TaskCost):
    kind = "rollout"

    own_tokens: Lengths | None = None  # of the response, where tools give the rest
    group: int = 1  # responses to one prompt
    waits: Waits = Waits()  # noqa: RUF009 - it is a tuple
    fp8: bool = False

    @classmethod
    def of(
        cls, workload: Workload, task: Task, software: Software, constants: Constants, correction: Correction
    ) -> Self:
        cost = super().of(workload, task, software, constants, correction)
        return replace(
            cost,
            adapter_rank=0 if software.native or software.merges_adapters(workload) else cost.adapter_rank,
            own_tokens=workload.response,
            group=workload.responses_per_prompt,
            waits=Waits.of(workload),
            fp8=workload.rollout_precision == "fp8",
        )

    @cached(32768)
    def replica_seconds(self, config: ParallelConfig, hardware: Hardware, sequences: int) -> float:
        count, workers = self.repeats * sequences, self.software.reward_workers
        prefill, scoring = (
            self._prefill_seconds(config, hardware, count),
            0 if workers else count * self.waits.reward,
        )
        seconds = self.batch_seconds(config, hardware, count, prefill + scoring)
        if self._streams:
            seconds = min(seconds, max(scoring, self._stream_seconds(config, hardware, count, prefill)))
        if workers:  # who score each response as it ends
            return max(
                seconds + self.waits.reward, self.repeats * self.sequences * self.waits.reward / workers
            )
        return seconds

    def batch_seconds(self, config: ParallelConfig, hardware: Hardware, count: float, work: float) -> float:
        """Other `work`, then decoding with a full batch while sequences queue, then the last batch's tail.

        Lengths are not known beforehand, so any replica may draw the longest response.
        """
        live, mean, longest = min(config.micro_batch, count), self.written.mean, self.written.max
        tail = longest * self._decode_step_seconds(config, hardware, max(1.0, live * mean / longest))
        if self.software.on_cpu:  # static batches, each of which waits for its longest response
            return work + math.ceil(count / live) * (tail + self.waits.longest)
        queued = (count - live) / live
        busy = work + tail + (queued and queued * mean * self._decode_step_seconds(config, hardware, live))
        waiting = self.waits.longest + queued * self._held_seconds
        return self._with_waiting(config, hardware, busy, longest + queued * mean, waiting)

    def _stream_seconds(self, config: ParallelConfig, hardware: Hardware, count: float, work: float) -> float:
        """With no barrier, a step's tokens are spread over as few decode steps as the cache allows.

        The longest response has `staleness` steps to end in, and so may call for more.
        """
        tokens, refills = count * self.written.mean, count / config.micro_batch

        def seconds(steps: float, waiting: float) -> float:
            busy = work + steps * self._decode_step_seconds(config, hardware, max(1.0, tokens / steps))
            return self._with_waiting(config, hardware, busy, steps, waiting)

        return max(
            seconds(refills * self.written.mean, refills * self._held_seconds),
            seconds(self.written.max / self.staleness, self.waits.longest / self.staleness),
        )

    def _with_waiting(
        self, config: ParallelConfig, hardware: Hardware, busy: float, steps: float, waiting: float
    ) -> float:
        return (
            with_waiting(busy, steps * self._decode_step_seconds(config, hardware, 1), waiting)
            if waiting
            else busy
        )

    def stage_seconds(self, config: ParallelConfig, hardware: Hardware) -> list[float]:
        return self.decode_stage_seconds(config, hardware, _TYPICAL_BATCH)

    def gpu_memory(self, config: ParallelConfig, stage: Stage) -> Memory:
        base, layer = self.weight_memory(config, stage), self.value_bytes * self.layer_parameters / stage.size
        tokens = self.max_tokens or self._cached_tokens(config.micro_batch)
        # The embeddings and the head are not quantised.
        held = self.layer_parameters - self.model.routed_layer_parameters * (1 - 1 / config.expert_parallel)
        saved = stage.layers * held / stage.size * (self.value_bytes - self.matrix_bytes)
        memory = Memory(
            weights=max(0.0, base.weights - saved),
            activations=(self.prompt.max + config.micro_batch) * self.activation_bytes(stage.size),
            # Sampling holds fp32 logits and probabilities.
            logits=8 * config.micro_batch * self.model.vocab / stage.size * (stage.stages_remaining == 1),
            kv_cache=stage.layers * self.cache_bytes(stage.size, tokens, config.micro_batch),
            # New weights arrive, a layer at a time, as the engine wakes and takes back its cache.
            buffers=base.buffers + layer / config.expert_parallel,
        )
        return with_vllm_buffers(self, config, stage, memory) if self.software.own_vllm else memory

    def token_budget(self, micro_batch: int) -> int:
        return math.ceil(max(self._shared_tokens + micro_batch * self._live_tokens, self.longest))

    def sequences_within(self, budget: int) -> int:
        return max(1, int((budget - self._shared_tokens) / self._live_tokens + 1e-9))

    def at_once(self, sequences: int) -> int:
        """With no barrier, responses of several steps may be live."""
        steps = max(1.0, self._streams * self.staleness * self.written.mean / self.written.max)
        return math.ceil(self.repeats * sequences * steps)

    def link_tokens(self, sequences: int) -> float:
        count = self.repeats * sequences
        return self._prompts(count) * self.prompt.mean + count * self.response.mean

    @property
    def generates(self) -> bool:
        return True

    @property
    def _streams(self) -> bool:
        """On CPUs, each static batch is a barrier of its own."""
        return self.staleness > 1 and not self.software.on_cpu

    @cached_property
    def written(self) -> Lengths:
        """What the model itself writes of a response."""
        return self.own_tokens or self.response

    @cached_property
    def _live_tokens(self) -> float:
        """What each live sequence adds to the cache.

        Long responses stay live for longer, so the mean live one may be longer than the mean one ends.
        """
        if self.software.on_cpu:  # where nothing preempts
            return self.longest
        return self.kept_tokens(max(self.tokens, self.decode_context)) - self._shared_tokens

    @cached_property
    def _shared_tokens(self) -> float:
        """Of a prompt, what other responses to it hold already. It stays until the longest of them ends."""
        if not self.software.own_vllm or self.kept_tokens(self.longest) < self.longest:
            return 0.0
        return self.prompt.mean * (1 - 1 / max(1.0, self.group * self.response.mean / self.response.max))

    def _cached_tokens(self, live: int) -> float:
        if self.software.native:
            return self.token_budget(live)
        return max(live * self._live_tokens, self.kept_tokens(self.longest))

    @property
    def _held_seconds(self) -> float:
        """For which the mean response keeps its place while tools run. Other engines give it away."""
        return self.waits.mean if self.software.native else 0.0

    @property
    def sync_bucket(self) -> float:
        return min(VERL_BUCKET_BYTES, self.value_bytes * self.model.parameters)

    @cached_property
    def stack(self) -> TrainingStack:
        """Inference engines fuse their kernels."""
        return COMPILED._replace(splits_residuals=False)

    @cached_property
    def matrix_bytes(self) -> float:
        return 1 if self.fp8 else (self.weight_bits or 8 * self.value_bytes) / 8

    @property
    def in_fp8(self) -> bool:
        return self.fp8

    @cached_property
    def context(self) -> float:
        """Of the mean token in prefill."""
        return self.prompt.mean / 2

    @cached_property
    def decode_context(self) -> float:
        """Tokens before the mean generated token."""
        return self.prompt.mean + (self.response.mean + variance(self.response) / self.response.mean) / 2

    @cached(4096)
    def _read_bytes(self, tp_size: int) -> float:
        """Of one layer's cache on one GPU, for one new token. A state is read, and written back."""
        values = self.model.mixer_mean(lambda own: own.read_values(self.decode_context, tp_size))
        return self._cached_value_bytes * values + 2 * self.cache_bytes(tp_size, 0, 1)

    def decode_stage_seconds(self, config: ParallelConfig, hardware: Hardware, batch: float) -> list[float]:
        """What one token for each of `batch` sequences takes in each stage."""
        software, constants = self.software, self.constants
        flops, read = self.matmul(batch, config.expert_parallel)
        attending = batch * self.attention_flops(self.decode_context)
        # A GPU computes while its operands stream in and its host launches more, so only the longer counts.
        both: Callable[[float, float], float] = add if software.on_cpu else max
        seconds = []
        for stage, size, layers in zip(hardware, config.stage_sizes, config.layers, strict=True):
            times = layer_times(self, stage, size, 1, config.expert_parallel)
            layer = both(flops * times.product, read / size * times.byte)
            cache_seconds = times.slowdown * batch * self._read_bytes(size) / stage.slowest.cache_rate
            layer += both(attending * times.flop, cache_seconds) + batch * (
                times.elementwise + times.exchange
            )
            on_host = times.slowdown / stage.slowest.host_speed
            layer += on_host * self.fullness * constants[f"decode_layer_seconds.{software.generator}"]
            layer += times.exchange_latency
            if not software.cuda_graphs:
                layer = both(layer, times.launch)
            if config.weights_on_cpu:
                layer += read / size / stage.slowest.host_rate
            if config.weight_shards > 1:  # as only a typed plan's judge can be
                layer += stage.shard.gather_seconds(
                    self.value_bytes * self.layer_parameters / size, config.shard_size
                )
            seconds.append(
                layers * layer + software.stage_launches * times.launch * (not software.cuda_graphs)
            )
        seconds[-1] += both(batch * times.head, times.head_read)
        seconds[-1] += on_host * batch * constants[f"sampling_seconds.{software.generator}"]
        return seconds

    @cached(16384)
    def _decode_step_seconds(self, config: ParallelConfig, hardware: Hardware, live: float) -> float:
        """One token for every live sequence. A pipeline carries them round in one group a stage."""
        if len(hardware) == 1:
            return self.decode_stage_seconds(config, hardware, live)[0]
        groups = min(len(hardware), live)
        stages = self.decode_stage_seconds(config, hardware, live / groups)
        handed_on = live / groups * self.model.hidden * self.value_bytes
        sending = [handed_on / stage.hop.rate for stage in hardware[:-1]]
        round_trip = sum(stages) + sum(sending) + sum(stage.hop.latency for stage in hardware)
        return max(round_trip, groups * max(*stages, *sending))

    def _prefill_seconds(self, config: ParallelConfig, hardware: Hardware, count: float) -> float:
        """Of each prompt once, of what tools return, and of contexts that left the cache while those ran."""
        again = self.waits.returns * self._evicted(config, hardware, count) * self.decode_context
        later = count * (self.response.mean - self.written.mean)
        farther = self.attention_flops(self.decode_context) / self.attention_flops(self.context)
        prompts, flops = self._prompts(count), 2 * self.model.active_layer_parameters
        first, whole = list[float](), list[float]()  # on each stage and hop
        for stage, size, layers in zip(hardware, config.stage_sizes, config.layers, strict=True):
            times = layer_times(self, stage, size, 1, config.expert_parallel)
            token = flops * times.product + times.scan + times.elementwise + times.exchange
            images = 0.0 if first else self.encoder_flops * times.flop
            first.append(self.prompt.mean * layers * (token + times.attention) + images)
            rest = (later + again) * token + (later + again / 2) * farther * times.attention
            whole.append(prompts * first[-1] + layers * rest)
        for stage in hardware[:-1]:
            token = self.model.hidden * self.value_bytes / stage.hop.rate
            first.append(self.prompt.mean * token)
            whole.append(prompts * first[-1] + (later + again) * token)
        return sum(first) - max(first) + max(whole)

    def _prompts(self, count: float) -> float:
        """That a replica reads for so many responses. Most engines deal a prompt's out to all replicas."""
        if self.software.on_cpu:  # which has no prefix cache
            return count
        dealt = 1 if self.software.native else min(count, self.repeats * self.sequences / self.group)
        return max(dealt, count / self.group)

    def _evicted(self, config: ParallelConfig, hardware: Hardware, count: float) -> float:
        """How many responses find their context gone after a tool call."""
        if self.software.native or not self.waits.returns:
            return 0.0
        room: float = config.micro_batch
        if self.memory_share:  # the cache fills it, however few sequences may run
            memory = self.stage_memory(config)[0]
            free = self.memory_share * hardware[0].slowest.memory - sum(memory) + memory.kv_cache
            each = config.layers[0] * self.cache_bytes(config.stage_sizes[0], self._live_tokens, 1)
            room = max(room, free / each)
        return max(0.0, count - room)

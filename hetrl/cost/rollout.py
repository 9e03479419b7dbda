"""The cost of generating responses."""

import math
from collections.abc import Callable
from functools import cached_property
from operator import add

from hetrl.cost.caching import cached
from hetrl.cost.constants import VERL_BUCKET_BYTES
from hetrl.cost.engine_memory import with_vllm_buffers
from hetrl.cost.hardware import Hardware
from hetrl.cost.layer import layer_times
from hetrl.cost.parallel import ParallelConfig
from hetrl.cost.software import COMPILED, TrainingStack
from hetrl.cost.task_cost import Memory, Stage, TaskCost, variance

# Stages are balanced for a batch in which both weights and caches matter.
_TYPICAL_BATCH = 32


class RolloutCost(TaskCost):
    kind = "rollout"

    @cached(32768)
    def replica_seconds(self, config: ParallelConfig, hardware: Hardware, sequences: int) -> float:
        """Prefill, then decoding with a full batch while sequences queue, then the last batch's tail.

        Lengths are not known beforehand, so any replica may draw the longest response.
        """
        live = min(config.micro_batch, sequences)
        mean, longest = self.response.mean, self.response.max
        tail = longest * self._decode_step_seconds(config, hardware, max(1.0, live * mean / longest))
        seconds = self._prefill_seconds(config, hardware, sequences) + tail
        if self.software.on_cpu:  # static batches, each of which waits for its longest response
            return seconds + (math.ceil(sequences / live) - 1) * tail
        if sequences > live:
            seconds += (sequences - live) * mean / live * self._decode_step_seconds(config, hardware, live)
        return seconds

    def stage_seconds(self, config: ParallelConfig, hardware: Hardware) -> list[float]:
        return self.decode_stage_seconds(config, hardware, _TYPICAL_BATCH)

    def gpu_memory(self, config: ParallelConfig, stage: Stage) -> Memory:
        base, layer = self.weight_memory(config, stage), self.value_bytes * self.layer_parameters / stage.size
        cached_tokens = self.max_tokens or self._cached_tokens(config.micro_batch)
        # The embeddings and the head are not quantised.
        saved = layer * (1 - self.weight_bits / (8 * self.value_bytes)) if self.weight_bits else 0.0
        memory = Memory(
            weights=base.weights - stage.layers * saved,
            activations=(self.prompt.max + config.micro_batch) * self.activation_bytes(stage.size),
            # Sampling holds fp32 logits and probabilities.
            logits=8 * config.micro_batch * self.model.vocab / stage.size * (stage.stages_remaining == 1),
            kv_cache=cached_tokens * stage.layers * self.kv_bytes(stage.size),
            # New weights arrive, a layer at a time, as the engine wakes and takes back its cache.
            buffers=base.buffers + layer,
        )
        return with_vllm_buffers(self, config, stage, memory) if self.software.own_vllm else memory

    def token_budget(self, micro_batch: int) -> int:
        return math.ceil(max(micro_batch * self.budgeted_tokens, self.longest))

    @cached_property
    def budgeted_tokens(self) -> float:
        """Long responses stay live for longer, so the mean live one may be longer than the mean one ends."""
        if self.software.on_cpu:  # where nothing preempts
            return self.longest
        return self.attended_tokens(max(self.tokens, self.decode_context))

    def _cached_tokens(self, live: int) -> float:
        if self.software.native:
            return self.token_budget(live)
        return max(live * self.budgeted_tokens, self.attended_tokens(self.longest))

    @property
    def sync_bucket(self) -> float:
        return min(VERL_BUCKET_BYTES, self.value_bytes * self.model.parameters)

    @cached_property
    def stack(self) -> TrainingStack:
        """Inference engines fuse their kernels."""
        return COMPILED._replace(splits_residuals=False)

    @cached_property
    def context(self) -> float:
        """Of the mean token in prefill."""
        return self.prompt.mean / 2

    @cached_property
    def decode_context(self) -> float:
        """Tokens before the mean generated token."""
        return self.prompt.mean + (self.response.mean + variance(self.response) / self.response.mean) / 2

    def decode_stage_seconds(self, config: ParallelConfig, hardware: Hardware, batch: float) -> list[float]:
        """What one token for each of `batch` sequences takes in each stage."""
        software, constants = self.software, self.constants
        flops, read = self.matmul(batch)
        attending = batch * self.attention_flops(self.decode_context)
        cached_tokens = batch * self.attended_tokens(self.decode_context)
        # A GPU computes while its operands stream in and its host launches more, so only the longer counts.
        both: Callable[[float, float], float] = add if software.on_cpu else max
        seconds = []
        for stage, size, layers in zip(hardware, config.stage_sizes, config.layers, strict=True):
            times = layer_times(self, stage, size, 1, 1)
            layer = both(flops * times.flop, read / size * times.byte)
            cache_seconds = times.slowdown * cached_tokens * self.kv_bytes(size) / stage.slowest.cache_rate
            layer += both(attending * times.flop, cache_seconds) + batch * (
                times.elementwise + times.exchange
            )
            on_host = times.slowdown / stage.slowest.host_speed
            layer += (
                on_host * constants[f"decode_layer_seconds.{software.generator}"] + times.exchange_latency
            )
            if not software.cuda_graphs:
                layer = both(layer, times.launch)
            if config.weights_on_cpu:
                layer += read / size / stage.slowest.host_rate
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

    def _prefill_seconds(self, config: ParallelConfig, hardware: Hardware, sequences: int) -> float:
        flops, per_token = 2 * self.model.active_layer_parameters, []
        for stage, size, layers in zip(hardware, config.stage_sizes, config.layers, strict=True):
            times = layer_times(self, stage, size, 1, 1)
            per_token.append(
                layers * (flops * times.flop + times.attention + times.elementwise + times.exchange)
            )
        per_token += [self.model.hidden * self.value_bytes / stage.hop.rate for stage in hardware[:-1]]
        return self.prompt.mean * (sum(per_token) + (sequences - 1) * max(per_token))

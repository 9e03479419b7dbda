"""The cost of scoring finished sequences, and of training on them."""

import math
from operator import add
from typing import ClassVar

from hetrl.cost import constants
from hetrl.cost.caching import cached
from hetrl.cost.engine_memory import saved_bytes, with_pass_buffers
from hetrl.cost.hardware import Channel, Hardware, StageHardware
from hetrl.cost.layer import layer_times
from hetrl.cost.parallel import ParallelConfig, StateSplit
from hetrl.cost.task_cost import Memory, Parameters, Passes, Stage, TaskCost, stages
from hetrl.spec.workload import Kind

# Two fp32 moments, and in mixed precision an fp32 copy of the weights, by bytes a weight.
_ADAM_BYTES = {2: 12, 4: 8}
# Adam reads and writes the weights, their fp32 copy and both moments, and reads the gradient.
_ADAM_TRAFFIC_BYTES = 28


class ForwardCost(TaskCost):
    kind: ClassVar[Kind] = "forward"

    @cached(32768)
    def replica_seconds(self, config: ParallelConfig, hardware: Hardware, sequences: int) -> float:
        """The pipeline fills and drains at every update."""
        tokens = min(config.micro_batch, math.ceil(sequences / self.updates)) * self.tokens
        first, period = self._pipeline_seconds(config, hardware, tokens)
        return self.repeats * self.updates * (first + (self.micro_batches(config, sequences) - 1) * period)

    def stage_seconds(self, config: ParallelConfig, hardware: Hardware) -> list[float]:
        return self._stage_seconds(config, hardware, self.tokens)

    def gpu_memory(self, config: ParallelConfig, stage: Stage) -> Memory:
        """Logits are held with their log-softmax."""
        activations, logits = self._micro_batch_bytes(config, stage)
        memory = self.weight_memory(config, stage)._replace(activations=activations, logits=2 * logits)
        return with_pass_buffers(self, config, stage, memory) if self.software.native else memory

    def token_budget(self, micro_batch: int) -> int:
        return math.ceil(self.longest + (micro_batch - 1) * self.tokens)

    def _micro_batch_tokens(self, config: ParallelConfig) -> float:
        """On one GPU. Micro-batches are packed to like sizes, so one has at most one longest sequence."""
        packed = self.longest + (config.micro_batch - 1) * self.tokens
        packed = min(packed, self.max_tokens or packed)
        return self.constants["allocator_slack"] * packed / config.sequence_parallel

    def _micro_batch_bytes(self, config: ParallelConfig, stage: Stage) -> tuple[float, float]:
        """One layer's activations, and one copy of the logits."""
        tokens, tp_size = self._micro_batch_tokens(config), stage.size // config.sequence_parallel
        has_logits = self.has_logits and stage.stages_remaining == 1 and not self.fused_logits
        logits = self.value_bytes * tokens * self.model.vocab / tp_size * has_logits
        return tokens * self.activation_bytes(tp_size), logits

    @cached(32768)
    def _pipeline_seconds(
        self, config: ParallelConfig, hardware: Hardware, tokens: float
    ) -> tuple[float, float]:
        """What the first micro-batch takes, and each one after it."""
        computing, sending = (
            self._stage_seconds(config, hardware, tokens),
            self._hop_seconds(hardware, tokens),
        )
        latency = sum([stage.hop.latency for stage in hardware[:-1]])
        return sum(computing) + sum(sending) + latency, max(computing + sending)

    def _hop_seconds(self, hardware: Hardware, tokens: float) -> list[float]:
        return [tokens * self.model.hidden * self.value_bytes / stage.hop.rate for stage in hardware[:-1]]

    def _stage_seconds(self, config: ParallelConfig, hardware: Hardware, tokens: float) -> list[float]:
        """What one micro-batch of `tokens` takes in each stage."""
        arithmetic, products, exchanges, gathers = self.passes(config)
        sequence_parallel, shards = config.sequence_parallel, config.weight_shards
        flops, read = self.matmul(tokens / sequence_parallel, config.expert_parallel)
        seconds = []
        for stage, size, layers in zip(hardware, config.stage_sizes, config.layers, strict=True):
            times = layer_times(self, stage, size, sequence_parallel, config.expert_parallel)
            part = sequence_parallel / size
            layer = products * (sequence_parallel * flops * times.product + read * part * times.byte)
            layer += arithmetic * (tokens * (times.attention + times.scan + times.elementwise) + times.launch)
            layer += exchanges * (tokens * times.exchange + times.exchange_latency)
            if shards > 1 or config.weights_on_cpu:
                # The next layer is fetched while this one runs, which hides all but the first. FSDP2 with a
                # group of one fetches nothing ahead.
                fetch = gathers * self._gather_seconds(config, stage, part)
                hidden = min(layer, fetch) * (shards > 1 or not self.software.native)
                seconds.append(layers * (layer + fetch - hidden) + hidden)
            else:
                seconds.append(layers * layer)
            seconds[-1] += self.software.stage_launches * times.launch
            if len(seconds) == 1:
                seconds[0] += products * tokens / self.tokens * self.encoder_flops * times.flop
        # A fused head keeps no logits, and so works them out again for the backward pass.
        heads = products - config.recompute + (bool(self.fused_logits) and self.kind == "train")
        seconds[-1] += heads * (tokens * times.head + times.head_read)
        return seconds

    def _gather_seconds(self, config: ParallelConfig, stage: StageHardware, part: float) -> float:
        """To bring in a GPU's `part` of one layer, from other shards and from the host."""
        size, ring = self.value_bytes * self.layer_parameters * part, stage.shard
        if config.sequence_parallel > 1:  # the stage's own GPUs hold shards too
            ring = Channel(min(ring.rate, stage.tensor.rate), max(ring.latency, stage.tensor.latency))
        from_host = config.weights_on_cpu * size / config.weight_shards / stage.slowest.host_rate
        return ring.gather_seconds(size, config.weight_shards) + from_host


class TrainingCost(ForwardCost):
    kind = "train"

    def passes(self, config: ParallelConfig) -> Passes:
        """Weights are gathered for each pass, and gradients, which may be wider, are scattered."""
        wide = 4 if self.stack.fp32_scatter else self.gradient_bytes
        again, scattered = config.recompute, self.trained_share * wide / self.value_bytes
        return Passes(3 + again, 3 + again - self.is_frozen, 2 + again, 2 + scattered)

    def gpu_memory(self, config: ParallelConfig, stage: Stage) -> Memory:
        base, (layer, logits) = self.weight_memory(config, stage), self._micro_batch_bytes(config, stage)
        tp_size, learning = stage.size // config.sequence_parallel, self.trained_share
        kept = self._micro_batch_tokens(config) * self.kept_bytes(tp_size, config.recompute)
        # Under a 1F1B schedule, a stage keeps one micro-batch for each stage to go.
        kept *= 0 if self.stack.offloads_activations else stage.stages_remaining * stage.layers
        optimized = 0.0 if config.uses_host else self.parameters(config.split, stage).optimized
        logits *= self.logit_copies or 3  # themselves, their log-softmax and their gradient
        held = (self.weight_bits or 0) / 8 / self.value_bytes or 1
        memory = Memory(
            weights=base.weights * (held + learning if self.is_frozen else 1),
            optimizer_state=learning * _ADAM_BYTES[self.value_bytes] * optimized,
            gradients=learning * base.weights * self.gradient_bytes / self.value_bytes,
            # A layer's gradients, and what it recomputes. That has the room of the logits, which are gone.
            activations=kept + layer + config.recompute * max(0.0, layer - logits),
            logits=logits,
            buffers=2 * base.buffers,
        )
        return with_pass_buffers(self, config, stage, memory) if self.software.native else memory

    def kept_bytes(self, tp_size: int, recompute: bool) -> float:
        """What one layer keeps of one token until its backward pass, on one GPU."""
        if recompute:
            return self.residual_bytes(tp_size)
        return saved_bytes(self, tp_size) if self.software.native else self.activation_bytes(tp_size)

    def host_bytes(self, config: ParallelConfig, parameters: Parameters) -> float:
        streamed = (self.value_bytes + self.trained_share * self.gradient_bytes) * parameters.held
        optimizer = self.trained_share * _ADAM_BYTES[self.value_bytes] * parameters.optimized
        return streamed * config.weights_on_cpu + optimizer * config.uses_host

    @property
    def state_bytes(self) -> float:
        return self.value_bytes + self.trained_share * _ADAM_BYTES[self.value_bytes]

    @cached(32768)
    def _pipeline_seconds(
        self, config: ParallelConfig, hardware: Hardware, tokens: float
    ) -> tuple[float, float]:
        """Gradients come back over every hop, and the update ends with the optimizer."""
        computing, sending = (
            self._stage_seconds(config, hardware, tokens),
            self._hop_seconds(hardware, tokens),
        )
        round_trip = sum(computing) + 2 * (sum(sending) + sum([stage.hop.latency for stage in hardware[:-1]]))
        # Only one micro-batch a stage is in flight, so slow hops cap the rate as well.
        period = max(*computing, *sending, round_trip / len(hardware))
        if self.software.native:  # where a stage does not compute while its gradients arrive
            period = max([period, *map(add, computing, sending)])
        return round_trip + self._optimizer_seconds(
            config.split, config.uses_host, config.stage_sizes, config.layers, hardware
        ), period

    @cached(32768)
    def _optimizer_seconds(
        self,
        split: StateSplit,
        on_host: bool,
        stage_sizes: tuple[int, ...],
        layers: tuple[int, ...],
        hardware: Hardware,
    ) -> float:
        slowest = 0.0
        for place, stage in zip(stages(stage_sizes, layers), hardware, strict=True):
            if on_host:
                moved = self.value_bytes + (self.gradient_bytes if self.software.native else self.value_bytes)
                each = moved / stage.slowest.host_rate + 1 / constants.HOST_ADAM_PARAMETERS_PER_SECOND
            else:
                each = (
                    self.correction.on_stage(stage.devices) * _ADAM_TRAFFIC_BYTES / stage.slowest.memory_rate
                )
            slowest = max(slowest, each * self.parameters(split, place).optimized)
        return self.trained_share * slowest

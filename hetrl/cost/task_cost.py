"""The time and memory of one task. `rollout.py` and `passes.py` have a subclass for each kind of task."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, ClassVar, NamedTuple, Self

from hetrl.cost.caching import cached
from hetrl.cost.correction import Correction
from hetrl.cost.fitted import Constants
from hetrl.cost.hardware import Channel, Hardware, stage_hardware
from hetrl.cost.parallel import ParallelConfig, StateSplit
from hetrl.cost.software import Software, TrainingStack
from hetrl.cost.topology import GpuClass
from hetrl.spec.layers import Recurrence
from hetrl.spec.model import Model
from hetrl.spec.workload import Kind, Lengths, Task, Workload

_WITHOUT_LOGITS = ("reward", "critic_value", "critic_train")
_WITH_ADAPTERS = ("rollout", "actor_logprob", "actor_train")
_ENDLESS = 2**24  # a batch on which fixed costs vanish


class Memory(NamedTuple):
    """Bytes on one GPU. Weights and optimizer state outlive the task; the rest are freed when it ends."""

    weights: float
    optimizer_state: float = 0.0
    gradients: float = 0.0
    activations: float = 0.0
    logits: float = 0.0
    kv_cache: float = 0.0
    buffers: float = 0.0  # gathered layers, and the bucket that new weights arrive in

    @property
    def state(self) -> float:
        return self.weights + self.optimizer_state


class Parameters(NamedTuple):
    """On one GPU of a stage."""

    held: float
    optimized: float


class Stage(NamedTuple):
    """A stage's place in its pipeline."""

    size: int  # in GPUs
    layers: int
    first: bool
    stages_remaining: int  # stages from this one to the end


class Passes(NamedTuple):
    """What a micro-batch takes of each, counted in forward passes."""

    arithmetic: int = 1
    products: int = 1  # with the weights; frozen ones get no gradient
    exchanges: int = 1  # tensor, sequence and expert parallel traffic
    gathers: float = 1  # of sharded or streamed weights


class IdealSeconds(NamedTuple):
    """For one sequence on one stage, with no overhead, bubble or memory limit. No real time is shorter."""

    layer: float
    head: float


def variance(lengths: Lengths) -> float:
    """Of lengths that exceed x with probability (1 - x / max)^k, where k gives them their mean."""
    k = lengths.max / lengths.mean - 1
    return lengths.mean**2 * k / (k + 2)


@dataclass(frozen=True, eq=False)
class TaskCost(ABC):
    """One task's model and batch. It hashes by identity, which keeps the caches keyed on it quick."""

    kind: ClassVar[Kind]
    model: Model
    has_logits: bool
    value_bytes: int
    sequences: int
    updates: int
    prompt: Lengths
    response: Lengths  # with the tokens of tools
    tokens: float  # of the mean sequence
    software: Software
    constants: Constants
    correction: Correction
    repeats: float = 1  # of its work: the epochs of training, or the responses made for each that is kept
    staleness: int = 1
    adapter_rank: int = 0
    image_tokens: float = 0.0  # in the mean prompt
    # The choices of the same names in a plan, which only verl has.
    max_tokens: int | None = None
    fused_logits: bool | None = None
    lora: bool | None = None
    memory_share: float | None = None
    logit_copies: int | None = None
    weight_bits: int | None = None

    @classmethod
    def of(
        cls, workload: Workload, task: Task, software: Software, constants: Constants, correction: Correction
    ) -> Self:
        kind, prompt, response = cls.kind, workload.prompt, workload.completion
        repeats = workload.epochs_per_step if kind == "train" else None
        if software.pads and kind != "rollout":
            prompt, response = (Lengths(mean=part.max, max=part.max) for part in (prompt, response))
        return cls(
            model=workload.models[task],
            has_logits=task not in _WITHOUT_LOGITS,
            value_bytes=4 if workload.precision == "fp32" else 2,
            sequences=workload.sequences,
            updates=workload.updates_per_step if kind == "train" else 1,
            prompt=prompt,
            response=response,
            tokens=prompt.mean + response.mean,
            software=software,
            constants=constants,
            correction=correction,
            repeats=(workload.oversampling if task in ("rollout", "reward") else repeats) or 1,
            staleness=max(1, workload.staleness),
            adapter_rank=workload.lora.rank if workload.lora and task in _WITH_ADAPTERS else 0,
            image_tokens=workload.image_tokens or 0.0,
        )

    def with_tokens(self, tokens: float) -> Self:
        """The same work on longer or shorter sequences than the batch's mean."""
        return replace(self, tokens=tokens)

    @abstractmethod
    def replica_seconds(self, config: ParallelConfig, hardware: Hardware, sequences: int) -> float:
        """One replica's time for its share, with its links to itself and without the gradient sync."""

    @abstractmethod
    def stage_seconds(self, config: ParallelConfig, hardware: Hardware) -> list[float]:
        """What a typical micro-batch takes in each stage. Layers are balanced by it."""

    @abstractmethod
    def gpu_memory(self, config: ParallelConfig, stage: Stage) -> Memory:
        """What one GPU of a stage holds while the task runs."""

    @abstractmethod
    def token_budget(self, micro_batch: int) -> int:
        """The tokens that the memory of so many sequences at once has room for."""

    def sequences_within(self, budget: int) -> int:
        """The largest micro-batch that a `token_budget` allows."""
        return max(1, int(budget / self.tokens + 1e-9))

    def at_once(self, sequences: int) -> int:
        """The largest micro-batch that a replica with so many in a step can fill."""
        return math.ceil(sequences / self.updates)

    def trimmed(self, config: ParallelConfig, sequences: int) -> ParallelConfig:
        return config._replace(micro_batch=min(config.micro_batch, self.at_once(sequences)))

    def link_tokens(self, sequences: int) -> float:
        """That cross the links inside a replica with so many sequences."""
        return self.repeats * sequences * self.tokens

    @property
    def generates(self) -> bool:
        """Whether it writes tokens one by one, so that its micro-batch is the sequences that are live."""
        return False

    @property
    def takes_whole_tensors(self) -> bool:
        """Whether each GPU is sent all of its stage's new weights, and its stages must be of one size."""
        return self.kind == "rollout" and self.software.own_vllm

    def host_bytes(self, config: ParallelConfig, parameters: Parameters) -> float:
        """What stays on the host for one GPU, even while the task runs."""
        return self.value_bytes * parameters.held if config.weights_on_cpu else 0.0

    def passes(self, config: ParallelConfig) -> Passes:
        return Passes()

    @property
    def state_bytes(self) -> float:
        """What outlives the task for each parameter, on a GPU or on its host."""
        return self.matrix_bytes

    @property
    def sync_bucket(self) -> float:
        """In which new weights reach an inference engine, beside its `memory_share`."""
        return 0.0

    def stage_memory(self, config: ParallelConfig) -> list[Memory]:
        choices = config._replace(stage_sizes=(), layers=())
        return [_gpu_memory(self, choices, stage) for stage in stages(config.stage_sizes, config.layers)]

    def utilization(self, config: ParallelConfig, hardware: Hardware) -> list[float]:
        """The share of its smallest GPU that each stage fills."""
        return [
            max([(size + device.reserve) / device.memory for device in stage.devices])
            for size, stage in zip(map(sum, self.stage_memory(config)), hardware, strict=True)
        ]

    @cached(32768)
    def parameters(self, split: StateSplit, stage: Stage) -> Parameters:
        whole = self._stage_parameters(stage.layers, stage.first, stage.stages_remaining == 1)
        elsewhere = stage.layers * self.model.routed_layer_parameters * (1 - 1 / split.expert_parallel)
        part = split.sequence_parallel / stage.size
        held = part * (whole - elsewhere) / split.weight_shards
        return Parameters(held, min(held, part * whole / split.optimizer_shards))

    def weight_memory(self, config: ParallelConfig, stage: Stage) -> Memory:
        """The weights, and the layer in use with the one being fetched, where layers are gathered."""
        held = 0.0 if config.weights_on_cpu else self.parameters(config.split, stage).held
        layer = self.value_bytes * self.layer_parameters / (stage.size // config.sequence_parallel)
        gathers = config.weights_on_cpu or config.weight_shards > 1
        return Memory(self.value_bytes * held, buffers=2 * layer * gathers)

    @cached(16384)
    def ideal_seconds(self, gpu_class: GpuClass, tp_size: int = 1) -> IdealSeconds:
        bus, sequences = Channel(gpu_class.bus_rate, 0.0), _ENDLESS * self.updates
        hardware = (stage_hardware((gpu_class.device,), bus, bus, bus),)
        head, with_layer = (
            self.replica_seconds(ParallelConfig((tp_size,), (layers,), _ENDLESS), hardware, sequences)
            / sequences
            for layers in (0, 1)
        )
        return IdealSeconds(with_layer - head, head)

    @cached(16384)
    def ideal_speed(self, gpu_class: GpuClass, tp_size: int = 1) -> float:
        """Sequences a second on one stage that has every layer."""
        layer, head = self.ideal_seconds(gpu_class, tp_size)
        return 1 / (self.model.layers * layer + head)

    @cached(4096)
    def tp_sizes(self, most: int) -> list[int]:
        """The legal ones."""
        sizes = range(1, min(most, self.model.heads) + 1)
        return [size for size in sizes if self.model.splits_over(size)]

    def micro_batches(self, config: ParallelConfig, sequences: int) -> float:
        """In one update. The last may be part full."""
        return max(1.0, math.ceil(sequences / self.updates) / config.micro_batch)

    @cached_property
    def stack(self) -> TrainingStack:
        """Whose kernels it runs."""
        return self.software.trainer

    @cached_property
    def gradient_bytes(self) -> int:
        return 4 if self.stack.fp32_gradients else self.value_bytes

    @property
    def is_frozen(self) -> bool:
        """Whether only adapters learn."""
        return bool(self.lora or self.adapter_rank)

    @cached_property
    def trained_share(self) -> float:
        """The parameters that learn, for each of the model's own."""
        if not self.is_frozen:
            return 1.0
        model = self.model
        adapted = model.mixer_mean(lambda own: own.adapted) + model.feed_forward_mean(lambda own: own.adapted)
        return self.adapter_rank * adapted * model.layers / model.parameters

    @cached_property
    def adapted_values(self) -> float:
        """That one token takes into and out of one layer's adapters."""
        feed_forward = self.model.feed_forward_mean(
            lambda own: own.adapted - (own.experts - own.experts_per_token) * own.expert_adapted
        )
        return bool(self.adapter_rank) * (self.model.mixer_mean(lambda own: own.adapted) + feed_forward)

    @cached_property
    def matrix_bytes(self) -> float:
        """Of each weight in a layer, as its products read it."""
        return self.value_bytes

    @property
    def in_fp8(self) -> bool:
        """Whether those products are."""
        return False

    @cached_property
    def encoder_flops(self) -> float:
        """For the images of one prompt."""
        return self.image_tokens * self.model.encoder.flops if self.model.encoder else 0.0

    @cached_property
    def longest(self) -> int:
        return self.prompt.max + self.response.max

    @cached_property
    def layer_parameters(self) -> float:
        return sum(self.model.layer_parameters) / self.model.layers

    @cached_property
    def fullness(self) -> float:
        """1 if each layer has both a mixer and a feed-forward part, and a half if each has only one."""
        parts = sum(bool(layer.mixer) + bool(layer.feed_forward) for layer in self.model.stack)
        return parts / 2 / self.model.layers

    @cached_property
    def tied(self) -> bool:
        """Whether its head is its table of embeddings."""
        return self.model.tied and self.has_logits

    @cached_property
    def head_parameters(self) -> int:
        return self.model.hidden * (self.model.vocab if self.has_logits else 1)

    @cached_property
    def _heaviest_runs(self) -> list[int]:
        """The most parameters in any n consecutive layers, since dense and expert layers differ."""
        sums = [0, *accumulate(self.model.layer_parameters)]
        if len(set(self.model.layer_parameters)) == 1:
            return sums
        return [
            max(end - start for start, end in zip(sums, sums[n:], strict=False)) for n in range(len(sums))
        ]

    def _stage_parameters(self, layers: int, first: bool, last: bool) -> int:
        head = self.head_parameters if last and not (first and self.tied) else 0
        inputs = self.model.embedding_parameters + self.model.encoder_parameters
        return self._heaviest_runs[layers] + first * inputs + head

    @cached(4096)
    def attention_flops(self, context: float) -> float:
        """For one token in one layer."""
        return self.model.mixer_mean(lambda own: own.flops(context))

    @cached_property
    def recurrent_flops(self) -> float:
        """The part of those that updates a state."""
        return self.model.mixer_mean(lambda own: own.flops(1) if isinstance(own, Recurrence) else 0.0)

    @cached(4096)
    def matmul(self, tokens: float, expert_parallel: int = 1) -> tuple[float, float]:
        """The operations that one layer's matrices take for `tokens`, and the bytes of them that are read.

        Few tokens leave part of a tile empty, and most experts unread.
        """
        model, tile = self.model, self.constants["matmul_tile_rows"]
        shared = self.layer_parameters - model.routed_layer_parameters
        flops, read = shared * math.hypot(tokens, tile), shared
        if model.experts:
            chance, arriving = model.experts_per_token / model.experts, tokens * expert_parallel
            reached = 1 - (1 - chance) ** arriving
            routed = model.routed_layer_parameters / expert_parallel
            flops += routed * math.hypot(arriving * chance, reached * tile)
            read += routed * reached
        adapted = 1 + self.trained_share * bool(self.adapter_rank)
        return 2 * flops * adapted, self.matrix_bytes * read * adapted

    def routed_bytes(self, expert_parallel: int) -> float:
        """What one token sends to the experts of other replicas in one layer, and gets back."""
        return 2 * self.value_bytes * self._routed_values * (1 - 1 / expert_parallel)

    @cached_property
    def _routed_values(self) -> float:
        return self.model.feed_forward_mean(lambda own: own.experts_per_token * own.expert_input)

    @cached_property
    def context(self) -> float:
        """Tokens that the mean token attends to in a pass. Long sequences hold more, so spread raises it."""
        mean = self.prompt.mean + self.response.mean
        length = self.tokens * (1 + (variance(self.prompt) + variance(self.response)) / mean**2)
        return length if self.stack.stores_scores else length / 2

    @cached(4096)
    def activation_bytes(self, tp_size: int) -> float:
        """What one layer makes for one token on one GPU, with a copy into and out of each of its experts."""
        model = self.model
        mixing = model.mixer_mean(lambda own: own.width)
        mixing += model.heads * self.context if self.stack.stores_scores else 0
        feed_forward = model.feed_forward_mean(lambda own: (4 if own.gated else 2) * own.width)
        split = mixing + feed_forward + 2 * self._routed_values
        return 4 * self.fullness * self.residual_bytes(tp_size) + self.value_bytes * split / tp_size

    def cache_bytes(self, tp_size: int, tokens: float, sequences: int = 0) -> float:
        """Of one layer on one GPU: the keys and values of `tokens`, and the state of `sequences`."""
        per_token, per_sequence = self._cache_rates(tp_size)
        return tokens * per_token + sequences * per_sequence

    @cached(4096)
    def _cache_rates(self, tp_size: int) -> tuple[float, float]:
        values = self.model.mixer_mean(lambda own: own.cached_values(tp_size))
        return self._cached_value_bytes * values, self.model.mixer_mean(lambda own: own.state_bytes) / tp_size

    @cached(4096)
    def kept_tokens(self, context: float) -> float:
        """How many of `context` earlier tokens stay in the cache, over all layers."""
        kept = self.model.mixer_mean(lambda own: own.kept_tokens(context) * own.cached_values())
        return kept / self.model.mixer_mean(lambda own: own.cached_values())

    @property
    def _cached_value_bytes(self) -> int:
        return 1 if self.in_fp8 and self.software.fp8_cache else self.value_bytes

    def residual_bytes(self, tp_size: int) -> float:
        """One token's input to a layer on one GPU."""
        return self.value_bytes * self.model.hidden / (tp_size if self.stack.splits_residuals else 1)


@cached(16384)
def stages(stage_sizes: tuple[int, ...], layers: tuple[int, ...]) -> list[Stage]:
    return [
        Stage(size, count, place == 0, len(layers) - place)
        for place, (size, count) in enumerate(zip(stage_sizes, layers, strict=True))
    ]


@cached(32768)
def _gpu_memory(cost: TaskCost, choices: ParallelConfig, stage: Stage) -> Memory:
    """Keyed on one stage, so that many pipelines share it."""
    return cost.gpu_memory(choices, stage)


@cached(1024)
def with_memory_choices(cost: TaskCost, **choices: Any) -> TaskCost:
    given = {name: choice for name, choice in choices.items() if choice}
    return replace(cost, **given) if given else cost

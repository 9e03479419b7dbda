"""The bytes that one GPU of each stage holds."""

from typing import NamedTuple

from hetrl.cost.caching import remembered
from hetrl.cost.constants import VERL_BUCKET_BYTES
from hetrl.cost.shape import Division, Shape
from hetrl.cost.work import Work

# Two fp32 moments, and in mixed precision an fp32 copy of the weights, by bytes a weight.
_ADAM_BYTES = {2: 12, 4: 8}


class Memory(NamedTuple):
    """Bytes by term. Weights and optimizer state outlive the task; the rest are freed when it ends."""

    weights: float
    optimizer_state: float
    gradients: float
    activations: float
    logits: float
    kv_cache: float
    buffers: float  # gathered layers, and the bucket that new weights arrive in

    @property
    def state(self) -> float:
        return self.weights + self.optimizer_state


class Parameters(NamedTuple):
    """On one GPU of a stage."""

    held: float
    optimized: float


def stage_parameters(work: Work, shape: Shape) -> list[Parameters]:
    return _parameters(work, shape.widths, shape.layers, shape.division)


@remembered(16384)
def _parameters(
    work: Work, widths: tuple[int, ...], layers: tuple[int, ...], division: Division
) -> list[Parameters]:
    return [
        _on_gpu(work, division, width, count, stage == 0, stage == len(layers) - 1)
        for stage, (width, count) in enumerate(zip(widths, layers, strict=True))
    ]


def _on_gpu(work: Work, division: Division, width: int, layers: int, first: bool, last: bool) -> Parameters:
    whole = work.stage_parameters(layers, first, last)
    elsewhere = layers * work.model.routed_layer_parameters * (1 - 1 / division.expert_parallel)
    part = division.sequence_parallel / width
    held = part * (whole - elsewhere) / division.weight_shards
    return Parameters(held, min(held, part * whole / division.optimizer_shards))


def state_bytes(work: Work) -> int:
    """What outlives the task for each parameter, on a GPU or on its host."""
    return work.value_bytes + (_ADAM_BYTES[work.value_bytes] if work.kind == "train" else 0)


def host_bytes(work: Work, shape: Shape, parameters: Parameters) -> float:
    """What stays on the host even while the task runs."""
    if work.kind != "train":
        return work.value_bytes * parameters.held if shape.weights_on_cpu else 0.0
    streamed = (work.value_bytes + work.gradient_bytes) * parameters.held if shape.weights_on_cpu else 0.0
    return streamed + (_ADAM_BYTES[work.value_bytes] * parameters.optimized if shape.uses_host else 0.0)


def stage_memory(work: Work, shape: Shape) -> list[Memory]:
    depth, choices = len(shape.widths), shape._replace(widths=(), layers=())
    return [
        _stage(work, choices, width, layers, stage == 0, depth - stage)
        for stage, (width, layers) in enumerate(zip(shape.widths, shape.layers, strict=True))
    ]


@remembered(32768)
def _stage(work: Work, shape: Shape, width: int, layers: int, first: bool, to_go: int) -> Memory:
    """`to_go` counts the stages from this one to the end."""
    tensor_parallel = width // shape.sequence_parallel
    held, optimized = _on_gpu(work, shape.division, width, layers, first, to_go == 1)
    on_gpu = 0.0 if shape.weights_on_cpu else held
    weights = work.value_bytes * on_gpu
    layer = work.value_bytes * work.layer_parameters / tensor_parallel
    # The layer in use and the one being fetched.
    gathered = 2 * layer if shape.weights_on_cpu or shape.weight_shards > 1 else 0.0
    per_token = work.activation_bytes(tensor_parallel)
    vocab = work.model.vocab / tensor_parallel if work.has_logits and to_go == 1 else 0.0

    if work.kind == "rollout":
        # Long responses stay live for longer, so the mean live one may be longer than the mean one ends.
        each = work.visible(max(work.tokens, work.decode_context))
        cached = max(shape.micro_batch * each, work.visible(work.longest))
        kv_cache = cached * layers * work.kv_bytes(tensor_parallel)
        activations = (work.prompt.max + shape.micro_batch) * per_token
        if work.weight_bits:  # the embeddings and the head are not quantised
            weights -= layers * layer * (1 - work.weight_bits / (8 * work.value_bytes))
        # Sampling holds fp32 logits and probabilities. New weights arrive, a layer at a time, as the
        # engine wakes and takes back its cache.
        return Memory(
            weights, 0.0, 0.0, activations, 8 * shape.micro_batch * vocab, kv_cache, gathered + layer
        )

    # Micro-batches are packed to like sizes, so one has at most one sequence of the longest.
    packed = work.longest + (shape.micro_batch - 1) * work.tokens
    packed = min(packed, work.max_tokens or packed)
    tokens = work.constants["allocator_slack"] * packed / shape.sequence_parallel
    logits = 0.0 if work.fused_logits else work.value_bytes * tokens * vocab
    if work.kind == "forward":
        return Memory(weights, 0.0, 0.0, tokens * per_token, 2 * logits, 0.0, gathered)

    optimizer_state = 0.0 if shape.uses_host or work.lora else _ADAM_BYTES[work.value_bytes] * optimized
    # Forward and backward passes alternate, so a stage keeps one micro-batch for each stage to go.
    kept = work.residual_bytes(tensor_parallel) if shape.recompute else per_token
    activations = tokens * (to_go * layers * kept + per_token)
    gradients = 0.0 if work.lora else work.gradient_bytes * on_gpu
    logits *= work.logit_copies or 3  # the logits, their log-softmax and their gradient
    return Memory(weights, optimizer_state, gradients, activations, logits, 0.0, 2 * gathered)


def sync_bucket(work: Work) -> float:
    """In which verl hands new weights to an engine. It is filled as the engine wakes."""
    return min(VERL_BUCKET_BYTES, work.value_bytes * work.model.parameters) if work.kind == "rollout" else 0.0

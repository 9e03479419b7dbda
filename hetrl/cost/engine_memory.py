"""Memory that is counted from the code of HetRL's own engine. Other engines' is estimated."""

from hetrl.cost.constants import SLAB_VALUES
from hetrl.cost.parallel import ParallelConfig
from hetrl.cost.task_cost import Memory, Stage, TaskCost

_FP32 = 4


def saved_bytes(cost: TaskCost, tp_size: int) -> float:
    """What one layer keeps of one token for its backward pass, on one GPU."""
    model = cost.model
    heads, kv_heads = model.heads / tp_size, max(1.0, model.kv_heads / tp_size)
    queries_and_keys = (heads + kv_heads) * model.head_dim * (2 if model.attention.qk_norm else 1)
    # The output is kept by attention, and again once the sequences are joined.
    attention = queries_and_keys + (kv_heads + 2 * heads) * model.attention.value_dim
    # Each norm's input and output, and a copy of the second for each expert that the token goes to.
    hidden = (4 + model.experts_per_token) * model.hidden
    values = hidden + attention + 3 * model.ffn_width / tp_size
    return cost.value_bytes * values + _FP32 * (heads + model.experts)


def with_pass_buffers(cost: TaskCost, config: ParallelConfig, stage: Stage, memory: Memory) -> Memory:
    """The token table and the head, which FSDP gathers for a whole pass, and gradients not yet in fp32."""
    tp_size = stage.size // config.sequence_parallel
    tables = [own / tp_size for own in _tables(cost, stage)]
    gathers, layer = config.weights_on_cpu or config.sharding == "full", cost.layer_parameters / tp_size
    held = cost.value_bytes * sum(tables) * gathers
    if cost.kind != "train":
        return memory._replace(buffers=memory.buffers + held)
    # The last reduction of a pass, and the gradient sync, have the room that its activations have left.
    later = 2 * _FP32 * _slab(cost, tp_size)
    if config.weight_shards > 1:  # FSDP widens each gradient, and then scatters it
        later, held = max(later, held + _FP32 * sum(tables) / config.weight_shards), 2 * held + _FP32 * layer
    else:
        held = 2 * held if gathers else cost.value_bytes * max(tables, default=0.0)
    return memory._replace(
        buffers=memory.buffers + held + max(0.0, later - memory.activations - memory.logits)
    )


def with_vllm_buffers(cost: TaskCost, config: ParallelConfig, stage: Stage, memory: Memory) -> Memory:
    """New weights are handed over unsharded, and vLLM stages its shard of them. It samples unsharded too."""
    largest = max([cost.layer_parameters, *_tables(cost, stage)])
    arriving = cost.value_bytes * (largest * (1 + 1 / stage.size) + _slab(cost, 1))
    logits = 3 * _FP32 * config.micro_batch * cost.model.vocab * (stage.stages_remaining == 1)
    return memory._replace(buffers=arriving, logits=logits)


def _slab(cost: TaskCost, tp_size: int) -> float:
    return min(2 * SLAB_VALUES, max(cost.layer_parameters, cost.model.embedding_parameters)) / tp_size


def _tables(cost: TaskCost, stage: Stage) -> list[int]:
    has_head = stage.stages_remaining == 1 and not (stage.first and cost.tied)
    return [cost.model.embedding_parameters] * stage.first + [cost.head_parameters] * has_head

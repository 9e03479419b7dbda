"""The time of one layer, and of the output head, on one stage."""

from typing import NamedTuple

from hetrl.cost.caching import cached
from hetrl.cost.constants import RECURRENCE_EFFICIENCY
from hetrl.cost.hardware import StageHardware
from hetrl.cost.task_cost import TaskCost


class LayerTimes(NamedTuple):
    """Seconds in a forward pass. Each is per token, unless it says otherwise."""

    slowdown: float  # the correction of its GPUs, which every time here but the exchanges includes
    flop: float  # per floating-point operation of the whole stage
    product: float  # the same, in a layer's matrices
    byte: float  # per byte that one GPU reads
    attention: float
    scan: float  # through the states of linear attention or Mamba
    elementwise: float  # writing and reading activations
    exchange: float  # tensor, sequence and expert parallel traffic
    exchange_latency: float  # per pass
    launch: float  # per pass, on the host
    head: float
    head_read: float  # per pass


@cached(16384)
def layer_times(
    cost: TaskCost, stage: StageHardware, size: int, sequence_parallel: int, expert_parallel: int
) -> LayerTimes:
    model, constants, tp_size = cost.model, cost.constants, size // sequence_parallel
    slowdown = cost.correction.on_stage(stage.devices)
    flop, byte = slowdown / size / stage.slowest.flops, slowdown / stage.slowest.memory_rate
    passes = constants[f"activation_passes.{cost.stack.kernels}"]
    attending = stage.slowest.flops * (1.0 if cost.stack.stores_scores else constants["attention_efficiency"])
    if cost.stack.older_attention:
        attending = min(attending, 1e12 * constants["older_attention_tflops"])
    adapters = constants["adapter_passes"] * cost.value_bytes * cost.adapted_values / size
    # Two all-reduces a layer for tensor parallelism, and four all-to-alls for sequence parallelism,
    # each counted in passes round the ring.
    reduces = 4 * cost.fullness * (tp_size - 1) / tp_size
    swaps = 4 * (sequence_parallel - 1) / sequence_parallel
    waited = constants["overlapped_exchange"] if cost.stack.overlaps_exchange else 1.0
    exchanged = cost.value_bytes * model.hidden * (waited * reduces / sequence_parallel + swaps / size)
    routed = cost.routed_bytes(expert_parallel) / size
    logits = cost.value_bytes * cost.head_parameters / model.hidden / size
    launch = cost.fullness * (constants["launch_seconds"] + constants["collective_seconds"] * (size > 1))
    launch += constants["expert_seconds"] * model.feed_forward_mean(lambda own: own.experts > 0)
    launch += constants["adapter_seconds"] if cost.adapter_rank else 0.0
    return LayerTimes(
        slowdown=slowdown,
        flop=flop,
        product=slowdown / size / stage.slowest.fp8_flops if cost.in_fp8 else flop,
        byte=byte,
        attention=(cost.attention_flops(cost.context) - cost.recurrent_flops) * slowdown / size / attending,
        elementwise=(passes * cost.activation_bytes(tp_size) / sequence_parallel + adapters) * byte,
        scan=cost.recurrent_flops * flop / RECURRENCE_EFFICIENCY,
        exchange=exchanged / stage.tensor.rate + routed / stage.shard.rate,
        exchange_latency=(reduces + swaps) * stage.tensor.latency
        + (2 * stage.shard.latency if routed else 0.0),
        launch=slowdown * launch / stage.slowest.host_speed,
        head=2 * cost.head_parameters * flop + 2 * passes * logits * byte,
        head_read=cost.value_bytes * cost.head_parameters / tp_size * byte,
    )

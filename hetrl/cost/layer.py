"""The time of one layer, and of the output head, on one stage."""

from typing import NamedTuple

from hetrl.cost.caching import remembered
from hetrl.cost.shape import Seat
from hetrl.cost.work import Work


class LayerTimes(NamedTuple):
    """Seconds in a forward pass. Each is per token, unless it says otherwise."""

    slowdown: float  # the correction of its GPUs, which every time here but the exchanges includes
    flop: float  # per floating-point operation of the whole stage
    byte: float  # per byte that one GPU reads
    attention: float
    elementwise: float  # writing and reading activations
    exchange: float  # tensor, sequence and expert parallel traffic
    exchange_latency: float  # per pass
    launch: float  # per pass, on the host
    head: float
    head_read: float  # per pass


@remembered(16384)
def layer_times(
    work: Work, seat: Seat, width: int, sequence_parallel: int, expert_parallel: int
) -> LayerTimes:
    model, constants, tensor_parallel = work.model, work.constants, width // sequence_parallel
    slowdown = work.correction.on_stage(seat.devices)
    flop, byte = slowdown / width / seat.pace.flops, slowdown / seat.pace.memory_rate
    passes = constants[f"activation_passes.{work.trainer.kernels}"]
    efficiency = 1.0 if work.trainer.stores_scores else constants["attention_efficiency"]
    # Two all-reduces a layer for tensor parallelism, and four all-to-alls for sequence parallelism,
    # each counted in passes round the ring.
    reduces = 4 * (tensor_parallel - 1) / tensor_parallel
    swaps = 4 * (sequence_parallel - 1) / sequence_parallel
    waited = constants["overlapped_exchange"] if work.trainer.overlaps_exchange else 1.0
    exchanged = work.value_bytes * model.hidden * (waited * reduces / sequence_parallel + swaps / width)
    routed = work.routed_bytes(expert_parallel) / width
    logits = work.value_bytes * work.head_parameters / model.hidden / width
    launch = constants["launch_seconds"]
    launch += constants["collective_seconds"] if width > 1 else 0.0
    launch += constants["expert_seconds"] if model.experts else 0.0
    return LayerTimes(
        slowdown=slowdown,
        flop=flop,
        byte=byte,
        attention=work.attention_flops(work.context) * flop / efficiency,
        elementwise=passes * work.activation_bytes(tensor_parallel) / sequence_parallel * byte,
        exchange=exchanged / seat.tensor.rate + routed / seat.shard.rate,
        exchange_latency=(reduces + swaps) * seat.tensor.latency
        + (2 * seat.shard.latency if routed else 0.0),
        launch=slowdown * launch / seat.pace.host_speed,
        head=2 * work.head_parameters * flop + 2 * passes * logits * byte,
        head_read=work.value_bytes * work.head_parameters / tensor_parallel * byte,
    )

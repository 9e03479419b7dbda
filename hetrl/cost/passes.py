"""The time of a replica that scores or trains on finished sequences."""

import math

from hetrl.cost import constants
from hetrl.cost.layer import layer_times
from hetrl.cost.memory import stage_parameters
from hetrl.cost.shape import Channel, Seat, Seats, Shape
from hetrl.cost.work import Work

# Adam reads and writes the weights, their fp32 copy and both moments, and reads the gradient.
_ADAM_TRAFFIC_BYTES = 28


def pass_seconds(work: Work, shape: Shape, seats: Seats, sequences: int) -> float:
    """For `sequences` in all, without the gradient sync. The pipeline fills and drains at every update."""
    per_update = math.ceil(sequences / work.updates)
    tokens = min(shape.micro_batch, per_update) * work.tokens
    stages = stage_seconds(work, shape, seats, tokens)
    trains = work.kind == "train"
    handed_on = tokens * work.model.hidden * work.value_bytes
    through, period = sum(stages), max(stages)
    for seat in seats[:-1]:
        sending = handed_on / seat.hop.rate
        through += (1 + trains) * (sending + seat.hop.latency)
        period = max(period, sending)
    if trains:
        # Only one micro-batch a stage is in flight, so slow hops cap the rate as well.
        period = max(period, through / len(stages))
        through += _optimizer_seconds(work, shape, seats)
    return work.updates * (through + (micro_batches(work, shape, sequences) - 1) * period)


def micro_batches(work: Work, shape: Shape, sequences: int) -> float:
    """In one update. The last may be part full."""
    return max(1.0, math.ceil(sequences / work.updates) / shape.micro_batch)


def pass_counts(work: Work, shape: Shape) -> tuple[int, int, int]:
    """A micro-batch's arithmetic, tensor traffic and weight traffic, counted in forward passes."""
    return (3 + shape.recompute, 2 + shape.recompute, 3) if work.kind == "train" else (1, 1, 1)


def stage_seconds(work: Work, shape: Shape, seats: Seats, tokens: float) -> list[float]:
    """What one micro-batch of `tokens` takes in each stage."""
    arithmetic, exchanges, fetches = pass_counts(work, shape)
    sequence_parallel, shards = shape.sequence_parallel, shape.weight_shards
    flops, read = work.products(tokens / sequence_parallel, shape.expert_parallel)
    seconds = []
    for seat, width, layers in zip(seats, shape.widths, shape.layers, strict=True):
        times = layer_times(work, seat, width, sequence_parallel, shape.expert_parallel)
        part = sequence_parallel / width
        forward = sequence_parallel * flops * times.flop + read * part * times.byte
        forward += tokens * (times.attention + times.elementwise)
        layer = arithmetic * (forward + times.launch)
        layer += exchanges * (tokens * times.exchange + times.exchange_latency)
        if shards > 1 or shape.weights_on_cpu:
            size = work.value_bytes * work.layer_parameters * part
            ring = seat.shard
            if sequence_parallel > 1:  # the stage's own GPUs hold shards too
                ring = Channel(min(ring.rate, seat.tensor.rate), max(ring.latency, seat.tensor.latency))
            fetch = ring.gather_seconds(size, shards)
            fetch += shape.weights_on_cpu * size / shards / seat.pace.host_rate
            # The next layer is fetched while this one runs, which hides all but the first.
            seconds.append(layers * max(layer, fetches * fetch) + min(layer, fetches * fetch))
        else:
            seconds.append(layers * layer)
        seconds[-1] += work.software.stage_launches * times.launch
    seconds[-1] += min(arithmetic, 3) * (tokens * times.head + times.head_read)
    return seconds


def update_seconds(work: Work, shape: Shape, seat: Seat) -> float:
    """The optimizer's time for one parameter."""
    if shape.uses_host:
        return 2 * work.value_bytes / seat.pace.host_rate + 1 / constants.HOST_ADAM_PARAMETERS_PER_SECOND
    return work.correction.on_stage(seat.devices) * _ADAM_TRAFFIC_BYTES / seat.pace.memory_rate


def _optimizer_seconds(work: Work, shape: Shape, seats: Seats) -> float:
    stages = zip(stage_parameters(work, shape), seats, strict=True)
    return max([parameters.optimized * update_seconds(work, shape, seat) for parameters, seat in stages])

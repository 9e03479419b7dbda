"""The time of a replica that generates responses."""

from collections.abc import Callable
from operator import add

from hetrl.cost.layer import layer_times
from hetrl.cost.shape import Seats, Shape
from hetrl.cost.work import Work


def rollout_seconds(work: Work, shape: Shape, seats: Seats, sequences: int) -> float:
    """Prefill, then decoding with a full batch while sequences queue, then the last batch's tail.

    Lengths are not known beforehand, so any replica may draw the longest response.
    """
    live = min(shape.micro_batch, sequences)
    mean, longest = work.response.mean, work.response.max
    seconds = _prefill_seconds(work, shape, seats, sequences)
    seconds += longest * _step_seconds(work, shape, seats, max(1.0, live * mean / longest))
    if sequences > live:
        seconds += (sequences - live) * mean / live * _step_seconds(work, shape, seats, live)
    return seconds


def decode_stage_seconds(work: Work, shape: Shape, seats: Seats, batch: float) -> list[float]:
    """What one token for each of `batch` sequences takes in each stage."""
    software, constants = work.software, work.constants
    flops, read = work.products(batch)
    attending, cached = (
        batch * work.attention_flops(work.decode_context),
        batch * work.visible(work.decode_context),
    )
    # A GPU computes while its operands stream in and its host launches more, so only the longer counts.
    both: Callable[[float, float], float] = add if software.on_cpu else max
    seconds = []
    for seat, width, layers in zip(seats, shape.widths, shape.layers, strict=True):
        times = layer_times(work, seat, width, 1, 1)
        layer = both(flops * times.flop, read / width * times.byte)
        cache_seconds = times.slowdown * cached * work.kv_bytes(width) / seat.pace.cache_rate
        layer += both(attending * times.flop, cache_seconds) + batch * (times.elementwise + times.exchange)
        on_host = times.slowdown / seat.pace.host_speed
        layer += on_host * constants[f"decode_layer_seconds.{software.generator}"] + times.exchange_latency
        if not software.cuda_graphs:
            layer = both(layer, times.launch)
        if shape.weights_on_cpu:
            layer += read / width / seat.pace.host_rate
        seconds.append(layers * layer + software.stage_launches * times.launch)
    seconds[-1] += both(batch * times.head, times.head_read)
    seconds[-1] += on_host * batch * constants[f"sampling_seconds.{software.generator}"]
    return seconds


def _step_seconds(work: Work, shape: Shape, seats: Seats, live: float) -> float:
    """One token for every live sequence. A pipeline carries them round in one group a stage."""
    if len(seats) == 1:
        return decode_stage_seconds(work, shape, seats, live)[0]
    groups = min(len(seats), live)
    stages = decode_stage_seconds(work, shape, seats, live / groups)
    handed_on = live / groups * work.model.hidden * work.value_bytes
    sending = [handed_on / seat.hop.rate for seat in seats[:-1]]
    round_trip = sum(stages) + sum(sending) + sum(seat.hop.latency for seat in seats)
    return max(round_trip, groups * max(*stages, *sending))


def prefill_stage_seconds(work: Work, shape: Shape, seats: Seats) -> list[float]:
    """What one token of a prompt takes in each stage."""
    flops = 2 * work.model.active_layer_parameters
    per_token = []
    for seat, width, layers in zip(seats, shape.widths, shape.layers, strict=True):
        times = layer_times(work, seat, width, 1, 1)
        per_token.append(layers * (flops * times.flop + times.attention + times.elementwise + times.exchange))
    return per_token


def _prefill_seconds(work: Work, shape: Shape, seats: Seats, sequences: int) -> float:
    per_token = prefill_stage_seconds(work, shape, seats)
    per_token += [work.model.hidden * work.value_bytes / seat.hop.rate for seat in seats[:-1]]
    return work.prompt.mean * (sum(per_token) + (sequences - 1) * max(per_token))

"""Probes that several processes run together, through the back end that a run would use."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from hetrl.profiler.live.findings import Route, Sample
from hetrl.profiler.live.gpu_probes import device, settle
from hetrl.profiler.live.meeting import Meeting
from hetrl.profiler.live.trials import TRIALS, trial_rates

_LEAST_BYTES, _MESSAGE_BYTES = 2**16, 2**27
_TRIAL_SECONDS = 0.25
_TRIAL_LATENCIES = 40  # TCP takes many round trips to reach its rate
_PINGS, _PING_SECONDS = 15, 1.0

Flows = Sequence[tuple[int, int]]
"""Ranks that send, each with the one that it sends to."""


def all_reduce(meeting: Meeting, rank: int) -> Sample:
    """Bus bandwidth in GB/s, as nccl-tests defines it."""
    with _joined(meeting, rank):
        rates = _rates(dist.all_reduce, _TRIAL_SECONDS)
    return Sample.of([rate * (2 - 2 / meeting.size) / 1e9 for rate in rates])


def route(meeting: Meeting, rank: int, flows: Flows) -> Route:
    """Of all the flows at once, one way and then the other. Only the first flow's sender has the latency."""
    with _joined(meeting, rank):
        pings = _pings(flows[0])
        seconds = min(max(_TRIAL_SECONDS, _TRIAL_LATENCIES * _longest(min(pings))), meeting.seconds / 20)
        ways = [_rates(partial(_send, way), seconds) for way in (flows, [(b, a) for a, b in flows])]
    gbps = min(Sample.of([8 * len(flows) * rate / 1e9 for rate in rates]) for rates in ways)
    return Route(gbps, Sample.of([1e3 * ping for ping in pings]), 1e3 * min(pings))


@contextmanager
def _joined(meeting: Meeting, rank: int) -> Iterator[None]:
    """Each probe has a group of its own, so a node that fails spoils only those that it is in."""
    backend, timeout = "nccl" if device().type == "cuda" else "gloo", timedelta(seconds=meeting.seconds)
    store = meeting.open_store(meeting)  # kept here, since C++ does not keep a Python store alive
    try:
        dist.init_process_group(backend, store=store, rank=rank, world_size=meeting.size, timeout=timeout)
        _longest(
            0.0
        )  # NCCL lets some ranks send among themselves only after all have taken part in something
        yield
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


def _longest(seconds: float) -> float:
    """The greatest of every rank's. It is a barrier too."""
    longest = torch.tensor([seconds], device=device())
    dist.all_reduce(longest, dist.ReduceOp.MAX)
    return longest.item()


def _send(flows: Flows, tensor: Tensor) -> None:
    """Flows that end at one rank overwrite each other's zeros."""
    rank = dist.get_rank()
    operations = [dist.P2POp(dist.isend, tensor, target) for source, target in flows if source == rank]
    operations += [dist.P2POp(dist.irecv, tensor, source) for source, target in flows if target == rank]
    for work in dist.batch_isend_irecv(operations) if operations else ():
        work.wait()


def _pings(flow: tuple[int, int]) -> list[float]:
    """The first warms up. A long way gets fewer."""
    _ping(flow)
    count = min(_PINGS, max(TRIALS, round(_PING_SECONDS / _longest(_ping(flow)))))
    return [_ping(flow) for _ in range(count)]


def _ping(flow: tuple[int, int]) -> float:
    tensor, began = torch.zeros(1, device=device()), time.perf_counter()
    _send([flow], tensor)
    _send([(flow[1], flow[0])], tensor)
    settle()
    return (time.perf_counter() - began) / 2


def _rates(move: Callable[[Tensor], object], least_seconds: float) -> list[float]:
    """Bytes a second. Every rank is given the same times, so all choose the same sizes."""
    buffer = torch.zeros(_MESSAGE_BYTES // 4, device=device())

    def timed(values: int) -> float:
        _longest(0.0)
        began = time.perf_counter()
        for start in range(0, values, len(buffer)):
            move(buffer[: values - start])
        settle()
        return _longest(time.perf_counter() - began)

    return [4 * rate for rate in trial_rates(timed, _LEAST_BYTES // 4, least_seconds)]

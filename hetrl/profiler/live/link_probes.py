"""Probes that several processes run together, through the back end that a run would use."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from hetrl.backends.torch.engine.collectives import socket_options
from hetrl.profiler.live.gpu_probes import device, synchronize
from hetrl.profiler.live.measurements import TRIALS, LinkSpeed, Sample, trial_rates
from hetrl.profiler.live.prober_pool import Rendezvous

_LEAST_BYTES, _MESSAGE_BYTES = 2**16, 2**27
_TRIAL_SECONDS = 0.25
_TRIAL_LATENCIES = 40  # TCP takes many round trips to reach its rate
_PINGS, _PING_SECONDS = 15, 1.0

Flows = Sequence[tuple[int, int]]
"""Ranks that send, each with the one that it sends to."""


def all_reduce(rendezvous: Rendezvous, rank: int) -> Sample:
    """Bus bandwidth in GB/s, as nccl-tests defines it."""
    with _joined(rendezvous, rank):
        rates = _rates(dist.all_reduce, _TRIAL_SECONDS)
    return Sample.of([rate * (2 - 2 / rendezvous.size) / 1e9 for rate in rates])


def route(rendezvous: Rendezvous, rank: int, flows: Flows) -> LinkSpeed:
    """Measure all flows at once, in each direction. Only the first flow's sender measures latency."""
    with _joined(rendezvous, rank):
        pings = _pings(flows[0])
        seconds = min(max(_TRIAL_SECONDS, _TRIAL_LATENCIES * _longest(min(pings))), rendezvous.seconds / 20)
        ways = [_rates(partial(_send, way), seconds) for way in (flows, [(b, a) for a, b in flows])]
    gbps = min(Sample.of([8 * len(flows) * rate / 1e9 for rate in rates]) for rates in ways)
    return LinkSpeed(gbps, Sample.of([1e3 * ping for ping in pings]), 1e3 * min(pings))


@contextmanager
def _joined(rendezvous: Rendezvous, rank: int) -> Iterator[None]:
    """Join a process group for this probe alone, so that a failed node spoils only its own probes."""
    backend, timeout = "nccl" if device().type == "cuda" else "gloo", timedelta(seconds=rendezvous.seconds)
    store = rendezvous.open_store(rendezvous)  # kept here, since C++ does not keep a Python store alive
    options = socket_options() if rendezvous.sockets else None
    try:
        dist.init_process_group(
            backend, store=store, rank=rank, world_size=rendezvous.size, timeout=timeout, pg_options=options
        )
        # NCCL lets some ranks send among themselves only after all have taken part in something.
        _longest(0.0)
        yield
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


def _longest(seconds: float) -> float:
    """The maximum over all ranks. It is also a barrier."""
    longest = torch.tensor([seconds], device=device())
    dist.all_reduce(longest, dist.ReduceOp.MAX)
    return longest.item()


def _send(flows: Flows, tensor: Tensor) -> None:
    """Send `tensor` along every flow. Flows into one rank share its buffer."""
    rank = dist.get_rank()
    operations = [dist.P2POp(dist.isend, tensor, target) for source, target in flows if source == rank]
    operations += [dist.P2POp(dist.irecv, tensor, source) for source, target in flows if target == rank]
    for work in dist.batch_isend_irecv(operations) if operations else ():
        work.wait()


def _pings(flow: tuple[int, int]) -> list[float]:
    """Measure one-way latencies after a warm-up, with fewer pings on a slow link."""
    _ping(flow)
    count = min(_PINGS, max(TRIALS, round(_PING_SECONDS / _longest(_ping(flow)))))
    return [_ping(flow) for _ in range(count)]


def _ping(flow: tuple[int, int]) -> float:
    tensor, began = torch.zeros(1, device=device()), time.perf_counter()
    _send([flow], tensor)
    _send([(flow[1], flow[0])], tensor)
    synchronize()
    return (time.perf_counter() - began) / 2


def _rates(move: Callable[[Tensor], object], least_seconds: float) -> list[float]:
    """Measure bytes per second. All ranks see the same times, so they choose the same sizes."""
    buffer = torch.zeros(_MESSAGE_BYTES // 4, device=device())

    def timed(values: int) -> float:
        _longest(0.0)
        began = time.perf_counter()
        for start in range(0, values, len(buffer)):
            move(buffer[: values - start])
        synchronize()
        return _longest(time.perf_counter() - began)

    return [4 * rate for rate in trial_rates(timed, _LEAST_BYTES // 4, least_seconds)]

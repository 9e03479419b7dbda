"""One GPU's part in a replica that generates with vLLM. All of its ranks update it and put it to sleep."""

import math
import os
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from multiprocessing.connection import Connection
from threading import Thread
from typing import Any, TypeVar

import numpy as np
import torch

from hetrl.backends.torch.engine.batch import Generated, Request
from hetrl.backends.torch.engine.model_runner import DTYPES
from hetrl.backends.torch.engine.progress import log_file
from hetrl.backends.torch.engine.resharding import Shards
from hetrl.backends.torch.engine.training_job import TrainingJob, shares_gpus
from hetrl.backends.torch.engine.vllm import handover, server, settings
from hetrl.backends.torch.engine.world import World
from hetrl.process import Worker

_Result = TypeVar("_Result")


class VllmRollout:
    def __init__(self, job: TrainingJob, world: World) -> None:
        """Start the engine, which needs a GPU that is still empty. It has no weights until an update."""
        self._job, self._world = job, world
        self.parallel = parallel = job.task_ranks["rollout"][world.rank]
        ranks, tasks = parallel.replica_ranks, list(job.task_ranks)
        sharing = [task for task in tasks if job.task_ranks[task].keys() & ranks]
        self._sleeps = shares_gpus(job.plan, parallel.replica)
        self._waits_on_host = sharing[0] != "rollout" and bool(job.plan.tasks["rollout"].offload)
        self._leads, self._group = world.rank == ranks[0], world.engine_cpu_groups[ranks]
        self._shapes: dict[int, dict[str, tuple[int, ...]]] = {}
        for weight in job.definition("rollout").weights:
            if weight.in_stage(parallel):
                self._shapes.setdefault(weight.unit, {})[weight.name] = weight.shape

        with handover.listen(job.key, world.rank) as listener:
            accepted, started = Future[Connection](), self._start_server()
            Thread(target=lambda: accepted.set_result(listener.accept()), daemon=True).start()
            waits: list[Future[Any]] = [accepted, started]
            if started in wait(waits, return_when=FIRST_COMPLETED).done or self._leads:
                _result(started)
            self._connection = accepted.result()
        self.sleep(keep_weights=False)

    def advance(self, requests: Sequence[Request]) -> list[Generated]:
        """Only the replica's first rank calls this. Returns the turns that have ended."""
        setup = self._job.setup
        sampling = {"temperature": setup.training.temperature, "stop_token_ids": sorted(setup.stop_tokens)}
        seeded = [
            (number, tokens, int(np.random.default_rng(seed).integers(2**63)), most)
            for number, tokens, seed, most in requests
        ]
        return [
            Generated(number, np.array(tokens, np.int32), np.array(scores, np.float32))
            for number, tokens, scores in _result(self._server.submit(server.advance, seeded, sampling))
        ]

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Every layer must be given to `layer` within this."""
        updated = self._server.submit(server.update_weights) if self._leads else None
        yield
        handover.end_layers(self._connection)
        if updated:
            _result(updated)
            if self._waits_on_host:
                _result(self._server.submit(server.sleep, True))
        self._world.barrier(self._group)
        self._world.empty_cache()

    @contextmanager
    def layer(self, unit: int) -> Iterator[Shards]:
        """Whole tensors to fill, which vLLM then shards itself. There are none for another stage's layer."""
        if not (shapes := self._shapes.get(unit)):
            yield {}
            return
        size, dtype = sum(map(math.prod, shapes.values())), DTYPES[self._job.precision]
        flat = torch.empty(size, dtype=dtype, device=self._world.device)
        tensors = handover.views(flat, shapes)
        yield {name: (tuple(map(range, tensor.shape)), tensor) for name, tensor in tensors.items()}
        self._world.synchronize()
        try:
            handover.send_layer(self._connection, flat, shapes)
        except (EOFError, OSError):
            raise RuntimeError("vLLM's worker failed while it loaded new weights") from None

    def sleep(self, keep_weights: bool) -> None:
        """Leave the GPUs to any other tasks. Weights need not be kept where new ones come first."""
        if self._leads and self._sleeps:
            _result(self._server.submit(server.sleep, keep_weights))
        self._world.barrier(self._group)

    def _start_server(self) -> Future[None]:
        """The first rank on each of vLLM's nodes starts one."""
        job, world, parallel = self._job, self._world, self.parallel
        ranks, device = parallel.replica_ranks, world.device.type
        size = settings.gpus_per_node([world.topology.node_of[rank] for rank in ranks])
        node, place = divmod(ranks.index(world.rank), size)
        if place:
            return Future()
        rendezvous = f"{world.rendezvous}-{parallel.replica_index}"
        own = settings.WorkerSettings(rendezvous, job.key, ranks, settings.kv_cache_bytes(job, parallel))
        environment = {
            "OMP_NUM_THREADS": str(torch.get_num_threads()),
            "VLLM_HOST_IP": world.hosts[world.rank].address,  # or it asks for a route to a public address
            "CUDA_VISIBLE_DEVICES": ",".join(world.hosts[rank].gpu for rank in ranks[node * size :][:size]),
        }
        environment |= {"NCCL_DEBUG_FILE": ""}  # so that it prints into vLLM's log
        environment |= {"NCCL_NET": "Socket"} if world.needs_sockets(ranks) else {}
        splits_stages = size % len(parallel.tp_ranks) > 0  # vLLM's own all-reduces must see a stage's GPUs
        environment |= {"VLLM_ALLREDUCE_USE_SYMM_MEM": "0"} if splits_stages else {}
        environment |= settings.environment(own, parallel, device)
        log = os.open(
            log_file(world.rendezvous, world.rank, "vllm"), os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666
        )
        self._server = Worker("hetrl-vllm", os.environ | environment, output=log)
        weakref.finalize(self, os.close, log)
        weakref.finalize(self, self._server.close)
        arguments = settings.engine_arguments(job, parallel, device, self._sleeps)
        arguments |= {"nnodes": len(ranks) // size, "node_rank": node}
        arguments |= {
            "master_addr": world.hosts[ranks[0]].address,
            "disable_custom_all_reduce": splits_stages,
        }
        return self._server.submit(server.start, settings.model_config(job), arguments)


def _result(call: Future[_Result]) -> _Result:
    try:
        return call.result()
    except RuntimeError as error:  # whose text is a traceback
        raise RuntimeError(f"vLLM failed with {str(error).strip().splitlines()[-1]}") from error

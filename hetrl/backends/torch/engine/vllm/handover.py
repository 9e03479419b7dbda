"""Hands weights from a GPU's worker to vLLM's on the same GPU, where NCCL allows only one of them.

A layer is one flat tensor, which CUDA shares by a handle and a CPU sends whole. The socket is local, each
side must show the run's key, and nothing on it is pickled.
"""

import hashlib
import math
from ast import literal_eval
from collections.abc import Iterator, Mapping, Sequence
from multiprocessing.connection import Client, Connection, Listener
from typing import Any

import torch
from torch import Tensor

Shapes = Mapping[str, Sequence[int]]


def listen(key: str, rank: int) -> Listener:
    return Listener(_address(key, rank), "AF_UNIX", authkey=key.encode())


def connect(key: str, rank: int) -> Connection:
    return Client(_address(key, rank), "AF_UNIX", authkey=key.encode())


def views(flat: Tensor, shapes: Shapes) -> dict[str, Tensor]:
    parts = flat.split([math.prod(shape) for shape in shapes.values()])
    return {name: part.view(*shape) for (name, shape), part in zip(shapes.items(), parts, strict=True)}


def send_layer(connection: Connection, flat: Tensor, shapes: Shapes) -> None:
    """Returns once vLLM has loaded it. It may still read `flat` later, so that must not be used again."""
    storage: Any = flat.untyped_storage()
    handle = storage._share_cuda_()[1:] if flat.is_cuda else None  # without the GPU's number, which differs
    connection.send_bytes(repr((shapes, handle)).encode())
    if not handle:
        connection.send_bytes(flat.view(torch.uint8).numpy().data)
    connection.recv_bytes()


def end_layers(connection: Connection) -> None:
    connection.send_bytes(b"")


def received_layers(
    connection: Connection, device: torch.device, dtype: torch.dtype
) -> Iterator[dict[str, Tensor]]:
    while message := connection.recv_bytes():
        shapes, handle = literal_eval(message.decode())
        yield views(_received(connection, handle, device, dtype), shapes)
        if handle:
            torch.cuda.synchronize(device)
        connection.send_bytes(b"")


def _received(connection: Connection, handle: Any, device: torch.device, dtype: torch.dtype) -> Tensor:
    if not handle:
        return torch.frombuffer(bytearray(connection.recv_bytes()), dtype=dtype)
    storage = torch.UntypedStorage._new_shared_cuda(device.index, *handle)
    return torch.empty(0, dtype=dtype, device=device).set_(storage)


def _address(key: str, rank: int) -> str:
    """In Linux's abstract namespace, which leaves no file behind. Its names are public, so it is a hash."""
    return f"\0hetrl-{hashlib.sha256(key.encode()).hexdigest()[:16]}-{rank}"

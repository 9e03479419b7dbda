"""Offloads a task's tensors to host memory.

Only the bytes move. The tensors stay the same objects, so views, optimizers and FSDP need not be told.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, UntypedStorage


class OffloadBuffer:
    def __init__(self) -> None:
        self._copies: dict[UntypedStorage, UntypedStorage] = {}

    def offload(self, tensors: Iterable[Tensor], changed: bool) -> None:
        """Move tensors to the host. Until `reload`, they can be read only through `resolve`."""
        for storage in {tensor.untyped_storage() for tensor in tensors if tensor.numel()}:
            if new := storage not in self._copies:
                pinned = storage.device.type == "cuda"
                buffer = torch.empty(storage.nbytes(), dtype=torch.uint8, pin_memory=pinned)
                self._copies[storage] = buffer.untyped_storage()
            if new or changed:
                self._copies[storage].copy_(storage)
            storage.resize_(0)

    def reload(self) -> None:
        for storage, copy in self._copies.items():
            storage.resize_(copy.nbytes())
            storage.copy_(copy)

    def resolve(self, tensor: Tensor) -> Tensor:
        """Return the tensor, or a view of its host copy if it is offloaded."""
        storage = tensor.untyped_storage()
        if storage.nbytes() or storage not in self._copies:
            return tensor
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        return torch.empty(0, dtype=tensor.dtype).set_(self._copies[storage], *layout)

"""Host memory in which an offloaded task's state waits.

Only the bytes move. The tensors stay the same objects, so views, optimizers and FSDP need not be told.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, UntypedStorage


class Shelf:
    def __init__(self) -> None:
        self._copies: dict[UntypedStorage, UntypedStorage] = {}

    def put(self, tensors: Iterable[Tensor], changed: bool) -> None:
        """They cannot be used until they are taken back, other than through `reach`."""
        for storage in {tensor.untyped_storage() for tensor in tensors if tensor.numel()}:
            if new := storage not in self._copies:
                pinned = storage.device.type == "cuda"
                room = torch.empty(storage.nbytes(), dtype=torch.uint8, pin_memory=pinned)
                self._copies[storage] = room.untyped_storage()
            if new or changed:
                self._copies[storage].copy_(storage)
            storage.resize_(0)

    def take_back(self) -> None:
        for storage, copy in self._copies.items():
            storage.resize_(copy.nbytes())
            storage.copy_(copy)

    def reach(self, tensor: Tensor) -> Tensor:
        """The tensor, wherever its bytes now are."""
        storage = tensor.untyped_storage()
        if storage.nbytes() or storage not in self._copies:
            return tensor
        place = tensor.storage_offset(), tensor.shape, tensor.stride()
        return torch.empty(0, dtype=tensor.dtype).set_(self._copies[storage], *place)

"""A trainer's state as whole tensors, in a file for each layer, so that any layout can read it."""

import json
import os
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from hetrl.backends.torch.engine.buckets import Boxes, holding
from hetrl.backends.torch.engine.exchange import Exchange, Slices
from hetrl.backends.torch.engine.part import Part
from hetrl.backends.torch.engine.reading import INDEX
from hetrl.backends.torch.engine.slices import Weight
from hetrl.errors import RunError


class Saver:
    """The stages of the first replica gather their own layers and write them."""

    def __init__(self, part: Part) -> None:
        roles = list(part.job.roles[part.task].values())
        self._rank, self._weights, self._first = part.world.rank, part.origin.weights, roles[0].rank

        def writer(weight: Weight) -> Boxes:
            return ((next(role.rank for role in roles if weight.used(role)), weight.whole),)

        self._own = [weight for weight in self._weights if writer(weight)[0][0] == self._rank]
        self._exchange = Exchange(part.world, self._weights, holding(roles, Weight.owned), writer)

    def save(self, state: Slices, folder: Path, dtype: torch.dtype) -> None:
        """Every rank of the task must take part."""
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for unit in self._exchange.units:
                whole = {
                    w.name: (w.whole, torch.empty(w.shape, dtype=dtype)) for w in self._own if w.unit == unit
                }
                self._exchange.run_unit(unit, state, [whole], dtype)
                if whole:
                    tensors = {name: tensor for name, (_, tensor) in whole.items()}
                    save_file(tensors, folder / _file(unit), metadata={"format": "pt"})
                    make_durable(folder / _file(unit))
            if self._rank == self._first:
                files = {weight.name: _file(weight.unit) for weight in self._weights}
                (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": files}, indent=2))
                make_durable(folder / INDEX)
        except (OSError, SafetensorError) as error:
            raise RunError(f"{folder} cannot be written ({error}); is the disk full?") from None


def make_durable(path: Path) -> None:
    """And as readable as its folder, where safetensors would leave it private."""
    path.chmod(path.parent.stat().st_mode & 0o666)
    with path.open("rb") as file:
        os.fsync(file.fileno())


def _file(unit: int) -> str:
    return f"model-{unit + 1:05}.safetensors"

"""Loads only a rank's own shards of a model's weights, from safetensors files or from a seed."""

import json
import zlib
from collections.abc import Callable
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from torch import Tensor

from hetrl.backends.torch.engine.adapters import DOWN, is_adapter
from hetrl.backends.torch.engine.model_definition import SCORE, SCORE_BIAS, ModelDefinition
from hetrl.backends.torch.engine.weight_shards import Box, Weight, index_of
from hetrl.errors import InputError

WeightReader = Callable[[Weight, Box], Tensor]

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"


def weights_folder(definition: ModelDefinition) -> Path:
    """A hub model is downloaded, if this node does not have it yet."""
    assert definition.location
    if Path(definition.location).is_absolute():
        return Path(definition.location)
    return Path(
        snapshot_download(
            definition.location, revision=definition.revision, allow_patterns="model*.safetensors*"
        )
    )


def initial_weights(definition: ModelDefinition, seed: int, trained: bool) -> WeightReader:
    """A reader for pretrained or random weights. A critic's head starts at zero if the model has none."""
    files = WeightFiles(weights_folder(definition)) if definition.location else None

    def read(weight: Weight, box: Box) -> Tensor:
        if is_adapter(weight.name):  # as in peft: the product starts at zero, and the first has this spread
            spread = (3 * weight.shape[1]) ** -0.5 * (DOWN in weight.name)
            return _random_weights(weight, seed, spread)[index_of(box)]
        if not files:
            return _random_weights(weight, seed, definition.config.initializer_range)[index_of(box)]
        if weight.name not in files.paths and weight.name in (SCORE_BIAS, SCORE)[: 1 + trained]:
            return torch.zeros(weight.shape)[index_of(box)]
        return files.read(weight, box)

    return read


class WeightFiles:
    """A folder of safetensors files, as transformers saves them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            if (folder / INDEX).exists():
                names = json.loads((folder / INDEX).read_bytes())["weight_map"]
            else:
                with safe_open(folder / SINGLE, "pt") as file:
                    names = dict.fromkeys(file.keys(), SINGLE)
            self.paths = {name: folder / file for name, file in names.items()}
        except (OSError, ValueError, LookupError, TypeError, SafetensorError) as error:
            raise self._unreadable(error) from None

    def read(self, weight: Weight, box: Box) -> Tensor:
        # A model that was saved without its head has no prefix.
        name = weight.name if weight.name in self.paths else weight.name.removeprefix("model.")
        if name not in self.paths:
            raise InputError(
                f"has no tensor {weight.name}; is it the right kind of model?", source=str(self.folder)
            )
        try:
            with safe_open(self.paths[name], "pt") as file:
                stored = file.get_slice(name)
                if (shape := tuple(stored.get_shape())) == weight.shape:
                    values: Tensor = stored[index_of(box)]
                    return values
        except (OSError, SafetensorError) as error:
            raise self._unreadable(error) from None
        raise InputError(f"{name} has the shape {shape}, not {weight.shape}", source=str(self.folder))

    def _unreadable(self, error: Exception) -> InputError:
        remedy = "every node needs the model's safetensors files at this path"
        return InputError(f"its weights cannot be read ({error}); {remedy}", source=str(self.folder))


def _random_weights(weight: Weight, seed: int, std: float) -> Tensor:
    if len(weight.shape) == 1:
        return torch.full(weight.shape, float("norm" in weight.name))
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {weight.name}".encode()))
    return std * torch.randn(weight.shape, generator=generator)

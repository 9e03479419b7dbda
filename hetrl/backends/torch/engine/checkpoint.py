"""Checkpoints, as unsharded tensors, one file per layer, so that any layout can load them."""

import json
import os
from functools import cache, partial
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from hetrl.backends.torch.engine.model_runner import ModelRunner
from hetrl.backends.torch.engine.optimizer import MOMENTS, WEIGHTS
from hetrl.backends.torch.engine.resharding import Boxes, Resharder, Shards, shard_map
from hetrl.backends.torch.engine.training_job import LEARNING_MODELS, MODEL_OF, TrainingJob
from hetrl.backends.torch.engine.weight_loader import INDEX, WeightFiles, WeightReader, initial_weights
from hetrl.backends.torch.engine.weight_shards import Weight
from hetrl.errors import RunError
from hetrl.spec.workload import Task


def weight_readers(job: TrainingJob, task: Task, checkpoint: Path | None) -> dict[str, WeightReader]:
    """For a task's weights, and each moment that the checkpoint holds. It holds only what learns."""
    model, training = MODEL_OF[task], job.setup.training
    initial = cache(partial(initial_weights, job.definition(task), training.seed, model == "critic"))
    if not checkpoint or model not in LEARNING_MODELS:
        return {WEIGHTS: initial()}
    saved = {
        kind: WeightFiles(checkpoint / model / kind).read for kind in (WEIGHTS, *MOMENTS[training.optimizer])
    }
    return saved | {
        WEIGHTS: lambda weight, box: (initial() if weight.frozen else saved[WEIGHTS])(weight, box)
    }


class CheckpointWriter:
    """The stages of the first replica gather their own layers and write them."""

    def __init__(self, runner: ModelRunner) -> None:
        ranks = list(runner.job.task_ranks[runner.task].values())
        self._rank, self._weights, self._first = (
            runner.world.rank,
            runner.definition.trained_weights,
            ranks[0].rank,
        )
        self._progress = runner.world.progress

        def writer(weight: Weight) -> Boxes:
            return ((next(parallel.rank for parallel in ranks if weight.used(parallel)), weight.whole),)

        self._own = [weight for weight in self._weights if writer(weight)[0][0] == self._rank]
        self._resharder = Resharder(runner.world, self._weights, shard_map(ranks, Weight.owned), writer)

    def save(self, state: Shards, folder: Path, dtype: torch.dtype) -> None:
        """Every rank of the task must take part."""
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for unit in self._resharder.units:
                whole = {
                    w.name: (w.whole, torch.empty(w.shape, dtype=dtype)) for w in self._own if w.unit == unit
                }
                self._resharder.run_unit(unit, state, [whole], dtype)
                if whole:
                    tensors = {name: tensor for name, (_, tensor) in whole.items()}
                    save_file(tensors, folder / _file(unit), metadata={"format": "pt"})
                    make_durable(folder / _file(unit))
                    self._progress.tick()
            if self._rank == self._first:
                files = {weight.name: _file(weight.unit) for weight in self._weights}
                (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": files}, indent=2))
                make_durable(folder / INDEX)
        except (OSError, SafetensorError) as error:
            raise RunError(f"{folder} cannot be written ({error}); is the disk full?") from None


def make_durable(path: Path) -> None:
    """Fsync a file, and give it its folder's permissions, since safetensors would leave it private."""
    path.chmod(path.parent.stat().st_mode & 0o666)
    with path.open("rb") as file:
        os.fsync(file.fileno())


def _file(unit: int) -> str:
    return f"model-{unit + 1:05}.safetensors"

"""A trainer's part in bringing weights to a decoupled rollout: it offers its pieces from the host."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from hetrl.backends.torch.engine.model_runner import ModelRunner
from hetrl.backends.torch.engine.resharding import view
from hetrl.backends.torch.engine.weight_copy import FROZEN, Bits, Update, WeightCopy, digest_of, one_message
from hetrl.backends.torch.engine.weight_loader import WeightReader
from hetrl.backends.torch.engine.weight_pieces import weight_pieces


class WeightPublisher:
    def __init__(self, runner: ModelRunner, read: WeightReader) -> None:
        """Frozen weights are `read` again when a node asks for them, so they need no copy."""
        job, self._runner, self._read = runner.job, runner, read
        gpu, self._weights = job.gpus[runner.world.rank], {own.name: own for own in runner.definition.weights}
        self._pieces = {index: own for index, own in enumerate(weight_pieces(job)) if gpu in own.publishers}
        self._trained = {index: own.size for index, own in self._pieces.items() if not own.frozen}
        self.copy = WeightCopy(self._trained, runner.weight_dtype.itemsize)
        self._as_delta = job.plan.tasks["rollout"].weight_sync == "delta"

    def publish(self, version: int) -> dict[int, int]:
        """Returns the bytes of each piece's update."""
        shards, sizes = self._runner.weights(), {}
        for index in self._trained:
            values = self._bits([view(shards, chunk) for chunk in self._pieces[index].chunks])
            sizes[index] = self.copy.put(index, values, version, self._as_delta)
            self._runner.world.progress.tick()
        return sizes

    def updates(self, held: Mapping[int, int], version: int) -> dict[int, Update]:
        """It is called while the trainer works."""

        def update(index: int) -> Update | None:
            if index in self._trained:
                return self.copy.update(index, held[index], version)
            values = self._bits(
                [self._read(self._weights[name], box) for name, box in self._pieces[index].chunks]
            )
            return Update(FROZEN, digest_of(values), values.tobytes())

        return one_message(held, update)

    def _bits(self, chunks: Sequence[Tensor]) -> Bits:
        flat = torch.cat([chunk.to(self._runner.weight_dtype).ravel() for chunk in chunks]).cpu()
        return flat.view(torch.uint8).numpy().view(self.copy.shared.dtype)

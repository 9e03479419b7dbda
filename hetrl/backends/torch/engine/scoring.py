"""A forward task: log-probabilities, values or rewards."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.distributed as dist

from hetrl.backends.torch.engine.batch import Floats, Tokens
from hetrl.backends.torch.engine.part import Part


def score(part: Part, sequences: Sequence[Tokens], scored: Sequence[int]) -> dict[int, Floats]:
    """A number for each of the last `scored` tokens of this replica's sequences, on its last stage."""
    micro_batches = part.micro_batches(sequences, range(len(sequences)))
    packings = [part.pack(sequences, scored, indexes) for indexes in micro_batches]
    inputs = part.inputs([packing.tokens for packing in packings])
    found: dict[int, Floats] = {}
    for indexes, packing, given in zip(micro_batches, packings, inputs, strict=True):
        output = part.forward(given, packing)
        if part.role.last and indexes:
            ends = np.cumsum([scored[index] for index in indexes])
            if packing.group:
                own, output = output, torch.zeros(ends[-1], device=output.device)
                output[packing.outputs] = own
                dist.all_reduce(output, group=packing.group)
            found.update(zip(indexes, np.split(output.cpu().numpy(), ends[:-1]), strict=True))
    return found

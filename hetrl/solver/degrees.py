"""The tensor and pipeline degrees that a model allows."""

import math
from collections.abc import Sequence

from hetrl.cost.caching import remembered
from hetrl.cost.work import Work
from hetrl.solver.candidate import Degrees
from hetrl.spec.plan_checks import legal_tensor_parallel


@remembered(4096)
def legal_widths(work: Work, most: int) -> list[int]:
    return [
        width
        for width in range(1, min(most, work.model.heads) + 1)
        if legal_tensor_parallel(work.model, width)
    ]


@remembered(4096)
def degrees_for(work: Work, gpus: int) -> tuple[Degrees, ...]:
    """Every way to use exactly `gpus` GPUs in replicas that each get a sequence."""
    return tuple(
        Degrees(width, depth, across)
        for width in legal_widths(work, gpus)
        for depth in range(1, min(work.model.layers, gpus // width) + 1)
        if gpus % (width * depth) == 0 and gpus // (width * depth) <= work.sequences
        for across in ((False, True) if depth > 1 and gpus > width * depth else (False,))
    )


def nearest_degrees(legal: Sequence[Degrees], wish: Degrees) -> Degrees:
    """A smaller replica may not fit and a wider one needs faster links, so both count as further."""
    if wish in legal:
        return wish

    def distance(degrees: Degrees) -> float:
        size = math.log(degrees.width * degrees.depth / (wish.width * wish.depth))
        width = math.log(degrees.width / wish.width)
        return max(size, -4 * size) + max(2 * width, -width) + 0.1 * (degrees.across != wish.across)

    return min(legal, key=distance)

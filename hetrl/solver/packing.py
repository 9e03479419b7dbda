"""How tasks divide one class of GPUs."""

from collections.abc import Sequence

from hetrl.cost.caching import remembered
from hetrl.solver.candidate import Candidate


@remembered(16384)
def starts(stack: tuple[int, ...], apart: tuple[int, ...], counts: tuple[int, ...]) -> list[int]:
    """Where each task's GPUs begin."""
    begin = [0] * len(stack)
    for place, task in enumerate(stack):
        for other in stack[:place]:
            if apart[task] >> other & 1:
                begin[task] = max(begin[task], begin[other] + counts[other])
    return begin


def spare(candidate: Candidate, counts: Sequence[int], size: int, task: int) -> int:
    """GPUs that `task` could gain without running into a rival; negative if they are overbooked."""
    before = starts(candidate.stack, candidate.apart, tuple(counts))[task]
    after = starts(candidate.stack[::-1], candidate.apart, tuple(counts))[task]
    return size - before - counts[task] - after


def resize(
    candidate: Candidate, index: int, size: int, tasks: Sequence[int], change: int, rivals: Sequence[int]
) -> Candidate:
    """Give `tasks` more or fewer GPUs of a class. `rivals`, in turn, make way or take up what is freed."""
    counts = list(candidate.counts[index])
    for task in tasks:
        counts[task] = max(0, min(size, counts[task] + change))
    done = set(tasks)
    for rival in rivals:
        if rival not in done:
            group = [task for task in candidate.group(rival) if task not in done]
            free = spare(candidate, counts, size, rival)
            gain = min(free, 0) if change > 0 else max(0, min(free, -change))
            for task in group:
                counts[task] = max(0, counts[task] + gain)
            done.update(group)
    return candidate.with_counts(index, counts)

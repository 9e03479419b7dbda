"""Which lanes each task has, and so which tasks share GPUs and which run side by side."""

from collections.abc import Callable, Iterator
from itertools import product

from hetrl.solver.draft.lanes import ALL, LEFT, MIDDLE, RIGHT, SPANS, Scheme
from hetrl.solver.space import Space

# The spans of the actor's trainer, the critic's, rollout, and the forward tasks that are not on all lanes.
_SYNC = [
    (LEFT, RIGHT, ALL, ALL),  # the trainers side by side
    (LEFT, MIDDLE, ALL, ALL),
    (LEFT, RIGHT, ALL, LEFT | MIDDLE),
    (LEFT, LEFT, ALL, ALL),  # in turn
]
_ASYNC = [
    (LEFT, MIDDLE, RIGHT, LEFT | MIDDLE),  # rollout beside both trainers
    (LEFT, LEFT, RIGHT, LEFT | MIDDLE),
    (LEFT, RIGHT, LEFT | MIDDLE, RIGHT),  # rollout on one trainer's GPUs, beside the forward tasks
    (RIGHT, LEFT, LEFT | MIDDLE, RIGHT),
    (LEFT, RIGHT, LEFT, MIDDLE | RIGHT),
    (LEFT | MIDDLE, LEFT | MIDDLE, LEFT, MIDDLE | RIGHT),
]


def explore(space: Space, seconds: Callable[[Scheme], float], most: int) -> dict[Scheme, float]:
    """About `most` schemes with their `seconds`: the usual ones, and what each leads to, the best first."""
    found = {scheme: seconds(scheme) for scheme in dict.fromkeys(_usual(space))}
    expanded: set[Scheme] = set()
    # Those with the same step mostly differ only in lanes that are empty.
    unlike = {step: scheme for scheme, step in reversed(found.items())}
    waiting = [unlike[step] for step in sorted(unlike)]
    while waiting and len(found) < most:
        scheme = waiting.pop(0)
        expanded.add(scheme)
        near = list(_neighbours(space, scheme))
        found |= {other: seconds(other) for other in near if other not in found}
        best = min(near, key=found.__getitem__)
        if found[best] < found[scheme] and best not in expanded:
            waiting = sorted({best, *waiting}, key=lambda scheme: (found[scheme], scheme))
    return found


def _usual(space: Space) -> Iterator[Scheme]:
    forward = [task for task, work in zip(space.tasks, space.works, strict=True) if work.kind == "forward"]
    for (actor, critic, rollout, narrow), wide, value_at_home in product(
        _SYNC + _ASYNC * space.asynchronous, range(len(forward) + 1), (False, True)
    ):
        spans = {"actor_train": actor, "critic_train": critic, "rollout": rollout}
        spans |= dict.fromkeys(forward[wide:], narrow)
        spans |= {"critic_value": critic} if value_at_home else {}  # where its weights are
        yield tuple(spans.get(task, ALL) for task in space.tasks)


def _neighbours(space: Space, scheme: Scheme) -> Iterator[Scheme]:
    """One task has other lanes; and where it is a forward task, another may take those that it leaves."""
    forward = [task for task, work in enumerate(space.works) if work.kind == "forward"]
    for task, span in product(range(len(scheme)), SPANS):
        yield (changed := (*scheme[:task], span, *scheme[task + 1 :]))
        if task in forward and ALL - span in SPANS:
            for other in forward[: forward.index(task)]:
                yield (*changed[:other], ALL - span, *changed[other + 1 :])

"""The small choices that drafts leave out, each tried once."""

from collections.abc import Iterator

from hetrl.cost.evaluator import WEIGHT_USERS
from hetrl.solver.candidate import Candidate, Chain, Style
from hetrl.solver.space import Space, Trial
from hetrl.solver.tuning import ROOMS


def finished(space: Space, trial: Trial) -> Trial:
    """Task by task from the last, since those that use a trainer's weights may copy its layout."""
    for task in reversed(range(len(space.tasks))):
        for style in _styles(space, trial, task):
            trial = _better(space, trial, trial.candidate.with_style(task, style))
    for room in ROOMS[1:-1]:  # all at once, since a model stays resident only if every other leaves room
        styles = [
            style._replace(room=room) if work.kind == "forward" else style
            for style, work in zip(trial.candidate.styles, space.works, strict=True)
        ]
        trial = _better(space, trial, trial.candidate._replace(styles=tuple(styles)))
    return trial


def _better(space: Space, trial: Trial, candidate: Candidate) -> Trial:
    other = space.evaluate(candidate, float("inf") if trial.fitness[0] else 1.01 * trial.step.seconds)
    return other if other and other.fitness < trial.fitness else trial


def _styles(space: Space, trial: Trial, task: int) -> Iterator[Style]:
    name, style = space.tasks[task], trial.candidate.styles[task]
    if space.works[task].kind == "train":
        for place, chain in enumerate(style.chains):
            for other in _like(chain):
                yield style._replace(chains=(*style.chains[:place], other, *style.chains[place + 1 :]))
    if space.works[task].kind == "forward" and name in trial.step.offloaded:
        yield style._replace(weights_on_cpu=True)
    for trainer, users in WEIGHT_USERS.items():
        if name in users and (chains := trial.candidate.styles[space.tasks.index(trainer)].chains):
            yield style._replace(chains=chains)


def _like(chain: Chain) -> Iterator[Chain]:
    yield chain._replace(across=not chain.across)
    if chain.replicas > 1:
        yield chain._replace(replicas=chain.replicas // 2)

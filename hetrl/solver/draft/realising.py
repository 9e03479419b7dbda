"""From a draft to a candidate, which the evaluator can score."""

from hetrl.solver.candidate import Candidate, Style, tidy
from hetrl.solver.draft.lanes import Draft
from hetrl.solver.draft.model import Model


def candidate_of(model: Model, draft: Draft) -> Candidate:
    """For a draft whose fitness is finite."""
    outline = model.outline(draft)
    assert outline
    spans, tilings, _ = outline
    counts, styles = [tiling.counts for tiling in tilings], [Style()] * len(tilings)
    for task, trainer in model.costs.trainers.items():
        training = trainer.training(draft.crews(spans[task]))
        assert training
        chains, own = [crew.chain for crew in training.crews], [0] * len(model.space.classes)
        for chain in chains:
            for member in chain.members:
                own[member.gpu_class] += member.gpus
        counts.append(tuple(own))
        styles.append(Style(tidy(chains), optimizer_on_cpu=training.optimizer_on_cpu))
    tasks = range(len(spans))
    return Candidate(
        order=tuple(model.timetable(spans).waits),
        stack=tuple(sorted(tasks, key=lambda task: spans[task] & -spans[task])),
        apart=tuple(sum(1 << other for other in tasks if not span & spans[other]) for span in spans),
        counts=tuple(zip(*counts, strict=True)),
        styles=tuple(styles),
    )

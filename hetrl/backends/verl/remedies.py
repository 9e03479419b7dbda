"""Changes that would make a launch fit. Each is tried before it is named, and named by its overrides."""

from collections.abc import Callable, Iterator
from functools import reduce
from itertools import combinations
from typing import Any

from hetrl.backends.verl.arranging import EvaluatedLaunch, arrange, least_share, ranks_of, step_of
from hetrl.backends.verl.changes import changes_to, override
from hetrl.backends.verl.launch import Batching, Launch, Role
from hetrl.backends.verl.reading import ParsedLaunch
from hetrl.backends.verl.rules import broken_rules
from hetrl.backends.verl.software import verl_evaluator
from hetrl.cost.peak_memory import gib

_Change = Callable[[Launch], Launch]

_MOST_NAMED = 3
_HALVINGS = 10


def remedies(reading: ParsedLaunch, trial: EvaluatedLaunch) -> Iterator[str]:
    """The fewest kinds of change that do, each kind by no more than is needed."""
    evaluator, launch, placement, step = trial
    if step.fits != "no":
        return
    ranks = ranks_of(evaluator.topology, placement)

    def fits(changed: Launch) -> bool:
        own = (
            evaluator
            if changed.workload is launch.workload
            else verl_evaluator(evaluator.topology.cluster, changed.workload)
        )
        return (
            not broken_rules(changed)
            and step_of(own, arrange(own, changed, ranks), changed.weight_sync).fits == "yes"
        )

    serving = ranks.get("rollout", ranks["trainer"])
    least = least_share(evaluator.topology, evaluator.costs["rollout"], launch.rollout, serving)
    kinds = [ladder for ladder in _ladders(launch, least) if ladder and ladder[-1](launch) != launch]
    for count in range(1, len(kinds) + 1):
        found = [own for ladders in combinations(kinds, count) if (own := _gentlest(launch, ladders, fits))]
        for changes in filter(None, (changes_to(reading, changed) for changed in found[:_MOST_NAMED])):
            words = (override(key, value) for key, value in changes.items())
            yield f"It would fit with {' '.join(words)}"
        if found:
            break
    if "critic" in launch.roles:
        state = gib(float(step.layouts["critic_train"].gpu_bytes.state.max()))
        verdict = (
            "It would fit with GRPO, which" if fits(_without_critic(launch)) else "It would help that GRPO"
        )
        yield f"{verdict} has no critic: that holds {state} of a GPU."


def _ladders(launch: Launch, least_share: float) -> Iterator[list[_Change]]:
    """Each kind of change, from its mildest form to its strongest."""
    yield [_in_roles(lambda _, role: {"offloads_weights": True, "offloads_optimizer": any(role.training)})]
    yield [_halved(times, launch.workload.longest_tokens) for times in range(1, _HALVINGS)]
    yield [_in_roles(lambda name, _: {"fused_logits": name != "critic"})]
    yield [_in_roles(lambda _, role: {"recompute": any(role.training)})]
    shares = (hundredths / 100 for hundredths in range(95, 0, -5))
    yield [_with_share(share) for share in shares if least_share <= share < launch.rollout.memory_share]
    on_host = "optimizer_on_cpu" if launch.megatron else "weights_on_cpu"
    yield [_in_roles(lambda _, role: {on_host: True} if any(role.training) else {})]


def _gentlest(
    launch: Launch, ladders: tuple[list[_Change], ...], fits: Callable[[Launch], bool]
) -> Launch | None:
    def applied(changes: list[_Change]) -> Launch:
        return reduce(lambda own, change: change(own), changes, launch)

    chosen = [ladder[-1] for ladder in ladders]
    if not fits(applied(chosen)):
        return None
    for place, ladder in enumerate(ladders):
        chosen[place] = next(c for c in ladder if fits(applied([*chosen[:place], c, *chosen[place + 1 :]])))
    return applied(chosen)


def _in_roles(changes: Callable[[str, Role], dict[str, Any]]) -> _Change:
    return lambda own: own._replace(
        roles={n: role._replace(**changes(n, role)) for n, role in own.roles.items()}
    )


def _halved(times: int, longest: int) -> _Change:
    def halve(batching: Batching, role: Role) -> Batching:
        if batching.tokens:
            return Batching(tokens=max(batching.tokens >> times, -(-longest // role.sequence)))
        sequences = batching.sequences
        return Batching(
            sequences and max(n for n in range(1, max(1, sequences >> times) + 1) if sequences % n == 0)
        )

    return _in_roles(
        lambda _, role: {"training": halve(role.training, role), "scoring": halve(role.scoring, role)}
    )


def _with_share(share: float) -> _Change:
    return lambda own: own._replace(rollout=own.rollout._replace(memory_share=share))


def _without_critic(launch: Launch) -> Launch:
    workload = launch.workload.model_copy(update={"algorithm": "grpo", "critic": None})
    return launch._replace(workload=workload, roles={n: r for n, r in launch.roles.items() if n != "critic"})

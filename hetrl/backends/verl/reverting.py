"""A planned launch with a user's own choices put back."""

from collections.abc import Iterator

from hetrl.backends.verl.arranging import EvaluatedLaunch, ranks_of
from hetrl.backends.verl.changes import can_become
from hetrl.backends.verl.gpu_rules import broken_gpu_rules
from hetrl.backends.verl.launch import UNSET_CONTEXT, Launch, Server
from hetrl.backends.verl.reading import ParsedLaunch

_DEGREES = ("tensor", "layers", "sequence", "expert", "expert_tensor", "shard")
_ROLE_CHOICES = (
    ("optimizer_on_cpu", "weights_on_cpu"),
    ("offloads_weights", "offloads_optimizer"),
    ("distributed_optimizer",),
    ("recompute",),
    ("training", "scoring"),
    ("scoring",),
)
_SERVER_CHOICES = (
    ("tensor", "data", "expert", "max_sequences"),
    ("max_sequences",),
    ("memory_share",),
    ("sleeps",),
    ("context",),
)


def runnable(parsed: ParsedLaunch, trial: EvaluatedLaunch) -> EvaluatedLaunch | None:
    """With the choices that cost nothing as they were; None if the launch cannot become it."""
    launch, own = trial.launch, parsed.launch
    # An engine runs what its cache holds, so a lower limit gains nothing, and slows shorter responses.
    rollout = launch.rollout._replace(
        max_sequences=max(launch.rollout.max_sequences, own.rollout.max_sequences)
    )
    if "rollout" in launch.pools:  # where it never sleeps, whatever it is told
        rollout = rollout._replace(sleeps=own.rollout.sleeps)
    launch, ranks = launch._replace(rollout=rollout), ranks_of(trial.evaluator.topology, trial.placement)
    runs = can_become(parsed, launch) and not broken_gpu_rules(trial.evaluator, launch, ranks)
    return trial._replace(launch=launch) if runs else None


def reverted(launch: Launch, own: Launch) -> Iterator[Launch]:
    """The launch with one kind of choice at a time as it is in `own`."""

    def roles(names: list[str], fields: tuple[str, ...]) -> Launch:
        changed = {
            name: role._replace(**{field: getattr(own.roles[name], field) for field in fields})
            for name, role in launch.roles.items()
            if name in names
        }
        return launch._replace(roles=launch.roles | changed)

    def server(new: Server, old: Server, fields: tuple[str, ...]) -> Server:
        if fields == ("context",) and old.context == UNSET_CONTEXT and new[:2] != old[:2]:
            return new  # a context that is not known fitted only as the engine was
        return new._replace(**{field: getattr(old, field) for field in fields})

    everyone: list[str] = list(launch.roles)
    yield launch._replace(weight_sync=own.weight_sync)
    yield launch._replace(roles=own.roles)
    yield roles(everyone, _DEGREES)
    yield roles(everyone, ("training", "scoring"))
    yield from (roles([name], fields) for fields in _ROLE_CHOICES for name in everyone)
    for fields in (Server._fields, *_SERVER_CHOICES):
        yield launch._replace(rollout=server(launch.rollout, own.rollout, fields))
        if launch.reward and own.reward:
            yield launch._replace(reward=server(launch.reward, own.reward, fields))

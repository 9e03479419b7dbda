"""The rules that tie batches, mini-batches and micro-batches to the GPUs that divide them."""

from collections.abc import Iterator
from math import gcd, lcm
from typing import NamedTuple

from hetrl.backends.verl import keys
from hetrl.backends.verl.launch import Batching, Launch, Role
from hetrl.backends.verl.legal import around, divisors, multiples
from hetrl.spec.wording import counted, either


class _Pass(NamedTuple):
    names: keys.PassKeys
    batching: Batching
    role: Role
    mini_batches: int  # that it is handed at a time


class _Split(NamedTuple):
    """Some mini-batches, which must be a whole number of micro-batches on each replica."""

    mini_batches: int
    replica_gpus: int
    micro_batch: int = 1
    key: str = ""

    def divisor(self, gpus: int) -> int:
        return gpus // self.replica_gpus * self.micro_batch

    def holds(self, sequences: int, gpus: int) -> bool:
        return gpus % self.replica_gpus == 0 and sequences * self.mini_batches % self.divisor(gpus) == 0

    def step(self, responses: int, gpus: int) -> int:
        """The legal mini-batches, in prompts, are the multiples of this."""
        return self.divisor(gpus) // gcd(self.divisor(gpus), responses * self.mini_batches)


def broken_batch_rules(launch: Launch, mini_batch: int | None, streams: bool) -> Iterator[str]:
    workload = launch.workload
    prompts, updates = workload.prompts_per_step, workload.updates_per_step
    if mini_batch is None and prompts % updates:
        legal = around(updates, divisors(prompts))
        yield f"{updates} updates do not divide {keys.BATCH}={prompts} into whole prompts; use {legal}"
        return
    mini_batch = mini_batch or prompts // updates
    updates = -(-prompts // mini_batch)
    passes = list(_passes(launch, 1 if streams else updates))
    yield from _kinds(launch)
    yield from _budgets(passes, workload.longest_tokens)
    yield from _divisions(launch, list(_splits(launch, passes, updates)), mini_batch, updates)


def _passes(launch: Launch, scored: int) -> Iterator[_Pass]:
    for name, role in launch.roles.items():
        names = keys.ROLES[name]
        if names.training:
            yield _Pass(names.training, role.training, role, 1)
        if name != "actor" or _actor_scores(launch):
            yield _Pass(names.scoring, role.scoring, role, scored)


def _actor_scores(launch: Launch) -> bool:
    return launch.workload.old_logprobs == "recompute" or launch.scores_base_model


def _kinds(launch: Launch) -> Iterator[str]:
    actor, critic = launch.roles["actor"], launch.roles.get("critic")
    alike = bool(actor.scoring.tokens) == bool(actor.training.tokens)
    if _actor_scores(launch) and not alike:
        yield f"{keys.ROLLOUT}.log_prob_use_dynamic_bsz is not as {keys.ACTOR}.use_dynamic_bsz; set it so"
    if critic and critic.scoring.tokens != critic.training.tokens:
        yield f"the critic's two passes have one token budget, {keys.CRITIC_TOKENS}; give them the same"


def _budgets(passes: list[_Pass], longest: int) -> Iterator[str]:
    for names, batching, role, _ in passes:
        if batching.tokens and batching.tokens * role.sequence < longest:
            split = f" on each of {role.sequence} GPUs" if role.sequence > 1 else ""
            yield (
                f"{names.tokens}={batching.tokens}{split} cannot hold the longest sequence, of {longest} "
                f"tokens; use at least {-(-longest // role.sequence)}"
            )


def _splits(launch: Launch, passes: list[_Pass], updates: int) -> Iterator[_Split]:
    gpus = launch.pools["trainer"].gpus
    if any(gpus % role.replica_gpus for role in launch.roles.values()):
        return  # which is another rule, and leaves no number of replicas to divide by
    for names, batching, role, mini_batches in passes:
        yield _Split(mini_batches, role.replica_gpus, batching.sequences or 1, names.sequences)
    if not launch.megatron and launch.roles["actor"].training.sequences:
        yield _Split(updates, 1)  # validate_config counts GPUs here, whatever the Ulysses size


def _divisions(launch: Launch, splits: list[_Split], mini_batch: int, updates: int) -> Iterator[str]:
    gpus, responses = launch.pools["trainer"].gpus, launch.workload.responses_per_prompt
    sequences = mini_batch * responses
    for split in splits:
        if split.holds(sequences, gpus):
            continue
        total, replicas = sequences * split.mini_batches, gpus // split.replica_gpus
        key, scale = (keys.MINI_BATCH, 1) if split.mini_batches == 1 else (keys.BATCH, updates)
        among = counted(replicas, "data-parallel rank")
        among += f" x {split.key}={split.micro_batch}" if split.micro_batch > 1 else ""
        problem = f"{key}={mini_batch * scale} x rollout.n={responses} = {total} does not divide by {among}"
        if total % replicas == 0:
            yield f"{problem}; use a micro-batch of {around(split.micro_batch, divisors(total // replicas))}"
            continue
        sizes = _other_mini_batches(split, splits, mini_batch, responses, gpus)
        yield f"{problem}; {_resize(sizes, updates)}{_fewer_gpus(splits, sequences, gpus)}"
        return  # the other passes would say the same


def _other_mini_batches(
    broken: _Split, splits: list[_Split], mini_batch: int, responses: int, gpus: int
) -> tuple[list[int], list[int]]:
    """The nearest that mend this split, and the nearest that suit them all."""
    common = lcm(*(split.step(responses, gpus) for split in splits))
    return multiples(mini_batch, broken.step(responses, gpus)), multiples(mini_batch, common)


def _resize(sizes: tuple[list[int], list[int]], updates: int) -> str:
    nearest, common = sizes
    batches = either(size * updates for size in nearest)
    others = "" if common == nearest else f" (the other micro-batches need {either(common)})"
    return f"use a ppo_mini_batch_size of {either(nearest)}{others} with a train_batch_size of {batches}"


def _fewer_gpus(splits: list[_Split], sequences: int, gpus: int) -> str:
    counts = (count for count in range(gpus - 1, 0, -1) if all(s.holds(sequences, count) for s in splits))
    return f", or keep the batch and train on {counted(count, 'GPU')}" if (count := next(counts, 0)) else ""

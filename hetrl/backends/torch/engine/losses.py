"""Advantages and losses for GRPO and PPO. Each loss term has a value per response token."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hetrl.backends.torch.engine.batch import Batch, Floats
from hetrl.errors import RunError
from hetrl.spec.training import Training
from hetrl.spec.workload import Task

_EPSILON = 1e-6

_LARGEST_LOG_RATIO = 20.0
_LARGEST_IMPORTANCE_WEIGHT = 2.0  # verl's default `rollout_is_threshold`
_LARGEST_ROLLOUT_GAP = 0.5  # far beyond what rounding in 16 bits does to the mean token


def group_advantages(rewards: Sequence[float], group: int) -> Floats:
    """GRPO advantages: rewards standardised within each prompt's group. A group of one is left as it is."""
    table = np.array(rewards, dtype=np.float64).reshape(-1, group)
    if group > 1:
        std = table.std(axis=1, ddof=1, keepdims=True)
        table = (table - table.mean(axis=1, keepdims=True)) / (std + _EPSILON)
    return table.ravel().astype(np.float32)


def generalised_advantages(
    rewards: Sequence[float], values: Sequence[Floats], discount: float, decay: float
) -> list[Floats]:
    """GAE, with each reward given at its response's last token."""
    lengths = np.array([len(each) for each in values])
    last, flat = lengths.cumsum() - 1, np.concatenate(values).astype(np.float64)
    errors = discount * np.roll(flat, -1) - flat
    errors[last] = np.array(rewards) - flat[last]
    for back in range(1, lengths.max()):
        indexes = last[lengths > back] - back
        errors[indexes] += discount * decay * errors[indexes + 1]
    return np.split(errors.astype(np.float32), last[:-1] + 1)


def whitened(advantages: Sequence[Floats]) -> list[Floats]:
    flat = np.concatenate(advantages).astype(np.float64)
    mean, std = float(flat.mean()), float(flat.std())
    return [(each - np.float32(mean)) / np.float32(std + _EPSILON) for each in advantages]


def importance_weights(old: Floats, drawn: Floats) -> Floats:
    """Truncated importance sampling, from the policy that drew the tokens to the one that PPO starts at."""
    weights: Floats = np.exp(np.minimum(old - drawn, math.log(_LARGEST_IMPORTANCE_WEIGHT)))
    return weights


def check_rollout(batch: Batch, rescored: Sequence[Floats]) -> None:
    """Of a batch that the trainer's own weights drew. An engine that loads them wrongly is silent."""
    drawn = np.concatenate([episode.log_probabilities for episode in batch])
    if (gap := float(abs(drawn - np.concatenate(rescored)).mean())) > _LARGEST_ROLLOUT_GAP:
        problem = f"rollout's log-probabilities are {gap:.2f} from the trainer's in the mean"
        raise RunError(
            f"{problem}, so it is not generating with the trainer's model; try another vLLM release"
        )


class LossFunction(NamedTuple):
    terms: Callable[..., Mapping[str, Tensor]]  # of the model's outputs, and of the columns by name
    weights: Mapping[str, float]  # of each term
    columns: Mapping[str, Sequence[Floats]]  # by sequence


def policy_terms(
    new: Tensor, old: Tensor, advantages: Tensor, clip: float, reference: Tensor | None = None
) -> dict[str, Tensor]:
    """PPO's clipped loss, and Schulman's estimate k3 of the divergence from the reference."""
    ratio = (new - old).clamp(max=_LARGEST_LOG_RATIO).exp()
    terms = {"policy_loss": -torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)}
    if reference is not None:
        gap = (reference - new).clamp(max=_LARGEST_LOG_RATIO)
        terms["kl"] = gap.expm1() - gap
    return terms


def value_terms(new: Tensor, old: Tensor, returns: Tensor, clip: float) -> dict[str, Tensor]:
    clipped = new.clamp(old - clip, old + clip)
    return {"value_loss": torch.maximum((new - returns).square(), (clipped - returns).square()) / 2}


def rewards_of(batch: Batch, outputs: Mapping[Task, Sequence[Floats]]) -> list[float]:
    if "reward" in outputs:
        return [float(each[0]) for each in outputs["reward"]]
    return [episode.reward for episode in batch]


def actor_loss(
    batch: Batch, outputs: Mapping[Task, Sequence[Floats]], group: int, training: Training, stale: bool
) -> LossFunction:
    """Build the actor's loss. `outputs` are those of the workload's forward tasks."""
    if "critic_value" in outputs:
        advantages = whitened(_gae(batch, outputs, training))
    else:
        each = zip(batch, group_advantages(rewards_of(batch, outputs), group), strict=True)
        advantages = [np.full(len(episode.log_probabilities), advantage) for episode, advantage in each]
    drawn = [episode.log_probabilities for episode in batch]
    old = outputs.get("actor_logprob") or drawn
    if stale:  # a positive weight on the advantage is one on the clipped loss
        advantages = list(map(np.multiply, advantages, map(importance_weights, old, drawn)))
    columns, weights = {"old": old, "advantages": advantages}, {"policy_loss": 1.0}
    if "reference" in outputs:
        columns["reference"], weights["kl"] = outputs["reference"], training.kl_coefficient
    return LossFunction(partial(policy_terms, clip=training.clip), weights, columns)


def critic_loss(batch: Batch, outputs: Mapping[Task, Sequence[Floats]], training: Training) -> LossFunction:
    values = outputs["critic_value"]
    returns = list(map(np.add, values, _gae(batch, outputs, training)))
    columns = {"old": values, "returns": returns}
    return LossFunction(partial(value_terms, clip=training.value_clip), {"value_loss": 1.0}, columns)


def _gae(batch: Batch, outputs: Mapping[Task, Sequence[Floats]], training: Training) -> list[Floats]:
    rewards = rewards_of(batch, outputs)
    return generalised_advantages(rewards, outputs["critic_value"], training.discount, training.gae_lambda)

"""How much better than expected each token turned out. These are of a whole step, whatever the plan."""

from collections.abc import Sequence

import numpy as np

from hetrl.backends.torch.engine.batch import Floats

_EPSILON = 1e-6


def group_advantages(rewards: Sequence[float], group: int) -> Floats:
    """GRPO's: each reward, in standard deviations from the mean of its prompt's. A lone one is its own."""
    table = np.array(rewards, dtype=np.float64).reshape(-1, group)
    if group > 1:
        spread = table.std(axis=1, ddof=1, keepdims=True)
        table = (table - table.mean(axis=1, keepdims=True)) / (spread + _EPSILON)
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
        places = last[lengths > back] - back
        errors[places] += discount * decay * errors[places + 1]
    return np.split(errors.astype(np.float32), last[:-1] + 1)


def whitened(advantages: Sequence[Floats]) -> list[Floats]:
    flat = np.concatenate(advantages).astype(np.float64)
    mean, spread = float(flat.mean()), float(flat.std())
    return [(each - np.float32(mean)) / np.float32(spread + _EPSILON) for each in advantages]

"""Keys that verl has renamed or removed, and suggestions for mistyped keys."""

import re
from collections.abc import Iterable

from hetrl.spec.wording import nearest

# Each pattern matches the start of a key. None is for a key that is gone.
_MOVES = {
    r"critic\.model\.fsdp_config\.(?!grad_offload)": "critic.fsdp.",
    r".*\.(grad_offload|megatron\.load_weight)$": None,
    r"reward_model\.model\.path$": "reward.reward_model.model_path",
    r"reward_model\.reward_manager$": "reward.reward_manager.name",
    r"reward_model\.(num_workers|reward_kwargs|sandbox_fusion)\b": r"reward.\1",
    r"reward_model\.(enable\w*|nnodes|n_gpus_per_node|rollout)\b": r"reward.reward_model.\1",
    r"reward_model\.": None,
    r"(custom_reward_function|sandbox_fusion)\.": r"reward.\1.",
    r"(actor_rollout_ref\.rollout)\.(update_weights_bucket_megabytes)$": r"\1.checkpoint_engine.\2",
}
_TYPO = 0.85  # how alike a mistyped part of a key is to the right one


def current_key(key: str) -> str | None:
    for pattern, spelling in _MOVES.items():
        if found := re.match(pattern, key):
            return spelling and found.expand(spelling) + key[found.end() :]
    return key


def closest_key(key: str, candidates: Iterable[str]) -> str | None:
    """The candidate that `key` differs from by a slip in one of its parts."""
    parts, slips = key.split("."), []
    for candidate in sorted(candidates):
        pairs = [pair for pair in zip(parts, candidate.split("."), strict=False) if pair[0] != pair[1]]
        if len(pairs) == 1 and candidate.count(".") == key.count("."):
            typed, right = pairs[0]
            if sorted(typed) == sorted(right) or nearest(typed, [right], cutoff=_TYPO):
                slips.append(candidate)
    return nearest(key, slips)

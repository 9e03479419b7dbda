"""PPO and GRPO in one process, on whole transformers models and padded batches. It shares no code with HetRL.

The engine's tests take their right answers from it, and `engine_overhead.py` its time.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Settings:
    group: int
    updates: int = 1
    temperature: float = 1.0
    kl_coefficient: float = 0.001
    max_gradient_norm: float = 1.0
    clip: float = 0.2
    value_clip: float = 0.5
    discount: float = 1.0
    gae_lambda: float = 0.95


class Padded:
    """Prompts are padded on the left and responses on the right."""

    def __init__(
        self,
        prompts: Sequence[Sequence[int]],
        responses: Sequence[Sequence[int]],
        written: Sequence[Sequence[bool]] = (),
    ) -> None:
        """`written` says which tokens of each response are the model's, if not all are."""
        before, self.after = max(map(len, prompts)), max(map(len, responses))
        rows = [
            [-1] * (before - len(prompt)) + [*prompt, *response] + [-1] * (self.after - len(response))
            for prompt, response in zip(prompts, responses, strict=True)
        ]
        table = torch.tensor(rows)
        self.tokens, self.mask = table.clamp(min=0), table >= 0
        self.lengths, self.answered = torch.tensor(list(map(len, responses))), self.mask[:, before:].clone()
        for row, own in enumerate(written):
            self.answered[row, : len(own)] = torch.tensor(own)

    def inputs(self, rows: slice) -> dict[str, Any]:
        mask = self.mask[rows]
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        return {
            "input_ids": self.tokens[rows],
            "attention_mask": mask,
            "position_ids": positions,
            "use_cache": False,
        }


class PlainLoop:
    """The critic and the reward model are token classifiers with one label."""

    def __init__(
        self, models: dict[str, Any], optimizers: dict[str, torch.optim.Optimizer], settings: Settings
    ) -> None:
        self.models, self.optimizers, self.settings = models, optimizers, settings

    def generate(self, prompts: Sequence[Sequence[int]], length: int) -> list[list[int]]:
        """Every response has this length."""
        batch, actor = Padded(prompts, [[]] * len(prompts)), self.models["actor"]
        actor.generation_config.eos_token_id = None
        sampling = {"do_sample": True, "top_k": 0, "temperature": self.settings.temperature}
        output = actor.generate(
            batch.tokens, attention_mask=batch.mask.long(), max_new_tokens=length, **sampling
        )
        responses: list[list[int]] = output[:, -length:].tolist()
        return responses

    def log_probabilities(self, model: str, batch: Padded, rows: slice = slice(None)) -> Tensor:
        logits: Tensor = self.models[model](**batch.inputs(rows), logits_to_keep=batch.after + 1).logits[
            :, :-1
        ]
        scores = (logits / self.settings.temperature).log_softmax(-1)
        return scores.gather(-1, batch.tokens[rows, -batch.after :, None])[..., 0]

    def values(self, batch: Padded, rows: slice = slice(None)) -> Tensor:
        values: Tensor = self.models["critic"](**batch.inputs(rows)).logits[:, -batch.after - 1 : -1, 0]
        return values

    @torch.no_grad()
    def model_rewards(self, batch: Padded) -> Tensor:
        scores: Tensor = self.models["reward"](**batch.inputs(slice(None))).logits[:, -batch.after :, 0]
        return scores.gather(1, batch.lengths[:, None] - 1)[:, 0]

    def learn(
        self, batch: Padded, rewards: Tensor, old: Tensor | None = None, stale: Tensor | None = None
    ) -> dict[str, float]:
        """One step. It gives the mean of each loss. `stale` is from an earlier policy that drew it."""
        settings, mask = self.settings, batch.answered
        with torch.no_grad():
            old = self.log_probabilities("actor", batch) if old is None else old
            reference = self.log_probabilities("reference", batch) if "reference" in self.models else None
            values = self.values(batch) if "critic" in self.models else None
        if values is None:
            groups = rewards.view(
                -1, settings.group
            ).double()  # or equal rewards would differ from their mean
            standard = (groups - groups.mean(1, True)) / (groups.std(1, keepdim=True) + 1e-6)
            advantages = standard.float().view(-1, 1)
        else:
            advantages = self._gae(rewards, values, mask, batch.lengths)
            returns = advantages + values
            advantages = (advantages - advantages[mask].mean()) / (advantages[mask].std(correction=0) + 1e-6)

        means: dict[str, float] = {}
        for update in range(settings.updates):
            rows = slice(len(mask) * update // settings.updates, len(mask) * (update + 1) // settings.updates)
            new = self.log_probabilities("actor", batch, rows)
            ratio = torch.exp((new - old[rows]) * mask[rows])
            limited = torch.clamp(ratio, 1 - settings.clip, 1 + settings.clip)
            terms = {"policy_loss": torch.max(-advantages[rows] * ratio, -advantages[rows] * limited)}
            if stale is not None:
                terms["policy_loss"] = terms["policy_loss"] * torch.exp(old - stale).clamp(max=2)[rows]
            if reference is not None:
                terms["kl"] = torch.exp(reference[rows] - new) - (reference[rows] - new) - 1
            if values is not None:
                guess = self.values(batch, rows)
                near = values[rows] + torch.clamp(
                    guess - values[rows], -settings.value_clip, settings.value_clip
                )
                terms["value_loss"] = 0.5 * torch.max(
                    (guess - returns[rows]) ** 2, (near - returns[rows]) ** 2
                )
            losses = {name: term[mask[rows]].mean() for name, term in terms.items()}
            self._update("actor", losses["policy_loss"] + settings.kl_coefficient * losses.get("kl", 0.0))
            if values is not None:
                self._update("critic", losses["value_loss"])
            for name, loss in losses.items():
                means[name] = means.get(name, 0.0) + loss.item() / settings.updates
        return means

    def _gae(self, rewards: Tensor, values: Tensor, mask: Tensor, lengths: Tensor) -> Tensor:
        discount, advantages = self.settings.discount, torch.zeros_like(values)
        following = running = torch.zeros_like(rewards)
        for place in reversed(range(mask.shape[1])):
            error = rewards * (lengths == place + 1) + discount * following - values[:, place]
            running = torch.where(
                mask[:, place], error + discount * self.settings.gae_lambda * running, running
            )
            advantages[:, place] = running * mask[:, place]
            following = torch.where(mask[:, place], values[:, place], following)
        return advantages

    def _update(self, model: str, loss: Tensor) -> None:
        torch.autograd.backward(loss)
        torch.nn.utils.clip_grad_norm_(self.models[model].parameters(), self.settings.max_gradient_norm)
        self.optimizers[model].step()
        self.optimizers[model].zero_grad()

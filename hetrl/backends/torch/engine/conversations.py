"""The responses that one replica is making: their turns, what the environment answers, and their rewards.

Neither tools nor rewards hold up the replica's other responses.
"""

from collections.abc import Iterable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field

import numpy as np

from hetrl.backends.torch.engine.batch import (
    Episode,
    Floats,
    Generated,
    Prompt,
    Request,
    Tokens,
    answer_tokens,
    text_of,
)
from hetrl.backends.torch.engine.training_job import TrainingJob
from hetrl.errors import RunError
from hetrl.inputs.environment import EnvironmentProcess
from hetrl.inputs.reward_process import RewardProcess


@dataclass
class _Conversation:
    prompt: Prompt
    weights_step: int
    parts: list[Tokens] = field(default_factory=list)  # the model's and the environment's, in turn
    scores: list[Floats] = field(default_factory=list)  # of the model's
    history: list[str] = field(default_factory=list)  # the text of both

    @property
    def with_turns(self) -> Prompt:
        """As the user's functions see it. A column of the data keeps its name."""
        return self.prompt._replace(
            row={"turn": len(self.scores), "history": [*self.history], **self.prompt.row}
        )


class Conversations:
    def __init__(self, job: TrainingJob) -> None:
        self._setup, self._workload = setup, _ = job.setup, job.plan.workload
        seconds, function, environment = (
            setup.training.reward_timeout_seconds,
            setup.reward_function,
            setup.environment,
        )
        self._reward = function and RewardProcess(function, seconds)
        self._environment = environment and EnvironmentProcess(environment, seconds)
        self._scorer = ThreadPoolExecutor(1, "reward")
        self._open: dict[int, _Conversation] = {}
        self._requests: list[Request] = []
        self._ended: dict[int, Future[Episode]] = {}

    def __len__(self) -> int:
        return len(self._open) + len(self._ended)

    def add(self, prompts: Mapping[int, Prompt], weights_step: int) -> None:
        """By the number of each sequence in the run."""
        for sequence, prompt in prompts.items():
            self._open[sequence] = _Conversation(prompt, weights_step)
            self._ask(sequence)

    def take_requests(self) -> list[Request]:
        requests, self._requests = self._requests, []
        return requests

    def hear(self, turns: Iterable[Generated]) -> None:
        for sequence, tokens, scores in turns:
            if not np.isfinite(scores).all():
                raise RunError(
                    "rollout's probabilities are not finite; lower the learning rate, or use bf16 or fp32"
                )
            own = self._open[sequence]
            own.parts.append(tokens)
            own.scores.append(scores)
            if self._environment:
                own.history.append(text_of(self._setup.tokenizer, tokens))
                self._environment.call(sequence, own.with_turns, own.history[-1])
            else:
                self._end(sequence)

    def take_episodes(self, patience_seconds: float) -> dict[int, Episode]:
        """Those that have their rewards. It may wait so long for one of them, or for a tool."""
        if self._environment and self._environment.is_busy:
            for sequence, answer in self._environment.answers(patience_seconds).items():
                self._go_on(sequence, answer)
        elif patience_seconds and self._ended:
            wait(self._ended.values(), patience_seconds, FIRST_COMPLETED)
        return {
            own: self._ended.pop(own).result() for own, episode in [*self._ended.items()] if episode.done()
        }

    def _go_on(self, sequence: int, answer: str | None) -> None:
        """It ends with no answer, at its last turn, or where the plan has no memory for more."""
        own, turns = self._open[sequence], self._workload.turns
        own.history += [] if answer is None else [answer]
        if answer is not None and turns and len(own.scores) < turns.max:
            tokens = answer_tokens(self._setup.tokenizer, own.prompt, own.parts[-1], answer)
            if self._room(own, len(tokens)) > 0:
                own.parts.append(tokens)
                return self._ask(sequence)
        return self._end(sequence)

    def _room(self, own: _Conversation, more: int = 0) -> int:
        """For tokens of the model's, after so many `more` of the environment's."""
        written = self._workload.response.max - sum(map(len, own.scores))
        return min(written, self._workload.completion.max - sum(map(len, own.parts)) - more)

    def _ask(self, sequence: int) -> None:
        """Each turn has its own random numbers, wherever and whenever it is made."""
        own, (step, index) = self._open[sequence], divmod(sequence, self._workload.sequences)
        seed = [self._setup.training.seed, step + 1, index, *[len(own.scores)] * bool(own.scores)]
        context = np.concatenate([own.prompt.tokens, *own.parts])
        self._requests.append(Request(sequence, context.tolist(), seed, self._room(own)))

    def _end(self, sequence: int) -> None:
        self._ended[sequence] = self._scorer.submit(self._episode, self._open.pop(sequence))

    def _episode(self, own: _Conversation) -> Episode:
        response, reward = np.concatenate(own.parts), 0.0
        written = np.repeat(np.arange(len(own.parts)) % 2 == 0, list(map(len, own.parts)))
        if self._reward:
            prompt = own.with_turns if self._environment else own.prompt
            reward = self._reward(prompt, text_of(self._setup.tokenizer, response))
        return Episode(
            own.prompt.tokens, response, np.concatenate(own.scores), reward, own.weights_step, written
        )

"""Which response each replica makes next, and which make up the next step. It takes no lock and no time.

A prompt's `position` is its place in the run's order of prompts, and its responses are the sequences from
`position * group` on. A prompt is due in the last step that the weights which began it may be trained in.
"""

from bisect import bisect
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate

from hetrl.backends.torch.engine.batch import Batch, Episode
from hetrl.spec.plan import Plan


class Ledger:
    def __init__(self, plan: Plan, steps_done: int, last_step: int, skipped: Sequence[int] = ()) -> None:
        """`skipped` is what the property of that name gave after `steps_done` steps."""
        workload = plan.workload
        self._prompts, self._group = workload.prompts_per_step, workload.responses_per_prompt
        self._staleness, self._last_step, self.steps_done = workload.staleness, last_step, steps_done
        self.has_barrier = workload.staleness <= 1
        self._share_ends = list(accumulate(own.sequences for own in plan.tasks["rollout"].replicas))
        self._backlog, self._opened = deque(skipped), steps_done * self._prompts
        self._frontier = self._unopened = self._opened + len(skipped)  # after the last that was trained on
        self._due: dict[int, int] = {}  # by position
        self._owner: dict[int, int] = {}  # by sequence, as the plan shares a step out
        self._waiting: list[int] = []
        self._running: dict[int, set[int]] = {replica: set() for replica in range(len(self._share_ends))}
        self._done: dict[int, Episode] = {}
        self._unfinished: dict[int, int] = {}  # responses, by position

    @property
    def skipped(self) -> list[int]:
        """The positions that were not trained on, though a later one was."""
        return sorted(position for position in (*self._due, *self._backlog) if position < self._frontier)

    def running(self, replica: int) -> int:
        return len(self._running[replica])

    def is_generating(self, version: int) -> bool:
        """Whether anything is unfinished that the weights of `version` steps may begin."""
        return self._opened < self._latest(version) * self._prompts or any(self._unfinished.values())

    def assign(self, replica: int, version: int, room: int, absent: Collection[int] = ()) -> list[int]:
        """Sequences for a replica with the weights of `version` steps, and `room` for so many in all.

        With a barrier it gets its planned share, and what it has room for of `absent` replicas'.
        """
        latest, free = self._latest(version), room - self.running(replica)
        # Where it has nothing, it gets a whole prompt, however little room it has.
        free = max(free // self._group, not self._running[replica]) * self._group

        def allowed(sequence: int) -> bool:
            return self._due[sequence // self._group] <= latest

        found = list(filter(allowed, self._waiting))
        while self._opened < latest * self._prompts and (self.has_barrier or len(found) < free):
            found += self._open(self._opened // self._prompts + 1 if self.has_barrier else latest)
        own = [sequence for sequence in found if self.has_barrier and self._owner[sequence] == replica]
        others = [sequence for sequence in found if not self.has_barrier or self._owner[sequence] in absent]
        chosen = own + others[: max(0, free - len(own))]
        self._running[replica].update(chosen)
        self._waiting = [sequence for sequence in self._waiting if sequence not in self._running[replica]]
        return chosen

    def finish(self, replica: int, episodes: Mapping[int, Episode]) -> None:
        for sequence, episode in episodes.items():
            self._running[replica].remove(sequence)
            self._done[sequence] = episode
            self._unfinished[sequence // self._group] -= 1

    def give_back(self, replica: int) -> None:
        """What a lost replica had not finished goes to the others, before anything new."""
        self._waiting = sorted([*self._waiting, *self._running[replica]])
        self._running[replica].clear()

    def next_positions(self) -> list[int]:
        """The finished prompts that are due first; none if others would then be trained on too late."""
        finished = sorted(
            (due, position) for position, due in self._due.items() if not self._unfinished[position]
        )
        chosen = {position for _, position in finished[: self._prompts]}
        later = sorted(due for position, due in self._due.items() if position not in chosen)
        in_time = all(due > self.steps_done + 1 + place // self._prompts for place, due in enumerate(later))
        return sorted(chosen) if len(chosen) == self._prompts and in_time else []

    def take(self) -> tuple[list[int], Batch]:
        """The next step's sequences and their episodes, once there are `next_positions`."""
        positions = self.next_positions()
        sequences = [sequence for position in positions for sequence in self._sequences(position)]
        for position in positions:
            del self._due[position], self._unfinished[position]
        for sequence in sequences:
            del self._owner[sequence]
        self.steps_done, self._frontier = self.steps_done + 1, max(self._frontier, positions[-1] + 1)
        return sequences, list(map(self._done.pop, sequences))

    def _latest(self, version: int) -> int:
        return min(version + self._staleness + 1, self._last_step)

    def _open(self, due: int) -> range:
        position = self._backlog.popleft() if self._backlog else self._unopened
        sequences, first = self._sequences(position), self._opened % self._prompts * self._group
        self._unopened, self._opened = max(self._unopened, position + 1), self._opened + 1
        self._due[position], self._unfinished[position] = due, self._group
        self._owner |= {own: bisect(self._share_ends, place) for place, own in enumerate(sequences, first)}
        self._waiting += sequences
        return sequences

    def _sequences(self, position: int) -> range:
        return range(position * self._group, (position + 1) * self._group)

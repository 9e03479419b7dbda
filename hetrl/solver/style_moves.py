"""Levels 4 and 5: how a task uses its GPUs, and which of them holds which shard."""

import math
from random import Random

from hetrl.cost.shape import columns
from hetrl.solver.candidate import Candidate, Chain, Degrees, Member, Style, tidy
from hetrl.solver.degrees import degrees_for, legal_widths
from hetrl.solver.space import Space, Trial
from hetrl.solver.tuning import ROOMS


class StyleMoves:
    def __init__(self, space: Space, rng: Random) -> None:
        self.space, self.rng = space, rng
        self._class_of = {gpu_class.site: index for index, gpu_class in enumerate(space.classes)}

    def reshape(self, trial: Trial, task: int) -> Candidate:
        if self.space.grouped or (trial.candidate.styles[task].regular and self.rng.random() < 0.3):
            return self._change_degrees(trial, task)
        if self.rng.random() < 0.2 or trial.candidate.styles[task].regular:
            return _with_chains(trial.candidate, task, [])
        return self._change_chain(trial, task)

    def set_room(self, trial: Trial, task: int) -> Candidate:
        candidate, room = trial.candidate, self.rng.choice((ROOMS[0], *ROOMS))
        for other in self.rng.choice(([task], candidate.group(task), candidate.stack)):
            candidate = candidate.with_style(other, candidate.styles[other]._replace(room=room))
        return candidate

    def move_optimizer(self, trial: Trial, task: int) -> Candidate:
        style = trial.candidate.styles[task]
        on_cpu = self.space.works[task].kind == "train" and not style.optimizer_on_cpu
        return trial.candidate.with_style(task, style._replace(optimizer_on_cpu=on_cpu))

    def swap_shards(self, trial: Trial, task: int) -> Candidate:
        """Swap two classes' places in a task's pipelines, or turn its pipelines across their nodes."""
        style = trial.candidate.styles[task]
        if style.regular:
            degrees = self._degrees(trial, task)
            return trial.candidate.with_style(
                task, style._replace(degrees=degrees._replace(across=not degrees.across))
            )
        chains = self._chains(trial, task)
        places = [(c, m) for c, chain in enumerate(chains) for m in range(len(chain.members))]
        (a, i), (b, j) = self.rng.choice(places), self.rng.choice(places)
        if len(chains[a].members) == 1:
            return trial.candidate
        members = [list(chain.members) for chain in chains]
        members[a][i], members[b][j] = members[b][j], members[a][i]
        chains = [chain._replace(members=tuple(new)) for chain, new in zip(chains, members, strict=True)]
        if (a, i) == (b, j):
            chains[a] = chains[a]._replace(across=not chains[a].across)
        return _with_chains(trial.candidate, task, chains)

    def like(self, trial: Trial, task: int) -> Style:
        """A style that cuts a model about as `task` has cut its own."""
        if trial.candidate.styles[task].regular:
            return Style(regular=True, degrees=self._degrees(trial, task))
        return Style(tuple(sorted(chain for chain in self._chains(trial, task) if len(chain.members) > 1)))

    def _degrees(self, trial: Trial, task: int) -> Degrees:
        widths, wish = (
            trial.step.layouts[self.space.tasks[task]].blocks[0].shape.widths,
            trial.candidate.styles[task].degrees,
        )
        return Degrees(widths[0], len(widths), bool(wish and wish.across))

    def _change_degrees(self, trial: Trial, task: int) -> Candidate:
        """Mostly to degrees near the present ones."""
        candidate, now = trial.candidate, self._degrees(trial, task)
        legal = degrees_for(self.space.works[task], sum(counts[task] for counts in candidate.counts))

        def nearness(degrees: Degrees) -> float:
            ratios = degrees.width / now.width, degrees.width * degrees.depth / (now.width * now.depth)
            return math.exp(-2 * abs(math.log(ratios[0])) - 1.5 * abs(math.log(ratios[1])))

        degrees = self.rng.choices([None, *legal], [0.3, *map(nearness, legal)])[0]
        return candidate.with_style(task, candidate.styles[task]._replace(degrees=degrees))

    def _chains(self, trial: Trial, task: int) -> list[Chain]:
        """The task's layout written as chains, those that the builder chose included."""
        topology, chains = self.space.evaluator.topology, list(trial.candidate.styles[task].chains)
        for block in trial.step.layouts[self.space.tasks[task]].blocks:
            sites = topology.site_of[block.gpus[0, columns(block.shape.widths).starts]].tolist()
            indexes = dict.fromkeys(self._class_of[topology.sites[site]] for site in sites)
            if not any(index in indexes for chain in chains for index, _, _ in chain.members):
                chains.append(Chain(tuple(map(Member, indexes))))
        return chains

    def _change_chain(self, trial: Trial, task: int) -> Candidate:
        """Change a chain's replicas or a width, join it to another, or move a class into or out of it."""
        chains = self._chains(trial, task)
        self.rng.shuffle(chains)
        chain = chains.pop()
        members, place = list(chain.members), self.rng.randrange(len(chain.members))
        index = members[place][0]
        match self.rng.choice(("replicas", "width", "join", "join", "hand over")):
            case "replicas":
                count = members[place].gpus or max(trial.candidate.counts[index][task], 1)
                chain = chain._replace(replicas=max(1, count // self.rng.choice((1, 2, 3, 4, 6, 8, 16))))
            case "width":
                widths = legal_widths(self.space.works[task], self.space.classes[index].site.per_node)
                width = self.rng.choices(widths, [1 / width for width in widths])[0]
                members[place] = members[place]._replace(width=width)
            case "join" if chains:
                members, chain = members + list(chains.pop().members), Chain()
            case "hand over":
                other = chains.pop() if chains and self.rng.random() < 0.7 else Chain()
                chains.append(Chain((*other.members, members.pop(place))))
        return _with_chains(trial.candidate, task, [*chains, chain._replace(members=tuple(members))])


def _with_chains(candidate: Candidate, task: int, chains: list[Chain]) -> Candidate:
    style = candidate.styles[task]._replace(chains=tidy(chains), regular=False, degrees=None)
    return candidate.with_style(task, style)

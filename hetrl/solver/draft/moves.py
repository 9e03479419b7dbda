"""Changes to a draft. One that does not apply changes nothing."""

from collections.abc import Callable
from itertools import accumulate
from random import Random

from hetrl.solver.draft.costs import Costs
from hetrl.solver.draft.lanes import LANES, SPANS, Draft, Piece

# A large class is cut into no more parts than about this, since each new size of part has to be tuned.
_FINEST = 16

_Teams = list[list[Piece]]


class Moves:
    def __init__(self, costs: Costs, rng: Random, coarse: bool) -> None:
        self.costs, self.space, self.rng, self.coarse = costs, costs.space, rng, coarse
        several = len(self.space.classes) > 1
        within: dict[Callable[[Draft], Draft], float] = {
            self._on_teams(self._relocate): 6,
            self._on_teams(self._swap): 5,
            self._on_teams(self._reverse): 1.5,
            self._on_teams(self._cross): 2,
            self._on_teams(self._gather): 0.5,
        }
        moves = within | {
            self._on_teams(self._change_lane): 2,
            self._on_teams(self._halve): 0.1,
            self._bar: 2 * several,
            self._respan: 1,
        }
        self._within, self._moves, self._weights = list(within), list(moves), list(accumulate(moves.values()))

    def regroup(self, draft: Draft) -> Draft:
        """Leaves a draft in one lane in that lane."""
        return self.rng.choices(self._within, cum_weights=self._weights[: len(self._within)])[0](draft)

    def mutate(self, draft: Draft) -> Draft:
        return self.rng.choices(self._moves, cum_weights=self._weights)[0](draft)

    def _on_teams(self, move: Callable[[_Teams, list[Piece], int], None]) -> Callable[[Draft], Draft]:
        """A move is given the teams, and one piece of them as its team and its place there."""

        def moved(draft: Draft) -> Draft:
            teams = list(map(list, draft.teams))
            move(teams, *self._pick(teams))
            return Draft(draft.spans, tuple(sorted([tuple(team) for team in teams if team])), draft.barred)

        return moved

    def _below(self, end: int) -> int:
        return int(self.rng.random() * end)

    def _pick(self, teams: _Teams) -> tuple[list[Piece], int]:
        place = self._below(sum(map(len, teams)))
        for team in teams:
            if place < len(team):
                break
            place -= len(team)
        return team, place

    def _part(self, piece: Piece) -> int:
        """Mostly all of it or half; else some nodes, or a few GPUs."""
        gpus, gpu_class, draw = piece.gpus, self.space.classes[piece.gpu_class], self.rng.random()
        node = gpu_class.site.per_node
        least = max(node // 2 if self.coarse else 1, 1 << (gpu_class.size // _FINEST).bit_length() >> 1, 1)
        grain = max(node, least) if gpus > node and draw < 0.9 else least
        if draw < 0.6 or gpus <= grain:
            return gpus
        if draw < 0.75:
            return max(1, gpus // grain // 2) * grain
        return grain << self._below((gpus // grain).bit_length())

    def _relocate(self, teams: _Teams, team: list[Piece], place: int) -> None:
        """Next to another piece, mostly in that one's lane; or into a team of its own."""
        other, at = self._pick(teams)
        draw, piece = self.rng.random(), team[place]
        lane = other[at].lane if draw < 0.9 else piece.lane
        if draw < 0.15:
            teams.append(other := [])
        gpus = self._part(piece)
        _take(team, place, gpus)
        _put(other, at + self._below(2), Piece(piece.gpu_class, lane, gpus))

    def _change_lane(self, _teams: _Teams, team: list[Piece], place: int) -> None:
        piece, lane = team[place], LANES[self._below(3)]
        if self.rng.random() < 0.2:
            team[:] = [other._replace(lane=lane) if other.lane == piece.lane else other for other in team]
        else:
            _take(team, place, gpus := self._part(piece))
            _put(team, place, Piece(piece.gpu_class, lane, gpus))

    def _swap(self, teams: _Teams, team: list[Piece], place: int) -> None:
        """Two pieces, or as many GPUs of each, take each other's place and lane."""
        other, at = self._pick(teams)
        one, two = team[place], other[at]
        if other is team or self.rng.random() < 0.6:
            team[place], other[at] = Piece(two[0], one.lane, two.gpus), Piece(one[0], two.lane, one.gpus)
            return
        gpus = min(self._part(one), two.gpus)
        _take(team, place, gpus)
        _take(other, at, gpus)
        _put(team, place, Piece(two.gpu_class, one.lane, gpus))
        _put(other, at, Piece(one.gpu_class, two.lane, gpus))

    def _reverse(self, _teams: _Teams, team: list[Piece], place: int) -> None:
        start, end = (
            sorted((place, self._below(len(team) + 1))) if self.rng.random() < 0.6 else (0, len(team))
        )
        team[start:end] = team[start:end][::-1]

    def _cross(self, teams: _Teams, team: list[Piece], place: int) -> None:
        """Two teams exchange their tails, which may cut one in two or join both."""
        other, at = self._pick(teams)
        if other is team:
            teams.append(team[place:])
            del team[place:]
        else:
            at, lanes = at + self._below(2), (team[place].lane, other[at].lane)
            tails = team[place:], other[at:]
            team[place:] = [piece._replace(lane=lanes[0]) for piece in tails[1]]
            other[at:] = [piece._replace(lane=lanes[1]) for piece in tails[0]]

    def _gather(self, teams: _Teams, team: list[Piece], place: int) -> None:
        """A piece takes in all the others of its class."""
        piece = team[place]
        team[place] = whole = piece._replace(gpus=self.space.classes[piece.gpu_class].size)
        for other in teams:
            other[:] = [each for each in other if each is whole or each.gpu_class != piece.gpu_class]

    def _halve(self, teams: _Teams, team: list[Piece], _place: int) -> None:
        """Half of every piece of a team forms another, in any lane."""
        lane = LANES[self._below(3)]
        teams.append([Piece(piece.gpu_class, lane, piece.gpus // 2) for piece in team if piece.gpus > 1])
        team[:] = [piece._replace(gpus=piece.gpus - piece.gpus // 2) for piece in team]

    def _bar(self, draft: Draft) -> Draft:
        """Let the users of a trainer's weights into a class, a region or all near it, or keep them out."""
        classes, draw = self.space.classes, self.rng.random()
        users = self.rng.choice(list(self.costs.users.values()))
        index, rates = self._below(len(classes)), self.costs.topology.route_rate
        region = classes[index].site.region
        if draw < 0.15:
            chosen = [index]
        else:
            least = rates[region][self._below(len(rates)) if draw < 0.45 else region]
            chosen = [i for i, other in enumerate(classes) if rates[region][other.site.region] >= least]
        bits, barred = sum([1 << i for i in chosen]), list(draft.barred)
        now = barred[users[-1]]
        after = now & ~bits if now >> index & 1 else now | bits
        for user in users if self.rng.random() < 0.8 else users[-1:]:
            barred[user] = after
        return draft._replace(barred=tuple(barred))

    def _respan(self, draft: Draft) -> Draft:
        spans = list(draft.spans)
        for _ in range(1 + self._below(2)):
            spans[self._below(len(spans))] = SPANS[self._below(len(SPANS))]
        return draft._replace(spans=tuple(spans))


def _take(team: list[Piece], place: int, gpus: int) -> None:
    gpu_class, lane, had = team[place]
    team[place : place + 1] = [Piece(gpu_class, lane, had - gpus)] if gpus < had else []


def _put(team: list[Piece], place: int, piece: Piece) -> None:
    """Where the team has a piece of that class and lane already, that one grows."""
    for at, (gpu_class, lane, gpus) in enumerate(team):
        if gpu_class == piece.gpu_class and lane == piece.lane:
            team[at] = Piece(gpu_class, lane, gpus + piece.gpus)
            return
    team.insert(place, piece)

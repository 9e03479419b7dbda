from dataclasses import dataclass

from hetrl.solver.hybrid import halve


@dataclass
class Arm:
    fitness: float
    spent: float = 0

    def pull(self, effort):
        self.spent += effort


def test_each_round_has_an_equal_budget_and_drops_the_worse_half():
    arms = [Arm(fitness) for fitness in (5, 0, 7, 2, 1, 6, 3, 4)]
    halve(arms, 240)
    # Three rounds of 80, over eight arms, then four, then two.
    assert [arm.spent for arm in sorted(arms, key=lambda arm: arm.fitness)] == [
        70,
        70,
        30,
        30,
        10,
        10,
        10,
        10,
    ]

"""A plan beside what its owner would otherwise do: one type of GPU in one region, and then `uniform`."""

from collections.abc import Iterator
from typing import NamedTuple

from rich.text import Text

from hetrl.report.devices import devices_of
from hetrl.report.text import TIMES, paragraph, seconds
from hetrl.spec.plan import ONE_TYPE, Estimate, OneType, Plan, Search

_WORTH_MIXING = 1.05  # times as good, for a second kind of node to install, watch and pay for


class Rival(NamedTuple):
    """`value` and `words` are one sentence."""

    label: str
    value: str
    words: str
    is_gain: bool = False

    @property
    def line(self) -> Text:
        return (
            paragraph("")
            .append(self.value, "bold green" if self.is_gain else "bold yellow")
            .append(paragraph(f" {self.words}"))
        )


def rivals(plan: Plan) -> Iterator[Rival]:
    """A plan for the lowest price is not set against `uniform`, which is for the shortest step."""
    search, estimate = plan.comparable_search, plan.estimate
    if not (search and estimate):
        return
    if search.one_type and (step := search.baselines.get(ONE_TYPE)):
        yield _against_one_type(plan, estimate, search, search.one_type, step)
    elif search.baselines.get(ONE_TYPE, 0) is None:
        yield Rival("Over one type", "Mixing is needed:", "no one type of GPU in one region will do", True)
    if search.solver == "uniform" or search.objective == "cost" or "uniform" not in search.baselines:
        return
    if (uniform := search.baselines["uniform"]) is None:
        yield Rival("Over uniform", "No rival:", "uniform placement has no plan that fits", True)
    else:
        gain = uniform / estimate.step_seconds
        yield Rival(
            "Over uniform",
            f"{gain:,.2f}{TIMES}",
            f"as fast as uniform placement ({seconds(uniform)})",
            gain >= 1,
        )


def _against_one_type(plan: Plan, estimate: Estimate, search: Search, other: OneType, step: float) -> Rival:
    devices, label = devices_of(plan.cluster), "Over one type"
    if len({(devices[gpu].gpu.name, devices[gpu].machine.region) for gpu in estimate.peak_memory_gib}) == 1:
        return Rival(label, "Mixing is not worth it:", "the best plan found keeps to one type in one region")
    gain, alone = step / estimate.step_seconds, f"{other.gpus} alone ({seconds(step)})"
    dearer = (estimate.price_per_step or 0) / other.price_per_step if other.price_per_step else 0
    if search.objective == "cost" and dearer:
        is_worth_it, value, words = (
            dearer * _WORTH_MIXING <= 1,
            f"{1 - dearer:.0%}",
            f"cheaper a step than {alone}",
        )
    else:
        price = f", at {abs(dearer - 1):.0%} {'more' if dearer >= 1 else 'less'} a step" if dearer else ""
        is_worth_it, value, words = gain >= _WORTH_MIXING, f"{gain:,.2f}{TIMES}", f"as fast as {alone}{price}"
        if is_worth_it and dearer > gain:
            words += ": mixing is worth it only if time matters more than money"
    return Rival(label, value, words if is_worth_it else f"{words}: mixing is not worth it", is_worth_it)
